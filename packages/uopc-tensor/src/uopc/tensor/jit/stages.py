"""Dividing a recording into the plans that a replay runs, when its sizes are lengths.

Each mask has a stage, which finds its count and its positions and changes nothing. The last stage
does the rest. A value that one stage stores is an input of the later ones.
"""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from typing import Any

from uopc.tensor.devices.registry import device_name
from uopc.tensor.jit.tracing import Recording
from uopc.tensor.lazy.graph import Graph
from uopc.tensor.lazy.values import Kind
from uopc.tensor.plans.counts import worth_storing
from uopc.tensor.plans.general import GeneralPlan
from uopc.tensor.plans.runs import Slots


class Stage:
    """A part of a recording's graph, and its plan.

    `inputs` and `roots` are positions in the whole graph, and `numbers` are slots there.
    """

    def __init__(
        self, whole: Graph, given: Sequence[int], computed: Iterable[int], roots: Sequence[int]
    ) -> None:
        self.graph = graph = Graph()
        self.roots = roots
        self.inputs = [at for at in given if whole.order[at].kind.device]
        numbers = [at for at, value in enumerate(whole.order) if not value.kind.device]
        slots = {at: slot for slot, at in enumerate(numbers)}
        self.numbers = [slots[at] for at in given if at in slots]
        places = {at: place for place, at in enumerate([*given, *computed])}
        graph.order = [whole.order[at] for at in places]
        graph.entries = [value.kind for value in graph.order[: len(given)]]
        for step, *sources in [whole.entries[at] for at in computed]:
            graph.entries.append((step, *[places[source] for source in sources]))
        graph.inputs = [places[at] for at in self.inputs]
        graph.roots = [places[at] for at in roots]
        graph.numbers = [whole.numbers[slot] for slot in self.numbers]

    def compile(
        self,
        constants: Mapping[int, Any],
        values: Mapping[str, int],
        reason: str,
        slots: Slots = Slots(),
    ) -> None:
        """`constants` are the numbers to compile in, by their slots in the whole graph."""
        graph = self.graph
        own = {k: constants[slot] for k, slot in enumerate(self.numbers) if slot in constants}
        device = graph.order[graph.roots[0]].kind.device if graph.roots else device_name(None)
        arguments = (tuple(graph.entries), graph.roots, device, slots, own)
        self.plan = GeneralPlan(*arguments, (), values, reason)


def stages_of(recording: Recording) -> list[Stage]:
    """A mask's stage has its positions and its count as the first roots.

    The last stage has all the recording's inputs and numbers in their own slots.
    """
    graph, stages = recording.graph, []
    entries, position = graph.entries, graph.positions
    known = {at for at, entry in enumerate(entries) if type(entry) is Kind}
    sources = sorted(known)
    goals = [[position[id(x.positions)], position[id(x.count)]] for x in recording.selections]
    for number, roots in enumerate(goals):
        computed = _needed(entries, roots, known)
        later = [at for others in (*goals[number + 1 :], graph.roots) for at in others]
        rest = _needed(entries, later, known | computed)
        wanted = computed & {*later, *_sources(entries, rest)}
        roots = [*roots, *[at for at in worth_storing(entries, wanted, known) if at not in roots]]
        stages.append(
            Stage(graph, sorted(_sources(entries, computed) & known), sorted(computed), roots)
        )
        known.update(roots)
    computed = _needed(entries, graph.roots, known)
    stored = (_sources(entries, computed) | set(graph.roots)) & known.difference(sources)
    return [*stages, Stage(graph, [*sources, *sorted(stored)], sorted(computed), graph.roots)]


def _needed(entries: Sequence[Any], roots: Iterable[int], known: Container[int]) -> set[int]:
    needed, stack = set(), list(roots)
    while stack:
        if (at := stack.pop()) not in needed and at not in known:
            needed.add(at)
            stack += entries[at][1:]
    return needed


def _sources(entries: Sequence[Any], computed: Collection[int]) -> set[int]:
    return {source for at in computed for source in entries[at][1:]}
