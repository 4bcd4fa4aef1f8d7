"""Adam for embedding tables, with a step count and one second moment for each row."""

from stepwell.graph.ops import Term, log, sqrt, tanh, where
from stepwell.graph.reductions import row_mean
from stepwell.rules.hyperparams import BELOW_ONE, NON_NEGATIVE
from stepwell.rules.modifiers import Assign
from stepwell.rules.parts import average
from stepwell.rules.recipe import Recipe
from stepwell.rules.rule import rule
from stepwell.rules.slots import Slot


def _correction(beta: Term, count: Term) -> Term:
    """Return the bias correction ``1 - beta**count``, in a form that stays accurate in float32."""
    half = tanh(log(beta) * -0.5 * count)
    return 2 * half / (1 + half)


@rule(
    state={"exp_avg": Slot(), "exp_avg_sq": Slot(per="row"), "row_step": Slot(per="row")},
    limits={"betas": (BELOW_ONE, BELOW_ONE), "eps": NON_NEGATIVE, "weight_decay": NON_NEGATIVE},
    switches={"weight_decay": 0},
)
def rowwise_adam_rule(
    p: Term, g: Term, s: Term, t: Term, *, lr: Term, betas: Term, eps: Term, weight_decay: Term
) -> Term:
    square, count = row_mean(g * g), s.row_step + 1
    seen = square != 0
    m, v = average(s.exp_avg, betas[0], g), average(s.exp_avg_sq, betas[1], square)
    first, second = (_correction(beta, count) for beta in betas)
    kept = p if weight_decay is None else p * (1 - lr * weight_decay)
    moved = kept - m * (lr / (first * (sqrt(v / second) + eps)))
    s.exp_avg, s.exp_avg_sq = where(seen, m, s.exp_avg), where(seen, v, s.exp_avg_sq)
    s.row_step = where(seen, count, s.row_step)
    return Assign(where(seen, moved, p))


def rowwise_adam(
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    *,
    maximize: bool = False,
) -> Recipe:
    """Adam for embedding tables, with one second moment and one step count for each row.

    ::

        n = n + 1
        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * mean(g**2 over the row)
        p = (1 - lr * weight_decay) * p - lr * (m / (1 - b1**n)) / (sqrt(v / (1 - b2**n)) + eps)

    A step skips each row whose gradient is all zeros. That row's weights and state do not change.
    The bias correction uses the row's own step count, ``row_step`` (n). So a row's first update has
    a size of about ``lr``, even late in training.

    Args:
        lr: The learning rate.
        betas: The coefficients b1 and b2 of the moving averages ``exp_avg`` (m) and ``exp_avg_sq``
            (v).
        eps: Added to ``sqrt(v)``, after bias correction.
        weight_decay: Decoupled weight decay. It applies only to the rows that the step updates.
        maximize: Maximize the objective instead of minimizing it.

    Example:
        >>> import numpy as np, stepwell as sw
        >>> table = np.ones((3, 2))
        >>> opt = sw.Optimizer([table], sw.rowwise_adam(lr=0.1))
        >>> for row in (0, 0, 2):
        ...     opt.step([sw.Rows([row], [[5.0, -5.0]])])
        >>> table[2], opt.state[0]["row_step"]
        (array([0.9, 1.1]), array([2., 0., 1.]))
    """
    return Recipe(rowwise_adam_rule, locals(), "rowwise_adam")
