"""Which process exits with the finding, and when.

A launcher kills every rank as soon as one exits with 1, even a rank that is still saving. So each
rank notes its end in the store.

- Under torchrun on one node, the last rank to end exits with 1, and nobody waits.
- On several nodes, the first rank of each waits for all, and exits with 1. A node that succeeded
  would wait five minutes in torchrun's exit barrier for one that failed.
- Where the store lives in rank 0, that rank waits for the others.
"""

import contextlib
import os
import time
from pathlib import Path

from torchkeel.contract._agree.store_exchange import wait_for
from torchkeel.contract._options import say
from torchkeel.contract._watch.exchange import Peers, this_host

# A process group's own timeout, past which a rank that waits for this one has failed anyway.
_LONGEST_SAVE = 1800.0
# For a rank to get from its note to its exit, which flushes the files that it left open.
_TEARDOWN = 15.0
_REMOTE_TEARDOWN = 3.0


def is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    with contextlib.suppress(OSError):  # A zombie waits only for its parent, which may be us.
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] != b"Z"
    return True


def wait_for_exit(pid: int, seconds: float) -> None:
    wait_for(lambda: not is_alive(pid), time.monotonic() + seconds)


def note_end(peers: Peers, finding: bool) -> None:
    with contextlib.suppress(RuntimeError):  # Rank 0 has left with the store, and needs no note.
        peers.put(f"ended/{peers.rank}", finding)


def carries_finding(
    peers: Peers, finding: bool, processes: dict[int, tuple[str, int]], stopping: bool
) -> bool:
    """Note this rank's end. Returns True, after the others have ended, if it is to exit with 1."""
    note_end(peers, finding)
    node = range(peers.size)
    if peers.on_launcher:
        first = peers.rank - int(os.environ.get("LOCAL_RANK", peers.rank))
        node = range(first, first + int(os.environ.get("LOCAL_WORLD_SIZE", peers.size)))
    try:
        if peers.on_launcher and len(node) == peers.size:
            if not (peers.all_have("ended") and _is_first_to_claim(peers)):
                return False
        elif finding and peers.rank == node[0]:
            _wait_for_the_others(peers, processes)
        else:
            return False
        if peers.on_launcher or not stopping:
            _wait_for_teardown(list(peers.get([f"ended/{r}" for r in node]).values()), peers.size)
    except RuntimeError:  # The store has gone with the first node.
        return finding
    return True


def _wait_for_the_others(peers: Peers, processes: dict[int, tuple[str, int]]) -> None:
    running = list(range(peers.size))

    def has_ended(rank: int) -> bool:
        host, pid = processes.get(rank, ("", 0))
        return (host == this_host() and not is_alive(pid)) or bool(peers.get([f"ended/{rank}"]))

    def all_ended() -> bool:
        while running and has_ended(running[-1]):
            running.pop()
        return not running

    if not wait_for(all_ended, time.monotonic() + _LONGEST_SAVE):
        say(f"rank {running[-1]} has not ended in {_LONGEST_SAVE:g} s; exiting without it")


def _is_first_to_claim(peers: Peers) -> bool:
    """Two ranks can both find that all have ended, and must not wait for each other."""
    ended = list(peers.get(peers.keys("ended")).values())
    host, pid, _ = ended[0]
    return any(found for _, _, found in ended) and peers.store.add(f"exit/{host}/{pid}", 1) == 1


def _wait_for_teardown(ended: list[tuple[str, int, bool]], size: int) -> None:
    pids = [pid for host, pid, _ in ended if host == this_host()]
    if len(pids) < size:
        time.sleep(_REMOTE_TEARDOWN)
    others = set(pids) - {os.getpid()}
    wait_for(lambda: not any(map(is_alive, others)), time.monotonic() + _TEARDOWN)


def is_sibling(process: tuple[str, int] | None, root: int) -> bool:
    """Whether it is another child on this host. As rank 0, such a one waits for no note."""
    return process is not None and process[0] == this_host() and process[1] != root
