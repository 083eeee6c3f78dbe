"""The `pre_proc` of every role that `apply` returns.

It is an attribute of the instance, so the role stays a plain `Role` that compares, copies and
pickles as before, and any TorchX runner can submit it. `dataclasses.replace` keeps fields only, so
the role's metadata holds the patch too, where the next `apply` or `run` finds it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from torchx import specs

from torchkeel.roles._errors import OverrideError, log, printable
from torchkeel.roles._schedulers import pod, slurm
from torchkeel.roles._schedulers.workdir import Workdir
from torchkeel.roles._snapshots.build import Snapshot
from torchkeel.roles._snapshots.checkout import check_out, job_folder
from torchkeel.roles._values.edits import Edit, read
from torchkeel.roles._values.kinds import KeyPath


class _Metadata(dict[str, Any]):
    patch: "RequestPatch | None" = None


@dataclass(eq=False, repr=False)
class RequestPatch:
    role: specs.Role
    earlier: Callable[[str, Any], Any] | None = None
    slurm: dict[str, str | bool] = field(default_factory=dict)
    pod: list[Edit] = field(default_factory=list)
    typed_env: set[str] = field(default_factory=set)
    typed_args: list[str] = field(default_factory=list)
    snapshot: Snapshot | None = None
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
        if self.slurm or self.pod or self.snapshot:
            self.role.metadata = metadata = _Metadata(self.role.metadata)
            metadata.patch = self

    def pod_value(self, path: KeyPath) -> Any:
        return read(pod.preview(self.pod), path[1:])

    def __call__(self, scheduler: str, dryrun_info: Any) -> Any:
        role = self.role
        if self.earlier is None or hasattr(role, "_torchkeel_layers"):
            dryrun_info = type(role).pre_proc(role, scheduler, dryrun_info)
        else:
            dryrun_info = self.earlier(scheduler, dryrun_info)
        if self.snapshot is not None:
            self._enter(self.snapshot, scheduler, dryrun_info)
        if scheduler == "slurm":
            slurm.patch(dryrun_info.request, role, self.slurm)
        elif scheduler == "kubernetes":
            pod.patch(dryrun_info.request, role, self.pod, self.typed_env, self.typed_args)
        for name, home, values in (("slurm", "slurm", self.slurm), ("pod", "kubernetes", self.pod)):
            if values and scheduler != home:
                log.warning("%s.%s has no effect on %s", printable(role.name), name, scheduler)
        return dryrun_info

    def _enter(self, snapshot: Snapshot, scheduler: str, dryrun_info: Any) -> None:
        request = dryrun_info.request
        on_slurm = scheduler == "slurm" and not any(
            "container-image" in replica.srun_opts for replica in request.replicas.values()
        )
        if scheduler != "local" and not on_slurm:
            raise OverrideError(
                f"a job on {scheduler} cannot see the snapshot on this machine; submit it with "
                "torchkeel.roles.run, which hands it to TorchX as the workspace",
                role=self.role.name,
            )
        # The roles of one request share their folder.
        folders = vars(dryrun_info).setdefault("_torchkeel_folders", {})
        if self.folder is None and snapshot.digest not in folders:
            folder = job_folder(snapshot, self.role.name, request.job_dir if on_slurm else None)
            check_out(snapshot, folder)
            folders[snapshot.digest] = folder
        place = Workdir(self.role, snapshot._contents, self.folder or folders[snapshot.digest])
        (place.enter_on_slurm if on_slurm else place.enter_locally)(request)
