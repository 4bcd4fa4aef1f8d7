"""How the cost for each tensor or group of each method grows with their number."""

from collections.abc import Iterator
from functools import partial

import stepwell.torch as optim
from benchmarks.sweep.methods import OWN, SHARED, add_groups
from benchmarks.sweep.rows import seconds_of_side
from benchmarks.workloads import parameters

COUNTS = 1000, 10_000


def costs() -> Iterator[tuple[str, list[float]]]:
    """Yield each method's name, and its seconds for each tensor at each of ``COUNTS``."""
    sides = {name: partial(work, optim.AdamW) for name, (work, _, _) in SHARED.items()}
    sides["add_param_group"] = partial(add_groups, optim.AdamW, most=None)
    sides |= {
        name: lambda x, f=f: f(x)[0] for name, (f, _) in OWN.items() if name != "share_memory"
    }
    for name, build in sides.items():
        found = []
        for count in COUNTS:
            side = build(parameters([(4, 3)] * count))
            found.append(min(seconds_of_side(side) for _ in range(3)) / count)
        yield name, found
