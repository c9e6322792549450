"""Repeating a recording on today's tensors, without running the function or building a graph."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

from uopc.tensor.devices import device_name
from uopc.tensor.handle import Handle
from uopc.tensor.history import expire, watch
from uopc.tensor.jitting import trees
from uopc.tensor.jitting.histories import Histories
from uopc.tensor.jitting.recycling import Recycler
from uopc.tensor.jitting.tracing import Recording, Result
from uopc.tensor.plans import plan_for
from uopc.tensor.randomness import COUNTER, STATES
from uopc.tensor.realize import ALONE, realize, references
from uopc.tensor.tensor import Tensor
from uopc.tensor.values import DERIVED, LEAF, LOCK, Value


class Replay:
    """A recording and its plan. It refers to the function's state only weakly."""

    def __init__(self, recording: Recording) -> None:
        graph, count = recording.graph, recording.variables
        inputs = [graph.order[at] for at in graph.inputs]
        roots = [graph.order[at] for at in graph.roots]
        devices = {root.kind.device for root in roots} or {device_name(None)}
        if len(devices) > 1:
            raise ValueError(f"jit: the results are on {' and '.join(sorted(devices))}")
        self.recording = recording
        written = frozenset(write.slot for write in recording.writes)
        self._plan = plan = plan_for(graph, devices.pop(), written)
        self._captured_ids = frozenset(id(reference()) for reference in recording.captured)
        self._kinds = [value.kind for value in inputs[:count]]
        self._roles = [value.role for value in inputs[:count]]
        self._constants = inputs[count:]
        self._roots = [(root.kind, root.role, place) for root, place in zip(roots, plan._places)]
        self._histories = Histories(graph)
        keeps_roles = all(
            inputs[slot].role == roots[root].role != DERIVED for slot, root, _ in recording.writes
        )
        simple = keeps_roles and not recording.escaped and not self._histories
        self._recycler = Recycler(recording, plan) if simple else None

    def bind(self, arguments: list[Handle]) -> list[Handle] | None:
        """The tensors that the function would touch now, if they are like the recorded ones."""
        handles: list[Any] = arguments + [reference() for reference in self.recording.captured]
        try:
            for slot, present in self.recording.gradients_read:
                if (handles[slot]._grad is not None) is not present:
                    return None
                if present:
                    handles.append(handles[slot]._grad)
            if [handle._value.kind for handle in handles] != self._kinds:
                return None
        except AttributeError:  # A captured tensor has died, so the function reads another.
            return None
        if [handle._value.role for handle in handles] != self._roles:
            return None
        return handles if self._captured_ids.isdisjoint(map(id, arguments)) else None

    def misfit(self, arguments: list[Handle]) -> str:
        """Why `bind` refuses these arguments."""
        handles = arguments + [reference() for reference in self.recording.captured]
        for slot, (handle, role) in enumerate(zip(handles, self._roles)):
            what = f"a tensor of {self._kinds[slot]} that it uses"
            if handle is None:
                return f"{what} has been freed"
            if handle._value.role != role:
                return f"{what} has changed in requires_grad or is_leaf"
            if (slot, handle._grad is None) in self.recording.gradients_read:
                return f"{what} now has {'no' if handle._grad is None else 'a'} gradient"
        return "it shares tensors or gradients in another way"

    def run(self, handles: list[Handle]) -> Any:
        """Compute the results, and change the tensors as the function would."""
        recording = self.recording
        numbers = recording.graph.numbers
        if recording.drawn:
            numbers, first = numbers.copy(), COUNTER.take(recording.drawn)
            for slot, offset in recording.draws:
                numbers[slot] = (first + offset) % STATES
        if recording.final_seed is not None:
            COUNTER.state = recording.final_seed
        while True:
            with LOCK:
                inputs = [handle._value.data for handle in handles]
                if None not in inputs:
                    if self._constants:
                        inputs += [constant.data for constant in self._constants]
                    if recording.writes or recording.gradients_set or not self._recycler:
                        return self._update(handles, inputs, numbers)
                    break
            del inputs
            realize(handles)
        outputs = self._plan._allocate(inputs)
        self._plan._run(recording.graph, inputs, outputs, numbers, ())
        return self._returned(outputs, {})

    def _update(self, handles: list[Handle], inputs: list[Any], numbers: list[Any]) -> Any:
        """Run with `LOCK` held, giving each tensor that changes a new value if it needs one."""
        recording, plan = self.recording, self._plan
        if self._recycler and (outputs := self._recycler.run(handles, inputs, numbers)):
            return self._returned(outputs, {})
        values = [handle._value for handle in handles]
        histories = {}
        if self._histories:
            histories = self._histories.of_call(values + self._constants, numbers)
        value_counts, buffer_counts = references(values), references(inputs)
        for slot in plan._overwritten:
            # A tensor holds each value once, and a value each buffer.
            if max(value_counts[slot], buffer_counts[slot]) > ALONE + 1:
                inputs[slot] = inputs[slot].copy()
        outputs = plan._allocate(inputs)
        changes: list[tuple[object, str, object]] = []
        written = [(handles[slot], root) for slot, root, _ in recording.writes]
        for handle, root in written + recording.escaped:
            changes.append(
                (handle, "_value", _owned(self._value(root, outputs, histories), handle))
            )
        for slot, gradient in recording.gradients_set:
            new = (
                None if gradient is None else Tensor._of(self._value(gradient, outputs, histories))
            )
            changes.append((handles[slot], "_grad", new))
        returned = self._returned(outputs, histories)
        plan._run(recording.graph, inputs, outputs, numbers, changes)
        for slot, _, expires in recording.writes:
            if expires:
                expire(values[slot])
        return returned

    def _value(self, root: int, outputs: list[Any], histories: Mapping[int, Value]) -> Value:
        kind, role, place = self._roots[root]
        value = Value(kind, role, outputs[place])
        if root in histories:
            value.step, value.sources = histories[root].step, histories[root].sources
            watch(value)
        elif role == DERIVED:
            value.expired = True
        return value

    def _returned(self, outputs: list[Any], histories: Mapping[int, Value]) -> Any:
        returned = self.recording.returned
        if type(returned) is Result:
            return Tensor._of(self._value(returned.root, outputs, histories))
        return trees.replace(
            returned, Result, lambda each: Tensor._of(self._value(each.root, outputs, histories))
        )


def _owned(value: Value, handle: Handle) -> Value:
    if value.role == LEAF:
        value.owner = weakref.ref(handle)
    return value
