"""Tell whether two processes share process ids, or a clock."""

import contextlib
import functools
import socket
from pathlib import Path


@functools.cache
def identity(namespace: str) -> str:
    """Equal for processes under one running kernel and in one namespace, `pid` or `time`.

    A host name cannot tell: containers share one, or differ in it, at will.
    """
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()
    with contextlib.suppress(OSError):
        return f"{boot} {Path('/proc/self/ns', namespace).readlink()}"
    return boot
