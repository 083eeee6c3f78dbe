"""Values in loader workers and in other processes."""

import contextlib
import multiprocessing
import operator
import os
import sys
import threading
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from integration_tests.harness import run_command, run_ranks
from torchkeel.debuginfo import (
    DebugInfoError,
    Key,
    bind,
    bind_loader,
    current,
    export,
    install,
    scope,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


class Indexed(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return type(getattr(get_worker_info(), "dataset", self)).__name__, export()


class Streamed(IterableDataset):
    def __iter__(self):
        at_start = export()
        yield from [(at_start, export())] * 2


def epochs(loader, count=3):
    found = []
    for epoch in range(count):
        with scope(epoch=epoch, step=0):
            iterator = iter(loader)
        found.append(list(iterator))
    return found


@pytest.mark.parametrize(
    ("kind", "method", "persistent", "adapter"),
    [
        (DataLoader, "fork", False, "bind_loader"),
        (DataLoader, "fork", True, "bind_loader"),
        (DataLoader, "fork", True, "install"),
        (DataLoader, "fork", True, "both"),
        (StatefulDataLoader, "fork", True, "bind_loader"),
        (DataLoader, "spawn", True, "bind_loader"),
    ],
)
def test_workers_see_each_epoch_and_sample_but_no_step(kind, method, persistent, adapter):
    def body(rank):
        options = {"multiprocessing_context": method, "persistent_workers": persistent}
        loader = kind(Indexed(), batch_size=None, num_workers=1 + (method == "fork"), **options)
        if adapter != "bind_loader":
            install()
        if adapter != "install":
            loader = bind_loader(loader)
        with Key("paths.token", str, secret=True).scope("hunter2"):
            if kind is StatefulDataLoader:
                with scope(epoch=0):
                    loader.state_dict()
            return len(loader), epochs(loader)

    expected = [
        [["Indexed", {"paths.token": "<secret>", "epoch": e, "sample_index": i}] for i in range(4)]
        for e in range(3)
    ]
    assert run_ranks(body, 1, process_group=False) == [(4, expected)]


def test_a_streaming_dataset_and_the_users_init_function_see_the_epoch():
    def start(worker_id):
        assert current() == {"epoch": 0}

    def body(rank):
        loader = DataLoader(
            Streamed(),
            batch_size=None,
            num_workers=1,
            persistent_workers=True,
            worker_init_fn=start,
        )
        return epochs(bind_loader(loader), 2), loader.worker_init_fn is start

    expected = [[[{"epoch": e}] * 2] * 2 for e in range(2)]
    assert run_ranks(body, 1, process_group=False) == [(expected, True)]


def test_workers_that_are_already_running_are_refused():
    def body(rank):
        loader = DataLoader(range(2), num_workers=1, persistent_workers=True)
        list(loader)
        with pytest.raises(DebugInfoError, match="before its first epoch"):
            bind_loader(loader)
        with install(), pytest.warns(match="workers get no new values"):
            assert len(list(loader)) == 2

    run_ranks(body, 1, process_group=False)


def test_a_process_pool_carries_values_and_their_secrecy():
    def body(rank):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool, install():
            with scope(request="first"):
                pool.submit(export).result()
            with Key("paths.later", str, secret=True).scope("hunter2"):
                return pool.submit(export).result()

    assert run_ranks(body, 1, process_group=False) == [{"paths.later": "<secret>"}]


@pytest.mark.parametrize("installed", [False, True])
@pytest.mark.parametrize("kind", ["executor", "pool", "renewed pool"])
def test_a_forked_pool_keeps_nothing_of_the_request_that_started_it(kind, installed):
    def body(rank):
        context = multiprocessing.get_context("fork")
        with contextlib.ExitStack() as stack:
            if installed:
                stack.enter_context(install())
            stack.enter_context(scope(token="alice's"))  # It is still being served.
            if kind == "executor":
                pool = stack.enter_context(ProcessPoolExecutor(1, context))
                call = lambda: pool.submit(export).result(60)  # noqa: E731
            else:
                limit = 1 if kind == "renewed pool" else None
                pool = stack.enter_context(context.Pool(1, maxtasksperchild=limit))
                call = lambda: pool.apply_async(export).get(60)  # noqa: E731
            call()
            return as_bob(call)

    with scope(user="bob"):
        as_bob = bind(operator.call)
    assert run_ranks(body, 1, process_group=False) == [{"user": "bob"} if installed else {}]


def test_a_persistent_worker_with_no_set_up_forgets_its_first_epoch():
    def body(rank):
        found = []
        loader = DataLoader(Indexed(), batch_size=None, num_workers=1, persistent_workers=True)
        with scope(run="r"):
            for epoch in range(2):
                with scope(epoch=epoch):
                    found.append(list(loader)[-1][1])
        return found

    assert run_ranks(body, 1, process_group=False) == [[{"run": "r", "epoch": 0}, {"run": "r"}]]


def test_the_child_of_a_bare_fork_keeps_its_scopes_and_ends_only_its_own_copy():
    def body(rank):
        asked, answers = threading.Event(), []
        with install(), scope(request="a"):
            helper = threading.Thread(target=lambda: asked.wait(60) and answers.append(export()))
            helper.start()
            if child := os.fork():
                code = os.waitpid(child, 0)[1]
                asked.set()
                helper.join()
                return code, answers
            inside = export()
        os._exit((inside, export()) != ({"request": "a"}, {}))

    assert run_ranks(body, 1, process_group=False) == [(0, [{"request": "a"}])]


class Epochs(Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return index, current().get("epoch", -1), current().get("sample_index", -1)


def shuffled_epochs(make, bound):
    torch.manual_seed(0)
    loader, found = make(), []
    loader = bind_loader(loader) if bound else loader
    for epoch in range(2):
        with scope(epoch=epoch):
            batches = iter(loader) if loader.num_workers else list(loader)
        found.append([[int(part) for part in batch] for batch in batches])
    return found, torch.rand(()).item()


def check_epochs(make):
    """The oracle of the order, and of the random numbers after it, is the loader left alone."""
    (found, after), (stock, expected_after) = (shuffled_epochs(make, b) for b in (True, False))
    assert found == [[[i, epoch, i] for i, *_ in rows] for epoch, rows in enumerate(stock)]
    assert after == expected_after


class Generating(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_whose_iter_is_a_generator_is_bound_too(workers):
    def make():
        return Generating(Epochs(), shuffle=True, num_workers=workers)

    run_ranks(lambda _: check_epochs(make), 1, process_group=False)


@pytest.mark.parametrize("persistent", [False, True])
def test_a_stateful_loader_that_was_asked_for_its_state_can_still_be_bound(persistent):
    def make():
        options = {"num_workers": 1, "persistent_workers": persistent}
        loader = StatefulDataLoader(Epochs(), shuffle=True, **options)
        loader.state_dict()
        return loader

    run_ranks(lambda _: check_epochs(make), 1, process_group=False)


def test_started_workers_that_would_restart_in_another_order_are_refused():
    def body(rank):
        data = Epochs()
        loader = StatefulDataLoader(data, sampler=RandomSampler(data), num_workers=1)
        loader.state_dict()
        with pytest.raises(DebugInfoError, match="give the loader a DistributedSampler"):
            iter(bind_loader(loader))

    run_ranks(body, 1, process_group=False)


def test_large_values_reach_workers_and_persistent_ones_refuse_what_no_longer_fits():
    def body(rank):
        options = {"num_workers": 1, "persistent_workers": True}
        measure = lambda _: len(current()["prompt"])  # noqa: E731
        loader = bind_loader(DataLoader(range(1), collate_fn=measure, **options))
        found = []
        for size in (10**6, 10**6 + 200_000):
            with scope(prompt="x" * size):
                found += loader
        with scope(prompt="x" * 2 * 10**6), pytest.raises(DebugInfoError, match="large objects"):
            iter(loader)
        return found

    assert run_ranks(body, 1, process_group=False) == [[10**6, 10**6 + 200_000]]


@pytest.mark.trainers
@pytest.mark.parametrize(
    "setting", [{}, {"dispatch_batches": True}, {"use_stateful_dataloader": True}], ids=str
)
def test_accelerates_loaders_are_bound(setting):
    def body(rank):
        import accelerate

        del os.environ["RANK"], os.environ["LOCAL_RANK"], os.environ["WORLD_SIZE"]
        config = accelerate.DataLoaderConfiguration(**setting)
        prepare = accelerate.Accelerator(cpu=True, dataloader_config=config).prepare
        for options in ({}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}):
            options["shuffle"] = not config.use_stateful_dataloader
            check_epochs(lambda: prepare(DataLoader(Epochs(), **options)))  # noqa: B023

    run_ranks(body, 1, process_group=False)


def test_doctor_says_that_it_needs_torch():
    script = (
        "import sys; sys.modules['torch'] = None; sys.argv = ['torchkeel-debuginfo', 'doctor'];"
        "from torchkeel.debuginfo._cli import main; main()"
    )
    done = run_command([sys.executable, "-c", script], check=False)
    assert done.returncode == 2
    assert done.stderr.startswith("error: doctor: cannot import torch")
