"""The argument of a CONST: a Python number that also knows its dtype.

A plain bool, int or float is a bool, an i32 or an f32. Other dtypes use a subclass of int or float,
so that `node.arg` is always an ordinary number and `UOp(node.op, node.src, node.arg)` is `node`.
"""

from __future__ import annotations

import math
import numbers
from typing import TYPE_CHECKING, Any, Final

from uopc.ir.dtype import DTYPES, DType, Number, convert, dtypes
from uopc.ir.errors import UOpError
from uopc.ir.ops import Ops
from uopc.ir.sizes import Dim

if TYPE_CHECKING:
    from uopc.ir.node import UOp


def _pickled(value: Number) -> tuple[object, ...]:
    plain = float(value) if isinstance(value, float) else int(value)
    return constant, (plain, DTYPE_OF_CLASS[type(value)])


_MEMBERS: Final = {"__slots__": (), "__reduce__": _pickled}
_CLASSES: Final[dict[DType, type]] = {
    dtype: type(name, (float if dtype.is_float else int,), _MEMBERS)
    for name, dtype in DTYPES.items()
    if dtype.is_float or dtype.is_int
} | {dtypes.bool: bool, dtypes.i32: int, dtypes.f32: float}
DTYPE_OF_CLASS: Final = {cls: dtype for dtype, cls in _CLASSES.items()}
_CONST, _RESHAPE, _EXPAND = Ops.CONST, Ops.RESHAPE, Ops.EXPAND


def constant(value: object, dtype: DType | None = None) -> Number:
    """`value` as a constant of `dtype`. Floats are rounded; other values must fit exactly.

    There is one NaN, whatever sign and payload it came with.
    """
    number: Any = value if type(value) in DTYPE_OF_CLASS else _plain(value)
    if dtype is None:
        dtype = DTYPE_OF_CLASS[type(number)]
        if dtype is dtypes.i32 and not dtype.min <= number <= dtype.max:
            dtype = dtypes.i64
    elif dtype not in _CLASSES:
        raise UOpError(f"const: {dtype!r} is not a dtype that has values")
    fitted = convert(number, dtype)
    if fitted != number and not dtype.is_float:
        raise UOpError(f"const: {number!r} does not fit {dtype}")
    typed: Number = _CLASSES[dtype](fitted if fitted == fitted else math.nan)
    return typed


def uniform_value(node: UOp) -> Number | None:
    """The value of a constant, scalar or broadcast as `const_like` does it, and otherwise None."""
    if node.op is _EXPAND:
        node = node.src[0]
    if node.op is _RESHAPE:
        node = node.src[0]
    return node.arg if node.op is _CONST else None


def uniform_size(node: UOp) -> Dim | None:
    """The Dim of which `const_like` makes this node, and otherwise None."""
    for op in (_EXPAND, _RESHAPE, Ops.CAST):
        node = node.src[0] if node.op is op else node
    return node.arg if node.op is Ops.DIM else None


def _plain(value: object) -> Number:
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    if type(value).__name__ in ("bool", "bool_"):  # NumPy's, which is no kind of number.
        return bool(value)
    raise UOpError(f"const: expected a bool, an int or a float, got {type(value).__name__}")
