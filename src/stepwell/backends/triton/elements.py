"""A Triton kernel's loads and stores of a tile, each in its operand's storage format."""

from collections.abc import Mapping
from typing import NamedTuple

from stepwell.backends.kernels.generator import KernelBits
from stepwell.backends.triton import storage
from stepwell.backends.triton.generator import TritonGenerator, Value
from stepwell.backends.triton.table import DENSE_TILE, KernelKey
from stepwell.formats import noise, stochastic
from stepwell.formats.dispatch import OperandStorage
from stepwell.formats.encoding import Encoding
from stepwell.formats.noise import Noise
from stepwell.graph.nodes import FIRST_SLOT


class Tile(NamedTuple):
    """The elements that a task works on at once. If a slot is encoded, each row is one block.

    Attributes:
        places: For each array, the pointers to its elements, or to a column of its scales. If
            noise is needed, the counters of ``noise.draw`` follow as if they were one more array.
        mask: Which elements exist, or ``None`` if all do.
        row_mask: Which rows exist, or ``None`` if all do.
        gradient: The gradient with its duplicate rows summed, if it is sparse.
        pairs: For some bfloat16 arrays of a whole ``DENSE_TILE``, pointers to pairs of elements.
    """

    places: dict[int, str]
    mask: str | None
    row_mask: str | None = None
    gradient: Value | None = None
    pairs: Mapping[int, str] = {}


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
        # Beside encoded slots, storing the weights last takes fewer registers.
        is_encoded = any(self.formats[k].encoding for k in values)
        super().store(dict(reversed([*values.items()])) if is_encoded else values)

    def store_nearest(self, operand: int, value: Value) -> None:
        super().store_nearest(operand, self._generator.flushed(operand, value))

    def store_stochastic(self, operand: int, value: Value) -> None:
        if operand >= FIRST_SLOT and self.dtype(output := self.outputs[operand]) == "bfloat16":
            rounded = stochastic.flushed_bfloat16(self.bits, value, self.noise(operand))
            self.write(output, rounded, exact=True)
        else:
            super().store_stochastic(operand, value)

    def dtype(self, array: int) -> str:
        return self._kind.operands[array].dtype

    def read(self, array: int) -> Value:
        if pairs := self._tile.pairs.get(array):
            name = storage.load_pairs(self._generator.function, pairs)
            return self._generator.named(name, "float32")
        return self._read(array, self._kind.compute, self._tile.mask)

    def _read(self, array: int, compute: str, mask: str | None) -> Value:
        f, dtype = self._generator.function, self.dtype(array)
        name = storage.load(f, self._tile.places[array], dtype, compute, mask)
        return self._generator.named(name, "int32" if dtype.startswith("int") else compute)

    def write(self, array: int, value: Value, *, exact: bool = False) -> None:
        if exact and (pairs := self._tile.pairs.get(array)):
            storage.store_pairs(self._generator.function, pairs, str(value), DENSE_TILE)
        else:
            self._write(array, value, self._tile.mask, exact=exact)

    def _write(self, array: int, value: Value, mask: str | None, *, exact: bool = False) -> None:
        f, place = self._generator.function, self._tile.places[array]
        storage.store(f, place, self.dtype(array), str(value), mask, exact=exact)

    def as_float32(self, operand: int, value: Value) -> Value:
        # A value may be one column for the whole tile. The OR with zeros broadcasts it.
        zeros = f"tl.full({self._tile.places[self.outputs[operand]]}.shape, 0, tl.int32)"
        bits = self.bits.bits(self.bits.to_float(value))
        return self.bits.floats(self._generator.let(f"{bits} | {zeros}", "int32"))

    def noise(self, operand: int) -> Value:
        counters = self._generator.let(self._tile.places[len(self._kind.operands)], "int32")
        return noise.draw(self.bits, counters, operand)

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
