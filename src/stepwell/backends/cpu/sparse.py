"""Writes the CPU loops for a sparse gradient. Duplicate rows are summed in the order listed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from stepwell.backends.cpu import storage
from stepwell.backends.cpu.catch_up import prefetch_history
from stepwell.backends.cpu.loops import CACHE_LINE, Arrays
from stepwell.backends.cpu.table import JobWord
from stepwell.backends.llvm.ir import Val, Variable, vector
from stepwell.formats.dtypes import ITEM_BYTES
from stepwell.graph.levels import Level
from stepwell.graph.nodes import GRAD
from stepwell.plan.deferred.catch_up import CatchUp

TILE = 2048  # Elements at a time when sweeping a table. Their gradient fits in the L1 cache.
_PREFETCH_BYTES = 512  # The most to prefetch of each row. The hardware continues by itself.
# How far ahead to prefetch: this many bytes of gradient, within these bounds on the entries.
# Further ahead is slower when ids seldom repeat, since each entry then fetches a row of each array.
_AHEAD_BYTES, _LEAST_AHEAD, _MOST_AHEAD = 3072, 8, 32


class Entries:
    """Writes loops over a sparse gradient's entries, in the order of the keys from ``merge.py``.

    Args:
        scratch: The address of this thread's room for summed gradient rows.
        read: False if the pass needs only the row numbers, and not the gradient's values.
        catch_up: For a deferred table, how its rows catch up.
    """

    def __init__(
        self, arrays: Arrays, scratch: Val, *, read: bool = True, catch_up: CatchUp | None = None
    ) -> None:
        self._read, self._catch_up = read, catch_up
        self._arrays, self._function, self._scratch = arrays, arrays.function, scratch
        job = arrays.job
        self._keys, self._count, self._shift = (
            job[JobWord.KEYS],
            job[JobWord.ENTRIES],
            job[JobWord.SHIFT],
        )
        self._sources, self._weights = job[JobWord.SOURCES], job[JobWord.WEIGHTS]
        self._mask = (self._function.word(1) << self._shift) - 1
        self._dtype = arrays.layout.operands[GRAD].dtype
        self._bytes = ITEM_BYTES[self._dtype]
        row_bytes = arrays.layout.width * self._bytes or _AHEAD_BYTES
        self._ahead = min(max(_AHEAD_BYTES // row_bytes, _LEAST_AHEAD), _MOST_AHEAD)

    def _row(self, entry: Val) -> Val:
        return self._keys[entry] >> self._shift

    def _values(self, entry: Val) -> Val:
        """Return the address of an entry's gradient row."""
        row_bytes = self._arrays.width * self._bytes
        source = Variable(self._keys[entry] & self._mask)
        with self._function.when(self._sources.ne(0)):
            source.value = self._sources[source.value]
        return self._arrays.addresses[GRAD] + source.value * row_bytes

    def _bases(self, row: Val) -> list[Val]:
        """Return the address at which a table's row starts in each of the job's arrays.

        The gradient's is that of this thread's buffer, where the row's entries are summed.
        """
        bases = self._arrays.row(row)
        bases[GRAD] = self._scratch
        return bases

    def _gather(self, entry: Val, target: Val, *, add: bool) -> None:
        """Copy or add an entry's gradient row, times its weight, to the ``target`` address."""
        if self._read:
            self._add_row(self._values(entry), self._keys[entry] & self._mask, target, add=add)

    def _add_row(self, source: Val, position: Val, target: Val, *, add: bool) -> None:
        """Copy or add a row, times the weight of the entry that is listed at ``position``."""
        arrays, weight = self._arrays, Variable(self._function.constant("double", 1))
        with self._function.when(self._weights.ne(0)):
            weight.value = self._weights.at(position).load("double")
        factor = storage.convert(weight.value, arrays.compute)

        def body(index: Val, lanes: int) -> None:
            value = storage.load(source + index * self._bytes, self._dtype, arrays.compute, lanes)
            value *= factor.splat(lanes)
            address = target + index * arrays.compute_bytes
            address.store(address.load(value.type) + value if add else value)

        arrays.each_vector(None, body)

    def _prefetch(self, address: Val, item_bytes: int) -> None:
        """Prefetch the first part of the row at an address."""
        if width := self._arrays.layout.width:
            size = min(width * item_bytes, _PREFETCH_BYTES)
            # A row need not start on a cache line, so its last byte may be on one more.
            for offset in sorted({*range(0, size, CACHE_LINE), size - item_bytes}):
                (address + offset).prefetch()
        else:
            end = (self._arrays.width * item_bytes).at_most(_PREFETCH_BYTES)
            with self._function.loop(0, end, CACHE_LINE) as line:
                (address + line).prefetch()

    def _prefetch_entry(self, entry: Val, touched: Sequence[tuple[int, Level]]) -> None:
        """Prefetch what a later entry needs."""
        self._prefetch_rows((entry + self._ahead).at_most(self._count - 1), touched)
        if self._catch_up:  # By now, the line that this row has reached is in the cache.
            nearer = (entry + self._ahead // 3).at_most(self._count - 1)
            prefetch_history(self._arrays, self._catch_up, self._safe_row(nearer))

    def _safe_row(self, entry: Val) -> Val:
        """Return an entry's row number, or one of the table's if it may be out of range."""
        return self._row(entry)

    def _prefetch_first(self, start: Val, touched: Sequence[tuple[int, Level]]) -> None:
        """Prefetch a task's first entries, which no earlier entry will do."""
        with self._function.loop(start, (start + self._ahead).at_most(self._count)) as entry:
            self._prefetch_rows(entry, touched)

    def _prefetch_rows(self, ahead: Val, touched: Sequence[tuple[int, Level]]) -> None:
        """Prefetch the gradient of the entry ``ahead``, and its row in each ``touched`` array."""
        if self._read:
            self._prefetch(self._values(ahead), self._bytes)
        bases = self._arrays.row(self._row(ahead))
        for operand, level in touched:
            if level is not Level.ELEMENT:
                bases[operand].prefetch()
            else:
                self._prefetch(bases[operand], ITEM_BYTES[self._arrays.dtypes[operand]])

    @contextmanager
    def each_listed_row(
        self, start: Val, end: Val, touched: Sequence[tuple[int, Level]]
    ) -> Iterator[list[Val]]:
        """Loop over the rows whose first entry lies in a range, and yield their addresses.

        Each row's entries are summed into scratch first, even those past the end of the range. So
        only one task updates each row.
        """
        function = self._function
        entry = Variable(start)
        with function.when(start > 0), function.repeat() as only_while:
            only_while(entry.value < end)
            only_while(self._row(entry.value).eq(self._row(start - 1)))
            entry.value += 1
        self._prefetch_first(entry.value, touched)
        with function.repeat() as more_rows:
            more_rows(entry.value < end)
            row = self._row(entry.value)
            self._prefetch_entry(entry.value, touched)
            self._gather(entry.value, self._scratch, add=False)
            with function.repeat() as only_while:
                entry.value += 1
                only_while(entry.value < self._count)
                only_while(self._row(entry.value).eq(row))
                self._prefetch_entry(entry.value, touched)
                self._gather(entry.value, self._scratch, add=True)
            yield self._bases(row)

    @contextmanager
    def each_tile(self, start: Val, end: Val, rows: Val) -> Iterator[tuple[list[Val], Val]]:
        """Loop over a range of rows, ``rows`` at a time, with their dense gradient in scratch.

        Yields where the tile starts, and how many elements it has.
        """
        function, arrays = self._function, self._arrays
        entry = Variable(self._first_entry(start))
        with function.loop(start, end, rows) as top:
            bottom = (top + rows).at_most(end)
            count = (bottom - top) * arrays.width
            with function.loop(0, count, arrays.lanes) as index:  # Scratch is padded for this.
                zeros = function.constant(vector(arrays.compute, arrays.lanes), 0)
                (self._scratch + index * arrays.compute_bytes).store(zeros)
            with function.repeat() as only_while:
                only_while(entry.value < self._count)
                row = self._row(entry.value)
                only_while(row < bottom)
                self._prefetch_entry(entry.value, ())
                offset = (row - top) * arrays.width * arrays.compute_bytes
                self._gather(entry.value, self._scratch + offset, add=True)
                entry.value += 1
            yield self._bases(top), count

    def _first_entry(self, row: Val) -> Val:
        """Return the first entry whose row number is at least ``row``."""
        return self._function.bisect(self._count, lambda entry: self._row(entry) < row)


class Lookups(Entries):
    """Writes the loop of a lookup, which is a sparse gradient in reverse.

    The entries are taken as listed. The table's rows are read, and the gradient's array is written.
    """

    def __init__(self, arrays: Arrays, scratch: Val, catch_up: CatchUp | None) -> None:
        super().__init__(arrays, scratch, read=False, catch_up=catch_up)
        self._ids, self._row_bytes = arrays.job[JobWord.IDS], arrays.width * self._bytes
        self._height = arrays.job[JobWord.HEIGHT]

    def _row(self, entry: Val) -> Val:
        return self._ids[entry]

    def _safe_row(self, entry: Val) -> Val:
        row = self._row(entry)
        return row.below(self._height).select(row, 0)

    def _first_in_bag(self, bag: Val) -> Val:
        return self._function.bisect(self._count, lambda entry: self._sources[entry] < bag)

    @contextmanager
    def each_listed_row(
        self, start: Val, end: Val, touched: Sequence[tuple[int, Level]]
    ) -> Iterator[list[Val]]:
        """Loop over the table's rows that make up a range of the result's, and yield addresses."""
        function, arrays, result = self._function, self._arrays, self._arrays.addresses[GRAD]
        pools, span = self._sources.ne(0), [Variable(start), Variable(end)]
        with function.when(pools):
            for limit in span:
                limit.value = self._first_in_bag(limit.value)
            size = (end - start) * self._row_bytes
            zero = function.constant("i32", 0)
            function.call("i64", "memset", result + start * self._row_bytes, zero, size)
        self._prefetch_first(span[0].value, touched)
        with function.loop(span[0].value, span[1].value) as entry:
            row = self._row(entry)
            with function.when(~row.below(self._height)):
                arrays.job[JobWord.BAD_ROW] = 1
                function.finish()
            self._prefetch_entry(entry, touched)
            bases = arrays.row(row)
            bases[GRAD] = pools.select(self._scratch, result + entry * self._row_bytes)
            yield bases
            with function.when(pools):
                pooled = result + self._sources[entry] * self._row_bytes
                self._add_row(self._scratch, entry, pooled, add=True)
