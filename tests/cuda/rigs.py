"""What a test needs of a GPU, real or simulated, so that one test serves for both."""

import contextlib
import importlib.util
import os
from unittest import mock

import pytest
import torch

if _HAS_TRITON := bool(importlib.util.find_spec("triton")):  # It is only for Linux.
    from tests.cuda import simulation
    from tests.cuda.pretend_cupy import play_cupy

INTERPRETED = _HAS_TRITON and os.environ["TRITON_INTERPRET"] == "1"
interpreted = pytest.mark.skipif(not INTERPRETED, reason="needs Triton and TRITON_INTERPRET=1")
_NO_GPU = INTERPRETED or not torch.cuda.is_available()
ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(_NO_GPU, reason="needs a GPU and TRITON_INTERPRET=0")]
BOTH = [
    pytest.param(False, id="simulated", marks=interpreted),
    pytest.param(True, id="real", marks=ON_GPU),
]

# For a test that needs autograd or torch's own copies of storages, which `SeparateTorch` lacks.
not_separate = pytest.mark.parametrize("gpu", BOTH, indirect=True)


def never_waiting_once_stepped(gpu, optimizer):
    """Forbid waits if a torch optimizer has its state. The step that makes it may wait."""
    return gpu.never_waiting() if any(optimizer.state.values()) else contextlib.nullcontext()


class SimulatedTorch:
    def __init__(self, monkeypatch):
        self.machine = machine = simulation.Machine(monkeypatch)
        simulation.play_torch(machine, monkeypatch)
        self.capture, self.side_stream = machine.capture, machine.side_stream
        self.never_waiting = machine.never_waiting

    def put(self, tensor, place="cuda:0"):
        copy = tensor.clone()
        copy.place = place
        return copy

    def synchronize(self):
        self.machine.wait()

    def delay(self):
        pass


class SeparateTorch(SimulatedTorch):
    """A simulated GPU whose tensors are on a torch device of their own."""

    def __init__(self, monkeypatch):
        self.machine = machine = simulation.Machine(monkeypatch)
        self._device = simulation.play_torch_apart(machine, monkeypatch)
        self.capture, self.side_stream = machine.capture, machine.side_stream

    def put(self, tensor, place="cuda:0"):
        return tensor.to("cpu" if place == "cpu" else self._device.DEVICE, copy=True)

    @contextlib.contextmanager
    def never_waiting(self):
        with self.machine.never_waiting(), self._device.accounting() as account:
            yield
        assert not account.waits, "the host waited for the device"


class RealTorch:
    def put(self, tensor, place="cuda:0"):
        return tensor.to(place, copy=True)

    def synchronize(self):
        torch.cuda.synchronize()

    def delay(self):
        """Keep the current stream busy, so that work on any other would overtake it."""
        torch.cuda._sleep(100_000_000)

    @contextlib.contextmanager
    def side_stream(self):
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            yield
        torch.cuda.synchronize()

    @contextlib.contextmanager
    def never_waiting(self):
        torch.cuda.set_sync_debug_mode("error")
        waiting = AssertionError("the host waited for the device")
        try:
            with (  # torch's debug mode sees only the waits inside its own operations.
                mock.patch("torch.cuda.synchronize", side_effect=waiting),
                mock.patch("torch.cuda.Event.synchronize", side_effect=waiting),
                mock.patch("torch.cuda.Stream.synchronize", side_effect=waiting),
            ):
                yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    def capture(self, work):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        return graph.replay


class SimulatedCuPy:
    def __init__(self, monkeypatch):
        self.machine = machine = simulation.Machine(monkeypatch)
        self.cupy = play_cupy(machine, monkeypatch)
        self.capture, self.side_stream = machine.capture, machine.side_stream
        self.never_waiting = machine.never_waiting

    def delay(self):
        pass


class RealCuPy:
    def __init__(self):
        self.cupy = pytest.importorskip("cupy")

    def delay(self):
        spin = "void spin() { long long t = clock64(); while (clock64() - t < 1000000000LL); }"
        self.cupy.RawKernel(f'extern "C" __global__ {spin}', "spin")((1,), (1,), ())

    @contextlib.contextmanager
    def side_stream(self):
        self.cupy.cuda.Device().synchronize()
        with self.cupy.cuda.Stream(non_blocking=True) as stream:
            yield
            stream.synchronize()

    @contextlib.contextmanager
    def never_waiting(self):
        self.delay()
        delayed = self.cupy.cuda.get_current_stream().record()
        yield
        assert not delayed.done, "the host waited for the device"

    def capture(self, work):
        with self.side_stream():
            stream = self.cupy.cuda.get_current_stream()
            stream.begin_capture()
            try:
                work()
            finally:
                graph = stream.end_capture()
        return graph.launch
