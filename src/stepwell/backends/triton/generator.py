"""The kernels' ``Generator`` interface, implemented with lines of Triton source."""

from __future__ import annotations

from collections.abc import Callable

from stepwell.backends.kernels.generator import Generator
from stepwell.backends.triton import storage
from stepwell.backends.triton.source import Function, constant, integer
from stepwell.graph.nodes import PREDICATES

# These ops come from libdevice, since Triton's own float32 versions are approximate.
LIBRARY = ("pow", "exp", "log", "tanh")

_PRIMITIVES = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "negative": "{0} * -1.0",  # Triton's -x is 0 - x, which would leave a zero positive.
    "abs": "tl.abs({0})",
    "sqrt": "tl.sqrt({0})",
    "floor": "tl.floor({0})",
    "pow": "libdevice.pow({0}, {1})",
    **{name: f"libdevice.{name}({{0}})" for name in LIBRARY[1:]},
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "logical_and": "{0} & {1}",
    "logical_or": "{0} | {1}",
    "logical_not": "~{0}",
    "where": "tl.where({0}, {1}, {2})",
    "shift_right": "({0}.to(tl.uint32, bitcast=True) >> {1}).to(tl.int32, bitcast=True)",
}
# In float32, only these forms are correctly rounded.
_FLOAT32 = {**_PRIMITIVES, "divide": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})"}


def _operator(symbol: str, dtype: str | None = None) -> Callable[[Value, Value | int], Value]:
    def method(self: Value, other: Value | int) -> Value:
        name = self.function.let(f"{self} {symbol} {other}")
        return Value(self.function, name, dtype or self.dtype)

    return method


class Value:
    """A kernel's variable and its dtype. It formats as its name, so it can be put in source."""

    def __init__(self, function: Function, name: str, dtype: str) -> None:
        self.function, self._name, self.dtype = function, name, dtype

    def __str__(self) -> str:
        return self._name

    __add__, __sub__, __mul__, __lshift__ = map(_operator, ("+", "-", "*", "<<"))
    __and__, __or__, __xor__ = map(_operator, "&|^")
    __lt__, __gt__, __ge__ = _operator("<", "bool"), _operator(">", "bool"), _operator(">=", "bool")


class TritonGenerator(Generator[Value]):
    """Appends lines to a Triton function. A value is a scalar or a tile, and they broadcast."""

    def __init__(self, function: Function) -> None:
        self.function = function

    def let(self, expression: str | Value, dtype: str) -> Value:
        """Assign an expression of this dtype to a new variable."""
        return self.named(self.function.let(str(expression)), dtype)

    def named(self, name: str, dtype: str) -> Value:
        """Return a variable that already exists as a typed value."""
        return Value(self.function, name, dtype)

    def dtype(self, value: Value) -> str:
        return value.dtype

    def constant(self, value: float, dtype: str) -> Value:
        text = f"{integer(int(value))} != 0" if dtype == "bool" else constant(value, dtype)
        return self.let(text, dtype)

    def convert(self, value: Value, dtype: str) -> Value:
        return value if value.dtype == dtype else self.let(f"{value}.to(tl.{dtype})", dtype)

    def reinterpret(self, value: Value, dtype: str) -> Value:
        return self.let(f"{value}.to(tl.{dtype}, bitcast=True)", dtype)

    def load(self, address: Value, dtype: str, *offsets: Value | int) -> Value:
        place = _place(address, dtype, offsets)
        return self.named(storage.load(self.function, place, dtype, "float64"), "float64")

    def store(self, address: Value, dtype: str, value: Value, *offsets: Value | int) -> None:
        storage.store(self.function, _place(address, dtype, offsets), dtype, str(value))

    def primitive(self, op: str, *args: Value | float) -> Value:
        operands = args[1:] if op == "where" else args
        dtype = next(arg.dtype for arg in operands if isinstance(arg, Value))
        texts = (constant(arg, dtype) if isinstance(arg, float) else arg for arg in args)
        text = (_FLOAT32 if dtype == "float32" else _PRIMITIVES)[op].format(*texts)
        return self.let(text, "bool" if op in PREDICATES else dtype)


def _place(address: Value, dtype: str, offsets: tuple[Value | int, ...]) -> str:
    return " + ".join([storage.array(str(address), dtype), *map(str, offsets)])
