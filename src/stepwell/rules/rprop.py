"""Rprop: resilient backpropagation, which uses only the gradient's sign."""

import math

from stepwell.graph.ops import Term, clip, where
from stepwell.rules.hyperparams import AT_LEAST_ONE, FRACTION
from stepwell.rules.recipe import Recipe
from stepwell.rules.rule import rule
from stepwell.rules.slots import Slot

_SIZE = (0.0, math.inf)


@rule(
    state={"prev": Slot(), "step_size": Slot(init="lr")},
    limits={"etas": (FRACTION, AT_LEAST_ONE), "step_sizes": (_SIZE, _SIZE)},
)
def rprop_rule(
    p: Term, g: Term, s: Term, t: Term, *, lr: Term, etas: Term, step_sizes: Term
) -> Term:
    shrink, grow = etas
    agreement = g * s.prev
    factor = where(agreement > 0, grow, where(agreement < 0, shrink, 1))
    s.step_size = size = clip(s.step_size * factor, *step_sizes)
    s.prev = g = where(agreement < 0, 0, g)
    return where(g > 0, size, where(g < 0, -size, 0))  # As in torch, a NaN moves nothing.


def rprop(
    lr: float = 1e-2,
    etas: tuple[float, float] = (0.5, 1.2),
    step_sizes: tuple[float, float] = (1e-6, 50),
    *,
    maximize: bool = False,
) -> Recipe:
    """Resilient backpropagation, as in ``torch.optim.Rprop``. It suits full-batch gradients.

    ::

        size = clip(size * (grow if g * prev > 0 else shrink if g * prev < 0 else 1), *step_sizes)
        prev = 0 if g * prev < 0 else g
        p = p - size * sign(prev)

    Args:
        lr: The starting value of the state ``step_size`` (size). Changing ``lr`` after the first
            step has no effect.
        etas: The factors ``(shrink, grow)`` in the formula.
        step_sizes: The lower and upper limits on ``size``.
        maximize: Maximize the objective instead of minimizing it.

    Example:
        >>> import numpy as np, stepwell as sw
        >>> w = np.ones(2)
        >>> opt = sw.Optimizer([w], sw.rprop(lr=0.1))
        >>> for grad in ([5.0, -20.0], [3.0, 7.0]):
        ...     opt.step([np.array(grad)])
        >>> w
        array([0.78, 1.1 ])

    Riedmiller and Braun, "A direct adaptive method for faster backpropagation learning", 1993.
    """
    return Recipe(rprop_rule, locals(), "rprop")
