"""The code that the LLVM and Triton kernel generators share. See ``generator.py``."""
