"""Make a recorded job's app again: the same code and values, and its secrets asked for anew."""

import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from torchx import specs

from torchkeel.roles._errors import Invalid, OverrideError, explained, log, printable
from torchkeel.roles._jobs import codec
from torchkeel.roles._jobs.records import Job
from torchkeel.roles._launch.scripts import scripts
from torchkeel.roles._overrides.apply import apply
from torchkeel.roles._overrides.layers import Layer
from torchkeel.roles._schedulers.patch import Override, RequestPatch
from torchkeel.roles._snapshots.build import reopen
from torchkeel.roles._snapshots.contents import Snapshot
from torchkeel.roles._snapshots.repository import Repository, top_of
from torchkeel.roles._snapshots.store import JOB_MARKER, STORE_MARKER
from torchkeel.roles._values import macros
from torchkeel.roles._values.secrets import HIDDEN, map_text

# Takes a secret's place and the variable that may hold it. None if the user cannot be asked.
Ask = Callable[[str, str], str | None]

# Within a shell script, the angle brackets of HIDDEN would be redirections.
_GAP = "TORCHKEEL-ROLES-SECRET"
_CODE = (".py", ".sh", ".so")
_CONFIG = re.compile(r"[\w./-]+\.(?:ya?ml|toml|json|json5|jsonnet|gin|ini|cfg|conf)\b")
# A file that the job writes has changed for a good reason.
_OUTPUT = re.compile(
    r"(?:>|(?<![a-z])(?:o|out|output|save|log|results?|report|dest)(?:[_-]\w+)?[= ])\s*\S+", re.I
)
_NOT_OURS = {JOB_MARKER, STORE_MARKER, "pyvenv.cfg", "torchx-sbatch.sh"}
_MAX_FILES = 100_000


@dataclass(frozen=True, slots=True)
class Rerun:
    app: specs.AppDef
    cfg: dict[str, Any]


def restore(job: Job, layers: Sequence[Layer], ask: Ask) -> Rerun:
    if job.cannot_rerun:
        raise OverrideError(f"job {job.id} cannot be run again: {job.cannot_rerun}; submit it anew")
    with explained(f"the record of job {job.id} cannot be read"):
        stored = {"app": job.app, "cfg": job.cfg}
        stored = map_text(stored, lambda text, _: text.replace(HIDDEN, _GAP))
        app = codec.decode_app(stored["app"])
        snapshot = _snapshot(job)
        earlier = [Override(**override) for override in job.overrides]
    if snapshot is None and job.working_directory:
        _check_unchanged(job, app)
    app = apply(app, *layers)
    later = [override for role in app.roles for override in RequestPatch.of(role).overrides]
    data = codec.encode_app(app)
    cfg = _Secrets(job, ask).fill(data, stored["cfg"])
    app = codec.decode_app(data)
    RequestPatch.of(app.roles[0]).overrides = earlier + later
    return Rerun(apply(app, snapshot) if snapshot else app, cfg)


def _snapshot(job: Job) -> Snapshot | None:
    if job.snapshot is None or job.digest is None:
        return None
    store, origin = Path(job.snapshot["store"]), codec.decode_origin(job.snapshot, job.git_commit)
    snapshot = reopen(store, job.digest, origin)
    if snapshot is None:
        remedy = "submit it anew"
        if job.working_directory and Path(job.working_directory, JOB_MARKER).exists():
            remedy = f"its job folder has a copy: run with --package {job.working_directory}"
        elif job.git_commit:
            remedy = f"it was made on the git commit {job.git_commit}"
        raise OverrideError(
            f"the code of job {job.id} is gone: snapshot {job.digest[:12]} was removed from "
            f"{store}, or changed; {remedy}"
        )
    return snapshot


def _check_unchanged(job: Job, app: specs.AppDef) -> None:
    """A job without a package ran the live files, so it can be repeated only while they last."""
    folder = Path(job.submitted_from)
    if job.workspace and job.cfg.get("job_dir"):  # TorchX copies that one
        folder /= job.workspace
    then = datetime.fromisoformat(job.created).timestamp()
    commands = [RequestPatch.of(role).command for role in app.roles]
    text = " ".join(command.script for command in commands)
    started = [script for command in commands for script in scripts(command)]
    named = [script.name for script in started if not script.is_module]
    named += _config_files(folder, text, app)
    runs_code = started or re.search(r"python|\.(py|sh)\b", text)
    try:
        code = _code_in(folder) if runs_code else ()
        for path in itertools.chain((folder / name for name in named), code):
            if path.exists() and path.stat().st_ctime > then:
                raise Invalid(f"{path} has changed since")
        for script in started:
            if not (script.is_module or "$" in script.name or (folder / script.name).exists()):
                raise Invalid(f"{folder / script.name} is gone")
    except Invalid as problem:
        raise OverrideError(
            f"the code of job {job.id} is gone: it ran without --package, and {problem}; "
            "submit it anew with `torchkeel-roles run` or `roles.run`, and package it so that it "
            "can be rerun after an edit"
        ) from None
    note = f"job {job.id} was not packaged, so it runs the live files of {folder}"
    log.warning("%s", printable(note))


def _config_files(folder: Path, command: str, app: specs.AppDef) -> list[str]:
    """Those that the job names, and those that git tracks: Hydra finds its own by itself."""
    variables = (f"{name}={value}" for role in app.roles for name, value in role.env.items())
    text = " ".join([command, *variables])
    top = top_of(folder)
    tracked = Repository(top, folder).tracked if top else None
    outputs = {name for output in _OUTPUT.findall(text) for name in _CONFIG.findall(output)}
    visible = (name for name in tracked or () if "/." not in f"/{name}")
    return sorted({*_CONFIG.findall(text), *filter(_CONFIG.fullmatch, visible)} - outputs)


def _code_in(root: Path) -> Iterator[Path]:
    seen = 0
    for folder, folders, names in os.walk(root):
        if (seen := seen + len(names)) > _MAX_FILES:
            raise Invalid(f"{root} has too many files to tell whether its code has changed")
        if folder != str(root) and not _NOT_OURS.isdisjoint(names):
            folders.clear()
            continue
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield from (Path(folder, name) for name in names if name.endswith(_CODE))


class _Secrets:
    """Fills the gaps that no `--set` has filled."""

    def __init__(self, job: Job, ask: Ask) -> None:
        self._job, self._ask = job, ask
        self._numbers = itertools.count(1)
        self._answers: dict[str, str | None] = {}
        self._missing: list[str] = []

    def fill(self, app: dict[str, Any], cfg: dict[str, Any]) -> dict[str, Any]:
        """Fills the app in place, and returns the scheduler's options."""
        for role in app["roles"]:
            for name, value in role["env"].items():
                if _GAP in value:
                    place = f"{role['name']}.env.{name}"
                    role["env"][name] = self._variable(place, name, value)
            for holder in (role["request"], role):
                for field in holder:
                    holder[field] = self._within(f"{role['name']}.{field}", holder[field])
        app["metadata"] = self._within("metadata", app["metadata"])
        filled: dict[str, Any] = self._within("-cfg", cfg)
        if self._missing:
            raise OverrideError(
                f"job {self._job.id} needs its secrets again, since they are not stored: "
                f"{', '.join(self._missing)}; export each, use --set, or rerun on a terminal"
            )
        return filled

    def _variable(self, place: str, name: str, stored: str) -> str:
        """The whole value, which must agree with what is stored of it, such as a URL's host."""
        value = macros.for_torchx(self._value(place, name))
        pattern = ".*".join(map(re.escape, stored.split(_GAP)))
        if value and not re.fullmatch(pattern, value, re.DOTALL):
            raise OverrideError(
                f"{place}: expected the whole of {stored.replace(_GAP, HIDDEN)}, found a value "
                "that differs beyond its secret; give that, or change it with --set"
            )
        return value

    def _within(self, place: str, value: Any) -> Any:
        def change(text: str, name: str) -> str:
            def secret(gap: re.Match[str]) -> str:
                label = re.split("[ ',?&]", text[: gap.start()].rstrip(" '\"="))[-1] or name
                is_variable = re.fullmatch(r"[A-Z][A-Z0-9_]*", label)
                variable = label if is_variable else f"TORCHKEEL_ROLES_SECRET_{next(self._numbers)}"
                found = self._value(f"{place} ({label})", variable)
                if " " in text and not re.fullmatch(r"[\w@%+=:,./-]*", found):
                    raise OverrideError(
                        f"{place}: the secret for {label} would need quoting inside its command; "
                        "give the whole value with --set"
                    )
                return macros.for_torchx(found) if place.endswith((".args", ".metadata")) else found

            return re.sub(_GAP, secret, text)

        return map_text(value, change) if _GAP in str(value) else value

    def _value(self, place: str, variable: str) -> str:
        if variable not in self._answers:
            self._answers[variable] = self._ask(place, variable)
        if (value := self._answers[variable]) is None:
            self._missing.append(f"{place} as ${variable}")
        return value or ""
