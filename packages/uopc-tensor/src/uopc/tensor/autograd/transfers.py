"""Copying a computed value to another device, so that its gradient can find the way back."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from uopc.tensor.lazy import arrays
from uopc.tensor.lazy.history import watch
from uopc.tensor.lazy.values import ALIAS, DERIVED, LEAF, LOCK, Value


def copied(value: Value, device: str, *, tracked: bool) -> Value:
    """The elements on `device`. A parameter's copy is a parameter, which does not keep it alive."""
    copy = arrays.store(arrays.fetch(value), value.kind.dtype, device)
    if value.role == LEAF:
        copy.role = LEAF
    elif value.role and tracked:
        copy.role, copy.step, copy.sources = DERIVED, ALIAS, (value,)
        with LOCK:
            watch(copy)
    if value.role and tracked:
        copy.origin = _nearest(value)
    return copy


def _nearest(value: Value) -> Callable[[], Value | None]:
    """A weak reference to `value`. Once a parameter is gone, it leads to what that is a copy of."""
    line = [weakref.ref(value)]
    while value.role == LEAF and value.origin and (further := value.origin()) is not None:
        line.append(weakref.ref(value := further))
    return lambda: next(filter(None, (reference() for reference in line)), None)
