"""What code sees of a run-time length while `jit` traces it under `assuming`.

A `Length` acts as an int and a `LazyFloat` as a float. Arithmetic on them stays a formula, and a
comparison of Lengths records a condition. Whatever needs the number itself *pins* it: it gets the
assumed value, on the condition that the length has just that value. Neither is a subclass of what
it stands for, since C code would then read the number without asking. One that outlives its
`assuming` acts as the number that it stood for.
"""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Final

import numpy as np

from uopc.ir.sizes import Dim, Size, assumptions, equal, lowest

_Binary = Callable[[Any, Any], Any]
_PLAIN: Final = (int, bool, float)
# A higher power of a length outgrows every integer type.
_MAX_EXPONENT: Final = 8
# Below this, a quotient of integers never rounds to a whole number that it is not.
_EXACT_IN_FLOAT: Final = 1 << 53


@dataclass(frozen=True)
class Formula:
    """A Python float that is computed from lengths. Each side is a number, a Dim or a Formula."""

    function: _Binary
    left: Any
    right: Any

    def at(self, lengths: Mapping[str, int]) -> float:
        """Its value, to the bit as Python would have computed it from these ints."""
        sides = [x.at(lengths) if type(x) in (Dim, Formula) else x for x in (self.left, self.right)]
        return float(self.function(*sides))


def _value(number: Any) -> Any:
    """A number, a Dim or a Formula as a number, which pins it."""
    if type(number) is Formula:
        return float(number.function(_value(number.left), _value(number.right)))
    return operator.index(number) if type(number) is Dim else number


def _pinning(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(*arguments: Any) -> Any:
        return function(*[_value(raw(x)) if type(x) in SYMBOLIC else x for x in arguments])

    return method


def _has_formula(number: Any) -> bool:
    """Whether a number can be part of a formula. NaN, which has no bounds, cannot."""
    if type(number) in SYMBOLIC:
        return bool(number._is_open)
    return type(number) in _PLAIN and bool(number == number)


def _operator(function: _Binary, swapped: bool = False) -> _Binary:
    def method(self: _Symbolic, other: Any) -> Any:
        if not isinstance(other, numbers.Number):
            return NotImplemented
        a, b = (other, self) if swapped else (self, other)
        if _has_formula(a) and _has_formula(b):
            whole = isinstance(a, int) and isinstance(b, int) and function is not operator.truediv
            if (result := (_on_integers if whole else _on_floats)(function, a, b)) is not None:
                return result
        return _pinning(function)(a, b)

    return method


def _both_ways(function: _Binary) -> tuple[_Binary, _Binary]:
    return _operator(function), _operator(function, swapped=True)


class _Symbolic:
    """What the two kinds share. An operation that neither has a formula for pins."""

    __slots__ = ("_assumed", "_raw")

    def __init__(self, formula: Dim | Formula) -> None:
        self._raw: Any = formula
        self._assumed = assumptions()

    @property
    def _is_open(self) -> bool:
        return self._assumed is None or self._assumed is assumptions()

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __divmod__, __rdivmod__ = _both_ways(divmod)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __lt__, __gt__ = _both_ways(operator.lt)
    __le__, __ge__ = _both_ways(operator.le)
    __eq__, __ne__ = _operator(operator.eq), _operator(operator.ne)
    __hash__, __repr__, __format__ = _pinning(hash), _pinning(repr), _pinning(format)
    __int__, __float__ = _pinning(int), _pinning(float)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __pos__(self) -> Any:
        return self

    def __neg__(self) -> Any:
        return self * -1

    def __getattr__(self, name: str) -> Any:
        getattr(self.__class__, name)  # Asking for what a number lacks pins nothing.
        return getattr(_value(raw(self)), name)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return self.__class__, (_value(raw(self)),)

    def __array__(self, dtype: Any = None, copy: object = None) -> Any:
        return np.array(_value(raw(self)), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        # As an array it would widen the others, which a Python number does not.
        return _pinning(lambda *plain: getattr(ufunc, method)(*plain, **options))(*inputs)


class Length(_Symbolic):
    """An int that is a Dim. `isinstance(length, int)` holds."""

    __slots__ = ()
    __class__ = int  # type: ignore[assignment]

    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)
    __xor__, __rxor__ = _both_ways(operator.xor)
    __lshift__, __rlshift__ = _both_ways(operator.lshift)
    __rshift__, __rrshift__ = _both_ways(operator.rshift)
    __index__ = _pinning(operator.index)
    __ceil__ = __floor__ = __trunc__ = _Symbolic.__pos__

    def __invert__(self) -> Any:
        return wrapped(-1 - raw(self))

    def __abs__(self) -> Any:
        return self if raw(self) >= 0 else -self

    def __round__(self, digits: int | None = None) -> Any:
        return self if digits is None or digits >= 0 else round(_value(raw(self)), digits)


class LazyFloat(_Symbolic):
    """A float that is a Formula, and lies between two bounds. `isinstance(x, float)` holds."""

    __slots__ = ("_bounds",)
    __class__ = float  # type: ignore[assignment]

    def __init__(self, formula: Formula, low: float, high: float) -> None:
        super().__init__(formula)
        self._bounds = low, high

    __round__, __trunc__ = _pinning(round), _pinning(math.trunc)

    def __abs__(self) -> Any:
        return self if self._bounds[0] > 0 else abs(_value(raw(self)))

    def __floor__(self) -> Any:
        ratio = self._ratio()
        return wrapped(ratio[0] // ratio[1]) if ratio else math.floor(_value(raw(self)))

    def __ceil__(self) -> Any:
        ratio = self._ratio()
        return wrapped(-(-ratio[0] // ratio[1])) if ratio else math.ceil(_value(raw(self)))

    def _ratio(self) -> tuple[Dim, int] | None:
        above, below = self._raw.left, self._raw.right
        divides = self._is_open and self._raw.function is operator.truediv
        if divides and (type(above), type(below)) == (Dim, int):
            return (above, below) if max(-above.low, above.capacity) < _EXACT_IN_FLOAT else None
        return None


SYMBOLIC: Final[tuple[type, ...]] = (Length, LazyFloat)


class SizedArray:
    """Stands for a NumPy array whose sizes are lengths. It can be measured or become a tensor."""

    __class__ = np.ndarray  # type: ignore[assignment]

    def __init__(self, array: Any, shape: tuple[Size, ...]) -> None:
        self._array, self.dtype, self.ndim = array, array.dtype, array.ndim
        self.shape, self.size = wrapped(shape), wrapped(math.prod(shape))

    def __len__(self) -> int:
        return operator.index(self.shape[0])

    def __array__(self, dtype: Any = None, copy: object = None) -> Any:
        return np.asarray(self._array, dtype)


def _on_integers(function: _Binary, left: Any, right: Any) -> Any:
    """The result without pinning, or None."""
    a, b = raw(left), raw(right)
    if function in (operator.lt, operator.le):
        return function(a, b)
    if function in (operator.eq, operator.ne):
        return equal(a, b) == (function is operator.eq)
    if function in (operator.add, operator.sub, operator.mul):
        return wrapped(function(a, b))
    if function is operator.pow and type(b) is int:
        if b < 0:
            return _on_floats(function, left, right)
        return wrapped(math.prod([a] * b)) if b <= _MAX_EXPONENT else None
    if function in (operator.floordiv, operator.mod, divmod):
        if not b:
            raise ZeroDivisionError("integer division or modulo by zero")
        return wrapped((a // b, a % b) if function is divmod else function(a, b))
    return None


def _on_floats(function: _Binary, a: Any, b: Any) -> Any:
    """The same. Each of these functions is monotonic, so it is bounded by its corners."""
    divides, raises = function is operator.truediv, function is operator.pow
    left, right = _bounds(a, nonzero=raises), _bounds(b, nonzero=divides)
    if function in (operator.lt, operator.le):
        if LazyFloat not in (type(a), type(b)):
            return function(raw(a), raw(b))
        answers = {function(x, y) for x in left for y in right}
        return answers.pop() if len(answers) == 1 else None
    if function in (operator.eq, operator.ne):
        apart = left[1] < right[0] or right[1] < left[0]
        return function is operator.ne if apart else None
    if (divides and right[0] <= 0 <= right[1]) or (raises and not left[0] > 0):
        return None
    if not (divides or raises or function in (operator.add, operator.sub, operator.mul)):
        return None
    try:
        corners = [function(x, y) for x in left for y in right]
    except OverflowError:
        return None
    if not all(map(math.isfinite, corners)):
        return None
    return LazyFloat(Formula(function, raw(a), raw(b)), min(corners), max(corners))


def _bounds(number: Any, nonzero: bool) -> tuple[Any, Any]:
    """With `nonzero`, a length that is above 0 is held to that by a condition."""
    if type(number) is Length:
        size = number._raw
        return max(lowest(size), 1) if nonzero and size > 0 else lowest(size), size.capacity
    return number._bounds if type(number) is LazyFloat else (number, number)


def wrapped(size: Size | tuple[Size, ...]) -> Any:
    """A size or a shape as code sees it, with a Length for each Dim."""
    if isinstance(size, tuple):
        return tuple(map(wrapped, size)) if Dim in map(type, size) else size
    return Length(size) if type(size) is Dim else size


def is_length(size: object) -> bool:
    return type(size) is Length


def as_float(number: Any) -> float:
    """`float(number)`, which for a Length or a LazyFloat stays lazy."""
    if type(number) in SYMBOLIC:
        return number if isinstance(number, float) else number * 1.0
    return float(number)


def holds_lengths(data: object) -> bool:
    """Whether this is a Length or a LazyFloat, or nested lists with one among their numbers."""
    if isinstance(data, list | tuple):
        return any(map(holds_lengths, data))
    return type(data) in SYMBOLIC


def raw(value: Any) -> Any:
    """The Dim of a Length and the Formula of a LazyFloat, also within nested tuples."""
    if isinstance(value, tuple):
        return tuple.__new__(type(value), map(raw, value))
    if type(value) not in SYMBOLIC:
        return value
    return value._raw if value._is_open else value._raw.at(value._assumed)
