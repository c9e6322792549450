"""Pooling: sliding windows over the last axes, each reduced to one element."""

from __future__ import annotations

import math
from typing import NamedTuple, Self

from uopc.ir import Dim, Number, Ops, Shape, UOp, dtypes
from uopc.ir.sizes import Size
from uopc.tensor.ops.alignment import float_dtype, working
from uopc.tensor.ops.arguments import Sizes, per_axis
from uopc.tensor.ops.axes import along, confined, moved, padded, positions, windowed
from uopc.tensor.ops.base import TensorBase


class _Window(NamedTuple):
    """How one axis is pooled."""

    size: Size
    step: Size
    padding: int
    dilation: int
    ceil_mode: bool

    def overhang(self, length: Size) -> Size:
        """How far the last window reaches beyond the padding. It must start within the input."""
        if not self.ceil_mode:
            return 0
        span = (self.size - 1) * self.dilation + 1
        room = length + 2 * self.padding - span
        if isinstance(room, Dim):
            # The furthest that it can. What is too little for another window is never read.
            return min(self.step, span - self.padding) - 1
        last = -(-room // self.step) * self.step
        return last - room if 0 <= last < length + self.padding else 0


_Windows = tuple[_Window, ...]
_Margins = list[tuple[Size, Size]]


def _windows(
    name: str, rank: int, k: Sizes, stride: Sizes | None, padding: Sizes, gap: Sizes, ceil: bool
) -> _Windows:
    sizes = per_axis(name, "k", k, rank, 1)
    steps = sizes if stride is None else per_axis(name, "stride", stride, rank, 1)
    margins = per_axis(name, "padding", padding, rank, 0)
    if any(2 * margin > size for margin, size in zip(margins, sizes, strict=True)):
        raise ValueError(f"{name}: the padding {padding} is more than half the window {k}")
    gaps = per_axis(name, "dilation", gap, rank, 1)
    return tuple(map(_Window, sizes, steps, margins, gaps, [bool(ceil)] * rank))


def _slid(name: str, x: UOp, windows: _Windows, fill: Number, beyond: Number) -> UOp:
    """The windows as new last axes, over padding of `fill` and an overhang of `beyond`."""
    first = len(x.shape) - len(windows)
    if first < 0:
        raise ValueError(f"{name}: needs at least {len(windows)} axes, got the shape {x.shape}")
    shape, untouched = x.shape, [(0, 0)] * first
    margins: _Margins = [(window.padding, window.padding) for window in windows]
    overhangs: _Margins = [(0, w.overhang(n)) for w, n in zip(windows, shape[first:], strict=True)]
    if fill == beyond:
        stages = [([(a, b + c) for (a, b), (_, c) in zip(margins, overhangs, strict=True)], fill)]
    else:
        stages = [(margins, fill), (overhangs, beyond)]
    for pairs, value in stages:
        x = padded(x, untouched + pairs, value) if value else x.pad(untouched + pairs)
    for axis, window in enumerate(windows, first):
        if not shape[axis] or (window.size - 1) * window.dilation >= x.shape[axis]:
            sizes = tuple([window.size for window in windows])
            raise ValueError(f"{name}: the window {sizes} is larger than the input {shape}")
        x = windowed(x, axis, window.size, window.step, window.dilation)
    return x


def _max_pool(x: UOp, windows: _Windows) -> UOp:
    rank, lowest = len(windows), x.dtype.min
    slid = _slid(f"max_pool{rank}d", x, windows, lowest, lowest)
    top = slid.reduce(Ops.MAX, rank)
    if not x.dtype.is_float:
        return top
    # The gradient goes to the first maximum alone, so the way back needs its place, and not x.
    taps, column = slid.shape[-rank:], top.shape + (1,) * rank
    from_end = (math.prod(taps) - UOp.arange(math.prod(taps))).reshape(taps).expand(slid.shape)
    wins = slid.eq(top.reshape(column).expand(slid.shape)) | slid.ne(slid)
    first = wins.where(from_end, 0).reduce(Ops.MAX, rank).reshape(column).expand(slid.shape)
    return UOp(Ops.DETACH, (top, from_end.eq(first).where(slid, 0).reduce(Ops.ADD, rank)))


def _avg_pool(x: UOp, windows: _Windows, counts_padding: bool) -> UOp:
    rank, name = len(windows), f"avg_pool{len(windows)}d"
    total = _slid(name, working(x), windows, 0, 0).reduce(Ops.ADD, rank)
    if windows[0].ceil_mode or not counts_padding:
        ones = UOp.const(1, total.dtype).expand(x.shape[-rank:])
        count = _slid(name, ones, windows, int(counts_padding), 0).reduce(Ops.ADD, rank)
        return (total / count.expand(total.shape)).cast(float_dtype(x))
    return (total / math.prod(window.size for window in windows)).cast(float_dtype(x))


def bin_means(x: UOp, axis: int, bins: Size) -> UOp:
    """Bin i is the mean from floor(i * length / bins) up to ceil((i + 1) * length / bins)."""
    length = x.shape[axis]
    if length % bins == 0:
        size = length // bins
        return windowed(x, axis, size, size).reduce(Ops.ADD, 1) / size
    grid = (
        bins,
        min(length // bins + 2, length) if isinstance(length, int) else length // bins + 2,
    )
    which = positions(grid[:1], 0).cast(dtypes.i64)
    start, stop = which * length // bins, (which * length + (length + bins - 1)) // bins
    at = along(start, 0, grid) + positions(grid, 1).cast(dtypes.i64)
    taken = moved(x, axis, 0).index(confined(at, length))
    inside = (at < along(stop, 0, grid)).reshape(grid + (1,) * (len(x.shape) - 1))
    total = moved(inside.expand(taken.shape).where(taken, 0), 1, len(x.shape)).reduce(Ops.ADD, 1)
    return moved(total / along((stop - start).cast(x.dtype), 0, total.shape), 0, axis)


def _adaptive_avg_pool2d(x: UOp, sizes: Shape) -> UOp:
    if len(x.shape) < 2 or not all(x.shape[-2:]):
        raise ValueError(f"adaptive_avg_pool2d: needs two last axes with elements, got {x.shape}")
    rank = len(x.shape)
    rows = bin_means(working(x), rank - 1, sizes[1])
    return bin_means(rows, rank - 2, sizes[0]).cast(float_dtype(x))


class Pooling(TensorBase):
    """Maxima and means of windows over the last one, two or three axes."""

    __slots__ = ()

    def max_pool1d(
        self,
        k: Sizes = 2,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
    ) -> Self:
        """`max_pool2d` over the last axis alone."""
        windows = _windows("max_pool1d", 1, k, stride, padding, dilation, ceil_mode)
        return self._apply(_max_pool, windows=windows)

    def max_pool2d(
        self,
        k: Sizes = 2,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
    ) -> Self:
        """The maximum of each window of size `k`, padding aside. The first gets the gradient.

        (..., H, W) gives H' = (H + 2 * padding - dilation * (k - 1) - 1) / stride + 1, rounded
        down, or up with `ceil_mode`. `stride` is `k` by default.
        """
        windows = _windows("max_pool2d", 2, k, stride, padding, dilation, ceil_mode)
        return self._apply(_max_pool, windows=windows)

    def max_pool3d(
        self,
        k: Sizes = 2,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
    ) -> Self:
        """`max_pool2d` over the last three axes."""
        windows = _windows("max_pool3d", 3, k, stride, padding, dilation, ceil_mode)
        return self._apply(_max_pool, windows=windows)

    def avg_pool1d(
        self,
        k: Sizes = 2,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> Self:
        """`avg_pool2d` over the last axis alone."""
        windows = _windows("avg_pool1d", 1, k, stride, padding, 1, ceil_mode)
        return self._apply(_avg_pool, windows=windows, counts_padding=bool(count_include_pad))

    def avg_pool2d(
        self,
        k: Sizes = 2,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> Self:
        """The mean of each window, placed as in `max_pool2d`.

        Padding counts as zeros, or with `count_include_pad=False` not at all.
        """
        windows = _windows("avg_pool2d", 2, k, stride, padding, 1, ceil_mode)
        return self._apply(_avg_pool, windows=windows, counts_padding=bool(count_include_pad))

    def adaptive_avg_pool2d(self, output_size: Sizes) -> Self:
        """Means of windows that cover (..., H, W) evenly, so that (H', W') is `output_size`."""
        sizes = per_axis("adaptive_avg_pool2d", "output_size", output_size, 2, 1)
        return self._apply(_adaptive_avg_pool2d, sizes=sizes)
