"""Softmax and the normalizations. Statistics are taken in f32, or in f64 for an f64 input."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Literal

from uopc.ir import DType
from uopc.onnx.operators.reductions import log_sum_exp_parts, widened
from uopc.onnx.operators.shapes import axes_of, axis_of, flatten
from uopc.onnx.registry import operator
from uopc.tensor import Tensor

# The `stash_type` f32, in which the statistics are asked for.
_Stash = Literal[1]


def _along_axis(
    function: Callable[[Tensor, int], Tensor],
    /,
    x: Tensor,
    *,
    axis: int | None = None,
    version: int,
) -> Tensor:
    if version >= 13:
        return function(x, axis_of(-1 if axis is None else axis, x.ndim))
    axis = axis_of(1 if axis is None else axis, x.ndim)
    if axis == x.ndim - 1:
        return function(x, axis)
    return function(flatten(x, axis=axis), 1).reshape(x.shape)


def _rounded(x: Tensor, dtype: DType) -> Tensor:
    """`x` with the precision of a narrower dtype, but with its own range and gradient."""
    error = (x.cast(dtype).cast(x.dtype) - x).detach()
    return x + (error.abs() < math.inf).where(error, 0)


def _softmax(x: Tensor, axis: int) -> Tensor:
    if x.dtype.itemsize >= 4 or not x.numel():
        return x.softmax(axis)
    # ONNX defines it by Sub, Exp, ReduceSum and Div in the input's dtype, so each of them rounds.
    shifted = _rounded(x.float() - x.detach().max(axis, True), x.dtype)
    powers = _rounded(shifted.exp(), x.dtype)
    return (powers / _rounded(powers.sum(axis, True), x.dtype)).cast(x.dtype)


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    top, rest = log_sum_exp_parts(widened(x), [axis])
    return (x - top - rest).cast(x.dtype)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return x.argmax(axis).one_hot(x.shape[axis], x.dtype).movedim(-1, axis)


operator("Softmax")(functools.partial(_along_axis, _softmax))
operator("LogSoftmax")(functools.partial(_along_axis, _log_softmax))
operator("Hardmax")(functools.partial(_along_axis, _hardmax))


@operator("LayerNormalization", outputs=3)
def _layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: _Stash = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    wide, axes = widened(x), list(range(axis_of(axis, x.ndim), x.ndim))
    y = wide.layer_norm(x.shape[axis:], eps=epsilon) * scale.broadcast_to(x.shape)
    y = y if bias is None else y + bias.broadcast_to(x.shape)
    spread = (wide.var(axes, True) + epsilon).rsqrt()
    return y.cast(x.dtype), wide.mean(axes, True).float(), spread.float()


@operator("RMSNormalization")
def _rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: _Stash = 1
) -> Tensor:
    y = widened(x).rms_norm(x.shape[axis_of(axis, x.ndim) :], eps=epsilon)
    return (y * scale.broadcast_to(x.shape)).cast(scale.dtype)


@operator("BatchNormalization", outputs=3)
def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> list[Tensor]:
    samples = x.unsqueeze(1) if x.ndim == 1 else x
    used, running = [mean, var], []
    if training_mode:
        axes = [0, *range(2, samples.ndim)]
        used = [widened(samples).mean(axes), widened(samples).var(axes)]
        running = [
            (old * momentum + new * (1 - momentum)).cast(old.dtype)
            for old, new in zip((mean, var), used)
        ]
    y = samples.batch_norm(used[0], used[1], scale, bias, eps=epsilon)
    return [y.reshape(x.shape).cast(x.dtype), *running]


@operator("InstanceNormalization")
def _instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return x.group_norm(x.size(1), scale, bias, epsilon)


@operator("GroupNormalization")
def _group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: _Stash = 1,
    version: int,
) -> Tensor:
    if version < 21:  # There was an element for each group.
        scale, bias = (each.repeat_interleave(x.size(1) // num_groups) for each in (scale, bias))
    return x.group_norm(num_groups, scale, bias, epsilon)


@operator("MeanVarianceNormalization")
def _standardize(x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    wide, chosen = widened(x), axes_of(axes or None, x.ndim)
    return ((x - wide.mean(chosen, True)) / (wide.var(chosen, True).sqrt() + epsilon)).cast(x.dtype)


@operator("LpNormalization")
def _lp_norm(x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    length = widened(x).norm(p, axis, True)
    return (x / length.eq(0).where(1, length)).cast(x.dtype)


@operator("LRN")
def _local_response(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    margins = [((size - 1) // 2, size // 2) if axis == 1 else None for axis in range(x.ndim)]
    squares = widened(x).square().pad(margins).unfold(1, size).sum(-1)
    return (x / (squares * (alpha / size) + bias) ** beta).cast(x.dtype)
