"""Lazy Adam for embedding tables, which updates only the rows that a sparse gradient lists."""

from stepwell.graph.ops import Term
from stepwell.rules.adam import general_adam
from stepwell.rules.hyperparams import BELOW_ONE, NON_NEGATIVE
from stepwell.rules.rule import Policy, rule


@rule(
    state=("exp_avg", "exp_avg_sq"), limits={"betas": (BELOW_ONE, BELOW_ONE), "eps": NON_NEGATIVE}
)
def lazy_adam(p: Term, g: Term, s: Term, t: Term, *, lr: Term, betas: Term, eps: Term) -> Term:
    b1, b2 = betas
    form = {"eps_hat": True, "incremental": True}
    return general_adam(p, g, s, t, lr=lr, beta1=b1, beta2=b2, eps=eps, **form)


lazy_adam.policy = Policy(lazy=True)
