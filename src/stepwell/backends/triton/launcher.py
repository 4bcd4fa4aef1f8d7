"""Loads and launches kernels on one device, and keeps tables of 64-bit words in its memory."""

import functools
from collections.abc import Sequence
from types import ModuleType

import numpy as np

from stepwell.backends.triton.control import FEW_WORDS, MANY_WORDS, write_control
from stepwell.backends.triton.source import Kernel, Source
from stepwell.jobs import locks
from stepwell.jobs.arrays import Device
from stepwell.types import Array

CONTROL = write_control()
OLDEST_TRITON = (3, 6)
WARM_UP = "take a step with the same gradients and options before the capture"
_NEEDS = {
    "cuda": "a CUDA build of torch, NVIDIA's driver",
    "hip": "a ROCm build of torch, AMD's driver",
    "xpu": "an XPU build of torch with its own Triton, Intel's driver, a C++ compiler",
}
# HIP counts a launch's threads in 32 bits, at 64 to a warp, and SYCL in 31, at 32 to a warp.
_MOST_WARPS = 1 << 26

loaded: dict[tuple[str, Source], Kernel] = {}


class CannotLoad(Exception):
    """Triton failed to compile or load a kernel. The message serves as the fallback reason."""


def in_brief(error: BaseException) -> str:
    """Shorten an error to its last line. Triton's may start with source code or a whole log."""
    last = str(error).strip().rpartition("\n")[2].strip()
    return f"{type(error).__name__}: {last[:200]}" if last else type(error).__name__


def _jit() -> ModuleType:
    from stepwell.backends.triton import jit  # noqa: PLC0415  (this is what loads Triton)

    return jit


@functools.cache
def missing(device: Device) -> str | None:
    """Return the reason why Triton cannot run kernels on a device, or ``None`` if it can."""
    install = "pip install 'stepwell[cuda]'"
    try:
        jit = _jit()
    except ImportError as error:
        return f"Triton cannot be imported ({error}); install it with {install}"
    if jit.VERSION < OLDEST_TRITON:
        return (
            f"Triton is older than {'.'.join(map(str, OLDEST_TRITON))}; upgrade it with {install}"
        )
    if device.name == "cpu":
        return None if jit.INTERPRETED else "it is in host memory, and TRITON_INTERPRET is not 1"
    if jit.INTERPRETED:
        return "TRITON_INTERPRET is set, and Triton's interpreter cannot reach a GPU's memory"
    # Intel's Triton finds other compilers.
    if device.platform != "xpu" and not jit.has_c_compiler():
        return "Triton needs a C compiler for its launcher; install gcc or clang, or set CC"
    with device.current():
        launcher = Launcher(device)
        launcher.refuse_first_step()
        try:
            if (found := jit.current_target().backend) != device.platform:
                return f"{device.name} needs Triton's {device.platform} driver, not its {found} one"
            launcher.load(CONTROL.decide)
        except Exception as error:  # Triton fails with asserts, exit codes and errors of its own.
            cause = error.__cause__ if isinstance(error, CannotLoad) else error
            return (
                f"Triton cannot start on {device.name} ({in_brief(cause or error)}); it needs "
                f"{_NEEDS[device.platform]}, and Python's C headers (python3-dev)"
            )
    return None


class Launcher:
    """Queues kernels on the stream that was current when it was made. The device must be current.

    Attributes:
        held: Keeps alive the arrays that this step's kernels read. Under a capture, they must last
            as long as the graph.
    """

    def __init__(self, device: Device) -> None:
        self.device, self.stream, self.capturing = device, device.stream(), device.capturing()
        self.held: list[object] = []

    def refuse_first_step(self) -> None:
        """Raise ``RuntimeError`` if a CUDA graph is being captured.

        Call it before the one-time setup of a first step, which a graph cannot record.
        """
        if self.capturing:
            raise RuntimeError(f"a CUDA graph cannot capture a first step; {WARM_UP}")

    def load(self, source: Source) -> Kernel:
        """Return a kernel, compiling it on first use. Raises ``CannotLoad`` if that fails."""
        key = (self.device.name, source)
        if key not in loaded:
            self.refuse_first_step()
            with locks.compiling:
                if key not in loaded:
                    loaded[key] = self._compile(source)
        return loaded[key]

    def _compile(self, source: Source) -> Kernel:
        try:
            kernel: Kernel = _jit().load(source)
        except Exception as error:
            reason = f"Triton cannot compile a kernel for {self.device.name} ({in_brief(error)})"
            raise CannotLoad(reason) from error
        return kernel

    def can_run(self, tasks: int, warps: int) -> bool:
        """Return True if this many tasks fit in one launch."""
        return tasks < 1 << 31 if self.device.platform == "cuda" else tasks * warps < _MOST_WARPS

    def run(self, source: Source, tasks: int, args: Sequence[int]) -> None:
        """Queue a kernel with one Triton program for each task."""
        if tasks:
            self.load(source)(tasks, args, self.stream)

    def hold(self, array: Array) -> int:
        """Keep an array alive for this step, and return its address."""
        self.held.append(array)
        return self.device.address(array)


class Memory:
    """An uninitialized int64 array on a device, and its address."""

    def __init__(self, device: Device, words: int) -> None:
        self.array = device.empty(max(words, 1))
        self.address = device.address(self.array)


class DeviceTable(Memory):
    """An int64 array on a device that mirrors ``words`` on the host."""

    def __init__(self, device: Device, words: Sequence[int]) -> None:
        # An upload has a fixed length, so it may run past the end.
        self._padded = np.concatenate([np.asarray(words, np.int64), np.zeros(MANY_WORDS, np.int64)])
        super().__init__(device, len(self._padded))
        self.words = self._padded[:-MANY_WORDS]
        self._sent: np.ndarray | None = None

    def forget(self) -> None:
        """Make the next upload send every word."""
        self._sent = None

    def upload(self, launcher: Launcher) -> None:
        """Queue kernels that store the words which have changed since the last upload."""
        words = self.words
        stale = np.arange(len(words)) if self._sent is None else np.flatnonzero(words != self._sent)
        if len(stale) and not launcher.capturing:  # A captured launch has not happened yet.
            self._sent = words.copy()
        while len(stale):
            start = int(stale[0])
            covered = int(stale.searchsorted(start + MANY_WORDS))
            few = stale[covered - 1] < start + FEW_WORDS
            source, count = (CONTROL.put_few, FEW_WORDS) if few else (CONTROL.put_many, MANY_WORDS)
            values = self._padded[start : start + count].tolist()
            launcher.run(source, 1, [self.address + 8 * start, *values])
            stale = stale[covered:]
