"""A pass's loads and stores of elements, each in its operand's format."""

import math
from collections.abc import Callable, Mapping

from stepwell.backends.cpu import storage
from stepwell.backends.cpu.loops import Arrays
from stepwell.backends.cpu.table import JobWord, key_word
from stepwell.backends.kernels.arrangement import Layout
from stepwell.backends.llvm.ir import Val, Variable, vector
from stepwell.formats import blocks, compensated, noise, stochastic
from stepwell.formats.blocks import BLOCK, Code, Encoder
from stepwell.formats.dtypes import TINY
from stepwell.graph.levels import Level
from stepwell.graph.nodes import FIRST_SLOT
from stepwell.plan.program import Pass, Program

Body = Callable[[list[Val], int], None]
Span = tuple[Val, Val] | None


class _Bits:
    def __init__(self, *, short_nans: bool = False) -> None:
        self._short_nans = short_nans

    def unless_nan(self, x: Val, i: Val) -> Val:
        return i if self._short_nans else x.eq(x).select(i, 0)

    def bits(self, x: Val) -> Val:
        return x.cast("bitcast", "i32")

    def floats(self, i: Val) -> Val:
        return i.cast("bitcast", "float")

    def to_int(self, x: Val) -> Val:
        return x.cast("fptosi", "i32")

    def to_float(self, i: Val) -> Val:
        return i.cast("sitofp", "float")

    def half(self, x: Val) -> Val:
        return x.cast("fptrunc", "half").cast("fpext", "float")

    def shift(self, i: Val, places: int) -> Val:
        return i >> places

    def where(self, condition: Val, a: Val, b: Val | int) -> Val:
        return condition.select(a, b)


_BITS = _Bits()


def flushed(operand: int, value: Val) -> Val:
    """A decaying average would otherwise stick at a subnormal, which some CPUs crawl on."""
    tiny = TINY["float64" if value.element == "double" else "float32"]
    return (value.intrinsic("fabs") < tiny).select(0, value) if operand >= FIRST_SLOT else value


def _has_short_nans(program: Program, layout: Layout) -> bool:
    """Tell whether every NaN has zeros in its low bits, so that noise cannot carry out of them.

    A CPU makes its own NaNs so, and passes on others as they are. Only a wide input can differ.
    """
    narrow = all(one.method != "compensated" for one in layout.formats) and all(
        layout.operands[node.index].dtype in ("bfloat16", "int8")
        for node in program.nodes
        if node.op == "load"
    )
    return narrow and all(node.detail != "scale" for node in program.nodes)


class Elements:
    """Coded operands are taken a block at a time, and wait on the stack for their new scale."""

    def __init__(self, arrays: Arrays, program: Program, one_pass: Pass) -> None:
        loaded, stored = (
            [k for k in operands if program.levels[k] is Level.ELEMENT]
            for operands in (program.loads(one_pass), dict(one_pass.stores))
        )
        self._rounding = _Bits(short_nans=_has_short_nans(program, arrays.layout))
        self._arrays, self._function, layout = arrays, arrays.function, arrays.layout
        self._formats = layout.formats
        coded = [k for k, one in enumerate(self._formats) if one.block]
        self._read = [k for k in coded if k in loaded]
        self._written = [k for k in coded if k in stored]
        self._codes: dict[int, Code[Val]] = {}
        touched = {
            *loaded,
            *(layout.outputs[k] for k in stored),
            *(k for k, _, _ in one_pass.partials),
        }
        touched |= {one.companion or 0 for one in self._formats if one.method == "compensated"}
        self._weaves = (
            arrays.lanes > 1
            and layout.compute == "float32"
            and all(
                arrays.dtypes[k] in storage.WOVEN and layout.operands[k].contiguous for k in touched
            )
        )
        if layout.noisy:
            step = arrays.job.at(JobWord.STEP).load("double").cast("fptosi", "i64")
            words = (arrays.job[key_word(layout)], step)
            key = noise.step_key(_BITS, *(word.cast("trunc", "i32") for word in words))
            self._shared = {k: noise.shared_draw(_BITS, key, k) for k in self._written}
            self._counters = noise.spread(arrays.lane_indices()) + key.splat(arrays.lanes)
            if self._weaves:
                self._woven_counters = self._counters.shuffle(storage.woven_order(arrays.lanes))

    def _woven(self, lanes: int) -> bool:
        return self._weaves and lanes == self._arrays.lanes

    def _get(self, k: int, addresses: list[Val], lanes: int) -> Val:
        if self._woven(lanes):
            return storage.load_woven(addresses[k], self._arrays.dtypes[k], lanes)
        return self._arrays.load(k, addresses[k], lanes)

    def _put(self, k: int, addresses: list[Val], value: Val, *, exact: bool = False) -> None:
        if self._woven(value.lanes):
            addresses[k].store(storage.pack_woven(value, self._arrays.dtypes[k], exact=exact))
        else:
            self._arrays.store(k, addresses[k], value, exact=exact)

    def load(self, k: int, addresses: list[Val], lanes: int) -> Val:
        _, companion, block = self._formats[k]
        value = self._decode(k, addresses, lanes) if block else self._get(k, addresses, lanes)
        if companion is not None and not block:
            residual = self._get(companion, addresses, lanes)
            value = compensated.join(_BITS, value, residual, self._arrays.dtypes[k])
        return storage.convert(value, self._arrays.compute)

    def _decode(self, k: int, addresses: list[Val], lanes: int) -> Val:
        """Work on 16-bit integers, twice as many of which fit in a vector."""
        codes = self._arrays.load(k, addresses[k], lanes).cast("trunc", "i16")
        code = Code(*(part.shuffle([*range(lanes)]) for part in self._codes[k]))
        halves = blocks.decode_bits(_BITS, codes, code)
        if self._woven(lanes):
            return _BITS.floats(storage.unweave(halves))
        return _BITS.floats(halves.cast("zext", "i32") << 16)

    def store(self, addresses: list[Val], values: Mapping[int, Val]) -> None:
        """Store a new value for each of some operands."""
        coded = {k: storage.convert(x, "float") for k, x in values.items() if k in self._written}
        for k, value in {**values, **self._codable(coded)}.items():
            self._store(k, addresses, value)

    def _codable(self, values: Mapping[int, Val]) -> Mapping[int, Val]:
        """Put zeros where codes cannot go. A sum of squares rules that out cheaply."""
        if not values:
            return values
        kept = {k: Variable(x) for k, x in values.items()}
        halves = [half for x in values.values() for half in x.halves()]
        squares = halves[0].like(1)  # So that it is never subnormal.
        for half in halves:
            squares = half.intrinsic("fmuladd", half, squares)
        with self._function.when((~(squares < math.inf)).any()):
            codable = blocks.codable(_BITS, [*values.values()])
            for k, x in values.items():
                kept[k].value = codable.select(x, 0)
        return {k: x.value for k, x in kept.items()}

    def _store(self, k: int, addresses: list[Val], value: Val) -> None:
        arrays, (method, companion, block) = self._arrays, self._formats[k]
        if method == "nearest":
            self._put(arrays.layout.outputs[k], addresses, flushed(k, value))
            return
        value, dtype = storage.convert(value, "float"), arrays.dtypes[k]
        if block:
            coarse = blocks.coarsen(_BITS, value, self._noise(k, addresses, value.lanes))
            woven = self._woven(value.lanes)
            packed = storage.pack_woven(coarse, "int16") if woven else coarse.cast("trunc", "i16")
            (self._waiting[k] + self._filled.value * 2).store(packed)
            return
        if companion is not None:
            value, residual = compensated.split(_BITS, value, dtype)
            self._put(companion, addresses, residual)
        else:
            random = self._noise(k, addresses, value.lanes)
            value = stochastic.rounded(self._rounding, value, dtype, random)
        output = arrays.layout.outputs[k]
        if k < FIRST_SLOT:
            self._put(output, addresses, value, exact=True)
        elif self._woven(value.lanes):  # Packed, twice as many are flushed at once.
            packed = storage.pack_woven(value, dtype, exact=True)
            addresses[output].store((packed & 0x7F80).ne(0).select(packed, 0))
        else:
            self._put(output, addresses, stochastic.flushed(_BITS, value), exact=True)

    def _noise(self, k: int, addresses: list[Val], lanes: int) -> Val:
        first = noise.spread(addresses[-1].cast("trunc", "i32")).splat(lanes)
        rest = self._woven_counters if self._woven(lanes) else self._counters
        return noise.draw(_BITS, first + rest.shuffle([*range(lanes)]), k)

    def each(self, bases: list[Val], span: Span, body: Body, *, storing: bool) -> None:
        """Call ``body(addresses, lanes)`` over a span of elements, or over a row."""
        arrays, f = self._arrays, self._function
        self._waiting = {k: f.buffer(BLOCK // 4) for k in self._written if storing}
        if not (self._read or self._waiting):
            arrays.each_element(bases, span, body)
        elif span is None and 0 < arrays.layout.width <= BLOCK:
            self._write_block(bases, None, arrays.layout.width, body)
        else:
            first, end = span or (f.word(0), arrays.width)
            last = end - (end - first) % BLOCK
            with f.loop(first, last, BLOCK) as start:
                self._write_block(bases, (start, start + BLOCK), BLOCK, body)
            with f.when(last < end):
                self._write_block(bases, (last, end), None, body)

    def _write_block(self, bases: list[Val], span: Span, count: int | None, body: Body) -> None:
        """``count`` is the number of elements, if that is known."""
        f, arrays, layout = self._function, self._arrays, self._arrays.layout
        start, size = span[0] if span else f.word(0), 1 << ((count or BLOCK) - 1).bit_length()
        scales = {
            k: bases[one.companion] + start // BLOCK * 4
            for k, one in enumerate(self._formats)
            if one.companion is not None
        }
        for k in self._read:
            code = blocks.high_half(_BITS, blocks.code_of(_BITS, scales[k].load("float")))
            self._codes[k] = Code(*(part.cast("trunc", "i16").splat(arrays.lanes) for part in code))
        for buffer in self._waiting.values() if count != size else ():
            buffer.store(f.constant(vector("i16", size), 0))
        self._count_through(bases, span, body)
        straight = layout.rank == 1 and all(layout.operands[k].contiguous for k in self._waiting)
        direct = straight and count == size
        encodings = {k: self._rescale(k, size, scales[k]) for k in self._waiting}
        for k, buffer in self._waiting.items():
            self._encode(buffer, size, encodings[k], bases[k] + start if direct else buffer)

        def copy(addresses: list[Val], lanes: int) -> None:
            for k, buffer in self._waiting.items():
                codes = (buffer + self._filled.value).load(vector("i8", lanes))
                arrays.store(k, addresses[k], codes)

        if self._waiting and not direct:
            self._count_through(bases, span, copy)

    def _count_through(self, bases: list[Val], span: Span, body: Body) -> None:
        self._filled = Variable(self._function.word(0))

        def counted(addresses: list[Val], lanes: int) -> None:
            body(addresses, lanes)
            self._filled.value += lanes

        self._arrays.each_element(bases, span, counted)

    def _rescale(self, k: int, size: int, address: Val) -> Encoder[Val]:
        """Store a block's scale, and return how to encode under it."""
        coarse = self._waiting[k].load(vector("i16", size))
        maxima = [x.largest().cast("zext", "i32") for x in blocks.extremes(coarse)]
        scale, encoder = blocks.rescale(_BITS, maxima, self._shared[k])
        address.store(scale)
        return encoder

    def _encode(self, buffer: Val, size: int, encoder: Encoder[Val], target: Val) -> None:
        lanes = min(2 * self._arrays.lanes, size)
        f, plain = self._function, encoder.factor.eq(2)

        def spread(part: Val) -> Val:
            return part.cast("trunc", "i16").splat(lanes)

        with f.when(plain):  # Nearly every block is, and half of the work is then on bytes.
            for index in range(0, size, lanes):
                coarse = (buffer + index * 2).load(vector("i16", lanes))
                steps = blocks.plain_steps(_BITS, coarse, spread(encoder.offset))
                steps = steps.at_most(255).cast("trunc", "i8")
                signs = coarse.at_least(-128).at_most(127).cast("trunc", "i8") & -128
                (target + index).store(steps | signs & (steps + 127))  # Zero takes no sign.
        with f.when(~plain), f.loop(0, size, lanes) as start:
            coarse = (buffer + start * 2).load(vector("i16", lanes))
            codes = blocks.encode(_BITS, coarse, Encoder(*map(spread, encoder)))
            storage.store(target + start, "int8", codes)
