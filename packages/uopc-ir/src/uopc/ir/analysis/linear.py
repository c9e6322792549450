"""Integer expressions as linear forms: a constant plus multiples of terms that are not sums.

This is the arithmetic under the index rules, and lowering builds its addresses with it. A `Linear`
denotes an exact integer. The node it came from has the same value modulo its type's range, and
exactly that value if `fits()`; `//`, `%` and `below` are only valid for such forms.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Final, Literal

from uopc.ir.bounds import bounds
from uopc.ir.dtype import DType, convert
from uopc.ir.node import UOp
from uopc.ir.ops import Ops

# A sum with more terms or larger numbers is not taken apart, so a long chain takes linear time.
_MAX_TERMS: Final = 48
_MAX_MAGNITUDE: Final = 1 << 192
# How many of the nodes under a term decide its place in a sum.
_RANKED_NODES: Final = 24
_CONST, _ADD, _MUL, _FLOORDIV, _FLOORMOD = Ops.CONST, Ops.ADD, Ops.MUL, Ops.FLOORDIV, Ops.FLOORMOD


class Linear:
    """`constant + sum(factor * term)` over scalar nodes of one integer dtype. Immutable."""

    __slots__ = ("constant", "dtype", "high", "low", "terms")

    def __init__(self, dtype: DType, terms: Mapping[UOp, int], constant: int = 0) -> None:
        low = high = constant
        for term, factor in terms.items():
            least, most = term._bounds or bounds(term)
            low += factor * (least if factor > 0 else most)
            high += factor * (most if factor > 0 else least)
        self.dtype: Final = dtype
        self.terms: Final = terms
        self.constant: Final = constant
        self.low: Final[int] = low
        self.high: Final[int] = high

    @staticmethod
    def of(root: UOp) -> Linear:
        """The linear form of a scalar integer node. A very long sum stays one term."""
        return root._linear or _read(root) or _atom(root)

    @staticmethod
    def of_short(root: UOp) -> Linear | None:
        """The linear form, or None if the sum is too long to be taken apart."""
        return root._linear or _read(root) or None

    def node(self) -> UOp:
        """The form as a node. Loop counters come outermost first, so that partial sums hoist."""
        total: UOp | None = None
        terms = self.terms
        for term in sorted(terms, key=_rank) if len(terms) > 1 else terms:
            part = term if terms[term] == 1 else term * convert(terms[term], self.dtype)
            total = part if total is None else total + part
        constant = convert(self.constant, self.dtype)
        if total is None:
            return UOp.const(constant, self.dtype)
        return total + constant if constant else total

    def fits(self) -> bool:
        """Whether every value lies within the dtype, so that the node does not wrap around."""
        return self.dtype.min <= self.low and self.high <= self.dtype.max

    def __add__(self, other: Linear | int) -> Linear:
        if isinstance(other, int):
            return Linear(self.dtype, self.terms, self.constant + other) if other else self
        if not other.terms:
            return self + other.constant
        terms = dict(self.terms)
        for term, factor in other.terms.items():
            if total := terms.get(term, 0) + factor:
                terms[term] = total
            else:
                del terms[term]
        return Linear(self.dtype, terms, self.constant + other.constant)

    def __mul__(self, factor: int) -> Linear:
        if factor == 1:
            return self
        terms = {term: k * factor for term, k in self.terms.items()} if factor else {}
        return Linear(self.dtype, terms, self.constant * factor)

    def __sub__(self, other: Linear | int) -> Linear:
        return self + other * -1

    def _split(self, n: int) -> tuple[Linear, Linear]:
        """(q, r) with self = q * n + r, where q takes every multiple of n."""
        whole = {term: k // n for term, k in self.terms.items() if k % n == 0}
        rest = {term: k for term, k in self.terms.items() if k % n}
        quotient, remainder = divmod(self.constant, n)
        return Linear(self.dtype, whole, quotient), Linear(self.dtype, rest, remainder)

    def _factored(self, n: int) -> tuple[int, Linear, Linear] | None:
        """(d, q, r) with self = q * d + r, where d > 1 divides n and r lies in [0, d)."""
        for d in sorted({math.gcd(k, n) for k in self.terms.values()} - {1, n}, reverse=True):
            quotient, rest = self._split(d)
            if (carry := rest.low // d) == rest.high // d and (quotient + carry).fits():
                return d, quotient + carry, rest - carry * d
        return None

    def _settled(self, n: int) -> tuple[Linear, Linear] | None:
        """(q, r) with self = q * n + r and r in [0, n), if the nearest multiples of n give such."""
        whole = {term: q for term, k in self.terms.items() if (q := (k + (n - 1) // 2) // n)}
        if not whole:
            return None
        quotient = Linear(self.dtype, whole)
        rest = self - quotient * n
        carry = rest.low // n
        return (quotient + carry, rest - carry * n) if carry == rest.high // n else None

    def _lone(self, op: Ops) -> tuple[UOp, int] | None:
        """(x, n) if the form is just `x op n` for a constant n > 0."""
        if len(self.terms) == 1 and not self.constant:
            ((term, factor),) = self.terms.items()
            if factor == 1 and (n := _divisor(term, op)):
                return term.src[0], n
        return None

    def __floordiv__(self, n: int) -> Linear:
        """The floor of the quotient by n > 0."""
        quotient, rest = self._split(n)
        if rest.low // n == rest.high // n:
            return quotient + rest.low // n
        if factored := rest._factored(n):
            return quotient + factored[1] // (n // factored[0])
        if settled := rest._settled(n):
            return quotient + settled[0]
        if not rest.fits() or rest.low < 0 <= self.low:
            return Linear.of(self.node() // n)
        if (inner := rest._lone(_FLOORMOD)) and inner[1] % n == 0:
            return quotient + Linear.of(_divided(inner[0], n) % (inner[1] // n))
        return quotient + Linear.of(_divided(rest.node(), n))

    def __mod__(self, n: int) -> Linear:
        """The remainder, in [0, n), of the division by n > 0."""
        rest = self._split(n)[1]
        if rest.low // n == rest.high // n:
            return rest - rest.low // n * n
        if factored := rest._factored(n):
            d, quotient, small = factored
            return quotient % (n // d) * d + small
        if settled := rest._settled(n):
            return settled[1]
        if not rest.fits() or rest.low < 0 <= self.low:
            return Linear.of(self.node() % n)
        if (inner := rest._lone(_FLOORMOD)) and inner[1] % n == 0:
            return Linear.of(inner[0] % n)
        return Linear.of(rest.node() % n)

    def joined(self) -> Linear:
        """The form with `x // n * n + x % n` as x, and `x // n % m * n + x % n` as x % (m * n)."""
        form = self
        while len(form.terms) > 1:
            if (shorter := next(filter(None, map(form._join, form.terms)), None)) is None:
                break
            form = shorter
        return form

    def _join(self, term: UOp) -> Linear | None:
        """The form with the remainder `term` joined to its quotient, if that is there."""
        if not (n := _divisor(term, _FLOORMOD)) or not (whole := Linear.of(term.src[0])).fits():
            return None
        factor, quotient = self.terms[term], whole // n
        others = self - Linear(self.dtype, {term: factor})
        parts = quotient.terms.items()
        if parts and all(self.terms.get(part) == k * n * factor for part, k in parts):
            return others + (whole - quotient * n) * factor
        for digit, k in others.terms.items():
            m = _divisor(digit, _FLOORMOD) if k == n * factor else 0
            if 0 < m * n <= self.dtype.max and quotient.fits() and digit.src[0] is quotient.node():
                both = whole % (m * n)
                if len(both.terms) == 1:
                    return others - Linear(self.dtype, {digit: k}) + both * factor
        return None

    def below(self, limit: int) -> UOp:
        """The bool node for `self < limit`, a constant if the bounds decide it."""
        if self.high < limit or self.low >= limit:
            return UOp.const(self.high < limit)
        variable, bound = self - self.constant, limit - self.constant
        for d in sorted({abs(k) for k in self.terms.values()} - {1}, reverse=True):
            quotient, rest = variable._split(d)
            # q * d + r < bound is q < ceil((bound - r) / d), which may not depend on r.
            if (top := -((rest.low - bound) // d)) == -((rest.high - bound) // d):
                variable, bound = quotient, top
                break
        inner = variable._lone(_FLOORDIV)
        if inner and inner[1] > 1 and (whole := Linear.of(inner[0])).fits():
            return whole.below(bound * inner[1])
        return variable.node() < bound if variable.fits() else self.node() < limit


def _divisor(term: UOp, op: Ops) -> int:
    """The n of `x op n` if that is a positive constant, and otherwise 0."""
    return max(int(term.src[1].arg), 0) if term.op is op and term.src[1].op is _CONST else 0


def _divided(x: UOp, n: int) -> UOp:
    """x // n, as one division even if x is a quotient."""
    m = _divisor(x, _FLOORDIV)
    return x.src[0] // (m * n) if 0 < m * n <= x.dtype.max else x // n


def _atom(node: UOp) -> Linear:
    low, high = node._bounds or bounds(node)
    return Linear(node.dtype, {}, int(low)) if low == high else Linear(node.dtype, {node: 1})


def _is_sum(node: UOp) -> bool:
    op = node.op
    return op is _ADD or (op is _MUL and (node.src[1].op is _CONST or node.src[0].op is _CONST))


def _read(root: UOp) -> Linear | Literal[False]:
    """The form of a node, or False if it is too long. Each sum keeps its own, for its users."""
    if not _is_sum(root):
        return _atom(root)
    stack = [root]
    while root._linear is None:
        node = stack[-1]
        a, b = node.src
        if unread := [x for x in (a, b) if x._linear is None and _is_sum(x)]:
            stack += unread
            continue
        left = _atom(a) if a._linear is None else a._linear
        right = _atom(b) if b._linear is None else b._linear
        form: Linear | Literal[False] = False
        if left and right:
            if node.op is _ADD:
                form = left + right
            else:
                form = left * right.constant if b.op is _CONST else right * left.constant
            if len(form.terms) > _MAX_TERMS or max(form.high, -form.low) > _MAX_MAGNITUDE:
                form = False
        object.__setattr__(stack.pop(), "_linear", form)
    known: Linear | Literal[False] = root._linear
    return known


def _rank(term: UOp) -> Any:
    """A fixed order of terms: by the innermost loop nearby, then by structure, then by age.

    Age comes last since it varies from run to run, and generated source should not.
    """
    if term._rank is None:
        depth, nodes = -1, [term]
        for node in nodes:
            if node.op is Ops.RANGE:
                depth = max(depth, node.arg.idx)
            elif len(nodes) < _RANKED_NODES:
                nodes += node.src[:_RANKED_NODES]
        structure = " ".join([f"{node.op._name_}{node.arg}" for node in nodes])
        object.__setattr__(term, "_rank", (depth, structure, term._serial))
    return term._rank
