"""Merge loops that every index walks together, so that a kernel has few loops and long ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from uopc.ir import Ops, UOp, sink
from uopc.ir.analysis import CLOSERS, Linear
from uopc.lower.loops.indices import INDEX, counter, index_const, is_sum, length_of
from uopc.lower.loops.nests import LoopNest, RowKernel
from uopc.lower.loops.rebind import rebind
from uopc.lower.passes import Sources


def merge_loops(kernel: RowKernel) -> RowKernel:
    """Merge each two neighbouring loops that every index walks as one, unless `opts` name them."""
    whole = sink(*[nest.body for nest in kernel.nests])
    nodes = whole.toposort()
    pending = [
        source
        for node in nodes
        if not is_sum(node) and node.op is not Ops.AFTER
        for source in (node.src[:1] if node.op in CLOSERS else node.src)
        if source.dtype is INDEX and source.addrspace is None
    ]
    forms = []
    for expression in pending:
        forms.append(Linear.of(expression).terms)
        pending += [source for term in forms[-1] if is_sum(term) for source in term.src]
    replacements: dict[UOp, UOp] = {}

    def merged(loops: Sequence[UOp]) -> tuple[UOp, ...]:
        runs: list[list[UOp]] = []
        for loop in loops:
            outer = runs[-1][-1] if runs else loop
            together = all(
                form.get(outer, 0) == form.get(loop, 0) * length_of(loop) for form in forms
            )
            if runs and together and outer.arg.kind is loop.arg.kind:
                runs[-1].append(loop)
            else:
                runs.append([loop])
        for *outers, last in runs:
            if outers:
                replacements.update(dict.fromkeys(outers, index_const(0)))
                replacements[last] = counter(math.prod(map(length_of, (*outers, last))), *last.arg)
        return tuple([replacements.get(run[-1], run[-1]) for run in runs])

    rows = merged(kernel.rows)
    axes = [nest.axes if kernel.opts else merged(nest.axes) for nest in kernel.nests]
    summed = {node: merged(node.src[1:]) for node in nodes if node.op is Ops.REDUCE}
    if not replacements:
        return kernel

    def with_merged_loops(node: UOp, src: Sources) -> UOp | None:
        return node.replace(src=(src[0], *summed[node])) if node in summed else None

    new = rebind(nodes, replacements, rule=with_merged_loops)
    nests = map(LoopNest, axes, [new[nest.body] for nest in kernel.nests])
    return replace(kernel, rows=rows, nests=tuple(nests))
