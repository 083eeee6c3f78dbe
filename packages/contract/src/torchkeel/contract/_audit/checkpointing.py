"""The composable `checkpoint` must be outside `torch.compile`.

Its hooks break the graph, so the module's forward is compiled alone. Backward then recomputes it
uncompiled, and is handed other tensors than the compiled graph saved. The two lists can happen to
match, but not once a Linear must pass a gradient to its input. Only that case is a finding.
"""

import itertools

import torch
from torch import nn

from torchkeel.contract._inventory import Inventory
from torchkeel.contract._report import Notes
from torchkeel.contract._tree import Node, walk
from torchkeel.contract._upstream import modules


def check(model: Inventory, notes: Notes) -> None:
    trained_earlier = False
    for node in model.scopes:
        if (
            "checkpoint" in modules.marks(node.module)
            and (backend := _compiled_by(node)) is not None
        ):
            _judge(node, backend, trained_earlier, notes)
        trained_earlier = trained_earlier or _trains(node.module)


def _judge(node: Node, backend: str, trained_earlier: bool, notes: Notes) -> None:
    if not (traced := _traced(node)):
        return
    nested = any(inner.wrapper == "checkpoint_wrapper" for inner in traced)
    rewrites = nested or backend.startswith(("inductor", "aot_", "cudagraphs"))
    if rewrites and _passes_gradient([inner.module for inner in traced], trained_earlier):
        notes.find("checkpoint-inside-compile", node.name)
    else:
        notes.skip(
            "checkpoint is inside compile, which is safe only while the compiled forward saves "
            "what the plain one does; apply checkpoint to the compiled module",
            node.name,
        )


def _passes_gradient(traced: list[nn.Module], trained_earlier: bool) -> bool:
    """Registration order stands in for the flow of data, so it takes two Linears to be sure."""
    linears = [module for module in traced if isinstance(module, nn.Linear)]
    if len(linears) < 2 or not any(map(_trains, traced)):
        return False
    ahead = itertools.takewhile(lambda module: module is not linears[0], traced)
    if trained_earlier or any(map(_trains, ahead)):
        return True
    # In torch 2.10, a model's first block can still train correctly.
    return torch.__version__ >= "2.13" and any(
        _trains(a) and a.in_features != a.out_features == b.in_features
        for a, b in itertools.pairwise(linears)
    )


def _trains(module: nn.Module) -> bool:
    return any(tensor.requires_grad for _, tensor in modules.parameters(module))


def _compiled_by(node: Node) -> str | None:
    """The backend that compiles the node's first forward but not its second."""
    if modules.compile_backend(node.module) is not None:
        return None
    above = node.parent
    # Dynamo runs a checkpoint wrapper uncompiled when there is a graph break inside.
    while above and above.wrapper != "checkpoint_wrapper":
        if (backend := modules.compile_backend(above.module)) is not None:
            return backend
        above = above.parent
    return None


def _traced(node: Node) -> list[Node]:
    """The modules, in and under this one, that run inside a graph."""
    is_root = node.parent is not None and node.parent.wrapper == "compile"
    inside: dict[Node, None] = {}
    disabled: set[Node] = set()
    for inner in walk(node.module):
        if inner.parent in disabled or modules.is_never_compiled(inner.module):
            disabled.add(inner)
            continue
        # The hooks of these break the graph, and dynamo starts none in torch's own layers.
        hooked = not {"checkpoint", "fully_shard"}.isdisjoint(modules.marks(inner.module))
        continues = inner.parent in inside and not hooked if inner.parent else is_root
        if continues or not type(inner.module).forward.__module__.startswith("torch.nn."):
            inside[inner] = None
    return list(inside)
