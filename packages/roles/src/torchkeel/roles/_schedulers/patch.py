"""The `pre_proc` of every role that `apply` returns.

It is an attribute of the instance, so the role stays a plain `Role` that compares, copies and
pickles as before, and any TorchX runner can submit it. `dataclasses.replace` keeps fields only, so
the role's metadata holds the patch too, where the next `apply` or `run` finds it. Without that
step, the metadata makes a plain runner refuse the role.
"""

import contextlib
import itertools
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

from torchx import specs

from torchkeel.roles._errors import Invalid, OverrideError, log, printable
from torchkeel.roles._launch.command import Command
from torchkeel.roles._launch.script_files import check_size
from torchkeel.roles._schedulers import pod, ports, slurm
from torchkeel.roles._schedulers.live_code import check_frozen
from torchkeel.roles._schedulers.package_check import check_scripts
from torchkeel.roles._schedulers.visible_secrets import check_secrets
from torchkeel.roles._schedulers.workdir import Workdir, python_path
from torchkeel.roles._snapshots.checkout import check_out, job_folder
from torchkeel.roles._snapshots.contents import Snapshot
from torchkeel.roles._values.edits import Edit, read
from torchkeel.roles._values.kinds import KeyPath

_CANNOT_MOUNT = ("aws_sagemaker", "gcp_batch", "ray")


@dataclass(frozen=True, slots=True)
class Override:
    """An edit that was made, for the job's record. `value` is without its secrets."""

    role: str
    field: str
    op: str
    value: Any
    source: str


class _Metadata(dict[str, Any]):
    patch: "RequestPatch | None" = None

    def items(self) -> Any:
        # Expanding macros is the only step at which a TorchX runner calls into a replaced role.
        for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe(1)), 2):
            if frame.f_code is specs.macros.Values.apply.__code__:
                self._check_attached(frame.f_locals["role"])
        return super().items()

    def _check_attached(self, role: specs.Role) -> None:
        patch = self.patch
        has_values = patch and (patch.slurm or patch.setup or patch.pod or patch.snapshot)
        is_deferred = hasattr(role, "_torchkeel_layers")  # which has a refusal of its own
        if has_values and "pre_proc" not in vars(role) and not is_deferred:
            raise OverrideError(
                "this copy of the role would lose its slurm.* and pod.* values and its package; "
                "after dataclasses.replace, pass the app through torchkeel.roles.apply again",
                role=role.name,
            )


@dataclass(eq=False, repr=False)
class RequestPatch:
    role: specs.Role
    earlier: Callable[[str, Any], Any] | None = None
    slurm: dict[str, str | bool] = field(default_factory=dict)
    setup: list[str] = field(default_factory=list)
    pod: list[Edit] = field(default_factory=list)
    typed_env: set[str] = field(default_factory=set)
    typed_args: list[str] = field(default_factory=list)
    launcher: str = ""
    overrides: list[Override] = field(default_factory=list)
    snapshot: Snapshot | None = None
    # The submitter's import path. `run` fixes it, so that `rerun` has it from any terminal.
    python_path: list[str] | None = None
    # `run` sets this and fills it only to submit. Under another runner, a dry run makes it.
    folder: Path | None = None

    @classmethod
    def of(cls, role: specs.Role) -> Self:
        """The role's patch, which is attached if it has none."""
        found = vars(role).get("pre_proc")
        if isinstance(role.metadata, _Metadata):
            found = found or role.metadata.patch
            role.metadata = dict(role.metadata)
        if not isinstance(found, cls):
            found = cls(role, found)
        vars(role)["pre_proc"] = found
        found.role = role  # after `copy.copy`, it is still the original
        return found

    def anchor(self) -> None:
        """Let the patch outlive a `dataclasses.replace` of its role."""
        if self.slurm or self.setup or self.pod or self.launcher or self.snapshot:
            self.role.metadata = metadata = _Metadata(self.role.metadata)
            metadata.patch = self

    @property
    def command(self) -> Command:
        return Command(self.role.entrypoint, tuple(map(str, self.role.args)), self.launcher)

    def check_package(self, snapshot: Snapshot, *, on_host: bool) -> None:
        with self._blamed("args"):
            if not any(re.search(r"\b(cd|pushd|git|tar)\b", line) for line in self.setup):
                check_scripts(self.command, snapshot._contents)
            if on_host:
                check_frozen(self.command, snapshot)
        self._check_size(snapshot.path)

    def _check_size(self, folder: Path) -> None:
        if any(each.field == "num_replicas" for each in self.overrides):
            with self._blamed("num_replicas"):
                check_size(self.command, self.role, folder)

    @contextlib.contextmanager
    def _blamed(self, name: str) -> Iterator[None]:
        try:
            yield
        except Invalid as fault:
            raise OverrideError(str(fault), role=self.role.name, field=name) from None

    def pod_value(self, path: KeyPath) -> Any:
        return read(pod.preview(self.pod), path[1:])

    def __call__(self, scheduler: str, dryrun_info: Any) -> Any:
        role = self.role
        if self.earlier is None or hasattr(role, "_torchkeel_layers"):
            dryrun_info = type(role).pre_proc(role, scheduler, dryrun_info)
        else:
            dryrun_info = self.earlier(scheduler, dryrun_info)
        request = dryrun_info.request
        on_host = scheduler == "local" or (scheduler == "slurm" and not slurm.in_container(request))
        if on_host or scheduler in _CANNOT_MOUNT:
            self._check_mounts(scheduler)
        if scheduler != "kubernetes":
            check_secrets(role, scheduler, role.env)
        if on_host and self.snapshot is None:
            self._check_size(Path(getattr(request, "job_dir", None) or "."))
        if scheduler == "slurm":  # before the job folder is made, since it may refuse
            slurm.set_flags(request, role, self.slurm, {each.field for each in self.overrides})
        place = None
        if self.snapshot is not None:
            if not on_host:
                raise OverrideError(
                    f"a job on {scheduler} cannot see the snapshot on this machine; submit it with "
                    "torchkeel.roles.run, which hands it to TorchX as the workspace",
                    role=role.name,
                )
            self.check_package(self.snapshot, on_host=True)
            place = self._workdir(self.snapshot, dryrun_info)
        with self._blamed("args"):
            if scheduler == "slurm":
                self._on_slurm(request, place)
            elif scheduler == "local":
                self._locally(dryrun_info, place)
        if scheduler == "kubernetes":
            if not role.image and any(each.field == "image" for each in self.overrides):
                raise OverrideError("a pod needs an image; set one", role=role.name, field="image")
            pod.patch(request, role, self.pod, self.typed_env, self.typed_args)
            check_secrets(role, scheduler, pod.variables(request, role))
        homes = ("slurm", "slurm", self.slurm or self.setup), ("pod", "kubernetes", self.pod)
        for name, home, values in homes:
            if values and scheduler != home:
                log.warning("%s.%s has no effect on %s", printable(role.name), name, scheduler)
        return dryrun_info

    def _check_mounts(self, scheduler: str) -> None:
        for mount in self.role.mounts:
            in_place = getattr(mount, "src_path", None) == mount.dst_path
            if not in_place or getattr(mount, "read_only", False):
                raise OverrideError(
                    f"{scheduler} would drop the mount at {mount.dst_path}, since it cannot mount; "
                    f"use a path that the job can see, and add ~{self.role.name}.mounts",
                    role=self.role.name,
                    field="mounts",
                )

    def _on_slurm(self, request: Any, place: Workdir | None) -> None:
        if place is None:
            slurm.wrap_commands(request, self.role, None, self.setup)
        else:
            place.enter_on_slurm(request)
            setup = [place.redirected(line) for line in self.setup]
            slurm.wrap_commands(request, self.role, place.folder, setup)

    def _locally(self, dryrun_info: Any, place: Workdir | None) -> None:
        if place is not None:
            place.enter_locally(dryrun_info.request)
        ports.separate(dryrun_info, dryrun_info.request.role_params[self.role.name], self.launcher)

    def show_ports(self, dryrun_info: Any) -> None:
        """Let a printed role agree with its request. A stored one keeps the default port."""
        shown = SimpleNamespace(args=[self.role.entrypoint, *self.role.args], env=self.role.env)
        ports.separate(dryrun_info, [shown], self.launcher)
        self.role.args = shown.args[1:]

    def _workdir(self, snapshot: Snapshot, dryrun_info: Any) -> Workdir:
        # The roles of one request share their folder.
        folders = vars(dryrun_info).setdefault("_torchkeel_folders", {})
        if self.folder is None and snapshot.digest not in folders:
            job_dir = getattr(dryrun_info.request, "job_dir", None)
            folder = job_folder(snapshot, self.role.name, job_dir)
            check_out(snapshot, folder)
            folders[snapshot.digest] = folder
        contents = snapshot._contents
        paths = python_path(contents) if self.python_path is None else self.python_path
        return Workdir(self.role, contents, self.folder or folders[snapshot.digest], paths)
