"""Repeating a recording on today's tensors, without running the function or building a graph."""

from __future__ import annotations

import operator
import weakref
from typing import Any

from uopc.ir import Ops, UOp, sink
from uopc.tensor import arrays, trees
from uopc.tensor.devices import device_name
from uopc.tensor.graph import Graph, build
from uopc.tensor.handle import Handle
from uopc.tensor.history import expire, watch
from uopc.tensor.plans import Plan, plan_for
from uopc.tensor.randomness import COUNTER, STATES
from uopc.tensor.realize import ALONE, realize, references
from uopc.tensor.tensor import Tensor
from uopc.tensor.tracing import Recording, Result
from uopc.tensor.values import CONSTANT, DERIVED, KEY, LEAF, LOCK, Kind, Value, operation_of, pick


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
        self._history = _History(graph) if any(map(_has_history, roots)) else None
        keeps_roles = all(
            inputs[slot].role == roots[root].role != DERIVED for slot, root, _ in recording.writes
        )
        simple = keeps_roles and not recording.escaped and self._history is None
        self._recycler = _Recycler(recording, plan, self._roots) if simple else None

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
        self._plan._run(inputs, outputs, numbers, ())
        return self._returned(outputs, None)

    def _update(self, handles: list[Handle], inputs: list[Any], numbers: list[Any]) -> Any:
        """Run with `LOCK` held, giving each tensor that changes a new value if it needs one."""
        recording, plan = self.recording, self._plan
        if self._recycler and (outputs := self._recycler.run(handles, inputs, numbers)):
            return self._returned(outputs, None)
        values = [handle._value for handle in handles]
        whole = self._history.value(values + self._constants, numbers) if self._history else None
        value_counts, buffer_counts = references(values), references(inputs)
        for slot in plan._overwritten:
            # A tensor holds each value once, and a value each buffer.
            if max(value_counts[slot], buffer_counts[slot]) > ALONE + 1:
                inputs[slot] = inputs[slot].copy()
        outputs = plan._allocate(inputs)
        changes: list[tuple[object, str, object]] = []
        written = [(handles[slot], root) for slot, root, _ in recording.writes]
        for handle, root in written + recording.escaped:
            changes.append((handle, "_value", _owned(self._value(root, outputs, whole), handle)))
        for slot, gradient in recording.gradients_set:
            new = None if gradient is None else Tensor._of(self._value(gradient, outputs, whole))
            changes.append((handles[slot], "_grad", new))
        returned = self._returned(outputs, whole)
        plan._run(inputs, outputs, numbers, changes)
        for slot, _, expires in recording.writes:
            if expires:
                expire(values[slot])
        return returned

    def _value(self, root: int, outputs: list[Any], whole: Value | None) -> Value:
        kind, role, place = self._roots[root]
        value = Value(kind, role, outputs[place])
        if role == DERIVED:
            value.expired = True
            if self._history and whole and root in self._history.picks:
                watch(whole)
                if not whole.expired:
                    value.step, value.sources = pick(self._history.picks[root]), (whole,)
                    value.expired = False
                    watch(value)
        return value

    def _returned(self, outputs: list[Any], whole: Value | None) -> Any:
        returned = self.recording.returned
        if type(returned) is Result:
            return Tensor._of(self._value(returned.root, outputs, whole))
        return trees.replace(
            returned, Result, lambda each: Tensor._of(self._value(each.root, outputs, whole))
        )


class _Recycler:
    """The quick way to change state: keep the old values and gradients, and replace their elements.

    While nothing else refers to them, nobody can tell them from new ones.
    """

    def __init__(
        self, recording: Recording, plan: Plan, roots: list[tuple[Kind, int, int]]
    ) -> None:
        self._plan = plan
        self._written = [write.slot for write in recording.writes]
        gradients = recording.gradients_set
        self._cleared = [slot for slot, root in gradients if root is None]
        self._graded = [slot for slot, root in gradients if root is not None]
        results = [roots[root] for _, root in gradients if root is not None]
        self._states = [(role, role == DERIVED) for _, role, _ in results]
        # A run's buffers are picked from a row: its inputs, the old gradients', and new ones.
        count = len(recording.graph.inputs)
        sources = {place: slot for place, (_, slot) in enumerate(plan._outputs) if slot is not None}
        sources |= {len(plan._outputs) + slot: slot for slot in range(count)}
        self._moved = [
            (position, roots[root][2])
            for position, (slot, root, _) in enumerate(recording.writes)
            if sources.get(roots[root][2]) != slot
        ]
        for position, (_, _, place) in enumerate(results):
            if sources.setdefault(place, count + position) != count + position:
                self._moved.append((len(self._written) + position, place))
        fresh = [place for place in range(len(plan._outputs)) if place not in sources]
        self._sizes = [plan._outputs[place][0] for place in fresh]
        sources |= {place: count + len(results) + k for k, place in enumerate(fresh)}
        self._sources = [sources[place] for place in range(len(sources))]
        # Each is held by its owner. A written buffer is among the inputs too.
        owned = len(self._written) + len(results)
        self._unshared = [ALONE + 1] * (owned + len(results))
        self._unshared += [ALONE + 2] * len(self._written) + [ALONE + 1] * len(results)

    def run(self, handles: list[Any], inputs: list[Any], numbers: list[Any]) -> list[Any] | None:
        """Run, and return the buffers, or do nothing if some old value can still be seen."""
        gradients = [handles[slot]._grad for slot in self._graded]
        try:
            values = [gradient._value for gradient in gradients]
        except AttributeError:
            return None
        if [(value.role, value.expired) for value in values] != self._states:
            return None
        things = [handles[slot]._value for slot in self._written] + values
        things += gradients + [value.data for value in things]
        del gradients, values
        if references(things) != self._unshared:
            return None
        allocate = self._plan._device.allocate
        row = inputs + things[len(things) - len(self._graded) :]
        row += [allocate(nbytes) for nbytes in self._sizes]
        outputs = [row[source] for source in self._sources]
        changes: list[tuple[object, str, object]] = []
        for position, place in self._moved:
            changes.append((things[position], "data", outputs[place]))
        for slot in self._cleared:
            changes.append((handles[slot], "_grad", None))
        try:
            self._plan._run(inputs, outputs, numbers, changes)
        except BaseException:
            # They may be half written. The plain function would have dropped them by now too.
            for slot in self._graded:
                handles[slot]._grad = None
            raise
        return outputs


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
