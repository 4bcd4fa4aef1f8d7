"""Allocating large CPU state on Linux: zeroed lazily on first use, and in huge pages.

Huge pages reduce page faults and page table walks. NumPy asks for them by itself, but torch does
not. A table of which few rows are used goes back to small pages, in ``backends/cpu/pages.py``.
"""

import ctypes
import functools
import math
import mmap
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from stepwell.torch import compat

P = ParamSpec("P")
T = TypeVar("T")
_LARGE_BYTES = 1 << 24
_HUGE_BYTES = 1 << 26  # malloc gives an allocation this large its own memory mapping.


def outside_inference_mode(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function that makes state, which is still updated after inference mode has ended.

    torch's own decorator takes longer than making a small tensor does.
    """
    leaving: Callable[P, T] = torch.inference_mode(False)(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return (leaving if torch.is_inference_mode_enabled() else function)(*args, **kwargs)

    return call


def is_large(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.is_cpu and tensor.nbytes >= _LARGE_BYTES


def _advise(start: int, end: int, advice: int) -> bool:
    size = ctypes.c_size_t(end - start)
    return not ctypes.CDLL(None).madvise(ctypes.c_void_p(start), size, advice)


def _zero_lazily(start: int, end: int) -> bool:
    """Zero a range by releasing its pages, which the OS refills with zeros when next touched.

    Returns False if that did not work, in which case the caller must fill the range.
    """
    first, last = -(-start // mmap.PAGESIZE) * mmap.PAGESIZE, end & -mmap.PAGESIZE
    witness = ctypes.c_uint8.from_address(first)
    # Write a marker to check that the pages were really dropped. An emulator may ignore madvise,
    # and shared memory keeps its content.
    witness.value = 1
    if not _advise(first, last, mmap.MADV_DONTNEED) or witness.value:
        return False
    ctypes.memset(start, 0, first - start)
    ctypes.memset(last, 0, end - last)
    return True


def filled(slot: Tensor, value: complex) -> Tensor:
    """Fill a new, empty tensor with a value."""
    if sys.platform != "linux" or not is_large(slot) or compat.is_observed():
        return slot.fill_(value) if value or math.copysign(1, value.real) < 0 else slot.zero_()
    start, end = slot.data_ptr(), slot.data_ptr() + slot.nbytes
    is_filled = value == 0 and _zero_lazily(start, end)
    if slot.nbytes >= _HUGE_BYTES:
        _advise(start & -mmap.PAGESIZE, end, mmap.MADV_HUGEPAGE)  # The system is free to decline.
    return slot if is_filled else slot.fill_(value)
