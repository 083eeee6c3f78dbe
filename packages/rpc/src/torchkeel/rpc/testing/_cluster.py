"""Several workers in this process, on the `inproc` backend."""

from __future__ import annotations

import contextlib
import contextvars
import copy
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self, TypeVar

from torchkeel.rpc import _api, _options
from torchkeel.rpc._core import current
from torchkeel.rpc._core.agent import Agent
from torchkeel.rpc._errors import RpcError, choices
from torchkeel.rpc._options import RpcBackendOptions
from torchkeel.rpc.testing._network import FaultyNetwork

T = TypeVar("T")


class Cluster:
    """`with Cluster(3) as cluster:` starts `worker0` to `worker2` as threads of this process.

    The block, and any thread started by hand, acts as the first worker. Values are copied between
    workers as usual, but module-level variables are shared.

    Args:
        workers: How many, or their names.
        delay: Seconds that each message takes.
        reorder: Add up to `delay`, or 5 ms, at random, so that messages overtake each other.
        seed: For those draws. Threads still race, so a run is not repeated exactly.
        dynamic: Make it a dynamic group, so that `add` works.
        options: For every worker; its `init_method` is ignored.

    Examples:
        >>> with rpc.testing.Cluster(2) as cluster:
        ...     cluster.kill("worker1")
        ...     rpc.rpc_sync("worker1", max, args=(1, 2))
        Traceback (most recent call last):
        torchkeel.rpc...PeerLostError: ...worker1...
    """

    def __init__(
        self,
        workers: int | Iterable[str] = 2,
        *,
        delay: float = 0,
        reorder: bool = False,
        seed: int = 0,
        dynamic: bool = False,
        options: RpcBackendOptions | None = None,
    ) -> None:
        numbered = isinstance(workers, int)
        self._names = [f"worker{i}" for i in range(workers)] if numbered else list(workers)  # type: ignore[arg-type]
        if not self._names or isinstance(workers, str):
            raise ValueError(f"workers: expected a count or a list of names, found {workers!r}")
        self._faults = (_options.seconds("delay", delay), reorder, seed)
        self._dynamic = dynamic
        self._options = copy.copy(_options.adopt(options, "inproc"))
        self._agents: dict[str, Agent] = {}

    def __enter__(self) -> Self:
        if current.default is not None:
            raise RpcError("RPC is already initialized in this process; call shutdown() first")
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="torchkeel-rpc-"))
            self._network = FaultyNetwork(*self._faults)
            stack.callback(self._network.close)
            self._options.init_method = f"file://{Path(folder, 'store')}"
            self._options.backend_options = {"network": self._network}
            stack.callback(self._stop)
            if self._dynamic:
                for name in self._names:
                    self.add(name)
            else:
                ranks = enumerate(self._names)
                _together([lambda r=r, n=n: self._start(n, r) for r, n in ranks])  # type: ignore[misc]
            current.default = self._agents[self._names[0]]
            stack.enter_context(self.on(self._names[0]))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        """Shuts down gracefully, unless the block raised."""
        with self._stack:
            if kind is None:
                for agent in self._agents.values():
                    self._network.thaw(agent.endpoint.me.key)
                live = [name for name, agent in self._agents.items() if not agent.endpoint.closed]
                _together([lambda name=name: self._shut_down(name) for name in live])  # type: ignore[misc]

    @contextlib.contextmanager
    def on(self, name: str) -> Iterator[None]:
        """Act as that worker inside the block."""
        token = current.bound.set(self._agent(name))
        try:
            yield
        finally:
            current.bound.reset(token)

    def kill(self, name: str) -> None:
        """End a worker without a word, like SIGKILL. What it already sent still arrives."""
        self._agent(name).close(linger=0, warn=False)

    def freeze(self, name: str) -> None:
        """Hold all messages to and from a worker. Only heartbeats and timeouts reveal that."""
        self._network.freeze(self._agent(name).endpoint.me.key)

    def thaw(self, name: str) -> None:
        """Deliver what `freeze` held. A worker that was given up meanwhile stays lost."""
        self._network.thaw(self._agent(name).endpoint.me.key)

    def add(self, name: str) -> None:
        """Start one more worker in a dynamic cluster. It may take a dead one's name."""
        if not self._dynamic:
            raise RpcError("only a dynamic cluster can grow; pass dynamic=True")
        ranks = {known: agent.endpoint.me.peer.rank for known, agent in self._agents.items()}
        contextvars.Context().run(self._start, name, ranks.get(name, len(ranks)))

    def _agent(self, name: str) -> Agent:
        if name not in self._agents:
            raise RpcError(f"the cluster has no worker {name!r}; {choices(name, self._agents)}")
        return self._agents[name]

    def _start(self, name: str, rank: int) -> None:
        size = None if self._dynamic else len(self._names)
        _api.init_rpc(name, "inproc", rank, size, self._options)
        self._agents[name] = current.agent()

    def _shut_down(self, name: str) -> None:
        with self.on(name):
            _api.shutdown(timeout=self._options.rpc_timeout and max(self._options.rpc_timeout, 60))

    def _stop(self) -> None:
        for agent in self._agents.values():
            agent.close(linger=0)
        self._agents.clear()


def _together(jobs: list[Callable[[], T]]) -> list[T]:
    with ThreadPoolExecutor(len(jobs) or 1) as pool:
        return list(pool.map(lambda job: contextvars.Context().run(job), jobs))
