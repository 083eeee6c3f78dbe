"""Datasets and samplers that change from epoch to epoch. The oracle is the stock trainer."""

import importlib
import random

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from integration_tests.harness import run_ranks
from integration_tests.state.training import LAUNCHED
from torchkeel import state

pytestmark = [pytest.mark.trainers, pytest.mark.filterwarnings("ignore")]


class InPlace:
    def __init__(self):
        self.rows, self.epoch = list(range(12)), 0

    def set_epoch(self, epoch):
        self.epoch = epoch
        random.Random(epoch).shuffle(self.rows)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.rows[index]


class Anew(InPlace):
    def set_epoch(self, epoch):
        self.rows = random.Random(epoch).sample(range(12), 12)


class Repeated(InPlace):
    def __init__(self):
        self.rows = [0, 1, 2] * 4


class Mixed(InPlace):
    def set_epoch(self, epoch):
        self.rows = random.Random(epoch).sample([0, 1] * 6, 12)


class Flipped(InPlace):
    def set_epoch(self, epoch):
        self.flips = [random.SystemRandom().random() < 0.5 for _ in self.rows]


class Stream(InPlace, IterableDataset):
    def __iter__(self):
        yield from self.rows


class Dice:
    def __init__(self):
        self.dice = random.Random(9)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.dice.randrange(1000)


def in_a_process(library, body):
    importlib.import_module(library)
    run_ranks(lambda _: body(), 1, env=LAUNCHED, start_method="fork")


def accelerated(dataset, attach=True, save=None, load=None, at=0, reseeds=None):
    """The rows of two epochs. It saves or resumes after `at` batches."""
    import accelerate

    accelerator, rows = accelerate.Accelerator(cpu=True), []
    if attach:
        state.attach(accelerator)
    model, loader = accelerator.prepare(torch.nn.Linear(1, 1), DataLoader(dataset, 4))
    if load:
        accelerator.load_state(load)
    for epoch in range(at // 3 if load else 0, 2):
        if reseeds == "before":
            dataset.dice = random.Random(epoch)
        for batch in loader:
            accelerator.backward(model(torch.ones(1)))
            rows += batch.tolist()
            if save and len(rows) == 4 * at and at % 3:
                accelerator.save_state(save)
        if reseeds == "after":
            dataset.dice.seed(epoch)
        if save and len(rows) == 4 * at:
            accelerator.save_state(save)
    return rows


def test_accelerate_calls_set_epoch_as_in_stock_and_resumes_or_refuses(tmp_path):
    def body():
        for kind, at in [(InPlace, 1), (Stream, 1), (Anew, 4), (Flipped, 4)]:
            whole = accelerated(kind(), attach=False)
            assert accelerated(kind(), save=tmp_path, at=at) == whole
            assert accelerated(kind(), load=tmp_path, at=at) == whole[4 * at :]
        for kind in (InPlace, Repeated):
            accelerated(kind(), save=tmp_path, at=4)
            with pytest.raises(state.StateError, match="`rows` is in another order"):
                accelerated(kind(), load=tmp_path, at=4)

    in_a_process("accelerate", body)


def test_a_script_may_reseed_its_dataset_for_each_epoch(tmp_path):
    def body():
        for reseeds in (None, "before", "after"):
            whole = accelerated(Dice(), attach=False, reseeds=reseeds)
            for at in (3, 4):
                accelerated(Dice(), save=tmp_path, at=at, reseeds=reseeds)
                assert accelerated(Dice(), load=tmp_path, at=at, reseeds=reseeds) == whole[4 * at :]

    in_a_process("accelerate", body)


def test_lightning_calls_set_epoch_as_in_stock_and_a_resumed_epoch_gets_it(tmp_path):
    def fit(loader, attach=True, load=None):
        import lightning

        class Module(lightning.LightningModule):
            def on_train_epoch_start(self):
                if hasattr(loader.dataset, "set_epoch"):
                    loader.dataset.set_epoch(self.current_epoch)

            def training_step(self, batch):
                rows.extend(batch.tolist())
                return self.weight.sum()

            def on_train_batch_end(self, *_):
                if self.global_step == 4:
                    trainer.save_checkpoint(tmp_path / "4.ckpt")

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        module, rows = Module(), []
        module.weight = torch.nn.Parameter(torch.ones(1))
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, barebones=True)
        if attach:
            state.attach(trainer)
        trainer.fit(module, loader, ckpt_path=load)
        return rows

    def body():
        for make in (
            lambda: DataLoader(range(12), 4, sampler=Stream()),
            lambda: DataLoader(InPlace(), 4),
        ):
            assert fit(make()) == fit(make(), attach=False)
        for kind in (Anew, Mixed):
            whole = fit(DataLoader(kind(), 4), attach=False)
            assert fit(DataLoader(kind(), 4)) == whole
            assert fit(DataLoader(kind(), 4), load=tmp_path / "4.ckpt") == whole[16:]

    in_a_process("lightning", body)
