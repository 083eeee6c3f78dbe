"""Keep our values as typed through each program that rewrites dollars.

TorchX expands its macros, bare or braced, and halves `$$`; torchrun does so again in a script's
arguments; and Kubernetes expands `$(NAME)` and halves `$$`. Each escape doubles only the dollars
that its program would touch, so ordinary values read the same in a dry run.
"""

import dataclasses
import functools
import re
from collections.abc import Collection
from typing import Any

from torchx import specs

NAMES = tuple(field.name for field in dataclasses.fields(specs.macros.Values))
BRACED = re.compile(rf"\$\{{(?:{'|'.join(NAMES)})\}}")


class Typed(str):
    """Text from an override, not yet escaped. A component's own text is a plain str."""

    __slots__ = ()


def mark(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: mark(each) for key, each in value.items()}
    if isinstance(value, list):
        return [mark(each) for each in value]
    return Typed(value) if type(value) is str else value


def for_torchx(text: str) -> str:
    return re.sub(rf"\$(?=\$|(?:{'|'.join(NAMES)})\b)", "$$", text, flags=re.ASCII)


def for_torchrun(text: str) -> str:
    # A dollar before one of TorchX's macros must not pair up with what that expands to.
    return re.sub(r"\$(?=\$|local_rank\b)", "$$", text, flags=re.ASCII)


def for_kubernetes(text: str, variables: Collection[str]) -> str:
    def escape(found: re.Match[str]) -> str:
        name = found[1]
        # Services and `envFrom` add variables that we cannot see, by custom in capitals.
        return "$$" if name is None or name in variables or name.isupper() else "$"

    return re.sub(r"\$(?=\$|\(([^)]*)\))", escape, text)


def escaped(value: Any, expands: bool = True) -> Any:
    """The value with its `Typed` text made plain, and escaped wherever TorchX would expand it."""
    if isinstance(value, Typed):
        return for_torchx(str(value)) if expands else str(value)
    if type(value) is dict:
        return {key: escaped(each, expands) for key, each in value.items()}
    if type(value) is list:
        return [escaped(each, expands and _expands_in_list(each)) for each in value]
    return value


def _expands_in_list(item: object) -> bool:
    return _expands_mappings_in_lists() if isinstance(item, dict) else not isinstance(item, list)


@functools.cache
def _expands_mappings_in_lists() -> bool:
    # Releases differ on mappings inside lists, so ask.
    probe = specs.Role("probe", "", metadata={"list": [{"key": "$$"}]})
    return bool(specs.macros.Values("", "", "", "").apply(probe).metadata != probe.metadata)
