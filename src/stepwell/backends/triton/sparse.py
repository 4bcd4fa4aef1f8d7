"""Writes the Triton code that finds a tile's rows in a sparse gradient with sorted ids.

Duplicate rows are summed in the order listed, as on the CPU. But one warp would take too long over
a row that is listed thousands of times. So an earlier kernel sums each whole ``PIECE`` of such a
run, and the warp adds those sums to that of the rest. That order is fixed too.
"""

from typing import NamedTuple

from stepwell.backends.triton import storage
from stepwell.backends.triton.source import Function, Source, pointer
from stepwell.backends.triton.table import PIECE, Arguments, JobRecord, KernelKey
from stepwell.graph.nodes import GRAD

_AHEAD = 16  # How many duplicates are loaded together. They are still added one by one.
_PIECES_AHEAD = 8
_IDS, _ORDER, _WEIGHTS = pointer("ids"), pointer("order"), pointer("weights", "float64")


class Runs(NamedTuple):
    """A tile's rows, each with its *run*: the neighbouring entries that have its id.

    Each attribute is a column, with one value for each row of the tile.

    Attributes:
        row: The row's number in the table.
        updated: True if this task updates the row.
        first: The run's first entry.
        listed: True if the row has a run, that is, if the gradient lists it.
    """

    row: str
    updated: str
    first: str
    listed: str


def listed_runs(f: Function, entry: str) -> Runs:
    """Return the table rows that a sparse gradient lists at the sorted positions ``entry``.

    A row that is listed several times is marked as updated only at its first position.
    """
    inside = f.let(f"{entry} < entries")
    row = f.let(f"tl.load({_IDS} + {entry}, {inside}, 0)")
    before = f.let(f"tl.load({_IDS} + {entry} - 1, {inside} & ({entry} > 0), -1)")
    first = f.let(f"{inside} & ({row} != {before})")
    return Runs(row, first, entry, first)


def swept_runs(f: Function, row: str, inside: str) -> Runs:
    """Find, by binary search, where a sparse gradient's sorted entries list each ``row``.

    This is for a kernel that updates every row of the table. ``inside`` masks the rows that exist.
    """
    first, span = f.let(f"{row} * 0"), f.let("entries + 0")
    with f.block(f"while {span} > 0"):
        half = f.let(f"({span} + 1) >> 1")
        probe = f.let(f"{first} + {half} - 1")
        found = f.let(f"tl.load({_IDS} + {probe}, {probe} < entries, 0)")
        f.line(f"{first} += tl.where(({probe} < entries) & ({found} < {row}), {half}, 0)")
        f.line(f"{span} -= {half}")
    return Runs(row, inside, first, _continues(f, row, first, inside))


def _continues(f: Function, row: str, entry: str, mask: str) -> str:
    """Return where ``mask`` holds and the sparse gradient's sorted ``entry`` lists ``row``."""
    inside = f.let(f"{mask} & ({entry} < entries)")
    return f.let(f"{inside} & (tl.load({_IDS} + {entry}, {inside}, 0) == {row})")


def _term(f: Function, kind: KernelKey, place: str, entry: str, mask: str, inside: str) -> str:
    """Load the values of a sorted ``entry`` from ``place``, and multiply them by its weight."""
    value = storage.load(f, place, kind.operands[GRAD].dtype, kind.compute, f"{mask} & {inside}")
    weight = f"tl.load({_WEIGHTS} + {entry}, {mask} & (weights + {entry} * 0 != 0), 1)"
    return f.let(f"{value} * {weight}.to(tl.{kind.compute})")


def write_pieces(kind: KernelKey, record: JobRecord) -> Source:
    """Write the kernel in which each task sums one ``PIECE``, if its entries list a single row."""
    f = Function("pieces", Arguments._fields, 4)
    f.line("job = tl.program_id(0).to(tl.int64) * 0")
    task, width = f.let("tl.program_id(0).to(tl.int64)"), record.read(f, "width")
    values = f.let(storage.array(f"tl.load({pointer('gradients')})", kind.operands[GRAD].dtype))
    first = f.let(f"{task} * {PIECE}")
    with f.block(f"if tl.load({_IDS} + {first}) == tl.load({_IDS} + {first} + {PIECE - 1})"):
        entry = f.let(f"{first} + tl.arange(0, {PIECE})[:, None]")
        starts = f.let(f"{values} + tl.load({_ORDER} + {entry}) * {width}")
        columns = min(kind.columns, 32)
        with f.loop(width, columns) as start:
            index = f.let(f"{start} + tl.arange(0, {columns})[None, :]")
            inside = f.let(f"{index} < {width}")
            terms = _term(f, kind, f"{starts} + {index}", entry, f"({entry} >= 0)", inside)
            place = f"{pointer('pieces', kind.compute)} + {task} * {width} + {index}"
            f.line(f"tl.store({place}, tl.sum({terms}, 0, keep_dims=True), {inside})")
    return f.source()


def _add_pieces(
    f: Function, kind: KernelKey, runs: Runs, total: str, pieces: str, width: str, inside: str
) -> tuple[str, str]:
    """Add to ``total`` the sums of the whole pieces that follow each run's first entry.

    Returns the first entry that those pieces cover, and the number of entries that they cover.
    """
    piece = f.let(f"{runs.first} // {PIECE} + 1")
    start, covered = f.let(f"{piece} * {PIECE}"), f.let(f"{piece} * 0")

    def is_whole(number: str, mask: str) -> str:
        return _continues(f, runs.row, f.let(f"{number} * {PIECE} + {PIECE - 1}"), mask)

    more = is_whole(piece, runs.listed)
    with f.block(f"while tl.max({more}.to(tl.int32)) != 0"):
        numbers = [f.let(f"{piece} + {ahead}") for ahead in range(_PIECES_AHEAD)]
        masks = [more, *(is_whole(number, more) for number in numbers[1:])]
        places = (f"{pieces} + {number} * {width}" for number in numbers)
        terms = [
            storage.load(f, place, kind.compute, kind.compute, f"{mask} & {inside}")
            for place, mask in zip(places, masks, strict=True)
        ]
        for mask, term in zip(masks, terms, strict=True):
            f.line(f"{total} = tl.where({mask}, {total} + {term}, {total})")
            f.line(f"{covered} += tl.where({mask}, {PIECE}, 0)")
        f.line(f"{piece} += {_PIECES_AHEAD}")
        f.line(f"{more} = {is_whole(piece, more)}")
    return start, covered


def gather(
    f: Function, kind: KernelKey, runs: Runs, values: str, pieces: str, width: str, inside: str
) -> str:
    """Return each row's gradient: the weighted sum of its run, or zeros if it has none.

    ``values`` and ``pieces`` point at the tile's columns in the first row of the gradient's values
    and of the pieces' sums. ``inside`` says which of those columns exist.
    """

    def position(entry: str, mask: str) -> str:
        return f.let(f"tl.load({_ORDER} + {entry}, {mask} & ({entry} < entries), 0)")

    def load(entry: str, listed_at: str, mask: str) -> str:
        return _term(f, kind, f"{values} + {listed_at} * {width}", entry, mask, inside)

    def past_pieces(count: str) -> str:
        return f.let(f"{count} + tl.where({count} >= {start}, {covered}, 0)")

    total = load(runs.first, position(runs.first, runs.listed), runs.listed)
    start, covered = _add_pieces(f, kind, runs, total, pieces, width, inside)
    count = f.let(f"{runs.first} + 1")  # It counts as if the pieces' entries were not there.
    more = _continues(f, runs.row, past_pieces(count), runs.listed)
    with f.block(f"while tl.max({more}.to(tl.int32)) != 0"):
        entries = [past_pieces(f.let(f"{count} + {ahead}")) for ahead in range(_AHEAD)]
        positions = [position(one, more) for one in entries]
        masks = [more, *(_continues(f, runs.row, one, more) for one in entries[1:])]
        for mask, term in zip(masks, list(map(load, entries, positions, masks)), strict=True):
            f.line(f"{total} = tl.where({mask}, {total} + {term}, {total})")
        f.line(f"{count} += {_AHEAD}")
        f.line(f"{more} = {_continues(f, runs.row, past_pieces(count), more)}")
    return total
