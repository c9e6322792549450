"""The places where a mask is true. How many there are is part of a shape, so it is found first.

That waits until someone looks at a result, or at its shape: see `lazy.pending`.

The positions are stored along with their count. So the mask is computed once, and cannot round one
way for the count and another for the positions.
"""

from __future__ import annotations

import functools
import math
from typing import TypeVar

from uopc.ir import Ops, Shape, UOp, dtypes, sink
from uopc.ir.sizes import Size
from uopc.tensor.lazy.handle import TRACE, local
from uopc.tensor.lazy.operations import Function, apply, results
from uopc.tensor.lazy.pending import count_for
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


def _indices(mask: _Tensor, function: Function, statics: list[dict[str, int]]) -> list[_Tensor]:
    """The function of a mask's positions, count and shape, with each of the other arguments."""
    kind = (value := local(mask)._value).kind
    positions, total = results(apply(_compact, [value], {}, tracked=False))
    find, waiting = functools.partial(counted, positions, total), None
    if (trace := TRACE.get()) is not None:
        positions, count = trace.select(positions, total)
    elif waiting := count_for(value, positions, find):
        positions, count = waiting.positions, waiting.length
    else:
        count = find()
    sizes, counts = {"count": count, "shape": kind.shape}, (waiting,) if waiting else ()
    return [
        mask._of(apply(function, [positions], {**sizes, **static}, tracked=False, counts=counts))
        for static in statics
    ]


def nonzero(x: _Tensor) -> _Tensor:
    """The indices of the nonzero elements, as rows."""
    return _indices(x, _nonzero, [{}])[0]


def indices_of(mask: _Tensor) -> list[_Tensor]:
    """The same, as a vector for each axis."""
    return _indices(mask, _indices_along, [{"axis": axis} for axis in range(mask.ndim)])
