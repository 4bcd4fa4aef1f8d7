"""A CPU pass's loads and stores of elements, each in its operand's storage format."""

import math
from collections.abc import Callable

from stepwell.backends.cpu import storage
from stepwell.backends.cpu.encodings import BlockCoder, Int8Coder, Int8Rows, coder_for
from stepwell.backends.cpu.loops import Arrays
from stepwell.backends.cpu.table import JobWord, key_word
from stepwell.backends.kernels.arrangement import Layout
from stepwell.backends.kernels.expressions import loaded_at, stored_at
from stepwell.backends.kernels.generator import KernelBits
from stepwell.backends.llvm.ir import Val, Variable, vector
from stepwell.formats import noise
from stepwell.formats.dispatch import OperandStorage
from stepwell.formats.dtypes import ITEM_BYTES
from stepwell.formats.encoding import Encoding, encodable
from stepwell.formats.format import block_of
from stepwell.graph.levels import Level
from stepwell.graph.nodes import FIRST_SLOT
from stepwell.plan.program import Pass, Program

Body = Callable[[list[Val], int], None]  # Writes a loop's body, given addresses and lanes.
Span = tuple[Val, Val] | None  # A range of elements, or None for a whole row.
_WIDEST_SHORT_ROW = 127


class _ShortNanBits(KernelBits[Val]):
    """Skips the test for NaNs in stochastic rounding, where :func:`_has_short_nans` allows it."""

    def canonical_bits(self, x: Val) -> Val:
        return self.bits(x)


def _has_short_nans(program: Program, layout: Layout) -> bool:
    """Return True if every NaN that this kernel can compute has zeros in its low 16 bits.

    Stochastic rounding to bfloat16 adds noise to those bits. If they are zero, the sum cannot carry
    and spoil the NaN, so the kernel need not test for NaNs. A CPU creates only such NaNs, and
    passes others on unchanged, so only an input of more than 16 bits can bring in another kind.
    """
    narrow = all(one.method != "compensated" for one in layout.formats) and all(
        layout.operands[node.index].dtype in ("bfloat16", "int8")
        for node in program.nodes
        if node.op == "load"
    )
    return narrow and all(node.detail != "scale" for node in program.nodes)


class Elements:
    """Writes a pass's loop over elements, and holds what all of its vectors have in common.

    If a slot is encoded, the loop goes a block at a time.

    Attributes:
        coders: The coder of each encoded operand.
        position: While a block is being written, how many of its elements are done.
    """

    position: Variable

    def __init__(self, arrays: Arrays, program: Program, one_pass: Pass) -> None:
        self.arrays, self._function, layout = arrays, arrays.function, arrays.layout
        bits = _ShortNanBits if _has_short_nans(program, layout) else KernelBits[Val]
        self.bits = bits(arrays.generator)
        self.coders = {
            k: coder_for(self._function, self.bits, one.encoding, arrays.lanes)
            for k, one in enumerate(layout.formats)
            if one.encoding
        }
        loaded = loaded_at(program, one_pass, Level.ELEMENT)
        stored = stored_at(program, one_pass, Level.ELEMENT)
        self._decoded = {k: coder for k, coder in self.coders.items() if k in loaded}
        self._encoded = {k: coder for k, coder in self.coders.items() if k in stored}
        touched = {
            *loaded,
            *(layout.outputs[k] for k in stored),
            *(k for k, _, _ in one_pass.partials),
            *(one.companion or 0 for one in layout.formats if one.method == "compensated"),
        }
        self._weaves = (
            arrays.lanes > 1
            and layout.compute == "float32"
            and all(coder.can_weave for coder in self.coders.values())
            and all(
                arrays.dtypes[k] in storage.WOVEN and layout.operands[k].contiguous for k in touched
            )
        )
        if layout.noisy:
            self._prepare_noise()
        self._waiting_at: Val | None = None  # A short row's place in the buffers of `Int8Rows`.

    def each_row(self, start: Val, end: Val, write_row: Callable[[list[Val]], None]) -> None:
        """Write a loop over a dense tensor's rows. ``write_row`` gets the addresses of one."""
        f, arrays, layout = self._function, self.arrays, self.arrays.layout
        is_short = 0 < layout.width <= _WIDEST_SHORT_ROW and layout.rank == 1
        are_plain = all(
            type(coder) is Int8Coder and layout.operands[k].contiguous
            for k, coder in self._encoded.items()
        )
        if not (self._encoded and is_short and are_plain):
            with f.loop(start, end) as row:
                write_row(arrays.row(row))
            return
        size = max(1 << (layout.width - 1).bit_length(), 8)
        coders = {k: Int8Rows(f, self.bits, x.encoding, x.lanes) for k, x in self._encoded.items()}
        for k, coder in coders.items():
            coder.allocate_rows(size)
            self.coders[k] = self._encoded[k] = coder
        self._decoded = {k: self.coders[k] for k in self._decoded}
        with f.loop(start, end, Int8Rows.ROWS) as first:
            count = (end - first).at_most(Int8Rows.ROWS)
            with f.loop(0, count) as row:
                self._waiting_at = row * size
                write_row(arrays.row(first + row))
            for k, coder in coders.items():
                coder.choose_scales(self._shared_noise[k])
            with f.loop(0, count) as row:
                bases = arrays.row(first + row)
                for k, coder in coders.items():
                    coder.write_row(
                        row, layout.width, bases[k], bases[layout.formats[k].companion or 0]
                    )

    def _prepare_noise(self) -> None:
        """Compute, ahead of the loop, the parts of the noise that are the same for all vectors."""
        arrays = self.arrays
        step = arrays.job.at(JobWord.STEP).load("double").cast("fptosi", "i64")
        words = (arrays.job[key_word(arrays.layout)], step)
        key = noise.step_key(self.bits, *(word.cast("trunc", "i32") for word in words))
        self._shared_noise = {k: noise.shared_draw(self.bits, key, k) for k in self._encoded}
        self._counters = noise.spread(arrays.lane_indices()) + key.splat(arrays.lanes)
        if self._weaves:
            self._woven_counters = self._counters.shuffle(storage.woven_order(arrays.lanes))

    def is_woven(self, lanes: int) -> bool:
        """Return True if this pass's vectors of ``lanes`` elements hold the even elements first.

        That order, ``storage.woven_order``, makes 16-bit values cheaper to load and store.
        """
        return self._weaves and lanes == self.arrays.lanes

    def noise_counters(self, first_index: Val, lanes: int) -> Val:
        """Return for each lane of a vector the integer that ``noise.draw`` hashes to get noise.

        ``first_index`` is the index, in the whole tensor, of the vector's first element.
        """
        first = noise.spread(first_index.cast("trunc", "i32")).splat(lanes)
        rest = self._woven_counters if self.is_woven(lanes) else self._counters
        return first + rest.shuffle([*range(lanes)])

    def each(self, bases: list[Val], span: Span, body: Body, *, storing: bool) -> None:
        """Write a loop that runs ``body`` over a span of elements, or over a row.

        ``storing`` is true if the body stores the pass's new values.
        """
        arrays, f, block = self.arrays, self._function, block_of(self.arrays.layout.formats)
        encoded = self._encoded if storing and not self._waiting_at else {}
        for coder in encoded.values():
            coder.allocate()
        if not (self._decoded or encoded or self._waiting_at):
            arrays.each_element(bases, span, body)
        elif span is None and 0 < arrays.layout.width <= block:
            self._write_block(bases, None, arrays.layout.width, body, encoded)
        elif span is None and arrays.layout.width and arrays.layout.rank == 1:
            rest, width = arrays.layout.width % block, arrays.layout.width
            with f.loop(0, width - rest, block) as start:
                self._write_block(bases, (start, start + block), block, body, encoded)
            if rest:
                self._write_block(bases, (f.word(width - rest), f.word(width)), rest, body, encoded)
        else:
            first, end = span or (f.word(0), arrays.width)
            last = end - (end - first) % block
            with f.loop(first, last, block) as start:
                self._write_block(bases, (start, start + block), block, body, encoded)
            with f.when(last < end):
                self._write_block(bases, (last, end), None, body, encoded)

    def _write_block(
        self,
        bases: list[Val],
        span: Span,
        count: int | None,
        body: Body,
        encoded: dict[int, BlockCoder],
    ) -> None:
        """Run ``body`` over one block, and then encode the new values of the ``encoded`` operands.

        ``count`` is the block's number of elements, or ``None`` if only the kernel will know it.
        """
        arrays, layout = self.arrays, self.arrays.layout
        start, block = span[0] if span else self._function.word(0), block_of(layout.formats)
        size = 1 << ((count or block) - 1).bit_length()  # The next power of two.
        scales = {
            k: bases[one.companion] + start // block * ITEM_BYTES["float32"]
            for k, one in enumerate(layout.formats)
            if one.companion is not None
        }
        for k, coder in self._decoded.items():
            coder.begin_decoding(scales[k].load("float"))
        for coder in encoded.values():
            coder.begin_encoding(size, full=count == size)
        self._each_in_block(bases, span, body, count)
        for k, coder in encoded.items():
            scales[k].store(coder.choose_scale(size, self.position.value, self._shared_noise[k]))

        contiguous = layout.rank == 1 and all(layout.operands[k].contiguous for k in encoded)
        if contiguous and count == size:
            for k, coder in encoded.items():
                coder.write_codes(size, bases[k] + start * ITEM_BYTES[arrays.dtypes[k]])
        elif encoded:
            self._scatter_codes(bases, span, count, size, encoded)

    def _scatter_codes(
        self,
        bases: list[Val],
        span: Span,
        count: int | None,
        size: int,
        encoded: dict[int, BlockCoder],
    ) -> None:
        """Store the codes of an encoded block that cannot be written as whole vectors.

        Such a block is shorter than ``size``, or is not contiguous. The codes of each ``encoded``
        operand go to its coder's buffer first, and are copied from there into the slot.
        """
        for coder in encoded.values():
            coder.write_codes(size, coder.buffer)

        def copy(addresses: list[Val], lanes: int) -> None:
            for k, coder in encoded.items():
                dtype = self.arrays.dtypes[k]
                source = coder.buffer + self.position.value * ITEM_BYTES[dtype]
                self.arrays.store(k, addresses[k], source.load(vector(storage.TYPES[dtype], lanes)))

        self._each_in_block(bases, span, copy, count)

    def _each_in_block(self, bases: list[Val], span: Span, body: Body, count: int | None) -> None:
        """Run ``body`` over a block's elements, while keeping ``position`` up to date."""
        self.position = Variable(self._waiting_at or self._function.word(0))

        def counted(addresses: list[Val], lanes: int) -> None:
            body(addresses, lanes)
            self.position.value += lanes

        self.arrays.each_element(bases, span, counted, count)


class VectorStorage(OperandStorage[Val]):
    """Loads and stores one vector of each operand, at the addresses that a loop's body is given."""

    def __init__(self, elements: Elements, addresses: list[Val], lanes: int) -> None:
        self._elements, self._arrays = elements, elements.arrays
        self._addresses, self._lanes, self._woven = addresses, lanes, elements.is_woven(lanes)
        super().__init__(elements.bits, self._arrays.layout.formats, self._arrays.layout.outputs)

    def screen(self, values: dict[int, Val]) -> tuple[dict[int, Val], None]:
        """Return the encoded slots' new ``values``, with zeros for elements that cannot be encoded.

        If the sum of their squares is finite, all can be encoded, so the kernel rarely takes the
        branch that clears any. The second result is ``None``: no mask of the kept elements is
        needed.
        """
        kept = {k: Variable(x) for k, x in values.items()}
        halves = [half for x in values.values() for half in x.halves()]
        squares = halves[0].like(1)  # Starting from 1 keeps the sum away from slow subnormals.
        for half in halves:
            squares = half.intrinsic("fmuladd", half, squares)
        with self._arrays.function.when((~(squares < math.inf)).any()):
            is_safe = encodable(self.bits, [*values.values()])
            for k, x in values.items():
                kept[k].value = is_safe.select(x, 0)
        return {k: x.value for k, x in kept.items()}, None

    def store_nearest(self, operand: int, value: Val) -> None:
        super().store_nearest(operand, self._arrays.generator.flushed(operand, value))

    def store_rounded(self, operand: int, rounded: Val, unrounded: Val) -> None:
        if operand >= FIRST_SLOT and self._woven:  # After packing, a flush covers twice as many.
            output = self.outputs[operand]
            packed = storage.pack_woven(rounded, self.dtype(output), exact=True)
            self._addresses[output].store((packed & 0x7F80).ne(0).select(packed, 0))
        else:
            super().store_rounded(operand, rounded, unrounded)

    def dtype(self, array: int) -> str:
        return self._arrays.dtypes[array]

    def read(self, array: int) -> Val:
        if self._woven:
            return storage.load_woven(self._addresses[array], self.dtype(array), self._lanes)
        return self._arrays.load(array, self._addresses[array], self._lanes)

    def write(self, array: int, value: Val, *, exact: bool = False) -> None:
        if self._woven:
            self._addresses[array].store(storage.pack_woven(value, self.dtype(array), exact=exact))
        else:
            self._arrays.store(array, self._addresses[array], value, exact=exact)

    def as_float32(self, operand: int, value: Val) -> Val:
        return storage.convert(value, "float")

    def noise(self, operand: int) -> Val:
        counters = self._elements.noise_counters(self._addresses[-1], self._lanes)
        return noise.draw(self.bits, counters, operand)

    def load_encoded(self, operand: int, scales: int, encoding: Encoding) -> Val:
        codes = self._arrays.load(operand, self._addresses[operand], self._lanes)
        return self._elements.coders[operand].decode(codes, woven=self._woven)

    def store_encoded(
        self, operand: int, scales: int, encoding: Encoding, value: Val, kept: Val | None
    ) -> None:
        """Buffer one vector of an encoded slot's new values in the slot's ``BlockCoder``.

        :class:`Elements` stores the codes and the scale later, once the whole block is buffered.
        """
        coder, position = self._elements.coders[operand], self._elements.position.value
        coder.hold(position, value, self.noise(operand), woven=self._woven)
