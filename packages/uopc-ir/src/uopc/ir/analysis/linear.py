"""Integer expressions as linear forms: a constant plus multiples of terms that are not sums.

This is the arithmetic under the index rules, and lowering builds its addresses with it. A `Linear`
denotes an exact integer. The node it came from has the same value modulo its type's range, and
exactly that value if `fits()`; `//`, `%` and `below` are only valid for such forms.

The constant and the factors are sizes, so `i * n + j` has the stride n even if that is a `Dim`. As
with any size, compare them with `==`, and never ask for their truth or order.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Final, Literal

from uopc.ir.bounds import bounds
from uopc.ir.dtype import DType, convert
from uopc.ir.node import UOp
from uopc.ir.ops import Ops
from uopc.ir.sizes import Dim, Size, capacity, exact_quotient, gcd, hint, lowest

# A sum with more terms or larger numbers is not taken apart, so a long chain takes linear time.
_MAX_TERMS: Final = 48
_MAX_MAGNITUDE: Final = 1 << 192
# How many of the nodes under a term decide its place in a sum.
_RANKED_NODES: Final = 24
_CONST, _ADD, _MUL, _FLOORDIV, _FLOORMOD = Ops.CONST, Ops.ADD, Ops.MUL, Ops.FLOORDIV, Ops.FLOORMOD
_DIM, _SIZES = Ops.DIM, (Ops.CONST, Ops.DIM)


class Linear:
    """`constant + sum(factor * term)` over scalar nodes of one integer dtype. Immutable."""

    __slots__ = ("constant", "dtype", "high", "low", "terms")

    def __init__(self, dtype: DType, terms: Mapping[UOp, Size], constant: Size = 0) -> None:
        low: Any = constant
        high: Any = constant
        for term, factor in terms.items():
            if type(factor) is Dim or type(low) is Dim:
                low, high = _extremes(terms, constant)
                break
            least, most = term._bounds or bounds(term)
            if factor < 0:
                least, most = most, least
            low += factor * least
            high += factor * most
        self.dtype: Final = dtype
        self.terms: Final = terms
        self.constant: Final = constant
        self.low: Final[int] = low.low if type(low) is Dim else low
        self.high: Final[int] = high.capacity if type(high) is Dim else high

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
            part = term if terms[term] == 1 else term * _wrapped(terms[term], self.dtype)
            total = part if total is None else total + part
        constant = _wrapped(self.constant, self.dtype)
        if total is None:
            return UOp.const(constant, self.dtype)
        return total if constant == 0 else total + constant

    def fits(self) -> bool:
        """Whether every value lies within the dtype, so that the node does not wrap around."""
        return self.dtype.min <= self.low and self.high <= self.dtype.max

    def _is_unwieldy(self) -> bool:
        """Whether it is too large, or has a `Dim` beyond its dtype, which could not wrap around."""
        for size in (self.constant, *self.terms.values()):
            if type(size) is Dim and max(size.capacity, -size.low) > self.dtype.max:
                return True
        return len(self.terms) > _MAX_TERMS or max(self.high, -self.low) > _MAX_MAGNITUDE

    def __add__(self, other: Linear | Size) -> Linear:
        if not isinstance(other, Linear):
            return self if other == 0 else Linear(self.dtype, self.terms, self.constant + other)
        if not other.terms:
            return self + other.constant
        if not self.terms and self.dtype is other.dtype:
            return other + self.constant
        terms = dict(self.terms)
        for term, factor in other.terms.items():
            if (total := terms.get(term, 0) + factor) != 0:
                terms[term] = total
            else:
                del terms[term]
        return Linear(self.dtype, terms, self.constant + other.constant)

    def __mul__(self, factor: Size) -> Linear:
        if factor == 1 or (not self.terms and self.constant == 0):
            return self
        terms = {term: k * factor for term, k in self.terms.items()} if factor != 0 else {}
        return Linear(self.dtype, terms, self.constant * factor)

    def __sub__(self, other: Linear | Size) -> Linear:
        return self + other * -1

    def _split(self, n: Size) -> tuple[Linear, Linear]:
        """(q, r) with self = q * n + r, where q takes every multiple of n."""
        quotients = {term: exact_quotient(k, n) for term, k in self.terms.items()}
        whole = {term: q for term, q in quotients.items() if q is not None}
        rest = {term: k for term, k in self.terms.items() if term not in whole}
        if not isinstance(n, Dim):
            quotient = self.constant // n
        elif (above := exact_quotient(self.constant + 1, n)) is not None:
            quotient = above - 1  # Where a reversed axis starts.
        else:
            quotient = 0 if (exact := exact_quotient(self.constant, n)) is None else exact
        remainder = self.constant - quotient * n
        return Linear(self.dtype, whole, quotient), Linear(self.dtype, rest, remainder)

    def _factored(self, n: int) -> tuple[int, Linear, Linear] | None:
        """(d, q, r) with self = q * d + r, where d > 1 divides n and r lies in [0, d)."""
        for d in sorted({hint(gcd(k, n)) for k in self.terms.values()} - {1, n}, reverse=True):
            quotient, rest = self._split(d)
            if (carry := rest.low // d) == rest.high // d and (quotient + carry).fits():
                return d, quotient + carry, rest - carry * d
        return None

    def _settled(self, n: int) -> tuple[Linear, Linear] | None:
        """(q, r) with self = q * n + r and r in [0, n), if the nearest multiples of n give such."""
        fixed = {term: k for term, k in self.terms.items() if not isinstance(k, Dim)}
        whole = {term: q for term, k in fixed.items() if (q := (k + (n - 1) // 2) // n)}
        if not whole:
            return None
        quotient = Linear(self.dtype, whole)
        rest = self - quotient * n
        carry = rest.low // n
        return (quotient + carry, rest - carry * n) if carry == rest.high // n else None

    def _lone(self, op: Ops) -> tuple[UOp, int] | None:
        """(x, n) if the form is just `x op n` for a constant n > 0."""
        if len(self.terms) == 1 and self.constant == 0:
            ((term, factor),) = self.terms.items()
            if factor == 1 and (n := _divisor(term, op)):
                return term.src[0], n
        return None

    def _divided_by_length(self, n: Dim) -> tuple[Linear, Linear]:
        """The quotient and the remainder. Where n is 0 they have no meaning."""
        quotient, rest = self._split(n)
        if rest.low >= 0 and (rest - n).high < 0:
            return quotient, rest
        for d in sorted({gcd(k, n): None for k in rest.terms.values()}, key=hint, reverse=True):
            upper, small = rest._split(d)
            if d != 1 and small.low >= 0 and (small - d).high < 0:
                return quotient + upper // (n // d), upper % (n // d) * d + small
        dividend, divisor = rest.node(), UOp.const(n, self.dtype)
        divisor = divisor if n.low > 0 else divisor.maximum(1)
        return quotient + Linear.of(dividend // divisor), Linear.of(dividend % divisor)

    def __floordiv__(self, n: Size) -> Linear:
        """The floor of the quotient by n > 0."""
        if isinstance(n, Dim):
            return self._divided_by_length(n)[0]
        if not self.terms:  # A size stays a size, even where its remainder has loose bounds.
            return Linear(self.dtype, {}, self.constant // n)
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

    def __mod__(self, n: Size) -> Linear:
        """The remainder, in [0, n), of the division by n > 0."""
        if isinstance(n, Dim):
            return self._divided_by_length(n)[1]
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

    def below(self, limit: Size) -> UOp:
        """The bool node for `self < limit`, a constant if the bounds decide it."""
        if isinstance(limit, Dim):
            return gap.below(0) if (gap := self - limit).fits() else self.node() < limit
        if self.high < limit or self.low >= limit:
            return UOp.const(self.high < limit)
        if isinstance(self.constant, Dim):
            return self.node() < limit
        variable, bound = self - self.constant, limit - self.constant
        fixed = {abs(k) for k in self.terms.values() if not isinstance(k, Dim)}
        for d in sorted(fixed - {1}, reverse=True):
            quotient, rest = variable._split(d)
            # q * d + r < bound is q < ceil((bound - r) / d), which may not depend on r.
            if (top := -((rest.low - bound) // d)) == -((rest.high - bound) // d):
                variable, bound = quotient, top
                break
        inner = variable._lone(_FLOORDIV)
        if inner and inner[1] > 1 and (whole := Linear.of(inner[0])).fits():
            return whole.below(bound * inner[1])
        return variable.node() < bound if variable.fits() else self.node() < limit


def _extremes(terms: Mapping[UOp, Size], constant: Size) -> tuple[Size, Size]:
    """The least and the greatest value as sizes, which shows that i * n + j stays below m * n."""
    low = high = constant
    for term, factor in terms.items():
        least, most = term._bounds or bounds(term)
        if lowest(factor) < 0 < capacity(factor):
            corners = [k * x for k in (lowest(factor), capacity(factor)) for x in (least, most)]
            low, high = low + min(corners), high + max(corners)
            continue
        if term.op is Ops.RANGE and term.src[0].op is _DIM:
            most = term.src[0].arg - 1
        elif term.op is _FLOORMOD and term.src[1].op is _DIM and term.src[1].vmin > 0:
            most = term.src[1].arg - 1
        ends = factor * least, factor * most
        low, high = low + ends[lowest(factor) < 0], high + ends[lowest(factor) >= 0]
    return low, high


def _wrapped(number: Size, dtype: DType) -> Any:
    return number if isinstance(number, Dim) else convert(number, dtype)


def _divisor(term: UOp, op: Ops) -> int:
    """The n of `x op n` if that is a positive constant, and otherwise 0."""
    return max(int(term.src[1].arg), 0) if term.op is op and term.src[1].op is _CONST else 0


def _divided(x: UOp, n: int) -> UOp:
    """x // n, as one division even if x is a quotient."""
    m = _divisor(x, _FLOORDIV)
    return x.src[0] // (m * n) if 0 < m * n <= x.dtype.max else x // n


def _atom(node: UOp) -> Linear:
    if node.op is _DIM:
        return Linear(node.dtype, {}, node.arg)
    low, high = node._bounds or bounds(node)
    form = Linear(node.dtype, {}, int(low)) if low == high else Linear(node.dtype, {node: 1})
    if node.op is _CONST:  # Any other would make a cycle.
        object.__setattr__(node, "_linear", form)
    return form


def _is_sum(node: UOp) -> bool:
    op = node.op
    return op is _ADD or (op is _MUL and (node.src[1].op in _SIZES or node.src[0].op in _SIZES))


def _read(root: UOp) -> Linear | Literal[False]:
    """The form of a node, or False if it is too long. Each sum keeps its own, for its users."""
    if not _is_sum(root):
        return _atom(root)
    stack = [root]
    while root._linear is None:
        node = stack[-1]
        a, b = node.src
        if a._linear is None and _is_sum(a):
            stack.append(a)
            continue
        if b._linear is None and _is_sum(b):
            stack.append(b)
            continue
        left = _atom(a) if a._linear is None else a._linear
        right = _atom(b) if b._linear is None else b._linear
        form: Linear | Literal[False] = False
        if left and right:
            if node.op is _ADD:
                form = left + right
            else:
                form = left * right.constant if b.op in _SIZES else right * left.constant
            if form._is_unwieldy():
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
