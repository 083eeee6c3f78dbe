"""The `torchkeel-contract` command."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from torchkeel.contract import _options
from torchkeel.contract._errors import ContractError

app = typer.Typer(
    help="Watch the first steps of a training script, and report silent mis-training.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"]},
)


def _complain(message: object) -> None:
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(message))
    print("error:", text, file=sys.stderr)


def _refuse(message: object) -> NoReturn:
    _complain(message)
    raise typer.Exit(2)


def _version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("torchkeel-contract", version("torchkeel-contract"), flush=True)
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    context: typer.Context,
    script: Annotated[str, typer.Argument(help="The training script, unchanged.")],
    args: Annotated[list[str] | None, typer.Argument(help="Its own arguments.")] = None,
    steps: Annotated[int, typer.Option(metavar="N", help="Optimizer steps to watch.")] = 6,
    json: Annotated[
        str | None, typer.Option(metavar="FILE", help="Also write the report there, as JSON.")
    ] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="CODE", help="An intended finding; repeatable.")
    ] = None,
    stop: Annotated[bool, typer.Option("--stop", help="End the job after the check.")] = False,
    module: Annotated[
        bool, typer.Option("--module", "-m", help="The script is a module's name.")
    ] = False,
) -> None:
    """Run a script, and check its first optimizer steps. Exits 1 at its end after a finding.

    Under torchrun: torchrun --nproc-per-node 8 -m torchkeel.contract run train.py
    """
    from torchkeel.contract._run import process

    if not (module or Path(script).is_file() or Path(script, "__main__.py").is_file()):
        _refuse(f"{script}: expected a Python script, found no such file; check the path")
    if json is not None and json.endswith(".py"):
        _refuse(f"--json: expected a file for the report, found the script {json}; name another")
    codes = [code for each in ignore or () for code in each.split(",")]
    try:
        options = _options.parse(steps, json, codes, "run")
    except ContractError as error:
        _refuse(error)
    if os.environ.get("RANK", "0") == "0":
        _options.remove_old_report(options.json)
    context.obj.append(functools.partial(process.run, options, stop, script, args or [], module))


def main() -> None:
    # The script runs outside typer, which would catch its errors.
    jobs: list[Callable[[], int]] = []
    try:
        app(prog_name="torchkeel-contract", obj=jobs)
    except SystemExit as end:  # typer answers a closed pipe with 1, our code for a finding.
        if not jobs:
            sys.exit(141 if isinstance(end.__context__, BrokenPipeError) else end.code)
    except OSError as error:
        _complain(error)
        with contextlib.suppress(OSError):
            sys.stdout.close()
        sys.exit(2)
    sys.exit(jobs[0]())
