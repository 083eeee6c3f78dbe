"""Staying awake for a lane's next message, for as long as that pays.

A core that sleeps between the calls of a training step wakes late and with cold caches, which can
double the step's time. Polling is harmful, though, if the message is far off, or if another thread
wants the core or the GIL. Each such miss doubles the number of waits that go without it, and each
hit halves it, so that one slow call in a step does not end the polling for the others.
"""

import resource
import select
import socket
import time

_LIMIT = 0.002
_MAX_PENALTY = 1023
_FORGIVEN = 0.5
_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)


class BusyPoll:
    """One for all of a worker's lanes. Races between their threads do no harm."""

    def __init__(self) -> None:
        self._penalty = 0.0
        self._skips = 0

    def wait(self, sock: socket.socket) -> None:
        """Call this before a blocking read. It polls for 2 ms at most."""
        if self._skips > 0:
            self._skips -= 1
            return
        poller = select.poll()
        try:
            poller.register(sock, select.POLLIN)
        except ValueError:  # It has been closed, which the read will report.
            return
        if poller.poll(0):
            return
        switches, end = _switches(), time.monotonic() + _LIMIT
        while not (ready := poller.poll(0)) and time.monotonic() < end:
            pass
        if ready and _switches() == switches:
            self._penalty *= _FORGIVEN
        else:
            self._skips = int(self._penalty)
            self._penalty = min(2 * self._penalty + 1, _MAX_PENALTY)


def _switches() -> int:
    """How often this thread has waited for the GIL, or lost its core."""
    usage = resource.getrusage(_THREAD)
    return usage.ru_nvcsw + usage.ru_nivcsw
