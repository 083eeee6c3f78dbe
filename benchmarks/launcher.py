"""Each launcher runs one unchanged script on two gloo ranks, with one restart allowed and no other
setting. `ft_launcher` is that of nvidia-resiliency-ext, with its network monitor off. Start-up runs
from the command to the first optimizer step. The cost is the processor time of a rank, and of its
half of the launcher, in a step that sleeps 50 ms; the extra is what torchkeel-run adds to torchrun.
gloo's own threads are left out, since their polling varies by more than any launcher costs.
The extra is still close to the noise between rounds, so it can come out below zero.

In the deadlock, one rank enters a barrier and the other an all-reduce. The script sets the group's
timeout to 45 s, which is all that ends it for the other launchers; the default is 10 minutes on
NCCL and 30 on gloo.

The simulated nodes publish the views of real records, renumbered, to a real TCP store. The time is
the judge's, from fetching the views to publishing its verdict on one stuck rank.
"""

import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch.distributed as dist

from benchmarks.measure import Figure, in_turns
from integration_tests.debuginfo.campaign import trial
from integration_tests.harness import run_command
from torchkeel.debuginfo._run import exchange, judge, messages, policy, views
from torchkeel.debuginfo._status import model

SCRIPT = Path(__file__).with_name("_launched.py").absolute()
BIN = Path(sys.executable).parent
APART = SCRIPT.parents[1] / ".nox" / "ft_launcher"
LAUNCHERS = {
    "torchkeel": [BIN / "torchkeel-run"],
    "torchrun": [BIN / "torchrun"],
    "ft_launcher": [
        *("env", f"PYTHONPATH={APART}", APART / "bin" / "ft_launcher"),
        "--ft-enable-nic-monitor=false",
        "--ignore-missing-fault-tol-cfg",
    ],
}
OPTIONS = [
    "--nproc-per-node=2",
    "--max-restarts=1",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
]
OPTIONS += ["--rdzv-conf=is_host=1", "--local-addr=127.0.0.1"]
NODES, RANKS = 512, 8


def measure(launcher: list, work: str) -> float:
    with tempfile.TemporaryDirectory() as name:
        folder, began = Path(name), time.time()
        run_command([*launcher, *OPTIONS, SCRIPT, work, folder], env={"TMPDIR": name}, timeout=300)
        times = {file.name: file.stat().st_mtime for file in folder.iterdir()}
        if work == "steps":
            return 100 * max(float(file.read_text()) for file in folder.glob("cost*")) / 0.05
        return (
            times["stepped"] - began
            if work == "start"
            else times["restarted"] - times["deadlocked"]
        )


def side_by_side(work: str, rounds: int) -> dict[str, list[float]]:
    contenders = {name: lambda argv=argv: measure(argv, work) for name, argv in LAUNCHERS.items()}
    return in_turns(contenders, rounds, collect=False)


def extra(samples: dict[str, list[float]]) -> dict[str, list[float]]:
    pairs = zip(samples["torchkeel"], samples["torchrun"], strict=True)
    return {"torchkeel": [ours - theirs for ours, theirs in pairs]}


def figures() -> Iterator[Figure]:
    samples = side_by_side("start", 3)
    yield Figure("From the command to the first step", "s", samples)
    yield Figure("Start-up beyond torchrun's", "s", extra(samples), target=1)
    samples = side_by_side("steps", 3)
    yield Figure("Processor time of a step and its launcher", "% of 50 ms", samples)
    yield Figure("Processor time beyond torchrun's", "% of 50 ms", extra(samples), target=1)
    yield Figure("From a deadlock to new workers", "s", side_by_side("deadlock", 1), target=30)
    yield from many_nodes()


def many_nodes() -> Iterator[Figure]:
    case = trial.draw("sleeps_in_data", "ddp", "gloo", culprit=1)
    waiter, stuck, _ = (model.to_json(p) for p in trial.run(case).report.processes)
    size = NODES * RANKS
    server = dist.TCPStore("127.0.0.1", 0, is_master=True)

    def renumbered(rank: int) -> dict:
        raw = stuck if rank == 1234 else waiter
        groups = [{**group, "members": f"0-{size - 1}"} for group in raw["groups"]]
        raw = {**raw, "id": f"{rank:012x}", "rank": rank, "world_size": size, "groups": groups}
        return views.compact(raw)

    def arrive(index: int) -> exchange.Exchange:
        end = exchange.Exchange(server.clone(), index, NODES)
        node = messages.Node(f"agent{index}", "host", index * RANKS, RANKS, index == 0)
        end.meet(node, messages.History("job"), lambda: None)
        workers = [(rank, 1, None) for rank in node.ranks]
        end.publish_view({"workers": workers, "processes": list(map(renumbered, node.ranks))})
        return end

    with ThreadPoolExecutor(NODES) as pool:
        first, *_ = pool.map(arrive, range(NODES))

    def seconds() -> float:
        rules, began = policy.Policy(stall_timeout=2), time.perf_counter()
        deciding = judge.Judge(
            first.nodes, rules, messages.Bulletin(messages.History("job"), []), False
        )
        view = views.job_view(first.nodes, first.views(), rules.stalled_after, float("inf"))
        first.publish(deciding.consider(view, 3, 0))
        elapsed = time.perf_counter() - began
        assert [s["rank"] for s in first.latest().notices[0].facts["suspects"]] == [1234]
        return elapsed

    yield Figure("Judge 512 nodes of 8 ranks", "s", in_turns({"torchkeel": seconds}), target=2)
    stored = sum(len(server.get(key)) for key in server.list_keys() if "/view/" in key)
    yield Figure(
        "What those nodes write to the store each second", "KB", {"torchkeel": [stored / 1e3]}
    )
