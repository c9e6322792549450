"""Repeating a recording on today's tensors, without running the function or building a graph."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from uopc.ir import DType
from uopc.tensor.autograd.ignored import mark_zeros
from uopc.tensor.devices.registry import device_name
from uopc.tensor.jit import trees
from uopc.tensor.jit.histories import Histories
from uopc.tensor.jit.recycling import Recycler
from uopc.tensor.jit.tracing import Found, Recording, Result
from uopc.tensor.lazy import arrays, ownership
from uopc.tensor.lazy.handle import ASSIGNED, Handle, mark_view
from uopc.tensor.lazy.history import expire
from uopc.tensor.lazy.values import DERIVED, LEAF, LOCK, Kind, Value
from uopc.tensor.plans.cache import plan_for
from uopc.tensor.plans.realize import realize, realize_assigned
from uopc.tensor.random.counter import COUNTER, STATES


class Bound(NamedTuple):
    """Object number `place` is an array, whose elements stand in for the constants in `slots`."""

    place: int
    dtype: DType | None
    device: str
    slots: list[int]


class Replay:
    """A recording and its plan. It holds none of the function's state.

    A call gives it the objects that the check found: a tensor for each of the recording's
    variables, and then those that `Found` and `Bound` refer to.
    """

    def __init__(self, recording: Recording, bound: Sequence[Bound]) -> None:
        graph, count = recording.graph, recording.variables
        inputs = [graph.order[at] for at in graph.inputs]
        roots = [graph.order[at] for at in graph.roots]
        self.recording, self._bound = recording, bound
        device = roots[0].kind.device if roots else device_name(None)
        self._plan = plan = plan_for(graph, device, frozenset(w.slot for w in recording.writes))
        self._constants = inputs[count:]
        self._histories = histories = Histories(graph)
        expired = [x.role == DERIVED and k not in histories.sourceless for k, x in enumerate(roots)]
        self._roots = [(x.kind, x.role, expired[k], plan._places[k]) for k, x in enumerate(roots)]
        keeps_roles = all(
            inputs[slot].role == roots[root].role != DERIVED for slot, root, _ in recording.writes
        )
        simple = keeps_roles and not self._histories
        self._recycler = Recycler(recording, plan, expired) if simple else None
        self._only_reads = simple and not (recording.writes or recording.gradients_set)
        self._unwritten = recording.classes.keys() - {write.root for write in recording.writes}
        self._gradient_slots = {root: slot for slot, root in recording.gradients_set}

    def constants(self, found: list[Any]) -> list[Value]:
        constants = self._constants.copy()
        for place, dtype, device, slots in self._bound:
            data = arrays.upload(found[place], dtype, device).data
            for slot in slots:
                constants[slot] = Value(constants[slot].kind, constants[slot].role, data)
        return constants

    def run(self, found: list[Any]) -> Any:
        """Compute the results, and change the tensors as the function would."""
        recording = self.recording
        if ASSIGNED.handles:
            realize_assigned()
        handles, numbers = found[: recording.variables], recording.graph.numbers
        constants = self.constants(found) if self._bound else self._constants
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
                    if constants:
                        inputs += [constant.data for constant in constants]
                    if self._only_reads:
                        break
                    if self._recycler and (outputs := self._recycler.run(handles, inputs, numbers)):
                        return self._returned(found, outputs, {})
                    return self._update(found, constants, inputs, numbers)
            del inputs
            realize(handles)
        outputs = self._plan._allocate(inputs)
        self._plan._run(recording.graph, inputs, outputs, numbers, ())
        return self._returned(found, outputs, {})

    def _update(
        self, found: list[Any], constants: list[Value], inputs: list[Any], numbers: list[Any]
    ) -> Any:
        """Run with `LOCK` held, giving each tensor that changes a new value."""
        recording, plan = self.recording, self._plan
        values = [handle._value for handle in found[: recording.variables]]
        roots = [_new_value(kind, role, expired) for kind, role, expired, _ in self._roots]
        if self._histories:
            self._histories.attach(roots, values + constants, numbers)
        ownership.copy_shared(inputs, plan._overwritten, ownership.visible_values(values))
        outputs = plan._allocate(inputs)
        for value, place in zip(roots, plan._places):
            value.data = outputs[place]
        changes: list[tuple[object, str, object]] = []
        for slot, root, _ in recording.writes:
            if roots[root].role == LEAF:
                roots[root].owner = weakref.ref(found[slot])
            changes.append((found[slot], "_value", roots[root]))
        made = {root: recording.classes[root]._of(roots[root]) for root in self._unwritten}
        for slot, gradient in recording.gradients_set:
            changes.append((found[slot], "_grad", None if gradient is None else made[gradient]))
        plan._run(recording.graph, inputs, outputs, numbers, changes)
        for slot, _, expires in recording.writes:
            if expires:
                expire(values[slot])
        return self._returned(found, outputs, made)

    def _returned(self, found: list[Any], outputs: list[Any], made: dict[int, Handle]) -> Any:
        returned = self.recording.returned
        if type(returned) is Result:
            return self._filled(returned, found, outputs, made)
        return trees.replace(
            returned, (Result, Found), lambda leaf: self._filled(leaf, found, outputs, made)
        )

    def _filled(
        self, leaf: Result | Found, found: list[Any], outputs: list[Any], made: dict[int, Handle]
    ) -> Any:
        if isinstance(leaf, Found):
            return found[leaf.index]
        if leaf.root in self._gradient_slots:
            return found[self._gradient_slots[leaf.root]]._grad
        if (tensor := made.get(leaf.root)) is None:
            kind, role, expired, place = self._roots[leaf.root]
            value = _new_value(kind, role, expired, outputs[place])
            tensor = made[leaf.root] = self.recording.classes[leaf.root]._of(value)
        if leaf.base is not None:
            mark = mark_zeros if leaf.are_zeros else mark_view
            mark(tensor, self._filled(leaf.base, found, outputs, made))
        return tensor


def _new_value(kind: Kind, role: int, expired: bool, data: Any = None) -> Value:
    value = Value(kind, role, data)
    value.expired = expired
    return value
