"""What `fully_shard` holds."""

import contextlib
import sys
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.distributed import ProcessGroup, _composable_state

from torchkeel.contract._upstream import reading

MANAGED = "_is_fsdp_managed_module"


def kinds() -> tuple[type, ...]:
    """The class of sharded modules. There are none before FSDP is imported, which is slow."""
    loaded = sys.modules.get("torch.distributed.fsdp")
    return (loaded.FSDPModule,) if hasattr(loaded, "FSDPModule") and loaded else ()


@dataclass(frozen=True, slots=True, eq=False)
class Sharded:
    """One parameter. FSDP swaps its forms in and out of `places`, and trains `shard`."""

    shard: Tensor
    forms: tuple[Tensor, ...]
    places: tuple[tuple[nn.Module, str], ...]
    origin: int | None
    """Equal for shards that were cut from one tensor, where torch records that."""
    tensor_parallel: bool
    adopts: bool
    """Until its first forward, FSDP takes over a like shard that it finds in the first place."""
    linked: bool
    """The memory that FSDP gathers is, or will be, the memory that the optimizer updates."""
    ranks: int


@dataclass(frozen=True, slots=True, eq=False)
class Unit:
    """One call of `fully_shard`."""

    modules: tuple[nn.Module, ...]
    parameters: tuple[Sharded, ...]


def _state(module: nn.Module) -> Any:
    return module._get_fsdp_state()  # type: ignore[operator]


def _groups(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def _sharded(parameter: Any, group: Any, ranks: int) -> Sharded:
    info = parameter._module_info
    forms = (
        parameter.sharded_param,
        getattr(parameter, "_unsharded_param", None),
        getattr(parameter, "_sharded_post_forward_param", None),
    )
    return Sharded(
        shard=parameter.sharded_param,
        forms=tuple(form for form in forms if form is not None),
        places=(
            (info.module, info.param_name),
            *zip(info.shared_modules, info.shared_param_names, strict=True),
        ),
        origin=getattr(parameter, "_orig_param_uid", None),
        tensor_parallel=parameter.is_dtensor,
        adopts=not group._reset_sharded_params,
        linked=not group._reset_sharded_params or _is_linked(parameter),
        ranks=ranks,
    )


def _is_linked(parameter: Any) -> bool:
    gathered, local = parameter._sharded_param_data, parameter.sharded_param._local_tensor
    if type(local) is not Tensor or type(gathered) is not Tensor or not local.numel():
        return True
    return gathered.untyped_storage().data_ptr() == local.untyped_storage().data_ptr()


def unit(module: nn.Module) -> Unit:
    with reading("FSDP's state"):
        state = _state(module)
        found = []
        for group in _groups(state):
            ranks = group.mesh_info.mesh.size()
            found += [_sharded(parameter, group, ranks) for parameter in group.fsdp_params]
        return Unit(tuple(state._modules), tuple(found))


def root_groups(module: nn.Module) -> list[ProcessGroup]:
    """The data-parallel groups under a module that FSDP took for its root; none for a block."""
    with reading("FSDP's groups"):
        state = _state(module)
        if not state._is_root:
            return []
        meshes = [g.mesh_info for inner in state._state_ctx.all_states for g in _groups(inner)]
        names = ("shard_process_group", "replicate_process_group")
        found = (getattr(mesh, name, None) for mesh in meshes[:1] for name in names)
        return [group for group in found if group is not None]


def policies(module: nn.Module, *, is_root: bool) -> dict[str, str]:
    """The settings that decide which collectives FSDP runs, and on what."""
    with reading("FSDP's policies"):
        state = _state(module)
        groups = _groups(state)
        stays_whole = is_root and state._auto_reshard_after_forward

        def reshard(group: Any) -> object:
            after = None if stays_whole else group.post_forward_mesh_info
            return after is not None and (after is group.mesh_info or after.shard_mesh_size)

        def each(values: Any) -> str:
            return ", ".join(map(str, values))

        return {
            "modules sharded as one": str(len(state._modules)),
            **{f"mp_policy.{key}": str(value) for key, value in vars(state._mp_policy).items()},
            "reshard_after_forward": each(map(reshard, groups)),
            "offload_policy": each(type(group.offload_policy).__name__ for group in groups),
            "gradient sync": each(group.reduce_grads for group in groups),
            "gradient divide factor": each(group.gradient_divide_factor for group in groups),
        }


def after_undo(module: nn.Module) -> None:
    """Bring what FSDP keeps outside the module in line with the restored module."""
    if not isinstance(module, kinds()):
        # An entry left here would refuse to shard the module again.
        getattr(_composable_state, "_module_state_mapping", {}).pop(module, None)
        return
    # The transform's own error matters more than a torch that has moved these.
    with contextlib.suppress(AttributeError):
        module.reshard()  # type: ignore[operator]
        for group in _groups(_state(module)):
            for parameter in group.fsdp_params:
                info = parameter._module_info
                found = info.module._parameters.get(info.param_name)
                if found is not None and found is getattr(parameter, "_unsharded_param", None):
                    parameter._setattr_on_modules(parameter.sharded_param)
                parameter.reset_sharded_param()
