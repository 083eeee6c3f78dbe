"""One app on its way to a scheduler: its options, its code and its request."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchx import specs

from torchkeel.roles._errors import OverrideError, explained, log, printable, suggest
from torchkeel.roles._schedulers import pod
from torchkeel.roles._schedulers.patch import RequestPatch
from torchkeel.roles._snapshots.build import Snapshot
from torchkeel.roles._snapshots.checkout import check_out, job_folder
from torchkeel.roles._values.secrets import hide

if TYPE_CHECKING:
    from torchx.runner.api import Runner


def _check_programs(request: Any) -> None:
    """The local scheduler starts roles one by one, and leaves the first running if one fails."""
    for role, replicas in getattr(request, "role_params", {}).items():
        for replica in replicas[:1]:
            program, cwd = replica.args[0], Path(replica.cwd or ".")
            folders = [*os.get_exec_path(replica.env), *os.get_exec_path()]
            places = [cwd / folder / program for folder in (["."] if "/" in program else folders)]
            if not any(map(shutil.which, places)):
                problem = (
                    f"expected an executable program, found no {program!r} in {cwd} or on PATH"
                )
                raise OverrideError(problem, role=role, field="entrypoint")


@dataclass
class Submission:
    runner: "Runner"
    scheduler: str
    cfg: dict[str, Any]
    workspace: str | None = None
    parent_run_id: str | None = None
    folder: Path | None = None
    request: Any = None

    def options(self) -> specs.runopts:
        known = self.runner.scheduler_backends()
        if self.scheduler not in known:
            raise OverrideError(
                f"no scheduler {self.scheduler!r}; {suggest(str(self.scheduler), known)}"
            )
        with explained(f"{self.scheduler} cannot be loaded"):
            return self.runner.scheduler_run_opts(self.scheduler)

    def check(self) -> None:
        """Find a bad scheduler or option before the slow values are computed."""
        options = self.options()
        with explained(f"bad options for {self.scheduler}"):
            options.resolve(self.cfg)
        for key in self.cfg:
            if options.get(key) is None:
                remedy = suggest(key, (name for name, _ in options))
                log.warning(
                    "%s", printable(f"{self.scheduler} ignores the option {key!r}; {remedy}")
                )

    def dryrun(self, app: specs.AppDef) -> Any:
        """The request to show: no image is built, no folder made, and no secret included."""
        self._place(app)
        for role in app.roles:
            role.args, role.env, role.metadata = map(hide, (role.args, role.env, role.metadata))
            if hasattr(role, "workspace"):
                role.workspace = None
        dryrun_info = self._request(app, None)
        if self.scheduler == "kubernetes":
            pod.hide_secrets(dryrun_info.request)
        return dryrun_info

    def submit(self, app: specs.AppDef) -> specs.AppHandle:
        if self.scheduler == "slurm" and not shutil.which("sbatch"):
            raise OverrideError(
                "slurm: found no sbatch on PATH; submit from a login node, or load Slurm's module"
            )
        snapshot, workspace = self._place(app)
        dryrun_info = self._request(app, workspace)
        self.request = dryrun_info.request
        if snapshot and self.folder:
            check_out(snapshot, self.folder)
            log.info("the job runs in %s", printable(str(self.folder)))
        try:
            with explained(f"{self.scheduler} did not take the job"):
                if self.scheduler == "slurm" and self.cfg.get("job_dir"):
                    Path(self.cfg["job_dir"]).mkdir(parents=True, exist_ok=True)
                _check_programs(self.request)
                return self.runner.schedule(dryrun_info)
        except OverrideError as error:
            # After any other error of Slurm's, the job may be queued and need its folder.
            refused = isinstance(error.__cause__, subprocess.CalledProcessError | FileNotFoundError)
            if self.folder and (refused or self.scheduler != "slurm"):
                shutil.rmtree(self.folder, ignore_errors=True)
            raise

    def _request(self, app: specs.AppDef, workspace: str | None) -> Any:
        with explained(f"{self.scheduler} refused the job"):
            return self.runner.dryrun(app, self.scheduler, self.cfg, workspace, self.parent_run_id)

    def _place(self, app: specs.AppDef) -> tuple[Snapshot | None, str | None]:
        """Decide how the code reaches the job. Returns the snapshot, and TorchX's workspace."""
        job_dir = self.cfg.get("job_dir") if self.scheduler == "slurm" else None
        if job_dir:
            job_dir = self.cfg["job_dir"] = os.fspath(Path(job_dir).absolute())
        patches = [RequestPatch.of(role) for role in app.roles]
        snapshots = {patch.snapshot for patch in patches}
        if snapshots <= {None}:
            return None, self.workspace or None
        snapshot = snapshots.pop()
        if snapshots or snapshot is None:
            raise OverrideError("the roles were packaged apart; apply one package to the whole app")
        per_role = hasattr(app.roles[0], "workspace")
        if not self._builds_images():
            self.folder = job_folder(snapshot, app.name, job_dir or None)
            for patch in patches:
                patch.folder = self.folder
                if per_role:
                    vars(patch.role)["workspace"] = None
            return snapshot, None
        if len(patches) > 1 and not per_role:
            raise OverrideError(
                f"this TorchX builds a workspace into the first role's image only, and the app has "
                f"{len(patches)} roles; build the image in a lazy value instead of `package`"
            )
        for patch in patches:
            patch.snapshot = None
            if per_role:
                vars(patch.role)["workspace"] = vars(specs)["Workspace"]({str(snapshot.path): ""})
        return None, None if per_role else str(snapshot.path)

    def _builds_images(self) -> bool:
        from torchx.workspace.api import WorkspaceMixin

        if self.scheduler == "slurm":
            return self.cfg.get("workspace_type") == "docker"
        # The one private name of TorchX's that we use. Without it, `pre_proc` refuses the job.
        lookup = getattr(self.runner, "_scheduler", None)
        return lookup is not None and isinstance(lookup(self.scheduler), WorkspaceMixin)
