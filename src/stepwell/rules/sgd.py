"""Stochastic gradient descent, with the variants of momentum that frameworks use."""

from stepwell.graph.ops import Term, is_new, where
from stepwell.rules.hyperparams import NON_NEGATIVE
from stepwell.rules.modifiers import Assign
from stepwell.rules.parts import heavy_ball
from stepwell.rules.recipe import Recipe
from stepwell.rules.rule import rule, variant

_LIMITS = {"momentum": NON_NEGATIVE}


@rule(state="momentum_buffer", limits=_LIMITS, switches={"momentum": 0, "dampening": 0})
def sgd_rule(
    p: Term,
    g: Term,
    s: Term,
    t: Term,
    *,
    lr: Term,
    momentum: Term,
    dampening: Term = None,
    nesterov: bool = False,
) -> Term:
    share = g
    if momentum is not None and dampening is not None:  # The first buffer is the whole gradient.
        share = where(is_new(s.momentum_buffer, t), 1, 1 - dampening) * g
    return lr * heavy_ball(s, g, momentum, nesterov=nesterov, share=share)


@variant(sgd_rule)
def sgd_first_replaces(p: Term, g: Term, s: Term, t: Term, **rest: Term) -> Term:
    """SGD in which the step that creates the momentum buffer overwrites it, rather than adding.

    The replacement for ``torch.optim.SGD`` runs this rule. The difference shows only if a parameter
    is listed twice in the optimizer, and so is updated twice in a step: in the first step, the
    second update then discards what the first has put in the buffer.
    """
    if rest["momentum"] is not None:
        s.momentum_buffer = where(is_new(s.momentum_buffer, t), 0, s.momentum_buffer)
    return sgd_rule(p, g, s, t, **rest)


@rule(state="momentum_buffer", limits=_LIMITS, switches={"momentum": 0})
def sgd_velocity(
    p: Term, g: Term, s: Term, t: Term, *, lr: Term, momentum: Term, nesterov: bool = False
) -> Term:
    """SGD with momentum whose buffer holds the weight's change, learning rate included.

    A new learning rate therefore affects only new gradients.
    """
    return -heavy_ball(s, -lr * g, momentum, nesterov=nesterov)


@rule(state="momentum_buffer", limits=_LIMITS)
def sgd_momentum_squared(p: Term, g: Term, s: Term, t: Term, *, lr: Term, momentum: Term) -> Term:
    """SGD with the form of Nesterov momentum that Chainer's ``NesterovAG`` uses.

    ::

        v = momentum * v - lr * g
        p = p + momentum**2 * v - (1 + momentum) * lr * g

    This is Bengio's formula, except that the second line reads the new velocity v, not the old.
    """
    v = -sgd_velocity(p, g, s, t, lr=lr, momentum=momentum)
    return Assign(p + momentum * momentum * v - (1 + momentum) * lr * g)


def sgd(
    lr: float = 1e-3,
    momentum: float = 0.0,
    dampening: float = 0.0,
    weight_decay: float = 0.0,
    nesterov: bool = False,
    *,
    maximize: bool = False,
) -> Recipe:
    """Gradient descent with optional momentum, as in ``torch.optim.SGD``.

    ::

        b = momentum * b + (1 - dampening) * g      # In the first step, b = g.
        p = p - lr * (g + momentum * b if nesterov else b)

    Args:
        lr: The learning rate.
        momentum: The momentum factor. 0 turns momentum off. The state ``momentum_buffer`` holds b.
        dampening: Each gradient is multiplied by ``1 - dampening`` before it is added to b.
        weight_decay: Adds ``weight_decay * p`` to the gradient.
        nesterov: Use Nesterov momentum.
        maximize: Maximize the objective instead of minimizing it.

    Example:
        >>> import numpy as np, stepwell as sw
        >>> w = np.ones(2)
        >>> sw.Optimizer([w], sw.sgd(lr=0.1, momentum=0.9)).step([np.array([1.0, -2.0])])
        >>> w
        array([0.9, 1.2])

    Sutskever et al., "On the importance of initialization and momentum in deep learning", 2013.
    """
    recipe = Recipe(sgd_rule, locals(), "sgd")
    values = recipe.hyperparams
    if values["nesterov"] and (not values["momentum"] or values["dampening"]):
        raise ValueError("sgd: nesterov needs a momentum and zero dampening")
    return recipe
