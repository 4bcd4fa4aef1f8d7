"""Fine-tune a language model with TRL, as a YAML file says. If a run is stopped, run it again.

    python examples/sft.py examples/sft_lora.yaml

It needs trl and peft. The text is the Python language reference that CPython ships.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import datasets
import peft
import transformers
import trl
import yaml

import stepwell as sw
import stepwell.torch


def last_whole_checkpoint(folder: Path) -> Path | None:
    """Find the latest checkpoint whose last file was written, since a kill can cut a save short."""
    whole = [path.parent for path in folder.glob("checkpoint-*/trainer_state.json")]
    return max(whole, key=lambda path: int(path.name.rpartition("-")[2]), default=None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    config = yaml.safe_load(parser.parse_args().config.read_text(encoding="utf-8"))
    options, arguments = dict(config["optimizer"]), trl.SFTConfig(**config["training"])
    transformers.set_seed(arguments.seed)
    paragraphs = [text for text in "\n\n".join(topics.values()).split("\n\n") if len(text) > 300]
    trainer = trl.SFTTrainer(
        config["model"],
        arguments,
        train_dataset=datasets.Dataset.from_dict({"text": paragraphs[:200]}),
        peft_config=peft.LoraConfig(**config["lora"]) if "lora" in config else None,
        optimizer_cls_and_kwargs=(getattr(stepwell.torch, options.pop("class")), options),
    )
    trainer.train(resume_from_checkpoint=last_whole_checkpoint(Path(arguments.output_dir)))
    trainer.save_model()
    print(sw.explain(trainer.optimizer))


if __name__ == "__main__":
    main()
