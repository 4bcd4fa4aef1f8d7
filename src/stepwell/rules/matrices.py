"""Muon's Newton-Schulz iteration on stacks of matrices, for rules to pass to ``sw.call``."""

from collections.abc import Sequence
from functools import partial

from array_api_compat import array_namespace

from stepwell.graph.ops import Term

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


def polar_express(steps: int) -> list[Coefficients]:
    """Return the Polar Express coefficients for each of ``steps`` Newton-Schulz iterations."""
    *early, last = _POLAR_EXPRESS
    rounds = [(a / _MARGIN, b / _MARGIN**3, c / _MARGIN**5) for a, b, c in early]
    return (rounds + [last] * steps)[:steps]


def newton_schulz(x: Term, a: float, b: float, c: float, steps: float, eps: float) -> Term:
    """Orthogonalize as ``torch.optim.Muon`` does: in bfloat16, with fixed coefficients."""
    return orthogonalized(x, [(a, b, c)] * int(steps), eps, "bfloat16")


def orthogonalized(x: Term, rounds: Sequence[Coefficients], eps: float, dtype: str | None) -> Term:
    """Push the singular values of each matrix in a stack toward 1, by Newton-Schulz iteration.

    Each ``(a, b, c)`` in ``rounds`` computes ``x = a x + (b G + c G G) x``, where G is the smaller
    of x's two Gram matrices. A ``dtype`` of ``None`` means bfloat16 for torch's CUDA tensors, and
    x's own dtype elsewhere.
    """
    # Unbatch a single matrix: a batched product can differ from torch's Muon in the last bit.
    if x.shape[:-2] == (1,):
        return orthogonalized(x[0], rounds, eps, dtype)[None]
    xp, tall = array_namespace(x), x.shape[-2] > x.shape[-1]
    # Most CPUs have no bfloat16 matmul, and emulating it is many times slower.
    dtype = dtype or ("bfloat16" if getattr(x, "is_cuda", False) else None)
    rounded = partial(_rounded, dtype)
    x = rounded(xp.matrix_transpose(x) if tall else x)
    norm = rounded(xp.linalg.vector_norm(x, axis=(-2, -1), keepdims=True))
    x = rounded(x / rounded(xp.maximum(norm, xp.full_like(norm, eps))))
    for a, b, c in rounds:
        gram = rounded(x @ xp.matrix_transpose(x))
        x = rounded(_add_product(a, x, 1.0, rounded(_add_product(b, gram, c, gram, gram)), x))
    return xp.matrix_transpose(x) if tall else x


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


def _add_product(beta: float, x: Term, alpha: float, left: Term, right: Term) -> Term:
    """Return ``beta * x + alpha * left @ right``, by one op if the library has it."""
    if not hasattr(xp := array_namespace(x), "baddbmm"):
        return beta * x + alpha * (left @ right)
    fused = xp.addmm if x.ndim == 2 else xp.baddbmm
    return fused(x, left, right, beta=beta, alpha=alpha)
