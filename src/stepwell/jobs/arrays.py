"""What the engine asks of a front end."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import numpy as np

from stepwell.formats.dtypes import ITEM_BYTES
from stepwell.plan.storage import ArraySpec


class Buffer(NamedTuple):
    """An array, described. A complex array is described as its real view.

    Attributes:
        strides: In bytes.
        address: In the host's or a GPU's memory, which share one address space, as a signed word.
            Otherwise ``None``.
        fallback_reason: Why no kernel can take the array, if none can.
        plain: Whether it is no more than values in some device's memory, fallback_reason or not.
    """

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    address: int | None
    writable: bool = True
    device: str = "cpu"
    fallback_reason: str | None = None
    plain: bool = True

    @property
    def on_gpu(self) -> bool:
        """AMD's are named as NVIDIA's are. One of Intel's may be a device without kernels."""
        name = self.device
        return name.startswith("cuda") or (name.startswith("xpu") and not self.fallback_reason)

    @property
    def extent(self) -> tuple[int, int]:
        """The bytes that the array reaches, from its address. Empty if it has no elements."""
        if 0 in self.shape:
            return 0, 0
        low, high = 0, ITEM_BYTES[self.dtype]
        for size, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                low += (size - 1) * stride
            else:
                high += (size - 1) * stride
        return low, high

    def as_numpy(self, kind: str = "f") -> np.ndarray:
        """Make an array with this layout, of floats or of integers. It keeps no memory alive."""
        interface = {
            "version": 3,
            "data": (self.address, False),
            "typestr": f"={kind}{ITEM_BYTES[self.dtype]}",
            "shape": self.shape,
            "strides": self.strides,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))


class Sparse(NamedTuple):
    """A row-sparse gradient in canonical form.

    Attributes:
        ids: Row numbers: contiguous, int64, of any shape. They may repeat and may be out of range.
        values: Rows along the first axis, contiguous. Without ``sources``, one for each id.
        leading: The shape of the axes that the ids count through, in C order.
        sources: For each id, which of the values is its row, as contiguous int64. A pooled bag's
            ids share one. They are not checked, so only a front end's own code supplies them.
        weights: For each id, a factor on that row, contiguous, in the device's widest float type.
    """

    ids: Any
    values: Any
    leading: tuple[int, ...]
    sources: Any = None
    weights: Any = None

    @property
    def entries(self) -> int:
        return int((self.values if self.sources is None else self.sources).shape[0])


class Sample(NamedTuple):
    """Some evenly spaced elements of an array. Only samples of equal form are compared."""

    form: Hashable
    values: list[Any]


SAMPLE_SIZE = 16  # An array that has enough elements gives at least this many.
Samples = Callable[[], list[Sample | None]]  # Waits for the device, and gives one for each array.


def sample_stride(size: int) -> int:
    """Return the distance between sampled elements. An odd one does not stay in one column."""
    return max(size // SAMPLE_SIZE - 1, 0) | 1


class Device(Hashable, Protocol):
    """A GPU, or the host standing in for one. Each device is one object.

    Call the other methods inside :meth:`current`. Only :meth:`wait` and :meth:`read` may wait,
    and :meth:`sort` before CuPy 14.

    Attributes:
        platform: Triton's name for its kind: ``cuda``, ``hip`` or ``xpu``.
        captures_ops: Whether a graph keeps the memory that the library's own ops take.
    """

    name: str
    platform: str
    captures_ops: bool

    def current(self) -> AbstractContextManager[object]:
        """Make this the current device."""

    def stream(self) -> int:
        """Return the handle of the library's current stream."""

    def capturing(self) -> bool:
        """Tell whether that stream is being captured in a CUDA graph."""

    def empty(self, words: int) -> Any:
        """Allocate an int64 array."""

    def pinned(self, words: int) -> np.ndarray:
        """Allocate an int64 NumPy array that kernels can write."""

    def address(self, array: Any) -> int:
        """Return where an array starts, as a signed word."""

    def bring(self, array: Any) -> Any:
        """Return an array that is here. Another GPU's is copied, in order with its stream."""

    def sort(self, ids: Any) -> tuple[Any, Any]:
        """Flatten and sort stably. Returns the values, and where each was, as int64."""

    def wait(self) -> None:
        """Wait until all queued work is done."""

    def read(self, array: Any) -> np.ndarray:
        """Return an array's values as a NumPy array."""


class Framework(Hashable, Protocol):
    """An array library, as the engine needs it."""

    array_type: type | tuple[type, ...]

    def describe(self, array: Any) -> Buffer:
        """Describe an array. Raises ``TypeError`` or ``ValueError`` with the rest of a sentence."""

    def device(self, array: Any) -> Device:
        """Return the device of an array in host or CUDA memory."""

    def gradient(self, value: Any, param: Any) -> Any:
        """Return what a user gave as an array or a ``Sparse``. Raises as :meth:`describe` does."""

    def screen(self, params: Sequence[Any]) -> Callable[[list[Any], list[Any], bool], bool] | None:
        """Make a quick test of these parameters' dense gradients, for what the probe cannot see.

        It takes the gradients, the arrays to be written, and whether an address was low enough to
        be an offset from null.
        """

    def room(self, array: Any) -> int:
        """Return the bytes from an array's address to the end of its storage."""

    def locate(self, gradient: Sparse) -> tuple[int, int, Hashable]:
        """Return the addresses of the ids and values, and all else that a kernel depends on."""

    def probe(self) -> tuple[str, int, int] | None:
        """Give the native probe, if there is one, its protocol, reader and metadata's offset."""

    def layouts(self, arrays: Sequence[Any]) -> tuple[list[int], list[Hashable]]:
        """Return arrays' addresses, and all else that a kernel depends on, where no probe can."""

    def hints(self, array: Any) -> Sequence[int]:
        """Guess where an array's metadata lies, for prefetching. A wrong guess does no harm."""

    def threads(self) -> int | None:
        """Return the library's thread limit, if it has one."""

    def allocate(self, param: Any, spec: ArraySpec, dtype: str, value: float) -> Any:
        """Make a slot for a parameter. One per element has the parameter's memory order."""

    def real(self, array: Any) -> Any:
        """View an array as :meth:`describe` describes it. One that cannot be viewed is copied."""

    def assign(self, array: Any, index: Any, values: Any) -> None:
        """Write to the elements at an index of what :meth:`real` gives."""

    def zeros(self, like: Any, *, shared: bool = False) -> Any:
        """Make zeros of the same shape and type. With ``shared``, all in one memory cell."""

    def scalar(self, array: Any) -> Any:
        """Read one element as a float, or leave it an array if it cannot be read cheaply."""

    def merge(self, ids: Any, values: Any) -> tuple[Any, Any]:
        """Return the distinct ids, and the sum of each one's values in the order listed."""

    def interpreting(self, differentiable: bool) -> AbstractContextManager[object]:
        """Return the context in which the interpreter calls the library."""

    def version(self, array: Any) -> Hashable:
        """Return, cheaply and without waiting, something that most writes to an array change."""

    def sample(self, arrays: Sequence[Any]) -> Samples:
        """Copy a few elements of each array whose :meth:`version` misses writes. Does not wait."""

    def is_shared(self, value: Any) -> bool:
        """Tell whether a value is an array in host memory that other processes can write."""

    def note_writes(self, arrays: Sequence[Any]) -> None:
        """Tell the library that these arrays are about to be written behind its back."""


@contextmanager
def computing(
    framework: Framework, array: Any, buffer: Buffer, *, differentiable: bool = False
) -> Iterator[None]:
    """Prepare for the framework's own ops on an array. CuPy's run on the current device."""
    on_gpu = buffer.on_gpu and not buffer.fallback_reason
    device = framework.device(array).current() if on_gpu else nullcontext()
    with framework.interpreting(differentiable), device:
        yield
