"""The layouts of a call's tensors: those that PyTorch foresaw, and those that they really have."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Mapping
from typing import Final, NamedTuple

import torch
from torch.fx import Node

from uopc.pytorch.strides import Arrangement, arrangement, dense_strides, span
from uopc.pytorch.symbols import Formula, evaluated, fitted, formula

# A node whose metadata has this key is stored with its axes in that order, and not in PyTorch's.
ORDER: Final = "uopc.order"

# A real tensor's dtype, shape and strides.
Actual = tuple[torch.dtype, tuple[int, ...], tuple[int, ...]]


class Described(NamedTuple):
    """A tensor that is read, at any sizes. `strides` are given only if it is not dense."""

    dtype: torch.dtype
    shape: tuple[Formula, ...]
    strides: tuple[Formula, ...]
    layout: Arrangement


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


@functools.lru_cache(maxsize=4096)
def form_of(actual: Actual, offset: int = 0) -> Form:
    dtype, shape, strides = actual
    layout, wanted = arrangement(shape, strides), None
    if offset or not layout.is_plain:
        # No result can be written through strides that overlap.
        has_room = not layout.repeated and span(shape, strides) >= math.prod(shape)
        wanted = (strides, offset) if has_room else None
        strides = dense_strides(shape, layout.order)
    return Form(dtype, shape, strides, layout.order, math.prod(shape) * dtype.itemsize, wanted)


@functools.lru_cache(maxsize=4096)
def measured(actual: Actual) -> tuple[Described, int]:
    """A tensor in terms of ints, and the bytes from its first element to its last."""
    dtype, shape, strides = actual
    layout = arrangement(shape, strides)
    described = Described(dtype, tuple(shape), () if layout.is_dense else strides, layout)
    return described, int(span(shape, strides)) * dtype.itemsize


class Foreseen:
    """The formulas that PyTorch has for a node's tensor."""

    def __init__(self, node: Node) -> None:
        fake = node.meta["val"]
        self._dtype, self._order = fake.dtype, node.meta.get(ORDER)
        self._shape, self._strides = (
            list(map(formula, fake.shape)),
            list(map(formula, fake.stride())),
        )
        self._offset = formula(fake.storage_offset())
        self._is_symbolic = str in map(type, self._shape + self._strides)

    def described(self, actual: Actual, symbols: Mapping[str, int]) -> Described:
        """A real tensor, in terms of those formulas that it agrees with."""
        fixed, _ = measured(actual)
        if not self._is_symbolic or len(fixed.shape) != len(self._shape):
            return fixed
        shape = [fitted(*pair, symbols) for pair in zip(self._shape, actual[1])]
        strides = [
            fitted(*pair, symbols) for pair in zip(self._strides, actual[2]) if fixed.strides
        ]
        return fixed._replace(shape=tuple(shape), strides=tuple(strides))

    def form(self, symbols: Mapping[str, int]) -> Form:
        """How to store the node's result."""
        shape = tuple([evaluated(size, symbols) for size in self._shape])
        if self._order is not None:
            return form_of((self._dtype, shape, dense_strides(shape, self._order)))
        strides, offset = tuple([evaluated(stride, symbols) for stride in self._strides]), 0
        with contextlib.suppress(NameError):
            offset = evaluated(self._offset, symbols)
        return form_of((self._dtype, shape, strides), offset)
