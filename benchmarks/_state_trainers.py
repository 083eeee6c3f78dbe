"""The figures of `state.attach`, in real trainers on one process."""

import contextlib
import functools
import io
import json
import logging
import os
import random
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from benchmarks.measure import Figure, in_turns
from torchkeel import state

BATCH, FILES, ROWS, STEPS = 8, 20, 240_000, 321
NEAR, FAR = 20_000, 200_000


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.first_step = 0.0
        self.times: list[float] = []

    def forward(self, input_ids: torch.Tensor) -> dict[str, torch.Tensor]:
        self.first_step = self.first_step or time.perf_counter()
        self.times.append(time.process_time())
        self.last = input_ids
        return {"loss": self.layer(input_ids.float().mean()[None] / 1000).square().sum()}


def collate(rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    return {"input_ids": torch.tensor([row["input_ids"][:100] for row in rows])}


def write_corpus(folder: Path) -> Callable[[str], list[int]]:
    """Rows of 100 words, and a byte-level BPE tokenizer that is trained on them."""
    import tokenizers
    import transformers

    dice = random.Random(0)
    words = ["".join(dice.choices("etaoinshrdlu", k=dice.randint(2, 9))) for _ in range(20_000)]
    texts = [" ".join(dice.choices(words, k=100)) for _ in range(3000)]
    lines = [json.dumps({"text": text}) for text in texts]
    for number in range(FILES):
        (folder / f"{number}.json").write_text("\n".join(dice.choices(lines, k=ROWS // FILES)))
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(texts, vocab_size=8000, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(trained.to_str())
    )
    return lambda text: tokenizer(text)["input_ids"]


def stream(folder: Path, tokenize: Callable[[str], list[int]]) -> Any:
    import datasets

    files = sorted(map(str, folder.glob("*.json")))
    rows = datasets.load_dataset(
        "json", data_files=files, split="train", streaming=True, cache_dir=str(folder / "cache")
    ).shuffle(seed=0, buffer_size=1000)
    return rows.map(lambda row: {"input_ids": tokenize(row["text"])}, remove_columns="text")


def hugging_face(folder: Path, dataset: Any, attach: bool, **options: Any) -> Any:
    import transformers

    defaults = {"per_device_train_batch_size": BATCH, "save_strategy": "no", "max_steps": STEPS}
    quiet = {"report_to": [], "disable_tqdm": True, "logging_strategy": "no", "use_cpu": True}
    arguments = transformers.TrainingArguments(folder / "run", **defaults | quiet | options)
    trainer = transformers.Trainer(Model(), arguments, collate, dataset)
    if attach:
        state.attach(trainer)
    return trainer


def resuming(folder: Path, tokenize: Callable[[str], list[int]]) -> Iterator[Figure]:
    # Large batches and remembered tokens get to the checkpoints quickly, with the same rows.
    saving = {"save_strategy": "steps", "save_steps": 20, "per_device_train_batch_size": 1000}
    remembered = stream(folder, functools.cache(tokenize))
    hugging_face(folder, remembered, True, **saving, max_steps=FAR // 1000).train()
    first_batches = {}

    def to_first_step(rows: int, attach: bool) -> float:
        checkpoint, step = folder / f"run/checkpoint-{rows // 1000}", rows // BATCH
        saved = json.loads((path := checkpoint / "trainer_state.json").read_text())
        path.write_text(json.dumps(saved | {"global_step": step}))
        trainer = hugging_face(folder, stream(folder, tokenize), attach, max_steps=step + 1)
        began = time.perf_counter()
        trainer.train(resume_from_checkpoint=str(checkpoint))
        if not first_batches.setdefault(rows, trainer.model.last).equal(trainer.model.last):
            raise AssertionError("attach and stock resumed at different rows")
        return trainer.model.first_step - began

    ours = {f"{n:,} rows": functools.partial(to_first_step, n, True) for n in (FAR, NEAR)}
    samples = in_turns(ours, 5)
    far = next(iter(samples.values()))
    against = {"ours": [statistics.median(far)], "Trainer": [to_first_step(FAR, False)]}
    yield Figure("Trainer, resume to first step at row 200,000", "s", against, "Trainer", 30)
    yield Figure("The same, against row 20,000", "s", samples, list(samples)[1], 0.5)


def with_trainer(folder: Path, dataset: Any, attach: bool) -> Model:
    (trainer := hugging_face(folder, dataset, attach)).train()
    return trainer.model


def with_lightning(folder: Path, dataset: Any, attach: bool) -> Model:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = Model()

        def training_step(self, batch: Any) -> torch.Tensor:
            return self.model(**batch)["loss"]

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters(), 1e-4)

    trainer = lightning.Trainer(accelerator="cpu", max_steps=STEPS, barebones=True)
    if attach:
        state.attach(trainer)
    trainer.fit(module := Module(), DataLoader(dataset, BATCH, collate_fn=collate))
    return module.model


def with_accelerate(folder: Path, dataset: Any, attach: bool) -> Model:
    import accelerate

    accelerator, model = accelerate.Accelerator(cpu=True), Model()
    if attach:
        state.attach(accelerator)
    loader = accelerator.prepare(DataLoader(dataset, BATCH, collate_fn=collate))
    for _, batch in zip(range(STEPS), loader, strict=False):
        accelerator.backward(model(**batch)["loss"])
    return model


def overhead(folder: Path, tokenize: Callable[[str], list[int]]) -> Iterator[Figure]:
    def per_step(train: Any, dataset: Any, attach: bool) -> float:
        times = train(folder, dataset, attach).times[64:]
        return statistics.mean(b - a for a, b in pairwise(times)) * 1000

    data = {
        "map-style": [{"input_ids": [index] * 100} for index in range(STEPS * BATCH)],
        "a shuffled stream": stream(folder, functools.cache(tokenize)),
    }
    trainers = {"Trainer": with_trainer, "Lightning": with_lightning, "Accelerate": with_accelerate}
    for name, train in trainers.items():
        for kind, dataset in data.items():
            turns = {
                label: functools.partial(per_step, train, dataset, attach)
                for label, attach in (("ours", True), ("stock", False))
            }
            ours, stock = in_turns(turns, 3).values()
            added = {"ours": [a - b for a, b in zip(ours, stock, strict=True)]}
            yield Figure(f"Added to a step of {name}, {kind}", "ms", added, target=1)


def figures() -> Iterator[Figure]:
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    logging.disable(logging.WARNING)
    try:
        with (
            tempfile.TemporaryDirectory() as name,
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            tokenize = write_corpus(folder := Path(name))
            found = [*resuming(folder, tokenize), *overhead(folder, tokenize)]
    finally:
        logging.disable(logging.NOTSET)
    yield from found
