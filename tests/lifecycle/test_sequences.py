"""Sequences of operations in which one must not lose what an earlier one left pending."""

import copy

import numpy as np
import pytest

from tests.lifecycle.front_ends import FRONT_ENDS, pickled
from tests.lifecycle.histories.model import Gradient
from tests.lifecycle.test_contract import OTHER_TABLE, TABLE, Run

pytestmark = pytest.mark.parametrize("front_end", FRONT_ENDS.values(), ids=FRONT_ENDS)


@pytest.mark.parametrize("how", [copy.copy, copy.deepcopy, pickled])
def test_a_copy_follows_a_write_to_rows_that_the_original_restarted(front_end, how, tmp_path):
    run = Run(front_end, "lookahead", tmp_path)
    run.reset_rows()
    run.ours.go_on_with_copy(how)
    run.write([1, 5], run.draw(2))
    run.check_that_it_goes_on()


def test_restarted_rows_keep_following_writes_under_their_new_numbers(front_end, tmp_path):
    run = Run(front_end, "lookahead", tmp_path)
    run.reset_rows()
    run.replace()  # Rows 1 and 5 become 5 and 0, and row 3 is new.
    run.write([0, 3, 5], run.draw(3))
    run.check_that_it_goes_on()


def test_eval_accepts_a_write_to_restarted_rows(front_end, tmp_path):
    run = Run(front_end, "schedule_free_adamw", tmp_path)
    run.reset_rows()
    run.write([1, 5], run.draw(2))
    run.eval()
    run.check_that_it_goes_on()


@pytest.mark.parametrize("reloads", [False, True], ids=["eval", "state from before eval"])
def test_eval_leaves_an_idle_parameter_its_average(front_end, reloads, tmp_path):
    run = Run(front_end, "schedule_free_adamw", tmp_path)
    run.ours.step([Gradient(run.draw()), None])
    with run.ours.opt.averaged():
        before = run.ours.read(OTHER_TABLE)
    saved = copy.deepcopy(run.ours.opt.state_dict())
    run.ours.eval()
    if reloads:
        run.ours.opt.load_state_dict(saved)
    with run.ours.opt.averaged():
        np.testing.assert_allclose(run.ours.read(OTHER_TABLE), before, rtol=1e-12)


def test_a_bad_row_is_refused_while_a_view_makes_the_steps_dense(front_end, tmp_path):
    run = Run(front_end, "adamw", tmp_path)
    run.ours.defer(TABLE)
    view = run.ours.view(TABLE, slice(None))
    with pytest.raises(IndexError):
        run.ours.step([Gradient(run.draw(2), np.array([0, len(view)])), None])
    run.check_that_it_goes_on()
