"""What tensors are made of: a `Value` is one result, and an `Operation` says how to compute it.

A UOp is equal to any other of its structure, but two results that are computed alike have separate
gradients and storage. So each result is a light node with an identity, which points to a shared
UOp body. The UOp graph of a whole expression is put together only when no cached plan fits it.
"""

from __future__ import annotations

import math
import os
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Final, NamedTuple

from uopc.ir import DType, Ops, Shape, UOp, dtypes
from uopc.ir.sizes import Dim, Size, lowest, resized
from uopc.tensor.lazy.lengths import SYMBOLIC, raw

# Held while following or cutting the edges between values, and while a plan overwrites its inputs.
LOCK: Final = threading.RLock()
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)

# A value's role in differentiation: none, computed from a parameter, or a parameter.
CONSTANT, DERIVED, LEAF = range(3)


class Kind:
    """A dtype, a shape and a device. Each exists once. A Python number is on no device."""

    __slots__ = ("__weakref__", "device", "dtype", "nbytes", "shape", "size")

    def __init__(self, dtype: DType, shape: Shape, device: str) -> None:
        self.dtype, self.shape, self.device = dtype, shape, device
        self.size = math.prod(shape)
        self.nbytes = self.size * dtype.itemsize
        if lowest(self.nbytes) > sys.maxsize:
            raise MemoryError(f"a tensor of {self} has more bytes than a machine can address")

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    def at(self, lengths: Mapping[str, Size]) -> Kind:
        """The kind when the named lengths are these."""
        if Dim not in map(type, self.shape):
            return self
        return kind_of(self.dtype, resized(self.shape, lengths), self.device)


_KINDS: Final[weakref.WeakValueDictionary[object, Kind]] = weakref.WeakValueDictionary()
# The kind of a random key, which is never a constant of a plan.
KEY: Final = Kind(dtypes.u64, (), "")


def kind_of(dtype: DType, shape: Shape, device: str) -> Kind:
    if (kind := _KINDS.get((dtype, shape, device))) is None:
        with LOCK:
            kind = _KINDS.setdefault((dtype, shape, device), Kind(dtype, shape, device))
    return kind


class Outline(NamedTuple):
    """Something taken apart into the sizes in it, and the `rest`, which other sizes would share."""

    rest: Hashable
    sizes: tuple[int, ...]


class Operation:
    """A UOp `body` over a PARAM for each operand. A SINK has several results, read by `Pick`s.

    Its `recipe` says how to make it for other sizes: see `recipes`.
    If the kinds of its `results` are given, `body` can be a function that builds it when needed.
    """

    __slots__ = (
        *("__weakref__", "_body", "_steps", "derivatives"),
        *("kind", "kinds", "name", "outline", "recipe"),
    )

    def __init__(
        self,
        name: str,
        body: UOp | Callable[[], UOp],
        device: str,
        recipe: object = None,
        results: Kind | list[Kind] | None = None,
    ) -> None:
        if results is None:
            assert isinstance(body, UOp)
            made = body.src if body.op is Ops.SINK else [body]
            kinds = [kind_of(result.dtype, result.shape, device) for result in made]
            results = kinds if body.op is Ops.SINK else kinds[0]
        self.name, self._body, self.recipe = name, body, recipe
        self.kind = results if isinstance(results, Kind) else kind_of(dtypes.void, (), device)
        self.kinds = [] if isinstance(results, Kind) else results
        self.outline: Outline | None = None  # `recipes` works it out on first use.
        self.derivatives: dict[object, Operation] = {}
        self._steps: list[UOp] | None = None

    @property
    def body(self) -> UOp:
        if not isinstance(body := self._body, UOp):
            self._body = body = body()
        return body

    def apply(self, operands: Sequence[UOp]) -> UOp:
        """The body on these operands, which are put in all at once and not looked into."""
        if self._steps is None:
            self._steps = self.body.toposort(enter_calls=False)
        new: dict[UOp, UOp] = {}
        image = new.__getitem__
        for node in self._steps:
            if node.op is Ops.PARAM:
                new[node] = operands[node.arg.slot]
                continue
            old = node.src
            src = (old[0], *map(image, old[1:])) if node.op is Ops.CALL else tuple(map(image, old))
            new[node] = node if src == old else node.replace(src=src)
        return new[self.body]


class Pick:
    """The operation that reads one of several results."""

    __slots__ = ("index", "name")

    def __init__(self, index: int) -> None:
        self.index, self.name = index, f"result {index}"

    def apply(self, operands: Sequence[UOp]) -> UOp:
        return operands[0].src[self.index]


class Same:
    """An operation whose result is its first operand."""

    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        self.name = name

    def apply(self, operands: Sequence[UOp]) -> UOp:
        return operands[0]


Step = Operation | Pick | Same

ALIAS: Final = Same("alias")
# Its second operand is what the tensor held before: storage to reuse, or a value to go back to.
ASSIGN: Final = Same("assign")

_OPERATIONS: Final[weakref.WeakValueDictionary[object, Operation]] = weakref.WeakValueDictionary()
_PICKS: Final[dict[int, Pick]] = {}


def interned(key: Hashable, make: Callable[[], Operation]) -> Operation:
    """The one living operation for a key, so that plans can compare operations by identity."""
    if (known := _OPERATIONS.get(key)) is None:
        made = make()
        with LOCK:
            known = _OPERATIONS.setdefault(key, made)
    return known


def pick(index: int) -> Pick:
    return _PICKS.get(index) or _PICKS.setdefault(index, Pick(index))


class Keeper:
    """Holds a weight's buffer unchanged: see `weights`. A deferred buffer may have no memory."""

    __slots__ = ("__weakref__", "buffer", "is_declared", "is_deferred")

    def __init__(self, buffer: object, is_declared: bool) -> None:
        self.buffer, self.is_declared, self.is_deferred = buffer, is_declared, False


class Value:
    """A result: `step` applied to `sources`, until `data` holds it.

    `data` is a device buffer, or a Python number. A value with neither step nor data is a
    placeholder in a trace. A DERIVED value keeps its step and sources once it has data, as its
    history, until it expires. `owner` is a weak reference to the tensor whose LEAF this is.
    `companions` give values to compute whenever this one is, if they are still alive.
    `origin` is a weak reference to the value on another device that its gradient goes on to.
    `cause` is one to the result that an assignment is a side effect of. A weight has a `keeper`.
    """

    __slots__ = (
        *("__weakref__", "cause", "companions", "data", "dependents", "expired"),
        *("keeper", "kind", "origin", "owner", "role", "sources", "step"),
    )

    def __init__(
        self,
        kind: Kind,
        role: int = CONSTANT,
        data: Any = None,
        step: Step | None = None,
        sources: tuple[Value, ...] = (),
    ) -> None:
        self.kind = kind
        self.role = role
        self.data = data
        self.step = step
        self.sources = sources
        self.expired = False
        self.cause: Callable[[], Value | None] | None = None
        self.origin: Callable[[], Value | None] | None = None
        self.owner: Callable[[], Any] | None = None
        self.keeper: Keeper | None = None
        self.dependents: list[weakref.ref[Value]] | None = None
        self.companions: Sequence[Callable[[], Any]] = ()

    def alias(self, role: int = CONSTANT) -> Value:
        """The same elements under a new identity. Only a DERIVED alias passes gradients on."""
        data = self.data
        if data is None or role == DERIVED:
            return Value(self.kind, role, data, ALIAS, (self,))
        return Value(self.kind, role, data)


class _NegativeZero(float):
    """-0.0, but unequal to 0.0, so that a plan with one as a constant is not run for the other."""

    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other

    __hash__ = float.__hash__


_NEGATIVE_ZERO: Final = _NegativeZero(-0.0)
_NUMBER_KINDS: Final[dict[DType, Kind]] = {}


def number_value(number: Any, dtype: DType) -> Value:
    """A Python number as an operand. Lists of such numbers are equal only if their bits are."""
    if type(number) in SYMBOLIC:
        number = raw(number)
    elif number != number:
        number = math.nan
    elif not number and math.copysign(1, number) < 0:
        number = _NEGATIVE_ZERO
    kind = _NUMBER_KINDS.get(dtype) or _NUMBER_KINDS.setdefault(dtype, Kind(dtype, (), ""))
    return Value(kind, CONSTANT, number)
