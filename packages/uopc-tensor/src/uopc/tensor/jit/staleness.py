"""What a replay would miss, judged by a trace of the same call."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Mapping
from typing import Any, Final

from uopc.tensor.jit.proof import Proven
from uopc.tensor.jit.replay import constants_of, numbers_at, returned_at
from uopc.tensor.jit.tracing import Recording
from uopc.tensor.lazy import arrays
from uopc.tensor.lazy.recipes import Composed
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
    """The same for a symbolic recording, when its lengths have these values."""
    if list(map(id, found)) != list(map(id, new.found)):
        return "it uses other tensors"
    return difference_at(old, values, new.recording)


def difference_at(old: Recording, values: Mapping[str, int], new: Recording) -> str | None:
    """How a symbolic recording at these lengths differs from one of ints, on the same tensors.

    An int may be a constant or a static argument where a length is an operand. So this compares the
    operations on the tensors from outside, and their numbers where both have as many.
    """
    labels: dict[Hashable, int] = {}
    before, old_numbers = _structure(old, values, labels)
    after, new_numbers = _structure(new, {}, labels)
    if before != after or _EFFECTS(old) != _EFFECTS(new):
        return "it does other operations"
    for label, first in old_numbers.items():
        second = new_numbers.get(label, [])
        if len(first) == len(second) and (change := _number_change(first, second)):
            return change
    if repr(returned_at(old, values)) != repr(new.returned):
        return "it returns something else"
    return None


def _number_change(before: list[Any], after: list[Any]) -> str | None:
    changes = [(first, second) for first, second in zip(before, after) if [first] != [second]]
    return "the number {} became {}".format(*changes[0]) if changes else None


def _structure(
    recording: Recording, values: Mapping[str, int], labels: dict[Hashable, int]
) -> tuple[list[Any], dict[int, list[Any]]]:
    """How each root comes from the tensors from outside, and the numbers of each operation.

    Operations that are alike in that have one label, in this recording and in any other.
    """
    graph, order = recording.graph, recording.graph.order
    found = {at: labels.setdefault(at, len(labels)) for at in range(recording.variables)}
    numbers: dict[int, list[Any]] = {}
    for at, entry in enumerate(graph.entries):
        if type(entry) is Kind:
            continue
        step, *sources = entry
        origin = [found[source] for source in sources if source in found]
        own = [order[source].data for source in sources if not order[source].kind.device]
        if isinstance(recipe := getattr(step, "recipe", None), Composed):
            # Which forward values `backward` reads depends on the sizes.
            origin, own = [x[0].name for x in recipe.entries if type(x) is not Kind], []
        if origin:
            key = (step.name, order[at].kind.at(values), *origin)
            found[at] = labels.setdefault(key, len(labels))
            numbers.setdefault(found[at], []).extend(numbers_at(own, values))
    roots = [(found.get(at), order[at].kind.at(values), order[at].role) for at in graph.roots]
    return roots, numbers
