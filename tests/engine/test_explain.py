"""The wording and the figures of ``explain``'s report."""

import re

import numpy as np
import pytest
import torch
from torch import nn

import stepwell as sw
import stepwell.torch as optim


def stepped(shapes, recipe=None, **options):
    params = [np.ones(shape, np.float32) for shape in shapes]
    optimizer = sw.Optimizer(params, recipe or sw.adamw(), **options)
    optimizer.step([np.ones_like(param) for param in params])
    return optimizer


def test_the_whole_report_on_16_bit_weights_with_options():
    model = nn.Linear(16, 4).bfloat16()
    options = {"state_dtype": "int8", "clip_norm": 1.0, "ema_decay": 0.9}
    optimizer = optim.AdamW(model.named_parameters(), **options)
    model(torch.ones(16).bfloat16()).sum().backward()
    optimizer.step()
    average = (
        "    the ema_decay average: float32; not 8 bits, because an average of the weights needs "
        "more precision"
    )
    assert str(found := sw.explain(optimizer)).splitlines() == [
        'The last step ran on compiled CPU kernels (backend "cpu").',
        f"The optimizer state takes {found.state_bytes} bytes.",
        "Options: state_dtype='int8', clip_norm=1.0, ema_decay=0.9",
        "",
        "Update rule: adamw",
        "  State tensors with the parameter's shape: exp_avg, exp_avg_sq, the ema_decay average",
        "  1 bfloat16 parameter (weight), 64 weights in all:",
        "    the weights: bfloat16, rounded stochastically",
        "    exp_avg, exp_avg_sq: int8, with one float32 scale for each block of up to 128 numbers",
        average,
        "  1 bfloat16 parameter (bias), 4 weights in all:",
        "    the weights: bfloat16, rounded stochastically",
        "    exp_avg, exp_avg_sq: bfloat16, rounded stochastically; not 8 bits, because "
        "that would save little memory on a parameter of under 8 weights",
        average,
    ]


@pytest.mark.parametrize(("width", "scales"), [(8, 1), (128, 1), (130, 2)])
def test_the_traffic_counts_the_scale_of_a_partly_filled_block(width, scales):
    text = str(sw.explain(stepped([(3, width)], state_dtype="int8"), details=True))
    slots = 2 * (1 + 4 * scales / width)
    assert f"for each weight ({8 + slots:.4g} read + {4 + slots:.4g} written)" in text


def test_groups_that_read_alike_are_merged():
    first, second = nn.Linear(3, 3), nn.Linear(3, 3)
    groups = [{"params": first.parameters()}, {"params": second.parameters(), "weight_decay": 0}]
    optimizer = optim.AdamW(groups)
    second(first(torch.ones(3))).sum().backward()
    optimizer.step()
    text = str(sw.explain(optimizer))
    assert text.count("Update rule") == 1
    assert text.endswith("4 float32 parameters, 24 weights in all")
    assert "Options" not in text


def test_matrices_and_vectors_are_merged_only_if_they_read_alike():
    decaying = sw.rule(lambda p, g, s, t, *, lr: lr * (g + p if p.ndim > 1 else g))
    assert str(sw.explain(stepped([(2, 2), 2], decaying.using(lr=0.1)))).count("Update rule") == 1
    text = str(sw.explain(stepped([(9, 9), 9], sw.adafactor(), state_dtype="bfloat16")))
    assert "adafactor, for 2-D parameters" in text
    assert "one number for each column: col_var" in text
    reason = "state_dtype applies only to state with the parameter's shape"
    assert f"row_var, col_var: float32 ({reason})" in text


def test_an_option_of_only_some_parameters_is_marked():
    optimizer = stepped([4, 4])
    optimizer.overrides[0]["clip_value"] = 2.0
    assert "Options: clip_value=2.0 (for some parameters)\n" in str(sw.explain(optimizer))


@pytest.mark.parametrize("make", [sw.adamw, sw.lamb, sw.soap, sw.adafactor, sw.prodigy])
def test_the_listing_has_one_key_and_no_bookkeeping_or_empty_heading(make):
    optimizer = stepped([(4, 4), (4, 2, 2)], make(), ema_decay=0.9, clip_norm=1.0)
    text = str(sw.explain(optimizer, details=True))
    assert text.count("Key to the steps") == 1
    assert "weight:" not in text.replace("each weight:", "")
    assert not re.search(r"^  \S.*:$(?!\n    )", text, re.MULTILINE)
    assert set(re.findall(r"\bx\d+\b(?!,)", text)) <= set(re.findall(r"(x\d+) = ", text))


def test_a_pass_with_nothing_to_do_is_left_out():
    rule = sw.rule(lambda p, g, s, t, *, lr: lr * sw.call(np.negative, g))
    text = str(sw.explain(stepped([4], rule.using(lr=0.1)), details=True))
    assert not re.search(r"^  \S.*:$(?!\n    )", text, re.MULTILINE)


def test_float32_state_of_16_bit_weights_is_listed():
    weight = torch.ones(16, dtype=torch.bfloat16)
    weight.grad = torch.ones_like(weight)
    optimizer = optim.AdamW([weight], ema_decay=0.9)
    optimizer.step()
    assert str(sw.explain(optimizer)).endswith("\n    the ema_decay average: float32")


def test_the_listings_of_one_rule_say_how_they_differ():
    weights = [torch.ones(2) for _ in range(2)]
    groups = [{"params": weights[:1], "lr": 0.5}, {"params": weights[1:], "weight_decay": 0}]
    optimizer = optim.AdamW(groups)
    for weight in weights:
        weight.grad = torch.ones(2)
    optimizer.step()
    titles = re.findall("A step of (.*):", str(sw.explain(optimizer, details=True)))
    assert titles == ["adamw, with weight_decay", "adamw, without weight_decay"]


def test_the_report_describes_only_the_kind_of_step_that_ran_last():
    weights = {name: nn.Parameter(torch.ones(2)) for name in "ab"}
    optimizer = optim.AdamW(weights.items())
    for used in ("ab", "a"):
        sum(weights[name].sum() for name in used).backward()
        optimizer.step()
        optimizer.zero_grad()
    optimizer.step_in_backward(sum(weight.sum() for weight in weights.values()))
    assert str(sw.explain(optimizer)).endswith("2 float32 parameters (a, b), 4 weights in all")


def test_skipped_steps_are_counted():
    weight = torch.ones(2)
    weight.grad = torch.full_like(weight, torch.nan)
    optimizer = optim.AdamW([weight], clip_norm=1.0)
    with pytest.warns(UserWarning, match="skipped"):
        optimizer.step()
    assert "The optimizer has skipped 1 step, because" in str(sw.explain(optimizer))


def test_parameters_without_a_gradient_are_counted():
    weights = [torch.ones(2) for _ in range(3)]
    weights[0].grad = torch.ones(2)
    optimizer = optim.AdamW(weights)
    optimizer.step()
    assert str(sw.explain(optimizer)).endswith(
        "Not listed above: 2 more parameters, with no gradient in the last step."
    )
    for weight in weights:
        weight.grad = torch.ones(2)
    optimizer.step()
    assert "no gradient" not in str(sw.explain(optimizer))


@pytest.mark.parametrize("backend", ["cpu", "foreach", "interpret"])
@pytest.mark.parametrize("name", ["AdamW", "Muon"])
def test_the_report_follows_which_parameters_had_a_gradient_in_the_last_step(name, backend):
    weights = {key: torch.ones(2, 2) for key in "abc"}
    optimizer = getattr(optim, name)(weights.items(), backend=backend)
    for idle in ("", "", "b", "b", "", "ac", "c", ""):
        for key, weight in weights.items():
            weight.grad = None if key in idle else torch.ones(2, 2)
        optimizer.step()
        text = str(sw.explain(optimizer))
        named = re.findall(r"\(([abc, ]+)\).*:\n +There was no gradient", text)
        others = re.findall(r"Not listed above: (\d) more", text)
        assert set("".join(named)) <= {*idle, ",", " "}
        assert sum(x.count(",") + 1 for x in named) + sum(map(int, others)) == len(idle)
