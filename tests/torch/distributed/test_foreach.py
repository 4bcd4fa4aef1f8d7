"""The foreach back end gives on shards what the kernels give on whole tensors."""

import functools

import pytest
import torch

import stepwell.torch as optim
from tests.torch.common import CONFIGURED, assert_close
from tests.torch.distributed.common import BY_ROWS, LAYOUT, Twins, recipe_optimizer
from tests.torch.distributed.ranks import on_ranks


@pytest.mark.parametrize("name", ["AdamW", "LAMB", "Adafactor", "Muon", "Prodigy"])
@on_ranks(2)
def test_shards_match_whole_tensors(name):
    layout = [entry for entry in LAYOUT if name != "Muon" or len(entry[0]) == 2]
    options = CONFIGURED.get(name, {}) | {"clip_norm": 1.0, "monitor": True}
    make = functools.partial(getattr(optim, name), **options)
    twins = Twins(make, layout, dtype=torch.float64, backend="foreach")
    for absent in [(), (0,), ()]:
        twins.feed(absent=absent)
        twins.ours.step()
        twins.theirs.step()
        for param, other in zip(twins.params, twins.wholes, strict=True):
            assert_close(getattr(param.detach(), "full_tensor", param.detach)(), other.detach())
        norms = ([list(x) for x in one.norms.values()] for one in (twins.ours, twins.theirs))
        assert_close(*map(torch.tensor, norms))


@on_ranks(2)
def test_rows_of_a_shard_draw_the_noise_of_the_whole():
    make = functools.partial(optim.SGD, lr=2**-9)
    twins = Twins(make, BY_ROWS, dtype=torch.bfloat16, backend="foreach")
    twins.step(3)
    twins.check(exactly=True)


@on_ranks(2)
def test_a_slot_that_depends_on_norms():
    Twins(recipe_optimizer("trusting"), dtype=torch.float64, backend="foreach").step(3)
