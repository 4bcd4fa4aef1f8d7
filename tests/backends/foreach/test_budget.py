"""What a step asks of the device, beside what torch's foreach path asks."""

import pytest
import torch

import stepwell as sw
import stepwell.torch as optim
from stepwell.torch.foreach import parts
from tests.backends.foreach.device import DEVICE, accounting
from tests.backends.foreach.twins import Twins, of_class
from tests.torch.common import BY_AXES, CONFIGURED, NAMES, random

LAYER = [(32, 96), (96,), (32, 32), (32,), (32, 128), (128,), (128, 32), (32,)]
VARIANTS = [
    *((name, {}) for name in NAMES + BY_AXES),
    *((name, CONFIGURED[name]) for name in NAMES + BY_AXES),
    *((name, CONFIGURED[name] | {"maximize": True}) for name in NAMES),
    ("SGD", {"weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("RMSprop", {"momentum": 0.9, "centered": True}),
    ("NAdam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
]
# In float32 copies of the weights, what these need beyond torch's temporaries. Adafactor's is its
# factors, Rprop's two masks, and Muon's the results that must all be there before the first write.
MORE_MEMORY = {"Adafactor": 0.1, "Rprop": 0.5, "Muon": 2.0}


def account_of(module, name, arguments, layers=4, dtype=torch.float32):
    shapes = [shape for shape in LAYER * layers if name != "Muon" or len(shape) == 2]
    params = [random(*shape, dtype=dtype).to(DEVICE) for shape in shapes]
    flags = {"foreach": True} if module is torch.optim and name != "Muon" else {}
    optimizer = getattr(module, name)(params, **arguments, **flags)
    for param in params:
        param.grad = random(*param.shape, dtype=dtype).to(DEVICE)
    for _ in range(6 if name == "RAdam" else 3):  # Until then a step may take another branch.
        optimizer.step()
    with accounting() as account:
        optimizer.step()
    assert module is torch.optim or sw.explain(optimizer).backends == {"foreach"}
    assert module is torch.optim or account.held_bytes == 0
    return account, sum(param.nbytes for param in params)


@pytest.mark.parametrize(("name", "arguments"), VARIANTS, ids=str)
def test_a_float32_step_is_within_the_budget(name, arguments):
    (ours, size), (theirs, _) = (account_of(x, name, arguments) for x in (optim, torch.optim))
    assert len(ours.operations) <= 1.25 * len(theirs.operations) + 2
    assert (ours.uploads, ours.waits) == (0, 0)
    assert ours.peak_bytes <= theirs.peak_bytes + MORE_MEMORY.get(name, 0) * size


@pytest.mark.parametrize(
    ("name", "arguments", "dtype"),
    [
        *((name, CONFIGURED[name], torch.bfloat16) for name in NAMES),
        ("AdamW", {}, torch.float16),
        ("AdamW", {"rounding": "compensated"}, torch.bfloat16),
        ("AdamW", {"state_dtype": "int8"}, torch.float32),
        ("AdamW", {"ema_decay": 0.9, "clip_value": 1.0, "fused": True}, torch.float32),
    ],
    ids=str,
)
def test_the_count_does_not_grow_with_the_tensors(name, arguments, dtype):
    few, many = (account_of(optim, name, arguments, layers, dtype)[0] for layers in (1, 3))
    assert few.operations == many.operations
    assert (many.uploads, many.waits) == (0, 0)


@pytest.mark.parametrize("option", [{"clip_norm": 1.0}, {"skip_nonfinite": True}], ids=str)
def test_a_step_that_may_be_skipped_waits_once(option):
    account, _ = account_of(optim, "AdamW", option)
    assert (account.uploads, account.waits) == (0, 1)


def test_tensors_with_different_counts_still_step_together():
    twins = Twins(of_class("AdamW"), [(4,)] * 6)
    together = twins.step(2)
    for last in range(5):
        twins.step(change=lambda i, grad, last=last: grad if i <= last else None)
    assert len(twins.step().operations) == len(together.operations)


def test_a_large_model_steps_in_parts_that_share_their_temporaries(monkeypatch):
    whole, size = account_of(optim, "AdamW", {}, dtype=torch.bfloat16)
    monkeypatch.setattr(parts, "_NEGLIGIBLE_BYTES", 0)
    in_parts, _ = account_of(optim, "AdamW", {}, dtype=torch.bfloat16)
    assert in_parts.peak_bytes <= 2 * size < whole.peak_bytes
    Twins(of_class("ScheduleFreeAdamW", monitor=True, train_mode=True), LAYER).step(2)
