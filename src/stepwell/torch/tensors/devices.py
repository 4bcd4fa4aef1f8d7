"""Adapting a torch device for the Triton back end. The CPU can stand in for a GPU."""

import functools
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stepwell.jobs.words import signed

# The stream attribute that holds the native handle, by device type. AMD GPUs use "cuda".
_STREAM_HANDLES = {"cuda": "cuda_stream", "xpu": "sycl_queue"}


@functools.cache
def why_no_kernels(device: torch.device) -> str | None:
    """Return why a device cannot run stepwell's kernels, whatever is installed, or ``None``."""
    if device.type != "cpu" and device.type not in _STREAM_HANDLES:
        return f"there are no kernels for {device.type} tensors"
    if device.type == "xpu" and not torch.xpu.get_device_properties(device).has_fp64:
        return f"the kernels need float64, which {device} lacks"
    return None


def cpu_multiplies_bfloat16() -> bool:
    """Tell whether torch multiplies bfloat16 matrices with the CPU's own instructions.

    Otherwise it emulates them, which is many times slower than float32.
    """
    features = torch.cpu.get_capabilities()
    has_instructions = features.get("avx512_bf16") or features.get("amx_bf16")
    return bool(
        has_instructions and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    )


class TorchDevice:
    captures_ops = True

    def __init__(self, device: torch.device) -> None:
        self._device, self._gpu, self.name = device, device.type in _STREAM_HANDLES, str(device)
        self._api: ModuleType = torch.xpu if device.type == "xpu" else torch.cuda
        self.platform = "xpu" if device.type == "xpu" else "hip" if torch.version.hip else "cuda"

    def current(self) -> AbstractContextManager[object]:
        return self._api.device(self._device.index) if self._gpu else nullcontext()

    def stream(self) -> int:
        if not self._gpu:
            return 0
        stream = self._api.current_stream(self._device)
        return int(getattr(stream, _STREAM_HANDLES[self._device.type]))

    def capturing(self) -> bool:
        # Older versions of torch.xpu lack this function, and cannot capture graphs.
        return self._gpu and getattr(self._api, "is_current_stream_capturing", bool)()

    @torch.inference_mode(False)  # The buffer may be written after inference mode has ended.
    def empty(self, words: int) -> Tensor:
        return torch.empty(words, dtype=torch.int64, device=self._device)

    def pinned(self, words: int) -> NDArray[np.int64]:
        return torch.empty(words, dtype=torch.int64, device="cpu", pin_memory=self._gpu).numpy()

    def address(self, array: Tensor) -> int:
        return signed(array.data_ptr())

    def bring(self, array: Tensor) -> Tensor:
        # torch synchronizes a copy between GPUs with the current streams of both.
        return array if array.device == self._device else array.detach().to(self._device)

    def sort(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        values, order = torch.sort(ids.reshape(-1), stable=True)
        return values, order

    def wait(self) -> None:
        if self._gpu:
            self._api.synchronize(self._device)

    def read(self, array: Tensor) -> NDArray[np.generic]:
        return array.cpu().numpy()


device_of = functools.cache(TorchDevice)
