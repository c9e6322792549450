"""The trace of a real call, in which a mask's count is a real int.

To find it, the expression of the mask is built again on the real tensors, and computed at once.
The trace's own values stay as they are, and no tensor changes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from uopc.tensor.jit.originals import Originals
from uopc.tensor.jit.tracing import Trace
from uopc.tensor.lazy.values import CONSTANT, KEY, Value
from uopc.tensor.plans.counts import counted
from uopc.tensor.random.counter import COUNTER, STATES

_Returned = TypeVar("_Returned")


class CountingTrace(Trace):
    """Each value that a mask is computed from has a twin, which reads the real tensors."""

    def __init__(self) -> None:
        super().__init__()
        self._originals = Originals()
        self._twins: dict[Value, Value] = {}

    def run(self, function: Callable[..., _Returned], *arguments: Any) -> _Returned:
        try:
            return super().run(function, *arguments)
        finally:
            # They would keep tensors from being updated in place.
            self._originals, self._twins = Originals(), {}

    def count(self, positions: Value, count: Value) -> tuple[Value, int]:
        twins, originals = self._twins, self._originals.of
        twins |= {cell.entry: cell.real._value for cell in self.cells.values()}
        for value in self._originals.add(positions, count):
            twins.setdefault(value, self._twin(value))
        living = [*self.living(), *[cell.shadow for cell in self.cells.values()]]
        held = {twins[originals[x._value]] for x in living if x._value in originals}
        positions, count = twins[originals[positions]], twins[originals[count]]
        return positions, counted(positions, count, held)

    def _twin(self, value: Value) -> Value:
        if value.kind is KEY and value in self.keys:
            self.first_key = COUNTER.state if self.first_key is None else self.first_key
            return Value(KEY, CONSTANT, (self.first_key + value.data) % STATES)
        if value.data is not None or value.step is None:
            return value
        sources = tuple([self._twins[self._originals.of[source]] for source in value.sources])
        return Value(value.kind, CONSTANT, None, value.step, sources)
