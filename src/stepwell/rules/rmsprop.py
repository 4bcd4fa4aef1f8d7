"""RMSprop, with the variants that other frameworks use."""

from stepwell.graph.ops import Term, maximum
from stepwell.rules.hyperparams import FRACTION, NON_NEGATIVE
from stepwell.rules.parts import average, heavy_ball, root
from stepwell.rules.recipe import Recipe
from stepwell.rules.rule import rule, variant

_rmsprop = rule(
    state=("square_avg", "momentum_buffer", "grad_avg"),
    limits={"alpha": FRACTION, "eps": NON_NEGATIVE, "momentum": NON_NEGATIVE},
    switches={"momentum": 0},
)


@_rmsprop
def general_rmsprop(
    p: Term,
    g: Term,
    s: Term,
    t: Term,
    *,
    lr: Term,
    alpha: Term,
    eps: Term,
    momentum: Term = None,
    centered: bool = False,
    nesterov: bool = False,
    bias_correction: bool = False,
    eps_in_root: bool = False,
    lr_inside: bool = False,  # Apply lr before momentum, so a new lr affects only new gradients.
    incremental: bool = False,
) -> Term:
    """Update RMSprop's state ``s``, and return the step to subtract.

    The hyperparameters up to ``centered`` are those of :func:`rmsprop`. The dialects use the rest
    to match other frameworks: ``nesterov`` uses Nesterov momentum, ``bias_correction`` corrects the
    averages as Adam does, ``eps_in_root`` adds ``eps`` under the square root, ``lr_inside`` applies
    ``lr`` before momentum, and ``incremental`` changes only how the averages are rounded.
    """
    s.square_avg = v = average(s.square_avg, alpha, g, squared=True, incremental=incremental)
    if centered:
        s.grad_avg = m = average(s.grad_avg, alpha, g, incremental=incremental)
        mean_squared = m * m / (1 - alpha**t) if bias_correction else m * m
        v = maximum(v - mean_squared, 0)  # Rounding can take a tiny variance below zero.
    scale = root(v / (1 - alpha**t) if bias_correction else v, eps, eps_in_root)
    u = heavy_ball(s, (lr * g if lr_inside else g) / scale, momentum, nesterov=nesterov)
    return u if lr_inside else lr * u


@_rmsprop
def rmsprop_rule(
    p: Term,
    g: Term,
    s: Term,
    t: Term,
    *,
    lr: Term,
    alpha: Term,
    eps: Term,
    momentum: Term,
    centered: bool = False,
) -> Term:
    return general_rmsprop(
        p, g, s, t, lr=lr, alpha=alpha, eps=eps, momentum=momentum, centered=centered
    )


@variant(general_rmsprop)
def rmsprop_velocity(p: Term, g: Term, s: Term, t: Term, *, lr: Term, **rest: Term) -> Term:
    """RMSprop with the momentum buffer's sign reversed.

    With ``lr_inside``, the buffer then holds the weight's change, rather than the step to subtract.
    """
    return -general_rmsprop(p, g, s, t, lr=-lr, **rest)


@variant(general_rmsprop, limits={"momentum": NON_NEGATIVE})
def rmsprop_rescaled_buffer(
    p: Term, g: Term, s: Term, t: Term, *, lr: Term, momentum: Term, **rest: Term
) -> Term:
    """RMSprop with an effective momentum of ``lr * momentum``, as in Caffe2's optimizer class."""
    return general_rmsprop(p, g, s, t, lr=lr, momentum=lr * momentum, **rest)


def rmsprop(
    lr: float = 0.01,
    alpha: float = 0.99,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    momentum: float = 0.0,
    centered: bool = False,
    *,
    maximize: bool = False,
) -> Recipe:
    """RMSprop, as in ``torch.optim.RMSprop``.

    ::

        v = alpha * v + (1 - alpha) * g**2
        b = momentum * b + g / (sqrt(v) + eps)
        p = p - lr * b

    Args:
        lr: The learning rate.
        alpha: The coefficient of the moving averages ``square_avg`` (v) and ``grad_avg``.
        eps: Added to the square root in the denominator.
        weight_decay: Adds ``weight_decay * p`` to the gradient.
        momentum: The momentum factor. 0 turns momentum off. The state ``momentum_buffer`` holds b.
        centered: If True, use ``max(v - grad_avg**2, 0)`` in place of v. ``grad_avg`` is the moving
            average of the gradients.
        maximize: Maximize the objective instead of minimizing it.

    Example:
        >>> import numpy as np, stepwell as sw
        >>> w = np.ones(2)
        >>> sw.Optimizer([w], sw.rmsprop(lr=0.01)).step([np.array([50.0, -200.0])])
        >>> w
        array([0.9, 1.1])

    Tieleman and Hinton, "Neural networks for machine learning", lecture 6.5, 2012.
    """
    return Recipe(rmsprop_rule, locals(), "rmsprop")
