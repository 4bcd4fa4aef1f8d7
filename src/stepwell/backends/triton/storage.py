"""Raw loads and stores for Triton kernels, with the conversions for each dtype."""

from stepwell.backends.triton.source import Function, pointer
from stepwell.formats.bits import HIGH_HALF

# bfloat16 is converted with integer ops, since Triton's interpreter rounds it unlike a GPU.
_IN_MEMORY = {"bfloat16": "uint16"}


def array(address: str, dtype: str) -> str:
    """Return the expression that turns an address into a pointer for ``load`` and ``store``."""
    return pointer(address, _IN_MEMORY.get(dtype, dtype))


def load(f: Function, place: str, dtype: str, compute: str, mask: str | None = None) -> str:
    """Load floats as ``compute`` and integers as int32. Gives zeros where the mask is false."""
    value = f"tl.load({place}, {mask}, 0)" if mask else f"tl.load({place})"
    compute = "int32" if dtype.startswith("int") else compute
    if dtype == "bfloat16":
        value = f"({value}.to(tl.uint32) << 16).to(tl.float32, bitcast=True)"
    return f.let(value if dtype == compute else f"{value}.to(tl.{compute})")


def load_pairs(f: Function, place: str) -> str:
    """Load bfloat16 values as float32, through pointers to pairs of them.

    Each then takes one instruction to unpack, where Triton's own 16-bit loads take two or three.
    """
    pairs = f.let(f"tl.load({place})")
    both = f"tl.interleave({pairs} << 16, {pairs} & {HIGH_HALF})"
    return f.let(f"{both}.to(tl.float32, bitcast=True)")


def store_pairs(f: Function, place: str, value: str, count: int) -> None:
    """Store ``count`` values that bfloat16 holds exactly, as :func:`load_pairs` reads them."""
    halves = f.let(f"tl.split(tl.reshape({value}.to(tl.uint32, bitcast=True), ({count // 2}, 2)))")
    pairs = f"({halves}[0] >> 16) | ({halves}[1] >> 16 << 16)"
    f.line(f"tl.store({place}, ({pairs}).to(tl.int32, bitcast=True))")


def store(
    f: Function, place: str, dtype: str, value: str, mask: str | None = None, *, exact: bool = False
) -> None:
    """Store values where the mask is true, rounding to nearest with ties to even.

    ``exact`` promises that the dtype holds the values, so that they need no rounding.
    """
    if dtype.startswith("int"):
        value = f"{value}.to(tl.{dtype})"
    elif dtype != "float64":
        value = f.let(f"{value}.to(tl.float32)")
    if dtype == "bfloat16" and exact:
        value = f"({value}.to(tl.uint32, bitcast=True) >> 16).to(tl.uint16)"
    elif dtype == "bfloat16":
        # A NaN is handled apart, since rounding could carry and turn it into an infinity or a zero.
        raw = f"{value}.to(tl.uint32, bitcast=True)"
        bits = f.let(f"tl.where({value} != {value}, 0x7FC00000, {raw})")
        value = f"(({bits} + 0x7FFF + (({bits} >> 16) & 1)) >> 16).to(tl.uint16)"
    elif dtype == "float16":
        value = f"{value}.to(tl.float16)"
    f.line(f"tl.store({place}, {value}, {mask})")
