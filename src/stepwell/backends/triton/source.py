"""Writing one Triton function. Every name in it is made here, so none comes from a user."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from stepwell.jobs.words import bits

# Takes the number of tasks, the kernel's arguments and a stream.
Kernel = Callable[[int, Sequence[int], int], None]


class Source(NamedTuple):
    """A kernel. Its arguments are all 64-bit integers: addresses, counts and floats' bits."""

    name: str
    arguments: tuple[str, ...]
    text: str
    warps: int


def integer(value: int) -> str:
    return f"tl.full((), {value:d}, tl.int64)"


def from_bits(word: str) -> str:
    return f"{word}.to(tl.float64, bitcast=True)"


def constant(value: float, dtype: str = "float64") -> str:
    """Spell a float exactly. Triton would round a literal to float32, and lose a zero's sign."""
    return f"{from_bits(integer(bits(value)))}.to(tl.{dtype})"


def pointer(address: str, element: str = "int64") -> str:
    return f"({address}).to(tl.pointer_type(tl.{element}))"


class Function:
    """The lines of a kernel.

    Loops are ``while`` loops: Triton 3.6's interpreter cannot take a ``range`` of a loaded value
    under NumPy 2.4.
    """

    def __init__(self, name: str, arguments: Sequence[str], warps: int = 1) -> None:
        self._name, self._arguments, self._warps = name, tuple(arguments), warps
        self._lines = [f"def {name}({', '.join(arguments)}):"]
        self._depth = 1
        self._numbers = itertools.count()

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    def let(self, expression: str) -> str:
        """Give a value a name of its own. Triton joins equal names across branches."""
        name = f"v{next(self._numbers)}"
        self.line(f"{name} = {expression}")
        return name

    def barrier(self) -> None:
        """Let no thread of the task go on until all have made their earlier loads and stores."""
        self.line("tl.debug_barrier()")

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        self._depth += 1
        length = len(self._lines)
        yield
        if len(self._lines) == length:
            self.line("pass")
        self._depth -= 1

    @contextmanager
    def loop(self, end: str, step: int | str) -> Iterator[str]:
        """Count from 0 up to ``end``."""
        index = self.let(integer(0))
        with self.block(f"while {index} < {end}"):
            yield index
            self.line(f"{index} += {step}")

    def add_up(self, first: str, count: str, lanes: int) -> str:
        """Sum the float64 values that follow a pointer, in an order that only ``count`` decides."""
        total = self.let(f"tl.full(({lanes},), 0, tl.float64)")
        with self.loop(count, lanes) as start:
            index = self.let(f"{start} + tl.arange(0, {lanes})")
            self.line(f"{total} += tl.load({first} + {index}, {index} < {count}, 0)")
        return self.let(f"tl.sum({total})")

    def source(self) -> Source:
        return Source(self._name, self._arguments, "\n".join([*self._lines, ""]), self._warps)
