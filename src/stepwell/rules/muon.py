"""Muon: momentum whose singular values are pushed toward 1."""

from typing import Literal

from stepwell.graph.calls import BFLOAT16, call
from stepwell.graph.ops import Term, maximum, sqrt
from stepwell.rules.hyperparams import FINITE, NON_NEGATIVE
from stepwell.rules.matrices import newton_schulz
from stepwell.rules.parts import average
from stepwell.rules.recipe import Recipe
from stepwell.rules.rule import rule

_ADJUSTMENTS = frozenset({None, "original", "match_rms_adamw", "spectral_unclamped"})


@rule(
    state="momentum_buffer",
    limits={
        **dict.fromkeys(("weight_decay", "momentum", "eps"), NON_NEGATIVE),
        "ns_coefficients": (FINITE,) * 3,
        "ns_steps": range(100),
        "adjust_lr_fn": _ADJUSTMENTS,
    },
    switches={"weight_decay": 0},
)
def muon_rule(
    p: Term,
    g: Term,
    s: Term,
    t: Term,
    *,
    lr: Term,
    weight_decay: Term,
    momentum: Term,
    nesterov: bool = True,
    ns_coefficients: Term,
    eps: Term,
    ns_steps: Term,
    adjust_lr_fn: str | None = None,
) -> Term:
    if p.ndim != 2:
        raise ValueError(
            f"Muon only supports 2D parameters, got a {p.ndim}D one. Give that parameter to AdamW; "
            "stepwell.torch.MuonAdamW(model) does so for you"
        )
    s.momentum_buffer = m = average(s.momentum_buffer, momentum, g, incremental=True)
    u = average(m, momentum, g, incremental=True) if nesterov else m
    rows, columns = p.shape
    if adjust_lr_fn == "match_rms_adamw":
        gain = 0.2 * sqrt(maximum(rows, columns))
    else:
        gain = sqrt(maximum(rows / columns, 0 if adjust_lr_fn == "spectral_unclamped" else 1))
    step = (lr * gain) * call(newton_schulz, u, *ns_coefficients, ns_steps, eps, precision=BFLOAT16)
    return step if weight_decay is None else step + lr * (weight_decay * p)


def muon(
    lr: float = 1e-3,
    weight_decay: float = 0.1,
    momentum: float = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
    eps: float = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: Literal["original", "match_rms_adamw", "spectral_unclamped"] | None = None,
) -> Recipe:
    """Muon, as in ``torch.optim.Muon``: orthogonalized momentum, for 2-D parameters.

    ::

        m = momentum * m + (1 - momentum) * g
        u = newton_schulz(momentum * m + (1 - momentum) * g if nesterov else m)
        p = (1 - lr * weight_decay) * p - lr * gain * u

    Args:
        lr: The learning rate.
        weight_decay: Decoupled weight decay, as in :func:`adamw`.
        momentum: The coefficient of the moving average of the gradients, ``momentum_buffer`` (m).
        nesterov: Use Nesterov momentum.
        ns_coefficients: ``(a, b, c)``. Each Newton-Schulz iteration maps every singular value x of
            the matrix to ``a * x + b * x**3 + c * x**5``.
        eps: Before the iterations, the matrix is divided by ``max(its norm, eps)``.
        ns_steps: The number of Newton-Schulz iterations. They run in bfloat16.
        adjust_lr_fn: Sets ``gain`` for a matrix of shape (A, B):

            - ``None`` or ``"original"``: ``sqrt(max(1, A / B))``.
            - ``"spectral_unclamped"``: ``sqrt(A / B)``.
            - ``"match_rms_adamw"``: ``0.2 * sqrt(max(A, B))``. With this gain, you can reuse
              AdamW's learning rate.

    Example:
        >>> import numpy as np, stepwell as sw
        >>> w = np.zeros((2, 2))
        >>> sw.Optimizer([w], sw.muon(lr=1.0)).step([np.diag([5.0, -20.0])])
        >>> w.round()
        array([[-1.,  0.],
               [ 0.,  1.]])

    Jordan et al., "Muon: an optimizer for hidden layers in neural networks", 2024.
    """
    return Recipe(muon_rule, locals(), "muon")
