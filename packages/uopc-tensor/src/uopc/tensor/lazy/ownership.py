"""Whether anything else can see an object, and so whether a run may update it in place.

A buffer is owned by a value, and a value by a tensor and by the values computed from it. An owner
can go away at any moment, and only a finalizer on every tensor and value could record that, at a
cost to every operation. Python already counts owners, so this module alone reads its counts. A
stray reference can only cause a needless copy. Callers hold `LOCK`.
"""

from __future__ import annotations

import itertools
import sys
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from typing import Any, Final

from uopc.tensor.lazy.graph import Graph
from uopc.tensor.lazy.values import Value


def _counts(objects: Sequence[object]) -> list[int]:
    return list(map(sys.getrefcount, objects))


_UNOWNED: Final = _counts([object()])[0]  # The count of an object that only the list holds.


def copy_shared(buffers: list[Any], slots: Iterable[int], visible: Container[int]) -> None:
    """Make these slots safe to overwrite: copy a buffer if its value is visible, or not alone."""
    counts = _counts(buffers)
    for slot in slots:
        if slot in visible or counts[slot] > _UNOWNED + 1:
            buffers[slot] = buffers[slot].copy()


def visible_values(values: Sequence[Value]) -> set[int]:
    """The positions of the values that have another owner besides their tensor."""
    return {at for at, count in enumerate(_counts(values)) if count > _UNOWNED + 1}


def held_values(graph: Graph) -> list[int]:
    """The positions of the values that have more owners than edges in the graph."""
    order = graph.order
    sources = itertools.chain.from_iterable([node.sources for node in order if node.data is None])
    edges, counts = Counter(map(id, sources)), _counts(order)
    return [at for at, node in enumerate(order) if counts[at] - edges[id(node)] > _UNOWNED]


def visible_inputs(graph: Graph, finished: Iterable[int]) -> set[int]:
    """The slots of the inputs that can still be read once the `finished` nodes drop their sources.

    A value that is held from outside can be, and so can all that it would be computed from.
    """
    order = graph.order
    stack, cut = [order[at] for at in held_values(graph)], {id(order[at]) for at in finished}
    visible = set()
    while stack:
        if id(node := stack.pop()) not in visible:
            visible.add(id(node))
            if node.data is None and id(node) not in cut:
                stack += node.sources
    return {slot for slot, at in enumerate(graph.inputs) if id(order[at]) in visible}


class Owners:
    """How many owners each object in a list should have, besides that list."""

    def __init__(self, counts: Iterable[int]) -> None:
        self._counts = [_UNOWNED + count for count in counts]

    def are_all(self, objects: Sequence[object]) -> bool:
        """Whether nothing else can see any of the objects."""
        return list(map(sys.getrefcount, objects)) == self._counts


def _count_if_named() -> int:
    """What `is_temporary` would count, two calls away from a variable."""

    def count(receiver: object) -> int:
        return sys.getrefcount(receiver)

    def method(self: object) -> int:
        return count(self)

    named = object()
    return method(named)


_NAMED: Final = _count_if_named()


def is_temporary(receiver: object) -> bool:
    """Whether a method's `self` has no name in its caller, as in `x[0].assign(v)`."""
    return sys.getrefcount(receiver) < _NAMED
