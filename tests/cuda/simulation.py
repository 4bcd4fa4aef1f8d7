"""GPUs played by host memory and Triton's interpreter.

These stand-ins check what a real GPU would insist on: that a kernel is launched on its own device
and on the current stream, and that nothing waits for the device unless it may. They cannot show
that CUDA, torch or CuPy behave as they are played here.
"""

import contextlib
import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import torch

from stepwell.backends.triton import jit, keys, launcher, self_test
from stepwell.torch.stepping import update
from stepwell.torch.tensors import framework
from stepwell.torch.tensors.devices import TorchDevice
from stepwell.torch.tensors.framework import TORCH

# Triton takes longer to prepare a kernel for its interpreter than most tests take to run it.
_interpret = functools.cache(jit.load)


class Machine:
    """The current device and stream, and all that has been launched."""

    def __init__(self, monkeypatch):
        self.device, self.stream, self.graph = 0, 0, None
        self.launches, self.may_wait, self.backlog = [], True, None
        self._streams = itertools.count(16, 16)
        self.waits = 0

        def load(source):
            kernel, home = _interpret(source), self.device

            def launch(tasks, args, stream):
                assert (self.device, self.stream) == (home, stream)
                assert all(type(arg) is int and -(2**63) <= arg < 2**63 for arg in args)
                self.launches.append(source.name)
                queue = self.backlog if self.graph is None else self.graph
                if queue is None:
                    kernel(tasks, args, stream)
                else:
                    queue.append(lambda: kernel(tasks, args, stream))

            return launch

        monkeypatch.setattr(jit, "load", load)
        monkeypatch.setattr(launcher, "loaded", {})
        monkeypatch.setattr(keys, "missing", lambda device: None)
        monkeypatch.setattr(self_test, "failure", lambda framework, device: None)  # It waits.

    @contextlib.contextmanager
    def setting(self, **values):
        before = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(before)

    def wait(self):
        assert self.may_wait, "the host waited for the device"
        assert self.graph is None, "the host waited during a capture"
        self.waits += 1
        while self.backlog:
            self.backlog.pop(0)()

    def side_stream(self):
        return self.setting(stream=next(self._streams))

    def never_waiting(self):
        return self.setting(may_wait=False)

    def capture(self, work):
        graph = []
        with self.side_stream(), self.setting(graph=graph):
            work()
        return lambda: [launch() for launch in graph]


def _gpu_of(machine, device):
    class Gpu(TorchDevice):
        def stream(self):
            return machine.stream

        def capturing(self):
            return machine.graph is not None

        def wait(self):
            machine.wait()

    gpu = Gpu(device)
    gpu.name = "cuda:0"
    return gpu


def play_torch_apart(machine, monkeypatch):
    """Have the tensors of a separate torch device count as on the GPU, and return that device.

    torch then refuses to mix them with the host's. But autograd cannot run on that device.
    """
    from tests.backends.foreach import device

    gpu, describe = _gpu_of(machine, device.DEVICE), TORCH.describe

    def is_there(tensor):
        return tensor.device.type == device.DEVICE.type

    def described(tensor):
        return describe(tensor)._replace(device="cuda:0") if is_there(tensor) else describe(tensor)

    monkeypatch.setattr(device, "PLAYS_GPU", True)
    monkeypatch.setattr(framework, "why_no_kernels", lambda device: None)
    monkeypatch.setattr(TORCH, "describe", described)
    monkeypatch.setattr(TORCH, "device", lambda tensor: gpu)
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(is_there), raising=False)
    return device


def play_torch(machine, monkeypatch):
    """Have tensors count as on the GPU if they have axes, or if their ``place`` says so."""

    def place(tensor):
        return getattr(tensor, "place", "cuda:0" if tensor.ndim else "cpu")

    gpu = _gpu_of(machine, torch.device("cpu"))
    describe, allocate, new_count = TORCH.describe, TORCH.allocate, update.count_tensor

    def count(value, dtype, beside=None):
        made = new_count(value, dtype)
        made.place = "cpu" if beside is None else place(beside)
        return made

    def slot(param, *args):
        made = allocate(param, *args)
        made.place = place(param)
        return made

    monkeypatch.setattr(TORCH, "describe", lambda t: describe(t)._replace(device=place(t)))
    monkeypatch.setattr(TORCH, "device", lambda tensor: gpu)
    monkeypatch.setattr(TORCH, "allocate", slot)
    monkeypatch.setattr(update, "count_tensor", count)
    on_gpu = property(lambda tensor: getattr(tensor, "place", "cpu") != "cpu")
    monkeypatch.setattr(torch.Tensor, "is_cuda", on_gpu, raising=False)
    monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda x: not x.is_cuda), raising=False)

    def staying(copy):
        def method(tensor, *args, **kwargs):
            made = copy(tensor, *args, **kwargs)
            if not tensor.ndim and tensor.is_cuda:
                made.place = tensor.place
            return made

        return method

    for name in ("clone", "detach"):
        monkeypatch.setattr(torch.Tensor, name, staying(getattr(torch.Tensor, name)), raising=False)

    def in_thread(*args, backward=torch.Tensor.backward, **kwargs):
        """As for a GPU's tensors, the hooks of a backward pass then run on another thread."""
        with ThreadPoolExecutor(1) as pool:
            pool.submit(backward, *args, **kwargs).result()

    monkeypatch.setattr(torch.Tensor, "backward", in_thread)

    def waiting(read):
        def method(tensor):
            if tensor.is_cuda:
                machine.wait()
            return read(tensor)

        return method

    for name in ("item", "tolist", "__int__", "__float__", "__bool__"):
        monkeypatch.setattr(torch.Tensor, name, waiting(getattr(torch.Tensor, name)))
