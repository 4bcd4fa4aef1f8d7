"""Raw vector loads and stores for CPU kernels, with the conversions for each dtype."""

from stepwell.backends.llvm.ir import Val, vector
from stepwell.formats.dtypes import ITEM_BYTES

_INTEGERS = [dtype for dtype in ITEM_BYTES if dtype.startswith("int")]
# Each dtype's LLVM type in memory.
TYPES = {
    "float64": "double",
    "float32": "float",
    "float16": "half",
    "bfloat16": "i16",
    **{dtype: f"i{8 * ITEM_BYTES[dtype]}" for dtype in _INTEGERS},
}
WOVEN = ("bfloat16", *_INTEGERS)  # The dtypes that can be loaded in woven_order.


def convert(value: Val, element: str) -> Val:
    """Convert between ``float`` and ``double``. A boolean is returned unchanged."""
    if value.element == "i1":
        return value
    return value.cast("fpext" if element == "double" else "fptrunc", element)


def load(address: Val, dtype: str, compute: str, lanes: int, stride: Val | None = None) -> Val:
    """Load a vector whose lanes lie ``stride`` bytes apart, or next to each other by default.

    Floats are converted to the LLVM type ``compute``, and integers to ``i32``.
    """
    stored = vector(TYPES[dtype], lanes)
    if stride is None:
        value = address.load(stored)
    else:
        value = address.function.constant(stored, 0)
        for lane in range(lanes):
            value = value.with_lane(lane, (address + stride * lane).load(value.element))
    if dtype.startswith("int"):
        return value.cast("sext", "i32")
    if dtype == "bfloat16":
        value = (value.cast("zext", "i32") << 16).cast("bitcast", "float")
    elif dtype == "float16":
        value = value.cast("fpext", "float")
    return convert(value, compute)


def _high_half(value: Val, exact: bool) -> Val:
    """Return ``i32`` values whose high 16 bits are the nearest bfloat16, with ties to even."""
    value = convert(value, "float")
    bits = value.cast("bitcast", "i32")
    if exact:
        return bits
    # A NaN is handled apart, since rounding could carry and turn it into an infinity or a zero.
    return value.ne(value).select(0x7FC00000, bits + 0x7FFF + ((bits >> 16) & 1))


def _narrow(value: Val, dtype: str, exact: bool) -> Val:
    """Convert a vector to the type that a dtype has in memory."""
    if dtype.startswith("int"):
        return value.cast("trunc", TYPES[dtype])
    if dtype == "bfloat16":
        return (_high_half(value, exact) >> 16).cast("trunc", "i16")
    value = convert(value, "double" if dtype == "float64" else "float")
    return value.cast("fptrunc", "half") if dtype == "float16" else value


def store(
    address: Val, dtype: str, value: Val, stride: Val | None = None, *, exact: bool = False
) -> None:
    """Store a vector, rounding to nearest with ties to even. ``exact`` skips the rounding."""
    value = _narrow(value, dtype, exact)
    if stride is None:
        address.store(value)
    else:
        for lane in range(value.lanes):
            (address + stride * lane).store(value.lane(lane))


def woven_order(lanes: int) -> list[int]:
    """List the elements that a *woven* vector's lanes hold: the even ones, then the odd ones.

    Two neighbouring 16-bit elements are the halves of one 32-bit word. In this order, widening them
    takes only a shift and a mask, with no shuffle across lanes. A loop may use it if all of its
    arrays do.
    """
    return [*range(0, lanes, 2), *range(1, lanes, 2)]


def widen_woven(halves: Val) -> Val:
    """Widen 16-bit lanes to ``i32`` lanes in woven order, each in the high half of its word."""
    words = halves.reinterpret(vector("i32", halves.lanes // 2))
    return (words << 16).followed_by(words & -0x10000)


def load_woven(address: Val, dtype: str, lanes: int) -> Val:
    """Load a contiguous vector with its even elements first, and then its odd ones.

    See :func:`woven_order`. bfloat16 is widened to ``float``, and integers to ``i32``.
    """
    high = widen_woven(address.load(vector(TYPES[dtype], lanes)).cast("sext", "i16"))
    return high.cast("bitcast", "float") if dtype == "bfloat16" else high.shift_signed(16)


def pack_woven(value: Val, dtype: str, *, exact: bool = False) -> Val:
    """Narrow a woven vector to bfloat16 or int16, with its lanes back in memory order."""
    high = _high_half(value, exact) if dtype == "bfloat16" else value << 16
    even, odd = high.halves()
    return ((even >> 16) | (odd & -0x10000)).reinterpret(vector("i16", value.lanes))
