"""Reductions along axes, which a CPU pass accumulates in float64 as it walks its rows.

A reduction that keeps the first axis has separate results for each row, so tasks do not conflict. A
reduction over the first axis gets a copy of its results for each task. The copies are combined in
task order, so the number of threads does not affect the bits.
"""

import ctypes
import functools
import math
from collections.abc import Sequence

import numpy as np

from stepwell.backends.cpu import storage
from stepwell.backends.cpu.generator import fold_lanes
from stepwell.backends.cpu.loops import Arrays
from stepwell.backends.kernels.generator import empty_total
from stepwell.backends.llvm.ir import Val, Variable, vector
from stepwell.plan.program import Partial

LEAST_ROWS = 64  # The fewest rows in a task, so that the copies are small compared to the tensor.


class Accumulator:
    """Writes the code by which one loop adds to a reduction along axes.

    Args:
        base: A valid address in the array of the reduction's results.
    """

    def __init__(self, arrays: Arrays, partial: Partial, base: Val) -> None:
        self._arrays, self._partial = arrays, partial
        self._combine = functools.partial(arrays.generator.combine, partial.op)
        self._start = arrays.function.constant(
            vector("double", arrays.lanes), empty_total(partial.op)
        )
        # If the innermost axis is reduced, the total stays in a register until its address changes.
        self._in_register = arrays.layout.operands[partial.operand].repeats[-1]
        self._total, self._place = Variable(self._start), Variable(base)

    def add(self, address: Val, value: Val) -> None:
        """Add a vector of terms to the results at an address."""
        arrays, (k, op, _) = self._arrays, self._partial
        term = arrays.generator.term(op, value)
        if not self._in_register:
            old = storage.load(address, "float64", "double", term.lanes, arrays.lane_strides[k])
            arrays.store(k, address, self._combine(old, term))
            return
        with arrays.function.when(address.ne(self._place.value)):
            self.flush()
            self._total.value, self._place.value = self._start, address
        padded = term.followed_by(term.like(empty_total(op))) if term.lanes < arrays.lanes else term
        lanes = [min(lane, term.lanes) for lane in range(arrays.lanes)]
        self._total.value = self._combine(self._total.value, padded.shuffle(lanes))

    def flush(self) -> None:
        """Add any total that is held in a register to its result in memory."""
        if self._in_register:
            place, total = self._place.value, fold_lanes(self._total.value, self._combine)
            place.store(self._combine(place.load("double"), total))


class Copies:
    """Each task's copy of the results of a reduction over the first axis.

    Args:
        target: The address of the float64 array that receives the combined results.
    """

    def __init__(self, op: str, shape: Sequence[int], tasks: int, target: int) -> None:
        self._combine, self._target = np.maximum if op == "max" else np.add, target
        self.array = np.full((max(tasks, 1), math.prod(shape)), empty_total(op))

    def combine(self) -> None:
        """Reduce the copies, in task order, into the target."""
        target = (ctypes.c_double * self.array.shape[1]).from_address(self._target)
        with np.errstate(all="ignore"):
            self._combine.reduce(self.array, out=np.asarray(target))
