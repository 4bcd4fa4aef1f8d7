"""Under Trainer, a value in the keywords or in TrainingArguments is used or refused."""

import dataclasses

import pytest
import torch
from torch import nn

import stepwell as sw
import stepwell.torch as optim
from tests.released.model_runs import CLASSES
from tests.torch.common import assert_equal
from tests.torch.interop.test_resume import TOKENS, on_trainer, tiny_gpt2

pytestmark = pytest.mark.slow
QUIET = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
EVERY_CLASS = [*CLASSES, "MuonAdamW"]


def network(*, bias=True):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4, bias=bias), nn.Linear(4, 2, bias=bias))


@pytest.fixture
def build(tmp_path):
    """Return a function that has Trainer build an optimizer."""
    from transformers import Trainer, TrainingArguments

    def build(kind, keywords, model=None, config=TrainingArguments, **arguments):
        model = model or network(bias=kind is not optim.Muon)
        args = config(tmp_path, **QUIET, **arguments)
        return Trainer(model, args, optimizer_cls_and_kwargs=(kind, keywords)).create_optimizer()

    return build


def values(optimizer, key):
    return {group[key] for group in optimizer.param_groups}


def decays(optimizer):
    """Return the weight decay of the matrices, and that of the biases."""
    groups = optimizer.param_groups
    return [{g["weight_decay"] for g in groups for p in g["params"] if p.ndim == n} for n in (2, 1)]


@pytest.mark.parametrize("name", [name for name in EVERY_CLASS if name != "Prodigy"])
@pytest.mark.parametrize("rate", [5e-5, 3e-4])
def test_a_missing_lr_is_trainers(name, rate, build):
    optimizer = build(getattr(optim, name), {}, learning_rate=rate)
    assert values(optimizer, "lr") == {rate} == {optimizer.defaults["lr"]}


@pytest.mark.parametrize("arguments", [{}, {"learning_rate": 2e-5}], ids=str)
def test_prodigy_asks_for_an_lr(arguments, build):
    with pytest.raises(ValueError, match=r"Put \{'lr': 1.0\}"):
        build(optim.Prodigy, {}, **arguments)


@pytest.mark.parametrize("name", EVERY_CLASS)
def test_a_keyword_beats_trainers_default_and_must_agree_with_a_changed_value(name, build):
    kind = getattr(optim, name)
    assert values(build(kind, {"lr": 1e-3}), "lr") == {1e-3}
    assert values(build(kind, {"lr": 1e-3}, learning_rate=1e-3), "lr") == {1e-3}
    with pytest.raises(ValueError, match=r"learning_rate=0.0003, but .* lr=0.001"):
        build(kind, {"lr": 1e-3}, learning_rate=3e-4)


@pytest.mark.parametrize("name", [x for x in EVERY_CLASS if x not in ("Rprop", "SparseAdam")])
def test_weight_decay_comes_from_either_place_and_spares_the_biases(name, build):
    kind, spared = getattr(optim, name), set() if name == "Muon" else {0.0}
    keywords = {"lr": 1e-3, "weight_decay": 0.1}
    assert decays(build(kind, keywords)) == [{0.1}, spared]
    assert decays(build(kind, keywords, weight_decay=0.1)) == [{0.1}, spared]
    assert decays(build(kind, {"lr": 1e-3}, weight_decay=0.2)) == [{0.2}, spared]
    assert decays(build(kind, {"lr": 1e-3})) == [{0.0}, spared]
    with pytest.raises(ValueError, match=r"weight_decay=0.2, but .* weight_decay=0.1"):
        build(kind, keywords, weight_decay=0.2)


@pytest.mark.parametrize("kind", [optim.Rprop, optim.SparseAdam])
def test_a_class_without_a_weight_decay_argument_uses_trainers(kind, build):
    optimizer = build(kind, {}, weight_decay=0.2)
    weight = optimizer.param_groups[0]["params"][0]
    weight.grad, before = torch.zeros_like(weight), weight.norm().item()
    optimizer.step()
    assert weight.norm() < before


@pytest.mark.parametrize(
    ("kind", "arguments", "key", "expected"),
    [
        (optim.AdamW, {"adam_beta1": 0.8, "adam_beta2": 0.95}, "betas", (0.8, 0.95)),
        (optim.MuonAdamW, {"adam_epsilon": 1e-6}, "eps", 1e-6),
        (optim.AdEMAMix, {"adam_beta2": 0.95}, "betas", (0.9, 0.95, 0.9999)),
        (optim.Lion, {"adam_beta1": 0.95}, "betas", (0.95, 0.99)),
        (optim.AdaBelief, {}, "eps", 1e-16),
    ],
)
def test_only_a_changed_adam_argument_replaces_a_default(kind, arguments, key, expected, build):
    assert values(build(kind, {}, **arguments), key) == {expected}


@pytest.mark.parametrize(
    ("kind", "keywords", "arguments", "cause"),
    [
        (optim.AdamW, {"betas": (0.9, 0.999)}, {"adam_beta2": 0.95}, "adam_beta2=0.95, but"),
        (optim.AdamW, {"eps": 1e-5}, {"adam_epsilon": 1e-6}, "adam_epsilon=1e-06, but"),
        (optim.SGD, {}, {"adam_beta1": 0.8}, "no use for"),
        (optim.Lion, {}, {"adam_epsilon": 1e-6}, "no use for"),
        (optim.Adafactor, {}, {"adam_epsilon": 1e-6}, "no use for"),
        (optim.AdamW, {"clip_norm": 5.0}, {}, "set max_grad_norm=0"),
        (optim.AdamW, {"clip_norm": 0.5}, {"max_grad_norm": 2.0}, "set max_grad_norm=0"),
        (optim.RecipeOptimizer, {"recipe": sw.adan()}, {"learning_rate": 3e-4}, "learning_rate="),
        (
            optim.RecipeOptimizer,
            {"recipe": sw.adamw(weight_decay=0.01)},
            {"weight_decay": 0.2},
            "weight_decay=",
        ),
        (optim.RecipeOptimizer, {"recipe": sw.adamw()}, {"adam_beta1": 0.8}, "adam_beta1="),
    ],
)
def test_a_value_that_would_be_dropped_is_refused(kind, keywords, arguments, cause, build):
    with pytest.raises(ValueError, match=cause):
        build(kind, keywords, **arguments)


def test_clip_norm_is_accepted_where_it_decides(build):
    assert values(build(optim.AdamW, {"clip_norm": 0.5}), "clip_norm") == {0.5}
    assert values(build(optim.AdamW, {"clip_norm": 5.0}, max_grad_norm=0), "clip_norm") == {5.0}


def test_a_recipes_values_count_as_keywords(build):
    optimizer = build(optim.RecipeOptimizer, {"recipe": sw.lion(lr=1e-4, weight_decay=0.3)})
    assert (values(optimizer, "lr"), decays(optimizer)) == ({1e-4}, [{0.3}, {0.0}])
    optimizer = build(optim.RecipeOptimizer, {"recipe": sw.lion(), "lr": 0.5}, learning_rate=0.5)
    assert values(optimizer, "lr") == {0.5}


@pytest.mark.parametrize("recipe", [sw.adamw(), sw.sgd(), sw.cautious(sw.adamw(lr=0.1))], ids=repr)
def test_a_recipes_default_weight_decay_yields_to_trainers(recipe, build):
    optimizer = build(optim.RecipeOptimizer, {"recipe": recipe}, weight_decay=0.2)
    assert decays(optimizer) == [{0.2}, {0.0}]


def test_a_subclass_of_the_arguments_has_its_own_defaults(build):
    from transformers import TrainingArguments

    @dataclasses.dataclass
    class Config(TrainingArguments):  # As TRL's SFTConfig is.
        learning_rate: float = 2e-5

    assert values(build(optim.AdamW, {}, config=Config), "lr") == {2e-5}
    assert values(build(optim.AdamW, {"lr": 1e-4}, config=Config), "lr") == {1e-4}


def test_a_value_that_a_subclass_of_the_optimizer_fixes_counts_as_a_keyword(build):
    class Fixed(optim.AdamW):
        def __init__(self, params, **keywords):
            super().__init__(params, lr=0.5, **keywords)

    class WithDefault(optim.AdamW):
        def __init__(self, params, lr=0.5):
            super().__init__(params, lr)

    assert values(build(Fixed, {}), "lr") == {0.5}
    assert values(build(WithDefault, {}, learning_rate=3e-4), "lr") == {3e-4}


def test_groups_of_the_users_own_keep_their_values(build):
    def keywords():
        own = {"params": model[0].parameters(), "lr": 1e-3, "weight_decay": 0.0}
        return {"params": [own, {"params": model[1].parameters()}]}

    model = network()
    optimizer = build(optim.AdamW, keywords() | {"weight_decay": 0.1}, model)
    assert [(g["lr"], g["weight_decay"]) for g in optimizer.param_groups] == [
        (1e-3, 0),
        (5e-5, 0.1),
    ]
    with pytest.raises(ValueError, match="set it in your groups"):
        build(optim.AdamW, keywords(), model, weight_decay=0.1)


def muon_names(optimizer):
    return [name for g in optimizer.param_groups if g["use_muon"] for name in g["param_names"]]


def trained(folder, kind, model=None, **arguments):
    from transformers import Trainer, TrainingArguments

    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    args = TrainingArguments(folder, max_steps=2, **QUIET)
    trainer = Trainer(model, args, None, data, optimizer_cls_and_kwargs=kind, **arguments)
    trainer.train()
    return trainer


def test_trainer_builds_muon_adamw_for_the_model_of_model_init(tmp_path):
    kind = (optim.MuonAdamW, {"split": {"c_attn": 3}})
    trainer = trained(tmp_path, kind, model_init=lambda: tiny_gpt2(False))
    expected = optim.MuonAdamW(trainer.model, **kind[1])
    assert muon_names(trainer.optimizer) == muon_names(expected)
    assert all(
        "momentum_buffer" in trainer.optimizer.state[p] for p in expected.param_groups[0]["params"]
    )


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_trainer_builds_muon_adamw_for_loras_adapters(tmp_path):
    import peft

    model = peft.get_peft_model(tiny_gpt2(False), peft.LoraConfig(r=2, fan_in_fan_out=True))
    trainer = trained(tmp_path, (optim.MuonAdamW, {"lr": 0.01}), model)
    adapters = {name: param for name, param in model.named_parameters() if "lora_" in name}
    assert muon_names(trainer.optimizer) == list(adapters)
    assert all(torch.any(param != 0) for param in adapters.values())


def test_muon_adamw_resumes_under_trainer(tmp_path):
    kind = (optim.MuonAdamW, {"lr": 0.01})
    unbroken = on_trainer(kind, tmp_path)
    assert_equal(on_trainer(kind, tmp_path, resume=True).weights, unbroken.weights)
