"""Lightning validates and saves a schedule-free run's average, with no hook of the user's."""

import importlib
import pickle
import signal

import pytest
import torch

import stepwell.torch as optim
from tests.torch.common import assert_close, assert_equal, random
from tests.torch.interop import test_resume

pytestmark = test_resume.pytestmark
BATCHES = torch.utils.data.DataLoader(random(24, 9), 4)


def build(package, kind=optim.ScheduleFreeAdamW):
    lightning = importlib.import_module(package)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.net, self.averages, self.validated = torch.nn.Linear(8, 1), {}, {}

        def training_step(self, batch):
            return (self.net(batch[:, 1:]) - batch[:, :1]).square().mean()

        def validation_step(self, batch):
            self.validated[self.global_step] = self.net.weight.clone()

        def configure_optimizers(self):
            optimizer = kind(self.parameters(), lr=0.1)
            optimizer.register_step_post_hook(self.note_average)
            return optimizer

        def note_average(self, optimizer, *_):
            state = optimizer.state[self.net.weight]
            gap = state.get("z_minus_x", 0)
            self.averages[int(state["step"])] = self.net.weight.detach() - 0.1 * gap

    return lightning, Module()


def trainer_for(lightning, *callbacks, **arguments):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saves = bool(callbacks)
    return lightning.Trainer(
        accelerator="cpu",
        callbacks=list(callbacks),
        enable_checkpointing=saves,
        **quiet,
        **arguments,
    )


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
@pytest.mark.parametrize(
    "saving",
    [{}, {"every_n_train_steps": 4}, {"every_n_train_steps": 5, "save_weights_only": True}],
)
def test_checkpoints_validation_and_the_final_model_hold_the_average(package, saving, tmp_path):
    lightning, module = build(package)
    saver = lightning.callbacks.ModelCheckpoint(tmp_path, save_top_k=-1, **saving)
    trainer = trainer_for(lightning, saver, max_epochs=2, val_check_interval=3)
    trainer.fit(module, BATCHES, BATCHES)
    saved = [torch.load(path) for path in tmp_path.glob("*.ckpt")]
    assert len(saved) >= 2
    for one in saved:
        assert_close(one["state_dict"]["net.weight"], module.averages[one["global_step"]])
    for step in (3, 6, 9, 12):
        assert_close(module.validated[step], module.averages[step])
    assert_close(module.net.weight.detach(), module.averages[12])


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    (lightning, unbroken), (_, resumed) = (build("lightning.pytorch") for _ in range(2))
    saver = lightning.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    trainer_for(lightning, saver, max_epochs=2).fit(unbroken, BATCHES)
    trainer_for(lightning, max_epochs=2).fit(resumed, BATCHES, ckpt_path=tmp_path / "epoch=0.ckpt")
    assert list(resumed.averages) == list(range(7, 13))
    assert_equal(resumed.net.weight, unbroken.net.weight)


def test_other_optimizers_and_a_pickled_trainer_are_left_alone():
    lightning, module = build("lightning.pytorch", torch.optim.AdamW)
    trainer = pickle.loads(pickle.dumps(trainer_for(lightning, max_epochs=1)))
    assert "ScheduleFreeModes" in [type(callback).__name__ for callback in trainer.callbacks]
    trainer.fit(module, BATCHES)
    assert "save_checkpoint" not in vars(trainer)
    assert_equal(module.net.weight.detach(), module.averages[6])


@pytest.mark.parametrize("hook", ["on_train_epoch_end", "on_train_end"])
def test_the_users_callbacks_see_the_average(hook, tmp_path):
    lightning, module = build("lightning.pytorch")
    seen = []

    def look(self, trainer, module):
        seen.append(module.net.weight.detach().clone())

    looks = type("Looks", (lightning.Callback,), {hook: look})()
    trainer_for(lightning, looks, max_epochs=1, default_root_dir=tmp_path).fit(module, BATCHES)
    assert_close(seen, [module.averages[6]])


def test_ctrl_c_leaves_the_average_in_the_model(tmp_path):
    lightning, module = build("lightning.pytorch")

    class Interrupts(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 4:
                raise KeyboardInterrupt

    trainer = trainer_for(lightning, Interrupts(), max_epochs=1, default_root_dir=tmp_path)
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(SystemExit):
        trainer.fit(module, BATCHES)
    signal.signal(signal.SIGINT, handler)  # Lightning ignores the signal while it shuts down.
    assert_close(module.net.weight.detach(), module.averages[4])


def test_the_learning_rate_finder_trains(tmp_path):
    lightning, module = build("lightning.pytorch")
    trainer = trainer_for(lightning, max_epochs=1, default_root_dir=tmp_path)
    tuner = importlib.import_module("lightning.pytorch.tuner").Tuner(trainer)
    found = tuner.lr_find(
        module, BATCHES, num_training=5, update_attr=False, early_stop_threshold=None
    )
    assert len(found.results["loss"]) == 5
