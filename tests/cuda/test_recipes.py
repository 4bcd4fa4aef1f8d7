"""The classes that torch lacks, and those that use axes, on the CUDA kernels."""

import functools

import pytest
import torch

import stepwell as sw
import stepwell.torch as optim
from tests.cuda.test_torch import Twins
from tests.helpers import skips_steps
from tests.torch.common import ADDITIONS, BY_AXES, CONFIGURED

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


@pytest.mark.parametrize("name", BY_AXES)
@skips_steps
def test_the_librarys_work_is_clipped_and_skipped_with_the_step(gpu, name):
    twins = Twins(gpu, MATRICES if name == "Muon" else [*MATRICES, (3,)], torch.float64)
    make = functools.partial(getattr(optim, name), **CONFIGURED[name], clip_norm=1.0)
    # The reference is on the same device, which decides how Muon's products are rounded.
    twins.there = list(map(gpu.put, twins.there))
    ours, reference = twins.ours_twice(make)
    twins.run(ours, reference, 2)
    twins.feed(poison=True)
    ours.step()
    twins.check(ours, reference)
    twins.run(ours, reference, absent=(0,))
    assert sw.explain(ours).state_bytes == sw.explain(reference).state_bytes
