"""Autograd across calls, as in `torch.distributed.autograd`."""

import torch  # noqa: F401 - first, for the reason given in the package's `__getattr__`

from torchkeel.rpc._training.api import backward, context, get_gradients

__all__ = ["backward", "context", "get_gradients"]
