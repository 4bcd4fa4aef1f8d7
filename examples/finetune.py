"""Fine-tune a language model in the bfloat16 that it is published in, with no option passed.

Hugging Face's Trainer runs three times: on torch.optim, on stepwell, and on a float32 copy of the
model, which shows what there is to gain. The text is the part of Python's language reference that
CPython ships for ``help()``. The model, about 270 MB, comes from the Hugging Face hub unless
``--model`` names a folder.
"""

import argparse
import functools
import importlib
import multiprocessing
import os
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pydoc_data.topics import topics
from typing import Any, NamedTuple

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # It is read as the hub's client loads.

import torch
import transformers

import stepwell

BATCH, RATE, TARGET = 2, 1e-5, 0.95

Passages = list[dict[str, torch.Tensor]]


class Result(NamedTuple):
    weights: str
    before: float  # The held-out loss.
    after: float
    state_bytes: int
    peak_bytes: int


def load(name: str, length: int, held_out: int) -> tuple[Passages, Passages]:
    """Cut the text into passages of ``length`` tokens: those to train on, and those to test on."""
    paragraphs = (" ".join(part.split()) for part in "\n\n".join(topics.values()).split("\n\n"))
    text = " ".join(dict.fromkeys(paragraphs))  # Topics repeat each other.
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    rows = torch.tensor(tokenizer(text, verbose=False)["input_ids"]).unfold(0, length, length)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    passages = [{"input_ids": row, "labels": row} for row in rows[order]]
    return passages[held_out:], passages[:held_out]


class Product(torch.autograd.Function):
    """A layer's product, summed in float32 as bfloat16 hardware does.

    On a CPU without that hardware, torch's own bfloat16 product is some twenty times slower.
    """

    @staticmethod
    def forward(context: Any, weight: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(weight, x)
        return (x.float() @ weight.float().T).to(x.dtype)

    @staticmethod
    def backward(context: Any, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        (weight, x), wide = context.saved_tensors, grad.float()
        of_x = (wide @ weight.float()).to(x.dtype)
        return (wide.flatten(0, -2).T @ x.float().flatten(0, -2)).to(weight.dtype), of_x


def finetune(optim: str, dtype: str, arguments: argparse.Namespace) -> Result:
    """Train from a fixed seed. ``optim`` is ``torch.optim`` or ``stepwell.torch``."""
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype)
    for layer in model.modules():
        if type(layer) is torch.nn.Linear and layer.bias is None and not torch.cuda.is_available():
            layer.forward = functools.partial(Product.apply, layer.weight)
    train, test = load(arguments.model, arguments.length, arguments.held_out)
    with tempfile.TemporaryDirectory() as folder:
        trainer = transformers.Trainer(
            model,
            transformers.TrainingArguments(
                folder,
                max_steps=arguments.steps,
                per_device_train_batch_size=BATCH,
                per_device_eval_batch_size=BATCH,
                lr_scheduler_type="constant",
                save_strategy="no",
                report_to="none",
                dataloader_pin_memory=False,
            ),
            train_dataset=train,
            eval_dataset=test,
            optimizer_cls_and_kwargs=(importlib.import_module(optim).AdamW, {"lr": RATE}),
        )
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        after = trainer.evaluate()["eval_loss"]
    if optim == "stepwell.torch":
        print("stepwell ran on:", *stepwell.explain(trainer.optimizer).backends)
    held = sum(x.nbytes for state in trainer.optimizer.state.values() for x in state.values())
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return Result(str(model.dtype).removeprefix("torch."), before, after, held, peak)


def in_own_process(optim: str, dtype: str, arguments: argparse.Namespace) -> Result:
    """Fine-tune where no earlier run counts toward the peak of memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(finetune, optim, dtype, arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--length", type=int, default=64, help="tokens in a passage")
    parser.add_argument("--held-out", type=int, default=64, help="passages to test on")
    arguments = parser.parse_args()
    if arguments.length < 2:
        parser.error("--length must be at least 2: each token is predicted from those before it")
    if min(arguments.steps, arguments.held_out) < 1:
        parser.error("--steps and --held-out must be at least 1")
    runs = [("torch.optim", "float32"), ("torch.optim", "auto"), ("stepwell.torch", "auto")]
    results = [in_own_process(optim, dtype, arguments) for optim, dtype in runs]

    gains = [result.before - result.after for result in results]
    print("\noptimizer       weights   held-out loss   of float32's gain  state, MB  peak, MB")
    for (optim, _), result, gain in zip(runs, results, gains, strict=True):
        print(
            f"{optim:15} {result.weights:9} {result.before:.3f} to {result.after:.3f}  "
            f"{gain / gains[0]:17.0%}  {result.state_bytes / 1e6:9.0f}  "
            f"{result.peak_bytes / 1e6:8.0f}"
        )
    if not gains[-1] >= TARGET * gains[0]:
        sys.exit(f"stepwell gained less than {TARGET:.0%} of what float32 did.")


if __name__ == "__main__":
    main()
