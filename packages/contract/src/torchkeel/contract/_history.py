"""Which transforms a module has had, and their states.

The history is an attribute made of built-in types, so `deepcopy` and `torch.save` carry it and
`state_dict` does not. It is replaced, never changed in place: shallow copies and backups share it.
It lives on the module inside any wrappers, because a compiled wrapper's copy drops its attributes.
"""

from typing import TypeAlias

from torch import nn

from torchkeel.contract._errors import ContractError
from torchkeel.contract._tree import layers, one_module
from torchkeel.contract._upstream import modules as upstream

_ATTRIBUTE = "_torchkeel_contract"
_HALF_APPLIED = "_torchkeel_contract_half_applied"
_VERSION = 1

# The name shown, the state, and torch's transforms that the module had by then.
Entry: TypeAlias = tuple[str, object, tuple[str, ...]]


def read(module: nn.Module) -> dict[str, Entry]:
    """The entries of an unwrapped module, by the transforms' keys, oldest first."""
    stored: tuple[int, dict[str, Entry]] | None = module.__dict__.get(_ATTRIBUTE)
    if stored is None:
        return {}
    if stored[0] != _VERSION:
        raise ContractError(
            f"{type(module).__name__}: expected transform state of format {_VERSION}, "
            f"found format {stored[0]!r}; upgrade torchkeel-contract"
        )
    return stored[1]


def write(module: nn.Module, entries: dict[str, Entry]) -> None:
    module.__dict__[_ATTRIBUTE] = (_VERSION, entries)


def half_applied(module: nn.Module) -> str | None:
    """The transform that failed after it had written into this module's own tensors."""
    return module.__dict__.get(_HALF_APPLIED)


def mark_half_applied(module: nn.Module, label: str) -> None:
    module.__dict__[_HALF_APPLIED] = label


def torch_transforms(chain: list[nn.Module]) -> tuple[str, ...]:
    """torch's transforms on a module and its wrappers (as `layers` gives them), inside out."""
    found = upstream.marks(chain[-1])
    for wrapper in chain[-2::-1]:
        if wrapped := upstream.wrapping(wrapper):
            found += [wrapped[0], *upstream.marks(wrapper)]
    return tuple(found)


def applied(module: nn.Module) -> tuple[str, ...]:
    """The names of the transforms applied to this module, ours and torch's, oldest first.

    It looks through wrappers, but not at submodules. torch records an order only among
    `fully_shard`, `replicate` and `checkpoint`. Wrappers are listed from the innermost outwards.

    Examples:
        >>> layer = contract.checkpoint(torch.nn.Linear(4, 4))
        >>> contract.applied(torch.nn.DataParallel(layer))
        ('checkpoint', 'DataParallel')
    """
    chain = layers(one_module(module, "applied"))
    pending = list(torch_transforms(chain))
    found: list[str] = []
    placed: list[str] = []
    for label, _, earlier in read(chain[-1]).values():
        for name in earlier:
            if name in pending and placed.count(name) < earlier.count(name):
                pending.remove(name)
                placed.append(name)
                found.append(name)
        found.append(label)
    return (*found, *pending)
