"""The array optimizer and the torch classes behind one interface, which uses only public names.

Parameters are known by their positions, and all values go in and out as float64 NumPy arrays.
"""

import copy
import gc
import pickle
import weakref

import numpy as np
import torch

import stepwell as sw
import stepwell.torch as optim
from stepwell.torch.tables.parameter import WAS_DEFERRED
from tests.lifecycle.histories.model import HYPERPARAMS

RECIPES = {
    rule: getattr(sw, rule)(**values)
    for rule, values in HYPERPARAMS.items()
    if rule not in ("lookahead", "cautious_decay")
}
RECIPES["cautious_decay"] = sw.cautious_decay(RECIPES["adamw"])
RECIPES["lookahead"] = sw.lookahead(RECIPES["sgd"]).using(**HYPERPARAMS["lookahead"])
TORCH_CLASSES = {
    "sgd": optim.SGD,
    "adamw": optim.AdamW,
    "adagrad": optim.Adagrad,
    "schedule_free_adamw": optim.ScheduleFreeAdamW,
}


def pickled(value):
    return pickle.loads(pickle.dumps(value))


class FrontEnd:
    """An optimizer, ``opt``, with its parameters.

    Attributes:
        deferred: The positions of the parameters that may be behind.
    """

    def __init__(self, rules, weights, **options):
        self.rules, self.params = list(rules), list(map(self.new_param, weights))
        self.build(options)

    def defer(self, i, always=True):
        self.deferred.add(i)

    def drop_optimizer(self):
        """Let go of the optimizer, which should leave the weights with all of their steps."""
        self.deferred, dropped = set(), weakref.ref(self.opt)
        del self.opt
        for generation in (1, 2):  # A full collection is slow once torch is loaded.
            if dropped() is not None:
                gc.collect(generation)

    def state(self, i):
        """Return a copy of a parameter's slots and count."""
        return {name: self.to_numpy(value) for name, value in self.live_state(i).items()}

    def train(self):
        self.opt.train()

    def eval(self):
        self.opt.eval()

    def reset(self, i, rows=None):
        self.opt.reset(self.key(i), rows)

    def norms(self, i):
        return self.opt.norms[self.key(i)]


class Arrays(FrontEnd):
    """``sw.Optimizer``. A deferred parameter is used only through the table that it returns."""

    name = "arrays"
    new_param = to_numpy = staticmethod(np.array)

    def build(self, options):
        self.deferred, self.tables = set(), {}
        recipes = [RECIPES[rule] for rule in self.rules]
        self.opt = sw.Optimizer(self.params, recipes, **{"lazy": False, **options})

    def key(self, i):
        return i

    def array(self, i):
        return self.tables.get(i, self.params[i])

    def read(self, i):
        return np.array(self.array(i))

    def look_up(self, i, ids, other_way=False):
        return self.opt.gather(i, ids) if other_way else self.array(i)[ids]

    def view(self, i, rows, other_way=False):
        return np.asarray(self.array(i))[rows] if other_way else self.array(i)[rows]

    def write(self, i, rows, values):
        self.array(i)[rows] = values

    def live_state(self, i):
        return self.opt.state[i]

    def step(self, gradients, other_way=False):
        self.opt.step(
            [g and (g.values if g.ids is None else sw.Rows(g.ids, g.values)) for g in gradients]
        )

    def edit(self, i, name, value):
        self.opt.overrides[i][name] = value

    def edit_all(self, name, value):
        self.opt.hyperparams[name] = value

    def defer(self, i, always=True):
        self.tables[i] = self.opt.defer(i, always=always)
        super().defer(i)

    def replace(self, i, weights, rows=None):
        new = self.new_param(weights)
        self.opt.replace(i, new, rows)
        self.params[i] = new

    def drop_optimizer(self):
        self.tables = {}
        super().drop_optimizer()

    def save(self, path):
        self.opt.save(path)

    def load(self, path):
        self.opt.load(path)

    def go_on_with_copy(self, how):
        """Put a copy in the optimizer's place. ``how`` is a function such as ``copy.copy``."""
        if how is copy.copy:
            self.opt = how(self.opt)
        else:
            self.params, self.opt = how((self.params, self.opt))
        self.tables = {i: self.opt.defer(i, always=True) for i in self.deferred}


class Torch(FrontEnd):
    """One group for each parameter, in the rule's own class if all have the same rule."""

    name = "torch"

    @staticmethod
    def new_param(weights):
        return torch.nn.Parameter(torch.tensor(weights))

    @staticmethod
    def to_numpy(value):
        return np.array(value.detach().numpy() if isinstance(value, torch.Tensor) else value)

    def build(self, options):
        options, rule = {"lazy": False, **options}, self.rules[0]
        self.deferred = {i for i, param in enumerate(self.params) if hasattr(param, WAS_DEFERRED)}
        self.takes_recipes = len(set(self.rules)) > 1 or rule not in TORCH_CLASSES
        groups = list(map(self.group, self.rules, self.params))
        if self.takes_recipes:
            self.opt = optim.RecipeOptimizer(groups, RECIPES[rule], **options)
        else:
            self.opt = TORCH_CLASSES[rule](groups, **HYPERPARAMS[rule], **options)

    def group(self, rule, param):
        return {"params": [param], **({"recipe": RECIPES[rule]} if self.takes_recipes else {})}

    def add_param_group(self, rule, weights, **options):
        param = self.new_param(weights)
        self.opt.add_param_group(self.group(rule, param) | options)
        self.rules.append(rule)
        self.params.append(param)

    def key(self, i):
        return self.params[i]

    def read(self, i):
        return self.to_numpy(self.params[i])

    @torch.no_grad()
    def look_up(self, i, ids, other_way=False):
        param, ids = self.params[i], torch.tensor(ids, dtype=torch.int64)
        if other_way or param.ndim != 2:
            return self.to_numpy(_indexed(param, ids))
        return self.to_numpy(torch.nn.functional.embedding(ids, param))

    def view(self, i, rows, other_way=False):
        return self.params[i].data[rows] if other_way else self.params[i].detach().numpy()[rows]

    @torch.no_grad()
    def write(self, i, rows, values):
        rows = rows if isinstance(rows, slice) else torch.tensor(rows)
        # A small write through .data would go unnoticed by a schedule-free recipe.
        if len(values) % 2 or self.rules[i] == "schedule_free_adamw":
            self.params[i][rows] = torch.tensor(values)
        else:
            self.params[i].data[rows] = torch.tensor(values)

    def live_state(self, i):
        return self.opt.state.get(self.params[i], {})

    def loss(self, gradients):
        """Return a loss with these gradients. Rows are looked up, as a model would."""
        terms = []
        for i, (param, gradient) in enumerate(zip(self.params, gradients, strict=True)):
            if gradient and gradient.ids is None:
                terms.append(param * torch.tensor(gradient.values))
            elif gradient:
                ids = torch.tensor(gradient.ids)
                # Where a dense gradient would give the same step, some lookups make one.
                matters = self.opt.param_groups[i]["lazy"] or self.rules[i] == "adagrad"
                if matters or ids.sum() % 2:
                    sparse = matters or len(ids) < 3
                    rows = torch.nn.functional.embedding(ids, param, sparse=sparse)
                else:
                    rows = _indexed(param, ids)
                terms.append(rows * torch.tensor(gradient.values))
        return sum(term.sum() for term in terms)

    def step(self, gradients, other_way=False):
        """Take a step on gradients that are assigned, or that come from a backward pass."""
        try:
            if other_way and any(gradients):
                self.loss(gradients).backward()
            else:
                for param, gradient in zip(self.params, gradients, strict=True):
                    param.grad = gradient and _as_tensor(gradient, param.shape)
            self.opt.step()
        finally:
            self.opt.zero_grad()

    def step_in_backward(self, gradients):
        self.opt.step_in_backward(self.loss(gradients))

    def edit(self, i, name, value):
        self.opt.param_groups[i][name] = value

    def edit_all(self, name, value):
        for group in self.opt.param_groups:
            group[name] = value

    def defer(self, i, always=True):
        self.opt.defer(self.params[i], always=always)
        super().defer(i)

    def train(self):
        if hasattr(self.opt, "train"):  # The classes that torch has too lack it, as torch's do.
            super().train()

    def eval(self):
        if hasattr(self.opt, "eval"):
            super().eval()

    def replace(self, i, weights, rows=None):
        new = self.new_param(weights)
        self.opt.replace(self.params[i], new, rows)
        self.params[i] = new

    def save(self, path):
        torch.save(self.opt.state_dict(), path)

    def load(self, path):
        self.opt.load_state_dict(torch.load(path, weights_only=True))

    def go_on_with_copy(self, how):
        """Put a copy in the optimizer's place. ``how`` is a function such as ``copy.copy``."""
        if how is copy.copy:
            twin, deferred = how(self.opt), self.deferred
            self.drop_optimizer()
            self.opt, self.deferred = twin, deferred
        else:
            self.params, self.opt = how((self.params, self.opt))


def _indexed(param, ids):
    """Read some rows in one of the ways that torch has, which the ids decide."""
    spread = ids.view(-1, *[1] * (param.ndim - 1)).expand(-1, *param.shape[1:])
    ways = [
        lambda: param[ids],
        lambda: param[ids - len(param), ...],
        lambda: param.index_select(0, ids),
        lambda: param.gather(0, spread),
        lambda: param.gather(0, spread.contiguous()),
    ]
    return ways[int(ids.sum()) % len(ways)]()


def _as_tensor(gradient, shape):
    values = torch.tensor(gradient.values)
    if gradient.ids is None:
        return values
    return torch.sparse_coo_tensor(gradient.ids[None], values, shape, check_invariants=False)


FRONT_ENDS = {front_end.name: front_end for front_end in (Arrays, Torch)}
