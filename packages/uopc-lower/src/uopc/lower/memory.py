"""Plan memory: temporaries whose lifetimes do not overlap share bytes of one arena."""

from __future__ import annotations

import bisect
from collections.abc import Sequence

from uopc.ir.abi import ALIGNMENT, Region
from uopc.lower.costs import ceil_div
from uopc.lower.kernelize.cut import Home


def plan_arena(touched: Sequence[Sequence[Home]]) -> tuple[dict[Home, int], int]:
    """The offset of each temporary and the arena's size, given the homes that each kernel uses.

    A temporary takes the smallest gap that holds it, so memory is reused while it is still cached.
    """
    last_use = {home: step for step, homes in enumerate(touched) for home in homes}
    offsets: dict[Home, int] = {}
    live: list[tuple[int, int]] = []
    total = 0
    for step, homes in enumerate(touched):
        temporaries = [home for home in dict.fromkeys(homes) if home.region is Region.ARENA]
        for home in temporaries:
            if home not in offsets:
                offsets[home] = start = _best_gap(live, _padded(home))
                bisect.insort(live, (start, start + _padded(home)))
                total = max(total, start + _padded(home))
        for home in temporaries:
            if last_use[home] == step:
                live.remove((offsets[home], offsets[home] + _padded(home)))
    return offsets, total


def _padded(home: Home) -> int:
    return max(ceil_div(home.layout.nbytes, ALIGNMENT), 1) * ALIGNMENT


def _best_gap(live: list[tuple[int, int]], nbytes: int) -> int:
    gaps, end = [], 0
    for start, stop in live:
        if start - end >= nbytes:
            gaps.append((start - end, end))
        end = stop
    return min(gaps)[1] if gaps else end
