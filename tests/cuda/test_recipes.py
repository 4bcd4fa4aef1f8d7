"""The classes that torch lacks, and those with a stage, on the CUDA kernels."""

import pytest
import torch

import stepwell as sw
import stepwell.torch as optim
from tests.cuda.test_torch import Twins
from tests.helpers import skips_steps
from tests.pytorch.common import ADDITIONS, CONFIGURED, STAGED

pytestmark = pytest.mark.slow
MATRICES = [(5, 8), (70, 30)]


@pytest.mark.parametrize("name", ADDITIONS)
def test_the_kernels_agree_with_the_interpreter(gpu, name):
    twins = Twins(gpu)
    ours, reference = twins.ours_twice(
        lambda params, **options: getattr(optim, name)(
            params, **CONFIGURED[name], **options, lazy=False
        )
    )
    twins.run(ours, reference, 2)
    twins.run(ours, reference, ids=[3, 0, 3])
    if name == "ScheduleFreeAdamW":
        for optimizer in (ours, reference):
            optimizer.eval()
        gpu.synchronize()
        twins.check(ours, reference)


@pytest.mark.parametrize("name", STAGED)
@skips_steps
def test_a_stage_is_clipped_and_skipped_with_the_step(gpu, name):
    # With no iterations, Muon's result does not depend on how a device rounds its products.
    kwargs = {**CONFIGURED[name], **({"ns_steps": 0} if name == "Muon" else {})}
    twins = Twins(gpu, MATRICES if name == "Muon" else [*MATRICES, (3,)], torch.float64)
    ours, reference = twins.ours_twice(
        lambda params, **options: getattr(optim, name)(
            params, **kwargs, **options, clip_norm=1.0, skip_nonfinite=True
        )
    )
    twins.run(ours, reference, 2)
    twins.feed(poison=True)
    ours.step()
    twins.check(ours, reference)
    twins.run(ours, reference, absent=(0,))
    assert sw.explain(ours).state_bytes == sw.explain(reference).state_bytes
