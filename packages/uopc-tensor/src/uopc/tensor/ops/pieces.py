"""Cutting tensors up, joining them, and giving them margins. No element meets any arithmetic."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, Self, TypeAlias

from uopc.ir import Ops, Shape, UOp
from uopc.ir.sizes import Size, capacity, equal, guess
from uopc.tensor.lazy.handle import keep_when_computed
from uopc.tensor.lazy.lengths import wrapped
from uopc.tensor.ops.alignment import common_dtype, respelled, same_shape, stored_as
from uopc.tensor.ops.arguments import (
    Sizes,
    axis_in,
    axis_or_dim,
    described,
    fitted,
    integer,
    integers,
    new_shape,
    one_of,
    optional_integer,
)
from uopc.tensor.ops.axes import (
    confined,
    inward,
    moved,
    narrowed,
    outward,
    padded,
    position_dtype,
    positions,
)
from uopc.tensor.ops.base import Operand, TensorBase

Pairs: TypeAlias = Sequence[Sequence[int] | None]
_Pairs: TypeAlias = tuple[Shape | None, ...]


def _pairs(name: str, pairs: Any, shape: Shape) -> _Pairs:
    if isinstance(pairs, tuple | list) and len(pairs) == len(shape):
        found = tuple([None if pair is None else integers(name, pair) for pair in pairs])
        if all(pair is None or len(pair) == 2 for pair in found):
            return found
    raise ValueError(
        f"{name}: needs a pair for each axis of {shape}, first axis first; got {pairs}"
    )


def _shrink(x: UOp, spans: _Pairs) -> UOp:
    whole = [(span[0], span[1]) if span else (0, n) for span, n in zip(spans, x.shape)]
    if not all(0 <= start <= stop <= n for (start, stop), n in zip(whole, x.shape)):
        raise ValueError(f"shrink: {spans} does not lie within the shape {x.shape}")
    return x.shrink(whole)


def _cropped(x: UOp, margins: _Pairs) -> tuple[UOp, list[tuple[Size, Size]]]:
    """`x` less its negative margins, and the positive ones."""
    pairs = [(pair[0], pair[1]) if pair else (0, 0) for pair in margins]
    spans = inward(x.shape, pairs)
    if any(start > stop for start, stop in spans):
        raise ValueError(f"pad: {margins} removes more than the shape {x.shape} holds")
    return x.shrink(spans), outward(pairs)


def _pad(x: UOp, *fill: UOp, margins: _Pairs) -> UOp:
    x, added = _cropped(x, margins)
    if not fill:
        return x.pad(added)
    if fill[0].shape or (fill[0].dtype.is_float and not x.dtype.is_float):
        raise TypeError(f"pad: cannot fill {described(x)} with {described(fill[0])}")
    return padded(x, added, stored_as("pad", fill[0], x.dtype).expand(x.pad(added).shape))


def pad_from_edges(x: UOp, margins: _Pairs, mode: str) -> UOp:
    x, added = _cropped(x, margins)
    for axis, ((before, after), n) in enumerate(zip(added, x.shape)):
        if before == after == 0:
            continue
        widest = n - 1 if mode == "reflect" else n
        if not n or (mode != "replicate" and (before > widest or after > widest)):
            raise ValueError(f"pad: the shape {x.shape} is too small to {mode}-pad by {margins}")
        total = before + n + after
        at = UOp.arange(total, position_dtype(2 * total)) - before
        if mode == "reflect":
            at = (at < 0).where(-at, (at < n).where(at, 2 * (n - 1) - at))
        elif mode == "circular":
            at = (at < 0).where(at + n, (at < n).where(at, at - n))
        x = moved(moved(x, axis, 0).index(confined(at, n)), 0, axis)
    return x


def _piece(x: UOp, axis: int, start: Size, stop: Size) -> UOp:
    return narrowed(x, axis, start, stop)


def _layer(x: UOp, axis: int, at: Size) -> UOp:
    return narrowed(x, axis, at, at + 1).reshape(x.shape[:axis] + x.shape[axis + 1 :])


def _joined(name: str, parts: Sequence[UOp], axis: int) -> UOp:
    dtype = common_dtype(name, *parts)
    return UOp(Ops.CAT, [x.cast(dtype) for x in parts], axis) if len(parts) > 1 else parts[0]


def _cat(*parts: UOp, axis: int) -> UOp:
    if not all(x.shape for x in parts):
        raise ValueError("cat: a scalar has no axis to join along; use stack")
    first = parts[0].shape
    axis = axis_in("cat", axis, first)
    shapes = [first[:axis] + x.shape[axis : axis + 1] + first[axis + 1 :] for x in parts]
    for x, shape in zip(parts, shapes, strict=True):
        if len(x.shape) != len(first) or not same_shape(x.shape, shape):
            raise ValueError(f"cat: {first} and {x.shape} may differ only along axis {axis}")
    return _joined("cat", list(map(respelled, parts, shapes)), axis)


def _stack(*parts: UOp, axis: int) -> UOp:
    first = parts[0].shape
    axis = axis_in("stack", axis, first, new=1)
    for x in parts:
        if not same_shape(x.shape, first):
            raise ValueError(f"stack: the shapes {first} and {x.shape} differ")
    layer = (*first[:axis], 1, *first[axis:])
    return _joined("stack", [respelled(x, first).reshape(layer) for x in parts], axis)


def repeat(x: UOp, counts: Shape) -> UOp:
    if len(counts) < len(x.shape):
        raise ValueError(f"repeat: needs a count for each axis of {x.shape}, got {counts}")
    pairs = list(zip(counts, (1,) * (len(counts) - len(x.shape)) + x.shape, strict=True))
    spaced = x.reshape([size for _, n in pairs for size in (1, n)])
    copies = spaced.expand([size for pair in pairs for size in pair])
    return copies.reshape([count * n for count, n in pairs])


def repeat_interleave(x: UOp, count: Size, axis: int | None) -> UOp:
    """Each element `count` times in a row along `axis`, or if that is None after flattening."""
    if count < 0:
        raise ValueError(f"repeat_interleave: the count cannot be negative, got {count}")
    if axis is None or not x.shape:
        x = x.reshape((math.prod(x.shape),))
    axis = axis_in("repeat_interleave", axis or 0, x.shape)
    before, n, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    copies = x.reshape((*before, n, 1, *after)).expand((*before, n, count, *after))
    return copies.reshape((*before, n * count, *after))


def roll(x: UOp, shifts: tuple[Size, ...], axes: tuple[int, ...] | None) -> UOp:
    if axes is None:
        return roll(x.reshape((math.prod(x.shape),)), shifts, (0,)).reshape(x.shape)
    if len(shifts) != len(axes):
        raise ValueError(f"roll: needs one shift for each axis, got {shifts} for {axes}")
    for shift, axis in zip(shifts, axes, strict=True):
        axis = axis_in("roll", axis, x.shape)
        n = x.shape[axis] if x.shape else 1
        cut = -shift if guess(shift) < 0 else n - shift
        if not 0 <= cut <= n:
            cut = cut % n if n else 0
        if cut not in (0, n):
            x = UOp(Ops.CAT, (narrowed(x, axis, cut, n), narrowed(x, axis, 0, cut)), axis)
    return x


def triangle(x: UOp, diagonal: Size, name: str) -> UOp:
    if len(x.shape) < 2:
        raise ValueError(f"{name}: needs a matrix, got the shape {x.shape}")
    matrix = x.shape[-2:]
    rows, columns = map(capacity, matrix)
    if isinstance(diagonal, int):
        diagonal, dtype = min(max(diagonal, -rows), columns), position_dtype(rows + columns)
    else:
        dtype = position_dtype(rows + columns + max(capacity(diagonal), capacity(-diagonal)))
    row, column = (positions(matrix, axis).cast(dtype) for axis in (0, 1))
    line = row + diagonal
    return (line < column if name == "tril" else column < line).expand(x.shape).where(0, x)


def _diagonal(x: UOp, offset: Size, a: int, b: int) -> UOp:
    a, b = axis_in("diagonal", a, x.shape), axis_in("diagonal", b, x.shape)
    if a == b:
        raise ValueError(f"diagonal: needs two different axes of the shape {x.shape}")
    return diagonal(x, a, b, offset)


def diagonal(x: UOp, a: int, b: int, offset: Size = 0) -> UOp:
    """The elements whose index along `b` is that along `a` plus `offset`, as a new last axis."""
    left = max(offset, 0)
    top = left - offset
    count = max(min(x.shape[a] - top, x.shape[b] - left), 0)
    at = UOp.arange(count, position_dtype(max(map(capacity, x.shape))))
    others = [axis for axis in range(len(x.shape)) if axis not in (a, b)]
    indices = (
        (at, at) if count == 0 else map(confined, (at + top, at + left), (x.shape[a], x.shape[b]))
    )
    return moved(x.permute([a, b, *others]).index(*indices), 0, len(others))


class Pieces(TensorBase):
    """Parts of a tensor, and tensors made of parts."""

    __slots__ = ()

    def shrink(self, spans: Pairs) -> Self:
        """The block given by a (start, stop) for each axis, first axis first. None keeps all."""
        return self._view(_shrink, spans=_pairs("shrink", spans, self._sizes))

    def pad(self, margins: Pairs, value: Operand | None = None, mode: str = "constant") -> Self:
        """With a (before, after) margin for each axis, first axis first. A negative one crops.

        Margins hold `value`, by default zero. The modes "reflect", "replicate" and "circular"
        fill them from the tensor itself.
        """
        pairs = _pairs("pad", margins, self._sizes)
        mode = one_of("pad", "mode", mode, "constant", "reflect", "replicate", "circular")
        if mode == "constant":
            fill = () if value is None else (fitted(value, self.dtype),)
            return self._apply(_pad, *fill, margins=pairs)
        if value is not None:
            raise ValueError(f"pad: the mode {mode!r} takes no value")
        return self._apply(pad_from_edges, margins=pairs, mode=mode)

    def _length(self, name: str, axis: int) -> tuple[int, Size]:
        if not (shape := self._sizes):
            raise ValueError(f"{name}: a scalar has no axis to cut along")
        axis = axis_in(name, integer(name, axis), shape)
        return axis, shape[axis]

    @axis_or_dim
    def split(self, sizes: Sizes, axis: int = 0) -> tuple[Self, ...]:
        """Consecutive parts along `axis`: of the listed sizes, or all of one size but the last."""
        axis, length = self._length("split", axis)
        counts: Shape = integers("split", sizes)
        if not isinstance(sizes, Sequence) and (each := counts[0]) > 0:
            whole = max(guess(length) - 1, 0) // guess(each)
            rest = length - whole * each
            # True as it stands, and the condition on which there are just as many parts.
            if rest <= each and (not whole or rest > 0):
                counts = (each,) * whole + (rest,)
        if not equal(sum(counts), length) or any(count < 0 for count in counts):
            raise ValueError(f"split: cannot cut axis {axis} of {self.shape} into parts of {sizes}")
        edges = itertools.pairwise([0, *itertools.accumulate(counts)])
        return tuple([self._view(_piece, axis=axis, start=a, stop=b) for a, b in edges])

    @axis_or_dim
    def chunk(self, chunks: int, axis: int = 0) -> tuple[Self, ...]:
        """At most `chunks` parts along `axis`, each of size ceil(length / chunks) but the last."""
        axis, length = self._length("chunk", axis)
        if (chunks := integer("chunk", chunks)) < 1:
            raise ValueError(f"chunk: needs at least one chunk, got {chunks}")
        each = wrapped(-(-length // chunks))
        is_even = length % chunks == 0 or not length
        return self.split([each] * chunks if is_even else each, axis)

    @axis_or_dim
    def unbind(self, axis: int = 0) -> tuple[Self, ...]:
        """Every slice along `axis`, without that axis."""
        axis, length = self._length("unbind", axis)
        return tuple([self._view(_layer, axis=axis, at=at) for at in range(length)])

    @classmethod
    def _parts(cls, name: str, tensors: Iterable[Self]) -> list[Self]:
        parts = None if isinstance(tensors, TensorBase) else list(tensors)
        if parts is None or not all(isinstance(part, TensorBase) for part in parts):
            raise TypeError(f"{name}: takes a list of tensors, as in Tensor.{name}([a, b])")
        if not parts:
            raise ValueError(f"{name}: needs at least one tensor")
        return parts

    @classmethod
    @axis_or_dim
    def cat(cls, tensors: Iterable[Self], dim: int = 0) -> Self:
        """The tensors end to end along an axis, the only one in which their shapes may differ."""
        first, *rest = cls._parts("cat", tensors)
        joined = first._apply(_cat, *rest, axis=integer("cat", dim))
        keep_when_computed(
            joined
        )  # Or `cache = cat([cache, x])` would be a longer graph each time.
        return joined

    @classmethod
    @axis_or_dim
    def stack(cls, tensors: Iterable[Self], dim: int = 0) -> Self:
        """Tensors of one shape, side by side along a new axis."""
        first, *rest = cls._parts("stack", tensors)
        return first._apply(_stack, *rest, axis=integer("stack", dim))

    @axis_or_dim
    def stack_with(self, *others: Self, dim: int = 0) -> Self:
        """`Tensor.stack([self, *others], dim)`."""
        return self.stack([self, *others], dim)

    def repeat(self, *counts: Sizes) -> Self:
        """The whole tensor tiled, `counts[i]` times along axis i. Extra counts add leading axes."""
        return self._apply(repeat, counts=new_shape("repeat", counts))

    @axis_or_dim
    def repeat_interleave(self, repeats: int, axis: int | None = None) -> Self:
        """Each element `repeats` times in a row along `axis`; by default, after flattening."""
        name = "repeat_interleave"
        axis = optional_integer(name, axis)
        return self._apply(repeat_interleave, count=integer(name, repeats), axis=axis)

    @axis_or_dim
    def roll(self, shifts: Sizes, axis: Sizes | None = None) -> Self:
        """Moved `shifts` places up along `axis`, wrapping around; by default, as if flat."""
        axes = None if axis is None else integers("roll", axis)
        return self._apply(roll, shifts=integers("roll", shifts), axes=axes)

    def tril(self, diagonal: int = 0) -> Self:
        """In the last two axes, zeros wherever column > row + diagonal."""
        return self._apply(triangle, diagonal=integer("tril", diagonal), name="tril")

    def triu(self, diagonal: int = 0) -> Self:
        """In the last two axes, zeros wherever column < row + diagonal."""
        return self._apply(triangle, diagonal=integer("triu", diagonal), name="triu")

    def diagonal(self, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Self:
        """The elements at (i, i + offset) in axes `dim1` and `dim2`, as a new last axis."""
        offset, a, b = integers("diagonal", (offset, dim1, dim2))
        return self._view(_diagonal, offset=offset, a=a, b=b)
