"""A Triton kernel's loads and stores of a tile, each in its operand's storage format."""

from collections.abc import Mapping
from typing import NamedTuple

from stepwell.backends.kernels.generator import KernelBits
from stepwell.backends.triton import storage
from stepwell.backends.triton.generator import TritonGenerator, Value
from stepwell.backends.triton.table import KernelKey
from stepwell.formats import noise
from stepwell.formats.dispatch import OperandStorage
from stepwell.formats.encoding import Encoding
from stepwell.formats.noise import Noise


class Tile(NamedTuple):
    """The elements that a task works on at once. If a slot is encoded, each row is one block.

    Attributes:
        places: For each array, the pointers to its elements, or to a column of its scales. If
            noise is needed, the elements' indices follow as if they were one more array.
        mask: Which elements exist, or ``None`` if all do.
        row_mask: Which rows exist, or ``None`` if all do.
        gradient: The gradient with its duplicate rows summed, if it is sparse.
    """

    places: dict[int, str]
    mask: str | None
    row_mask: str | None = None
    gradient: Value | None = None


class TileStorage(OperandStorage[Value]):
    """Loads and stores one tile of each operand. It is also the ``Blocks`` of an encoding.

    Args:
        noise_key: The ``noise.step_key`` of this step, if any store needs noise.
    """

    def __init__(
        self, generator: TritonGenerator, kind: KernelKey, tile: Tile, noise_key: Value | None
    ) -> None:
        super().__init__(KernelBits(generator), kind.formats, kind.outputs)
        self._generator, self._kind, self._tile, self._noise_key = generator, kind, tile, noise_key

    def load(self, operand: int) -> Value:
        """Return an operand's values in the compute dtype."""
        return self._generator.convert(super().load(operand), self._kind.compute)

    def store(self, values: Mapping[int, Value]) -> None:
        """Store new values, after a barrier that waits until every thread has read the old ones.

        Triton divides each load and store among the threads in its own way. So the thread that
        writes an element may not be the only one that reads it, and may not read it at all.
        """
        if values:
            self._generator.function.barrier()
        super().store(values)

    def store_nearest(self, operand: int, value: Value) -> None:
        super().store_nearest(operand, self._generator.flushed(operand, value))

    def dtype(self, array: int) -> str:
        return self._kind.operands[array].dtype

    def read(self, array: int) -> Value:
        return self._read(array, self._kind.compute, self._tile.mask)

    def _read(self, array: int, compute: str, mask: str | None) -> Value:
        f, dtype = self._generator.function, self.dtype(array)
        name = storage.load(f, self._tile.places[array], dtype, compute, mask)
        return self._generator.named(name, "int32" if dtype.startswith("int") else compute)

    def write(self, array: int, value: Value, *, exact: bool = False) -> None:
        self._write(array, value, self._tile.mask)

    def _write(self, array: int, value: Value, mask: str | None) -> None:
        f = self._generator.function
        storage.store(f, self._tile.places[array], self.dtype(array), str(value), mask)

    def as_float32(self, operand: int, value: Value) -> Value:
        # A value may be one column for the whole tile. The OR with zeros broadcasts it.
        zeros = f"tl.full({self._tile.places[self.outputs[operand]]}.shape, 0, tl.int32)"
        bits = self.bits.bits(self.bits.to_float(value))
        return self.bits.floats(self._generator.let(f"{bits} | {zeros}", "int32"))

    def noise(self, operand: int) -> Value:
        assert self._noise_key is not None
        indices = self._tile.places[len(self._kind.operands)]
        index = self._generator.let(f"({indices}).to(tl.int32)", "int32")
        return noise.draw(self.bits, noise.spread(index) + self._noise_key, operand)

    def load_encoded(self, operand: int, scales: int, encoding: Encoding) -> Value:
        codes = self.read(operand)
        return encoding.decode(self.bits, codes, self._read(scales, "float32", self._tile.row_mask))

    def store_encoded(
        self, operand: int, scales: int, encoding: Encoding, value: Value, kept: Value | None
    ) -> None:
        assert self._noise_key is not None
        random = Noise(self.noise(operand), noise.shared_draw(self.bits, self._noise_key, operand))
        codes, new_scales = encoding.encode(self.bits, self, value, random, kept)
        self._write(scales, new_scales, self._tile.row_mask)
        self.write(self.outputs[operand], codes)

    def cut(self, i: Value) -> Value:
        mask = self._tile.mask
        return self._generator.let(f"tl.where({mask}, {i}, 0)", "int32") if mask else i

    def block_max(self, i: Value) -> Value:
        return self._generator.let(f"tl.max({i}, 1, keep_dims=True)", "int32")
