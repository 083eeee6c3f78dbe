"""Kill the workers when their agent has gone, even by SIGKILL. This runs as a script of its own.

Each line of its input lists the workers' process groups. At the end of the input it kills those of
the last line, and whatever else carries the mark in its environment. `spare` ends it quietly.
"""

import contextlib
import os
import signal
import sys
from pathlib import Path


def main(mark: bytes) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    groups: list[str] = []
    for line in sys.stdin:
        groups = line.split()
        if groups == ["spare"]:
            return
    for group in groups:
        with contextlib.suppress(OSError):
            os.killpg(int(group), signal.SIGKILL)
    for _ in range(3):  # One may fork while we look.
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if mark in (process / "environ").read_bytes():
                    os.kill(int(process.name), signal.SIGKILL)


if __name__ == "__main__":
    main(os.fsencode(sys.argv[1]))
