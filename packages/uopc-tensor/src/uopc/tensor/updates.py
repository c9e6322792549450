"""What an optimizer needs of the core: an operation with several results, and an atomic update."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from uopc.tensor.handle import TRACE, assign, local
from uopc.tensor.operations import apply, results
from uopc.tensor.ops.base import Function
from uopc.tensor.realize import realize
from uopc.tensor.tensor import Tensor, operand_values, require_tensors
from uopc.tensor.values import CONSTANT, KEY, Value

Update = tuple[Tensor, Tensor]


def is_tracing() -> bool:
    return TRACE.get() is not None


def run_time_index(number: int) -> Tensor:
    """A u64 for `compute` that is never compiled in, so kernels that differ only in it are one."""
    return Tensor._of(Value(KEY, CONSTANT, number))


def compute(
    function: Function, first: Tensor, *others: Tensor | float, **static: Hashable
) -> list[Tensor]:
    """The results of a function that returns a SINK of UOps. They pass no gradient."""
    operands = operand_values((first, *others), first.device)
    return [
        Tensor._of(value) for value in results(apply(function, operands, static, tracked=False))
    ]


def update(updates: Sequence[Update], *extra: Tensor) -> None:
    """Give each tensor its new value, and compute `extra` too, in one plan: all, or none."""
    require_tensors("step", extra)
    if is_tracing():
        Tensor.realize_all(*extra)
        for target, value in updates:
            assign(local(target), value._value)
    else:
        realize(extra, [(target, value._value) for target, value in updates])
