"""Which loops each node of a loop program lies in."""

from __future__ import annotations

from typing import Final

from uopc.ir.errors import limit
from uopc.ir.node import UOp
from uopc.ir.ops import Ops

CLOSERS: Final = frozenset({Ops.END, Ops.REDUCE, Ops.STAGE})
MAX_LOOP_DEPTH: Final = 100  # C promises 127 nested blocks.
_NONE: Final[frozenset[UOp]] = frozenset()


def open_ranges(root: UOp) -> dict[UOp, frozenset[UOp]]:
    """For each node, in topological order, the RANGEs that it depends on and does not close.

    A RANGE depends on itself. A CALL's body is its own scope, and is not entered.
    """
    scopes: dict[UOp, frozenset[UOp]] = {}
    call, counter = Ops.CALL, Ops.RANGE
    for node in root.toposort(enter_calls=False):
        op, src, ranges = node.op, node.src, _NONE
        for source in src[1:] if op is call else src:
            # Most nodes lie in the same loops as one of their sources, and share its set.
            theirs = scopes[source]
            if theirs is not ranges and not theirs <= ranges:
                ranges = theirs if ranges <= theirs else ranges | theirs
                if len(ranges) > MAX_LOOP_DEPTH:  # Or the sets would take quadratic memory.
                    limit(len(ranges), MAX_LOOP_DEPTH, "nested loops")
        if op is counter:
            ranges = ranges | {node}
        elif op in CLOSERS and len(src) > 1:
            ranges = ranges.difference(src[1:])
        scopes[node] = ranges
    return scopes


def closed_ranges(node: UOp) -> list[UOp]:
    """The RANGEs that `node` closes, outermost first."""
    return sorted(node.src[1:], key=lambda loop: loop.arg.idx) if node.op in CLOSERS else []


def nest_around(nest: tuple[UOp, ...], ranges: frozenset[UOp]) -> tuple[UOp, ...]:
    """The loops that a node with these open ranges runs in, if it is used in those of `nest`."""
    while nest and nest[-1] not in ranges:
        nest = nest[:-1]
    return nest


def memory_root(address: UOp) -> UOp:
    """The BUFFER or ALLOC behind an address, a view or an AFTER."""
    while address.src:
        address = address.src[0]
    return address
