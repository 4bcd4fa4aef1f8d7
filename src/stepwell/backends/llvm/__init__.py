"""Writing and compiling LLVM IR, for the CPU kernels and for the check that a step can repeat."""
