"""Muon for matrices, convolutions and stacks of matrices, scaled to match AdamW's step size."""

import math
from itertools import accumulate, pairwise
from typing import NamedTuple

from array_api_compat import array_namespace

from stepwell.graph import reductions
from stepwell.graph.calls import BFLOAT16, FASTEST, call
from stepwell.graph.ops import Term, maximum, sqrt
from stepwell.graph.reductions import mean, row_mean
from stepwell.rules.hyperparams import BELOW_ONE, FINITE, NON_NEGATIVE
from stepwell.rules.matrices import orthogonalized, polar_express
from stepwell.rules.parts import average
from stepwell.rules.recipe import Recipe
from stepwell.rules.rule import rule
from stepwell.rules.slots import Slot
from stepwell.types import GroupView

ADAMW_RMS = 0.2  # The usual root mean square of AdamW's step, at a rate of 1.
_NORMUON_EPS = 1e-10
# The layout that means "out_in" up to three axes, and "filters" beyond.
BY_AXES = "out_in_or_filters"
# The name of NorMuon's second moment under "filters_last", by the weight's number of axes. Each has
# one number for each index of the last axis.
_KERNEL_SLOTS = {3: "kernel1d_var", 4: "kernel2d_var", 5: "kernel3d_var"}


class Method(NamedTuple):
    """How to view a weight as matrices, and how to run Muon's Newton-Schulz iteration on them.

    Attributes:
        flatten: True if the whole weight is one matrix, and False if its last two axes are.
        outputs: The axis of the weight that indexes the layer's outputs: 0, -2 or -1.
        polar_express: True to use the Polar Express coefficients.
        dtype: The dtype of the iteration, or ``None`` for the default.
    """

    flatten: bool
    outputs: int
    polar_express: bool
    dtype: str | None


def read_layout(layout: str | None, ndim: int) -> tuple[bool, int]:
    """Work out how Muon views a weight of ``ndim`` axes as matrices. Return ``(flatten, outputs)``.

    ``layout`` is the hyperparameter of :func:`matched_muon` that says what the weight's axes mean,
    such as ``"out_in"``. ``flatten`` is True if the whole weight is reshaped to one matrix, and
    False if its last two axes are the matrix. ``outputs`` is the axis of the layer's outputs.

    Raises ValueError if the weight has fewer than two axes, or has more and ``layout`` is ``None``.
    """
    if ndim < 2:
        raise ValueError(f"Muon is for matrices, and this has {ndim} axes; give it AdamW")
    if ndim > 2 and layout is None:
        raise ValueError(
            f"Muon needs a layout for a weight of {ndim} axes. Pass layout='out_in' or 'in_out' "
            "for a stack of matrices, 'filters' for a convolution whose first axis is the output, "
            "or 'filters_last' for a Flax or Keras kernel, whose last axis is the output"
        )
    if layout in ("in_out", "filters_last"):
        return ndim > 2 and layout == "filters_last", -1
    flatten = ndim > 2 and (layout == "filters" or (layout == BY_AXES and ndim > 3))
    return flatten, 0 if flatten else -2


def lacks_layout(recipe: Recipe, values: GroupView) -> bool:
    """Tell whether a recipe uses ``matched_muon`` and its hyperparameter ``layout`` is not set.

    ``layout`` says what a weight's axes mean, such as ``"out_in"``, and a weight of more than two
    axes needs it. It is looked up in ``values``, the hyperparameters of a group or a parameter. A
    recipe that has ``matched_muon`` inside a wrapper, such as Lookahead, counts too.
    """
    is_ours = recipe.rule.owner_of("momentum_buffer") is matched_muon_rule
    return is_ours and values.get("layout") is None


def saved_layout(recipe: Recipe, values: GroupView, ndim: int) -> dict[str, str]:
    """Return the hyperparameters to add to a parameter's ``values`` when they are loaded.

    Version 0.2.0 saved ``matched_muon`` weights of more than two axes without the hyperparameter
    ``layout``, which says what the axes mean, and chose by their number, ``ndim``. For such a
    weight this returns the ``layout`` that makes the same choice. Otherwise it returns ``{}``.
    """
    return {"layout": BY_AXES} if ndim > 2 and lacks_layout(recipe, values) else {}


def cuts(length: int, *split: float) -> list[int]:
    """Return the indices, from 0 to ``length``, at which to divide a weight's axis of outputs.

    This is for a weight that joins several layers, such as attention's Q, K and V, whose parts Muon
    orthogonalizes separately. ``split`` is one number, the count of equal parts, or several, their
    relative sizes. So ``cuts(12, 3)`` is ``[0, 4, 8, 12]``. Uneven division raises ValueError.
    """
    counted = len(split) == 1 and 1 <= split[0] <= length and not split[0] % 1
    shares = (1,) * int(split[0]) if counted else split or (1,)
    if (len(split) == 1 and not counted) or any(x <= 0 or length * x % sum(shares) for x in shares):
        given = ", ".join(f"{x:g}" for x in split)
        raise ValueError(
            f"a split of {given} does not divide {length} outputs into whole parts; change split "
            "to fit the layer's output size"
        )
    return [int(length * end // sum(shares)) for end in accumulate(shares, initial=0)]


def _matched(x: Term, method: Method, a: float, b: float, c: float, *numbers: float) -> Term:
    """Orthogonalize each matrix in ``x``, and scale it to the root mean square of AdamW's step.

    ``x`` is the momentum of one or more parameters, stacked by ``sw.call``. ``a``, ``b`` and ``c``
    are the Newton-Schulz coefficients. ``numbers`` is the hyperparameters ``ns_steps`` and
    ``ns_eps`` of :func:`matched_muon`, followed by the members of its ``split``, if any.
    """
    xp, (steps, eps, *shares) = array_namespace(x), numbers
    rounds = polar_express(int(steps)) if method.polar_express else [(a, b, c)] * int(steps)
    transposed = method.outputs == -1
    if not method.flatten:
        sides = x.shape[-2:]
    elif transposed:
        sides = (math.prod(x.shape[1:-1]), x.shape[-1])
    else:
        sides = (x.shape[1], math.prod(x.shape[2:]))
    matrices, axis, parts = x.reshape((-1, *sides)), 2 if transposed else 1, []
    for start, end in pairwise(cuts(matrices.shape[axis], *shares)):
        part = matrices[:, :, start:end] if transposed else matrices[:, start:end]
        gain = ADAMW_RMS * math.sqrt(max(part.shape[1:]))
        parts.append(orthogonalized(part, rounds, eps, method.dtype, gain))
    return (xp.concat(parts, axis=axis) if len(parts) > 1 else parts[0]).reshape(x.shape)


def _by_neuron(u: Term, s: Term, beta: Term, method: Method, ndim: int, rms: Term) -> Term:
    """Apply NorMuon to Muon's step ``u``: divide each output neuron's part by its running size.

    That size is the root of a moving average, with decay ``beta``, of the part's mean square, which
    is kept in the state ``s``. Each matrix of the result is then rescaled to the root mean square
    ``rms``. ``ndim`` is the weight's number of axes.
    """
    if method.outputs == 0:
        s.filter_var = v = average(s.filter_var, beta, row_mean(u * u))
    elif method.outputs == -2:
        s.row_var = v = average(s.row_var, beta, mean(u * u, axis=-1))
    elif not method.flatten:
        s.col_var = v = average(s.col_var, beta, mean(u * u, axis=-2))
    elif slot := _KERNEL_SLOTS.get(ndim):
        v = average(getattr(s, slot), beta, mean(u * u, axis=tuple(range(ndim - 1))))
        setattr(s, slot, v)
    else:
        raise ValueError(f"NorMuon takes 'filters_last' kernels of up to 5 axes, not {ndim}")
    u = u * (1 / (sqrt(v) + _NORMUON_EPS))
    size = sqrt(mean(u * u, axis=_matrix_axes(method)))
    return u * (rms / (size + _NORMUON_EPS))


def _matrix_axes(method: Method) -> tuple[int, int] | None:
    return None if method.flatten else (-2, -1)


@rule(
    state={
        "momentum_buffer": Slot(),
        "row_var": Slot(reduced=-1),
        "col_var": Slot(reduced=-2),
        "filter_var": Slot(per="row"),
        **{name: Slot(reduced=tuple(range(ndim - 1))) for ndim, name in _KERNEL_SLOTS.items()},
    },
    limits={
        **dict.fromkeys(("momentum", "normuon_beta"), BELOW_ONE),
        "ns_coefficients": (FINITE,) * 3,
        "ns_steps": range(100),
        "ns_eps": NON_NEGATIVE,
        "ns_dtype": frozenset({None, "bfloat16", "float32", "float64"}),
        "layout": frozenset({None, "out_in", "in_out", "filters", "filters_last", BY_AXES}),
    },
)
def matched_muon_rule(
    p: Term,
    g: Term,
    s: Term,
    t: Term,
    *,
    lr: Term,
    momentum: Term,
    nesterov: bool = True,
    ns_coefficients: Term,
    ns_steps: Term,
    ns_eps: Term,
    ns_dtype: str | None = None,
    polar_express: bool = False,
    normuon: bool = False,
    normuon_beta: Term,
    layout: str | None = None,
    split: Term = None,
) -> Term:
    method = Method(*read_layout(layout, p.ndim), polar_express, ns_dtype)
    s.momentum_buffer = m = average(s.momentum_buffer, momentum, g, incremental=True)
    d = average(m, momentum, g, incremental=True) if nesterov else m
    u = call(
        _matched,
        *(d, method, *ns_coefficients, ns_steps, ns_eps, *_shares(split)),
        copy=False,
        precision={None: FASTEST, "bfloat16": BFLOAT16}.get(ns_dtype),
        batch_axes=0 if method.flatten else p.ndim - 2,
    )
    if not normuon:
        return lr * u
    # A matrix whose momentum has decayed below ns_eps must slow down, as it does under plain Muon.
    length = sqrt(reductions.sum(d * d, axis=_matrix_axes(method)))
    rms = ADAMW_RMS * length / maximum(length, ns_eps)
    return lr * _by_neuron(u, s, normuon_beta, method, p.ndim, rms)


def _shares(split: Term) -> tuple[Term, ...]:
    return split if isinstance(split, tuple) else () if split is None else (split,)


def matched_muon(
    lr: float = 1e-3,
    weight_decay: float = 0.01,
    momentum: float = 0.95,
    nesterov: bool = True,
    *,
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
    ns_steps: int = 5,
    ns_eps: float = 1e-7,
    ns_dtype: object = None,
    polar_express: bool = False,
    normuon: bool = False,
    normuon_beta: float = 0.95,
    layout: str | None = None,
    split: int | tuple[int, ...] | None = None,
    maximize: bool = False,
) -> Recipe:
    """Muon with its step scaled so that you can reuse AdamW's learning rate and weight decay.

    Unlike :func:`muon`, this recipe also accepts convolution kernels and stacks of matrices.

    ::

        u = newton_schulz(the momentum), for each matrix of shape (A, B) in the weight
        p = (1 - lr * weight_decay) * p - lr * 0.2 * sqrt(max(A, B)) * u

    Args:
        lr: The learning rate. Start from the rate that you use for AdamW.
        weight_decay: Decoupled weight decay, as in :func:`adamw`.
        momentum: The coefficient of the moving average of the gradients, ``momentum_buffer``.
        nesterov: Use Nesterov momentum.
        ns_coefficients: ``(a, b, c)``. Each Newton-Schulz iteration maps every singular value x of
            the matrix to ``a * x + b * x**3 + c * x**5``.
        ns_steps: The number of Newton-Schulz iterations.
        ns_eps: Before the iterations, each matrix is divided by ``max(its norm, ns_eps)``. This
            prevents a division by zero.
        ns_dtype: The dtype of the iterations: ``"bfloat16"``, ``"float32"`` or ``"float64"``. The
            default is the first of these that applies:

            - float64, for float64 weights.
            - bfloat16, for torch parameters on a CUDA GPU.
            - bfloat16, for torch parameters on a CPU with AVX512-BF16 or AMX instructions. This
              case does not apply if several ranks each compute the same matrix.
            - float32.

        polar_express: Use the coefficients of the Polar Express paper in place of
            ``ns_coefficients``.
        normuon: Use NorMuon, which divides each output neuron's step by a running root mean square
            of that neuron's steps.
        normuon_beta: The coefficient of NorMuon's moving average.
        layout: The meaning of the parameter's axes:

            - ``"out_in"``: (..., outputs, inputs). Any leading axes index separate matrices.
            - ``"in_out"``: (..., inputs, outputs). Any leading axes index separate matrices.
            - ``"filters"``: (outputs, ...), as in torch's convolutions. The other axes are
              flattened, which gives one matrix.
            - ``"filters_last"``: (..., outputs), as in Flax's and Keras's convolutions. The other
              axes are flattened, which gives one matrix.
            - ``"out_in_or_filters"``: ``"out_in"`` for 2 or 3 axes, and ``"filters"`` for more.

            The default for 2 axes is ``"out_in"``. In a torch optimizer, the default for 4 or 5
            axes is ``"filters"``. In all other cases, you must pass ``layout``.

        split: Divides a weight that joins several layers, such as attention's Q, K and V, along its
            output axis. Pass the number of equal parts, or a tuple of their relative sizes. Each
            part is orthogonalized separately.
        maximize: Maximize the objective instead of minimizing it.

    Example:
        >>> import numpy as np, stepwell as sw
        >>> experts = np.zeros((2, 25, 25))
        >>> recipe = sw.matched_muon(1.0, polar_express=True, ns_steps=10, layout="out_in")
        >>> opt = sw.Optimizer([experts], recipe)
        >>> opt.step([np.stack([np.eye(25), -50 * np.eye(25)])])
        >>> experts[:, 0, 0].round(6)
        array([-1.,  1.])

    Liu et al., "Muon is scalable for LLM training", 2025; Amsel et al., "The Polar Express", 2025;
    Li et al., "NorMuon: making Muon more efficient and scalable", 2025.
    """
    values = {**locals(), "decoupled_weight_decay": True}
    return Recipe(matched_muon_rule, values, "matched_muon")
