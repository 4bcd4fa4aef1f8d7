"""The one line that each trainer needs, in that trainer's own code, and the guide's two jobs."""

import shutil
import subprocess
import sys
import time

import pytest
import safetensors.torch
import torch
import yaml

import stepwell.torch as optim
from tests.helpers import ROOT, assert_ran_on
from tests.rules.recipes.test_muon_architectures import timm  # noqa: F401
from tests.torch.common import assert_equal
from tests.torch.moving.libraries import network, train, with_trainers

pytestmark = pytest.mark.slow


def assert_is_8_bit(optimizer):
    assert_ran_on(optimizer, "cpu")
    assert any("exp_avg:codes" in state for state in optimizer.state.values())


def test_timm(timm):  # noqa: F811
    from timm.optim import OptimInfo, OptimizerRegistry

    registry, model = OptimizerRegistry(), network()
    registry.register(OptimInfo("stepwell", optim.AdamW, has_betas=True))
    optimizer = registry.create_optimizer(
        model, "stepwell", lr=0.01, weight_decay=0.1, state_dtype="int8"
    )
    train(model, optimizer, range(2))
    assert_is_8_bit(optimizer)
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0, 0.1]


def test_lightning_cli(tmp_path, monkeypatch):
    import lightning
    from lightning.pytorch.cli import LightningCLI

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = network()

        def training_step(self, batch):
            return self.model(batch).square().mean()

        def train_dataloader(self):
            return torch.utils.data.DataLoader(torch.ones(2, 64), 2)

    line = "optimizer: {class_path: stepwell.torch.AdamW, init_args: {state_dtype: int8}}"
    trainer = (
        "trainer: {max_steps: 1, accelerator: cpu, logger: false, enable_checkpointing: false}"
    )
    (tmp_path / "run.yaml").write_text(f"{line}\n{trainer}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py", "fit", "--config", "run.yaml"])
    assert_is_8_bit(LightningCLI(Module, save_config_callback=None).trainer.optimizers[0])


def test_torchtune_and_axolotl(tmp_path):
    printed = with_trainers(
        f"""
        import torch, transformers, stepwell as sw
        from omegaconf import OmegaConf
        from torchtune import config
        from tests.torch.moving.libraries import network, train

        line = "optimizer: {{_component_: stepwell.torch.AdamW, lr: 1e-4, state_dtype: int8}}"
        model = network()
        optimizer = config.instantiate(OmegaConf.create(line).optimizer, model.parameters())
        train(model, optimizer, range(2))
        print("torchtune", *sw.explain(optimizer).backends, *optimizer.state_dict()["state"][0])

        sys.path.append("examples")
        from axolotl.integrations.base import PluginManager

        plugins = PluginManager.get_instance()
        plugins.register("axolotl_plugin.Stepwell")
        trainer = transformers.Trainer(
            transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2)),
            transformers.TrainingArguments({str(tmp_path)!r}, max_steps=1, use_cpu=True),
            train_dataset=[dict.fromkeys(["input_ids", "labels"], torch.arange(4))],
        )
        plugins.post_trainer_create(None, trainer)
        trainer.train()
        optimizer = trainer.optimizer
        print("axolotl", *sw.explain(optimizer).backends, *optimizer.state_dict()["state"][0])
        """
    )
    for name in ("torchtune", "axolotl"):
        assert f"{name} cpu step exp_avg:codes" in printed


@pytest.mark.parametrize("job", ["lora", "full"])
def test_a_fine_tune_that_is_killed_and_resumed_ends_as_an_unbroken_one(job, tmp_path):
    config = ROOT / f"examples/sft_{job}.yaml"
    command = [sys.executable, ROOT / "examples/sft.py", config]
    folder = tmp_path / yaml.safe_load(config.read_text())["training"]["output_dir"]

    def finish():
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=500)
        assert done.returncode == 0, done.stderr[-3000:]
        assert "exp_avg, exp_avg_sq: int8" in done.stdout
        return safetensors.torch.load_file(next(folder.glob("*.safetensors"))), done.stdout.count(
            "'loss'"
        )

    unbroken, steps = finish()
    unbroken = {name: x.clone() for name, x in unbroken.items()}
    shutil.rmtree(folder)
    with subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as run:
        state = folder / "checkpoint-3/trainer_state.json"
        while run.poll() is None and not (
            state.exists() and state.read_text().rstrip().endswith("\n}")
        ):
            time.sleep(0.01)
        run.kill()
    resumed, steps_left = finish()
    assert (steps, steps_left) == (6, 3)
    assert_equal(resumed, unbroken)
    shutil.rmtree(folder)
