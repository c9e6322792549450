"""Resize, one axis at a time: each output is a weighted sum of a few inputs.

The places and weights depend on shapes alone, so they are tables that the kernels read. Only
repeating each element needs none, and so works on a run-time length.
"""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any, Final, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from uopc.ir.sizes import guess
from uopc.onnx.limits import TABLES
from uopc.onnx.operators.shapes import axes_of
from uopc.onnx.registry import operator
from uopc.tensor import Tensor
from uopc.tensor.lazy.lengths import raw

_Table: TypeAlias = NDArray[Any]
_Mode = Literal["nearest", "linear", "cubic"]
_Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
_Transformation = Literal[
    "align_corners",
    "asymmetric",
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_crop_and_resize",
    "tf_half_pixel_for_nn",
]
_FROM_CORNERS: Final = ("align_corners", "tf_crop_and_resize")


def _sources(
    how: _Transformation, old: int, new: int, scale: float, region: tuple[float, float]
) -> _Table:
    """Where along the input each output lies."""
    at = np.arange(new, dtype=np.float64)
    if how in _FROM_CORNERS:
        start, end = region
        if new == 1:
            return at if how == "align_corners" else at + (start + end) * (old - 1) / 2
        return start * (old - 1) + at * (end - start) * (old - 1) / (new - 1)
    if how == "asymmetric" or (how == "pytorch_half_pixel" and new == 1):
        return at / scale
    if how == "tf_half_pixel_for_nn":
        return (at + 0.5) / scale
    offset = (old - new / scale) / 2 if how == "half_pixel_symmetric" else 0
    return offset + (at + 0.5) / scale - 0.5


def _nearest(sources: _Table, rounding: _Rounding) -> _Table:
    sources = sources.round(9)  # A tie must not be broken by the error of a division.
    half = 0.5 * rounding.startswith("round")
    upwards = rounding in ("ceil", "round_prefer_floor")
    places: _Table = np.ceil(sources - half) if upwards else np.floor(sources + half)
    return places


def _filter(sources: _Table, mode: _Mode, a: float, shrink: float) -> tuple[_Table, _Table]:
    """For each output, a row of places and a row of weights. `shrink` widens the filter."""
    reach = math.ceil((1 if mode == "linear" else 2) / shrink)
    TABLES.spend(max(len(sources), 1) * 2 * reach)
    places = np.floor(sources)[:, None] + np.arange(1 - reach, 1 + reach)
    d = abs(places - sources[:, None]) * shrink
    if mode == "linear":
        return places, np.maximum(1 - d, 0)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) ** 2
    return places, np.where(d <= 1, near, np.where(d < 2, far, 0))


def _meant(scale: float) -> float:
    """The simple fraction that an f32 stands for, if any: 4 / 0.8 must not fall short of 5."""
    simple = float(Fraction(scale).limit_denominator(1000))
    return simple if np.float32(simple) == scale else scale


def _scaled(size: int, scale: float) -> int:
    """In f32, as the scales are: 0.7 of 10 is 7."""
    return size * int(scale) if scale % 1 == 0 else int(np.float32(size) * np.float32(scale))


def _ratio(new: int, old: int) -> float:
    whole = guess(raw(new)) // guess(raw(old))
    return whole if new == whole * old else new / old


def _repeats(how: _Transformation, scale: float, rounding: _Rounding) -> bool:
    """Whether taking the nearest gives `scale` copies of each element, however many there are."""
    if scale % 1 or how in _FROM_CORNERS:
        return False
    TABLES.check(scale)
    return not _nearest(_sources(how, 1, int(scale), scale, (0, 1)), rounding).any()


def _targets(
    old: list[int], scales: list[float] | None, sizes: list[int] | None, policy: str
) -> list[tuple[int, float]]:
    """The new size and the scale of each axis."""
    given = sizes or scales or []
    if bool(scales) == bool(sizes) or len(given) != len(old):
        raise ValueError(f"needs either {len(old)} scales or {len(old)} sizes")
    if not all(0 < x < math.inf if n or scales else x == 0 for n, x in zip(old, given)):
        raise ValueError(f"it cannot resize {old} {'to' if sizes else 'by'} {given}")
    if not sizes:
        return [(_scaled(n, x), _meant(x)) for n, x in zip(old, given)]
    ratios = [_ratio(new, n) if n else 1 for new, n in zip(sizes, old)]
    if policy == "stretch":
        return list(zip(sizes, ratios))
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return [(math.floor(n * scale + 0.5), scale) for n in old]


@operator("Resize")
def _resize(
    x: Tensor,
    roi: list[float] | None = None,
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: _Transformation = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: _Mode = "nearest",
    nearest_mode: _Rounding = "round_prefer_floor",
) -> Tensor:
    how, chosen = coordinate_transformation_mode, axes_of(axes, x.ndim)
    targets = _targets([x.shape[axis] for axis in chosen], scales, sizes, keep_aspect_ratio_policy)
    regions = [(0.0, 1.0)] * len(chosen)
    if how == "tf_crop_and_resize":
        if not roi or len(roi) != 2 * len(chosen):
            raise ValueError(f"{how} needs a roi of {2 * len(chosen)} elements")
        regions = list(zip(roi, roi[len(chosen) :]))
        if scales and set(regions) != {(0, 1)}:  # The standard and its runtimes differ in size.
            raise NotImplementedError(f"not supported: {how} with scales")
    if mode != "nearest" and not x.dtype.is_float:  # The standard does not say how they round.
        raise NotImplementedError(f"not supported: mode={mode} for {x.dtype}")
    y, outside = x, []
    for axis, (new, scale), region in zip(chosen, targets, regions):
        old, column = x.shape[axis], (new, *[1] * (x.ndim - axis - 1))
        if not old or (scale == 1 and region == (0, 1)):
            continue
        if mode == "nearest" and _repeats(how, scale, nearest_mode):
            y = y.repeat_interleave(int(scale), axis)
            continue
        TABLES.spend(new)
        sources = _sources(how, old, new, scale, region)
        if how == "tf_crop_and_resize":
            outside.append(Tensor(((sources < 0) | (sources > old - 1)).reshape(column)))
        if mode == "nearest":
            y = _picked(y, axis, _nearest(sources, nearest_mode))
            continue
        places, weights = _filter(sources, mode, cubic_coeff_a, min(scale, 1) if antialias else 1)
        if exclude_outside:
            weights = weights * ((places >= 0) & (places < old))
        totals = weights.sum(1, keepdims=True)
        weights = weights / np.where(totals == 0, 1, totals)
        taps = _picked(y, axis, places).movedim(axis + 1, -1)
        y = (taps * Tensor(weights.reshape(*column, places.shape[1]), y.dtype)).sum(-1)
    for mask in outside:
        y = mask.where(y.full_like(extrapolation_value), y)
    return y


def _picked(x: Tensor, axis: int, places: _Table) -> Tensor:
    """The elements at these places along an axis, with the edge's for a place beyond it."""
    inside = places.astype(np.int64).clip(0, x.shape[axis] - 1)
    return x[(*[slice(None)] * axis, Tensor(inside))]
