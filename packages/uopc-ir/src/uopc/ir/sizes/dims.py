"""`Dim`: a size that is a polynomial in run-time lengths, and in quotients of such by constants.

Arithmetic gives a plain int whenever the lengths cancel. `==` and `hash` compare formulas, so `n`
is not `5`, whatever it will be. A question about the value, such as `n < 5`, `bool(n)`, `int(n)` or
`equal(n, 5)`, is answered by the bounds if they decide it, and otherwise only within `assuming`.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from fractions import Fraction
from typing import Any, Final, NamedTuple, TypeAlias

from uopc.ir.errors import UOpError
from uopc.ir.sizes import polynomials
from uopc.ir.sizes.polynomials import Monomial, Polynomial, collected

Size: TypeAlias = "int | Dim"
Terms = tuple[tuple[Monomial, int], ...]
_LENGTH, _QUOTIENT, _REMAINDER = range(3)
_CACHED: Final = 1 << 14


class UndecidedError(UOpError):
    """The answer depends on a length that is not known yet."""


class _Length(NamedTuple):
    kind: int
    name: str
    low: int
    high: int
    hint: int


class _Division(NamedTuple):
    """The quotient or the remainder of a sum of positive terms."""

    kind: int
    terms: Terms
    divisor: int


class Dim:
    """A run-time length from `low` to `capacity`, both included, or a size computed from such.

    Code is tuned for the size `hint`, which by default is the capacity. Only scratch memory and the
    width of indices depend on the capacity. Within one graph, a name stands for one length.
    """

    _terms: Terms
    _hash: int

    def __new__(cls, name: str, capacity: int, *, hint: int | None = None, low: int = 0) -> Dim:
        if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
            raise UOpError(f"Dim: the name must be an ASCII identifier, got {name!r}")
        numbers = (low, capacity if hint is None else hint, capacity)
        if set(map(type, numbers)) != {int} or not 0 <= low <= numbers[1] <= capacity < 1 << 63:
            raise UOpError(f"Dim: needs integers with 0 <= low <= hint <= capacity, got {numbers}")
        return _dim((((_Length(_LENGTH, name, low, capacity, numbers[1]),), 1),))

    def __reduce__(self) -> tuple[object, ...]:
        return _dim, (self._terms,)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self._terms == other._terms if type(other) is Dim else NotImplemented

    def __repr__(self) -> str:
        return _text(self._terms)

    @property
    def name(self) -> str | None:
        """The name of a length, and None for a size that is computed from lengths."""
        return repr(self) if self.lengths == (self,) else None

    @functools.cached_property
    def lengths(self) -> tuple[Dim, ...]:
        """The lengths that it is computed from."""
        found: dict[Dim, None] = {}
        for x in [x for monomial, _ in self._terms for x in monomial]:
            inner = _dim(x.terms).lengths if x.kind else [_dim((((x,), 1),))]
            found |= dict.fromkeys(inner)
        return tuple(found)

    @property
    def low(self) -> int:
        """A value that it is never below."""
        return self._bounds[0]

    @property
    def capacity(self) -> int:
        """A value that it is never above."""
        return self._bounds[1]

    @functools.cached_property
    def hint(self) -> int:
        """Its value when each length has its hint."""
        return operator.index(_evaluated(self._terms, None))

    @functools.cached_property
    def _bounds(self) -> tuple[int, int]:
        plain = dict(self._terms)
        low, high = polynomials.interval(plain, _span)
        if any(x.kind for monomial in plain for x in monomial):
            # Spelling out the quotients shows that n - 2 * (n // 2) is at most 1.
            least, most = polynomials.interval(polynomials.composed(plain, _spelled_out), _span)
            low, high = max(low, math.ceil(least)), min(high, math.floor(most))
        return low, high

    def at(self, lengths: Mapping[str, Size]) -> Size:
        """The size when the named lengths are these. Any others stay."""
        return _evaluated(self._terms, lengths)

    def __add__(self, other: Size) -> Size:
        return _sum(self, other) if isinstance(other, int | Dim) else NotImplemented

    def __mul__(self, other: Size) -> Size:
        return _product(self, other) if isinstance(other, int | Dim) else NotImplemented

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return _product(self, -1)

    def __sub__(self, other: Size) -> Size:
        return self + -other if isinstance(other, int | Dim) else NotImplemented

    def __rsub__(self, other: int) -> Size:
        return -self + other if isinstance(other, int) else NotImplemented

    def __floordiv__(self, other: Size) -> Size:
        return _floored(self, other) if isinstance(other, int | Dim) else NotImplemented

    def __rfloordiv__(self, other: int) -> Size:
        return _floored(other, self) if isinstance(other, int) else NotImplemented

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other if isinstance(other, int | Dim) else NotImplemented

    def __rmod__(self, other: int) -> Size:
        return other - other // self * self if isinstance(other, int) else NotImplemented

    def __lt__(self, other: Size | float) -> bool:
        if isinstance(other, float) and math.isnan(other):
            return False
        return not self >= other if isinstance(other, int | float | Dim) else NotImplemented

    def __gt__(self, other: Size | float) -> bool:
        if isinstance(other, float) and math.isnan(other):
            return False
        return not self <= other if isinstance(other, int | float | Dim) else NotImplemented

    def __le__(self, other: Size | float) -> bool:
        if isinstance(other, float):
            return self <= math.floor(other) if math.isfinite(other) else other > 0
        return _holds(other - self) if isinstance(other, int | Dim) else NotImplemented

    def __ge__(self, other: Size | float) -> bool:
        if isinstance(other, float):
            return self >= math.ceil(other) if math.isfinite(other) else other < 0
        return _holds(self - other) if isinstance(other, int | Dim) else NotImplemented

    def __bool__(self) -> bool:
        return not equal(self, 0)

    def __index__(self) -> int:
        value = self.low if self.low == self.capacity else _assumed(self)
        equal(self, value)
        return value


_ASSUMED: Final[ContextVar[tuple[Mapping[str, int], dict[Dim, None]] | None]] = ContextVar(
    "uopc.assumed", default=None
)


@contextmanager
def assuming(lengths: Mapping[str, int]) -> Iterator[dict[Dim, None]]:
    """Answer questions about sizes as if the named lengths were these.

    The keys of what this gives collect conditions: wherever none of those sizes is negative, every
    answer would have been the same.
    """
    conditions: dict[Dim, None] = {}
    token = _ASSUMED.set((lengths, conditions))
    try:
        yield conditions
    finally:
        _ASSUMED.reset(token)


def equal(a: Size, b: Size) -> bool:
    """Whether two sizes have the same value, which `==` does not ask."""
    gap = a - b
    if not isinstance(gap, Dim):
        return gap == 0
    if gap.low < 0 < gap.capacity and _assumed(gap):
        return not _holds(gap * gap - 1)
    return _holds(gap) and _holds(-gap)


def assumptions() -> Mapping[str, int] | None:
    """The lengths that the innermost `assuming` was given."""
    return None if (assumed := _ASSUMED.get()) is None else assumed[0]


def guess(size: Size) -> int:
    """The assumed value, or else the hint, on no condition: to choose between two right ways."""
    size = size.at(assumptions() or {}) if isinstance(size, Dim) else size
    return size.hint if isinstance(size, Dim) else size


def _assumed(size: Dim) -> int:
    assumed = _ASSUMED.get()
    if assumed is None or isinstance(value := size.at(assumed[0]), Dim):
        raise UndecidedError(f"this depends on the value of {size}, which is not known yet")
    return value


def _holds(size: Size) -> bool:
    """Whether a size is at least 0."""
    if not isinstance(size, Dim):
        return size >= 0
    if size.low >= 0 or size.capacity < 0:
        return size.low >= 0
    holds, assumed = _assumed(size) >= 0, _ASSUMED.get()
    condition = size if holds else -1 - size
    assert assumed is not None
    assert isinstance(condition, Dim)
    assumed[1][condition] = None
    return holds


def polynomial(size: Size) -> Polynomial:
    return dict(size._terms) if isinstance(size, Dim) else collected([((), int(size))])


def size_of(terms: Polynomial) -> Size:
    return _dim(tuple(sorted(terms.items()))) if any(terms) else int(terms.get((), 0))


@functools.lru_cache(maxsize=_CACHED)
def _dim(terms: Terms) -> Dim:
    dim = object.__new__(Dim)
    dim._terms, dim._hash = terms, hash(terms)
    return dim


@functools.lru_cache(maxsize=_CACHED)
def _sum(a: Dim, b: Size) -> Size:
    return size_of(collected([*a._terms, *polynomial(b).items()]))


@functools.lru_cache(maxsize=_CACHED)
def _product(a: Dim, b: Size) -> Size:
    return size_of(polynomials.product(polynomial(a), polynomial(b)))


def _floored(a: Size, b: Size) -> Size:
    """a // b. A factor that they share is cancelled, as if it could not be 0."""
    if isinstance(b, Dim):
        a, b = _cancelled(a, b)
    divisor = operator.index(b)
    return _divided(a, divisor) if isinstance(a, Dim) else a // divisor


@functools.lru_cache(maxsize=_CACHED)
def _cancelled(a: Size, b: Dim) -> tuple[Size, ...]:
    both = polynomial(a), polynomial(b)
    shared = polynomials.common_divisor(*both)
    return tuple([size_of(polynomials.quotient(x, shared) or {}) for x in both])


@functools.lru_cache(maxsize=_CACHED)
def _divided(a: Dim, n: int) -> Size:
    """a // n, in a form that makes most equal quotients one formula."""
    terms = polynomial(a)
    if n < 0:
        return -a // -n
    if a.low // n == a.capacity // n:
        return a.low // n
    if sum([k for x, k in terms.items() if x]) < 0:  # The form must not depend on the names.
        return -((n - 1 - a) // n)
    whole = size_of(collected([(x, k // n) for x, k in terms.items()]))
    rest = collected([(x, k % n) for x, k in terms.items()])
    constant = rest.pop((), 0)
    shared = math.gcd(n, *rest.values())
    part, n = size_of({x: k // shared for x, k in rest.items()}) + constant // shared, n // shared
    if not isinstance(part, Dim) or part.low // n == part.capacity // n:
        return whole + (part.low if isinstance(part, Dim) else part) // n
    (inner, *factors), k = part._terms[-1]
    if len(rest) == 1 and k == 1 and not factors and inner.kind:
        dividend: Size = _dim(inner.terms) + constant // shared * inner.divisor
        return whole + dividend // int(inner.divisor * n)
    return whole + _dim((((_Division(_QUOTIENT, part._terms, n),), 1),))


def _span(x: Any) -> tuple[int, int]:
    if x.kind == _QUOTIENT:
        return _dim(x.terms).low // x.divisor, _dim(x.terms).capacity // x.divisor
    return (0, x.divisor - 1) if x.kind == _REMAINDER else (x.low, x.high)


def _spelled_out(x: Any) -> Polynomial:
    """An unknown without quotients: a // n is (a - a % n) / n."""
    if x.kind != _QUOTIENT:
        return {(x,): 1}
    whole = polynomials.composed(dict(x.terms), _spelled_out) | {(x._replace(kind=_REMAINDER),): -1}
    return {monomial: Fraction(k, x.divisor) for monomial, k in whole.items()}


def _evaluated(terms: Terms, lengths: Mapping[str, Any] | None) -> Size:
    """With None, each length has its hint."""
    total: Size = 0
    for monomial, coefficient in terms:
        value: Size = coefficient
        for x in monomial:
            if x.kind:
                factor = _evaluated(x.terms, lengths) // x.divisor
            elif (factor := x.hint if lengths is None else lengths.get(x.name)) is None:
                factor = _dim((((x,), 1),))
            value = factor if value == 1 else factor * value
        total = value if total == 0 else value + total
    return total


def _text(terms: Terms) -> str:
    """As Python would read it. No dividend is negative, so C would divide alike."""
    text = ""
    for monomial, k in sorted(terms, key=lambda term: (term[1] < 0, -len(term[0]))):
        factors = [str(abs(k))] * (abs(k) != 1 or not monomial)
        for x in monomial:
            if not x.kind:
                factors.append(x.name)
                continue
            inner = _text(x.terms)
            inner = f"{f'({inner})' if len(x.terms) > 1 else inner} // {x.divisor}"
            is_alone = len(monomial) == 1 and (k == 1 or (k == -1 and text))
            factors.append(inner if is_alone else f"({inner})")
        sign = (" - " if k < 0 else " + ") if text else "-" * (k < 0)
        text += sign + " * ".join(factors)
    return text
