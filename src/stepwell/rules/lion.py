"""Lion, which steps by the sign of the momentum."""

from stepwell.graph.ops import Term, sign
from stepwell.rules.hyperparams import BELOW_ONE
from stepwell.rules.parts import average
from stepwell.rules.recipe import Recipe
from stepwell.rules.rule import rule


@rule(state="exp_avg", limits={"betas": (BELOW_ONE, BELOW_ONE)})
def lion_rule(p: Term, g: Term, s: Term, t: Term, *, lr: Term, betas: Term) -> Term:
    b1, b2 = betas
    c = average(s.exp_avg, b1, g)
    s.exp_avg = average(s.exp_avg, b2, g)
    return lr * sign(c)


def lion(
    lr: float = 1e-4,
    betas: tuple[float, float] = (0.9, 0.99),
    weight_decay: float = 0.0,
    *,
    maximize: bool = False,
) -> Recipe:
    """Lion, which updates each weight by the sign of its momentum. Its state is half of Adam's.

    ::

        p = (1 - lr * weight_decay) * p - lr * sign(b1 * m + (1 - b1) * g)
        m = b2 * m + (1 - b2) * g

    Args:
        lr: The learning rate. Apart from weight decay, each step changes a weight by this amount.
            Use a value 3 to 10 times smaller than for AdamW.
        betas: b1 mixes the momentum with the gradient inside ``sign``. b2 is the coefficient of the
            moving average ``exp_avg`` (m).
        weight_decay: Decoupled weight decay. If your ``lr`` is 10 times smaller than for AdamW,
            make ``weight_decay`` 10 times larger.
        maximize: Maximize the objective instead of minimizing it.

    Example:
        >>> import numpy as np, stepwell as sw
        >>> w = np.ones(2)
        >>> sw.Optimizer([w], sw.lion(lr=0.1)).step([np.array([5.0, -20.0])])
        >>> w
        array([0.9, 1.1])

    Chen et al., "Symbolic discovery of optimization algorithms", 2023.
    """
    return Recipe(lion_rule, {**locals(), "decoupled_weight_decay": True}, "lion")
