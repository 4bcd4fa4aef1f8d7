"""The interpreter's loads and stores, each in its operand's format."""

from collections.abc import Mapping

from stepwell.backends.library.codec import Codec
from stepwell.backends.library.views import View
from stepwell.formats.dispatch import OperandStorage
from stepwell.formats.encoding import Encoding
from stepwell.formats.noise import Noise
from stepwell.graph.nodes import FIRST_SLOT, PARAM
from stepwell.jobs import namespace
from stepwell.types import Array


class ViewStorage(OperandStorage[Array]):
    """Loads and stores all the elements that a step visits, as whole arrays."""

    def __init__(self, view: View) -> None:
        self._view, self._job, self._codec = view, view.job, Codec(view.like)
        super().__init__(self._codec, view.job.formats, view.job.outputs)

    def store(self, values: Mapping[int, Array]) -> None:
        super().store({k: self._snapshot(k, x) for k, x in values.items()})

    def _snapshot(self, operand: int, value: Array) -> Array:
        """Convert a new value to the compute type, in memory that no other store overwrites.

        A slot's new value may be a view of another operand, such as the old weight. Subnormals
        are flushed here for a slot that rounds to nearest, since that also makes a copy.
        """
        job, codec, has_axes = self._job, self._codec, bool(self._job.level(operand).axes)
        value = codec.cast(value, job.compute if has_axes else "float64")
        if operand < FIRST_SLOT or not has_axes or job.setting.differentiable:
            return value
        if self.formats[operand].method == "nearest":
            return codec.flushed(value, job.compute)
        return namespace.copy(value)

    def store_nearest(self, operand: int, value: Array) -> None:
        if self.dtype(self.outputs[operand]) != "float64":
            value = self._codec.to_float(value)  # The kernels also round to float32 first.
        super().store_nearest(operand, value)

    def store_rounded(self, operand: int, rounded: Array, unrounded: Array) -> None:
        rounded = self.flush_rounded(operand, rounded)
        if self._job.setting.differentiable:
            rounded = self._codec.straight_through(unrounded, rounded)
        self.write(self.outputs[operand], rounded)

    def dtype(self, array: int) -> str:
        return self._job.buffers[array].dtype

    def read(self, array: int) -> Array:
        return self._view.get(array)

    def write(self, array: int, value: Array, *, exact: bool = False) -> None:
        self._view.put(array, value)

    def as_float32(self, operand: int, value: Array) -> Array:
        return self._codec.to_float(namespace.broadcast(value, self._view.like.shape))

    def noise(self, operand: int) -> Array:
        return self._draw(operand).each

    def _draw(self, operand: int) -> Noise[Array]:
        job = self._job
        index = self._codec.indices(self._view.rows, job.buffers[PARAM].shape, job.placement)
        return self._codec.noise(index, job.key, self._view.step(), operand)

    def load_encoded(self, operand: int, scales: int, encoding: Encoding) -> Array:
        return self._codec.decode(encoding, self.read(operand), self.read(scales))

    def store_encoded(
        self, operand: int, scales: int, encoding: Encoding, value: Array, kept: Array | None
    ) -> None:
        codes, new_scales = self._codec.encode(encoding, value, self._draw(operand), kept)
        self.write(scales, new_scales)
        self.write(self.outputs[operand], codes)
