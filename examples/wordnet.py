"""Predict WordNet's links with a large embedding table: dense AdamW, SparseAdam and ``defer``.

Under ``torchrun --standalone --nproc-per-node 2 examples/wordnet.py``, the ranks share each batch
and the table's rows, and only the deferred run is made.

Debian's package ``wordnet-base`` has the data. G. A. Miller, "WordNet: a lexical database for
English", 1995.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

import stepwell.torch

EPOCHS, BATCH, WIDTH, NEGATIVES, HELD_OUT = 4, 512, 128, 128, 2000
RATE, DECAY = 0.03, 0.01
FILES = {"n": "noun", "v": "verb", "a": "adj", "r": "adv"}


@dataclass
class Links:
    """Each row is a word sense, a kind of link, and the sense that it leads to."""

    train: Tensor
    held_out: Tensor
    senses: int
    kinds: int


def load(folder: Path, held_out: int = HELD_OUT) -> Links:
    senses: dict[tuple[str, str], int] = {}
    kinds: dict[str, int] = {}
    links = set()
    for part, name in FILES.items():
        for line in (folder / f"data.{name}").read_text(encoding="utf-8").splitlines():
            if line.startswith(" "):  # The licence.
                continue
            fields = line.split()
            at = 4 + 2 * int(fields[3], 16)  # Past the words, to the number of links.
            source = senses.setdefault((part, fields[0]), len(senses))
            for i in range(at + 1, at + 1 + 4 * int(fields[at]), 4):
                kind, offset, other = fields[i : i + 3]
                target = senses.setdefault((other.replace("s", "a"), offset), len(senses))
                links.add((source, kinds.setdefault(kind, len(kinds)), target))
    order = torch.randperm(len(links), generator=torch.Generator().manual_seed(0))
    shuffled = torch.tensor(sorted(links))[order]
    return Links(shuffled[held_out:], shuffled[:held_out], len(senses), len(kinds))


class DistMult(nn.Module):
    def __init__(self, links: Links, sparse: bool) -> None:
        super().__init__()
        self.senses = nn.Embedding(links.senses, WIDTH, sparse=sparse)
        self.kinds = nn.Embedding(links.kinds, WIDTH, sparse=sparse)
        nn.init.normal_(self.senses.weight, std=0.01)
        nn.init.ones_(self.kinds.weight)

    def forward(self, links: Tensor) -> Tensor:
        """Return each link's loss, against the batch's other targets and some random ones."""
        others = torch.randint(self.senses.num_embeddings, (NEGATIVES,))
        rows = self.senses(torch.cat([links[:, 0], links[:, 2], others]))
        scores = rows[: len(links)] * self.kinds(links[:, 1]) @ rows[len(links) :].T
        return nn.functional.cross_entropy(scores, torch.arange(len(links)))

    @torch.no_grad()
    def reciprocal_ranks(self, links: Tensor) -> Tensor:
        """Rank each link's target among all senses but its source."""
        scores = self.senses(links[:, 0]) * self.kinds(links[:, 1]) @ self.senses.weight.T
        right = scores.gather(1, links[:, 2:])
        return 1 / (scores.scatter_(1, links[:, :1], -torch.inf) > right).sum(1).add(1)


def dense(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), RATE, weight_decay=DECAY, fused=True)


def lazy(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SparseAdam(model.parameters(), RATE)


def deferred(model: nn.Module) -> torch.optim.Optimizer:
    optimizer = stepwell.torch.AdamW(model.parameters(), RATE, weight_decay=DECAY)
    optimizer.defer(model)
    return optimizer


def train(
    make: Callable[[nn.Module], torch.optim.Optimizer], links: Links, epochs: int = EPOCHS
) -> tuple[float, float]:
    """Return the held-out mean reciprocal rank, and the seconds of training and ranking."""
    torch.manual_seed(0)
    model, start = DistMult(links, sparse=make is lazy), time.perf_counter()
    orders = [torch.randperm(len(links.train)) for _ in range(epochs)]
    batches = [batch for order in orders for batch in links.train[order].split(BATCH)]
    if dist.is_initialized():
        batches = [batch.tensor_split(dist.get_world_size())[dist.get_rank()] for batch in batches]
        stepwell.torch.shard_tables(model)
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = make(model)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    for batch in batches:
        model(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    if dist.is_initialized():  # Ranking needs every row.
        weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
        (model := DistMult(links, sparse=False)).load_state_dict(weights)
    ranks = torch.cat([model.reciprocal_ranks(part) for part in links.held_out.split(BATCH)])
    return float(ranks.mean()), time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("/usr/share/wordnet"))
    torch.sparse.check_sparse_tensor_invariants.disable()  # torch's default, minus its warning.
    links = load(parser.parse_args().folder)
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
        metric, seconds = train(deferred, links)
        if dist.get_rank() == 0:
            print(f"MRR {metric:.4f} in {seconds:.1f} s on {dist.get_world_size()} ranks")
        dist.destroy_process_group()
        return
    print(f"{links.senses:,} senses, {len(links.train):,} links\n\n{'':26}   MRR  seconds")
    runs = {
        "torch AdamW, fused": dense,
        "torch SparseAdam": lazy,
        "stepwell AdamW, deferred": deferred,
    }
    for name, make in runs.items():
        metric, seconds = train(make, links)
        print(f"{name:26}{metric:6.4f}  {seconds:7.1f}", flush=True)


if __name__ == "__main__":
    main()
