"""Activation functions. 16-bit floats are computed in f32 and rounded once."""

from __future__ import annotations

import math
from typing import Final, Self

from uopc.ir import Ops, UOp
from uopc.tensor.ops.alignment import float_dtype, working
from uopc.tensor.ops.arguments import one_of, real
from uopc.tensor.ops.base import TensorBase

# (1 + tanh(u)) / 2 is sigmoid(2u), so these are twice the coefficients of GELU's tanh form.
_GELU_LINEAR: Final = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC: Final = 0.044715 * _GELU_LINEAR


def _relu(x: UOp) -> UOp:
    y = x.maximum(0)
    # MAX's own gradient would be a half at zero, and would need x to be kept as well as y.
    return UOp(Ops.DETACH, (y, y.ne(0).where(x, 0))) if x.dtype.is_float else y


def _leaky_relu(x: UOp, slope: UOp) -> UOp:
    wide = working(x)
    return (wide > 0).where(wide, wide * slope.expand(x.shape)).cast(float_dtype(x))


def _elu(x: UOp, alpha: UOp) -> UOp:
    wide = working(x)
    # The branch not taken must stay finite, or its gradient would be 0 * inf.
    curve = (wide > 0).where(0, wide).apply(Ops.EXPM1) * alpha.expand(x.shape)
    return (wide > 0).where(wide, curve).cast(float_dtype(x))


def _silu(x: UOp) -> UOp:
    return (working(x) * working(x).apply(Ops.SIGMOID)).cast(float_dtype(x))


def gelu(x: UOp, approximate: str) -> UOp:
    wide = working(x)
    if approximate == "tanh":
        gate = (wide * (wide * wide * _GELU_CUBIC + _GELU_LINEAR)).apply(Ops.SIGMOID)
    else:
        gate = ((wide * math.sqrt(0.5)).apply(Ops.ERF) + 1) * 0.5
    return (wide * gate).cast(float_dtype(x))


def softplus(x: UOp) -> UOp:
    """log(1 + exp(x)), with no overflow. Both branches are exact, so every derivative is too."""
    wide = working(x)
    tail = (wide > 0).where(-wide, wide).apply(Ops.EXP).apply(Ops.LOG1P)
    return ((wide > 0).where(wide, 0) + tail).cast(float_dtype(x))


def _logsigmoid(x: UOp) -> UOp:
    return (-softplus(-working(x))).cast(float_dtype(x))


class Activations(TensorBase):
    """ReLU and its smooth relatives."""

    __slots__ = ()

    def relu(self) -> Self:
        """max(x, 0). NaN stays NaN, and the gradient at zero is zero."""
        return self._apply(_relu)

    def leaky_relu(self, negative_slope: float = 0.01) -> Self:
        """x above zero, and `negative_slope * x` elsewhere."""
        slope = real("leaky_relu", "negative_slope", negative_slope, self.dtype)
        return self._apply(_leaky_relu, slope)

    def elu(self, alpha: float = 1.0) -> Self:
        """x above zero, and `alpha * (exp(x) - 1)` elsewhere."""
        return self._apply(_elu, real("elu", "alpha", alpha, self.dtype))

    def silu(self) -> Self:
        """x * sigmoid(x)."""
        return self._apply(_silu)

    def gelu(self, approximate: str = "tanh") -> Self:
        """x/2 * (1 + tanh(sqrt(2/pi) * (x + 0.044715 x³))).

        With `approximate="none"` it is the exact x/2 * (1 + erf(x / sqrt(2))).
        """
        form = one_of("gelu", "approximate", approximate, "tanh", "none")
        return self._apply(gelu, approximate=form)

    def softplus(self) -> Self:
        """log(1 + exp(x)), with no overflow."""
        return self._apply(softplus)

    def logsigmoid(self) -> Self:
        """log(sigmoid(x)), with no underflow."""
        return self._apply(_logsigmoid)
