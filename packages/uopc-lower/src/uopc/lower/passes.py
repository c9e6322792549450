"""What passes do alike: rebuild a graph, number new scratch memory, and report what they made."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from uopc.ir import Ops, UOp

Observer = Callable[[str, UOp, float], object]
# The schedules that were considered for a nest, each with its predicted cycles, the best first.
Ranking = Sequence[tuple[float, object]]
Told = Callable[[Ranking], object]
Sources = tuple[UOp, ...]
Rule = Callable[[UOp, Sources], UOp | None]


def rebuild(
    nodes: Iterable[UOp], rule: Rule, images: dict[UOp, UOp] | None = None
) -> dict[UOp, UOp]:
    """The image of each node, which is what it becomes. `nodes` are in topological order.

    `rule(node, src)` gives it from the images of the node's sources, or None for the same node on
    those. `images` is filled in place, and keeps what it already has. A CALL's body is its own
    scope, and stays.
    """
    images = {} if images is None else images
    find = images.get
    for node in nodes:
        if node in images:
            continue
        old = node.src
        # A source with no image stays. Most nodes have two, which this finds in half the time.
        if len(old) == 2:
            src: Sources = (find(old[0], old[0]), find(old[1], old[1]))
        else:
            src = old and tuple(map(find, old, old))
        if node.op is Ops.CALL:
            src = (old[0], *src[1:])
        if (image := rule(node, src)) is None:
            image = node if src == old else node.replace(src=src)
        images[node] = image
    return images


def free_slots(nodes: Iterable[UOp]) -> Iterator[int]:
    """Slots for new ALLOCs, beyond all that the nodes have."""
    return itertools.count(1 + max((x.arg.slot for x in nodes if x.op is Ops.ALLOC), default=-1))


class Passes:
    """Tells an observer of each pass: its name, its result, and the seconds since the last.

    `told` hears of each choice among schedules.
    """

    def __init__(self, observe: Observer | None, told: Told | None = None) -> None:
        self.observe, self.told = observe, told
        self._start = time.perf_counter()

    def images(self) -> dict[UOp, UOp] | None:
        """Where the next pass over the whole graph should note what each node became, if at all."""
        return None

    def done(self, name: str, result: UOp) -> UOp:
        if self.observe is not None:
            self.observe(name, result, time.perf_counter() - self._start)
            self._start = time.perf_counter()
        return result
