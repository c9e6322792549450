"""Arithmetic on polynomials in several unknowns, with no opinion on what the unknowns are.

A polynomial maps each monomial to its coefficient, which is never 0. A monomial is a sorted tuple
of unknowns, in which a power is a repetition.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, Final

Monomial = tuple[Any, ...]
Polynomial = dict[Monomial, Any]

# In products of two terms. The sizes of real models take a few hundred, but the remainders of two
# sums of thirty terms can grow for minutes.
_MAX_EUCLID_WORK: Final = 20_000


def collected(terms: Iterable[tuple[Monomial, Any]]) -> Polynomial:
    """The sum of some terms."""
    total: Polynomial = {}
    for monomial, coefficient in terms:
        total[monomial] = total.get(monomial, 0) + coefficient
    return {monomial: coefficient for monomial, coefficient in total.items() if coefficient}


def difference(a: Polynomial, b: Polynomial) -> Polynomial:
    return collected([*a.items(), *[(monomial, -k) for monomial, k in b.items()]])


def product(a: Polynomial, b: Polynomial) -> Polynomial:
    return collected([(tuple(sorted(x + y)), j * k) for x, j in a.items() for y, k in b.items()])


def composed(a: Polynomial, image: Callable[[Any], Polynomial]) -> Polynomial:
    """`a` with a polynomial in place of each unknown."""
    parts = [functools.reduce(product, map(image, x), {(): k}) for x, k in a.items()]
    return collected([term for part in parts for term in part.items()])


def leading(a: Polynomial) -> Monomial:
    """The greatest monomial, in an order that multiplication keeps."""
    return max(a, key=lambda monomial: (len(monomial), monomial))


def quotient(a: Polynomial, b: Polynomial) -> Polynomial | None:
    """a / b, if that leaves no remainder and has integer coefficients."""
    # A long division that is going to fail can first produce exponentially many terms.
    if len(b) > 1 and (divisor := _sampled(b)) and _sampled(a) % divisor:
        return None
    result: Polynomial = {}
    first = leading(b)
    while a:
        rest = list(top := leading(a))
        if a[top] % b[first] or any(top.count(x) < first.count(x) for x in first):
            return None
        for unknown in first:
            rest.remove(unknown)
        result |= (step := {tuple(rest): a[top] // b[first]})
        a = difference(a, product(step, b))
    return result


def _sampled(a: Polynomial) -> int:
    """The value at some large integers, one for each unknown."""
    return sum([k * math.prod(map(hash, monomial)) for monomial, k in a.items()])


def common_divisor(a: Polynomial, b: Polynomial) -> Polynomial:
    """The greatest one, up to its sign. If that takes too long, the greatest of a single term."""
    try:
        return _euclid(a, b, [_MAX_EUCLID_WORK])
    except OverflowError:
        return _common_term(a, b)


def _common_term(a: Polynomial, b: Polynomial) -> Polynomial:
    monomials = [*a, *b]
    powers = {x: min([monomial.count(x) for monomial in monomials]) for x in monomials[0]}
    shared = tuple([x for x, power in powers.items() for _ in range(power)])
    return {shared: math.gcd(*a.values(), *b.values())}


def _euclid(a: Polynomial, b: Polynomial, work_left: list[int]) -> Polynomial:
    """Euclid's algorithm in one unknown, and so in the others."""
    if not a or not b:
        return a or b
    if len(a) == 1 or len(b) == 1:
        return _common_term(a, b)
    x = max([unknown for monomial in (*a, *b) for unknown in monomial])
    (a_content, a), (b_content, b) = _factored(a, x, work_left), _factored(b, x, work_left)
    while b:
        work_left[0] -= len(a) * len(b)
        if work_left[0] < 0:
            raise OverflowError
        above, below = _by_power(a, x), _by_power(b, x)
        if (gap := max(above) - max(below)) >= 0:
            step = product(above[max(above)], {(x,) * gap: 1})
            rest = difference(product(a, below[max(below)]), product(step, b))
            a = rest and _factored(rest, x, work_left)[1]
        a, b = b, a
    return product(_euclid(a_content, b_content, work_left), a)


def _by_power(a: Polynomial, x: Any) -> dict[int, Polynomial]:
    """The coefficient of each power of one unknown."""
    powers: dict[int, Polynomial] = {}
    for monomial, k in a.items():
        powers.setdefault(monomial.count(x), {})[tuple([y for y in monomial if y != x])] = k
    return powers


def _factored(a: Polynomial, x: Any, work_left: list[int]) -> tuple[Polynomial, Polynomial]:
    """The greatest factor that is free of x, and the rest."""
    content = functools.reduce(lambda a, b: _euclid(a, b, work_left), _by_power(a, x).values())
    return content, quotient(a, content) or {}


def interval(a: Polynomial, span: Callable[[Any], tuple[int, int]]) -> tuple[Any, Any]:
    """Bounds on the value, given those of each unknown.

    Each unknown is counted from its least value, which makes the bounds of (x - 2) * (y - 2) exact.
    """
    shifted = composed(a, lambda x: collected([((x,), 1), ((), span(x)[0])]))
    low = high = shifted.pop((), 0)
    for monomial, k in shifted.items():
        reach = k * math.prod([most - least for least, most in map(span, monomial)])
        low, high = low + min(reach, 0), high + max(reach, 0)
    return low, high
