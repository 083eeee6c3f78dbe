"""The rendezvous store, with every operation bounded in time. It holds only text."""

from __future__ import annotations

import contextlib
import datetime
import errno
import fcntl
import os
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed

from torchkeel.rpc._errors import InitError
from torchkeel.rpc._rendezvous.address import RendezvousAddress, is_loopback, resolve

T = TypeVar("T")
dist: Any = torch.distributed  # Its stores are missing from its types.

_hosted: dict[int, int] = {}
"""How many stores of this process serve each port."""
_left_at: dict[int, float] = {}


class StoreLostError(InitError):
    pass


class Store:
    """torch's clients can block for ever on a frozen server, so they run on a thread of ours."""

    def __init__(
        self, rendezvous: RendezvousAddress, deadline: float, everywhere: bool = False
    ) -> None:
        self.rendezvous = rendezvous
        self.deadline = deadline
        self.port_was_taken = False
        self.hosts = False
        self._client: Any = None
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
        self._jobs = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._stuck = False
        self._prefix = "torchkeel.rpc/"
        try:
            self._open(everywhere)
        except BaseException:
            self.close()
            raise

    @property
    def is_open(self) -> bool:
        return self._client is not None

    def is_reachable(self) -> bool:
        """Ask this first where the host may be gone: torch's client would print a stack trace."""
        try:
            if self.rendezvous.master is not None and not self.hosts:
                socket.create_connection(self.rendezvous.master, 1).close()
        except OSError:
            return False
        return True

    def get(self, key: str) -> str | None:
        key = self._prefix + key
        data = self._do(lambda: self._client.get(key) if self._client.check([key]) else None)
        return None if data is None else data.decode(errors="replace")

    def get_all(self, keys: list[str]) -> list[str]:
        """Each key must be there."""
        values = self._do(lambda: self._client.multi_get([self._prefix + key for key in keys]))
        return [value.decode(errors="replace") for value in values]

    def has(self, keys: list[str]) -> bool:
        return self._do(lambda: bool(self._client.check([self._prefix + key for key in keys])))

    def put(self, key: str, value: str) -> None:
        self._do(lambda: self._client.set(self._prefix + key, value))

    def add(self, key: str, amount: int) -> int:
        return self._do(lambda: int(self._client.add(self._prefix + key, amount)))

    def swap(self, key: str, expected: str, value: str) -> str:
        """Set it if it is as expected, where "" means absent. Returns what is there now."""
        data: bytes = self._do(
            lambda: self._client.compare_set(self._prefix + key, expected, value)
        )
        return data.decode(errors="replace")

    def rest(self) -> None:
        """End the helper thread until the next operation. The store stays open."""
        if (thread := self._thread) is not None:
            self._thread = None
            self._jobs.put(None)
            thread.join(0 if self._stuck else 5)
            self._jobs = queue.SimpleQueue()

    def close(self, is_spent: Callable[[], bool] = lambda: False) -> None:
        """A file goes if it `is_spent` and nobody else has it open."""
        path = self.rendezvous.path
        if self._client is not None and path is not None:
            with _folder_lock(path):
                spent = False
                with contextlib.suppress(StoreLostError):
                    spent = Path(path).exists() and is_spent()
                self._client = None
                if spent:
                    dist.FileStore(path, 1)  # One that expects a single user deletes as it ends.
        self.rest()
        if self._client is not None and self.rendezvous.master and not self.hosts:
            _left_at[self.rendezvous.master[1]] = time.monotonic()
        self._client = None
        if self.hosts and self.rendezvous.master:
            self.hosts = False
            _hosted[self.rendezvous.master[1]] -= 1

    def _do(self, job: Callable[[], T]) -> T:
        if self._thread is None:
            thread = threading.Thread(
                target=_work, args=(self._jobs,), name="torchkeel-rpc-store", daemon=True
            )
            try:
                thread.start()
            except RuntimeError as error:
                raise StoreLostError(f"cannot start a thread to reach {self}: {error}") from None
            self._thread = thread
        result: Future[T] = Future()
        if not self._stuck:
            self._jobs.put((job, result))
        try:
            return result.result(0 if self._stuck else max(self.deadline - time.monotonic(), 0) + 2)
        except TimeoutError:
            self._stuck = True
            raise StoreLostError(f"{self} does not answer; is its host frozen?", 0) from None
        except (RuntimeError, ValueError) as error:
            raise StoreLostError(f"{self} failed: {str(error).splitlines()[0]}") from None

    def __str__(self) -> str:
        master = self.rendezvous.master
        where = f"{master[0]}:{master[1]}" if master else self.rendezvous.url
        return f"the rendezvous store at {where}"

    def _open(self, everywhere: bool) -> None:
        rendezvous = self.rendezvous
        if rendezvous.path is not None:
            path = rendezvous.path
            # FileStore would wait minutes for a folder to appear.
            if not os.access(Path(path).parent, os.W_OK) or Path(path).is_dir():
                raise InitError(
                    f"{rendezvous.url}: expected a file in a folder that you can write to"
                )
            with _folder_lock(path):
                self._do(lambda: self._keep(dist.FileStore(path, -1)))
        elif rendezvous.master is None:
            size = rendezvous.world_size or -1
            self._do(
                lambda: self._keep(next(dist.rendezvous(rendezvous.url, rendezvous.rank, size))[0])
            )
        elif not (rendezvous.hosts_store and self._host(*rendezvous.master, everywhere)):
            self._connect(*rendezvous.master)

    def _keep(self, store: Any) -> None:
        self._client = store

    def _host(self, host: str, port: int, everywhere: bool) -> bool:
        """Listen on the master's address alone, where torch would listen on all."""
        address, descriptor = resolve(host), None
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        if not _hosted.get(port) and not (everywhere and is_loopback(address)):
            try:
                listener = socket.create_server((address, port), family=family, backlog=4096)
                port, descriptor = listener.getsockname()[1], listener.detach()
            except OSError as error:
                # In use may mean by this process's own process group, whose store we can share.
                if error.errno not in (errno.EADDRINUSE, errno.EADDRNOTAVAIL):
                    raise InitError(f"cannot listen on {address}:{port}: {error}", 0) from None
        options = {"wait_for_workers": False, "multi_tenant": True, "master_listen_fd": descriptor}
        try:
            self._do(lambda: self._tcp(address, port, is_master=True, **options))
        except StoreLostError:
            self.port_was_taken = True
            self.deadline = min(self.deadline, time.monotonic() + 1)
            return False
        assert self.rendezvous.master is not None
        self.hosts = True
        _hosted[self.rendezvous.master[1]] = _hosted.get(self.rendezvous.master[1], 0) + 1
        return True

    def _connect(self, host: str, port: int) -> None:
        # On a prompt retry, let rank 0 close its old store: torch prints a trace if it is met.
        time.sleep(max(_left_at.pop(port, 0) + 0.2 - time.monotonic(), 0))
        # torch's own retries back off for many seconds, and overrun their timeout.
        while True:
            try:
                left = max(self.deadline - time.monotonic(), 0.5)
                with socket.create_connection((host, port), min(left, 5)) as probe:
                    if probe.getsockname() != probe.getpeername():
                        address = probe.getpeername()[0]
                        break
            except OSError as error:
                if time.monotonic() > self.deadline:
                    raise InitError(
                        f"rank 0 did not arrive in time: {self} cannot be reached ({error}); "
                        "start rank 0, and check MASTER_ADDR and MASTER_PORT",
                        0,
                    ) from None
            time.sleep(0.05)
        self._do(lambda: self._tcp(address, port, is_master=False))

    def _tcp(self, address: str, port: int, **options: Any) -> None:
        timeout = datetime.timedelta(seconds=max(self.deadline - time.monotonic(), 1))
        self._client = dist.TCPStore(address, port, timeout=timeout, **options)


def _work(jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]) -> None:
    while entry := jobs.get():
        try:
            entry[1].set_result(entry[0]())
        except BaseException as error:
            entry[1].set_exception(error)


@contextlib.contextmanager
def _folder_lock(path: str) -> Iterator[None]:
    """A FileStore's last user deletes the file, and would do so under a rank that is retrying."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # Some file systems cannot lock a folder.
            folder = os.open(Path(path).parent, os.O_RDONLY)
            stack.callback(os.close, folder)
            for _ in range(200):
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    stack.callback(fcntl.flock, folder, fcntl.LOCK_UN)
                    break
                time.sleep(0.005)
        yield


class BackendStore(dist.Store):  # type: ignore[misc]
    """The store as a backend sees it while starting: its waits end when any rank has failed."""

    def __init__(self, store: Store, prefix: str, wait: Callable[[list[str]], None]) -> None:
        super().__init__()
        self._store = store
        self._space = f"{prefix}backend/"
        self._wait = wait

    def set(self, key: str, value: str | bytes) -> None:
        self._store.put(self._space + key, _text(value))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return (self._store.get(self._space + key) or "").encode("latin-1", "replace")

    def add(self, key: str, value: int) -> int:
        return self._store.add(self._space + key, value)

    def compare_set(self, key: str, expected_value: str, desired_value: str) -> bytes:
        found = self._store.swap(self._space + key, _text(expected_value), _text(desired_value))
        return found.encode("latin-1", "replace")

    def check(self, keys: list[str]) -> bool:
        return self._store.has([self._space + key for key in keys])

    def wait(self, keys: list[str], timeout: object = None) -> None:
        self._wait([self._space + key for key in keys])


def _text(value: str | bytes) -> str:
    return (value.encode() if isinstance(value, str) else bytes(value)).decode("latin-1")
