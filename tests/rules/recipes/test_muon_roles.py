"""Which parameters MuonAdamW gives to Muon, and when it asks. The models here are plain torch."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import Embedding, Linear, ModuleDict, ModuleList, Sequential
from torch.nn.utils import parametrizations, prune

import stepwell as sw
import stepwell.torch as optim


def muon(optimizer):
    """Return the layout of each parameter that gets Muon, by its name."""
    groups = [group for group in optimizer.param_groups if group["use_muon"]]
    return {name: group["layout"] for group in groups for name in group["param_names"]}


def hidden_layers(model, **arguments):
    return {name.removesuffix(".weight") for name in muon(optim.MuonAdamW(model, **arguments))}


def module(**parts):
    made = nn.Module()
    for name, part in parts.items():
        setattr(made, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)
    return made


def with_body(**parts):
    return module(body=Linear(8, 8), **parts)


def mlp(width=32):
    return ModuleDict({"up": Linear(8, width), "down": Linear(width, 8)})


def experts():
    return with_body(experts=module(up=torch.ones(2, 8, 6), down=torch.ones(2, 6, 8)))


@pytest.mark.parametrize(
    "parts",
    [
        {"decode": Linear(8, 100), "input_emb": Embedding(100, 8)},
        {"user": Embedding(50, 8), "item": nn.EmbeddingBag(40, 8), "rank": Linear(8, 40)},
        {
            "pos_enc": torch.ones(1, 64, 8),
            "mixer": torch.ones(8, 8),
            "grid": torch.ones(2, 2, 4, 4),
        },
        {"policy_head": Linear(8, 4), "value_head": Sequential(Linear(8, 8), Linear(8, 3))},
        {"heads": ModuleDict({"age": Linear(8, 4), "mood": Linear(8, 3)})},
        {"fc": Sequential(nn.Dropout(), Linear(8, 4)), "actor": Linear(8, 4)},
        {"blocks": ModuleList([module(gate=Linear(8, 4)), module(router=Linear(8, 16))])},
        {"rnn": nn.LSTM(8, 8), "norm": nn.LayerNorm((3, 4, 4))},
        {"depthwise": nn.Conv2d(4, 8, 3, groups=4), "mono": nn.Conv1d(1, 4, 3)},
        {"upsample": nn.ConvTranspose1d(4, 8, 3, groups=4), "one_output": Linear(8, 1)},
    ],
    ids=lambda parts: next(iter(parts)),
)
def test_these_get_adamw(parts):
    optimizer = optim.MuonAdamW(model := with_body(**parts))
    assert muon(optimizer) == {"body.weight": None}
    listed = [param for group in optimizer.param_groups for param in group["params"]]
    assert sorted(map(id, listed)) == sorted(map(id, model.parameters()))
    assert all(
        name in str(sw.explain(optimizer, details=True)) for name, _ in model.named_parameters()
    )


def test_linear_layers_attention_and_convolutions_get_muon():
    model = module(
        time_embed=Linear(8, 8),
        block=nn.TransformerEncoderLayer(8, 2, 16),
        cross=nn.MultiheadAttention(8, 2, kdim=4, vdim=6, add_bias_kv=True),
        heads=ModuleList([module(key=Linear(8, 4))]),
        swiglu=module(gate=Linear(8, 16), up=Linear(8, 16)),
        conv=nn.Conv1d(3, 4, 1),
        grouped=nn.Conv2d(4, 4, 3, groups=2),
        upsample=nn.ConvTranspose3d(4, 4, 2),
    )
    matrices = [
        *("time_embed.weight", "heads.0.key.weight", "swiglu.gate.weight", "swiglu.up.weight"),
        *("block.self_attn.in_proj_weight", "block.self_attn.out_proj.weight"),
        *("block.linear1.weight", "block.linear2.weight", "cross.out_proj.weight"),
        *("cross.q_proj_weight", "cross.k_proj_weight", "cross.v_proj_weight"),
    ]
    filters = dict.fromkeys(["conv.weight", "grouped.weight", "upsample.weight"], "filters")
    assert muon(optim.MuonAdamW(model)) == dict.fromkeys(matrices) | filters


def test_a_declared_head_is_found_inside_a_wrapper():
    inner = with_body(last=Linear(8, 5))
    inner.get_output_embeddings = lambda: inner.last
    assert hidden_layers(module(inner=inner)) == {"inner.body"}


def test_a_layer_that_is_tied_to_a_table_gets_adamw():
    model = with_body(tied=Linear(8, 5), positions=Embedding(5, 8))
    model.tied.weight = model.positions.weight
    assert hidden_layers(model) == {"body"}


def test_a_hidden_width_may_equal_the_number_of_tokens_or_of_positions():
    tables = {"tokens": Embedding(32, 8), "wpe": Embedding(8, 8)}
    model = with_body(**tables, blocks=ModuleList([mlp(32)]), last=Linear(8, 32))
    assert hidden_layers(model) == {"body", "blocks.0.up", "blocks.0.down"}


@pytest.mark.parametrize(
    ("wrap", "prefix"),
    [(lambda x: x, ""), (nn.DataParallel, "module."), (lambda x: module(net=x), "net.")],
)
def test_the_last_layer_of_a_sequential_is_its_head(wrap, prefix):
    model = Sequential(Linear(8, 8), Sequential(Linear(8, 8), Linear(8, 8)), nn.LayerNorm(8))
    assert hidden_layers(wrap(model)) == {f"{prefix}0", f"{prefix}1.0"}


def test_the_last_numbered_fc_is_the_head_unless_there_is_another():
    assert hidden_layers(module(fc1=Linear(8, 8), fc2=Linear(8, 2))) == {"fc1"}
    assert hidden_layers(module(fc1=Linear(8, 8), head=Linear(8, 2))) == {"fc1"}


def test_a_pipeline_stage_without_a_head_gives_muon_all_its_matrices():
    assert hidden_layers(module(h=ModuleDict({"1": mlp()}))) == {"h.1.up", "h.1.down"}
    block = Sequential(Linear(8, 32), Linear(32, 8))
    assert hidden_layers(module(h=ModuleDict({"1": block}))) == {"h.1.0", "h.1.1"}
    assert hidden_layers(Sequential(mlp(), mlp())) == {"0.up", "0.down", "1.up", "1.down"}


@pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")
@pytest.mark.parametrize(
    "kind", [Linear, lambda *sizes: nn.Conv1d(*sizes, 3)], ids=["linear", "conv"]
)
@pytest.mark.parametrize(
    ("apply", "name"),
    [
        (parametrizations.weight_norm, "parametrizations.weight.original1"),
        (parametrizations.spectral_norm, "parametrizations.weight.original"),
        (nn.utils.weight_norm, "weight_v"),
        (nn.utils.spectral_norm, "weight_orig"),
        (lambda layer: prune.identity(layer, "weight"), "weight_orig"),
    ],
)
def test_a_parametrized_weight_gets_muon_and_keeps_its_layers_name(apply, name, kind):
    model = module(qkv=apply(kind(4, 6)), head=apply(kind(6, 4)))
    before = copy.deepcopy(model.state_dict())
    optimizer = optim.MuonAdamW(model, split={"qkv.weight": 3})
    assert muon(optimizer) == {f"qkv.{name}": None if kind is Linear else "filters"}
    assert optimizer.param_groups[0]["split"] == 3
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("end", ["value", "net.value", "value.0", "value.0.weight"])
def test_adamw_names_a_module_or_a_parameter(end):
    model = with_body(net=module(value=Sequential(Linear(8, 4)), evalue=Linear(8, 4)))
    assert hidden_layers(model, adamw=[end]) == {"body", "net.evalue"}


def test_a_stack_is_refused_until_its_layout_is_known():
    with pytest.raises(ValueError, match=r"'experts\.up'.*layout=.*'out_in'.*'in_out'.*adamw="):
        optim.MuonAdamW(experts())
    named = optim.MuonAdamW(experts(), layout={"experts.up": "in_out"}, adamw=["down"])
    assert muon(named) == {"body.weight": None, "experts.up": "in_out"}
    model = experts()
    group = {"params": model.experts.parameters(), "layout": "in_out"}
    assert set(muon(optim.MuonAdamW([group], model=model)).values()) == {"in_out"}
    model.experts.requires_grad_(False)
    assert hidden_layers(model) == {"body"}


def test_own_groups_keep_their_settings_and_get_distinct_names():
    model = module(body=module(qkv=Linear(4, 6), conv=nn.Conv1d(4, 4, 1)), head=Linear(8, 2))
    groups = [
        {"name": name, "params": child.parameters(), "lr": lr}
        for (name, child), lr in zip(model.named_children(), (0.1, 0.2), strict=True)
    ]
    optimizer = optim.MuonAdamW(groups, model=model, split={"qkv": 3})
    assert [(g["name"], g["lr"], g["param_names"]) for g in optimizer.param_groups] == [
        ("body/muon_split_3", 0.1, ["body.qkv.weight"]),
        ("body/muon_filters", 0.1, ["body.conv.weight"]),
        ("body/adamw_vectors", 0.1, ["body.qkv.bias", "body.conv.bias"]),
        ("head/adamw", 0.2, ["head.weight"]),
        ("head/adamw_vectors", 0.2, ["head.bias"]),
    ]
    again = optim.MuonAdamW(optimizer.param_groups)
    assert again.state_dict() == optimizer.state_dict()


def test_use_muon_overrides_the_role_but_the_layer_still_gives_the_layout():
    model = module(head=nn.Conv1d(4, 4, 3), mixer=torch.ones(4, 4))
    group = {"params": [model.head.weight, model.mixer], "use_muon": True}
    assert muon(optim.MuonAdamW([group], model=model)) == {"head.weight": "filters", "mixer": None}


def test_later_groups_use_the_model_and_the_constructors_names():
    model = with_body(qkv=Linear(8, 6), value=Linear(8, 4), head=Linear(8, 2))
    optimizer = optim.MuonAdamW(
        model.head.parameters(), model=model, adamw=["value"], split={"qkv": 3}
    )
    model.adapter = Linear(8, 8, bias=False)
    for layer in (model.qkv, model.value, model.adapter):
        optimizer.add_param_group({"params": layer.parameters(), "lr": 0.5})
    optimizer.add_param_group({"params": torch.ones(2, 2), "use_muon": True})
    assert [(g["param_names"], g["use_muon"], g["split"]) for g in optimizer.param_groups[2:]] == [
        (["qkv.weight"], True, 3),
        (["qkv.bias"], False, None),
        (["value.weight"], False, None),
        (["value.bias"], False, None),
        (["adapter.weight"], True, None),
        (["7.0"], True, None),
    ]
    assert [group["lr"] for group in optimizer.param_groups] == [1e-3, 1e-3, *[0.5] * 5, 1e-3]


def test_a_refused_group_adds_none_of_its_parts():
    model = with_body(extra=Linear(8, 8))
    optimizer = optim.MuonAdamW([model.body.bias], model=model)
    with pytest.raises(ValueError, match="more than one parameter group"):
        optimizer.add_param_group({"params": model.body.parameters()})
    assert len(optimizer.param_groups) == 1


def test_a_pickle_leaves_the_model_out():
    model = with_body(extra=Linear(8, 8))
    model.unpicklable = lambda: None
    twin = pickle.loads(pickle.dumps(optim.MuonAdamW(model.body.parameters(), model=model)))
    with pytest.raises(TypeError, match="set use_muon"):
        twin.add_param_group({"params": model.extra.parameters()})
    twin.add_param_group({"params": model.extra.weight, "use_muon": True})
    assert len(twin.param_groups) == 3


def flattened():
    """Give one layer the empty weight that DeepSpeed's zero.Init leaves."""
    model = with_body(large=Linear(8, 8))
    model.large.weight.data = torch.empty(0)
    return model


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda m: optim.MuonAdamW(m.parameters()), "Pass the model"),
        (lambda m: optim.MuonAdamW(m.named_parameters()), "Pass the model"),
        (lambda m: optim.MuonAdamW(m.parameters(), model=with_body()), "not in the model"),
        (lambda m: optim.MuonAdamW([], model=m), "empty parameter list"),
        (lambda m: optim.MuonAdamW(set(m.parameters()), model=m), "not a set"),
        (lambda m: optim.MuonAdamW(m.parameters(), model=m.parameters()), "must be a torch.nn"),
        (
            lambda m: optim.MuonAdamW([{"params": m.parameters(), "use_muon": True}]),
            "give it AdamW",
        ),
        (lambda m: optim.MuonAdamW(m, split={"qkv": 3}), "no hidden matrix's name"),
        (lambda m: optim.MuonAdamW(m, split={"body": 5}), "body.weight.*divide 8 outputs"),
        (lambda m: optim.MuonAdamW(m, split={"upsample": 2}), "transposed convolution"),
        (lambda m: optim.MuonAdamW(m, split=3), "maps the ends of names"),
        (lambda m: optim.MuonAdamW(m, layout="in_out"), "maps the ends of names"),
        (lambda m: optim.MuonAdamW(m, layout={"mixer": "in_out"}), "use_muon=True"),
        (lambda m: optim.MuonAdamW(m, layout={"body": "rows"}), "layout must be one of"),
        (lambda m: optim.MuonAdamW(m, adamw="body"), "lists the ends of names"),
        (lambda m: optim.MuonAdamW(m, adamw=["ody"]), "adamw names 'ody', but no"),
        (
            lambda m: optim.MuonAdamW(
                [{"params": m.mixer, "use_muon": True}], model=m, adamw=["mixer"]
            ),
            "its group says use_muon=True",
        ),
        (lambda m: optim.MuonAdamW(m, adamw=["body", "upsample"]), "no weight of this model"),
        (lambda m: optim.MuonAdamW(nn.LSTM(4, 4)), "no weight of this model"),
        (lambda m: optim.MuonAdamW(flattened()), "'large.weight' was flattened"),
        (lambda m: optim.MuonAdamW(nn.LazyLinear(4)), "run the model once"),
        (lambda m: optim.MuonAdamW(m, ns_dtype=torch.float16), "ns_dtype must be one of"),
        (lambda m: optim.MuonAdamW(m).add_param_group({"params": torch.ones(2)}), "sets? use_muon"),
    ],
)
def test_a_mistake_is_named(build, cause):
    model = with_body(mixer=torch.ones(8, 8), upsample=nn.ConvTranspose1d(4, 4, 2))
    with pytest.raises((TypeError, ValueError), match=cause):
        build(model)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_model_is_refused_by_name():
    scripted = torch.jit.script(Sequential(Linear(4, 8), Linear(8, 8), Linear(8, 2)))
    with pytest.raises(ValueError, match="Scripted layers"):
        optim.MuonAdamW(scripted)


def test_the_report_on_a_deep_model_fits_on_a_screen():
    model = module(layers=ModuleList([Linear(8, 8) for _ in range(100)]), head=Linear(8, 3))
    optimizer = optim.MuonAdamW(model)
    sum(param.sum() for param in model.parameters()).backward()
    optimizer.step()
    text = str(sw.explain(optimizer))
    assert "Muon for 6,400 weights: layers.*.weight\n" in text
    assert len(text.splitlines()) < 24
    assert "layers.99.weight" in str(sw.explain(optimizer, details=True))
