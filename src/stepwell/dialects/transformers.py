"""The Adafactor of Hugging Face's transformers. This module does not import that library."""

from stepwell.graph.ops import Term, maximum, minimum, sqrt
from stepwell.graph.reductions import mean
from stepwell.rules.hyperparams import FINITE, FRACTION, NON_NEGATIVE, POSITIVE
from stepwell.rules.parts import average, normalized_by_factors
from stepwell.rules.recipe import Recipe
from stepwell.rules.rule import rule
from stepwell.rules.slots import Slot

__all__ = ["Adafactor"]


@rule(
    state={
        "exp_avg": Slot(),
        "exp_avg_sq": Slot(),
        "exp_avg_sq_row": Slot(reduced=-1),
        "exp_avg_sq_col": Slot(reduced=-2),
    },
    limits={
        "eps": (NON_NEGATIVE, NON_NEGATIVE),
        "clip_threshold": POSITIVE,
        "decay_rate": (FINITE[0], 0.0),
        "beta1": FRACTION,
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
    eps: Term,
    clip_threshold: Term,
    decay_rate: Term,
    beta1: Term = None,
    weight_decay: Term,
    scale_parameter: bool = True,
    relative_step: bool = True,
    warmup_init: bool = False,
) -> Term:
    if relative_step:
        lr = minimum(1e-6 * t if warmup_init else 1e-2, 1 / sqrt(t))
    if scale_parameter:
        lr = lr * maximum(eps[1], sqrt(mean(p * p)))
    step = lr * normalized_by_factors(p, g, s, 1 - t**decay_rate, eps[0], clip_threshold)
    if beta1 is not None:
        s.exp_avg = step = average(s.exp_avg, beta1, step)
    return step if weight_decay is None else step + (lr * weight_decay) * p


def Adafactor(
    lr: float | None = None,
    eps: tuple[float, float] = (1e-30, 1e-3),
    clip_threshold: float = 1.0,
    decay_rate: float = -0.8,
    beta1: float | None = None,
    weight_decay: float = 0.0,
    scale_parameter: bool = True,
    relative_step: bool = True,
    warmup_init: bool = False,
) -> Recipe:
    """``transformers.Adafactor``, whose maths differ from those of ``torch.optim.Adafactor``.

    With ``relative_step``, the rate is ``min(0.01, 1 / sqrt(t))``, or with ``warmup_init`` it is
    ``min(1e-6 * t, 1 / sqrt(t))``. The hyperparameter ``lr`` is then 0, and is not read. With
    ``scale_parameter``, the rate is multiplied by the weights' root mean square.

    Example:
        >>> Adafactor(1e-3, scale_parameter=False, relative_step=False).hyperparams["lr"]
        0.001
    """
    if relative_step and lr is not None:
        raise ValueError(
            "transformers.Adafactor: pass relative_step=False with lr, or leave lr out"
        )
    if not relative_step and (lr is None or warmup_init):
        raise ValueError(
            "transformers.Adafactor: relative_step=False needs an lr, and warmup_init=False"
        )
    return Recipe(
        adafactor_rule, {**locals(), "lr": 0.0 if lr is None else lr}, "transformers.Adafactor"
    )
