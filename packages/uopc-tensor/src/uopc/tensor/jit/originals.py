"""Recognizing the values of a trace that are computed alike, such as a mask written twice."""

from __future__ import annotations

from collections.abc import Hashable

from uopc.tensor.lazy.graph import Graph
from uopc.tensor.lazy.values import KEY, LOCK, Kind, Same, Value


class Originals:
    """`of` gives, for each value that has been added, the first that must have its elements."""

    def __init__(self) -> None:
        self.of: dict[Value, Value] = {}
        self._graph = Graph()
        self._known: dict[Hashable, Value] = {}

    def add(self, *roots: Value) -> list[Value]:
        """Add values and all that they come from. Returns the new originals, sources first."""
        graph, start = self._graph, len(self._graph.order)
        with LOCK:
            graph.add(roots)
        for value, entry in zip(graph.order[start:], graph.entries[start:], strict=True):
            key: Hashable
            if type(entry) is Kind:
                key = value if entry.device or entry is KEY else (entry, value.data)
            elif type(entry[0]) is Same:
                self.of[value] = self.of[graph.order[entry[1]]]
                continue
            else:
                key = (entry[0], *[self.of[graph.order[at]] for at in entry[1:]])
            self.of[value] = self._known.setdefault(key, value)
        return [value for value in graph.order[start:] if self.of[value] is value]
