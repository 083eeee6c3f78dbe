"""A trainer must never take a bound loader, and then give every rank all of its samples."""

import importlib

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from integration_tests.harness import run_ranks
from torchkeel import debuginfo

pytestmark = [pytest.mark.trainers, pytest.mark.filterwarnings("ignore")]
LAUNCHED = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", "TORCHELASTIC_RUN_ID": "test"}
LAUNCHED |= {"GROUP_RANK": "0", "LOCAL_WORLD_SIZE": "2"}


def with_accelerate(rank):
    import accelerate

    accelerator, loader = accelerate.Accelerator(cpu=True), DataLoader(range(8), 2)
    with pytest.raises(debuginfo.DebugInfoError, match="each would read all samples"):
        accelerator.prepare(debuginfo.bind_loader(loader))
    return torch.cat(list(debuginfo.bind_loader(accelerator.prepare(loader)))).tolist()


def with_lightning(rank):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

        def training_step(self, batch):
            self.seen += batch.tolist()
            return self.weight * 2

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def fit(sampler):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(accelerator="cpu", devices=2, max_epochs=1, **quiet)
        trainer.fit(model, debuginfo.bind_loader(DataLoader(range(8), 2, sampler=sampler)))

    model = Model()
    fit(DistributedSampler(range(8)))
    with pytest.raises(debuginfo.DebugInfoError, match="each would read all samples"):
        fit(None)
    return model.seen


@pytest.mark.parametrize("body", [with_accelerate, with_lightning])
def test_a_bound_loader_is_refused_only_where_the_trainer_would_split_it(body):
    importlib.import_module(body.__name__.removeprefix("with_"))  # Once, and the ranks are forked.
    first, second = run_ranks(body, 2, env=LAUNCHED, start_method="fork")
    assert sorted(first + second) == list(range(8))
