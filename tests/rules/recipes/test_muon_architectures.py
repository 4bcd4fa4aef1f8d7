"""MuonAdamW's roles in architectures from transformers, peft and timm, built tiny.

Each case lists the ends of the names of the matrices that get AdamW. Every other parameter of two
or more axes must get Muon, and every vector AdamW.
"""

import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

import stepwell.torch as optim

pytestmark = pytest.mark.slow

TEXT = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 50}
ENCODER = TEXT | {"num_attention_heads": 2}
DECODER = ENCODER | {"num_key_value_heads": 2, "pad_token_id": 0}
MIXTURE = DECODER | {"num_experts_per_tok": 2, "moe_intermediate_size": 12}
VISION = {"image_size": 8, "patch_size": 4, "num_labels": 5}
GPT2 = {"n_embd": 8, "n_layer": 2, "n_head": 2, "vocab_size": 50, "n_positions": 8}
T5 = {"vocab_size": 50, "d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 2, "num_heads": 2}
SEQ2SEQ = {"vocab_size": 50, "d_model": 16, "pad_token_id": 0} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 24}.items()
}
BERT_TABLES = "word_embeddings position_embeddings token_type_embeddings"
LM = "embed_tokens lm_head"

# For each class: its configuration, and the matrices that get AdamW.
TRANSFORMERS = {
    "BertForPreTraining": (ENCODER, f"{BERT_TABLES} seq_relationship"),
    "BertForQuestionAnswering": (ENCODER, f"{BERT_TABLES} qa_outputs"),
    "RobertaForSequenceClassification": (
        ENCODER,
        f"{BERT_TABLES} classifier.dense classifier.out_proj",
    ),
    "ElectraForPreTraining": (ENCODER, f"{BERT_TABLES} dense_prediction"),
    "DistilBertForMaskedLM": (
        {"dim": 16, "hidden_dim": 24, "n_heads": 2, "vocab_size": 50, "tie_word_embeddings": False},
        "word_embeddings position_embeddings vocab_projector",
    ),
    "ModernBertForTokenClassification": (DECODER, "tok_embeddings head.dense classifier"),
    "GPT2Model": (GPT2, "wte wpe"),
    "GPT2DoubleHeadsModel": (GPT2, "wte wpe multiple_choice_head.summary"),
    "LlamaForCausalLM": (DECODER, LM),
    "LlamaForSequenceClassification": (DECODER, "embed_tokens score"),
    "T5ForConditionalGeneration": (T5, "shared relative_attention_bias"),
    "BartForConditionalGeneration": (SEQ2SEQ, "shared embed_positions"),
    "WhisperForConditionalGeneration": (SEQ2SEQ, "embed_tokens embed_positions"),
    "MixtralForCausalLM": (MIXTURE | {"num_local_experts": 3}, f"{LM} gate"),
    "Qwen2MoeForCausalLM": (
        MIXTURE | {"num_experts": 3, "shared_expert_intermediate_size": 12},
        f"{LM} gate shared_expert_gate",
    ),
    "DeepseekV3ForCausalLM": (
        MIXTURE | {"n_routed_experts": 4, "first_k_dense_replace": 1, "q_lora_rank": 8},
        f"{LM} gate",
    ),
    "GptOssForCausalLM": (
        MIXTURE | {"num_local_experts": 3},
        f"{LM} router gate_up_proj_bias down_proj_bias",
    ),
    "SwitchTransformersForConditionalGeneration": (
        T5 | {"num_experts": 3, "num_decoder_layers": 2, "num_sparse_encoder_layers": 1},
        "shared relative_attention_bias router.classifier",
    ),
    "MambaForCausalLM": (TEXT | {"time_step_rank": 2}, "embeddings A_log conv1d"),
    "Mamba2ForCausalLM": (
        TEXT | {"num_heads": 4, "head_dim": 8, "n_groups": 1, "state_size": 4},
        "embeddings conv1d lm_head",
    ),
    "JambaForCausalLM": (
        MIXTURE
        | {
            "num_experts": 3,
            "attn_layer_period": 2,
            "attn_layer_offset": 1,
            "mamba_dt_rank": 2,
            "use_mamba_kernels": False,
        },
        f"{LM} A_log conv1d router",
    ),
    "ViTForImageClassification": (ENCODER | VISION, "cls_token position_embeddings classifier"),
    "DeiTForImageClassificationWithTeacher": (
        ENCODER | VISION,
        "cls_token distillation_token position_embeddings cls_classifier distillation_classifier",
    ),
    "ResNetForImageClassification": (
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
        "classifier.1",
    ),
    "ConvNextForImageClassification": (
        {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]},
        "dwconv classifier",
    ),
    "Wav2Vec2ForCTC": (
        ENCODER
        | {"conv_dim": [8] * 7, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2},
        "conv_layers.0.conv weight.original0 lm_head",
    ),
}
SMALL = {"img_size": 32, "embed_dim": 16, "depth": 2}
STAGES = {"dims": (8, 16, 24, 32), "depths": (1, 1, 1, 1)}
TIMM = {
    "resnet18": ({"channels": (8, 16, 24, 32)}, "fc"),
    "resnext26ts": ({}, "head.fc"),
    "convnext_atto": (STAGES, "conv_dw head.fc"),
    "efficientnet_lite0": ({}, "conv_dw conv_head classifier"),
    "vit_tiny_patch16_224": (SMALL | {"num_heads": 2}, "cls_token pos_embed head"),
    "deit_tiny_distilled_patch16_224": (
        SMALL | {"num_heads": 2},
        "cls_token dist_token pos_embed head head_dist",
    ),
    "swin_tiny_patch4_window7_224": (
        {"embed_dim": 8, "depths": (1, 1), "num_heads": (2, 2)},
        "relative_position_bias_table head.fc",
    ),
    "mixer_s32_224": ({"img_size": 64}, "head"),
}


def build(name, settings=None):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**(settings or TRANSFORMERS[name][0])))


def assert_roles(model, adamw, layouts=(), **arguments):
    """``layouts`` maps the ends of names to layouts. The rest must be matrices or filters."""

    def ends_with(name, end):
        return any(f".{name}".endswith(f".{end}{rest}") for rest in ("", ".weight"))

    expected, names = {}, [name for name, _ in model.named_parameters()]
    for name, param in model.named_parameters():
        if param.ndim < 2 or any(ends_with(name, end) for end in adamw.split()):
            expected[name] = "AdamW"
        else:
            usual = "filters" if param.ndim > 2 else None
            expected[name] = next((layouts[x] for x in layouts if ends_with(name, x)), usual)
    assert all(any(ends_with(name, end) for name in names) for end in (*adamw.split(), *layouts))
    groups = optim.MuonAdamW(model, **arguments).param_groups
    found = {n: g["layout"] if g["use_muon"] else "AdamW" for g in groups for n in g["param_names"]}
    assert found == expected


CONV1D = dict.fromkeys(("c_attn", "c_proj", "c_fc"), "in_out")
EXPERTS = ("experts.gate_up_proj", "experts.down_proj")
LAYOUTS = {
    **dict.fromkeys(("GPT2Model", "GPT2DoubleHeadsModel"), CONV1D),
    **{
        f"{name}ForCausalLM": dict.fromkeys(EXPERTS, "in_out" if name == "GptOss" else "out_in")
        for name in ("Mixtral", "Qwen2Moe", "DeepseekV3", "Jamba", "GptOss")
    },
}


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_transformers(name):
    assert_roles(build(name), TRANSFORMERS[name][1], LAYOUTS.get(name, {}))


def test_a_compiled_model_has_the_same_roles():
    name = "T5ForConditionalGeneration"
    assert_roles(torch.compile(build(name)), TRANSFORMERS[name][1])


def test_llama_4s_experts_need_a_layout_and_then_split_along_their_outputs():
    torch.manual_seed(0)
    model = build(
        "Llama4ForCausalLM", MIXTURE | {"num_local_experts": 2, "intermediate_size_mlp": 8}
    )
    with pytest.raises(ValueError, match=r"layout=\{'experts.gate_up_proj'"):
        optim.MuonAdamW(model, split={"gate_up_proj": 2})
    layout = dict.fromkeys(EXPERTS, "in_out")
    assert_roles(model, f"{LM} router", layout, layout=layout)
    optimizer = optim.MuonAdamW(
        model, 1.0, weight_decay=0, layout=layout, split={"gate_up_proj": 2}
    )
    fused = model.model.layers[0].feed_forward.experts.gate_up_proj
    fused.grad, before = torch.randn_like(fused), fused.detach().clone()
    fused.grad[..., 24:] *= 1e-4
    optimizer.step()
    gate, up = (part.norm().item() for part in (fused - before).chunk(2, -1))
    assert up == pytest.approx(gate, rel=0.1)


def test_gpt_osss_interleaved_experts_cannot_be_split():
    with pytest.raises(ValueError, match="interleaves"):
        optim.MuonAdamW(build("GptOssForCausalLM"), split={"gate_up_proj": 2})


@pytest.mark.parametrize(
    ("name", "settings", "adamw"),
    [
        ("LlamaForCausalLM", {"target_modules": "all-linear", "use_dora": True}, LM),
        (
            "LlamaForCausalLM",
            {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
            "embed_tokens.base_layer lora_embedding_A.default lora_embedding_B.default "
            "lm_head.base_layer lm_head.lora_A.default lm_head.lora_B.default",
        ),
        (
            "LlamaForSequenceClassification",
            {"task_type": "SEQ_CLS"},
            "embed_tokens score.original_module score.modules_to_save.default",
        ),
    ],
    ids=["dora", "adapted head", "new head"],
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_lora(name, settings, adamw):
    import peft

    assert_roles(peft.get_peft_model(build(name), peft.LoraConfig(r=4, **settings)), adamw)


@pytest.fixture(scope="module")
def timm():
    """Import timm from where the Makefile has put it, with a stand-in for torchvision.

    torchvision does not load beside a CPU build of torch, and building a model does not need it.
    """
    parts = ["", ".ops", ".ops.misc", ".transforms", ".transforms.functional", ".datasets"]
    stand_ins = {f"torchvision{part}": mock.MagicMock() for part in parts}
    stand_ins["torchvision.ops.misc"].FrozenBatchNorm2d = type("Unused", (torch.nn.Module,), {})
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(sys.prefix, "apart"))
        for name, stand_in in stand_ins.items():
            patch.setitem(sys.modules, name, stand_in)
        import timm
    yield timm
    for name in [name for name in sys.modules if name.partition(".")[0] == "timm"]:
        del sys.modules[name]  # Or transformers would take timm to be installed.


@pytest.mark.parametrize("name", TIMM)
def test_timm(name, timm):
    settings, adamw = TIMM[name]
    with torch.device("meta"):
        model = timm.create_model(name, num_classes=5, **settings)
    assert_roles(model, adamw)
