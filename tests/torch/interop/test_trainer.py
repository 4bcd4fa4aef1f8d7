"""What Trainer saves and exports from a schedule-free run is the average, and no rate is lost."""

import pytest

import stepwell.torch as optim
from tests.torch.common import assert_close, assert_equal
from tests.torch.interop.test_resume import TOKENS, on_trainer, tiny_gpt2

pytestmark = pytest.mark.slow
KIND = (optim.ScheduleFreeAdamW, {"lr": 0.05, "eps": 1e-3})


def exported(folder):
    from transformers import GPT2LMHeadModel

    return GPT2LMHeadModel.from_pretrained(folder).state_dict()


def trainer_for(folder, **arguments):
    from transformers import Trainer, TrainingArguments

    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True}
    arguments = TrainingArguments(folder, max_steps=8, **quiet, **arguments)
    return Trainer(tiny_gpt2(False), arguments, None, data, data, optimizer_cls_and_kwargs=KIND)


@pytest.mark.parametrize("saves", ["no", "steps", "epoch"])
def test_the_export_and_the_checkpoints_hold_the_average(saves, tmp_path):
    trainer = trainer_for(tmp_path, save_strategy=saves, save_steps=4)
    optimizer, averages = trainer.create_optimizer(), []

    def note_average(*_):
        named = trainer.model.named_parameters()
        averages.append({k: p.detach() - 0.1 * optimizer.state[p]["z_minus_x"] for k, p in named})

    optimizer.register_step_post_hook(note_average)
    trainer.train()
    trainer.save_model(tmp_path / "export")
    folders = {"export": 8} | ({} if saves == "no" else {"checkpoint-4": 4, "checkpoint-8": 8})
    for name, step in folders.items():
        weights = exported(tmp_path / name)
        assert_close({key: weights[key] for key in averages[0]}, averages[step - 1])


def test_a_save_that_a_callback_makes_in_mid_run_holds_the_average(tmp_path):
    from transformers import TrainerCallback

    trainer, expected = trainer_for(tmp_path, save_strategy="no"), {}

    class SaveNow(TrainerCallback):
        def on_step_end(self, args, state, control, *, model, optimizer, **_):
            if state.global_step == 3:
                for name, param in model.named_parameters():
                    expected[name] = param.detach() - 0.1 * optimizer.state[param]["z_minus_x"]
                trainer.save_model(tmp_path / "export")

    trainer.add_callback(SaveNow())
    trainer.train()
    weights = exported(tmp_path / "export")
    assert_close({key: weights[key] for key in expected}, expected)


def test_the_best_model_is_loaded_as_it_was_saved(tmp_path):
    every = {"eval_strategy": "steps", "eval_steps": 3, "save_steps": 3}
    worst = {"metric_for_best_model": "loss", "greater_is_better": True}
    trainer = trainer_for(tmp_path, load_best_model_at_end=True, **every, **worst)
    trainer.train()
    trainer.evaluate()
    assert trainer.state.best_global_step == 3
    assert_equal(trainer.model.state_dict(), exported(trainer.state.best_model_checkpoint))


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    unbroken = on_trainer(KIND, tmp_path)
    assert_equal(on_trainer(KIND, tmp_path, resume=True).weights, unbroken.weights)
