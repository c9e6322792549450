"""The weights that `freeze` makes constants. What a plan makes of one, such as a packed copy, lasts
as long as its value here does.

A value is replaced when PyTorch's version counter moves or the weight gets other memory. That
catches `load_state_dict`, but no fused optimizer and no write through `.data`.
"""

from __future__ import annotations

import functools
import weakref
from typing import Final, NamedTuple

import torch

from uopc.ir import dtypes
from uopc.ir.abi import Buffer, HostDevice
from uopc.pytorch.memory import lent
from uopc.tensor.lazy.values import Value, kind_of


class _Frozen(NamedTuple):
    state: tuple[int, int, int]
    value: Value
    buffer: Buffer  # With this second owner, a plan leaves the value its buffer.
    reference: weakref.ref[torch.Tensor]


_FROZEN: Final[dict[int, _Frozen]] = {}


def frozen(device: HostDevice, weight: torch.Tensor, nbytes: int) -> Value:
    """The value whose buffer lies over this weight's memory."""
    state = weight.data_ptr(), nbytes, 0 if weight.is_inference() else weight._version
    if (known := _FROZEN.get(id(weight))) is None or known.state != state:
        # The buffer keeps the memory, and so its address, without keeping the weight itself.
        (buffer,) = lent(device, [weight.detach()], [nbytes])
        value = Value(kind_of(dtypes.u8, (nbytes,), "cpu"), data=buffer)
        reference = weakref.ref(weight, functools.partial(_FROZEN.pop, id(weight)))
        known = _FROZEN[id(weight)] = _Frozen(state, value, buffer, reference)
    return known.value
