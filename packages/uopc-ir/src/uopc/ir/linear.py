"""Integer expressions as linear forms: a constant plus multiples of terms that are not sums.

This is the arithmetic under the index rules, and lowering builds its addresses with it. A `Linear`
denotes an exact integer. The node it came from has the same value modulo its type's range, and
exactly that value if `fits()`; `//`, `%` and `below` are only valid for such forms.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Final

from uopc.ir.dtype import DType, convert
from uopc.ir.node import UOp
from uopc.ir.ops import Ops

# How many nodes `Linear.of` looks through. It keeps the work on a long chain linear in its length.
_MAX_NODES: Final = 96
# How many of the nodes under a term decide its place in a sum.
_RANKED_NODES: Final = 24


class Linear:
    """`constant + sum(factor * term)` over scalar nodes of one integer dtype. Immutable."""

    __slots__ = ("constant", "dtype", "terms")

    def __init__(self, dtype: DType, terms: Mapping[UOp, int], constant: int = 0) -> None:
        self.dtype: Final = dtype
        self.terms: Final = terms
        self.constant: Final = constant

    @staticmethod
    def of(root: UOp) -> Linear:
        """The linear form of a scalar integer node. Of a very long sum, parts stay as terms."""
        return Linear._read(root)[0]

    @staticmethod
    def of_short(root: UOp) -> Linear | None:
        """The linear form, or None if the sum is too long to be taken apart completely."""
        form, complete = Linear._read(root)
        return form if complete else None

    @staticmethod
    def _read(root: UOp) -> tuple[Linear, bool]:
        terms: dict[UOp, int] = {}
        constant, budget = 0, _MAX_NODES
        stack = [(root, 1)]
        while stack:
            node, factor = stack.pop()
            op, src = node.op, node.src
            budget -= 1
            if op is Ops.CONST:
                constant += factor * node.arg
            elif op is Ops.ADD and budget > 0:
                stack += ((src[1], factor), (src[0], factor))
            elif op is Ops.MUL and budget > 0 and src[1].op is Ops.CONST:
                stack.append((src[0], factor * src[1].arg))
            elif op is Ops.MUL and budget > 0 and src[0].op is Ops.CONST:
                stack.append((src[1], factor * src[0].arg))
            elif node.vmin == node.vmax:
                constant += factor * node.vmin
            else:
                terms[node] = terms.get(node, 0) + factor
        return Linear(root.dtype, {term: k for term, k in terms.items() if k}, constant), budget > 0

    def node(self) -> UOp:
        """The form as a node. Loop counters come outermost first, so that partial sums hoist."""
        total: UOp | None = None
        for term, factor in sorted(self.terms.items(), key=lambda item: _rank(item[0])):
            part = term if factor == 1 else term * convert(factor, self.dtype)
            total = part if total is None else total + part
        constant = convert(self.constant, self.dtype)
        if total is None:
            return UOp.const(constant, self.dtype)
        return total + constant if constant else total

    @property
    def low(self) -> int:
        return self.constant + sum(
            [k * (t.vmin if k > 0 else t.vmax) for t, k in self.terms.items()]
        )

    @property
    def high(self) -> int:
        return self.constant + sum(
            [k * (t.vmax if k > 0 else t.vmin) for t, k in self.terms.items()]
        )

    def fits(self) -> bool:
        """Whether every value lies within the dtype, so that the node does not wrap around."""
        return self.dtype.min <= self.low and self.high <= self.dtype.max

    def __add__(self, other: Linear | int) -> Linear:
        if isinstance(other, int):
            return Linear(self.dtype, self.terms, self.constant + other)
        terms = dict(self.terms)
        for term, factor in other.terms.items():
            if total := terms.get(term, 0) + factor:
                terms[term] = total
            else:
                del terms[term]
        return Linear(self.dtype, terms, self.constant + other.constant)

    def __mul__(self, factor: int) -> Linear:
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

    def _lone(self, op: Ops) -> tuple[UOp, int] | None:
        """(x, n) if the form is just `x op n` for a constant n > 0."""
        if len(self.terms) == 1 and not self.constant:
            ((term, factor),) = self.terms.items()
            if (
                factor == 1
                and term.op is op
                and term.src[1].op is Ops.CONST
                and term.src[1].arg > 0
            ):
                return term.src[0], int(term.src[1].arg)
        return None

    def __floordiv__(self, n: int) -> Linear:
        """The floor of the quotient by n > 0."""
        quotient, rest = self._split(n)
        if rest.low // n == rest.high // n:
            return quotient + rest.low // n
        if factored := rest._factored(n):
            return quotient + factored[1] // (n // factored[0])
        if not rest.fits() or rest.low < 0 <= self.low:
            return Linear.of(self.node() // n)
        if (inner := rest._lone(Ops.FLOORDIV)) and inner[1] * n <= self.dtype.max:
            return quotient + Linear.of(inner[0] // (inner[1] * n))
        return quotient + Linear.of(rest.node() // n)

    def __mod__(self, n: int) -> Linear:
        """The remainder, in [0, n), of the division by n > 0."""
        rest = self._split(n)[1]
        if rest.low // n == rest.high // n:
            return rest - rest.low // n * n
        if factored := rest._factored(n):
            d, quotient, small = factored
            return quotient % (n // d) * d + small
        if not rest.fits() or rest.low < 0 <= self.low:
            return Linear.of(self.node() % n)
        if (inner := rest._lone(Ops.FLOORMOD)) and inner[1] % n == 0:
            return Linear.of(inner[0] % n)
        return Linear.of(rest.node() % n)

    def joined(self) -> Linear:
        """The form with each pair `x // n * n + x % n` put back together as x."""
        form = self
        while pair := next(filter(None, map(form._pair, form.terms)), None):
            form = pair
        return form

    def _pair(self, term: UOp) -> Linear | None:
        if term.op is not Ops.FLOORMOD or term.src[1].op is not Ops.CONST or term.src[1].arg <= 0:
            return None
        whole, n, factor = Linear.of(term.src[0]), int(term.src[1].arg), self.terms[term]
        if not whole.fits():
            return None
        quotient = whole // n
        if not quotient.terms or any(
            self.terms.get(part) != k * n * factor for part, k in quotient.terms.items()
        ):
            return None
        return self + (whole - quotient * n - Linear(self.dtype, {term: 1})) * factor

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
        return variable.node() < bound if variable.fits() else self.node() < limit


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
