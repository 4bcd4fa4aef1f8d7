"""Writes the Triton loops of a reduction along axes.

Each row of a tile belongs to one result, and its columns hold that result's terms.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from stepwell.backends.kernels.generator import empty_total
from stepwell.backends.triton.generator import TritonGenerator, Value
from stepwell.backends.triton.source import Function, constant, integer

_TERMS = 64  # A tile's columns.
# A tile's rows. With more in a sparse tile, Triton would put barriers between its look-ahead loads.
_DENSE_RESULTS, _SPARSE_RESULTS = 32, 1


class Reduction:
    """Writes the Triton loops of one reduction along some of a tensor's axes.

    A *result* is one element of the output, and its *terms* are the elements that are reduced into
    it. Nest :meth:`each_tile`, the loop over terms, inside :meth:`each_result`.

    Args:
        op: The graph's reduction op. A ``mean`` is left as a sum.
        sizes: The number of rows, and then the size of each axis inside a row.
        reduced: For each of those axes, whether the reduction runs along it.
        sparse: True if the job's gradient is sparse, which makes the tiles smaller.
    """

    def __init__(
        self, f: Function, op: str, sizes: Sequence[str], reduced: Sequence[bool], *, sparse: bool
    ) -> None:
        self.shape = (_SPARSE_RESULTS if sparse else _DENSE_RESULTS, _TERMS)
        self._f, self._op, self._axes = f, op, list(zip(sizes, reduced, strict=True))
        self._start = constant(empty_total(op))

    def _count(self, *, reduced: bool) -> str:
        """Return the product of the sizes of the reduced axes, or else of the kept axes."""
        return self._f.let(" * ".join([integer(1), *(n for n, r in self._axes if r == reduced)]))

    def _locate(self, result: str, term: str) -> tuple[str, str]:
        """Return the row, and the index in that row, of one element that the reduction reads.

        It is number ``term`` among the elements that are reduced into output element ``result``.
        """
        f, rest = self._f, {False: result, True: term}
        index, span = f.let(f"{result} * 0 + {term} * 0"), "1"
        row = index
        for size, reduced in reversed(self._axes[1:]):
            index = f.let(f"{index} + {rest[reduced]} % {size} * {span}")
            rest[reduced], span = f.let(f"{rest[reduced]} // {size}"), f.let(f"{span} * {size}")
        return f.let(f"{row} + {rest[self._axes[0][1]]}"), index

    @contextmanager
    def each_result(self, task: str, tasks: str) -> Iterator[None]:
        """Write the loop over the output elements that task number ``task`` of ``tasks`` computes.

        Each iteration takes as many of them as a tile has rows.
        """
        f, count, height = self._f, self._count(reduced=False), self.shape[0]
        with f.loop(f"{count} - {task} * {height}", f"{tasks} * {height}") as first:
            self._result = f.let(f"{first} + {task} * {height} + tl.arange(0, {height})[:, None]")
            self._exists = f.let(f"{self._result} < {count}")
            self._totals = f.let(f"tl.broadcast_to({self._start}, {self.shape})")
            yield

    @contextmanager
    def each_tile(self) -> Iterator[tuple[str, str, str]]:
        """Write the loop over the input elements that are reduced into the current outputs.

        Yields each element's row in the tensor, its index in that row, and a mask of those that
        exist.
        """
        f, count = self._f, self._count(reduced=True)
        with f.loop(count, _TERMS) as first:
            term = f.let(f"{first} + tl.arange(0, {_TERMS})[None, :]")
            yield *self._locate(self._result, term), f.let(f"{self._exists} & ({term} < {count})")

    def add(self, value: Value, mask: str) -> None:
        """Add a tile of terms to the totals, leaving out those where the mask is false."""
        generator = TritonGenerator(self._f)
        term = generator.let(f"tl.where({mask}, {value}.to(tl.float64), {self._start})", "float64")
        totals = generator.named(self._totals, "float64")
        self._f.line(f"{totals} = {generator.accumulate(self._op, totals, term)}")

    def results(self) -> tuple[str, str, str]:
        """Return where the current output elements belong, and a mask of those that exist.

        Each place is the row, and the index in that row, of the first element reduced into the
        output.
        """
        return *self._locate(self._result, "0"), self._exists

    def total(self) -> str:
        """Return a column with the finished results."""
        totals = self._totals
        if self._op != "max":
            return f"tl.sum({totals}, 1, keep_dims=True)"
        # tl.max ignores NaNs, so they are brought back by adding their sum.
        nans = f"tl.sum(tl.where({totals} != {totals}, {totals}, 0), 1, keep_dims=True)"
        return f"tl.max({totals}, 1, keep_dims=True) + {nans}"
