"""Memory that PyTorch and a plan share. No element is copied on its way in or out."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, Final

import torch

from uopc.ir.abi import Buffer, HostDevice
from uopc.pytorch.layouts import Form
from uopc.pytorch.strides import span

# PyTorch gives a large result fresh pages at every call, which cost more than most kernels do.
# From this size on, a result comes from the device's pool instead.
_POOLED_BYTES: Final = 1 << 20
_CPU: Final = torch.device("cpu")


def lent(device: HostDevice, tensors: list[torch.Tensor], nbytes: Sequence[int]) -> list[Buffer]:
    """A buffer over each tensor's memory, which keeps that memory alive.

    A tensor that is not aligned for its elements, as one in a mapped file may be, is first replaced
    in the list by a copy. So is a gradient that PyTorch only marked as negated, or as all zeros.
    """
    buffers: list[Buffer] = []
    for tensor, size in zip(tensors, nbytes):
        address = tensor.data_ptr()
        if (
            address % tensor.itemsize
            or tensor.is_neg()
            or (not address and tensor._is_zerotensor())
        ):
            flat = tensor.as_strided((size // tensor.itemsize,), (1,)).clone()
            tensor = tensors[len(buffers)] = flat.as_strided(tensor.shape, tensor.stride())
            address = tensor.data_ptr()
        if size and not address:
            raise RuntimeError(f"uopc: a tensor of shape {list(tensor.shape)} has no memory")
        buffers.append(device.borrow(address, size, tensor))
    return buffers


def apart(
    tensors: Sequence[torch.Tensor], nbytes: Sequence[int], written: Collection[int]
) -> list[torch.Tensor]:
    """The tensors, with a copy for each that is to be `written` but shares memory with another."""
    starts = [tensor.data_ptr() for tensor in tensors]
    found, end, furthest = list(tensors), 0, 0
    for slot in sorted(range(len(starts)), key=starts.__getitem__):
        if starts[slot] < end:
            for shared in (slot, furthest):
                if shared in written:
                    found[shared] = tensors[shared].clone()
        if starts[slot] + nbytes[slot] > end:
            end, furthest = starts[slot] + nbytes[slot], slot
    return found


def allocated(device: HostDevice, form: Form) -> tuple[torch.Tensor, Buffer]:
    """A new tensor, and a buffer over its memory."""
    if form.nbytes < _POOLED_BYTES:
        tensor = torch.empty_strided(form.shape, form.strides, dtype=form.dtype, device=_CPU)
        return tensor, device.borrow(tensor.data_ptr(), form.nbytes, tensor)
    buffer: Any = device.allocate(form.nbytes)
    flat = torch.frombuffer(buffer.view(), dtype=form.dtype)
    return flat.as_strided_(form.shape, form.strides), buffer


def copied(device: HostDevice, source: Any, form: Form) -> torch.Tensor:
    """A new tensor with the bytes of a buffer."""
    tensor, buffer = allocated(device, form)
    if form.nbytes:
        buffer.write(source.view())
    return tensor


def spread(dense: torch.Tensor, strides: Sequence[int], offset: int) -> torch.Tensor:
    """A copy with gaps between its elements."""
    storage = dense.new_zeros(offset + span(dense.shape, strides)).untyped_storage()
    return dense.new_empty(0).set_(storage, offset, dense.shape, strides).copy_(dense)
