"""The values that a graph's lengths have in one run: given by name, or found from its inputs."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence

from uopc.ir.analysis.lengths import lengths_of
from uopc.ir.errors import UOpError
from uopc.ir.node import UOp
from uopc.ir.ops import Ops
from uopc.ir.sizes import Size, lengths_in, solve

Shapes = Mapping[int, Sequence[int]]


def find_lengths(
    graph: UOp, given: Mapping[str, int], buffers: Shapes, params: Shapes
) -> dict[str, int]:
    """The lengths that are `given` or that follow from the shapes of the inputs, which go by slot.

    A BUFFER is flat, so the shape of its array counts only where all the sizes leave a length open.
    It is then taken for the shape of the BUFFER's RESHAPE, if just one has as many axes.
    """
    declared = {repr(length): length for length in lengths_of(graph)}
    for name, value in given.items():
        if (length := declared.get(name)) is None:
            known = f"its lengths are {', '.join(declared)}" if declared else "it has none"
            raise UOpError(f"the graph has no length {name!r}; {known}")
        if not isinstance(value, numbers.Integral) or not length.low <= value <= length.capacity:
            span = f"from {length.low} to {length.capacity}"
            raise UOpError(f"the length {name} must be an integer {span}, got {value!r}")
    if not declared:
        return {}
    equations: dict[str, tuple[Size, int]] = {}
    views: dict[UOp, list[UOp]] = {}
    for node in _reading_inputs(graph):
        shapes = params if node.op is Ops.PARAM else buffers
        if node.op is Ops.RESHAPE:
            views.setdefault(node.src[0], []).append(node)
        elif node.arg.slot in shapes:
            equations |= _equations(node, node, shapes[node.arg.slot])
    found = solve(equations, {name: int(value) for name, value in given.items()})
    for buffer, reshapes in views.items():
        shape = buffers.get(buffer.arg.slot, ())
        alike = [view for view in reshapes if len(view.shape) == len(shape)]
        if len(alike) == 1 and any(repr(x) not in found for x in lengths_in(alike[0].shape)):
            found = solve(equations := equations | _equations(buffer, alike[0], shape), found)
    return found


def fixed(graph: UOp, given: Mapping[str, int], buffers: Shapes, params: Shapes, who: str) -> UOp:
    """The graph at the lengths that `find_lengths` gives. Its errors start with `who`."""
    try:
        found = find_lengths(graph, given, buffers, params)
    except UOpError as error:
        raise UOpError(f"{who}: {error}") from None
    if missing := [repr(length) for length in lengths_of(graph) if repr(length) not in found]:
        example = ", ".join(f"{name!r}: ..." for name in missing)
        raise UOpError(f"{who}: no input tells {' or '.join(missing)}; pass lengths={{{example}}}")
    return graph.resized(found) if found else graph


def _reading_inputs(graph: UOp) -> list[UOp]:
    """The graph's own PARAMs and BUFFERs, and the RESHAPEs of those BUFFERs."""
    found, bodies = [], [graph]
    seen = set(bodies)
    for body in bodies:
        for node in body.toposort(enter_calls=False):
            leaf = node.src[0] if node.op is Ops.RESHAPE else node
            if leaf.op is Ops.BUFFER or (node.op is Ops.PARAM and body is graph):
                found.append(node)
            elif node.op is Ops.CALL and node.arg.result is None and node.src[0] not in seen:
                seen.add(node.src[0])
                bodies.append(node.src[0])
    return list(dict.fromkeys(found))


def _equations(leaf: UOp, view: UOp, shape: Sequence[int]) -> dict[str, tuple[Size, int]]:
    name = f"{leaf.op.name.lower()} {leaf.arg.slot}"
    if len(shape) != len(view.shape) or len(shape) == 1:
        return {f"the size of {name}": (math.prod(view.shape), math.prod(shape))}
    return {f"axis {axis} of {name}": pair for axis, pair in enumerate(zip(view.shape, shape))}
