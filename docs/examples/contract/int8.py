"""Weight-only int8: keep a Linear's weight as bytes, with one scale for each output row."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from torchkeel.contract import contract


@dataclass
class Int8State:
    bytes_saved: int = 0


class Int8Linear(nn.Linear):
    scale: Tensor

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight.to(input.dtype) * self.scale.to(input.dtype)
        return nn.functional.linear(input, weight, self.bias)


@contract(
    Int8State,
    name="int8",
    allow=["remove_parameters", "add_buffers", "dtypes", "requires_grad"],
)
def int8(module: nn.Linear) -> None:
    """Quantize the weight. It becomes a buffer, so it no longer trains; the bias still does."""
    if type(module).forward is not nn.Linear.forward:
        raise ValueError(f"expected a plain Linear, found {type(module).__name__}")
    weight = module.weight.detach()
    scale = weight.abs().amax(dim=1, keepdim=True).clamp(min=torch.finfo(weight.dtype).tiny) / 127
    del module.weight
    module.register_buffer("weight", (weight / scale).round().to(torch.int8))
    module.register_buffer("scale", scale)
    module.__class__ = Int8Linear
    int8.state(module).bytes_saved = weight.nbytes - module.weight.nbytes - scale.nbytes
