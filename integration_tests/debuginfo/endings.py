"""End a main program in each way, with a record for each. Forks share the import of torch."""

import contextlib
import gc
import os
import sys
from pathlib import Path

from torchkeel.debuginfo import record, scope


def exception_under_another_hook():
    sys.excepthook = sys.__excepthook__
    with scope(step=3):
        return 1 / 0


def exit_with_a_code():
    with scope(step=3):
        sys.exit(3)


def exit_with_a_message():
    with scope(step=3):
        sys.exit("no data")


def exit_in_a_handler():
    try:
        with scope(step=3):
            return {}["batch"]
    except KeyError:
        sys.exit(1)


def raise_system_exit():
    raise SystemExit(4)


def exit_with_zero():
    sys.exit(0)


def exit_that_is_caught():
    with contextlib.suppress(SystemExit):
        sys.exit(2)


gc.freeze()  # Or each child would spend a second on collecting torch.
for ending in (
    exception_under_another_hook,
    exit_with_a_code,
    exit_with_a_message,
    exit_in_a_handler,
    raise_system_exit,
    exit_with_zero,
    exit_that_is_caught,
):
    if os.fork() == 0:
        record(Path(sys.argv[1], ending.__name__))
        ending()
        break
    os.wait()
