"""The losses whose decompositions would scatter, or would not check their input."""

from __future__ import annotations

import math
from typing import Final

from uopc.ir import Ops, UOp
from uopc.ir.sizes import Size
from uopc.pytorch.operators.registry import Call, filled, operator, widened
from uopc.tensor.ops.alignment import respelled
from uopc.tensor.ops.axes import as_rows, checked_index, from_rows, picked, positions

_NONE: Final = 0
_MEAN: Final = 1
_LOWEST_LOG: Final = -100  # What a probability of exactly zero counts as.


def _sum(x: UOp) -> UOp:
    return x.reduce(Ops.ADD, len(x.shape)) if x.shape else x


def _labelled(x: UOp, labels: UOp, weight: UOp | None, ignored: Size) -> tuple[UOp, UOp, UOp, UOp]:
    """The rows of scores. And as columns: their labels, whether they count, and their weights."""
    rows = as_rows(widened(x), min(len(x.shape) - 1, 1))
    labels = labels.reshape((*labels.shape[: len(rows.shape) - 1], 1))
    labels = respelled(labels, (*rows.shape[:-1], 1))
    kept = (
        labels.ne(ignored) if labels.dtype.min <= ignored <= labels.dtype.max else labels.eq(labels)
    )
    labels = kept.where(labels, 0)
    labels = checked_index("nll_loss", labels, rows.shape[-1], wraps=False, what="a label")
    weights = filled(1 if weight is None else weight.index(labels), rows.dtype, labels.shape)
    return rows, labels, kept, weights


@operator("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(
    call: Call, x: UOp, labels: UOp, weight: UOp | None, reduction: int, ignored: Size
) -> list[UOp]:
    rows, labels, kept, weights = _labelled(x, labels, weight, ignored)
    losses, count = kept.where(-picked(rows, labels) * weights, 0), _sum(kept.where(weights, 0))
    if reduction == _NONE and len(x.shape) > 1:
        return [losses.reshape(losses.shape[:-1]), count.const_like(0)]
    return [_sum(losses) / count if reduction == _MEAN else _sum(losses), count]


@operator("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(
    call: Call,
    grad: UOp,
    x: UOp,
    labels: UOp,
    weight: UOp | None,
    reduction: int,
    ignored: Size,
    count: UOp,
) -> UOp:
    rows, labels, kept, weights = _labelled(x, labels, weight, ignored)
    grad = widened(grad) / widened(count) if reduction == _MEAN else widened(grad)
    slopes = kept.where(
        -weights * filled(grad.reshape((*grad.shape, 1)), rows.dtype, kept.shape), 0
    )
    classes = positions(rows.shape, len(rows.shape) - 1)
    spread = classes.eq(labels.expand(rows.shape)).where(slopes.expand(rows.shape), 0)
    return from_rows(spread, min(len(x.shape) - 1, 1), x.shape)


@operator("binary_cross_entropy")
def binary_cross_entropy(
    call: Call, p: UOp, target: UOp, weight: UOp | None, reduction: int
) -> UOp:
    p = widened(p)
    p = p.check((p >= 0) & (p <= 1), "binary_cross_entropy: a probability lies outside [0, 1]")
    target = filled(target, p.dtype, p.shape)
    yes, no = (x.maximum(_LOWEST_LOG) for x in (p.apply(Ops.LOG), (-p).apply(Ops.LOG1P)))
    losses = (target - 1) * no - target * yes
    losses = losses if weight is None else losses * filled(weight, p.dtype, p.shape)
    if reduction == _NONE:
        return losses
    return _sum(losses) / math.prod(p.shape) if reduction == _MEAN else _sum(losses)
