"""Inputs that come to overlap one that a function updates in place.

A graph holds only for the overlap that it was traced with, and PyTorch does not check that.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Final

import torch
from torch._C._dynamo.guards import compute_overlapping_tensors
from torch._guards import TracingContext

_Function = Callable[..., Any]
_MAX_TRACES: Final = 64
_storage: Final = torch._C._storage_address


def guarded(trace: Callable[[Sequence[Any]], _Function], examples: Sequence[Any]) -> _Function:
    """`trace(examples)`, which is traced again for a call whose inputs overlap in another way."""
    first, context = trace(examples), TracingContext.try_get()
    infos = context.fw_metadata.input_info if context and context.fw_metadata else ()
    if not any(info.mutates_data for info in infos):
        return first
    slots = [slot for slot, x in enumerate(examples) if _is_plain(x)]
    # PyTorch has merged the inputs that overlap, if it knows of fewer than there are.
    written = [x for x in slots if len(infos) != len(examples) or infos[x].mutates_data]
    overlap = functools.partial(_overlap, slots, written)
    usual, others = overlap(examples), dict[Hashable, _Function]()

    def run(*inputs: Any) -> Any:
        if (found := overlap(inputs)) == usual:
            return first(*inputs)
        key = (found, *[(x.shape, x.stride()) if torch.is_tensor(x) else x for x in inputs])
        if (function := others.get(key)) is None:
            if len(others) >= _MAX_TRACES:
                others.clear()
            try:
                function = others[key] = trace(inputs)
            except Exception as error:  # As it does if the graph takes a changing float.
                raise RuntimeError(
                    "uopc: an input that is updated in place overlaps others in a new way, for"
                    " which PyTorch cannot trace the function; pass a clone() of the others"
                ) from error
        return function(*inputs)

    return run


def _is_plain(x: object) -> bool:
    is_tensor = isinstance(x, torch.Tensor) and type(x) in (torch.Tensor, torch.nn.Parameter)
    return is_tensor and torch._C._has_storage(x)


def _overlap(
    slots: Sequence[int], written: Sequence[int], inputs: Sequence[Any]
) -> frozenset[Hashable]:
    """The slots and places of the inputs that overlap within the storage of a written one."""
    storages = [_storage(inputs[slot]) for slot in slots]
    if len(set(storages)) == len(storages):
        return frozenset()
    groups: dict[int, list[int]] = {_storage(inputs[slot]): [] for slot in written}
    for slot, storage in zip(slots, storages):
        groups.get(storage, []).append(slot)
    return frozenset(
        (group[0], group[at], inputs[group[at]].storage_offset())
        for group in groups.values()
        for at in compute_overlapping_tensors([inputs[slot] for slot in group], symbolic=False)
    )
