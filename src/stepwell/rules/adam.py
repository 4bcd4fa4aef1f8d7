"""Adam and AdamW."""

from stepwell.graph.ops import Term, maximum, sqrt, where
from stepwell.rules.hyperparams import BELOW_ONE, NON_NEGATIVE
from stepwell.rules.modifiers import Assign
from stepwell.rules.parts import average, held, single
from stepwell.rules.recipe import Recipe
from stepwell.rules.rule import rule, variant
from stepwell.rules.slots import Derivable

_SLOTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
_LIMITS = {"beta1": BELOW_ONE, "beta2": BELOW_ONE, "eps": NON_NEGATIVE, "eps_root": NON_NEGATIVE}


@rule(state=_SLOTS, limits=_LIMITS, switches={"eps_root": 0})
def general_adam(
    p: Term,
    g: Term,
    s: Term,
    t: Term,
    *,
    lr: Term,
    beta1: Term,
    beta2: Term,
    eps: Term,
    eps_root: Term = None,
    amsgrad: bool = False,
    nesterov: bool = False,
    eps_hat: bool = False,  # Add eps before the bias correction of v, as Keras does.
    incremental: bool = False,  # See parts.average: this changes only the rounding.
    powers: Term = None,  # Values to use in place of beta1**t and beta2**t.
) -> Term:
    """Update Adam's moments m and v in the state ``s``, and return the step to subtract.

    The dialects use the options to match other frameworks. ``eps_root`` is added to the
    bias-corrected v under the square root. ``amsgrad`` divides by the largest v so far, and
    ``nesterov`` uses Nesterov momentum. The other options are explained in the signature.
    """
    s.exp_avg = m = average(s.exp_avg, beta1, g, incremental=incremental)
    s.exp_avg_sq = v = average(s.exp_avg_sq, beta2, g, squared=True, incremental=incremental)
    if amsgrad:
        s.max_exp_avg_sq = v = maximum(s.max_exp_avg_sq, v)
    c1, c2 = (1 - power for power in powers or (beta1**t, beta2**t))
    if nesterov:
        m = average(c1 / (1 - beta1 ** (t + 1)) * m, beta1, g)
    if eps_root is not None:
        v = v + eps_root * c2
    root = sqrt(c2)
    return (lr * root / c1) * m / (sqrt(v) + (eps if eps_hat else eps * root))


@rule(state=_SLOTS, limits={"betas": (BELOW_ONE, BELOW_ONE), "eps": NON_NEGATIVE})
def adam_rule(
    p: Term, g: Term, s: Term, t: Term, *, lr: Term, betas: Term, eps: Term, amsgrad: bool = False
) -> Term:
    b1, b2 = betas
    return general_adam(p, g, s, t, lr=lr, beta1=b1, beta2=b2, eps=eps, amsgrad=amsgrad)


@variant(general_adam)
def adam_held_powers(p: Term, g: Term, s: Term, t: Term, **rest: Term) -> Term:
    """Adam whose bias corrections are rounded to the parameter's precision, as in Keras and optax.

    The difference shows in float32, where ``1 - 0.999**t`` keeps few digits.
    """
    powers = [held(held(rest[beta], t) ** t, t) for beta in ("beta1", "beta2")]
    return general_adam(p, g, s, t, powers=powers, **rest)


_POWERS = dict.fromkeys(("beta1_power", "beta2_power"), Derivable(1.0, "tensor"))


@variant(general_adam, state={**_POWERS, "power_step": Derivable(0.0, "tensor")})
def adam_running_powers(
    p: Term, g: Term, s: Term, t: Term, *, always_single: bool = False, **rest: Term
) -> Term:
    """Adam that keeps ``beta1**t`` and ``beta2**t`` as state, as TensorFlow and Paddle do.

    Each step multiplies the powers by their betas and rounds them: to float32 with
    ``always_single``, and otherwise to the parameter's precision.
    """
    hold = single if always_single else lambda x: held(x, t)
    # Recompute the powers from t if they are unset, or if the step count changed without them.
    in_step = (s.power_step == t - 1) | (s.power_step == 0)
    s.power_step, powers = t, []
    for name in ("beta1", "beta2"):
        rest[name] = beta = hold(rest[name])
        running = getattr(s, f"{name}_power")
        powers.append(where(in_step & (running != 1), running, hold(beta**t)))
        setattr(s, f"{name}_power", hold(powers[-1] * beta))
    return general_adam(p, g, s, t, powers=powers, **rest)


@variant(general_adam, limits={"eta": NON_NEGATIVE, "decay": NON_NEGATIVE}, switches={"decay": 0})
def adam_with_multiplier(
    p: Term, g: Term, s: Term, t: Term, *, eta: Term, decay: Term, **rest: Term
) -> Term:
    """AdamW as in its paper: ``eta`` scales the step and the decay, and ``lr`` only the step."""
    u = eta * general_adam(p, g, s, t, **rest)
    return u if decay is None else Assign((1 - eta * decay) * p - u)


def adam(
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
    decoupled_weight_decay: bool = False,
) -> Recipe:
    """Adam, as in ``torch.optim.Adam``.

    ::

        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * g**2
        p = p - lr * (m / (1 - b1**t)) / (sqrt(v / (1 - b2**t)) + eps)

    Args:
        lr: The learning rate.
        betas: The coefficients b1 and b2 of the moving averages ``exp_avg`` (m) and ``exp_avg_sq``
            (v).
        eps: Added to ``sqrt(v)``, after bias correction.
        weight_decay: Adds ``weight_decay * p`` to the gradient.
        amsgrad: Use the largest v so far in place of v. The state ``max_exp_avg_sq`` holds it.
        maximize: Maximize the objective instead of minimizing it.
        decoupled_weight_decay: If True, ``weight_decay`` works as in :func:`adamw`.

    Example:
        >>> import numpy as np, stepwell as sw
        >>> w = np.ones(2)
        >>> sw.Optimizer([w], sw.adam(lr=0.1)).step([np.array([5.0, -20.0])])
        >>> w
        array([0.9, 1.1])

    Kingma and Ba, "Adam: a method for stochastic optimization", 2015.
    """
    return Recipe(adam_rule, locals(), "adam")


def adamw(
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.01,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
) -> Recipe:
    """Adam with decoupled weight decay, as in ``torch.optim.AdamW``.

    ::

        p = (1 - lr * weight_decay) * p - adam's step

    ``weight_decay`` shrinks the weights directly, and is not added to the gradient. The other
    arguments have the same meaning as in :func:`adam`.

    Example:
        >>> import numpy as np, stepwell as sw
        >>> w = np.ones(2)
        >>> sw.Optimizer([w], sw.adamw(lr=0.1, weight_decay=0.5)).step([np.array([5.0, -20.0])])
        >>> w
        array([0.85, 1.05])

    Loshchilov and Hutter, "Decoupled weight decay regularization", 2019.
    """
    return Recipe(adam_rule, {**locals(), "decoupled_weight_decay": True}, "adamw")
