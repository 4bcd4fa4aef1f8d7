"""CAME, which scales Adafactor's momentum by how well it predicts each step."""

from stepwell.graph.ops import Term
from stepwell.graph.reductions import mean
from stepwell.rules.hyperparams import FRACTION, NON_NEGATIVE, POSITIVE
from stepwell.rules.parts import average, factored_inverse_root, normalized_by_factors
from stepwell.rules.recipe import Recipe
from stepwell.rules.rule import rule
from stepwell.rules.slots import Slot

_ROW, _COLUMN = Slot(reduced=-1), Slot(reduced=-2)


@rule(
    state={
        "exp_avg": Slot(),
        "exp_avg_sq": Slot(),
        "exp_avg_sq_row": _ROW,
        "exp_avg_sq_col": _COLUMN,
        "exp_avg_res_row": _ROW,
        "exp_avg_res_col": _COLUMN,
    },
    limits={"betas": (FRACTION,) * 3, "eps": (NON_NEGATIVE,) * 2, "clip_threshold": POSITIVE},
)
def came_rule(
    p: Term, g: Term, s: Term, t: Term, *, lr: Term, eps: Term, clip_threshold: Term, betas: Term
) -> Term:
    b1, b2, b3 = betas
    u = normalized_by_factors(p, g, s, b2, eps[0], clip_threshold)
    s.exp_avg = m = average(s.exp_avg, b1, u)
    if p.ndim < 2:
        return lr * m
    miss = (u - m) * (u - m)
    s.exp_avg_res_row = r = average(s.exp_avg_res_row, b3, mean(miss, axis=-1) + eps[1])
    s.exp_avg_res_col = c = average(s.exp_avg_res_col, b3, mean(miss, axis=-2) + eps[1])
    return lr * m * factored_inverse_root(r, c)


def came(
    lr: float = 2e-4,
    eps: tuple[float, float] = (1e-30, 1e-16),
    clip_threshold: float = 1.0,
    betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
    weight_decay: float = 0.0,
    *,
    maximize: bool = False,
) -> Recipe:
    """CAME, as in ``came_pytorch``: a variant of Adafactor that has momentum.

    ::

        u = g / sqrt(factored(g**2 + eps1, b2))
        u = u / max(1, rms(u) / clip_threshold)
        m = b1 * m + (1 - b1) * u
        p = (1 - lr * weight_decay) * p - lr * m / sqrt(factored((u - m)**2 + eps2, b3))

    ``factored(x, b)`` is a moving average of x with the coefficient b. As in Adafactor, it is
    approximated from one number for each row and one for each column. For a 1-D parameter, the
    average of ``g**2`` has one number for each element, and the step is ``lr * m``.

    Args:
        lr: The learning rate.
        eps: ``(eps1, eps2)`` in the formula. Both prevent a division by zero.
        clip_threshold: u is scaled down if ``rms(u)`` is above this value.
        betas: The coefficients b1, b2 and b3 of the three moving averages in the formula.
        weight_decay: Decoupled weight decay, as in :func:`adamw`.
        maximize: Maximize the objective instead of minimizing it.

    Example:
        >>> import numpy as np, stepwell as sw
        >>> w = np.ones(2)
        >>> sw.Optimizer([w], sw.came(lr=0.1)).step([np.array([5.0, -20.0])])
        >>> w
        array([0.99, 1.01])

    Luo et al., "CAME: confidence-guided adaptive memory efficient optimization", 2023.
    """
    return Recipe(came_rule, {**locals(), "decoupled_weight_decay": True}, "came")
