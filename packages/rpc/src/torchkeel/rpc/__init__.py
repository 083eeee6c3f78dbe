"""torch's RPC, RRefs and distributed autograd, over a registry of backends.

Names load on first use, so that importing this package does not import torch.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torchkeel.rpc import autograd, functions, testing
    from torchkeel.rpc._api import (
        get_rpc_timeout,
        get_worker_info,
        init_rpc,
        list_workers,
        remote,
        rpc_async,
        rpc_sync,
        shutdown,
    )
    from torchkeel.rpc._backend import Backend, BackendConfig, Inbox, Message, Peer
    from torchkeel.rpc._core.peers import WorkerInfo
    from torchkeel.rpc._core.rref import RRef
    from torchkeel.rpc._errors import (
        InitError,
        PeerLostError,
        RpcError,
        RpcTimeoutError,
        UnknownBackendError,
    )
    from torchkeel.rpc._options import RpcBackendOptions, TensorPipeRpcBackendOptions
    from torchkeel.rpc._patch import patch_torch
    from torchkeel.rpc._registry import is_backend_registered, list_backends, register_backend
    from torchkeel.rpc._training.optimizer import DistributedOptimizer
    from torchkeel.rpc._training.remote_module import RemoteModule

__all__ = [
    "Backend",
    "BackendConfig",
    "DistributedOptimizer",
    "Inbox",
    "InitError",
    "Message",
    "Peer",
    "PeerLostError",
    "RRef",
    "RemoteModule",
    "RpcBackendOptions",
    "RpcError",
    "RpcTimeoutError",
    "TensorPipeRpcBackendOptions",
    "UnknownBackendError",
    "WorkerInfo",
    "autograd",
    "functions",
    "get_rpc_timeout",
    "get_worker_info",
    "init_rpc",
    "is_backend_registered",
    "list_backends",
    "list_workers",
    "patch_torch",
    "register_backend",
    "remote",
    "rpc_async",
    "rpc_sync",
    "shutdown",
    "testing",
]

# Searched in this order, so the light ones come first.
_HOMES = (
    "_errors",
    "_options",
    "_backend",
    "_registry",
    "_api",
    "_training.optimizer",
    "_training.remote_module",
    "_patch",
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        # Under `run`, importing torch imports our modules, so none may be half loaded then.
        importlib.import_module("torch")
        if name in ("autograd", "functions", "testing"):
            return importlib.import_module(f"{__name__}.{name}")
        homes = (vars(importlib.import_module(f"{__name__}.{home}")) for home in _HOMES)
        globals()[name] = next(home[name] for home in homes if name in home)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
