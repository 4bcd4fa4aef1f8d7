"""SOAP: Adam, in the eigenbases of Shampoo's preconditioner."""

from functools import partial
from typing import Literal

from stepwell.graph.calls import call
from stepwell.graph.ops import Term, sqrt, where
from stepwell.graph.reductions import mean
from stepwell.rules.eigenbases import Axes, eigenbases, refreshed, rotated, with_products
from stepwell.rules.hyperparams import BELOW_ONE, FRACTION, NON_NEGATIVE, STEPS
from stepwell.rules.parts import average
from stepwell.rules.recipe import Recipe
from stepwell.rules.rule import rule
from stepwell.rules.slots import Slot

MOST_AXES = 8


def _square(
    axis: int,
    shape: tuple[int, ...],
    *,
    max_precondition_dim: int,
    merge_dims: bool,
    data_format: str,
) -> tuple[int, int]:
    """Return the shape of the Gram matrix and of the eigenbasis for one axis of a parameter."""
    axes = Axes(max_precondition_dim, merge_dims, data_format == "channels_last")
    return (axes.side(shape, axis),) * 2


_MATRICES = [Slot(shape=partial(_square, axis)) for axis in range(MOST_AXES)]


def _read(s: Term, name: str, count: int) -> list[Term]:
    """Read a matrix for each of ``count`` axes from the state, such as ``s.Q0`` and ``s.Q1``."""
    if count > MOST_AXES:
        raise ValueError(
            f"SOAP takes at most {MOST_AXES} axes, got {count}; give this parameter to another "
            "optimizer, such as AdamW"
        )
    return [getattr(s, f"{name}{axis}") for axis in range(count)]


def _write(s: Term, **matrices: Term) -> None:
    """Store a matrix for each axis in the state: ``Q=[a, b]`` sets ``s.Q0`` and ``s.Q1``."""
    for name, values in matrices.items():
        for axis, value in enumerate(values):
            setattr(s, f"{name}{axis}", value)


def _rotated(x: Term, axes: Axes, bases: list[Term], *, back: bool = False) -> Term:
    return call(rotated, x, axes, back, *bases, copy=False) if bases else x


@rule(
    state={
        **dict.fromkeys(("exp_avg", "exp_avg_rotated", "exp_avg_sq"), Slot()),
        **{f"{name}{axis}": slot for name in ("GG", "Q") for axis, slot in enumerate(_MATRICES)},
    },
    limits={
        "betas": (BELOW_ONE, BELOW_ONE),
        "shampoo_beta": FRACTION,
        **dict.fromkeys(("weight_decay", "eps"), NON_NEGATIVE),
        **dict.fromkeys(("precondition_frequency", "max_precondition_dim"), STEPS),
        "data_format": frozenset({"channels_first", "channels_last"}),
    },
    switches={"weight_decay": 0},
)
def soap_rule(
    p: Term,
    g: Term,
    s: Term,
    t: Term,
    *,
    lr: Term,
    betas: Term,
    shampoo_beta: Term = None,
    weight_decay: Term,
    precondition_frequency: Term,
    max_precondition_dim: int,
    merge_dims: bool = False,
    precondition_1d: bool = False,
    correct_bias: bool = True,
    normalize_gradient: bool = False,
    data_format: str,
    eps: Term,
) -> Term:
    axes = Axes(max_precondition_dim, merge_dims, data_format == "channels_last")
    count = p.ndim if p.ndim > 1 or precondition_1d else 0
    grams, bases, n = _read(s, "GG", count), _read(s, "Q", count), t - 1
    b1, b2 = (where(n == 0, 1, beta) for beta in betas)  # The first step only finds the bases.
    coordinates = _rotated(g, axes, bases)
    s.exp_avg = r = m = average(s.exp_avg, b1, g)
    # Keeping m in rotated form saves one rotation in three while the bases do not change.
    if count:
        r = average(s.exp_avg_rotated, b1, coordinates)
    s.exp_avg_sq = v = average(s.exp_avg_sq, b2, coordinates, squared=True)
    u = _rotated(r / (sqrt(v) + eps), axes, bases, back=True)
    if normalize_gradient:
        u = u * (1 / (sqrt(mean(u * u)) + eps))
    if count:
        beta = betas[1] if shampoo_beta is None else shampoo_beta
        grams = call(with_products, g, axes, beta, *grams, like=grams, copy=False)
        bases = call(eigenbases, *grams, when=n == 0, otherwise=bases, copy=False)
        due, old = (n > 0) & (n % precondition_frequency == 0), (v, *grams, *bases)
        s.exp_avg_sq, *matrices = call(refreshed, axes, *old, when=due, otherwise=old, copy=False)
        moved = call(rotated, m, axes, False, *matrices[count:], when=due, otherwise=r, copy=False)
        s.exp_avg_rotated = moved
        _write(s, GG=matrices[:count], Q=matrices[count:])
    rate = lr * sqrt(1 - b2**n) / (1 - b1**n) if correct_bias else lr
    share = 0 if weight_decay is None else (n > 0) * lr * weight_decay
    step = where(n == 0, 0.0, (rate * (1 - share)) * u)
    return step if weight_decay is None else step + share * p


def soap(
    lr: float = 3e-3,
    betas: tuple[float, float] = (0.95, 0.95),
    shampoo_beta: float | None = None,
    weight_decay: float = 0.01,
    precondition_frequency: int = 10,
    max_precondition_dim: int = 10000,
    merge_dims: bool = False,
    precondition_1d: bool = False,
    correct_bias: bool = True,
    normalize_gradient: bool = False,
    data_format: Literal["channels_first", "channels_last"] = "channels_first",
    eps: float = 1e-8,
    maximize: bool = False,
) -> Recipe:
    """SOAP, as in ``pytorch-optimizer``: Adam on rotated gradients. For a 2-D parameter:

    ::

        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * (Q0.T @ g @ Q1)**2
        p = p - lr * Q0 @ ((Q0.T @ m @ Q1) / (sqrt(v) + eps)) @ Q1.T
        GG0, GG1 = moving averages of g @ g.T and g.T @ g
        Q0, Q1 = approximate eigenvectors of GG0 and GG1

    Each rotated axis of the parameter has one GG matrix and one Q matrix. For an axis of length n,
    these take ``2 * n**2`` numbers of state. The first step only computes these matrices, and does
    not change the weights.

    Args:
        lr: The learning rate.
        betas: The coefficients b1 and b2 of the moving averages ``exp_avg`` (m) and ``exp_avg_sq``
            (v).
        shampoo_beta: The coefficient of the moving averages GG0 and GG1. ``None`` means b2.
        weight_decay: Decoupled weight decay, applied after the step.
        precondition_frequency: The Q matrices are updated once in this number of steps.
        max_precondition_dim: An axis that is longer than this is not rotated, and has no GG or Q
            matrix. Keep this value below the vocabulary size. Otherwise an embedding table gets two
            matrices of shape (vocabulary, vocabulary).
        merge_dims: If True, merge neighboring axes into one while the product of their lengths is
            at most ``max_precondition_dim``. For example, with a limit of 100, the shape (64, 32,
            3, 3) is treated as (64, 96, 3).
        precondition_1d: If True, rotate the gradients of 1-D parameters too.
        correct_bias: Apply Adam's bias correction.
        normalize_gradient: If True, scale each tensor's step to a root mean square of 1, before
            multiplying by the learning rate.
        data_format: Matters only for 4-D parameters with ``merge_dims=True``. With
            ``"channels_last"``, the last axis is moved to the second position before the axes are
            merged.
        eps: Added to the square root in the denominator.
        maximize: Maximize the objective instead of minimizing it.

    Example:
        >>> import numpy as np, stepwell as sw
        >>> w = np.zeros((2, 2))
        >>> opt = sw.Optimizer([w], sw.soap(lr=0.1, weight_decay=0))
        >>> for _ in range(2):
        ...     opt.step([np.diag([5.0, -20.0])])
        >>> w.round(6) + 0
        array([[-0.1,  0. ],
               [ 0. ,  0.1]])

    Vyas et al., "SOAP: improving and stabilizing Shampoo using Adam", 2024.
    """
    return Recipe(soap_rule, locals(), "soap")
