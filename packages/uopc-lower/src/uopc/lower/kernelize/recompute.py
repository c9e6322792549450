"""Recompute a huge product wherever it is summed again, so that it never has to be stored.

The scores of attention are the case in point: T x T values made from two T x d matrices. Training
sums them along rows in the forward pass, and along both rows and columns in the backward pass. Each
of these gets a copy of its own, laid out with the axes that it keeps first. Row fusion then passes
each copy through the cache, and memory stays linear in T.
"""

from __future__ import annotations

from typing import Final

from uopc.ir import Ops, UOp
from uopc.ir.ops import ELEMENTWISE, VIEWS
from uopc.lower.costs import size
from uopc.lower.kernelize.shapes import is_contraction, varies

# Storing a product is faster than recomputing it, unless it outgrows the cache and has few terms.
_MIN_BYTES: Final = 4 << 20
_MAX_TERMS: Final = 256
# How many times larger than its operands it must be. Row fusion asks half as much of it.
GROWTH: Final = 8

_Order = tuple[int, ...]  # The axes of a node that are longer than 1, in the order wanted.
_Roots = frozenset[UOp]


def recompute_products(graph: UOp, images: dict[UOp, UOp] | None = None) -> UOp:
    """The graph with a copy of each such product for every group of sums that reads it.

    `images` is filled with what each node became, if any changed.
    """
    nodes = graph.toposort(enter_calls=False)
    roots = _huge_values(nodes)
    sums = [node for node in nodes if node.op is Ops.REDUCE and node.src[0] in roots]
    if len(sums) < 2:
        return graph
    # Sums that read the same products share copies, as far as they want them in the same order.
    groups = list(dict.fromkeys(roots[node.src[0]] for node in sums))
    wanted: dict[UOp, dict[tuple[_Order, _Roots], None]] = {}
    for node in sums:
        wanted.setdefault(node.src[0], {})[_term_order(node, roots), roots[node.src[0]]] = None
    for node in reversed(nodes):
        for order, group in wanted.get(node, ()) if node.op is not Ops.REDUCE else ():
            for source in filter(roots.__contains__, node.src):
                wanted.setdefault(source, {})[_source_order(node, order), group] = None
    new = {} if images is None else images
    copies: dict[tuple[UOp, _Order, _Roots], UOp] = {}
    for node in nodes:
        src = [new.get(source, source) for source in node.src]
        new[node] = node.replace(src=node.src[:1] + tuple(src[1:]) if node.op is Ops.CALL else src)
        if node.op is Ops.PERMUTE:
            new[node] = _straightened(new[node])
        for order, group in wanted.get(node, ()):
            if node.op is Ops.REDUCE:
                earlier = sum([node in other for other in groups[: groups.index(group)]])
                copy = _product(new[node], order, earlier)
            else:
                inner = _source_order(node, order)
                given = [
                    copies[x, inner, group] if x in roots else _ordered(new[x], inner)
                    for x in node.src
                ]
                copy = node.replace(src=given) if node.op in ELEMENTWISE else given[0]
                if node.op is Ops.EXPAND:
                    copy = copy.reshape([node.src[0].shape[axis] for axis in order])
                    copy = copy.expand([node.shape[axis] for axis in order])
            copies[node, order, group] = copy
        if node.op is Ops.REDUCE and node.src[0] in roots:
            order = _term_order(node, roots)
            kept = [axis for axis in order if axis < len(node.shape)]
            term = copies[node.src[0], order, roots[node.src[0]]]
            total = term.reduce(node.arg.op, len(order) - len(kept))
            new[node] = total.permute([kept.index(x) for x in sorted(kept)]).reshape(node.shape)
    return new[graph]


def _huge_values(nodes: list[UOp]) -> dict[UOp, _Roots]:
    """Huge products and what follows from them, each with its products, if only sums read them."""
    roots: dict[UOp, _Roots] = {}
    kept: set[UOp] = set()
    for node in nodes:
        found = frozenset().union(*[roots.get(source, ()) for source in node.src])
        if found and _follows(node):
            roots[node] = found
        elif found and node.op is not Ops.REDUCE:
            kept |= found
        elif not found and _is_huge(node):
            roots[node] = frozenset({node})
    for found in roots.values():
        kept |= found if found & kept else set()
    return {node: found for node, found in roots.items() if not found & kept}


def _is_huge(node: UOp) -> bool:
    if size(node) * node.dtype.itemsize < _MIN_BYTES or not is_contraction(node):
        return False
    if size(node.src[0]) > _MAX_TERMS * size(node):
        return False
    operands = []
    for operand in node.src[0].src:
        sizes = [size(operand)]
        while operand.op in VIEWS:
            operand = operand.src[0]
            sizes.append(size(operand))
        operands.append(min(sizes))
    return node.src[0].op is Ops.MUL and size(node) >= GROWTH * sum(operands)


def _follows(node: UOp) -> bool:
    """Whether a new order of the node's axes can be passed on to its sources."""
    if node.op is Ops.RESHAPE:
        return [n for n in node.shape if n > 1] == [n for n in node.src[0].shape if n > 1]
    return node.op in ELEMENTWISE or node.op in (Ops.PERMUTE, Ops.EXPAND)


def _long_axes(node: UOp) -> list[int]:
    return [axis for axis, length in enumerate(node.shape) if length > 1]


def _term_order(total: UOp, roots: dict[UOp, _Roots]) -> _Order:
    """The kept axes along which the huge value varies, other kept ones, then the summed ones."""
    term = total.src[0]
    huge = [x for x in term.src if x in roots] if term.op is Ops.MUL else [term]

    def rank(axis: int) -> int:
        return 2 if axis >= len(total.shape) else not any(varies(x, axis) for x in huge)

    return tuple(sorted(_long_axes(term), key=rank))


def _source_order(node: UOp, order: _Order) -> _Order:
    if node.op is Ops.PERMUTE:
        return tuple([node.arg[axis] for axis in order])
    if node.op is Ops.RESHAPE:
        same = dict(zip(_long_axes(node), _long_axes(node.src[0]), strict=True))
        return tuple([same[axis] for axis in order])
    return tuple([axis for axis in order if node.src[0].shape[axis] > 1])


def _straightened(view: UOp) -> UOp:
    """A sum itself, in place of transpositions of it that cancel, which would hide its rows."""
    node, order = view, tuple(_long_axes(view))
    while node.op is Ops.PERMUTE or (node.op is Ops.RESHAPE and _follows(node)):
        node, order = node.src[0], _source_order(node, order)
    cancels = node.op is Ops.REDUCE and list(order) == _long_axes(node)
    return node.reshape(view.shape) if cancels else view


def _ordered(node: UOp, order: _Order) -> UOp:
    units = [axis for axis in range(len(node.shape)) if axis not in order]
    return node.permute([*units, *order]).reshape([node.shape[axis] for axis in order])


def _product(product: UOp, order: _Order, earlier_copies: int) -> UOp:
    term = product.src[0]
    summed = [axis for axis in _long_axes(term) if axis >= len(product.shape)]
    a, b = (_ordered(operand, (*order, *summed)) for operand in term.src)
    for _ in range(earlier_copies):
        a = UOp(Ops.RESHAPE, (a,), a.shape)  # It does nothing, but equal nodes would be one node.
    return (a * b).reduce(Ops.ADD, len(summed))
