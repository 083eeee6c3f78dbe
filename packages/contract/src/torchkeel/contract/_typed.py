"""torch's own transforms. The objects are torch's; only what type checkers see is ours."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar, cast

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp import FSDPModule
from typing_extensions import TypeIs

from torchkeel.contract._upstream import modules as upstream

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import DataParallelMeshDims, MixedPrecisionPolicy, OffloadPolicy
    from torch.distributed.fsdp._fully_shard._fsdp_common import ShardPlacementFnResult
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
    from torch.nn.parallel.distributed import _MixedPrecision

M = TypeVar("M", bound=nn.Module)
Modules = TypeVar("Modules", bound=nn.Module | Sequence[nn.Module])


class FullyShard(Protocol):
    __name__: str

    def __call__(
        self,
        module: Modules,
        *,
        mesh: "DeviceMesh | None" = ...,
        reshard_after_forward: bool | int | None = ...,
        shard_placement_fn: "Callable[[nn.Parameter], ShardPlacementFnResult] | None" = ...,
        mp_policy: "MixedPrecisionPolicy" = ...,
        offload_policy: "OffloadPolicy" = ...,
        ignored_params: set[nn.Parameter] | None = ...,
        dp_mesh_dims: "DataParallelMeshDims | None" = ...,
    ) -> Modules: ...

    def state(self, module: nn.Module) -> "FSDPState | None": ...


class Replicate(Protocol):
    __name__: str

    def __call__(
        self,
        module: M,
        ignored_modules: Iterable[nn.Module] | None = ...,
        *,
        device_id: int | torch.device = ...,
        device_ids: Sequence[int | torch.device] | None = ...,
        output_device: int | torch.device | None = ...,
        dim: int = ...,
        broadcast_buffers: bool | None = ...,
        init_sync: bool = ...,
        process_group: "ProcessGroup | None" = ...,
        bucket_cap_mb: float | None = ...,
        find_unused_parameters: bool = ...,
        check_reduction: bool = ...,
        gradient_as_bucket_view: bool = ...,
        static_graph: bool = ...,
        delay_all_reduce_named_params: list[tuple[str, nn.Parameter]] | None = ...,
        param_to_hook_all_reduce: nn.Parameter | None = ...,
        mixed_precision: "_MixedPrecision | None" = ...,
        device_mesh: "DeviceMesh | None" = ...,
        skip_all_reduce_unused_params: bool = ...,
        bucket_cap_mb_list: list[int] | None = ...,
        batched_grad_copy: bool = ...,
        forward_sync_buffers: bool | None = ...,
        lazy_bucket_allocation: bool = ...,
    ) -> M: ...

    def state(self, module: nn.Module) -> object: ...


class Checkpoint(Protocol):
    __name__: str

    def __call__(
        self,
        module: M,
        *,
        use_reentrant: Literal[False] = ...,
        preserve_rng_state: bool = ...,
        context_fn: (
            Callable[[], tuple[AbstractContextManager[Any], AbstractContextManager[Any]]] | None
        ) = ...,
        determinism_check: Literal["default", "none"] = ...,
        debug: bool = ...,
        early_stop: bool = ...,
    ) -> M: ...

    def state(self, module: nn.Module) -> object: ...


fully_shard = cast(FullyShard, fsdp.fully_shard)
"""torch's `fully_shard`, typed to return its argument. See `is_fully_sharded`."""

replicate = cast(Replicate, upstream.replicate)
"""torch's composable `replicate`, typed with DDP's keywords and to return its argument."""

checkpoint = cast(Checkpoint, upstream.checkpoint)
"""torch's composable `checkpoint`, typed with its keywords and to return its argument."""


def is_fully_sharded(module: object) -> TypeIs[FSDPModule]:
    """Whether `fully_shard` was applied to it. Type checkers then add FSDP's methods to its own.

    Examples:
        >>> contract.is_fully_sharded(torch.nn.Linear(4, 4))
        False
    """
    return isinstance(module, FSDPModule)
