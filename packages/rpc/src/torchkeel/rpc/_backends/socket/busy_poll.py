"""Polling for a dedicated connection's next message, for as long as that pays.

A core that sleeps between the calls of a training step wakes late and with cold caches, which can
double the step's time. Polling is harmful, though, if the message is far off, or if another thread
wants the core or the GIL. Each such miss doubles the number of waits that go without it, and each
hit halves it, so that one slow call in a step does not end the polling for the others.
"""

from __future__ import annotations

import resource
import select
import time

_LIMIT = 0.002
_MAX_PENALTY = 1023
_FORGIVEN = 0.5
_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)


class BusyPoll:
    """One for all of a worker's connections. Races between their threads do no harm."""

    def __init__(self) -> None:
        self._penalty = 0.0
        self._skips = 0

    def wait(self, poller: select.poll) -> bool:
        """Call this before a blocking wait. It polls for 2 ms at most, and says if input came."""
        if self._skips > 0:
            self._skips -= 1
            return False
        poll = poller.poll
        if poll(0):
            return True
        switches, end = _switches(), time.monotonic() + _LIMIT
        while not (ready := poll(0)) and time.monotonic() < end:
            pass
        if ready and _switches() == switches:
            self._penalty *= _FORGIVEN
        else:
            self._skips = int(self._penalty)
            self._penalty = min(2 * self._penalty + 1, _MAX_PENALTY)
        return bool(ready)


def _switches() -> int:
    """How often this thread has waited for the GIL, or lost its core."""
    usage = resource.getrusage(_THREAD)
    return usage.ru_nvcsw + usage.ru_nivcsw
