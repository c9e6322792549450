"""Conversions between f32 and the bits of f16 and bf16, as branch-free IR of any shape.

They need no hardware support for 16-bit floats. Narrowing rounds to nearest, ties to even.
Denormals, infinities and signed zeros are kept, and a NaN stays a NaN.
"""

from __future__ import annotations

from typing import Final

from uopc.ir import DType, UOp, dtypes

f32, f64, i32, u16, u32 = dtypes.f32, dtypes.f64, dtypes.i32, dtypes.u16, dtypes.u32

_INFINITY: Final = 0x7F800000
_REBIAS: Final = (127 - 15) << 23  # From the exponent field of f16 to that of f32.


def widen(bits: UOp, dtype: DType) -> UOp:
    """The f32 value of the f16 or bf16 whose bits are given as u16."""
    wide = bits.cast(u32)
    if dtype is dtypes.bf16:
        return (wide << 16).bitcast(f32)
    size = (wide & 0x7FFF).bitcast(i32)
    denormal = (size.cast(f32) * 2.0**-24).bitcast(i32)
    normal = (size < 0x7C00).where((size << 13) + _REBIAS, (size << 13) | _INFINITY)
    magnitude = (size < 0x400).where(denormal, normal)
    return (magnitude.bitcast(u32) | ((wide & 0x8000) << 16)).bitcast(f32)


def narrow(x: UOp, dtype: DType) -> UOp:
    """The bits, as u16, of the f16 or bf16 nearest to the f32 `x`."""
    bits = x.bitcast(i32)
    size = bits & 0x7FFFFFFF
    if dtype is dtypes.bf16:
        finite, nan = _drop_bits(size, 16), (size >> 16) | 0x40
    else:
        value = size.bitcast(f32)
        # The spacing of f32 at 0.5 is that of the f16 denormals, so the addition does the rounding.
        denormal = (value + 0.5).bitcast(i32) & 0x7FF
        normal = (value < 2.0**16).where(_drop_bits(size - _REBIAS, 13), 0x7C00)
        finite, nan = (value < 2.0**-14).where(denormal, normal), ((size >> 13) & 0x3FF) | 0x7E00
    return ((size > _INFINITY).where(nan, finite) | ((bits >> 16) & 0x8000)).cast(u16)


def _drop_bits(bits: UOp, count: int) -> UOp:
    """Shift right, rounding to nearest even. A carry out of the mantissa raises the exponent."""
    return (bits + ((1 << (count - 1)) - 1) + ((bits >> count) & 1)) >> count


def round_to_odd(x: UOp) -> UOp:
    """An f64 or an integer as f32: itself if it fits, or else the neighbour whose last bit is 1.

    An inexact result is then never a tie for a narrower type, so `narrow` of it rounds `x` once.
    """
    if x.dtype.is_int and x.dtype.itemsize == 8:
        high = (x >> 32).cast(i32 if x.dtype.min < 0 else u32).cast(f64) * 2.0**32
        low = x.cast(u32).cast(f64)
        near = (high + low).cast(f32)
        excess = high - near.cast(f64) + low
    else:
        near = x.cast(f64).cast(f32)
        excess = x.cast(f64) - near.cast(f64)
    # Only the sign of the excess matters. Scaled up, it survives the cast to f32 and is compared
    # there. It is NaN, so neither short nor over, when x is not finite.
    bits = near.bitcast(u32)
    outward = ((excess * 2.0**1000).cast(f32).bitcast(u32) ^ (bits & (1 << 31))).bitcast(f32)
    return (outward < 0.0).where((bits - 1) | 1, (outward > 0.0).where(bits | 1, bits)).bitcast(f32)
