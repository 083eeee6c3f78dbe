"""What a worker publishes about itself. Strangers can write to the store, so it is signed."""

from __future__ import annotations

import dataclasses
import hmac
import json
import os
import socket
from dataclasses import dataclass
from pathlib import Path

from torchkeel.rpc._backend import Peer
from torchkeel.rpc._errors import InitError
from torchkeel.rpc._rendezvous import key as keys
from torchkeel.rpc._rendezvous.address import is_loopback


@dataclass(frozen=True, slots=True)
class WorkerRecord:
    name: str
    rank: int
    incarnation: int
    address: str
    world_size: int | None
    backend: str
    version: int
    host: str
    """Where it listens."""
    machine: str
    processes: str
    """Names the space in which `pid` has meaning."""
    pid: int

    @property
    def peer(self) -> Peer:
        return Peer(
            name=self.name, rank=self.rank, incarnation=self.incarnation, address=self.address
        )

    def __str__(self) -> str:
        return f"rank {self.rank!r} ({self.name!r})"

    def signed(self, key: bytes) -> str:
        text = json.dumps(dataclasses.asdict(self))
        return f"{keys.sign(key, text)} {text}"

    def is_dead(self) -> bool:
        """True only if its process is on this host and has certainly ended."""
        if not self.processes or self.processes != process_space():
            return False
        try:
            return Path(f"/proc/{self.pid:d}/stat").read_text().rpartition(") ")[2][:1] in "ZX"
        except (FileNotFoundError, ProcessLookupError):
            return True
        except OSError:
            return False


def machine() -> str:
    """The same for two workers that share a loopback interface."""
    return _namespace("net") or socket.gethostname()


def process_space() -> str:
    return _namespace("pid") and f"{_namespace('pid')} {os.geteuid()}"


def _namespace(kind: str) -> str:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path(f'/proc/self/ns/{kind}').readlink()}"
    except OSError:
        return ""


def read(text: str) -> WorkerRecord:
    """Parse without trusting."""
    try:
        fields = json.loads(text.partition(" ")[2])
        record = WorkerRecord(
            **{field.name: fields[field.name] for field in dataclasses.fields(WorkerRecord)}
        )
        if isinstance(record.rank, int) and isinstance(record.pid, int):
            return record
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise InitError(
        f"the rendezvous store holds {text[:40]!r} where a worker's record belongs; "
        "use a port or file that only this job writes to"
    )


def accept(text: str, mine: WorkerRecord, key: bytes) -> WorkerRecord:
    """Another worker's record, if the two can work together."""
    record = read(text)
    signature, _, body = text.partition(" ")
    for what, ours, theirs in (
        ("protocol versions", mine.version, record.version),
        ("backends", mine.backend, record.backend),
        ("world sizes", mine.world_size, record.world_size),
    ):
        if ours != theirs:
            raise InitError(
                f"the {what} differ: {mine} has {ours!r}, and {record} has {theirs!r}; "
                "use the same on all ranks"
            )
    if not hmac.compare_digest(signature.encode(), keys.sign(key, body).encode()):
        raise InitError(
            f"the keys differ between {mine} and {record}; set {keys.VARIABLE} to the same "
            "secret on every host, or copy one host's key file to the others"
        )
    for one, other in ((record, mine), (mine, record)):
        if one.machine != other.machine and is_loopback(one.host):
            raise InitError(
                f"{one} listens on {one.host}, which {other} on another host cannot reach; "
                "give the master's real address, or set TORCHKEEL_RPC_HOST on each host"
            )
    return record
