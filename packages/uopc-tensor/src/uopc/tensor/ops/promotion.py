"""The one table of type promotion.

The higher kind wins (bool, then integer, then float), whatever its width. Within a kind the result
is the narrowest type that holds both. A Python number is weak: it only raises the kind.
"""

from __future__ import annotations

from functools import cache, reduce

from uopc.ir import DTYPES, DType, Number, dtypes

_INTEGERS = sorted((d for d in DTYPES.values() if d.is_int), key=lambda dtype: dtype.itemsize)


@cache
def _promote_pair(a: DType, b: DType) -> DType:
    if a is b or b is dtypes.bool:
        return a
    if a is dtypes.bool:
        return b
    if a.is_float != b.is_float:
        return a if a.is_float else b
    if a.is_float:
        return dtypes.f32 if a.itemsize == b.itemsize else max(a, b, key=lambda d: d.itemsize)
    for dtype in _INTEGERS:
        if dtype.min <= min(a.min, b.min) and max(a.max, b.max) <= dtype.max:
            return dtype
    raise TypeError(f"no integer type holds both {a} and {b}; cast one of them")


def promote(*types: DType) -> DType:
    """The dtype in which operands of these types meet. With none, it is bool."""
    return reduce(_promote_pair, types, dtypes.bool)


def number_dtype(number: Number, beside: DType) -> DType:
    """The dtype of a Python number beside tensors that promote to `beside`.

    That is `beside` itself if its kind is high enough, and otherwise f32 or i64. An integer that
    does not fit takes i64 rather than wrapping around.
    """
    if beside.is_float or isinstance(number, bool):
        return beside
    if isinstance(number, float):
        return dtypes.f32
    for dtype in (beside, dtypes.i64):
        if dtype.is_int and dtype.min <= number <= dtype.max:
            return dtype
    raise OverflowError(f"the integer {number} does not fit i64")
