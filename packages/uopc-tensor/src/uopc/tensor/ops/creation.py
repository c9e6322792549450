"""Tensors made from a rule. They take no memory until something needs them there."""

from __future__ import annotations

import math
import numbers
from typing import Any, Self

from uopc.ir import DType, Number, Ops, Shape, UOp, dtypes
from uopc.ir.sizes import Size, capacity
from uopc.tensor.lazy.lengths import as_float
from uopc.tensor.ops.arguments import Sizes, element_type, fitted, integer, new_shape
from uopc.tensor.ops.axes import position_dtype, positions
from uopc.tensor.ops.base import Scalar, TensorBase


def _number(name: str, value: Any) -> Number:
    """A Python or NumPy number as a Python one."""
    if getattr(value, "shape", None) == () and not isinstance(value, TensorBase):
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name}: expected a number, got {type(value).__name__}")
    return value if isinstance(value, int) else as_float(value)


def _default_dtype(*values: Number) -> DType:
    if all(isinstance(value, bool) for value in values):
        return dtypes.bool
    return dtypes.f32 if any(isinstance(value, float) for value in values) else dtypes.i64


def _element(name: str, value: Number, dtype: DType) -> Scalar:
    if dtype.is_float:
        fitted(value, dtype)  # It raises beyond the range of f32.
        return Scalar(as_float(value), dtype)
    whole = isinstance(value, int)
    if not dtype.min <= value <= dtype.max or not (whole or value == int(value)):
        raise ValueError(f"{name}: {value} does not fit {dtype}; give another dtype")
    return Scalar(value if whole else int(value), dtype)


def _wrapped(value: Number) -> Number:
    return value if -(2**63) <= value < 2**63 else (value + 2**63) % 2**64 - 2**63


def _full(value: UOp, shape: Shape) -> UOp:
    return value.expand(shape)


def _constant(value: int, shape: Shape, dtype: DType) -> UOp:
    return UOp.const(value, dtype).expand(shape)


def _listed(*numbers: UOp, shape: Shape) -> UOp:
    parts = [number.reshape((1,)) for number in numbers]
    return (UOp(Ops.CAT, parts, 0) if len(parts) > 1 else parts[0]).reshape(shape)


def _count_up(size: Size, dtype: DType) -> UOp:
    holds_all = dtype.is_int and capacity(size) - 1 <= dtype.max
    return UOp.arange(size, dtype if holds_all else position_dtype(size)).cast(dtype)


def _progression(start: UOp, step: UOp, size: Size, dtype: DType) -> UOp:
    return (_count_up(size, start.dtype) * step.expand((size,)) + start.expand((size,))).cast(dtype)


def _gaps(size: Size, dtype: DType) -> UOp:
    """How many gaps lie between `size` points, but at least one."""
    if isinstance(size, int):
        return UOp.const(max(size - 1, 1), dtype)
    return UOp.const(size - 1, dtype).maximum(1)


def _linspace(start: UOp, stop: UOp, size: Size, dtype: DType) -> UOp:
    points = _progression(start, (stop - start) / _gaps(size, start.dtype), size, dtype)
    is_last = positions((size,), 0).eq(_gaps(size, position_dtype(size)).expand((size,)))
    return is_last.where(stop.cast(dtype).expand((size,)), points)


def _eye(shape: Shape, dtype: DType) -> UOp:
    wide = position_dtype(max(map(capacity, shape)))
    rows, columns = (positions(shape, axis).cast(wide) for axis in (0, 1))
    return rows.eq(columns).cast(dtype)


class Creation(TensorBase):
    """Constants and ranges. A shape may be spread out or given as one tuple."""

    __slots__ = ()

    @classmethod
    def _of_numbers(cls, data: Any, dtype: DType | None, device: str | None) -> Self:
        """`Tensor(data)` for a number or nested lists, where lengths are to stay lazy."""
        shape: Shape = ()
        flat = [data]
        while flat and all(isinstance(part, list | tuple) for part in flat):
            if len({len(part) for part in flat}) > 1:
                raise ValueError("Tensor: the nested lists have unequal lengths")
            shape, flat = (*shape, len(flat[0])), [x for part in flat for x in part]
        values = [_number("Tensor", value) for value in flat]
        dtype = element_type("Tensor", dtype or _default_dtype(*values))
        elements = [_element("Tensor", value, dtype) for value in values]
        return cls._create(_listed, *elements, device=device, shape=shape)

    @classmethod
    def full(
        cls,
        shape: Sizes,
        v: Number,
        dtype: DType | None = None,
        *,
        requires_grad: bool = False,
        device: str | None = None,
    ) -> Self:
        """Every element is `v`. By default a float gives f32, an int i64, and a bool bool."""
        value = _number("full", v)
        fill = _element("full", value, element_type("full", dtype or _default_dtype(value)))
        sizes = new_shape("full", (shape,))
        return cls._create(_full, fill, device=device, requires_grad=requires_grad, shape=sizes)

    @classmethod
    def zeros(
        cls,
        *shape: Sizes,
        dtype: DType = dtypes.f32,
        requires_grad: bool = False,
        device: str | None = None,
    ) -> Self:
        """Every element is 0."""
        sizes, dtype = new_shape("zeros", shape), element_type("zeros", dtype)
        return cls._create(
            _constant, device=device, requires_grad=requires_grad, value=0, shape=sizes, dtype=dtype
        )

    @classmethod
    def ones(
        cls,
        *shape: Sizes,
        dtype: DType = dtypes.f32,
        requires_grad: bool = False,
        device: str | None = None,
    ) -> Self:
        """Every element is 1."""
        sizes, dtype = new_shape("ones", shape), element_type("ones", dtype)
        return cls._create(
            _constant, device=device, requires_grad=requires_grad, value=1, shape=sizes, dtype=dtype
        )

    @classmethod
    def arange(
        cls,
        start: float,
        stop: float | None = None,
        step: float = 1,
        dtype: DType | None = None,
        *,
        requires_grad: bool = False,
        device: str | None = None,
    ) -> Self:
        """start, start + step, ... short of `stop`; `arange(n)` counts from 0 to n - 1.

        By default integers give i64, and a float among the three gives f32.
        """
        counts = stop is None and step == 1
        limits = (0, start, step) if stop is None else (start, stop, step)
        start, stop, step = (_number("arange", value) for value in limits)
        dtype = element_type("arange", dtype or _default_dtype(0, start, stop, step))
        if not step or not all(-math.inf < value < math.inf for value in (start, stop, step)):
            raise ValueError(f"arange: cannot go from {start} to {stop} in steps of {step}")
        whole = _default_dtype(0, start, stop, step) is dtypes.i64
        size = max(-((start - stop) // step) if whole else math.ceil((stop - start) / step), 0)
        extremes = (start, start + step, start + (size - 1) * step)
        for value in extremes[:size] if type(size) is int else extremes:
            _element("arange", value, dtype)
        if counts:
            return cls._create(
                _count_up, device=device, requires_grad=requires_grad, size=size, dtype=dtype
            )
        # Each element fits its dtype, so integer terms may wrap around on the way to it.
        terms = [
            Scalar(_wrapped(value) if dtype.is_int else value, dtypes.i64)
            if whole
            else Scalar(as_float(value), dtypes.f64)
            for value in (start, step)
        ]
        return cls._create(
            _progression, *terms, device=device, requires_grad=requires_grad, size=size, dtype=dtype
        )

    @classmethod
    def linspace(
        cls,
        start: float,
        stop: float,
        steps: int,
        dtype: DType = dtypes.f32,
        *,
        requires_grad: bool = False,
        device: str | None = None,
    ) -> Self:
        """`steps` evenly spaced numbers from `start` to `stop`, both included."""
        ends = [Scalar(as_float(_number("linspace", end)), dtypes.f64) for end in (start, stop)]
        (size,) = new_shape("linspace", (integer("linspace", steps),))
        dtype = element_type("linspace", dtype)
        return cls._create(
            _linspace, *ends, device=device, requires_grad=requires_grad, size=size, dtype=dtype
        )

    @classmethod
    def eye(
        cls,
        n: int,
        m: int | None = None,
        dtype: DType = dtypes.f32,
        *,
        requires_grad: bool = False,
        device: str | None = None,
    ) -> Self:
        """The (n, m) matrix, square by default, with ones on its diagonal and zeros elsewhere."""
        sizes, dtype = new_shape("eye", (n, n if m is None else m)), element_type("eye", dtype)
        return cls._create(
            _eye, device=device, requires_grad=requires_grad, shape=sizes, dtype=dtype
        )

    def full_like(self, v: Number, dtype: DType | None = None) -> Self:
        """`full` with this tensor's shape and device, and by default its dtype."""
        return self.full(self.shape, v, dtype or self.dtype, device=self.device)

    def zeros_like(self, dtype: DType | None = None) -> Self:
        """`zeros` with this tensor's shape and device, and by default its dtype."""
        return self.zeros(self.shape, dtype=dtype or self.dtype, device=self.device)

    def ones_like(self, dtype: DType | None = None) -> Self:
        """`ones` with this tensor's shape and device, and by default its dtype."""
        return self.ones(self.shape, dtype=dtype or self.dtype, device=self.device)
