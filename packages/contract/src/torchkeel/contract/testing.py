"""Check a transform alone and composed with torch's, in one call."""

import contextlib
import copy
import gc
import io
import os
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh

from torchkeel.contract import _history
from torchkeel.contract._audit.run import audit
from torchkeel.contract._audit.snapshots import Snapshot, snapshot
from torchkeel.contract._errors import ContractError
from torchkeel.contract._state_dict import canonical_state_dict, load_canonical_state_dict
from torchkeel.contract._tree import layers, one_module, walk
from torchkeel.contract._typed import checkpoint, fully_shard, replicate
from torchkeel.contract._upstream.modules import checkpoint_wrapper
from torchkeel.contract._upstream.store import HashStore
from torchkeel.contract._upstream.tensors import clear_sharding_cache

__all__ = ["check_transform"]

M = TypeVar("M", bound=nn.Module)


def _shard(model: nn.Module) -> nn.Module:
    device = next(model.parameters()).device
    return fully_shard(model, mesh=init_device_mesh(device.type, (dist.get_world_size(),)))


def _compile(model: Any) -> Any:
    return torch.compile(model, backend="eager")


_TORCH: dict[str, Callable[[nn.Module], nn.Module]] = {
    "checkpoint": checkpoint,
    "checkpoint_wrapper": checkpoint_wrapper,
    "compile": _compile,
    "DistributedDataParallel": nn.parallel.DistributedDataParallel,
    "replicate": replicate,
    "fully_shard": _shard,
}


def check_transform(
    transform: Callable[[M], object],
    make_model: Callable[[], M],
    *inputs: object,
    keeps_output: bool = False,
    tolerance: float = 1e-5,
    compose_with: Iterable[str] = tuple(_TORCH),
) -> dict[str, Literal["ok", "refused"]]:
    """Check a transform on a small model, and raise a `ContractError` that lists every failure.

    Alone, it must train, pass the audit, apply only once, and survive `deepcopy`, `torch.save` and
    a state dict. Before and after each of torch's transforms it must train as it does alone,
    though it may be refused when it comes second. It uses the default process group, in which
    case every rank must call it, or else a temporary one of one rank.

    Args:
        transform: A function made with `contract`, or one that calls it on the model.
        make_model: Builds the model. The random seed is set before each call.
        inputs: The arguments of the model's forward.
        keeps_output: Whether the model must give the same output as before the transform.
        tolerance: For that comparison and all others, both absolute and relative.
        compose_with: Any of `checkpoint`, `checkpoint_wrapper`, `compile`,
            `DistributedDataParallel`, `replicate` and `fully_shard`. By default, all.

    Returns:
        The outcome of each check, by its name.

    Examples:
        >>> @contract.contract(allow=["requires_grad"])
        ... def freeze_bias(module: torch.nn.Linear) -> None:
        ...     module.bias.requires_grad_(False)
        >>> from torchkeel.contract.testing import check_transform
        >>> layer, x = lambda: torch.nn.Linear(4, 4), torch.randn(2, 4)
        >>> outcomes = check_transform(freeze_bias, layer, x, compose_with=["checkpoint"])
        >>> outcomes["deepcopy"], outcomes["after checkpoint"]
        ('ok', 'ok')
    """
    others = [compose_with] if isinstance(compose_with, str) else list(compose_with)
    if unknown := [name for name in others if name not in _TORCH]:
        raise ContractError(f"check_transform: unknown {unknown}; choose from {', '.join(_TORCH)}")
    if isinstance(make_model, nn.Module) or not (callable(make_model) and callable(transform)):
        raise ContractError(
            "check_transform: expected a transform, then a function that builds a new model"
        )
    subject = _Subject(transform, make_model, inputs, tolerance)
    checks: dict[str, Callable[[], bool | None]] = {
        "applies once": subject.applies_once,
        "deepcopy": lambda: subject.survives(copy.deepcopy),
        "torch.save": lambda: subject.survives(_saved_and_loaded),
        "state dict": subject.loads,
    }
    if keeps_output:
        checks["keeps output"] = subject.keeps_output
    for name in others:
        checks[f"before {name}"] = lambda name=name: subject.before(name)  # type: ignore[misc]
        checks[f"after {name}"] = lambda name=name: subject.after(name)  # type: ignore[misc]
    outcomes: dict[str, Literal["ok", "refused"]] = {}
    failures: dict[str, Exception] = {}
    with torch.random.fork_rng(), torch.enable_grad(), _process_group():
        for name, check in {"alone": subject.alone, **checks}.items():
            try:
                outcomes[name] = "refused" if check() else "ok"
            except Exception as error:
                failures[name] = error
                if name == "alone":
                    break
    if failures:
        lines = [f"- {name}: {type(e).__name__}: {e}" for name, e in failures.items()]
        message = "\n".join([f"check_transform: {len(failures)} check(s) failed", *lines])
        raise ContractError(message, failures) from next(iter(failures.values()))
    return outcomes


@contextlib.contextmanager
def _process_group() -> Iterator[None]:
    if dist.is_initialized():
        yield
        return
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=loopback):
        dist.init_process_group("gloo", store=HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()
        # A gloo group that a forked child is left to free makes that child hang.
        clear_sharding_cache()
        gc.collect()


def _saved_and_loaded(model: nn.Module) -> Any:
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def _tensors(output: object) -> list[Tensor]:
    if isinstance(output, Tensor):
        return [output]
    if isinstance(output, Mapping):
        output = list(output.values())
    return (
        [t for item in output for t in _tensors(item)] if isinstance(output, list | tuple) else []
    )


def _applied_keys(model: nn.Module) -> list[tuple[str, list[str]]]:
    return [(n.name, list(entries)) for n in walk(model) if (entries := _history.read(n.module))]


@dataclass
class _Subject:
    """Each check raises if it fails, and returns True if the transform was refused."""

    transform: Callable[[Any], object]
    make_model: Callable[[], nn.Module]
    inputs: tuple[object, ...]
    tolerance: float
    expected: list[Tensor] | None = None

    def _build(self, seed: int = 0) -> nn.Module:
        torch.manual_seed(seed)
        return one_module(self.make_model(), "make_model's result")

    def _apply(self, model: nn.Module, seed: int = 0) -> nn.Module:
        torch.manual_seed(seed + 1)
        result = self.transform(model)
        # A transform of some submodules returns those, not the model.
        inside = any(result is node.module for node in walk(model))
        return result if isinstance(result, nn.Module) and not inside else model

    def _forward(self, model: nn.Module) -> list[Tensor]:
        torch.manual_seed(2)
        if not (outputs := _tensors(model(*self.inputs))):
            raise ContractError("expected the model to return tensors, found none")
        return outputs

    def _train(self, model: nn.Module, before: Snapshot | None = None) -> list[Tensor]:
        """The outputs of three steps."""
        trainable = [p for p in model.parameters() if p.requires_grad]
        optimizer = torch.optim.SGD(trainable, lr=0.1, foreach=False) if trainable else None
        audit(model, optimizer, before=before).raise_if_any()
        found = []
        for _ in range(3):
            outputs = self._forward(model)
            found += [output.detach().clone() for output in outputs]
            if optimizer:
                # A bounded slope keeps any model from blowing up, and so from hiding differences.
                losses = [t.float().sin().mean() for t in outputs if t.requires_grad]
                torch.stack(losses).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
        return found

    def _compare(self, found: list[Tensor], expected: object, than: str) -> None:
        torch.testing.assert_close(
            found,
            expected,
            rtol=self.tolerance,
            atol=self.tolerance,
            msg=lambda detail: f"the outputs differ from {than}: {' '.join(detail.split())}",
        )

    def alone(self) -> None:
        model = self._build()
        before, history = snapshot(model), _applied_keys(model)
        model = self._apply(model)
        if _applied_keys(model) == history:
            raise ContractError("no module was transformed; decorate the function with @contract")
        self.expected = self._train(model, before)

    def applies_once(self) -> None:
        model = self._apply(self._build())
        with contextlib.suppress(ContractError):
            self._apply(model)
        self._compare(self._train(model), self.expected, "those after one application")

    def keeps_output(self) -> None:
        found = self._forward(self._apply(self._build()))
        self._compare(found, self._forward(self._build()), "those before the transform")

    def survives(self, duplicate: Callable[[nn.Module], nn.Module]) -> None:
        model = self._apply(self._build())
        twin = duplicate(model)
        if _applied_keys(twin) != _applied_keys(model):
            raise ContractError("the copy has lost the record of its transforms")
        than = "the original's (does a hook close over the original module?)"
        self._compare(self._train(twin), self.expected, than)
        self._compare(self._train(model), self.expected, than)

    def loads(self) -> None:
        other = self._apply(self._build(seed=7), seed=7)
        load_canonical_state_dict(other, canonical_state_dict(self._apply(self._build())))
        than = "the saved model's (is a tensor missing from the state dict?)"
        self._compare(self._train(other), self.expected, than)

    def before(self, name: str) -> bool:
        model = self._apply(self._build())
        if not _can_take(model, name):
            return True
        self._compare(self._train(_TORCH[name](model)), self.expected, "the transform's alone")
        return False

    def after(self, name: str) -> bool:
        model = self._build()
        if not _can_take(model, name):
            return True
        model = _TORCH[name](model)
        inner = layers(model)[-1]
        try:
            result = self._apply(inner)
        except ContractError:
            return True
        if not _can_take(result, name):
            return True
        model = model if result is inner else result
        self._compare(self._train(model), self.expected, "the transform's alone")
        return False


def _can_take(model: nn.Module, name: str) -> bool:
    """torch refuses data parallelism for a model that has nothing to train."""
    parallel = name in ("DistributedDataParallel", "replicate", "fully_shard")
    return not parallel or any(p.requires_grad for p in model.parameters())
