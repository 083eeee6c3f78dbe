"""What travels beside a message's body: tensors, large buffers, RRefs, and links for autograd."""

import pickle
from typing import Any, Protocol

from torch import Tensor

from torchkeel.rpc._core import tensors

COPY = 0
"""Stands for the link of a module's parameter, whose gradient stays with the copy."""


class Reference:
    """The base of RRef. References travel beside the pickle, so they count even if it fails."""

    __slots__ = ()


class Linker(Protocol):
    """Ties tensors to their copies on one other worker, for distributed autograd."""

    def describe(self) -> Any:
        """The context, for the callee. Call this once, as the call is sent."""

    def sending(self, tensor: Tensor) -> int | None: ...

    def sending_copy(self, tensor: Tensor) -> None: ...

    def received(self, tensor: Tensor, link: int, leaf: bool) -> Tensor: ...


class Attachments:
    """What one message needs besides its pickle."""

    __slots__ = ("buffers", "devices", "linker", "references", "table", "tensors")

    def __init__(self, devices: tensors.DeviceMap | None, linker: Linker | None) -> None:
        self.devices = devices
        self.linker = linker
        self.references: list[Any] = []
        self.buffers: list[memoryview] = []
        self.table: tensors.TableWriter | None = None
        """The tensors that are being sent."""
        self.tensors: list[Tensor] | None = None
        """The tensors that have arrived."""

    def keeps_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if view.nbytes < tensors.OUT_OF_BAND:
            return True
        self.buffers.append(tensors.shielded(view).data)
        return False


class Parts(list[Any]):
    """A message that keeps alive the tensors into which its buffers point."""

    __slots__ = ("_table",)

    def __init__(self, first: bytes, attachments: Attachments) -> None:
        self.append(first)
        self.extend(attachments.buffers)
        self._table = attachments.table
