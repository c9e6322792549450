"""Checking what the user passed. Each error starts with `name`, the operation that got it."""

from __future__ import annotations

import functools
import numbers
import operator
from collections.abc import Callable, Sequence
from math import inf
from typing import Any, Final, ParamSpec, TypeAlias, TypeVar

from uopc.ir import Dim, DType, Shape, UOp, dtypes
from uopc.tensor.lazy.lengths import Length, as_float, raw
from uopc.tensor.ops.base import Operand, Scalar

Sizes: TypeAlias = int | Sequence[int]
Axes: TypeAlias = int | Sequence[int] | None
_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_BEYOND_F32: Final = 2.0**128 - 2.0**103  # The least number that rounds to inf.


def integer(name: str, value: Any) -> int:
    """`value` as a plain int, or as a Dim if it is a run-time length."""
    if type(value) is Length or type(value) is Dim:
        return raw(value)  # type: ignore[no-any-return]
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name}: expected an integer, got {value!r}") from None


def optional_integer(name: str, value: Any) -> int | None:
    return None if value is None else integer(name, value)


def given(*operands: Operand | None) -> list[Operand]:
    """Those of the optional operands that were not left out."""
    return [operand for operand in operands if operand is not None]


def integers(name: str, values: Any) -> tuple[int, ...]:
    """An integer or a sequence of them, as a tuple."""
    if isinstance(values, tuple | list | range):
        return tuple([value if type(value) is int else integer(name, value) for value in values])
    return (integer(name, values),)


def unpacked(name: str, values: tuple[Sizes, ...]) -> tuple[int, ...]:
    """The integers of a call written either `f(2, 3)` or `f((2, 3))`."""
    return integers(name, values[0] if len(values) == 1 else values)


def _any_below(values: Shape, least: int) -> bool:
    """Unlike `min`, it does not compare lengths with each other."""
    for value in values:  # noqa: SIM110 - a generator takes three times as long
        if value < least:
            return True
    return False


def new_shape(name: str, sizes: tuple[Sizes, ...]) -> tuple[int, ...]:
    """The shape of a tensor to create."""
    shape = unpacked(name, sizes)
    if _any_below(shape, 0):
        raise ValueError(f"{name}: sizes cannot be negative, got {shape}")
    return shape


def per_axis(name: str, what: str, values: Any, count: int, least: int) -> tuple[int, ...]:
    """One integer for each of `count` axes, given either that or one for them all."""
    found = integers(name, values)
    if len(found) not in (1, count) or _any_below(found, least):
        wanted = "an integer" + (f" or {count} integers" if count > 1 else "")
        raise ValueError(f"{name}: {what} must be {wanted} of at least {least}, got {values!r}")
    return found * (count // len(found))


def some_axes(name: str, axes: Axes) -> tuple[int, ...] | None:
    """Axes in a form that can be hashed. None stands for all of them."""
    return None if axes is None else integers(name, axes)


def axis_in(name: str, axis: int, shape: Shape, new: int = 0) -> int:
    """`axis` counted from the front, once `new` axes are added. A scalar accepts 0 and -1."""
    rank = max(len(shape) + new, 1)
    if not -rank <= axis < rank:
        raise IndexError(f"{name}: axis {axis} is out of range for the shape {shape}")
    return axis % rank


def axes_in(name: str, axes: Sequence[int] | None, shape: Shape) -> tuple[int, ...]:
    """Distinct axes, ascending and counted from the front."""
    if axes is None:
        return tuple(range(len(shape)))
    found = sorted({axis_in(name, axis, shape) for axis in axes})
    if len(found) != len(axes):
        raise ValueError(f"{name}: {tuple(axes)} names an axis of {shape} twice")
    return tuple(found) if shape else ()


def real(name: str, what: str, value: Any, beside: DType) -> Scalar:
    """A setting such as `eps`, as an operand in the float type that `beside` is computed in."""
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name}: {what} must be a number, got {type(value).__name__}")
    return Scalar(as_float(value), dtypes.f64 if beside is dtypes.f64 else dtypes.f32)


def probability(name: str, what: str, value: Any, beside: DType) -> Scalar:
    """A setting that lies in [0, 1], as an operand."""
    scalar = real(name, what, value, beside)
    if not 0 <= scalar.value <= 1:
        raise ValueError(f"{name}: {what} must lie between 0 and 1, got {value}")
    return scalar


def fitted(value: Operand, dtype: DType) -> Operand:
    """A value to be written among elements of `dtype`. A number has to fit integers and f32."""
    if isinstance(value, int | numbers.Integral) and dtype.is_int:
        return Scalar(value if isinstance(value, int) else int(value), dtype)
    if (
        dtype is dtypes.f32
        and isinstance(value, int | float)
        and (_BEYOND_F32 <= value < inf or -_BEYOND_F32 >= value > -inf)
    ):
        raise OverflowError(f"the number {value} does not fit f32; use dtypes.f64, or math.inf")
    return value


def one_of(name: str, what: str, value: str, *choices: str) -> str:
    """`value`, which is among `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name}: {what} must be one of {list(choices)}, got {value!r}")
    return value


def element_type(name: str, dtype: object) -> DType:
    """`dtype`, which is one that a tensor can have."""
    if not isinstance(dtype, DType) or dtype is dtypes.void:
        raise TypeError(f"{name}: expected a dtype such as dtypes.f32, got {dtype!r}")
    return dtype


def described(*operands: UOp) -> str:
    """The dtypes and shapes of operands, for a message."""
    return " and ".join(f"{x.dtype} {x.shape}" for x in operands)


def axis_or_dim(method: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Let a method's `axis` also be passed as `dim`, as in PyTorch, or its `dim` as `axis`."""
    has_axis = "axis" in method.__annotations__
    own, alias = ("axis", "dim") if has_axis else ("dim", "axis")

    @functools.wraps(method)
    def renaming(*args: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
        if alias in keywords:
            if own in keywords:
                raise TypeError(f"{method.__name__}: give either axis or dim, not both")
            keywords[own] = keywords.pop(alias)
        return method(*args, **keywords)

    return renaming
