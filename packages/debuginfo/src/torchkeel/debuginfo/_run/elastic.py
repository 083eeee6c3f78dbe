"""The private names of torch's elastic agent and rendezvous, other than those that we override."""

import contextlib
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch._C._distributed_c10d import PrefixStore, TCPStore
from torch.distributed.elastic.rendezvous import RendezvousError, dynamic_rendezvous
from torch.distributed.launcher import api


@contextlib.contextmanager
def agent_made_by(make: Callable[..., object]) -> Iterator[None]:
    """`launch_agent` names its class, and takes no other."""
    module: Any = api
    stock, module.LocalElasticAgent = module.LocalElasticAgent, make
    try:
        yield
    finally:
        module.LocalElasticAgent = stock


def exit_codes(context: Any) -> dict[int, int | None]:
    """By local rank. torch's own poll would stop the other workers before it tells of a failure."""
    if hasattr(context, "subprocess_handlers"):
        return {rank: handler.proc.poll() for rank, handler in context.subprocess_handlers.items()}
    return {rank: process.exitcode for rank, process in enumerate(context._pc.processes)}


def is_dynamic(handler: Any) -> bool:
    return isinstance(handler, dynamic_rendezvous.DynamicRendezvousHandler)


def forget_the_workers_store(handler: Any) -> None:
    """The dynamic rendezvous then makes a new one, on the round's first node."""
    if is_dynamic(handler):
        handler._bootstrap_store_info = handler._shared_tcp_store_server = None


def empty_the_workers_store(handler: Any, store: Any) -> None:
    """The static rendezvous has one store, on a port that a firewall may have been opened for."""
    if handler.get_backend() == "static":
        for key in store.underlying_store.list_keys():
            if not key.startswith(f"{handler.get_run_id()}/"):  # The agents' own.
                store.underlying_store.delete_key(key)


def hosts(store: Any) -> bool:
    """Whether this process serves the store. torch does not say, so look for its socket."""
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    for entry in Path("/dev/fd").iterdir() if isinstance(store, TCPStore) else ():
        with contextlib.suppress(OSError), socket.socket(fileno=_copy_of_a_socket(entry)) as own:
            listens = own.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
            if listens and own.getsockname()[1:2] == (store.port,):
                return True
    return False


def _copy_of_a_socket(entry: Path) -> int:
    if not entry.is_socket():
        raise OSError
    return socket.dup(int(entry.name))


def can_shrink(handler: Any, nodes: int) -> bool:
    return is_dynamic(handler) and nodes > handler.settings.min_nodes


def leave(handler: Any) -> None:
    """Leave the rendezvous alone. On its way out, torch would close it for all nodes."""
    handler.shutdown = lambda: True
    handler._stop_heartbeats()
    with handler._heartbeat_lock:
        handler._op_executor.run(dynamic_rendezvous._RendezvousExitOp(), time.monotonic() + 60)


def wait_for_the_end(handler: Any) -> None:
    """Until the other nodes have closed the rendezvous, or none has come for its join timeout."""
    seen, patience = time.monotonic(), handler.settings.timeout.join.total_seconds()
    with contextlib.suppress(RendezvousError):
        while not handler.is_closed() and time.monotonic() < seen + patience:
            if handler._state_holder.state.last_heartbeats:
                seen = time.monotonic()
            time.sleep(1)
    time.sleep(3)  # The first to finish closes it, and the others are about to.
