"""Why nothing in a cache fits: what changed since the most similar plan, or trace."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from uopc.tensor.values import Kind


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
        return _setting_change(before[-1], after[-1])
    return "other results are wanted" if before[1] != after[1] else "other tensors are assigned"


def _kind_change(old: Kind, new: Kind) -> str:
    if old.device == new.device:
        return f"was {old} and is now {new}"
    return f"was {old} on {old.device or 'the host'} and is now {new} on {new.device or 'the host'}"


def _setting_change(before: str, after: str) -> str:
    old, new = next((a, b) for a, b in zip(before.split("\n"), after.split("\n")) if a != b)
    return f"the setting {old.replace('=', ' was ', 1)} and is now {new.partition('=')[2]}"


def call_difference(key: tuple[Any, ...], earlier: Iterable[tuple[Any, ...]]) -> str:
    """How a jitted call differs from the one, of those `earlier`, that it is most like."""
    other = min(earlier, key=lambda x: (len(x) != len(key), sum(map(_differ, x, key))), default=())
    if not other:
        return "this is its first call"
    named, training, gradients, settings, device, lines, *given = key
    if len(other) != len(key):
        count = f"{len(given)} positional argument{'s' * (len(given) != 1)}"
        return f"it has {count}, not {len(other) - len(key) + len(given)}"
    for position, (old, new) in enumerate(zip(other[-len(given) :], given)):
        if old != new:
            return _argument_change(f"argument {position + 1}", old, new)
    if named != other[0]:
        return _argument_change("kwargs", other[0] or (dict,), named or (dict,))
    changes = (
        f"it is now in {'train' if training else 'eval'} mode",
        f"gradients are now {'on' if gradients else 'off'}",
        settings != other[3] and _setting_change(other[3], settings),
        f"the setting device was {other[4]!r} and is now {device!r}",
        f"Python lines are {'now' if lines else 'no longer'} recorded",
    )
    return next(str(text) for text, old, new in zip(changes, other[1:], key[1:]) if old != new)


def _differ(a: object, b: object) -> bool:
    return a != b


def _argument_change(name: str, old: Any, new: Any) -> str:
    """Descend two signatures, as `trees.signature` makes them, to their first difference."""
    while _is_container(old) and _is_container(new) and (old[0], len(old)) == (new[0], len(new)):
        at = next(at for at in range(1, len(new)) if old[at] != new[at])
        if new[0] is not dict:
            name, old, new = f"{name}[{at - 1}]", old[at], new[at]
        elif old[at][0] == new[at][0]:
            name, old, new = f"{name}[{new[at][0]!r}]", old[at][1], new[at][1]
        else:
            break
    if isinstance(old, Kind) and isinstance(new, Kind):
        return f"{name} {_kind_change(old, new)}"
    if _shown(old) == _shown(new):
        return f"{name} is another object"
    return f"{name} was {_shown(old)} and is now {_shown(new)}"


def _is_container(signature: Any) -> bool:
    kind = signature[0] if isinstance(signature, tuple) else None
    return kind in (tuple, list, dict) or (hasattr(kind, "_fields") and issubclass(kind, tuple))  # type: ignore[arg-type]


def _shown(signature: Any) -> str:
    if isinstance(signature, Kind):
        return repr(signature)
    if isinstance(signature, weakref.ref):
        return "an object"
    kind, *rest = signature
    if _is_container(signature):
        keys = [name for name, _ in rest] if kind is dict else None
        return f"a dict of {keys}" if kind is dict else f"a {kind.__name__} of {len(rest)}"
    if isinstance(kind, str):
        return "a tensor that it also gets another way"
    if kind is slice:
        return f"slice({', '.join(map(_shown, rest[0][1:]))})"
    return repr(float.fromhex(rest[0]) if issubclass(kind, float | np.floating) else rest[0])[:80]
