"""Applying a function of UOps to values. It runs once for given kinds and static arguments."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Final, TypeAlias

from uopc.ir import UOp
from uopc.tensor.context import hooks
from uopc.tensor.context.config import LINES_ASKED, current
from uopc.tensor.lazy.values import CONSTANT, DERIVED, Operation, Value, operation_of, pick

Function: TypeAlias = Callable[..., UOp]

# Some thirty operations for each plan that the cache can hold.
_MAX_OPERATIONS: Final = 8192
_KNOWN: Final[dict[tuple[Any, ...], Operation]] = {}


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
        operation = build_operation(function, operands, static, device)
        if len(_KNOWN) >= _MAX_OPERATIONS:
            _KNOWN.clear()
        _KNOWN[key] = operation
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


def build_operation(
    function: Function, operands: Sequence[Value], static: Mapping[str, Hashable], device: str
) -> Operation:
    name = getattr(function, "__name__", "operation").strip("_")
    kinds = [operand.kind for operand in operands]
    devices = sorted({device, *[kind.device for kind in kinds]} - {""})
    if len(devices) > 1:
        raise ValueError(f"{name}: tensors are on {' and '.join(devices)}; move one with to()")
    params = [UOp.param(slot, kind.dtype, kind.shape) for slot, kind in enumerate(kinds)]
    body = function(*params, **static)
    name = body.op.name.lower() if static.get("op") is body.op else name
    return operation_of(name, body, devices[0])
