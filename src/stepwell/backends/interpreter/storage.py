"""The interpreter's loads and stores, each in its operand's format."""

from collections.abc import Mapping
from typing import Any

from stepwell.backends.library.codec import Codec, Noise
from stepwell.backends.library.views import View
from stepwell.formats import compensated, stochastic
from stepwell.graph.nodes import FIRST_SLOT, PARAM
from stepwell.jobs import namespace


class Stored:
    def __init__(self, view: View) -> None:
        self._view, self._job, self._codec = view, view.job, Codec(view.like)

    def load(self, operand: int) -> Any:
        codec, (_, companion, block) = self._codec, self._job.formats[operand]
        value = self._view.get(operand)
        if companion is None:
            return value
        more, dtype = self._view.get(companion), self._job.buffers[operand].dtype
        if block:
            return codec.decode(value, more)
        return compensated.join(codec, codec.to_float(value), codec.to_int(more), dtype)

    def store(self, values: Mapping[int, Any]) -> None:
        """Store a new value for each of some operands."""
        job, codec, step = self._job, self._codec, self._view.step()
        wide = {k: self._settled(k, x) for k, x in values.items()}
        kept = codec.encodable([x for k, x in wide.items() if job.formats[k].block])
        for operand, value in wide.items():
            self._store(operand, value, step, kept)

    def _settled(self, operand: int, value: Any) -> Any:
        """Return a value as an array that no other store can change."""
        job, codec, bulk = self._job, self._codec, bool(self._job.level(operand).axes)
        value = codec.cast(value, job.compute if bulk else "float64")
        if operand < FIRST_SLOT or not bulk or job.setting.differentiable:
            return value
        plain = job.formats[operand].method == "nearest"  # Other formats flush for themselves.
        return codec.flushed(value, job.compute) if plain else namespace.copy(value)

    def _store(self, operand: int, value: Any, step: Any, kept: Any) -> None:
        job, codec, view = self._job, self._codec, self._view
        output, (method, companion, block) = job.outputs[operand], job.formats[operand]
        if method != "nearest":
            value = namespace.broadcast(value, view.like.shape)
        if (dtype := job.buffers[output].dtype) != "float64":
            value = codec.to_float(value)  # As the kernels round.
        if method == "stochastic":
            rounded = stochastic.rounded(codec, value, dtype, self._noise(operand, step).each)
            rounded = rounded if operand == PARAM else stochastic.flushed(codec, rounded)
            value = (
                codec.straight_through(value, rounded) if job.setting.differentiable else rounded
            )
        elif companion is not None:
            if block:
                value, more = codec.encode(value, self._noise(operand, step), kept)
            else:
                value, more = compensated.split(codec, value, dtype)
            view.put(companion, more)
        view.put(output, value)

    def _noise(self, operand: int, step: Any) -> Noise:
        job = self._job
        index = self._codec.indices(self._view.rows, job.buffers[PARAM].shape, job.identity)
        return self._codec.noise(index, job.key, step, operand)
