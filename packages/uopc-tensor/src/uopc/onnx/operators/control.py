"""Branches and loops, which run in Python while the expression is built.

So a loop is unrolled, and a condition that depends on an input's elements is computed on the spot.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from uopc.onnx.limits import NODES, PASSES
from uopc.onnx.operators.shapes import counted
from uopc.onnx.registry import Body, operator
from uopc.onnx.values import Constant, Value, as_tensor, only_element, realize
from uopc.tensor import Tensor, dtypes


@operator("If", outputs=None)
def _if(condition: int, *, then_branch: Body, else_branch: Body) -> list[Value]:
    return then_branch() if condition else else_branch()


def _columns(rows: Sequence[Sequence[Value]], count: int) -> list[list[Tensor]]:
    """For each collected output, its value in every pass."""
    if not rows and count > 0:
        raise NotImplementedError("not supported: collecting the outputs of no passes")
    return [list(map(as_tensor, column)) for column in zip(*rows)]


def _holds(condition: Value, state: Sequence[Value]) -> bool:
    """The state is computed along with a condition, or each pass would repeat all before it."""
    if isinstance(condition, Tensor):
        realize([condition, *state])
    return bool(only_element(condition))


@operator("Loop", outputs=None)
def _loop(
    limit: int | None = None,
    condition: Value | None = None,
    *initial: Value,
    body: Body,
    outputs: int,
) -> list[Value]:
    if limit is None and condition is None:
        raise ValueError("it has neither a count nor a condition, so it would never end")
    going = Constant.of(True, dtypes.bool) if condition is None else condition
    state, rows = list(initial), []
    for count in itertools.count() if limit is None else range(limit):
        if condition is not None and not _holds(going, state):
            break
        if count == 1 and (condition is None or body.is_endless):
            body.expect(math.inf if limit is None else limit - 1)
        PASSES.spend(1)
        going, *results = body(Constant.of(count, dtypes.i64), going, *state)
        state = results[: len(initial)]
        rows.append(results[len(initial) :])
    return [*state, *map(Tensor.stack, _columns(rows, outputs - len(initial)))]


@operator("Scan", outputs=None)
def _scan(
    *inputs: Value,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: list[int] | None = None,
    scan_input_directions: list[int] | None = None,
    scan_output_axes: list[int] | None = None,
    scan_output_directions: list[int] | None = None,
    outputs: int,
) -> list[Value]:
    def each(given: list[int] | None, count: int) -> Sequence[int]:
        return counted("the axes and directions", given or [0] * count, count)

    if not 0 <= (carried := len(inputs) - num_scan_inputs) < len(inputs):
        raise ValueError(f"it cannot scan {num_scan_inputs} of its {len(inputs)} inputs")
    ways = (each(given, num_scan_inputs) for given in (scan_input_axes, scan_input_directions))
    scanned = list(zip(map(as_tensor, inputs[carried:]), *ways))
    if len(lengths := {x.size(axis) for x, axis, _ in scanned}) != 1:
        raise ValueError(f"the scanned inputs have the lengths {sorted(lengths)}")
    body.expect(passes := lengths.pop())
    PASSES.spend(passes)
    NODES.spend(passes * num_scan_inputs)
    slices = [x.unbind(axis)[:: -1 if backwards else 1] for x, axis, backwards in scanned]
    state = list(inputs[:carried])
    rows = []
    for step in zip(*slices):
        results = body(*state, *step)
        state = results[:carried]
        rows.append(results[carried:])
    columns = _columns(rows, outputs - carried)
    ways = (each(given, len(columns)) for given in (scan_output_axes, scan_output_directions))
    return state + [
        Tensor.stack(column[:: -1 if backwards else 1], axis)
        for column, axis, backwards in zip(columns, *ways)
    ]
