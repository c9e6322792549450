"""Convolution and pooling. Their gradients are those that uopc derives for its own."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from uopc.ir import Number, Ops, Shape, UOp, dtypes
from uopc.ir.sizes import capacity
from uopc.pytorch.operators.registry import (
    Call,
    Unsupported,
    filled,
    operator,
    pulled_back,
    widened,
)
from uopc.tensor.ops.alignment import respelled
from uopc.tensor.ops.axes import along, padded, position_dtype, reduced
from uopc.tensor.ops.convolution import convolve, convolve_transposed


def _per_axis(rank: int, values: Sequence[int] | int) -> tuple[int, ...]:
    listed = [values] if isinstance(values, int) else values
    return tuple(map(int, listed)) * (rank // len(listed))


def _convolved(x: UOp, w: UOp, bias: UOp | None, *settings: Any) -> UOp:
    *sizes, is_transposed, extra, groups = settings
    stride, padding, dilation = (_per_axis(len(w.shape) - 2, each) for each in sizes)
    operands = (x, w) if bias is None else (x, w, bias)
    static: dict[str, Any] = {
        "padding": padding,
        "stride": stride,
        "dilation": dilation,
        "groups": int(groups),
    }
    if is_transposed:
        return convolve_transposed(*operands, extra=_per_axis(len(stride), extra), **static)
    return convolve(*operands, **static)


@operator("convolution")
def convolution(call: Call, *arguments: Any) -> UOp:
    return _convolved(*arguments).cast(call.dtype)


@operator("convolution_backward")
def convolution_backward(call: Call, grad: UOp, x: UOp, w: UOp, _: Any, *rest: Any) -> list[UOp]:
    found = pulled_back(lambda x, w: _convolved(x, w, None, *rest[:-1]), grad, x, w)
    of_bias = reduced(widened(grad), Ops.ADD, (0, *range(2, len(grad.shape))))
    return [*found, of_bias.reshape(grad.shape[1:2])]


class _Pool(NamedTuple):
    """The windows over the last axes of an input. Each field has an element for each such axis."""

    counts: Shape
    sizes: Sequence[int]
    steps: Sequence[int]
    padding: Sequence[int]
    gaps: Sequence[int]
    overhangs: bool

    def slid(self, x: UOp, fill: Number, beyond: Number | None = None) -> UOp:
        """The windows as new last axes. They see `fill` in the padding, and `beyond` after it."""
        first = len(x.shape) - len(self.sizes)
        untouched = [(0, 0)] * first
        stages = [([(margin, margin) for margin in self.padding], fill)]
        if self.overhangs:
            stages.append(
                ([(0, step - 1) for step in self.steps], fill if beyond is None else beyond)
            )
        for margins, value in stages:
            x = padded(x, untouched + margins, value) if value else x.pad(untouched + margins)
        for axis, window in enumerate(zip(self.sizes, self.steps, self.gaps), first):
            x = x.window(axis, *window)
        return respelled(x, (*x.shape[:first], *self.counts, *self.sizes))

    def places(self, plane: Shape) -> tuple[UOp, UOp]:
        """For each element of each window, its flat index in the plane, and whether it has one."""
        rank, dtype = len(plane), position_dtype(math.prod(2 * n for n in plane))
        shape = (*self.counts, *self.sizes)
        flat, inside = filled(0, dtype, shape), filled(True, dtypes.bool, shape)
        for axis, length in enumerate(plane):
            starts = UOp.arange(shape[axis], dtype) * self.steps[axis] - self.padding[axis]
            taps = UOp.arange(self.sizes[axis], dtype) * self.gaps[axis]
            at = along(starts, axis, shape) + along(taps, rank + axis, shape)
            flat, inside = flat * length + at, inside & (at >= 0) & (at < length)
        return flat, inside


def _pool(rank: int, x: UOp, result: Shape, *settings: Any) -> _Pool:
    size, step, padding, gap, ceil = settings
    sizes, steps, margins, gaps = (_per_axis(rank, n) for n in (size, step or size, padding, gap))
    if ceil:  # A window may be far larger than the input, as a way to pool all of it.
        rooms = [capacity(n) + 2 * margin for n, margin in zip(x.shape[-rank:], margins)]
        sizes = tuple([min(n, -(-room // k)) for n, room, k in zip(sizes, rooms, gaps)])
    return _Pool(result[-rank:], sizes, steps, margins, gaps, ceil)


def _each_tap(x: UOp, windows: UOp) -> UOp:
    """A value for each window, repeated for all its elements."""
    return x.reshape(x.shape + (1,) * (len(windows.shape) - len(x.shape))).expand(windows.shape)


def _max_pool(rank: int, call: Call, x: UOp, *settings: Any) -> list[UOp]:
    """The index is that of the last NaN, or else of the first maximum."""
    pool = _pool(rank, x, call.shape, *settings)
    windows = pool.slid(x, x.dtype.min)
    top = windows.reduce(Ops.MAX, rank)
    flat, inside = (each.expand(windows.shape) for each in pool.places(x.shape[-rank:]))
    wins = inside & windows.eq(_each_tap(top, windows))
    best = windows.ne(windows).where(flat, wins.where(~flat, flat.dtype.min)).reduce(Ops.MAX, rank)
    return [top, (best < 0).where(~best, best).cast(dtypes.i64)]


def _max_pool_backward(rank: int, call: Call, grad: UOp, x: UOp, *arguments: Any) -> UOp:
    *settings, indices = arguments
    pool = _pool(rank, x, indices.shape, *settings)

    flat, _ = pool.places(x.shape[-rank:])
    flat = flat.expand((*indices.shape[:-rank], *flat.shape))
    wins = flat.eq(_each_tap(indices.cast(flat.dtype), flat))
    terms = wins.where(_each_tap(filled(grad, call.wide, indices.shape), flat), 0)
    return pulled_back(lambda x: pool.slid(x, 0), terms, x)[0]


def _even_windows(rank: int, x: UOp, result: Shape) -> tuple[Any, ...]:
    """The settings of the `max_pool` that an adaptive one is, if its windows are of one size."""
    if any(n % bins for n, bins in zip(x.shape[-rank:], result[-rank:])):
        raise Unsupported("its windows differ in size")
    return [n // bins for n, bins in zip(x.shape[-rank:], result[-rank:])], None, 0, 1, False


def _adaptive_max_pool(rank: int, call: Call, x: UOp, _: Shape) -> list[UOp]:
    return _max_pool(rank, call, x, *_even_windows(rank, x, call.shape))


def _adaptive_max_pool_backward(rank: int, call: Call, grad: UOp, x: UOp, indices: UOp) -> UOp:
    return _max_pool_backward(rank, call, grad, x, *_even_windows(rank, x, grad.shape), indices)


def _averaged(rank: int, x: UOp, result: Shape, *settings: Any) -> UOp:
    size, step, padding, ceil, counts_padding, divisor = settings
    pool = _pool(rank, x, result, size, step, padding, 1, ceil)
    total = pool.slid(x, 0).reduce(Ops.ADD, rank)
    if divisor is None and (ceil or (any(pool.padding) and not counts_padding)):
        ones = filled(1, x.dtype, x.shape[-rank:])
        divisor = pool.slid(ones, int(counts_padding), 0).reduce(Ops.ADD, rank)
    return total / filled(
        math.prod(pool.sizes) if divisor is None else divisor, x.dtype, total.shape
    )


def _avg_pool(rank: int, call: Call, x: UOp, *settings: Any) -> UOp:
    return _averaged(rank, widened(x), call.shape, *settings)


def _avg_pool_backward(rank: int, call: Call, grad: UOp, x: UOp, *settings: Any) -> UOp:
    return pulled_back(lambda x: _averaged(rank, x, grad.shape, *settings), grad, x)[0]


for _name, _forward, _backward in (
    ("max_pool{}d_with_indices", _max_pool, _max_pool_backward),
    ("adaptive_max_pool{}d", _adaptive_max_pool, _adaptive_max_pool_backward),
    ("avg_pool{}d", _avg_pool, _avg_pool_backward),
):
    for _rank in (2, 3):
        operator(_name.format(_rank))(functools.partial(_forward, _rank))
        operator(_name.format(_rank) + "_backward")(functools.partial(_backward, _rank))
