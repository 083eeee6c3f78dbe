"""LoRA: freeze a Linear's weight, and learn a low-rank update to it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from torchkeel.contract import contract


@dataclass
class LoraState:
    scale: float = 1.0


def add_update(layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    # A hook that reads all it needs from `layer` still works on a copy, and can be pickled.
    update = nn.functional.linear(args[0], layer.get_parameter("lora_a"))
    update = nn.functional.linear(update, layer.get_parameter("lora_b"))
    return output + update * lora.state(layer).scale


@contract(LoraState, name="lora", allow=["add_parameters", "requires_grad"])
def lora(module: nn.Linear, *, rank: int = 8, alpha: float = 16.0) -> None:
    """Add an adapter. The layer's output stays the same until it is trained."""
    if rank < 1:
        raise ValueError(f"rank should be at least 1, found {rank}")
    module.requires_grad_(False)
    like = module.weight
    dtype = like.dtype if like.is_floating_point() else torch.get_default_dtype()
    a = torch.empty(rank, module.in_features, dtype=dtype, device=like.device)
    module.lora_a = nn.Parameter(nn.init.kaiming_uniform_(a, a=math.sqrt(5)))
    module.lora_b = nn.Parameter(a.new_zeros(module.out_features, rank))
    lora.state(module).scale = alpha / rank
    # First among the hooks, so that it runs inside checkpointing and tensor parallelism.
    module.register_forward_hook(add_update, prepend=True)
