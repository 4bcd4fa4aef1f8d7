"""RAdam: rectified Adam."""

from stepwell.graph.ops import Term, sqrt, where
from stepwell.rules.hyperparams import BELOW_ONE, NON_NEGATIVE
from stepwell.rules.parts import average
from stepwell.rules.recipe import Recipe
from stepwell.rules.rule import rule


@rule(
    state=("exp_avg", "exp_avg_sq"), limits={"betas": (BELOW_ONE, BELOW_ONE), "eps": NON_NEGATIVE}
)
def radam_rule(p: Term, g: Term, s: Term, t: Term, *, lr: Term, betas: Term, eps: Term) -> Term:
    b1, b2 = betas
    s.exp_avg = m = average(s.exp_avg, b1, g)
    s.exp_avg_sq = v = average(s.exp_avg_sq, b2, g, squared=True)
    rho_inf = 2 / (1 - b2) - 1
    rho = rho_inf - 2 * t * b2**t / (1 - b2**t)
    adapts = rho > 5
    r2 = (rho - 4) * (rho - 2) * rho_inf / where(adapts, (rho_inf - 4) * (rho_inf - 2) * rho, 1)
    rate = lr / (1 - b1**t) * sqrt(where(adapts, r2 * (1 - b2**t), 1))
    return rate * m / where(adapts, sqrt(v) + eps, 1)


def radam(
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    decoupled_weight_decay: bool = False,
    *,
    maximize: bool = False,
) -> Recipe:
    """Rectified Adam, as in ``torch.optim.RAdam``: Adam with a warm-up that needs no tuning.

    ::

        rho = rho_inf - 2 * t * b2**t / (1 - b2**t),  rho_inf = 2 / (1 - b2) - 1
        r = sqrt((rho - 4) * (rho - 2) * rho_inf / ((rho_inf - 4) * (rho_inf - 2) * rho))
        p = p - lr * m / (1 - b1**t) * (r * sqrt(1 - b2**t) / (sqrt(v) + eps) if rho > 5 else 1)

    Args:
        lr: The learning rate. In the first steps, while ``rho <= 5``, the step is not divided by
            ``sqrt(v)``. Those steps are like SGD with momentum.
        betas: The coefficients b1 and b2 of the moving averages ``exp_avg`` (m) and ``exp_avg_sq``
            (v).
        eps: Added to ``sqrt(v)``, before bias correction.
        weight_decay: Adds ``weight_decay * p`` to the gradient.
        decoupled_weight_decay: If True, ``weight_decay`` works as in :func:`adamw`.
        maximize: Maximize the objective instead of minimizing it.

    Example:
        >>> import numpy as np, stepwell as sw
        >>> w = np.ones(2)
        >>> sw.Optimizer([w], sw.radam(lr=0.1)).step([np.array([1.0, -2.0])])
        >>> w
        array([0.9, 1.2])

    Liu et al., "On the variance of the adaptive learning rate and beyond", 2020.
    """
    return Recipe(radam_rule, locals(), "radam")
