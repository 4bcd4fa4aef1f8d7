"""Random histories of an optimizer, against a model that cannot hold anything stale.

The subject runs on the kernels, and is saved, loaded, copied and moved about in memory. The model
runs on the interpreter, is rebuilt before each step, and sees only what should change the result.
"""

import copy
import pickle

import numpy as np
import pytest
import torch

import stepwell as sw
import stepwell.torch as optim
from tests.dialects import catalogue
from tests.engine.strategies import scattered
from tests.helpers import assert_ran_on, skips_steps
from tests.reliability.cases import (
    CASES,
    assert_agree,
    assert_states_agree,
    draw,
    every_case,
    every_level,
)

pytestmark = pytest.mark.slow

MOVES = 24  # Besides the steps.
SHAPES = [(5, 3), (7, 3), (37,), (2, 131)]
# The kernels' pow, exp and log come from the C library, and may differ from an array library's in
# the last bit. FTRL takes a power of each element. Sums along axes differ so too.
_INEXACT = (sw.ftrl, sw.adafactor, sw.came, sw.muon, sw.matched_muon, sw.soap)
RECIPES = [catalogue.make(f) for f in catalogue.BUILT_IN if f not in _INEXACT]
RECIPES.append(every_level.using(lr=0.125))
EDITS = {
    "lr": [0.0, 0.03125, 0.25],
    "weight_decay": [0.0, 0.125],
    "momentum": [0.0, 0.5],
    "dampening": [0.0, 0.25],
    "eps": [1e-3, 0.5],
    "amsgrad": [False, True],
    "maximize": [False, True],
    "lazy": [False, True],
}


def pickled(value):
    return pickle.loads(pickle.dumps(value))


class History:
    """The moves that all front ends have. ``ours`` and ``model`` are (params, optimizer) pairs."""

    def __init__(self, case, seed, folder):
        self.case, self.rng, self.file = case, np.random.default_rng(seed), folder / "saved"
        self.options = {"lazy": False, **case.options}
        self.saved, self.log = None, []

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def play(self):
        others = ["edit", "edit", "swap_storage", "grow", "save", "load", "copy", "forget"]
        # Runs of steps let the caches fill, so that each other move has something to spoil.
        moves = [others[i % len(others)] for i in self.rng.permutation(MOVES)]
        self.save()
        for move in moves:
            for name in [move, *["step"] * self.rng.integers(4)]:
                self.log.append(name)
                try:
                    getattr(self, name)()
                    self.check()
                except Exception as error:
                    error.add_note(f"after {', '.join(self.log)}")
                    raise

    def step(self):
        self.model = copy.deepcopy(self.model)
        spoilt = self.case.options.get("skip_nonfinite") and self.rng.random() < 0.15
        odd = self.rng.random() < 0.3  # Most steps have the same kinds of gradient as the last.
        grads = []
        for i, shape in enumerate(tuple(param.shape) for param in self.ours[0]):
            kind = self.pick(["dense", "rows", None]) if odd else ("dense", "rows")[i == 1]
            ids = self.rng.integers(shape[0], size=self.rng.integers(9)) if kind == "rows" else None
            values = draw(self.rng, shape if ids is None else (len(ids), *shape[1:]), float)
            values.reshape(-1)[: int(bool(spoilt))] = np.inf
            grads.append(kind and (ids, values))
        self.take(self.ours, grads)
        self.take(self.model, grads)
        if any(grads):
            assert_ran_on(self.ours[1], "cpu")
            assert_ran_on(self.model[1], "interpret")

    def pick_edit(self, names):
        name = self.pick([name for name in EDITS if name in (*names, "lazy")])
        return name, self.pick(EDITS[name])

    def save(self):
        self.write()
        self.saved = copy.deepcopy(self.model)

    def load(self):
        """Go back to the save, in the same optimizer if it still fits, or in a new one."""
        self.model = copy.deepcopy(self.saved)
        if len(self.ours[0]) != len(self.model[0]) or self.rng.random() < 0.3:
            self.ours = self.build(len(self.model[0]), "cpu")
        self.read()

    def copy(self):
        """Go on with a copy, after ruining the original."""
        old, self.ours = self.ours, self.pick([copy.deepcopy, pickled])(self.ours)
        self.take(old, [(None, np.ones(tuple(param.shape))) for param in old[0]])

    def check(self):
        (weights, states), (expected, expected_states) = map(self.view, (self.ours, self.model))
        for actual, wanted in zip(weights, expected, strict=True):
            assert_agree(actual, wanted)
            assert np.isfinite(wanted).all()  # Else the rest of the history would prove nothing.
        assert_states_agree(states, expected_states)


class OnArrays(History):
    def __init__(self, *args):
        super().__init__(*args)
        self.recipes = [self.pick(RECIPES) for _ in range(2)]
        self.starts = [draw(self.rng, shape, self.case.dtype) for shape in SHAPES]
        self.ours, self.model = self.build(2, "cpu"), self.build(2, "interpret")

    def build(self, count, backend):
        place = (lambda x: scattered(x, self.rng)) if backend == "cpu" else np.copy
        params = list(map(place, self.starts[:count]))
        recipes = (self.recipes * count)[:count]
        return params, sw.Optimizer(params, recipes, backend=backend, **self.options)

    def view(self, side):
        return side[0], side[1].state.values()

    def take(self, side, grads):
        def convert(ids, values):
            values = values.astype(self.case.dtype)
            return values if ids is None else sw.Rows(ids, values)

        side[1].step([grad and convert(*grad) for grad in grads])

    def edit(self):
        key, way = self.rng.integers(len(self.ours[0])), self.rng.integers(4)
        name, value = self.pick_edit(self.recipes[key % 2].hyperparams)
        for _, optimizer in (self.ours, self.model):
            if way == 0:
                optimizer.overrides[key] = {}
            elif way == 1 and name in ("lr", "lazy"):
                optimizer.hyperparams[name] = value
            else:
                optimizer.overrides[key][name] = value

    def swap_storage(self):
        state = self.ours[1].state[self.rng.integers(len(self.ours[0]))]
        for name, old in dict(state).items():
            if name == "step":
                state[name] = old
            elif old.flags.writeable:  # An average that lags is given as a copy.
                state[name] = old
                old[...] = 99

    def forget(self):
        key = self.rng.integers(len(self.ours[0]))
        self.ours[1].state[key] = self.model[1].state[key] = {}

    def grow(self):
        """There are no groups here: a larger optimizer takes over the state."""

        def larger(side, backend):
            params, optimizer = self.build(min(len(side[0]) + 1, len(SHAPES)), backend)
            for key, param in enumerate(side[0]):
                params[key][...] = param
                optimizer.state[key] = side[1].state[key]
            return params, optimizer

        self.ours, self.model = larger(self.ours, "cpu"), larger(self.model, "interpret")

    def write(self):
        self.ours[1].save(self.file)
        self.state_dict = self.ours[1].state_dict()

    def read(self):
        params, optimizer = self.ours
        for param, saved in zip(params, self.model[0], strict=True):
            param[...] = saved
        if self.rng.random() < 0.5:
            optimizer.load(self.file)
        else:
            optimizer.load_state_dict(self.state_dict)


def to_numpy(value):
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    if value.dtype is torch.bfloat16:
        return value.view(torch.int16).numpy().view("bfloat16")
    return value.numpy()


class OnTorch(History):
    """A drop-in, or with ``kind=RecipeOptimizer`` a recipe for each group."""

    def __init__(self, kind, *args):
        super().__init__(*args)
        self.kind, self.dtype = kind, getattr(torch, self.case.dtype)
        self.recipes = [self.pick(RECIPES) for _ in SHAPES]
        self.starts = [draw(self.rng, shape, float) for shape in SHAPES]
        self.ours, self.model = self.build(2, "cpu"), self.build(2, "interpret")

    def group(self, index):
        own = {"recipe": self.recipes[index]} if self.kind is optim.RecipeOptimizer else {}
        return {"params": [torch.tensor(self.starts[index], dtype=self.dtype)], **own}

    def build(self, count, backend):
        default = self.recipes[:1] if self.kind is optim.RecipeOptimizer else []
        groups = [self.group(index) for index in range(count)]
        optimizer = self.kind(groups[:2], *default, backend=backend, **self.options)
        for group in groups[2:]:
            optimizer.add_param_group(group)
        return [group["params"][0] for group in groups], optimizer

    def view(self, side):
        params, optimizer = side
        states = (optimizer.state.get(param, {}) for param in params)
        return map(to_numpy, params), [{k: to_numpy(x) for k, x in s.items()} for s in states]

    def take(self, side, grads):
        def convert(param, ids, values):
            values = torch.tensor(values, dtype=self.dtype)
            if ids is None:
                return values
            return torch.sparse_coo_tensor(ids[None], values, param.shape, check_invariants=True)

        for param, grad in zip(side[0], grads, strict=True):
            param.grad = grad and convert(param, *grad)
        side[1].step()
        side[1].zero_grad()

    def edit(self):
        index = self.rng.integers(len(self.ours[0]))
        name, value = self.pick_edit(self.ours[1].param_groups[index])
        self.model[1].param_groups[index][name] = value
        group = self.ours[1].param_groups[index]
        if isinstance(group[name], torch.Tensor):
            group[name].fill_(value)
        else:
            wrap = name == "lr" and self.rng.random() < 0.5
            group[name] = torch.tensor(value, dtype=torch.float64) if wrap else value

    def swap_storage(self):
        """Move a parameter or some of its state, and ruin the memory that it leaves."""
        param = self.pick(self.ours[0])
        state = self.ours[1].state.get(param, {})
        for name, tensor in [(None, param), *state.items()]:
            if isinstance(tensor, torch.Tensor) and self.rng.random() < 0.6:
                old = tensor.data
                new = old.t().contiguous().t() if self.rng.random() < 0.3 else old
                if name and self.rng.random() < 0.5:
                    state[name] = new.clone()
                else:
                    tensor.data = new.clone()
                old.fill_(99)

    def forget(self):
        index = self.rng.integers(len(self.ours[0]))
        for params, optimizer in (self.ours, self.model):
            optimizer.state.pop(params[index], None)

    def grow(self):
        if (index := len(self.ours[0])) < len(SHAPES):
            for params, optimizer in (self.ours, self.model):
                optimizer.add_param_group(self.group(index))
                params.append(optimizer.param_groups[-1]["params"][0])

    def write(self):
        torch.save(self.ours[1].state_dict(), self.file)

    def read(self):
        for param, saved in zip(self.ours[0], self.model[0], strict=True):
            param.copy_(saved)
        self.ours[1].load_state_dict(torch.load(self.file, weights_only=True))


@every_case
@pytest.mark.parametrize("seed", range(2))
@skips_steps
def test_the_array_optimizer(seed, case, tmp_path):
    OnArrays(case, (seed, CASES.index(case)), tmp_path).play()


@every_case
@skips_steps
def test_the_recipe_optimizer(case, tmp_path):
    OnTorch(optim.RecipeOptimizer, case, CASES.index(case), tmp_path).play()


DROP_INS = [optim.SGD, optim.AdamW, optim.Adagrad, optim.RMSprop, optim.SparseAdam, optim.Adam]
DROP_INS += [optim.Adamax, optim.Lion, optim.RAdam, optim.AdaBelief, optim.NAdam, optim.Rprop]


@every_case
@pytest.mark.parametrize("seed", range(2))
@skips_steps
def test_the_drop_ins(seed, case, tmp_path):
    turn = 2 * CASES.index(case) + seed
    OnTorch(DROP_INS[turn % len(DROP_INS)], case, turn, tmp_path).play()


@pytest.mark.parametrize("seed", range(2))
def test_the_optax_transformation(seed):
    """Its state is a value, so a history is a matter of which state meets which transformation."""
    import jax
    import optax

    from stepwell.optax import transform

    rng = np.random.default_rng(seed)
    recipe = [sw.adamw(lr=0.125), every_level.using(lr=0.125)][seed]
    plain = [draw(rng, shape, np.float32) for shape in SHAPES[:2]]
    model = plain, sw.Optimizer(plain, recipe, backend="interpret")
    ours = list(map(jax.numpy.array, plain)), transform(recipe).init(plain)
    saved = pickle.dumps(ours), copy.deepcopy(model)
    for move in rng.permutation(["save", "load", "edit", "jit"] * 3 + ["step"] * 12):
        if move == "save":
            saved = pickle.dumps(ours), copy.deepcopy(model)
        elif move == "load":
            ours, model = pickle.loads(saved[0]), copy.deepcopy(saved[1])
        elif move == "edit":
            model[1].hyperparams["lr"] = rng.choice(EDITS["lr"])
        else:
            grads = [draw(rng, p.shape, np.float32) if rng.random() < 0.8 else None for p in plain]
            update = transform(recipe, lr=model[1].hyperparams["lr"]).update
            changes, state = (jax.jit(update) if move == "jit" else update)(grads, ours[1], ours[0])
            ours = optax.apply_updates(ours[0], changes), state
            model[1].step(grads)
        for key, expected in enumerate(model[0]):
            np.testing.assert_allclose(ours[0][key], expected, rtol=1e-5, atol=1e-6)
            for name in model[1].state[key].keys() - {"step"}:
                actual, wanted = ours[1].slots[name][key], model[1].state[key][name]
                np.testing.assert_allclose(actual, wanted, rtol=1e-5, atol=1e-6)
