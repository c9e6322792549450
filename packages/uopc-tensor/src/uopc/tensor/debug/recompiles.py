"""Why no plan in the cache fits: what changed since the most similar one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from uopc.tensor.context.config import setting_change
from uopc.tensor.lazy.values import Kind


def plan_difference(key: tuple[Any, ...], earlier: Iterable[tuple[Any, ...]]) -> str:
    """How `key` differs from the latest one for the same operations, or else from the nearest."""
    entries, outline = key[0], _outline(key[0])
    nearest, shared = outline, len(outline) // 2
    for other in earlier:
        if other[0][:1] != entries[:1] and len(other[0]) != len(entries):
            continue
        if (theirs := _outline(other[0])) == outline:
            return _alike_difference(other, key)
        at = next((at for at, (a, b) in enumerate(zip(outline, theirs)) if a != b), 0)
        if at > shared:
            nearest, shared = theirs, at
    if nearest is outline:
        return "a new graph"
    old, new = (x[shared][0] if x[shared] else "an input" for x in (nearest, outline))
    change = f"{new} in place of {old}" if new != old else f"other operands for {new}"
    return f"a new graph, with {change} at step {shared + 1} of {len(outline)}"


def _outline(entries: Sequence[Any]) -> list[Any]:
    return [None if isinstance(entry, Kind) else (entry[0].name, entry[1:]) for entry in entries]


def _alike_difference(before: tuple[Any, ...], after: tuple[Any, ...]) -> str:
    changed = [(old, new) for old, new in zip(before[0], after[0]) if old != new]
    for old, new in changed:
        if isinstance(new, Kind):
            return f"an input {_kind_change(old, new)}"
    if changed:
        old, new = changed[0][0][0], changed[0][1][0]
        result = f": its result {_kind_change(old.kind, new.kind)}" * (old.kind is not new.kind)
        return f"an argument of {new.name} changed{result}"
    if before[-1] != after[-1]:
        return setting_change(before[-1], after[-1])
    if before[1] != after[1]:
        return "other results are wanted"
    is_assigned = before[2].donated != after[2].donated
    return f"other tensors are {'assigned' if is_assigned else 'weights'}"


def _kind_change(old: Kind, new: Kind) -> str:
    if old.device == new.device:
        return f"was {old} and is now {new}"
    return f"was {old} on {old.device or 'the host'} and is now {new} on {new.device or 'the host'}"
