"""The errors. All are RuntimeErrors, as callers of torch's RPC expect."""

import difflib
from collections.abc import Iterable


class RpcError(RuntimeError):
    """The base of this package's errors. What a remote function raises is not one of them."""


class InitError(RpcError):
    """`init_rpc` failed and released all that it held, so it can be called again."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank
        """The rank at fault, where one is known."""


class UnknownBackendError(InitError):
    """No backend has this name."""


class PeerLostError(RpcError):
    """A worker died, froze, was cut off or left. A call in flight may or may not have run."""

    def __init__(self, message: str, worker: str | None = None) -> None:
        super().__init__(message)
        self.worker = worker
        """The lost worker's name."""


class RpcTimeoutError(RpcError, TimeoutError):
    """A worker did not answer in time. The function is not interrupted, and may yet finish."""


class RpcMemoryError(RpcError, MemoryError):
    """A message did not fit in a worker's memory. Only its call has failed."""


def choices(wrong: str, known: Iterable[str]) -> str:
    """The end of a message about a wrong name: what would be right, and what is nearest."""
    names = sorted(known)
    if not names:
        return "there are none"
    shown = ", ".join(names[:20]) + (f" and {len(names) - 20} more" if len(names) > 20 else "")
    nearest = difflib.get_close_matches(wrong, names, n=1)
    return f"choose from {shown}" + (f" (did you mean {nearest[0]!r}?)" if nearest else "")
