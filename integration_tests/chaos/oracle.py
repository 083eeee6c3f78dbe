"""Check a job's history after the fact. Nothing here uses torchkeel's own bookkeeping."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field

SAMPLES = 601
"""A prime, so that no number of ranks divides an epoch."""


def read_lines(path):
    """A line that a kill has cut short is left out."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


@dataclass
class History:
    notes: list[dict]
    """What the workers and the driver wrote down."""
    events: list[dict]
    """What the launcher said, on all nodes."""

    @classmethod
    def read(cls, folder):
        notes, events = (
            [line for path in folder.glob(pattern) for line in read_lines(path)]
            for pattern in ("history-*.jsonl", "node*/events.jsonl")
        )
        return cls(notes, list({event["id"]: event for event in events}.values()))

    def of(self, kind):
        return [note for note in self.notes if note["kind"] == kind]


@dataclass
class Verdict:
    faults: Counter = field(default_factory=Counter)
    """By action, phase, and whether the launcher named the victim."""
    totals: Counter = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)

    def object(self, total, count, details):
        self.totals[total] += count
        if count:
            self.problems.append(f"{count} {total}: {details}")


def steps_that_count(history):
    """Follow the checkpoints back from the end. What came after one, in its attempt, was undone."""
    loaded = {note["attempt"]: note["checkpoint"] for note in history.of("resumed")}
    last_step = {history.of("done")[0]["attempt"]: float("inf")}
    while checkpoint := loaded[min(last_step)]:
        _, step, attempt = checkpoint.split("-")
        last_step[int(attempt)] = int(step)
    return [s for s in history.of("step") if s["step"] <= last_step.get(s["attempt"], 0)]


def check_samples(history, verdict):
    done, steps = history.of("done")[0], steps_that_count(history)
    epochs = defaultdict(list)
    for step in steps:
        epochs[step["epoch"]].append(step)
    for epoch in range(done["epochs"]):
        seen = Counter(index for step in epochs[epoch] for index in step["samples"])
        lost = set(range(SAMPLES)) - set(seen)
        verdict.object("samples lost", len(lost), f"epoch {epoch}, {sorted(lost)[:8]}")
        last = max(epochs[epoch], key=lambda step: step["step"], default={"attempt": None})
        reports = [note for note in history.of("padding") if note["epoch"] == epoch]
        padding = max((n["samples"] for n in reports if n["attempt"] == last["attempt"]), default=0)
        repeats = seen.total() - len(seen)
        verdict.object("samples repeated", max(0, repeats - padding), f"epoch {epoch}")
        verdict.totals.update({"epochs": 1, "samples trained on": seen.total()})
        verdict.totals["samples of padding"] += min(repeats, padding)
    trained = Counter(index for step in steps for index in step["samples"])
    wrong = [i for i, weight in enumerate(done["weights"]) if not abs(weight - trained[i]) < 0.01]
    verdict.object("wrong weights", len(wrong), wrong[:8])
    # A job that began anew after each fault would also end with every sample once.
    anew = [n for n in history.of("resumed") if not n["checkpoint"] and n["time"] > first(history)]
    verdict.object("starts from scratch", len(anew), anew[:1])


def first(history):
    return min((fault["time"] for fault in history.of("fault")), default=float("inf"))


def is_victim(fault, worker, at):
    if worker is None:  # It never started, which only its node's death in a restart explains.
        return fault["phase"] == "rendezvous" and 0 <= at - fault["time"] < 60
    if fault["time"] > at or fault["action"] == "join" or fault["node"] != worker["node"]:
        return False
    if fault["phase"] == "rendezvous":
        return True
    whole_node = fault["action"].endswith("node")
    return fault["attempt"] == worker["attempt"] and (whole_node or fault["rank"] == worker["rank"])


def check_suspects(history, verdict):
    faults, named = history.of("fault"), []
    workers = {(note["attempt"], note["rank"]): note for note in history.of("born")}
    for event in history.events:
        left_out = (event.get("left_out") or {"ranks": []})["ranks"]
        for suspect in event.get("suspects", ()):
            worker = workers.get((event["attempt"], suspect["rank"]))
            causes = [fault for fault in faults if is_victim(fault, worker, event["time"])]
            verdict.object("innocent ranks named", int(not causes), f"{event['id']}: {suspect}")
            named += causes
        if left_out:
            node = workers[event["attempt"], left_out[0]]["node"]
            strikes = sum(fault["node"] == node and fault["action"] != "join" for fault in faults)
            verdict.object("innocent nodes left out", int(strikes < 2), node)
    verdict.faults.update((fault["action"], fault["phase"], fault in named) for fault in faults)
    # A node's replacement may restart the job before the node has been missed.
    unnamed = [f for f in faults if f not in named and not f["action"].endswith(("node", "join"))]
    verdict.object("faulty ranks not named", len(unnamed), unnamed)


def check_agents(history, verdict):
    ended = ("kill node", "preempt node")
    struck = {fault["node"] for fault in history.of("fault") if fault["action"] in ended}
    failed = [note for note in history.of("exit") if note["code"] and note["node"] not in struck]
    verdict.object("agents failed", len(failed), failed)


def check(history):
    verdict = Verdict()
    if not history.of("done"):
        verdict.object("jobs unfinished", 1, "no rank reached the end")
    else:
        check_samples(history, verdict)
    check_suspects(history, verdict)
    check_agents(history, verdict)
    verdict.object("processes left", len(history.of("left")), history.of("left"))
    verdict.totals["attempts"] += len({note["attempt"] for note in history.of("born")})
    return verdict
