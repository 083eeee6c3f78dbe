"""What importing the package decides."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

DIRECTORY_VARIABLE = "TORCHKEEL_DEBUGINFO_DIR"


def is_command() -> bool:
    """Whether this process is `torchkeel-debuginfo` or `python -m torchkeel.debuginfo`."""
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":  # So it reads while Python imports the packages above the module.
        module = sys.orig_argv[-len(sys.argv)]
        return module.removeprefix("-m") == "torchkeel.debuginfo"
    return Path(program).name == "torchkeel-debuginfo"


def record_if_asked(record: Callable[[str], object]) -> None:
    if directory := os.environ.get(DIRECTORY_VARIABLE):
        record(directory)
