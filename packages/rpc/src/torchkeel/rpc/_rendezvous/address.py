"""Where this worker stands: its rank, its rendezvous, and the address it listens on."""

import ipaddress
import numbers
import os
import socket
import urllib.parse
from dataclasses import dataclass

from torchkeel.rpc._errors import InitError
from torchkeel.rpc._options import RpcBackendOptions, seconds


@dataclass(frozen=True, slots=True)
class RendezvousAddress:
    url: str
    rank: int
    world_size: int | None
    """None in a dynamic group."""
    path: str | None = None
    master: tuple[str, int] | None = None
    rank_0_hosts: bool = False
    """Whether the store lives in rank 0, and not in a file or in torchrun's agent."""

    @property
    def outlives_restarts(self) -> bool:
        """Whether the store may hold the entries of workers that torchrun has since replaced."""
        if self.master is not None:
            return not self.rank_0_hosts
        # All ranks must give the same answer, so torchrun must have started them all.
        by_torchrun = "TORCHELASTIC_RESTART_COUNT" in os.environ
        return by_torchrun and os.environ.get("WORLD_SIZE") == str(self.world_size)

    @property
    def hosts_store(self) -> bool:
        return self.rank_0_hosts and self.rank == 0


def _integer(name: str, value: object) -> int:
    if isinstance(value, str) and value.strip().isdecimal():
        return int(value)
    if isinstance(value, numbers.Integral):
        return int(value)
    raise InitError(f"{name}: expected a whole number, found {value!r}")


def _variable(name: str, remedy: str) -> str:
    if value := os.environ.get(name):
        return value
    raise InitError(f"environment variable {name} is not set; launch with torchrun, or {remedy}")


def locate(url: str, rank: int, world_size: int | None) -> RendezvousAddress:
    parts = urllib.parse.urlparse(url)
    query = dict(urllib.parse.parse_qsl(parts.query))
    rank = _integer("rank", -1 if rank is None else rank)
    size: object = query.get("world_size") if world_size in (None, 0, -1) else world_size
    if size is None and (rank == -1 or world_size == -1):
        size = _variable("WORLD_SIZE", "pass rank and world_size")
    if rank == -1:
        rank = _integer("RANK", query.get("rank") or _variable("RANK", "pass rank"))
    world_size = None if size is None else _integer("world_size", size)
    if parts.scheme == "file":
        if not parts.path:
            raise InitError(f"init_method: expected file:///PATH, found {url!r}")
        return RendezvousAddress(url, rank, world_size, path=parts.path)
    if parts.scheme == "env":
        host = _variable("MASTER_ADDR", "set init_method")
        port = _integer("MASTER_PORT", _variable("MASTER_PORT", "set init_method"))
    elif parts.scheme == "tcp":
        host, _, digits = parts.netloc.rpartition(":")
        port = _integer(f"the port of {url!r}", digits)
    else:
        return RendezvousAddress(url, rank, world_size)
    if not host or not (0 if world_size == 1 else 1) <= port < 65536:
        raise InitError(f"{url}: expected a host and a port from 1 to 65535, found {host}:{port}")
    hosts = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    return RendezvousAddress(
        url, rank, world_size, master=(host.strip("[]"), port), rank_0_hosts=hosts
    )


def resolve(host: str) -> str:
    """An IP address, of version 4 if there is a choice."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InitError(f"cannot resolve the host {host!r}: {error}") from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def chosen_host(options: RpcBackendOptions) -> str | None:
    return options.host or os.environ.get("TORCHKEEL_RPC_HOST") or None


def listening_host(rendezvous: RendezvousAddress, options: RpcBackendOptions) -> str:
    if host := chosen_host(options):
        address = resolve(host)
        if ipaddress.ip_address(address).is_unspecified:
            raise InitError(f"host: expected an address that peers can dial, found {host!r}")
        return address
    if rendezvous.master is None:
        return "127.0.0.1"
    master = resolve(rendezvous.master[0])
    family = socket.AF_INET6 if ":" in master else socket.AF_INET
    # Connecting a datagram socket only looks up the route; nothing is sent.
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((master, rendezvous.master[1] or 1))
        return str(probe.getsockname()[0])


def setting(value: float | None, variable: str, default: float) -> float:
    if value is not None:
        return value
    if not (text := os.environ.get(variable)):
        return default
    try:
        return seconds(variable, float(text))
    except ValueError:
        raise InitError(f"{variable}: expected a number of seconds, found {text!r}") from None
