"""Schedules for contractions as tiles of dot products, with vectors along a summed axis.

They need no packing, so they suit one in which an operand is small, such as a single row.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Final

from uopc.ir import UOp
from uopc.ir.analysis import memory_root
from uopc.lower.costs import even_step, expected_bytes
from uopc.lower.cpu.streams import STREAMS, finished
from uopc.lower.cpu.traits import Part, Traits
from uopc.lower.loops.indices import expected, is_ragged, passes, steps_along
from uopc.lower.loops.schedule import Choice, Loop, abreast, tiled

_MAX_ROWS: Final = 8
_MAX_COLUMNS: Final = 4
# A prefetcher follows one stream in each page. Several read memory at less than half its speed,
# unless they are so close together as to look like one.
_PAGE: Final = 4096
_SHORT_ROW: Final = 256


def dot_choices(traits: Traits) -> Iterator[Choice]:
    """The best tile along each summed axis, if the nest is a contraction."""
    if not traits.factors:
        return
    # The larger operand is read once, and the smaller again and again from the cache.
    parts = list(traits.factors.values())
    larger = max(parts, key=lambda part: passes(part.axes & set(traits.parallel)))
    outer = sorted(traits.parallel, key=lambda axis: axis not in larger.axes)
    tiles = {tuple(steps.items()): steps for steps in _tiles(traits)}.values()
    for axis in traits.summed:
        options = [(_cycles(traits, axis, steps, larger), steps) for steps in tiles]
        cycles, steps = min(options, key=lambda option: option[0])
        lanes, others = traits.lanes(axis), [x for x in traits.summed if x is not axis]
        apart = [x for x in _streamed(traits, steps) if traits.is_fixed(x)]
        loops = [Loop(x, 1 if x in apart else steps.get(x, 1)) for x in outer]
        loops += [*map(Loop, others), Loop(axis, lanes)]
        for x, count in steps.items():
            loops += abreast(x, count) if x in apart else tiled(x, count)
        if steps:
            yield finished(traits, loops + tiled(axis, 1, lanes), cycles, unroll=False)


def _tiles(traits: Traits) -> Iterator[dict[UOp, int]]:
    """The steps of a tile, along at most one axis of each operand."""
    lefts, rights = (list[UOp | None](axes) or [None] for axes in traits.free.values())
    for a, b, most in itertools.product(lefts, rights, range(1, _MAX_COLUMNS + 1)):
        n = 1 if b is None else even_step(expected(b), most)
        fitting = min((traits.target.registers - 2) // n - 1, _MAX_ROWS)
        m = 1 if a is None else even_step(expected(a), max(fitting, 1))
        steps = {axis: count for axis, count in ((a, m), (b, n)) if axis is not None}
        for axis, stride in _streamed(traits, steps).items():
            # Only a fixed length can be walked in parts that lie far apart.
            steps[axis] = min(
                steps[axis], STREAMS if traits.is_fixed(axis) or stride >= _PAGE else 1
            )
        yield steps


def _streamed(traits: Traits, steps: dict[UOp, int]) -> dict[UOp, float]:
    """The tile's axes along which a large operand's long rows are read once, with strides."""
    found: dict[UOp, float] = {}
    for operand, part in traits.factors.items():
        nbytes = max([expected_bytes(memory_root(access)) for access in part.accesses], default=0)
        others = [x for x in steps if x not in traits.free[operand]]
        if nbytes > 4 * traits.target.l1_bytes and all(steps[x] == expected(x) for x in others):
            found |= {x: part.stride(x) for x in steps if x not in others}
    return {axis: stride for axis, stride in found.items() if stride > _SHORT_ROW}


def _cycles(traits: Traits, axis: UOp, steps: dict[UOp, int], larger: Part) -> float:
    costs, lanes, results = traits.costs, traits.lanes(axis), math.prod(steps.values())
    vectors = steps_along(axis, lanes)
    masked = costs.load * is_ragged(axis, lanes) / vectors
    loads = waits = 0.0
    for operand, part in traits.factors.items():
        count = math.prod(n for x, n in steps.items() if x in part.axes)
        loads += count * (part.cycles(axis, lanes) + masked)
        nbytes = passes(traits.free[operand] + traits.summed) * operand.dtype.itemsize
        if part is not larger and nbytes > traits.target.l1_bytes:
            is_near = nbytes <= traits.target.l2_bytes // 2
            waits += count * (costs.from_second_level if is_near else costs.from_beyond)
    step = max(results * (0.5 + masked), loads, costs.latency) + 0.2 * loads + waits
    tiles = math.prod(steps_along(x, steps.get(x, 1)) for x in traits.parallel)
    summing = passes(traits.summed) // expected(axis) * (vectors * step + 1)
    return tiles * (summing + results * (costs.across_lanes + traits.epilogue.cycles()))
