"""What the two kernel generators, for LLVM and for Triton, have in common."""
