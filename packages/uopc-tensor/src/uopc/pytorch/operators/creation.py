"""New tensors, casts and copies, and the operators that only check something."""

from __future__ import annotations

import math
from typing import Any

from uopc.ir import HALVES, Dim, UOp, dtypes
from uopc.ir.sizes import Size
from uopc.pytorch.operators.arithmetic import where
from uopc.pytorch.operators.registry import (
    Call,
    Operand,
    cast,
    filled,
    fitting,
    operator,
)


@operator("full", "full_like", "fill", "new_full", "scalar_tensor")
def full(call: Call, *arguments: Any) -> UOp:
    may_overflow = call.dtype in HALVES and math.prod(call.shape) == 1  # As in `where(c, x, -1e9)`.
    value = arguments[-1] if may_overflow else fitting(arguments[-1], call.dtype)
    return filled(value, call.dtype, call.shape)


@operator("zeros", "zeros_like", "new_zeros", "zero", "_efficientzerotensor")
@operator(
    "empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "empty_permuted"
)
def zeros(call: Call, *_: Any) -> UOp:
    return full(call, 0)


@operator("ones", "ones_like", "new_ones")
def ones(call: Call, *_: Any) -> UOp:
    return full(call, 1)


@operator("masked_fill")
def masked_fill(call: Call, x: UOp, mask: UOp, value: Operand) -> UOp:
    return where(call, mask, fitting(value, call.dtype), x)


@operator("arange")
def arange(call: Call, start: Operand, end: Operand | None = None, step: Operand = 1) -> UOp:
    start = 0 if end is None else start
    is_whole = all(isinstance(x, int | Dim) for x in (start, step))
    exact = dtypes.i64 if is_whole or not call.dtype.is_float else dtypes.f64
    places = UOp.arange(call.shape[0], dtypes.i64).cast(exact)
    places = places if step == 1 else places * filled(step, exact, call.shape)
    return (places if start == 0 else places + filled(start, exact, call.shape)).cast(call.dtype)


@operator("linspace")
def linspace(call: Call, start: Operand, end: Operand, count: Size) -> UOp:
    """Each half counts from its own end. Integers count in f64, between truncated ends."""
    exact = call.wide if call.dtype.is_float else dtypes.f64
    first, last = (filled(cast(x, call.dtype), exact, call.shape) for x in (start, end))
    places = UOp.arange(count, dtypes.i64)
    step = (last - first) / filled(count - 1, exact, call.shape)
    up, down = first + step * places.cast(exact), last - step * (count - 1 - places).cast(exact)
    return places.eq(0).where(first, (places < count // 2).where(up, down)).cast(call.dtype)


@operator("_to_copy", "prims.convert_element_type", "clone", "alias", "alias_copy", "detach")
@operator("lift_fresh", "lift_fresh_copy", "_lazy_clone", "_conj", "conj_physical")
def to(call: Call, x: UOp) -> UOp:
    return cast(x, call.dtype)


@operator("copy")
def copy(call: Call, _: UOp, source: UOp) -> UOp:
    extra = max(len(source.shape) - len(call.shape), 0)
    return filled(source.reshape(source.shape[extra:]), call.dtype, call.shape)


@operator("_assert_tensor_metadata")
def assert_metadata(call: Call, *_: Any) -> None:
    """Tracing has checked it."""
