"""Running a function on placeholders, to learn what it reads, computes and changes.

Any tensor from outside that the function touches is given a stand-in, so state is found without
being declared, and a trace changes nothing. The result is a `Recording`, which holds no state.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast

from uopc.tensor.graph import Graph
from uopc.tensor.handle import TRACE, Handle
from uopc.tensor.history import expire, watch
from uopc.tensor.jitting import trees
from uopc.tensor.modes import scoped
from uopc.tensor.randomness import STATES
from uopc.tensor.values import CONSTANT, DERIVED, KEY, LEAF, LOCK, Value

_Handle = TypeVar("_Handle", bound=Handle)


@dataclass(frozen=True)
class Result:
    """Stands for root number `root` in what a function returned."""

    root: int


class Write(NamedTuple):
    """Input `slot` takes root number `root`. If `expires`, it is a parameter that was assigned."""

    slot: int
    root: int
    expires: bool


@dataclass(kw_only=True)
class Recording:
    """What a function did.

    The graph's inputs are its tensor arguments, the `captured` tensors, the gradients that it read
    (each in `gradients_read` as its parameter's slot and whether there was one), and constants.
    """

    graph: Graph
    variables: int  # the inputs that are not constants
    captured: list[weakref.ref[Handle]]
    alive: list[Handle]  # the same tensors, until the first run: the function may have dropped some
    gradients_read: list[tuple[int, bool]]
    writes: list[Write]
    gradients_set: list[tuple[int, int | None]]  # a slot, and the root of its gradient
    returned: Any
    escaped: list[tuple[Handle, int]]  # tensors made in the trace that outlive it, and their roots
    draws: list[tuple[int, int]]  # the slot of each key, and how far it is from the first
    drawn: int
    final_seed: int | None


class _Cell:
    """A tensor from outside, and its stand-in."""

    def __init__(self, real: Handle) -> None:
        self.real = real
        self.entry = Value(real._value.kind, real._value.role)
        self.shadow = type(real)._of(self.entry)
        self.gradient: _Cell | None = None
        self.gradient_known = self.gradient_read = False


class _Trace:
    def __init__(self) -> None:
        self.kept: list[Value] = []
        self.born: dict[int, weakref.ref[Handle]] = {}
        self.cells: dict[int, _Cell] = {}  # by the id of the stand-in
        self.captured: dict[int, _Cell] = {}  # by the id of the real tensor
        self.gradient_readers: list[_Cell] = []
        self.keys: list[Value] = []
        self.state: int | None = None

    def adopt(self, handle: Handle) -> None:
        self.born[id(handle)] = weakref.ref(handle)

    def cell(self, real: Handle) -> _Cell:
        cell = _Cell(real)
        self.cells[id(cell.shadow)] = cell
        return cell

    def local(self, handle: _Handle) -> _Handle:
        if (known := self.born.get(id(handle))) is not None and known() is handle:
            return handle
        if id(handle) not in self.captured:
            self.captured[id(handle)] = self.cell(handle)
        return cast(_Handle, self.captured[id(handle)].shadow)

    def load_gradient(self, handle: Handle, *, needed: bool) -> None:
        cell = self.cells.get(id(handle))
        if cell is None or cell.gradient_known:
            return
        cell.gradient_known, cell.gradient_read = True, needed
        if needed:
            self.gradient_readers.append(cell)
            if cell.real._grad is not None:
                cell.gradient = self.cell(cell.real._grad)
                handle._grad = cell.gradient.shadow

    def draw(self) -> Value:
        if self.state is None:
            self.keys.append(Value(KEY, CONSTANT, len(self.keys)))
            return self.keys[-1]
        key, self.state = self.state, (self.state + 1) % STATES
        return Value(KEY, CONSTANT, key)

    def seed(self, state: int) -> None:
        self.state = state


def record(
    function: Callable[..., Any],
    call: tuple[tuple[Any, ...], dict[str, Any]],
    arguments: list[Handle],
    *,
    collect: bool,
) -> Recording:
    """Trace a call whose tensors are `arguments`. If `collect`, garbage does not count as kept."""
    trace = _Trace()
    roots: dict[Value, int] = {}

    def root(value: Value) -> int:
        return roots.setdefault(value, len(roots))

    def result(handle: Handle) -> Result:
        value = trace.local(handle)._value
        return Result(root(value.alias(DERIVED) if value.role == LEAF else value))

    with scoped(TRACE, trace):
        cells = [trace.cell(argument) for argument in arguments]
        returned = trees.replace(_call(function, call, cells), Handle, result)
    for value in trace.kept:
        if value.data is None and value.step is not None:
            root(value)
    captured = [cell.real for cell in trace.captured.values()]
    cells += trace.captured.values()
    cells += [cell.gradient for cell in trace.gradient_readers if cell.gradient]
    slots = {id(cell): slot for slot, cell in enumerate(cells)}
    read = [(slots[id(cell)], cell.gradient is not None) for cell in trace.gradient_readers]
    entries = [cell.entry for cell in cells]
    writes, gradients_set = _effects(cells, root)

    # Whatever tensor of the trace is still alive without the cells has been stored somewhere.
    for holder in (cells, trace.cells, trace.captured, trace.gradient_readers):
        holder.clear()
    if collect and _survivors(trace):
        gc.collect()
    escaped = [(handle, root(handle._value)) for handle in _survivors(trace)]

    graph = _graph(entries, list(roots))
    numbers = [value for value in graph.order if not value.kind.device]
    keys = set(trace.keys)
    return Recording(
        graph=graph,
        variables=len(entries),
        captured=[weakref.ref(handle) for handle in captured],
        alive=captured,
        gradients_read=read,
        writes=writes,
        gradients_set=gradients_set,
        returned=returned,
        escaped=escaped,
        draws=[(slot, value.data) for slot, value in enumerate(numbers) if value in keys],
        drawn=len(keys),
        final_seed=trace.state,
    )


def _call(
    function: Callable[..., Any],
    call: tuple[tuple[Any, ...], dict[str, Any]],
    cells: list[_Cell],
) -> Any:
    shadows = {id(cell.real): cell.shadow for cell in cells}
    args, kwargs = trees.replace(call, Handle, lambda handle: shadows.get(id(handle), handle))
    everything = {id(shadow) for shadow in shadows.values()}
    before = trees.signature((args, kwargs), {}, everything)
    returned = function(*args, **kwargs)
    if trees.signature((args, kwargs), {}, everything) != before:
        raise RuntimeError(
            "jit: the function changed a list or a dictionary among its arguments, which a replay "
            "could not repeat; return the new contents, or assign() to the tensors in it"
        )
    return returned


def _effects(
    cells: list[_Cell], root: Callable[[Value], int]
) -> tuple[list[Write], list[tuple[int, int | None]]]:
    writes, gradients = [], []
    for slot, cell in enumerate(cells):
        if cell.shadow._value is not cell.entry:
            writes.append(Write(slot, root(cell.shadow._value), cell.entry.expired))
        gradient = cell.shadow._grad
        as_found = cell.gradient_read and gradient is (
            cell.gradient.shadow if cell.gradient else None
        )
        if cell.gradient_known and not as_found:
            gradients.append((slot, None if gradient is None else root(gradient._value)))
    return writes, gradients


def _survivors(trace: _Trace) -> list[Handle]:
    return [handle for reference in trace.born.values() if (handle := reference()) is not None]


def _graph(entries: list[Value], roots: list[Value]) -> Graph:
    graph = Graph()
    with LOCK:
        graph.add(entries)
        graph.roots.clear()
        graph.add(roots)
        if any(graph.order[at].data is None for at in graph.inputs[len(entries) :]):
            raise RuntimeError("jit: the function reads a tensor of a trace that did not finish")
        # Afterwards, gradients can reach only the parameters as they were when the call began.
        for value in graph.order[len(entries) :]:
            if value.role == LEAF:
                expire(value)
        for value in roots:
            if value.role == DERIVED:
                watch(value)
    return graph
