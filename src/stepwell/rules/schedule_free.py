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
    """Schedule-free AdamW, as in ``schedulefree``. It needs no learning rate schedule.

    ::

        z = z - lr * (g / (sqrt(v / (1 - b2**t)) + eps) + weight_decay * p)
        c = t**r * (largest lr so far)**weight_lr_power
        x = sum(c * z over all steps) / sum(c over all steps)
        p = b1 * x + (1 - b1) * z

    The formula has three versions of the weights:

    - z is updated by the gradients. It starts at the initial weights.
    - x is an average of all past values of z. Evaluate and export x. ``opt.eval()`` puts x in the
      parameters.
    - p is a mix of x and z, at which the gradients are computed. ``opt.train()`` puts p in the
      parameters.

    Call ``opt.train()`` before the first step, and after each ``opt.eval()``. Otherwise
    ``opt.step()`` raises an error.

    Args:
        lr: The learning rate.
        betas: b1 is the fraction of x in p. b2 is the coefficient of ``exp_avg_sq`` (v), the moving
            average of ``g**2``.
        eps: Added to ``sqrt(v)``, after bias correction.
        weight_decay: Each step subtracts ``lr * weight_decay * p`` from z.
        warmup_steps: The number of steps over which the learning rate rises linearly from 0 to
            ``lr``.
        r: The exponent of t in c. Above 0, later steps count for more in the average x.
        weight_lr_power: The exponent of the learning rate in c. With a larger value, warm-up steps
            count for less in the average x.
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
