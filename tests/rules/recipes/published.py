"""Three published optimizers as stepwell rules, each beside a plain NumPy transcription.

A transcription is a class whose ``step(weights, grads)`` updates a list of float64 arrays in place.
A gradient of ``None`` leaves its weight, state and count alone.
"""

import math
from collections import defaultdict

import numpy as np
from array_api_compat import array_namespace

import stepwell as sw

# Axes: CAME (Luo et al. 2023, Algorithm 2). Both Adafactor's second moment and the "instability"
# (u - m)² are kept as row and column means over the last two axes.

ROWS, COLUMNS = sw.Slot(reduced=-1), sw.Slot(reduced=-2)


@sw.rule(state={"m": sw.Slot(), "v": sw.Slot(), "r": ROWS, "c": COLUMNS, "R": ROWS, "C": COLUMNS})
def came(p, g, s, t, *, lr=1e-2, betas=(0.9, 0.999, 0.9999), eps1=1e-30, eps2=1e-16, d=1.0):
    def factored(rows, columns, x, beta):
        rows = beta * rows + (1 - beta) * sw.mean(x, axis=-1)
        columns = beta * columns + (1 - beta) * sw.mean(x, axis=-2)
        return rows, columns, rows / sw.mean(rows, axis=-2) * columns

    b1, b2, b3 = betas
    if p.ndim < 2:
        s.v = v = b2 * s.v + (1 - b2) * (g * g + eps1)
    else:
        s.r, s.c, v = factored(s.r, s.c, g * g + eps1, b2)
    u = g / sw.sqrt(v)
    u = u / sw.maximum(1, sw.sqrt(sw.mean(u * u)) / d)
    s.m = b1 * s.m + (1 - b1) * u
    if p.ndim < 2:
        return lr * s.m
    s.R, s.C, instability = factored(s.R, s.C, (u - s.m) ** 2 + eps2, b3)
    return lr * s.m / sw.sqrt(instability)


class PlainCame:
    def __init__(self, lr=1e-2, betas=(0.9, 0.999, 0.9999), eps1=1e-30, eps2=1e-16, d=1.0):
        self.settings = lr, betas, eps1, eps2, d
        self.state = defaultdict(lambda: defaultdict(float))

    def step(self, weights, grads):
        lr, (b1, b2, b3), eps1, eps2, d = self.settings
        for i, (w, g) in enumerate(zip(weights, grads, strict=True)):
            if g is None:
                continue
            s = self.state[i]
            if w.ndim < 2:
                v = s["v"] = b2 * s["v"] + (1 - b2) * (g**2 + eps1)
            else:
                s["r"] = b2 * s["r"] + (1 - b2) * (g**2 + eps1).mean(-1, keepdims=True)
                s["c"] = b2 * s["c"] + (1 - b2) * (g**2 + eps1).mean(-2, keepdims=True)
                v = s["r"] @ s["c"] / s["r"].mean(-2, keepdims=True)
            u = g / np.sqrt(v)
            u = u / max(1, np.sqrt(np.mean(u**2)) / d)
            m = s["m"] = b1 * s["m"] + (1 - b1) * u
            if w.ndim >= 2:
                gap = (u - m) ** 2 + eps2
                s["R"] = b3 * s["R"] + (1 - b3) * gap.mean(-1, keepdims=True)
                s["C"] = b3 * s["C"] + (1 - b3) * gap.mean(-2, keepdims=True)
                m = m / np.sqrt(s["R"] @ s["C"] / s["R"].mean(-2, keepdims=True))
            w -= lr * m


# Totals: Adam with D-Adaptation (Defazio and Mishchenko 2023, Algorithm 5). One estimate d of the
# distance to the solution, shared by the whole model, scales Adam's step and never falls.


@sw.rule(
    state={
        "m": sw.Slot(),
        "v": sw.Slot(),
        "z": sw.Slot(),  # The paper's s.
        "r": sw.Slot(per="optimizer"),
        "d": sw.Slot(per="optimizer", init="d0"),
    }
)
def dadapt_adam(p, g, s, t, *, lr=1.0, betas=(0.9, 0.999), eps=1e-8, d0=1e-3):
    b1, b2 = betas
    root, rate = sw.sqrt(b2), s.d * lr
    s.m = b1 * s.m + (1 - b1) * rate * g
    s.v = b2 * s.v + (1 - b2) * g * g
    a = sw.sqrt(s.v) + eps
    s.r = root * s.r + (1 - root) * sw.total(rate * g * s.z / a)
    s.z = root * s.z + (1 - root) * rate * g
    length = (1 - root) * sw.total(sw.abs(s.z))
    s.d = sw.where(length > 0, sw.maximum(s.d, s.r / length), s.d)
    return s.m / a


class PlainDAdaptAdam:
    def __init__(self, lr=1.0, betas=(0.9, 0.999), eps=1e-8, d0=1e-3):
        self.settings = lr, betas, eps
        self.state = defaultdict(lambda: defaultdict(float))
        self.d, self.r = d0, 0.0

    def step(self, weights, grads):
        lr, (b1, b2), eps = self.settings
        if all(g is None for g in grads):
            return
        root, rate, inner, length = math.sqrt(b2), self.d * lr, 0.0, 0.0
        for i, (w, g) in enumerate(zip(weights, grads, strict=True)):
            if g is None:
                continue
            s = self.state[i]
            s["m"] = b1 * s["m"] + (1 - b1) * rate * g
            s["v"] = b2 * s["v"] + (1 - b2) * g**2
            a = np.sqrt(s["v"]) + eps
            w -= s["m"] / a
            inner += np.sum(g * s["z"] / a)
            s["z"] = root * s["z"] + (1 - root) * rate * g
            length += np.abs(s["z"]).sum()
        self.r = root * self.r + (1 - root) * rate * inner
        if length > 0:
            self.d = max(self.d, self.r / ((1 - root) * length))


# Products: GaLore (Zhao et al. 2024, Algorithm 2). Adam runs on the gradient's projection onto its
# leading left singular vectors, which are found again every `gap` steps. A convolution is a matrix
# with a row for each filter, and vectors get plain Adam. The paper leaves each singular vector's
# sign open; here its entries sum to a positive number, so that libraries agree.


def basis_shape(shape, *, rank):
    return shape[0], min(int(rank), shape[0], math.prod(shape[1:]))


def core_shape(shape, *, rank):
    return basis_shape(shape, rank=rank)[1], math.prod(shape[1:])


def matrices(g):
    return array_namespace(g).reshape(g, (*g.shape[:2], -1))


def leading_vectors(g, rank):
    xp = array_namespace(g)
    u = xp.linalg.svd(matrices(g), full_matrices=False)[0][..., : int(rank)]
    return xp.where(xp.sum(u, axis=-2, keepdims=True) < 0, -u, u)


def project(g, basis):
    return basis.mT @ matrices(g)


def project_back(g, basis, core):
    return array_namespace(g).reshape(basis @ core, g.shape)


BASIS, CORE = sw.Slot(shape=basis_shape), sw.Slot(shape=core_shape)


@sw.rule(state={"P": BASIS, "M": CORE, "V": CORE, "m": sw.Slot(), "v": sw.Slot()})
def galore(p, g, s, t, *, lr=1e-2, betas=(0.9, 0.999), eps=1e-8, rank=2, gap=4, scale=0.25):
    def adam(m, v, g):
        b1, b2 = betas
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g * g
        return m, v, m / (1 - b1**t) / (sw.sqrt(v / (1 - b2**t)) + eps)

    if p.ndim < 2:
        s.m, s.v, step = adam(s.m, s.v, g)
        return lr * step
    s.P = sw.call(leading_vectors, g, rank, when=(t - 1) % gap == 0, otherwise=s.P)
    s.M, s.V, step = adam(s.M, s.V, sw.call(project, g, s.P, like=s.M))
    return lr * scale * sw.call(project_back, g, s.P, step)


class PlainGalore:
    def __init__(self, lr=1e-2, betas=(0.9, 0.999), eps=1e-8, rank=2, gap=4, scale=0.25):
        self.settings = lr, betas, eps, rank, gap, scale
        self.state = defaultdict(lambda: defaultdict(float))

    def step(self, weights, grads):
        lr, (b1, b2), eps, rank, gap, scale = self.settings
        for i, (w, g) in enumerate(zip(weights, grads, strict=True)):
            if g is None:
                continue
            s = self.state[i]
            if w.ndim >= 2:
                g = g.reshape(len(g), -1)
                if s["t"] % gap == 0:
                    u = np.linalg.svd(g, full_matrices=False)[0][:, :rank]
                    s["P"] = np.where(u.sum(0) < 0, -u, u)
                g = s["P"].T @ g
            t = s["t"] = s["t"] + 1
            s["m"] = b1 * s["m"] + (1 - b1) * g
            s["v"] = b2 * s["v"] + (1 - b2) * g**2
            step = s["m"] / (1 - b1**t) / (np.sqrt(s["v"] / (1 - b2**t)) + eps)
            w -= lr * (scale * (s["P"] @ step).reshape(w.shape) if w.ndim >= 2 else step)


PUBLISHED = {
    "came": (came, PlainCame),
    "dadapt_adam": (dadapt_adam, PlainDAdaptAdam),
    "galore": (galore, PlainGalore),
}
