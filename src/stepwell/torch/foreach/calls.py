"""Turns foreach instructions into calls into torch, with all arguments bound. No call allocates."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stepwell.backends.foreach.code import BLOCKS, LISTED
from stepwell.backends.foreach.columns import Column, each, wrapped
from stepwell.backends.foreach.placement import Instruction, Place
from stepwell.formats import noise
from stepwell.torch.compat import foreach
from stepwell.torch.foreach.memory import Memory, device_of

Call = Callable[[], object]
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": torch.amax,
    "norm": torch.linalg.vector_norm,
}
# Below this weight on the new value, lerp differs visibly from torch's mul and add, because it does
# not round the old value's factor.
_LEAST_LERP = 0.05
_FLOAT32_MAX = torch.finfo(torch.float32).max


def fitted(column: Column, dtype: str) -> Column:
    """Convert a number, or a list of them, to scalar arguments for torch ops on ``dtype``.

    The result is an int for int32, and otherwise a float. For float32, a value that is too large
    becomes an infinity, since torch would raise an error for it.
    """
    if isinstance(column, list):
        return [fitted(number, dtype) for number in column]
    if dtype == "int32":
        return int(column)
    too_large = dtype == "float32" and abs(column) > _FLOAT32_MAX
    return math.copysign(math.inf, column) if too_large else float(column)


class Calls:
    """The prepared calls for one part, that is, for one piece of code on one list of jobs.

    Attributes:
        reported: Receives the sums that the host needs: a row for each sum, a column for each job.
    """

    def __init__(self, memory: Memory) -> None:
        self.part = part = memory.part
        self._memory, code = memory, part.code
        self._count, self._device = len(part.columns.jobs), device_of(part)
        self.reported = self._new(len(code.reports), self._count) if code.reports else None
        found = part.columns.evaluate(code.nodes, code.numbers)
        self._calls: list[Call] = []
        for one in code.instructions:
            dtype = (one.args[0] if one.args else one.out).dtype
            self._calls += self._bind(one, *(fitted(found[i], dtype) for i in one.numbers))

    def run(self) -> None:
        for call in self._calls:
            call()

    def _new(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=getattr(torch, self.part.form.compute), device=self._device)

    def _bind(self, one: Instruction, *numbers: Column) -> Iterator[Call]:
        """Yield the calls for one instruction, given the values of its scalar arguments."""
        name, out, args, _ = one
        flat, listed = self._memory.flat, self._memory.listed
        if name in _REDUCTIONS:
            yield from self._reduce(name, out, *args)
        elif name == "blend":
            yield from self._blend(one, *numbers)
        elif name == "report":
            assert self.reported is not None
            yield partial(self.reported[out.number].copy_, flat(*args))
        elif name == "fill":
            varies = isinstance(numbers[0], list)
            yield partial(flat(out).fill_, 0 if varies else numbers[0])
            if varies:
                yield partial(foreach("add_"), listed(out), *numbers)
        elif name == "counter":
            yield from self._counter(out, *numbers)
        elif name == "zero_padding":
            yield flat(out).zero_
            yield partial(foreach("copy_"), listed(out), listed(*args))
        elif name == "block_max":
            yield partial(torch.amax, flat(*args), dim=1, keepdim=True, out=flat(out))
        elif name == "masked_fill":
            yield partial(flat(out).masked_fill_, flat(args[1]), *numbers)
        elif name == "copy" and self._is_flat(one):
            yield partial(flat(out).copy_, flat(*args))
        elif name == "copy":
            yield partial(foreach("copy_"), listed(out), listed(*args))
        else:
            yield self._elementwise(one, *numbers)

    def _is_flat(self, one: Instruction, *numbers: Column) -> bool:
        """Tell whether instruction ``one`` can run as a single torch op and not as a foreach op.

        It can if all its arrays are temporary buffers with matching elements, each covering all the
        jobs, and each of its scalar arguments ``numbers`` is the same for every job.
        """
        levels = (one.out.level, BLOCKS)
        alike = all(x.temporary and x.level in levels for x in (one.out, *one.args))
        return alike and list not in map(type, numbers)

    def _elementwise(self, one: Instruction, *numbers: Column) -> Call:
        name, out, args, _ = one
        if name not in LISTED or self._is_flat(one, *numbers):
            keywords: dict[str, Any] = {"out": self._memory.flat(out)}
            if name in ("add_scaled", "addcmul", "addcdiv"):
                keywords["alpha" if name == "add_scaled" else "value"], numbers = numbers[0], ()
            function = getattr(torch, name.removesuffix("_scaled"))
            return partial(function, *map(self._memory.flat, args), *numbers, **keywords)
        lists = list(map(self._memory.listed, args))
        if name != "add_scaled":
            return partial(foreach(f"{name}_"), *lists, *numbers)
        if isinstance(numbers[0], list):  # Only addcmul takes a different factor for each tensor.
            return partial(
                foreach("addcmul_"), *lists, [self._new().fill_(1)] * self._count, *numbers
            )
        return partial(foreach("add_"), *lists, alpha=numbers[0])

    def _blend(self, one: Instruction, old: Column, new: Column) -> Iterator[Call]:
        """Yield the calls for ``old * out + new * x``, where the two factors add up to 1."""
        if all(_LEAST_LERP <= share < 0.5 for share in each(new, 1)):
            yield self._elementwise(one._replace(name="lerp"), new)
        else:
            yield self._elementwise(Instruction("mul", one.out, (one.out,)), old)
            yield self._elementwise(one._replace(name="add_scaled"), new)

    def _reduce(self, name: str, out: Place, source: Place) -> Iterator[Call]:
        """Yield a torch call for each job that reduces ``source`` into ``out`` by the op ``name``.

        torch's foreach reductions are not used, since they allocate their results and take no axes.
        """
        reduced, function = source.level.axes - out.level.axes, _REDUCTIONS[name]
        for x, result in zip(self._memory.listed(source), self._memory.listed(out), strict=True):
            if axes := [axis for axis in range(x.ndim) if axis in reduced]:
                yield partial(function, x, dim=axes, keepdim=True, out=result)
            else:  # torch would take an empty list to mean all axes.
                yield (
                    partial(torch.abs, x, out=result)
                    if name == "norm"
                    else partial(result.copy_, x)
                )

    def _counter(self, out: Place, starts: Column) -> Iterator[Call]:
        """Yield the calls that fill ``out`` with the counters that are hashed into rounding noise.

        An element gets its job's value in ``starts``, plus ``noise.spread`` of its index in its
        tensor. ``spread`` is linear, so one ``arange`` over the whole buffer serves all the
        tensors.
        """
        flat, factor = self._memory.flat(out), noise.spread(1)
        pairs = zip(each(starts, self._count), self._memory.layout(out).offsets, strict=True)
        shifts = [wrapped(start - offset * factor) for start, offset in pairs]
        yield partial(torch.arange, len(flat), out=flat)
        yield partial(flat.mul_, factor)
        yield partial(foreach("add_"), self._memory.listed(out), shifts)
