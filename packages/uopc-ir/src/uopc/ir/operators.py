"""The Python operators that are spelled alike for a node and for a pattern of nodes."""

from __future__ import annotations

from typing import Self

from uopc.ir.dtype import Number
from uopc.ir.ops import Ops
from uopc.ir.sizes import Dim


class Operators:
    """A subclass says how an operation is applied, and what a number beside it stands for."""

    __slots__ = ()

    def apply(self, op: Ops, *others: Self | Number | Dim) -> Self:
        raise NotImplementedError

    def _like(self, other: Self | Number | Dim) -> Self:
        raise NotImplementedError

    def __truediv__(self, other: Self | Number | Dim) -> Self:
        return self.apply(Ops.DIV, other)

    def __floordiv__(self, other: Self | Number | Dim) -> Self:
        return self.apply(Ops.FLOORDIV, other)

    def __mod__(self, other: Self | Number | Dim) -> Self:
        return self.apply(Ops.FLOORMOD, other)

    def __pow__(self, other: Self | Number | Dim) -> Self:
        return self.apply(Ops.POW, other)

    def __and__(self, other: Self | Number | Dim) -> Self:
        return self.apply(Ops.AND, other)

    def __or__(self, other: Self | Number | Dim) -> Self:
        return self.apply(Ops.OR, other)

    def __xor__(self, other: Self | Number | Dim) -> Self:
        return self.apply(Ops.XOR, other)

    def __lshift__(self, other: Self | Number | Dim) -> Self:
        return self.apply(Ops.SHL, other)

    def __rshift__(self, other: Self | Number | Dim) -> Self:
        return self.apply(Ops.SHR, other)

    def __lt__(self, other: Self | Number | Dim) -> Self:
        return self.apply(Ops.CMPLT, other)

    def __gt__(self, other: Self | Number | Dim) -> Self:
        return self._like(other) < self

    def __rtruediv__(self, other: Number | Dim) -> Self:
        return self._like(other) / self

    def __rfloordiv__(self, other: Number | Dim) -> Self:
        return self._like(other) // self

    def __rmod__(self, other: Number | Dim) -> Self:
        return self._like(other) % self

    def __rpow__(self, other: Number | Dim) -> Self:
        return self._like(other) ** self

    def __rlshift__(self, other: Number | Dim) -> Self:
        return self._like(other) << self

    def __rrshift__(self, other: Number | Dim) -> Self:
        return self._like(other) >> self

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def ne(self, other: Self | Number | Dim) -> Self:
        """Whether the elements differ."""
        return self.apply(Ops.CMPNE, other)
