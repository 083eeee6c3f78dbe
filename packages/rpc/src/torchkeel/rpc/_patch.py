"""Make torch's names for RPC point here, whether or not torch still has them."""

from __future__ import annotations

import enum
import importlib
import importlib.machinery
import sys
import threading
import types
import warnings
from typing import Any

import torch

from torchkeel.rpc import _api, _upstream
from torchkeel.rpc import _private_names as private
from torchkeel.rpc._core import future
from torchkeel.rpc._core.async_execution import async_execution
from torchkeel.rpc._core.peers import WorkerInfo
from torchkeel.rpc._core.rref import RRef
from torchkeel.rpc._errors import RpcError
from torchkeel.rpc._options import RpcBackendOptions, TensorPipeRpcBackendOptions
from torchkeel.rpc._training import api as autograd
from torchkeel.rpc._training.optimizer import DistributedOptimizer
from torchkeel.rpc._training.remote_module import PICKLED_ATTRIBUTES, RemoteModule

_RPC = "torch.distributed.rpc"
_NATIVE = "torch._C._distributed_rpc"
_CHILDREN = (
    *("api", "internal", "options", "backend_registry", "rref_proxy", "_utils"),
    "server_process_global_profiler",
)
_lock = threading.RLock()
_patched = False


class BackendType(enum.Enum):
    TENSORPIPE = "socket"


def patch_torch() -> None:
    """Make torch's RPC, distributed autograd, `DistributedOptimizer` and `RemoteModule` ours.

    Call it in each process, before `from torch.distributed.rpc import ...`; a module imported as
    a whole is patched in place. Modules that torch lacks are supplied. It cannot be undone, and a
    second call does nothing.

    Examples:
        >>> rpc.patch_torch()
        >>> from torch.distributed.rpc import rpc_sync
        >>> rpc_sync is rpc.rpc_sync
        True
    """
    global _patched
    with _lock:
        if not _patched:
            _patch_rpc()
            _upstream.tell_torchscript_of(RRef)
            with warnings.catch_warnings():  # torch's optimizers warn of TorchScript on import.
                warnings.simplefilter("ignore")
                _patch_training()
            torch.futures.wait_all = future.wait_all
            _patched = True


def _patch_rpc() -> None:
    functions = (_api.rpc_sync, _api.rpc_async, _api.remote, _api.shutdown, _api.get_worker_info)
    api: dict[str, Any] = {function.__name__: function for function in functions}
    api |= {"RRef": RRef, "PyRRef": RRef, "WorkerInfo": WorkerInfo}
    api |= {"get_rpc_timeout": _api.get_rpc_timeout, **private.AGENT}
    options = {"TensorPipeRpcBackendOptions": TensorPipeRpcBackendOptions}
    backends = getattr(_module(_RPC), "BackendType", BackendType)
    for name in (_RPC, *(f"{_RPC}.{child}" for child in _CHILDREN), _NATIVE):
        private.refuse_the_rest(_module(name))
    base = {"RpcBackendOptions": RpcBackendOptions, **private.RREFS}
    base["_TensorPipeRpcBackendOptionsBase"] = TensorPipeRpcBackendOptions
    in_native = ("PyRRef", "WorkerInfo", "get_rpc_timeout", *private.AGENT)
    _put(_NATIVE, **base, **{name: api[name] for name in in_native})
    _put(
        _RPC,
        **api,
        **base,
        **options,
        init_rpc=_api.init_rpc,
        is_available=lambda: True,
        BackendType=backends,
        _get_debug_info=private.debug_info,
    )
    _put(f"{_RPC}.api", **api, **private.API)
    _put(f"{_RPC}.options", **options)
    _put(f"{_RPC}.functions", async_execution=async_execution)
    private.guard_pickler(_module(f"{_RPC}.api"), _module(f"{_RPC}.internal"))
    vars(torch.nn.parallel.distributed).update(RRef=RRef, RPC_AVAILABLE=True)
    _put(
        f"{_RPC}.constants",
        DEFAULT_RPC_TIMEOUT_SEC=60.0,
        DEFAULT_INIT_METHOD="env://",
        DEFAULT_SHUTDOWN_TIMEOUT=0,
        DEFAULT_NUM_WORKER_THREADS=16,
        UNSET_RPC_TIMEOUT=-1.0,
    )
    _put(
        f"{_RPC}.backend_registry",
        BackendType=backends,
        construct_rpc_backend_options=_construct_options,
        register_backend=_refuse_torchs_registry,
    )


def _patch_training() -> None:
    passes = {"backward": autograd.backward, "get_gradients": autograd.get_gradients}
    for name in ("torch.distributed.autograd", "torch._C._distributed_autograd"):
        private.refuse_the_rest(_module(name))
        _put(name, **passes, **private.AUTOGRAD)
    _put("torch.distributed.autograd", context=autograd.context, is_available=lambda: True)
    module_names = {
        "_RemoteModule": RemoteModule,
        "_REMOTE_MODULE_PICKLED_ATTRIBUTES": PICKLED_ATTRIBUTES,
    }
    for package, home, value, others in (
        ("torch.distributed.optim", "optimizer", DistributedOptimizer, {}),
        ("torch.distributed.nn", "api.remote_module", RemoteModule, module_names),
    ):
        # torch's own would compile TorchScript against its RPC when imported.
        if f"{package}.{home}" not in sys.modules or sys.modules[f"{package}.{home}"] is None:
            vars(_supply(f"{package}.{home}"))[value.__name__] = value
        _put(package, **{value.__name__: value})
        _put(f"{package}.{home}", **{value.__name__: value}, **others)


def _put(module: str, /, **values: object) -> None:
    names = vars(_module(module))
    names.update(values)
    if "__all__" in names:
        public = [name for name in values if not name.startswith("_")]
        names["__all__"] = list(dict.fromkeys([*names["__all__"], *public]))


def _module(name: str) -> types.ModuleType:
    parent_name, _, child = name.rpartition(".")
    parent = _module(parent_name) if parent_name != "torch" else torch
    try:
        module = sys.modules.get(name) or importlib.import_module(name)
    except (ImportError, AttributeError):
        module = _supply(name)
    setattr(parent, child, module)
    return module


def _supply(name: str) -> types.ModuleType:
    module = sys.modules[name] = types.ModuleType(name, "Supplied by torchkeel.rpc.patch_torch().")
    module.__spec__ = importlib.machinery.ModuleSpec(name, None, is_package=True)
    module.__path__ = []
    return module


def _construct_options(
    backend: object, rpc_timeout: float = 60.0, init_method: str = "env://", **options: Any
) -> RpcBackendOptions:
    return TensorPipeRpcBackendOptions(rpc_timeout=rpc_timeout, init_method=init_method, **options)


def _refuse_torchs_registry(*args: object, **kwargs: object) -> None:
    raise RpcError("torch's agents cannot run here; use torchkeel.rpc.register_backend")
