"""One small job, as a user would write it for each of the three trainers."""

import importlib
import json
import logging
import math
import os
import random
import warnings
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, get_worker_info

from integration_tests.harness import run_ranks
from torchkeel import state

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
LAUNCHED = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", "TORCHELASTIC_RUN_ID": "test"}
TRAINERS = ["transformers", "lightning", "accelerate"]
MODULES = {"transformers": "transformers.trainer", "trl": "trl.trainer.sft_trainer"}


def row(index):
    return {"ids": index, "input_ids": [1] * (1 + index * 7 % 5)}


def collate(rows):
    """It draws random numbers, as one for masked tokens does."""
    noise = torch.rand(len(rows))
    return {"ids": torch.tensor([each["ids"] for each in rows]), "noise": noise}


class Numbers(IterableDataset):
    """With a state, split among workers, and among ranks if it `asks` or is given a `place`."""

    at = 0

    def __init__(self, size, asks=False, place=(0, 1)):
        self.size, self.asks, self.place = size, asks, place

    def __iter__(self):
        rank, world = (dist.get_rank(), dist.get_world_size()) if self.asks else self.place
        info = get_worker_info()
        rows = range(self.size * rank**2 // world**2, self.size * (rank + 1) ** 2 // world**2)
        for index in rows[info.id :: info.num_workers][self.at :] if info else rows[self.at :]:
            self.at += 1
            yield row(index)
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, saved):
        self.at = saved["at"]


class SizedNumbers(Numbers):
    def __len__(self):
        return self.size // (dist.get_world_size() if self.asks else 1)


class Buffered(Numbers):
    """Its state leaves the buffer out."""

    def __iter__(self):
        rows = super().__iter__()
        while buffer := list(islice(rows, 20)):
            yield from reversed(buffer)


class CountsPasses(IterableDataset):
    def __init__(self, size):
        self.size, self.epoch = size, 0

    def __iter__(self):
        self.epoch += 1
        return map(row, random.Random(self.epoch).sample(range(self.size), self.size))


class ShufflesInPlace(IterableDataset):
    def __init__(self, size):
        self.rows = [row(index) for index in range(size)]
        self.dice, self.numpy_dice = random.Random(0), np.random.default_rng(0)

    def __iter__(self):
        self.dice.shuffle(self.rows)
        self.numpy_dice.shuffle(self.rows)
        yield from self.rows


class GloballyShuffled(IterableDataset):
    def __init__(self, size, asks=False):
        self.size, self.asks = size, asks

    def __iter__(self):
        rank, world = (dist.get_rank(), dist.get_world_size()) if self.asks else (0, 1)
        return map(row, random.sample(range(self.size), self.size)[rank::world])


class Augmented:
    """Map-style, with generators of its own, one of them inside a transform."""

    def __init__(self, size):
        self.size, self.dice = size, torch.Generator().manual_seed(0)
        self.transforms = [SimpleNamespace(dice=np.random.default_rng(0))]

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        drawn = torch.randint(99, (), generator=self.dice) + self.transforms[0].dice.integers(99)
        return row(index + 1000 * int(drawn))


class Model(torch.nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(2, 6), torch.nn.Dropout(dropout), torch.nn.Linear(6, 1)
        )

    def forward(self, ids, noise):
        inputs = torch.stack([ids.sin(), ids.cos() + noise * self.layers[1].p], 1)
        return {"loss": (self.layers(inputs)[:, 0] - (ids / 7).sin()).square().mean()}


@dataclass
class Outcome:
    batches: list = field(default_factory=list)
    """Of one rank: (epoch, ids). Of a job: those lists by rank."""
    rates: list = field(default_factory=list)
    validations: list = field(default_factory=list)
    log: list = field(default_factory=list)
    warnings: list = field(default_factory=list)
    weights: torch.Tensor | None = None
    step: int = 0
    error: str | None = None


def seen(*outcomes):
    return Counter(
        (epoch, index)
        for outcome in outcomes
        for batches in outcome.batches
        for epoch, ids in batches
        for index in ids
    )


@dataclass(frozen=True)
class Job:
    trainer: str
    folder: Path
    data: str = "map"
    size: int = 96
    world: int = 2
    batch: int = 6
    accumulation: int = 1
    workers: int = 0
    epochs: int = 2
    dropout: float = 0
    attach: dict | None = field(default_factory=dict)
    scheduler: str = "lambda"
    peeks: bool = False
    """Whether the script looks at the loader's first batch, before training and at each step."""
    splits: bool = False
    """Whether the script splits its stream among the ranks, as it must only for Lightning."""
    options: dict = field(default_factory=dict)

    def but(self, **changes):
        return replace(self, **changes)

    def run(self, stop=None, resume=False, fails=False):
        """Train, from the last checkpoint if `resume`, and save and stop after step `stop`."""
        with pytest.MonkeyPatch.context() as patch:  # The tutorial's test must reach the hub.
            for name, value in OFFLINE.items():
                patch.setenv(name, value)
            for name in (MODULES.get(self.trainer, self.trainer), "datasets", "torch._dynamo"):
                importlib.import_module(name)  # Once, and the ranks are forked.
        self.folder.mkdir(exist_ok=True, parents=True)
        for number in range(4 * (self.data == "files")):
            ids = range(self.size * number**2 // 16, self.size * (number + 1) ** 2 // 16)
            lines = [json.dumps(row(index)) for index in ids]
            (self.folder.parent / f"{number}.json").write_text("\n".join(lines))
        env = LAUNCHED | OFFLINE | {"HF_HOME": str(self.folder.parent / "cache")}
        ranks = run_ranks(_main, self.world, self, stop, resume, env=env, start_method="fork")
        assert [bool(each.error) for each in ranks] == [fails] * self.world, ranks[0].error
        assert len({len(each.batches) for each in ranks}) == 1
        return replace(ranks[0], batches=[each.batches for each in ranks])

    def dataset(self, rank):
        splits = self.splits or self.trainer == "lightning"
        if self.data == "map":
            return [row(index) for index in range(self.size)]
        if self.data == "files":
            import datasets
            from datasets.distributed import split_dataset_by_node

            files = sorted(map(str, self.folder.parent.glob("*.json")))
            cache = str(self.folder.parent / "cache")
            stream = datasets.load_dataset(
                "json", data_files=files, split="train", streaming=True, cache_dir=cache
            ).shuffle(seed=1, buffer_size=20)
            return split_dataset_by_node(stream, rank.index, rank.world_size) if splits else stream
        if self.data == "handed":
            return Numbers(self.size, place=(rank.index, rank.world_size))
        whole = {"counts": CountsPasses, "in place": ShufflesInPlace, "augmented": Augmented}
        if kind := whole.get(self.data):
            return kind(self.size)
        kinds = {"stream": Numbers, "sized": SizedNumbers, "buffered": Buffered}
        kinds["random"] = GloballyShuffled
        return kinds[self.data](self.size, asks=splits)

    def loader(self, dataset):
        options = {"num_workers": self.workers, "collate_fn": collate}
        return DataLoader(dataset, self.batch, shuffle=self.data == "map", **options)

    def peek(self, loader):
        if self.peeks:
            next(iter(loader))

    def schedule(self, optimizer, steps):
        schedulers = torch.optim.lr_scheduler
        if self.scheduler == "cosine":
            return schedulers.CosineAnnealingLR(optimizer, steps)
        return schedulers.LambdaLR(optimizer, lambda step: max(1 - step / steps, 0))


def _main(rank, job, stop, resume):
    os.environ.update(GROUP_RANK="0", LOCAL_WORLD_SIZE=str(rank.world_size), OMP_NUM_THREADS="1")
    outcome, handler = Outcome(), logging.Handler()
    handler.emit = lambda record: outcome.log.append(record.getMessage())
    logging.getLogger("torchkeel.state").addHandler(handler)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            model = globals()[f"_with_{job.trainer}"](rank, job, stop, resume, outcome)
            whole = [getattr(p, "full_tensor", p.detach)() for p in model.parameters()]
            outcome.weights = torch.cat([each.detach().flatten() for each in whole])
        except state.StateError as error:
            outcome.error = str(error)
    outcome.warnings = [str(w.message) for w in caught if "torchkeel" in str(w.message)]
    return outcome


def _attach(job, trainer):
    if job.attach is not None:
        state.attach(trainer, **job.attach)


def watcher(job, stop, outcome):
    """A callback for a transformers.Trainer, which also knows the epoch."""
    import transformers

    class Watcher(transformers.TrainerCallback):
        epoch = None

        def on_train_begin(self, args, state, control, train_dataloader, **_):
            job.peek(train_dataloader)

        def on_step_begin(self, args, state, control, train_dataloader, **_):
            job.peek(train_dataloader)

        def on_epoch_begin(self, args, state, control, **_):
            self.epoch = None if self.epoch is None else self.epoch + 1
            self.began = len(outcome.batches)

        def on_pre_optimizer_step(self, args, state, control, optimizer, **_):
            outcome.rates.append(optimizer.param_groups[0]["lr"])

        def on_step_end(self, args, state, control, **_):
            outcome.step = state.global_step
            if state.global_step == stop:
                control.should_save = control.should_training_stop = True

        def on_epoch_end(self, args, state, control, **_):
            epoch = math.ceil(state.epoch) - 1
            outcome.batches[self.began :] = [(epoch, ids) for ids in outcome.batches[self.began :]]
            if job.data not in ("map", "sized") and epoch == job.epochs - 1:
                control.should_training_stop = True

    return Watcher()


def arguments(job):
    return {
        "output_dir": job.folder,
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
        "per_device_train_batch_size": job.batch,
        "gradient_accumulation_steps": job.accumulation,
        "dataloader_num_workers": job.workers,
        "num_train_epochs": job.epochs,
        "max_steps": -1 if job.data in ("map", "sized") else 1000,
        "learning_rate": 0.1,
        "optim": "sgd",
        "save_strategy": "no",
        "ddp_find_unused_parameters": False,
    }


def _with_transformers(rank, job, stop, resume, outcome):
    import transformers

    options = dict(job.options)
    own_loader, always_resumes = options.pop("own_loader", None), options.pop("always_resumes", 0)

    class Trainer(transformers.Trainer):
        def train(self, resume_from_checkpoint):
            return super().train(True if always_resumes else resume_from_checkpoint)

        def training_step(self, model, inputs, *rest):
            outcome.batches.append(inputs["ids"].tolist())
            return super().training_step(model, inputs, *rest)

    class OwnLoader(Trainer):
        def get_train_dataloader(self):
            if own_loader == "prepared":
                return self.accelerator.prepare(job.loader(self.train_dataset))
            sampler = torch.utils.data.DistributedSampler(self.train_dataset)
            if own_loader == "drawn":  # Each rank draws its own half, as a weighted sampler does.
                generator = torch.Generator().manual_seed(rank.index)
                sampler = RandomSampler(self.train_dataset, True, job.size // 2, generator)
            loader = DataLoader(self.train_dataset, job.batch, sampler=sampler, collate_fn=collate)
            return list(loader) if own_loader == "list" else loader

    transformers.set_seed(0)
    model = Model(job.dropout)
    trainer = (OwnLoader if own_loader else Trainer)(
        model,
        transformers.TrainingArguments(**arguments(job) | options, remove_unused_columns=False),
        data_collator=collate,
        train_dataset=job.dataset(rank),
        callbacks=[watcher(job, stop, outcome)],
    )
    _attach(job, trainer)
    trainer.train(resume_from_checkpoint=resume)
    return model


def _with_trl(rank, job, stop, resume, outcome):
    """Each document is its own token, three times. Packing puts several into a row."""
    import datasets
    import tokenizers
    import transformers
    import trl

    class Trainer(trl.SFTTrainer):
        def training_step(self, model, inputs, *rest):
            outcome.batches.append(sorted(set(inputs["input_ids"].flatten().tolist()) - {job.size}))
            return super().training_step(model, inputs, *rest)

    words = {f"w{index}": index for index in range(job.size)} | {"<end>": job.size}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<end>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    dataset = datasets.Dataset.from_dict({"text": [f"w{i} " * 3 for i in range(job.size)]})
    if job.data != "map":
        dataset = dataset.to_iterable_dataset(4).shuffle(seed=0, buffer_size=20)
    shape = {"vocab_size": job.size + 1, "n_embd": 4, "n_layer": 1, "n_head": 1}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape))
    packing = {"packing": True, "max_length": 8, "bf16": False, "shuffle_dataset": True}
    trainer = Trainer(
        model,
        trl.SFTConfig(**arguments(job), **packing, loss_type="nll"),
        train_dataset=dataset,
        processing_class=transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizer, eos_token="<end>", pad_token="<end>"
        ),
        callbacks=[watcher(job, stop, outcome)],
    )
    _attach(job, trainer)
    trainer.train(resume_from_checkpoint=resume)
    return model


def _with_lightning(rank, job, stop, resume, outcome):
    import lightning
    from lightning.pytorch.strategies import ModelParallelStrategy
    from torch.distributed.fsdp import FSDPModule, fully_shard

    options, path = dict(job.options), job.folder / "last.ckpt"
    saves_at, sharded = options.pop("saves_at", "batch"), options.pop("fsdp", False)
    loaders, counts_batches = options.pop("loaders", job.loader), options.pop("by_batches", False)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model(job.dropout)

        def configure_model(self):
            if sharded and not isinstance(self.model, FSDPModule):
                fully_shard(self.model, mesh=self.device_mesh["data_parallel"])

        def train_dataloader(self):
            self.dataset = job.dataset(rank)
            return loaders(self.dataset)

        def val_dataloader(self):
            return DataLoader(range(6), 2)

        def validation_step(self, batch):
            outcome.validations.append((self.current_epoch, self.global_step))

        def on_train_start(self):
            job.peek(self.trainer.train_dataloader)

        def on_train_epoch_start(self):
            if hasattr(self.dataset, "set_epoch"):
                self.dataset.set_epoch(self.current_epoch)

        def training_step(self, batch):
            if type(batch) is list:
                batch = {key: torch.cat([each[key] for each in batch]) for key in batch[0]}
            outcome.batches.append((self.current_epoch, batch["ids"].tolist()))
            return self.model(**batch)["loss"]

        def on_before_optimizer_step(self, optimizer):
            outcome.rates.append(optimizer.param_groups[0]["lr"])

        def on_train_batch_end(self, *_):
            job.peek(self.trainer.train_dataloader)
            reached = len(outcome.batches) if counts_batches else self.global_step
            if reached == stop and not self.trainer.should_stop:
                self.trainer.should_stop = True
                if saves_at == "batch":
                    self.trainer.save_checkpoint(path)

        def on_train_epoch_end(self):
            if self.trainer.should_stop and saves_at == "epoch":
                self.trainer.save_checkpoint(path)

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            steps = self.trainer.estimated_stepping_batches
            scheduler = job.schedule(optimizer, steps if steps > 0 else 1000)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    lightning.seed_everything(5)
    strategy = "ddp" if rank.world_size > 1 else "auto"
    if sharded:
        strategy = ModelParallelStrategy(data_parallel_size=rank.world_size, tensor_parallel_size=1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=rank.world_size,
        strategy=strategy,
        max_epochs=job.epochs,
        accumulate_grad_batches=job.accumulation,
        enable_model_summary=False,
        **{"limit_val_batches": 0} | quiet | options,
    )
    _attach(job, trainer)
    trainer.fit(module := Module(), ckpt_path=path if resume else None)
    assert isinstance(module.model, FSDPModule) == sharded
    outcome.step = trainer.global_step
    return module


def _with_accelerate(rank, job, stop, resume, outcome):
    import accelerate

    options = dict(job.options)
    skip, syncs = options.pop("skip", None), options.pop("sync_with_dataloader", True)
    by_batches = options.pop("by_batches", False)
    accelerate.utils.set_seed(3)
    accelerator = accelerate.Accelerator(
        cpu=True,
        gradient_accumulation_steps=job.accumulation,
        dataloader_config=accelerate.DataLoaderConfiguration(**options),
    )
    _attach(job, accelerator)
    model, loader = Model(job.dropout), job.loader(job.dataset(rank))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    length = len(loader) if job.data in ("map", "sized") else 1000
    scheduler = job.schedule(optimizer, length * job.epochs / job.accumulation)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    accelerator.gradient_state.plugin_kwargs["sync_with_dataloader"] = syncs
    first, batches, counts = 0, loader, job.folder / "counts.json"
    if resume:
        accelerator.load_state(job.folder)
        first, outcome.step = json.loads(counts.read_text())
        if skip == "by hand":
            batches = islice(loader, outcome.step, None)
        elif skip:
            skipper = accelerator if skip == "method" else accelerate
            batches = skipper.skip_first_batches(loader, outcome.step)
    job.peek(loader)
    for epoch in range(first, job.epochs):
        for batch in batches if epoch == first else loader:
            with accelerator.accumulate(model):
                outcome.batches.append((epoch, batch["ids"].tolist()))
                accelerator.backward(model(**batch)["loss"])
                if accelerator.sync_gradients:
                    outcome.step += 1
                    outcome.rates.append(optimizer.param_groups[0]["lr"])
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            job.peek(loader)
            if (len(outcome.batches) if by_batches else outcome.step) == stop:
                accelerator.save_state(job.folder)
                if accelerator.is_main_process:
                    counts.write_text(json.dumps([epoch + loader.end_of_dataloader, outcome.step]))
                accelerator.wait_for_everyone()
                return model
    return model
