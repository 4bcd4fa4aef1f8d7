"""What GradScaler leaves to a fused optimizer is done on the GPU, without waiting for it."""

import pytest
import torch

import stepwell.torch as optim
from tests.cuda.rigs import never_waiting_once_stepped
from tests.helpers import assert_ran_on
from tests.torch.common import STATEFUL, assert_close, random

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("clip_norm", [None, 1.0])
@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_the_device_unscales_and_skips(gpu, name, clip_norm):
    reference = random(5, 8)
    param = gpu.put(reference)
    ours = getattr(optim, name)([param], **STATEFUL[name], fused=True, clip_norm=clip_norm)
    theirs = getattr(torch.optim, name)([reference], **STATEFUL[name])
    for step, found in enumerate([2.0, 0.0, 1.0, 0.0]):
        reference.grad = random(5, 8, seed=step + 1)
        param.grad = gpu.put(reference.grad * 512)
        ours.grad_scale, ours.found_inf = (gpu.put(torch.tensor(x)) for x in (512.0, found))
        with never_waiting_once_stepped(gpu, ours):
            ours.step()
        del ours.grad_scale, ours.found_inf
        assert_close(param.grad.cpu(), reference.grad)
        if not found:
            torch.nn.utils.clip_grad_norm_([reference], clip_norm or torch.inf)
            theirs.step()
        assert_close(param.cpu(), reference)
    assert_ran_on(ours, "cuda")
    for key, value in theirs.state[reference].items():
        found = ours.state[param][key].cpu()
        assert_close(found.float() if key == "step" else found, value)  # A GPU's count is float64.
