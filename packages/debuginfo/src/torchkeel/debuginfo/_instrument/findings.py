"""Look at tensors, and say where a NaN or an Inf came from."""

import dataclasses
import fnmatch
import warnings
from collections.abc import Iterator, Mapping, Sequence

import torch

from torchkeel.debuginfo._core import scope_stack
from torchkeel.debuginfo._core.rank import rank
from torchkeel.debuginfo._core.values import shown
from torchkeel.debuginfo._errors import NonFiniteError, warn_once
from torchkeel.debuginfo._text import printable

_DEEPEST = 8


def tensors_in(value: object, depth: int = 0) -> Iterator[torch.Tensor]:
    """Through sequences, mappings and dataclasses."""
    if isinstance(value, torch.Tensor):
        yield value
        return
    if isinstance(value, Mapping):
        value = list(value.values())
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if isinstance(value, tuple | list) and depth < _DEEPEST:
        for item in value:
            yield from tensors_in(item, depth + 1)


def flaw(tensor: torch.Tensor) -> str | None:
    """`NaN`, `Inf` or `-Inf`, the worst that the tensor holds."""
    if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.is_meta:
        return None
    try:
        with torch.no_grad():
            if to_local := getattr(tensor, "to_local", None):  # Reducing a DTensor communicates.
                tensor = to_local()
            if tensor.is_sparse:
                tensor = tensor.coalesce()
            if tensor.layout != torch.strided or tensor.is_nested:
                tensor = tensor.values()
            if tensor.element_size() == 1:
                tensor = tensor.float()
            # A sum needs no second tensor, though it may overflow by itself.
            if tensor.sum().isfinite() or tensor.isfinite().all():
                return None
            if tensor.isnan().any():
                return "NaN"
            return "Inf" if tensor.is_complex() or tensor.isposinf().any() else "-Inf"
    except (NotImplementedError, RuntimeError) as error:
        warn_once("unchecked", f"instrument: some tensors cannot be checked ({error})")
        return None


def first_flaw(value: object) -> str | None:
    return next(filter(None, map(flaw, tensors_in(value))), None)


class Reporter:
    """Raises or warns, for one instrumented model."""

    def __init__(self, action: str, ignore: Sequence[str]) -> None:
        self.active = True
        self.checking = action != "ignore"
        self.calls = 0
        self._raises = action == "raise"
        self._ignore = ignore

    def watches(self, module: str) -> bool:
        return not any(fnmatch.fnmatchcase(module, pattern) for pattern in self._ignore)

    def report(self, module: str, phase: str, found: str, how: str, step: object) -> None:
        """`step` is that of the forward pass, for a backward pass outside any scope `step`."""
        number = rank()
        step = _scoped_step(step)
        place = f"module {module!r}, step {step}" + ("" if number is None else f", rank {number}")
        error = NonFiniteError(printable(f"{place}: first {found} in {phase}, {how}"))
        error.module, error.phase, error.step, error.rank = module, phase, step, number
        if self._raises:
            raise error
        self.checking = False  # It is in everything from here on.
        warnings.warn(str(error), RuntimeWarning, stacklevel=2)

    def present_step(self) -> object:
        return _scoped_step(self.calls)


def _scoped_step(default: object) -> object:
    frame = scope_stack.top() or scope_stack.NOTHING
    if "step" not in (values := frame.values):
        return default
    return shown({"step": values["step"]}, frame.secrets())["step"]
