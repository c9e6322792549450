"""The same elements in another arrangement. Nothing here copies or does arithmetic."""

from __future__ import annotations

import math
from typing import Self, overload

from uopc.ir import Ops, Shape, UOp
from uopc.ir.sizes import Size, equal
from uopc.tensor.ops.alignment import rearranged, respelled, stretched
from uopc.tensor.ops.arguments import (
    Axes,
    Sizes,
    axes_in,
    axis_in,
    axis_or_dim,
    integer,
    integers,
    some_axes,
    unpacked,
)
from uopc.tensor.ops.axes import moved, windowed, without
from uopc.tensor.ops.base import TensorBase


def _inferred(name: str, old: Shape, new: Shape) -> Shape:
    """`new` with its -1 worked out, so that it holds as many elements as `old`."""
    count, known = math.prod(old), math.prod(n for n in new if n != -1)
    shape = tuple([count // known if n == -1 and known else n for n in new])
    if new.count(-1) > 1 or any(n < 0 for n in shape) or not equal(math.prod(shape), count):
        raise ValueError(f"{name}: cannot arrange the {count} elements of {old} as {new}")
    return shape


def _reshape(x: UOp, shape: Shape) -> UOp:
    return rearranged(x, _inferred("reshape", x.shape, shape))


def _flatten(x: UOp, start: int, end: int) -> UOp:
    first, last = (axis_in("flatten", axis, x.shape) for axis in (start, end))
    if first > last:
        raise ValueError(f"flatten: axis {start} comes after axis {end} in the shape {x.shape}")
    return x.reshape((*x.shape[:first], math.prod(x.shape[first : last + 1]), *x.shape[last + 1 :]))


def _unflatten(x: UOp, axis: int, sizes: Shape) -> UOp:
    axis = axis_in("unflatten", axis, x.shape)
    parts = _inferred("unflatten", x.shape[axis : axis + 1], sizes)
    return rearranged(x, x.shape[:axis] + parts + x.shape[axis + 1 :])


def _squeeze(x: UOp, axes: tuple[int, ...] | None) -> UOp:
    ones = [axis for axis in axes_in("squeeze", axes, x.shape) if equal(x.shape[axis], 1)]
    sizes = tuple([1 if axis in ones else n for axis, n in enumerate(x.shape)])
    return without(respelled(x, sizes), ones)


def _unsqueeze(x: UOp, axis: int) -> UOp:
    axis = axis_in("unsqueeze", axis, x.shape, new=1)
    return x.reshape((*x.shape[:axis], 1, *x.shape[axis:]))


def _permute(x: UOp, order: tuple[int, ...]) -> UOp:
    axes = [axis_in("permute", axis, x.shape) for axis in order]
    if sorted(axes) != list(range(len(x.shape))):
        raise ValueError(f"permute: {order} must name each axis of {x.shape} once")
    return x.permute(axes)


def _transpose(x: UOp, a: int, b: int) -> UOp:
    a, b = axis_in("transpose", a, x.shape), axis_in("transpose", b, x.shape)
    return x.permute([{a: b, b: a}.get(axis, axis) for axis in range(len(x.shape))])


def _swap_last(x: UOp) -> UOp:
    return _transpose(x, -1, -2) if len(x.shape) > 1 else x


def _movedim(x: UOp, source: int, destination: int) -> UOp:
    source, destination = (axis_in("movedim", axis, x.shape) for axis in (source, destination))
    return moved(x, source, destination) if x.shape else x


def _expand(x: UOp, shape: Shape, name: str) -> UOp:
    old = (-1,) * (len(shape) - len(x.shape)) + x.shape
    sizes = tuple([own if n == -1 else n for n, own in zip(shape, old)])
    if any(n < 0 for n in sizes):
        raise ValueError(f"{name}: the shape {x.shape} does not broadcast to {shape}")
    return stretched(name, x, sizes)


def _flip(x: UOp, axes: tuple[int, ...] | None) -> UOp:
    return x.flip(axes_in("flip", axes, x.shape))


def _unfold(x: UOp, axis: int, size: Size, step: Size) -> UOp:
    axis = axis_in("unfold", axis, x.shape)
    if not x.shape or step < 1 or not 0 < size <= x.shape[axis]:
        raise ValueError(f"unfold: axis {axis} of {x.shape} has no windows of {size}, step {step}")
    return windowed(x, axis, size, step)


def _contiguous(x: UOp) -> UOp:
    return UOp(Ops.STAGE, (x,))


class Views(TensorBase):
    """Reshaping, reordering and broadcasting. A shape may be spread out or given as one tuple."""

    __slots__ = ()

    @overload
    def size(self) -> tuple[int, ...]: ...

    @overload
    def size(self, dim: int) -> int: ...

    def size(self, dim: int | None = None) -> tuple[int, ...] | int:
        """The shape, or the length of one axis."""
        if dim is None:
            return self.shape
        if not self.shape:
            raise IndexError("size: a scalar has no axes")
        return self.shape[axis_in("size", integer("size", dim), self.shape)]

    def dim(self) -> int:
        """The number of axes."""
        return self.ndim

    def reshape(self, *shape: Sizes) -> Self:
        """The elements in row-major order, in another shape. One size may be -1: what is left."""
        return self._view(_reshape, shape=unpacked("reshape", shape))

    view = reshape

    def view_as(self, other: TensorBase) -> Self:
        """`reshape(other.shape)`."""
        return self.reshape(other.shape)

    def flatten(self, start: int = 0, end: int = -1) -> Self:
        """The axes from `start` to `end`, both included, as one."""
        return self._view(_flatten, start=integer("flatten", start), end=integer("flatten", end))

    @axis_or_dim
    def unflatten(self, axis: int, sizes: Sizes) -> Self:
        """One axis as several, of `sizes`. One size may be -1."""
        sizes = integers("unflatten", sizes)
        return self._view(_unflatten, axis=integer("unflatten", axis), sizes=sizes)

    @axis_or_dim
    def squeeze(self, axis: Axes = None) -> Self:
        """Without those of the given axes, by default all, that have size 1."""
        return self._view(_squeeze, axes=some_axes("squeeze", axis))

    @axis_or_dim
    def unsqueeze(self, axis: int) -> Self:
        """With a new axis of size 1, which is number `axis` of the result."""
        return self._view(_unsqueeze, axis=integer("unsqueeze", axis))

    def permute(self, *order: Sizes) -> Self:
        """Axis i of the result is axis `order[i]` of this tensor."""
        return self._view(_permute, order=unpacked("permute", order))

    def transpose(self, a: int = -1, b: int = -2) -> Self:
        """With axes `a` and `b` exchanged."""
        return self._view(_transpose, a=integer("transpose", a), b=integer("transpose", b))

    @property
    def T(self) -> Self:  # noqa: N802 - NumPy's name
        """With the last two axes exchanged. A vector or a scalar stays as it is."""
        return self._view(_swap_last)

    def t(self) -> Self:
        """`T`, as a method."""
        return self.T

    def movedim(self, source: int, destination: int) -> Self:
        """With axis `source` at `destination`, and the others in their order."""
        source, destination = integers("movedim", (source, destination))
        return self._view(_movedim, source=source, destination=destination)

    def expand(self, *shape: Sizes) -> Self:
        """Broadcast to `shape`: leading axes are added, and axes of size 1 repeat. -1 keeps one."""
        return self._view(_expand, shape=unpacked("expand", shape), name="expand")

    def expand_as(self, other: TensorBase) -> Self:
        """`expand(other.shape)`."""
        return self.expand(other.shape)

    def broadcast_to(self, *shape: Sizes) -> Self:
        """`expand`, by NumPy's name."""
        return self._view(_expand, shape=unpacked("broadcast_to", shape), name="broadcast_to")

    @axis_or_dim
    def flip(self, axis: Axes = None) -> Self:
        """Reversed along one axis, several, or by default all."""
        return self._apply(_flip, axes=some_axes("flip", axis))

    @axis_or_dim
    def unfold(self, axis: int, size: int, step: int = 1) -> Self:
        """Windows of `size` elements, `step` apart along `axis`. They form a new last axis."""
        axis, size, step = integers("unfold", (axis, size, step))
        return self._view(_unfold, axis=axis, size=size, step=step)

    def contiguous(self) -> Self:
        """The same value, written to memory here: a kernel boundary. No operation requires it."""
        return self._apply(_contiguous)
