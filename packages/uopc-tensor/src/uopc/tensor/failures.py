"""Which lazy assignments a failed run takes back: those that belong to the computation that failed.

One belongs to it if it cannot be computed, or was made on the way: after the forward pass first
used a parameter, or to move a tensor by an intermediate result, as a running mean is moved. An
assignment that the computation reads is its input, and stands, as do all that are unrelated.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

from uopc.tensor.handle import Handle, undo_assign
from uopc.tensor.values import ASSIGN, LEAF, LOCK, Value


class _Computation:
    """What failed. Values from before the tick `since` belong to earlier runs."""

    def __init__(self, since: int) -> None:
        self._since, self._began = since, math.inf
        self._read: set[Value] = set()
        self._intermediate: set[Value] = set()

    def add(self, roots: Sequence[Value]) -> None:
        self._read |= _upstream(roots, self._since, through_state=True)
        for value in _upstream(roots, self._since, through_state=False):
            if value.made > self._since and not _is_state(value):
                if any(source.kind.device for source in value.sources):
                    self._intermediate.add(value)
                if any(source.role == LEAF for source in value.sources):
                    self._began = min(self._began, value.made)

    def made_on_the_way(self, assignment: Value) -> bool:
        if assignment in self._read:
            return False
        new, old = assignment.sources
        read = _upstream([new], self._since, through_state=False)
        moves = old in read and not read.isdisjoint(self._intermediate)
        return moves or assignment.made > self._began


def _is_state(value: Value) -> bool:
    return value.role == LEAF or value.step is ASSIGN


def _upstream(roots: Iterable[Value], since: int, *, through_state: bool) -> set[Value]:
    found, stack = set(), list(roots)
    with LOCK:
        while stack:
            if (value := stack.pop()) not in found:
                found.add(value)
                if value.made > since and (through_state or not _is_state(value)):
                    stack += value.sources
    return found


def take_back(
    handles: Sequence[Handle], wanted: Sequence[Value], since: int, fails: Callable[[Value], bool]
) -> int:
    """Undo the assignments that belong to the failed run of `wanted`, and count them."""
    failed = _Computation(since)
    failed.add([value for value in wanted if not _is_state(value)])
    pending: dict[Value, Handle] = {}
    for handle in handles:
        value = handle._value
        while _is_pending(value) and value not in pending:
            pending[value], value = handle, value.sources[1]
    undone = 0
    # The latest comes first: it may be what failed, and computing one computes those it reads.
    for value in sorted(pending, key=lambda value: value.made, reverse=True):
        if pending[value]._value is not value or not _is_pending(value):
            continue
        if not failed.made_on_the_way(value):
            if not fails(value):
                continue
            failed.add(value.sources[:1])
        undo_assign(pending[value])
        undone += 1
    return undone


def _is_pending(value: Value) -> bool:
    return value.step is ASSIGN and value.data is None
