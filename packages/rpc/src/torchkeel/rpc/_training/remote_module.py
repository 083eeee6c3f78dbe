"""A module that lives on another worker."""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import nn

from torchkeel.rpc._core import current, pickling, rref
from torchkeel.rpc._core.clock import log
from torchkeel.rpc._core.future import collected
from torchkeel.rpc._core.rref import RRef
from torchkeel.rpc._errors import RpcError


class RemoteModule(nn.Module):
    """Creates `module_cls(*args, **kwargs)` on another worker, and forwards calls to it.

    It can be a child of a local module, and an argument of a call. Its parameters stay on their
    worker, so the parent's `parameters()` does not include them. Methods that would silently skip
    them raise, such as the parent's `state_dict()`, `requires_grad_()` and `to()`.

    Args:
        remote_device: `"NAME"`, `"NAME/DEVICE"` or `"rank:N/DEVICE"`; the CPU by default.
        module_cls: Anything that returns an `nn.Module`.

    Examples:
        >>> with rpc.testing.Cluster(["trainer", "server"]):
        ...     layer = rpc.RemoteModule("server/cpu", torch.nn.Linear, args=(4, 2))
        ...     layer(torch.ones(3, 4)).shape
        torch.Size([3, 2])
    """

    def __init__(
        self,
        remote_device: str,
        module_cls: Callable[..., nn.Module],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        _module_interface_cls: object = None,
    ) -> None:
        self._place(remote_device, _module_interface_cls)
        if isinstance(module_cls, nn.Module):
            raise ValueError("module_cls: expected a class, found an instance; pass its class")
        arguments = (module_cls, args or (), kwargs or {}, self.device)
        agent = current.agent()
        owner = agent.endpoint.peers.find(self.on)
        self.module_rref: RRef[nn.Module] = rref.create(agent, owner, _create, arguments, None, -1)

    @staticmethod
    def init_from_module_rref(
        remote_device: str, module_rref: RRef[nn.Module], _module_interface_cls: object = None
    ) -> RemoteModule:
        """Wrap a module that a worker already has."""
        module = RemoteModule.__new__(RemoteModule)
        module._place(remote_device, _module_interface_cls)
        module.module_rref = module_rref
        return module

    def _place(self, remote_device: str, interface: object) -> None:
        nn.Module.__init__(self)
        if interface is not None:
            raise RpcError(pickling.NO_TORCHSCRIPT.format("a module interface"))
        try:
            worker, slash, device = remote_device.partition("/")
            self.on = int(worker[5:]) if worker.startswith("rank:") else worker
            self.device = str(torch.device(device if slash else "cpu"))
        except (AttributeError, ValueError, RuntimeError):
            raise ValueError(
                f"remote_device: expected 'NAME/DEVICE' or 'rank:N/DEVICE', found {remote_device!r}"
            ) from None
        self.is_device_map_set = bool(current.agent().endpoint.peers.find(self.on).devices)
        self.is_scriptable = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the remote module, with its hooks."""
        return _call(self.module_rref, self.device, False, *args, **kwargs)

    def forward_async(self, *args: Any, **kwargs: Any) -> torch.futures.Future[Any]:
        """As `forward`, but return a future."""
        return _call(self.module_rref, self.device, True, *args, **kwargs)  # type: ignore[no-any-return]

    def remote_parameters(self, recurse: bool = True) -> list[RRef[nn.Parameter]]:
        """RRefs to its parameters, for `DistributedOptimizer`."""
        module = self.module_rref
        return current.agent().caller.call(module._owner, _parameters, (module, recurse), None, -1)  # type: ignore[no-any-return]

    def get_module_rref(self) -> RRef[nn.Module]:
        """An RRef to the module itself."""
        return self.module_rref

    def train(self, mode: bool = True) -> Self:
        """Set the remote module's mode."""
        current.agent().caller.call(
            self.module_rref._owner, _train, (self.module_rref, mode), None, -1
        )
        return super().train(mode)

    def _refuse(self, name: str, remedy: str) -> NoReturn:
        raise ValueError(f"Method ``{name}`` not supported for RemoteModule; use {remedy}")

    def parameters(self, recurse: bool = True) -> NoReturn:
        self._refuse("parameters", "remote_parameters()")

    def named_parameters(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._refuse("named_parameters", "remote_parameters()")

    def state_dict(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._refuse("state_dict", "get_module_rref().rpc_sync().state_dict()")

    def load_state_dict(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._refuse("load_state_dict", "get_module_rref().rpc_sync().load_state_dict(...)")

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        # A parent's `requires_grad_` reaches us only through this, exactly as its `parameters`.
        callers = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
        if nn.Module.requires_grad_.__code__ in callers:
            self.requires_grad_()
        return super().named_modules(*args, **kwargs)  # type: ignore[no-any-return]

    def _apply(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(
            "converting or moving a parent module is not supported for RemoteModule; do so to "
            "its local children, and use get_module_rref().rpc_sync().to(...)"
        )

    def extra_repr(self) -> str:
        return f"on={self.on!r}, device={self.device!r}"


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(self: RemoteModule, *args: Any, **kwargs: Any) -> NoReturn:
        self._refuse(name, f"get_module_rref().rpc_sync().{name}(...)")

    return refuse


# Each would act on the empty stand-in, and leave the remote module as it was.
for _name in (
    *("to", "cpu", "cuda", "type", "float", "double", "half", "bfloat16", "requires_grad_"),
    *("apply", "zero_grad", "buffers", "named_buffers", "register_buffer", "register_parameter"),
    *("add_module", "share_memory", "ipu", "xpu", "mtia", "to_empty"),
):
    setattr(RemoteModule, _name, _refusal(_name))


PICKLED_ATTRIBUTES = (
    *vars(nn.Module()),
    *("on", "device", "is_device_map_set", "is_scriptable", "module_rref"),
)
_INSTALLED = ("forward_async", "forward")


def _reduce(module: RemoteModule) -> Any:
    """As in torch, a call carries only the attributes that the constructor set."""
    if others := vars(module).keys() - {*PICKLED_ATTRIBUTES, *_INSTALLED}:
        log.warning("a RemoteModule travels without its attributes %s", sorted(others))
    return _rebuild, ({name: vars(module)[name] for name in PICKLED_ATTRIBUTES},)


def _rebuild(attributes: dict[str, Any]) -> RemoteModule:
    module = RemoteModule.__new__(RemoteModule)
    vars(module).update(attributes)
    for name in _INSTALLED:  # torch has them in the instance, and its tests look there.
        is_async = name == "forward_async"
        vars(module)[name] = functools.partial(_call, module.module_rref, module.device, is_async)
    return module


pickling.reducers[RemoteModule] = _reduce


def _call(
    module: RRef[nn.Module], device: str, is_async: bool, /, *args: Any, **kwargs: Any
) -> Any:
    owner, caller = module._owner, current.agent().caller
    arguments = (module, device != "cpu" and not owner.devices and device, *args)
    if is_async:
        return collected(caller.start(owner, _forward, arguments, kwargs, -1))
    return caller.call(owner, _forward, arguments, kwargs, -1)


def _create(make: Callable[..., Any], args: Any, kwargs: Any, device: str) -> nn.Module:
    module = make(*args, **kwargs)
    if not isinstance(module, nn.Module):
        raise ValueError(f"module_cls: expected it to make an nn.Module, found {type(module)}")
    return module.to(device)


def _moved(value: Any, device: str) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_moved(item, device) for item in value)
    if type(value) is dict:
        return {key: _moved(item, device) for key, item in value.items()}
    return value.to(device) if isinstance(value, torch.Tensor) else value


def _forward(module: RRef[nn.Module], device: str | bool, /, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(device, str):
        return module.local_value()(*args, **kwargs)
    return _moved(module.local_value()(*_moved(args, device), **_moved(kwargs, device)), "cpu")


def _parameters(module: RRef[nn.Module], recurse: bool) -> list[RRef[nn.Parameter]]:
    return [RRef(parameter) for parameter in module.local_value().parameters(recurse)]


def _train(module: RRef[nn.Module], mode: bool) -> None:
    module.local_value().train(mode)
