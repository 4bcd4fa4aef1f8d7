"""Adafactor, which keeps a matrix's second moment as a factor for each row and each column."""

from stepwell.graph.ops import Term, is_single, maximum, minimum, sqrt, where
from stepwell.graph.reductions import mean
from stepwell.rules.hyperparams import AT_LEAST_ONE, FINITE, NON_NEGATIVE
from stepwell.rules.parts import average
from stepwell.rules.recipe import Recipe
from stepwell.rules.rule import rule
from stepwell.rules.slots import Slot


@rule(
    state={"row_var": Slot(reduced=-1), "col_var": Slot(reduced=-2), "variance": Slot()},
    limits={
        "beta2_decay": (FINITE[0], 0.0),
        "eps": (NON_NEGATIVE, NON_NEGATIVE),
        "d": AT_LEAST_ONE,
        "weight_decay": NON_NEGATIVE,
    },
    switches={"weight_decay": 0},
)
def adafactor_rule(
    p: Term,
    g: Term,
    s: Term,
    t: Term,
    *,
    lr: Term,
    beta2_decay: Term,
    eps: Term = (None, 1e-3),
    d: Term,
    weight_decay: Term,
) -> Term:
    # torch takes a 16-bit weight's own machine epsilon, which is above most gradients.
    floor = where(is_single(t), 2.0**-23, 2.0**-52) if eps[0] is None else eps[0]
    decay = 1 - t**beta2_decay
    if p.ndim < 2:
        s.variance = v = average(s.variance, decay, g, squared=True)
        u = g / maximum(sqrt(v), floor)
    else:
        s.row_var = r = average(s.row_var, decay, mean(g * g, axis=-1))
        s.col_var = c = average(s.col_var, decay, mean(g * g, axis=-2))
        u = g * minimum((r / maximum(mean(r, axis=-2), floor)) ** -0.5 * c**-0.5, 1 / floor)
    alpha = maximum(eps[1], sqrt(mean(p * p))) * minimum(lr, 1 / sqrt(t))
    step = alpha / maximum(1, sqrt(mean(u * u)) / d) * u
    return step if weight_decay is None else step + lr * (weight_decay * p)


def adafactor(
    lr: float = 1e-2,
    beta2_decay: float = -0.8,
    eps: tuple[float | None, float] = (None, 1e-3),
    d: float = 1.0,
    weight_decay: float = 0.0,
    *,
    maximize: bool = False,
) -> Recipe:
    """Adafactor, as in ``torch.optim.Adafactor``. It keeps state for rows and columns only.

    ::

        R = moving average of mean(g**2, axis=-1)
        C = moving average of mean(g**2, axis=-2)
        u = g / max(sqrt(R * C / max(mean(R), eps1)), eps1)
        alpha = max(eps2, rms(p)) * min(lr, 1 / sqrt(t))
        p = (1 - lr * weight_decay) * p - alpha * u / max(1, rms(u) / d)

    The state ``row_var`` holds R, and ``col_var`` holds C. A 1-D parameter instead has the state
    ``variance``, a moving average of ``g**2`` for each element.

    Args:
        lr: The upper limit on the size of a step, as a fraction of ``rms(p)``.
        beta2_decay: In step t, the coefficient of the moving averages is ``1 - t**beta2_decay``.
        eps: ``(eps1, eps2)`` in the formula. If eps1 is ``None``, it is float32's machine epsilon,
            or float64's for float64 weights.
        d: u is scaled down if ``rms(u)`` is above this value.
        weight_decay: Decoupled weight decay, as in :func:`adamw`.
        maximize: Maximize the objective instead of minimizing it.

    Example:
        >>> import numpy as np, stepwell as sw
        >>> w = np.ones((300, 200), np.float32)
        >>> opt = sw.Optimizer([w], sw.adafactor())
        >>> opt.step([np.ones_like(w)])
        >>> round(w.mean().item(), 4), sw.explain(opt).state_bytes
        (0.99, 2000)

    Shazeer and Stern, "Adafactor: adaptive learning rates with sublinear memory cost", 2018.
    """
    return Recipe(adafactor_rule, locals(), "adafactor")
