"""MARS: AdamW or Lion on a variance-reduced gradient."""

from typing import Literal

from stepwell.graph.ops import Term, maximum, sign
from stepwell.graph.reductions import norm
from stepwell.rules.adam import adam_rule
from stepwell.rules.hyperparams import BELOW_ONE, NON_NEGATIVE
from stepwell.rules.parts import average
from stepwell.rules.recipe import Recipe
from stepwell.rules.rule import rule


@rule(
    state=("exp_avg", "exp_avg_sq", "last_grad"),
    limits={
        **dict.fromkeys(("betas", "betas_1d"), (BELOW_ONE, BELOW_ONE)),
        **dict.fromkeys(("eps", "weight_decay", "gamma", "lr_1d_factor"), NON_NEGATIVE),
        "mars_type": frozenset({"adamw", "lion"}),
    },
    switches={"weight_decay": 0},
)
def mars_rule(
    p: Term,
    g: Term,
    s: Term,
    t: Term,
    *,
    lr: Term,
    betas: Term,
    eps: Term,
    weight_decay: Term,
    gamma: Term,
    mars_type: str,
    optimize_1d: bool = False,
    lr_1d_factor: Term,
    betas_1d: Term = None,
) -> Term:
    if not optimize_1d and p.ndim < 2:
        lr, betas, mars_type = lr * lr_1d_factor, betas_1d or betas, "adamw"
    else:
        c = g + ((t > 1) * gamma * betas[0] / (1 - betas[0])) * (g - s.last_grad)
        g, s.last_grad = c * (1 / maximum(norm(c), 1)), g
    if mars_type == "adamw":
        step = adam_rule(p, g, s, t, lr=lr, betas=betas, eps=eps)
    else:
        s.exp_avg = average(s.exp_avg, betas[0], g)
        step = lr * sign(s.exp_avg)
    return step if weight_decay is None else step + (lr * weight_decay) * p


def mars(
    lr: float = 3e-3,
    betas: tuple[float, float] = (0.9, 0.99),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    gamma: float = 0.025,
    mars_type: Literal["adamw", "lion"] = "adamw",
    optimize_1d: bool = False,
    lr_1d_factor: float = 1.0,
    betas_1d: tuple[float, float] | None = None,
    *,
    maximize: bool = False,
) -> Recipe:
    """MARS, as in timm: AdamW or Lion, on a gradient with less variance.

    ::

        c = g + gamma * b1 / (1 - b1) * (g - previous g)
        p = adamw's new weight for the gradient c / max(norm(c), 1)

    Args:
        lr: The learning rate.
        betas: The coefficients b1 and b2 of the moving averages ``exp_avg`` and ``exp_avg_sq``.
        eps: The ``eps`` of AdamW.
        weight_decay: Decoupled weight decay, as in :func:`adamw`.
        gamma: Scales the term ``g - previous g`` in c. At 0, c is the plain gradient.
        mars_type: With ``"adamw"``, the step is AdamW's. With ``"lion"``, the step is
            ``lr * sign(exp_avg)``.
        optimize_1d: If True, 1-D parameters use MARS too. If False, they use plain AdamW.
        lr_1d_factor: Multiplies ``lr`` for the parameters that use plain AdamW.
        betas_1d: The ``betas`` of the parameters that use plain AdamW. ``None`` means ``betas``.
        maximize: Maximize the objective instead of minimizing it.

    Example:
        >>> import numpy as np, stepwell as sw
        >>> w = np.ones((1, 2))
        >>> sw.Optimizer([w], sw.mars(lr=0.1)).step([np.array([[5.0, -20.0]])])
        >>> w.round(6)
        array([[0.9, 1.1]])

    Yuan et al., "MARS: unleashing the power of variance reduction for training large models", 2024.
    """
    return Recipe(mars_rule, locals(), "mars")
