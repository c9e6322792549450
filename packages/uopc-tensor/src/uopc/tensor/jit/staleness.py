"""Checking mode: what a replay would miss, judged by a new trace of the same call."""

from __future__ import annotations

import operator
from typing import Any

from uopc.tensor.jit.replay import Replay
from uopc.tensor.lazy import arrays


def difference(old: Replay, old_found: list[Any], new: Replay, new_found: list[Any]) -> str | None:
    """How two replays of one call differ, if they do. Each comes with what its check found."""
    before, after = old.recording.graph, new.recording.graph
    if list(map(id, old_found)) != list(map(id, new_found)):
        return "it uses other tensors"
    effects = operator.attrgetter("writes", "gradients_set", "drawn", "final_seed")
    done = [(x.graph.entries, x.graph.roots, effects(x)) for x in (old.recording, new.recording)]
    if done[0] != done[1]:
        return "it does other operations"
    for first, second in zip(before.numbers, after.numbers, strict=True):
        if [first] != [second]:
            return f"the number {first} became {second}"
    for first, second in zip(old.constants(old_found), new.constants(new_found), strict=True):
        if arrays.fetch(first).tobytes() != arrays.fetch(second).tobytes():
            return f"the data of a {first.kind} tensor changed"
    if repr(old.recording.returned) != repr(new.recording.returned):
        return "it returns something else"
    return None
