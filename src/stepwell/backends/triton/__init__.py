"""The back end for NVIDIA GPUs: Triton source, and its launches. Only ``jit`` imports Triton."""
