"""The WordNet example, on a small file in WordNet's format."""

import pytest

from examples import wordnet
from tests.helpers import torchrun


def write_rings(folder, senses):
    for part, name in wordnet.FILES.items():
        lines = ["  1 A licence."]
        for i in range(senses):
            links = [f"@ {(i + 1) % senses} {part} 0000", f"~ {(i - 1) % senses} {part} 0000"]
            lines.append(f"{i} 03 {part} 01 word 0 002 {' '.join(links)} | a gloss")
        (folder / f"data.{name}").write_text("\n".join(lines), encoding="utf-8")


@pytest.mark.slow
def test_deferred_adamw_matches_dense_adamws_metric(tmp_path):
    write_rings(tmp_path, 300)
    links = wordnet.load(tmp_path, held_out=200)
    assert (links.senses, links.kinds, len(links.train)) == (1200, 2, 2200)
    dense, deferred = (wordnet.train(make, links)[0] for make in (wordnet.dense, wordnet.deferred))
    assert dense > 0.2
    assert deferred == pytest.approx(dense, abs=0.005)


@pytest.mark.slow
def test_it_learns_on_two_ranks(tmp_path):
    write_rings(tmp_path, 2600)  # Enough rows to be sharded.
    _, metric, *_ = torchrun(2, wordnet.__file__, str(tmp_path)).split()
    assert float(metric) > 0.2
