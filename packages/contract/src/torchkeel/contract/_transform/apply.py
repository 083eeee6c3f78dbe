"""Apply a transform once, check what it changed, and undo it if it fails."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import nn

from torchkeel.contract import _history
from torchkeel.contract._errors import ContractError, listed
from torchkeel.contract._transform import conflicts, effects
from torchkeel.contract._transform.ties import HiddenTies
from torchkeel.contract._tree import layers, one_module, several_modules
from torchkeel.contract._upstream.capture import Backup, Scan

_REBUILD = "build the model again, and load its weights"


@dataclass(frozen=True, slots=True)
class Declaration:
    """What `@contract` was told about one transform."""

    key: str
    label: str
    state_cls: type
    allowed: frozenset[str]

    def is_applied(self, module: nn.Module) -> bool:
        return self.key in self._entries(module, "is_applied")

    def state(self, module: nn.Module) -> object:
        entries = self._entries(module, "state")
        if self.key not in entries:
            namesake = any(label == self.label for label, _, _ in entries.values())
            raise ContractError(
                f"{self.label}.state: {self.label} was never applied to this "
                f"{type(module).__name__}; "
                + (
                    "another function of that name was: if they are one transform, give it name="
                    if namesake
                    else "apply it first, or ask is_applied"
                )
            )
        state = entries[self.key][1]
        if type(state).__name__ != self.state_cls.__name__ and not isinstance(
            state, self.state_cls
        ):
            raise ContractError(
                f"{self.label}.state: expected a {self.state_cls.__name__}, found a "
                f"{type(state).__name__}; two transforms share this name, so rename one"
            )
        return state

    def _entries(self, module: nn.Module, method: str) -> dict[str, _history.Entry]:
        if not isinstance(module, nn.Module):
            one_module(module, f"{self.label}.{method}")
        return _history.read(layers(module)[-1])

    def apply(self, target: object, call: Callable[[object], object]) -> object:
        inputs = several_modules(target, self.label)
        if not isinstance(target, nn.Module | Sequence):
            target = list(inputs)  # Reading it has used up the caller's iterator.
        chains = [layers(module) for module in inputs]
        for index, chain in enumerate(chains):
            if self.key in _history.read(chain[-1]):
                which = f"item {index}, a" if len(inputs) > 1 else "this"
                raise ContractError(
                    f"{self.label}: already applied to {which} {type(chain[0]).__name__}; "
                    "a transform applies once per module"
                )
        before = Scan(inputs)
        ties = HiddenTies(before)
        self._refuse_half_applied(before)
        backup = Backup(before, ties.aliased)
        if not conflicts.RESHAPING.isdisjoint(self.allowed):
            conflicts.check_before(self.label, before, backup)
        state = self.state_cls()
        try:
            for chain in chains:
                entry = (self.label, state, _history.torch_transforms(chain))
                _history.write(chain[-1], {**_history.read(chain[-1]), self.key: entry})
            with backup.writes, conflicts.guard(self.label, before):
                result = call(target)
            if result is None:
                result = target
            outputs = several_modules(result, f"{self.label}: its result")
            self._check(before, Scan(outputs), backup, ties)
        except BaseException as error:
            written = backup.writes.found()
            backup.restore()
            if written:
                error.add_note(self._mark_half_applied(before, written))
            if isinstance(target, list):
                target[:] = inputs
            raise
        for chain, output in zip(chains, outputs, strict=True):
            if output is not chain[0]:
                self._hand_over(chain[-1], layers(output)[-1])
        return result if isinstance(result, nn.Module | Sequence) else outputs

    def _refuse_half_applied(self, scan: Scan) -> None:
        if failed := next(filter(None, map(_history.half_applied, scan.modules)), None):
            keys = {id(module) for module in scan.modules if _history.half_applied(module)}
            names = [
                n or "(root)" for n, key in effects.layout(scan).modules.items() if key in keys
            ]
            raise ContractError(
                f"{self.label}: an earlier call of {failed} failed after writing into the tensors "
                f"of {listed(names)}, and that could not be undone; {_REBUILD}",
                names,
            )

    def _mark_half_applied(self, scan: Scan, written: set[int]) -> str:
        """A retry would write a second time. Returns a note for the transform's own error."""
        for module in scan.modules:
            _, parameters, buffers, _ = scan.records[id(module)]
            if any(record[1] in written for record in (*parameters, *buffers)):
                _history.mark_half_applied(module, self.label)
        old = effects.layout(scan)
        names = [n for n, record in (old.parameters | old.buffers).items() if record[1] in written]
        return f"{self.label}: its writes into {listed(names)} could not be undone; {_REBUILD}"

    def _hand_over(self, old: nn.Module, new: nn.Module) -> None:
        """A replacement stands for the original, so it takes on the original's history."""
        entries = _history.read(old)
        _history.write(new, {**entries, **_history.read(new), self.key: entries[self.key]})

    def _check(self, before: Scan, after: Scan, backup: Backup, ties: HiddenTies) -> None:
        if len(after.roots) != len(before.roots):
            raise ContractError(
                f"{self.label}: expected it to return {len(before.roots)} module(s), found "
                f"{len(after.roots)}; return one for each that it takes, or None"
            )
        untied = [] if "ties" in self.allowed else ties.broken(after)
        if not untied and before.is_same(after):
            return
        if not untied and before.is_alike(after) and not conflicts.is_held(before, backup):
            return
        old, new = effects.layout(before), effects.layout(after)
        if (
            broken := [c for c in effects.changes(old, new) if c.effect not in self.allowed]
            + untied
        ):
            needed = list(dict.fromkeys(change.effect for change in broken))
            outcome = "and was undone"
            if backup.writes.found():
                outcome = "and its writes into tensors could not be undone"
            raise ContractError(
                f"{self.label}: made changes that it does not declare, {outcome}:\n"
                + "".join(f"  {change.description}\n" for change in broken)
                + f"fix the transform, or add {needed} to allow",
                dict.fromkeys(name for change in broken for name in change.names),
            )
        conflicts.check_after(self.label, before, after, backup, old, new)
