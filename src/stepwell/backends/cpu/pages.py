"""Chooses between small and huge pages for the large slots of a table, on Linux.

A sparse step touches each row's page once, so on a large table much of its time goes to page table
walks, which huge pages reduce. But one row makes a whole huge page of 2 MB resident. So a slot
keeps small pages while it is mostly zeros, and gets huge ones when a quarter of its pages are in
use. If its first step alone uses an eighth of them, it keeps the huge pages that it was made with.
"""

import ctypes
import math
import mmap
import sys

import numpy as np

from stepwell.backends.cpu.table import JobWord
from stepwell.formats.dtypes import ITEM_BYTES
from stepwell.jobs.arrays import Buffer
from stepwell.jobs.job import Job, per_kind

_LARGE_BYTES = 1 << 25  # A smaller slot is left as it was allocated.
_SHARE_IN_USE = 1 / 4
_WIDE_BYTES = 1024  # With rows this long, a step has few pages to find for the work that it does.
_PART_BYTES = 1 << 24
_SAMPLED_PAGES = 256
_COLLAPSE = 25  # MADV_COLLAPSE, which Linux has had since version 6.1.
# For each slot that has small pages, by its address, the bytes that have moved to huge ones.
_moved: dict[int, int] = {}


def _advise(address: int, size: int, advice: int) -> None:
    """Advise the system on the whole pages in a range. It is free to decline."""
    start = -(-address // mmap.PAGESIZE) * mmap.PAGESIZE
    length = ctypes.c_size_t((address + size - start) & -mmap.PAGESIZE)
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), length, advice)


def _share_in_use(address: int, size: int) -> float:
    """Estimate the share of a range's pages that hold anything but zeros."""
    memory = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))
    pages = memory[: size & -mmap.PAGESIZE].reshape(-1, mmap.PAGESIZE)
    return float(pages[:: len(pages) // _SAMPLED_PAGES].any(axis=1).mean())


@per_kind
def large_slots(job: Job) -> list[int]:
    """List the positions of a step's large, contiguous slots. A catch-up has none."""
    catch_up = job.program.catch_up
    if sys.platform != "linux" or (catch_up and not catch_up.records):
        return []
    sizes = {
        k: math.prod(job.buffers[k].shape) * ITEM_BYTES[job.buffers[k].dtype] for k in job.held
    }
    return [k for k, n in sizes.items() if n >= _LARGE_BYTES and job.buffers[k].extent == (0, n)]


class LargeSlot:
    """Looks after the pages of one slot.

    Args:
        record: Its job's record, which has its present address and the gradient's number of rows.
        position: Its position among the job's arrays.
        listed: True if the job writes only the rows that its gradient lists.
    """

    def __init__(self, record: np.ndarray, position: int, buffer: Buffer, *, listed: bool) -> None:
        self._record, self._word = record.data, JobWord.ADDRESSES + position
        self._size, self._listed = buffer.extent[1], listed
        self._row_bytes = self._size // buffer.shape[0]
        self._is_wide = self._row_bytes >= _WIDE_BYTES
        self._rows_written = self._next_look = 0
        if self._record[self._word] in _moved:  # The address may since have become another slot's.
            _moved[self._record[self._word]] = 0

    def _share_listed(self) -> float:
        """Return the share of the slot's pages that hold the rows which this step lists."""
        if not (count := self._record[JobWord.ENTRIES]):
            return 0.0
        ids = np.ctypeslib.as_array(
            (ctypes.c_int64 * count).from_address(self._record[JobWord.IDS])
        )
        return len(np.unique(ids * self._row_bytes // mmap.PAGESIZE)) * mmap.PAGESIZE / self._size

    def before_step(self) -> bool:
        """Change the size of the pages if that is due. Returns False once nothing is left to do."""
        address, size = self._record[self._word], self._size
        if self._listed and not _moved.get(address):
            self._rows_written += self._record[JobWord.ENTRIES]
            if self._rows_written < self._next_look:
                return True
            is_first = address not in _moved and not self._is_wide
            if is_first and self._share_listed() >= _SHARE_IN_USE / 2:
                return False  # It would soon move back, and moving writes each page again.
            # This comes first, since sampling would otherwise map untouched huge pages.
            _advise(address, size, mmap.MADV_NOHUGEPAGE)
            _moved[address] = 0
            if self._is_wide or _share_in_use(address, size) < _SHARE_IN_USE:
                enough = _SHARE_IN_USE * size / mmap.PAGESIZE
                self._next_look = int(max(enough, 1.25 * self._rows_written))
                return not self._is_wide
        if (start := _moved.pop(address, None)) is None:
            return False
        if not start:
            _advise(address, size, mmap.MADV_HUGEPAGE)
        # Moving copies the memory, so a sparse step moves only a part. Parts end on huge pages.
        end = (
            min(((address + start) | (_PART_BYTES - 1)) + 1 - address, size)
            if self._listed
            else size
        )
        _advise(address + start, end - start, _COLLAPSE)
        if end < size:
            _moved[address] = end
        return end < size
