"""Writes and compiles LLVM IR: for the CPU kernels, and for the probe that checks arrays."""
