"""Apps and requests that several test modules use. Nothing here needs torch or a cluster."""

import os

from torchx import specs
from torchx.components import dist
from torchx.runner import get_runner
from torchx.schedulers.kubernetes_scheduler import sanitize_for_serialization
from typer.testing import CliRunner

from torchkeel.roles._cli import cli

ddp = getattr(dist, "torchrun", dist.ddp)
DDP = f"dist.{ddp.__name__}"
NIGHTLY = hasattr(specs, "Workspace")
# The nightly's dry run would otherwise call the cluster.
KUBERNETES = {"queue": "q", **({"validate_spec": False} if NIGHTLY else {})}

AWKWARD = [
    "it's",
    'say "hi"',
    "$$",
    "$$$",
    "$(echo ran)",
    "`echo ran`",
    "$HOME ${HOME}",
    "$replica_id $app_id $local_rank",
    "0,1",
    "a=b;c",
    "two\nlines",
    "back\\slash",
    " padded ",
    "",
    ":",
    "*",
    "é世界",
]


def job(**fields):
    roles = [specs.Role("trainer", "image", **{"entrypoint": "python", **fields})]
    return specs.AppDef("job", [*roles, specs.Role("reader", "image", entrypoint="python")])


def single(entrypoint, *args, **fields):
    role = specs.Role("main", "image", entrypoint=entrypoint, args=list(args), **fields)
    return specs.AppDef("job", [role])


def request(app, scheduler, **cfg):
    with get_runner() as runner:
        return runner.dryrun(app, scheduler, cfg).request


def pods(app):
    resource = sanitize_for_serialization(request(app, "kubernetes", **KUBERNETES).resource)
    return [task["template"] for task in resource["spec"]["tasks"]]


def command(*args, code=0, **options):
    result = CliRunner().invoke(cli, list(map(str, args)), catch_exceptions=False, **options)
    assert result.exit_code == code, result.output
    return result


def write_tree(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    return root


def hide_slurm(folder, monkeypatch):
    """Stand-ins go first on PATH, since this machine's own commands would call a real cluster."""
    # TorchX's dry run asks `sinfo` for the partition's memory, and the nightly's for its version.
    scripts = dict.fromkeys(("sbatch", "srun", "squeue", "sacct", "scancel", "scontrol"), "exit 1")
    scripts["sinfo"] = '[ "$1" = --version ] && echo slurm 22.05.8'
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")


def read_tree(root):
    files = (path for path in root.rglob("*") if path.is_file() and not path.is_symlink())
    return {str(path.relative_to(root)): path.read_text() for path in files}
