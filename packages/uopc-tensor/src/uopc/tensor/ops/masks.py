"""The places where a mask is true. How many there are is part of a shape, so it is found first.

The positions are stored along with their count. So the mask is computed once, and cannot round one
way for the count and another for the positions.
"""

from __future__ import annotations

import math
from typing import TypeVar

from uopc.ir import Ops, Shape, UOp, dtypes, sink
from uopc.ir.sizes import Size
from uopc.tensor.lazy.handle import TRACE, local
from uopc.tensor.lazy.operations import apply, results
from uopc.tensor.lazy.values import Value
from uopc.tensor.ops.axes import confined, narrowed, position_dtype
from uopc.tensor.ops.base import TensorBase
from uopc.tensor.ops.scans import scan
from uopc.tensor.plans.counts import counted

_Tensor = TypeVar("_Tensor", bound=TensorBase)


def _compact(x: UOp) -> UOp:
    """The flat positions of the nonzero elements, with room for all, and their count."""
    size = math.prod(x.shape)
    dtype = position_dtype(size + 1)
    mask = UOp(Ops.STAGE, (x.cast(dtypes.bool).reshape((size,)),))
    ones = mask.cast(dtype)
    # The zeros all go to a spare slot at the end.
    slot = confined(mask.where(scan(ones, Ops.ADD) - 1, size), size + 1)
    slots = UOp.const(0, dtype).expand((size + 1,))
    return sink(UOp(Ops.SCATTER, (slots, UOp.arange(size, dtype), slot)), ones.reduce(Ops.ADD, 1))


def _indices_along(positions: UOp, count: Size, shape: Shape, axis: int) -> UOp:
    def divisor(size: Size) -> UOp:
        return UOp.const(size, positions.dtype).maximum(1).expand((count,))

    indices = narrowed(positions, 0, 0, count).maximum(0)
    if later := shape[axis + 1 :]:
        indices //= divisor(math.prod(later))
    return confined(indices % divisor(shape[axis]) if axis else indices, shape[axis])


def _nonzero(positions: UOp, count: Size, shape: Shape) -> UOp:
    if not shape:
        return UOp.const(0, dtypes.i64).expand((count, 0))
    columns = [_indices_along(positions, count, shape, axis) for axis in range(len(shape))]
    return UOp(Ops.CAT, [column.cast(dtypes.i64).reshape((count, 1)) for column in columns], 1)


def _selected(mask: Value) -> tuple[Value, Size]:
    positions, count = results(apply(_compact, [mask], {}, tracked=False))
    trace = TRACE.get()
    return (
        (positions, counted(positions, count)) if trace is None else trace.select(positions, count)
    )


def nonzero(x: _Tensor) -> _Tensor:
    """The indices of the nonzero elements, as rows."""
    positions, count = _selected(value := local(x)._value)
    static = {"count": count, "shape": value.kind.shape}
    return x._of(apply(_nonzero, [positions], static, tracked=False))


def indices_of(mask: _Tensor) -> list[_Tensor]:
    """The same, as a vector for each axis."""
    positions, count = _selected(value := local(mask)._value)
    static = {"count": count, "shape": value.kind.shape}
    return [
        mask._of(apply(_indices_along, [positions], {**static, "axis": axis}, tracked=False))
        for axis in range(mask.ndim)
    ]
