"""`UPat`, a description of nodes, and its translation into a Python function that finds them.

Matching is the inner loop of every pass, so a pattern is not interpreted: it is compiled, on first
use, into straight-line tests with one `for` loop for each list of sources that may be reordered.
"""

from __future__ import annotations

import itertools
import keyword
import math
from collections.abc import Callable, Iterable
from typing import Any, Final, TypeVar

from uopc.ir.constant import uniform_size, uniform_value
from uopc.ir.dtype import DType, Number, convert, dtypes
from uopc.ir.node import UOp
from uopc.ir.operators import Operators
from uopc.ir.ops import Ops
from uopc.ir.rewrite.composites import absolute, inverted, lesser, ordered
from uopc.ir.sizes import Dim

_Choice = TypeVar("_Choice")
Attempt = Callable[..., Any]
_Readings = Callable[[UOp], list[tuple[UOp, ...]]]

_COMMUTATIVE: Final = frozenset({Ops.ADD, Ops.MUL, Ops.CMPNE, Ops.AND, Ops.OR, Ops.XOR})
_CONSTANTS: Final = (Ops.CONST, Ops.RESHAPE, Ops.EXPAND)
_MAX_REORDERED: Final = 20  # Each is a loop, and Python nests no more.


class UPat(Operators):
    """Matches the nodes that agree with every field that is not None.

    `op` and `dtype` are one choice or several. `src` is a tuple of patterns, matched in order, or
    a list, matched in any order. `name` binds the node; a name used twice means the same node.
    With `allow_any_len`, `src` matches the first sources, and the node may have more.

    Operators build patterns as they build nodes. The commutative ones match either order, and a
    number or a `Dim` matches that constant in any dtype and shape, with -0.0 distinct from 0.
    """

    __slots__ = ("_readings", "_test", "allow_any_len", "arg", "dtype", "name", "op", "src")

    def __init__(
        self,
        op: Ops | Iterable[Ops] | None = None,
        dtype: DType | Iterable[DType] | None = None,
        src: tuple[UPat, ...] | list[UPat] | None = None,
        arg: Any = None,
        name: str | None = None,
        *,
        allow_any_len: bool = False,
    ) -> None:
        if src is not None and not (
            isinstance(src, tuple | list) and all(isinstance(part, UPat) for part in src)
        ):
            raise TypeError(f"UPat: src must be a tuple or a list of UPats, got {src!r}")
        if name is not None and not isinstance(name, str):
            raise TypeError(f"UPat: name must be a string, got {name!r}")
        self.op: Final = _choices(op, Ops)
        self.dtype: Final = _choices(dtype, DType)
        self.src: Final = None if src is None else src[:]
        self.arg: Final = arg
        self.name: Final = name
        self.allow_any_len: Final = allow_any_len
        self._test: Callable[[UOp], bool] | None = None
        # If set, `src` is matched with each tuple of operands that this finds in the node.
        self._readings: _Readings | None = None

    @staticmethod
    def var(name: str | None = None, dtype: DType | Iterable[DType] | None = None) -> UPat:
        """Any node."""
        return UPat(dtype=dtype, name=name)

    @staticmethod
    def cvar(
        name: str | None = None,
        dtype: DType | Iterable[DType] | None = None,
        *,
        broadcast: bool = False,
    ) -> UPat:
        """Any CONST. With `broadcast`, also a constant of any shape: see `uniform_value`."""
        pattern = UPat(_CONSTANTS if broadcast else Ops.CONST, dtype, name=name)
        if broadcast:
            pattern._test = lambda node: uniform_value(node) is not None
        return pattern

    def named(self, name: str) -> UPat:
        """This pattern, binding the node that it matches to `name`."""
        same = UPat(self.op, self.dtype, self.src, self.arg, name, allow_any_len=self.allow_any_len)
        same._test, same._readings = self._test, self._readings
        return same

    def match(self, node: UOp) -> list[dict[str, UOp]]:
        """The bindings of each distinct way in which `node` matches."""
        found: list[dict[str, UOp]] = []
        if self.op is None or node.op in self.op:
            attempt, _ = compile_pattern(
                self, lambda **way: None if way in found else found.append(way)
            )
            attempt(node)
        return found

    def __repr__(self) -> str:
        fields = {name: getattr(self, name) for name in ("op", "dtype", "src", "arg", "name")}
        fields["allow_any_len"] = self.allow_any_len or None
        return f"UPat({', '.join(f'{k}={v!r}' for k, v in fields.items() if v is not None)})"

    def apply(self, op: Ops, *others: UPat | Number | Dim) -> UPat:
        """The pattern of `op` with this as its first source."""
        parts = [self, *map(self._like, others)]
        return UPat(op, src=parts if op in _COMMUTATIVE else tuple(parts))

    def _like(self, other: UPat | Number | Dim) -> UPat:
        if isinstance(other, UPat):
            return other
        if isinstance(other, Dim):
            return _where(lambda node: uniform_size(node) == other, Ops.DIM, Ops.CAST)
        if not isinstance(other, int | float):
            raise TypeError(f"UPat: an operand must be a UPat or a number, got {other!r}")
        return _where(lambda node: _holds(node, other))

    def __add__(self, other: UPat | Number | Dim) -> UPat:
        return self.apply(Ops.ADD, other)

    def __mul__(self, other: UPat | Number | Dim) -> UPat:
        return self.apply(Ops.MUL, other)

    def __neg__(self) -> UPat:
        return self * _where(lambda node: node.dtype is not dtypes.bool and _is_minus_one(node))

    def __sub__(self, other: UPat | Number | Dim) -> UPat:
        if isinstance(other, UPat | Dim):
            return self + -self._like(other)
        return self + _where(lambda node: _is_negative_of(node, other))

    def __invert__(self) -> UPat:
        compares = self.op is not None and self.op <= {Ops.CMPLT, Ops.CMPNE} and not self._readings
        if compares or (self.dtype is not None and self.dtype <= {dtypes.bool}):
            return self.ne(_where(lambda node: uniform_value(node) is True))
        return _composite((Ops.CMPNE, Ops.XOR), inverted, self)

    def __abs__(self) -> UPat:
        return _composite((Ops.ADD, Ops.MAX), absolute, self)

    def __le__(self, other: UPat | Number | Dim) -> UPat:
        return _composite((Ops.OR, Ops.CMPNE), ordered, self, self._like(other))

    def __ge__(self, other: UPat | Number | Dim) -> UPat:
        return self._like(other) <= self

    def eq(self, other: UPat | Number | Dim) -> UPat:
        """A test for equal elements, in either order."""
        return ~self.ne(other)

    def minimum(self, other: UPat | Number | Dim) -> UPat:
        """The lesser of two nodes, in either order."""
        return _composite((Ops.MUL, Ops.XOR, Ops.CMPNE), lesser, self, self._like(other))

    def __rsub__(self, other: Number | Dim) -> UPat:
        return self._like(other) - self

    __radd__, __rmul__ = __add__, __mul__

    def maximum(self, other: UPat | Number | Dim) -> UPat:
        """A MAX, in either order."""
        return UPat(Ops.MAX, src=[self, self._like(other)])

    def where(self, yes: UPat | Number | Dim, no: UPat | Number | Dim) -> UPat:
        """A WHERE with this condition."""
        return self.apply(Ops.WHERE, yes, no)

    def cast(self, dtype: DType | Iterable[DType] | None = None) -> UPat:
        """A CAST to `dtype`, or to any."""
        return UPat(Ops.CAST, dtype, (self,))


def _choices(given: Any, kind: type[_Choice]) -> frozenset[_Choice] | None:
    if given is None:
        return None
    choices = frozenset(given if isinstance(given, Iterable) else (given,))
    if not all(isinstance(choice, kind) for choice in choices):
        raise TypeError(f"UPat: expected one {kind.__name__} or several, got {given!r}")
    return choices


def _where(test: Callable[[UOp], bool], *other_ops: Ops) -> UPat:
    """The pattern of the constants, scalar or broadcast, that pass `test`."""
    pattern = UPat((*_CONSTANTS, *other_ops))
    pattern._test = test
    return pattern


def _composite(ops: Iterable[Ops], readings: _Readings, *operands: UPat) -> UPat:
    """The pattern of an operator whose nodes depend on the dtype, and end with one of `ops`."""
    pattern = UPat(ops, src=operands)
    pattern._readings = readings
    return pattern


def _holds(node: UOp, number: Number) -> bool:
    """Whether every element of `node` is the constant that `number` would be in its dtype."""
    value = uniform_value(node)
    if value is None or not node.dtype.is_float:
        return value == number
    if value != number:
        number = convert(number, node.dtype)
    if value == number:
        return value != 0 or math.copysign(1, value) == math.copysign(1, number)
    return value != value and number != number


def _is_minus_one(node: UOp) -> bool:
    return uniform_value(node) == (node.dtype.max if node.dtype.min == 0 else -1)


def _is_negative_of(node: UOp, number: Number) -> bool:
    if node.dtype.is_float:
        return _holds(node, -float(number))
    return isinstance(number, int) and _holds(node, convert(-number, node.dtype))


def _has_arg(node: UOp, arg: Any) -> bool:
    if node.op is Ops.CONST and isinstance(arg, int | float):
        return _holds(node, arg)
    if node.op in (Ops.CALL, Ops.OPAQUE) and isinstance(arg, str):
        return bool(node.arg.name == arg)
    return bool(node.arg == arg)


def _is_plain(name: str) -> bool:
    return name.isascii() and name.isidentifier() and name[0] != "_" and not keyword.iskeyword(name)


def compile_pattern(
    pattern: UPat, function: Callable[..., Any], context: tuple[object] | None = None
) -> tuple[Attempt, bool]:
    """A function that calls `function` with the bindings of each match of a node, in turn.

    It returns the first result that is neither None nor the node. The caller checks the root's op.
    If there is a default `context`, and no part is named so, it takes a keyword `ctx` and passes
    that on. The bool tells whether it does.
    """
    scope: dict[str, Any] = {"function": function, "has_arg": _has_arg}
    scope |= {"orders": itertools.permutations, "__name__": __name__}
    lines: list[str] = []
    bound: dict[str, str] = {}
    indent, fail = " ", "return None"

    def hold(value: object) -> str:
        scope[name := f"k{len(scope)}"] = value
        return name

    def among(field: str, choices: frozenset[Any]) -> str:
        if len(choices) == 1:
            return f"{field} is {hold(next(iter(choices)))}"
        return f"{field} in {hold(choices)}"

    parts = [pattern]
    for position, part in enumerate(parts):
        node, tests = f"n{position}", []
        if part.op is not None and position:
            tests.append(among(f"{node}.op", part.op))
        if part.dtype is not None:
            tests.append(among(f"{node}.dtype", part.dtype))
        if part.name is not None and bound.setdefault(part.name, node) != node:
            tests.append(f"{node} is {bound[part.name]}")
        if part.arg is not None:
            tests.append(f"has_arg({node}, {hold(part.arg)})")
        if part._test is not None:
            tests.append(f"{hold(part._test)}({node})")
        if part.src is not None and part._readings is None:
            tests.append(f"len({node}.src) {'>=' if part.allow_any_len else '=='} {len(part.src)}")
        if tests:
            lines.append(f"{indent}if not ({' and '.join(tests)}): {fail}")
        if part.src:
            targets = "".join(f"n{len(parts) + k}, " for k in range(len(part.src)))
            parts += part.src
            src = f"{node}.src[:{len(part.src)}]" if part.allow_any_len else f"{node}.src"
            if part._readings is not None:
                orders = f"{hold(part._readings)}({node})"
            elif isinstance(part.src, tuple) or len(part.src) == 1:
                lines.append(f"{indent}{targets}= {src}")
                continue
            else:
                orders = f"({src}, {src}[::-1])" if len(part.src) == 2 else f"orders({src})"
            lines.append(f"{indent}for {targets}in {orders}:")
            indent, fail = indent + " ", "continue"
            if len(indent) > _MAX_REORDERED:
                raise ValueError(f"UPat: fewer than {_MAX_REORDERED} parts may match in any order")
    # Only a plain ASCII identifier is written as a keyword, so no name can be taken for code.
    bindings = [
        f"{name}={node}" if _is_plain(name) else f"**{{{hold(name)}: {node}}}"
        for name, node in bound.items()
    ]
    parameters = "n0"
    if context is not None and "ctx" not in bound:
        parameters += f", ctx={hold(context[0])}"
        bindings.append("ctx=ctx")
    lines.insert(0, f"def attempt({parameters}):")
    lines.append(f"{indent}result = function({', '.join(bindings)})")
    lines.append(f"{indent}if result is not None and result is not n0: return result")
    exec(compile("\n".join(lines), "<pattern>", "exec"), scope)
    return scope.pop("attempt"), parameters != "n0"
