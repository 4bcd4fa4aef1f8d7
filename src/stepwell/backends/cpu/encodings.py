"""Decoding and encoding one block of an encoded slot in a CPU kernel.

A block's scale depends on all of its new values, but the loop produces them a vector at a time. So
they wait in a buffer on the stack until the block is complete.

:class:`GeneralCoder` runs any ``Encoding`` through its own ``decode`` and ``encode``.
:class:`Int8Coder` gives the same bits for the 8-bit encoding, faster.
"""

from abc import ABC, abstractmethod

from stepwell.backends.cpu import storage
from stepwell.backends.llvm.ir import Function, Val, vector
from stepwell.formats import blocks
from stepwell.formats.bits import Bits
from stepwell.formats.blocks import Decoder, Encoder
from stepwell.formats.encoding import Encoding
from stepwell.formats.noise import Noise


class BlockCoder(ABC):
    """Writes the code that decodes and encodes the blocks of one operand.

    For each block, a slot that is loaded gets :meth:`begin_decoding`, and then :meth:`decode` for
    each vector. A slot that is stored gets :meth:`begin_encoding`, :meth:`hold` for each vector,
    :meth:`choose_scale` and :meth:`write_codes`.

    Args:
        lanes: The lanes of a full vector.

    Attributes:
        can_weave: True if the coder accepts vectors in ``storage.woven_order``.
        buffer: The address of the waiting values, once :meth:`allocate` has been called. It has
            room for the block's codes too, when the values are no longer needed.
    """

    can_weave = False
    buffer: Val

    def __init__(self, function: Function, bits: Bits[Val], encoding: Encoding, lanes: int) -> None:
        self.function, self.bits, self.encoding, self.lanes = function, bits, encoding, lanes

    @abstractmethod
    def allocate(self) -> None:
        """Reserve ``buffer``: the stack memory where a block's new values wait to be encoded."""

    @abstractmethod
    def begin_decoding(self, scale: Val) -> None:
        """Prepare to :meth:`decode` a block, given the scale that is stored with its codes."""

    @abstractmethod
    def decode(self, codes: Val, *, woven: bool) -> Val:
        """Return the float32 values of a vector of int32 codes, in woven order if asked."""

    @abstractmethod
    def begin_encoding(self, size: int, *, full: bool) -> None:
        """Prepare for a block of ``size`` elements. Unless it is ``full``, some are padding."""

    @abstractmethod
    def hold(self, position: Val, value: Val, random: Val, *, woven: bool) -> None:
        """Put a vector of new values, with their noise, at an element's position in the block."""

    @abstractmethod
    def choose_scale(self, size: int, count: Val, shared_random: Val) -> Val:
        """Return the block's new scale, once :meth:`hold` has buffered all ``count`` new values.

        ``size`` is the block's length with padding. ``shared_random`` is the part of the rounding
        noise that is the same for all elements.
        """

    @abstractmethod
    def write_codes(self, size: int, target: Val) -> None:
        """Store the block's ``size`` codes side by side at an address, which may be the buffer."""


class GeneralCoder(BlockCoder):
    """Runs any encoding, by passing a whole block to ``Encoding.encode`` as one long vector.

    It passes itself as that method's ``Blocks`` argument, and so has ``cut`` and ``block_max``.
    """

    def allocate(self) -> None:
        words = self.encoding.block // 2  # Each element takes half a word.
        self.buffer, self._noise = self.function.buffer(words), self.function.buffer(words)

    def begin_decoding(self, scale: Val) -> None:
        self._scale = scale

    def decode(self, codes: Val, *, woven: bool) -> Val:
        return self.encoding.decode(self.bits, codes, self._scale.splat(codes.lanes))

    def begin_encoding(self, size: int, *, full: bool) -> None:
        """Do nothing, since :meth:`cut` clears the padding."""

    def hold(self, position: Val, value: Val, random: Val, *, woven: bool) -> None:
        (self.buffer + position * 4).store(value)
        (self._noise + position * 4).store(random)

    def choose_scale(self, size: int, count: Val, shared_random: Val) -> Val:
        self._exists = self.function.counting(size) < count.cast("trunc", "i32").splat(size)
        values = self.buffer.load(vector("float", size))
        noise = Noise(self._noise.load(vector("i32", size)), shared_random.splat(size))
        self._codes, scales = self.encoding.encode(self.bits, self, values, noise, None)
        return scales.lane(0)

    def write_codes(self, size: int, target: Val) -> None:
        storage.store(target, self.encoding.dtype, self._codes)

    def cut(self, i: Val) -> Val:
        return self._exists.select(i, 0)

    def block_max(self, i: Val) -> Val:
        return i.largest().splat(i.lanes)


class Int8Coder(BlockCoder):
    """Runs the 8-bit encoding on 16-bit integers, twice as many of which fit in a vector."""

    can_weave = True

    def allocate(self) -> None:
        self.buffer = self.function.buffer(self.encoding.block // 4)

    def begin_decoding(self, scale: Val) -> None:
        decoder = blocks.high_half(self.bits, blocks.decoder_of(self.bits, scale))
        self._decoder = [part.cast("trunc", "i16").splat(self.lanes) for part in decoder]

    def decode(self, codes: Val, *, woven: bool) -> Val:
        codes = codes.cast("trunc", "i16")
        decoder = Decoder(*(part.shuffle([*range(codes.lanes)]) for part in self._decoder))
        halves = blocks.decode_bits(self.bits, codes, decoder)
        words = storage.widen_woven(halves) if woven else halves.cast("zext", "i32") << 16
        return self.bits.floats(words)

    def begin_encoding(self, size: int, *, full: bool) -> None:
        if not full:
            self.buffer.store(self.function.constant(vector("i16", size), 0))

    def hold(self, position: Val, value: Val, random: Val, *, woven: bool) -> None:
        coarse = blocks.coarsen(self.bits, value, random)
        packed = storage.pack_woven(coarse, "int16") if woven else coarse.cast("trunc", "i16")
        (self.buffer + position * 2).store(packed)

    def choose_scale(self, size: int, count: Val, shared_random: Val) -> Val:
        coarse = self.buffer.load(vector("i16", size))
        maxima = [x.largest().cast("zext", "i32") for x in blocks.extremes(coarse)]
        scale, self._encoder = blocks.choose_scale(self.bits, maxima, shared_random)
        return scale

    def write_codes(self, size: int, target: Val) -> None:
        f, encoder, lanes = self.function, self._encoder, min(2 * self.lanes, size)
        not_wide = encoder.factor.eq(2)

        def spread(part: Val) -> Val:
            return part.cast("trunc", "i16").splat(lanes)

        with f.when(not_wide):  # The usual case, in which half of the work can be done on bytes.
            for index in range(0, size, lanes):
                coarse = (self.buffer + index * 2).load(vector("i16", lanes))
                codes = blocks.unsigned_codes(self.bits, coarse, spread(encoder.offset))
                codes = codes.at_most(255).cast("trunc", "i8")
                signs = coarse.at_least(-128).at_most(127).cast("trunc", "i8") & -128
                (target + index).store(codes | signs & (codes + 127))  # Code 0 gets no sign.
        with f.when(~not_wide), f.loop(0, size, lanes) as start:
            coarse = (self.buffer + start * 2).load(vector("i16", lanes))
            codes = blocks.codes_of(self.bits, coarse, Encoder(*map(spread, encoder)))
            storage.store(target + start, "int8", codes)


_FOLDED = 8  # The 16-bit lanes of the narrowest register, and the least width of an encoded row.


def _row_maxima(x: Val, rows: int, width: int) -> Val:
    """Fold each row's second half onto its first by their maximum, until it has ``width`` lanes."""
    while (half := x.lanes // rows // 2) >= width:
        firsts = [row * 2 * half + i for row in range(rows) for i in range(half)]
        x = x.shuffle(firsts).intrinsic("umax", x.shuffle([i + half for i in firsts]))
    return x


class Int8Rows(Int8Coder):
    """Runs the 8-bit encoding on several short rows at once, each of which is one block.

    Choosing a scale takes longer than updating a short row. So the new values of ``ROWS`` rows wait
    in the buffer, and each lane of a vector then chooses one row's scale.
    """

    ROWS = 16

    def allocate_rows(self, size: int) -> None:
        """Reserve the buffer, in which each row has ``size`` places. The spare ones stay zero."""
        f = self.function
        self._size, self.buffer = size, f.buffer(self.ROWS * size // 4)
        with f.loop(0, self.ROWS) as row:
            self._row(row).store(f.constant(vector("i16", size), 0))
        self._extremes = [f.buffer(self.ROWS * _FOLDED // 4) for _ in range(3)]
        self._chosen = [f.buffer(self.ROWS // 2) for _ in range(1 + len(Encoder._fields))]

    def _row(self, row: Val) -> Val:
        return self.buffer + row * (2 * self._size)

    def choose_scales(self, shared_random: Val) -> None:
        """Choose the scale and the encoder of each row that :meth:`hold` has buffered."""
        # A loop does the first folds, since LLVM takes minutes on one vector of all the rows.
        with self.function.loop(0, self.ROWS) as row:
            coarse = self._row(row).load(vector("i16", self._size))
            for place, x in zip(self._extremes, blocks.extremes(coarse), strict=True):
                (place + row * (2 * _FOLDED)).store(_row_maxima(x, 1, _FOLDED))
        folded = (place.load(vector("i16", self.ROWS * _FOLDED)) for place in self._extremes)
        maxima = [_row_maxima(x, self.ROWS, 1).cast("zext", "i32") for x in folded]
        scales, encoder = blocks.choose_scale(self.bits, maxima, shared_random.splat(self.ROWS))
        for place, values in zip(self._chosen, (scales, *encoder), strict=True):
            place.store(values)

    def write_row(self, row: Val, width: int, codes: Val, scale: Val) -> None:
        """Store the codes and the scale of the buffer's ``row`` at two addresses."""
        chosen, *encoder = (place + row * 4 for place in self._chosen)
        scale.store(chosen.load("float"))
        parts = (part.load("i32").cast("trunc", "i16").splat(self._size) for part in encoder)
        coarse = self._row(row).load(vector("i16", self._size))
        found = blocks.codes_of(self.bits, coarse, Encoder(*parts))
        storage.store(codes, "int8", found.shuffle([*range(width)]))


# The encodings that have a faster coder than the general one.
FAST_CODERS: dict[Encoding, type[BlockCoder]] = {blocks.INT8: Int8Coder}


def coder_for(function: Function, bits: Bits[Val], encoding: Encoding, lanes: int) -> BlockCoder:
    """Return the fastest coder for an encoding."""
    return FAST_CODERS.get(encoding, GeneralCoder)(function, bits, encoding, lanes)
