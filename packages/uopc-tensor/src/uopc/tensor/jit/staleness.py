"""What a replay would miss, judged by a trace of the same call."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any, Final

from uopc.tensor.jit.proof import Proven
from uopc.tensor.jit.replay import constants_of, numbers_at, returned_at
from uopc.tensor.jit.tracing import Recording
from uopc.tensor.lazy import arrays
from uopc.tensor.lazy.values import Kind

_EFFECTS: Final = operator.attrgetter("writes", "gradients_set", "drawn", "final_seed")


def difference(old: Recording, found: list[Any], new: Proven) -> str | None:
    """How a recording differs from a new one, if it does. `found` is what its check found."""
    before, after = old.graph, new.recording.graph
    if list(map(id, found)) != list(map(id, new.found)):
        return "it uses other tensors"
    done = [(x.graph.entries, x.graph.roots, _EFFECTS(x)) for x in (old, new.recording)]
    if done[0] != done[1]:
        return "it does other operations"
    if change := _number_change(before.numbers, after.numbers):
        return change
    constants = constants_of(old, found), constants_of(new.recording, found)
    for first, second in zip(*constants, strict=True):
        if arrays.fetch(first).tobytes() != arrays.fetch(second).tobytes():
            return f"the data of a {first.kind} tensor changed"
    if repr(old.returned) != repr(new.recording.returned):
        return "it returns something else"
    return None


def disagreement(
    old: Recording, found: list[Any], values: Mapping[str, int], new: Proven
) -> str | None:
    """The same for a symbolic recording, when its lengths have these values.

    An int may be a constant or a static argument where a length is an operand. So this compares the
    operations on the tensors from outside, and their numbers where both have as many.
    """
    if list(map(id, found)) != list(map(id, new.found)):
        return "it uses other tensors"
    (before, old_numbers), (after, new_numbers) = _steps(old, values), _steps(new.recording, {})
    if before != after or _EFFECTS(old) != _EFFECTS(new.recording):
        return "it does other operations"
    for first, second in zip(old_numbers, new_numbers, strict=True):
        if len(first) == len(second) and (change := _number_change(first, second)):
            return change
    if repr(returned_at(old, values)) != repr(new.recording.returned):
        return "it returns something else"
    return None


def _number_change(before: list[Any], after: list[Any]) -> str | None:
    changes = [(first, second) for first, second in zip(before, after) if [first] != [second]]
    return "the number {} became {}".format(*changes[0]) if changes else None


def _steps(recording: Recording, values: Mapping[str, int]) -> tuple[list[Any], list[list[Any]]]:
    """What leads from the tensors from outside to the roots, and the numbers of each operation."""
    graph, order = recording.graph, recording.graph.order
    places = {at: at for at in range(recording.variables)}
    steps, numbers = [], []
    for at, entry in enumerate(graph.entries[: max(graph.roots, default=-1) + 1]):
        if type(entry) is not Kind and (sources := [places[x] for x in entry[1:] if x in places]):
            places[at] = len(places)
            steps.append((entry[0].name, order[at].kind.at(values), sources))
            own = [order[x].data for x in entry[1:] if not order[x].kind.device]
            numbers.append(numbers_at(own, values))
    roots = [(places.get(at), order[at].kind.at(values), order[at].role) for at in graph.roots]
    return [steps, roots], numbers
