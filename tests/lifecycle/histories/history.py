"""A random sequence of calls, made on an optimizer and on the model of one.

A check can hide a fault, since reading a deferred table catches it up. So the check that follows
every move reads only what is never behind, and reading the rest is a move like any other.
"""

import contextlib
import copy
import warnings
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import stepwell as sw
from stepwell.lifecycle.strategy import Chooser, Strategy
from tests.lifecycle.front_ends import Torch, pickled
from tests.lifecycle.histories.model import RULES, Gradient, Model, Parameter

MOVES = 14  # In a history, besides the steps between them.
SHAPES = [(7, 3), (5, 3), (4,), (6, 3)]  # The last is for a group that is added.
# Each set of options needs kernels of its own for each rule, so there are only a few.
OPTIONS = [
    {},
    {"ema_decay": 0.75},
    {"clip_norm": 4.0, "ema_decay": 0.75, "monitor": True},
    {"skip_nonfinite": True},
    {"monitor": True},
]
EDITS = {
    "lr": [0.0, 0.03, 0.2],
    "weight_decay": [0.02, 0.1],
    "momentum": [0.5, 0.9],
    "eps": [1e-3, 0.1],
    "lazy": [False, True],
}
OPTION_EDITS = {"clip_norm": [2.0, 50.0], "ema_decay": [0.5, 0.9]}
# How often each move is made, relative to the others. Each is a method of `History`.
FREQUENCIES = {
    "edit": 3,
    "edit_option": 1,
    "turn_off_option": 1,
    "defer": 3,
    "catch_up": 1,
    "look_up": 3,
    "read_weights": 1,
    "read_state": 1,
    "keep_view": 1,
    "drop_views": 2,
    "write": 3,
    "reset": 4,
    "replace": 2,
    "train": 1,
    "eval": 3,
    "averaged": 3,
    "save": 2,
    "save_in_other_mode": 1,
    "load": 2,
    "copy": 2,
    "drop_optimizer": 0.5,
    "explain": 0.5,
    "bad_call": 2,
}
TORCH_FREQUENCIES = {"add_param_group": 1, "share_memory": 1, "step_in_backward": 3}


def assert_close(actual, expected, what):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape, f"{what} has shape {actual.shape}, not {expected.shape}"
    close = abs(actual - expected) <= 1e-9 * (1 + abs(expected))
    assert close.all(), f"{what} is\n{actual}\nbut should be\n{expected}"


@contextlib.contextmanager
def refused(error_type):
    try:
        yield
    except error_type:
        return
    raise AssertionError(f"the call did not raise {error_type.__name__}")


class Checkpoint(NamedTuple):
    model: Model
    open_rows: list
    state_dict: Any  # None if it is in the file.


class History:
    """One seed's calls on one front end.

    Attributes:
        open_rows: For each parameter, a mask of the rows for which the docs leave open what a
            write without ``reset`` does to the slots that hold weights. No such write is made.
        written: Whether the weights were written since the last step, so that a schedule-free
            ``eval()`` may be refused.
        shared: Whether ``share_memory()`` may have an effect on this optimizer.
        just_loaded: Whether the optimizer may have yet to compare the weights with a checkpoint.
    """

    def __init__(self, front_end, seed, folder):
        self.front_end, self.seed, self.file = front_end, seed, folder / "checkpoint"
        self.rng, self.log = np.random.default_rng(seed), []
        self.frequencies = FREQUENCIES | (TORCH_FREQUENCIES if front_end is Torch else {})
        rules = [self.pick([*RULES]) for _ in range(3)]
        rules = rules[:1] * 3 if self.chance(0.5) else rules
        weights, options = list(map(self.draw, SHAPES[:3])), self.pick(OPTIONS)
        self.ours = front_end(rules, weights, **options)
        self.start_model(weights, options)
        self.checkpoint, self.views = None, []
        self.log.append(f"{rules} with {options}")

    def start_model(self, weights, options):
        self.model = Model(map(Parameter, self.ours.rules, weights), options)
        self.open_rows = [np.zeros(len(one), bool) for one in weights]
        self.written = self.shared = self.just_loaded = False

    def play(self):
        names, shares = list(self.frequencies), np.array([*self.frequencies.values()])
        moves = ["defer"] if self.chance(0.6) else []
        for move in self.rng.choice(names, MOVES, p=shares / shares.sum()):
            moves += [move, *["step"] * self.pick([0, 0, 0, 1, 1, 3])]
        with warnings.catch_warnings(), self.strategies_at_random():
            warnings.filterwarnings("error", "stepwell")
            warnings.filterwarnings("ignore", "stepwell: a step was skipped")
            try:
                for move in [*moves, "step", "read_weights", "read_state"]:
                    self.log.append(str(move))
                    getattr(self, move)()
                    self.check()
            except Exception as error:
                error.add_note(f"In history {self.seed} on {self.front_end.name}:")
                error.add_note("\n".join(f"  {line}" for line in self.log))
                raise

    def strategies_at_random(self):
        """Have a table without ``always`` change how it is stepped, at random and very often."""

        def choose(chooser, size):
            mode = Strategy.LAG if chooser.always else self.pick([*Strategy, Strategy.LAG])
            chooser._start(mode, self.pick([1, 2, 3]), "of chance")

        return mock.patch.multiple(Chooser, choose=choose, restart=choose)

    def note(self, *details):
        self.log[-1] += "".join(f" {detail}" for detail in details)

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability):
        return self.rng.random() < probability

    def draw(self, shape):
        return self.rng.normal(size=shape)

    def pick_param(self):
        """Return a position and the model's parameter there. It is most often the first table."""
        i = 0 if self.chance(0.4) else int(self.rng.integers(len(self.model.params)))
        self.note(i)
        return i, self.model.params[i]

    def pick_rows(self, param):
        rows = np.flatnonzero(self.rng.random(len(param.weights)) < 0.4)
        self.note(rows)
        return rows

    def check(self):
        for i, param in enumerate(self.model.params):
            if i not in self.ours.deferred:
                assert_close(self.ours.read(i), param.weights, f"parameter {i}")
        for i, rows, view in self.views:
            expected = self.model.params[i].weights[rows]
            assert_close(self.ours.to_numpy(view), expected, f"a view of parameter {i}")

    # Steps

    def draw_gradients(self):
        gradients = []
        usual = self.chance(0.6)  # Steps that are alike let the optimizer replay its last one.
        for i, param in enumerate(self.model.params):
            shape = param.weights.shape
            kinds = ["dense", "missing", *(["rows", "rows"] if len(shape) > 1 else [])]
            kind = ("dense" if i else "rows") if usual else self.pick(kinds)
            if kind == "rows":
                ids = self.rng.integers(shape[0], size=self.pick([0, 1, 2, 3, 3]))
                gradients.append(Gradient(self.draw((len(ids), *shape[1:])), ids))
            else:
                gradients.append(Gradient(self.draw(shape)) if kind == "dense" else None)
        if not any(gradients):
            return self.draw_gradients()
        if self.model.skips_nonfinite and self.chance(0.15):
            spoilt = self.pick([gradient for gradient in gradients if gradient])
            spoilt.values.reshape(-1)[:1] = self.pick([np.inf, np.nan])
            self.note("spoilt")
        self.note([g and ("dense" if g.ids is None else g.ids.tolist()) for g in gradients])
        return gradients

    def step(self):
        other_way = self.chance(0.4)
        self.note("the other way" if other_way else "")
        self.take_step(lambda gradients: self.ours.step(gradients, other_way))

    def step_in_backward(self):
        if self.model.skips_nonfinite:
            with refused(ValueError if self.model.can_step else Exception):
                self.ours.step_in_backward(self.draw_gradients())
        else:
            # The limit decides which parameters step in the pass, and which after it.
            limit = int(self.rng.choice([0, 100, 400, 1 << 22]))
            with mock.patch("stepwell.torch.stepping.backward.MOST_BYTES_KEPT", limit):
                self.take_step(self.ours.step_in_backward)

    def take_step(self, step):
        gradients, model, opt = self.draw_gradients(), self.model, self.ours.opt
        if not model.can_step:
            if self.chance(0.3):
                self.note("in eval mode")
                with refused(RuntimeError):
                    step(gradients)
                return
            self.note("after train()")
            self.train()
        skipped_before = opt.skipped_steps
        step(gradients)
        self.forget_restarts()
        report = model.step(gradients)
        if self.chance(0.1):
            assert sw.explain(opt).backends == {"cpu"}
        assert opt.skipped_steps - skipped_before == report.skipped
        if report.skipped:
            assert not np.isfinite(opt.grad_norm)
            return
        for i, (param, gradient) in enumerate(zip(model.params, gradients, strict=True)):
            # An idle row's average is caught up later, from the weight that the row has then.
            lags = ~param.visited_rows(gradient) & ("ema_decay" in model.options)
            self.open_rows[i] = lags | (param.count == 0)
        self.written = False
        if model.skips_nonfinite:
            assert_close(opt.grad_norm, report.grad_norm, "grad_norm")
        if model.options.get("monitor"):
            for i, expected in enumerate(report.norms):
                known = 1 if i in self.ours.deferred else 3  # The others depend on what is behind.
                assert_close(self.ours.norms(i)[:known], expected[:known], f"the norms of {i}")

    # Settings

    def edit(self):
        i, param = self.pick_param()
        names = [name for name in EDITS if name in param.hyperparams]
        name = self.pick(names[:-1] if i in self.ours.deferred else [*names, "lazy"])
        param.hyperparams[name] = value = self.pick(EDITS[name])
        self.note(name, value)
        self.ours.edit(i, name, value)

    def edit_option(self):
        for name in sorted(OPTION_EDITS.keys() & self.model.options.keys()):
            self.model.options[name] = value = self.pick(OPTION_EDITS[name])
            self.note(name, value)
            self.ours.edit_all(name, value)

    def turn_off_option(self):
        """Turn an option off, and most often resume in an optimizer that is built with it."""
        if not self.model.options:
            return
        name = self.pick(sorted(self.model.options))
        self.note(name)
        self.model.turned_off[name] = self.model.options.pop(name)
        self.ours.edit_all(name, None)
        if self.chance(0.7):
            self.note("and resume")
            self.save()
            self.load(into_new=True)

    def add_param_group(self):
        if len(self.model.params) < len(SHAPES):
            rule = self.pick([*RULES]) if self.ours.takes_recipes else self.ours.rules[0]
            weights = self.draw(SHAPES[-1])
            self.note(rule)
            self.ours.add_param_group(rule, weights, lazy=False)
            self.model.params.append(Parameter(rule, weights))
            self.open_rows.append(np.zeros(len(weights), bool))

    def train(self):
        self.ours.train()
        self.model.switch(training=True)

    def eval(self):
        try:
            self.ours.eval()
        except RuntimeError as error:
            if not (self.written and "was written" in str(error)):
                raise
            self.note("refused")
        else:
            self.model.switch(training=False)

    def explain(self):
        assert sw.explain(self.ours.opt).backends <= {"cpu"}

    def share_memory(self):
        try:
            self.ours.opt.share_memory()
        except ValueError:
            if not self.ours.deferred:
                raise
            self.note("refused")
        else:
            self.shared = True

    # Reads

    def defer(self):
        i, param = self.pick_param()
        if param.hyperparams["lazy"]:
            if param.rule != "adagrad":  # For Adagrad, lazy and dense steps are the same.
                with refused(ValueError):
                    self.ours.defer(i)
            return
        try:
            self.ours.defer(i, always=self.chance(0.6))
        except ValueError:
            if not self.shared:
                raise
            self.note("refused")
        if self.front_end is not Torch:  # The array that the optimizer was given may now lag.
            self.views = [view for view in self.views if view[0] != i]

    def catch_up(self):
        self.ours.opt.catch_up()
        for i, param in enumerate(self.model.params):
            assert_close(self.ours.to_numpy(self.ours.params[i]), param.weights, f"array {i}")

    def look_up(self):
        i, param = self.pick_param()
        ids = self.rng.integers(len(param.weights), size=3)
        self.note(ids)
        assert_close(self.ours.look_up(i, ids, self.chance(0.5)), param.weights[ids], "a lookup")

    def read_weights(self):
        for i, param in enumerate(self.model.params):
            assert_close(self.ours.read(i), param.weights, f"parameter {i}")

    def read_state(self):
        for i, param in enumerate(self.model.params):
            state = self.ours.state(i)
            assert state.get("step", param.count) == param.count
            for name, expected in param.documented_slots(self.model.training).items():
                # A slot that holds weights need not follow a write until it is used.
                is_settled = name != "lookahead_slow" or not param.restarted.any()
                if param.count and is_settled:
                    actual = state[name] if np.ndim(expected) else state[name].item()
                    assert_close(actual, expected, f"{name} of parameter {i}")

    def keep_view(self):
        i, _ = self.pick_param()
        rows = self.pick([slice(None), slice(1, 3)])
        self.views.append((i, rows, self.ours.view(i, rows, self.chance(0.5))))

    def drop_views(self):
        self.views = []

    def averaged(self):
        model, ours = self.model, self.ours
        if "ema_decay" not in model.options:
            with refused(RuntimeError), ours.opt.averaged():
                pass
            return
        # Only a parameter that has been stepped has an average to swap in, and to protect.
        stepped = [i for i, param in enumerate(model.params) if param.count]
        writes = stepped and self.chance(0.2)
        with refused(RuntimeError) if writes else contextlib.nullcontext(), ours.opt.averaged():
            self.call_refused_inside_averaged()
            for i, param in enumerate(model.params):
                ids = np.arange(len(param.weights))
                assert_close(ours.look_up(i, ids), param.average, f"the average of {i}")
            if writes:
                self.note("and write")
                i = self.pick(stepped)
                ours.write(i, slice(None), self.draw(model.params[i].weights.shape))

    def call_refused_inside_averaged(self):
        ours = self.ours
        calls = {
            "step": lambda: ours.step(self.draw_gradients()),
            "state_dict": ours.opt.state_dict,
            "save": lambda: ours.save(self.file),
            "reset": lambda: ours.reset(0),
            "replace": lambda: ours.replace(0, self.draw(SHAPES[0])),
            "deepcopy": lambda: copy.deepcopy(ours.opt),
        }
        if self.checkpoint:
            calls["load"] = self.load_optimizer
        if self.front_end is Torch:
            calls["share_memory"] = ours.opt.share_memory
        name = self.pick([*calls])
        self.note("refusing", name)
        with refused(RuntimeError):
            calls[name]()

    # Writes

    def write_rows(self, i, rows):
        if self.just_loaded:  # A write would hide which mode the loaded weights are in.
            self.train() if self.model.training else self.eval()
            self.just_loaded = False
        param = self.model.params[i]
        values = self.draw(param.weights[rows].shape)
        self.ours.write(i, rows, values)
        param.write(rows, values)
        self.written = True

    def write(self):
        i, param = self.pick_param()
        rows = self.pick_rows(param)
        if "ema_decay" in self.model.options or param.rule == "lookahead":
            rows = rows[~self.open_rows[i][rows]]
        self.write_rows(i, rows)

    def reset(self):
        i, param = self.pick_param()
        rows = self.pick_rows(param) if self.chance(0.7) else None
        index = slice(None) if rows is None else rows
        when = self.pick(["no write", "write first", "write afterwards"])
        self.note(when)
        if when == "write first":
            self.write_rows(i, index)
        as_mask = rows is not None and self.chance(0.3)
        self.ours.reset(i, np.isin(np.arange(len(param.weights)), rows) if as_mask else rows)
        param.reset(rows)
        self.open_rows[i][index] = False
        if when == "write afterwards":
            self.write_rows(i, index)

    def forget_restarts(self):
        """The docs promise that state follows a write only in the optimizer that restarted it."""
        for param, open_rows in zip(self.model.params, self.open_rows, strict=True):
            open_rows |= param.restarted

    def replace(self):
        i, param = self.pick_param()
        old_height, height = len(param.weights), int(self.rng.integers(3, 9))
        if self.chance(0.5):
            rows = sources = self.rng.integers(-1, old_height, size=height)
        else:
            rows, sources = None, np.where(np.arange(height) < old_height, np.arange(height), -1)
        self.note(rows, "to height", height)
        weights, is_new = param.weights[sources], sources == -1
        weights[is_new] = self.draw(weights[is_new].shape)
        if self.front_end is not Torch and i in self.ours.deferred:
            self.ours.opt.catch_up()  # An array that is behind is refused.
        try:
            self.ours.replace(i, weights, rows)
        except ValueError as error:
            if not (self.shared and "shared" in str(error)):
                raise
            self.note("refused")
            return
        self.views = [view for view in self.views if view[0] != i]
        self.open_rows[i] = self.open_rows[i][sources] & ~is_new
        param.replace(weights, sources)
        if self.chance(0.3):
            self.note("and write")
            self.write_rows(i, np.flatnonzero(is_new))

    def bad_call(self):
        ours, (i, param) = self.ours, self.pick_param()
        height = len(param.weights)

        def step_with_bad_rate():
            ours.edit(i, "lr", float("nan"))
            ours.step(self.draw_gradients())

        def step_with_bad_row():
            gradients = self.draw_gradients()
            gradients[0] = Gradient(self.draw((2, 3)), np.array([0, 99]))
            ours.step(gradients)

        calls = {
            "reset a row beyond the end": (IndexError, lambda: ours.reset(i, [0, height])),
            "reset by a short mask": (ValueError, lambda: ours.reset(i, [True] * (height - 1))),
            "replace by wider rows": (Exception, lambda: ours.replace(i, self.draw((height, 9)))),
            "load nothing": (Exception, lambda: ours.opt.load_state_dict({})),
        }
        if self.model.can_step:
            calls["step with a bad rate"] = ValueError, step_with_bad_rate
            calls["step with a row beyond the end"] = IndexError, step_with_bad_row
        name = self.pick([*calls])
        self.note(name)
        error_type, call = calls[name]
        with refused(error_type):
            call()
        if call is step_with_bad_rate:
            ours.edit(i, "lr", param.hyperparams["lr"])

    # Checkpoints and copies

    def save(self):
        if self.chance(0.3):
            self.note("to a file")
            self.ours.save(self.file)
            state_dict = None
        else:
            state_dict = copy.deepcopy(self.ours.opt.state_dict())
        self.checkpoint = Checkpoint(*copy.deepcopy((self.model, self.open_rows)), state_dict)

    def save_in_other_mode(self):
        """Save the optimizer in one schedule-free mode, and the weights in the other."""
        model = self.model
        gaps = [
            p.documented_slots(model.training)["z_minus_x"] for p in model.params if p.has_modes
        ]
        if any(abs(gap).max() > 1e-3 for gap in gaps):  # Or else the weights show no mode.
            self.save()
            self.eval() if model.training else self.train()
            self.checkpoint = self.checkpoint._replace(model=copy.deepcopy(model))

    def load_optimizer(self):
        if self.checkpoint.state_dict is None:
            self.ours.load(self.file)
        else:
            self.ours.opt.load_state_dict(self.checkpoint.state_dict)

    def load(self, into_new=False):
        """Go back to the checkpoint, in the same optimizer if that still fits, or in a new one."""
        if self.checkpoint is None:
            return
        saved, open_rows = copy.deepcopy(self.checkpoint[:2])
        shapes = [[param.weights.shape for param in one.params] for one in (saved, self.model)]
        becomes_lazy = any(
            param.hyperparams["lazy"] and i in self.ours.deferred
            for i, param in enumerate(saved.params)
        )
        if into_new or shapes[0] != shapes[1] or becomes_lazy or self.chance(0.2):
            self.note("into a new optimizer")
            rules, weights = [param.rule for param in saved.params], map(self.draw, shapes[0])
            self.ours = self.front_end(
                rules, weights, **self.model.options, **self.model.turned_off
            )
            self.views, self.shared = [], False
        optimizer_first = self.chance(0.5) or self.shared
        if optimizer_first:
            self.note("before the weights")
            try:
                self.load_optimizer()
            except ValueError as error:  # The checkpoint may lack an array that is shared.
                if not (self.shared and "shared memory" in str(error)):
                    raise
                self.note("refused")
                return
        for i, param in enumerate(saved.params):
            self.ours.write(i, slice(None), param.weights)
        if not optimizer_first:
            self.load_optimizer()
        self.model, self.open_rows = saved, open_rows
        self.written, self.just_loaded = False, True
        self.forget_restarts()

    def copy(self):
        how = self.pick([copy.copy, copy.deepcopy, pickled])
        self.note(how.__name__)
        self.views = []
        self.ours.go_on_with_copy(how)

    def drop_optimizer(self):
        """Go on from the same weights with a new optimizer."""
        self.views = []
        self.ours.drop_optimizer()
        self.check()
        self.ours.build(self.model.options)
        self.start_model([param.weights for param in self.model.params], self.model.options)
