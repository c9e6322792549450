"""How long a result remembers the way it was computed: until a parameter that it read is assigned.

From then on it is expired. It cannot be differentiated, and once it has data it holds nothing else,
so a list of losses does not keep old weights alive. Callers hold `LOCK`.
"""

from __future__ import annotations

import weakref

from uopc.tensor.lazy.values import DERIVED, Value


def watch(root: Value) -> None:
    """Expire a DERIVED value now if it should be, and otherwise arrange that it will be."""
    stack = [root]
    while stack:
        value = stack[-1]
        if value.dependents is not None or value.expired:
            stack.pop()
            continue
        tracked = [source for source in value.sources if source.role]
        waiting = False
        for source in tracked:
            if source.expired:
                value.expired = True
                break
            if source.dependents is None and source.role == DERIVED:
                stack.append(source)
                waiting = True
        if not (waiting or value.expired):
            value.dependents = []
            reference = weakref.ref(value)
            for source in tracked:
                _add_dependent(source, reference)


def _add_dependent(source: Value, reference: weakref.ref[Value]) -> None:
    known = source.dependents or []
    # A parameter outlives most of its dependents. This keeps its list short, in amortized time.
    if len(known) >= 64 and len(known).bit_count() == 1:
        alive = [other for other in known if other() is not None]
        known = alive if 2 * len(alive) <= len(known) else known
    known.append(reference)
    source.dependents = known


def expire(leaf: Value) -> None:
    """Note that a parameter no longer has this value, and release the histories that read it."""
    stack = [leaf]
    while stack:
        value = stack.pop()
        value.expired = True
        dependents, value.dependents = value.dependents, None
        if value.data is not None:
            value.step, value.sources = None, ()
        for reference in dependents or ():
            if (dependent := reference()) is not None and not dependent.expired:
                stack.append(dependent)
