"""Keep a hand-written loop program inside its memory.

An index needs nothing if its bounds, its access's gate and the counts of its loops prove it to be
in range. Any other gets a GUARD. Where that fails at run time the access is skipped, and the kernel
sets a flag, which ends the run with an `IndexError`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Final, NamedTuple

from uopc.ir import Ops, UOp, dtypes
from uopc.ir.analysis import Linear, closed_ranges, has_effect, nest_around, open_ranges
from uopc.ir.sizes import Dim, Size, capacity, lowest
from uopc.lower.loops.gates import TRUE, both
from uopc.lower.loops.indices import INDEX, ZERO

# The slot of the flag. No node stands for it, so setting it does not order loads and stores.
FLAG_SLOT: Final = -1
# A value that is used in more nests of loops than these is taken to be always used.
_MAX_USES: Final = 32
# A proof looks at no more terms than these, so that it takes a bounded time.
_MAX_TERMS: Final = 64

_Nest = tuple[UOp, ...]


class Span(NamedTuple):
    """An index, which must be at least 0 and below `size`."""

    position: UOp
    size: Size


def unchecked(gate: UOp) -> UOp:
    """The gate that an access had before its check was added."""
    if gate.op is Ops.AND and gate.src[1].op is Ops.GUARD:
        return gate.src[0]
    return TRUE if gate.op is Ops.GUARD else gate


def in_all_lanes(mask: UOp) -> UOp:
    """A scalar for whether a bool, or every lane of a vector of them, is true."""
    return ~(~mask).reduce(Ops.MAX, 1) if mask.shape else mask


def guarded(gate: UOp, spans: Iterable[Span], used: UOp) -> UOp:
    """The gate, with a check of what is not proven. That is an error only where `used` holds."""
    doubts = []
    for position, size in spans:
        index = position.cast(INDEX) if isinstance(size, Dim) else position
        if _may_exceed(index, -1, 0, gate):
            doubts.append(~(index < 0))
        if _may_exceed(index, 1, size - 1, gate):
            doubts.append(
                index < size if capacity(size) > 0 else UOp.const(False).expand(index.shape)
            )
    if not doubts:
        return gate
    fine = functools.reduce(operator.and_, doubts)
    fine = in_all_lanes(fine if gate is TRUE else fine | ~gate.expand(fine.shape))
    return both(gate, UOp(Ops.GUARD, (fine, used)).expand(gate.shape))


def _may_exceed(index: UOp, sign: int, limit: Size, gate: UOp) -> bool:
    """Whether `sign * index` can be above the limit. Multiples of what is known are taken off."""
    if max(sign * index.vmin, sign * index.vmax) <= lowest(limit):
        return False
    if index.shape:
        return True
    excess = _exact(index) * sign - limit
    for fact in _facts(gate, excess):
        ratios = [excess.terms.get(x, 0) // k for x, k in fact.terms.items() if isinstance(k, int)]
        times = max(ratios, key=lowest, default=0)
        if times != 0 and lowest(times) >= 0 and (less := excess - fact * times).high < excess.high:
            excess = less
    return excess.high > 0


def _facts(gate: UOp, index: Linear) -> Iterator[Linear]:
    """Sums that are at most 0 wherever the gate holds, or in every pass of the index's loops."""
    known = [] if gate.shape else [(gate, True)]
    seen = set(known)
    for condition, truth in known:
        op, src = condition.op, condition.src
        parts = [(src[0], not truth)] if op is Ops.CMPNE and src[1] is TRUE else []
        parts += [(x, truth) for x in src] if op is (Ops.AND if truth else Ops.OR) else []
        known += [part for part in parts if part not in seen]
        seen.update(parts)
        if op is Ops.CMPLT and src[0].dtype.is_int:
            gap = _exact(src[0]) - _exact(src[1])
            yield gap + 1 if truth else gap * -1
    loops = [term for term in index.terms if term.op is Ops.RANGE]
    for loop in sorted(loops, key=lambda loop: -loop.arg.idx):
        yield _exact(loop) - _exact(loop.src[0]) + 1


def _exact(integer: UOp) -> Linear:
    """A sum with the integer's value, seen through casts. What may wrap around stays one term."""
    total, pending = ZERO, list[tuple[UOp, Size]]([(integer, 1)])
    for node, factor in pending:
        form = Linear.of(node)
        if _keeps_value(node):
            pending.append((node.src[0], factor))
        elif not form.fits() or node in form.terms or len(pending) > _MAX_TERMS:
            total += Linear(INDEX, {node: factor})
        else:
            total += form.constant * factor
            pending += [(term, k * factor) for term, k in form.terms.items()]
    return total


def _keeps_value(node: UOp) -> bool:
    if node.op is not Ops.CAST or not node.src[0].dtype.is_int:
        return False
    return bool(node.dtype.min <= node.src[0].vmin and node.src[0].vmax <= node.dtype.max)


class Uses:
    """When each node is used. A load or a check may be hoisted out of a loop that makes no pass."""

    def __init__(self, program: UOp) -> None:
        self.scopes = open_ranges(program)
        # For each node, the nests of loops that it is used in.
        self.nests: dict[UOp, dict[_Nest, None]] = {program: {(): None}}
        for node, ranges in reversed(self.scopes.items()):
            if node.dtype is dtypes.void:  # An effect that is hoisted happens all the same.
                self.nests[node] = {nest_around(x, ranges): None for x in self.nests[node]}
            if len(self.nests[node]) > _MAX_USES:
                self.nests[node] = {(): None}
            for position, source in enumerate(node.src):
                closed = () if position else closed_ranges(node)
                nests = self.nests.setdefault(source, {})
                nests |= {(*nest, *closed): None for nest in self.nests[node]}

    def condition(self, node: UOp, new: Mapping[UOp, UOp]) -> UOp:
        """Whether the node is used, as far as the counts show that are in `new` and in scope."""
        ways, ranges = [], self.scopes[node]
        for nest in self.nests[node]:
            tests = [
                new[count] > 0
                for loop in nest
                if (count := loop.src[0]).vmin < 1 and count in new
                if loop in ranges or (self.scopes[count] <= ranges and not has_effect(count))
            ]
            if not tests:
                return TRUE
            ways.append(functools.reduce(both, tests))
        return functools.reduce(operator.or_, dict.fromkeys(ways))
