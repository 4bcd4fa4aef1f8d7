"""Averaged stochastic gradient descent."""

import math

from stepwell.graph.ops import Term, maximum, where
from stepwell.rules.hyperparams import NON_NEGATIVE
from stepwell.rules.modifiers import Assign
from stepwell.rules.recipe import Recipe
from stepwell.rules.rule import rule
from stepwell.rules.slots import Slot


@rule(
    state={"eta": Slot("lr", "tensor"), "mu": Slot(1.0, "tensor"), "ax": Slot(from_weight=True)},
    limits={"lambd": NON_NEGATIVE, "alpha": NON_NEGATIVE, "t0": (-math.inf, math.inf)},
)
def asgd_rule(
    p: Term, g: Term, s: Term, t: Term, *, lr: Term, lambd: Term, alpha: Term, t0: Term
) -> Assign:
    p = p * (1 - lambd * s.eta) - s.eta * g
    s.ax = where(s.mu == 1, p, s.ax + s.mu * (p - s.ax))
    s.eta = lr / (1 + lambd * lr * t) ** alpha
    s.mu = 1 / maximum(t - t0, 1)
    return Assign(p)


def asgd(
    lr: float = 1e-2,
    lambd: float = 1e-4,
    alpha: float = 0.75,
    t0: float = 1e6,
    weight_decay: float = 0.0,
    *,
    maximize: bool = False,
) -> Recipe:
    """Averaged SGD, as in ``torch.optim.ASGD``. The state ``ax`` holds an average of the weights.

    ::

        p = (1 - lambd * eta) * p - eta * g
        ax = ax + mu * (p - ax)
        eta = lr / (1 + lambd * lr * t) ** alpha
        mu = 1 / max(t - t0, 1)

    Args:
        lr: The starting value of the learning rate ``eta``. If you change ``lr``, the change takes
            effect one step late, as in torch.
        lambd: Shrinks the weights, and also lowers ``eta`` over time.
        alpha: The exponent in the formula for ``eta``.
        t0: The step count after which averaging starts. Until then, ``ax`` is a copy of the
            weights.
        weight_decay: Adds ``weight_decay * p`` to the gradient.
        maximize: Maximize the objective instead of minimizing it.

    Example:
        >>> import numpy as np, stepwell as sw
        >>> w = np.ones(2)
        >>> opt = sw.Optimizer([w], sw.asgd(lr=0.1, lambd=0, t0=0))
        >>> for _ in range(3):
        ...     opt.step([np.array([1.0, -2.0])])
        >>> w, opt.state[0]["ax"]
        (array([0.7, 1.6]), array([0.75, 1.5 ]))

    Polyak and Juditsky, "Acceleration of stochastic approximation by averaging", 1992.
    """
    return Recipe(asgd_rule, locals(), "asgd")
