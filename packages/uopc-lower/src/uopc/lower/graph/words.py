"""Narrow numbers in words of 32 bits, which are what dot instructions multiply."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from uopc.ir import DTYPES, DType, Ops, UOp, dtypes
from uopc.ir.sizes import Size
from uopc.lower.costs import ceil_div, is_long
from uopc.lower.graph.shapes import under_views


def fits(low: int, high: int, dtype: DType) -> bool:
    return dtype.min <= low and high <= dtype.max


def magnitude(x: UOp) -> int:
    """A bound on the absolute values of integers."""
    return max(-int(x.vmin), int(x.vmax))


def keeps_values(node: UOp) -> bool:
    """Whether the node is a CAST that changes no value, among integers or among floats."""
    if node.op is not Ops.CAST or node.dtype.is_float != node.src[0].dtype.is_float:
        return False
    source = node.src[0]
    if node.dtype.is_float:
        return node.dtype.itemsize > source.dtype.itemsize
    return fits(source.vmin, source.vmax, node.dtype)


def with_length(shape: Sequence[Size], axis: int, *lengths: Size) -> tuple[Size, ...]:
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


def padded(x: UOp, axis: int, length: Size) -> UOp:
    """With zeros at the end of an axis, which make it so long."""
    return x.pad([(0, length - n if at == axis else 0) for at, n in enumerate(x.shape)])


def grouped(x: UOp, axis: int, count: int) -> UOp:
    """With each run of so many along an axis on a new last axis. Zeros fill the last run."""
    runs, rank = ceil_div(x.shape[axis], count), len(x.shape)
    x = padded(x, axis, runs * count).reshape(with_length(x.shape, axis, runs, count))
    return x.permute([*range(axis + 1), *range(axis + 2, rank + 1), axis + 1])


def part(x: UOp, position: int) -> UOp:
    """`x[..., position]`, as a view."""
    kept = x.shape[:-1]
    return x.shrink([*[(0, n) for n in kept], (position, position + 1)]).reshape(kept)


def joined(x: UOp) -> UOp:
    """The value of a WORDS of x, by arithmetic."""
    bits = 8 * x.dtype.itemsize
    wide = x.bitcast(DTYPES[f"u{bits}"]).cast(dtypes.u32)
    word = part(wide, 0)
    for position in range(1, 32 // bits):
        word = word | part(wide, position) << position * bits
    return word


def parted(words: UOp, dtype: DType) -> UOp:
    """The source of a WORDS, from its value."""
    bits, shape = 8 * dtype.itemsize, (*words.shape, 4 // dtype.itemsize)
    shifts = (UOp.arange(shape[-1], dtypes.u32) * bits).expand(shape)
    shifted = words.reshape((*words.shape, 1)).expand(shape) >> shifts
    return shifted.cast(DTYPES[f"u{bits}"]).bitcast(dtype)


class Shown(NamedTuple):
    """A factor as `views` of `value`, none of which touches its `axis`.

    Each view comes with the place that this axis has in its result.
    """

    value: UOp
    axis: int
    views: tuple[tuple[UOp, int], ...]

    @staticmethod
    def of(node: UOp, axis: int) -> Shown:
        """It looks through casts that keep values too, and leaves those out."""
        views = []
        while (inner := _axis_beneath(node, axis)) is not None:
            views += [(node, axis)] * (node.op is not Ops.CAST)
            node, axis = node.src[0], inner
        while keeps_values(cast := under_views(node)):
            node = node.substitute({cast: cast.src[0]})
        return Shown(node, axis, tuple(views[::-1]))

    @property
    def is_adjacent(self) -> bool:
        """Whether neighbours along the axis would be neighbours in memory."""
        return not any(map(is_long, self.value.shape[self.axis + 1 :]))

    def showing(self, value: UOp) -> UOp:
        """The same views of another value, in which only the axis may have another length."""
        length = value.shape[self.axis]
        for view, axis in self.views:
            has_shape = view.op in (Ops.RESHAPE, Ops.EXPAND)
            arg = with_length(view.shape, axis, length) if has_shape else view.arg
            value = UOp(view.op, (value,), arg)
        return value


def _axis_beneath(node: UOp, axis: int) -> int | None:
    old = node.src[0].shape if node.src else ()
    if node.op is Ops.PERMUTE:
        return int(node.arg[axis])
    if node.op is Ops.RESHAPE:
        place = math.prod(node.shape[:axis]), node.shape[axis]
        places = [(math.prod(old[:at]), n) for at, n in enumerate(old)]
        return places.index(place) if place in places else None
    if node.op is Ops.EXPAND:
        return axis if old[axis] == node.shape[axis] else None
    if node.op is Ops.WINDOW:
        return None if axis in (node.arg.axis, len(old)) else axis
    return axis if keeps_values(node) else None
