"""Compiling for GPUs that are not there. Run it without ``TRITON_INTERPRET``.

``python -m tests.cuda.offline 90``, or ``gfx942``, takes steps whose launches go nowhere, and
prints as JSON what it reads in each kernel that they compiled. More arguments choose among cases.
"""

import json
import sys

import ml_dtypes
import numpy as np
from triton.backends.compiler import GPUTarget

import stepwell as sw
from stepwell.backends.triton import batch, jit, keys, launcher
from tests.cuda import assembly
from tests.cuda.test_kernels import aligned
from tests.dialects.conformance import replay
from tests.engine.strategies import BUILT_IN, random_rule
from tests.rules.axes.rules import random_rule as with_axes


@sw.rule(state={"m": sw.Slot(), "r": sw.Slot(per="row")})
def overwriting(p, g, s, t, *, lr, by_row=False):
    """What it stores does not depend on what it loads, so only a barrier keeps them in order."""
    step, s.m = s.m * g, lr * t
    if by_row:
        step, s.r = step * s.r, lr * t
    return step


def families():
    """Return a recipe for each rule that is built in or that a recording uses."""
    recipes = [*BUILT_IN, *map(replay.recipe_of, replay.REPRODUCED)]
    return {getattr(r.rule, "base", r.rule): r for r in reversed(recipes)}.values()


def cases():
    """Yield a label, a recipe, a parameter, the optimizer's options, and whether it is sparse."""
    table = np.zeros((40, 64), np.float32)
    for number, recipe in enumerate(families()):
        yield f"{recipe.name} {number}", recipe, table, {}, False
    for dtype in (np.float64, np.float16, ml_dtypes.bfloat16):
        yield np.dtype(dtype).name, sw.adamw(), table.astype(dtype), {"clip_norm": 1}, False
    for dtype in (np.float16, ml_dtypes.bfloat16):
        for rounding in ("stochastic", "compensated"):
            label = f"{np.dtype(dtype).name} {rounding}"
            yield label, sw.adamw(), table.astype(dtype), {"rounding": rounding}, False
    yield "coded", sw.adamw(), np.zeros((4, 768), np.float32), {"state_dtype": "int8"}, False
    yield "coded vector", sw.adamw(), table.ravel(), {"state_dtype": "int8"}, False
    yield "coded listed", sw.adamw(), table, {"state_dtype": "int8", "lazy": True}, True
    yield "listed", sw.adagrad(), table, {}, True
    yield "listed rows", sw.rowwise_adagrad(), table.astype(ml_dtypes.bfloat16), {}, True
    yield "sweep", sw.adam(), table, {"lazy": False, "clip_norm": 1}, True
    scrambled = random_rule(0, (sw.row_mean, sw.norm))
    yield "wide", scrambled, np.zeros((2, 4096), np.float32), {}, False
    yield "wide listed", scrambled, np.zeros((2, 512), np.float32), {"lazy": True}, True
    yield "strided", scrambled, np.zeros((4, 6, 10), np.float32)[:, ::2, ::3], {}, False
    yield "strided flat", random_rule(1), np.zeros((6, 10), np.float32)[::2, ::3], {}, False
    yield "strided listed", sw.adagrad(), np.zeros(6, np.float32)[::2], {}, True
    yield "axes", sw.adafactor(), np.zeros((40, 768), np.float32), {}, False
    yield "totals", sw.lookahead(sw.cautious(sw.prodigy())), table, {"clip_norm": 1}, False
    yield "totals listed", sw.prodigy(), table, {"lazy": True}, True
    yield "strided axes", with_axes(3, 3).using(lr=1), np.zeros((5, 4, 9), np.float32), {}, False
    yield "strided axes listed", with_axes(1, 2).using(lr=1), table, {"lazy": True}, True
    yield (
        "strided axes coded sweep",
        with_axes(2, 2).using(lr=1),
        table,
        {"state_dtype": "int8", "lazy": False},
        True,
    )
    yield "deferred", sw.adamw(), table, {"clip_norm": 1}, True
    yield "deferred, replaying", sw.adam(weight_decay=0.1), table, {"ema_decay": 0.9}, True
    halves, mixed = table.astype(ml_dtypes.bfloat16), {"state_dtype": "float32", "lazy": True}
    yield "overwriting", overwriting.using(lr=0.1), halves, mixed, False
    yield "overwriting rows", overwriting.using(lr=0.1, by_row=True), halves, mixed, False
    yield "strided narrow sweep", sw.adam(), np.zeros((9, 7), np.float32), {"lazy": False}, True
    yield "monitor", sw.adamw(), table, {"monitor": True}, False
    yield "monitor listed", sw.adagrad(), table, {"monitor": True}, True
    yield "groups", sw.sgd(), table, {"clip_norm": 1}, False
    curved = sw.rule(lambda p, g, s, t, *, lr: sw.exp(g) + sw.log(p) + sw.tanh(g) + g**lr + 2**p)
    yield "library", curved.using(lr=0.3), table, {}, False


def one_pass_adamw():
    """Yield the cases whose machine code is counted: AdamW in each format, on both walks."""
    for dtype in (np.float32, ml_dtypes.bfloat16, np.float16):
        name, matrix = np.dtype(dtype).name, np.zeros((4, 768), dtype)
        yield f"counted {name}", sw.adamw(), matrix, {}, False
        yield f"counted {name} int8", sw.adamw(), matrix, {"state_dtype": "int8"}, False
        yield f"counted {name} int8 vector", sw.adamw(), matrix[0], {"state_dtype": "int8"}, False
        narrow = np.zeros((40, 64), dtype)
        yield f"counted {name} int8 narrow", sw.adamw(), narrow, {"state_dtype": "int8"}, False
        if dtype is not np.float32:
            options = {"rounding": "compensated"}
            yield f"counted {name} compensated", sw.adamw(), matrix, options, False
            options = {**options, "state_dtype": "int8"}
            yield f"counted {name} compensated int8", sw.adamw(), matrix, options, False
    matrix = np.zeros((4, 768), np.float32)
    yield "counted bfloat16 state", sw.adamw(), matrix, {"state_dtype": "bfloat16"}, False
    yield "counted clipped", sw.adamw(), matrix, {"clip_norm": 1}, False
    yield "counted offset gradient", sw.adamw(), matrix, {}, False
    yield "summing lamb", sw.lamb(), matrix, {}, False
    yield "summing prodigy", sw.prodigy(), matrix, {}, False


def main(architecture, labels=None):
    """Compile the cases with these labels, or all, for such as 90 or ``gfx942``.

    The one label ``counted`` stands for :func:`one_pass_adamw`.
    """
    amd = isinstance(architecture, str)
    target = GPUTarget("hip", architecture, 64) if amd else GPUTarget("cuda", architecture, 32)
    found, known, is_counting = {}, {}, labels == ["counted"]

    def load(source):
        read = assembly.of_amd if amd else assembly.of_nvidia
        known[source] = read(stages := jit.build(source, target).asm, architecture)
        if is_counting:
            known[source] |= assembly.of_machine_code(stages["cubin"])
        return lambda *launch: None

    def run(self, source, tasks, args):
        self.load(source)
        found[label].append((source.name, known[source]))

    jit.load, keys.missing, launcher.Launcher.run = load, lambda device: None, run
    batch.DeviceBatch.skipped = lambda self: False  # No kernel runs to write the decision.
    for label, recipe, param, options, sparse in one_pass_adamw() if is_counting else cases():
        if labels and label not in labels and not is_counting:
            continue
        found[label], count = [], 2 if label == "groups" else 1
        grad = aligned(param[:2] if sparse else param)
        if "offset gradient" in label:
            grad = aligned(np.zeros(param.size + 1, param.dtype))[1:].reshape(param.shape)
        held = [param if label.startswith("strided") else aligned(param) for _ in range(count)]
        optimizer = sw.Optimizer(held, recipe, backend="cuda", **options)
        if label.startswith("deferred"):
            optimizer.defer(0, always=True)
        if label == "groups":
            optimizer.overrides[1].update(clip_norm=None, clip_value=0.1)
        optimizer.step([sw.Rows([0, 1], grad) if sparse else grad] * count)
        optimizer.gather(0, [1])
        optimizer.catch_up()
    print(json.dumps(found))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1].isdigit() else sys.argv[1], sys.argv[2:])
