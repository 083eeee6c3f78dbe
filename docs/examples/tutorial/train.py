"""Fine-tune distilgpt2 on the text in data/, and resume from the last checkpoint in out/."""

import argparse
import contextlib
import json
from pathlib import Path

import torch
from datasets import load_dataset
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)


class PrintingTrainer(Trainer):
    """Prints the rows of each batch, so that you can see what a resume does."""

    def training_step(self, model, inputs, *args):
        step, rank = self.state.global_step + 1, self.args.process_index
        print(f"step {step}, rank {rank}: rows {inputs.pop('row').tolist()}\n", end="", flush=True)
        return super().training_step(model, inputs, *args)


def last_checkpoint(output):
    """The newest checkpoint that was written to its end, or None."""
    folders = Path(output).glob("checkpoint-*")
    for folder in sorted(folders, key=lambda f: int(f.name.split("-")[1]), reverse=True):
        with contextlib.suppress(OSError, ValueError):
            json.loads((folder / "trainer_state.json").read_text())  # Trainer writes it last.
            return str(folder)
    return None


def main(callbacks=None):
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--save-every", type=int, default=3)
    parser.add_argument("--dtype", default="float32")
    options = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=options.dtype)
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.pad_token = tokenizer.eos_token

    def tokenize(row):
        return tokenizer(row["text"], max_length=32, truncation=True, padding="max_length")

    stream = load_dataset("json", data_files="data/*.jsonl", split="train", streaming=True)
    trainer = PrintingTrainer(
        model,
        TrainingArguments(
            output_dir="out",
            max_steps=options.steps,
            per_device_train_batch_size=2,
            lr_scheduler_type="constant",
            save_steps=options.save_every,
            save_total_limit=2,
            use_cpu=not torch.cuda.is_available(),
            remove_unused_columns=False,  # Keeps "row" for PrintingTrainer.
            ddp_find_unused_parameters=False,
            disable_tqdm=True,
        ),
        train_dataset=stream.map(tokenize, remove_columns=["text"]),
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        callbacks=callbacks,
    )
    trainer.train(resume_from_checkpoint=last_checkpoint("out"))
    trainer.accelerator.wait_for_everyone()  # Without it, gloo can deadlock while it shuts down.
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
