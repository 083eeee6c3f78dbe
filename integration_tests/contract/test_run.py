"""`torchkeel-contract run` as a command: what the script sees, and how the job ends."""

import json
import os
import socket
import sys
import textwrap

import pytest

from integration_tests.contract.jobs import OFFLINE, SCRIPTS, Job, run_jobs
from integration_tests.harness import run_command, run_ranks, start_command, torchrun

PRELUDE = """
import os, sys, time
from pathlib import Path
import torch
import torch.distributed as dist

OUT = Path(sys.argv[1])
RANK = int(os.environ.get("RANK", 0))

def join(rank=RANK, name="store"):
    dist.init_process_group("gloo", (OUT / name).as_uri(), rank=rank, world_size=2)

def train(steps=8, clear=True, same=False):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 2)
    if dist.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model)
        torch.manual_seed(0 if same else dist.get_rank())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(steps):
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
        print("step", step + 1)
        if clear:
            optimizer.zero_grad()

def save_slowly(rank=RANK):
    time.sleep(float(os.environ.get("SAVING", 0.3)) * rank)
    global unclosed
    unclosed = (OUT / f"saved{rank}").open("w")
    unclosed.write("all")
"""
RANKS = """
def main(rank):
    join(rank)
    train(same=True)
    dist.destroy_process_group()
    (OUT / f"saved{rank}").touch()

if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, nprocs=2, start_method=sys.argv[2])
    (OUT / "went on").touch()
"""
SAME = "join(); train(same=True); dist.destroy_process_group(); save_slowly()"
CARRIED = {"gradients-not-cleared": ["weight", "bias"]}
# Each job's script, and the arguments of its `Job`.
JOBS = {
    "never steps": ("print(__name__, __spec__, sys.argv[2:], sys.path[0])", {"flags": ("--stop",)}),
    "need not step": ("pass", {"options": ("--ignore", "nothing-checked")}),
    "no rank steps": ("join(); dist.destroy_process_group(); save_slowly()", {"ranks": 2}),
    "short": ("train(2, clear=False)", {}),
    "ignored": ("train(clear=False)", {"options": ("--ignore", "gradients-not-cleared")}),
    "exit 3": ("train(clear=False); sys.exit(3)", {}),
    "raises": ("train(3, clear=False); raise OSError('disk')", {}),
    "hard exit": ("os.chdir('/'); train(3, clear=False); os._exit(0)", {}),
    "stop": (
        "try: train(clear=False)\nfinally: save_slowly()",
        {"options": ("--stop", "--steps", "3")},
    ),
    "loader": ("list(torch.utils.data.DataLoader(range(4), num_workers=1)); train()", {}),
    "frozen heap": (
        "import gc; torch.optim.SGD.zero_grad = lambda _: None\n"
        "step = torch.optim.SGD.__init__\n"
        "torch.optim.SGD.__init__ = lambda *a: (step(*a), gc.freeze())[0]; train()",
        {},
    ),
    "restarts left": (
        "train(clear=False)",
        {"env": (("TORCHELASTIC_MAX_RESTARTS", "3"), ("TORCHELASTIC_RESTART_COUNT", "2"))},
    ),
    "last attempt": (
        "train(clear=False)",
        {"env": (("TORCHELASTIC_MAX_RESTARTS", "3"), ("TORCHELASTIC_RESTART_COUNT", "3"))},
    ),
    "saving": (f"{SAME}; print(RANK)", {"ranks": 2}),
    "short ranks": ("join(); train(3, same=True); dist.destroy_process_group()", {"ranks": 2}),
    "stop ranks": (SAME, {"ranks": 2, "options": ("--stop",)}),
    "second group": (
        f"join(name='first'); dist.barrier(); dist.destroy_process_group(); {SAME}",
        {"ranks": 2},
    ),
    "idle rank": (
        "join(); dist.barrier(); torch.nn.parallel.DistributedDataParallel = lambda m: m\n"
        "train(8 * RANK, clear=False); dist.barrier(); dist.destroy_process_group()",
        {"ranks": 2},
    ),
    "other order": (
        "join(); layers = {n: torch.nn.Linear(2, 2) for n in ('ba' if RANK else 'ab')}\n"
        "model = torch.nn.Sequential(__import__('collections').OrderedDict(layers))\n"
        "model = torch.nn.parallel.DistributedDataParallel(model)\n"
        "model(torch.ones(2)).sum().backward(); torch.optim.SGD(model.parameters()).step()",
        {"ranks": 2},
    ),
    "forks": (RANKS, {"flags": ("fork",)}),
    "stop forks": (RANKS, {"flags": ("fork",), "options": ("--stop",)}),
}


def script(folder, body):
    path = folder / "train.py"
    path.write_text(PRELUDE + textwrap.dedent(body))
    return path


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    jobs = {
        name: Job(script(tmp_path_factory.mktemp("job"), body), **arguments)
        for name, (body, arguments) in JOBS.items()
    }
    found = run_jobs(jobs.values())
    return {name: found[job] for name, job in jobs.items()}


def test_every_job_ends_with_its_code_and_its_findings(results):
    """One test, so that the jobs run once however the tests are dealt to processes."""
    same = {"same-batches": ["(root)"]}
    assert {name: (result.codes, result.findings) for name, result in results.items()} == {
        "never steps": ([1], {"nothing-checked": ["(root)"]}),
        "need not step": ([0], {}),
        "no rank steps": ([1, 0], {"nothing-checked": ["(root)"]}),
        "short": ([1], CARRIED),
        "ignored": ([0], {}),
        "exit 3": ([3], CARRIED),
        "raises": ([1], CARRIED),
        "hard exit": ([1], CARRIED),
        "stop": ([1], CARRIED),
        "loader": ([0], {}),
        "frozen heap": ([1], CARRIED),
        "restarts left": ([0], CARRIED),
        "last attempt": ([1], CARRIED),
        "saving": ([1, 0], same),
        "short ranks": ([1, 0], same),
        "stop ranks": ([1, 0], same),
        "second group": ([1, 0], same),
        "idle rank": ([1, 0], CARRIED),
        "other order": ([1, 0], {"replicas-differ": ["a.weight", "a.bias", "b.weight", "b.bias"]}),
        "forks": ([1], same),
        "stop forks": ([1], same),
    }
    for result in results.values():
        reports = [output.count(" optimizer step") for output in result.outputs]
        assert reports == [result.report["steps"] > 0, *[0] * len(reports[1:])], result.outputs
    output = results["never steps"].outputs[0]
    assert "__main__ None ['--stop'] /" in output
    assert "nothing was checked" in output
    assert "nothing was checked" in results["never steps"].unchecked
    assert "rank 0: no optimizer took a step" in results["idle rank"].unchecked
    assert "OSError: disk" in results["raises"].outputs[0]
    assert "torchkeel/contract" not in results["raises"].outputs[0]
    assert "step 8" in results["exit 3"].outputs[0]
    assert "step 2" in results["stop"].outputs[0]
    assert "step 3" not in results["stop"].outputs[0]
    assert "went on" in results["forks"].folder_names
    for name in ("stop", "stop ranks", "stop forks"):
        assert not {"saved0", "saved1", "went on"} & set(results[name].folder_names)


def test_watch_gives_every_rank_the_same_report():
    def body(rank):
        import torch

        from torchkeel.contract import watch

        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))
        optimizer = torch.optim.SGD(model.parameters(), 0.1 + rank.index)
        reports = []
        for _ in range(2):
            with watch(model.module, optimizer, steps=3) as watching:
                for _ in range(3):
                    model(torch.randn(2, 4) + rank.index).sum().backward()
                    optimizer.step()
                    optimizer.zero_grad()
            reports += [(finding.code, finding.seen) for finding in watching.report.findings]
        return reports

    seen = [f"rank 0 and rank 1 differ {when}" for when in ("after step 1", "from the start")]
    assert run_ranks(body, 2) == [[("replicas-differ", each) for each in seen]] * 2


def test_records_from_before_a_restart_are_told_apart_whatever_the_hosts_clocks_say():
    def body(rank):
        import itertools
        import time
        from unittest import mock

        import torch

        from torchkeel.contract._watch import api, exchange

        os.environ["TORCHELASTIC_RUN_ID"] = "job"  # Its store outlives a restart.
        exchange.this_host = lambda: f"host {rank.index}"
        now, codes = time.time, []
        for skew, rate in [(3600, rank.index), (3600, 0), (-3600, rank.index)]:
            with mock.patch("time.time", lambda skew=skew: now() + skew * rank.index):
                api._numbers, api._IMPORTED = itertools.count(), time.time()
                model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))
                optimizer = torch.optim.SGD(model.parameters(), 0.1 + rate)
                with api.watch(model, optimizer, steps=2) as watching:
                    for _ in range(2):
                        model(torch.randn(2, 4) + rank.index).sum().backward()
                        time.sleep(0.1 * rank.index)  # So that rank 0 looks before this one posts.
                        optimizer.step()
                        optimizer.zero_grad()
                codes.append([finding.code for finding in watching.report.findings])
            torch.distributed.barrier()
        return codes

    assert run_ranks(body, 2) == [[["replicas-differ"], [], ["replicas-differ"]]] * 2


def test_a_rank_that_is_not_watched_is_named_and_hangs_nothing():
    def body(rank):
        import torch

        from torchkeel.contract import watch
        from torchkeel.contract._watch import session

        session.SHORT_PATIENCE = 0.2
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        watching = None if rank.index else watch(model, optimizer)
        for _ in range(8):
            model(torch.randn(2, 4)).sum().backward()
            optimizer.step()
        return watching and watching.report

    report, _ = run_ranks(body, 2)
    assert [finding.code for finding in report.findings] == ["gradients-not-cleared"]
    assert report.unchecked[0].startswith("rank 1: no record came in time")


def test_torch_is_imported_by_the_script_alone_and_other_sitecustomizes_still_run(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("print('site')")
    (tmp_path / "train.py").write_text(
        "import subprocess, sys\n"
        "check = '''import sys; ours = [p for p in sys.path if '_site' in p]\n"
        "print('torch' in sys.modules, len(ours))'''\n"
        "exec(check); sys.stdout.flush(); subprocess.run([sys.executable, '-c', check])"
    )
    argv = [sys.executable, "-m", "torchkeel.contract", "run", "-m", "train"]
    done = run_command(argv, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path / "site")}, check=False)
    assert done.returncode == 1
    assert done.stdout.splitlines() == ["site", "False 0", "site", "False 0"]
    assert done.stderr.count("nothing was checked") == 1


def launch(tmp_path, launcher, body, *args, options=(), env=None):
    path = body if isinstance(body, os.PathLike) else script(tmp_path, body)
    argv = [*launcher, "-m", "torchkeel.contract", "run", "--json", "report.json", *options]
    env = {**OFFLINE, "SAVING": "3", **(env or {})}
    done = run_command(
        [*argv, path, tmp_path, *args], cwd=tmp_path, env=env, check=False, timeout=200
    )
    assert done.stderr.count(" optimizer steps") >= 1, done.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["unchecked"] == []
    return done, [finding["code"] for finding in report["findings"]]


@pytest.mark.trainers
@pytest.mark.parametrize("own_store", ["0", "1"])
def test_under_torchrun_the_job_fails_only_after_a_slow_rank_has_saved(tmp_path, own_store):
    body = SAME.replace("join()", "dist.init_process_group('gloo')")
    env = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": own_store}
    done, codes = launch(tmp_path, torchrun(2), body, env=env)
    assert (done.returncode, codes, done.stderr.count("same-batches")) == (1, ["same-batches"], 1)
    assert [(tmp_path / f"saved{rank}").read_text() for rank in range(2)] == ["all", "all"]


@pytest.mark.trainers
def test_on_two_nodes_both_fail_after_the_slow_rank_has_saved(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    path = script(tmp_path, SAME)
    agent = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--master-port={port}"]
    watched = ["--master-addr=127.0.0.1", "-m", "torchkeel.contract", "run", path, tmp_path]
    env = {**OFFLINE, "SAVING": "5"}
    with (
        start_command([*agent, "--node-rank=0", *watched], env=env) as first,
        start_command([*agent, "--node-rank=1", *watched], env=env) as second,
    ):
        assert [node.wait(140, check=False).returncode for node in (first, second)] == [1, 1]
        assert [node.stderr.count("same-batches") for node in (first, second)] == [1, 0]
    assert (tmp_path / "saved1").read_text() == "all"


@pytest.mark.trainers
def test_a_restarted_job_is_judged_anew_and_a_finished_one_is_not_run_again(tmp_path):
    body = """
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    (OUT / f"attempt{attempt}").touch()
    join(name=f"store{attempt}")
    train(3 if attempt else 8, clear=attempt > 0, same=attempt > 0)
    while not (attempt or (OUT / "report.json").exists()):
        time.sleep(0.1)
    time.sleep(RANK * attempt)
    sys.exit(0 if attempt else 5)
    """
    done, codes = launch(tmp_path, torchrun(2, "--max-restarts=3"), body)
    assert (done.returncode, codes) == (0, ["same-batches"])
    assert sorted(path.name for path in tmp_path.glob("attempt*")) == ["attempt0", "attempt1"]


@pytest.mark.trainers
def test_stop_ends_a_job_under_torchrun(tmp_path):
    done, codes = launch(tmp_path, torchrun(2), "join(); train(10**9)", options=["--stop"])
    assert (done.returncode, codes) == (0, [])


@pytest.mark.trainers
@pytest.mark.parametrize("options", [(), ("--stop",)])
@pytest.mark.parametrize(
    "job",
    [(RANKS, "spawn"), (SCRIPTS / "with_lightning.py", "ddp", "same-data")],
    ids=["spawn", "lightning"],
)
def test_ranks_that_the_script_starts_are_watched(tmp_path, job, options):
    done, codes = launch(tmp_path, [sys.executable], *job, options=options)
    assert (done.returncode, codes, done.stderr.count("same-batches")) == (1, ["same-batches"], 1)
    assert len([*tmp_path.glob("saved*"), *tmp_path.glob("rank*.txt")]) == (0 if options else 2)


@pytest.mark.trainers
def test_clipping_inside_compiled_code_is_not_compiled_again(tmp_path):
    body = """
    torch._dynamo.config.error_on_recompile = True
    model = torch.nn.Linear(4, 2)
    optimizer = torch.optim.AdamW(model.parameters())

    @torch.compile(backend="aot_eager")
    def update():
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    for _ in range(9):
        optimizer.zero_grad(set_to_none=False)
        model(torch.randn(8, 4)).sum().backward()
        update()
    """
    path = script(tmp_path, body)
    [result] = run_jobs([Job(path)]).values()
    assert (result.codes, result.findings, result.report["steps"]) == ([0], {}, 6), result.outputs
