"""What an optimizer should do, in plain NumPy and float64.

This is written from the docs and the papers, and imports nothing from stepwell. It never defers,
caches or postpones anything: each step updates every row and every average that it should.
"""

from typing import NamedTuple

import numpy as np


class Gradient(NamedTuple):
    """A whole gradient if ``ids`` is None, or else one row of ``values`` for each id."""

    values: np.ndarray
    ids: np.ndarray | None = None

    def dense(self, shape):
        if self.ids is None:
            return self.values
        summed = np.zeros(shape)
        np.add.at(summed, self.ids, self.values)
        return summed


# A rule takes the weights, the gradient, the slots, the step's number and the hyperparameters. It
# returns the new weights and the new slots.


def sgd(w, g, slots, t, h):
    buffer = h["momentum"] * slots["momentum_buffer"] + g + h["weight_decay"] * w
    return w - h["lr"] * buffer, {"momentum_buffer": buffer}


def adamw(w, g, slots, t, h):
    """Loshchilov and Hutter, "Decoupled weight decay regularization"."""
    b1, b2 = h["betas"]
    m = b1 * slots["exp_avg"] + (1 - b1) * g
    v = b2 * slots["exp_avg_sq"] + (1 - b2) * g * g
    direction = m / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + h["eps"])
    return w - h["lr"] * (direction + h["weight_decay"] * w), {"exp_avg": m, "exp_avg_sq": v}


def adagrad(w, g, slots, t, h):
    """Duchi, Hazan and Singer, "Adaptive subgradient methods"."""
    total = slots["sum"] + g * g
    return w - h["lr"] * g / (np.sqrt(total) + h["eps"]), {"sum": total}


def schedule_free_adamw(y, g, slots, t, h):
    """Defazio et al., "The road less scheduled". The weights are y, between z and its mean x."""
    b1, b2 = h["betas"]
    x = mean_of_z(y, slots["z"], b1)
    v = b2 * slots["exp_avg_sq"] + (1 - b2) * g * g
    direction = g / (np.sqrt(v / (1 - b2**t)) + h["eps"])
    z = slots["z"] - h["lr"] * (direction + h["weight_decay"] * y)
    lr_max = max(slots["lr_max"], h["lr"])
    weight_sum = slots["weight_sum"] + lr_max**2
    x = x + (z - x) * (lr_max**2 / weight_sum if weight_sum else 0)
    new = {"z": z, "exp_avg_sq": v, "lr_max": lr_max, "weight_sum": weight_sum}
    return b1 * x + (1 - b1) * z, new


def mean_of_z(y, z, b1):
    return (y - (1 - b1) * z) / b1


def lookahead(w, g, slots, t, h):
    """Zhang et al., "Lookahead optimizer", around SGD."""
    fast, new = sgd(w, g, slots, t, h)
    if t % h["lookahead_k"]:
        return fast, new
    slow = slots["lookahead_slow"] + h["lookahead_alpha"] * (fast - slots["lookahead_slow"])
    return slow, {**new, "lookahead_slow": slow}


def cautious_decay(w, g, slots, t, h):
    """Chen et al., "Cautious weight decay", around AdamW."""
    moved, new = adamw(w, g, slots, t, {**h, "weight_decay": 0})
    return moved - h["lr"] * h["weight_decay"] * w * ((w - moved) * w >= 0), new


_SGD = {"lr": 0.1, "momentum": 0.75, "weight_decay": 0.05}
_ADAM = {"lr": 0.1, "betas": (0.75, 0.9), "eps": 1e-3, "weight_decay": 0.05}
RULES = {
    rule.__name__: rule
    for rule in (sgd, adamw, adagrad, schedule_free_adamw, lookahead, cautious_decay)
}
HYPERPARAMS = {
    "sgd": _SGD,
    "adamw": _ADAM,
    "cautious_decay": _ADAM,
    "adagrad": {"lr": 0.1, "eps": 1e-3, "initial_accumulator_value": 0.25},
    "schedule_free_adamw": _ADAM,
    "lookahead": {**_SGD, "lookahead_k": 3, "lookahead_alpha": 0.5},
}


class Parameter:
    """One array of weights, with its rule and its state."""

    def __init__(self, rule, weights):
        self.rule, self.weights = rule, weights.copy()
        self.hyperparams = {**HYPERPARAMS[rule], "lazy": False}
        self.reset()

    @property
    def has_modes(self):
        return self.rule == "schedule_free_adamw"

    def starting_slots(self):
        zeros, weights = np.zeros_like(self.weights), self.weights.copy()
        match self.rule:
            case "sgd":
                return {"momentum_buffer": zeros}
            case "adamw" | "cautious_decay":
                return {"exp_avg": zeros, "exp_avg_sq": zeros.copy()}
            case "adagrad":
                return {"sum": zeros + self.hyperparams["initial_accumulator_value"]}
            case "schedule_free_adamw":
                return {"z": weights, "exp_avg_sq": zeros, "lr_max": 0.0, "weight_sum": 0.0}
            case "lookahead":
                return {"momentum_buffer": zeros, "lookahead_slow": weights}

    def reset(self, rows=None):
        if rows is None:
            self.slots, self.average, self.count = self.starting_slots(), self.weights.copy(), 0
            # Which rows have restarted since the last step, so that their state follows a write.
            self.restarted = np.ones(len(self.weights), bool)
            return
        for name, start in self.starting_slots().items():
            if np.ndim(start):
                self.slots[name][rows] = start[rows]
        self.average[rows] = self.weights[rows]
        self.restarted[rows] = True

    def write(self, rows, values):
        if self.has_modes:  # Only the distance between z and x is state, so both move along.
            self.slots["z"][rows] += values - self.weights[rows]
        self.weights[rows] = values
        self.reset(self.restarted)

    def replace(self, weights, sources):
        """Take new weights. ``sources`` has each row's old row, or -1 to start afresh."""
        self.weights, self.average = self.weights[sources], self.average[sources]
        self.slots = {name: x[sources] if np.ndim(x) else x for name, x in self.slots.items()}
        self.restarted = self.restarted[sources] | (sources == -1)
        self.write(slice(None), weights)

    def visited_rows(self, gradient):
        """Return a mask of the rows that a step works on. Adagrad would not move the others."""
        visited = np.full(len(self.weights), gradient is not None)
        is_sparse = gradient is not None and gradient.ids is not None
        if is_sparse and (self.hyperparams["lazy"] or self.rule == "adagrad"):
            visited[:] = False
            visited[gradient.ids] = True
        return visited

    def step(self, g, rows):
        """Update some rows. Returns the norms of their change and of their new values."""
        self.count += 1
        weights, slots = RULES[self.rule](self.weights, g, self.slots, self.count, self.hyperparams)
        norms = np.linalg.norm((weights - self.weights)[rows]), np.linalg.norm(weights[rows])
        self.weights[rows] = weights[rows]
        for name, value in slots.items():
            if np.ndim(value):
                self.slots[name][rows] = value[rows]
            else:
                self.slots[name] = value
        return norms

    def x(self, training):
        """Return the average that a schedule-free rule evaluates."""
        b1 = self.hyperparams["betas"][0]
        return mean_of_z(self.weights, self.slots["z"], b1) if training else self.weights

    def documented_slots(self, training):
        slots = dict(self.slots)
        if self.has_modes:
            slots["z_minus_x"] = slots.pop("z") - self.x(training)
        return slots


class Report(NamedTuple):
    """What one step measured. ``norms`` has each parameter's gradient, update and weight norms."""

    skipped: bool
    grad_norm: float
    norms: list


class Model:
    """An optimizer. ``options`` may have clip_norm, skip_nonfinite, ema_decay and monitor.

    ``turned_off`` has the options that it once had, with their last values.
    """

    def __init__(self, params, options):
        self.params, self.options, self.training = list(params), dict(options), False
        self.turned_off = {}

    @property
    def has_modes(self):
        return any(param.has_modes for param in self.params)

    @property
    def can_step(self):
        return self.training or not self.has_modes

    @property
    def skips_nonfinite(self):
        return self.options.get("skip_nonfinite", "clip_norm" in self.options)

    def step(self, gradients):
        pairs = list(zip(self.params, gradients, strict=True))
        dense = [g.dense(p.weights.shape) if g else np.zeros(0) for p, g in pairs]
        sizes = [np.linalg.norm(g) for g in dense]
        grad_norm = np.linalg.norm(sizes)
        for param in self.params:
            param.restarted[:] = False
        if self.skips_nonfinite and not np.isfinite(grad_norm):
            return Report(True, grad_norm, [(size, 0, 0) for size in sizes])
        scale = min(1, self.options.get("clip_norm", np.inf) / (grad_norm + 1e-6))
        decay, norms = self.options.get("ema_decay", 1), []
        for (param, gradient), g, size in zip(pairs, dense, sizes, strict=True):
            moved = param.step(scale * g, param.visited_rows(gradient)) if gradient else (0, 0)
            norms.append((size, *moved))
            param.average = decay * param.average + (1 - decay) * param.weights
        return Report(False, grad_norm, norms)

    def switch(self, training):
        """Do as ``train()`` or ``eval()``."""
        for param in self.params:
            if param.has_modes and training != self.training:
                x, b1 = param.x(self.training), param.hyperparams["betas"][0]
                param.weights = b1 * x + (1 - b1) * param.slots["z"] if training else x
        self.training = training and self.has_modes
