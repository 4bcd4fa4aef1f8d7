"""The table that ``defer`` returns for an array always has the dense optimizer's values."""

import copy
import gc
import pickle

import ml_dtypes
import numpy as np
import pytest

import stepwell as sw
from tests.helpers import assert_ran_on

HEIGHT = 20


class Pair:
    """A deferred table beside a dense one."""

    def __init__(self, order="C"):
        self.dense = np.random.default_rng(0).normal(size=(HEIGHT, 3))
        self.array, recipe = self.dense.copy(order), sw.adamw(lr=0.05, weight_decay=0.1)
        self.ours = sw.Optimizer({"t": self.array}, recipe)
        self.theirs = sw.Optimizer({"t": self.dense}, recipe, lazy=False)
        self.table, self.rng = self.ours.defer("t", always=True), np.random.default_rng(1)

    def train(self):
        for _ in range(8):
            ids = self.rng.integers(HEIGHT, size=2)
            self.ours.step({"t": sw.Rows(ids, 2 * self.table[ids])})
            self.theirs.step({"t": sw.Rows(ids, 2 * self.dense[ids])})
        assert_ran_on(self.ours, "cpu")
        return self

    def is_behind(self):
        return not np.allclose(self.array, self.dense)


def near(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=1e-11, strict=True)


ROWS = {
    "list": [3, -1, 3],
    "matrix": np.array([[1, 2], [3, 19]], np.uint8),
    "integer": -2,
    "element": (4, 1),
    "column of rows": ([4, 5], 0),
    "no rows": np.array([], int),
}
OTHERS = {
    "slice": slice(2, 9),
    "mask": np.arange(HEIGHT) % 2 == 0,
    "column": (..., 1),
    "new axis": (None, [1, 2]),
}


@pytest.mark.parametrize("name", ROWS | OTHERS)
def test_indexing_reads_and_writes_current_values(name):
    index, pair = (ROWS | OTHERS)[name], Pair().train()
    near(pair.table[index], pair.dense[index])
    assert pair.is_behind() == (name in ROWS)
    pair.train()
    pair.table[index] += 1
    pair.dense[index] += 1
    assert pair.train().is_behind()
    near(np.asarray(pair.table), pair.dense)


USES = {
    "array": np.array,
    "float32": lambda t: np.asarray(t, np.float32),
    "product": lambda t: np.ones(HEIGHT) @ t @ t.T,
    "arithmetic": lambda t: 1 - np.exp(t) * t,
    "function": lambda t: np.concatenate([t, t]),
    "method": lambda t: t.sum(axis=0),
    "iteration": lambda t: np.stack(list(t)),
    "copy": copy.copy,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_it_is_used_as_an_array_is(use):
    pair = Pair().train()
    assert (len(pair.table), pair.table.shape, pair.table.dtype) == (HEIGHT, (HEIGHT, 3), float)
    assert pair.is_behind()
    near(use(pair.table), use(pair.dense))


def test_arithmetic_in_place_leaves_a_table():
    pair = Pair().train()
    pair.table *= 0.5
    pair.dense *= 0.5
    assert pair.train().is_behind()
    near(pair.table[...], pair.dense)


def test_a_bad_row_is_numpys_error():
    with pytest.raises(IndexError, match="out of bounds"):
        Pair().train().table[[HEIGHT]]


READERS = {
    "asarray": lambda table, optimizer: np.asarray(table),
    "row": lambda table, optimizer: table[3],
    "view of a view": lambda table, optimizer: table.T[1][2:],
    "slot": lambda table, optimizer: optimizer.state["t"]["exp_avg"],
    "view of a slot": lambda table, optimizer: optimizer.state["t"]["exp_avg"][2:],
}


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("make", READERS.values(), ids=READERS)
def test_a_view_stays_current_for_as_long_as_it_is_held(make, order):
    pair = Pair(order).train()
    ours, theirs = make(pair.table, pair.ours), make(pair.dense, pair.theirs)
    pair.train()
    near(ours, theirs)
    assert "its last step was dense" in str(sw.explain(pair.ours))
    del ours
    assert pair.train().is_behind()


def test_a_view_has_the_tables_type():
    table = sw.Optimizer([np.ones((3, 2), ml_dtypes.bfloat16)], sw.adamw()).defer(0, always=True)
    assert table[1].dtype == np.asarray(table).dtype == ml_dtypes.bfloat16


@pytest.mark.parametrize("make", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_may_reach_the_array_before_its_optimizer(make):
    pair = Pair().train()
    assert pair.is_behind()
    pair.array, pair.table, pair.ours = make((pair.array, pair.table, pair.ours))
    near(pair.array, pair.dense)
    assert pair.train().is_behind()
    near(pair.table[...], pair.dense)


def test_the_array_is_current_once_its_optimizer_is_gone():
    pair = Pair().train()
    del pair.ours, pair.table
    gc.collect()
    near(pair.array, pair.dense)
