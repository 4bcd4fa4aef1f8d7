"""Adan: adaptive Nesterov momentum."""

from stepwell.graph.ops import Term, sqrt, where
from stepwell.rules.hyperparams import BELOW_ONE, NON_NEGATIVE
from stepwell.rules.parts import average
from stepwell.rules.recipe import Recipe
from stepwell.rules.rule import rule


@rule(
    state=("exp_avg", "exp_avg_sq", "exp_avg_diff", "neg_pre_grad"),
    limits={"betas": (BELOW_ONE,) * 3, "eps": NON_NEGATIVE, "weight_decay": NON_NEGATIVE},
    switches={"weight_decay": 0},
)
def adan_rule(
    p: Term,
    g: Term,
    s: Term,
    t: Term,
    *,
    lr: Term,
    betas: Term,
    eps: Term,
    weight_decay: Term,
    no_prox: bool = False,
) -> Term:
    (b1, b2, b3), change = betas, where(t == 1, 0.0, g + s.neg_pre_grad)
    s.neg_pre_grad = -g
    s.exp_avg = m = average(s.exp_avg, b1, g)
    s.exp_avg_diff = d = average(s.exp_avg_diff, b2, change)
    s.exp_avg_sq = v = average(s.exp_avg_sq, b3, g + b2 * change, squared=True)
    rate = lr if weight_decay is None or no_prox else lr / (1 + lr * weight_decay)
    root = sqrt(1 - b3**t)
    u = (rate * root / (1 - b1**t)) * m + (rate * root * b2 / (1 - b2**t)) * d
    step = u / (sqrt(v) + eps * root)
    return step if weight_decay is None else step + (rate * weight_decay) * p


def adan(
    lr: float = 1e-3,
    betas: tuple[float, float, float] = (0.98, 0.92, 0.99),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    no_prox: bool = False,
    *,
    maximize: bool = False,
) -> Recipe:
    """Adan, as in timm: Adam with a Nesterov term from the change between gradients.

    ::

        c = g - previous g
        m, d, v = bias-corrected moving averages of g, c and (g + b2 * c)**2
        p = (p - lr * (m + b2 * d) / (sqrt(v) + eps)) / (1 + lr * weight_decay)

    Args:
        lr: The learning rate. It can be several times as large as AdamW's.
        betas: The coefficients b1, b2 and b3 of the moving averages ``exp_avg`` (m),
            ``exp_avg_diff`` (d) and ``exp_avg_sq`` (v).
        eps: Added to ``sqrt(v)``, after bias correction.
        weight_decay: Decoupled weight decay. See ``no_prox``.
        no_prox: If False, divide the weights by ``1 + lr * weight_decay`` after the step, as in the
            formula. If True, multiply them by ``1 - lr * weight_decay`` before the step, as
            :func:`adamw` does.
        maximize: Maximize the objective instead of minimizing it.

    Example:
        >>> import numpy as np, stepwell as sw
        >>> w = np.ones(2)
        >>> sw.Optimizer([w], sw.adan(lr=0.1)).step([np.array([5.0, -20.0])])
        >>> w
        array([0.9, 1.1])

    Xie et al., "Adan: adaptive Nesterov momentum algorithm for faster optimizing deep models",
    2022.
    """
    return Recipe(adan_rule, locals(), "adan")
