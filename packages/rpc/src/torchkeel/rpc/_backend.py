"""What a backend is: it moves messages and reports lost peers. All else lives in the core."""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

Message = Sequence[bytes | bytearray | memoryview]
"""One or more flat buffers of bytes, which arrive as the same buffers in the same order."""

MAX_PARTS = 1 << 20
MAX_BYTES = 1 << 36


@dataclass(frozen=True, slots=True, kw_only=True)
class Peer:
    """One life of a worker."""

    name: str
    rank: int
    incarnation: int
    """Random, 63 bits. It tells a worker from a newcomer that took its name and rank."""
    address: str
    """What its backend's `address()` returned."""


class Inbox(Protocol):
    """The core, as a backend sees it. Any thread may call these."""

    def deliver(self, message: Message) -> None:
        """Hand over a message, for good. This runs no user code and does not block.

        The message will be unpickled: deliver only what came from a holder of the key.
        """

    def serve(self, message: Message, reply: Callable[[Message], None]) -> None:
        """Run a message of `Backend.request` on this thread. Any thread may then call `reply`."""

    def exchange(self, peer: Peer, message: Message, timeout: float) -> Message:
        """Send through `Backend.send`, and wait for the reply. This is the default `request`."""

    def truncated(self, start: bytes, error: Exception) -> Message:
        """What to hand over in place of a message that there was no room for. Its call fails.

        `start` is the message's first part, or its first 64 KiB.
        """

    def call_later(self, delay: float, job: Callable[[], object]) -> None:
        """Run a job that does not block on the worker's timer thread, after `delay` seconds."""

    def heard(self, incarnation: int) -> None:
        """Say that a peer is alive, though its long message is still under way."""

    def lost(self, incarnation: int, reason: str) -> None:
        """Say that a peer is gone for good, after delivering what it did send."""


@dataclass(frozen=True, slots=True, kw_only=True)
class BackendConfig:
    """What a backend's factory is given."""

    name: str
    rank: int
    world_size: int | None
    """None in a dynamic group."""
    incarnation: int
    host: str
    """The IP address to listen on."""
    key: bytes = field(repr=False)
    """32 secret bytes that all workers share. Never send or store them."""
    inbox: Inbox
    store: Store
    """The rendezvous store, for use until `start` returns. Strangers can read and write it."""
    timeout: float
    """Seconds that starting may take."""
    options: Mapping[str, Any]
    """The user's `backend_options`."""


class Backend(abc.ABC):
    """A way to move messages between workers. Only `send` and `close` must be written.

    The core calls `address`, `add_peer` for each other worker, `start`, then `send` and `request`
    from many threads at once, and last `close`, which may also come after any failed step.
    """

    survives_lost_peer: bool = False
    """The other workers can still talk after one has died."""
    adds_peers: bool = False
    """`add_peer` works after `start`, as dynamic groups need."""
    in_process: bool = False
    """Workers are threads of one process, so no key is needed."""
    interrupt_safe: bool = False
    """An exception at any point of `send` does no harm. If not, the main thread never calls it."""
    option_names: Collection[str] = ()
    """The `backend_options` that it knows. Any other is an error."""

    def __init__(self, config: BackendConfig) -> None:
        self.config = config

    def address(self) -> str:
        """How peers reach this worker. It is signed and published, and is no secret."""
        return ""

    def add_peer(self, peer: Peer) -> None:  # noqa: B027 - optional
        """Learn of a worker. Raise if it cannot be reached."""

    def start(self) -> None:  # noqa: B027 - optional
        """Finish starting. In a fixed group, all ranks call this together."""

    @abc.abstractmethod
    def send(self, peer: Peer, message: Message) -> None:
        """Get the message to the peer's `inbox.deliver` exactly once, or report the peer lost.

        Order is free. The buffers may change once this returns, so copy what is still unsent.
        It should not wait for the peer. Raising a MemoryError fails this message alone, and any
        other error reports the peer lost.
        """

    def withdraw(self, peer: Peer, first_part: object) -> bool:
        """Forget a message whose call has timed out, if it is still unsent. Returns whether it was.

        `first_part` is the very object that began the message given to `send` or `request`.
        """
        return False

    def backlog(self, peer: Peer) -> int:
        """The bytes that are queued for a peer. While they are many, its calls are not started."""
        return 0

    def request(self, peer: Peer, message: Message, timeout: float) -> Message:
        """Send a message and return its reply. `timeout` is in seconds, and may be infinite.

        Override this to save thread hand-offs, with `inbox.serve` at the other end. Raise
        TimeoutError when time is up, and pass the late reply to `inbox.deliver`. The main thread
        calls it too, so a signal handler may raise at any point of it.
        """
        return self.config.inbox.exchange(peer, message, timeout)

    def remove_peer(self, peer: Peer) -> None:  # noqa: B027 - optional
        """Release what is held for a lost peer, and end any `send` or `request` to it."""

    @abc.abstractmethod
    def close(self) -> None:
        """Try briefly to send what is queued, then release every thread, socket and file."""
