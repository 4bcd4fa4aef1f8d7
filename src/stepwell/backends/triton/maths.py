"""The graph's ops as Triton expressions. With fusion off, results are IEEE's."""

from collections.abc import Sequence

LIBRARY = ("pow", "exp", "log", "tanh")  # Triton's own float32 forms of these are approximate.

_OPS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "negative": "{0} * -1.0",  # Triton subtracts from zero, which leaves a zero positive.
    "abs": "tl.abs({0})",
    "sqrt": "tl.sqrt({0})",
    "floor": "tl.floor({0})",
    "pow": "libdevice.pow({0}, {1})",
    **{name: f"libdevice.{name}({{0}})" for name in LIBRARY[1:]},
    "exp_in_float64": "libdevice.exp({0}.to(tl.float64)).to({0}.dtype)",
    "maximum": "tl.where(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "minimum": "tl.where(({0} < {1}) | ({0} != {0}), {0}, {1})",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "logical_and": "{0} & {1}",
    "logical_or": "{0} | {1}",
    "logical_not": "~{0}",
    "where": "tl.where({0}, {1}, {2})",
}
# In float32, only these forms are correctly rounded.
_FLOAT32 = {**_OPS, "divide": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})"}


def apply(op: str, args: Sequence[str], dtype: str) -> str:
    return (_FLOAT32 if dtype == "float32" else _OPS)[op].format(*args)
