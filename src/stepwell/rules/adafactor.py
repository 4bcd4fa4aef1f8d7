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
    """Adafactor, as ``torch.optim.Adafactor``: a second moment per row and column, to save memory.

    ::

        R, C = the means of g**2 along the last axis and the one before, averaged over the steps
        u = g / max(sqrt(R * C / max(mean(R), eps1)), eps1)
        alpha = max(eps2, rms(p)) * min(lr, 1 / sqrt(t))
        p = (1 - lr * weight_decay) * p - alpha * u / max(1, rms(u) / d)

    ``row_var`` holds R and ``col_var`` holds C. A vector keeps the whole ``variance``.

    Args:
        lr: The largest step, as a fraction of the weights' root mean square.
        beta2_decay: Step t has the weight ``t**beta2_decay`` in the averages.
        eps: ``(eps1, eps2)``. ``None`` stands for float32's machine epsilon, or for float64's if
            the weights are float64.
        d: The root mean square to which u is clipped.
        weight_decay: Decays the weight itself, as in :func:`adamw`.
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
