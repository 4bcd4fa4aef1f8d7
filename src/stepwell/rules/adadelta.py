"""Adadelta, which scales each step by the ratio of past steps to past gradients."""

from stepwell.graph.ops import Term, sqrt
from stepwell.rules.hyperparams import FRACTION, NON_NEGATIVE
from stepwell.rules.parts import average
from stepwell.rules.recipe import Recipe
from stepwell.rules.rule import rule


@rule(state=("square_avg", "acc_delta"), limits={"rho": FRACTION, "eps": NON_NEGATIVE})
def adadelta_rule(p: Term, g: Term, s: Term, t: Term, *, lr: Term, rho: Term, eps: Term) -> Term:
    s.square_avg = v = average(s.square_avg, rho, g, squared=True)
    d = sqrt((s.acc_delta + eps) / (v + eps)) * g
    s.acc_delta = average(s.acc_delta, rho, d, squared=True)
    return lr * d


def adadelta(
    lr: float = 1.0,
    rho: float = 0.9,
    eps: float = 1e-6,
    weight_decay: float = 0.0,
    *,
    maximize: bool = False,
) -> Recipe:
    """Adadelta, as in ``torch.optim.Adadelta``.

    ::

        v = rho * v + (1 - rho) * g**2
        d = sqrt((u + eps) / (v + eps)) * g
        u = rho * u + (1 - rho) * d**2
        p = p - lr * d

    Args:
        lr: The learning rate. Adadelta adapts the step size itself, so the usual value is 1.
        rho: The coefficient of the moving averages ``square_avg`` (v) and ``acc_delta`` (u).
        eps: Added to both u and v under the square root. A larger value makes the first steps
            larger.
        weight_decay: Adds ``weight_decay * p`` to the gradient.
        maximize: Maximize the objective instead of minimizing it.

    Example:
        >>> import numpy as np, stepwell as sw
        >>> w = np.ones(2)
        >>> sw.Optimizer([w], sw.adadelta(eps=1e-3)).step([np.array([500.0, -2000.0])])
        >>> w.round(6)
        array([0.9, 1.1])

    Zeiler, "ADADELTA: an adaptive learning rate method", 2012.
    """
    return Recipe(adadelta_rule, locals(), "adadelta")
