"""MuonAdamW's divided groups, as Lightning and the stacks' wrappers see them."""

import pytest
import torch

import stepwell.torch as optim
from tests.torch.interop.test_wrappers import in_accelerate, in_fabric, in_lightning

pytestmark = pytest.mark.slow


def test_lightnings_monitor_logs_each_part_of_a_named_group(tmp_path):
    import lightning
    from lightning.pytorch.callbacks import LearningRateMonitor
    from lightning.pytorch.loggers.logger import DummyLogger

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.body, self.head = torch.nn.Linear(4, 8), torch.nn.Linear(8, 2)

        def training_step(self, batch):
            return self.head(self.body(batch)).square().mean()

        def configure_optimizers(self):
            groups = [{"name": name, "params": x.parameters()} for name, x in self.named_children()]
            return optim.MuonAdamW(groups, model=self)

    monitor = LearningRateMonitor()
    quiet = {"logger": DummyLogger(), "enable_checkpointing": False, "default_root_dir": tmp_path}
    trainer = lightning.Trainer(accelerator="cpu", max_steps=2, callbacks=[monitor], **quiet)
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(4, 4)))
    names = "body/muon", "body/adamw_vectors", "head/adamw", "head/adamw_vectors"
    assert list(monitor.lrs) == [f"lr-MuonAdamW/{name}" for name in names]


@pytest.mark.parametrize("wrap", [in_lightning, in_fabric, in_accelerate])
def test_a_group_that_is_added_through_a_wrapper_is_divided(wrap):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2))
    wrapper = wrap(optim.MuonAdamW(model[1].parameters(), model=model))
    wrapper.add_param_group({"params": model[0].parameters()})
    assert [group["use_muon"] for group in wrapper.optimizer.param_groups] == [
        False,
        False,
        True,
        False,
    ]
