"""The kernels' ``Generator`` interface, implemented with LLVM instructions."""

import operator
from collections.abc import Callable

from stepwell.backends.cpu import storage
from stepwell.backends.kernels.generator import Generator
from stepwell.backends.llvm.ir import Function, Val
from stepwell.formats.dtypes import ITEM_BYTES

_ELEMENTS = {
    "bool": "i1",
    "int32": "i32",
    "int64": "i64",
    "float16": "half",
    "float32": "float",
    "float64": "double",
}
_DTYPES = {element: dtype for dtype, element in _ELEMENTS.items()}


def _intrinsic(name: str) -> Callable[..., Val]:
    return lambda x, *rest: x.intrinsic(name, *rest)


_PRIMITIVES: dict[str, Callable[..., Val]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": lambda x: x.function.emit(x.type, f"fneg {x}"),
    "abs": _intrinsic("fabs"),
    **{name: _intrinsic(name) for name in ("sqrt", "pow", "exp", "log", "tanh", "floor")},
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": Val.eq,
    "not_equal": Val.ne,
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_not": operator.invert,
    "where": Val.select,
    "shift_right": operator.rshift,
}


class LlvmGenerator(Generator[Val]):
    """Appends instructions to an LLVM function. A value is a scalar or a vector."""

    def __init__(self, function: Function) -> None:
        self._function = function

    def dtype(self, value: Val) -> str:
        return _DTYPES[value.element]

    def constant(self, value: float, dtype: str) -> Val:
        return self._function.constant(_ELEMENTS[dtype], value)

    def convert(self, value: Val, dtype: str) -> Val:
        found = self.dtype(value)
        if found.startswith("int"):
            op = "sitofp"
        elif dtype.startswith("int"):
            op = "fptosi"
        else:
            op = "fpext" if ITEM_BYTES[dtype] > ITEM_BYTES[found] else "fptrunc"
        return value.cast(op, _ELEMENTS[dtype])

    def reinterpret(self, value: Val, dtype: str) -> Val:
        return value.cast("bitcast", _ELEMENTS[dtype])

    def load(self, address: Val, dtype: str, *offsets: Val | int) -> Val:
        address = _moved(address, dtype, offsets)
        if dtype == "float64":
            return address.load("double")
        return storage.load(address, dtype, "double", 1).lane(0)

    def store(self, address: Val, dtype: str, value: Val, *offsets: Val | int) -> None:
        storage.store(_moved(address, dtype, offsets), dtype, value)

    def primitive(self, op: str, *args: Val | float) -> Val:
        return _PRIMITIVES[op](*args)

    def add_to_sum(self, reduction: str, total: Val, value: Val) -> Val:
        """Return the float64 vector ``total`` plus ``value``, or its squares for ``sum_squares``.

        Unlike :meth:`accumulate`, this accepts a ``value`` with fewer lanes, and pads it with
        zeros.
        """
        wide = self.convert(value, "float64")
        wide = wide.shuffle([min(lane, value.lanes) for lane in range(total.lanes)])
        if reduction == "sum_squares" and value.element == "float":
            # A float32's square is exact in float64, so fusing it with the sum changes no bit.
            return wide.intrinsic("fmuladd", wide, total)
        return self.accumulate(reduction, total, wide)


def _moved(address: Val, dtype: str, offsets: tuple[Val | int, ...]) -> Val:
    if not offsets:
        return address
    return address + sum(offsets[1:], address.like(offsets[0])) * ITEM_BYTES[dtype]


def fold_lanes(value: Val, combine: Callable[[Val, Val], Val] = operator.add) -> Val:
    """Reduce a vector to a scalar by halving it repeatedly. Its lanes must be a power of two."""
    while value.lanes > 1:
        value = combine(*value.halves())
    return value.lane(0)
