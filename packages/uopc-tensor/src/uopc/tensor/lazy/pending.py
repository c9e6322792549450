"""Values that wait for the count of a mask, such as `x[mask] * 2` before anyone has looked at it.

The count is a Dim in the kinds of such a *pending* value and in its operation. Only `apply` takes
it as it is. All other code first calls `settle`, which finds the counts, and gives the value the
kind and the operation that it would have had with ints.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Final, NamedTuple

from uopc.ir.sizes import Dim
from uopc.tensor.lazy.values import LOCK, Operation, Value

# Operations are built once for each name. Beyond so many counts at once, one is found right away.
_NAMES: Final = tuple([f"count{number}" for number in range(16)])


class Count:
    """How many elements a mask selects: a length, and a function that computes its value."""

    def __init__(self, length: Dim, mask: Value, positions: Value, find: Callable[[], int]) -> None:
        self.length, self.mask, self.positions = length, mask, positions
        self._value: int | Callable[[], int] = find

    def value(self) -> int:
        if not isinstance(value := self._value, int):
            self._value = value = value()
        return value


class _Waiting(NamedTuple):
    reference: weakref.ref[Value]
    counts: tuple[Count, ...]
    sized: Callable[[Mapping[str, int]], Operation]


# By the ids of the values. It is nearly always empty, which callers test before anything else.
PENDING: Final[dict[int, _Waiting]] = {}
_COUNTS: Final[weakref.WeakValueDictionary[str, Count]] = weakref.WeakValueDictionary()


def count_for(mask: Value, positions: Value, find: Callable[[], int]) -> Count | None:
    """The mask's count if that is waiting already, or else a new one. None if too many are."""
    with LOCK:
        for count in _COUNTS.values():
            if count.mask is mask:
                return count
        if (name := next((name for name in _NAMES if name not in _COUNTS), None)) is None:
            return None
        # Masks of about one size then share their operations.
        length = Dim(name, 1 << operator.index(mask.kind.size).bit_length())
        count = _COUNTS[name] = Count(length, mask, positions, find)
        return count


def counts_of(values: Iterable[Value]) -> tuple[Count, ...]:
    """The counts that any of the values waits for."""
    entries = filter(None, map(PENDING.get, map(id, values)))
    return tuple({count: None for entry in entries for count in entry.counts})


def postpone(
    value: Value, counts: tuple[Count, ...], sized: Callable[[Mapping[str, int]], Operation]
) -> None:
    """Make a new value pending. `sized` will give its operation, from the values of the counts."""
    # Ctrl-C could cut a callback in Python short, and leave the entry to a later value.
    forget = functools.partial(PENDING.pop, id(value))
    PENDING[id(value)] = _Waiting(weakref.ref(value, forget), counts, sized)


def settle(*roots: Value) -> None:
    """Give real sizes to these values, and to all that they are computed from."""
    if PENDING.keys().isdisjoint(map(id, roots)):
        return
    sizes = {repr(count.length): count.value() for count in counts_of(roots)}
    with LOCK:
        found, stack = {}, list(roots)
        while stack:
            if (key := id(value := stack.pop())) in PENDING and key not in found:
                found[key] = value
                stack += value.sources
        # In the order in which they were made, so that none is settled before its sources.
        for key in filter(found.__contains__, list(PENDING)):
            value, waiting = found[key], PENDING[key]
            value.step = step = waiting.sized(sizes)
            value.kind = step.kind
            del PENDING[key]


def settle_all() -> bool:
    """Settle each value whose counts can be found. Returns whether there were any."""
    before = len(PENDING)
    for waiting in list(PENDING.values()):
        if (value := waiting.reference()) is not None:
            with contextlib.suppress(Exception):  # It is raised again when that value is used.
                settle(value)
    return len(PENDING) < before
