"""Computing values: choose what else to compute with them, find the plan, and run it.

A plan may write an assigned tensor's new elements over its old ones. If anything else can still
reach the old ones, the plan gets a copy to overwrite, so it is the same plan either way.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Final

from uopc.ir.abi import CHECK_ERRORS
from uopc.tensor.lazy import ownership
from uopc.tensor.lazy.graph import Graph
from uopc.tensor.lazy.handle import ASSIGNED, Handle, assign, undo_assign
from uopc.tensor.lazy.history import watch
from uopc.tensor.lazy.pending import PENDING, settle
from uopc.tensor.lazy.values import ASSIGN, DERIVED, LOCK, Same, Value
from uopc.tensor.lazy.weights import weight_slots
from uopc.tensor.plans.cache import plan_for
from uopc.tensor.plans.plan import commit
from uopc.tensor.plans.runs import Slots

_FAILED_CHECKS: Final[tuple[type[Exception], ...]] = (*CHECK_ERRORS.values(), FloatingPointError)


def realize(handles: Iterable[Handle], updates: Sequence[tuple[Handle, Value]] = ()) -> None:
    """Compute these tensors, and those that this thread has assigned lazily.

    `updates` are lazy values to assign and compute too. On any failure, none of them is assigned.
    If a check fails, the assignments that cannot be computed are taken back, and so are the side
    effects of the results that failed.
    """
    handles = [handle for handle in handles if handle._value.data is None]
    handles += [handle for handle, _ in updates]
    if not handles:
        return
    if PENDING:
        settle(*[handle._value for handle in handles], *[value for _, value in updates])
    handles += _assigned()
    ASSIGNED.handles.clear()
    try:
        for handle, value in updates:
            assign(handle, value, urgent=False)
        _compute([handle._value for handle in handles])
    except BaseException as error:
        for handle, value in updates:
            if handle._value.sources[:1] == (value,):
                undo_assign(handle)
        if type(error) in _FAILED_CHECKS:
            wanted = [handle._value for handle in handles] + [value for _, value in updates]
            _undo_failing(handles, _results_behind(wanted))
        raise


def realize_assigned() -> None:
    """Compute the tensors that this thread has assigned lazily."""
    realize(_assigned())
    ASSIGNED.handles.clear()


def realize_parameters(leaves: Iterable[Handle], loss: Value) -> None:
    """Compute these, but not the side effects of `loss`, which may yet fail."""
    if not (waiting := [leaf for leaf in leaves if leaf._value.data is None]):
        return
    assigned, behind, spared = _assigned(), _results_behind([loss]), []
    ASSIGNED.handles.clear()
    for handle in assigned:
        value = handle._value
        while _is_side_effect(value, behind):
            value = value.sources[1]
        if value is not handle._value:
            spared.append(weakref.ref(handle))
        waiting.append(handle if value is handle._value else Handle._of(value.alias()))
    try:
        realize(waiting)
    finally:
        ASSIGNED.handles += spared


def _results_behind(values: Iterable[Value]) -> set[Value]:
    """These and the lazy results that they come from, back to the tensors that were assigned."""
    found, stack = set(), list(values)
    with LOCK:
        while stack:
            if (value := stack.pop()) not in found:
                found.add(value)
                if value.data is None and value.step is not ASSIGN:
                    stack += value.sources
    return found


def _is_side_effect(value: Value, results: set[Value]) -> bool:
    return value.data is None and value.cause is not None and value.cause() in results


def _undo_failing(handles: list[Handle], failed: set[Value]) -> None:
    # Side effects come last, since what failed may be another assignment.
    for handle in sorted(handles, key=lambda handle: handle._value.cause is not None):
        while (value := handle._value).step is ASSIGN and value.data is None:
            if not _is_side_effect(value, failed):
                if not _fails(value):
                    break
                failed |= _results_behind(value.sources[:1])
            undo_assign(handle)


def _assigned() -> list[Handle]:
    alive = [handle for reference in ASSIGNED.handles if (handle := reference()) is not None]
    return [handle for handle in alive if handle._value.step is ASSIGN]


def _fails(value: Value) -> bool:
    try:
        _compute([value.alias()], alone=True)
    except _FAILED_CHECKS:
        return True
    return False


def _compute(values: list[Value], *, alone: bool = False) -> None:
    """Give the values data, after any parameters that they read have been initialized."""
    stack = [values]
    while stack:
        wanted = [value for value in dict.fromkeys(stack[-1]) if value.data is None]
        if not wanted:
            stack.pop()
            continue
        device = wanted[0].kind.device
        graph = _gather([value for value in wanted if value.kind.device == device], alone)
        if missing := _missing_inputs(graph):
            stack.append(missing)
        else:
            _run(graph, device)
        del graph, missing  # They would count as references.


def _gather(wanted: list[Value], alone: bool) -> Graph:
    graph, seen = Graph(), set(wanted)
    with LOCK:
        while wanted:
            graph.add(wanted, stop_at_parameters=True)
            wanted = []
            companions, graph.companions = graph.companions, []
            for reference in () if alone else companions:
                found = reference()
                value = found._value if isinstance(found, Handle) else found
                if value is not None and value.data is None and value not in seen:
                    seen.add(value)
                    wanted.append(value)
    return graph


def _missing_inputs(graph: Graph) -> list[Value]:
    missing = [value for at in graph.inputs if (value := graph.order[at]).data is None]
    if any(value.step is None for value in missing):
        raise RuntimeError(
            "this tensor has no value, since it was made in a jit trace that did not finish, or "
            "was given to another thread during one; start threads outside the jitted function"
        )
    return missing


def _run(graph: Graph, device: str) -> None:
    replaced = _replaced_inputs(graph)
    plan = plan_for(graph, device, Slots(replaced, weight_slots(graph, replaced)))
    with LOCK:
        order, results = graph.order, _results(graph, plan._places)
        if plan._setups:
            plan._setups.prepare([order[at] for at in graph.inputs])
        inputs = [order[at].data for at in graph.inputs]
        for at in results:
            if order[at].role == DERIVED:
                watch(order[at])
        if plan._overwritten:
            finished = [at for at in results if not _keeps_history(order[at])]
            visible = ownership.visible_inputs(graph, finished)
            ownership.copy_shared(inputs, plan._overwritten, visible)
        outputs = plan._allocate(inputs)
        changes: list[tuple[object, str, Any]] = []
        for at, place in results.items():
            changes.append((value := order[at], "data", outputs[place]))
            if not _keeps_history(value):
                changes += (value, "step", None), (value, "sources", ())
        if plan._overwritten:
            plan._run(graph, inputs, outputs, graph.numbers, changes)
            return
    plan._run(graph, inputs, outputs, graph.numbers, ())
    with LOCK:
        commit(changes)


def _results(graph: Graph, places: Sequence[int]) -> dict[int, int]:
    """The position of each value that gets data, with the place of its buffer.

    These are the roots and the values that they are aliases of, as `y` is after `x.assign(y)`.
    """
    results, entries = {}, graph.entries
    for at, place in zip(graph.roots, places, strict=True):
        while type(entry := entries[at]) is tuple:
            results[at] = place
            if type(entry[0]) is not Same:
                break
            at = entry[1]
    return results


def _keeps_history(value: Value) -> bool:
    return value.role == DERIVED and not value.expired


def _replaced_inputs(graph: Graph) -> frozenset[int]:
    """The slots of the inputs that are what the assigned roots held before."""
    replaced = set()
    for at in graph.roots:
        while type(entry := graph.entries[at]) is tuple and entry[0] is ASSIGN:
            replaced.add(at := entry[2])
    if not replaced:
        return frozenset()
    return frozenset([slot for slot, at in enumerate(graph.inputs) if at in replaced])
