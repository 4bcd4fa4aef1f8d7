"""What the classes that torch lacks, or runs in stages, must share with the others."""

import copy

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import stepwell.torch as optim
from tests.helpers import assert_ran_on
from tests.torch.common import (
    ADDITIONS,
    BY_AXES,
    CONFIGURED,
    NAMES,
    assert_close,
    assert_equal,
    random,
)


@pytest.mark.parametrize("name", [*NAMES, *BY_AXES, *ADDITIONS])
def test_the_step_by_which_distributed_checkpoints_make_state_moves_no_weight(name):
    model = torch.nn.Linear(4, 3, bias=False)
    before = model.weight.detach().clone()
    optimizer = getattr(optim, name)(model.parameters(), **CONFIGURED[name])
    (state,) = get_optimizer_state_dict(model, optimizer)["state"].values()
    assert_equal(model.weight.detach(), before)
    assert state
    assert all(slot.isfinite().all() for slot in state.values())


@pytest.mark.parametrize("name", ADDITIONS)
@pytest.mark.parametrize("lazy", [False, True])
def test_sparse_gradients(name, lazy):
    """The reference has the dense gradient, or under lazy only the listed rows."""
    table, rows = random(6, 5).double(), [1, 4] if lazy else list(range(6))
    expected, twin = table.clone(), table[rows]
    optimizer = getattr(optim, name)([table], **CONFIGURED[name], lazy=lazy)
    reference = getattr(optim, name)([twin], **CONFIGURED[name], backend="interpret")
    for seed in range(4):
        values = random(3, 5, seed=seed).double()
        table.grad = torch.sparse_coo_tensor([[4, 1, 4]], values, (6, 5), check_invariants=True)
        twin.grad = table.grad.to_dense()[rows]
        optimizer.step()
        reference.step()
    expected[rows] = twin
    assert_ran_on(optimizer, "cpu")
    assert_close(table, expected)


@pytest.mark.parametrize("name", [*ADDITIONS, "Muon"])
def test_a_scheduler_cycles_the_momentum(name):
    param = random(3, 3)
    param.grad = random(3, 3, seed=1)
    twin = copy.deepcopy(param)
    scheduled, by_hand = (getattr(optim, name)([p], **CONFIGURED[name]) for p in (param, twin))
    scheduler = optim.lr_scheduler.OneCycleLR(scheduled, 0.1, total_steps=6)
    key, seen = "betas" if "betas" in scheduled.defaults else "momentum", set()
    for _ in range(5):
        by_hand.param_groups[0].update({k: scheduled.param_groups[0][k] for k in ("lr", key)})
        seen.add(scheduled.param_groups[0][key])
        for each in (scheduled, by_hand, scheduler):
            each.step()
    assert len(seen) > 2
    assert_equal(param, twin)
