"""Tracing a function into a closed graph, in which all that it keeps is a tensor.

Weights, optimizer state, gradients that carry over and the random state become inputs, and their
new values outputs. Python numbers become constants. Nothing in the calling process changes.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Final, NamedTuple

import numpy as np

from uopc.ir import DType, Ops, Shape, UOp, dtypes, sink
from uopc.ir.sizes import Dim
from uopc.tensor.export.effects import Effects, watched
from uopc.tensor.jit import trees
from uopc.tensor.jit.tracing import Recording, Result, Trace
from uopc.tensor.lazy import arrays
from uopc.tensor.lazy.graph import buffers, build, number_kinds
from uopc.tensor.lazy.handle import TRACE, Handle
from uopc.tensor.lazy.lengths import Formula
from uopc.tensor.lazy.values import LEAF, Kind, Value, kind_of
from uopc.tensor.plans.realize import realize
from uopc.tensor.random.counter import COUNTER
from uopc.tensor.weights.file_format import elements

_FLOAT_OPERATIONS: Final[dict[object, Callable[[UOp, UOp], UOp]]] = {
    operator.add: operator.add,
    operator.sub: operator.sub,
    operator.mul: operator.mul,
    operator.truediv: operator.truediv,
    operator.pow: lambda base, exponent: base.apply(Ops.POW, exponent),
}


class Captured(NamedTuple):
    """The graph's BUFFERs are the `arguments` and then the `weights`.

    Its sources are the `results`, and then the new elements of the slots in `writes`.
    Each weight has a tensor among `holders`, or None if it is a constant or the random state.
    If shapes hold `lengths`, no condition may be negative, and they were traced as in `example`.
    """

    graph: UOp
    arguments: list[Kind]
    weights: list[Value]
    holders: list[Handle | None]
    results: list[Kind]
    writes: list[int]
    recording: Recording
    lengths: Sequence[Dim] = ()
    conditions: Sequence[Dim] = ()
    example: Mapping[str, int] = MappingProxyType({})

    @property
    def changes_state(self) -> bool:
        return any(slot >= len(self.arguments) for slot in self.writes)

    @property
    def constants(self) -> list[int]:
        """The slots of the weights that no call changes, unless the function trains some."""
        weights = dict(enumerate(self.weights, len(self.arguments)))
        trains = any(weights[slot].role == LEAF for slot in self.writes if slot in weights)
        return [] if trains else [slot for slot in weights if slot not in self.writes]


def capture(function: Callable[..., Any], examples: Sequence[Any]) -> Captured:
    """Unless every call is proven to do the same, a second call must. The first may fill caches."""
    if TRACE.get() is not None:
        raise RuntimeError("export: cannot be called inside a jitted function")
    if trees.leaves(tuple(examples), np.ndarray):
        raise TypeError("export: an example argument is a NumPy array; give Tensor(array)")
    first, effects = _trace(function, examples)
    if effects.is_proven:
        return first
    try:
        second, effects = _trace(function, examples)
    except StopIteration:
        is_alike = False
    else:
        is_alike = _are_alike(first, second)
    if cause := effects.change or (not is_alike and "its second call differs"):
        raise ValueError(
            f"export: C would repeat the function's first call, but {cause}; "
            "make what varies an argument, or a tensor that it assigns to"
        )
    return first


def _are_alike(first: Captured, second: Captured) -> bool:
    if first.graph is not second.graph or first.writes != second.writes:
        return False
    return all(
        holder is other and (holder is not None or elements(old) == elements(new))
        for holder, other, old, new in zip(
            first.holders, second.holders, first.weights, second.weights
        )
    )


def traced(
    function: Callable[..., Any], examples: Sequence[Any], shapes: Sequence[Shape]
) -> Captured:
    """One trace, unwatched, in which the tensors among the examples have these shapes."""
    pending = iter(shapes)

    def placeholder(tensor: Handle) -> Handle:
        old = tensor._value
        return type(tensor)._of(
            Value(kind_of(old.kind.dtype, next(pending), old.kind.device), old.role)
        )

    given = trees.replace(tuple(examples), Handle, placeholder)
    trace = Trace(tensors := trees.leaves(given, Handle))
    returned = _numbered(trace, trace.run(function, *given))
    return _closed(trace, tensors, returned)


def _trace(function: Callable[..., Any], examples: Sequence[Any]) -> tuple[Captured, Effects]:
    # A tensor that is given twice, or that the function also finds, is an input of its own.
    given = trees.replace(tuple(examples), Handle, copy.copy)
    trace = Trace(tensors := trees.leaves(given, Handle))
    returned, effects = trace.run(watched, trace, function, given)
    returned = _numbered(trace, returned)
    return _closed(trace, tensors, returned), effects


def _numbered(trace: Trace, returned: Any) -> Any:
    """What a function returned, without the tensors, which would seem to be kept."""
    return trees.replace(returned, Handle, lambda x: Result(trace.root(x)))


def _closed(trace: Trace, tensors: list[Handle], returned: Any) -> Captured:
    gradients = {id(cell.shadow._grad) for cell in trace.cells.values()}
    if not gradients.issuperset(map(id, trace.survivors())):
        raise ValueError(
            "export: the function keeps a tensor that it made; assign() to one that exists, and "
            "return tensors only in tuples, lists and dictionaries"
        )
    recording = trace.recording(returned)
    graph, handles = recording.graph, [cell.real for cell in trace.cells.values()]
    results = [result.root for result in trees.leaves(recording.returned, Result)]
    writes = {write.slot: write.root for write in recording.writes}
    writes |= _carry_gradients(recording, handles, len(tensors))

    state = handles[len(tensors) :]
    realize(state)
    weights = [handle._value for handle in state]
    weights += [graph.order[at] for at in graph.inputs[recording.variables :]]

    counter = UOp.buffer(len(graph.inputs), dtypes.u64, 1).reshape(())
    entries = tuple(graph.entries)
    pairs = zip(graph.numbers, number_kinds(entries), strict=True)
    numbers = [_constant(number, kind.dtype) for number, kind in pairs]
    for slot, offset in recording.draws:
        numbers[slot] = counter + offset
    nodes = build(entries, buffers(entries), numbers)
    sources = [nodes[graph.roots[root]] for root in (*results, *writes.values())]
    slots = list(writes)
    if recording.drawn:
        seed = recording.final_seed
        sources.append(counter + recording.drawn if seed is None else counter.const_like(seed))
        slots.append(len(graph.inputs))
        weights.append(arrays.store(np.array([COUNTER.state], np.uint64), dtypes.u64, "cpu"))
    if not sources:
        raise ValueError("export: the function neither returns a tensor nor changes one")
    return Captured(
        sink(*sources),
        [tensor._value.kind for tensor in tensors],
        weights,
        [*state, *[None] * (len(weights) - len(state))],
        [graph.order[graph.roots[root]].kind for root in results],
        slots,
        recording,
    )


def _constant(number: Any, dtype: DType) -> UOp:
    """A Python number. One that was computed from lengths is computed again by each call."""
    if type(number) is not Formula:
        return UOp.const(number, dtype)
    sides = [_constant(side, dtypes.f64) for side in (number.left, number.right)]
    return _FLOAT_OPERATIONS[number.function](*sides).cast(dtype)


def _carry_gradients(recording: Recording, handles: list[Handle], arguments: int) -> dict[int, int]:
    """The writes to the gradients that the function both reads and sets."""
    left, writes, graph = dict(recording.gradients_set), {}, recording.graph
    slots = {id(handle): slot for slot, handle in enumerate(handles)}
    for slot, present in recording.gradients_read:
        root, earlier = left.get(slot), handles[slot]._grad
        kind = None if root is None else graph.order[graph.roots[root]].kind
        is_alike = kind is (None if earlier is None else earlier._value.kind)
        if slot >= arguments and slot in left and not is_alike:
            raise ValueError(
                "export: the function would find other gradients at its second call than at its "
                "first; call zero_grad() before backward(), or name what to differentiate by"
            )
        if present and root is not None:
            writes[slots[id(earlier)]] = root
    return writes
