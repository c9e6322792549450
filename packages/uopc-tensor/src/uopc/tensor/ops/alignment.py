"""Bringing operands to one dtype and shape, since the IR neither promotes nor broadcasts."""

from __future__ import annotations

from uopc.ir import DType, Shape, UOp, dtypes
from uopc.tensor.ops.promotion import promote


def broadcast_shape(name: str, *shapes: Shape) -> Shape:
    """The shape that these broadcast to, by NumPy's rule."""
    rank = max(map(len, shapes))
    result = []
    for sizes in zip(*[(1,) * (rank - len(shape)) + shape for shape in shapes], strict=True):
        others = set(sizes) - {1}
        if len(others) > 1:
            raise ValueError(
                f"{name}: the shapes {' and '.join(map(str, shapes))} do not broadcast"
            )
        result.append(others.pop() if others else 1)
    return tuple(result)


def stretched(name: str, x: UOp, shape: Shape) -> UOp:
    """`x` broadcast to exactly `shape`."""
    pairs = zip(reversed(x.shape), reversed(shape))
    if len(x.shape) > len(shape) or any(old not in (1, new) for old, new in pairs):
        raise ValueError(f"{name}: the shape {x.shape} does not broadcast to {shape}")
    return x.expand(shape)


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
    return [x.cast(dtype).expand(shape) for x in operands]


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
