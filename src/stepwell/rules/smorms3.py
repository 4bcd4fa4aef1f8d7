"""SMORMS3: RMSprop whose averaging window shortens where the gradient is steady. Funk, 2015."""

from stepwell.graph.ops import Term, minimum
from stepwell.rules.hyperparams import NON_NEGATIVE
from stepwell.rules.parts import root
from stepwell.rules.rule import rule
from stepwell.rules.slots import Slot


@rule(
    state={"memory": Slot(init=1.0), "grad_avg": Slot(), "square_avg": Slot()},
    limits={"eps": NON_NEGATIVE},
)
def smorms3_rule(p: Term, g: Term, s: Term, t: Term, *, lr: Term, eps: Term) -> Term:
    # Not parts.average: r differs by element, and 1 - (1 - r) would lose its low bits.
    r = 1 / (s.memory + 1)
    s.grad_avg = m = (1 - r) * s.grad_avg + r * g
    s.square_avg = v = (1 - r) * s.square_avg + r * g * g
    x = m * m / (v + eps)
    s.memory = 1 + s.memory * (1 - x)
    return g * minimum(x, lr) / root(v, eps)
