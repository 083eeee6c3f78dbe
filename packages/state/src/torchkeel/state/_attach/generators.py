"""The random generators that a dataset owns, as plain data."""

import random
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch

State = tuple[str, Any]
"""A generator's kind, and its state."""
_DEPTH, _LONGEST = 6, 64
_KINDS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


def owned_by(dataset: object) -> list[Any]:
    """Those in its attributes, also a few levels down, as in a `Subset` or a list of transforms."""
    seen: dict[int, Any] = {id(torch.default_generator): None}
    level = [dataset]
    for _ in range(_DEPTH):
        new = {id(c): c for value in level for c in _children(value) if id(c) not in seen}
        seen |= new
        level = list(new.values())
    return [value for value in seen.values() if isinstance(value, _KINDS) and state_of(value)]


def _children(value: Any) -> Sequence[object]:
    if isinstance(value, dict | list | tuple):  # A long one holds rows.
        items = value.values() if isinstance(value, dict) else value
        return list(items) if len(items) <= _LONGEST else ()
    if isinstance(value, type | ModuleType):
        return ()
    return list(getattr(value, "__dict__", {}).values())


def state_of(value: object) -> State | None:
    """None if it is no generator."""
    if type(value) is random.Random:
        return "python", value.getstate()
    if isinstance(value, np.random.Generator):
        return "numpy", _plain(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return "old numpy", _plain(value.get_state(legacy=False))
    if isinstance(value, torch.Generator):  # Bytes cross from a worker faster than a tensor.
        return "torch", value.get_state().numpy().tobytes()
    return None


def restore(generators: Sequence[Any], states: Sequence[State]) -> None:
    """Nothing is restored if the dataset has other generators than it had."""
    if [now[0] for now in map(state_of, generators) if now] != [kind for kind, _ in states]:
        return
    for generator, (kind, state) in zip(generators, states, strict=True):
        if kind == "python":
            generator.setstate(state)
        elif kind == "numpy":
            generator.bit_generator.state = state
        elif kind == "torch":
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
        else:
            generator.set_state(state)


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state
