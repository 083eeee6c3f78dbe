"""Compare the ranks' records, and give one verdict."""

import itertools
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence

from torchkeel.contract._agree.run import structural_difference
from torchkeel.contract._agree.store_exchange import on_ranks
from torchkeel.contract._options import Verdict, note_no_steps
from torchkeel.contract._report import Code, Notes
from torchkeel.contract._watch.inputs import Batch
from torchkeel.contract._watch.record import Record
from torchkeel.contract._watch.summary import UNREDUCED

# As a share of a gradient's norm. It is about the resolution of bfloat16.
_ROUNDING = 5e-3
# For each step, the ranks that had each fingerprint.
_Steps = defaultdict[int, defaultdict[int, list[int]]]


def judge(records: dict[int, Record], absent: Sequence[int], ignore: Container[str]) -> Verdict:
    notes = Notes()
    steps = max(record.local.steps for record in records.values())
    if not steps:
        note_no_steps(notes)
    for record in records.values():
        notes.update(record.local.notes)
    local = [record.local for record in records.values()]
    _merge("no-gradient", [r.starved for r in local], [r.received for r in local], notes)
    _merge("never-updated", [r.still for r in local], [r.moving for r in local], notes)
    if steps and (idle := [rank for rank, record in records.items() if not record.local.steps]):
        notes.skip(f"{on_ranks(idle)}: no optimizer took a step there")
    if steps and absent:
        notes.skip(f"{on_ranks(absent)}: no record came in time, so nothing there was compared")
    if sum(bool(each.steps) for each in local) > 1:
        _compare_structures(records, notes)
        _compare_weights(records, _compare_inputs(records, notes), notes)
    return Verdict(notes.report(ignore), steps)


def _merge(
    code: Code, suspects: Iterable[dict[str, str]], cleared: Iterable[list[str]], notes: Notes
) -> None:
    """A shard may stand still, or an expert idle, on one rank alone."""
    healthy = {name for names in cleared for name in names}
    doubts: dict[str, str] = {}
    for each in suspects:
        for name, doubt in each.items():
            doubts[name] = doubts.get(name, doubt) and doubt
    for name, doubt in doubts.items():
        if name not in healthy and doubt:
            notes.skip(doubt, name)
        elif name not in healthy:
            notes.find(code, name)


def _compare_structures(records: dict[int, Record], notes: Notes) -> None:
    groups = defaultdict(list)
    for rank, record in records.items():
        for model, keys in record.model_groups.items():
            for key in keys or [""]:
                groups[model, key].append(rank)
    for (model, key), ranks in groups.items():
        if found := structural_difference({r: records[r].structures[model] for r in ranks}):
            if key:
                notes.find("replicas-differ", found[0], seen=found[1])
            else:
                notes.skip(f"{found[1]}, which is right only if they are not replicas")


def _compare_inputs(records: dict[int, Record], notes: Notes) -> bool:
    """Returns whether the ranks are known to have trained on different inputs."""
    groups: defaultdict[str, dict[int, list[Batch]]] = defaultdict(dict)
    for rank, record in records.items():
        for key, steps in record.inputs.items():
            groups[key][rank] = [Batch(*hashes) for hashes in steps]
    if not groups:
        notes.skip("same-batches: no call of a DDP wrapper or an FSDP root was seen")
    distinct = bool(groups)
    for key, inputs in groups.items():
        common = min(map(len, inputs.values()))
        alike = defaultdict(list)
        for rank, steps in inputs.items():
            alike[tuple(batch.everything for batch in steps[:common])].append(rank)
        for ranks in (ranks for ranks in alike.values() if len(ranks) > 1):
            distinct = False
            seen = f"{on_ranks(ranks)} had equal inputs at every step"
            if len({inputs[rank][0].shares for rank in ranks}) == len(ranks):
                notes.skip(f"same-batches: {seen}, but each seems to take its own share of them")
            elif len({batch.arrays for batch in inputs[ranks[0]][:common]}) > 1:
                models = records[ranks[0]].model_groups
                names = [model for model, keys in models.items() if key in keys] or [""]
                notes.find("same-batches", *names, seen=seen)
            else:
                notes.skip(f"same-batches: {seen}, but the inputs never changed between steps")
    return distinct


def _table() -> _Steps:
    return defaultdict(lambda: defaultdict(list))


def _compare_weights(records: dict[int, Record], inputs_differ: bool, notes: Notes) -> None:
    alike = defaultdict(list)
    for rank, record in records.items():
        alike[id(record.weights)].append(rank)
    weights: defaultdict[tuple[str, str], _Steps] = defaultdict(_table)
    gradients: defaultdict[str, _Steps] = defaultdict(_table)
    for ranks in alike.values():
        for name, (keys, values, grads) in records[ranks[0]].weights.items():
            for key in keys or [""]:
                for step, value in values.items():
                    weights[name, key][int(step)][value] += ranks
            for step, value in grads.items():
                gradients[name][int(step)][value] += ranks
    # Equal gradients from different inputs were reduced by the script itself.
    by_hand = {name for name, steps in gradients.items() if all(map(_all_equal, steps.values()))}
    for code in UNREDUCED if inputs_differ else ():
        for name in by_hand.intersection(notes.found.get(code, ())):
            notes.doubt(code, name, "outside DDP and FSDP, but their gradients were equal anyway")
    all_by_hand = bool(by_hand) and by_hand == gradients.keys()
    unsynchronized = any(record.local.unsynchronized for record in records.values())
    apart = {
        place: min(differing)
        for place, steps in weights.items()
        if (differing := [step for step in steps if len(steps[step]) > 1])
    }
    noisy = _noisy_groups(records, apart)
    for (name, key), first in apart.items():
        steps = weights[name, key]
        usual, odd, *_ = sorted(map(sorted, steps[first].values()), key=len, reverse=True)
        when = f"after step {first}" if first else "from the start"
        seen = f"{on_ranks(usual)} and {on_ranks(odd)} differ {when}"
        if not key and not (all_by_hand and name in by_hand):
            notes.skip("differ between ranks, which is right only if they are not replicas", name)
        elif unsynchronized and first:
            reason = "drift apart in steps under no_sync, which is right only for local SGD"
            notes.skip(reason, name)
        elif key in noisy:
            notes.skip("drift apart, but perhaps only as kernels are not deterministic", name)
        elif len(steps[max(steps)]) == 1 and _all_equal(steps[max(steps)]):
            notes.skip("differed between replicas, which the script then brought together", name)
        else:
            notes.find("replicas-differ", name, seen=seen)


def _noisy_groups(records: dict[int, Record], apart: dict[tuple[str, str], int]) -> set[str]:
    """Those whose gradients differed by no more than rounding while their weights were equal."""
    began: dict[str, int] = {}
    for (_, key), first in apart.items():
        began[key] = min(first, began.get(key, first))
    outlines = defaultdict(list)
    for record in records.values():
        for name, steps in record.computed.items():
            for key, step in itertools.product(record.weights[name][0], steps):
                if int(step) < began.get(key, 0):
                    outlines[key, name, step].append(steps[step])
    noisy = set()
    for (key, _, _), each in outlines.items():
        fingerprints, norms, sums = zip(*each, strict=True)
        spread = max(max(norms) - min(norms), max(sums) - min(sums))
        if len(set(fingerprints)) > 1 and spread < _ROUNDING * max(norms):
            noisy.add(key)
    return noisy


def _all_equal(fingerprints: dict[int, list[int]]) -> bool:
    return len(fingerprints) == 1 and len(next(iter(fingerprints.values()))) > 1
