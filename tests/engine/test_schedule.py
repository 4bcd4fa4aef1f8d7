"""What ranks rely on in a schedule, and the checks that a replayed step makes."""

import itertools

import pytest

from stepwell.jobs.counts import is_valid_count
from stepwell.jobs.spans import Spans
from stepwell.plan.options import GUARDS, guards_of
from stepwell.plan.schedule import Agree, Needs, collectives, schedule

FLAG = (False, True)


@pytest.mark.parametrize("exchanges", range(3))
@pytest.mark.parametrize("norms", FLAG)
def test_ranks_have_the_same_collectives_whatever_they_have_bound(exchanges, norms):
    guards = [guards_of(dict.fromkeys(GUARDS) | {"clip_norm": limit}) for limit in (None, 1.0)]
    found = set()
    for guard, found_inf, calls, *local in itertools.product(guards, FLAG, range(4), *[FLAG] * 4):
        phases = collectives(
            schedule(Needs(guard, found_inf, calls, True, exchanges, norms, *local))
        )
        assert isinstance(phases[0], Agree)
        found.add(tuple(phases[1:]))
    assert [len(rest) for rest in found] == [exchanges + 1 + norms]


def test_spans_overlap_the_ranges_that_share_a_byte_with_them():
    pairs = [(-4, -2), (2, 4), (4, 5), (8, 11)]
    written = {byte for pair in pairs for byte in range(*pair)}
    for low, high in itertools.combinations_with_replacement(range(-6, 14), 2):
        expected = not written.isdisjoint(range(low, high))
        assert Spans(pairs).overlap(low, high) == expected
        assert Spans(pairs).overlap([0, low], [2, high]) == expected
        assert not Spans().overlap(low, high)
    assert not Spans(pairs).overlap([], [])


@pytest.mark.parametrize(("dtype", "limit"), [("float32", 2.0**24), ("float64", 2.0**53)])
def test_the_range_of_a_count(dtype, limit):
    assert all(is_valid_count(value, dtype) for value in (0.0, 1.0, limit - 1))
    assert not any(is_valid_count(x, dtype) for x in (-1.0, 0.5, limit, float("inf"), float("nan")))
    assert not is_valid_count(1.0, "float16")
