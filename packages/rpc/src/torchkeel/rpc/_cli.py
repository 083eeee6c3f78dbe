"""The command `torchkeel-rpc`."""

import dataclasses
import json
import os
import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

app = typer.Typer(
    help="List and check RPC backends, and run programs written for torch's RPC.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
_COLOURS = {"passed": "green", "failed": "red", "skipped": "yellow"}


def _plain(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def _refuse(message: object) -> NoReturn:
    print(f"error: {_plain(str(message))}", file=sys.stderr)
    raise typer.Exit(2)


@app.command()
def backends(as_json: AsJson = False) -> None:
    """List the backends, and say why any is unavailable."""
    from torchkeel.rpc import _registry

    problems = {name: _registry.problem(name) for name in _registry.list_backends()}
    if as_json:
        rows = [{"name": n, "available": p is None, "reason": p} for n, p in problems.items()]
        print(json.dumps({"backends": rows}))
        return
    table = Table("Backend", "Status")
    for name, problem in problems.items():
        status = Text(_plain(f"unavailable: {problem}"), "red") if problem else Text("available")
        table.add_row(Text(_plain(name)), status)
    Console().print(table)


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
    passed = all(result.outcome != "failed" for result in results)
    if as_json:
        checks = [dataclasses.asdict(result) for result in results]
        print(json.dumps({"backend": name.lower(), "passed": passed, "checks": checks}))
    else:
        table = Table("Check", "Outcome", "Detail")
        for result in results:
            outcome = Text(result.outcome, _COLOURS[result.outcome])
            table.add_row(result.claim, outcome, Text(_plain(result.detail)))
        Console().print(table)
    raise typer.Exit(0 if passed else 1)


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    script: Annotated[str, typer.Argument(help="A Python file written for torch's RPC.")],
    args: Annotated[list[str] | None, typer.Argument(help="Its own arguments.")] = None,
) -> None:
    """Run a script, and every Python process that it starts, as if each called patch_torch()."""
    if not (Path(script).is_file() or Path(script, "__main__.py").is_file()):
        _refuse(f"{script}: expected a Python script, found no such file")
    site = str(Path(__file__).with_name("_site"))
    path = os.pathsep.join(filter(None, (site, os.environ.get("PYTHONPATH"))))
    argv = [sys.executable, "--", script, *(args or ())]
    os.execve(sys.executable, argv, {**os.environ, "PYTHONPATH": path})


def main() -> None:
    app(prog_name="torchkeel-rpc")
