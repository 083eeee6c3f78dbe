"""An unreliable network between the workers of one process."""

import heapq
import itertools
import random
import threading
import time
from collections.abc import Callable

from torchkeel.rpc._backends.inproc import Network
from torchkeel.rpc._core.clock import log

_JITTER = 0.005

_Packet = tuple[float, int, tuple[int, int], Callable[[], None]]


class FaultyNetwork(Network):
    def __init__(self, delay: float, reorder: bool, seed: int) -> None:
        self._delay = delay
        self._reorder = reorder
        self._random = random.Random(seed)
        self._changed = threading.Condition()
        self._under_way: list[_Packet] = []
        self._held: list[_Packet] = []
        self._order = itertools.count()
        self._frozen: set[int] = set()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="torchkeel-rpc-network", daemon=True)
        self._thread.start()

    def carry(self, sender: int, receiver: int, arrive: Callable[[], None]) -> None:
        with self._changed:
            jitter = self._random.random() * max(self._delay, _JITTER) if self._reorder else 0
            self._post(time.monotonic() + self._delay + jitter, (sender, receiver), arrive)

    def carry_last(self, sender: int, receiver: int, arrive: Callable[[], None]) -> None:
        with self._changed:
            times = [when for when, _, route, _ in self._under_way if route == (sender, receiver)]
            self._post(max([time.monotonic(), *times]), (sender, receiver), arrive)

    def freeze(self, key: int) -> None:
        with self._changed:
            self._frozen.add(key)

    def thaw(self, key: int) -> None:
        with self._changed:
            self._frozen.discard(key)
            while self._held:
                heapq.heappush(self._under_way, self._held.pop())
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _post(self, when: float, route: tuple[int, int], arrive: Callable[[], None]) -> None:
        heapq.heappush(self._under_way, (when, next(self._order), route, arrive))
        self._changed.notify()

    def _run(self) -> None:
        while arrive := self._next():
            try:
                arrive()
            except Exception:
                log.exception("a message could not be delivered")
            del arrive

    def _next(self) -> Callable[[], None] | None:
        with self._changed:
            while not self._closed:
                wait = self._under_way[0][0] - time.monotonic() if self._under_way else None
                if wait is None or wait > 0:
                    self._changed.wait(wait)
                elif self._frozen.intersection((packet := heapq.heappop(self._under_way))[2]):
                    self._held.append(packet)
                else:
                    return packet[3]
        return None
