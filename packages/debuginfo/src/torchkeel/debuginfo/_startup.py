"""What importing the package decides, and the variables that it decides by."""

import os
import sys
from pathlib import Path

DIRECTORY_VARIABLE = "TORCHKEEL_DEBUGINFO_DIR"
PARENT_VARIABLE = "TORCHKEEL_DEBUGINFO_PARENT"
"""Tells a child which record is its parent's, and that an inherited RANK is not its own."""
LAUNCH_VARIABLE = "TORCHKEEL_DEBUGINFO_LAUNCH"
"""`AGENT-ATTEMPT`, set by `torchkeel-run`. The names of that attempt's records begin with it."""


def is_command() -> bool:
    """Whether this process is one of the package's own commands."""
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":  # So it reads while Python imports the packages above the module.
        module = sys.orig_argv[-len(sys.argv)].removeprefix("-m")
        return module in ("torchkeel.debuginfo", "torchkeel.debuginfo._run")
    return Path(program).name in ("torchkeel-debuginfo", "torchkeel-run")


def launch() -> str:
    """Empty unless this process descends from a worker of `torchkeel-run`."""
    return os.environ.get(LAUNCH_VARIABLE, "")
