"""One app on its way to a scheduler: its options, its code and its request."""

import contextlib
import dataclasses
import os
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchx import specs

from torchkeel.roles._errors import OverrideError, explained, log, printable, suggest
from torchkeel.roles._jobs import codec, local, logs, processes, records
from torchkeel.roles._jobs.cluster import current_cluster
from torchkeel.roles._jobs.records import Job
from torchkeel.roles._schedulers import pod
from torchkeel.roles._schedulers.patch import RequestPatch
from torchkeel.roles._schedulers.workdir import python_path
from torchkeel.roles._snapshots.checkout import check_out, job_folder
from torchkeel.roles._snapshots.contents import Snapshot
from torchkeel.roles._snapshots.repository import commit_of
from torchkeel.roles._values.secrets import hide

if TYPE_CHECKING:
    from torchx.runner.api import Runner


def _check_programs(request: Any, app: specs.AppDef) -> None:
    """The local scheduler starts roles one by one, and leaves the first running if one fails."""
    for role in app.roles:
        replica, launcher = request.role_params[role.name][0], RequestPatch.of(role).launcher
        cwd = Path(replica.cwd or ".")
        folders = [*os.get_exec_path(replica.env), *os.get_exec_path()]
        programs = {"entrypoint": replica.args[0]} | ({"launcher": launcher} if launcher else {})
        for field, program in programs.items():
            places = [cwd / folder / program for folder in (["."] if "/" in program else folders)]
            if not any(map(shutil.which, places)):
                problem = (
                    f"expected an executable program, found no {program!r} in {cwd} or on PATH"
                )
                raise OverrideError(problem, role=role.name, field=field)


def _hide_secrets(app: specs.AppDef, known: set[str]) -> None:
    app.metadata = hide(app.metadata, known=known)
    for role in app.roles:
        patch = RequestPatch.of(role)
        for name in ("image", "entrypoint", "args", "env", "metadata"):
            setattr(role, name, hide(getattr(role, name), known=known))
        role.resource = dataclasses.replace(
            role.resource, capabilities=hide(role.resource.capabilities, known=known)
        )
        patch.slurm, patch.setup = hide([patch.slurm, patch.setup], known=known)
        patch.pod = [dataclasses.replace(e, value=hide(e.value, e.name, known)) for e in patch.pod]


@contextlib.contextmanager
def _private_files() -> Iterator[None]:
    before = os.umask(0o077)
    try:
        yield
    finally:
        os.umask(before)


@dataclass
class Submission:
    runner: "Runner"
    scheduler: str
    cfg: dict[str, Any]
    workspace: str | None = None
    parent_run_id: str | None = None
    rerun_of: Job | None = None
    folder: Path | None = None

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
        for key in self.cfg:
            if options.get(key) is None:
                raise self.no_such_option(key)
        with explained(f"bad options for {self.scheduler}"):
            options.resolve(self.cfg)

    def no_such_option(self, key: str, source: str | None = None) -> OverrideError:
        remedy = suggest(str(key), (name for name, _ in self.options()))
        return OverrideError(f"{self.scheduler} has no option {key!r}; {remedy}", source=source)

    def dryrun(self, app: specs.AppDef) -> Any:
        """The request to show: no image is built, no folder made, and no secret included."""
        self._place(app)
        known = codec.secrets_of(app)
        _hide_secrets(app, known)
        for role in app.roles:
            if hasattr(role, "workspace"):
                role.workspace = None
        dryrun_info = self._request(app, hide(self.cfg, known=known), None)
        if self.scheduler == "kubernetes":
            pod.hide_secrets(dryrun_info.request)
        for role in app.roles if self.scheduler == "local_cwd" else ():
            RequestPatch.of(role).show_ports(dryrun_info)
        return dryrun_info

    def submit(self, app: specs.AppDef) -> Job:
        """The record is written first, so that no job runs without one."""
        if self.scheduler == "slurm" and not shutil.which("sbatch"):
            raise OverrideError(
                "slurm: found no sbatch on PATH; submit from a login node, or load Slurm's module"
            )
        packaged = RequestPatch.of(app.roles[0]).snapshot if app.roles else None
        snapshot, workspace = self._place(app)
        job = self._record(app, packaged)
        try:
            return self._submit(job, app, snapshot, workspace)
        except BaseException as error:
            local.stop(job)
            # After an interrupt, a cluster may have the job, and the record tells what it is.
            if isinstance(error, OverrideError):
                shutil.rmtree(job.folder, ignore_errors=True)
            raise

    def _submit(
        self, job: Job, app: specs.AppDef, snapshot: Snapshot | None, workspace: str | None
    ) -> Job:
        cfg = dict(self.cfg)
        if job.launcher and not cfg.get("log_dir"):  # TorchX's default is deleted at the exit
            cfg["log_dir"] = str(job.folder / "logs")
        dryrun_info = self._request(app, cfg, workspace)
        request = dryrun_info.request
        if self._builds_images():  # the image holds the code, and a rerun builds none
            built = getattr(dryrun_info, "app", None) or app  # the nightly works on a copy
            for stored, role in zip(job.app["roles"], built.roles, strict=True):
                stored["image"] = hide(role.image)
        job = dataclasses.replace(job, logs=logs.places(app, request, None))
        job.save()
        if snapshot and self.folder:
            check_out(snapshot, self.folder, flush=self.scheduler == "slurm")
            log.info("the job runs in %s", printable(str(self.folder)))
        try:
            with explained(f"{self.scheduler} did not take the job"):
                handle = self._schedule(job, app, dryrun_info)
        except OverrideError as error:
            # After any other error of Slurm's, the job may be queued and need its folder.
            refused = isinstance(error.__cause__, subprocess.CalledProcessError | FileNotFoundError)
            if self.folder and (refused or self.scheduler != "slurm"):
                shutil.rmtree(self.folder, ignore_errors=True)
            raise
        job = dataclasses.replace(job, handle=handle)
        if self.scheduler == "slurm":
            stem = f"{cfg.get('job_dir') or Path.cwd()}/slurm-{specs.parse_app_handle(handle)[2]}"
            job = dataclasses.replace(
                job, logs=logs.places(app, request, stem), batch_log=f"{stem}.out"
            )
        try:
            job.save()
        except OverrideError as error:
            log.warning("%s is submitted, but %s", handle, error)
        return job

    def _schedule(self, job: Job, app: specs.AppDef, dryrun_info: Any) -> specs.AppHandle:
        if self.scheduler == "slurm" and self.cfg.get("job_dir"):
            Path(self.cfg["job_dir"]).mkdir(parents=True, exist_ok=True)
        if not job.launcher:
            return self.runner.schedule(dryrun_info)
        _check_programs(dryrun_info.request, app)
        for replicas in dryrun_info.request.role_params.values():
            for replica in replicas:
                replica.env[processes.MARK] = job.id
        watch = local.Watch(job, self.runner)
        handle = self.runner.schedule(dryrun_info)
        watch.start(handle)
        return handle

    def _record(self, app: specs.AppDef, snapshot: Snapshot | None) -> Job:
        overrides = [each for role in app.roles for each in RequestPatch.of(role).overrides]
        in_image, cwd, earlier = self._builds_images(), Path.cwd(), self.rerun_of
        digest, commit = None, None
        if snapshot:
            digest, commit = snapshot.digest, snapshot._contents.origin.git_commit
        elif earlier and in_image:
            digest, commit = earlier.digest, earlier.git_commit
        else:
            commit = commit_of(cwd)
        stored, folder = codec.without_secrets(codec.encode_app(app)), records.new_folder()
        known = codec.secrets_of(app)
        overrides = [dataclasses.replace(o, value=hide(o.value, known=known)) for o in overrides]
        return Job(
            id=folder.name,
            created=datetime.now(UTC).isoformat(timespec="microseconds"),
            name=app.name,
            scheduler=self.scheduler,
            cfg=hide(codec.plain(self.cfg), known=known),
            app=stored,
            overrides=codec.plain(overrides),
            submitted_from=str(cwd),
            workspace=None if snapshot or in_image else hide(self.workspace),
            digest=digest,
            snapshot=codec.encode_snapshot(snapshot) if snapshot and not in_image else None,
            git_commit=commit,
            working_directory=None
            if in_image
            else str(self.folder or self.cfg.get("job_dir") or cwd),
            rerun_of=earlier.id if earlier else None,
            cannot_rerun=codec.obstacle(app),
            launcher=local.this_launcher() if self.scheduler == "local_cwd" else None,
            handle=None,
            logs={},
            batch_log=None,
            folder=folder,
            cluster=current_cluster(self.scheduler),
        )

    def _request(self, app: specs.AppDef, cfg: dict[str, Any], workspace: str | None) -> Any:
        # TorchX copies a workspace into job_dir without its modes, and with its keys.
        copies = self.scheduler == "slurm" and workspace and cfg.get("job_dir")
        with (
            explained(f"{self.scheduler} refused the job"),
            _private_files() if copies else contextlib.nullcontext(),
        ):
            return self.runner.dryrun(app, self.scheduler, cfg, workspace, self.parent_run_id)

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
                if patch.python_path is None:
                    patch.python_path = python_path(snapshot._contents)
                if per_role:
                    vars(patch.role)["workspace"] = None
            return snapshot, None
        if len(patches) > 1 and not per_role:
            raise OverrideError(
                f"this TorchX builds a workspace into the first role's image only, and the app has "
                f"{len(patches)} roles; build the image in a lazy value instead of `package`"
            )
        for path, target in snapshot._contents.links.items():
            if Path(target).is_absolute():
                raise OverrideError(
                    f"{path} links to {target}, which a container cannot see; "
                    f"add '/{path}' to .torchxignore, and mount the data instead"
                )
        for patch in patches:
            patch.check_package(snapshot, on_host=False)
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
