"""Tighten the bounds of a graph's run-time lengths to the values at which it can be valid."""

from __future__ import annotations

import bisect
from collections.abc import Sequence

from uopc.ir import Dim, UOp, UOpError
from uopc.ir.analysis import lengths_of, size_conditions
from uopc.ir.sizes import Size, capacity


def narrowed(graph: UOp) -> tuple[UOp, list[Dim], list[Dim]]:
    """The graph without the lengths at which it is invalid anyway, its lengths and its conditions.

    The bounds then prove more, such as that the `n - 2` results of a convolution are not negative.
    """
    if not (lengths := lengths_of(graph)):
        return graph, [], []
    conditions = size_conditions(graph)
    new = [_within(x, [y for y in conditions if x in y.lengths]) for x in lengths]
    # A length with one value is an int, so that a size that must be 0 is seen to be empty.
    sizes: list[Size] = [x.low if x.low == x.capacity else x for x in new]
    if sizes == lengths:
        return graph, lengths, conditions
    try:
        graph = graph.resized(dict(zip(map(str, new), sizes)))
    except UOpError:  # The tighter bounds fold one spelling of a size, and not another.
        return graph, lengths, conditions
    return graph, new, size_conditions(graph)


def _within(length: Dim, conditions: Sequence[Dim]) -> Dim:
    name, values = str(length), range(length.low, length.capacity + 1)

    def fail(some: range) -> bool:
        """Whether the bounds show that some condition is false for all of these values."""
        part = {name: Dim(name, max(some[0], some[-1]), low=min(some[0], some[-1]))}
        return any(capacity(condition.at(part)) < 0 for condition in conditions)

    for _ in ("from below", "from above") if conditions else ():
        failing = bisect.bisect(range(len(values)), False, key=lambda n: not fail(values[: n + 1]))
        if not (values := values[failing:][::-1]):
            raise UOpError(f"lower: the graph is valid for no value of the length {name}")
    return Dim(name, values[-1], hint=min(max(length.hint, values[0]), values[-1]), low=values[0])
