"""torch's private names under `patch_torch()`: each works, or raises an error that says so.

Those that wait for calls or report the state of RPC work, since libraries use them. The rest would
drive torch's own agent, which does not run, and so must not be left to do nothing in silence.
"""

from __future__ import annotations

import contextlib
import inspect
import time
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch

from torchkeel.rpc import _api
from torchkeel.rpc._core import current, future, pickling
from torchkeel.rpc._core.async_execution import async_execution
from torchkeel.rpc._core.peers import WorkerInfo
from torchkeel.rpc._errors import RpcError
from torchkeel.rpc._options import RpcBackendOptions, seconds
from torchkeel.rpc._training.context import Context, active
from torchkeel.rpc._training.contexts import contexts

_HARMLESS = {
    *("_require_initialized", "_to_worker_info", "_rref_typeof_on_owner", "_rref_typeof_on_user"),
    *("AllGatherStates", "BackendType", "BackendValue", "backend_registered", "_to_device"),
    *("_InternalRPCPickler", "serialize", "deserialize", "PythonUDF", "RemoteException"),
    *("RPCExecMode", "_run_function", "_handle_exception", "_build_rpc_profiling_key"),
}
"""They need no agent, or reach ours through the names that we replace."""
_TORCHS = (
    *("torch.distributed.rpc", "torch._C._distributed_rpc"),
    *("torch.distributed.autograd", "torch._C._distributed_autograd"),
)

_CUSTOM_PICKLER = (
    "torchkeel.rpc cannot use a custom pickler; it sends lambdas and closures itself, and "
    "copyreg.pickle or a __reduce__ method changes how a class travels"
)


def refuse_the_rest(module: types.ModuleType) -> None:
    """Replace all that torch's RPC defines here. What works is put back afterwards."""
    for name, value in list(vars(module).items()):
        is_code = inspect.isclass(value) or inspect.isroutine(value)
        is_torchs = is_code and str(value.__module__).startswith(_TORCHS)
        if is_torchs and name not in _HARMLESS:
            setattr(module, name, _refusal(f"{module.__name__}.{name}", inspect.isclass(value)))


def _refusal(name: str, is_class: bool = False) -> Any:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise RpcError(
            f"{name} belongs to torch's own RPC agent or its profiler, which torchkeel.rpc "
            "replaces, so it is not supported; use the public functions"
        )

    class Refusing(type):
        __call__ = refuse

        def __getattr__(cls, attribute: str) -> Any:
            if attribute.startswith("__"):
                raise AttributeError(attribute)
            return refuse

    return Refusing(name.rpartition(".")[2], (), {}) if is_class else refuse


class Agent:
    """What `_get_current_rpc_agent()` gives."""

    get_worker_info: Callable[..., WorkerInfo] = staticmethod(_api.get_worker_info)
    get_worker_infos: Callable[..., list[WorkerInfo]] = staticmethod(_api.list_workers)
    _update_group_membership = _refusal("TensorPipeAgent._update_group_membership")
    store = property(_refusal("TensorPipeAgent.store"))

    def __init__(self, *args: object, **kwargs: object) -> None:
        if args or kwargs:
            _refusal("TensorPipeAgent")()
        self._agent = current.agent()

    @property
    def is_static_group(self) -> bool:
        return not self._agent.dynamic

    def _get_backend_options(self) -> RpcBackendOptions:
        return self._agent.endpoint.options

    def _get_device_map(self, to: object) -> dict[torch.device, torch.device]:
        return dict(self._agent.endpoint.peers.find(to).devices or {})

    def get_debug_info(self) -> dict[str, str]:
        agent = self._agent
        incoming, threads = agent.callee.incoming.copy(), agent.endpoint.threads
        counts = {
            "agent.thread_pool_size": agent.endpoint.options.num_worker_threads,
            "agent.num_idle_threads": threads.count_idle(),
            "agent.client_active_calls": len(agent.caller.open),
            "agent.server_active_calls": len(incoming),
            "agent.server_active_async_calls": sum(not call.is_running for call in incoming),
        }
        return {name: str(count) for name, count in counts.items()}

    get_metrics = get_debug_info

    def sync(self) -> None:
        """Wait for the calls that this worker has made so far. Each has its own timeout."""
        caller = self._agent.caller
        begun = caller.open.copy()
        while not begun.isdisjoint(caller.open):
            time.sleep(0.002)

    def join(self, shutdown: bool = False, timeout: float = 0) -> None:
        self.sync()
        if self.is_static_group:
            _wait_all_workers(timeout)

    def shutdown(self) -> None:
        _api.shutdown(graceful=False)


def _set_rpc_timeout(timeout: float) -> None:
    current.agent().endpoint.rpc_timeout = seconds("timeout", timeout)


def _worker_names() -> set[str]:
    agent = current.find()
    named = () if agent is None else list(agent.endpoint.peers.named)
    return {name for name in named if isinstance(name, str)}


def _all_gather(
    obj: object, worker_names: Iterable[str] | None = None, timeout: float = -1
) -> dict[str, Any]:
    agent = current.agent()
    me = agent.endpoint.me.peer.name
    everyone = {worker.name for worker in _api.list_workers()} if agent.dynamic else _worker_names()
    names = tuple(sorted(set(worker_names or everyone)))
    if me not in names:
        raise RpcError(f"worker_names: expected {me!r}, which is calling, among {list(names)}")
    args = (names, next(agent.barriers.turns[names]), me, obj)
    # As in torch, the default timeout does not limit how long the others may take to arrive.
    return _api.rpc_sync(names[0], _arrive, args, timeout=0 if timeout == -1 else timeout)  # type: ignore[no-any-return]


@async_execution
def _arrive(names: tuple[str, ...], turn: int, name: str, value: object) -> Any:
    return current.agent().barriers.arrive(names, turn, name, value)


def _barrier(worker_names: Iterable[str] | None = None) -> None:
    _all_gather(None, worker_names)


def _wait_all_workers(timeout: float = 0) -> None:
    _all_gather(None, None, timeout)


@contextlib.contextmanager
def _wait_all() -> Iterator[None]:
    """Wait, at the end of the block, for the asynchronous calls that this thread made in it."""
    outer, futures = vars(future.collecting).copy(), []  # type: ignore[var-annotated]
    future.collecting.future_list = futures
    try:
        yield
    finally:
        vars(future.collecting).clear()
        vars(future.collecting).update(outer)
        future.wait_all(futures)


def _rref_debug_info() -> dict[str, str]:
    agent = current.agent()
    values = agent.refcounts.values()
    holds = (n for owned in values for (_, _, to), n in owned.sums.copy().items() if not to)
    counts = {
        "num_owner_rrefs": len(values),
        "num_pending_futures": sum(not owned.ready for owned in values),
        "num_pending_users": agent.caller.count_unconfirmed_rrefs(),
        "num_forks": sum(n > 0 for n in holds),
    }
    return {name: str(count) for name, count in counts.items()}


def _autograd_debug_info() -> dict[str, str]:
    alive = [context for context in contexts().table.copy().values() if not context.closed]
    passes = sum(len(context.parts) for context in alive)
    return {"num_current_backward_passes": str(passes), "num_autograd_contexts": str(len(alive))}


def debug_info() -> dict[str, str]:
    return _rref_debug_info() | Agent().get_debug_info() | _autograd_debug_info()


class AutogradContext:
    _recv_functions = _refusal("DistAutogradContext._recv_functions")
    _send_functions = _refusal("DistAutogradContext._send_functions")

    def __init__(self, context: Context) -> None:
        self._context = context

    def _context_id(self) -> int:
        return self._context.id

    def _known_worker_ids(self) -> set[int]:
        return {callee.peer.rank for callee in self._context.callees.copy()}


def _current_context() -> AutogradContext:
    if (context := active.get()) is None or context.closed:
        raise RpcError("Current thread doesn't have a valid autograd context; enter one first")
    return AutogradContext(context)


def _check_context(context_id: int) -> None:
    contexts().get(context_id)


def guard_pickler(api: types.ModuleType, internal: types.ModuleType) -> None:
    """Reducers that are registered with torch's pickler count. Another pickler is refused."""
    default = getattr(internal, "_internal_rpc_pickler", None)
    if default is not None:
        for kind, reducer in default._class_reducer_dict.items():
            if not kind.__module__.startswith(("torch.distributed.nn", "torch.jit")):
                pickling.reducers.setdefault(kind, reducer)
        default._register_reducer = pickling.reducers.setdefault

    @contextlib.contextmanager
    def use_rpc_pickler(pickler: object) -> Iterator[None]:
        if pickler is not default:
            raise RpcError(_CUSTOM_PICKLER)
        yield

    class Guarded(types.ModuleType):
        def __setattr__(self, name: str, value: object) -> None:
            is_pickler = name.endswith("pickler") and name != "_use_rpc_pickler"
            if is_pickler and value is not getattr(self, name, None):
                raise RpcError(_CUSTOM_PICKLER)
            super().__setattr__(name, value)

    class Api(Guarded):
        _ALL_WORKER_NAMES = property(lambda _: _worker_names())

    vars(api)["_use_rpc_pickler"] = use_rpc_pickler
    api.__class__, internal.__class__ = Api, Guarded
    if default is not None:
        vars(internal)["_get_current_rpc_agent"] = Agent


AGENT: dict[str, Any] = {
    "RpcAgent": Agent,
    "TensorPipeAgent": Agent,
    "_get_current_rpc_agent": Agent,
    "_is_current_rpc_agent_set": lambda: current.find() is not None,
    "_set_rpc_timeout": _set_rpc_timeout,
}
RREFS: dict[str, Any] = {"_rref_context_get_debug_info": _rref_debug_info}
API: dict[str, Any] = {
    "_all_gather": _all_gather,
    "_barrier": _barrier,
    "_thread_local_var": future.collecting,
    "_wait_all": _wait_all,
    "_wait_all_workers": _wait_all_workers,
}
AUTOGRAD: dict[str, Any] = {
    "DistAutogradContext": AutogradContext,
    "_current_context": _current_context,
    "_get_debug_info": _autograd_debug_info,
    "_is_valid_context": _check_context,
    "_retrieve_context": lambda context_id: AutogradContext(contexts().get(context_id)),
}
