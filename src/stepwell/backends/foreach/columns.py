"""Computes a rule's scalars on the CPU, in float64, for many parameters at once."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from stepwell.backends.library.codec import Codec
from stepwell.formats import noise
from stepwell.graph.floats import ON_FLOATS
from stepwell.graph.nodes import PARAM, REDUCTIONS, Node, ancestors
from stepwell.jobs.job import Job
from stepwell.types import Array

# The values of one scalar: a single number if all jobs agree, or else a list with one for each.
Column = Any
# A function that reads arrays of one element each, and returns their values.
Read = Callable[[list[Array]], list[float]]


def collapsed(values: list[float]) -> Column:
    """Shorten a scalar's per-job values to a single number if all are equal, else keep the list."""
    return values[0] if values.count(values[0]) == len(values) else values


def each(column: Column, count: int) -> Iterable[Any]:
    """Iterate over a scalar's value for each of ``count`` jobs.

    ``column`` is either a list with a value for each job, or a single number that they all share.
    """
    return column if isinstance(column, list) else repeat(column, count)


def wrapped(word: int) -> int:
    """Wrap an integer to the int32 that has the same low 32 bits."""
    return (word + (1 << 31)) % (1 << 32) - (1 << 31)


class Columns:
    """Evaluates scalar nodes for some jobs (parameter updates) that share their hyperparameters.

    Each input is read once, when it is first needed.

    Args:
        read: Reads the values of arrays that have one element.
        scale: The factor by which gradient clipping scales the gradients.
        summed: Returns the result of a job's finished reduction, given the node.
    """

    def __init__(
        self, jobs: Sequence[Job], read: Read, scale: float, summed: Callable[[Job, int], float]
    ) -> None:
        self.jobs, self._read, self._scale, self._summed = jobs, read, scale, summed
        self._leaves: dict[tuple[str, int | str], Column] = {}

    def among(self, members: Sequence[int]) -> "Columns":
        """Return the ``Columns`` of only the jobs at these positions, given in rising order."""
        if len(members) == len(self.jobs):
            return self
        part = Columns([self.jobs[n] for n in members], self._read, self._scale, self._summed)
        for key, column in self._leaves.items():
            picked = [column[n] for n in members] if isinstance(column, list) else [column]
            part._leaves[key] = collapsed(picked)
        return part

    def values(self, nodes: Sequence[Node], roots: Sequence[int]) -> list[Column]:
        """Evaluate the scalar nodes ``roots``. Any reductions that they use must be finished."""
        sums = {i for i, node in enumerate(nodes) if node.op in REDUCTIONS}
        found = self.evaluate(nodes, ancestors(nodes, roots, sums))
        return [found[i] for i in roots]

    def evaluate(self, nodes: Sequence[Node], order: Sequence[int]) -> dict[int, Column]:
        """Evaluate the nodes in ``order``, which lists arguments before their uses."""
        found: dict[int, Column] = {}
        for i in order:
            op, args, _, detail = nodes[i]
            if op in REDUCTIONS:
                found[i] = self.leaf("summed", i)
            elif op.startswith("repeated"):
                factors = (found[arg] for arg in args)
                found[i] = self._map(lambda *x: math.prod(x), self.leaf("size", detail), *factors)
            elif args:
                found[i] = self._map(ON_FLOATS[op], *(found[arg] for arg in args))
            else:
                found[i] = self.leaf(op, detail)
        return found

    def _map(self, function: Callable[..., float], *args: Column) -> Column:
        if list not in map(type, args):
            return function(*args)
        return collapsed(list(map(function, *(each(arg, len(self.jobs)) for arg in args))))

    def leaf(self, op: str, detail: int | str = 0) -> Column:
        """Return the jobs' values of a graph input, such as a hyperparameter or the step count.

        ``op`` and ``detail`` are the fields of the input's node. The result, which is cached, is a
        single number if all the jobs agree, or else a list with one number for each job.
        """
        if (op, detail) not in self._leaves:
            self._leaves[op, detail] = collapsed(self._find(op, detail))
        return self._leaves[op, detail]

    def _find(self, op: str, detail: Any) -> list[float]:
        jobs = self.jobs
        match op:
            case "const":
                return [float.fromhex(detail)]
            case "number":
                return [jobs[0].setting.numbers[detail]]
            case "single":
                return [jobs[0].compute == "float32"]
            case "fact" if detail == "scale":
                return [self._scale]
            case "fact" if jobs[0].live.count is None:
                return [job.live.step for job in jobs]
            case "fact":
                return [count + 1 for count in self._read([job.live.count for job in jobs])]
            case "load":
                return self._read([job.live.arrays[detail] for job in jobs])
            case "new":
                return [bool(job.live.new >> detail & 1) for job in jobs]
            case "property":
                return [float(job.properties[detail]) for job in jobs]
            case "summed":
                return [self._summed(job, detail) for job in jobs]
            case "size":
                axes = set(map(int, detail.split()))
                shapes = (enumerate(job.buffers[PARAM].shape) for job in jobs)
                return [float(math.prod(n for axis, n in x if axis in axes)) for x in shapes]
        return self._words(op, detail)

    def _words(self, op: str, operand: int) -> list[float]:
        """Return an integer for each job that seeds stochastic rounding at this step.

        If ``op`` is ``"draw"``, it is the random number that all elements of the array ``operand``
        share. Otherwise it is the counter that is hashed to get the noise of the job's first
        element.
        """
        steps = np.array([*each(self.leaf("fact", "step"), len(self.jobs))]).astype(np.int64)
        codec, keys = Codec(steps), np.array([job.key for job in self.jobs], np.int32)
        keys = noise.step_key(codec, keys, codec.to_int(steps))
        if op == "draw":
            return list(noise.shared_draw(codec, keys, operand).tolist())
        origins = codec.to_int(np.array([job.placement.origin for job in self.jobs], np.int64))
        return list((keys + noise.spread(origins)).tolist())
