"""Functions of one or two numbers: roots, logarithms, angles, rounding and signs."""

from __future__ import annotations

import math

from uopc.ir import TRANSCENDENTAL, Ops, UOp, dtypes
from uopc.pytorch.operators.registry import Call, operator, pointwise, widened
from uopc.tensor.ops import functions, trigonometry

for _op in TRANSCENDENTAL - {Ops.POW} | {Ops.SQRT}:
    pointwise(_op.name.lower())(lambda x, op=_op: x.apply(op))
for _name in ("rsqrt", "log10", "tan", "floor", "ceil", "trunc"):
    pointwise(_name)(getattr(functions, _name))
for _name in ("asin", "acos", "atan", "asinh", "acosh", "atanh"):
    pointwise(_name)(getattr(trigonometry, _name))
pointwise("reciprocal")(lambda x: x.apply(Ops.RECIP))
pointwise("sinh")(lambda x: trigonometry.sinh_and_cosh(x)[0])
pointwise("cosh")(lambda x: trigonometry.sinh_and_cosh(x)[1])


@operator("round")
def round_(call: Call, x: UOp, decimals: int = 0) -> UOp:
    x, unit = widened(x), 10.0 ** abs(decimals)
    if not decimals:
        return functions.round_(x)
    return functions.round_(x * unit) / unit if decimals > 0 else functions.round_(x / unit) * unit


@pointwise("sign", "sgn")
def sign(x: UOp) -> UOp:
    """That of NaN is 0."""
    return x if x.dtype is dtypes.bool else (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)


def _bits(x: UOp) -> UOp:
    return x.bitcast({2: dtypes.i16, 4: dtypes.i32, 8: dtypes.i64}[x.dtype.itemsize])


def _is_negative(x: UOp) -> UOp:
    return (_bits(x) if x.dtype.is_float else x) < 0


operator("signbit")(lambda call, x: _is_negative(x))


@pointwise("copysign")
def copysign(size: UOp, signed: UOp) -> UOp:
    bits = _bits(size)
    return ((bits & bits.dtype.max) | (_bits(signed) & bits.dtype.min)).bitcast(size.dtype)


@pointwise("atan2")
def atan2(y: UOp, x: UOp) -> UOp:
    rise, run = abs(y), abs(x)
    # Two zeros have the slope 0, and two infinities 1.
    angle = trigonometry.atan(rise.eq(run).where(rise.ne(0).cast(y.dtype), rise / run))
    return copysign(_is_negative(x).where(math.pi - angle, angle), y)


@pointwise("hypot")
def hypot(a: UOp, b: UOp) -> UOp:
    """In units of the longer side, so that no square overflows."""
    a, b = abs(a), abs(b)
    ratio = a.eq(b).where(1, a.minimum(b) / a.maximum(b))
    length = a.maximum(b) * (ratio * ratio + 1).apply(Ops.SQRT)
    return (a.eq(math.inf) | b.eq(math.inf)).where(math.inf, length)


@operator("nextafter")
def nextafter(call: Call, start: UOp, goal: UOp) -> UOp:
    x, goal = (call.operand(each).cast(call.dtype) for each in (start, goal))
    bits = _bits(x)
    moved = (x < goal).eq(x > 0).where(bits + 1, bits - 1).bitcast(x.dtype)
    least = copysign(bits.const_like(1).bitcast(x.dtype), goal)
    return (x.ne(x) | goal.ne(goal)).where(
        math.nan, x.eq(goal).where(goal, x.eq(0).where(least, moved))
    )
