"""Repeating a recording on today's tensors, without running the function or building a graph."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable
from typing import Any, Final

from uopc.ir import Ops, UOp, sink
from uopc.tensor import arrays, trees
from uopc.tensor.devices import device_name
from uopc.tensor.graph import Graph, build
from uopc.tensor.handle import Handle
from uopc.tensor.history import expire, watch
from uopc.tensor.plans import plan_for
from uopc.tensor.randomness import COUNTER, STATES
from uopc.tensor.realize import ALONE, realize, references
from uopc.tensor.tensor import Tensor
from uopc.tensor.tracing import Recording, Result
from uopc.tensor.values import CONSTANT, DERIVED, KEY, LEAF, LOCK, Value, operation_of, pick

_TYPE: Final = operator.attrgetter("kind", "role")
_VALUE: Final = operator.attrgetter("_value")
_DATA: Final = operator.attrgetter("data")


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
        self._types = list(map(_TYPE, inputs[:count]))
        self._constants = inputs[count:]
        self._constant_data = list(map(_DATA, self._constants))
        self._roots = [(root.kind, root.role, place) for root, place in zip(roots, plan._places)]
        self._history = _History(graph) if any(map(_has_history, roots)) else None
        # A result that lands where its tensor's old elements were needs no new value at all.
        reuses = [slot for _, slot in plan._outputs]
        places = plan._places
        self._moved = [
            write
            for write in recording.writes
            if reuses[places[write.root] : places[write.root] + 1] != [write.slot]
            or not inputs[write.slot].role == roots[write.root].role != DERIVED
        ]
        self._overwritten: Callable[[list[int]], Any] | None = None
        if plan._overwritten:
            self._overwritten = operator.itemgetter(*plan._overwritten)
            self._unshared = self._overwritten([ALONE + 1] * count)

    def bind(self, arguments: list[Handle]) -> list[Handle] | None:
        """The tensors that the function would touch now, if they are like the recorded ones."""
        handles: list[Any] = arguments + [reference() for reference in self.recording.captured]
        try:
            for slot, present in self.recording.gradients_read:
                if (handles[slot]._grad is not None) is not present:
                    return None
                if present:
                    handles.append(handles[slot]._grad)
            if list(map(_TYPE, map(_VALUE, handles))) != self._types:
                return None
        except AttributeError:  # A captured tensor has died, so the function reads another.
            return None
        return handles if self._captured_ids.isdisjoint(map(id, arguments)) else None

    def run(self, handles: list[Handle]) -> Any:
        """Compute the results, and change the tensors as the function would."""
        recording, plan = self.recording, self._plan
        numbers = recording.graph.numbers
        if recording.drawn:
            numbers, first = numbers.copy(), COUNTER.take(recording.drawn)
            for slot, offset in recording.draws:
                numbers[slot] = (first + offset) % STATES
        if recording.final_seed is not None:
            COUNTER.state = recording.final_seed
        while True:
            with LOCK:
                values = list(map(_VALUE, handles))
                inputs = list(map(_DATA, values))
                if None not in inputs:
                    inputs += self._constant_data
                    outputs, changes, returned = self._prepare(handles, values, inputs, numbers)
                    if changes or self._overwritten:
                        plan._run(inputs, outputs, numbers, changes)
                        for old in self._assigned(values, handles) if changes else ():
                            expire(old)
                        return returned
                    break
            del values, inputs
            realize(handles)
        plan._run(inputs, outputs, numbers, ())
        return returned

    def _assigned(self, values: list[Value], handles: list[Handle]) -> list[Value]:
        return [
            values[slot]
            for slot, _, expires in self.recording.writes
            if expires and handles[slot]._value is not values[slot]
        ]

    def _prepare(
        self, handles: list[Handle], values: list[Value], inputs: list[Any], numbers: list[Any]
    ) -> tuple[list[Any], list[tuple[object, str, object]], Any]:
        """The buffers to run with, the changes to make if that succeeds, and what to return."""
        recording, history, roots = self.recording, self._history, self._roots
        whole = history and history.value(values + self._constants, numbers)
        writes = self._moved
        if (overwritten := self._overwritten) is not None:
            counts = references(values), references(inputs)
            if not overwritten(counts[0]) == overwritten(counts[1]) == self._unshared:
                writes = recording.writes
                for slot in self._plan._overwritten:
                    if max(counts[0][slot], counts[1][slot]) > ALONE + 1:
                        inputs[slot] = inputs[slot].copy()
        outputs = self._plan._allocate(inputs)

        def value_of(root: int) -> Value:
            kind, role, place = roots[root]
            value = Value(kind, role, outputs[place])
            if role == DERIVED:
                if history and whole and root in history.picks:
                    value.step, value.sources = pick(history.picks[root]), (whole,)
                    watch(value)
                else:
                    value.expired = True
                if value.expired:
                    value.step, value.sources = None, ()
            return value

        changes: list[tuple[object, str, object]] = []
        for slot, root, _ in writes:
            changes.append((handles[slot], "_value", _owned(value_of(root), handles[slot])))
        for slot, gradient in recording.gradients_set:
            new = None if gradient is None else Tensor._of(value_of(gradient))
            changes.append((handles[slot], "_grad", new))
        for handle, root in recording.escaped:
            changes.append((handle, "_value", _owned(value_of(root), handle)))
        returned = trees.replace(recording.returned, Result, lambda x: Tensor._of(value_of(x.root)))
        return outputs, changes, returned


def _owned(value: Value, handle: Handle) -> Value:
    if value.role == LEAF:
        value.owner = weakref.ref(handle)
    return value


def _has_history(value: Value) -> bool:
    return value.role == DERIVED and not value.expired


class _History:
    """The results that can still be differentiated, as one operation on inputs and numbers."""

    def __init__(self, graph: Graph) -> None:
        order = graph.order
        self._leaves = [order[at] for at in graph.inputs]
        self._leaves += [value for value in order if not value.kind.device]
        params = [UOp.param(k, v.kind.dtype, v.kind.shape) for k, v in enumerate(self._leaves)]
        detached = {at for at, value in enumerate(order) if value.role != DERIVED}
        count = len(graph.inputs)
        nodes = build(tuple(graph.entries), params[:count], params[count:], detached)
        roots = [root for root, at in enumerate(graph.roots) if _has_history(order[at])]
        self.picks = {root: index for index, root in enumerate(roots)}
        body = sink(*[nodes[graph.roots[root]] for root in roots])
        read = [node for node in body.toposort(enter_calls=False) if node.op is Ops.PARAM]
        self._read = [param.arg.slot for param in read]
        renamed = {old: UOp.param(new, old.dtype, old.shape) for new, old in enumerate(read)}
        device = order[graph.roots[roots[0]]].kind.device
        self._operation = operation_of("jit", body.substitute(renamed), device)

    def value(self, inputs: list[Value], numbers: list[Any]) -> Value:
        recorded = zip(self._leaves[len(inputs) :], numbers, strict=True)
        operands = inputs + [Value(KEY, CONSTANT, n) if v.kind is KEY else v for v, n in recorded]
        sources = tuple([operands[slot] for slot in self._read])
        return Value(self._operation.kind, DERIVED, None, self._operation, sources)


def difference(old: Recording, new: Recording) -> str | None:
    """How two recordings of one call differ, if they do."""
    before, after = old.graph, new.graph
    if [id(reference()) for reference in old.captured] != [id(each()) for each in new.captured]:
        return "it uses other tensors"
    effects = operator.attrgetter("writes", "gradients_set", "drawn", "final_seed")
    if (before.entries, before.roots, effects(old)) != (after.entries, after.roots, effects(new)):
        return "it does other operations"
    for first, second in zip(before.numbers, after.numbers, strict=True):
        if [first] != [second]:
            return f"the number {first} became {second}"
    for at in before.inputs[old.variables :]:
        if arrays.fetch(before.order[at]).tobytes() != arrays.fetch(after.order[at]).tobytes():
            return f"the data of a {before.order[at].kind} tensor changed"
    if new.escaped:
        return "it keeps a tensor"
    if trees.signature(old.returned, []) != trees.signature(new.returned, []):
        return "it returns something else"
    return None
