"""The `torchkeel-state` command."""

import contextlib
import io
import sys

from torchkeel.state._cli import display
from torchkeel.state._cli.commands import app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Print any text, and fail here, not at exit.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        app(prog_name="torchkeel-state")
    except SystemExit as end:  # typer and rich answer a closed pipe with 1, our code for a finding.
        sys.exit(141 if isinstance(end.__context__, BrokenPipeError) else end.code)
    except OSError as error:
        display.complain(error)
        with contextlib.suppress(OSError):
            sys.stdout.close()
        sys.exit(2)
