"""AdagradDA, FTRL and proximal Adagrad, whose l1 penalty makes weights exactly zero."""

import math

from stepwell.graph.ops import Term, clip, sqrt, where
from stepwell.rules.hyperparams import FINITE, NON_NEGATIVE, POSITIVE
from stepwell.rules.modifiers import Assign
from stepwell.rules.parts import accumulate, ratio, shrink
from stepwell.rules.recipe import Recipe
from stepwell.rules.rule import rule, variant
from stepwell.rules.slots import Slot, StartingWeights

_SUM = Slot(init="initial_accumulator_value")
_START = {"initial_weight": StartingWeights()}
_LIMITS = dict.fromkeys(("l1", "l2", "initial_accumulator_value"), NON_NEGATIVE)
_START_LIMITS = {"initial_accumulator_value": NON_NEGATIVE}
# A learning rate up to this counts as 0, since dividing by it could overflow float32.
_LEAST_RATE = 2.0**-100


def _penalized(
    start: Term, z: Term, stiffness: Term, l1: Term, l2: Term, divisor: Term, scale: Term = 1
) -> Term:
    """Return the new weights of FTRL or AdagradDA, under the penalties ``l1`` and ``l2``.

    They are ``scale * shrink(stiffness * start - z, l1) / divisor``, where ``shrink`` moves a value
    toward zero by ``l1``. ``start`` is the starting weights, ``z`` is the accumulated gradient, and
    ``stiffness``, the inverse of the element's learning rate, pulls the weight toward ``start``.

    ``divisor / scale`` must be ``stiffness + l2``. The result is computed as ``start`` plus a
    change, so a weight with no gradient and no penalty keeps its exact value.
    """
    unpenalized = stiffness * start - z
    change = ratio(scale * (-z - clip(unpenalized, -l1, l1) - l2 * start), divisor)
    return where(abs(unpenalized) < l1, 0.0, start + change)


def _dual_average(g: Term, s: Term, t: Term, start: Term, *, lr: Term, l1: Term, l2: Term) -> Term:
    """Update AdagradDA's state and return the new weights.

    ``start`` is the weights before the first step, or ``None`` to start from zero.
    """
    s.grad_sum = z = s.grad_sum + g
    root = sqrt(accumulate(s, g * g))
    divisor = l2 * t * lr + root
    if start is None:
        return ratio(lr * shrink(-z, l1 * t), divisor)
    moving = lr > _LEAST_RATE
    stiffness = root / where(moving, lr, math.inf)
    return where(moving, _penalized(start, z, stiffness, l1 * t, l2 * t, divisor, lr), start)


@rule(state={"grad_sum": Slot(), "sum": _SUM}, limits=_LIMITS)
def adagrad_da_rule(
    p: Term,
    g: Term,
    s: Term,
    t: Term,
    *,
    lr: Term,
    l1: Term,
    l2: Term,
    initial_accumulator_value: Term,
) -> Term:
    """AdagradDA as in TensorFlow, which ignores the initial weights and starts from zero."""
    return Assign(_dual_average(g, s, t, None, lr=lr, l1=l1, l2=l2))


@variant(adagrad_da_rule, state=_START, limits=_START_LIMITS)
def adagrad_da_from_weights_rule(
    p: Term, g: Term, s: Term, t: Term, *, initial_accumulator_value: Term, **rest: Term
) -> Term:
    return Assign(_dual_average(g, s, t, s.initial_weight, **rest))


@variant(adagrad_da_rule, limits={"stride": POSITIVE})
def adagrad_da_strided(p: Term, g: Term, s: Term, t: Term, *, stride: Term, **rest: Term) -> Term:
    """AdagradDA whose step count grows by ``stride`` at each step, rather than by 1."""
    return adagrad_da_rule(p, g, s, stride * t, **rest)


def _leader(
    p: Term,
    g: Term,
    s: Term,
    start: Term,
    *,
    lr: Term,
    l1: Term,
    l2: Term,
    beta: Term,
    lr_power: Term,
    l2_shrinkage: Term,
) -> Term:
    """Update FTRL's state and return the new weights.

    ``start`` is the weights before the first step, or ``None`` to start from zero.
    """
    power = 0.5 if lr_power is None else -lr_power  # A literal 0.5 is traced as a square root.
    before, after = s.sum**power, accumulate(s, g * g) ** power
    moving = lr > _LEAST_RATE
    rate = where(moving, lr, math.inf)
    pull = g if l2_shrinkage is None else g + 2 * l2_shrinkage * p
    s.linear = z = s.linear + (pull - (after - before) / rate * (p if start is None else p - start))
    stiffness = after / rate
    divisor = stiffness + (2 * l2 + beta / rate)
    if start is None:
        return where(moving, ratio(shrink(-z, l1), divisor), p)
    return where(moving, _penalized(start, z, stiffness + beta / rate, l1, 2 * l2, divisor), p)


@rule(
    state={"sum": _SUM, "linear": Slot()},
    limits={
        **_LIMITS,
        "lr_power": (FINITE[0], 0.0),
        "beta": NON_NEGATIVE,
        "l2_shrinkage": NON_NEGATIVE,
    },
    switches={"lr_power": -0.5, "l2_shrinkage": 0},
)
def ftrl_rule(
    p: Term,
    g: Term,
    s: Term,
    t: Term,
    *,
    lr: Term,
    l1: Term,
    l2: Term,
    beta: Term,
    lr_power: Term,
    l2_shrinkage: Term,
    initial_accumulator_value: Term,
) -> Term:
    """FTRL as in TensorFlow and Keras, which ignores the initial weights and starts from zero."""
    penalties = {"l1": l1, "l2": l2, "l2_shrinkage": l2_shrinkage}
    return Assign(_leader(p, g, s, None, lr=lr, beta=beta, lr_power=lr_power, **penalties))


@variant(ftrl_rule, state=_START, limits=_START_LIMITS)
def ftrl_from_weights_rule(
    p: Term, g: Term, s: Term, t: Term, *, initial_accumulator_value: Term, **rest: Term
) -> Term:
    return Assign(_leader(p, g, s, s.initial_weight, **rest))


@rule(
    state={"sum": _SUM},
    limits={**_LIMITS, "initial_accumulator_value": POSITIVE},
    switches={"l1": 0, "l2": 0},
)
def proximal_adagrad_rule(
    p: Term,
    g: Term,
    s: Term,
    t: Term,
    *,
    lr: Term,
    l1: Term,
    l2: Term,
    initial_accumulator_value: Term,
) -> Term:
    r = lr / sqrt(accumulate(s, g * g))
    w = p - r * g if l1 is None else shrink(p - r * g, r * l1)
    return Assign(w if l2 is None else w / (1 + r * l2))


def adagrad_da(
    lr: float = 0.01,
    l1: float = 0.0,
    l2: float = 0.0,
    initial_accumulator_value: float = 0.1,
    *,
    maximize: bool = False,
) -> Recipe:
    """Adagrad with dual averaging, and with L1 and L2 penalties that pull the weights toward zero.

    ::

        z = z + g
        h = h + g**2
        w = sqrt(h) / lr * p0 - z
        p = lr * sign(w) * max(|w| - l1 * t, 0) / (l2 * t * lr + sqrt(h))

    p0 is the initial weights, which the state ``initial_weight`` holds. Each step recomputes the
    weights from the optimizer state. So if you change the weights yourself, call the optimizer's
    ``reset``. Otherwise the next step overwrites your change.

    Args:
        lr: The learning rate. Changing ``lr`` also rescales the progress of all earlier steps. A
            step with ``lr=0`` sets the weights back to p0.
        l1: The strength of the L1 penalty, relative to the mean loss of all steps so far. A weight
            that starts at zero stays zero while the magnitude of its mean gradient is at most
            ``l1``.
        l2: The strength of the L2 penalty, also relative to the mean loss.
        initial_accumulator_value: The starting value of the state ``sum`` (h).
        maximize: Maximize the objective instead of minimizing it.

    Example:
        >>> import numpy as np, stepwell as sw
        >>> w = np.zeros(2)
        >>> recipe = sw.adagrad_da(lr=0.1, l1=1.0, initial_accumulator_value=0.0)
        >>> sw.Optimizer([w], recipe).step([np.array([0.5, -4.0])])
        >>> w
        array([0.   , 0.075])

    Duchi, Hazan and Singer, "Adaptive subgradient methods for online learning and stochastic
    optimization", 2011.
    """
    return Recipe(adagrad_da_from_weights_rule, locals(), "adagrad_da")


def ftrl(
    lr: float = 0.01,
    l1: float = 0.0,
    l2: float = 0.0,
    beta: float = 0.0,
    lr_power: float = -0.5,
    l2_shrinkage: float = 0.0,
    initial_accumulator_value: float = 0.1,
    *,
    maximize: bool = False,
) -> Recipe:
    """FTRL-Proximal (follow the regularized leader). Its L1 penalty can set weights to zero.

    ::

        before = h**-lr_power
        h = h + g**2
        z = z + g + 2 * l2_shrinkage * p - (h**-lr_power - before) / lr * (p - p0)
        a = (h**-lr_power + beta) / lr
        p = sign(a * p0 - z) * max(|a * p0 - z| - l1, 0) / (a + 2 * l2)

    p0 is the initial weights, which the state ``initial_weight`` holds. Each step recomputes the
    weights from the optimizer state. So if you change the weights yourself, call the optimizer's
    ``reset``. Otherwise the next step overwrites your change.

    Args:
        lr: The learning rate. A step with ``lr=0`` does not change the weights, but still adds the
            gradient to the optimizer state.
        l1: The strength of the L1 penalty, relative to the summed loss of all steps so far. A
            weight that starts at zero stays zero while ``|z| <= l1``. The state ``linear`` holds z.
        l2: The strength of the L2 penalty, also relative to the summed loss.
        beta: A larger value makes each weight's first updates smaller.
        lr_power: The exponent of h in each element's learning rate. -0.5 gives Adagrad's rate, and
            0 gives a constant rate.
        l2_shrinkage: The strength of a second L2 penalty. It adds ``2 * l2_shrinkage * p`` to the
            gradient in the update of z, but not in the update of h.
        initial_accumulator_value: The starting value of the state ``sum`` (h).
        maximize: Maximize the objective instead of minimizing it.

    Example:
        >>> import numpy as np, stepwell as sw
        >>> w = np.zeros(2)
        >>> recipe = sw.ftrl(lr=0.1, l1=1.0, initial_accumulator_value=9.0)
        >>> sw.Optimizer([w], recipe).step([np.array([0.5, -4.0])])
        >>> w
        array([0.  , 0.06])

    McMahan et al., "Ad click prediction: a view from the trenches", 2013.
    """
    return Recipe(ftrl_from_weights_rule, locals(), "ftrl")


def proximal_adagrad(
    lr: float = 0.01,
    l1: float = 0.0,
    l2: float = 0.0,
    initial_accumulator_value: float = 0.1,
    *,
    maximize: bool = False,
) -> Recipe:
    """Adagrad with L1 and L2 penalties, which shrink the weights toward zero after each step.

    ::

        h = h + g**2
        r = lr / sqrt(h)
        w = p - r * g
        p = sign(w) * max(|w| - r * l1, 0) / (1 + r * l2)

    Args:
        lr: The learning rate.
        l1: The strength of the L1 penalty. Each step moves a weight toward zero by ``r * l1``, and
            stops at zero.
        l2: The strength of the L2 penalty. Each step divides a weight by ``1 + r * l2``.
        initial_accumulator_value: The starting value of the state ``sum`` (h). It must be above 0,
            because the step divides by ``sqrt(h)``.
        maximize: Maximize the objective instead of minimizing it.

    Example:
        >>> import numpy as np, stepwell as sw
        >>> w = np.array([0.1, 1.0])
        >>> recipe = sw.proximal_adagrad(lr=0.1, l1=2.0, initial_accumulator_value=9.0)
        >>> sw.Optimizer([w], recipe).step([np.array([4.0, 4.0])])
        >>> w
        array([0.  , 0.88])

    Duchi and Singer, "Efficient online and batch learning using forward backward splitting", 2009.
    """
    return Recipe(proximal_adagrad_rule, locals(), "proximal_adagrad")
