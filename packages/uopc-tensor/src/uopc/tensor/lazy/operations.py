"""Applying a function of UOps to values. It runs once for given kinds and static arguments.

Within `symbolic`, kinds and static arguments may hold Dims.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Final, NamedTuple, TypeAlias

from uopc.ir import UOp
from uopc.ir.sizes import Dim, UndecidedError, assuming, lengths_in
from uopc.tensor.context import hooks
from uopc.tensor.context.config import LINES_ASKED, current
from uopc.tensor.lazy.values import CONSTANT, DERIVED, Kind, Operation, Value, interned, pick

Function: TypeAlias = Callable[..., UOp]
_Known: TypeAlias = dict[tuple[Any, ...], Operation]

# Some thirty operations for each plan that the cache can hold.
_MAX_OPERATIONS: Final = 8192
_KNOWN: Final[_Known] = {}
# An operation on Dims holds only under the conditions that building it recorded, so it is kept
# with the scope that has them.
_SCOPED: Final[ContextVar[_Known | None]] = ContextVar("uopc.symbolic", default=None)


class Applied(NamedTuple):
    """The recipe `function(*operands, **static)`. Its operands may choose the device."""

    function: Function
    static: Mapping[str, Hashable]
    device: str


@contextmanager
def symbolic(lengths: Mapping[str, int]) -> Iterator[dict[Dim, None]]:
    """`assuming`, for building operations. It gives the conditions on which they are right."""
    token = _SCOPED.set({})
    try:
        with assuming(lengths) as conditions:
            yield conditions
    finally:
        _SCOPED.reset(token)


def is_symbolic() -> bool:
    return _SCOPED.get() is not None


def apply(
    function: Function,
    operands: Sequence[Value],
    static: Mapping[str, Hashable],
    *,
    tracked: bool,
    device: str = "",
) -> Value:
    """The value `function(*operands, **static)`. If `tracked`, it can pass gradients back."""
    key: tuple[Any, ...] = (function, device, *[operand.kind for operand in operands])
    if static:
        # 1, 1.0 and True are equal, and so are 0.0 and -0.0, but they build different graphs.
        exact = [repr(value) if type(value) is float else type(value) for value in static.values()]
        key = (*key, *static.items(), *exact)
    operation = _KNOWN.get(key)
    if operation is None:
        kinds = [operand.kind for operand in operands]
        operation = _found(key, Applied(function, static, device), kinds)
    role = CONSTANT
    if tracked and (operation.kind.dtype.is_float or operation.kinds):
        for operand in operands:
            if operand.role:
                role = DERIVED
    value = Value(operation.kind, role, None, operation, tuple(operands))
    if LINES_ASKED and current().lines:
        hooks.debugger.note(value)
    return value


def results(whole: Value) -> list[Value]:
    """Each result of a function that returned a SINK."""
    assert isinstance(whole.step, Operation)
    return [
        Value(kind, whole.role if kind.dtype.is_float else CONSTANT, None, pick(index), (whole,))
        for index, kind in enumerate(whole.step.kinds)
    ]


def _found(key: tuple[Any, ...], recipe: Applied, kinds: Sequence[Kind]) -> Operation:
    scoped = _SCOPED.get()
    if scoped is not None and lengths_in((*recipe.static.values(), *[x.shape for x in kinds])):
        if key not in scoped:
            if not getattr(recipe.function, "__module__", "").startswith("uopc."):
                # It may compare sizes with ==, which for Dims does not ask about their values.
                name = getattr(recipe.function, "__name__", "an operation")
                raise UndecidedError(f"{name} is not one of uopc's, and may need fixed shapes")
            scoped[key] = build_operation(recipe, kinds)
        return scoped[key]
    operation = interned(key, lambda: build_operation(recipe, kinds))
    if len(_KNOWN) >= _MAX_OPERATIONS:
        _KNOWN.clear()
    _KNOWN[key] = operation
    return operation


def build_operation(recipe: Applied, kinds: Sequence[Kind]) -> Operation:
    function, static, device = recipe
    name = getattr(function, "__name__", "operation").strip("_")
    devices = sorted({device, *[kind.device for kind in kinds]} - {""})
    if len(devices) > 1:
        raise ValueError(f"{name}: tensors are on {' and '.join(devices)}; move one with to()")
    params = [UOp.param(slot, kind.dtype, kind.shape) for slot, kind in enumerate(kinds)]
    body = function(*params, **static)
    name = body.op.name.lower() if static.get("op") is body.op else name
    return Operation(name, body, devices[0], recipe)
