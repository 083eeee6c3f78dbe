"""State dicts whose keys do not depend on wrappers."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchkeel.contract._errors import ContractError, listed
from torchkeel.contract._tree import one_module, walk
from torchkeel.contract._upstream import modules as upstream
from torchkeel.contract._upstream import tensors

_LOAD = "load_canonical_state_dict"


def _canonical_keys(model: nn.Module, keys: Mapping[str, Any], place: str) -> dict[str, str]:
    """The model's own key for each canonical one."""
    children = {id(node.module): dict(upstream.children(node.module)) for node in walk(model)}
    found: dict[str, str] = {}
    for key in keys:
        *path, last = key.split(".")
        kept: list[str] = []
        module: nn.Module | None = model
        while path and module is not None:
            wrapped = upstream.wrapping(module)
            if wrapped and path[0] == wrapped[1]:
                module, path = wrapped[2], path[1:]
            elif wrapped and path[0] not in children[id(module)]:
                module = wrapped[2]  # This wrapper takes its own name out of the keys.
            else:
                kept.append(path.pop(0))
                module = children[id(module)].get(kept[-1])
        name = ".".join([*kept, *path, last])
        if found.setdefault(name, key) != key:
            raise ContractError(
                f"{place}: {listed([found[name], key])} would have one canonical name; rename "
                "the one that was added to a wrapper",
                [name],
            )
    return found


def canonical_state_dict(model: nn.Module) -> dict[str, Any]:
    """`model.state_dict()`, with the keys that it would have with no wrapper at any depth.

    The wrappers are DDP, `DataParallel`, `torch.compile` and checkpointing. They are known by
    type, so a submodule of yours called `module` keeps its name. Shards stay `DTensor`s.

    Examples:
        >>> model = torch.nn.DataParallel(torch.nn.Linear(4, 4))
        >>> list(model.state_dict()), list(contract.canonical_state_dict(model))
        (['module.weight', 'module.bias'], ['weight', 'bias'])
    """
    own = one_module(model, "canonical_state_dict").state_dict()
    keys = _canonical_keys(model, own, "canonical_state_dict")
    found = OrderedDict((name, own[key]) for name, key in keys.items())
    if (versions := upstream.versions(own)) is not None:
        inner = [node for node in walk(model) if not node.wrapper and node.path in versions]
        upstream.set_versions(found, ((node.name, versions[node.path]) for node in inner))
    return found


def load_canonical_state_dict(model: nn.Module, state_dict: Mapping[str, Any]) -> None:
    """Copy a canonical state dict into the model, however that is wrapped.

    Keys, shapes and ties are checked before anything is written. A sharded model takes its part
    of a whole tensor; no collective is run.

    Examples:
        >>> plain, wrapped = torch.nn.Linear(4, 4), torch.nn.DataParallel(torch.nn.Linear(4, 4))
        >>> contract.load_canonical_state_dict(wrapped, plain.state_dict())
        >>> torch.equal(wrapped.module.weight.cpu(), plain.weight)
        True
    """
    one_module(model, _LOAD)
    if not isinstance(state_dict, Mapping):
        raise ContractError(f"{_LOAD}: expected a state dict, found {type(state_dict).__name__}")
    own = model.state_dict(keep_vars=True)
    keys = _canonical_keys(model, own, _LOAD)
    _check_keys(keys, state_dict)
    # Extra state is the module's own business, even when it is a tensor.
    targets = {
        name: own[key]
        for name, key in keys.items()
        if isinstance(own[key], Tensor) and name.rpartition(".")[2] != "_extra_state"
    }
    misfits = {name: why for name, t in targets.items() if (why := _misfit(t, state_dict[name]))}
    misfits = misfits or dict(_split_ties(targets, state_dict))
    if misfits:
        reasons = listed(f"{name} ({why})" for name, why in misfits.items())
        raise ContractError(f"{_LOAD}: nothing was loaded, because of {reasons}", misfits)
    values = OrderedDict(
        (key, _like(targets.get(name), state_dict[name])) for name, key in keys.items()
    )
    if (versions := upstream.versions(state_dict)) is not None:
        inner = [node for node in walk(model) if not node.wrapper and node.name in versions]
        upstream.set_versions(values, ((node.path, dict(versions[node.name])) for node in inner))
    try:
        model.load_state_dict(values)
    except Exception as error:  # From a module's own hook. Undoing would take a copy of the model.
        error.add_note(f"{_LOAD}: the model may be partly loaded; load it again before you use it")
        raise


def _check_keys(keys: Mapping[str, str], state_dict: Mapping[str, Any]) -> None:
    missing = [name for name in keys if name not in state_dict]
    unexpected = [str(name) for name in state_dict if name not in keys]
    if missing or unexpected:
        found = [f"lacks {listed(missing)}"] if missing else []
        found += [f"has the unexpected keys {listed(unexpected)}"] if unexpected else []
        raise ContractError(
            f"{_LOAD}: nothing was loaded, because the checkpoint {', and '.join(found)}; "
            "save it with canonical_state_dict, from a model with the same transforms",
            missing + unexpected,
        )


def _misfit(target: Tensor, value: object) -> str | None:
    if not isinstance(value, Tensor):
        return f"expected a tensor, found {type(value).__name__}"
    if tensors.is_lazy(value) or value.is_meta:
        return "the checkpoint has no data for it; save a materialized model"
    if target.is_meta:
        return "it is on the meta device; call to_empty first"
    if tensors.shape(target) not in (None, tensors.shape(value)):
        return f"expected shape {tensors.shape(target)}, found {tensors.shape(value)}"
    if not torch.can_cast(value.dtype, target.dtype) or target.layout != value.layout:
        return f"expected {target.dtype} {target.layout}, found {value.dtype} {value.layout}"
    if tensors.is_dtensor(value) and tensors.layout(value) != tensors.layout(target):
        return "it is sharded in another way than the model's; save its full_tensor()"
    return None


def _split_ties(
    targets: Mapping[str, Tensor], state_dict: Mapping[str, Any]
) -> Iterator[tuple[str, str]]:
    """torch would let the last of two values for a tied weight win."""
    first: dict[tuple[object, ...], str] = {}
    for name, target in targets.items():
        view = () if tensors.shape(target) is None else (target.shape, _strides(target))
        other = first.setdefault((tensors.memory(target), *view), name)
        if other != name and not _equal(state_dict[other], state_dict[name]):
            yield name, f"the model ties it to {other}, and the checkpoint gives them two values"


def _strides(tensor: Tensor) -> tuple[int, ...]:
    return tensor.stride() if tensor.layout == torch.strided else ()


def _equal(a: Tensor, b: Tensor) -> bool:
    for x, y in zip(tensors.local_parts(a), tensors.local_parts(b), strict=False):
        y = y.to(x)
        if x.shape != y.shape or not ((x == y) | (x.isnan() & y.isnan())).all():
            return False
    return True


def _like(target: Tensor | None, value: Any) -> Any:
    if not tensors.is_dtensor(target) or tensors.is_dtensor(value):
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(
        value.detach(), target.device_mesh, target.placements, src_data_rank=None
    )
