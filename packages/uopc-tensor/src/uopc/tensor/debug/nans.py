"""The `check_nan` setting: refuse a run whose results would hold a NaN, and name its maker.

The plan is tried first as it is. Only if that gives a NaN is a second program built, which tests
the result of every operation. A NaN that reaches no result, such as a masked one, is never blamed.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Final

import numpy as np

from uopc.ir import Ops, UOp, dtypes, sink
from uopc.ir.abi import Buffer, Layout
from uopc.tensor.context import hooks
from uopc.tensor.debug import sites
from uopc.tensor.debug.trials import Trial
from uopc.tensor.lazy import arrays
from uopc.tensor.lazy.values import Kind
from uopc.tensor.plans.programs import program_for
from uopc.tensor.plans.runs import Run

_NAN: Final = 2  # The flag for a NaN. That for an infinity is 1.


def require_no_nan(run: Run) -> None:
    """Raise `FloatingPointError` if the run would give a NaN. Nothing is changed either way."""
    trial = Trial(run)
    trial.run()
    pairs = zip(run.recipe.outputs, trial.outputs, run.program.outputs, strict=True)
    if spoiled := [at for at, buffer, output in pairs if _holds_nan(buffer, output.layout)]:
        raise FloatingPointError(f"check_nan: {_blame(run, spoiled)}")


def _holds_nan(buffer: Buffer, layout: Layout) -> bool:
    return layout.dtype.is_float and bool(np.isnan(arrays.read(buffer, layout.dtype)).any())


def _blame(run: Run, spoiled: list[int]) -> str:
    entries, nodes = run.recipe.entries, run.recipe.nodes()
    made_by, results = sites.attribute(entries, sites.notes(run.graph.order), nodes)
    given = {node: entry for entry, node in zip(entries, nodes) if isinstance(entry, Kind)}
    roots = [nodes[at] for at in spoiled]
    order = sink(*roots).toposort(enter_calls=False)
    used = set(order)
    tested = [node for node in (*results, *given) if node in used]
    floats = [node for node in tested if node.dtype.is_float and 0 not in node.shape]
    nans, infinities = _not_finite(run, floats)
    if not (roots := [root for root in roots if root in nans]):
        if hooks.ranks.are_summed(order):  # The second program exchanges nothing.
            return "the NaN came of a sum over the ranks; another rank may name its maker"
        if run.recipe.passes:  # The second program is of the graph before them.
            return "a result holds a NaN, but only after the passes in the settings"
        return "a result holds a NaN, but only with its sums taken in this order: one overflows"

    maker, reader = _first(roots, nans, tested, order)
    if maker in given:
        holder = f"a tensor of {given[maker]}" if given[maker].device else "a number"
        site = made_by.get(reader, sites.Site("a copy"))
        return f"the NaN was already in {holder} that {site.what} reads{_place(site)}"
    message = f"{made_by[maker].what} made a NaN{_place(made_by[maker])}"
    cause, _ = _first([maker], infinities | {maker}, tested, order)
    if cause in given:
        return f"{message}; an input before it holds an infinity"
    if cause is not maker:
        message += f"; before it, {made_by[cause].what} made an infinity{_place(made_by[cause])}"
    return message


def _first(roots: list[UOp], bad: set[UOp], tested: list[UOp], order: list[UOp]) -> tuple[UOp, UOp]:
    """The first tested node that is bad of itself and on a bad path to a root, and its reader."""
    reader, clean = {root: root for root in roots}, set(tested) - bad
    for node in reversed(order):
        if node in reader:
            reader |= {source: node for source in node.src if source not in clean}
    inherits: set[UOp] = set()
    for node in order:
        if any(x in reader and (x in bad or x in inherits) for x in node.src):
            inherits.add(node)
    first = next(x for x in tested if x in reader and x in bad and x not in inherits)
    return first, reader[first]


def _not_finite(run: Run, nodes: list[UOp]) -> tuple[set[UOp], set[UOp]]:
    """Those of the nodes that hold a NaN on the run's inputs, and of the others, an infinity."""
    flags = []
    for node in nodes:
        infinite = (node.eq(math.inf) | node.eq(-math.inf)).cast(dtypes.u8)
        flags.append(node.ne(node).where(_NAN, infinite).reduce(Ops.MAX, len(node.shape)))
    options = replace(run.recipe.options, schedule=None)  # Its kernels are not the user's.
    program, _ = program_for(sink(*flags), run.device, options, frozenset())
    outputs = [run.device.allocate(1) for _ in flags]
    run.device.load(program).run(run.inputs, outputs, run.numbers)
    found = [arrays.read(output, dtypes.u8)[0] for output in outputs]
    nans = {node for node, flag in zip(nodes, found) if flag == _NAN}
    return nans, {node for node, flag in zip(nodes, found) if flag} - nans


def _place(site: sites.Site) -> str:
    if not site.file:
        return " on a line that ran before check_nan was set"
    return f" at {site.file}:{site.line}" + (f", `{site.code}`" if site.code else "")
