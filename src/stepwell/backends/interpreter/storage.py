"""The interpreter's loads and stores, each in its operand's format."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from stepwell.backends.codec import Codec
from stepwell.backends.framework import Framework
from stepwell.backends.jobs import Job
from stepwell.formats import blocks, compensated, noise, stochastic
from stepwell.graph.nodes import PARAM, Level


class Stored:
    """A job's arrays, at the ``rows`` that an index picks. ``like`` has the shape of those."""

    def __init__(
        self, framework: Framework, job: Job, arrays: Sequence[Any], rows: Any, like: Any
    ) -> None:
        self._framework, self._job, self._arrays = framework, job, arrays
        self._rows, self._shape, self._codec = rows, tuple(like.shape), Codec(framework, like)

    def load(self, operand: int) -> Any:
        codec, (method, companion) = self._codec, self._job.formats[operand]
        value = self._arrays[operand][self._rows]
        if companion is None:
            return value
        more = self._arrays[companion][self._rows]
        if method == "coded":
            return codec.decode(value, more)
        dtype = self._job.buffers[operand].dtype
        return compensated.join(codec, codec.to_float(value), codec.to_int(more), dtype)

    def store(self, values: Mapping[int, Any], step: Any) -> None:
        """Store a new value for each of some operands."""
        codec, methods = self._codec, self._job.formats
        coded = [codec.to_float(x) for k, x in values.items() if methods[k].method == "coded"]
        kept = blocks.codable(codec, coded) if coded else None
        for operand, value in values.items():
            self._store(operand, value, step, kept)

    def _store(self, operand: int, value: Any, step: Any, kept: Any) -> None:
        job, codec = self._job, self._codec
        output, (method, companion) = job.outputs[operand], job.formats[operand]
        if (dtype := job.buffers[output].dtype) != "float64":
            value = codec.to_float(value)  # As the kernels round.
        if method != "nearest":
            value = self._framework.broadcast(value, self._shape)
        if method == "stochastic":
            rounded = stochastic.rounded(codec, value, dtype, self._noise(operand, step))
            rounded = rounded if operand == PARAM else stochastic.flushed(codec, rounded)
            value = (
                self._straight_through(value, rounded) if job.setting.differentiable else rounded
            )
        elif companion is not None:
            if method == "coded":
                value, more = codec.encode(value, self._noise(operand, step), kept)
            else:
                value, more = compensated.split(codec, value, dtype)
            self._write(companion, self._rows, more)
        self._write(
            output, ... if job.program.levels[operand] is Level.TENSOR else self._rows, value
        )

    def _straight_through(self, exact: Any, rounded: Any) -> Any:
        """Return the rounded value, with the derivative of the exact one, as a cast does."""
        codec = self._codec
        constant = codec.floats(codec.bits(exact))  # Autograd does not follow a view as integers.
        return codec.where(abs(exact) < math.inf, exact + (rounded - constant), exact)

    def _write(self, k: int, where: Any, value: Any) -> None:
        array = self._arrays[k]
        array[where] = self._framework.convert(value, self._job.buffers[k].dtype, array)

    def _noise(self, operand: int, step: Any) -> Any:
        job, codec = self._job, self._codec
        assert job.identity is not None
        rows, shape = () if self._rows is ... else self._rows, job.buffers[PARAM].shape
        index = codec.indices(rows, shape, job.identity.origin, job.identity.strides)
        key = noise.step_key(codec, job.key, codec.to_int(codec.cast(step, "int64")))
        return noise.draw(codec, noise.spread(index) + key, operand)
