"""What each operation does in each situation that an optimizer can be in between steps.

Every operation is tried in every situation, on both front ends. It must either be refused and
change nothing, or do what the independent model does. Then the run goes on beside the model.
"""

import copy
import itertools
import sys
import threading

import numpy as np
import pytest

import stepwell as sw
from tests.helpers import assert_ran_on
from tests.lifecycle.front_ends import FRONT_ENDS, pickled
from tests.lifecycle.histories.history import assert_close
from tests.lifecycle.histories.model import Gradient, Model, Parameter

TABLE, OTHER_TABLE = 0, 1
SHAPE = (6, 3)
OPTIONS = {"ema_decay": 0.75, "monitor": True}


class Run:
    """An optimizer of two tables after a few steps, its model, and a checkpoint of both."""

    def __init__(self, front_end, rule, folder):
        self.rng, self.file, self.front_end = np.random.default_rng(0), folder / "saved", front_end
        self.rules, weights = [rule, rule], [self.draw(), self.draw()]
        self.ours = front_end(self.rules, weights, **OPTIONS)
        self.model = Model(map(Parameter, self.rules, weights), OPTIONS)
        self.train()
        self.step()
        self.step()
        self.checkpoint = copy.deepcopy((self.ours.opt.state_dict(), self.model))
        self.step()

    def draw(self, rows=SHAPE[0]):
        return self.rng.normal(size=(rows, SHAPE[1]))

    def gradients(self):
        return [Gradient(self.draw(2), self.rng.integers(3, size=2)), Gradient(self.draw())]

    def write(self, rows, values, i=TABLE):
        self.ours.write(i, rows, values)
        self.model.params[i].write(rows, values)

    def check_weights(self, ours=None):
        for i, param in enumerate(self.model.params):
            assert_close((ours or self.ours).read(i), param.weights, f"parameter {i}")

    def check_that_it_goes_on(self):
        self.check_weights()
        self.train()
        for _ in range(3):  # Enough for lookahead to use its slow weights.
            self.step()
        assert_ran_on(self.ours.opt, "cpu")
        self.averaged()
        self.check_weights()
        for i, param in enumerate(self.model.params):
            state = self.ours.state(i)
            for name, expected in param.documented_slots(self.model.training).items():
                assert_close(state[name].reshape(np.shape(expected)), expected, name)

    # The operations. Each calls the optimizer first, so that a refusal leaves the model alone.

    def step(self):
        gradients = self.gradients()
        self.ours.step(gradients)
        self.report = self.model.step(gradients)

    def save(self):
        """Save to a file, and go on in a new optimizer from that file and the weights."""
        self.ours.save(self.file)
        weights = [self.ours.read(i) for i in (TABLE, OTHER_TABLE)]
        self.ours = self.front_end(self.rules, weights, **OPTIONS)
        self.ours.load(self.file)

    def load(self):
        state_dict, model = copy.deepcopy(self.checkpoint)
        self.ours.opt.load_state_dict(state_dict)
        self.model = model
        for i, param in enumerate(model.params):
            self.ours.write(i, slice(None), param.weights)

    def copy(self):
        self.ours.go_on_with_copy(copy.copy)

    def deepcopy(self):
        self.ours.go_on_with_copy(copy.deepcopy)

    def pickle(self):
        self.ours.go_on_with_copy(pickled)

    def reset(self):
        self.ours.reset(TABLE)
        self.model.params[TABLE].reset()

    def reset_rows(self):
        self.ours.reset(TABLE, [1, 5])
        self.model.params[TABLE].reset([1, 5])

    def replace(self):
        sources = np.array([5, 4, 3, -1, 2, 1, 0])
        weights = self.ours.read(TABLE)[sources]
        self.ours.replace(TABLE, weights, sources)
        self.model.params[TABLE].replace(weights, sources)

    def defer(self):
        self.ours.defer(OTHER_TABLE)

    def catch_up(self):
        self.ours.opt.catch_up()

    def train(self):
        self.ours.train()
        self.model.switch(training=True)

    def eval(self):
        self.ours.eval()
        self.model.switch(training=False)

    def averaged(self):
        with self.ours.opt.averaged():
            for i, param in enumerate(self.model.params):
                assert_close(self.ours.read(i), param.average, f"the average of {i}")

    def share_memory(self):
        self.ours.opt.share_memory()
        assert all(slot.is_shared() for slot in self.ours.live_state(OTHER_TABLE).values())

    def explain(self):
        assert_ran_on(self.ours.opt, "cpu")

    def norms(self):
        assert_close(self.ours.norms(OTHER_TABLE), self.report.norms[OTHER_TABLE], "the norms")


OPERATIONS = [
    *("step", "save", "load", "copy", "deepcopy", "pickle", "reset", "reset_rows", "replace"),
    *("defer", "catch_up", "train", "eval", "averaged", "share_memory", "explain", "norms"),
]
# Those that leave the weights and the state as they were.
OBSERVERS = ["defer", "catch_up", "train", "averaged", "explain", "norms"]

every_operation = pytest.mark.parametrize(
    ("front_end", "operation"),
    [
        (front_end, operation)
        for front_end, operation in itertools.product(FRONT_ENDS, OPERATIONS)
        if (front_end, operation) != ("arrays", "share_memory")  # Only torch has it.
    ],
)


@pytest.fixture
def start(front_end, tmp_path):
    """A function that starts a run of a rule."""
    return lambda rule: Run(FRONT_ENDS[front_end], rule, tmp_path)


@every_operation
@pytest.mark.parametrize("rule", ["schedule_free_adamw", "lookahead"])
def test_after_a_step(start, operation, rule):
    run = start(rule)
    getattr(run, operation)()
    run.check_that_it_goes_on()


@every_operation
def test_inside_averaged_only_observers_are_allowed(start, operation):
    run = start("schedule_free_adamw")
    with run.ours.opt.averaged():
        if operation in OBSERVERS:
            getattr(run, operation)()
        else:
            with pytest.raises(RuntimeError, match="averaged"):
                getattr(run, operation)()
        for i, param in enumerate(run.model.params):
            assert_close(run.ours.read(i), param.average, f"the average of {i}")
    run.check_that_it_goes_on()


def do_in_eval_mode(run, operation):
    if operation == "step":
        with pytest.raises(RuntimeError, match="eval mode"):
            run.step()
    else:
        getattr(run, operation)()


@every_operation
def test_in_eval_mode_only_a_step_is_refused(start, operation):
    run = start("schedule_free_adamw")
    run.eval()
    do_in_eval_mode(run, operation)
    run.check_that_it_goes_on()


@every_operation
@pytest.mark.parametrize("weights_mode", ["train", "eval"])
def test_after_a_load_the_optimizer_takes_the_weights_mode(start, operation, weights_mode):
    run = start("schedule_free_adamw")
    getattr(run, "eval" if weights_mode == "train" else "train")()
    state_dict = copy.deepcopy(run.ours.opt.state_dict())
    getattr(run, weights_mode)()
    run.ours.opt.load_state_dict(state_dict)
    if weights_mode == "eval":
        do_in_eval_mode(run, operation)
    else:
        getattr(run, operation)()
    run.check_that_it_goes_on()


@every_operation
@pytest.mark.parametrize("rule", ["schedule_free_adamw", "adamw"])
def test_a_table_that_is_behind_gives_the_dense_result(start, operation, rule):
    run = start(rule)
    run.ours.defer(TABLE)
    for _ in range(3):
        run.step()
    assert "only the rows that have a gradient" in str(sw.explain(run.ours.opt))
    getattr(run, operation)()
    run.check_that_it_goes_on()


@every_operation
@pytest.mark.parametrize("rows", [None, [1, 4]], ids=["whole", "rows"])
def test_state_follows_weights_that_are_written_after_reset(start, operation, rows):
    run = start("lookahead")
    run.ours.reset(TABLE, rows)
    run.model.params[TABLE].reset(rows)
    run.write(rows or slice(None), run.draw(len(rows)) if rows else run.draw())
    getattr(run, operation)()
    run.check_that_it_goes_on()


class SteppingThread(threading.Thread):
    """Calls a function that takes a step until its ``with`` block ends, and counts the steps."""

    def __init__(self, step):
        super().__init__()
        self.step, self.steps, self.errors = step, 0, []
        self.has_stepped, self.must_stop = threading.Event(), False

    def run(self):
        while not self.must_stop:
            try:
                self.step()
                self.steps += 1
            except Exception as error:
                self.errors.append(error)
            self.has_stepped.set()

    def wait_for_a_step(self):
        self.has_stepped.clear()
        assert self.has_stepped.wait(60)

    def __enter__(self):
        self.interval = sys.getswitchinterval()
        sys.setswitchinterval(1e-5)  # So that the threads take turns in the middle of calls.
        self.start()
        return self

    def __exit__(self, *_):
        self.must_stop = True
        self.join()
        sys.setswitchinterval(self.interval)


def take_model_to(model, gradients, count):
    while model.params[TABLE].count < count:
        model.step(gradients)


@pytest.mark.parametrize("operation", ["save", "deepcopy", "pickle"])
@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_while_another_thread_steps_a_snapshot_holds_one_whole_step(start, operation):
    run = start("adagrad")  # Its state does not depend on the weights, which are not locked.
    gradients, snapshots = [Gradient(run.draw()), Gradient(run.draw())], []
    with SteppingThread(lambda: run.ours.step(gradients)) as thread:
        for _ in range(5):
            thread.wait_for_a_step()
            if operation == "save":
                run.ours.save(run.file)
                snapshot = run.front_end(run.rules, [run.draw(), run.draw()], **OPTIONS)
                snapshot.load(run.file)
            else:
                snapshot = copy.copy(run.ours)
                snapshot.go_on_with_copy(pickled if operation == "pickle" else copy.deepcopy)
            snapshots.append([snapshot.state(i) for i in (TABLE, OTHER_TABLE)])
    assert thread.errors == []
    for states in snapshots:
        take_model_to(run.model, gradients, states[TABLE]["step"])
        for state, param in zip(states, run.model.params, strict=True):
            assert state["step"] == param.count
            assert_close(state["sum"], param.slots["sum"], "the saved sum")


@pytest.mark.parametrize(
    ("front_end", "operation"),
    [case for case in every_operation.args[1] if case[1] not in ("step", "load")],
)
def test_while_another_thread_steps_no_step_is_lost_or_torn(start, operation):
    """The operation is on the first table, and the other thread steps only the second."""
    run = start("schedule_free_adamw")
    ours, gradients = run.ours, [None, Gradient(run.draw())]

    def swap_in_and_out():
        with ours.opt.averaged():
            pass

    calls = {
        "save": lambda: ours.save(run.file),
        "copy": lambda: copy.copy(ours.opt),
        "deepcopy": lambda: copy.deepcopy(ours.opt),
        "pickle": lambda: pickled(ours.opt),
        "reset": lambda: ours.reset(TABLE),
        "reset_rows": lambda: ours.reset(TABLE, [1]),
        "replace": lambda: ours.replace(TABLE, run.draw()),
        "defer": lambda: ours.defer(OTHER_TABLE),
        "catch_up": ours.opt.catch_up,
        "train": ours.train,
        "eval": lambda: (ours.eval(), ours.train()),
        "averaged": swap_in_and_out,
        "share_memory": lambda: ours.opt.share_memory(),
        "explain": lambda: sw.explain(ours.opt),
        "norms": lambda: ours.norms(OTHER_TABLE),
    }
    with SteppingThread(lambda: ours.step(gradients)) as thread:
        for _ in range(5):
            thread.wait_for_a_step()
            calls[operation]()
    refusal = {"eval": "eval mode", "averaged": "averaged"}.get(operation)
    assert [error for error in thread.errors if not (refusal and refusal in str(error))] == []
    for _ in range(thread.steps):
        run.model.step(gradients)
    param = run.model.params[OTHER_TABLE]
    assert ours.state(OTHER_TABLE)["step"] == param.count
    assert_close(ours.read(OTHER_TABLE), param.weights, "the table that was stepped")


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_a_table_that_is_behind_refuses_to_become_lazy_and_loses_nothing(start):
    run = start("adamw")
    run.ours.defer(TABLE)
    run.step()
    run.ours.edit(TABLE, "lazy", True)
    with pytest.raises(ValueError, match="lazy"):
        run.step()
    run.ours.edit(TABLE, "lazy", False)
    run.check_that_it_goes_on()


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_a_step_without_gradients_moves_only_the_average(start):
    run = start("adamw")
    run.ours.defer(TABLE)
    run.step()
    run.ours.step([None, None])
    run.model.step([None, None])
    run.check_that_it_goes_on()


@pytest.mark.parametrize("is_deferred", [False, True])
@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_pruning_without_rows_is_refused_if_it_would_misplace_the_state(start, is_deferred):
    run = start("adamw")
    if is_deferred:
        run.ours.defer(TABLE)
        run.step()
    with pytest.raises(ValueError, match=r"the new row 1 is an old row .* Pass `rows`"):
        run.ours.replace(TABLE, run.ours.read(TABLE)[[0, 2, 4]])
    run.check_that_it_goes_on()


@pytest.mark.parametrize("passed_over", [0, np.nan])
@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_pruning_without_rows_is_noticed_after_a_row_that_proves_nothing(start, passed_over):
    run = start("adamw")
    run.write([1], np.full((1, SHAPE[1]), passed_over, float))
    with pytest.raises(ValueError, match="the new row 1 is an old row"):
        run.ours.replace(TABLE, run.ours.read(TABLE)[[1, 3]])


@pytest.mark.parametrize("weights", ["the first rows", "zeros", "random"])
@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_shrinking_without_rows_keeps_the_state_of_the_first_rows(start, weights):
    run = start("adamw")
    run.write([5], np.zeros((1, SHAPE[1])))
    before = run.ours.state(TABLE)["exp_avg"]
    new = {"zeros": np.zeros((3, SHAPE[1])), "random": run.draw(3)}
    run.ours.replace(TABLE, new.get(weights, run.ours.read(TABLE)[:3]))
    assert np.array_equal(run.ours.state(TABLE)["exp_avg"], before[:3])
