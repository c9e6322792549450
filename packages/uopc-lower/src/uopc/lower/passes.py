"""What passes do alike: rebuild nodes, number new scratch memory, and report what they made."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping

from uopc.ir import Ops, UOp

Observer = Callable[[str, UOp, float], object]


def rebuilt(node: UOp, new: Mapping[UOp, UOp]) -> UOp:
    """The node on what its sources have become. A CALL's body is its own scope, and stays."""
    src = tuple([new.get(source, source) for source in node.src])
    if node.op is Ops.CALL:
        src = (node.src[0], *src[1:])
    return node if src == node.src else node.replace(src=src)


def free_slots(nodes: Iterable[UOp]) -> Iterator[int]:
    """Slots for new ALLOCs, beyond all that the nodes have."""
    return itertools.count(1 + max((x.arg.slot for x in nodes if x.op is Ops.ALLOC), default=-1))


class Passes:
    """Tells an observer of each pass: its name, its result, and the seconds since the last."""

    def __init__(self, observe: Observer | None) -> None:
        self.observe = observe
        self._start = time.perf_counter()

    def images(self) -> dict[UOp, UOp] | None:
        """Where the next pass over the whole graph should note what each node became, if at all."""
        return None

    def done(self, name: str, result: UOp) -> UOp:
        if self.observe is not None:
            self.observe(name, result, time.perf_counter() - self._start)
            self._start = time.perf_counter()
        return result
