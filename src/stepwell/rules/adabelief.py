"""AdaBelief: Adam that divides by the gradient's deviation from its moving average."""

from stepwell.graph.ops import Term, sqrt
from stepwell.rules.hyperparams import BELOW_ONE, NON_NEGATIVE
from stepwell.rules.parts import average
from stepwell.rules.recipe import Recipe
from stepwell.rules.rule import rule


@rule(
    state=("exp_avg", "exp_avg_var"), limits={"betas": (BELOW_ONE, BELOW_ONE), "eps": NON_NEGATIVE}
)
def adabelief_rule(p: Term, g: Term, s: Term, t: Term, *, lr: Term, betas: Term, eps: Term) -> Term:
    b1, b2 = betas
    s.exp_avg = m = average(s.exp_avg, b1, g)
    s.exp_avg_var = v = average(s.exp_avg_var, b2, g - m, squared=True) + eps
    root = sqrt(1 - b2**t)
    return (lr * root / (1 - b1**t)) * m / (sqrt(v) + eps * root)


def adabelief(
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-16,
    weight_decay: float = 0.0,
    *,
    maximize: bool = False,
    decoupled_weight_decay: bool = True,
) -> Recipe:
    """AdaBelief, as in ``optax.adabelief``: Adam that divides by the gradient's standard deviation.

    ::

        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * (g - m)**2 + eps
        p = p - lr * (m / (1 - b1**t)) / (sqrt(v / (1 - b2**t)) + eps)

    Args:
        lr: The learning rate.
        betas: The coefficients b1 and b2 of the moving averages ``exp_avg`` (m) and ``exp_avg_var``
            (v).
        eps: Added to v in every step, and also to ``sqrt(v)``. To get about the effect of Adam's
            ``eps=1e-8``, use its square, ``1e-16``.
        weight_decay: Decoupled weight decay, as in :func:`adamw`.
        maximize: Maximize the objective instead of minimizing it.
        decoupled_weight_decay: If False, add ``weight_decay * p`` to the gradient instead.

    Example:
        >>> import numpy as np, stepwell as sw
        >>> w = np.ones(2)
        >>> sw.Optimizer([w], sw.adabelief(lr=0.09)).step([np.array([5.0, -20.0])])
        >>> w
        array([0.9, 1.1])

    Zhuang et al., "AdaBelief optimizer: adapting stepsizes by the belief in observed gradients",
    2020.
    """
    return Recipe(adabelief_rule, locals(), "adabelief")
