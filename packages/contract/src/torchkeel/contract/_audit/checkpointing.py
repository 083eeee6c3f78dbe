"""The composable `checkpoint` must be outside `torch.compile`.

Its hooks break the graph, so the module's forward is compiled alone. Backward then recomputes it
uncompiled, and is handed other tensors than the compiled graph saved.
"""

from torchkeel.contract._audit.report import Notes
from torchkeel.contract._inventory import Inventory
from torchkeel.contract._tree import Node, walk
from torchkeel.contract._upstream import modules


def check(model: Inventory, notes: Notes) -> None:
    for node in model.scopes:
        if "checkpoint" not in modules.marks(node.module):
            continue
        if (backend := _compiled_by(node)) is None or not _is_traced(node):
            continue
        nested = any(inner.wrapper == "checkpoint_wrapper" for inner in walk(node.module))
        if nested or backend.startswith(("inductor", "aot_", "cudagraphs")):
            notes.find("checkpoint-inside-compile", node.name)
        else:
            notes.skip(
                "checkpoint is inside compile, which is safe only while the backend leaves "
                "autograd alone, as eager does",
                node.name,
            )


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


def _is_traced(node: Node) -> bool:
    """Dynamo starts no graph in the forward of torch's own layers, unless they are its root."""
    return (node.parent is not None and node.parent.wrapper == "compile") or any(
        not type(inner.module).forward.__module__.startswith("torch.nn.")
        for inner in walk(node.module)
    )
