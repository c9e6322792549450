"""Ending a trace that will not be replayed, as if the function had run on the real tensors.

The placeholders in its expressions give way to the real values. So whatever the function returned
or stored stays the very object that it was, and is computed by the plan that a plain call would
use.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable

from uopc.tensor.jit.tracing import Cell, Trace
from uopc.tensor.lazy.graph import Graph
from uopc.tensor.lazy.handle import Handle
from uopc.tensor.lazy.history import expire
from uopc.tensor.lazy.values import ASSIGN, LEAF, LOCK, Value
from uopc.tensor.plans.realize import realize, realize_assigned
from uopc.tensor.random.counter import COUNTER, STATES


def abandon(trace: Trace) -> None:
    """The function has raised. No tensor changes, but those that it stored get their values."""
    _connect(trace)
    with LOCK:
        for cell in trace.cells.values():
            if cell.is_written and cell.shadow._value.role == LEAF:
                expire(cell.shadow._value)


def finish(trace: Trace) -> None:
    """Compute what the function made, and change the tensors as it did: all of them, or none."""
    cells, wanted = list(trace.cells.values()), list[Handle]()
    try:
        realize_assigned()
        realize([cell.real for cell in cells])  # Their own expressions would change the plan.
    except BaseException:
        abandon(trace)
        raise
    graded = [cell for cell in cells if cell.sets_gradient]
    earlier: list[tuple[Handle, Callable[[], Value | None]]] = []
    try:
        with LOCK:  # No other thread's step may come between reading the tensors and writing them.
            wanted += _connect(trace)
            wanted += [Handle._of(value.alias()) for value in trace.kept if value.step is not None]
            for cell in graded:
                cell.real._grad = cell.shadow._grad
            for cell in cells:
                if cell.is_written:
                    _write(cell, earlier)
        realize(wanted := wanted + [handle for handle, _ in earlier])
    except BaseException:
        values = [handle._value for handle in wanted] + [cell.shadow._value for cell in cells]
        if any(value.data is None and value.step is not None for value in values):
            for cell in graded:
                cell.real._grad = None
            for handle, old in earlier:
                handle._value = old() or handle._value
                handle._value.expired &= handle._value.role != LEAF
        raise


def _write(cell: Cell, earlier: list[tuple[Handle, Callable[[], Value | None]]]) -> None:
    old, new = cell.real._value, cell.shadow._value
    # A lazy assignment holds the old value itself. Held here too, it could not be overwritten.
    is_held = new.step is ASSIGN and new.data is None
    earlier.append((cell.real, weakref.ref(old) if is_held else lambda: old))
    if cell.entry.expired:
        expire(old)
    if new.role == LEAF:
        new.owner = weakref.ref(cell.real)
    cell.real._value = new


def _connect(trace: Trace) -> list[Handle]:
    """Put the real values and random keys into the trace's expressions. Returns its new tensors."""
    survivors, cells = trace.survivors(), trace.cells.values()
    real = {cell.entry: cell.real._value for cell in cells}
    graph = Graph()
    with LOCK:
        graph.add(trace.kept + [each._value for each in survivors])
        graph.add([cell.shadow._value for cell in cells])
        for value in graph.order:
            if value.data is None:
                value.sources = tuple([real.get(source, source) for source in value.sources])
                value.dependents = None
        first = COUNTER.take(len(trace.keys))
        first = first if trace.first_key is None else trace.first_key
        for key in trace.keys:
            key.data = (first + key.data) % STATES
        if trace.state is not None:
            COUNTER.state = trace.state
    return survivors
