"""Checkpoints that the real trainers wrote, resharded by the command, and resumed by them."""

import os
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from integration_tests.harness import run_ranks
from packages.state.tests.jobs import Job, advance, all_rows, rows
from packages.state.tests.test_cli import run
from packages.state.tests.test_streams import elastic, resumed, stock
from torchkeel.state import ElasticStream, StateError, for_dcp, load, resume
from torchkeel.state._streams.hugging_face import has_shuffle_buffer
from torchkeel.state._values import same

# These libraries warn about logging, hardware and their own deprecations.
pytestmark = [pytest.mark.trainers, pytest.mark.filterwarnings("ignore")]
SIZE = 96
LAUNCHED = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", "TORCHELASTIC_RUN_ID": "test"}


def lightning_fit(rank, batch, workers, epochs, save=None, at=None, checkpoint=None):
    import lightning

    os.environ |= {"GROUP_RANK": "0", "LOCAL_WORLD_SIZE": str(rank.world_size)}
    seen = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            seen.extend((self.current_epoch, index) for index in batch.tolist())
            return self.layer(batch.float()[:, None]).mean()

        def on_train_batch_end(self, *_):
            if self.global_step == at:
                self.trainer.save_checkpoint(save)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

        def train_dataloader(self):
            place = (self.trainer.world_size, self.global_rank)
            sampler = torch.utils.data.DistributedSampler(range(SIZE), *place)
            # Lightning starts the loader before it sets the epoch.
            sampler.set_epoch(self.current_epoch)
            return StatefulDataLoader(range(SIZE), batch, sampler=sampler, num_workers=workers)

    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=rank.world_size,
        strategy="ddp",
        max_epochs=epochs,
        max_steps=at or -1,
        **quiet,
    )
    trainer.fit(Module(), ckpt_path=checkpoint)
    return seen


@pytest.mark.parametrize(
    ("at", "world", "batch", "workers"), [(6, 3, 4, 0), (6, 1, 2, 1), (15, 1, 8, 0), (12, 3, 8, 0)]
)
def test_lightning_resumes_exactly(tmp_path, at, world, batch, workers):
    old, new = tmp_path / "last.ckpt", tmp_path / "new/last.ckpt"
    head = run_ranks(lightning_fit, 2, 4, 0, 2, old, at, env=LAUNCHED)
    shape = ("--world-size", world, "--batch-size", batch, "--num-workers", workers)
    facts = ("--sampler", "distributed", "--old-world-size", 2, "--dataset-size", SIZE)
    run("reshard", old, "--out", new.parent, *shape, *facts)
    tail = run_ranks(lightning_fit, world, batch, workers, 2, None, None, new, env=LAUNCHED)
    assert sorted(rows(head + tail)) == [(e, index) for e in range(2) for index in range(SIZE)]

    before, after = (torch.load(path, weights_only=False) for path in (old, new))
    for checkpoint in (before, after):
        loop = checkpoint["loops"]["fit_loop"]
        del loop["state_dict"]["combined_loader"], loop["epoch_loop.batch_progress"]["current"]
    assert same(before, after)


def accelerate_epoch(rank, batch, workers, folder, steps):
    import accelerate

    options = {"use_stateful_dataloader": True, "use_seedable_sampler": True, "data_seed": 1}
    config = accelerate.DataLoaderConfiguration(**options)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
    assert accelerator.num_processes == rank.world_size
    loader = DataLoader(range(SIZE), batch, shuffle=True, num_workers=workers)
    _, loader = accelerator.prepare(torch.nn.Linear(1, 1), loader)
    if isinstance(folder, dict):
        resume(loader, folder, old_world_size=2, old_batch_size=4, sampler="repeatable")
    elif steps is None:
        accelerator.load_state(folder)
    seen = []
    for step, indices in enumerate(loader, 1):
        seen += indices.tolist()
        if step == steps:
            accelerator.save_state(folder)
            break
    accelerator.wait_for_everyone()
    return seen


@pytest.mark.parametrize(("world", "batch", "workers"), [(3, 4, 0), (1, 8, 1), (3, 2, None)])
def test_accelerate_resumes_exactly(tmp_path, world, batch, workers):
    old, new = tmp_path / "old", tmp_path / "new"
    head = run_ranks(accelerate_epoch, 2, 4, 0, old, 6, env=LAUNCHED)
    if workers is None:
        new = torch.load(old / "dl_state_dict.bin")
    else:
        shape = ("--world-size", world, "--batch-size", batch, "--num-workers", workers)
        facts = ("--sampler", "distributed", "--old-world-size", 2, "--old-batch-size", 4)
        run("reshard", old, "--out", new, *shape, *facts)
        changed = [p.name for p in old.iterdir() if p.read_bytes() != (new / p.name).read_bytes()]
        assert changed == ["dl_state_dict.bin"]
    tail = run_ranks(accelerate_epoch, world, batch, workers or 0, new, None, env=LAUNCHED)
    assert sorted(rows(head + tail)) == list(range(SIZE))


def dcp_epoch(rank, folder, steps):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(rank.world_size)
    model = fully_shard(torch.nn.Linear(6, 6), mesh=init_device_mesh("cpu", (rank.world_size,)))
    loader = Job(size=SIZE, world=rank.world_size, batch=4, sampler="stateful").loader(rank.index)
    items = {"model": model, "dataloader": for_dcp(loader)}
    if steps is None:
        dcp.load(items, checkpoint_id=folder)
    [batches], _ = advance([loader], steps)
    if steps:
        dcp.save(items, checkpoint_id=folder)
    return batches, model.weight.full_tensor().detach()


@pytest.mark.parametrize("world", [1, 3])
def test_a_distributed_checkpoint_resumes_exactly(tmp_path, world):
    head = run_ranks(dcp_epoch, 2, tmp_path / "old", 6)
    run("reshard", tmp_path / "old", "--out", tmp_path / "new", "--world-size", world)
    tail = run_ranks(dcp_epoch, world, tmp_path / "new", None)
    assert sorted(all_rows(batches for batches, _ in head + tail)) == list(range(SIZE))
    assert tail[0][1].equal(head[0][1])


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    with pytest.MonkeyPatch.context() as patch:
        # Otherwise `datasets` reports each load to its hub.
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("HF_HOME", str(folder / "cache"))
        import datasets

        # Closing an interleaved Parquet stream would otherwise sleep for five seconds.
        patch.setattr(datasets.config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0.01, raising=False)
        for number in range(4):
            ids = range(number * 100, number * 100 + 40 + 7 * number)
            datasets.Dataset.from_dict({"id": ids}).to_parquet(folder / f"{number}.parquet", 16)
            datasets.Dataset.from_dict({"id": [i + 1000 for i in ids]}).to_json(
                folder / f"{number}.json"
            )
        yield folder


def pipeline(folder, kind, rank, world):
    import datasets
    from datasets.distributed import split_dataset_by_node

    def read(form):
        files = sorted(map(str, folder.glob(f"*.{form}")))
        return datasets.load_dataset(form, data_files=files, split="train", streaming=True)

    dataset = read("json" if kind == "json" else "parquet")
    if kind in ("mapped", "all"):
        dataset = dataset.map(
            lambda rows: {"id": [3 * i for i in rows["id"]]}, batched=True, batch_size=7
        )
        dataset = dataset.filter(lambda row: row["id"] % 4)
    if kind in ("interleaved", "all"):
        dataset = datasets.interleave_datasets([dataset, read("json")], [0.4, 0.6], seed=1)
    if kind in ("shuffled", "all"):
        dataset = dataset.shuffle(seed=2, buffer_size=50)
    return split_dataset_by_node(dataset, rank, world)


@pytest.mark.parametrize("start", [stock, elastic])
@pytest.mark.parametrize(("world", "workers"), [(2, 2), (3, 0)])
@pytest.mark.parametrize("kind", ["parquet", "json", "mapped", "interleaved", "shuffled", "all"])
def test_hugging_face_streams_resume_exactly(shards, kind, world, workers, start):
    make = partial(pipeline, shards, kind)
    assert has_shuffle_buffer(make(0, 1)) == (kind in ("shuffled", "all"))

    def started():
        loaders = start(make, world, workers)
        for loader in loaders:
            loader.dataset.set_epoch(2)
        return loaders

    first, states = advance(started(), 5)
    second, states = advance(resumed(elastic(make, 5, 0, 2), states), 4)
    third, _ = advance(resumed(elastic(make, 1, 2, 4), states), None)
    expected = sorted(row["id"] for row in all_rows(advance(started(), None)[0]))
    assert sorted(row["id"] for row in all_rows(first + second + third)) == expected


class Wrapped:
    def __init__(self, index):
        self.index = index


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("rows_are", ["tables", "dicts", "objects"])
def test_a_shuffled_stream_is_not_read_again(rows_are, workers):
    """What is read again does not grow with the position, in a chain of two resumes."""
    import datasets

    computed = torch.zeros((), dtype=torch.int64).share_memory_()

    def count(row):
        computed.add_(1)
        return {"object": Wrapped(row["id"])} if rows_are == "objects" else row

    def make(rank, world):
        stream = datasets.Dataset.from_dict({"id": range(6000)}).to_iterable_dataset(4)
        if rows_are == "tables":
            return stream.shuffle(seed=0, buffer_size=40).map(count)
        return stream.map(count).shuffle(seed=0, buffer_size=40)

    first, states = advance(elastic(make, 1, workers, 50), 80)
    second, states = advance(resumed(elastic(make, 1, workers, 50), states), 20)
    computed.zero_()
    third, _ = advance(resumed(elastic(make, 1, workers, 50), states), None)
    assert computed < 1000 + max(workers, 1) * 700
    found = [row["id"] for row in rows(first[0] + second[0] + third[0])]
    assert found == [row["id"] for row in all_rows(advance(stock(make, 1, workers, 50), None)[0])]


def test_an_unseeded_shuffle_is_refused_although_its_copies_agree():
    import datasets

    stream = datasets.Dataset.from_dict({"id": range(60)}).to_iterable_dataset().shuffle()
    with pytest.raises(StateError, match="without a seed"):
        next(iter(ElasticStream(lambda *_: stream, rank=0, world_size=1)))


def test_a_trainers_checkpoint_is_named_as_having_no_loader_state(tmp_path):
    from transformers import TrainingArguments

    torch.save(TrainingArguments(tmp_path, use_cpu=True), path := tmp_path / "training_args.bin")
    for each in (tmp_path, path):
        with pytest.raises(StateError, match=r"no loader state.*attach"):
            load(each)
