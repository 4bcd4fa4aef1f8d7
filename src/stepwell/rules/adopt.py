"""ADOPT: Adam that normalizes each gradient by the second moment of the earlier ones."""

from stepwell.graph.ops import Term, clip, maximum, sqrt, where
from stepwell.rules.hyperparams import BELOW_ONE, NON_NEGATIVE, POSITIVE
from stepwell.rules.parts import average
from stepwell.rules.recipe import Recipe
from stepwell.rules.rule import rule


@rule(
    state=("exp_avg", "exp_avg_sq"),
    limits={
        "betas": (BELOW_ONE,) * 2,
        "eps": POSITIVE,
        **dict.fromkeys(("clip_exp", "weight_decay"), NON_NEGATIVE),
    },
    switches={"weight_decay": 0},
)
def adopt_rule(
    p: Term,
    g: Term,
    s: Term,
    t: Term,
    *,
    lr: Term,
    betas: Term,
    eps: Term,
    clip_exp: Term = None,
    weight_decay: Term,
    decoupled_weight_decay: bool = False,
) -> Term:
    if weight_decay is not None and not decoupled_weight_decay:
        g, weight_decay = g + weight_decay * p, None
    u = g / maximum(sqrt(s.exp_avg_sq), eps)
    u = u if clip_exp is None else clip(u, -((t - 1) ** clip_exp), (t - 1) ** clip_exp)
    s.exp_avg = m = average(s.exp_avg, where(t == 1, 1, betas[0]), u)
    s.exp_avg_sq = average(s.exp_avg_sq, where(t == 1, 0, betas[1]), g, squared=True)
    return lr * m if weight_decay is None else lr * m + ((t > 1) * lr * weight_decay) * p


def adopt(
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.9999),
    eps: float = 1e-6,
    clip_exp: float | None = 0.333,
    weight_decay: float = 0.0,
    *,
    decoupled_weight_decay: bool = False,
    maximize: bool = False,
) -> Recipe:
    """ADOPT, as in timm: Adam that divides each gradient by the size of the earlier gradients.

    ::

        m = b1 * m + (1 - b1) * clip(g / max(sqrt(v), eps), (t - 1)**clip_exp)
        p = p - lr * m
        v = b2 * v + (1 - b2) * g**2

    The first step only sets v to ``g**2``.

    Args:
        lr: The learning rate.
        betas: The coefficients b1 and b2 of the moving averages ``exp_avg`` (m) and ``exp_avg_sq``
            (v).
        eps: The lower limit on ``sqrt(v)``.
        clip_exp: Each element of ``g / sqrt(v)`` is clipped to a magnitude of
            ``(t - 1)**clip_exp``. ``None`` turns this clipping off.
        weight_decay: Adds ``weight_decay * p`` to the gradient.
        decoupled_weight_decay: If True, ``weight_decay`` works as in :func:`adamw`.
        maximize: Maximize the objective instead of minimizing it.

    Example:
        >>> import numpy as np, stepwell as sw
        >>> w = np.ones(2)
        >>> opt = sw.Optimizer([w], sw.adopt(lr=1.0))
        >>> for _ in range(2):
        ...     opt.step([np.array([5.0, -20.0])])
        >>> w
        array([0.9, 1.1])

    Taniguchi et al., "ADOPT: modified Adam can converge with any b2 with the optimal rate", 2024.
    """
    return Recipe(adopt_rule, locals(), "adopt")
