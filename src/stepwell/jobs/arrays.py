"""Describes arrays, and defines what the engine needs from an array library and its devices."""

import typing
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from stepwell.formats.dtypes import ITEM_BYTES
from stepwell.jobs.placement import Route
from stepwell.plan.storage import ArraySpec
from stepwell.types import Array

if TYPE_CHECKING:  # Python 3.11's TypeVar has no default, so only type checkers see this one.
    from typing_extensions import TypeVar

    # A plain ``Framework`` serves any library. ``Framework[Tensor]`` serves only torch.
    A = TypeVar("A", default=Array)
else:
    A = typing.TypeVar("A")


class Buffer(NamedTuple):
    """An array's type, layout and location. A complex array is described as its real view.

    Attributes:
        strides: In bytes.
        address: The start of the array in host or GPU memory, which share one address space, as a
            signed 64-bit number. ``None`` if the array has no such address.
        fallback_reason: Why no kernel can take the array, or ``None`` if one can.
        plain: True if the array is just values in some device's memory, even on a device without
            kernels. False for one with behaviour of its own, such as a tensor subclass.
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
        """True on a GPU that Triton serves.

        AMD's GPUs are named ``cuda`` too. An Intel GPU counts only if kernels can run on it.
        """
        name = self.device
        return name.startswith("cuda") or (name.startswith("xpu") and not self.fallback_reason)

    @property
    def form(self) -> Hashable:
        """Everything but the address."""
        return self[:3] + self[4:]

    @property
    def extent(self) -> tuple[int, int]:
        """The range of bytes that the array covers, relative to its address. (0, 0) if empty."""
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
        """View this memory as NumPy floats (``"f"``) or integers (``"i"``).

        The view does not keep the memory alive.
        """
        interface = {
            "version": 3,
            "data": (self.address, False),
            "typestr": f"={kind}{ITEM_BYTES[self.dtype]}",
            "shape": self.shape,
            "strides": self.strides,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))


class Sparse(NamedTuple):
    """A row-sparse gradient, in the one form that the back ends take.

    Attributes:
        ids: Row numbers: contiguous, int64, of any shape. They may repeat and may be out of range.
        values: The rows, along the first axis, contiguous. Without ``sources``, one for each id.
        leading: The shape of the parameter's leading axes that the ids index, flattened in C order.
        sources: For each id, the position of its row in ``values``, as contiguous int64. This lets
            all ids of an ``EmbeddingBag``'s bag share one row. The positions are not validated, so
            they must never come from a user.
        weights: For each id, a factor on its row, contiguous, in the device's widest float type.
    """

    ids: Array
    values: Array
    leading: tuple[int, ...]
    sources: Array = None
    weights: Array = None

    @property
    def entries(self) -> int:
        """The number of ids, counting repeats."""
        return int((self.values if self.sources is None else self.sources).shape[0])


class Sample(NamedTuple):
    """Evenly spaced elements of an array, used to notice that someone has overwritten it.

    Two samples can be compared only if their ``form`` is equal.
    """

    form: Hashable
    values: Sequence[object]


SAMPLE_SIZE = 16  # The least number of elements in a sample of a large enough array.
# A function that waits for the device, and returns a sample for each array.
Samples = Callable[[], list[Sample | None]]


def sample_stride(size: int) -> int:
    """Return the distance between the elements of a ``Sample`` of an array of ``size`` elements.

    It is odd, so that in a matrix whose width is a power of two they fall in different columns.
    """
    return max(size // SAMPLE_SIZE - 1, 0) | 1


class Device(Hashable, Protocol):
    """A GPU, or the host standing in for one. There is one object for each device.

    Call the other methods inside :meth:`current`. None makes the host wait for the GPU except
    :meth:`wait`, :meth:`read`, and :meth:`sort` before CuPy 14.

    Attributes:
        platform: Triton's name for the kind of GPU: ``cuda``, ``hip`` or ``xpu``.
        captures_ops: True if a CUDA graph can capture the array library's own ops, because it keeps
            their temporaries alive.
    """

    name: str
    platform: str
    captures_ops: bool

    def current(self) -> AbstractContextManager[object]:
        """Return a context in which this is the current device."""

    def stream(self) -> int:
        """Return the handle of the library's current stream."""

    def capturing(self) -> bool:
        """Return True if the current stream is being captured in a CUDA graph."""

    def empty(self, words: int) -> Array:
        """Allocate an uninitialized int64 array of ``words`` elements on this device."""

    def pinned(self, words: int) -> np.ndarray:
        """Allocate an int64 NumPy array in pinned host memory, which kernels can write."""

    def address(self, array: Array) -> int:
        """Return the address at which an array starts, as a signed 64-bit number."""

    def bring(self, array: Array) -> Array:
        """Return the array on this device, copying it from another GPU in stream order."""

    def sort(self, ids: Array) -> tuple[Array, Array]:
        """Flatten and sort stably. Returns the values and their old positions, as int64."""

    def wait(self) -> None:
        """Wait until all queued work is done."""

    def read(self, array: Array) -> np.ndarray:
        """Return an array's values as a NumPy array."""


class Framework(Hashable, Protocol[A]):
    """The adapter for one array library. ``A`` is the type of the library's arrays.

    Attributes:
        array_type: That type, or those types, for ``isinstance``.
    """

    array_type: type | tuple[type, ...]

    def describe(self, array: A) -> Buffer:
        """Describe an array, or raise ``TypeError`` or ``ValueError`` if it is unusable.

        The message has no subject, since ``prefix_errors`` puts the array's name in front of it.
        """

    def device(self, array: A) -> Device:
        """Return the device of an array in host or CUDA memory."""

    def gradient(self, value: object, param: A) -> Array:
        """Convert a user's gradient to an array or a ``Sparse``. Raises like :meth:`describe`."""

    def screen(
        self, params: Sequence[A]
    ) -> Callable[[list[Array], list[Array], bool], bool] | None:
        """Return a quick check of dense gradients, for faults that the probe cannot see.

        The probe is the native code that validates a replayed step's arrays. The check takes the
        gradients, the arrays about to be written, and whether the probe saw an address so low that
        it may be an offset from a null pointer. It returns False if the step must be bound again. A
        library that needs no such check returns ``None``.
        """

    def room(self, array: A) -> int:
        """Return the bytes from an array's address to the end of its storage."""

    def locate(self, gradient: Sparse) -> tuple[int, int, Hashable]:
        """Return the addresses of a sparse gradient's ids and of its values, and a comparison key.

        The key covers the dtype, the device and the shape of a row, but not the number of rows. A
        kernel that was bound to one gradient can be replayed on any other with an equal key.
        """

    def probe(self) -> tuple[str, int, int] | None:
        """Describe how native code can read this library's arrays, to check them before a replay.

        Returns the protocol (``"dlpack"`` or ``"buffer"``), the address of the C function or object
        that the protocol needs, and the byte offset of the metadata in an array object. Returns
        ``None`` if native code cannot read them, and the check then runs in Python.
        """

    def layouts(self, arrays: Sequence[A]) -> tuple[list[int], list[Hashable]]:
        """Return a list of the arrays' data addresses, and a list of keys to compare them by.

        Equal keys mean the same dtype, shape, strides and device. A replay uses this to notice
        changed arrays if native code cannot read them.
        """

    def hints(self, arrays: Sequence[A]) -> Sequence[np.ndarray]:
        """Return vectors of addresses at which each array's metadata is probably stored.

        The native check before a replay prefetches them into the CPU's cache. They are only for
        speed, so they may be wrong or missing.
        """

    def threads(self) -> int | None:
        """Return the library's thread limit, if it has one."""

    def narrow_calls(self, param: A, route: Route | None) -> frozenset[str]:
        """Return the values of an ``sw.call``'s ``precision`` that mean bfloat16 for a parameter.

        ``route`` is the parameter's, if ranks divide its calls among them.
        """

    def allocate(self, param: A, spec: ArraySpec, dtype: str, value: float) -> A:
        """Allocate a slot filled with ``value``. An elementwise one has the parameter's layout."""

    def real(self, array: A) -> A:
        """Return a real array: complex numbers get a last axis of 2. Copies if it cannot view."""

    def assign(self, array: A, index: Any, values: Array) -> None:
        """Do ``real(array)[index] = values``, even where :meth:`real` would return a copy."""

    def zeros(self, like: A, *, shared: bool = False) -> A:
        """Make zeros of the same shape and type. With ``shared``, broadcast a single zero."""

    def scalar(self, array: A) -> Array:
        """Return a one-element array's value: as a float if that is cheap, else as an array."""

    def merge(self, ids: A, values: A) -> tuple[A, A]:
        """Sum the rows of a sparse gradient that have the same row number, in the order listed.

        ``values`` has a row for each number in ``ids``. Returns the distinct numbers and their
        sums.
        """

    def interpreting(self, differentiable: bool) -> AbstractContextManager[object]:
        """Return the context, such as ``no_grad``, in which to call the library's own ops."""

    def version(self, array: A) -> Hashable:
        """Return a value that most writes to the array change. It is cheap and never waits."""

    def sample(self, arrays: Sequence[A]) -> Samples:
        """Start copying a few elements of each array, to detect later that it was overwritten.

        This catches writes that :meth:`version` misses. Returns a function that waits for the
        copies and lists them. A library whose ``version`` already samples the values lists none.
        """

    def is_shared(self, value: object) -> bool:
        """Return True for an array in host memory that other processes can write."""

    def note_writes(self, arrays: Sequence[A]) -> None:
        """Tell the library that kernels will write these arrays, so that autograd notices."""


@contextmanager
def computing(
    framework: Framework, array: Array, buffer: Buffer, *, differentiable: bool = False
) -> Iterator[None]:
    """Enter the context for the library's own ops on an array, and make its GPU current.

    CuPy runs an op on the current device, whichever device its arguments are on.
    """
    on_gpu = buffer.on_gpu and not buffer.fallback_reason
    device = framework.device(array).current() if on_gpu else nullcontext()
    with framework.interpreting(differentiable), device:
        yield
