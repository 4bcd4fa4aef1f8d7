"""The foreach back end's loads and stores, each in its operand's format."""

from stepwell.backends.foreach.code import BLOCKS, PACKED, Builder, Op, Value
from stepwell.backends.foreach.stages import Form
from stepwell.backends.foreach.words import WORDS, Word
from stepwell.formats import noise
from stepwell.formats.dispatch import OperandStorage
from stepwell.formats.dtypes import ITEM_BYTES
from stepwell.formats.encoding import Encoding
from stepwell.formats.format import block_of
from stepwell.formats.noise import Noise
from stepwell.graph.levels import Level
from stepwell.graph.nodes import GRAD, PARAM


class Storage:
    """Emits a stage's loads and stores, one operand at a time. Call :meth:`finish` at the end."""

    def __init__(self, builder: Builder, form: Form) -> None:
        self._builder, self._form = builder, form
        self._operands = _Operands(builder, form)
        self._encoded: dict[int, Word] = {}

    def load(self, operand: int) -> Value:
        """Return an operand's values in the compute type."""
        operand = PARAM if operand == GRAD and self._form.aliased else operand
        return self._builder.cast(self._operands.load(operand).value, self._form.compute)

    def store(self, operand: int, value: Value) -> None:
        """Emit the ops that store an operand's new value in its storage format.

        A quantized operand, which is stored as codes and scales, is held back until :meth:`finish`.
        """
        word = Word(self._builder, value)
        if self._form.formats[operand].encoding:
            self._encoded[operand] = self._operands.as_float32(operand, word)
        else:
            self._operands.store({operand: word})

    def finish(self) -> None:
        """Emit the stores of the quantized slots that :meth:`store` has held back.

        They are encoded together, since an overflow in one slot resets them all.
        """
        self._operands.store(self._encoded)


class _Operands(OperandStorage[Word]):
    """Emits the foreach ops through which the storage formats read and write a job's arrays.

    It also implements ``Blocks``, the operations that a quantized format needs on each block of
    elements that share a scale, such as finding the block's maximum.
    """

    def __init__(self, builder: Builder, form: Form) -> None:
        super().__init__(WORDS, form.formats, form.outputs)
        self._builder, self._form = builder, form

    def _emit(self, op: Op) -> Word:
        return Word(self._builder, self._builder.emit(op))

    def flush_rounded(self, operand: int, rounded: Word) -> Word:
        """Return the ``rounded`` state unchanged, without flushing subnormal values to zero.

        On this back end, flushing them would take several more passes over memory.
        """
        return rounded

    def dtype(self, array: int) -> str:
        return self._form.dtypes[array]

    def read(self, array: int) -> Word:
        return self._emit(Op("load", self._form.levels[array], self.dtype(array), array=array))

    def write(self, array: int, value: Word, *, exact: bool = False) -> None:
        dtype = self.dtype(array)
        if dtype.startswith("int"):  # Wrap into range first: a device's cast may saturate.
            spare = 32 - 8 * ITEM_BYTES[dtype]
            value = (value << spare) >> spare
        self._emit(Op("store", self._form.levels[array], dtype, (value.value,), array=array))

    def as_float32(self, operand: int, value: Word) -> Word:
        return WORDS.to_float(Word(self._builder, self._builder.spread(value.value, Level.ELEMENT)))

    def noise(self, operand: int) -> Word:
        level = PACKED if block_of(self.formats) else Level.ELEMENT
        start = self._builder.number("counter")
        counter = self._builder.emit(Op("counter", level, "int32", numbers=(start,)))
        spread = Word(self._builder, self._builder.spread(counter, Level.ELEMENT))
        return noise.draw(WORDS, spread, operand)

    def load_encoded(self, operand: int, scales: int, encoding: Encoding) -> Word:
        return encoding.decode(WORDS, WORDS.to_int(self.read(operand)), self.read(scales))

    def store_encoded(
        self, operand: int, scales: int, encoding: Encoding, value: Word, kept: Word | None
    ) -> None:
        builder, each = self._builder, self.noise(operand)
        shared = builder.fill(builder.number("draw", detail=operand), BLOCKS, "int32")
        random = Noise(each, Word(builder, shared))
        codes, new_scales = encoding.encode(WORDS, self, value, random, kept)
        self.write(scales, new_scales)
        self.write(self.outputs[operand], codes)

    def cut(self, i: Word) -> Word:
        """Return the integer array ``i`` with zeros in the padding that ends each row's last block.

        A quantized format calls this to divide an array into the blocks that share a scale.
        Temporary buffers already pad each row to whole blocks, so no reshaping is needed.
        """
        return self._emit(Op("zero_padding", Level.ELEMENT, "int32", (i.value,)))

    def block_max(self, i: Word) -> Word:
        return self._emit(Op("block_max", BLOCKS, "int32", (i.value,), flat=True))
