"""Applying a function of UOps to values. It runs once for given kinds and static arguments.

Within `symbolic`, kinds and static arguments may hold Dims.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Final, NamedTuple, TypeAlias, cast

from uopc.ir import UOp
from uopc.ir.sizes import Dim, UndecidedError, assuming, lengths_in, resized
from uopc.tensor.context import hooks
from uopc.tensor.context.config import LINES_ASKED, current
from uopc.tensor.lazy.pending import PENDING, Count, counts_of, postpone, settle
from uopc.tensor.lazy.values import CONSTANT, DERIVED, LOCK, Kind, Operation, Value, interned, pick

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
    counts: tuple[Count, ...] | None = None,
) -> Value:
    """The value `function(*operands, **static)`. If `tracked`, it can pass gradients back.

    `counts` are those of masks that it has to wait for. By default they are its operands'.
    """
    if counts or (PENDING and counts is None and counts_of(operands)):
        return _apply_pending(Applied(function, static, device), operands, tracked, counts or ())
    key: tuple[Any, ...] = (function, device, *[operand.kind for operand in operands])
    if static:
        key += _static_key(static)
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
    if PENDING:
        settle(whole)
    assert isinstance(whole.step, Operation)
    return [
        Value(kind, whole.role if kind.dtype.is_float else CONSTANT, None, pick(index), (whole,))
        for index, kind in enumerate(whole.step.kinds)
    ]


def _apply_pending(
    recipe: Applied, operands: Sequence[Value], tracked: bool, counts: tuple[Count, ...]
) -> Value:
    """A pending value, if the function can be built without knowing the counts."""
    function, static, device = recipe
    if _takes_dims(function):
        with LOCK, contextlib.suppress(Exception):  # A real error comes again below, with ints.
            value = apply(function, operands, static, tracked=tracked, device=device, counts=())
            if waiting := (*counts, *counts_of(operands)):
                kinds = [operand.kind for operand in operands]
                postpone(value, waiting, functools.partial(_sized, value.step, recipe, kinds))
            return value
    settle(*operands)
    sizes = {repr(count.length): count.value() for count in counts}
    static = {name: resized(argument, sizes) for name, argument in static.items()}
    return apply(function, operands, static, tracked=tracked, device=device)


def _sized(
    operation: Any, recipe: Applied, kinds: list[Kind], sizes: Mapping[str, int]
) -> Operation:
    """An operation on counts, once they are known. Its body is built only if that is needed."""
    static = {name: resized(argument, sizes) for name, argument in recipe.static.items()}
    known, sized = [kind.at(sizes) for kind in kinds], recipe._replace(static=static)
    if known == kinds and static == recipe.static:
        return cast(Operation, operation)
    made = [kind.at(sizes) for kind in operation.kinds] or operation.kind.at(sizes)

    def body() -> UOp:
        return build_operation(sized, known).body

    key = (recipe.function, recipe.device, *known, *_static_key(static))
    return interned(
        key, lambda: Operation(operation.name, body, operation.kind.device, sized, made)
    )


def _static_key(static: Mapping[str, Hashable]) -> tuple[Any, ...]:
    """1, 1.0 and True are equal, and so are 0.0 and -0.0, but they build different graphs."""
    exact = [repr(value) if type(value) is float else type(value) for value in static.values()]
    return (*static.items(), *exact)


def _takes_dims(function: Function) -> bool:
    """Another's function may compare sizes with ==, which for Dims does not ask about values."""
    return getattr(function, "__module__", "").startswith("uopc.")


def _found(key: tuple[Any, ...], recipe: Applied, kinds: Sequence[Kind]) -> Operation:
    scoped = _SCOPED.get()
    if scoped is not None and lengths_in((*recipe.static.values(), *[x.shape for x in kinds])):
        if key not in scoped:
            if not _takes_dims(recipe.function):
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
