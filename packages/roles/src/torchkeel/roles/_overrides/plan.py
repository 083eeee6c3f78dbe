"""All that a call's layers ask of an app, checked before anything slow starts."""

import asyncio
import copy
import functools
import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torchx import specs

from torchkeel.roles import _lazy
from torchkeel.roles._errors import Invalid, OverrideError
from torchkeel.roles._overrides.deferred import own_layers, plain_class
from torchkeel.roles._overrides.draft import Draft
from torchkeel.roles._overrides.layers import Entry, Package, entries
from torchkeel.roles._overrides.schema import (
    TORCHRUN_FIELDS,
    Schema,
    expand,
    flatten,
    lazy_parts,
    with_results,
)
from torchkeel.roles._snapshots.build import take_snapshot
from torchkeel.roles._snapshots.contents import Snapshot
from torchkeel.roles._values.edits import Edit, NothingToDelete, Op
from torchkeel.roles._values.kinds import ANY, MapOf, Record, dotted, solid


class Plan:
    def __init__(self, app: specs.AppDef, layers: Sequence[object]) -> None:
        if not isinstance(app, specs.AppDef):
            raise OverrideError(f"expected an AppDef, found {type(app).__name__}")
        self.app = app
        self.package: Package | None = None
        self.snapshot: Snapshot | None = None
        self._results: dict[Hashable, Any] = {}
        schemas = [Schema(vars(role)["name"], plain_class(role)) for role in app.roles]
        self._entries: list[Entry] = [
            {index: flatten(schemas[index], layer, source)}
            for index, role in enumerate(app.roles)
            for source, layer in own_layers(role)
        ]
        for number, layer in enumerate(layers, 1):
            if isinstance(layer, Package):
                self.package, self.snapshot = layer, None
            elif isinstance(layer, Snapshot):
                self.package, self.snapshot = None, layer
            else:
                self._entries += entries(layer, number, schemas)
        self.edits = [
            [edit for entry in self._entries for edit in entry.get(index, ())]
            for index in range(len(app.roles))
        ]
        self.replaced = {
            edit
            for edits in self.edits
            for at, edit in enumerate(edits)
            if edit.lazy and any(replaces(later, edit) for later in edits[at + 1 :])
        }

    def work(self) -> dict[Hashable, _lazy.Work]:
        """The lazy values that some role still needs."""
        users: dict[Hashable, tuple[Any, list[Edit]]] = {}
        for edit in (e for edits in self.edits for e in edits if e.lazy and e not in self.replaced):
            for part in lazy_parts(edit.value):
                users.setdefault(_lazy.identity(part), (part, []))[1].append(edit)
        work: dict[Hashable, _lazy.Work] = {
            key: _lazy.Work(
                part,
                ", ".join(dict.fromkeys(f"{edit.role}.{dotted(edit.path)}" for edit in edits)),
                edits[0].error,
                functools.partial(self._accept, key, edits),
                frozenset(edit.path for edit in edits),
            )
            for key, (part, edits) in users.items()
        }
        if self.package is not None:
            label = f"package {self.package.directory}"
            work["package"] = _lazy.Work(
                functools.partial(_snapshot, self.package),
                label,
                lambda message: OverrideError(message, source=label),
                functools.partial(setattr, self, "snapshot"),
            )
        return work

    def _accept(self, key: Hashable, edits: list[Edit], result: Any) -> None:
        self._results[key] = result
        for edit in edits:  # a wrong type fails now, not after the slowest value
            for each in self._settled(edit):
                if not each.lazy and specs.MISSING in repr(each.value):
                    raise each.error(
                        f"holds {specs.MISSING}, the placeholder of a field that is not set yet; "
                        "compute it without reading that field"
                    )
            for part in lazy_parts(edit.value):
                if isinstance(part, _lazy.Deferred) and _lazy.identity(part) == key:
                    part.remember(result)

    def _settled(self, edit: Edit) -> list[Edit]:
        """The plain edits that this one stands for; itself, while it waits for a value."""
        if not edit.lazy:
            return [edit]
        keys = (_lazy.identity(part) for part in lazy_parts(edit.value))
        if edit in self.replaced or not all(key in self._results for key in keys):
            return [edit]
        value = with_results(edit.value, lambda part: self._results[_lazy.identity(part)])
        edits = expand(replace(edit, value=value))
        if any(each.lazy for each in edits):
            discard_all([value])
            raise edit.error("expected a plain result, found a lazy value inside it")
        return edits

    def drafts(self) -> list[Draft]:
        """The roles with every edit made whose value is known."""
        settled = {edit: self._settled(edit) for edits in self.edits for edit in edits}
        drafts = [
            Draft(role, [each for edit in edits for each in settled[edit]])
            for role, edits in zip(self.app.roles, self.edits, strict=True)
        ]
        skipped: list[list[Edit]] = [[] for _ in drafts]
        for entry in self._entries:
            # Under a glob, a key to delete need not be in every role, but must be in one.
            missed: dict[object, list[OverrideError]] = {}
            for index, edits in entry.items():
                for edit in [each for given in edits for each in settled[given]]:
                    if edit.lazy:
                        skipped[index].append(edit)
                    elif error := self._make(drafts[index], edit, skipped[index]):
                        missed.setdefault(edit.path, []).append(error)
            for errors in missed.values():
                if len(errors) >= len(entry):
                    raise errors[0]
        for entry in self._entries:
            for edit in next(iter(entry.values())):
                if edit.path[0] in TORCHRUN_FIELDS and not any(
                    drafts[index].has_torchrun or self._command_is_open(skipped[index])
                    for index in entry
                ):
                    raise edit.error("expected a role that runs torchrun, such as dist.ddp's")
        for draft in drafts:
            draft.check_values()
        return drafts

    def _command_is_open(self, skipped: list[Edit]) -> bool:
        return any(e.path[0] in ("args", "entrypoint") and e not in self.replaced for e in skipped)

    def _make(self, draft: Draft, edit: Edit, skipped: list[Edit]) -> OverrideError | None:
        try:
            draft.make(edit)
        except Invalid as fault:
            # What a lazy value would have put there is not known.
            if any(edit.within(lazy) or lazy.within(edit) for lazy in skipped):
                return None
            if not isinstance(fault, NothingToDelete):
                raise edit.error(str(fault)) from None
            return edit.error(str(fault))
        return None

    def check(self) -> list[specs.Role | None]:
        """Raise what can be known already. Return the roles whose command needs no lazy value."""

        def is_open(edit: Edit) -> bool:
            shapes = edit.path[0] in ("args", "entrypoint", "num_replicas", "min_replicas")
            return shapes and edit.lazy and edit.op is Op.SET and edit not in self.replaced

        return [
            None if any(map(is_open, edits)) else draft.finish()
            for draft, edits in zip(self.drafts(), self.edits, strict=True)
        ]

    def build(self) -> specs.AppDef:
        drafts = self.drafts()
        roles = [draft.finish() for draft in drafts]
        for draft, edits in zip(drafts, self.edits, strict=True):
            draft.patch.snapshot = self.snapshot or draft.patch.snapshot
            draft.patch.overrides += draft.overrides()
            draft.patch.anchor()
            renames = [edit for edit in edits if edit.path == ("name",)]
            if renames and sum(role.name == draft.role.name for role in roles) > 1:
                raise renames[-1].error(f"two roles would be called {draft.role.name!r}")
        return copy.deepcopy(self.app, {id(self.app.roles): roles})


def replaces(later: Edit, earlier: Edit) -> bool:
    if later.op is Op.APPEND or not earlier.within(later):
        return False
    if later.op is Op.DELETE:
        return True
    if later.lazy:  # it may turn out to be a mapping, which merges
        return later.kind != ANY and not isinstance(solid(later.kind), MapOf | Record)
    return not (later.kind == ANY and isinstance(later.value, dict))


async def _snapshot(package: Package) -> Snapshot:
    stop = threading.Event()
    work = functools.partial(take_snapshot, package.directory, package.store, package.link, stop)
    try:
        return await asyncio.wrap_future(_lazy.in_thread(work))
    except OverrideError as error:
        raise _lazy.Explained(str(error).removeprefix(f"{package.directory}: ")) from error
    finally:
        stop.set()


def discard_all(layers: Sequence[object]) -> None:
    """Close the coroutines of these layers that nothing has started."""
    for value in _leaves(layers, set()):
        _lazy.discard(value)


def _leaves(root: object, seen: set[int]) -> Iterator[object]:
    stack = [root]
    while stack:
        value = stack.pop()
        if not isinstance(value, Mapping | list | tuple):
            yield value
        elif id(value) not in seen:
            seen.add(id(value))
            stack += value.values() if isinstance(value, Mapping) else value
