"""The `torchkeel-rpc` command."""

import contextlib
import dataclasses
import importlib.util
import io
import json
import os
import signal
import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

app = typer.Typer(
    help="List and check RPC backends, and run programs written for torch's RPC.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"]},
)

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object, for scripts.")]
_COLOURS = {"passed": "green", "failed": "red", "skipped": "yellow"}


def _plain(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def _complain(message: object) -> None:
    print("error:", _plain(str(message)).replace("\n", r"\n"), file=sys.stderr)


def _refuse(message: object) -> NoReturn:
    _complain(message)
    raise typer.Exit(2)


def _table(*titles: str) -> Table:
    return Table(*(Column(title, overflow="fold") for title in titles))


def _show(table: Table) -> None:
    console = Console()
    (console if console.is_terminal else Console(width=10_000)).print(table)


def _version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("torchkeel-rpc", version("torchkeel-rpc"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


@app.command()
def backends(as_json: AsJson = False) -> None:
    """List the backends, and say why any is unavailable."""
    from torchkeel.rpc import _registry

    problems = {name: _registry.problem(name) for name in _registry.list_backends()}
    if as_json:
        rows = [{"name": n, "available": p is None, "reason": p} for n, p in problems.items()]
        print(json.dumps({"backends": rows}))
        return
    table = _table("backend", "status")
    for name, problem in problems.items():
        status = Text(_plain(f"unavailable: {problem}"), "red") if problem else Text("available")
        table.add_row(Text(_plain(name)), status)
    _show(table)


@app.command()
def check(
    name: Annotated[str, typer.Argument(help="The backend.")],
    option: Annotated[
        list[str] | None, typer.Option(metavar="NAME=TEXT", help="A backend option; repeatable.")
    ] = None,
    timeout: Annotated[float, typer.Option(min=1, help="Seconds for each check.")] = 120,
    as_json: AsJson = False,
) -> None:
    """Run the conformance suite on a backend. Exits 1 if a check fails."""
    from torchkeel.rpc import RpcError, testing

    if wrong := [pair for pair in option or () if "=" not in pair]:
        _refuse(f"--option: expected NAME=TEXT, found {wrong[0]!r}")
    options = dict(pair.split("=", 1) for pair in option or ())
    # The checks run in a session of their own, which only an orderly exit ends.
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with Console(stderr=True).status("starting") as status:
            results = testing.check_backend(
                name,
                backend_options=options,
                timeout=timeout,
                progress=lambda result: status.update(f"{result.outcome}: {result.claim}"),
            )
    except (RpcError, ValueError) as error:
        _refuse(error)
    finally:
        signal.signal(signal.SIGTERM, before)
    passed = all(result.outcome != "failed" for result in results)
    if as_json:
        checks = [dataclasses.asdict(result) for result in results]
        print(json.dumps({"backend": name.lower(), "passed": passed, "checks": checks}))
    else:
        table = _table("check", "outcome", "detail")
        for result in results:
            outcome = Text(result.outcome, _COLOURS[result.outcome])
            table.add_row(result.claim, outcome, Text(_plain(result.detail)))
        _show(table)
    raise typer.Exit(0 if passed else 1)


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    script: Annotated[str, typer.Argument(help="A Python file written for torch's RPC.")],
    args: Annotated[list[str] | None, typer.Argument(help="Its own arguments.")] = None,
    as_module: Annotated[
        bool, typer.Option("-m", "--module", help="SCRIPT names a module, as in `python -m`.")
    ] = False,
) -> None:
    """Run a script, and every Python process that it starts, as if each called patch_torch()."""
    if as_module:
        # Only the top package is looked for, since finding a submodule would import it here.
        top = script.partition(".")[0]
        sys.path.insert(0, "")
        if not top.isidentifier() or importlib.util.find_spec(top) is None:
            _refuse(f"{script}: expected a module, found none of that name; check PYTHONPATH")
    elif not (Path(script).is_file() or Path(script, "__main__.py").is_file()):
        _refuse(f"{script}: expected a Python script, found no such file; check the path")
    site = str(Path(__file__).with_name("_site"))
    path = os.pathsep.join(filter(None, (site, os.environ.get("PYTHONPATH"))))
    argv = [sys.executable, "-m" if as_module else "--", script, *(args or ())]
    os.execve(sys.executable, argv, {**os.environ, "PYTHONPATH": path})


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Print any text, and fail here, not at exit.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        app(prog_name="torchkeel-rpc")
    except SystemExit as end:  # typer and rich answer a closed pipe with 1, our code for a finding.
        sys.exit(141 if isinstance(end.__context__, BrokenPipeError) else end.code)
    except OSError as error:
        _complain(error)
        with contextlib.suppress(OSError):
            sys.stdout.close()
        sys.exit(2)
