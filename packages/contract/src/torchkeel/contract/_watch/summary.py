"""Turn one rank's evidence into named findings, and into the record that rank 0 compares."""

from collections import Counter
from collections.abc import Container

from torch import Tensor, nn
from torch.optim import Optimizer

from torchkeel.contract._audit import optimizers
from torchkeel.contract._errors import listed
from torchkeel.contract._inventory import Inventory
from torchkeel.contract._report import Code, Notes
from torchkeel.contract._tree import Node, join
from torchkeel.contract._upstream import heap, modules, values
from torchkeel.contract._watch.evidence import Evidence
from torchkeel.contract._watch.record import Local, Record

# The audit's findings that say "the ranks drift apart".
UNREDUCED: tuple[Code, ...] = (
    "added-after-fsdp",
    "root-not-sharded",
    "added-after-ddp",
    "unfrozen-after-ddp",
    "outside-ddp",
)


def summarize(evidence: Evidence, *, from_start: bool) -> Record:
    """`from_start` says that the watch began before the model was built."""
    notes = Notes()
    if evidence.failure:
        cause = listed([evidence.failure])
        notes.skip(f"all after step {evidence.steps.count}: the watch failed ({cause})")
    if not evidence.steps.current:
        return Record(Local(notes=notes))
    held = evidence.steps.held()
    names = _names(evidence)
    with values.unobserved():
        _audit(evidence, held, notes)
        _loop(evidence, names, notes)
        trained = evidence.received.intersection(map(id, held))
        evidence.markers.check(evidence.models.values(), trained, notes)
        starved = _starved(evidence, set(map(id, held)))
    _blind_spots(evidence, from_start, notes)
    still = evidence.rounding.verdicts()
    local = Local(
        evidence.steps.count,
        notes,
        starved,
        _named(evidence.received, names),
        {name: still[key] for key, name in names.items() if key in still},
        _named(evidence.rounding.moving, names),
        evidence.inputs.unsynchronized,
    )
    followed = evidence.weights.histories
    histories = {name: followed[key] for key, name in names.items() if key in followed}
    weights = {name: (h.groups, h.weights, h.gradients) for name, h in histories.items()}
    computed = {name: h.computed for name, h in histories.items() if h.computed}
    inputs = dict(evidence.inputs.steps)
    return Record(local, evidence.structures, evidence.model_groups, inputs, weights, computed)


def _names(evidence: Evidence) -> dict[int, str]:
    names: dict[int, str] = {}
    for slot in evidence.slots:
        names.setdefault(id(slot.tensor), slot.name)
    for optimizer in evidence.steps.all():
        for index, tensor in enumerate(optimizer.parameters):
            names.setdefault(id(tensor), f"(tensor {index} of {optimizer.kind})")
    return names


def _named(keys: Container[int], names: dict[int, str]) -> list[str]:
    return [name for key, name in names.items() if key in keys]


def _audit(evidence: Evidence, held: list[Tensor], notes: Notes) -> None:
    """The audit's findings, less those that the running loop explains."""
    audit = Notes()
    audit.update(evidence.audit)
    optimizers.check(Inventory({}, slots=evidence.slots), held, frozenset(), audit)
    tensors = {slot.name: slot.tensor for slot in evidence.slots}
    trained = (evidence.received - evidence.leftover) | set(map(id, held))
    for code in ("stale-optimizer", "not-in-optimizer", *UNREDUCED):
        # An EMA copy or a teacher may keep `requires_grad`, and even an old gradient.
        for name in list(audit.found.get(code, ())):
            if name in tensors and id(tensors[name]) not in trained:
                del audit.found[code][name]
    if evidence.received:  # It was frozen for another model's turn.
        audit.found.pop("nothing-trainable", None)
    if audit.found.get("stale-optimizer") or audit.found.get("not-in-optimizer"):
        _explain_unoptimized(evidence, tensors, audit)
    repeated = {
        key
        for optimizer in evidence.steps.all()
        for key, count in Counter(map(id, optimizer.parameters)).items()
        if count > 1
    }
    for name in list(audit.found.get("optimized-twice", ())):
        if id(tensors[name]) not in repeated | evidence.reused:
            audit.doubt("optimized-twice", name, "in two optimizers, each with its own backward")
    notes.update(audit)


def _explain_unoptimized(evidence: Evidence, tensors: dict[str, Tensor], audit: Notes) -> None:
    others = [each for each in heap.instances(Optimizer) if "param_groups" in vars(each)]
    waiting = set(map(id, optimizers.held_by(others)))
    for code in ("stale-optimizer", "not-in-optimizer"):
        for name in list(audit.found.get(code, ())):
            if id(tensors[name]) in waiting:
                audit.doubt(code, name, "their optimizer took no step while the job was watched")
            elif evidence.moved_by_itself(tensors[name]):
                audit.doubt(code, name, "in no torch optimizer, but something else updates them")


def _loop(evidence: Evidence, names: dict[int, str], notes: Notes) -> None:
    carry_over, clipping = evidence.carry_over, evidence.clipping
    notes.find("gradients-not-cleared", *_named(carry_over.certain, names))
    if doubtful := _named(carry_over.doubtful - carry_over.certain, names):
        reason = "a backward added to old gradients, which the script also rewrites by hand"
        notes.skip(f"{reason}; if it does not overwrite them, zero_grad is missing", *doubtful)
    notes.find("clipped-before-unscale", *_named(clipping.scaled, names))
    held = set(map(id, evidence.steps.held()))
    misplaced = clipping.misplaced & evidence.received & held
    notes.find("clipped-after-step", *_named(misplaced & clipping.tightly, names))
    if loosely := _named(misplaced - clipping.tightly, names):
        notes.skip("clipped after the step, to so high a limit that it may only measure", *loosely)


def _starved(evidence: Evidence, held: set[int]) -> dict[str, str]:
    found: dict[str, str] = {}
    for slot in evidence.slots:
        key = id(slot.tensor)
        if key not in held or key in evidence.received or key not in evidence.idle:
            continue
        if not _ran(slot.node, evidence):
            found[slot.name] = "got no gradient, but their modules were not seen to run in training"
        elif evidence.moved_by_itself(slot.tensor):
            found[slot.name] = "got no gradient, but something else updates them"
        else:
            found[slot.name] = ""
    return found


def _ran(node: Node, evidence: Evidence) -> bool:
    if id(node.module) in evidence.ran:
        return True
    if node.parent is None or id(node.parent.module) not in evidence.ran:
        return False
    # These are never called: their parent reads them. If it used some, the rest may be experts.
    is_container = isinstance(node.module, nn.ParameterList | nn.ParameterDict)
    if not (is_container or isinstance(node.parent.module, nn.MultiheadAttention)):
        return False
    own = (slot.tensor for slot in evidence.slots if slot.node is node)
    return evidence.received.isdisjoint(map(id, own))


def _blind_spots(evidence: Evidence, from_start: bool, notes: Notes) -> None:
    if evidence.compiled or any(
        modules.compile_backend(node.module) is not None
        for model in evidence.models.values()
        for node in model.scopes
    ):
        notes.skip("module calls, inputs and clipping inside compiled code cannot be seen")
    if evidence.steps.count < 2:
        notes.skip("carried-over gradients, drift and clipping after the step: they take two steps")
    if not evidence.clipping.backwards:
        notes.skip("carried-over gradients and clipping: no backward was seen")
    if evidence.received and not evidence.any_nonzero:
        notes.skip("every gradient was zero at every step; does zero_grad come before the step?")
    if not evidence.roots:
        notes.skip("the model: no module holds the optimizer's parameters")
    if not (from_start or evidence.markers.modules):
        unsaved = [
            join(node.name, name)
            for model in evidence.models.values()
            for node in model.scopes
            for name in sorted(modules.unsaved_buffers(node.module))
        ]
        if unsaved:
            notes.skip(
                "if to_empty ran before the watch began, these buffers may be uninitialized; "
                "torchkeel-contract run can tell",
                *unsaved,
            )
