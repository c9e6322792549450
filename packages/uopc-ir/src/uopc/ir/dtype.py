"""Element types, and the rounding or wrap-around that fits a Python number into one."""

from __future__ import annotations

import builtins
import math
import struct
from typing import Final

Number = bool | int | float

# For each float type: the bits of its significand, and the exponent of its largest finite value.
FLOAT_FORMATS: Final = {"f16": (11, 15), "bf16": (8, 127), "f32": (24, 127), "f64": (53, 1023)}
_F32: Final = struct.Struct("f")
_EXACT_IN_F64: Final = 2.0**53  # Up to here, every integer is.


class DType:
    """An element type. Each exists once, in `dtypes`, so compare them with `is`.

    `min` and `max` are its extreme values. A float's `precision` is the bits of its significand.
    """

    __slots__ = ("is_float", "is_int", "itemsize", "max", "min", "name", "precision")

    def __init__(self, name: str, itemsize: int) -> None:
        self.name: Final = name
        self.itemsize: Final = itemsize
        self.is_float: Final = name in FLOAT_FORMATS
        self.is_int: Final = name[0] in "iu"
        self.precision: Final = FLOAT_FORMATS[name][0] if self.is_float else 0
        limits: tuple[Number, Number] = (False, True)
        if self.is_float:
            limits = (-math.inf, math.inf)
        elif self.is_int:
            lowest = -(1 << (8 * itemsize - 1)) if name[0] == "i" else 0
            limits = (lowest, lowest + (1 << (8 * itemsize)) - 1)
        self.min: Final = limits[0]
        self.max: Final = limits[1]

    def __repr__(self) -> str:
        return f"dtypes.{self.name}"

    def __str__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[object, ...]:
        return getattr, (dtypes, self.name)


class dtypes:  # noqa: N801 - it reads as a namespace: `dtypes.f32`
    """The element types. `void` is the type of effects, which have no value."""

    void: Final = DType("void", 0)
    bool: Final = DType("bool", 1)
    i8: Final = DType("i8", 1)
    u8: Final = DType("u8", 1)
    i16: Final = DType("i16", 2)
    u16: Final = DType("u16", 2)
    i32: Final = DType("i32", 4)
    u32: Final = DType("u32", 4)
    i64: Final = DType("i64", 8)
    u64: Final = DType("u64", 8)
    f16: Final = DType("f16", 2)
    bf16: Final = DType("bf16", 2)
    f32: Final = DType("f32", 4)
    f64: Final = DType("f64", 8)


DTYPES: Final = {name: value for name, value in vars(dtypes).items() if isinstance(value, DType)}
INTEGERS: Final = frozenset(dtype for dtype in DTYPES.values() if dtype.is_int)
FLOATS: Final = frozenset(dtype for dtype in DTYPES.values() if dtype.is_float)
HALVES: Final = frozenset({dtypes.f16, dtypes.bf16})


def convert(value: Number, dtype: DType) -> Number:
    """What CAST makes of `value`.

    Floats round to nearest, ties to even. An integer wraps around into a narrower integer type.
    A float becomes an integer by truncation, saturating at the type's limits, and NaN becomes 0.
    """
    if dtype.is_float:
        return _round(value, dtype)
    if not dtype.is_int:
        return builtins.bool(value)
    if type(value) is int and dtype.min <= value <= dtype.max:
        return value
    low, high = int(dtype.min), int(dtype.max)
    if isinstance(value, float):
        return 0 if math.isnan(value) else int(min(max(value, low), high))
    return (value - low) % (high - low + 1) + low


def _round(value: Number, dtype: DType) -> float:
    """The nearest value of a float type, rounded once even from an integer of over 53 bits."""
    if dtype is dtypes.f32 and -_EXACT_IN_F64 <= value <= _EXACT_IN_F64:
        return float(_F32.unpack(_F32.pack(value))[0])
    if isinstance(value, float) and (dtype is dtypes.f64 or not math.isfinite(value)):
        return float(value)
    if value == 0:
        return float(value)
    precision, top = FLOAT_FORMATS[dtype.name]
    exponent = math.frexp(value)[1] if isinstance(value, float) else value.bit_length()
    spacing = max(exponent, 2 - top) - precision
    if isinstance(value, float):
        steps = round(math.ldexp(abs(value), -spacing))
    elif spacing <= 0:
        return float(value)
    else:
        steps, rest = divmod(abs(value), 1 << spacing)
        steps += 2 * rest + (steps & 1) > 1 << spacing
    size = math.inf if steps.bit_length() + spacing > top + 1 else math.ldexp(steps, spacing)
    return -size if value < 0 else size
