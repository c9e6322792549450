"""Combining the elements along axes: sums, extremes, statistics, and running totals."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from uopc.ir import Ops, UOp, dtypes
from uopc.pytorch.operators.registry import (
    Call,
    Operand,
    axes_of,
    axis_of,
    cast,
    filled,
    operator,
    widened,
)
from uopc.tensor.ops import reductions
from uopc.tensor.ops.alignment import rearranged, wide_dtype
from uopc.tensor.ops.axes import as_rows, from_rows, positions, reduced
from uopc.tensor.ops.reductions import reversed_order
from uopc.tensor.ops.scans import scan

_Dims = int | Sequence[int] | None


def _accumulated(call: Call, x: UOp) -> UOp:
    """The terms of a sum or a product, in the dtype that it is taken in."""
    return cast(x, call.dtype).cast(wide_dtype(call.dtype))


def _total(op: Ops, call: Call, x: UOp, dims: _Dims = None, _: bool = False) -> UOp:
    total = reduced(_accumulated(call, x), op, axes_of(x, dims))
    return rearranged(total.cast(call.dtype), call.shape)


operator("sum")(functools.partial(_total, Ops.ADD))
operator("prod")(functools.partial(_total, Ops.MUL))


@operator("mean")
def mean(call: Call, x: UOp, dims: _Dims = None, _: bool = False) -> UOp:
    return rearranged(reductions.mean(x.cast(call.wide), axes_of(x, dims)), call.shape)


@operator("var_mean.correction")
def var_mean(call: Call, x: UOp, dims: _Dims, correction: Operand | None, _: bool) -> list[UOp]:
    x, axes = widened(x), axes_of(x, dims)
    lost = cast(1 if correction is None else correction, dtypes.f64)
    found = reductions.variance(x, axes, lost), reductions.centre(x, axes)
    return [rearranged(each, call.shape) for each in found]


operator("var.correction")(lambda *arguments: var_mean(*arguments)[0])


@operator("linalg_vector_norm")
def vector_norm(call: Call, x: UOp, order: Operand, dims: _Dims, _: bool) -> UOp:
    x, axes = x.cast(call.wide), axes_of(x, dims)
    if order == 0 or 0 in x.shape:
        norm = reduced(x.ne(0).cast(x.dtype), Ops.ADD, axes)
    elif order == -math.inf:
        norm = -reduced(-abs(x), Ops.MAX, axes)
    elif isinstance(order, int | float) and order in (1, 2, math.inf):
        norm = reductions.norm(x, axes, cast(order, dtypes.f64), float(order))
    else:
        total = reduced(abs(x) ** filled(order, x.dtype, x.shape), Ops.ADD, axes)
        norm = total ** filled(1 / cast(order, dtypes.f64), x.dtype, total.shape)
    return rearranged(norm, call.shape)


@operator("any")
def any_(call: Call, x: UOp, dims: _Dims = None, _: bool = False) -> UOp:
    found = reductions.any_(x, () if dims == [] else axes_of(x, dims))
    return rearranged(found.cast(call.dtype), call.shape)


@operator("all")
def all_(call: Call, x: UOp, *where: Any) -> UOp:
    return any_(call, x.eq(0), *where).eq(0).cast(call.dtype)


@operator("amax", "max.default")
def amax(call: Call, x: UOp, dims: _Dims = None, _: bool = False) -> UOp:
    return rearranged(reduced(x, Ops.MAX, axes_of(x, dims)), call.shape)


@operator("amin", "min.default")
def amin(call: Call, x: UOp, *where: Any) -> UOp:
    return reversed_order(amax(call, reversed_order(x), *where))


@operator("argmax")
def argmax(call: Call, x: UOp, dim: int | None, _: bool) -> UOp:
    return rearranged(reductions.argmax(x, axes_of(x, dim)), call.shape)


@operator("argmin")
def argmin(call: Call, x: UOp, *where: Any) -> UOp:
    return argmax(call, reversed_order(x), *where)


operator("max.dim")(lambda *arguments: (amax(*arguments), argmax(*arguments)))
operator("min.dim")(lambda *arguments: (amin(*arguments), argmin(*arguments)))


def _running(op: Ops, call: Call, x: UOp, dim: int) -> UOp:
    rows = scan(as_rows(_accumulated(call, x), axis_of(x, dim)), op)
    return from_rows(rows, axis_of(x, dim), x.shape).cast(call.dtype)


operator("cumsum")(functools.partial(_running, Ops.ADD))
operator("cumprod")(functools.partial(_running, Ops.MUL))


@operator("cummax")
def cummax(call: Call, x: UOp, dim: int) -> list[UOp]:
    """The index is that of the last NaN, or else of the last maximum."""
    if 0 in x.shape:
        return [x, x.cast(dtypes.i64)]
    rows = as_rows(x, axis_of(x, dim))
    tops, places = scan(rows, Ops.MAX), positions(rows.shape, len(rows.shape) - 1)
    places = scan((rows.eq(tops) | rows.ne(rows)).where(places, 0), Ops.MAX).cast(dtypes.i64)
    return [from_rows(each, axis_of(x, dim), x.shape) for each in (tops, places)]


@operator("cummin")
def cummin(call: Call, x: UOp, dim: int) -> list[UOp]:
    tops, places = cummax(call, reversed_order(x), dim)
    return [reversed_order(tops), places]
