"""Changes of element type."""

from __future__ import annotations

from typing import Self

from uopc.ir import DType, Ops, UOp, dtypes
from uopc.tensor.ops.arguments import element_type
from uopc.tensor.ops.base import TensorBase


def _bitcast(x: UOp, dtype: DType) -> UOp:
    if x.dtype.itemsize != dtype.itemsize or dtypes.bool in (x.dtype, dtype):
        raise TypeError(f"bitcast: needs two number types of one size, got {x.dtype} and {dtype}")
    return UOp(Ops.DETACH, (x,)).bitcast(dtype)


def _cast(x: UOp, dtype: DType) -> UOp:
    return x.cast(dtype)


class Casts(TensorBase):
    """`cast`, and PyTorch's short names for it."""

    __slots__ = ()

    def cast(self, dtype: DType) -> Self:
        """The elements as `dtype`.

        Floats round to nearest. A float becomes an integer by truncation, saturating at the type's
        limits, and NaN becomes 0. An integer wraps around into a narrower one.
        """
        return self._apply(_cast, dtype=element_type("cast", dtype))

    def bitcast(self, dtype: DType) -> Self:
        """The same bits, read as a `dtype` of the same size. No gradient passes through."""
        return self._apply(_bitcast, dtype=element_type("bitcast", dtype))

    def type_as(self, other: TensorBase) -> Self:
        """`cast(other.dtype)`."""
        return self.cast(other.dtype)

    def float(self) -> Self:
        """The elements as f32."""
        return self.cast(dtypes.f32)

    def double(self) -> Self:
        """The elements as f64."""
        return self.cast(dtypes.f64)

    def half(self) -> Self:
        """The elements as f16."""
        return self.cast(dtypes.f16)

    def bfloat16(self) -> Self:
        """The elements as bf16."""
        return self.cast(dtypes.bf16)

    def int(self) -> Self:
        """The elements as i32."""
        return self.cast(dtypes.i32)

    def long(self) -> Self:
        """The elements as i64."""
        return self.cast(dtypes.i64)

    def bool(self) -> Self:
        """The elements as bool."""
        return self.cast(dtypes.bool)
