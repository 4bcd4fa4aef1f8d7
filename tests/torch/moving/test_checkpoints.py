"""A run of another library's optimizer goes on along its path."""

import copy
import sys
from functools import partial

import came_pytorch
import pytest
import schedulefree
import torch
import transformers

import stepwell.torch as optim
from stepwell import dialects
from tests.helpers import assert_ran_on
from tests.torch.common import assert_close, assert_equal
from tests.torch.moving.libraries import (
    AFTER,
    BEFORE,
    network,
    record,
    train,
    weights,
    with_trainers,
)

pytestmark = pytest.mark.slow
LATER = range(BEFORE, BEFORE + AFTER)
READ = [
    f"{paged}{rule}{bits}bit"
    for paged in ("", "Paged")
    for rule in ("AdamW", "Lion")
    for bits in (8, 32)
]
REFUSED = ["AdEMAMix8bit", "SGD8bit", "RMSprop8bit", "LAMB32bit"]


@pytest.fixture(scope="module")
def bitsandbytes(tmp_path_factory):
    path = tmp_path_factory.mktemp("bitsandbytes") / "runs.pt"
    with_trainers(
        "from tests.torch.moving.libraries import record_bitsandbytes\n"
        f"record_bitsandbytes({str(path)!r}, {READ + REFUSED})"
    )
    return torch.load(path)


def moved(run, make):
    model, (saved_model, saved, _) = network(), run
    optimizer = make(model.parameters())
    model.load_state_dict(saved_model)
    optimizer.load_state_dict(saved)
    end = train(model, optimizer, LATER)
    assert_ran_on(optimizer, "cpu")
    return end, optimizer


@pytest.mark.parametrize("state_dtype", [None, "int8"])
@pytest.mark.parametrize("name", READ)
def test_bitsandbytes(bitsandbytes, name, state_dtype):
    kind, run = optim.Lion if "Lion" in name else optim.AdamW, bitsandbytes[name]
    end, optimizer = moved(run, partial(kind, state_dtype=state_dtype))
    assert "bitsandbytes" not in sys.modules
    assert any("exp_avg:codes" in x for x in optimizer.state.values()) == bool(state_dtype)
    narrow, wide = (
        bitsandbytes[name.rstrip("bit").rstrip("832") + x][2] for x in ("8bit", "32bit")
    )
    if "32" in name and not state_dtype:
        assert_close(end, run[2])
    # With 8-bit state of our own, its rounding comes on top, as it does in a run that never moved.
    ours = [
        record(partial(kind, lr=1e-3, weight_decay=0.1, state_dtype=x))[2]
        for x in (state_dtype, None)
    ]
    assert (end - run[2]).norm() <= (narrow - wide).norm() + (ours[0] - ours[1]).norm()


@pytest.mark.parametrize("name", [*REFUSED, "Lion8bit"])
def test_another_of_its_optimizers_is_refused(bitsandbytes, name):
    with pytest.raises(ValueError, match=r"can resume only those|load it into Lion"):
        moved(bitsandbytes[name], optim.AdamW)


def assert_refused(optimizer, model, saved, match):
    train(model, optimizer, range(2))
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match=match):
        optimizer.load_state_dict(saved)
    after = optimizer.state_dict()
    assert_equal(after["state"], before["state"])
    assert after["param_groups"] == before["param_groups"]


@pytest.mark.parametrize(
    ("key", "damage"),
    [
        ("absmax2", lambda x: x[:-1]),
        ("absmax1", lambda x: x * torch.nan),
        ("qmap1", lambda x: x[:100]),
        ("qmap2", lambda x: None),
        ("state2", lambda x: x.T.contiguous()),
    ],
)
def test_a_damaged_one_changes_nothing(bitsandbytes, key, damage):
    saved, model = copy.deepcopy(bitsandbytes["AdamW8bit"][1]), network()
    tensors = saved["state"][0]["__bnb_optimizer_quant_state__"]
    tensors[key] = damage(tensors[key])
    assert_refused(optim.AdamW(model.parameters()), model, saved, "parameter 0")


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_torchao(name):
    from torchao import optim as theirs

    options = {"lr": 1e-3, "weight_decay": 0.1}
    with torch.compiler.set_stance("force_eager"):
        run = record(partial(getattr(theirs, name), **options))
    assert type(run[1]["state"][0]["exp_avg"]) is not torch.Tensor
    end, optimizer = moved(run, optim.AdamW)
    assert type(optimizer.param_groups[0]["lr"]) is float
    assert (end - run[2]).norm() <= (
        run[2] - record(partial(torch.optim.AdamW, **options))[2]
    ).norm()
    run[1]["state"][0]["exp_avg_sq"].scale[3] = torch.nan
    assert_refused(optim.AdamW((model := network()).parameters()), model, run[1], "inf or a NaN")


SCHEDULE_FREE = {"lr": 0.01, "warmup_steps": 30, "weight_decay": 0.1, "r": 0.5}


@pytest.mark.parametrize("weights_first", [True, False])
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_schedulefree(mode, weights_first):
    model, other = network(), network()
    theirs = schedulefree.AdamWScheduleFree(model.parameters(), **SCHEDULE_FREE)
    theirs.train()
    train(model, theirs, range(BEFORE))
    getattr(theirs, mode)()
    ours = optim.AdamWScheduleFree(other.parameters())
    for part, source in [(other, model), (ours, theirs)][:: 1 if weights_first else -1]:
        part.load_state_dict(source.state_dict())
    saved = copy.deepcopy(theirs.state_dict())
    for one, optimizer in ((model, theirs), (other, ours)):
        optimizer.train()
        train(one, optimizer, LATER)
        optimizer.eval()
    assert_ran_on(ours, "cpu")
    torch.testing.assert_close(weights(other), weights(model), rtol=1e-5, atol=1e-5)
    ours.train()
    saved["state"][2]["z"] = saved["state"][2]["z"][:1]
    assert_refused(ours, other, saved, "parameter 2 .* z has shape")


def of_transformers(params, **options):
    return optim.RecipeOptimizer(params, dialects.transformers.Adafactor(**options))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (partial(came_pytorch.CAME, lr=1e-3), optim.CAME),
        (transformers.Adafactor, of_transformers),
        (partial(transformers.Adafactor, lr=1e-3, relative_step=False, beta1=0.9), of_transformers),
    ],
    ids=["CAME", "Adafactor", "Adafactor with momentum"],
)
def test_factored_state(theirs, ours):
    run = record(theirs)
    torch.testing.assert_close(moved(run, ours)[0], run[2], rtol=1e-5, atol=1e-5)
