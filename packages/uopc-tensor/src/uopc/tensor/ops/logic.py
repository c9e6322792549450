"""Comparisons, truth values, bit operations, and choosing between elements."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable
from typing import Final, Self

from uopc.ir import Ops, UOp, dtypes
from uopc.tensor.ops.alignment import aligned, broadcast_shape, stored_as, stretched
from uopc.tensor.ops.arguments import described, fitted
from uopc.tensor.ops.arithmetic import Arithmetic
from uopc.tensor.ops.base import Operand

_COMPARISONS: Final = {
    "eq": UOp.eq,
    "ne": UOp.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}
_SIGNS: Final = {Ops.AND: "&", Ops.OR: "|", Ops.XOR: "^", Ops.SHL: "<<", Ops.SHR: ">>"}


def _compare(a: UOp, b: UOp, name: str) -> UOp:
    compare: Callable[[UOp, UOp], UOp] = _COMPARISONS[name]
    if dtypes.u64 in (a.dtype, b.dtype) and any(x.dtype.is_int and x.dtype.min for x in (a, b)):
        # No type holds both. Their signs decide, or if neither is negative their sizes.
        signs = aligned(name, *[-(x < 0).cast(dtypes.i32) for x in (a, b)])
        sizes = aligned(name, a, b, dtype=dtypes.u64)
        return signs[0].eq(signs[1]).where(compare(*sizes), compare(*signs))
    return compare(*aligned(name, a, b))


def _bitwise(a: UOp, b: UOp, op: Ops, swapped: bool = False) -> UOp:
    operands = aligned(_SIGNS[op], *((b, a) if swapped else (a, b)))
    dtype = operands[0].dtype
    if dtype.is_float or (dtype is dtypes.bool and op in (Ops.SHL, Ops.SHR)):
        raise TypeError(f"{_SIGNS[op]}: needs integers, got {described(a, b)}")
    return UOp(op, operands)


def _invert(x: UOp) -> UOp:
    if x.dtype.is_float:
        raise TypeError(f"~: needs integers or bools, got {described(x)}")
    return ~x


def _logical(a: UOp, b: UOp, op: Ops) -> UOp:
    return UOp(op, aligned(f"logical_{op.name.lower()}", a, b, dtype=dtypes.bool))


def _logical_not(x: UOp) -> UOp:
    return ~x.cast(dtypes.bool)


def _isnan(x: UOp) -> UOp:
    return x.ne(x)


def _isinf(x: UOp) -> UOp:
    return x.eq(x.dtype.max) | x.eq(x.dtype.min) if x.dtype.is_float else x.ne(x)


def _isfinite(x: UOp) -> UOp:
    return (x < x.dtype.max) & (x > x.dtype.min) if x.dtype.is_float else x.eq(x)


def _where(condition: UOp, yes: UOp, no: UOp) -> UOp:
    shape = broadcast_shape("where", condition.shape, yes.shape, no.shape)
    yes, no = (stretched("where", x, shape) for x in aligned("where", yes, no))
    return stretched("where", condition, shape).where(yes, no)


def _truth(x: UOp) -> UOp:
    return x.cast(dtypes.bool)


def _masked_fill(x: UOp, mask: UOp, value: UOp) -> UOp:
    if mask.dtype is not dtypes.bool:
        raise TypeError(f"masked_fill: the mask must be bool, got {described(mask)}")
    if value.dtype.is_float and not x.dtype.is_float:
        raise TypeError(f"masked_fill: cannot put a float into {described(x)}; cast it first")
    shape = broadcast_shape("masked_fill", x.shape, mask.shape)
    fill = stretched("masked_fill", stored_as("masked_fill", value, x.dtype), shape)
    return stretched("masked_fill", mask, shape).where(fill, stretched("masked_fill", x, shape))


def _is_data(other: object) -> bool:
    return isinstance(other, numbers.Real | list | tuple) or hasattr(other, "shape")


class Logic(Arithmetic):
    """`== != < <= > >=` give bool tensors. `& | ^ ~ << >>` act on bits."""

    __slots__ = ()
    __hash__ = object.__hash__

    def __eq__(self, other: Operand) -> Self:  # type: ignore[override]
        return self.eq(other) if _is_data(other) else NotImplemented

    def __ne__(self, other: Operand) -> Self:  # type: ignore[override]
        return self.ne(other) if _is_data(other) else NotImplemented

    def __lt__(self, other: Operand) -> Self:
        return self._apply(_compare, other, name="lt")

    def __le__(self, other: Operand) -> Self:
        return self._apply(_compare, other, name="le")

    def __gt__(self, other: Operand) -> Self:
        return self._apply(_compare, other, name="gt")

    def __ge__(self, other: Operand) -> Self:
        return self._apply(_compare, other, name="ge")

    def __and__(self, other: Operand) -> Self:
        return self._apply(_bitwise, other, op=Ops.AND)

    def __or__(self, other: Operand) -> Self:
        return self._apply(_bitwise, other, op=Ops.OR)

    def __xor__(self, other: Operand) -> Self:
        return self._apply(_bitwise, other, op=Ops.XOR)

    def __lshift__(self, other: Operand) -> Self:
        return self._apply(_bitwise, other, op=Ops.SHL)

    def __rshift__(self, other: Operand) -> Self:
        return self._apply(_bitwise, other, op=Ops.SHR)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __rlshift__(self, other: Operand) -> Self:
        return self._apply(_bitwise, other, op=Ops.SHL, swapped=True)

    def __rrshift__(self, other: Operand) -> Self:
        return self._apply(_bitwise, other, op=Ops.SHR, swapped=True)

    def __iand__(self, other: Operand) -> Self:
        return self._update("&=", self & other)

    def __ior__(self, other: Operand) -> Self:
        return self._update("|=", self | other)

    def __ixor__(self, other: Operand) -> Self:
        return self._update("^=", self ^ other)

    def __ilshift__(self, other: Operand) -> Self:
        return self._update("<<=", self << other)

    def __irshift__(self, other: Operand) -> Self:
        return self._update(">>=", self >> other)

    def __invert__(self) -> Self:
        return self._apply(_invert)

    def eq(self, other: Operand) -> Self:
        """Whether each pair of elements is equal. NaN equals nothing."""
        return self._apply(_compare, other, name="eq")

    def ne(self, other: Operand) -> Self:
        """Whether each pair of elements differs."""
        return self._apply(_compare, other, name="ne")

    def logical_not(self) -> Self:
        """Whether each element is zero."""
        return self._apply(_logical_not)

    def logical_and(self, other: Operand) -> Self:
        """Whether both elements of each pair are nonzero."""
        return self._apply(_logical, other, op=Ops.AND)

    def logical_or(self, other: Operand) -> Self:
        """Whether either element of each pair is nonzero."""
        return self._apply(_logical, other, op=Ops.OR)

    def logical_xor(self, other: Operand) -> Self:
        """Whether exactly one element of each pair is nonzero."""
        return self._apply(_logical, other, op=Ops.XOR)

    def isnan(self) -> Self:
        """Whether each element is NaN."""
        return self._apply(_isnan)

    def isinf(self) -> Self:
        """Whether each element is inf or -inf."""
        return self._apply(_isinf)

    def isfinite(self) -> Self:
        """Whether each element is neither infinite nor NaN."""
        return self._apply(_isfinite)

    def where(self, a: Operand, b: Operand) -> Self:
        """`a` where this tensor is true (or nonzero), and `b` elsewhere. All three broadcast."""
        if self.dtype is dtypes.bool:
            return self._apply(_where, a, b)
        is_a_bool, is_b_bool = (getattr(x, "dtype", None) is dtypes.bool for x in (a, b))
        if is_a_bool and not is_b_bool:
            raise TypeError("where: the condition comes first, as in condition.where(a, b)")
        return self._apply(_truth)._apply(_where, a, b)

    def masked_fill(self, mask: Operand, value: Operand) -> Self:
        """This tensor with `value` wherever the bool `mask` is true. The dtype stays."""
        return self._apply(_masked_fill, mask, fitted(value, self.dtype))
