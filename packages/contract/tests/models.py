import torch
from torch import nn


class Net(nn.Module):
    """Has a tie, buffers, and a submodule called `module`."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(6, 4)
        self.module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
        self.head = nn.Linear(4, 6, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("gain", torch.ones(4))

    def forward(self, tokens):
        return self.head(self.module(self.embed(tokens)) * self.gain)


def picture(model):
    """All that an undo must restore, read through torch's public methods."""
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers()]
    return (
        [(name, id(m), type(m), m.training, list(vars(m))) for name, m in model.named_modules()],
        [(len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()],
        [(name, id(t), t.dtype, t.requires_grad, t.tolist()) for name, t in tensors],
        list(model.state_dict()),
    )
