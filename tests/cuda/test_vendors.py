"""What AMD's and Intel's GPUs do differently under torch, played by stand-ins."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import stepwell.torch as optim
from stepwell.jobs.arrays import Buffer
from stepwell.torch.tensors import devices
from stepwell.torch.tensors.framework import TORCH
from tests.cuda.rigs import SimulatedTorch, interpreted
from tests.cuda.test_torch import Twins
from tests.helpers import planned_steps

pytestmark = pytest.mark.slow
TOP_BITS = 0xFF << 56


@pytest.mark.parametrize(
    ("kind", "hip", "platform", "handle"),
    [
        ("cuda", None, "cuda", "cuda_stream"),
        ("cuda", "7.1", "hip", "cuda_stream"),
        ("xpu", None, "xpu", "sycl_queue"),
    ],
)
def test_a_device_calls_its_own_part_of_torch(monkeypatch, kind, hip, platform, handle):
    calls, where = [], torch.device(kind, 1)
    stand_ins = {
        "device": lambda index: contextlib.nullcontext(calls.append(index)),
        "current_stream": lambda device: SimpleNamespace(**{handle: 64 * device.index}),
        "is_current_stream_capturing": lambda: True,
        "synchronize": calls.append,
    }
    for name, stand_in in stand_ins.items():  # Each must be there to be replaced.
        monkeypatch.setattr(getattr(torch, kind), name, stand_in)
    monkeypatch.setattr(torch.version, "hip", hip)
    device = devices.TorchDevice(where)
    with device.current():
        device.wait()
        assert (device.platform, device.stream(), device.capturing()) == (platform, 64, True)
    assert calls == [1, where]


@pytest.mark.parametrize("has_fp64", [True, False])
def test_an_intel_gpu_has_kernels_only_with_float64(monkeypatch, has_fp64):
    properties = SimpleNamespace(has_fp64=has_fp64)
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda device: properties)
    cause = devices.why_no_kernels.__wrapped__(torch.device("xpu", 0))
    assert cause == (None if has_fp64 else "the kernels need float64, which xpu:0 lacks")
    assert Buffer("float32", (), (), 64, device="xpu:0", fallback_reason=cause).on_gpu == has_fp64


@interpreted
def test_intels_addresses_have_the_top_bit_set(monkeypatch):
    from triton.runtime import interpreter

    twins = Twins(SimulatedTorch(monkeypatch))
    describe, data_ptr, native = TORCH.describe, torch.Tensor.data_ptr, interpreter._interpreter
    high = []

    def lowered(access):
        def call(pointers, *rest):
            high.append((pointers >= np.uint64(TOP_BITS)).any())
            return access(pointers & np.uint64(2**56 - 1), *rest)

        return call

    def on_xpu(tensor):
        buffer = describe(tensor)
        return buffer._replace(device=buffer.device.replace("cuda", "xpu"))

    def address(tensor):  # Counts are left as they are, since they may be the host's.
        return data_ptr(tensor) | TOP_BITS * (tensor.ndim > 0)

    memory = SimpleNamespace(load=lowered(native.load), store=lowered(native.store))
    monkeypatch.setattr(interpreter, "_interpreter", memory)
    monkeypatch.setattr(torch.Tensor, "data_ptr", address, raising=False)
    monkeypatch.setattr(TORCH, "describe", on_xpu)
    monkeypatch.setattr(TORCH, "probe", lambda: None)
    ours, theirs = optim.Adagrad(twins.here, lr=0.1), torch.optim.Adagrad(twins.there, lr=0.1)
    with torch.sparse.check_sparse_tensor_invariants(False):
        twins.run(ours, theirs, ids=[3, 1, 3])
        twins.run(ours, theirs, ids=[0, 4])
    assert planned_steps(ours) == 1  # The second step was a replay.
    twins.check(ours, theirs)
    assert any(high)
