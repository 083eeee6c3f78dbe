import importlib
import signal
import socket
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

from integration_tests.harness import run_ranks, start_ranks, wait_until
from torchkeel.contract import ContractError, assert_ranks_agree, checkpoint, fully_shard
from torchkeel.contract._agree import run


def net(names="ab", width=4):
    torch.manual_seed(0)
    return nn.Sequential(nn.ModuleDict({name: nn.Linear(4, width) for name in names}))


def changed(change):
    def build(odd, mesh):
        model = net()
        if odd:
            change(model[0])
        return model

    return build


def sharded(**odd_options):
    def build(odd, mesh):
        model = net()
        fully_shard(model[0].a, mesh=mesh, **(odd_options if odd else {}))
        return fully_shard(model, mesh=mesh)

    return build


DIFFERENCES = {
    "parameter 0.c.weight: missing on rank 0, present on rank 1": (
        lambda odd, mesh: net("abc" if odd else "ab")
    ),
    "the order of parameters: 0.a.weight first on rank 0, 0.b.weight first on rank 1": (
        lambda odd, mesh: net("ba" if odd else "ab")
    ),
    "shape of parameter 0.a.weight: (4, 4) on rank 0, (5, 4) on rank 1": (
        lambda odd, mesh: net(width=4 + odd)
    ),
    "dtype of parameter 0.b.weight": changed(lambda m: m.b.half()),
    "requires_grad of parameter 0.b.bias": changed(lambda m: m.b.bias.requires_grad_(False)),
    "tied to of parameter 0.b.weight": changed(lambda m: setattr(m.b, "weight", m.a.weight)),
    "buffer 0.n: missing": changed(lambda m: m.register_buffer("n", torch.ones(1))),
    "transforms of module 0.a: none on rank 0, checkpoint on": changed(lambda m: checkpoint(m.a)),
    "sharding of parameter 0.a.weight": (
        lambda odd, mesh: fully_shard(net(), mesh=mesh) if odd else net()
    ),
    "mp_policy.param_dtype of module 0.a": sharded(mp_policy=MixedPrecisionPolicy(torch.bfloat16)),
    "reshard_after_forward of module 0.a: True on": sharded(reshard_after_forward=False),
    "find_unused_parameters of module (root)": (
        lambda odd, mesh: DDP(net().to(mesh.device_type), find_unused_parameters=odd)
    ),
    "rank 1: model: expected an nn.Module": lambda odd, mesh: None if odd else net(),
}


def error_of(model, **options):
    try:
        assert_ranks_agree(model, **options)
    except ContractError as error:
        return str(error)
    return None


def differences(rank):
    mesh = init_device_mesh(rank.device.type, (2,))
    errors = []
    for build in DIFFERENCES.values():
        assert_ranks_agree(build(False, mesh), values=True)
        errors.append(error_of(build(rank.index == 1, mesh)))
    assert_ranks_agree(sharded(reshard_after_forward=True)(rank.index == 1, mesh))
    return errors


def test_every_rank_raises_one_error_that_names_the_first_difference(ranks):
    first, second = ranks.run(differences, 2)
    assert first == second
    for expected, error in zip(DIFFERENCES, first, strict=True):
        assert expected in error


def nudge(parameter):
    local = parameter.to_local() if hasattr(parameter, "to_local") else parameter
    local.data.view(-1)[0].nextafter_(torch.tensor(9.0))


def drift(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    split = net()
    parallelize_module(split[0].a, mesh["inner"], ColwiseParallel())
    errors = []
    for model in (DDP(net()), fully_shard(net(), mesh=mesh), split):
        assert_ranks_agree(model, values=True)
        if rank.index == 3:
            with torch.no_grad():
                nudge(next(model.parameters()))
        assert_ranks_agree(model)
        errors.append(error_of(model, values=True))
    stage = net(width=4 + mesh.get_local_rank("outer"))
    assert_ranks_agree([stage, net()], group=mesh.get_group("inner"), values=True)
    errors.append(error_of(stage))
    errors.append(error_of(net(), values=rank.index > 0))
    errors.append(error_of(net().to("meta"), values=True))
    return errors


def test_values_are_compared_between_holders_of_one_shard_and_within_a_group():
    errors, *others = run_ranks(drift, 4)
    assert others == [errors] * 3
    expected = [
        "parameter 0.a.weight differ between ranks 0, 1, 2 and rank 3;",
        "parameter 0.a.weight differ between rank 1 and rank 3;",
        "parameter 0.a.weight differ between rank 1 and rank 3;",
        "(4, 4) on ranks 0, 1, (5, 4) on ranks 2, 3",
        "values=True is missing on rank 0",
        "have no values yet",
    ]
    for part, error in zip(expected, errors, strict=True):
        assert part in error


def test_a_rank_that_never_calls_is_named_and_the_next_call_works():
    # Rank 2 gives up first, once rank 0 is certain to be waiting.
    def body(rank):
        group_store = dist.distributed_c10d._get_process_group_store(dist.group.WORLD)
        if rank.index == 2:
            wait_until(lambda: group_store.check(["torchkeel.contract/agree/3/0/rank/0"]), "rank 0")
        error = None if rank.index == 1 else error_of(net(), timeout=0.2 if rank.index else 100)
        dist.barrier()
        assert_ranks_agree(net())
        return error

    first, _, third = run_ranks(body, 3)
    assert first == third
    assert "rank 1 did not call it within 0.2 s" in first


def test_a_late_rank_hears_that_it_was_given_up_on():
    def body(rank):
        errors = []
        for caller in (0, 1):
            if rank.index == caller:
                errors.append(error_of(net(), timeout=0.1))
            dist.barrier()
        return errors[0]

    assert "(the call before gave up on rank 1)" in run_ranks(body, 2)[1]


@pytest.mark.parametrize("survivor", [0, 1])
def test_a_dead_ranks_report_is_not_agreed_with_after_a_restart(tmp_path, survivor):
    def body(rank, attempt):
        store = dist.FileStore(str(tmp_path / "outlives the workers"), -1)
        dist.init_process_group("fake", store=store, rank=rank.index, world_size=2)
        posted = dist.distributed_c10d._get_process_group_store(dist.group.WORLD).check
        if attempt == 0 and rank.index == survivor:
            return error_of(net(), timeout=100)
        if attempt == 0:
            wait_until(
                lambda: posted([f"torchkeel.contract/agree/2/0/rank/{survivor}"]), "a report"
            )
            (tmp_path / "posted").touch()
            time.sleep(100)
        if rank.index == survivor:  # It comes second, and now has another model.
            key = f"torchkeel.contract/agree/2/0/rank/{1 - survivor}"
            wait_until(lambda: posted([key]) or (tmp_path / "answered").exists(), "the other rank")
            time.sleep(0.1)
        error = error_of(net(width=4 + (rank.index == survivor)), timeout=100)
        (tmp_path / "answered").touch()
        return error

    def attempt(rank, number):
        importlib.import_module("torch.testing._internal.distributed.fake_pg")
        return body(rank, number)

    with start_ranks(attempt, 2, 0, process_group=False):
        wait_until((tmp_path / "posted").exists, "the first attempt")
    first, second = run_ranks(attempt, 2, 1, process_group=False)
    assert first == second
    assert "shape of parameter" in first


def over_tcp(rank):
    """Rank 0 hosts the store, as it does without torchrun."""
    address, wait = rank.directory / "port", timedelta(seconds=100)
    if rank.index == 0:
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            "127.0.0.1", port, 2, True, wait, False, master_listen_fd=listener.detach()
        )
        (rank.directory / "next").write_text(str(port))
        (rank.directory / "next").replace(address)
    else:
        wait_until(address.exists, "the store's port")
        store = dist.TCPStore("127.0.0.1", int(address.read_text()), 2, False, wait)
    dist.init_process_group("gloo", store=store, rank=rank.index, world_size=2)
    dist.barrier()
    return store


def test_the_stores_host_stays_until_all_have_the_verdict_and_leaves_no_keys():
    def body(rank):
        store = over_tcp(rank)
        sizes = []
        for _ in range(3):
            assert_ranks_agree(net(), values=True)
            sizes.append(store.num_keys())
            dist.barrier()
        return sizes, error_of(net(width=4 + rank.index))

    (sizes, first), (_, second) = run_ranks(body, 2, process_group=False)
    assert first == second
    assert "shape of parameter" in first
    assert len(set(sizes)) == 1


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL], ids=["frozen", "dead"])
def test_a_lost_store_is_an_error_and_not_a_hang(number):
    def body(rank):
        over_tcp(rank)
        rank.file("ready").touch()
        if rank.index == 0:
            time.sleep(100)
        wait_until((rank.directory / "go").exists, "the signal")
        run.LINGER = 0.1
        return error_of(net(), timeout=0.5)

    with start_ranks(body, 2, process_group=False) as job:
        wait_until(lambda: len(list(job.directory.glob("*.ready"))) == 2, "both ranks")
        job.send_signal(0, number)
        (job.directory / "go").touch()
        assert "lost the store" in job.results([1])[0]
