"""Writes the source of a Triton function. No name in it comes from a user."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from stepwell.jobs.words import bits

# A loaded kernel. It is called with the number of tasks, the kernel's arguments and a stream.
Kernel = Callable[[int, Sequence[int], int], None]


class Source(NamedTuple):
    """A kernel's source. Its arguments are all int64: addresses, counts and the bits of floats."""

    name: str
    arguments: tuple[str, ...]
    text: str
    warps: int


def integer(value: int) -> str:
    """Return the expression for an int64 scalar."""
    return f"tl.full((), {value:d}, tl.int64)"


def from_bits(word: str) -> str:
    """Return the expression that reinterprets an int64 as a float64."""
    return f"{word}.to(tl.float64, bitcast=True)"


def constant(value: float, dtype: str = "float64") -> str:
    """Return the expression for a float scalar, written as its bits.

    Triton would round a literal to float32, and lose the sign of a zero.
    """
    return f"{from_bits(integer(bits(value)))}.to(tl.{dtype})"


def pointer(address: str, element: str = "int64") -> str:
    """Return the expression that turns an int64 address into a pointer."""
    return f"({address}).to(tl.pointer_type(tl.{element}))"


class Function:
    """A Triton kernel that is being written, line by line.

    All loops are ``while`` loops, because under NumPy 2.4, Triton 3.6's interpreter cannot take a
    ``range`` of a loaded value.
    """

    def __init__(self, name: str, arguments: Sequence[str], warps: int = 1) -> None:
        self._name, self._arguments, self._warps = name, tuple(arguments), warps
        self._lines = [f"def {name}({', '.join(arguments)}):"]
        self._depth = 1
        self._numbers = itertools.count()

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    def let(self, expression: str) -> str:
        """Assign an expression to a new variable, and return its name.

        Names are never reused, since Triton merges variables of the same name across branches.
        """
        name = f"v{next(self._numbers)}"
        self.line(f"{name} = {expression}")
        return name

    def barrier(self) -> None:
        """Make the task's threads wait until all have done their earlier loads and stores."""
        self.line("tl.debug_barrier()")

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        """Write an ``if``, ``else`` or ``while`` header, and indent the lines written inside."""
        self.line(f"{header}:")
        self._depth += 1
        length = len(self._lines)
        yield
        if len(self._lines) == length:
            self.line("pass")
        self._depth -= 1

    @contextmanager
    def loop(self, end: str, step: int | str) -> Iterator[str]:
        """Write a loop over ``range(0, end, step)``, and yield the name of its index."""
        index = self.let(integer(0))
        with self.block(f"while {index} < {end}"):
            yield index
            self.line(f"{index} += {step}")

    def add_up(self, first: str, count: str, lanes: int) -> str:
        """Sum ``count`` float64 values from a pointer, ``lanes`` at a time, in a fixed order."""
        total = self.let(f"tl.full(({lanes},), 0, tl.float64)")
        with self.loop(count, lanes) as start:
            index = self.let(f"{start} + tl.arange(0, {lanes})")
            self.line(f"{total} += tl.load({first} + {index}, {index} < {count}, 0)")
        return self.let(f"tl.sum({total})")

    def source(self) -> Source:
        return Source(self._name, self._arguments, "\n".join([*self._lines, ""]), self._warps)
