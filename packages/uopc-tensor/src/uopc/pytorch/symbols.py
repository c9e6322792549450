"""PyTorch's symbolic sizes: their values in a call, and the run-time lengths that stand for them.

A `Formula` is an int, or Python source in terms of symbols such as `s0`. The same source gives an
int when the symbols are ints, and a `Dim` when they are lengths.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any, Final, NamedTuple, TypeAlias

import torch
from torch.utils._sympy.functions import FloorDiv, FloorToInt, ToFloat, TruncToInt
from torch.utils._sympy.printers import PythonPrinter

from uopc.ir.sizes import Dim, Size
from uopc.tensor.lazy.lengths import raw, wrapped
from uopc.tensor.plans.policy import length_for

Formula: TypeAlias = int | str
SYMBOLIC: Final = (torch.SymInt, torch.SymFloat, torch.SymBool)

_GLOBALS: Final = {"math": math, "torch": torch}
# Operations treat sizes of 0 and 1 apart, and so does PyTorch. Lengths start above them.
_LEAST: Final = 2
# An int beyond this is no size, and its length would have no room to grow.
_MOST: Final = 1 << 40
_SHORT: Final = 1 << 12  # Its product with such an int is exact in a float.


class Source(NamedTuple):
    """Where a value tells a symbol: it is the symbol, or else one of its sizes or strides is."""

    symbol: str
    method: str | None = None
    axes: tuple[int, ...] = ()

    def read(self, value: Any) -> int:
        return int(value if self.method is None else getattr(value, self.method)(*self.axes))


def sources(fake: object) -> Iterator[Source]:
    """The symbols that the real value in place of this one tells."""
    places: list[tuple[Any, str | None, tuple[int, ...]]] = [(fake, None, ())]
    if isinstance(fake, torch.Tensor) and fake.layout is torch.strided:
        places = [(size, "size", (axis,)) for axis, size in enumerate(fake.shape)]
        places += [(stride, "stride", (axis,)) for axis, stride in enumerate(fake.stride())]
        places.append((fake.storage_offset(), "storage_offset", ()))
    for number, method, axes in places:
        if isinstance(number, torch.SymInt) and number.node.expr.is_Symbol:
            yield Source(str(number.node.expr), method, axes)


def symbols_in(*numbers: Any) -> set[str]:
    formulas = [number.node.expr for number in numbers if isinstance(number, SYMBOLIC)]
    return {symbol.name for each in formulas for symbol in each.free_symbols}


def formula(number: Any) -> Formula:
    """That of a whole number or a truth value, symbolic or not."""
    return _printed(number.node.expr) if isinstance(number, SYMBOLIC) else int(number)


@functools.lru_cache(maxsize=4096)
def _printed(expression: Any) -> Formula:
    for rounded in expression.atoms(TruncToInt, FloorToInt):
        # A size times a short binary fraction is exact, and so it need not pass through a float.
        factor, size = rounded.args[0].as_coeff_Mul()
        above, below = float(factor).as_integer_ratio()
        if isinstance(size, ToFloat) and size.args[0].is_nonnegative and 0 < above * below < _SHORT:
            expression = expression.xreplace({rounded: FloorDiv(above * size.args[0], below)})
    return int(expression) if expression.is_Integer else str(PythonPrinter().doprint(expression))


@functools.lru_cache(maxsize=4096)
def _compiled(source: str) -> CodeType:
    return compile(source, "<size>", "eval")


def evaluated(size: Formula, values: Mapping[str, int]) -> int:
    """Raises `NameError` if a symbol has no value."""
    return size if isinstance(size, int) else int(eval(_compiled(size), _GLOBALS, values))


def fitted(size: Formula, value: int, values: Mapping[str, int]) -> Formula:
    """The formula if it gives this value, and otherwise the value."""
    try:
        return size if evaluated(size, values) == value else value
    except NameError:
        return value


class Lengths:
    """A size for each symbol, which is a run-time length unless the value is tiny or huge."""

    def __init__(self, values: Mapping[str, int], *, fixed: bool) -> None:
        self.dims: dict[str, Dim] = {}
        self._sizes: dict[str, Size] = dict(values)
        for name, value in values.items():
            if not fixed and _LEAST <= abs(value) <= _MOST:
                usual = length_for(name, abs(value))
                self.dims[name] = dim = Dim(name, usual.capacity, hint=usual.hint, low=_LEAST)
                self._sizes[name] = dim if value > 0 else -dim

    def size(self, size: Formula) -> Size:
        """Call it within `assuming`, since a formula such as `max(s0, 8)` asks about lengths."""
        if isinstance(size, int):
            return size
        names = {name: wrapped(value) for name, value in self._sizes.items()}
        found: Size = raw(eval(_compiled(size), _GLOBALS, names))
        return int(found) if type(found) is bool else found

    def taken(self, values: Mapping[str, int]) -> dict[str, int]:
        """The value of each length, given those of the symbols."""
        return {name: abs(values[name]) for name in self.dims}

    def holds(self, values: Mapping[str, int]) -> bool:
        """Whether some values of the lengths give the symbols these values."""
        lengths = self.taken(values)
        return all(_LEAST <= lengths[x] <= dim.capacity for x, dim in self.dims.items()) and all(
            values[name] == (size.at(lengths) if isinstance(size, Dim) else size)
            for name, size in self._sizes.items()
        )
