"""Operators that combine or order the elements along axes. Each keeps its input's dtype."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Final

from uopc.onnx.operators.elementwise import divide
from uopc.onnx.operators.shapes import axis_of
from uopc.onnx.registry import operator
from uopc.tensor import Tensor

_Rule = Callable[[Tensor, list[int], bool], Tensor]


def _real(x: Tensor) -> Tensor:
    return x if x.dtype.is_float else x.double()


def _mean(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    if x.dtype.is_float:
        return x.mean(axes, keep)
    total = x.sum(axes, keep)
    return divide(total, total.full_like(math.prod(x.shape[axis] for axis in axes)))


def log_sum_exp_parts(x: Tensor, axes: list[int]) -> tuple[Tensor, Tensor]:
    """The maximum and what log(sum(exp(x))) adds to it, which stays accurate when it is tiny."""
    top = _extreme(x.detach(), axes, True, greatest=True)
    top = top.isinf().where(0, top)
    ones = x.eq(top).cast(x.dtype)
    rest = ((x - top).exp() - ones).sum(axes, True)
    return top, (rest + (ones.sum(axes, True) - 1)).log1p()


def _log_sum_exp(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    top, rest = log_sum_exp_parts(_real(x), axes)
    return top + rest if keep else (top + rest).squeeze(axes)


def _extreme(x: Tensor, axes: list[int], keep: bool, *, greatest: bool) -> Tensor:
    if all(x.shape[axis] for axis in axes):
        return x.max(axes, keep) if greatest else x.min(axes, keep)
    return x.sum(axes, keep).full_like(x.dtype.min if greatest else x.dtype.max, x.dtype)


_RULES: Final[dict[str, _Rule]] = {
    "ReduceL1": lambda x, axes, keep: x.abs().sum(axes, keep),
    "ReduceL2": lambda x, axes, keep: _real(x).norm(2, axes, keep),
    "ReduceLogSum": lambda x, axes, keep: _real(x).sum(axes, keep).log(),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": functools.partial(_extreme, greatest=True),
    "ReduceMean": _mean,
    "ReduceMin": functools.partial(_extreme, greatest=False),
    "ReduceProd": Tensor.prod,
    "ReduceSum": Tensor.sum,
    "ReduceSumSquare": lambda x, axes, keep: x.square().sum(axes, keep),
}


def _reduce(
    rule: _Rule,
    /,
    x: Tensor,
    axes: list[int] | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    chosen = axes or ([] if noop_with_empty_axes else range(x.ndim))
    return rule(x, sorted({axis_of(axis, x.ndim) for axis in chosen}), bool(keepdims)).cast(x.dtype)


def _place(
    find: Callable[[Tensor, int, bool], Tensor],
    /,
    x: Tensor,
    *,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> Tensor:
    found = find(x.flip(axis) if select_last_index else x, axis, bool(keepdims))
    return x.shape[axis] - 1 - found if select_last_index else found


def _scan(
    scan: Callable[[Tensor, int], Tensor],
    neutral: int,
    /,
    x: Tensor,
    axis: int,
    *,
    exclusive: int = 0,
    reverse: int = 0,
) -> Tensor:
    axis = axis_of(axis, x.ndim)
    x = x.flip(axis) if reverse else x
    if exclusive and x.shape[axis]:
        x = x.pad([(1, -1) if each == axis else None for each in range(x.ndim)], neutral)
    totals = scan(x, axis).cast(x.dtype)
    return totals.flip(axis) if reverse else totals


for _name, _rule in _RULES.items():
    operator(_name)(functools.partial(_reduce, _rule))
operator("ArgMax")(functools.partial(_place, Tensor.argmax))
operator("ArgMin")(functools.partial(_place, Tensor.argmin))
operator("CumSum")(functools.partial(_scan, Tensor.cumsum, 0))
operator("CumProd")(functools.partial(_scan, Tensor.cumprod, 1))


@operator("TopK", outputs=2)
def _top_k(
    x: Tensor, k: int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    return x.topk(k, axis, bool(largest))  # Without `sorted`, any order is right.
