"""In torch, whatever reads a deferred table sees what torch's dense optimizer would have made."""

import copy
import gc
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import stepwell as sw
import stepwell.torch as optim
from stepwell.torch.tables.gradient import TableGradient
from stepwell.torch.tables.parameter import unwatched
from tests.cuda.rigs import interpreted
from tests.helpers import assert_ran_on, planned_steps, skips_steps
from tests.torch.distributed.common import counting

HEIGHT, WIDTH = 60, 6


def near(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-9, atol=1e-12)


def ids_of(step, *shape):
    return torch.randint(HEIGHT - 5, shape or (4,), generator=torch.Generator().manual_seed(step))


def plain_loss(model, step):
    return model(ids_of(step)).sin().sum()


class Twins:
    """A model whose tables are deferred, beside a copy on torch's optimizer."""

    def __init__(
        self,
        model=None,
        loss=plain_loss,
        name="AdamW",
        arguments=None,
        tables=lambda model: model,
        always=True,
        **options,
    ):
        torch.manual_seed(0)
        model = model or nn.Sequential(nn.Embedding(HEIGHT, WIDTH), nn.Linear(WIDTH, 2))
        self.model, self.dense, self.loss = model.double(), copy.deepcopy(model), loss
        arguments = arguments or {"lr": 0.05, "weight_decay": 0.1}
        self.ours = getattr(optim, name)(model.parameters(), **arguments, **options)
        self.theirs = getattr(torch.optim, name)(self.dense.parameters(), **arguments)
        self.ours.defer(tables(model), always=always)
        self.weight, self.other = next(model.parameters()), next(self.dense.parameters())
        self.steps = 0

    def train(self, steps=12, between=lambda model: None, passes=1):
        for _ in range(steps):
            self.steps += passes
            for model, optimizer in ((self.model, self.ours), (self.dense, self.theirs)):
                model.zero_grad(set_to_none=self.steps % 3 > 0)
                for i in range(passes):
                    self.loss(model, self.steps + i).backward()
                between(model)
                optimizer.step()
        return self

    def assert_behind(self):
        assert not torch.allclose(unwatched(self.weight), self.other)
        return self

    def check(self, *, by_rows=True):
        text = str(sw.explain(self.ours))
        if self.weight.requires_grad:
            assert ("only the rows that have a gradient" in text) == by_rows
        else:
            assert "had no gradient in the latest" in text
            assert ("update every row: 0 of" in text) == by_rows
        for ours, theirs in zip(self.model.parameters(), self.dense.parameters(), strict=True):
            near(ours.detach(), theirs.detach())
            for key, value in self.theirs.state[theirs].items():
                near(self.ours.state[ours][key], value)


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


READS = {
    "data": lambda w, m, s: w.data,
    "product": lambda w, m, s: (torch.ones(2, HEIGHT).double() @ w).detach(),
    "in a list": lambda w, m, s: torch.cat(tensors=[w, w]).detach(),
    "index": lambda w, m, s: w[HEIGHT - 1].detach(),
    "numpy": lambda w, m, s: torch.from_numpy(w.detach().numpy()),
    "list": lambda w, m, s: w.tolist(),
    "cast": lambda w, m, s: w.float().detach(),
    "state_dict": lambda w, m, s: m.state_dict(),
    "deepcopy": lambda w, m, s: next(copy.deepcopy(m).parameters()).data,
    "pickle": lambda w, m, s: pickle.loads(pickle.dumps(w)).data,
    "save": lambda w, m, s: through_a_file(w).data,
    "lookup": lambda w, m, s: torch.no_grad()(m)(torch.arange(HEIGHT)),
    "inference": lambda w, m, s: torch.inference_mode()(m)(torch.arange(HEIGHT).int()).clone(),
    "vmap": lambda w, m, s: torch.vmap(m)(torch.arange(HEIGHT)[:, None]).detach(),
    "slot": lambda w, m, s: s["exp_avg"],
    "get": lambda w, m, s: s.get("exp_avg_sq"),
    "items": lambda w, m, s: dict(s.items()),
    "copy of the state": lambda w, m, s: {**s},
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_every_read_sees_dense_values(read):
    twins = Twins()
    twins.train().assert_behind()
    ours = read(twins.weight, twins.model, twins.ours.state[twins.weight])
    near(ours, read(twins.other, twins.dense, twins.theirs.state[twins.other]))
    del ours  # While it shares the table's memory, steps are dense.
    twins.train().check()


def test_copies_are_plain_and_a_catch_up_leaves_no_row_behind():
    twins = Twins()
    twins.train().ours.catch_up()
    near(unwatched(twins.weight), twins.other.detach())
    for copied in (copy.deepcopy(twins.weight), through_a_file(twins.weight)):
        assert type(copied) is nn.Parameter
        assert not vars(copied)


WRITES = {
    "load": lambda m, o: m.load_state_dict({k: v * 0 + 1 for k, v in m.state_dict().items()}),
    "data": lambda m, o: setattr(m[0].weight, "data", torch.ones(HEIGHT, WIDTH).double()),
    "init": lambda m, o: nn.init.constant_(m[0].weight, 0.5),
    "cast": lambda m, o: m.float().double(),
    "slot": lambda m, o: o.state[m[0].weight]["exp_avg"].zero_(),
    "clear": lambda m, o: o.state.clear(),
    "betas": lambda m, o: o.param_groups[0].update(betas=(0.5, 0.9), weight_decay=0),
    "freeze": lambda m, o: m[0].weight.requires_grad_(False),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_comes_after_the_steps_that_were_missed(write):
    twins = Twins().train()
    write(twins.model, twins.ours)
    write(twins.dense, twins.theirs)
    twins.train().check()


def test_checkpoints_go_to_torch_and_come_back():
    twins = Twins().train()
    ours, theirs = (through_a_file(o.state_dict()) for o in (twins.ours, twins.theirs))
    twins.theirs.load_state_dict(ours)
    twins.ours.load_state_dict(theirs)
    twins.train().check()


@pytest.mark.parametrize("name", ["SGD", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adamax", "ASGD"])
def test_other_classes(name):
    arguments = {"lr": 0.05} | ({"momentum": 0.9, "dampening": 0.2} if name == "SGD" else {})
    twins = Twins(name=name, arguments=arguments).train(30)
    assert "only the rows that have a gradient" in str(sw.explain(twins.ours))
    torch.testing.assert_close(twins.weight.data, twins.other.data, rtol=1e-5, atol=1e-6)


def test_a_steady_step_binds_nothing_and_makes_no_dense_gradient():
    twins = Twins().train(3)
    planned = planned_steps(twins.ours)
    with counting(TableGradient, "dense") as dense:
        twins.train(6, between=lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.5))
    assert (planned_steps(twins.ours), dense) == (planned, [])
    twins.check()


@pytest.mark.parametrize(
    "layer",
    [{"padding_idx": 3}, {"padding_idx": -57}, {"max_norm": 2.0}, {"scale_grad_by_freq": True}],
    ids=str,
)
def test_options_accumulation_and_two_lookups(layer):
    def loss(model, step):
        ids = ids_of(step, 2, 3) % 20
        first = model(ids).add_(1)
        return first.square().sum() + model(ids_of(-step).int()).sin().sum()

    twins = Twins(nn.Embedding(HEIGHT, WIDTH, **layer), loss).train(passes=3)
    twins.check(by_rows="scale_grad_by_freq" not in layer)


def test_a_layer_that_is_sparse_already():
    twins = Twins(nn.Embedding(HEIGHT, WIDTH, sparse=True))
    twins.dense.sparse = False
    twins.train().check()


@pytest.mark.parametrize("backend", ["cpu", "interpret", pytest.param("cuda", marks=interpreted)])
@pytest.mark.parametrize(
    ("layer", "form"),
    [
        ({"mode": "sum"}, "offsets"),
        ({"mode": "sum", "padding_idx": 2}, "weighted"),
        ({"mode": "mean", "padding_idx": 2}, "offsets"),
        ({"mode": "mean", "include_last_offset": True}, "offsets"),
        ({"mode": "mean"}, "matrix"),
        ({"mode": "max"}, "offsets"),
    ],
    ids=str,
)
def test_pooled_bags(layer, form, backend):
    def loss(model, step):
        ids, bag = ids_of(step, 12) % (9 + step), model["bag"]
        offsets = torch.tensor([0, 5, 5, 6, *[12] * bag.include_last_offset])
        if form == "matrix":
            return bag(ids.view(3, 4)).sin().sum()
        return (
            bag(ids, offsets, model["scale"].weight[0] if form == "weighted" else None).sin().sum()
        )

    model = nn.ModuleDict(
        {"bag": nn.EmbeddingBag(HEIGHT, WIDTH, **layer), "scale": nn.Linear(12, 1)}
    )
    twins = Twins(model, loss, backend=backend).train(2).train(2, passes=2)
    assert_ran_on(twins.ours, backend)
    twins.check(by_rows=layer["mode"] != "max")


def test_a_bags_gradient_has_one_row_for_each_bag():
    twins = Twins(nn.EmbeddingBag(HEIGHT, WIDTH))
    twins.model(ids_of(0, 3, 20)).sum().backward()
    assert twins.weight.grad.rows().values.shape == (3, WIDTH)


def test_a_tied_head_steps_densely_and_explain_says_why():
    model = nn.Sequential(nn.Embedding(HEIGHT, WIDTH), nn.Linear(WIDTH, HEIGHT))
    model[1].weight = model[0].weight
    twins = Twins(model).train()
    twins.check(by_rows=False)
    text = str(sw.explain(twins.ours))
    assert (
        "the weight is used in linear(), which reads all its rows, so every row gets a gradient"
        in text
    )
    assert "A tied output head" in text


GRADIENT_USES = {
    "read": lambda g: g.abs().sum(),
    "numpy": lambda g: np.asarray(g),
    "edit": lambda g: g[3].fill_(1),
    "data": lambda g: g.data.clamp_(-0.1, 0.1),
    "assign": lambda g: setattr(g, "data", g * 2),
    "halve": lambda g: g.div_(2),
    "norm": lambda g: g.norm(),
    "repr": repr,
}


@pytest.mark.parametrize("use", GRADIENT_USES.values(), ids=GRADIENT_USES)
def test_the_gradient_is_dense_to_whoever_uses_it(use):
    twins = Twins().train().train(2, between=lambda model: use(model[0].weight.grad))
    near(twins.weight.grad + 0, twins.other.grad)
    twins.train().check()


def test_autograd_sees_the_gradient_and_differentiates_it():
    twins, found = Twins().train(), []
    for model, weight in ((twins.model, twins.weight), (twins.dense, twins.other)):
        (grad,) = torch.autograd.grad(plain_loss(model, 0), weight, create_graph=True)
        found.append(torch.autograd.grad(grad.square().sum(), weight)[0] + 0)
    near(*found)


def test_a_buffer_may_be_reused_after_backward():
    twins, buffer = Twins(nn.Embedding(HEIGHT, WIDTH)), torch.ones(4, WIDTH).double()
    for model in (twins.model, twins.dense):
        model(ids_of(0)).backward(buffer)
    buffer.zero_()
    near(twins.weight.grad + 0, twins.other.grad)


@skips_steps
@pytest.mark.parametrize("fused", [None, True])
def test_a_grad_scaler(fused):
    twins, scaler = Twins(fused=fused), torch.amp.GradScaler("cpu", init_scale=4.0)
    for step in range(9):
        twins.ours.zero_grad()
        scaler.scale(plain_loss(twins.model, step) * (torch.inf if step == 4 else 1)).backward()
        scaler.step(twins.ours)
        scaler.update()
        if step != 4:
            twins.theirs.zero_grad()
            plain_loss(twins.dense, step).backward()
            twins.theirs.step()
    twins.check()


def test_stepping_in_the_backward_pass():
    twins = Twins()
    for step in range(9):
        twins.ours.step_in_backward(plain_loss(twins.model, step))
        twins.theirs.zero_grad()
        plain_loss(twins.dense, step).backward()
        twins.theirs.step()
    twins.check()


@pytest.mark.parametrize("successor", ["torch", "ours", "deferring"])
def test_another_optimizer_takes_over(successor):
    twins = Twins().train()
    twins.ours = (torch.optim if successor == "torch" else optim).AdamW(twins.model.parameters())
    twins.theirs = torch.optim.AdamW(twins.dense.parameters())
    gc.collect()
    if successor == "deferring":
        twins.ours.defer(twins.weight, always=True)
    near(twins.train().weight.data, twins.other.data)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_compiled_model(backend):
    torch.compiler.reset()
    twins = Twins().train()
    twins.model = torch.compile(twins.model, backend=backend)
    twins.train().check()


def test_a_step_that_is_refused_after_a_resize_leaves_the_table_usable():
    twins = Twins().train(5).assert_behind()
    for weight in (twins.weight, twins.other):
        weight.data, weight.grad = torch.cat([weight.data, torch.ones(3, WIDTH).double()]), None
    plain_loss(twins.model, 0).backward()
    with pytest.raises(ValueError, match=r"has shape \(60, 6\).*replace\(\)"):
        twins.ours.step()
    near(twins.model.state_dict(), twins.dense.state_dict())
    twins.ours.replace(twins.weight, twins.weight)
    for key in ("exp_avg", "exp_avg_sq"):
        state = twins.theirs.state[twins.other]
        state[key] = nn.functional.pad(state[key], (0, 0, 0, 3))
    twins.train(5).assert_behind().check()


@pytest.mark.parametrize("bad", [torch.zeros(2, 2), torch.zeros(HEIGHT, WIDTH).int(), "text"])
def test_a_step_that_refuses_the_state_leaves_the_table_usable(bad):
    twins = Twins().train(5).assert_behind()
    state = twins.ours.state[twins.weight]
    good, state["exp_avg"] = state["exp_avg"], bad
    plain_loss(twins.model, 0).backward()
    with pytest.raises((ValueError, TypeError), match="exp_avg"):
        twins.ours.step()
    near(twins.model.state_dict(), twins.dense.state_dict())
    state["exp_avg"] = good
    del good
    twins.train(5).assert_behind().check()


def test_a_refusal_defers_nothing():
    model = nn.Sequential(nn.Embedding(3, 2), nn.Embedding(3, 2).share_memory())
    with pytest.raises(ValueError, match=r"parameter 1 of group 0 cannot be deferred: .* shared"):
        optim.AdamW(model.parameters()).defer(model, always=True)
    assert type(model[0].weight) is nn.Parameter
    with pytest.raises(ValueError, match="no Embedding"):
        optim.AdamW(model.parameters()).defer(nn.Linear(2, 2), always=True)
    with pytest.raises(ValueError, match="lazy=False"):
        optim.SparseAdam(model.parameters()).defer(model[0], always=True)
