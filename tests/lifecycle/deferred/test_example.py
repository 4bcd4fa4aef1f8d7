"""The WordNet example, on a small file in WordNet's format."""

import pytest

from examples import wordnet


@pytest.mark.slow
def test_deferred_adamw_matches_dense_adamws_metric(tmp_path):
    for part, name in wordnet.FILES.items():
        lines = ["  1 A licence."]
        for i in range(300):
            links = [f"@ {(i + 1) % 300} {part} 0000", f"~ {(i - 1) % 300} {part} 0000"]
            lines.append(f"{i} 03 {part} 01 word 0 002 {' '.join(links)} | a gloss")
        (tmp_path / f"data.{name}").write_text("\n".join(lines), encoding="utf-8")
    links = wordnet.load(tmp_path, held_out=200)
    assert (links.senses, links.kinds, len(links.train)) == (1200, 2, 2200)
    dense, deferred = (wordnet.train(make, links)[0] for make in (wordnet.dense, wordnet.deferred))
    assert dense > 0.2
    assert deferred == pytest.approx(dense, abs=0.005)
