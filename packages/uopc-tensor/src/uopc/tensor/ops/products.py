"""Matrix products. Each is a sum over a product of broadcast views, which lowering tiles."""

from __future__ import annotations

from typing import Self

from uopc.ir import DType, Ops, UOp
from uopc.ir.sizes import equal
from uopc.tensor.ops.alignment import (
    broadcast_shape,
    common_dtype,
    joint_size,
    stretched,
    total_dtype,
    wide_dtype,
)
from uopc.tensor.ops.axes import moved
from uopc.tensor.ops.base import Operand, TensorBase


def contracted(a: UOp, b: UOp, count: int, dtype: DType) -> UOp:
    """The sum of `a * b` over their last `count` axes, left in the wide form of `dtype`."""
    shape, wide = broadcast_shape("contract", a.shape, b.shape), wide_dtype(dtype)
    terms = stretched("contract", a.cast(wide), shape) * stretched("contract", b.cast(wide), shape)
    return terms.reduce(Ops.ADD, count) if count else terms


def matrix_product(name: str, a: UOp, b: UOp, dtype: DType) -> UOp:
    """`a @ b`, left in the wide form of `dtype`."""
    if not a.shape or not b.shape:
        raise ValueError(f"{name}: a scalar is no matrix, {a.shape} @ {b.shape}; use *")
    if not equal(a.shape[-1], b.shape[-min(len(b.shape), 2)]):
        raise ValueError(f"{name}: inner sizes differ, {a.shape} @ {b.shape}")
    if None in map(joint_size, a.shape[-3::-1], b.shape[-3::-1]):
        raise ValueError(f"{name}: batch sizes do not broadcast, {a.shape} @ {b.shape}")
    if len(b.shape) > 1:
        b = moved(b, len(b.shape) - 2, len(b.shape) - 1)
        if len(a.shape) > 1:
            a = a.reshape((*a.shape[:-1], 1, a.shape[-1]))
            b = b.reshape((*b.shape[:-2], 1, *b.shape[-2:]))
    return contracted(a, b, 1, dtype)


def _matmul(a: UOp, b: UOp, swapped: bool = False) -> UOp:
    dtype = common_dtype("matmul", a, b)
    left, right = (b, a) if swapped else (a, b)
    return matrix_product("matmul", left, right, dtype).cast(total_dtype(dtype))


def _linear(x: UOp, weight: UOp, *bias: UOp) -> UOp:
    dtype = common_dtype("linear", x, weight, *bias)
    result = matrix_product("linear", x, weight, dtype)
    if bias:
        result = result + stretched("linear", bias[0].cast(result.dtype), result.shape)
    return result.cast(total_dtype(dtype))


def _outer(a: UOp, b: UOp) -> UOp:
    if len(a.shape) != 1 or len(b.shape) != 1:
        raise ValueError(f"outer: needs two vectors, got the shapes {a.shape} and {b.shape}")
    dtype, shape = common_dtype("outer", a, b), a.shape + b.shape
    return a.cast(dtype).reshape((*a.shape, 1)).expand(shape) * b.cast(dtype).expand(shape)


class Products(TensorBase):
    """`@` and its relatives. 16-bit floats accumulate in f32; integers give an i64."""

    __slots__ = ()

    def matmul(self, other: Operand) -> Self:
        """(..., m, k) @ (..., k, n) is (..., m, n), where the leading axes broadcast.

        A vector counts as one row on the left and one column on the right, and loses that axis.
        """
        return self._apply(_matmul, other)

    __matmul__ = matmul

    def __rmatmul__(self, other: Operand) -> Self:
        return self._apply(_matmul, other, swapped=True)

    def linear(self, w: Operand, b: Operand | None = None) -> Self:
        """`x @ w + b`, for `w` of shape (n_in, n_out): the transpose of PyTorch's."""
        return self._apply(_linear, w) if b is None else self._apply(_linear, w, b)

    def outer(self, other: Operand) -> Self:
        """The matrix of `self[i] * other[j]`, for two vectors."""
        return self._apply(_outer, other)
