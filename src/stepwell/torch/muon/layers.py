"""The torch layers that are known to be linear maps, and how each lays out its weight."""

import sys
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.utils import parametrize

_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
# torch's older weight_norm renames a weight to weight_v. spectral_norm and prune rename it to
# weight_orig.
_RENAMED_WEIGHTS = ("weight_v", "weight_orig")
_PROJECTIONS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")


class Matrix(NamedTuple):
    """A weight that Muon can step.

    Attributes:
        layout: The ``layout`` argument of :func:`stepwell.matched_muon`. ``None`` is a plain
            matrix.
        unsplittable: The reason why ``split`` cannot divide this weight's outputs, or ``None``.
    """

    layout: str | None = None
    unsplittable: str | None = None


def weights(layer: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the name and tensor of each of a layer's own parameters.

    Under a parametrization, weight norm or pruning, the name is that of the weight which is
    computed from the tensor.
    """
    if isinstance(layer, parametrize.ParametrizationList):
        return  # Its parameters belong to the layer that is parametrized.
    for name, param in layer.named_parameters(recurse=False, remove_duplicate=False):
        yield "weight" if name in _RENAMED_WEIGHTS else name, param
    parametrizations = dict(layer.named_children()).get("parametrizations")
    if parametrizations:
        for name, chain in parametrizations.named_children():
            yield from ((name, original) for original in chain.parameters(recurse=False))


def sizes(layer: nn.Module) -> tuple[int, int] | None:
    """Return the numbers of inputs and outputs of a linear layer or a convolution."""
    if isinstance(layer, _CONVOLUTIONS):
        return layer.in_channels, layer.out_channels
    # An adapter that wraps a Linear, such as LoRA's, has the same attributes.
    names = ("nx", "nf") if _is_conv1d(layer) else ("in_features", "out_features")
    inputs, outputs = map(vars(layer).get, names)
    return (inputs, outputs) if isinstance(inputs, int) and isinstance(outputs, int) else None


def is_linear_weight(layer: nn.Module, name: str) -> bool:
    """Tell whether a layer's parameter of this name is the weight of a linear map."""
    if isinstance(layer, nn.MultiheadAttention):
        return name in _PROJECTIONS
    return name == "weight" and (
        isinstance(layer, (nn.Linear, *_CONVOLUTIONS)) or _is_conv1d(layer)
    )


def as_matrix(layer: nn.Module, name: str, param: Tensor) -> Matrix | None:
    """Describe how Muon should read ``layer``'s parameter ``name`` as a matrix.

    The result says which axes are inputs and which are outputs. It is ``None`` unless the layer
    shows that the parameter is a matrix or a stack of them, so also for biases and depthwise
    filters.
    """
    if is_stack(layer, param):
        return _as_experts(layer)
    if not is_linear_weight(layer, name) or param.ndim < 2 or min(param.shape[:2]) < 2:
        return None  # This includes depthwise filters, and the lengths that weight_norm keeps.
    if not isinstance(layer, _CONVOLUTIONS):
        return Matrix("in_out" if _is_conv1d(layer) else None) if param.ndim == 2 else None
    if layer.in_channels == layer.groups:
        return None  # Each output sees one channel.
    cause = "a transposed convolution's first axis is its input" if layer.transposed else None
    return Matrix("filters", cause)


def is_stack(layer: nn.Module | None, param: Tensor) -> bool:
    """Tell whether a parameter may be a stack of matrices, such as mixture-of-experts weights."""
    known = isinstance(layer, (nn.LayerNorm, nn.RMSNorm, *_CONVOLUTIONS))
    return param.ndim == 3 and min(param.shape) > 1 and not known


def _as_experts(layer: nn.Module) -> Matrix | None:
    """Read the layout that a transformers layer of experts declares in its attributes, if any."""
    transposed, concatenated = map(vars(layer).get, ("is_transposed", "is_concatenated"))
    if not isinstance(transposed, bool):
        return None
    cause = "its layer interleaves the gate and up outputs" if concatenated is False else None
    return Matrix("in_out" if transposed else "out_in", cause)


def _is_conv1d(layer: nn.Module) -> bool:
    """Tell whether a layer is transformers' ``Conv1D``, a linear layer with a transposed weight."""
    return isinstance(layer, getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", ()))
