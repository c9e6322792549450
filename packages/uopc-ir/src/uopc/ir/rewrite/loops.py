"""Rewriting that leaves each access to changing memory in the loops where it was.

A node runs once for each value of the RANGEs that it depends on. So when `i // 8` becomes 0, a
STORE to that index would leave the loop over i. An AFTER on its memory keeps it there.
"""

from __future__ import annotations

from typing import Final

from uopc.ir.analysis.scopes import CLOSERS, memory_root
from uopc.ir.node import UOp
from uopc.ir.ops import Ops
from uopc.ir.rewrite.engine import PatternMatcher, Trace, rewrite_with

_STORE: Final = Ops.STORE
_NO_LOOPS: Final[frozenset[UOp]] = frozenset()


def rewrite_keeping_loops(
    root: UOp, matcher: PatternMatcher, trace: Trace | None, enter_calls: bool
) -> UOp:
    """`graph_rewrite`, for rules that keep values but may drop a dependence on a RANGE."""
    done: dict[UOp, UOp] = {}

    def rewritten(node: UOp) -> UOp:
        return rewrite_with(node, matcher, done, trace, enter_calls)

    nodes = root.toposort(enter_calls=enter_calls) if isinstance(root, UOp) and root.src else []
    written = {memory_root(node) for node in nodes if node.op is _STORE}
    loops: dict[UOp, frozenset[UOp]] = {}
    for node in nodes if written else ():
        if node.op in (Ops.LOAD, Ops.STORE) and memory_root(node) in written:
            new = rewritten(node)
            wanted = set(map(rewritten, _open(node, loops)))
            lost = [loop for loop in wanted - _open(new, loops) if not _runs_once(loop)]
            if lost:
                lost.sort(key=lambda loop: (loop.arg.idx, loop._serial))
                done[node] = new.replace(src=(_within(new.src[0], lost), *new.src[1:]))
    return rewritten(root)


def _runs_once(loop: UOp) -> bool:
    """Whether being inside the loop means nothing: it has one pass, and waits for no effect."""
    return len(loop.src) == 1 and loop.src[0].op is Ops.CONST and loop.src[0].arg == 1


def _within(address: UOp, loops: list[UOp]) -> UOp:
    if address.op is Ops.INDEX:
        return address.replace(src=(address.src[0].after(*loops), *address.src[1:]))
    return address.after(*loops)


def _open(root: UOp, known: dict[UOp, frozenset[UOp]]) -> frozenset[UOp]:
    """The RANGEs that `root` depends on and does not close."""
    stack = [root]
    while root not in known:
        node = stack[-1]
        if missing := [source for source in node.src if source not in known]:
            stack += missing
            continue
        found = _NO_LOOPS.union(*[known[source] for source in stack.pop().src])
        if node.op is Ops.RANGE:
            found |= {node}
        known[node] = found.difference(node.src[1:]) if node.op in CLOSERS else found
    return known[root]
