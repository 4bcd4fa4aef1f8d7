"""LAMB and LARS, which size each tensor's step by the norm of its weights."""

from stepwell.graph.ops import Term, sqrt, where
from stepwell.graph.reductions import norm
from stepwell.rules.hyperparams import BELOW_ONE, NON_NEGATIVE
from stepwell.rules.parts import average, decaying, heavy_ball
from stepwell.rules.recipe import Recipe
from stepwell.rules.rule import rule


def _trust(p: Term, u: Term, coefficient: Term = 1.0, eps: Term = 0.0) -> Term:
    """Return the trust ratio, ``coefficient * norm(p) / (norm(u) + eps)``.

    The ratio is 1 if either norm is 0, so that weights that start at zero can move.
    """
    weight, update = norm(p), norm(u)
    return where((weight == 0) | (update == 0), 1, coefficient * weight / (update + eps))


@rule(
    state=("exp_avg", "exp_avg_sq"),
    limits={"betas": (BELOW_ONE, BELOW_ONE), "eps": NON_NEGATIVE, "weight_decay": NON_NEGATIVE},
    switches={"weight_decay": 0},
)
def lamb_rule(
    p: Term,
    g: Term,
    s: Term,
    t: Term,
    *,
    lr: Term,
    betas: Term,
    eps: Term,
    weight_decay: Term,
    trust_ratio: bool = True,
) -> Term:
    b1, b2 = betas
    s.exp_avg = m = average(s.exp_avg, b1, g)
    s.exp_avg_sq = v = average(s.exp_avg_sq, b2, g, squared=True)
    root = sqrt(1 - b2**t)
    u = decaying((root / (1 - b1**t)) * m / (sqrt(v) + eps * root), weight_decay, p)
    return (lr * _trust(p, u) if trust_ratio else lr) * u


@rule(
    state="momentum_buffer",
    limits=dict.fromkeys(("momentum", "weight_decay", "trust_coefficient", "eps"), NON_NEGATIVE),
    switches={"momentum": 0, "weight_decay": 0},
)
def lars_rule(
    p: Term,
    g: Term,
    s: Term,
    t: Term,
    *,
    lr: Term,
    momentum: Term,
    weight_decay: Term,
    trust_coefficient: Term,
    eps: Term,
    nesterov: bool = False,
    trust_ratio: bool = True,
) -> Term:
    u = decaying(g, weight_decay, p)
    rate = lr * _trust(p, u, trust_coefficient, eps) if trust_ratio else lr
    return heavy_ball(s, rate * u, momentum, nesterov=nesterov)


def lamb(
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-6,
    weight_decay: float = 0.0,
    *,
    trust_ratio: bool = True,
    maximize: bool = False,
) -> Recipe:
    """LAMB, as in ``optax.lamb``: AdamW with each tensor's step scaled by the norm of that tensor.

    ::

        u = (m / (1 - b1**t)) / (sqrt(v / (1 - b2**t)) + eps) + weight_decay * p
        p = p - lr * norm(p) / norm(u) * u      # The ratio is 1 if either norm is 0.

    Args:
        lr: The norm of a step, as a fraction of ``norm(p)``.
        betas: The coefficients b1 and b2 of the moving averages ``exp_avg`` (m) and ``exp_avg_sq``
            (v).
        eps: Added to ``sqrt(v)``, after bias correction.
        weight_decay: Adds ``weight_decay * p`` to u.
        trust_ratio: If False, the ratio of the norms is replaced by 1. That is usual for biases and
            norm layers.
        maximize: Maximize the objective instead of minimizing it.

    Example:
        >>> import numpy as np, stepwell as sw
        >>> w = np.full(2, 10.0)
        >>> sw.Optimizer([w], sw.lamb(lr=0.1)).step([np.array([5.0, -20.0])])
        >>> w.round(5)
        array([ 9., 11.])

    You et al., "Large batch optimization for deep learning: training BERT in 76 minutes", 2020.
    """
    return Recipe(lamb_rule, locals(), "lamb")


def lars(
    lr: float = 1.0,
    momentum: float = 0.9,
    weight_decay: float = 0.0,
    trust_coefficient: float = 1e-3,
    eps: float = 0.0,
    nesterov: bool = False,
    *,
    trust_ratio: bool = True,
    maximize: bool = False,
) -> Recipe:
    """LARS, as in ``optax.lars``: momentum SGD with each tensor's step scaled by the tensor's norm.

    ::

        u = g + weight_decay * p
        ratio = trust_coefficient * norm(p) / (norm(u) + eps)      # 1 if either norm is 0.
        b = momentum * b + lr * ratio * u
        p = p - b

    Args:
        lr: The learning rate. It multiplies each gradient before the gradient is added to the
            momentum b. So changing ``lr`` does not rescale the momentum from earlier steps.
        momentum: The momentum factor. 0 turns momentum off. The state ``momentum_buffer`` holds b.
        weight_decay: Adds ``weight_decay * p`` to the gradient.
        trust_coefficient: The norm of ``ratio * u``, as a fraction of ``norm(p)``.
        eps: Added to ``norm(u)``.
        nesterov: Use Nesterov momentum.
        trust_ratio: If False, the ratio of the norms is replaced by 1. That is usual for biases and
            norm layers.
        maximize: Maximize the objective instead of minimizing it.

    Example:
        >>> import numpy as np, stepwell as sw
        >>> w = np.array([3.0, 4.0])
        >>> sw.Optimizer([w], sw.lars(trust_coefficient=0.1)).step([np.array([0.0, 20.0])])
        >>> w
        array([3. , 3.5])

    You, Gitman and Ginsburg, "Large batch training of convolutional networks", 2017.
    """
    return Recipe(lars_rule, locals(), "lars")
