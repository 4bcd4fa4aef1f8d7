"""Hugging Face's Trainer, Accelerate and Lightning each train, save and resume a tiny GPT-2.

A stack is a function. It trains to the last step, saves half way, and may start from that save.
The stacks take seconds to import, so each is imported where it is used.
"""

from typing import NamedTuple

import pytest
import torch

import stepwell as sw
import stepwell.torch as optim
from tests.helpers import assert_ran_on
from tests.torch.common import assert_close, assert_equal

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:Checkpoint directory", "ignore:.*LeafSpec"),
    pytest.mark.filterwarnings("ignore:.*does not have many workers"),
]

SAVE, STEPS, BATCH, ACCUMULATED = 3, 6, 2, 2
TOKENS = torch.randint(
    50, (SAVE * BATCH * ACCUMULATED, 8), generator=torch.Generator().manual_seed(0)
)
ADAMW = {"lr": 0.01, "eps": 1e-3}  # The keys' bias has only rounding noise for a gradient.

# Each is a class and its keywords, which is how Trainer wants it.
TORCH = (torch.optim.AdamW, ADAMW)
DROP_IN = (optim.AdamW, ADAMW)
RECIPE = (optim.RecipeOptimizer, {"recipe": sw.adamw(**ADAMW)})


def two_recipes(params):
    params = list(params)
    if isinstance(params[0], dict):
        params = [param for group in params for param in group["params"]]
    groups = [{"params": params[:2], "recipe": sw.rowwise_adagrad(lr=0.1)}, {"params": params[2:]}]
    return optim.RecipeOptimizer(groups, sw.rmsprop(momentum=0.5), clip_norm=0.25)


class Run(NamedTuple):
    weights: dict
    optimizer: torch.optim.Optimizer
    steps: int  # Taken by this run itself.


def tiny_gpt2(resume):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(int(resume))  # A resumed run has to get its weights from the checkpoint.
    sizes = {"vocab_size": 50, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    plain = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    return GPT2LMHeadModel(GPT2Config(**sizes, **plain, bos_token_id=0, eos_token_id=0))


def one_cycle(optimizer):
    """It changes the rate and the momentum at every step."""
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=STEPS + 1)


def counted(kind):
    """Return a maker of such optimizers, and a list that grows with each of their steps."""
    steps = []

    def make(params):
        optimizer = kind[0](params, **kind[1])
        optimizer.register_step_post_hook(lambda *_: steps.append(None))
        return optimizer

    return make, steps


def on_trainer(kind, folder, *, resume=False, bf16=False):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    steps = []

    class Count(TrainerCallback):
        def on_optimizer_step(self, *args, **kwargs):
            steps.append(None)

    arguments = TrainingArguments(
        folder,
        max_steps=STEPS,
        save_steps=SAVE,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=ACCUMULATED,
        weight_decay=0.1,
        bf16=bf16,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    model = tiny_gpt2(resume)
    if isinstance(kind[0], type):
        given = {"optimizer_cls_and_kwargs": kind}
    else:
        given = {"optimizers": (kind[0](model.parameters()), None)}
    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    trainer = Trainer(model, arguments, train_dataset=data, callbacks=[Count], **given)
    trainer.train(str(folder / f"checkpoint-{SAVE}") if resume else None)
    return Run(model.state_dict(), trainer.optimizer.optimizer, len(steps))


def on_accelerate(kind, folder, *, resume=False, bf16=False):
    from accelerate import Accelerator

    precision = "bf16" if bf16 else "no"
    accelerator = Accelerator(
        cpu=True, mixed_precision=precision, gradient_accumulation_steps=ACCUMULATED
    )
    make, steps = counted(kind)
    model = tiny_gpt2(resume)
    optimizer = make(model.parameters())
    model, optimizer, batches, schedule = accelerator.prepare(
        model, optimizer, torch.utils.data.DataLoader(TOKENS, BATCH), one_cycle(optimizer)
    )
    if resume:
        accelerator.load_state(folder)
    for epoch in range(resume, STEPS // SAVE):
        for batch in batches:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch, labels=batch).loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
        if epoch == 0:
            accelerator.save_state(folder)
    return Run(model.state_dict(), optimizer.optimizer, len(steps))


def on_lightning(kind, folder, *, resume=False, bf16=False):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    make, steps = counted(kind)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = tiny_gpt2(resume)

        def training_step(self, batch):
            return self.model(batch, labels=batch).loss

        def configure_optimizers(self):
            optimizer = make(self.parameters())
            return [optimizer], [{"scheduler": one_cycle(optimizer), "interval": "step"}]

    trainer = lightning.Trainer(
        accelerator="cpu",
        precision="bf16-mixed" if bf16 else "32-true",
        max_epochs=STEPS // SAVE,
        accumulate_grad_batches=ACCUMULATED,
        gradient_clip_val=1.0,
        callbacks=[ModelCheckpoint(folder, "{epoch}", save_top_k=-1)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    module, batches = Module(), torch.utils.data.DataLoader(TOKENS, BATCH)
    saved = folder / "epoch=0.ckpt" if resume else None
    trainer.fit(module, batches, ckpt_path=saved, weights_only=True)
    return Run(module.model.state_dict(), trainer.optimizers[0], len(steps))


@pytest.fixture(params=[on_trainer, on_accelerate, on_lightning])
def stack(request):
    from accelerate.state import AcceleratorState, GradientState

    def reset():  # Accelerate keeps the first precision that a process asks for.
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()

    reset()
    yield request.param
    reset()


@pytest.mark.parametrize(
    ("kind", "bf16"),
    [(DROP_IN, False), (DROP_IN, True), (RECIPE, False), ((two_recipes, {}), False)],
    ids=["drop-in", "autocast", "recipe", "two recipes"],
)
def test_a_resumed_run_equals_an_unbroken_one(stack, kind, bf16, tmp_path):
    unbroken = stack(kind, tmp_path, bf16=bf16)
    resumed = stack(kind, tmp_path, bf16=bf16, resume=True)
    assert (unbroken.steps, resumed.steps) == (STEPS, STEPS - SAVE)
    assert_equal(resumed.weights, unbroken.weights)
    saved, expected = resumed.optimizer.state_dict(), unbroken.optimizer.state_dict()
    assert_equal(saved["state"], expected["state"])
    assert saved["param_groups"] == expected["param_groups"]
    assert {int(state["step"]) for state in saved["state"].values()} == {STEPS}
    assert_ran_on(unbroken.optimizer, "cpu")
    assert_ran_on(resumed.optimizer, "cpu")


@pytest.mark.parametrize("kind", [DROP_IN, RECIPE], ids=["drop-in", "recipe"])
def test_a_run_matches_torchs_and_takes_over_from_its_checkpoint(stack, kind, tmp_path):
    theirs = stack(TORCH, tmp_path / "theirs")
    assert not torch.allclose(
        *(w["lm_head.weight"] for w in (theirs[0], tiny_gpt2(0).state_dict()))
    )
    for ours in (stack(kind, tmp_path / "ours"), stack(kind, tmp_path / "theirs", resume=True)):
        assert_close(ours.weights, theirs.weights)
        assert_ran_on(ours.optimizer, "cpu")


def test_torch_takes_over_from_a_drop_ins_checkpoint(stack, tmp_path):
    ours = stack(DROP_IN, tmp_path)
    assert_close(stack(TORCH, tmp_path, resume=True).weights, ours.weights)
    assert_ran_on(ours.optimizer, "cpu")
