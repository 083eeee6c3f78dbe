"""The record of each job, in a folder that admits its owner alone.

    ID/job.json  what was submitted, less its secrets
    ID/state     the job's last state, once it is known to have ended
    ID/logs/     the logs of a local job

A file appears whole, by a rename or a link, so readers in other terminals need no lock.
"""

import contextlib
import dataclasses
import json
import os
import secrets
import tempfile
import types
import typing
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchx.specs import AppState

from torchkeel.roles._errors import OverrideError, log
from torchkeel.roles._snapshots.store import store_path, user_path

FORMAT = 1


@dataclass(frozen=True, slots=True)
class Job:
    id: str
    created: str  # ISO 8601, in UTC
    name: str
    scheduler: str
    cfg: dict[str, Any]
    app: dict[str, Any]
    overrides: list[dict[str, Any]]
    submitted_from: str
    workspace: str | None
    digest: str | None
    snapshot: dict[str, Any] | None
    git_commit: str | None
    working_directory: str | None
    rerun_of: str | None
    cannot_rerun: str | None
    # The process that a local job lives in: its host, pid and start.
    launcher: dict[str, Any] | None
    handle: str | None
    # From `role/replica` to its log files; none where only the scheduler has them.
    logs: dict[str, list[str]]
    batch_log: str | None
    folder: Path = dataclasses.field(compare=False)
    cluster: str | None = None

    def as_json(self) -> dict[str, Any]:
        fields = (field.name for field in dataclasses.fields(self) if field.name != "folder")
        return {"format": FORMAT} | {name: getattr(self, name) for name in fields}

    def save(self) -> None:
        with _writing(self.folder), self._draft(json.dumps(self.as_json(), indent=1)) as draft:
            draft.replace(self.folder / "job.json")

    def last_state(self) -> AppState | None:
        try:
            return AppState.__members__.get((self.folder / "state").read_text(errors="replace"))
        except FileNotFoundError:
            return None

    def finish(self, state: AppState) -> AppState:
        """The first state written wins, since to its launcher a cancelled job looks failed."""
        with contextlib.suppress(OSError), self._draft(state.name) as draft:
            try:
                os.link(draft, self.folder / "state")
            except FileExistsError:
                pass
            except OSError:  # a file system without hard links
                draft.replace(self.folder / "state")
        return self.last_state() or state

    @contextlib.contextmanager
    def _draft(self, text: str) -> Iterator[Path]:
        descriptor, name = tempfile.mkstemp(dir=self.folder)
        try:
            with os.fdopen(descriptor, "w") as file:
                file.write(text)
            yield Path(name)
        finally:
            Path(name).unlink(missing_ok=True)


def records_path() -> Path:
    """Not beside a `--store`, so that every command finds every job without being told."""
    name = "TORCHKEEL_ROLES_RECORDS"
    return user_path(name, os.environ.get(name) or f"{store_path(None)}-records").absolute()


def new_folder() -> Path:
    """The folder for a new job's record. Its name is the job's id."""
    folder = records_path() / secrets.token_hex(6)
    with _writing(folder.parent):
        folder.mkdir(0o700, parents=True)
    return folder


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OverrideError(
            f"{folder}: cannot hold the job's record ({(error.strerror or str(error)).lower()}); "
            "make room, or set TORCHKEEL_ROLES_RECORDS to another place"
        ) from None


def all_jobs() -> list[Job]:
    """Newest first. A record that cannot be read is named, and hides no other."""
    jobs = []
    for folder in _folders():
        try:
            jobs.append(_load(folder))
        except OverrideError as error:
            log.warning("%s", error)
    return sorted(jobs, key=lambda job: job.created, reverse=True)


def find(name: str) -> Job:
    """The job with this id, this prefix of one, or this handle."""
    found = [folder for folder in _folders() if name and folder.name.startswith(name)]
    if "://" in name:
        found = [job.folder for job in all_jobs() if job.handle == name][:1]
    if len(found) > 1:
        ids = ", ".join(sorted(folder.name for folder in found)[:10])
        raise OverrideError(
            f"{name!r} begins the ids of {len(found)} jobs ({ids}); give more of it"
        )
    if not found:
        raise OverrideError(f"no job {name!r} in {records_path()}; `torchkeel-roles ls` lists them")
    return _load(found[0])


def _folders() -> list[Path]:
    return [file.parent for file in records_path().glob("*/job.json")]


def _load(folder: Path) -> Job:
    path = folder / "job.json"
    try:
        data = json.loads(path.read_bytes())
        if (found := data.pop("format")) != FORMAT:
            raise OverrideError(
                f"{path}: expected job record format {FORMAT}, found {found!r:.20}; "
                "upgrade torchkeel-roles"
            )
        job = Job(**data, folder=folder)
        for name, hint in typing.get_type_hints(Job).items():
            options = typing.get_args(hint) if isinstance(hint, types.UnionType) else (hint,)
            if not isinstance(
                getattr(job, name), tuple(typing.get_origin(o) or o for o in options)
            ):
                raise TypeError(f"{name} is not a {hint}")
        return job
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise OverrideError(
            f"{path}: the record cannot be read ({type(error).__name__}: {error}); "
            "delete its folder to forget the job"
        ) from None
