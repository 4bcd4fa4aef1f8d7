"""Prodigy, which estimates its own learning rate from how far the weights have moved."""

import math

from stepwell.graph.calls import call
from stepwell.graph.ops import Term, abs, maximum, minimum, sqrt, where
from stepwell.graph.reductions import total
from stepwell.rules.hyperparams import BELOW_ONE, NON_NEGATIVE, POSITIVE, STEPS
from stepwell.rules.parts import average
from stepwell.rules.recipe import Recipe
from stepwell.rules.rule import rule
from stepwell.rules.slots import Slot

# A tolerance for the test that d is still d0, since JAX may have stored d as float32.
_ROUNDED = 1 + 1e-7


def _sampled(shape: tuple[int, ...], *, slice_p: int | None) -> tuple[int]:
    """Return the shape of a flat sample that takes one in every ``slice_p`` elements."""
    return (-(-math.prod(shape) // (slice_p or 1)),)


def _sample(x: Term, slice_p: int) -> Term:
    return x.reshape((x.shape[0], -1))[:, ::slice_p]


def _evidence(p: Term, g: Term, s: Term, t: Term, decay: Term, gain: Term, slice_p: Term) -> Term:
    """Return the two arrays from which Prodigy estimates its learning rate, and update their state.

    The first is ``g * (p0 - p)``, where p0 is the starting weights. The second is a running sum of
    gradients, kept in the state as ``sum = decay * sum + gain * g``. Unless ``slice_p`` is
    ``None``, both cover only one in every ``slice_p`` elements.
    """
    if slice_p is None:
        s.s = decay * s.s + gain * g
        return g * (s.p0 - p), s.s
    p, g = (call(_sample, x, slice_p, like=s.s_sampled) for x in (p, g))
    s.p0_sampled, s.s_sampled = where(t == 1, p, s.p0_sampled), decay * s.s_sampled + gain * g
    return g * (s.p0_sampled - p), s.s_sampled


@rule(
    state={
        **dict.fromkeys(("exp_avg", "exp_avg_sq", "s"), Slot()),
        "p0": Slot(from_weight=True),
        **dict.fromkeys(("s_sampled", "p0_sampled"), Slot(shape=_sampled)),
        **dict.fromkeys(("d", "d_max"), Slot("d0", per="optimizer")),
        **dict.fromkeys(("d_numerator", "k"), Slot(per="optimizer")),
    },
    limits={
        "betas": (BELOW_ONE, BELOW_ONE),
        "beta3": BELOW_ONE,
        **dict.fromkeys(("eps", "d0"), POSITIVE),
        **dict.fromkeys(("weight_decay", "d_coef"), NON_NEGATIVE),
        "growth_rate": (1, math.inf),
        "slice_p": STEPS,
    },
    switches={"weight_decay": 0, "slice_p": 1},
)
def prodigy_rule(
    p: Term,
    g: Term,
    s: Term,
    t: Term,
    *,
    lr: Term,
    betas: Term,
    beta3: Term = None,
    eps: Term,
    weight_decay: Term,
    decouple: bool = True,
    use_bias_correction: bool = False,
    safeguard_warmup: bool = False,
    d0: Term,
    d_coef: Term,
    growth_rate: Term,
    slice_p: Term,
) -> Term:
    if weight_decay is not None and not decouple:
        g, weight_decay = g + weight_decay * p, None
    d, k, beta3 = s.d, s.k + 1, sqrt(betas[1]) if beta3 is None else beta3
    b1, b2, b3 = (where(lr == 0, 1, beta) for beta in (*betas, beta3))  # At lr=0, no average moves.
    rate = d * lr * (sqrt(1 - betas[1] ** k) / (1 - betas[0] ** k) if use_bias_correction else 1)
    s.exp_avg = m = average(s.exp_avg, b1, d * g)
    s.exp_avg_sq = v = average(s.exp_avg_sq, b2, d * g, squared=True)
    gain = d / d0 * (d * (lr != 0) if safeguard_warmup else rate)
    agreement, summed = _evidence(p, g, s, t, b3, gain, slice_p)
    numerator = beta3 * s.d_numerator + total(d / d0 * rate * agreement)
    denominator = total((lr != 0) * abs(summed))
    moves = denominator != 0
    s.d_max = where(moves, maximum(s.d_max, d_coef * numerator / denominator), s.d_max)
    grown = where(d < d0 * _ROUNDED, s.d_max, minimum(s.d_max, d * growth_rate))
    s.d, s.d_numerator = where(moves, grown, d), where(moves, numerator, s.d_numerator)
    s.k, rate = s.k + moves, rate * moves
    step = rate * where(b1 == 0, s.d * g, m) / (sqrt(v) + s.d * eps)
    return step if weight_decay is None else step + (rate * weight_decay) * p


def prodigy(
    lr: float = 1.0,
    betas: tuple[float, float] = (0.9, 0.999),
    beta3: float | None = None,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    decouple: bool = True,
    use_bias_correction: bool = False,
    safeguard_warmup: bool = False,
    d0: float = 1e-6,
    d_coef: float = 1.0,
    growth_rate: float = math.inf,
    slice_p: int = 1,
    *,
    maximize: bool = False,
) -> Recipe:
    """Prodigy, as in ``prodigyopt``: Adam that estimates its own learning rate, d.

    ::

        m, v = moving averages of d * g and (d * g)**2
        r = b3 * r + d**2 * lr * total(g * (p0 - p))
        s = b3 * s + d**2 * lr * g
        p = p - lr * d * m / (sqrt(v) + d * eps)
        d = max(d, d_coef * r / total(abs(s)))

    p0 is the initial weights. ``total`` sums over all parameters, so the whole model has one d.

    Args:
        lr: Multiplies d. Pass 1. If you use a learning rate scheduler, let the scheduler lower
            ``lr`` from 1 toward 0.
        betas: The coefficients b1 and b2 of the moving averages ``exp_avg`` (m) and ``exp_avg_sq``
            (v).
        beta3: The coefficient b3 of the running sums r and s. ``None`` means ``sqrt(b2)``.
        eps: ``d * eps`` is added to ``sqrt(v)``.
        weight_decay: Decoupled weight decay. Each step subtracts ``lr * d * weight_decay * p``.
        decouple: If False, add ``weight_decay * p`` to the gradient instead.
        use_bias_correction: Apply Adam's bias correction.
        safeguard_warmup: If True, the update of s omits the factor ``lr``. This keeps d from
            growing too large during a learning rate warm-up.
        d0: The starting value of d.
        d_coef: Multiplies each new estimate of d. To get smaller or larger steps, change ``d_coef``
            and not ``lr``. Try 0.5 or 2.
        growth_rate: The largest factor by which d may grow in one step. This limit does not apply
            while d still equals ``d0``.
        slice_p: Estimate d from only one in every ``slice_p`` elements. A value above 1 makes the
            optimizer state smaller, but each step takes more time.
        maximize: Maximize the objective instead of minimizing it.

    Example:
        >>> import numpy as np, stepwell as sw
        >>> w = np.zeros(2)
        >>> opt = sw.Optimizer([w], sw.prodigy())
        >>> for _ in range(400):
        ...     opt.step([w - [3.0, -4.0]])
        >>> w.round(3)
        array([ 3., -4.])

    Mishchenko and Defazio, "Prodigy: an expeditiously adaptive parameter-free learner", 2023.
    """
    return Recipe(prodigy_rule, locals(), "prodigy")
