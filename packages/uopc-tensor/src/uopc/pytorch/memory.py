"""Memory that PyTorch and a plan share. No element is copied on its way in or out."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any, Final, NamedTuple

import torch

from uopc.ir.abi import Buffer, HostDevice
from uopc.pytorch.strides import arrangement, dense_strides, span

# PyTorch gives a large result fresh pages at every call, which cost more than most kernels do.
# From this size on, a result comes from the device's pool instead.
_POOLED_BYTES: Final = 1 << 20
_CPU: Final = torch.device("cpu")


class Form(NamedTuple):
    """A dense result, whose axes lie in `order`.

    If PyTorch expects gaps in it, `wanted` has those strides and the offset.
    """

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    order: tuple[int, ...]
    nbytes: int
    wanted: tuple[tuple[int, ...], int] | None

    @classmethod
    def of(
        cls, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...], offset: int
    ) -> Form:
        layout, wanted = arrangement(shape, strides), None
        if offset or not layout.is_plain:
            # No result can be written through strides that overlap.
            has_room = not layout.repeated and span(shape, strides) >= math.prod(shape)
            wanted = (strides, offset) if has_room else None
            strides = dense_strides(shape, layout.order)
        return cls(dtype, shape, strides, layout.order, math.prod(shape) * dtype.itemsize, wanted)

    @classmethod
    def to_write(cls, target: torch.Tensor) -> Form:
        """That of a result which is to overwrite a tensor."""
        return cls.of(target.dtype, tuple(target.shape), target.stride(), 0)._replace(wanted=None)

    def spread(self, dense: torch.Tensor) -> torch.Tensor:
        """The result with the strides that are `wanted`."""
        assert self.wanted is not None
        strides, offset = self.wanted
        storage = dense.new_zeros(offset + span(self.shape, strides)).untyped_storage()
        return dense.new_empty(0).set_(storage, offset, self.shape, strides).copy_(dense)


def lent(
    device: HostDevice, tensors: Sequence[torch.Tensor], nbytes: Sequence[int]
) -> list[Buffer]:
    """A buffer over each tensor's memory, which keeps that memory alive."""
    buffers = []
    for tensor, size in zip(tensors, nbytes):
        address = tensor.data_ptr()
        if address % tensor.itemsize:  # As in a file that is mapped. C may assume otherwise.
            flat = tensor.as_strided((size // tensor.itemsize,), (1,)).clone()
            tensor, address = flat, flat.data_ptr()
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
