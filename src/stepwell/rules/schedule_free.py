"""Schedule-free AdamW.

The paper has three sequences: z takes the steps, x is their average, and gradients are taken at
y = x + (1 - b1) * (z - x). Here the weights hold y, and the state holds z - x rather than z. The
difference starts at zero, so it is already right for rows that a lazy step has not yet visited. It
is also small, so it loses little precision in a 16-bit or 8-bit type.
"""

from stepwell.graph.ops import Term, maximum, sqrt
from stepwell.rules.hyperparams import BELOW_ONE, FINITE, FRACTION, NON_NEGATIVE
from stepwell.rules.parts import average, decaying, ratio, warmed
from stepwell.rules.recipe import Recipe
from stepwell.rules.rule import EvaluationPoint, rule
from stepwell.rules.slots import Slot

_SCALAR = Slot(per="tensor")


@rule(
    state={"z_minus_x": Slot(), "exp_avg_sq": Slot(), "lr_max": _SCALAR, "weight_sum": _SCALAR},
    limits={
        "betas": (FRACTION, BELOW_ONE),
        "r": FINITE,
        **dict.fromkeys(("eps", "weight_decay", "warmup_steps", "weight_lr_power"), NON_NEGATIVE),
    },
    switches={"weight_decay": 0, "warmup_steps": 0},
)
def schedule_free_adamw_rule(
    p: Term,
    g: Term,
    s: Term,
    t: Term,
    *,
    lr: Term,
    betas: Term,
    eps: Term,
    weight_decay: Term,
    warmup_steps: Term,
    r: Term,
    weight_lr_power: Term,
    # Only the front ends read this. It is a hyperparameter so that checkpoints save it.
    train_mode: bool = False,
) -> Term:
    b1, b2 = betas
    lr = warmed(lr, t, warmup_steps)
    s.lr_max = maximum(s.lr_max, lr)
    weight = t**r * s.lr_max**weight_lr_power
    s.weight_sum = s.weight_sum + weight
    c = ratio(weight, s.weight_sum)
    s.exp_avg_sq = v = average(s.exp_avg_sq, b2, g, squared=True)
    root = sqrt(1 - b2**t)
    step = lr * decaying(root * g / (sqrt(v) + eps * root), weight_decay, p)
    gap = s.z_minus_x - step  # z has stepped. Now x moves the fraction c of the way to z.
    s.z_minus_x = gap - c * gap
    return (1 - b1) * step - (b1 * c) * gap


schedule_free_adamw_rule.evaluation = EvaluationPoint(
    "z_minus_x", lambda hyperparams: 1 - float(hyperparams["betas"][0])
)


def schedule_free_adamw(
    lr: float = 2.5e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    warmup_steps: float = 0,
    r: float = 0.0,
    weight_lr_power: float = 2.0,
    *,
    maximize: bool = False,
) -> Recipe:
    """Schedule-free AdamW, as in ``schedulefree``: it averages weights rather than decaying lr.

    ::

        z = z - lr * (g / (sqrt(v / (1 - b2**t)) + eps) + weight_decay * p)
        x = the mean of all z so far, each weighted by t**r * max(lr so far)**weight_lr_power
        p = b1 * x + (1 - b1) * z

    The model to evaluate and to keep is x, and ``opt.eval()`` puts it in the weights. Call
    ``opt.train()`` before the first step and after each ``eval()``: a step without it is an error.

    Args:
        lr: The learning rate, which needs no schedule.
        betas: The share of the average x in the training weights, and the decay of
            ``exp_avg_sq`` (v).
        eps: Added to the square root of the second moment, after bias correction.
        weight_decay: Adds this multiple of the weight to z's step.
        warmup_steps: The steps over which the rate rises from 0.
        r: Above 0, later steps count for more in the average.
        weight_lr_power: The exponent in the average's weighting above. The larger it is, the less
            the average includes of steps with a low learning rate.
        maximize: Maximize the objective instead of minimizing it.

    Example:
        >>> import numpy as np, stepwell as sw
        >>> w = np.ones(2)
        >>> opt = sw.Optimizer([w], sw.schedule_free_adamw(lr=0.1))
        >>> opt.train()
        >>> for _ in range(2):
        ...     opt.step([np.array([5.0, -20.0])])
        >>> opt.eval()
        >>> w
        array([0.85, 1.15])

    Defazio et al., "The road less scheduled", 2024.
    """
    return Recipe(schedule_free_adamw_rule, locals(), "schedule_free_adamw")
