"""Cheap looks at a tensor's values. None draws a random number or copies a large tensor."""

import contextlib
import ctypes
import zlib
from collections.abc import Iterator, Sequence
from typing import TypeGuard

import torch
from torch import Tensor, nn

from torchkeel.contract._upstream import tensors

_SMALL = 1 << 16
_SAMPLE = 256


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Keep our reads from the script's modes, which may count or replay each operation."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.no_grad():
        yield


def local(tensor: Tensor) -> Tensor:
    """This rank's values, without a copy. Empty if there are none to read."""
    if type(tensor) is not Tensor and type(tensor) is not nn.Parameter:
        if tensors.is_lazy(tensor):
            return torch.empty(0, device="cpu")
        tensor = next(tensors.local_parts(tensor), tensor)
    if tensor.is_sparse:
        return tensor._values()
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    if not plain or tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return torch.empty(0, device="cpu")
    return tensor


def is_ordinary(value: object) -> TypeGuard[Tensor]:
    """Whether it is a dense tensor that holds its own values, unlike one inside `vmap`."""
    if type(value) is not Tensor or value.is_nested or value.layout != torch.strided:
        return False
    return not torch._C._functorch.is_functorch_wrapped_tensor(value)


def version(tensor: Tensor) -> int:
    """Moves with each write that torch counts."""
    if type(tensor) is Tensor:
        return 0 if tensor.is_inference() else tensor._version
    return tensor._version + local(tensor)._version


def fingerprint(tensor: Tensor) -> int:
    """Equal for equal bits. A large tensor is summed where it is, as 64-bit integers."""
    data = local(tensor)
    if data.nbytes <= _SMALL:
        data = data.cpu().contiguous()
        address = data.data_ptr()
        return zlib.crc32(ctypes.string_at(address, data.nbytes)) if address else 0
    if not data.is_contiguous():  # Such as channels-last. The order does not matter to a sum.
        data = data.permute(sorted(range(data.ndim), key=data.stride, reverse=True))
    if not data.is_contiguous() or data.storage_offset() * data.element_size() % 8:
        return int(tensors.digest(data), 16)
    raw = data.detach().view(-1).view(torch.uint8)
    whole = len(raw) // 8 * 8
    return int(raw[:whole].view(torch.int64).sum()) + sum(raw[whole:].tolist())


def nonzero(several: Sequence[Tensor]) -> list[bool]:
    """Whether each has an element other than 0."""
    if not several:
        return []
    norms = torch._foreach_norm([local(tensor) for tensor in several])
    return [value != 0 for value in torch.stack([n.to(norms[0].device) for n in norms]).tolist()]


def sample(tensor: Tensor) -> Tensor:
    """A few elements, evenly spaced, as doubles on the CPU."""
    flat = local(tensor).detach().reshape(-1)
    picked = flat[:: len(flat) // _SAMPLE | 1]
    return (picked.real if picked.is_complex() else picked).cpu().to(torch.float64, copy=True)
