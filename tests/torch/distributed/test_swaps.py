"""The whole model sees a swap of weights, and no replica is stepped in the backward pass."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import stepwell.torch as optim
from tests.torch.common import assert_close, assert_equal, random, ready
from tests.torch.distributed.common import whole
from tests.torch.distributed.ranks import on_ranks
from tests.torch.distributed.test_wrappers import my_part, network, sharded, train, zero

BATCH = random(4, 3, dtype=torch.float64)


@torch.no_grad()
def outputs_around_a_swap(model, optimizer, inner, part):
    """Each forward pass leaves FSDP2's root with gathered weights."""
    seen = [model(BATCH)]
    if hasattr(inner, "eval"):
        inner.eval()
        seen.append(model(BATCH))
        inner.train()
    else:
        with inner.averaged():
            seen.append(model(BATCH))
    with torch.enable_grad():
        train(model, optimizer, range(3, 5), part)
    return [*seen, model(BATCH)]


@pytest.mark.parametrize("wrapper", ["fsdp2", "zero", "zero with views"])
@pytest.mark.parametrize(
    ("name", "options"), [("AdamW", {"ema_decay": 0.5}), ("ScheduleFreeAdamW", {})], ids=str
)
@on_ranks(2)
def test_a_swap_gives_one_processs_outputs_and_training_goes_on(wrapper, name, options):
    kind, alone = getattr(optim, name), network()
    if wrapper == "fsdp2":
        model, part = sharded(network()), my_part()
        optimizer = inner = kind(model.parameters(), lr=0.1, **options)
    else:
        model, part, views = network(), None, {"parameters_as_bucket_view": wrapper != "zero"}
        optimizer = zero(model.parameters(), kind, lr=0.1, **views, **options)
        inner = optimizer.optim
    reference = ready(kind(alone.parameters(), lr=0.1, **options))
    ready(inner)
    train(model, optimizer, range(3), part)
    train(alone, reference, range(3))
    expected = outputs_around_a_swap(alone, reference, reference, None)
    assert not torch.allclose(*expected[:2])
    assert_close(outputs_around_a_swap(model, optimizer, inner, part), expected)


@on_ranks(2)
def test_a_zero_rank_that_fails_inside_the_block_gets_every_weight_back():
    model = network()
    optimizer = zero(model.parameters(), optim.SGD, lr=0.1, ema_decay=0.5)
    train(model, optimizer, range(3))
    expected = [param.detach().clone() for param in model.parameters()]
    try:
        with optimizer.optim.averaged():
            1 / dist.get_rank()
    except ZeroDivisionError:
        assert dist.get_rank() == 0
    assert_equal([param.detach() for param in model.parameters()], expected)


@on_ranks(2)
def test_the_average_of_an_idle_shard_is_caught_up():
    results = []
    for model, part in ((network(), None), (sharded(network()), my_part())):
        optimizer = optim.SGD(model.parameters(), lr=0.1, ema_decay=0.5)
        train(model, optimizer, range(2), part)
        for _ in range(40):
            optimizer.step()
        trained = [whole(param.detach()).clone() for param in model.parameters()]
        with optimizer.averaged():
            results.append([whole(param.detach()).clone() for param in model.parameters()])
        assert_close(results[-1], trained)
    assert_close(*results)


@pytest.mark.parametrize("wrap", [DistributedDataParallel, torch.nn.Sequential])
@on_ranks(2)
def test_replicas_are_not_stepped_in_backward(wrap):
    model = wrap(network())
    with pytest.raises(RuntimeError, match="replicas would drift apart"):
        optim.SGD(model.parameters()).step_in_backward(model(BATCH).sum())
    assert_equal(list(model.parameters()), list(network().parameters()))
