"""Views, pieces and margins, and the writes to a view that functionalization turns into values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from uopc.ir import Ops, UOp, dtypes
from uopc.ir.sizes import Size, equal, guess
from uopc.pytorch.operators.registry import (
    Call,
    Operand,
    Unsupported,
    axes_of,
    axis_of,
    cast,
    filled,
    fitting,
    operator,
    pulled_back,
)
from uopc.tensor.ops import pieces
from uopc.tensor.ops.alignment import rearranged, respelled, stretched
from uopc.tensor.ops.axes import (
    along,
    confined,
    inward,
    narrowed,
    outward,
    padded,
    position_dtype,
    windowed,
)
from uopc.tensor.ops.selection import Key, Span, getitem, setitem


@operator("view.default", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze")
def view(call: Call, x: UOp, *_: Any) -> UOp:
    return rearranged(x, call.shape)


@operator("view.dtype")
def view_as_dtype(call: Call, x: UOp) -> UOp:
    return x.bitcast(call.dtype)


@operator("expand")
def expand(call: Call, x: UOp, *_: Any) -> UOp:
    return stretched("expand", x, call.shape)


@operator("permute")
def permute(call: Call, x: UOp, dims: Sequence[int]) -> UOp:
    return x.permute([axis_of(x, dim) for dim in dims])


@operator("transpose", "t")
def transpose(call: Call, x: UOp, first: int = 0, second: int = -1) -> UOp:
    a, b = axis_of(x, first), axis_of(x, second)
    return x.permute([{a: b, b: a}.get(axis, axis) for axis in range(len(x.shape))])


@operator("flip")
def flip(call: Call, x: UOp, dims: Sequence[int]) -> UOp:
    return x.flip(axes_of(x, dims)) if dims else x


@operator("repeat")
def repeat(call: Call, x: UOp, counts: Sequence[Size]) -> UOp:
    return pieces.repeat(x, tuple(counts))


@operator("unfold")
def unfold(call: Call, x: UOp, dim: int, size: Size, step: Size) -> UOp:
    if size == 0:
        return filled(0, x.dtype, call.shape)
    return windowed(x, axis_of(x, dim), size, step) if x.shape else x.reshape((1,))


@operator("unfold_backward")
def unfold_backward(call: Call, grad: UOp, _: Any, *window: Any) -> UOp:
    x = filled(0, call.dtype, call.shape)
    return x if 0 in grad.shape else pulled_back(lambda x: unfold(call, x, *window), grad, x)[0]


def _span(
    x: UOp, dim: int, start: Size | None, taken: Size, step: Size, drops: bool = False
) -> Key:
    """The key of `taken` places along one axis. A negative start counts from the end."""
    axis, start = axis_of(x, dim), 0 if start is None else start
    span = Span(max(start + x.shape[axis], 0) if start < 0 else start, taken, int(step), drops)
    return Key(tuple([span if k == axis else Span(0, n) for k, n in enumerate(x.shape)]), 0)


@operator("slice")
def slice_(call: Call, x: UOp, dim: int, start: Size | None, _: Size | None, step: Size) -> UOp:
    return getitem(x, key=_span(x, dim, start, call.shape[dim], step))


@operator("select")
def select(call: Call, x: UOp, dim: int, at: Size) -> UOp:
    return getitem(x, key=_span(x, dim, at, 1, 1, drops=True))


@operator("slice_scatter")
def slice_scatter(
    call: Call, x: UOp, part: UOp, dim: int, start: Size | None, _: Size | None, step: Size
) -> UOp:
    return setitem(x, cast(part, x.dtype), key=_span(x, dim, start, part.shape[dim], step))


@operator("select_scatter")
def select_scatter(call: Call, x: UOp, part: UOp, dim: int, at: Size) -> UOp:
    return setitem(x, cast(part, x.dtype), key=_span(x, dim, at, 1, 1, drops=True))


def _unselected(call: Call, grad: UOp, dim: int, *place: Any) -> UOp:
    x = filled(0, call.dtype, call.shape)
    return pulled_back(lambda x: getitem(x, key=_span(x, dim, *place)), grad, x)[0]


@operator("slice_backward")
def slice_backward(
    call: Call, grad: UOp, _: Any, dim: int, start: Size, end: Size, step: Size
) -> UOp:
    return _unselected(call, grad, dim, start, grad.shape[dim], step)


@operator("select_backward")
def select_backward(call: Call, grad: UOp, _: Any, dim: int, at: Size) -> UOp:
    return _unselected(call, grad, dim, at, 1, 1, True)


@operator("split.Tensor", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")
def split(call: Call, x: UOp, _: Any, dim: int) -> list[UOp]:
    edges = [0, *itertools.accumulate(part.shape[dim] for part in call.results)]
    return [narrowed(x, axis_of(x, dim), *span) for span in itertools.pairwise(edges)]


@operator("unbind")
def unbind(call: Call, x: UOp, dim: int) -> list[UOp]:
    return [select(call, x, dim, at) for at in range(len(call.results))]


@operator("cat")
def cat(call: Call, parts: Sequence[UOp], dim: int) -> UOp:
    axis = dim % len(call.shape)
    before, after = call.shape[:axis], call.shape[axis + 1 :]
    # A part of shape (0,) goes with parts of any rank.
    parts = [respelled(x, (*before, x.shape[axis], *after)) for x in parts if x.shape != (0,)]
    if len(parts) < 2:
        return filled(parts[0] if parts else 0, call.dtype, call.shape)
    return UOp(Ops.CAT, [cast(x, call.dtype) for x in parts], axis)


@operator("stack")
def stack(call: Call, parts: Sequence[UOp], dim: int) -> UOp:
    axis = dim % len(call.shape)
    return cat(call, [x.reshape((*x.shape[:axis], 1, *x.shape[axis:])) for x in parts], axis)


@operator("roll")
def roll(call: Call, x: UOp, shifts: Sequence[Size], dims: Sequence[int]) -> UOp:
    return pieces.roll(x, tuple(shifts), tuple(dims) or None)


operator("tril")(lambda call, x, diagonal: pieces.triangle(x, diagonal, "tril"))
operator("triu")(lambda call, x, diagonal: pieces.triangle(x, diagonal, "triu"))


def margins_of(x: UOp, pad: Sequence[Size]) -> list[tuple[Size, Size]]:
    """PyTorch lists the margins of the last axis first."""
    pairs = list(zip(pad[::2], pad[1::2], strict=True))
    return [(0, 0)] * (len(x.shape) - len(pairs)) + pairs[::-1]


@operator("constant_pad_nd")
def constant_pad(call: Call, x: UOp, pad: Sequence[Size], value: Operand) -> UOp:
    margins = margins_of(x, pad)
    x, added = x.shrink(inward(x.shape, margins)), outward(margins)
    if value == 0 and repr(value) != "-0.0":
        return x.pad(added)
    return padded(x, added, filled(fitting(value, x.dtype), x.dtype, x.pad(added).shape))


def _places(sizes: Sequence[Size], strides: Sequence[Size], offset: Size, count: Size) -> UOp:
    """Where each element of a strided view lies, among `count` elements in a row."""
    dtype = position_dtype(count)
    places = filled(offset, dtypes.i64, tuple(sizes)).cast(dtype)
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        steps = UOp.arange(size, dtype) * filled(stride, dtype, (size,))
        places += along(steps, axis, tuple(sizes))
    return confined(places, count)


def _in_memory(
    call: Call, node: Any, sizes: Sequence[Size], strides: Sequence[Size], offset: Size
) -> tuple[UOp, UOp] | None:
    """A value with its axes in the order of its memory, and the places of a view of that memory.

    None is for a value that has gaps or repeats, or lacks some of the view.
    """
    x, fake = call.values[node], node.meta["val"]
    own = [call.size(stride) for stride in fake.stride()]
    order = sorted(range(len(own)), key=lambda axis: -guess(own[axis]))
    ordered, count = x.permute(order), math.prod(x.shape)
    for at, axis in enumerate(order):
        if x.shape[axis] != 1 and not equal(own[axis], math.prod(ordered.shape[at + 1 :])):
            return None
    first = offset - call.size(fake.storage_offset())
    last = first + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    return (ordered, _places(sizes, strides, first, count)) if first >= 0 and last < count else None


def _offset(call: Call, offset: Size | None) -> Size:
    return call.size(call.node.args[0].meta["val"].storage_offset()) if offset is None else offset


@operator("as_strided", "as_strided_copy")
def as_strided(call: Call, x: UOp, sizes: Any, strides: Any, offset: Size | None) -> UOp:
    if 0 in call.shape:
        return filled(0, x.dtype, call.shape)
    node = call.node.args[0]
    while not (found := _in_memory(call, node, sizes, strides, _offset(call, offset))):
        is_view = getattr(node.target, "is_view", False) and node.args[0] in call.values
        if not is_view or call.values[node.args[0]].dtype is not x.dtype:
            raise Unsupported("it reads memory that is not its input's")
        node = node.args[0]
    ordered, places = found
    return ordered.reshape((math.prod(ordered.shape),)).index(places)


@operator("as_strided_scatter")
def as_strided_scatter(
    call: Call, x: UOp, part: UOp, sizes: Any, strides: Any, offset: Size | None
) -> UOp:
    if 0 in part.shape:
        return x
    node = call.node.args[0]
    if not (found := _in_memory(call, node, sizes, strides, _offset(call, offset))):
        raise Unsupported("it writes memory that is not its input's")
    ordered, places = found
    flat = ordered.reshape((math.prod(x.shape),))
    written = UOp(Ops.SCATTER, (flat, filled(part, x.dtype, places.shape), places))
    order = ordered.arg if ordered is not x else range(len(x.shape))
    return written.reshape(ordered.shape).permute([order.index(k) for k in range(len(order))])
