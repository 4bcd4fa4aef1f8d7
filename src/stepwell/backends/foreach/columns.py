"""Working out scalars on the host, in float64, for many jobs at once."""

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

Column = Any  # One number for all jobs, or else a list with one for each.
Read = Callable[[list[Any]], list[float]]  # Gives the values of arrays that hold one number each.


def collapsed(values: list[Any]) -> Column:
    return values[0] if values.count(values[0]) == len(values) else values


def each(column: Column, count: int) -> Iterable[Any]:
    return column if isinstance(column, list) else repeat(column, count)


def wrapped(word: int) -> int:
    """Return the int32 with the low bits of an integer."""
    return (word + (1 << 31)) % (1 << 32) - (1 << 31)


class Columns:
    """The scalars of some jobs that have one setting. It reads each array once, when first asked.

    Args:
        scale: The clipping factor.
        summed: Gives a job's completed sum by its node.
    """

    def __init__(
        self, jobs: Sequence[Job], read: Read, scale: float, summed: Callable[[Job, int], float]
    ) -> None:
        self.jobs, self._read, self._scale, self._summed = jobs, read, scale, summed
        self._leaves: dict[tuple[str, int | str], Column] = {}

    def among(self, members: Sequence[int]) -> "Columns":
        """Return those of some of the jobs, given by their positions in order."""
        if len(members) == len(self.jobs):
            return self
        part = Columns([self.jobs[n] for n in members], self._read, self._scale, self._summed)
        for key, column in self._leaves.items():
            picked = [column[n] for n in members] if isinstance(column, list) else [column]
            part._leaves[key] = collapsed(picked)
        return part

    def values(self, nodes: Sequence[Node], roots: Sequence[int]) -> list[Column]:
        """Evaluate some nodes, whose reductions must be complete."""
        sums = {i for i, node in enumerate(nodes) if node.op in REDUCTIONS}
        found = self.evaluate(nodes, ancestors(nodes, roots, sums))
        return [found[i] for i in roots]

    def evaluate(self, nodes: Sequence[Node], order: Sequence[int]) -> dict[int, Column]:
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

    def _map(self, function: Callable[..., Any], *args: Column) -> Column:
        if list not in map(type, args):
            return function(*args)
        return collapsed(list(map(function, *(each(arg, len(self.jobs)) for arg in args))))

    def leaf(self, op: str, detail: int | str = 0) -> Column:
        if (op, detail) not in self._leaves:
            self._leaves[op, detail] = collapsed(self._find(op, detail))
        return self._leaves[op, detail]

    def _find(self, op: str, detail: Any) -> list[Any]:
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
            case "fact" if jobs[0].count is None:
                return [job.step for job in jobs]
            case "fact":
                return [count + 1 for count in self._read([job.count for job in jobs])]
            case "load":
                return self._read([job.arrays[detail] for job in jobs])
            case "new":
                return [bool(job.new >> detail & 1) for job in jobs]
            case "property":
                return [float(job.properties[detail]) for job in jobs]
            case "summed":
                return [self._summed(job, detail) for job in jobs]
            case "size":
                axes = set(map(int, detail.split()))
                shapes = (enumerate(job.buffers[PARAM].shape) for job in jobs)
                return [float(math.prod(n for axis, n in x if axis in axes)) for x in shapes]
        return self._words(op, detail)

    def _words(self, op: str, operand: int) -> list[int]:
        """Return each first element's counter for the noise, or else an operand's shared draw."""
        steps = np.array([*each(self.leaf("fact", "step"), len(self.jobs))]).astype(np.int64)
        codec, keys = Codec(steps), np.array([job.key for job in self.jobs], np.int32)
        keys = noise.step_key(codec, keys, codec.to_int(steps))
        if op == "draw":
            return list(noise.shared_draw(codec, keys, operand).tolist())
        origins = codec.to_int(np.array([job.identity.origin for job in self.jobs], np.int64))
        return list((keys + noise.spread(origins)).tolist())
