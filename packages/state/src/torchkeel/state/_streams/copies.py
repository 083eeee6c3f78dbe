"""Copy a dataset that the user has built, so that reading the copy leaves it as it is."""

import copy
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from torchkeel.state._streams import hugging_face

_LARGE, _LARGE_BYTES = 1000, 2**26


def copy_of(dataset: Any) -> Any:
    """A deep copy that shares the rows of large containers, and what cannot be copied."""
    if hugging_face.is_stream(dataset):
        return hugging_face.clone(dataset)
    if not hasattr(dataset, "__dict__"):
        return copy.deepcopy(dataset)
    new = object.__new__(type(dataset))
    memo = {id(dataset): new}
    memo |= {id(each): hugging_face.clone(each) for each in hugging_face.streams_in(dataset)}
    for name, value in vars(dataset).items():
        if isinstance(value, list | dict | set) and len(value) > _LARGE:
            value = copy.copy(value)
        elif not (isinstance(value, np.ndarray | torch.Tensor) and value.nbytes > _LARGE_BYTES):
            with suppress(TypeError, RuntimeError):  # Locks, files and connections.
                value = copy.deepcopy(value, memo)
        vars(new)[name] = value
    return new
