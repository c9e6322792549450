"""Softmax and the normalizations, with their gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from uopc.ir import Ops, Shape, UOp, dtypes
from uopc.ir.sizes import Size
from uopc.pytorch.operators.registry import Call, Operand, axes_of, cast, filled, operator, widened
from uopc.tensor.ops import normalization
from uopc.tensor.ops.alignment import rearranged
from uopc.tensor.ops.axes import reduced
from uopc.tensor.ops.functions import rsqrt
from uopc.tensor.ops.reductions import centre, mean

_Axes = tuple[int, ...]


def _like(term: Operand, x: UOp) -> UOp:
    return filled(term, x.dtype, x.shape)


operator("_softmax")(lambda call, x, dim, _: normalization.softmax(widened(x), axes_of(x, dim)))


@operator("_log_softmax")
def log_softmax(call: Call, x: UOp, dim: int, _: bool) -> UOp:
    return normalization.log_softmax(widened(x), axes_of(x, dim))


@operator("_safe_softmax")
def safe_softmax(call: Call, x: UOp, dim: int) -> UOp:
    if 0 in x.shape:
        return call.operand(x)
    powers, _, total = normalization.safe_exponentials(call.operand(x), axes_of(x, dim))
    return powers * total.apply(Ops.RECIP).expand(powers.shape)


@operator("_softmax_backward_data")
def softmax_backward(call: Call, grad: UOp, y: UOp, dim: int, _: Any) -> UOp:
    grad, y = (call.operand(each, call.wide) for each in (grad, y))
    return y * (grad - reduced(grad * y, Ops.ADD, axes_of(y, dim)).expand(y.shape))


@operator("_log_softmax_backward_data")
def log_softmax_backward(call: Call, grad: UOp, y: UOp, dim: int, _: Any) -> UOp:
    grad, y = (call.operand(each, call.wide) for each in (grad, y))
    return grad - y.apply(Ops.EXP) * reduced(grad, Ops.ADD, axes_of(y, dim)).expand(y.shape)


def _statistics(x: UOp, axes: _Axes) -> tuple[UOp, UOp]:
    middle = centre(x, axes)
    centred = x - middle.expand(x.shape)
    return middle, mean(centred * centred, axes)


def _inverse_deviation(variance: UOp, eps: Operand) -> UOp:
    return rsqrt(variance + _like(eps, variance))


def _standardized(x: UOp, middle: UOp, scale: UOp) -> UOp:
    return (x - _like(middle, x)) * _like(scale, x)


def _affine(x: UOp, weight: UOp | None, bias: UOp | None = None) -> UOp:
    x = x if weight is None else x * _like(weight, x)
    return x if bias is None else x + _like(bias, x)


def _input_gradient(grad: UOp, standard: UOp, scale: UOp, axes: _Axes) -> UOp:
    """The gradient of x, given that of `standard`, which is x standardized along `axes`."""
    shift, stretch = (_like(mean(x, axes), grad) for x in (grad, grad * standard))
    return (grad - shift - standard * stretch) * _like(scale, grad)


def _affine_gradients(grad: UOp, standard: UOp, axes: _Axes, shape: Shape) -> list[UOp]:
    return [rearranged(reduced(x, Ops.ADD, axes), shape) for x in (grad * standard, grad)]


def _in_order(call: Call, found: Sequence[UOp]) -> list[UOp]:
    """Results in the shapes and dtypes that PyTorch gives them."""
    pairs = zip(found, call.results, strict=True)
    return [rearranged(x, wanted.shape).cast(wanted.dtype) for x, wanted in pairs]


@operator("native_layer_norm")
def layer_norm(
    call: Call, x: UOp, shape: Shape, weight: UOp | None, bias: UOp | None, eps: Operand
) -> list[UOp]:
    x = widened(x)
    middle, variance = _statistics(x, axes_of(x, range(-len(shape), 0)))
    scale = _inverse_deviation(variance, eps)
    return _in_order(call, [_affine(_standardized(x, middle, scale), weight, bias), middle, scale])


@operator("native_layer_norm_backward")
def layer_norm_backward(
    call: Call, grad: UOp, x: UOp, shape: Shape, middle: UOp, scale: UOp, weight: Any, *_: Any
) -> list[UOp]:
    standard, first = _standardized(widened(x), middle, scale), len(x.shape) - len(shape)
    grad, axes = _like(grad, standard), tuple(range(len(x.shape)))
    of_input = _input_gradient(_affine(grad, weight), standard, scale, axes[first:])
    return [of_input, *_affine_gradients(grad, standard, axes[:first], x.shape[first:])]


def _by_channel(x: UOp, *vectors: UOp | None) -> list[Any]:
    """Vectors with an element for each channel, in a shape that broadcasts to `x`."""
    shape = (x.shape[1], *[1] * len(x.shape[2:]))
    return [each and rearranged(each.cast(x.dtype), shape) for each in vectors]


def _other_axes(x: UOp) -> _Axes:
    return (0, *range(2, len(x.shape)))


@operator("_native_batch_norm_legit_no_training")
def frozen_batch_norm(call: Call, x: UOp, *arguments: Any) -> list[UOp]:
    x = widened(x)
    weight, bias, middle, variance = _by_channel(x, *arguments[:4])
    scale = _affine(_inverse_deviation(variance, arguments[-1]), weight)
    shift = -(middle * scale) if bias is None else bias - middle * scale
    saved = [filled(0, *wanted) for wanted in call.results[1:3]]
    return [_affine(x, scale, shift), *saved]


@operator("_native_batch_norm_legit.no_stats", "_native_batch_norm_legit_functional")
def batch_norm(call: Call, x: UOp, weight: Any, bias: Any, *arguments: Any) -> list[UOp]:
    """With running statistics, their new values are the last two results."""
    *running, trains, momentum, eps = arguments
    if not trains:
        return [*frozen_batch_norm(call, x, weight, bias, *running, eps), *running]
    x = widened(x)
    middle, variance = _statistics(x, _other_axes(x))
    scale = _inverse_deviation(variance, eps)
    result = _affine(_standardized(x, middle, scale), *_by_channel(x, weight, bias))
    count = cast(math.prod(x.shape[axis] for axis in _other_axes(x)), dtypes.f64)
    share, updated = _like(momentum, middle), []
    for old, new in zip(running, (middle, variance * _like(count / (count - 1), variance))):
        updated.append(share * new + (1 - share) * _like(_by_channel(x, old)[0], new))
    return _in_order(call, [result, middle, scale, *updated])


@operator("native_batch_norm_backward")
def batch_norm_backward(call: Call, grad: UOp, x: UOp, *arguments: Any) -> list[UOp]:
    *vectors, trains, eps, _ = arguments
    x, axes = widened(x), _other_axes(x)
    weight, middle, scale = _by_channel(x, vectors[0], *(vectors[3:] if trains else vectors[1:3]))
    scale = scale if trains else _inverse_deviation(scale, eps)
    standard, grad, slope = _standardized(x, middle, scale), _like(grad, x), _affine(scale, weight)
    of_input = _input_gradient(grad, standard, slope, axes) if trains else _affine(grad, slope)
    return [of_input, *_affine_gradients(grad, standard, axes, x.shape[1:2])]


def _grouped(x: UOp, groups: Size) -> tuple[UOp, _Axes]:
    """`x` as (batch, groups, channels, ...), and the axes within a group."""
    grouped = rearranged(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    return grouped, tuple(range(2, len(grouped.shape)))


@operator("native_group_norm")
def group_norm(call: Call, x: UOp, weight: Any, bias: Any, *arguments: Any) -> list[UOp]:
    *_, groups, eps = arguments
    grouped, axes = _grouped(widened(x), groups)
    middle, variance = _statistics(grouped, axes)
    scale = _inverse_deviation(variance, eps)
    standard = rearranged(_standardized(grouped, middle, scale), x.shape)
    return _in_order(call, [_affine(standard, *_by_channel(standard, weight, bias)), middle, scale])


@operator("native_group_norm_backward")
def group_norm_backward(
    call: Call, grad: UOp, x: UOp, middle: UOp, scale: UOp, weight: Any, *arguments: Any
) -> list[UOp]:
    groups, x = arguments[-2], widened(x)
    (grouped, axes), grad = _grouped(x, groups), _like(grad, x)
    middle, scale = (each.reshape(each.shape + (1,) * len(axes)) for each in (middle, scale))
    standard = _standardized(grouped, middle, scale)
    weighted = rearranged(_affine(grad, *_by_channel(x, weight)), grouped.shape)
    of_input = rearranged(_input_gradient(weighted, standard, scale, axes), x.shape)
    standard = rearranged(standard, x.shape)
    return [of_input, *_affine_gradients(grad, standard, _other_axes(x), x.shape[1:2])]
