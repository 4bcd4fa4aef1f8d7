"""Giving each tensor that has memory an address, so that overlapping tensors can be detected.

On some devices, such as MPS, ``data_ptr()`` is a handle plus an offset, so tensors in different
buffers can seem to overlap. On those devices, each storage gets a made-up range of addresses that
no real memory uses.
"""

import itertools
import weakref

from torch import Tensor, UntypedStorage

from stepwell.jobs.words import signed

_FIRST, _RANGE_BYTES = 1 << 62, 1 << 40
_unused = itertools.count(_FIRST, _RANGE_BYTES)
_freed: list[int] = []
_starts: weakref.WeakKeyDictionary[UntypedStorage, int] = weakref.WeakKeyDictionary()


def address_of(tensor: Tensor) -> int:
    if tensor.is_cpu or tensor.is_cuda or tensor.is_xpu:
        return signed(tensor.data_ptr())
    if (start := _starts.get(storage := tensor.untyped_storage())) is None:
        try:
            start = _freed.pop()
        except IndexError:
            start = next(_unused)
        _starts[storage] = start
        weakref.finalize(storage, _freed.append, start)
    return start + int(tensor.storage_offset()) * tensor.element_size()
