"""The figures of `state.attach`, in real trainers on one process."""

import contextlib
import functools
import io
import json
import logging
import multiprocessing
import os
import random
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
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


def write_corpus(folder: Path) -> None:
    """Rows of 100 words, and a byte-level BPE tokenizer that is trained on them."""
    import tokenizers

    dice = random.Random(0)
    words = ["".join(dice.choices("etaoinshrdlu", k=dice.randint(2, 9))) for _ in range(20_000)]
    texts = [" ".join(dice.choices(words, k=100)) for _ in range(3000)]
    lines = [json.dumps({"text": text}) for text in texts]
    for number in range(FILES):
        (folder / f"{number}.json").write_text("\n".join(dice.choices(lines, k=ROWS // FILES)))
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(texts, vocab_size=8000, show_progress=False)
    trained.save(str(folder / "tokenizer"))


def read_tokenizer(folder: Path) -> Callable[[str], list[int]]:
    import transformers

    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer"))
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


def to_first_step(checkpoint: Path, dataset: Any, rows: int, attach: bool) -> tuple[float, Any]:
    """The seconds, and the first batch."""
    step, path = rows // BATCH, checkpoint / "trainer_state.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"global_step": step}))
    trainer = hugging_face(checkpoint.parents[1], dataset, attach, max_steps=step + 1)
    began = time.perf_counter()
    trainer.train(resume_from_checkpoint=str(checkpoint))
    return trainer.model.first_step - began, trainer.model.last.tolist()


def stock_resume(folder: Path) -> tuple[float, Any]:
    """Stock's position is its count of steps alone, so a checkpoint of one step will do."""
    with quietly():
        tokenize, own = read_tokenizer(folder), folder / "stock"
        hugging_face(
            own, stream(folder, tokenize), False, save_strategy="steps", max_steps=1
        ).train()
        return to_first_step(own / "run/checkpoint-1", stream(folder, tokenize), FAR, False)


def resumes(folder: Path, remembered: Callable[[str], list[int]]) -> tuple[dict[str, Any], Any]:
    # Large batches and remembered tokens get to the checkpoints quickly, with the same rows.
    saving = {"save_strategy": "steps", "save_steps": 20, "per_device_train_batch_size": 1000}
    hugging_face(folder, stream(folder, remembered), True, **saving, max_steps=FAR // 1000).train()
    tokenize, first_batches = read_tokenizer(folder), {}

    def seconds(rows: int) -> float:
        checkpoint = folder / f"run/checkpoint-{rows // 1000}"
        taken, first_batches[rows] = to_first_step(checkpoint, stream(folder, tokenize), rows, True)
        return taken

    turns = {f"{rows:,} rows": functools.partial(seconds, rows) for rows in (FAR, NEAR)}
    return in_turns(turns, 5), first_batches[FAR]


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


def overhead(folder: Path, remembered: Callable[[str], list[int]]) -> Iterator[Figure]:
    def per_step(train: Any, dataset: Any, attach: bool) -> float:
        times = train(folder, dataset, attach).times[64:]
        return statistics.mean(b - a for a, b in pairwise(times)) * 1000

    data = {
        "map-style": [{"input_ids": [index] * 100} for index in range(STEPS * BATCH)],
        "a shuffled stream": stream(folder, remembered),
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


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """And on one thread, since idle ones spin and count as CPU time."""
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)
        torch.set_num_threads(threads)


def figures() -> Iterator[Figure]:
    with (
        tempfile.TemporaryDirectory() as name,
        quietly(),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        write_corpus(folder := Path(name))
        stock = pool.submit(stock_resume, folder)  # It takes longer than all the rest.
        remembered = functools.cache(read_tokenizer(folder))
        samples, first_batch = resumes(folder, remembered)
        added = list(overhead(folder, remembered))
        seconds, stocks_batch = stock.result()
    if first_batch != stocks_batch:
        raise AssertionError("attach and stock resumed at different rows")
    far, near = samples
    against = {"ours": [statistics.median(samples[far])], "Trainer": [seconds]}
    yield Figure("Trainer, resume to first step at row 200,000", "s", against, "Trainer", 30)
    yield Figure("The same, against row 20,000", "s", samples, near, 0.5)
    yield from added
