"""The staged and the added classes give on shards what they give on whole tensors."""

import functools

import pytest
import torch

import stepwell as sw
import stepwell.torch as optim
from tests.torch.common import ADDITIONS, BY_AXES, CONFIGURED, assert_close
from tests.torch.distributed.common import LAYOUT, Twins, whole
from tests.torch.distributed.ranks import on_ranks


@pytest.mark.parametrize("name", [*BY_AXES, *ADDITIONS, "NAdam", "ASGD"])
@on_ranks(2)
def test_shards_match_whole_tensors(name):
    layout = [entry for entry in LAYOUT if name != "Muon" or len(entry[0]) == 2]
    make = functools.partial(getattr(optim, name), **CONFIGURED[name], clip_norm=1.0)
    twins = Twins(make, layout, dtype=torch.float64)
    for step, absent in enumerate([(), (), (0,), (), ()]):
        if step == 3:
            saved, twins.ours = twins.ours.state_dict(), make(twins.params)
            twins.ours.load_state_dict(saved)
        twins.feed(absent=absent)
        for optimizer in (twins.ours, twins.theirs):
            optimizer.step()
            if step == 4 and hasattr(optimizer, "eval"):
                optimizer.eval()
        assert sw.explain(twins.ours).backends == {"cpu"}
        for param, other in zip(twins.params, twins.wholes, strict=True):
            assert_close(whole(param.detach()), other.detach())
            for key, value in twins.theirs.state[other].items():
                assert_close(whole(twins.ours.state[param][key]), value)
