"""The stacks hand users a wrapper of their optimizer, which must answer for it."""

import pytest
import torch

import stepwell.torch as optim
from tests.helpers import assert_ran_on

pytestmark = pytest.mark.slow


def stepped(wrap):
    param = torch.zeros(4)
    param.grad = torch.ones(4)
    wrapper = wrap(optim.AdamW([param], clip_norm=1))
    wrapper.optimizer.step()
    return wrapper


def in_lightning(optimizer):
    from lightning.pytorch.core.optimizer import LightningOptimizer

    return LightningOptimizer(optimizer)  # What a module's self.optimizers() returns.


def in_fabric(optimizer):
    from lightning import Fabric

    return Fabric(accelerator="cpu").setup_optimizers(optimizer)


def in_accelerate(optimizer):
    from accelerate import Accelerator

    return Accelerator(cpu=True).prepare(optimizer)


@pytest.mark.parametrize("wrap", [in_lightning, in_fabric, in_accelerate])
def test_explain_sees_through_a_wrapper(wrap):
    assert_ran_on(stepped(wrap), "cpu")


@pytest.mark.parametrize("wrap", [in_lightning, in_fabric])
def test_a_wrapper_that_subclasses_the_optimizer_has_its_grad_norm(wrap):
    assert stepped(wrap).grad_norm == 2
