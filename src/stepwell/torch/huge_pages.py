"""Huge pages for large state, which NumPy asks for by itself and torch does not.

A sparse step touches each row's page once, so on a large table it waits mostly for page walks.
"""

import ctypes
import mmap
import sys

from torch import Tensor

_LEAST_BYTES = 1 << 26  # Allocations this large are mappings of their own.


def wants_huge_pages(tensor: Tensor) -> bool:
    plain = type(tensor) is Tensor and tensor.is_cpu
    return sys.platform == "linux" and plain and tensor.nbytes >= _LEAST_BYTES


def advise_huge_pages(tensor: Tensor) -> None:
    """Call this before a new tensor is first written. The system is free to decline."""
    start = tensor.data_ptr() & -mmap.PAGESIZE
    size = ctypes.c_size_t(tensor.data_ptr() + tensor.nbytes - start)
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), size, mmap.MADV_HUGEPAGE)
