"""A few of the random histories. ``python -m tests.lifecycle.histories`` plays any number."""

import pytest

from tests.lifecycle.front_ends import FRONT_ENDS
from tests.lifecycle.histories.history import History

PER_TEST = 10


@pytest.mark.parametrize("first", range(0, 100, PER_TEST))
@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_a_random_history_matches_the_model(front_end, first, tmp_path):
    for seed in range(first, first + PER_TEST):
        History(FRONT_ENDS[front_end], seed, tmp_path).play()
