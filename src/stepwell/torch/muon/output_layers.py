"""Finds a model's output heads and routers, which get AdamW although they are linear layers.

Mistaking a hidden layer for an output does little harm, since it just gets AdamW. So in doubt, each
test says that a layer is an output.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from torch import nn

from stepwell.torch.muon.layers import sizes

# Everything inside a module with one of these names is an output.
_HEAD_OR_ROUTER = re.compile(
    r"(\w+_)?(head|classifier|router|predictor|logits|class_embed|bbox_embed)\d*|(head|logits)_\w+"
    r"|scores?|qa_outputs|unembed(ding)?|embed_out|readout|regressor|seq_relationship|ctc_proj"
)
# A list or dict of heads. Attention's "heads.0.key" does not match.
_ONE_OF_HEADS = re.compile(r"(^|[._])heads(\.\w+)?(\.\d+)*$")
# Hidden layers have these names too, so they count only outside the numbered blocks.
_HEAD_OUTSIDE_BLOCKS = re.compile(
    r"fc|out|output|decoder|generator|cls|actor|critic|policy|(final|output|out|last)_layer"
    r"|(fc|proj|conv)_out|output_proj(ection)?|final(_conv)?"
)
_GATE = re.compile(r"((shared_)?experts?_|moe_|w_)?gate|gating(_network)?|wg")
_NOT_TOKENS = re.compile(r"position|relative|token_type|segment|(^|[._])(pos|wpe)")


def output_layers(model: nn.Module) -> list[nn.Module]:
    """Return a model's output heads and expert routers, whose parameters must not get Muon."""
    named = list(model.named_modules(remove_duplicate=False))
    vocabularies = _vocabulary_sizes(model)
    heads = [head for _, module in named for head in _declared(module, "get_output_embeddings")]
    heads += _last_of_sequential(model)
    gates, by_path = [], dict(named)
    for path, module in named[1:]:
        parent, _, name = path.rpartition(".")
        siblings = [x for x in by_path[parent].children() if x is not module]
        if _has_head_name(path, module) or _spans_vocabulary(path, module, siblings, vocabularies):
            heads.append(module)
        elif _HEAD_OUTSIDE_BLOCKS.fullmatch(name) and not _is_in_block(path):
            heads += [module] if sizes(module) else _last_of_sequential(module)
        elif _GATE.fullmatch(name) and not _is_half_of_gated_mlp(module, siblings):
            gates.append(module)
    return (heads or _last_fc(named)) + gates


def _declared(module: nn.Module, method: str) -> list[nn.Module]:
    """Return the modules from a transformers method such as ``get_output_embeddings``, if any."""
    with suppress(AttributeError, NotImplementedError):
        found = getattr(module, method)()
        members = found if isinstance(found, list | tuple) else [found]
        return [member for member in members if isinstance(member, nn.Module)]
    return []


def _vocabulary_sizes(module: nn.Module, path: str = "") -> set[int]:
    """Return the row counts of a model's token embeddings.

    These are the tables that ``get_input_embeddings`` names, or else every embedding whose name
    does not suggest positions or segments.
    """
    declared = (x for table in _declared(module, "get_input_embeddings") for x in table.modules())
    if found := {table.num_embeddings for table in declared if isinstance(table, nn.Embedding)}:
        return found
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return set() if _NOT_TOKENS.search(path) else {module.num_embeddings}
    children = module.named_children()
    return set().union(*(_vocabulary_sizes(child, f"{path}.{name}") for name, child in children))


def _is_in_block(path: str) -> bool:
    """Tell whether a module is inside a numbered block, as ``layers.3.fc`` is."""
    return any(name.isdigit() for name in path.split(".")[:-1])


def _has_head_name(path: str, module: nn.Module) -> bool:
    if _HEAD_OR_ROUTER.fullmatch(path.rpartition(".")[2].lower()):
        return True
    return bool(sizes(module) and _ONE_OF_HEADS.search(path))


def _spans_vocabulary(
    path: str, layer: nn.Module, siblings: Sequence[nn.Module], vocabularies: set[int]
) -> bool:
    """Tell whether a layer has one output for each token of a vocabulary.

    A hidden layer whose width happens to equal the vocabulary's size does not count.
    """
    if (own := sizes(layer)) is None or own[1] not in vocabularies:
        return False
    # A byte-level model may well have 256 hidden units. Then the block also takes 256 inputs.
    return not (_is_in_block(path) and own[1] in (x[0] for x in map(sizes, siblings) if x))


def _is_half_of_gated_mlp(gate: nn.Module, siblings: Sequence[nn.Module]) -> bool:
    """Tell whether a layer named like a gate belongs to a gated MLP (SwiGLU), not to a router.

    Such a gate widens its input, and has a sibling layer of the same size.
    """
    own = sizes(gate)
    return own is not None and own[0] < own[1] and own in map(sizes, siblings)


def _linear_layers(module: nn.Module) -> Iterator[nn.Module]:
    if sizes(module):
        yield module
    else:
        for child in module.children():
            yield from _linear_layers(child)


def _last_of_sequential(model: nn.Module) -> list[nn.Module]:
    """Return the last linear layer of a model that is a ``Sequential``, or only wraps one."""
    children = [child for child in model.children() if any(map(sizes, child.modules()))]
    if not isinstance(model, nn.Sequential):
        is_wrapper = len(children) == 1 and not isinstance(model, nn.ModuleDict | nn.ModuleList)
        return _last_of_sequential(children[0]) if is_wrapper else []
    if not children:
        return []
    *earlier, last = children
    is_block = not (sizes(last) or isinstance(last, nn.Sequential))
    if is_block and type(last) in map(type, earlier):
        return []  # A run of equal blocks, such as a pipeline's middle stage, has no head.
    return list(_linear_layers(last))[-1:]


def _last_fc(named: Sequence[tuple[str, nn.Module]]) -> list[nn.Module]:
    """Return the last of the layers ``fc1``, ``fc2`` and so on, the head of many small models."""
    return [module for path, module in named if re.fullmatch(r"([^\d]+\.)?fc\d+", path)][-1:]
