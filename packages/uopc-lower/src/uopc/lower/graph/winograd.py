"""Winograd's convolution, which does the same sums with up to four times fewer multiplications.

Along one axis a convolution has terms `x[place + tap] * w[tap] * y[place]`, where one of `w` and
`y` is the result: `y` in the forward pass, and `w` in the gradient of the filters. A tile of m
places and r taps has m * r such terms. But they are also the terms of a product of polynomials,
which its values at m + r - 1 points determine. So each of the three is multiplied by a small
matrix that takes it to those points, and only there are the channels summed.

All of that is written as ordinary contractions. It rounds differently, so only `fast` allows it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Sequence
from fractions import Fraction
from typing import Final, NamedTuple

from uopc.ir import Ops, UOp, dtypes
from uopc.ir.abi import Target
from uopc.ir.sizes import Size, hint
from uopc.lower.costs import ceil_div, is_long
from uopc.lower.graph.contraction import Contraction, shaped_contraction
from uopc.lower.graph.named import Named, under_windows
from uopc.lower.passes import Sources, rebuild

# The points besides infinity, by the number of all. More points or axes would lose too many digits.
_POINTS: Final[dict[int, Sequence[int | Fraction]]] = {
    4: (0, 1, -1),
    5: (0, 1, -1, Fraction(1, 2)),
    6: (0, Fraction(2, 3), Fraction(-2, 3), Fraction(3, 2), Fraction(-3, 2)),
}
_MAX_AXES: Final = 2
# The bytes that move for each element at the points: it and its halfway stage are written and read.
# That costs nothing while they take no more than so many second-level caches.
_TRAFFIC: Final = 36
_CACHES: Final = 16
# The estimates are rough, and a smaller gain than this is not worth the lost digits.
_MIN_GAIN: Final = 1.2

_Matrix = Sequence[Sequence[Fraction]]


class _Slide(NamedTuple):
    """The two axes of the term that belong to one sliding window, and the places in a tile."""

    place: int
    tap: int
    step: int


def winograd(graph: UOp, target: Target, images: dict[UOp, UOp] | None = None) -> UOp:
    """The graph with the convolutions that gain rewritten. `images` gets what each node became."""

    def rewritten(node: UOp, src: Sources) -> UOp | None:
        if node.op is not Ops.REDUCE or node.dtype is not dtypes.f32:
            return None
        found = shaped_contraction(node.replace(src=src))
        if found is None or not found.is_sum or not found.multiplies or found.is_viewed:
            return None
        for windows, factor in (found.factors, found.factors[::-1]):
            (image, taps), other = under_windows(windows, _MAX_AXES), Named.of(factor)
            if _is_convolution(found, image, other, taps):
                slides = _cheapest(found, image, other, taps, target)
                return _convolved(found, image, other, slides) if slides else None
        return None

    return rebuild(graph.toposort(enter_calls=False), rewritten, images)[graph]


def _is_convolution(
    found: Contraction[int], image: Named, other: Named, taps: dict[int, int]
) -> bool:
    """Whether the other factor has all the taps and the result all the places, or the reverse."""
    shape, slid = found.term.shape, {*taps, *taps.values()}
    summed = {axis for axis in found.summed if is_long(shape[axis])}
    return (
        summed & slid == slid.intersection(other.names)
        and summed & slid in ({*taps}, {*taps.values()})
        and summed <= {*image.names, *other.names}
        and all(isinstance(n := shape[x], int) and n < max(_POINTS) for x in taps.values())
        and bool(taps)
    )


def _cheapest(
    found: Contraction[int], image: Named, other: Named, taps: dict[int, int], target: Target
) -> list[_Slide]:
    """The tiles that are expected to be fastest, or none if the plain sum is nearly as fast."""
    sizes = {axis: hint(n) for axis, n in enumerate(found.term.shape)}
    channels = sizes.keys() - {*taps, *taps.values()}
    lanes, costs = target.vector_bytes // 4, target.costs
    per_term = costs.load / lanes  # A core starts as many multiplications as loads.

    def count(axes: Sequence[Hashable]) -> int:
        return math.prod([sizes[axis] for axis in channels.intersection(axes)])

    def cycles(slides: list[_Slide]) -> float:
        tiles = math.prod([ceil_div(sizes[x.place], x.step) for x in slides])
        points = [x.step + sizes[x.tap] - 1 for x in slides]
        filters, results = count(other.names), count(found.kept)
        if slides[0].tap in found.kept:
            filters, results = results, filters
        elements = tiles * (count(image.names) + results) + filters
        per_element = sum(points) * costs.store / lanes
        if 4 * math.prod(points) * elements > _CACHES * target.l2_bytes:
            per_element += _TRAFFIC / costs.bytes_per_cycle
        return math.prod(points) * (tiles * count([*channels]) * per_term + elements * per_element)

    options = [
        [_Slide(place, tap, n + 1 - sizes[tap]) for n in _POINTS if n > sizes[tap]]
        for place, tap in taps.items()
    ]
    best = min(map(list, itertools.product(*options)), key=cycles)
    return best if cycles(best) * _MIN_GAIN < math.prod(sizes.values()) * per_term else []


def _convolved(found: Contraction[int], image: Named, other: Named, slides: list[_Slide]) -> UOp:
    """The contraction's result. At the points, a place counts tiles and a tap counts points."""
    shape, taps = found.term.shape, [slide.tap for slide in slides]
    close, apart = _orders(found, image, other, slides)
    # The image is stored with its channels last and its padding, so that no later load is masked.
    image = image.ordered(close)
    for place, _, step in slides:
        image = _padded(image, place, -shape[place] % step)
    image = Named(UOp(Ops.STAGE, (image.node,)), image.names)
    back: list[tuple[_Slide, _Matrix]] = []
    for slide in slides:
        (place, tap, step), count = slide, hint(shape[slide.tap])
        points, order = step + count - 1, apart if slide is slides[-1] else close
        image = _tiled(image, place, step, points)
        image = _mixed(image, _interpolation(points), (place,), tap, order)
        if tap in found.summed:
            other = _mixed(
                other.renamed(tap, (tap,)), _evaluation(points, count), (tap,), tap, apart
            )
        else:
            other = _tiled(_padded(other, place, -shape[place] % step), place, step, step)
            other = _mixed(other, _evaluation(points, step), (place,), tap, order)
        back.append((slide, _evaluation(points, step if tap in found.summed else count)))
    summed = [axis for axis in found.summed if axis not in taps and is_long(shape[axis])]
    total = image.contracted(other, summed, apart)
    for (place, tap, _), matrix in reversed(back):
        turned = [*zip(*matrix, strict=True)]
        if tap in found.summed:
            total = _untiled(_mixed(total, turned, tap, (place,), close), place, shape[place])
        else:
            total = _mixed(total.renamed(tap, (tap,)), turned, (tap,), tap, apart)
    return total.broadcast({axis: shape[axis] for axis in found.kept})


def _orders(
    found: Contraction[int], image: Named, other: Named, slides: list[_Slide]
) -> tuple[list[Hashable], list[Hashable]]:
    """Orders for the axes: with each point beside its tile, and with a matrix for each point.

    The name `(axis,)` is for the places within a tile, or for the taps before or after the points.
    Channels come last, where the vectors run.
    """
    taps = [slide.tap for slide in slides]
    rest = [x for x in range(len(found.term.shape)) if all(x not in slide[:2] for slide in slides)]
    filters = other.names if taps[0] in found.summed else found.kept
    rows = [x for x in rest if x not in filters]
    channels = sorted([x for x in rest if x in filters], key=lambda x: x not in image.names)
    close: list[Hashable] = [
        *rows,
        *[x for place, tap, _ in slides for x in (place, (place,), tap)],
        *channels,
    ]
    return close, [*taps, *[x for x in close if x not in taps]]


def _padded(value: Named, axis: int, extra: Size) -> Named:
    return Named(value.node.pad([(0, extra if x == axis else 0) for x in value.names]), value.names)


def _tiled(value: Named, axis: int, step: int, size: int) -> Named:
    return Named(value.node.window(value.names.index(axis), size, step), (*value.names, (axis,)))


def _untiled(value: Named, axis: int, length: Size) -> Named:
    sizes = value.sizes
    sizes[axis] *= sizes.pop((axis,))
    spans = [(0, length if name == axis else n) for name, n in sizes.items()]
    return Named(value.node.reshape([*sizes.values()]).shrink(spans), tuple(sizes))


def _mixed(
    value: Named, matrix: _Matrix, old: Hashable, new: Hashable, order: list[Hashable]
) -> Named:
    """The value times a matrix that has a row for each `new` and a column for each `old`."""
    return Named(_table(matrix), (new, old)).contracted(value, [old], order)


def _table(matrix: _Matrix) -> UOp:
    numbers = [float(number) for row in matrix for number in row]
    position, table = UOp.arange(len(numbers)), UOp.const(0.0).expand(len(numbers))
    for at, number in enumerate(numbers):
        table = position.eq(at).where(number, table) if number else table
    return table.reshape(len(matrix), len(matrix[0]))


def _evaluation(points: int, terms: int) -> _Matrix:
    """From the coefficients of a polynomial to its values. At infinity that is the highest one."""
    finite = [[Fraction(x) ** power for power in range(terms)] for x in _POINTS[points]]
    return [*finite, [Fraction(power == terms - 1) for power in range(terms)]]


def _interpolation(points: int) -> _Matrix:
    """For each point, the coefficients of the polynomial that is 1 there and 0 at the others."""
    rows, finite = [], _POINTS[points]
    for point in (*finite, None):
        row = [Fraction(1)] + [Fraction(0)] * len(finite)
        for root in finite:
            if root != point:
                scale = 1 if point is None else point - root
                row = [
                    (low - root * x) / scale
                    for low, x in zip([Fraction(0), *row], row, strict=False)
                ]
        rows.append(row)
    return rows
