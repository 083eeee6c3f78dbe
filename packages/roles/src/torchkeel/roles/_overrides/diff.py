"""What layers would change, without computing anything lazy."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torchx import specs

from torchkeel.roles._lazy import Deferred
from torchkeel.roles._overrides.draft import Draft
from torchkeel.roles._overrides.layers import Layer
from torchkeel.roles._overrides.plan import Plan, replaces
from torchkeel.roles._overrides.schema import TORCHRUN_FIELDS, with_results
from torchkeel.roles._values.convert import convert
from torchkeel.roles._values.edits import ABSENT, Edit, Op
from torchkeel.roles._values.kinds import ANY, KeyPath, dotted
from torchkeel.roles._values.secrets import HIDDEN, flag_before, hide, secrets_in


@dataclass(frozen=True, slots=True)
class Change:
    """One value that differs. `old` and `new` are plain data, with None for no value.

    A secret reads `<hidden>`, and a lazy value `<lazy NAME>`. `source` is the last layer that set
    the value: `layer 2` (counted from 1), `prod.yaml, line 3`, `defer` or `package`.
    """

    role: str
    field: str
    old: Any
    new: Any
    source: str


def diff(app: specs.AppDef, *layers: Layer) -> list[Change]:
    """List what `apply` would change, without computing any lazy value.

    A bad plain value raises as in `apply`. Secrets are hidden. They are recognized by their name
    (token, password, key and the like) or their form, so one with neither is shown.

    Examples:
        >>> from torchx import specs
        >>> app = specs.AppDef("job", [specs.Role("train", image="base", entrypoint="true")])
        >>> roles.diff(app, "train.num_replicas=4")
        [Change(role='train', field='num_replicas', old=1, new=4, source='layer 1')]
    """
    plan = Plan(app, layers)
    changes: list[Change] = []
    known: set[str] = set()
    for role, edits, after, finished in zip(
        app.roles, plan.edits, plan.drafts(), plan.check(), strict=True
    ):
        before = Draft(role, edits)
        known |= secrets_in([(d.role.env, d.get(("args",))) for d in (before, after)])
        live = [edit for edit in edits if edit not in plan.replaced]
        changes += _changes(before, after, live)
        name, least = before.role.name, before.role.min_replicas
        resizes = [edit for edit in live if edit.path == ("num_replicas",)]
        if finished and resizes and finished.min_replicas != after.role.min_replicas:
            changes.append(
                Change(name, "min_replicas", least, finished.min_replicas, resizes[-1].source)
            )
        if plan.package is not None:
            new = f"<snapshot of {plan.package.directory}>"
            changes.append(Change(name, "package", None, new, "package"))
        elif plan.snapshot is not None:
            new = f"<snapshot {plan.snapshot.digest}>"
            changes.append(Change(name, "package", None, new, "package"))
    return [_without(known, change) for change in changes]


def _without(secrets: set[str], change: Change) -> Change:
    old, new = (
        hide(value, known=secrets) if any(secret in str(value) for secret in secrets) else value
        for value in (change.old, change.new)
    )
    return Change(change.role, change.field, old, new, change.source)


def _changes(before: Draft, after: Draft, edits: list[Edit]) -> Iterator[Change]:
    by_path: dict[KeyPath, list[Edit]] = {}
    parents = {edit.path[:end] for edit in edits for end in range(len(edit.path))}
    wholes = [edit for edit in edits if edit.path in parents]
    for at, edit in enumerate(edits):
        if not any(
            replaces(later, edit)
            for later in wholes
            if later.path != edit.path and edits.index(later) > at
        ):
            # Deleting an item moves the others, so it shows as a change of the list.
            shifts = edit.op is Op.DELETE and isinstance(edit.path[-1], int)
            by_path.setdefault(edit.path[:-1] if shifts else edit.path, []).append(edit)
    for path, made in by_path.items():
        if path[0] in TORCHRUN_FIELDS and not after.has_torchrun:
            continue
        old, new, last = before.get(path), after.get(path), made[-1]
        if any(edit.lazy for edit in made):
            new = _preview(old, [edit for edit in made if edit.path == path])
        # TorchX's own request is not known here, so a deletion from it always counts.
        if last.op is Op.DELETE and path[0] in ("pod", "slurm"):
            new = ABSENT
        elif old == new:
            continue
        shown_old = _shown(before, path, old)
        shown_new = str(new) if _is_placeholder(new) else _shown(after, path, new)
        if isinstance(old, list) and isinstance(new, list) and shown_new != HIDDEN:
            # A secret stays one after it is parted from its flag.
            secrets = [item for item, shown in zip(old, shown_old, strict=True) if shown == HIDDEN]
            shown_new = [HIDDEN if item in secrets else item for item in shown_new]
        yield Change(last.role, dotted(path), shown_old, shown_new, last.source)


class _Placeholder(str):
    __slots__ = ()


def _is_placeholder(value: object) -> bool:
    return isinstance(value, _Placeholder)


def _preview(value: Any, edits: list[Edit]) -> Any:
    for edit in edits:
        new = convert(ANY, with_results(edit.value, _placeholder)) if edit.lazy else edit.value
        if edit.op is Op.APPEND:
            head = value if isinstance(value, list) else [value] if _is_placeholder(value) else []
            new = head + (new if isinstance(new, list) else [new])
        value = new
    return value


def _placeholder(lazy: Any) -> str:
    lazy = lazy.function if isinstance(lazy, Deferred) else lazy
    lazy = lazy.func if isinstance(lazy, functools.partial) else lazy
    return _Placeholder(f"<lazy {getattr(lazy, '__name__', type(lazy).__name__).strip('<>')}>")


def _shown(draft: Draft, path: KeyPath, value: Any) -> Any:
    if value is ABSENT:
        return None
    name = path[-1]
    if isinstance(name, int):
        items = draft.get(path[:-1])
        name = flag_before(items, name % len(items)) if isinstance(items, list) and items else ""
    return hide(value, name)
