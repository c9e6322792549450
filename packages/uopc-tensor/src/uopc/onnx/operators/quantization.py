"""Integers that stand for reals: real = (integer - zero point) * scale."""

from __future__ import annotations

import functools
from typing import Final, Unpack

from uopc.ir import DType
from uopc.onnx.operators.shapes import axis_of
from uopc.onnx.operators.windows import Window, convolve
from uopc.onnx.registry import operator
from uopc.onnx.values import Value, as_tensor, widened
from uopc.tensor import Tensor, dtypes

# So many products of bytes add up to less than 2**24. So f32 is exact, and faster than integers.
_EXACT_TERMS: Final = 256
# Each such block is a product to compile. A sum of more is made in f64, which is exact too.
_MAX_BLOCKS: Final = 256


def _spread(term: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or a zero point for all of `x`, for each place along an axis, or for each block."""
    if term.numel() == 1 and not block_size:
        return term.reshape(())
    axis = axis_of(axis, x.ndim)
    size = x.shape[axis]
    if not block_size:
        return term.reshape(size, *[1] * (x.ndim - axis - 1))
    if term.shape != (*x.shape[:axis], -(-size // block_size), *x.shape[axis + 1 :]):
        raise ValueError(f"{term.shape} does not hold the blocks of {block_size} in {x.shape}")
    return term.repeat_interleave(block_size, axis)[(*[slice(None)] * axis, slice(size))]


def _centred(x: Tensor, zero: Tensor | None) -> Tensor:
    return x.int() if zero is None else x.int() - zero.int()


def _rounded(steps: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    whole = widened(steps).round()
    return (whole if zero is None else whole + zero).cast(dtype)  # The cast saturates.


@operator("QuantizeLinear")
def _quantize(
    x: Tensor,
    scale: Value,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
    precision: DType | None = None,
    saturate: int = 1,  # It concerns only 8-bit floats, which are refused.
) -> Tensor:
    dtype = output_dtype or (dtypes.u8 if zero is None else zero.dtype)
    working = precision or (scale.dtype if scale.dtype.is_float else dtypes.f64)
    steps = x.cast(working) / _spread(as_tensor(scale), x, axis, block_size).cast(working)
    return _rounded(steps, None if zero is None else _spread(zero, x, axis, block_size), dtype)


@operator("DequantizeLinear")
def _dequantize(
    x: Tensor,
    scale: Value,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
) -> Tensor:
    steps = _centred(x, None if zero is None else _spread(zero, x, axis, block_size))
    real = steps * _spread(widened(scale), x, axis, block_size)
    return real.cast(output_dtype or scale.dtype)


@operator("DynamicQuantizeLinear", outputs=3)
def _quantize_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    seen = x if x.numel() else Tensor.zeros(1)
    low, high = seen.min().clamp(max=0), seen.max().clamp(min=0)
    scale = high.eq(low).where(1, (high - low) / dtypes.u8.max)
    zero = _rounded(-low / scale, None, dtypes.u8)
    return _rounded(x / scale, zero, dtypes.u8), scale, zero


def _by_rows(term: Tensor) -> Tensor:
    return term.unsqueeze(-1) if term.ndim == 1 and term.numel() > 1 else term


@operator("MatMulInteger")
def _matmul_integers(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    rows = _centred(a, None if a_zero is None else _by_rows(a_zero)).float()
    columns = _centred(b, b_zero).float()
    if not rows.shape or not columns.shape or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ValueError(f"inner sizes differ, {a.shape} @ {b.shape}")
    if a.shape[-1] > _EXACT_TERMS * _MAX_BLOCKS:
        return (rows.double() @ columns.double()).long().int()
    blocks = zip(rows.split(_EXACT_TERMS, -1), columns.split(_EXACT_TERMS, -min(b.ndim, 2)))
    return functools.reduce(Tensor.__add__, [(left @ right).int() for left, right in blocks])


@operator("QLinearMatMul")
def _matmul_quantized(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    factor = _by_rows(a_scale).float() * b_scale.float() / _by_rows(scale).float()
    return _rounded(_matmul_integers(a, b, a_zero, b_zero) * factor, _by_rows(zero), zero.dtype)


@operator("ConvInteger")
def _convolve_integers(
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    *,
    group: int = 1,
    **window: Unpack[Window],
) -> Tensor:
    images = _centred(x, None if x_zero is None else x_zero.reshape(()))
    filters = _centred(w, None if w_zero is None else _spread(w_zero, w, 0))
    return convolve(images, filters, group=group, **window).int()


@operator("QLinearConv")
def _convolve_quantized(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    **window: Unpack[Window],
) -> Tensor:
    total = _convolve_integers(x, w, x_zero, w_zero, group=group, **window)
    total = total if bias is None else total + _spread(bias, total, 1)
    factor = x_scale.reshape(()) * _spread(w_scale, total, 1) / scale.reshape(())
    return _rounded(total * factor, zero.reshape(()), zero.dtype)
