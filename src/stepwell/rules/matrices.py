"""Muon's Newton-Schulz iteration on stacks of matrices, for rules to pass to ``sw.call``."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from array_api_compat import array_namespace

from stepwell.graph.ops import Term
from stepwell.rules.products import add_product, symmetric_product

Coefficients = tuple[float, float, float]

# The coefficients of the best odd quintic for each iteration, for singular values from 0.001 to 1.
# Further iterations repeat the last row. Amsel et al., "The Polar Express", 2025.
_POLAR_EXPRESS = (
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
    (1.8750014808534479, -1.2500016453999487, 0.3750001645474248),
    (1.875, -1.25, 0.375),
)
# A safety factor. Each quintic diverges above its range, and rounding can push a singular value
# there.
_MARGIN = 1.01
_OBLONG = 1.5  # From this ratio of a matrix's sides, rounds on its Gram matrix take fewer products.
# How large those rounds may let the rounding error of an eigenvalue grow. This allows five of
# Muon's usual rounds in float32, and one in bfloat16.
_MOST_NOISE = 0.03
_BFLOAT16_EPSILON = 2.0**-7


def polar_express(steps: int) -> list[Coefficients]:
    """Return the Polar Express coefficients for each of ``steps`` Newton-Schulz iterations."""
    *early, last = _POLAR_EXPRESS
    rounds = [(a / _MARGIN, b / _MARGIN**3, c / _MARGIN**5) for a, b, c in early]
    return (rounds + [last] * steps)[:steps]


def newton_schulz(x: Term, a: float, b: float, c: float, steps: float, eps: float) -> Term:
    """Orthogonalize with the very arithmetic of ``torch.optim.Muon``, in bfloat16."""
    # Unbatch a single matrix: a batched product can differ from torch's Muon in the last bit.
    if x.shape[:-2] == (1,):
        return newton_schulz(x[0], a, b, c, steps, eps)[None]
    xp, tall, rounded = array_namespace(x), x.shape[-2] > x.shape[-1], _bfloat16
    x = rounded(xp.matrix_transpose(x) if tall else x)
    norm = rounded(xp.linalg.vector_norm(x, axis=(-2, -1), keepdims=True))
    x = rounded(x / rounded(xp.maximum(norm, xp.full_like(norm, eps))))
    for _ in range(int(steps)):
        gram = rounded(x @ xp.matrix_transpose(x))
        x = rounded(add_product(a, x, 1.0, rounded(add_product(b, gram, c, gram, gram)), x))
    return xp.matrix_transpose(x) if tall else x


def orthogonalized(
    x: Term, rounds: Sequence[Coefficients], eps: float, dtype: str | None, gain: float = 1.0
) -> Term:
    """Push the singular values of each matrix in a stack toward ``gain``, by Newton-Schulz.

    Each ``(a, b, c)`` in ``rounds`` computes ``x = a x + (b G + c G G) x``, where G is the smaller
    of x's two Gram matrices. A ``dtype`` of ``None`` means bfloat16 for torch's CUDA tensors, and
    x's own dtype elsewhere.
    """
    if x.shape[:-2] == (1,):  # One matrix has faster products than a batch of one.
        return orthogonalized(x[0], rounds, eps, dtype, gain)[None]
    xp, tall = array_namespace(x), x.shape[-2] > x.shape[-1]
    dtype = dtype or ("bfloat16" if getattr(x, "is_cuda", False) else None)
    rounded = partial(_rounded, dtype)
    x = rounded(x)
    norm = rounded(xp.linalg.vector_norm(x, axis=(-2, -1), keepdims=True))
    x = rounded(x / rounded(xp.maximum(norm, xp.full_like(norm, eps))))
    epsilon = _BFLOAT16_EPSILON if dtype == "bfloat16" else float(xp.finfo(x.dtype).eps)
    is_oblong = max(x.shape[-2:]) >= _OBLONG * min(x.shape[-2:])
    stages = _stages(rounds, _MOST_NOISE / epsilon if is_oblong else 0)
    for number, stage in enumerate(stages, 1):
        flipped = xp.matrix_transpose(x)
        gram = rounded(symmetric_product(*((flipped, x) if tall else (x, flipped))))
        a, factor = _combined(gram, stage, rounded)
        scale = gain if number == len(stages) else 1.0
        x = rounded(add_product(scale * a, x, scale, *((x, factor) if tall else (factor, x))))
    return x if stages else gain * x


def _stages(rounds: Sequence[Coefficients], most_growth: float) -> list[list[Coefficients]]:
    """Divide the rounds into stages, each of which works on one Gram matrix.

    Rounding gives a Gram matrix tiny negative eigenvalues. Each round multiplies those by about
    ``a**2``, and large ones diverge. So a stage ends before that product exceeds ``most_growth``.
    """
    stages, growth = list[list[Coefficients]](), math.inf
    for one in rounds:
        growth *= (step := max(one[0] ** 2, 2))
        if growth > most_growth:
            stages.append([])
            growth = step
        stages[-1].append(one)
    return stages


def _combined(
    gram: Term, rounds: Sequence[Coefficients], rounded: Callable[[Term], Term]
) -> tuple[float, Term]:
    """Return ``a`` and ``F`` such that these rounds take x to ``a x + F x``, given its Gram matrix.

    Each round multiplies x by a polynomial in the Gram matrix, and the Gram matrix by that
    polynomial's square. So only the small square matrices are needed. They commute, so all their
    products are symmetric.
    """
    scale, total = 1.0, None
    for number, (a, b, c) in enumerate(rounds, 1):
        factor = rounded(symmetric_product(gram, gram, c, b, gram))
        if number < len(rounds):
            half = symmetric_product(factor, gram, 1.0, a, gram)
            gram = symmetric_product(factor, half, 1.0, a, half)
        if total is not None:
            factor = symmetric_product(factor, total, 1.0, 1.0, a * total + scale * factor)
        scale, total = scale * a, factor
    return scale, total


def _rounded(dtype: str | None, x: Term) -> Term:
    if dtype == "bfloat16":
        return _bfloat16(x)
    xp = array_namespace(x)
    return xp.astype(x, getattr(xp, dtype), copy=False) if dtype else x


def _bfloat16(x: Term) -> Term:
    """Round to the nearest bfloat16 value.

    A library with ``baddbmm`` (torch) gets a real bfloat16 array. Others get the rounded values in
    float32.
    """
    xp = array_namespace(x)
    if hasattr(xp, "baddbmm"):
        return xp.astype(x, xp.bfloat16, copy=False)
    x = xp.astype(x, xp.float32, copy=False)
    bits = x.view(xp.int32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000
    # The added difference is zero. It lets autodiff through, since bit operations have no
    # derivative.
    return xp.where(xp.isfinite(x), rounded.view(xp.float32) + (x - bits.view(xp.float32)), x)
