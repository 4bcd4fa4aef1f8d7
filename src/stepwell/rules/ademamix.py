"""AdEMAMix: AdamW with a second, very slow momentum."""

from stepwell.graph.ops import Term, exp, log, sqrt, where
from stepwell.rules.hyperparams import BELOW_ONE, NON_NEGATIVE
from stepwell.rules.parts import average, warmed
from stepwell.rules.recipe import Recipe
from stepwell.rules.rule import rule


@rule(
    state=("exp_avg", "exp_avg_slow", "exp_avg_sq"),
    limits={
        "betas": (BELOW_ONE,) * 3,
        **dict.fromkeys(("alpha", "eps", "alpha_warmup", "beta3_warmup"), NON_NEGATIVE),
    },
    switches={"alpha_warmup": 0, "beta3_warmup": 0},
)
def ademamix_rule(
    p: Term,
    g: Term,
    s: Term,
    t: Term,
    *,
    lr: Term,
    betas: Term,
    alpha: Term,
    eps: Term,
    alpha_warmup: Term,
    beta3_warmup: Term,
) -> Term:
    b1, b2, b3 = betas
    if beta3_warmup is not None:  # A half-life is proportional to 1 / log(beta).
        done = t / beta3_warmup
        b3 = where(done < 1, exp(1 / ((1 - done) / log(b1) + done / log(b3))), b3)
    s.exp_avg = fast = average(s.exp_avg, b1, g)
    s.exp_avg_slow = slow = average(s.exp_avg_slow, b3, g, incremental=True)
    s.exp_avg_sq = v = average(s.exp_avg_sq, b2, g, squared=True)
    mix = 1 / (1 - b1**t) * fast + warmed(alpha, t, alpha_warmup) * slow
    root = sqrt(1 - b2**t)
    return (lr * root) * mix / (sqrt(v) + eps * root)


def ademamix(
    lr: float = 1e-3,
    betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
    alpha: float = 5.0,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    *,
    alpha_warmup: float = 0,
    beta3_warmup: float = 0,
    maximize: bool = False,
) -> Recipe:
    """AdEMAMix, as in ``optax.contrib.ademamix``: AdamW with a second, long-term momentum.

    ::

        slow = b3 * slow + (1 - b3) * g
        u = (m / (1 - b1**t) + alpha * slow) / (sqrt(v / (1 - b2**t)) + eps)
        p = (1 - lr * weight_decay) * p - lr * u

    Args:
        lr: The learning rate.
        betas: The coefficients b1, b2 and b3 of the moving averages ``exp_avg`` (m), ``exp_avg_sq``
            (v) and ``exp_avg_slow`` (slow).
        alpha: The factor that multiplies ``slow`` in the step.
        eps: Added to ``sqrt(v)``, after bias correction.
        weight_decay: Decoupled weight decay, as in :func:`adamw`.
        alpha_warmup: The number of steps over which the factor on ``slow`` rises linearly from 0 to
            ``alpha``. 0 means no warm-up. The paper uses the length of the whole run.
        beta3_warmup: The number of steps over which b3 rises from ``betas[0]`` to ``betas[2]``. The
            half-life of ``slow`` grows linearly during these steps. 0 means no warm-up. The paper
            uses the length of the whole run.
        maximize: Maximize the objective instead of minimizing it.

    Example:
        >>> import numpy as np, stepwell as sw
        >>> w = np.ones(2)
        >>> sw.Optimizer([w], sw.ademamix(lr=0.1)).step([np.array([5.0, -20.0])])
        >>> w
        array([0.89995, 1.10005])

    Pagliardini, Ablin and Grangier, "The AdEMAMix optimizer: better, faster, older", 2024.
    """
    return Recipe(ademamix_rule, {**locals(), "decoupled_weight_decay": True}, "ademamix")
