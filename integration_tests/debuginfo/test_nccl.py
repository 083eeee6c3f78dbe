"""Hold real NCCL, and the backend that stands in for it, to the same assumptions.

They are numbered in campaign/queued.py. If one fails on a card, the campaign's figures for that
backend say nothing about NCCL.
"""

import faulthandler
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from integration_tests.debuginfo.campaign import queued
from integration_tests.harness import wait_until
from torchkeel import debuginfo
from torchkeel.debuginfo import _c10d


def join(rank, timeout=120):
    """Returns a function that reads from the device."""
    on_a_card = rank.device.type == "cuda"
    device = None if on_a_card else queued.install()
    dist.init_process_group(
        "nccl" if on_a_card else queued.NAME,
        rank.init_method(),
        timedelta(seconds=timeout),
        2,
        rank.index,
    )
    value = torch.ones(8, device=rank.device)
    read = (lambda: float(value[0])) if on_a_card else (lambda: device.synchronizer()())
    # NCCL connects, and loads its kernels, in the first call of each kind. Those do block.
    dist.all_reduce(value)
    (dist.recv if rank.index else dist.send)(value, 1 - rank.index)
    read()
    wait_until(lambda: all(a == b for a, b in _c10d.queue_status("nccl").values()), "the watchdog")
    return value, read


def unfinished():
    return [entry for entry in _c10d.flight_entries("nccl") if not entry["retired"]]


def test_operations_return_at_once_and_the_flight_recorder_shows_them_until_they_complete(ranks):
    def body(rank):
        value, read = join(rank)
        went_on = rank.directory / "went-on"
        if rank.index == 1:
            wait_until(went_on.exists, "rank 0")
            time.sleep(1)
            (rank.directory / "came").touch()
            dist.all_reduce(value)
            dist.send(value, 0)
            return read()
        dist.all_reduce(value)
        assert _c10d.operation_count(dist.group.WORLD) == 2
        assert list(_c10d.queue_status("nccl").values()) == [(2, 1)]
        dist.recv(value, 1)
        assert _c10d.operation_count(dist.group.WORLD) == 2
        collective, receive = unfinished()
        assert (collective["profiling_name"], collective["input_sizes"]) == (
            "nccl:all_reduce",
            [[8]],
        )
        assert (collective["collective_seq_id"], collective["input_dtypes"]) == (2, ["Float"])
        assert (receive["profiling_name"], receive["is_p2p"]) == ("nccl:recv 0<-1", True)
        assert "body" in [frame["name"] for frame in collective["frames"]]
        went_on.touch()
        read()
        assert (rank.directory / "came").exists()
        return wait_until(lambda: not unfinished(), "the watchdog")

    ranks.run(body, 2, process_group=False)


def test_collectives_of_different_kinds_never_complete(ranks, tmp_path):
    def body(rank):
        value, read = join(rank)
        large = torch.ones(1 << 22, device=rank.device)
        dist.broadcast(value, 1)
        dist.all_reduce(large)
        read()
        with debuginfo.record(tmp_path):
            if rank.index == 0:
                dist.broadcast(value, 1)
            else:  # NCCL compares nothing: it hangs when one side waits for data that never comes.
                dist.all_reduce(large)
            read()

    def says_so():
        return (
            any(tmp_path.glob("[!.]*"))
            and "in broadcast of 8" in debuginfo.status(tmp_path, stalled_after=2).summary
        )

    with ranks.start(body, 2, process_group=False):
        wait_until(says_so, "the mismatch", 100)
        assert debuginfo.status(tmp_path, stalled_after=2).deadlock


def test_after_the_timeout_a_thread_of_cpp_code_aborts_the_rank_that_waits(ranks, tmp_path):
    def body(rank):
        faulthandler.disable()
        value, read = join(rank, timeout=8)
        with debuginfo.record(tmp_path):
            time.sleep(3600 * rank.index)
            dist.all_reduce(value)
            read()
            time.sleep(3600)

    env = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "500"}
    with ranks.start(body, 2, process_group=False, env=env) as job:
        job.outcomes([0])
        report = debuginfo.status(tmp_path)
    assert (report.processes[0].crash, report.processes[0].crashed_outside_python) == (
        "Aborted",
        True,
    )
    assert [(suspect.rank, suspect.cause) for suspect in report.suspects] == [(1, "own-code")]
