"""Rules for scalar integer arithmetic: sums, quotients, remainders and comparisons of indices.

Each takes its operands apart as `Linear` forms. Sums are right modulo the dtype's range whatever
happens. The other rules hold only without wrap-around, and ask `fits()` to prove there is none.
"""

from __future__ import annotations

from uopc.ir.analysis.effects import has_effect
from uopc.ir.analysis.lengths import exceeds
from uopc.ir.analysis.linear import Linear
from uopc.ir.dtype import INTEGERS
from uopc.ir.node import UOp
from uopc.ir.ops import Ops
from uopc.ir.rewrite.engine import PatternMatcher
from uopc.ir.rewrite.pattern import UPat


def _form(x: UOp) -> Linear | None:
    """The linear form of a scalar that is free to lose terms, unless it is a very long sum."""
    return None if x.shape or has_effect(x) else Linear.of_short(x)


def _exact_form(x: UOp) -> Linear | None:
    form = _form(x)
    return form if form is not None and form.fits() else None


def collect_terms(x: UOp) -> UOp | None:
    """A sum has each term once, in a fixed order, and `x // n * n + x % n` is x.

    A sum that may wrap around is a hash rather than an index. Reordering it would only lose the
    partial sums that it shares with others, so it is rebuilt only if one term at most remains.
    """
    if (form := _form(x)) is None:
        return None
    form = form.joined()
    return form.node() if len(form.terms) <= 1 or form.fits() else None


def divide_index(x: UOp, n: UOp) -> UOp | None:
    """(q * n + r) // n is q + r // n, and r // n is a constant if r stays between multiples."""
    form = _exact_form(x) if n.arg > 0 else None
    return None if form is None else (form // int(n.arg)).node()


def reduce_index(x: UOp, n: UOp) -> UOp | None:
    """(q * n + r) % n is r % n, which needs no division if r stays between two multiples."""
    form = _exact_form(x) if n.arg > 0 else None
    return None if form is None else (form % int(n.arg)).node()


def drop_redundant_division(x: UOp, n: UOp, result: UOp) -> UOp | None:
    """x % n is x, and x // n is 0, when x already lies in [0, n)."""
    counts_to_n = x.op is Ops.RANGE and x.src[0] is n
    is_remainder = x.op is Ops.FLOORMOD and x.src[1] is n
    if x.vmin < 0 or not (x.vmax < n.vmin or counts_to_n or is_remainder) or has_effect(result):
        return None
    return x if result.op is Ops.FLOORMOD else x.const_like(0)


def cancel_variable_divisor(x: UOp, n: UOp, result: UOp) -> UOp | None:
    """(q * n + r) // n is q + r // n, and its remainder is r % n, for any positive n."""
    if n.op is Ops.CONST or n.vmin <= 0 or has_effect(n) or (form := _exact_form(x)) is None:
        return None
    quotient, rest = Linear(x.dtype, {}), form
    for term, factor in form.terms.items():
        if (q := _cofactor(term, n)) is not None:
            quotient += Linear.of(q) * factor
            rest -= Linear(x.dtype, {term: factor})
    if rest is form or not rest.fits():
        return None
    return rest.node() % n if result.op is Ops.FLOORMOD else quotient.node() + rest.node() // n


def _cofactor(term: UOp, n: UOp) -> UOp | None:
    """The q for which `term` is q * n without wrap-around, given that n is positive."""
    if term is n:
        return n.const_like(1)
    if term.op is not Ops.MUL or n not in term.src:
        return None
    q = term.src[term.src[0] is n]
    return q if q.dtype.min <= q.vmin * n.vmax and q.vmax * n.vmax <= q.dtype.max else None


def merge_divisions(x: UOp, m: UOp, n: UOp) -> UOp | None:
    """x // m // n is x // (m * n), for positive m and n."""
    return x // (m.arg * n.arg) if min(m.arg, n.arg) > 0 and m.arg * n.arg <= x.dtype.max else None


def compare_indices(a: UOp, b: UOp, result: UOp) -> UOp | None:
    """Terms on both sides of a comparison cancel, and those too small to decide it go."""
    if (left := _exact_form(a)) is None or (right := _exact_form(b)) is None:
        return None
    gap = left - right
    if result.op is Ops.CMPNE:
        if gap.low > 0 or gap.high < 0 or gap.low == gap.high:
            return UOp.const(gap.low != 0)
        return None
    if gap.high < 0 or gap.low >= 0:
        return UOp.const(gap.high < 0)
    if not right.terms:
        return left.below(right.constant)
    if not left.terms:
        opposite = right.below(left.constant + 1)
        return opposite.src[0] > opposite.src[1].arg - 1 if opposite.src else ~opposite
    shared = Linear(a.dtype, {t: k for t, k in left.terms.items() if right.terms.get(t) == k})
    left, right = left - shared, right - shared
    return left.node() < right.node() if shared.terms and left.fits() and right.fits() else None


def compare_with_length(a: UOp, b: UOp, result: UOp) -> UOp | None:
    """Positions along a run-time length are all below it, which no bounds in numbers can show."""
    if not (_is_length(a) or _is_length(b)) or has_effect(result):
        return None
    is_less = exceeds(b, a, 1)
    return result.const_like(is_less) if is_less or exceeds(a, b, 0) else None


def _is_length(node: UOp) -> bool:
    while node.op in (Ops.EXPAND, Ops.RESHAPE, Ops.CAST):
        node = node.src[0]
    return node.op is Ops.DIM


_x, _n = UPat.var("x"), UPat.cvar("n")
_division = UPat((Ops.FLOORDIV, Ops.FLOORMOD), src=(_x, UPat.var("n")), name="result")
_sides = (UPat.var("a", INTEGERS), UPat.var("b"))

INDEX_RULES = PatternMatcher(
    [
        (UPat((Ops.ADD, Ops.MUL), INTEGERS, name="x"), collect_terms),
        (_division, drop_redundant_division),
        (_division, cancel_variable_divisor),
        (_x // _n, divide_index),
        (_x % _n, reduce_index),
        (_x // UPat.cvar("m") // _n, merge_divisions),
        (UPat((Ops.CMPLT, Ops.CMPNE), src=_sides, name="result"), compare_indices),
        (UPat(Ops.CMPLT, src=_sides, name="result"), compare_with_length),
    ]
)
