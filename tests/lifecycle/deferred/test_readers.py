"""A deferred table is current for readers that pass Python by, or that share its memory."""

import copy
import gc
import io
import pickle
import threading

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.dlpack import from_dlpack, to_dlpack
from torch.utils.flop_counter import FlopCounterMode

import stepwell as sw
import stepwell.torch as optim
from stepwell.engine.slow_paths import PATIENCE
from stepwell.torch import compat
from stepwell.torch.tables.parameter import WAS_DEFERRED, unwatched
from tests.lifecycle.deferred.test_tables import HEIGHT, WIDTH, Twins, ids_of, near, plain_loss
from tests.torch.distributed.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:To copy construct", "ignore:.*torch.jit")
IDS = torch.arange(HEIGHT)


def jit():
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    return torch.jit


def reloaded(script):
    torch.jit.save(script, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


def func_grad(model):
    def loss(params):
        return torch.func.functional_call(model, params, (IDS,)).square().sum()

    return torch.func.grad(loss)(dict(model.named_parameters()))


def assigned_as_data(weight):
    other = nn.Parameter(torch.zeros_like(unwatched(weight)))
    other.data = weight
    return other


def counting_flops(model):
    with FlopCounterMode(display=False):
        return model(IDS)


READS = {
    "script": lambda w, m: jit().script(m)(IDS),
    "saved script": lambda w, m: reloaded(jit().script(m))(IDS),
    "frozen script": lambda w, m: jit().freeze(jit().script(m).eval())(IDS),
    "saved trace": lambda w, m: reloaded(jit().trace(m, IDS[:2]))(IDS),
    "make_fx": lambda w, m: make_fx(m)(IDS)(IDS),
    "export": lambda w, m: torch.export.export(m, (IDS,)).module()(IDS),
    "dispatch mode": lambda w, m: counting_flops(m),
    "func.grad": lambda w, m: func_grad(m),
    "vmap": lambda w, m: torch.vmap(torch.sin)(w),
    "jvp": lambda w, m: torch.func.jvp(torch.sin, (w,), (torch.ones(w.shape).double(),)),
    "tensor": lambda w, m: torch.tensor(w),
    "as_tensor": lambda w, m: torch.as_tensor(w, dtype=torch.float32),
    "asarray": lambda w, m: torch.asarray(w, copy=True, requires_grad=False),
    "Variable": lambda w, m: torch.autograd.Variable(w),
    "Parameter": lambda w, m: nn.Parameter(w),
    "from_pretrained": lambda w, m: nn.Embedding.from_pretrained(w)(IDS),
    "other.data": lambda w, m: assigned_as_data(w),
    "dlpack after eval": lambda w, m: m.eval() and from_dlpack(to_dlpack(w)),
    "safetensors": lambda w, m: safetensors.torch.load(safetensors.torch.save(m.state_dict())),
}


@pytest.mark.slow
@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_read_sees_dense_values_and_training_goes_on(read):
    twins = Twins().train().assert_behind()
    ours, theirs = read(twins.weight, twins.model), read(twins.other, twins.dense)
    assert type(ours) is type(theirs)
    near(ours, theirs)
    near(twins.train().weight.detach(), twins.other.detach())


def test_reads_are_seen_though_a_graph_held_the_weight_when_it_was_deferred():
    model = nn.Sequential(nn.Embedding(HEIGHT, WIDTH), nn.Linear(WIDTH, 2)).double()
    earlier_loss = plain_loss(model, 0)
    twins = Twins(model).train().assert_behind()
    near(torch.tensor(twins.weight), twins.other.detach())
    assert earlier_loss.grad_fn


def test_a_weight_that_was_deferred_without_its_module_is_current_in_a_saved_script():
    model = nn.Embedding(HEIGHT, WIDTH)
    optimizer = optim.AdamW(model.parameters(), lr=0.1)
    optimizer.defer(model.weight, always=True)
    for step in range(5):
        optimizer.step_in_backward(plain_loss(model, step))
    assert model.weight.table.deferral.behind
    assert torch.equal(reloaded(jit().script(model))(IDS), model(IDS))


# Each is made before training. Its second part reads it afterwards, with no call to the table.
READERS = {
    "view": (lambda w, m, o: w.detach()[5:], lambda x: x),
    "data": (lambda w, m, o: w.data, lambda x: x),
    "numpy": (lambda w, m, o: w.detach().numpy(), lambda x: x),
    "model.state_dict": (lambda w, m, o: m.state_dict(), lambda x: x),
    "Parameter": (lambda w, m, o: nn.Parameter(w), lambda x: x),
    "dlpack": (lambda w, m, o: from_dlpack(to_dlpack(w)), lambda x: x),
    "script": (lambda w, m, o: jit().script(m), lambda x: reloaded(x)(IDS)),
    "slot": (lambda w, m, o: o.state[w]["exp_avg"], lambda x: x),
    "view of a slot": (lambda w, m, o: o.state[w]["exp_avg_sq"][3:], lambda x: x),
    "optimizer.state_dict": (lambda w, m, o: o.state_dict(), lambda x: x["state"][0]),
}


@pytest.mark.parametrize("name", READERS)
def test_steps_are_dense_for_as_long_as_a_reader_cannot_be_watched(name):
    (make, read), twins = READERS[name], Twins().train(2)
    twins.ours.catch_up()
    ours = make(twins.weight, twins.model, twins.ours)
    theirs = make(twins.other, twins.dense, twins.theirs)
    twins.train()
    near(read(ours), read(theirs))
    assert "its last step was dense" in (text := str(sw.explain(twins.ours)))
    assert "Delete that" in text
    del ours
    gc.collect()
    twins.train().assert_behind().check()


def test_a_state_that_was_fetched_before_the_first_step_stays_current():
    twins = Twins()
    held = twins.ours.state[twins.weight]
    twins.train()
    near(held["exp_avg"], twins.theirs.state[twins.other]["exp_avg"])


def test_a_reader_that_stays_is_worth_one_warning():
    twins = Twins()
    view = twins.weight.detach()
    with pytest.warns(UserWarning, match="updated every row.*another tensor shares") as caught:
        twins.train(2 * PATIENCE + 1)
    assert len(caught) == 1
    near(view, twins.other.detach())


def test_a_view_costs_nothing_if_idle_rows_do_not_change():
    twins = Twins(name="Adagrad", arguments={"lr": 0.1})
    view = twins.weight.detach()
    twins.train().check()
    near(view, twins.other.detach())


def test_a_head_that_is_tied_through_data():
    model = nn.Sequential(nn.Embedding(HEIGHT, WIDTH), nn.Linear(WIDTH, HEIGHT))
    twins = Twins(model)
    for table, head in (twins.model, twins.dense):
        head.weight.data = table.weight.data
    twins.train().check(by_rows=False)


def test_steps_are_dense_if_this_torch_hides_its_dispatch_keys(monkeypatch):
    monkeypatch.setattr(compat, "_dispatch_keys_offset", lambda: None)
    twins = Twins().train()
    near(unwatched(twins.weight), twins.other.detach())
    assert "this version of torch" in str(sw.explain(twins.ours))


@on_ranks(1)
@pytest.mark.filterwarnings("ignore:.*is stepped densely")
def test_ddp_in_one_process():
    assert dist.get_world_size() == 1
    for sparse in (False, True):
        twins = Twins(nn.Embedding(HEIGHT, WIDTH, sparse=sparse))
        twins.dense.sparse = False
        twins.model = nn.parallel.DistributedDataParallel(twins.model)
        near(torch.tensor(twins.train().weight), twins.other.detach())


@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_the_weight_is_plain_and_current_once_its_optimizer_is_gone(in_a_cycle):
    twins = Twins().train().assert_behind()
    if in_a_cycle:
        twins.ours.itself = twins.ours
    del twins.ours
    gc.collect()
    assert type(twins.weight) is nn.Parameter
    assert vars(twins.weight).keys() == {WAS_DEFERRED}
    assert vars(twins.model[0]).keys() == vars(twins.dense[0]).keys()
    near(from_dlpack(to_dlpack(twins.weight)), twins.other.detach())
    torch.compiler.reset()
    near(torch.compile(twins.model, fullgraph=True, backend="eager")(IDS), twins.dense(IDS))


def test_an_optimizer_may_be_collected_in_the_middle_of_a_lookup(monkeypatch):
    twins = Twins().train()
    deferral = twins.weight.table.deferral
    read = deferral.read

    def collect_first(*arguments):
        del twins.ours
        gc.collect()
        return read(*arguments)

    monkeypatch.setattr(deferral, "read", collect_first)
    near(twins.model(IDS[:3]), twins.dense(IDS[:3]))
    assert type(twins.weight) is nn.Parameter
    near(twins.weight, twins.other)


def test_an_earlier_optimizer_leaves_a_later_ones_table_alone():
    twins = Twins().train()
    earlier, twins.ours = twins.ours, optim.AdamW(twins.model.parameters())
    twins.theirs = torch.optim.AdamW(twins.dense.parameters())
    twins.ours.defer(twins.model, always=True)
    twins.train()
    del earlier
    twins.assert_behind().train().check()


@pytest.mark.parametrize(
    "make", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_of_the_layer_is_plain(make):
    twins = Twins().train()
    layer = make(twins.model[0])
    assert vars(layer).keys() == vars(twins.dense[0]).keys()
    assert not layer.eval().training
    assert twins.model[0].training


def test_a_bad_id_gets_torchs_own_error():
    twins = Twins().train()
    with pytest.raises(IndexError, match="index out of range in self"):
        twins.model(torch.tensor([HEIGHT]))
    twins.train().check()


def test_a_view_of_the_gradient_outlives_zero_grad():
    twins = Twins().train(2)
    views = [weight.grad.view(-1) for weight in (twins.weight, twins.other)]
    for model, optimizer in ((twins.model, twins.ours), (twins.dense, twins.theirs)):
        optimizer.zero_grad(set_to_none=False)
        plain_loss(model, 7).backward()
    assert views[0].any()
    near(*views)


def test_a_gradient_follows_its_model_to_another_type():
    twins = Twins().train(2)
    twins.model.float()
    assert twins.weight.grad.dtype is torch.float32
    torch.testing.assert_close(twins.weight.grad + 0, twins.other.grad.float())


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize(("distinct", "by_rows"), [(5, True), (HEIGHT, False)])
def test_an_accumulated_gradient_is_never_larger_than_a_dense_one(kind, distinct, by_rows):
    twins = Twins(kind(HEIGHT, WIDTH))
    for batch in range(40):
        for model in (twins.model, twins.dense):
            model(ids_of(batch, 2, 8) % distinct).sin().sum().backward()
        content = twins.weight.grad.content
        held = [content.dense, *(x for part in content.parts for x in part)]
        assert sum(x.nbytes for x in held if isinstance(x, torch.Tensor)) <= twins.other.nbytes
    twins.ours.step()
    twins.theirs.step()
    twins.check(by_rows=by_rows)


def test_the_backward_pass_may_run_on_another_thread_as_it_does_on_a_gpu(monkeypatch):
    twins, backward, states = Twins(), torch.Tensor.backward, []

    def on_a_worker(loss):
        worker = threading.Thread(target=backward, args=(loss,), daemon=True)
        worker.start()
        worker.join(20)
        assert not worker.is_alive(), "the worker waits for the lock that the caller holds"

    monkeypatch.setattr(torch.Tensor, "backward", on_a_worker)
    twins.ours.param_groups[0]["monitor"] = True
    twins.model[1].bias.register_hook(lambda _: states.append(twins.ours.norms))
    for step in range(3):
        twins.ours.step_in_backward(
            checkpoint(twins.model, ids_of(step), use_reentrant=False).sum()
        )
        twins.theirs.zero_grad()
        twins.dense(ids_of(step)).sum().backward()
        twins.theirs.step()
    assert len(states) == 3
    twins.check()


def test_assigning_data_is_unchanged_for_other_tensors():
    Twins()
    with torch._subclasses.FakeTensorMode():
        fake = torch.zeros(2)
        fake.data = torch.zeros(2)
    with torch.inference_mode(), FlopCounterMode(display=False):
        real = torch.zeros(2)
        real.data = torch.ones(3)
    np.testing.assert_array_equal(real, [1, 1, 1])
