"""Make each group a kernel that stands alone, so that equal kernels are equal nodes.

Its BUFFERs are numbered from 0, those that it writes first. A value that passes between its nests
lives in an ALLOC, and is written to its home only if something outside reads it.
"""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

from uopc.ir import Ops, UOp, sink
from uopc.ir.scopes import memory_root
from uopc.lower.costs import size
from uopc.lower.kernelize.cut import Cut, Home, Place
from uopc.lower.kernelize.fuse import Group


class ShapedKernel(NamedTuple):
    """A SINK of nests, each a SINK of shaped STOREs, to be run row by row. Or a loop program."""

    graph: UOp
    rows: int = 1
    name: str | None = None  # of a loop program


def extract(cut: Cut, group: Group, needed: Container[Home]) -> tuple[ShapedKernel, list[Place]]:
    """The kernel, and the place that each of its slots stands for."""
    first = group.nests[0].writes[0]
    if first.op is Ops.CALL:
        places = [cut.places[memory_root(argument)] for argument in first.src[1:]]
        return ShapedKernel(first.src[0], name=first.arg.name), places
    passed = group.reads if len(group.nests) > 1 else set()
    scratch: dict[UOp, UOp] = {}
    nests = []
    for nest in group.nests:
        known, stores = dict(scratch), []
        for write in nest.writes:
            address, value = write.src[0], write.src[1].substitute(known)
            home = cut.places[memory_root(address)].home
            if home in needed:
                stores.append(address.store(value))
            if home in passed:
                scratch[address] = UOp.alloc(len(scratch), value.dtype, size(value))
                stores.append(scratch[address].store(value))
            known[address] = value
        nests.append(sink(*stores))
    graph = sink(*nests)
    written = [memory_root(store) for nest in nests for store in nest.src]
    buffers = [node for node in dict.fromkeys(written + graph.toposort()) if node.op is Ops.BUFFER]
    local = {node: UOp.buffer(slot, node.dtype, size(node)) for slot, node in enumerate(buffers)}
    kernel = ShapedKernel(graph.substitute(local), group.rows if len(nests) > 1 else 1)
    return kernel, [cut.places[node] for node in buffers]
