"""Adamax: Adam with a decaying maximum in place of the second moment."""

from stepwell.graph.ops import Term, abs, maximum
from stepwell.rules.hyperparams import BELOW_ONE, NON_NEGATIVE
from stepwell.rules.parts import average
from stepwell.rules.recipe import Recipe
from stepwell.rules.rule import rule


@rule(state=("exp_avg", "exp_inf"), limits={"betas": (BELOW_ONE, BELOW_ONE), "eps": NON_NEGATIVE})
def adamax_rule(p: Term, g: Term, s: Term, t: Term, *, lr: Term, betas: Term, eps: Term) -> Term:
    b1, b2 = betas
    s.exp_avg = m = average(s.exp_avg, b1, g)
    s.exp_inf = u = maximum(b2 * s.exp_inf, abs(g) + eps)
    return (lr / (1 - b1**t)) * m / u


def adamax(
    lr: float = 2e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    *,
    maximize: bool = False,
) -> Recipe:
    """Adam with a decaying maximum in place of the mean square, as in ``torch.optim.Adamax``.

    ::

        m = b1 * m + (1 - b1) * g
        u = max(b2 * u, abs(g) + eps)
        p = p - lr * (m / (1 - b1**t)) / u

    Args:
        lr: The learning rate.
        betas: b1 is the coefficient of the moving average ``exp_avg`` (m). b2 multiplies the
            running maximum ``exp_inf`` (u) in each step.
        eps: Added to ``abs(g)``.
        weight_decay: Adds ``weight_decay * p`` to the gradient.
        maximize: Maximize the objective instead of minimizing it.

    Example:
        >>> import numpy as np, stepwell as sw
        >>> w = np.ones(2)
        >>> sw.Optimizer([w], sw.adamax(lr=0.1)).step([np.array([5.0, -20.0])])
        >>> w
        array([0.9, 1.1])

    Kingma and Ba, "Adam: a method for stochastic optimization", 2015.
    """
    return Recipe(adamax_rule, locals(), "adamax")
