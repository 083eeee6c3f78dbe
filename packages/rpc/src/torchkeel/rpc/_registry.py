"""Backends by name. Plug-ins are found by entry point, and loaded only when chosen."""

import enum
import importlib.metadata
import pkgutil
import re
import threading
from collections.abc import Callable
from typing import cast

from torchkeel.rpc._backend import Backend, BackendConfig
from torchkeel.rpc._errors import InitError, UnknownBackendError, choices

Factory = Callable[[BackendConfig], Backend]

GROUP = "torchkeel.rpc.backends"
_BUILT_IN = {
    "socket": "torchkeel.rpc._backends.socket.backend:SocketBackend",
    "process_group": "torchkeel.rpc._backends.process_group:ProcessGroupBackend",
    "inproc": "torchkeel.rpc._backends.inproc:InprocBackend",
}
_ALIASES = {"tensorpipe": "socket"}
_registered: dict[str, Factory] = {}
_lock = threading.Lock()


def register_backend(name: str, factory: Factory) -> None:
    """Make `factory(config)` the backend `name` in this process. Letter case is ignored.

    Raises:
        ValueError: The name is taken or malformed.

    Examples:
        >>> class Mine(rpc.Backend):
        ...     def send(self, peer, message): ...
        ...     def close(self): ...
        >>> rpc.register_backend("mine", Mine)
        >>> rpc.is_backend_registered("mine")
        True
    """
    if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+", name, re.ASCII):
        raise ValueError(f"backend name: expected letters, digits, '_', '.' or '-', found {name!r}")
    if not callable(factory):
        raise TypeError(f"backend {name!r}: expected a callable factory, found {factory!r}")
    with _lock:
        if is_backend_registered(name):
            raise ValueError(f"backend {name!r} is already registered; choose another name")
        _registered[name.lower()] = factory


def is_backend_registered(name: str) -> bool:
    """Whether `init_rpc` knows this name. A plug-in counts even if it would fail to load.

    Examples:
        >>> rpc.is_backend_registered("socket")
        True
    """
    return canonical(name) in list_backends()


def list_backends() -> list[str]:
    """The names of all backends, sorted: built in, registered and installed.

    Examples:
        >>> rpc.list_backends()
        ['inproc', ...'process_group', ...'socket'...]
    """
    plug_ins = (point.name.lower() for point in importlib.metadata.entry_points(group=GROUP))
    return sorted({*_BUILT_IN, *_registered, *plug_ins})


def canonical(backend: object) -> str:
    """The name meant by a string, a member of torch's `BackendType`, or None."""
    if backend is None:
        return "socket"
    name = backend.name if isinstance(backend, enum.Enum) else backend
    if not isinstance(name, str):
        raise TypeError(f"backend: expected a name, found {backend!r}; see list_backends()")
    return _ALIASES.get(name.lower(), name.lower())


def load(name: str) -> Factory:
    """The factory of a canonical name. A plug-in cannot take a built-in backend's place."""
    if name in _BUILT_IN:
        try:
            return cast(Factory, pkgutil.resolve_name(_BUILT_IN[name]))
        except ImportError as error:
            raise InitError(f"backend {name!r} is unavailable: {error}") from error
    if name in _registered:
        return _registered[name]
    points = importlib.metadata.entry_points(group=GROUP)
    targets = {point.value: point for point in points if point.name.lower() == name}
    if not targets:
        raise UnknownBackendError(f"unknown backend {name!r}; {choices(name, list_backends())}")
    if len(targets) > 1:
        raise InitError(f"backend {name!r} is offered by {sorted(targets)}; uninstall all but one")
    [(target, point)] = targets.items()
    try:
        factory = point.load()
    except (Exception, SystemExit) as error:
        raise InitError(
            f"backend {name!r} failed to load from {target}: {type(error).__name__}: {error}; "
            "repair or uninstall that plug-in"
        ) from error
    if not callable(factory):
        raise InitError(f"backend {name!r}: expected a factory at {target}, found {factory!r}")
    return cast(Factory, factory)


def problem(name: str) -> str | None:
    """Why a backend cannot be loaded here, if it cannot."""
    try:
        load(name)
    except InitError as error:
        return str(error)
    return None
