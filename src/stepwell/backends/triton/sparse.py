"""Writes the Triton code that finds a tile's rows in a sparse gradient with sorted ids.

Duplicate rows are summed in the order listed, as on the CPU.
"""

from typing import NamedTuple

from stepwell.backends.triton import storage
from stepwell.backends.triton.source import Function, pointer
from stepwell.backends.triton.table import KernelKey
from stepwell.graph.nodes import GRAD

_AHEAD = 16  # How many duplicates are loaded together. They are still added one by one.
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


def gather(f: Function, kind: KernelKey, runs: Runs, values: str, width: str, inside: str) -> str:
    """Return each row's gradient: the weighted sum of its run, or zeros if it has none.

    ``values`` points at the tile's columns in the first row of the gradient's values, and
    ``inside`` says which of those columns exist.
    """

    def position(entry: str, mask: str) -> str:
        return f.let(f"tl.load({_ORDER} + {entry}, {mask} & ({entry} < entries), 0)")

    def load(entry: str, listed_at: str, mask: str) -> str:
        place, dtype = f"{values} + {listed_at} * {width}", kind.operands[GRAD].dtype
        value = storage.load(f, place, dtype, kind.compute, f"{mask} & {inside}")
        weight = f"tl.load({_WEIGHTS} + {entry}, {mask} & (weights + {entry} * 0 != 0), 1)"
        return f.let(f"{value} * {weight}.to(tl.{kind.compute})")

    total = load(runs.first, position(runs.first, runs.listed), runs.listed)
    entry = f.let(f"{runs.first} + 1")
    more = _continues(f, runs.row, entry, runs.listed)
    with f.block(f"while tl.max({more}.to(tl.int32)) != 0"):
        entries = [f.let(f"{entry} + {ahead}") for ahead in range(_AHEAD)]
        positions = [position(one, more) for one in entries]
        masks = [more, *(_continues(f, runs.row, one, more) for one in entries[1:])]
        for mask, term in zip(masks, list(map(load, entries, positions, masks)), strict=True):
            f.line(f"{total} = tl.where({mask}, {total} + {term}, {total})")
        f.line(f"{entry} += {_AHEAD}")
        f.line(f"{more} = {_continues(f, runs.row, entry, more)}")
    return total
