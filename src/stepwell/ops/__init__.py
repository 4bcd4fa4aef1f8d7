"""Stateless optimizer steps on stepwell's kernels, for callers who keep the state themselves.

The operators take NumPy or CuPy arrays or torch tensors, and record no autograd history. They
return new arrays, or write to ``out``. To update in place, pass an input as its own output. An
output must not overlap any other array, but inputs may share memory with each other. Every check
comes before the first write.
"""

from stepwell.ops.operators import adagrad, apply, rmsprop

__all__ = ["adagrad", "apply", "rmsprop"]
