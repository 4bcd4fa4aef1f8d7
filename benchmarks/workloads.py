"""The shapes and sparse batches that are timed."""

from dataclasses import dataclass

import numpy as np
import torch

Shapes = list[tuple[int, ...]]
BATCHES = 16  # A sparse run rotates through this many, so that its rows are not all cached.


def _transformer(width: int, layers: int, tokens: int, positions: int) -> Shapes:
    norm: Shapes = [(width,), (width,)]
    block = [*norm, (width, 3 * width), (3 * width,), (width, width), (width,)]
    block += [*norm, (width, 4 * width), (4 * width,), (4 * width, width), (width,)]
    return [(tokens, width), (positions, width), *block * layers, *norm]


def _resnet18() -> Shapes:
    def convolution(out: int, into: int, size: int) -> Shapes:
        return [(out, into, size, size), (out,), (out,)]

    shapes, into = convolution(64, 3, 7), 64
    for out in (64, 64, 128, 128, 256, 256, 512, 512):
        shapes += convolution(out, into, 3) + convolution(out, out, 3)
        shapes += convolution(out, into, 1) if out != into else []
        into = out
    return [*shapes, (1000, 512), (1000,)]


DENSE: dict[str, Shapes] = {
    "mlp": [(128, 64), (128,), (128, 128), (128,), (10, 128), (10,)],
    "deep": _transformer(32, 24, 256, 64),
    "groups": _transformer(32, 24, 256, 64),
    "resnet18": _resnet18(),
    "gpt2": _transformer(768, 12, 50257, 1024),
    "small-lm": _transformer(128, 12, 4096, 256),
    "blocks": [(768, 2304), (768, 768), (768, 3072), (3072, 768)] * 2,
    "matrices": [(64, 192), (64, 64), (64, 256), (256, 64)] * 4,
}


def parameters(shapes: Shapes, dtype: torch.dtype = torch.float32) -> list[torch.Tensor]:
    """Make random parameters, with random gradients."""
    params = [torch.nn.Parameter(torch.randn(shape).to(dtype)) for shape in shapes]
    for param in params:
        param.grad = torch.randn(param.shape).to(dtype)
    return params


def groups(params: list[torch.Tensor]) -> list[dict]:
    return [{"params": [param], "lr": 1e-3 + 1e-6 * i} for i, param in enumerate(params)]


@dataclass(frozen=True)
class Table:
    height: int
    width: int
    batch: int
    zipf: bool = True
    count: int = 1  # How many such tables a whole iteration has.

    def ids(self, batches: int = BATCHES) -> list[torch.Tensor]:
        """Draw the batches: Zipf(1.05) over shuffled rows, or uniform."""
        rng = np.random.default_rng(0)
        size = (batches, self.batch)
        if not self.zipf:
            return list(torch.from_numpy(rng.integers(self.height, size=size)))
        weights = np.arange(1, self.height + 1) ** -1.05
        ranks = rng.choice(self.height, size, p=weights / weights.sum())
        return list(torch.from_numpy(rng.permutation(self.height)[ranks]))

    def gradients(self) -> list[torch.Tensor]:
        """Make uncoalesced gradients, as ``nn.Embedding(sparse=True)`` does."""
        shape = (self.height, self.width)
        return [
            torch.sparse_coo_tensor(
                ids[None], torch.randn(self.batch, self.width), shape, check_invariants=False
            )
            for ids in self.ids()
        ]


TABLES = {
    "table": Table(2_000_000, 64, 65_536),
    "table-uniform": Table(2_000_000, 64, 65_536, zipf=False),
    "table-small": Table(2_000_000, 16, 4_096),
    "table-narrow": Table(2_000_000, 1, 65_536),
    "table-wide": Table(100_000, 1024, 4_096),
}
LOOKUPS = {
    "table-ranks": Table(1_000_000, 64, 4096, zipf=False),
    "table-few": Table(2_000_000, 64, 4_096),
    "tables": Table(60_000, 16, 1_024, count=26),
    "tables-20": Table(60_000, 20, 1_024, count=26),
    "tables-small": Table(1_000, 16, 1_024, count=26),
    "bags": Table(2_000_000, 64, 4_096 * 20),
    "bags-72": Table(2_000_000, 72, 4_096 * 20),
}
