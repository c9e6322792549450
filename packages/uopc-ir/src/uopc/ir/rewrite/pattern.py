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
from uopc.ir.sizes import Dim

_Choice = TypeVar("_Choice")
Attempt = Callable[[UOp], Any]

_COMMUTATIVE: Final = frozenset({Ops.ADD, Ops.MUL, Ops.CMPNE, Ops.AND, Ops.OR, Ops.XOR})
_MAX_REORDERED: Final = 20  # Each is a loop, and Python nests no more.


class UPat(Operators):
    """Matches the nodes that agree with every field that is not None.

    `op` and `dtype` are one choice or several. `src` is a tuple of patterns, matched in order, or
    a list, matched in any order. `name` binds the node; a name used twice means the same node.

    Operators build patterns as they build nodes. The commutative ones match either order, and a
    number or a `Dim` matches that constant in any dtype and shape, with -0.0 distinct from 0.
    """

    __slots__ = ("_test", "arg", "dtype", "name", "op", "src")

    def __init__(
        self,
        op: Ops | Iterable[Ops] | None = None,
        dtype: DType | Iterable[DType] | None = None,
        src: tuple[UPat, ...] | list[UPat] | None = None,
        arg: Any = None,
        name: str | None = None,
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
        self._test: Callable[[UOp], bool] | None = None

    @staticmethod
    def var(name: str | None = None, dtype: DType | Iterable[DType] | None = None) -> UPat:
        """Any node."""
        return UPat(dtype=dtype, name=name)

    @staticmethod
    def cvar(name: str | None = None, dtype: DType | Iterable[DType] | None = None) -> UPat:
        """Any CONST."""
        return UPat(Ops.CONST, dtype, name=name)

    def named(self, name: str) -> UPat:
        """This pattern, binding the node that it matches to `name`."""
        return UPat(self.op, self.dtype, self.src, self.arg, name)

    def match(self, node: UOp) -> list[dict[str, UOp]]:
        """The bindings of each distinct way in which `node` matches."""
        found: list[dict[str, UOp]] = []
        if self.op is None or node.op in self.op:
            compile_pattern(self, lambda **way: None if way in found else found.append(way))(node)
        return found

    def __repr__(self) -> str:
        fields = {name: getattr(self, name) for name in ("op", "dtype", "src", "arg", "name")}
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
        """The negation of a bool."""
        return self.ne(_where(lambda node: uniform_value(node) is True))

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
    pattern = UPat((Ops.CONST, Ops.RESHAPE, Ops.EXPAND, *other_ops))
    pattern._test = test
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
    return bool(node.arg == arg)


def _is_plain(name: str) -> bool:
    return name.isascii() and name.isidentifier() and name[0] != "_" and not keyword.iskeyword(name)


def compile_pattern(pattern: UPat, function: Callable[..., Any]) -> Attempt:
    """A function that calls `function` with the bindings of each match of a node, in turn.

    It returns the first result that is neither None nor the node. The caller checks the root's op.
    """
    scope: dict[str, Any] = {"function": function, "has_arg": _has_arg}
    scope["orders"] = itertools.permutations
    lines = ["def attempt(n0):"]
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
        if part.src is not None:
            tests.append(f"len({node}.src) == {len(part.src)}")
        if tests:
            lines.append(f"{indent}if not ({' and '.join(tests)}): {fail}")
        if part.src:
            targets = "".join(f"n{len(parts) + k}, " for k in range(len(part.src)))
            parts += part.src
            if isinstance(part.src, tuple) or len(part.src) == 1:
                lines.append(f"{indent}{targets}= {node}.src")
                continue
            pair = f"({node}.src, {node}.src[::-1])"
            orders = pair if len(part.src) == 2 else f"orders({node}.src)"
            lines.append(f"{indent}for {targets}in {orders}:")
            indent, fail = indent + " ", "continue"
            if len(indent) > _MAX_REORDERED:
                raise ValueError(f"UPat: fewer than {_MAX_REORDERED} parts may match in any order")
    # Only a plain ASCII identifier is written as a keyword, so no name can be taken for code.
    bindings = [
        f"{name}={node}" if _is_plain(name) else f"**{{{hold(name)}: {node}}}"
        for name, node in bound.items()
    ]
    lines.append(f"{indent}result = function({', '.join(bindings)})")
    lines.append(f"{indent}if result is not None and result is not n0: return result")
    exec(compile("\n".join(lines), "<pattern>", "exec"), scope)
    attempt: Attempt = scope.pop("attempt")
    return attempt
