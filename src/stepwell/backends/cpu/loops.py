"""Writes the CPU loops over the elements of a job's arrays, for any strides."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from stepwell.backends.cpu import storage
from stepwell.backends.cpu.generator import LlvmGenerator
from stepwell.backends.cpu.table import JobWord, key_word, size_word, stride_word
from stepwell.backends.kernels.arrangement import Layout
from stepwell.backends.llvm.ir import Function, Val, Variable
from stepwell.formats.dtypes import ITEM_BYTES
from stepwell.graph.nodes import GRAD, PARAM

CACHE_LINE = 64
_AHEAD = 2048  # Bytes to prefetch ahead. The CPU's own prefetcher stops at the end of each page.


class Arrays:
    """Reads a job's addresses, sizes and strides once, and writes the loops that follow them.

    Loops pass around a list with an address for each array. With a sparse gradient, the gradient's
    address is that of the scratch row that holds its summed values. If stores need noise, the list
    ends with the element's index.

    Attributes:
        compute: The LLVM type of the arithmetic on elements.
        lanes: The number of elements in a full vector.
        width: The number of elements in a row.
        addresses: Where each array starts.
        lane_strides: For each array, the bytes between a vector's lanes, or ``None`` if the
            array is contiguous.
    """

    def __init__(self, function: Function, job: Val, layout: Layout, vector_bytes: int) -> None:
        self.function, self.job, self.layout = function, job, layout
        self.generator = LlvmGenerator(function)
        self.compute, self.compute_bytes = storage.TYPES[layout.compute], ITEM_BYTES[layout.compute]
        self.lanes = vector_bytes // self.compute_bytes
        if layout.noisy or layout.operands[PARAM].dtype == "bfloat16":
            self.lanes *= 2  # So that 16-bit values fill a whole register.
        if layout.width and layout.walk != "tiles":
            self.lanes = min(self.lanes, 1 << (layout.width - 1).bit_length())
        self.width = function.word(layout.width) if layout.width else job[JobWord.WIDTH]
        self.dtypes = [operand.dtype for operand in layout.operands]
        if layout.walk not in ("flat", "rows"):
            self.dtypes[GRAD] = layout.compute
        operands, axes = range(len(layout.operands)), range(layout.rank)
        self.addresses = [job[JobWord.ADDRESSES + k] for k in operands]
        if layout.noisy:
            self.addresses.append(job[key_word(layout) + 1])
            operands = range(len(self.addresses))
        self.row_strides = [job[stride_word(layout, k, -1)] for k in operands]
        self._sizes = [job[size_word(layout, axis)] for axis in axes]
        self._strides = [[job[stride_word(layout, k, axis)] for axis in axes] for k in operands]
        self.lane_strides: list[Val | None] = []
        for k, operand in enumerate(layout.operands):
            if operand.contiguous:
                self._strides[k][-1] = function.word(ITEM_BYTES[self.dtypes[k]])
            self.lane_strides.append(None if operand.contiguous else self._strides[k][-1])

    def row(self, row: Val) -> list[Val]:
        """Return where a row starts in each array."""
        return [
            a + row * stride for a, stride in zip(self.addresses, self.row_strides, strict=True)
        ]

    def use_task_copy(self, operand: int, task: Val) -> None:
        """Make a task accumulate a reduction over the rows in its own copy of the results.

        ``operand`` is the scratch array for the results, and ``task`` is the task's number. All of
        the task's rows then use the same address. In the job's record, such an operand's row stride
        is the distance between copies.
        """
        self.addresses[operand] += task * self.row_strides[operand]
        self.row_strides[operand] = self.function.word(0)

    def load(self, operand: int, address: Val, lanes: int) -> Val:
        """Load a vector of an array's raw values, as the compute type or as ``i32``."""
        if self.layout.operands[operand].repeats[-1] and self.lane_strides[operand] is not None:
            return storage.load(address, self.dtypes[operand], self.compute, 1).lane(0).splat(lanes)
        return storage.load(
            address, self.dtypes[operand], self.compute, lanes, self.lane_strides[operand]
        )

    def read_ahead(self, operand: int, address: Val, lanes: int) -> None:
        """Prefetch later elements of a contiguous array. Going past its end cannot fault."""
        dense = self.layout.walk in ("flat", "rows") and self.layout.operands[operand].contiguous
        if dense and lanes == self.lanes:
            for line in range(0, lanes * ITEM_BYTES[self.dtypes[operand]], CACHE_LINE):
                (address + (_AHEAD + line)).prefetch()

    def store(self, operand: int, address: Val, value: Val, *, exact: bool = False) -> None:
        """Store a vector of raw values. ``exact`` promises that they need no rounding."""
        storage.store(address, self.dtypes[operand], value, self.lane_strides[operand], exact=exact)

    def lane_indices(self) -> Val:
        """Return each lane's element index relative to the first lane's, wrapped to 32 bits."""
        stride = self._strides[-1][-1].cast("trunc", "i32")
        return self.function.counting(self.lanes) * stride.splat(self.lanes)

    def each_vector(self, count: Val | int | None, body: Callable[[Val, int], None]) -> None:
        """Write a loop of ``body(index, lanes)`` over ``count`` elements, or else over a row.

        ``body`` is called to write the code for full vectors, and again for the remainder.
        """
        if isinstance(count := count or self.layout.width or self.width, int):
            rest = count % self.lanes
            whole = count - rest
            with self.function.loop(0, whole, self.lanes) as index:
                body(index, self.lanes)
            if rest:
                body(self.function.word(whole), rest)
            return
        end = count & -self.lanes
        with self.function.loop(0, end, self.lanes) as index:
            body(index, self.lanes)
        with self.function.loop(end, count) as index:
            body(index, 1)

    def each_element(
        self,
        bases: list[Val],
        span: tuple[Val, Val] | None,
        body: Callable[[list[Val], int], None],
        length: int | None = None,
    ) -> None:
        """Write a loop of ``body(addresses, lanes)`` over a span of elements, or else a row.

        ``length`` is the span's, if that is known now.
        """
        with self._each_line(bases, span) as (starts, found):
            count = length if length and self.layout.rank == 1 else found
            self.each_vector(count, lambda i, lanes: body(self._moved(starts, -1, i), lanes))

    def _moved(self, addresses: list[Val], axis: int, index: Val) -> list[Val]:
        """Advance each array's address by ``index`` elements along an axis."""
        return [a + index * s[axis] for a, s in zip(addresses, self._strides, strict=True)]

    @contextmanager
    def _each_line(
        self, bases: list[Val], span: tuple[Val, Val] | None
    ) -> Iterator[tuple[list[Val], Val | None]]:
        """Write a loop over the runs of a span that lie along the innermost axis.

        Yields each run's addresses, and its length, which is ``None`` for a whole row.
        """
        if self.layout.rank == 1:
            yield (self._moved(bases, -1, span[0]), span[1] - span[0]) if span else (bases, None)
            return
        start, end = span or (self.function.word(0), self.width)
        position = Variable(start)
        with self.function.repeat() as only_while:
            here = rest = position.value
            only_while(here < end)
            count = (self._sizes[-1] - here % self._sizes[-1]).at_most(end - here)
            for axis in reversed(range(1, self.layout.rank)):
                bases = self._moved(bases, axis, rest % self._sizes[axis])
                rest = rest // self._sizes[axis]
            yield self._moved(bases, 0, rest), count
            position.value = here + count
