"""The verdict of an audit or a watch, and the wording of each finding."""

import textwrap
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from torchkeel.contract._errors import ContractError, listed

Code: TypeAlias = Literal[
    "stale-optimizer",
    "not-in-optimizer",
    "optimized-twice",
    "nothing-trainable",
    "added-after-fsdp",
    "replaced-after-fsdp",
    "detached-from-fsdp",
    "root-not-sharded",
    "tied-across-fsdp",
    "added-after-ddp",
    "unfrozen-after-ddp",
    "unused-by-ddp",
    "converted-after-ddp",
    "outside-ddp",
    "nothing-to-replicate",
    "not-parallelized",
    "added-after-tensor-parallel",
    "tensor-parallel-in-replicate",
    "checkpoint-inside-compile",
    "untied",
    "no-gradient",
    "never-updated",
    "gradients-not-cleared",
    "same-batches",
    "replicas-differ",
    "uninitialized",
    "clipped-before-unscale",
    "clipped-after-step",
    "nothing-checked",
]

# The cause, then the fix.
WORDING: dict[Code, tuple[str, str]] = {
    "stale-optimizer": (
        "replaced after the optimizer was built; it still holds the old tensors, so these never "
        "train",
        "build the optimizer last, after fully_shard, parallelize_module and to_empty",
    ),
    "not-in-optimizer": (
        "trainable, but in no optimizer, so they never train",
        "build the optimizer after adding or unfreezing them, pass every optimizer, or freeze them",
    ),
    "optimized-twice": (
        "in two optimizers, or twice in one, so each step updates them twice",
        "give each parameter to one optimizer, once",
    ),
    "nothing-trainable": (
        "every parameter is frozen, so backward fails",
        "unfreeze those that should train; if they are adapters, freeze before adding them",
    ),
    "added-after-fsdp": (
        "FSDP does not reduce their gradients, so the ranks drift apart; they were added after "
        "fully_shard, or are in its ignored_params",
        "add layers and adapters before fully_shard; for ignored_params, pass before= to audit, "
        "or call watch() before fully_shard",
    ),
    "replaced-after-fsdp": (
        "replaced or converted after fully_shard, so FSDP fails or goes on with its own tensors",
        "tie, convert and replace parameters before fully_shard",
    ),
    "detached-from-fsdp": (
        "moved after fully_shard, which gathers them into a module or attribute that is no longer "
        "used, so forward meets a shard and fails",
        "swap modules (float8, quantization), tie and parametrize (weight norm) before fully_shard",
    ),
    "root-not-sharded": (
        "FSDP is applied to parts of the model, but to no module above these; their gradients are "
        "never reduced and the ranks drift apart, or forward fails",
        "call fully_shard on the root, after its blocks",
    ),
    "tied-across-fsdp": (
        "a tied weight was sharded by two calls of fully_shard, which unties it or fails forward",
        "shard the modules that share it in one call: fully_shard([a, b])",
    ),
    "added-after-ddp": (
        "added or replaced after DDP was built, so their gradients are not reduced and the ranks "
        "drift apart",
        "add layers and adapters, and apply tensor parallelism, before DDP",
    ),
    "unfrozen-after-ddp": (
        "frozen when DDP was built, so their gradients are not reduced and the ranks drift apart",
        "unfreeze them before DDP, or build DDP again",
    ),
    "unused-by-ddp": (
        "frozen, removed or replaced after DDP was built; it waits for their gradients, reduces no "
        "bucket that holds them, and fails at the second step",
        "freeze, tie and replace before DDP, or pass find_unused_parameters=True",
    ),
    "converted-after-ddp": (
        "a dtype, device or size changed after DDP was built, which loses its gradient hooks",
        "convert, move and resize the model before DDP",
    ),
    "outside-ddp": (
        "DDP covers part of the model but not these, so the ranks drift apart",
        "apply DDP to the root",
    ),
    "nothing-to-replicate": (
        "replicate is left with no trainable parameter outside FSDP, so the first forward fails",
        "use either fully_shard or replicate on this module",
    ),
    "not-parallelized": (
        "the tensor-parallel plan did not reach these, so they are not sharded; a compile or "
        "checkpoint wrapper hides names from it",
        "call parallelize_module before wrapping, and check the plan's names",
    ),
    "added-after-tensor-parallel": (
        "added or tied after parallelize_module, or held by FSDP before it, so whole tensors meet "
        "shards and forward fails",
        "add and tie before parallelize_module, put the new layers in its plan, and call "
        "fully_shard after it",
    ),
    "tensor-parallel-in-replicate": (
        "replicate replaces tensor-parallel parameters at the first forward, so the optimizer "
        "loses them, or forward fails",
        "use fully_shard, or DistributedDataParallel(device_mesh=...) before the optimizer",
    ),
    "checkpoint-inside-compile": (
        "compiled after the composable checkpoint, so backward recomputes other tensors than "
        "forward saved, and fails or gives wrong gradients",
        "apply checkpoint to the compiled module, or use checkpoint_wrapper alone",
    ),
    "untied": (
        "once tied, but now separate tensors that train apart",
        "tie them again after parallelize_module or to_empty, and before building the optimizer; "
        "with PEFT's modules_to_save, set ensure_weight_tying=True",
    ),
    "no-gradient": (
        "trainable, and their modules ran, but they received no gradient, so they never train",
        "look for no_grad, detach or an unused output on the way to the loss, and for zero_grad "
        "before the step; give checkpoints use_reentrant=False; or freeze them",
    ),
    "never-updated": (
        "16-bit weights whose updates are smaller than their rounding, even at the peak learning "
        "rate, so they never move",
        "keep the weights in float32 and compute under autocast, or use an optimizer with master "
        "weights or stochastic rounding",
    ),
    "gradients-not-cleared": (
        "each backward adds to gradients that an earlier step has already applied",
        "call optimizer.zero_grad() after each optimizer.step()",
    ),
    "same-batches": (
        "data-parallel ranks train on the same inputs, so they only repeat each other's work",
        "give each rank its own part of the data, with a DistributedSampler or a seed that "
        "includes the rank",
    ),
    "replicas-differ": (
        "ranks that should hold the same model do not, so each trains its own",
        "build and seed the model alike on every rank, call the DDP wrapper and not its .module, "
        "and give every rank the same learning rate and clipping",
    ),
    "uninitialized": (
        "never written after to_empty, so the model computes with arbitrary memory",
        "initialize or load them after to_empty; a checkpoint holds no non-persistent buffer, so "
        "compute those again",
    ),
    "clipped-before-unscale": (
        "gradients are clipped while GradScaler's factor is still in them, so unscaling then "
        "shrinks them to almost nothing",
        "call scaler.unscale_(optimizer) before clipping, or clip through the trainer",
    ),
    "clipped-after-step": (
        "gradients are clipped after the step or before the backward, so each step uses unclipped "
        "ones",
        "clip between backward() and optimizer.step()",
    ),
    "nothing-checked": (
        "the watch could check no optimizer step, so it cannot say that the job is healthy",
        "watch a run that trains, with an optimizer that derives from torch.optim.Optimizer",
    ),
}


def parse_codes(ignore: object, place: str) -> frozenset[str]:
    codes = (
        list(ignore) if isinstance(ignore, Iterable) and not isinstance(ignore, str) else [ignore]
    )
    if unknown := [code for code in codes if not isinstance(code, str) or code not in WORDING]:
        raise ContractError(
            f"{place}: unknown code {listed(map(repr, unknown))}; "
            f"the codes are {', '.join(WORDING)}"
        )
    return frozenset(map(str, codes))


@dataclass(frozen=True, slots=True)
class Finding:
    """One thing that will make training wrong, or fail later.

    Attributes:
        code: A stable name for this kind of finding.
        names: The canonical names of all the parameters or modules concerned.
        message: The first few names, the cause and the fix.
        seen: What a watch saw, such as the ranks that differ. The message has it too.
    """

    code: Code
    names: tuple[str, ...]
    message: str
    seen: str = ""

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


@dataclass(frozen=True, slots=True, repr=False)
class Report:
    """What an audit or a watch found. Print it.

    Attributes:
        findings: At most one for each code.
        unchecked: A sentence for each thing that could not be checked, with the reason.
    """

    findings: tuple[Finding, ...]
    unchecked: tuple[str, ...]

    def raise_if_any(self, *, ignore: Iterable[Code] = ()) -> None:
        """Raise a `ContractError` that shows the findings, except those with a code in `ignore`."""
        codes = parse_codes(ignore, "raise_if_any")
        if kept := tuple(finding for finding in self.findings if finding.code not in codes):
            names = dict.fromkeys(name for finding in kept for name in finding.names)
            raise ContractError(str(Report(kept, self.unchecked)), names)

    def __repr__(self) -> str:
        return self._text(f"audit: {counted(len(self.findings), 'finding')}")

    def _text(self, title: str) -> str:
        lines = [title]
        for finding in self.findings:
            lines += ["", finding.code, _indented(listed(finding.names), "  names: ")]
            if finding.seen:
                lines.append(_indented(finding.seen, "  seen:  "))
            if wording := WORDING.get(finding.code):
                lines += [_indented(wording[0], "  cause: "), _indented(wording[1], "  fix:   ")]
        if self.unchecked:
            lines += ["", "not checked", *(_indented(note, "  - ") for note in self.unchecked)]
        return "\n".join(lines)


def counted(count: int, noun: str) -> str:
    return f"{count or 'no'} {noun}{'' if count == 1 else 's'}"


def _indented(text: str, label: str) -> str:
    wrapper = textwrap.TextWrapper(100, label, " " * len(label), break_long_words=False)
    wrapper.break_on_hyphens = False
    return wrapper.fill(text)


@dataclass(slots=True)
class Notes:
    """A report while it is being written. Its fields are plain data, so it can travel as JSON."""

    found: dict[Code, dict[str, None]] = field(default_factory=dict)
    unchecked: dict[str, dict[str, None]] = field(default_factory=dict)
    seen: dict[Code, str] = field(default_factory=dict)

    def find(self, code: Code, *names: str, seen: str = "") -> None:
        if names:
            self.found.setdefault(code, {}).update(dict.fromkeys(n or "(root)" for n in names))
            self.seen[code] = self.seen.get(code) or seen

    def skip(self, reason: str, *names: str) -> None:
        self.unchecked.setdefault(reason, {}).update(dict.fromkeys(n or "(root)" for n in names))

    def doubt(self, code: Code, name: str, reason: str) -> None:
        """Move a name from a finding to what was not checked."""
        del self.found[code][name]
        self.skip(reason, name)

    def update(self, other: "Notes") -> None:
        for code, names in other.found.items():
            self.find(code, *names, seen=other.seen.get(code, ""))
        for reason, names in other.unchecked.items():
            self.skip(reason, *names)

    def report(self, ignore: Container[str] = ()) -> Report:
        findings = []
        for code, (cause, fix) in WORDING.items():
            if (names := self.found.get(code)) and code not in ignore:
                seen = self.seen[code]
                message = f"{listed(names)}: {cause}{seen and f' ({seen})'}; {fix}"
                findings.append(Finding(code, tuple(names), message, seen))
        unchecked = [
            f"{listed(names)}: {reason}" if names else reason
            for reason, names in self.unchecked.items()
        ]
        return Report(tuple(findings), tuple(unchecked))
