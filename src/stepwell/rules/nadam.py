"""NAdam: Adam with Nesterov momentum."""

import operator

from stepwell.graph.ops import Term, sqrt
from stepwell.rules.hyperparams import BELOW_ONE, NON_NEGATIVE
from stepwell.rules.parts import average, single
from stepwell.rules.recipe import Recipe
from stepwell.rules.rule import rule, variant
from stepwell.rules.slots import Slot


@rule(
    state={"mu_product": Slot(1.0, "tensor"), "exp_avg": Slot(), "exp_avg_sq": Slot()},
    limits={"betas": (BELOW_ONE, BELOW_ONE), "eps": NON_NEGATIVE, "momentum_decay": NON_NEGATIVE},
)
def nadam_rule(
    p: Term, g: Term, s: Term, t: Term, *, lr: Term, betas: Term, eps: Term, momentum_decay: Term
) -> Term:
    return _nadam(g, s, t, operator.mul, lr, betas, eps, momentum_decay)


@variant(nadam_rule)
def nadam_single_product(p: Term, g: Term, s: Term, t: Term, **rest: Term) -> Term:
    """NAdam with ``mu_product`` rounded to float32, as torch keeps it even for float64 weights."""
    return _nadam(g, s, t, lambda product, mu: single(product * single(mu)), **rest)


def _nadam(
    g: Term,
    s: Term,
    t: Term,
    multiply: Term,
    lr: Term,
    betas: Term,
    eps: Term,
    momentum_decay: Term,
) -> Term:
    b1, b2 = betas
    mu, mu_next = (b1 * (1 - 0.5 * 0.96 ** (k * momentum_decay)) for k in (t, t + 1))
    s.mu_product = product = multiply(s.mu_product, mu)
    s.exp_avg = m = average(s.exp_avg, b1, g)
    s.exp_avg_sq = v = average(s.exp_avg_sq, b2, g, squared=True)
    ahead = (1 - mu) / (1 - product) * g + mu_next / (1 - product * mu_next) * m
    root = sqrt(1 - b2**t)
    return (lr * root) * ahead / (sqrt(v) + eps * root)


def nadam(
    lr: float = 2e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    momentum_decay: float = 4e-3,
    decoupled_weight_decay: bool = False,
    *,
    maximize: bool = False,
) -> Recipe:
    """Adam with Nesterov momentum that warms up, as in ``torch.optim.NAdam``.

    ::

        mu(t) = b1 * (1 - 0.96 ** (t * momentum_decay) / 2)
        P(t) = mu(1) * ... * mu(t)
        ahead = (1 - mu(t)) * g / (1 - P(t)) + mu(t + 1) * m / (1 - P(t + 1))
        p = p - lr * ahead / (sqrt(v / (1 - b2**t)) + eps)

    Args:
        lr: The learning rate.
        betas: The coefficients b1 and b2 of the moving averages ``exp_avg`` (m) and ``exp_avg_sq``
            (v).
        eps: Added to ``sqrt(v)``, after bias correction.
        weight_decay: Adds ``weight_decay * p`` to the gradient.
        momentum_decay: Sets how fast mu rises from ``b1 / 2`` toward b1. A larger value is faster.
        decoupled_weight_decay: If True, ``weight_decay`` works as in :func:`adamw`.
        maximize: Maximize the objective instead of minimizing it.

    Example:
        >>> import numpy as np, stepwell as sw
        >>> w = np.ones(2)
        >>> sw.Optimizer([w], sw.nadam(lr=0.1)).step([np.array([5.0, -20.0])])
        >>> w.round(3)
        array([0.894, 1.106])

    Dozat, "Incorporating Nesterov momentum into Adam", 2016.
    """
    return Recipe(nadam_rule, locals(), "nadam")
