"""The `torchkeel-debuginfo` command."""

import contextlib
import gc
import io
import json
import math
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from rich.console import Console
from rich.text import Text

from torchkeel.debuginfo._errors import BadInputError
from torchkeel.debuginfo._status.report import STALLED_AFTER, read
from torchkeel.debuginfo._text import printable

app = typer.Typer(
    help="Ask where every rank of a job is, and which one holds it up.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"]},
)
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, for scripts.")]
_MANY_FILES = 8192


def _complain(message: object) -> None:
    print(f"error: {printable(str(message))}", file=sys.stderr)


def _refuse(message: str) -> NoReturn:
    _complain(message)
    raise typer.Exit(2)


def _console() -> Console:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = max(console.width, 200)  # A log has no edge to wrap at.
    return console


def _progress(files: Sequence[str]) -> Iterable[str]:
    if len(files) < _MANY_FILES or not sys.stderr.isatty():
        return files
    from rich.progress import track

    return track(files, "Reading records", console=Console(stderr=True), transient=True)


def _version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("torchkeel-debuginfo", version("torchkeel-debuginfo"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


@app.command()
def status(
    paths: Annotated[
        list[Path],
        typer.Argument(metavar="PATH...", help="Folders of records, or another node's JSON."),
    ],
    as_json: Json = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Update each second, until Ctrl-C.")
    ] = False,
    stalled_after: Annotated[
        float,
        typer.Option(metavar="SECONDS", help="How long with no progress is a stall."),
    ] = STALLED_AFTER,
    attempt: Annotated[
        int | None, typer.Option(metavar="N", help="Show that attempt. The first is 0.")
    ] = None,
) -> None:
    """Show each process of a job, and name the ranks that hold it up.

    Exits with 0 for a healthy, busy or finished job, 1 for any other, and 2 for bad input.
    """
    if not 0 <= stalled_after < math.inf:
        _refuse(f"--stalled-after: expected seconds, 0 or more, found {stalled_after}")
    if watch:
        raise typer.Exit(_watch(paths, stalled_after, attempt, as_json))
    try:
        report = read(paths, stalled_after, attempt, _progress)
    except BadInputError as error:
        _refuse(str(error))
    if as_json:
        print(json.dumps(report.to_json()))
    else:
        from torchkeel.debuginfo._status.render import render

        _console().print(render(report))
    raise typer.Exit(int(report.is_finding))


def _watch(paths: Sequence[Path], stalled_after: float, attempt: int | None, as_json: bool) -> int:
    from rich.live import Live

    from torchkeel.debuginfo._status.render import render

    for path in paths:
        if path.is_fifo() or not path.exists():
            _refuse(f"{path}: --watch needs a folder or file that exists; create it first")
    console, code, last = _console(), 2, None
    live = (
        Live(console=console, auto_refresh=False) if console.is_terminal and not as_json else None
    )
    try:
        while True:
            try:
                report = read(paths, stalled_after, attempt)
                view, code = render(report), int(report.is_finding)
                news: object = (report.verdict, [s.process.id for s in report.suspects])
            except BadInputError as error:  # The job may not have started yet.
                report, view, code, news = None, Text(printable(f"waiting: {error}")), 2, None
            if live is not None:
                live.start()
                live.update(view, refresh=True)
            elif as_json and report is not None:
                print(json.dumps(report.to_json()), flush=True)
            elif [news] != last:  # In a log, only what is new.
                (Console(stderr=True) if as_json else console).print(view)
            last = [news]
            time.sleep(1)
    except KeyboardInterrupt:
        return code
    finally:
        if live is not None:
            live.stop()


@app.command()
def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder of torchkeel-run.")],
    as_json: Json = False,
) -> None:
    """Show the incidents of a job that torchkeel-run launched, and where its time went.

    Exits with 1 if the job failed, and 2 for bad input.
    """
    from torchkeel.debuginfo._run import account

    try:
        found = account.account(folder)
    except BadInputError as error:
        _refuse(str(error))
    if as_json:
        print(json.dumps(found))
    else:
        _console().print(account.render(found))
    raise typer.Exit(int(found["outcome"] == "failed"))


@app.command()
def doctor(as_json: Json = False) -> None:
    """Try each path that values must travel, on the installed torch.

    Exits with 1 if a path fails or could not be checked.
    """
    try:
        from torchkeel.debuginfo._doctor import report
    except ImportError as error:
        _refuse(f"doctor: cannot import torch ({error}); run it in the job's environment")

    with Console(stderr=True).status("Trying each path"):
        results = report.examine()
    if as_json:
        print(json.dumps(report.to_json(results)))
    else:
        _console().print(report.render(results))
    raise typer.Exit(int(report.is_finding(results)))


def main() -> None:
    # Records hold no cycles, and by default the collector would search thousands again and again.
    gc.set_threshold(500_000)
    gc.freeze()
    if isinstance(sys.stdout, io.TextIOWrapper):  # Print any text, and fail here, not at exit.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        app(prog_name="torchkeel-debuginfo")
    except SystemExit as end:  # typer and rich answer a closed pipe with 1, our code for a finding.
        sys.exit(141 if isinstance(end.__context__, BrokenPipeError) else end.code)
    except OSError as error:
        _complain(error)
        with contextlib.suppress(OSError):
            sys.stdout.close()
        sys.exit(2)
