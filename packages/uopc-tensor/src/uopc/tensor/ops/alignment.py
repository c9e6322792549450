"""Bringing operands to one dtype and shape, since the IR neither promotes nor broadcasts.

The IR also takes sizes for equal only if they are one formula. Those that are equal in value alone,
as n and 2 * (n // 2) may be, are given one formula here, on the condition that they stay equal.
"""

from __future__ import annotations

import math

from uopc.ir import DType, Shape, UOp, dtypes
from uopc.ir.sizes import Size, equal
from uopc.tensor.ops.promotion import promote


def same_shape(a: Shape, b: Shape) -> bool:
    """Whether two shapes are equal in value. Their formulas may still differ."""
    return a == b or (len(a) == len(b) and all(map(equal, a, b)))


def respelled(x: UOp, shape: Shape) -> UOp:
    """`x` with the formulas of `shape`, which equals its own in value."""
    return x if x.shape == shape else x.shrink([(0, size) for size in shape])


def rearranged(x: UOp, shape: Shape) -> UOp:
    """`x` in a shape that holds as many elements, if perhaps by another formula."""
    if math.prod(shape) == math.prod(x.shape):
        return x.reshape(shape)
    # The leading axes that both have stay apart, which spares lowering a division by a length.
    kept = next((k for k, (m, n) in enumerate(zip(shape, x.shape)) if m != n), 0)
    if not equal(math.prod(shape[kept:]), math.prod(x.shape[kept:])):
        kept = 0
    rows = x.reshape((*shape[:kept], math.prod(x.shape[kept:])))
    return respelled(rows, (*shape[:kept], math.prod(shape[kept:]))).reshape(shape)


def joint_size(a: Size, b: Size) -> Size | None:
    """The size that two broadcast to, if they do."""
    if a == 1 or b == 1:
        return b if a == 1 else a
    if equal(a, b):
        return b if type(b) is int else a
    return a if equal(b, 1) else b if equal(a, 1) else None


def broadcast_shape(name: str, *shapes: Shape) -> Shape:
    """The shape that these broadcast to, by NumPy's rule."""
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if (joint := joint_size(result[axis], size)) is None:
                listed = " and ".join(map(str, shapes))
                raise ValueError(f"{name}: the shapes {listed} do not broadcast")
            result[axis] = joint
    return tuple(result)


def broadcastable(name: str, x: UOp, shape: Shape) -> UOp:
    """`x`, with each of its sizes written either as 1 or as in `shape`."""
    pairs = list(zip(reversed(x.shape), reversed(shape)))[::-1]
    sizes = tuple([new if old != 1 and equal(old, new) else 1 for old, new in pairs])
    if not same_shape(x.shape, sizes):
        raise ValueError(f"{name}: the shape {x.shape} does not broadcast to {shape}")
    return respelled(x, sizes)


def stretched(name: str, x: UOp, shape: Shape) -> UOp:
    """`x` broadcast to exactly `shape`."""
    return x if x.shape == shape else broadcastable(name, x, shape).expand(shape)


def stored_as(name: str, x: UOp, dtype: DType) -> UOp:
    """`x`, to be written among elements of `dtype`. An integer that does not fit fails the run."""
    if x.dtype.is_int and dtype.is_int and (x.vmin < dtype.min or x.vmax > dtype.max):
        fits = (x >= max(dtype.min, x.dtype.min)) & (x <= min(dtype.max, x.dtype.max))
        x = x.check(fits, f"{name}: an integer does not fit {dtype}; cast it first")
    return x.cast(dtype)


def common_dtype(name: str, *operands: UOp) -> DType:
    """The dtype that the operands promote to."""
    try:
        return promote(*[x.dtype for x in operands])
    except TypeError as error:
        raise TypeError(f"{name}: {error}") from None


def aligned(name: str, *operands: UOp, dtype: DType | None = None) -> list[UOp]:
    """The operands in one shape and one dtype, by default the one they promote to."""
    shape = broadcast_shape(name, *[x.shape for x in operands])
    dtype = dtype or common_dtype(name, *operands)
    return [stretched(name, x.cast(dtype), shape) for x in operands]


def float_dtype(*operands: UOp) -> DType:
    """The dtype of a result that is a float even if no operand is."""
    floats = [x.dtype for x in operands if x.dtype.is_float]
    return promote(*floats) if floats else dtypes.f32


def wide_dtype(dtype: DType) -> DType:
    """The dtype to accumulate in: at least f32 for floats, and 64 bits for the rest."""
    if dtype.is_float:
        return promote(dtype, dtypes.f32)
    return dtype if dtype is dtypes.u64 else dtypes.i64


def total_dtype(dtype: DType) -> DType:
    """The dtype of a sum: a float is rounded back to its own, and an integer stays wide."""
    return dtype if dtype.is_float else wide_dtype(dtype)


def working(x: UOp) -> UOp:
    """`x` as f32 or f64, so that a formula of many steps is rounded to 16 bits only once."""
    return x.cast(wide_dtype(float_dtype(x)))
