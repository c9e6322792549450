"""Checking mode: what a replay would miss, judged by a new trace of the same call."""

from __future__ import annotations

import operator

from uopc.tensor import arrays
from uopc.tensor.jitting import trees
from uopc.tensor.jitting.tracing import Recording


def difference(old: Recording, new: Recording) -> str | None:
    """How two recordings of one call differ, if they do."""
    before, after = old.graph, new.graph
    if [id(reference()) for reference in old.captured] != [id(each()) for each in new.captured]:
        return "it uses other tensors"
    effects = operator.attrgetter("writes", "gradients_set", "drawn", "final_seed")
    if (before.entries, before.roots, effects(old)) != (after.entries, after.roots, effects(new)):
        return "it does other operations"
    for first, second in zip(before.numbers, after.numbers, strict=True):
        if [first] != [second]:
            return f"the number {first} became {second}"
    for at in before.inputs[old.variables :]:
        if arrays.fetch(before.order[at]).tobytes() != arrays.fetch(after.order[at]).tobytes():
            return f"the data of a {before.order[at].kind} tensor changed"
    if new.escaped:
        return "it keeps a tensor"
    if trees.signature(old.returned, {}) != trees.signature(new.returned, {}):
        return "it returns something else"
    return None
