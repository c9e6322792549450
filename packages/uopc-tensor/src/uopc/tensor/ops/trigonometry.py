"""Inverse and hyperbolic functions, as formulas in the IR's own, arranged not to cancel."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Final, Self

from uopc.ir import Ops, UOp
from uopc.tensor.ops.alignment import float_dtype, working
from uopc.tensor.ops.base import TensorBase

# Beyond this, x² + 1 is x² even in f64. Below it, x² cannot overflow f32.
_HUGE: Final = 2.0**28
# r / (1 + this * r²) is within 0.005 of atan(r) on [-1, 1].
_ATAN_GUESS: Final = 0.28125


def _atan(x: UOp) -> UOp:
    steep = (x > 1) | (x < -1)
    # A branch that is not taken must stay finite, or its gradient would be 0 * inf.
    ratio = steep.where(steep.where(x, 1).apply(Ops.RECIP), x)
    guess = UOp(Ops.DETACH, (ratio / (ratio * ratio * _ATAN_GUESS + 1),))
    sin, cos = guess.apply(Ops.SIN), guess.apply(Ops.COS)
    rest = (ratio * cos - sin) / (cos + ratio * sin)  # the tangent of what the guess lacks
    square = rest * rest
    angle = guess + rest * ((square * 0.2 - 1 / 3) * square + 1)
    turned = (x > 0).where(math.pi / 2 - angle, -math.pi / 2 - angle)
    return steep.where(turned, x.eq(0).where(x, angle))


def _asin(x: UOp) -> UOp:
    return _atan(x / (((1 - x) * (1 + x)).apply(Ops.SQRT) + 1)) * 2


def _acos(x: UOp) -> UOp:
    return _atan(((1 - x) / (1 + x)).apply(Ops.SQRT)) * 2


def _sinh(x: UOp) -> UOp:
    half = x * 0.5  # exp(x) overflows before sinh(x) does.
    return (half.apply(Ops.EXPM1) - (-half).apply(Ops.EXPM1)) * _cosh(half)


def _cosh(x: UOp) -> UOp:
    up, down = (x * 0.5).apply(Ops.EXP), (x * -0.5).apply(Ops.EXP)
    return up * 0.5 * up + down * 0.5 * down


def _logarithm(x: UOp, less_one: Callable[[UOp], UOp]) -> UOp:
    """log(1 + less_one(x)), for a function that approaches 2x."""
    huge = x > _HUGE
    far = huge.where(x, 1).apply(Ops.LOG) + math.log(2)
    return huge.where(far, less_one(huge.where(2, x)).apply(Ops.LOG1P))


def _asinh(x: UOp) -> UOp:
    size = (x < 0).where(-x, x)
    result = _logarithm(size, lambda a: a + a * a / ((a * a + 1).apply(Ops.SQRT) + 1))
    return (x < 0).where(-result, result)


def _acosh(x: UOp) -> UOp:
    return _logarithm(x, lambda a: (a - 1) + (a - 1).apply(Ops.SQRT) * (a + 1).apply(Ops.SQRT))


def _atanh(x: UOp) -> UOp:
    return (x.apply(Ops.LOG1P) - (-x).apply(Ops.LOG1P)) * 0.5


def _by_formula(x: UOp, formula: Callable[[UOp], UOp]) -> UOp:
    return formula(working(x)).cast(float_dtype(x))


class Trigonometry(TensorBase):
    """Angles from ratios, and the hyperbolic functions. Outside its domain each gives NaN."""

    __slots__ = ()

    def asin(self) -> Self:
        """The angle in [-pi/2, pi/2] with this sine."""
        return self._apply(_by_formula, formula=_asin)

    def acos(self) -> Self:
        """The angle in [0, pi] with this cosine."""
        return self._apply(_by_formula, formula=_acos)

    def atan(self) -> Self:
        """The angle in [-pi/2, pi/2] with this tangent."""
        return self._apply(_by_formula, formula=_atan)

    def sinh(self) -> Self:
        """(exp(x) - exp(-x)) / 2, accurate near zero."""
        return self._apply(_by_formula, formula=_sinh)

    def cosh(self) -> Self:
        """(exp(x) + exp(-x)) / 2."""
        return self._apply(_by_formula, formula=_cosh)

    def asinh(self) -> Self:
        """The inverse of `sinh`."""
        return self._apply(_by_formula, formula=_asinh)

    def acosh(self) -> Self:
        """The inverse of `cosh`, from 1 up."""
        return self._apply(_by_formula, formula=_acosh)

    def atanh(self) -> Self:
        """The inverse of `tanh`, on [-1, 1]."""
        return self._apply(_by_formula, formula=_atanh)
