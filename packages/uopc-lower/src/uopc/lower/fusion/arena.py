"""Plan memory: temporaries whose lifetimes do not overlap share bytes of one arena."""

from __future__ import annotations

import bisect
from collections.abc import Sequence

from uopc.ir.abi import ALIGNMENT, Region
from uopc.lower.costs import ceil_div
from uopc.lower.fusion.cut import Buffer


def plan_arena(touched: Sequence[Sequence[Buffer]]) -> tuple[dict[Buffer, int], int]:
    """The offset of each temporary and the arena's size, given the buffers that each kernel uses.

    A temporary takes the smallest gap that holds it, so memory is reused while it is still cached.
    """
    last_use = {buffer: step for step, buffers in enumerate(touched) for buffer in buffers}
    offsets: dict[Buffer, int] = {}
    gaps, total = _Gaps(), 0
    for step, buffers in enumerate(touched):
        temporaries = [buffer for buffer in dict.fromkeys(buffers) if buffer.region is Region.ARENA]
        for buffer in temporaries:
            if buffer not in offsets:
                offsets[buffer] = gaps.take(_padded(buffer))
                total = max(total, gaps.end)
        for buffer in temporaries:
            if last_use[buffer] == step:
                gaps.free(offsets[buffer], offsets[buffer] + _padded(buffer))
    return offsets, total


def _padded(buffer: Buffer) -> int:
    return max(ceil_div(buffer.layout.nbytes, ALIGNMENT), 1) * ALIGNMENT


class _Gaps:
    """The free spans below `end`, found by their size or by either edge. All from `end` is free."""

    def __init__(self) -> None:
        self.end = 0
        self.by_size: list[tuple[int, int]] = []  # (size, start), sorted
        self.other_edge: dict[int, int] = {}

    def take(self, nbytes: int) -> int:
        at = bisect.bisect_left(self.by_size, (nbytes, 0))
        if at == len(self.by_size):
            self.end += nbytes
            return self.end - nbytes
        size, start = self.by_size[at]
        self._remove(start)
        if size > nbytes:
            self.free(start + nbytes, start + size)
        return start

    def free(self, start: int, stop: int) -> None:
        start, stop = [self._remove(x) if x in self.other_edge else x for x in (start, stop)]
        if stop == self.end:
            self.end = start
        else:
            bisect.insort(self.by_size, (stop - start, start))
            self.other_edge |= {start: stop, stop: start}

    def _remove(self, edge: int) -> int:
        other = self.other_edge.pop(edge)
        del self.other_edge[other]
        del self.by_size[bisect.bisect_left(self.by_size, (abs(other - edge), min(edge, other)))]
        return other
