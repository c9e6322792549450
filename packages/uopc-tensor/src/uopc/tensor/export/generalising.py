"""Capturing a function for every size: a second trace, on placeholders whose shapes hold lengths.

The first trace, on real sizes, has shown that each call does the same, and has filled any caches.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from uopc.ir.analysis import size_conditions
from uopc.ir.sizes import Dim, unmet
from uopc.tensor.export.capture import Captured, traced
from uopc.tensor.export.lengths import FreeShapes
from uopc.tensor.jit.staleness import difference_at
from uopc.tensor.lazy.operations import symbolic
from uopc.tensor.plans.fitting import pinned
from uopc.tensor.plans.policy import with_possible_hints


def generalised(
    function: Callable[..., Any], examples: Sequence[Any], fixed: Captured, free: FreeShapes
) -> Captured:
    """The capture for arguments of the `free` shapes. `fixed` is that of the `examples`."""
    values = free.examples[-1]
    shapes = ", ".join(f"{x.dtype}{list(y)}" for x, y in zip(fixed.arguments, free.shapes))
    problem = f"export: for inputs {shapes}, the function"
    try:
        with symbolic(values) as assumed:
            captured = traced(function, examples, free.shapes)
    except (ValueError, TypeError, IndexError, RuntimeError) as error:
        raise ValueError(f"{problem} fails: {error}") from error

    kinds = [*captured.arguments, *captured.results]
    sizes = [x for kind in kinds for x in kind.shape if isinstance(x, Dim) and x.low < 0]
    conditions = list(dict.fromkeys([*assumed, *size_conditions(captured.graph), *sizes]))
    if held := pinned({x: values[repr(x)] for x in free.lengths}, conditions):
        raise ValueError(
            f"{problem} holds only when {held[0]} is {values[repr(held[0])]}, as when Python loops "
            "over an axis, calls len() or gives a size to NumPy; use x.shape and tensor "
            "operations, or fix that axis"
        )
    for example in free.examples:
        if (broken := unmet(conditions, example)) is not None:
            raise ValueError(
                f"{problem} needs {as_requirement(broken)}, which an example with {example} "
                "breaks; it may branch on a size, and then each case needs an export of its own"
            )
    if change := difference_at(captured.recording, values, fixed.recording):
        raise ValueError(
            f"{problem} does not do what it does for the example: {change}; it may ask for a "
            "size's type, and can use isinstance"
        )
    tuned = with_possible_hints({repr(x): x for x in free.lengths}, conditions, values)
    graph = captured.graph.resized(tuned)
    return captured._replace(
        graph=graph, lengths=free.lengths, conditions=conditions, example=values
    )


def as_requirement(condition: Dim) -> str:
    """That a size is not negative, as people write it."""
    constant = operator.index(condition.at({repr(x): 0 for x in condition.lengths}))
    rest = condition - constant
    return f"{-rest} <= {constant}" if repr(rest).startswith("-") else f"{rest} >= {-constant}"
