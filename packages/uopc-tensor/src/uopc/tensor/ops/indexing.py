"""NumPy's indexing: takes a key apart into what shapes the graph and what is known at run time."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any, Final, Self

from uopc.ir import Shape, UOp, dtypes
from uopc.ir.sizes import Size, guess
from uopc.tensor.context.modes import GRADIENTS
from uopc.tensor.lazy.handle import keep_when_computed
from uopc.tensor.lazy.lengths import Length, raw, wrapped
from uopc.tensor.ops.alignment import stretched
from uopc.tensor.ops.arguments import fitted
from uopc.tensor.ops.axes import position_dtype
from uopc.tensor.ops.base import Operand, Scalar, TensorBase
from uopc.tensor.ops.masks import indices_of, nonzero
from uopc.tensor.ops.pieces import Pieces
from uopc.tensor.ops.selection import ARRAY, NEW_AXIS, Key, Span, getitem, setitem, written

# A slice that fits an axis more often than this is probably one of many, as a batch of a data set
# is. Its offset is then an operand, so that they all share a plan.
_MAX_FIXED_SLICES: Final = 4


def _fill_masked(x: UOp, value: UOp, mask: UOp) -> UOp:
    fill = written("index assignment", value, x, x.shape)
    mask = mask.reshape(mask.shape + (1,) * len(x.shape[len(mask.shape) :]))
    return stretched("index assignment", mask, x.shape).where(fill, x)


def _is_mask(item: object) -> bool:
    return isinstance(item, TensorBase) and item.dtype is dtypes.bool


class Indexing(Pieces):
    """`x[key]` and `x[key] = value`, with integers, slices, None, `...`, and int or bool arrays.

    The result is a new value, never an alias, so `x[0][1] = 5` is an error. A negative index counts
    from the end. Of several writes to one place, the last wins.
    """

    __slots__ = ()

    def __getitem__(self, key: Any) -> Self:
        parsed, operands = self._parsed(self._items(key))
        copies = any(isinstance(index, TensorBase) and index.ndim for index in operands)
        return (self._apply if copies else self._view)(getitem, *operands, key=parsed)

    def __setitem__(self, key: Any, value: Operand) -> None:
        self._require_own("index assignment")
        is_array = hasattr(value, "__dlpack__") and not isinstance(value, TensorBase)
        if is_array or isinstance(value, list | tuple | range):
            value = self._elements("index assignment", value)
        items, value = self._items(key), fitted(value, self.dtype)
        is_scalar = isinstance(value, int | float | Scalar) or getattr(value, "shape", None) == ()
        mask = items[0]
        is_masked = len(items) == 2 and _is_mask(mask) and mask.shape == self.shape[: mask.ndim]
        if is_scalar and is_masked:
            self._assign(self._apply(_fill_masked, value, mask))  # This need not count the mask.
        else:
            parsed, operands = self._parsed(items)
            self._assign(self._apply(setitem, value, *operands, key=parsed))
        # Or a cache that is only ever read in slices would repeat all its writes at each read.
        keep_when_computed(self)

    def __iter__(self) -> Iterator[Self]:
        if not self.shape:
            raise TypeError("iter: a tensor of shape () has no rows")
        return map(self.__getitem__, range(self.shape[0]))

    def nonzero(self) -> Self:
        """The i64 indices of the nonzero elements, of shape (count, ndim), in row-major order.

        The count is part of the shape, so reading the shape computes it, as for `x[mask]`.
        """
        return nonzero(self)

    def _items(self, key: Any) -> list[Any]:
        """The items of a key, with one `...` among them, and lists and arrays as tensors."""
        items = list(key) if isinstance(key, tuple) else [key]
        ellipses = 0
        for position, item in enumerate(items):
            if type(item) is slice or type(item) is int:
                continue
            if item is Ellipsis:
                ellipses += 1
            elif isinstance(item, list | tuple | range):
                dtype = None if item else dtypes.i32
                items[position] = type(self)(list(item), dtype, device=self.device)
            elif getattr(item, "ndim", 0) and not isinstance(item, TensorBase):
                items[position] = type(self)(item, device=self.device)
        if ellipses > 1:
            raise IndexError("index: a key can hold only one ...")
        return items if ellipses else [*items, Ellipsis]

    def _parsed(self, items: list[Any]) -> tuple[Key, list[Operand]]:
        shape = self._sizes
        used = sum([item.ndim if _is_mask(item) else item is not None for item in items]) - 1
        if used > len(shape):
            raise IndexError(f"index: {used} indices are too many for the shape {shape}")
        entries: list[Span | str] = []
        operands: list[Operand] = []
        picks: dict[int, int] = {}  # for each item that is an integer or an array, its first entry
        axis = 0
        for position, item in enumerate(items):
            if item is None:
                entries.append(NEW_AXIS)
            elif item is Ellipsis:
                entries += [Span(0, length) for length in shape[axis : axis + len(shape) - used]]
                axis += len(shape) - used
            elif isinstance(item, TensorBase):
                picks[position] = len(entries)
                arrays = self._mask_indices(item, axis) if _is_mask(item) else (item,)
                entries += [ARRAY] * len(arrays)
                operands += arrays
                axis += len(arrays)
            else:
                if not isinstance(item, slice):
                    picks[position] = len(entries)
                span, start = _span(item, axis, shape)
                if span.low is not None and self._moves(span, start, shape[axis]):
                    operands.append(Scalar(wrapped(span.low), position_dtype(shape[axis])))
                    span = Span(None, *span[1:])
                entries.append(span)
                axis += 1
        adjacent = picks and max(picks) - min(picks) == len(picks) - 1
        return Key(tuple(entries), min(picks.values()) if adjacent else 0), operands

    def _mask_indices(self, mask: Any, axis: int) -> tuple[Self, ...]:
        if not mask.ndim or mask.shape != self.shape[axis : axis + mask.ndim]:
            raise IndexError(
                f"index: the mask {mask.shape} does not match {self.shape} at axis {axis}"
            )
        return tuple(indices_of(mask))

    def _moves(self, span: Span, start: Size | None, length: Size) -> bool:
        """Whether to take the offset at run time. Where a gradient is wanted, a view is faster."""
        if start is None or start < 0:
            return False
        taken, room = span.taken, length - span.width * _MAX_FIXED_SLICES
        if type(room) is not int or type(taken) is not int:
            taken, room = guess(taken), guess(room)  # Either way is right at every length.
        return taken > 0 and room > 0 and not (GRADIENTS.get() and self.requires_grad)


def _index(value: Any) -> Size:
    return raw(value) if type(value) is Length else operator.index(value)


def _edge(at: Size, length: Size, after: bool) -> Size:
    """The edge before or after the place that a slice's bound names, kept within the axis."""
    return max(at + length + after, 0) if at < 0 else min(at + after, length)


def _sliced(start: Size | None, stop: Size | None, step: int, length: Size) -> Span:
    if not step:
        raise ValueError("index: slice step cannot be zero")
    lower, upper = (start, stop) if step > 0 else (stop, start)
    low = 0 if lower is None else _edge(lower, length, step < 0)
    high = length if upper is None else _edge(upper, length, step < 0)
    span = Span(low, -(-max(high - low, 0) // abs(step)), step)
    return span if step > 0 else span._replace(low=high - span.width)


def _span(item: Any, axis: int, shape: Shape) -> tuple[Span, Size | None]:
    """The places that a slice or an integer selects, and the start as it was written."""
    length = shape[axis]
    try:
        if isinstance(item, slice):
            start = None if item.start is None else _index(item.start)
            stop = None if item.stop is None else _index(item.stop)
            step = 1 if item.step is None else operator.index(item.step)
            if start is None and stop is None and step == 1:
                return Span(0, length), None
            return _sliced(start, stop, step, length), start
        if isinstance(item, bool):
            raise TypeError
        at = _index(item)
    except TypeError:
        wanted = "integers, slices of them, None, ... and integer or bool arrays"
        raise TypeError(f"index: takes {wanted}, got {item!r}") from None
    if not -length <= at < length:
        raise IndexError(f"index: {at} is out of range for axis {axis} of the shape {shape}")
    return Span(at + length if at < 0 else at, 1, dropped=True), at
