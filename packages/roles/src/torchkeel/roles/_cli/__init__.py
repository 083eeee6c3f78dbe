"""The `torchkeel-roles` command. TorchX's runner is imported only to run, so `--help` is quick."""

import contextlib
import dataclasses
import io
import re
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from torchkeel.roles._cli import jobs, launch, output
from torchkeel.roles._cli.options import Cfg, Dryrun, Files, Json, Sets, Wait, layers_of
from torchkeel.roles._errors import OverrideError
from torchkeel.roles._overrides.apply import apply
from torchkeel.roles._overrides.diff import diff
from torchkeel.roles._overrides.layers import Layer, package
from torchkeel.roles._snapshots.gc import gc
from torchkeel.roles._snapshots.store import jobs_path, store_path
from torchkeel.roles._submission import Submission

cli = typer.Typer(
    help="Override any value of a TorchX job, package its code, and run it again.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"]},
)

# Everything from the component's name on belongs to the component.
_PASS_ON = {"allow_interspersed_args": False, "ignore_unknown_options": True}
_SIZES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_SIZES |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_SPANS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}

Words = Annotated[
    list[str] | None, Argument(metavar="COMPONENT", help="With its arguments, after all options.")
]
Directory = Annotated[
    Path | None, Option("--package", metavar="DIR", help="Run from a snapshot of this directory.")
]
StoreOption = Annotated[
    Path | None, Option("--store", metavar="DIR", help="Default: $TORCHKEEL_ROLES_STORE.")
]
Scheduler = Annotated[
    str | None, Option("--scheduler", "-s", metavar="NAME", help="As for torchx run.")
]
Links = Annotated[
    list[str] | None,
    Option("--link", metavar="PATH", help="Link this folder of the package, instead of copying."),
]


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Print any text, and fail here, not at exit.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        cli(prog_name="torchkeel-roles")
    except SystemExit as end:  # typer and rich answer a closed pipe with 1, our code for a finding.
        sys.exit(141 if isinstance(end.__context__, BrokenPipeError) else end.code)
    except OSError as error:
        output.say(f"error: {error}")
        with contextlib.suppress(OSError):
            sys.stdout.close()
        sys.exit(2)


def _package(directory: Path | None, store: Path | None, links: list[str] | None) -> list[Layer]:
    if links and not directory:
        raise OverrideError("--link names a folder of a package; add --package DIR")
    return [package(directory, store=store, link=links or ())] if directory else []


def _version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("torchkeel-roles", version("torchkeel-roles"))
        raise typer.Exit


@cli.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


@cli.command("run", context_settings=_PASS_ON)
def run_command(
    words: Words = None,
    scheduler: Scheduler = None,
    cfg: Cfg = None,
    sets: Sets = None,
    files: Files = None,
    directory: Directory = None,
    links: Links = None,
    store: StoreOption = None,
    dryrun: Dryrun = False,
    wait: Wait = False,
    workspace: Annotated[
        str | None, Option("--workspace", "--buck-target", help="TorchX's, without --package.")
    ] = None,
    parent_run_id: Annotated[str | None, Option("--parent_run_id", help="For trackers.")] = None,
    stdin: Annotated[bool, Option("--stdin", help="Read torchx run's JSON arguments.")] = False,
    timeout: Annotated[float | None, Option(help="Seconds for lazy values; default 3600.")] = None,
    as_json: Json = False,
) -> None:
    """Submit a component with overrides. A local job is always waited for."""
    from torchx.schedulers import get_default_scheduler_name

    from torchkeel.roles._cli.inputs import Config, read_stdin

    with output.reporting(), launch.runner() as runner:
        if directory and workspace:
            raise OverrideError("--package and --workspace both say where the code is; keep one")
        if stdin and words:
            raise OverrideError("--stdin names the component; give none on the command line")
        config = Config()
        given = read_stdin() if stdin else {}
        defaults = config.section("cli", "run") | given
        if workspace is None:
            workspace = defaults.get("workspace", str(Path.cwd()))
        submission = Submission(
            runner,
            # argparse reads `-s=slurm`, where click keeps the sign.
            (scheduler or "").removeprefix("=")
            or defaults.get("scheduler")
            or get_default_scheduler_name(),
            given.get("scheduler_args", {}),
            workspace,
            parent_run_id or given.get("parent_run_id"),
        )
        config.fill(submission, cfg)
        submission.check()
        if "component_name" in given:
            words = [given["component_name"], *given.get("component_args_str", ())]
        app = config.app(words or [], given.get("component_args"))
        with output.progress() as report:
            layers = [*layers_of(sets, files), *_package(directory, store, links)]
            app = apply(app, *layers, timeout=timeout, progress=report)
        if dryrun or given.get("dryrun"):
            launch.show_request(submission, app, as_json=as_json)
        else:
            wait = wait or bool(given.get("wait") or given.get("log"))
            launch.submit(submission, app, wait=wait, as_json=as_json)


cli.command("ls")(jobs.ls_command)
cli.command("show")(jobs.show_command)
cli.command("logs")(jobs.logs_command)
cli.command("cancel")(jobs.cancel_command)
cli.command("rerun")(jobs.rerun_command)


@cli.command("diff", context_settings=_PASS_ON)
def diff_command(
    words: Words = None,
    scheduler: Scheduler = None,
    cfg: Cfg = None,
    sets: Sets = None,
    files: Files = None,
    directory: Directory = None,
    links: Links = None,
    store: StoreOption = None,
    as_json: Json = False,
) -> None:
    """Show what the overrides change, and hide secrets. -s and -cfg change nothing here."""
    from torchkeel.roles._cli.inputs import Config

    with output.reporting():
        app = Config().app(words or [])
        changes = diff(app, *layers_of(sets, files), *_package(directory, store, links))
    if as_json:
        output.print_json({"changes": [dataclasses.asdict(change) for change in changes]})
    elif changes:
        rows = [dataclasses.astuple(change) for change in changes]
        output.print_table(("role", "field", "old", "new", "source"), rows)
    else:
        print("nothing changes")


@cli.command("gc")
def gc_command(
    store: StoreOption = None,
    max_size: Annotated[str, Option(help="The size to shrink the store to.")] = "10GB",
    keep: Annotated[str, Option(help="Spare snapshots used this recently (s, m, h, d).")] = "7d",
    dryrun: Annotated[bool, Option("--dryrun", help="Remove nothing.")] = False,
    as_json: Json = False,
) -> None:
    """Remove the least recently used snapshots. Submitted jobs keep their code."""
    with output.reporting():
        limit = int(_amount("--max-size", max_size.lower().removesuffix("b"), _SIZES, "500MB"))
        span = _amount("--keep", keep.lower(), _SPANS, "12h")
        done = gc(store=store, max_bytes=limit, keep=span, dryrun=dryrun)
    if as_json:
        output.print_json(
            {"store": store_path(store), "dryrun": dryrun, **dataclasses.asdict(done)}
        )
    else:
        output.print_table(
            ("", "snapshots", "MB"),
            [
                ("to remove" if dryrun else "removed", len(done.removed), _mb(done.freed_bytes)),
                ("kept", len(done.kept), _mb(done.size_bytes)),
            ],
        )
    folders = jobs_path(store_path(store))
    if folders.is_dir() and any(folders.iterdir()):
        output.say(f"job folders hold your output, and are left for you to delete: {folders}")
    if done.size_bytes > limit:
        output.say(f"warning: still above {max_size}: the rest was used within --keep {keep}")


def _mb(size: int) -> str:
    return f"{size / 1e6:,.1f}"


def _amount(flag: str, text: str, units: dict[str, int], example: str) -> float:
    found = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]+)?) ?([a-z]*)", text.strip())
    if found is None or found[2] not in units:
        raise OverrideError(f"{flag}: expected an amount such as {example}, found {text!r}")
    return float(found[1]) * units[found[2]]
