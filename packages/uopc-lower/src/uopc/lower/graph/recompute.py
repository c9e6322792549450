"""Recompute a huge contraction wherever it is summed again, so that it never has to be stored.

The scores of attention are the case in point: T x T values made from two T x d matrices. Training
sums them along rows in the forward pass, and along both rows and columns in the backward pass. Each
of these gets a copy of its own, laid out with the axes that it keeps first. Row fusion then passes
each copy through the cache, and memory stays linear in T. Huge masks, such as dropout's, are copied
along with it.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Final, NamedTuple

from uopc.ir import ELEMENTWISE, VIEWS, Ops, UOp, dtypes
from uopc.ir.sizes import Size, exact_quotient, hint
from uopc.lower.costs import expected_bytes, expected_size, is_long, size
from uopc.lower.graph.contraction import is_matmul_like, shaped_contraction
from uopc.lower.graph.shapes import varies
from uopc.lower.passes import Sources, rebuild

# Storing is faster than recomputing, unless a contraction outgrows the cache and has few terms.
_MIN_BYTES: Final = 4 << 20
_MAX_TERMS: Final = 256
# How many times larger than its operands it must be. Row fusion asks half as much of it.
GROWTH: Final = 8
_REGROUPINGS: Final = frozenset({Ops.RESHAPE, Ops.PERMUTE, Ops.EXPAND})


class _Axis(NamedTuple):
    """A run of a node's elements, `step` apart in their flat order. A RESHAPE leaves it alone."""

    step: Size
    length: Size


def _divides(a: Size, b: Size) -> bool:
    """Among the steps of one node's axes, this is a <= b."""
    return exact_quotient(b, a) is not None


def _outermost_first(axes: Iterable[_Axis]) -> list[_Axis]:
    def compared(a: _Axis, b: _Axis) -> int:
        return 1 if _divides(a.step, b.step) else -1

    return sorted(axes, key=functools.cmp_to_key(compared))


_Order = tuple[_Axis, ...]  # Axes that are longer than 1 and span a node, in the order wanted.
_Roots = frozenset[UOp]


def recompute_contractions(graph: UOp, images: dict[UOp, UOp] | None = None) -> UOp:
    """The graph with a copy of each such contraction for every group of sums that reads it.

    `images` is filled with what each node became, if any changed.
    """
    nodes = graph.toposort(enter_calls=False)
    roots = _huge_values(nodes)
    sums = [node for node in nodes if node.op is Ops.REDUCE and node.src[0] in roots]
    if len(sums) < 2:
        return graph
    # Sums that read the same contractions share copies, as far as they want them in the same order.
    groups = list(dict.fromkeys(roots[node.src[0]] for node in sums))
    earlier = {x: sum([bool(x & other) for other in groups[:at]]) for at, x in enumerate(groups)}
    copied = roots.keys() | _huge_masks(nodes)
    wanted: dict[UOp, dict[tuple[_Order, _Roots], None]] = {}
    for node in sums:
        wanted.setdefault(node.src[0], {})[_term_order(node, roots), roots[node.src[0]]] = None
    for node in reversed(nodes):
        for order, group in wanted.get(node, ()) if node.op is not Ops.REDUCE else ():
            if (inner := _source_order(node, order)) is not None:
                for source in filter(copied.__contains__, node.src):
                    wanted.setdefault(source, {})[inner, group] = None
    copies: dict[tuple[UOp, _Order, _Roots], UOp] = {}

    def recomputed(node: UOp, src: Sources) -> UOp:
        image = node.replace(src=src)
        if node.op is Ops.PERMUTE:
            image = _straightened(image)
        for order, group in wanted.get(node, ()):
            if node.op is Ops.REDUCE:
                copy = _contraction(image, order, earlier[group])
            elif (inner := _source_order(node, order)) is None:
                copy = _ordered(image, order)
            else:
                number = 0 if node in roots else earlier[group]
                given = [
                    copies[x, inner, group]
                    if x in copied
                    else _distinct(_ordered(new, inner), number)
                    for x, new in zip(node.src, src)
                ]
                copy = _over(node, given, order)
            copies[node, order, group] = copy
        if node.op is Ops.REDUCE and node.src[0] in roots:
            order = _term_order(node, roots)
            return _total(node, copies[node.src[0], order, roots[node.src[0]]], order)
        return image

    return rebuild(nodes, recomputed, images)[graph]


def _huge_values(nodes: list[UOp]) -> dict[UOp, _Roots]:
    """Huge contractions and what follows from them, each with its roots, if only sums read them."""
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
    kept |= _compared_with_own_sums(nodes, roots)
    for found in roots.values():
        kept |= found if found & kept else set()
    return {node: found for node, found in roots.items() if not found & kept}


def _compared_with_own_sums(nodes: list[UOp], roots: dict[UOp, _Roots]) -> set[UOp]:
    """Contractions that need one value. A copy may round otherwise, and never equal the maximum."""
    bits = {node: 1 << at for at, node in enumerate(x for x in roots if x.op is Ops.REDUCE)}
    summed: dict[UOp, int] = {}  # a bit for each contraction, on a sum of which the node depends
    found: set[UOp] = set()
    for node in nodes if roots else ():
        summed[node] = functools.reduce(operator.or_, [summed.get(x, 0) for x in node.src], 0)
        if node.op is Ops.REDUCE:
            summed[node] |= sum([bits[root] for root in roots.get(node.src[0], ())])
        elif node.op in (Ops.CMPLT, Ops.CMPNE):
            found.update([root for root in roots.get(node, ()) if bits[root] & summed[node]])
    return found


def _is_huge(node: UOp) -> bool:
    if expected_bytes(node) < _MIN_BYTES or not is_matmul_like(node):
        return False
    found = shaped_contraction(node)
    if (
        found is None
        or found.is_viewed
        or expected_size(found.term) > _MAX_TERMS * expected_size(node)
    ):
        return False
    return expected_size(node) >= GROWTH * sum(map(_elements_read, found.factors))


def _elements_read(factor: UOp) -> int:
    fewest = expected_size(factor)
    while factor.op in VIEWS:
        factor = factor.src[0]
        fewest = min(fewest, expected_size(factor))
    return fewest


def _huge_masks(nodes: list[UOp]) -> set[UOp]:
    """Huge values that are computed without any sum, and views of them."""
    summed: set[UOp] = set()
    masks: set[UOp] = set()
    for node in nodes:
        if node.op in (Ops.REDUCE, Ops.CALL) or not summed.isdisjoint(node.src):
            summed.add(node)
        elif node.op in ELEMENTWISE:
            masks |= {node} if expected_size(node) * dtypes.f32.itemsize >= _MIN_BYTES else set()
        elif node.op in _REGROUPINGS and node.src[0] in masks:
            masks.add(node)
    return masks


def _follows(node: UOp) -> bool:
    """Whether the node keeps the rows and columns of its source. It may regroup their batches."""
    if node.op is Ops.RESHAPE:
        return _lengths(_axes(node))[-2:] == _lengths(_axes(node.src[0]))[-2:]
    return node.op in ELEMENTWISE or node.op in _REGROUPINGS


def _axes(node: UOp) -> _Order:
    return tuple([_axis(node, at) for at, length in enumerate(node.shape) if is_long(length)])


def _axis(node: UOp, at: int) -> _Axis:
    return _Axis(math.prod(node.shape[at + 1 :]), node.shape[at])


def _lengths(order: Sequence[_Axis]) -> list[Size]:
    return [axis.length for axis in order]


def _term_order(total: UOp, roots: dict[UOp, _Roots]) -> _Order:
    """The kept axes along which the huge value varies, other kept ones, then the summed ones."""
    term, found = total.src[0], shaped_contraction(total)
    huge = [term] if found is None or found.is_viewed else [x for x in found.factors if x in roots]

    def rank(at: int) -> int:
        return 2 if at >= len(total.shape) else not any(varies(x, at) for x in huge)

    long = [at for at, length in enumerate(term.shape) if is_long(length)]
    return tuple([_axis(term, at) for at in sorted(long, key=rank)])


def _parts(view: UOp, order: _Order) -> list[_Axis] | None:
    """The axes, cut where those of a PERMUTE or EXPAND meet, with their steps in its source.

    A part that is a broadcast has the step 0. None is for cuts that would be uneven.
    """
    parts = []
    for step, length in order:
        for at in range(len(view.shape)):
            own = _axis(view, at)
            top, own_top = step * length, own.step * own.length
            if own.length == 1 or _divides(top, own.step) or _divides(own_top, step):
                continue
            low = own.step if _divides(step, own.step) else step
            high = own_top if _divides(own_top, top) else top
            cuts = [(own.step, low), (step, low), (low, high), (high, top), (high, own_top)]
            if not all(itertools.starmap(_divides, cuts)):
                return None
            source = _axis(view.src[0], view.arg[at] if view.op is Ops.PERMUTE else at)
            parts.append(_Axis(low // own.step * source.step * is_long(source.length), high // low))
    return parts


def _source_order(node: UOp, order: _Order) -> _Order | None:
    if node.op not in (Ops.PERMUTE, Ops.EXPAND):
        return order
    parts = _parts(node, order)
    return None if parts is None else tuple([part for part in parts if part.step != 0])


def _over(node: UOp, sources: list[UOp], order: _Order) -> UOp:
    """The node in a new order, made from sources that are in the matching one."""
    if node.op in ELEMENTWISE:
        return node.replace(src=sources)
    (copy,) = sources
    if node.op is Ops.EXPAND and (parts := _parts(node, order)):
        copy = copy.reshape([1 if step == 0 else length for step, length in parts])
        copy = copy.expand(_lengths(parts))
    return copy.reshape(_lengths(order))


def _total(node: UOp, term: UOp, order: _Order) -> UOp:
    """A REDUCE, made from its term in a new order."""
    terms = size(node.src[0]) // size(node)
    kept = [axis for axis in order if _divides(terms, axis.step)]
    summed = len(order) - len(kept)
    # A sum of whole matrices has no rows to pass through the cache, until it is taken row by row.
    if summed > 1 and hint(terms) * term.dtype.itemsize >= _MIN_BYTES and not is_matmul_like(node):
        term, summed = term.reduce(node.arg.op, 1), summed - 1
    total = term.reduce(node.arg.op, summed)
    return total.permute([kept.index(x) for x in _outermost_first(kept)]).reshape(node.shape)


def _straightened(view: UOp) -> UOp:
    """A sum itself, in place of transpositions of it that cancel, which would hide its rows."""
    node = view
    order: _Order | None = _axes(view)
    while order is not None and node.op in (Ops.PERMUTE, Ops.RESHAPE):
        node, order = node.src[0], _source_order(node, order)
    return node.reshape(view.shape) if node.op is Ops.REDUCE and order == _axes(node) else view


def _ordered(node: UOp, order: _Order) -> UOp:
    present = _outermost_first(order)
    return node.reshape(_lengths(present)).permute([present.index(axis) for axis in order])


def _distinct(node: UOp, number: int) -> UOp:
    """The node as the source of one copy. Without this, equal copies would be one node."""
    return UOp(Ops.DISTINCT, (node,), number) if number else node


def _contraction(node: UOp, order: _Order, number: int) -> UOp:
    """A copy of a huge contraction, with its results in a new order."""
    found = shaped_contraction(node)
    assert found is not None
    terms = size(found.term) // size(node)
    summed = [axis for axis in _axes(found.term) if not _divides(terms, axis.step)]
    whole = (*[_Axis(step * terms, length) for step, length in order], *summed)
    left, right = (_ordered(factor, whole) for factor in found.factors)
    left = _distinct(left, number)
    return (left * right if found.multiplies else left).reduce(Ops.ADD, len(summed))
