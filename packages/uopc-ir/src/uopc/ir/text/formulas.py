"""The formulas of sizes in `.uir`, such as `(n + 1) // 2`: their grammar, and limits on them.

A product of sums grows exponentially when it is multiplied out, so each is measured beforehand.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from typing import Final

from uopc.ir.errors import UOpError
from uopc.ir.sizes import Dim, Size, lengths_in
from uopc.ir.sizes.formulas import extent

MAX_LENGTHS: Final = 1000  # in a file
# These hold for a size, and for the product of the sizes of a shape. Attention over the pixels of
# a batch of images has 3 lengths, degree 5 and some 500 terms.
MAX_LENGTHS_IN_FORMULA: Final = 12
MAX_DEGREE: Final = 12
MAX_TERMS: Final = 1024
MAX_QUOTIENT_DEPTH: Final = 16
MAX_PARENTHESES: Final = 2 * MAX_QUOTIENT_DEPTH + 2  # A quotient is printed with up to two pairs.
# Formulas of a few terms cost about as much as any line. Longer ones share an allowance.
SHORT_TERMS: Final = 16
MAX_TERMS_IN_FILE: Final = 100_000

_PIECE: Final = re.compile(r"[\w.]+|//|\S")
_INTEGER: Final = re.compile(r"[0-9]+|(0[xX])[0-9a-fA-F]+")


class Formulas:
    """The lengths that a file has declared so far, and the work that its formulas have taken."""

    def __init__(self) -> None:
        self.lengths: dict[str, Dim] = {}
        self._charged: set[object] = set()
        self._terms = 0
        self._pieces: list[str] = []

    def declare(self, length: Dim) -> None:
        if len(self.lengths) == MAX_LENGTHS:
            raise UOpError(f"a file has at most {MAX_LENGTHS} lengths")
        self.lengths[repr(length)] = length

    def read(self, tokens: Sequence[str]) -> Size:
        """The size that these tokens spell, with Python's precedence."""
        self._pieces = ["", *reversed(_PIECE.findall(" ".join(tokens)))]
        size = self._sum(0)
        if self._pieces[-1]:
            raise self._expected("+, -, *, // or %")
        return size

    def admit(self, factors: Iterable[Size], work: object = None) -> None:
        """Refuse sizes whose product would be beyond a limit. Equal `work` is counted once."""
        sizes = tuple([size for size in factors if isinstance(size, Dim)])
        if (sizes, work) in self._charged:
            return
        extents = [extent(size) for size in sizes]
        terms = math.prod([x.terms for x in extents])
        for found, most, what in (
            (terms, MAX_TERMS, "terms, once it is multiplied out"),
            (sum([x.degree for x in extents]), MAX_DEGREE, "lengths multiplied together"),
            (max([x.depth for x in extents], default=0), MAX_QUOTIENT_DEPTH, "nested quotients"),
            (len(lengths_in(sizes)), MAX_LENGTHS_IN_FORMULA, "different lengths"),
        ):
            if found > most:
                raise UOpError(f"a size, or the product of a shape, has at most {most} {what}")
        if any(x.largest_number >> 64 for x in extents):
            raise UOpError("the numbers in a size must be below 2**64")
        self._charged.add((sizes, work))
        self._terms += terms if terms > SHORT_TERMS else 0
        if self._terms > MAX_TERMS_IN_FILE:
            raise UOpError(f"a file's long sizes have at most {MAX_TERMS_IN_FILE} terms in all")

    def _admitted(self, size: Size) -> Size:
        if not isinstance(size, Dim) and abs(size) >> 64:
            raise UOpError("the numbers in a size must be below 2**64")
        self.admit([size])
        return size

    def _expected(self, wanted: str) -> UOpError:
        found = ascii(self._pieces[-1][:40]) if self._pieces[-1] else "the end of the size"
        return UOpError(f"expected {wanted}, got {found}")

    def _sum(self, depth: int) -> Size:
        total = self._product(depth)
        while self._pieces[-1] in ("+", "-"):
            sign = 1 if self._pieces.pop() == "+" else -1
            total = self._admitted(total + self._product(depth) * sign)
        return total

    def _product(self, depth: int) -> Size:
        value = self._factor(depth)
        while self._pieces[-1] in ("*", "//", "%"):
            operator, other = self._pieces.pop(), self._factor(depth)
            if operator == "*":
                self.admit([value, other])
                value = self._admitted(value * other)
            elif isinstance(other, Dim) or other <= 0:
                raise UOpError(f"a size is divided only by a positive integer, not by {other}")
            else:
                value = self._admitted(value // other if operator == "//" else value % other)
        return value

    def _factor(self, depth: int) -> Size:
        sign = -1 if self._pieces[-1] in ("+", "-") and self._pieces.pop() == "-" else 1
        value: Size
        if (piece := self._pieces[-1]) == "(":
            if depth == MAX_PARENTHESES:
                raise UOpError(f"parentheses nest at most {MAX_PARENTHESES} deep")
            self._pieces.pop()
            value = self._sum(depth + 1)
            if self._pieces[-1] != ")":
                raise self._expected("')'")
        elif piece in self.lengths:
            value = self.lengths[piece]
        elif match := _INTEGER.fullmatch(piece):
            value = self._admitted(int(piece, 16 if match[1] else 10))
        elif piece.isidentifier():
            raise UOpError(undeclared(piece))
        else:
            raise self._expected("an integer, a length or '('")
        self._pieces.pop()
        return value * sign


def undeclared(word: str) -> str:
    name = word[:40]
    return f"{name} is not a length; declare it above, as in: {name} = length : capacity=512"
