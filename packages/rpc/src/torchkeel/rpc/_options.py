"""The options of `init_rpc`. Each is checked when it is set."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from torchkeel.rpc._errors import choices

Device = int | str | torch.device


def seconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name}: expected a number of seconds, found {value!r}")
    if math.isnan(value) or float(value) < 0:
        raise ValueError(f"{name}: expected 0 or more seconds, found {value!r}")
    return float(value)


def _of(*kinds: type) -> Callable[[str, Any], Any]:
    def check(name: str, value: Any) -> Any:
        if not isinstance(value, kinds):
            raise TypeError(f"{name}: expected {kinds[0].__name__}, found {type(value).__name__}")
        return value

    return check


def _optional(check: Callable[[str, Any], Any]) -> Callable[[str, Any], Any]:
    return lambda name, value: None if value is None else check(name, value)


def _threads(name: str, value: Any) -> int:
    if _of(int)(name, value) < 1:
        raise ValueError(f"{name}: expected 1 or more, found {value}")
    return int(value)


def _device(value: Device) -> torch.device:
    return torch.device("cuda", value) if isinstance(value, int) else torch.device(value)


def _device_map(pairs: Iterable[tuple[Device, Device]]) -> dict[torch.device, torch.device]:
    unique = list(dict.fromkeys((_device(ours), _device(theirs)) for ours, theirs in pairs))
    if any(len(set(side)) < len(unique) for side in zip(*unique, strict=True)):
        found = ", ".join(f"{ours} to {theirs}" for ours, theirs in unique)
        raise ValueError(f"device map: expected a 1-to-1 mapping, found {found}")
    return dict(unique)


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "rpc_timeout": seconds,
    "init_method": _of(str),
    "init_timeout": _optional(seconds),
    "heartbeat_timeout": _optional(seconds),
    "key": _optional(_of(str, bytes)),
    "host": _optional(_of(str)),
    "num_worker_threads": _threads,
    "device_maps": lambda _, maps: {to: _device_map(m.items()) for to, m in (maps or {}).items()},
    "devices": lambda _, devices: [_device(device) for device in devices or ()],
    "backend_options": lambda name, value: dict(_of(Mapping)(name, value or {})),
}


class RpcBackendOptions:
    """Settings for `init_rpc`, for any backend. A misspelt one is an error.

    Args:
        rpc_timeout: Seconds that a call may take unless it says otherwise; 0 means no limit.
        init_method: The rendezvous: `env://`, `tcp://HOST:PORT` or `file:///PATH`.
        init_timeout: Seconds to wait for the other ranks. By default
            `TORCHKEEL_RPC_INIT_TIMEOUT`, or else 600.
        heartbeat_timeout: Seconds of silence after which a peer is lost; 0 means never. By
            default `TORCHKEEL_RPC_HEARTBEAT_TIMEOUT`, or else 60.
        key: The secret that all workers share. By default `TORCHKEEL_RPC_KEY`, or else a file in
            the user's configuration folder, made on first use.
        host: The address to listen on. By default `TORCHKEEL_RPC_HOST`, or else that of the
            interface that reaches the master.
        num_worker_threads: How many asynchronous calls run at once, at each depth of nesting.
        device_maps: For each callee's name, the device on which it gets each of our devices.
        devices: Accepted for torch's sake; every device can be used without it.
        backend_options: Settings that only the chosen backend knows.

    Examples:
        >>> rpc.RpcBackendOptions(rpc_timeout=300, heartbeat_timeout=20).rpc_timeout
        300.0
    """

    def __init__(
        self,
        rpc_timeout: float = 60.0,
        init_method: str = "env://",
        *,
        init_timeout: float | None = None,
        heartbeat_timeout: float | None = None,
        key: str | bytes | None = None,
        host: str | None = None,
        num_worker_threads: int = 16,
        device_maps: Mapping[str, Mapping[Any, Device]] | None = None,
        devices: Iterable[Device] | None = None,
        backend_options: Mapping[str, Any] | None = None,
        **unknown: object,
    ) -> None:
        for name in unknown:
            raise TypeError(f"unknown option {name!r}; {choices(name, _CHECKS)}")
        self.rpc_timeout = rpc_timeout
        self.init_method = init_method
        self.init_timeout = init_timeout
        self.heartbeat_timeout = heartbeat_timeout
        self.key = key
        self.host = host
        self.num_worker_threads = num_worker_threads
        self.device_maps: dict[str, dict[torch.device, torch.device]] = device_maps  # type: ignore[assignment]
        self.devices: list[torch.device] = devices  # type: ignore[assignment]
        self.backend_options: dict[str, Any] = backend_options  # type: ignore[assignment]

    def __setattr__(self, name: str, value: object) -> None:
        if name in _CHECKS:
            value = _CHECKS[name](name, value)
        elif type(self) in (RpcBackendOptions, TensorPipeRpcBackendOptions):
            raise AttributeError(f"unknown option {name!r}; {choices(name, _CHECKS)}")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        shown = (f"{name}={value!r}" for name, value in vars(self).items() if name != "key")
        return f"{type(self).__name__}({', '.join(shown)})"

    def set_device_map(self, to: str, device_map: Mapping[Any, Device]) -> None:
        """Add to the device map for calls to the worker `to`. Results take it in reverse."""
        known = self.device_maps.get(to, {})
        self.device_maps[to] = _device_map([*known.items(), *device_map.items()])

    def set_devices(self, devices: Iterable[Device]) -> None:
        """Accepted for torch's sake; every device can be used without it."""
        self.devices = [_device(device) for device in devices]


class TensorPipeRpcBackendOptions(RpcBackendOptions):
    """`RpcBackendOptions` under torch's name. `_transports` and `_channels` have no effect."""

    def __init__(
        self, *, _transports: object = None, _channels: object = None, **options: Any
    ) -> None:
        super().__init__(**options)


def adopt(options: object, backend: object) -> RpcBackendOptions:
    """Our options for whatever `init_rpc` was given, be it one of torch's own objects."""
    if options is None:
        return RpcBackendOptions()
    if isinstance(options, RpcBackendOptions):
        custom = type(options) is not RpcBackendOptions
        if backend is None and custom and not isinstance(options, TensorPipeRpcBackendOptions):
            raise TypeError(f"Could not infer backend for options {options!r}; pass `backend`")
        return options
    if not (hasattr(options, "rpc_timeout") and hasattr(options, "init_method")):
        raise TypeError(
            "Argument rpc_backend_options must be an instance of RpcBackendOptions, "
            f"found {type(options).__name__}"
        )
    return RpcBackendOptions(**{n: getattr(options, n) for n in _CHECKS if hasattr(options, n)})
