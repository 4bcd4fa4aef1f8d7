"""A small writer of LLVM IR: typed values with operators, and structured control flow.

Addresses are plain ``i64`` values, cast where they are used.
"""

from __future__ import annotations

import functools
import itertools
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

WORD = 8  # The bytes in an i64.


def vector(element: str, lanes: int) -> str:
    """Return the name of a vector type."""
    return f"<{lanes} x {element}>"


@functools.cache
def split_type(type_: str) -> tuple[str, int]:
    """Return a type's element type and its number of lanes, which is 0 for a scalar."""
    match = re.fullmatch(r"<(\d+) x (\w+)>", type_)
    return (match[2], int(match[1])) if match else (type_, 0)


def _operator(on_integers: str, on_floats: str = "") -> Callable[[Val, Val | float], Val]:
    """Make a binary method of :class:`Val`, given its instruction for integers and for floats."""

    def method(self: Val, other: Val | float) -> Val:
        op = on_integers if self.element.startswith("i") else on_floats
        result = self.retyped("i1") if "cmp" in op else self.type
        return self.function.emit(result, f"{op} {self}, {self.like(other).name}")

    return method


class Val:
    """An SSA value. Each operation on it appends an instruction to its function.

    Integer comparisons are signed, except ``below``. Division and ``>>`` are unsigned. An ``i64``
    also serves as an address: ``x[i]`` reads or writes the i-th 64-bit word there.
    """

    def __init__(self, function: Function, type_: str, name: str) -> None:
        self.function, self.type, self.name = function, type_, name
        self.element, self.lanes = split_type(type_)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def retyped(self, element: str) -> str:
        """Return the type that has this value's number of lanes, and another element type."""
        return vector(element, self.lanes) if self.lanes else element

    def like(self, value: Val | float) -> Val:
        """Return a plain number as a constant of this value's type. A ``Val`` is unchanged."""
        return value if isinstance(value, Val) else self.function.constant(self.type, value)

    __add__ = _operator("add", "fadd")
    __sub__ = _operator("sub", "fsub")
    __mul__ = _operator("mul", "fmul")
    __truediv__ = _operator("", "fdiv")
    __floordiv__ = _operator("udiv")
    __mod__ = _operator("urem")
    __and__ = _operator("and")
    __or__ = _operator("or")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr")
    shift_signed = _operator("ashr")
    __lt__ = _operator("icmp slt", "fcmp olt")
    __le__ = _operator("icmp sle", "fcmp ole")
    __gt__ = _operator("icmp sgt", "fcmp ogt")
    __ge__ = _operator("icmp sge", "fcmp oge")
    eq = _operator("icmp eq", "fcmp oeq")
    ne = _operator("icmp ne", "fcmp une")
    below = _operator("icmp ult")

    def __invert__(self) -> Val:
        return self ^ -1

    def cast(self, op: str, element: str) -> Val:
        """Convert each lane with an LLVM cast such as ``trunc``, unless it has that type."""
        if element == self.element:
            return self
        return self.function.emit(self.retyped(element), f"{op} {self} to {self.retyped(element)}")

    def reinterpret(self, type_: str) -> Val:
        """Return the same bits as another type, which may have a different number of lanes."""
        return self.function.emit(type_, f"bitcast {self} to {type_}")

    def select(self, a: Val | float, b: Val | float) -> Val:
        """Return ``a`` where this condition holds, else ``b``. Two numbers give an ``i64``."""
        model = next((x for x in (a, b) if isinstance(x, Val)), self.function.word(0))
        return self.function.emit(model.type, f"select {self}, {model.like(a)}, {model.like(b)}")

    def at_most(self, other: Val | float) -> Val:
        """Return the minimum of the two values."""
        return (self < other).select(self, other)

    def at_least(self, other: Val | float) -> Val:
        """Return the maximum of the two values."""
        return (self > other).select(self, other)

    def intrinsic(self, name: str, *others: Val) -> Val:
        """Call an LLVM intrinsic that is overloaded on this value's type."""
        suffix = {"float": "f32", "double": "f64"}.get(self.element, self.element)
        suffix = f"v{self.lanes}{suffix}" if self.lanes else suffix
        return self.function.call(self.type, f"llvm.{name}.{suffix}", self, *others)

    def largest(self) -> Val:
        """Return the maximum of a vector of unsigned integers."""
        name = f"llvm.vector.reduce.umax.v{self.lanes}{self.element}"
        return self.function.call(self.element, name, self)

    def any(self) -> Val:
        """Return true if any lane of this vector of conditions is true."""
        return self.function.call("i1", f"llvm.vector.reduce.or.v{self.lanes}i1", self)

    def halves(self) -> list[Val]:
        """Split a vector in two. A vector with an odd number of lanes is returned whole."""
        half = self.lanes if self.lanes % 2 else self.lanes // 2
        return [self.shuffle([*range(i, i + half)]) for i in range(0, self.lanes, half)]

    def shuffle(self, lanes: list[int]) -> Val:
        """Pick lanes of this vector. The index ``self.lanes`` picks a zero."""
        mask = f"{vector('i32', len(lanes))} <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        text = f"shufflevector {self}, {self.type} zeroinitializer, {mask}"
        return self.function.emit(vector(self.element, len(lanes)), text)

    def followed_by(self, other: Val) -> Val:
        """Concatenate two vectors of the same type."""
        lanes = 2 * self.lanes
        text = f"shufflevector {self}, {other}, {self.function.counting(lanes)}"
        return self.function.emit(vector(self.element, lanes), text)

    def lane(self, index: int) -> Val:
        return self.function.emit(self.element, f"extractelement {self}, i32 {index}")

    def with_lane(self, index: int, value: Val) -> Val:
        """Return this vector with one lane replaced."""
        return self.function.emit(self.type, f"insertelement {self}, {value}, i32 {index}")

    def splat(self, lanes: int) -> Val:
        """Return a vector with this scalar in every lane."""
        single = self.function.constant(vector(self.type, 1), 0).with_lane(0, self)
        return single.shuffle([0] * lanes)

    @property
    def pointer(self) -> Val:
        return self.cast("inttoptr", "ptr")

    def load(self, type_: str = "i64") -> Val:
        """Read from this address, which need not be aligned."""
        return self.function.emit(type_, f"load {type_}, {self.pointer}, align 1")

    def store(self, value: Val | int) -> None:
        """Write to this address, which need not be aligned. A plain number is an ``i64``."""
        self.function.line(f"store {self.like(value)}, {self.pointer}, align 1")

    def at(self, index: Val | int) -> Val:
        """Return the address of a word in the array that starts here."""
        return self + index * WORD

    def __getitem__(self, index: Val | int) -> Val:
        return self.at(index).load()

    def __setitem__(self, index: Val | int, value: Val | int) -> None:
        self.at(index).store(value)

    def fetch_add(self) -> Val:
        """Add 1 to the word at this address atomically, and return what it held."""
        return self.function.emit("i64", f"atomicrmw add {self.pointer}, i64 1 monotonic")

    def prefetch(self) -> None:
        """Ask the CPU to fetch the cache line at this address. This never faults."""
        hints = [self.function.constant("i32", hint) for hint in (0, 3, 1)]  # read, keep, data
        self.function.call("void", "llvm.prefetch.p0", self.pointer, *hints)


class Variable:
    """A mutable local variable. It is written as a stack slot, which LLVM turns into SSA values."""

    def __init__(self, initial: Val) -> None:
        self._function, self._type = initial.function, initial.type
        self._cell = self._function.allocate(self._type)
        self.value = initial

    @property
    def value(self) -> Val:
        return self._function.emit(self._type, f"load {self._type}, {self._cell}")

    @value.setter
    def value(self, value: Val) -> None:
        self._function.line(f"store {value}, {self._cell}")


class Function:
    """A function that is being written. Its arguments and its result are all ``i64``."""

    def __init__(self, module: Module, name: str, arguments: int) -> None:
        self.module, self.name = module, name
        self.args = [Val(self, "i64", f"%a{i}") for i in range(arguments)]
        self._locals: list[str] = []
        self._lines: list[str] = []
        self._numbers = itertools.count()

    def line(self, text: str) -> None:
        self._lines.append(text)

    def emit(self, type_: str, text: str) -> Val:
        """Append an instruction, and return its result, which has this type."""
        name = f"%v{next(self._numbers)}"
        self.line(text if type_ == "void" else f"{name} = {text}")
        return Val(self, type_, name)

    def constant(self, type_: str, value: float) -> Val:
        """Return a constant. For a vector type, every lane has the value."""
        element, lanes = split_type(type_)
        text = str(int(value)) if element[0] == "i" else "0x" + struct.pack(">d", value).hex()
        return Val(self, type_, f"splat ({element} {text})" if lanes else text)

    def word(self, value: int) -> Val:
        """Return an ``i64`` constant."""
        return self.constant("i64", value)

    def counting(self, lanes: int) -> Val:
        """Return the vector 0, 1, 2 and so on."""
        return Val(self, vector("i32", lanes), f"<{', '.join(f'i32 {i}' for i in range(lanes))}>")

    def allocate(self, type_: str) -> Val:
        """Reserve stack memory for a type, once for each call, and return a pointer to it."""
        name = f"%v{next(self._numbers)}"
        self._locals.append(f"{name} = alloca {type_}, align 64")
        return Val(self, "ptr", name)

    def buffer(self, words: int) -> Val:
        """Reserve some 64-bit words on the stack, and return their address."""
        return self.allocate(f"[{words} x i64]").cast("ptrtoint", "i64")

    def address_of(self, function: Function) -> Val:
        return Val(self, "ptr", f"@{function.name}").cast("ptrtoint", "i64")

    def static(self, name: str, value: str) -> Val:
        """Define a global, given its type and value as IR, and return a pointer to it."""
        self.module.declarations[name] = f"@{name} = private global {value}"
        return Val(self, "ptr", f"@{name}")

    def call(
        self, result: str, target: str | Val | Function, *args: Val, variadic: Sequence[Val] = ()
    ) -> Val:
        """Call a function of this module, an external function by name, or an address.

        ``variadic`` holds the arguments for a C function's ``...``. They must be marked as such,
        since some ABIs pass them differently.
        """
        types = ", ".join(arg.type for arg in args) + (", ..." if variadic else "")
        if isinstance(target, str):
            self.module.declarations[target] = f"declare {result} @{target}({types})"
            callee = f"@{target}"
        else:
            callee = f"@{target.name}" if isinstance(target, Function) else target.pointer.name
        values = ", ".join(map(str, (*args, *variadic)))
        return self.emit(result, f"call {result} ({types}) {callee}({values})")

    def _labels(self, count: int) -> list[str]:
        return [f"b{next(self._numbers)}" for _ in range(count)]

    def _branch(self, condition: Val, taken: str, other: str) -> None:
        self.line(f"br {condition}, label %{taken}, label %{other}\n{taken}:")

    def _jump(self, target: str, then: str) -> None:
        self.line(f"br label %{target}\n{then}:")

    def finish(self, result: Val | int = 0) -> None:
        """Return from the function."""
        self.line(f"ret {self.word(0).like(result)}\n{self._labels(1)[0]}:")

    @contextmanager
    def when(self, condition: Val) -> Iterator[None]:
        """Write an ``if``: the code emitted inside the block runs only if the condition holds."""
        body, after = self._labels(2)
        self._branch(condition, body, after)
        yield
        self._jump(after, after)

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Val], None]]:
        """Write an endless loop. Yields a function that breaks unless its condition holds."""
        top, after = self._labels(2)
        self._jump(top, top)
        yield lambda condition: self._branch(condition, self._labels(1)[0], after)
        self._jump(top, after)

    @contextmanager
    def loop(self, start: Val | int, end: Val | int, step: Val | int = 1) -> Iterator[Val]:
        """Write a loop over ``range(start, end, step)``, and yield its index."""
        counter = Variable(self.word(0).like(start))
        with self.repeat() as only_while:
            index = counter.value
            only_while(index < end)
            yield index
            counter.value = index + step

    def bisect(self, count: Val, is_before: Callable[[Val], Val]) -> Val:
        """Write a binary search for the first index in ``range(count)`` that fails a test.

        The result is ``count`` if every index passes.
        """
        low, high = Variable(self.word(0)), Variable(count)
        with self.repeat() as only_while:
            only_while(low.value < high.value)
            middle = (low.value + high.value) >> 1
            before = is_before(middle)
            low.value = before.select(middle + 1, low.value)
            high.value = before.select(high.value, middle)
        return low.value

    def __str__(self) -> str:
        head = f"define i64 @{self.name}({', '.join(map(str, self.args))}) #0 {{"
        return "\n".join([head, *self._locals, *self._lines, "ret i64 0", "}"])


class Module:
    """Functions that are compiled together.

    Args:
        optimized: If false, the module compiles several times as fast, to slower code.
    """

    def __init__(self, *, optimized: bool = True) -> None:
        self.optimized = optimized
        self.functions: list[Function] = []
        self.declarations: dict[str, str] = {}

    def function(self, name: str, arguments: int) -> Function:
        self.functions.append(Function(self, name, arguments))
        return self.functions[-1]

    def __str__(self) -> str:
        # Without these widths, LLVM splits 512-bit vectors on CPUs that it thinks prefer 256.
        attributes = 'nounwind "prefer-vector-width"="512" "min-legal-vector-width"="512"'
        parts = [*self.declarations.values(), *map(str, self.functions)]
        return "\n".join([*parts, f"attributes #0 = {{ {attributes} }}"])
