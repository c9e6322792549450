"""How large the formula of a size is, which decides the time that its bounds and products take."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

from uopc.ir.sizes.dims import Size, polynomial, size_of


class Extent(NamedTuple):
    """The measures of a formula.

    `terms` are counted as bounds see them: multiplied out, with a length that cannot be 0 as two
    terms, and a quotient as one more than its dividend. `depth` is how deep quotients nest.
    """

    terms: int
    degree: int
    depth: int
    largest_number: int


@functools.lru_cache(maxsize=4096)
def extent(size: Size) -> Extent:
    terms = degree = depth = largest = 0
    for monomial, coefficient in polynomial(size).items():
        factors = [_of_unknown(unknown) for unknown in monomial]
        terms += math.prod([x.terms for x in factors])
        degree = max(degree, sum([x.degree for x in factors]))
        depth = max([depth, *[x.depth for x in factors]])
        largest = max([largest, abs(coefficient), *[x.largest_number for x in factors]])
    return Extent(terms, degree, depth, largest)


def _of_unknown(unknown: Any) -> Extent:
    if not unknown.kind:
        return Extent(2 if unknown.low else 1, 1, 0, 0)
    terms, degree, depth, largest = extent(size_of(dict(unknown.terms)))
    return Extent(terms + 1, degree, depth + 1, max(largest, unknown.divisor))
