"""Uses of a deferred table that leave its rows behind, and what ``explain`` says of the others."""

import copy
import gc

import pytest
import torch
from torch import nn

import stepwell as sw
import stepwell.torch as optim
from tests.lifecycle.deferred.test_tables import HEIGHT, Twins, ids_of, near, plain_loss

READ_WHOLE = "the whole table had to catch up"


@pytest.mark.slow
def test_a_compiled_model_may_ask_for_the_weights_device_and_shape():
    def loss(model, step):
        weight = model[0].weight
        torch._dynamo.graph_break()  # So that the compiler meets the weight before its module.
        return model(ids_of(step).to(weight.device)).sin().sum() * weight.shape[1] * weight.size(1)

    twins = Twins(loss=torch.compile(loss, backend="eager")).train(3)
    assert READ_WHOLE not in str(sw.explain(twins.ours))
    twins.assert_behind().check()


def test_zeroing_the_gradients_together_keeps_them_as_rows():
    twins = Twins()
    for step in range(3):
        for model, optimizer in ((twins.model, twins.ours), (twins.dense, twins.theirs)):
            plain_loss(model, step).backward()
            optimizer.step()
            torch._foreach_zero_([param.grad for param in model.parameters()])
    twins.assert_behind().check()


def test_explain_tells_of_a_read_of_the_whole_table():
    twins = Twins().train(3)
    assert READ_WHOLE not in str(sw.explain(twins.ours))
    twins.train(3, between=lambda model: model[0].weight.sum())
    text = str(sw.explain(twins.ours))
    assert "3 times in 6 steps.\n    Latest cause: a use of the whole weight in sum()." in text
    assert "steps fast" not in text


def test_explain_tells_of_lookups_that_together_outnumber_the_rows():
    def loss(model, step):
        return sum(model(ids_of(step + i, HEIGHT)).sin().sum() for i in range(3))

    twins = Twins(loss=loss).train(2)
    assert "a step looks up far too many ids" in str(sw.explain(twins.ours))
    twins.check(by_rows=False)


def test_a_copy_of_a_parametrized_layer_has_a_mode_of_its_own():
    twins = Twins().train(2)
    nn.utils.parametrize.register_parametrization(twins.model[0], "weight", nn.Dropout())
    twin = copy.deepcopy(twins.model).eval()
    assert (twins.model[0].training, twin[0].training) == (True, False)
    expected = twins.dense(ids_of(0))
    del twins
    gc.collect()
    near(twin.eval()(ids_of(0)), expected)


def test_a_deferred_vector_steps_in_the_backward_pass():
    matrix, vector = nn.Parameter(torch.ones(7, 3)), nn.Parameter(torch.ones(4))
    optimizer = optim.AdamW([matrix, vector], monitor=True)
    optimizer.defer(vector, always=True)
    optimizer.step_in_backward(matrix.sum() + vector.sum())
    assert vector.tolist() == [matrix[0, 0].item()] * 4 != [1] * 4
