"""What optimizers and layers need of the core: several results at once, and atomic updates."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Mapping, Sequence

from uopc.tensor.lazy.handle import TRACE, assign, local
from uopc.tensor.lazy.operations import Function, apply, results
from uopc.tensor.lazy.values import ASSIGN, CONSTANT, KEY, Value
from uopc.tensor.ops.base import operand_values
from uopc.tensor.plans.realize import realize
from uopc.tensor.tensor import Tensor, require_tensors

Update = tuple[Tensor, Tensor]


def is_tracing() -> bool:
    return TRACE.get() is not None


def compute(
    function: Function, first: Tensor, *others: Tensor | float, **static: Hashable
) -> list[Tensor]:
    """The results of a function that returns a SINK of UOps. They pass no gradient."""
    operands = operand_values((first, *others), first.device)
    return [
        Tensor._of(value) for value in results(apply(function, operands, static, tracked=False))
    ]


def compute_each(
    function: Function, rows: Mapping[int, Sequence[Tensor]], indexed: Sequence[Tensor]
) -> list[Tensor]:
    """The results of `function(*row, number, *indexed)` for each row, one after another.

    The row's number comes only with something to index. It is a u64 that is never compiled in, so
    that kernels which differ only in it are one.
    """
    vectors = [local(vector)._value for vector in indexed]
    found: list[Value] = []
    for number, row in rows.items():
        operands = [x._value for x in (map(local, row) if is_tracing() else row)]
        operands += [Value(KEY, CONSTANT, number), *vectors] if vectors else []
        found += results(apply(function, operands, {}, tracked=False))
    return list(map(Tensor._of, found))


def update(updates: Sequence[Update], *extra: Tensor) -> None:
    """Give each tensor its new value, and compute `extra` too, in one plan: all, or none."""
    require_tensors("step", extra)
    if is_tracing():
        Tensor.realize_all(*extra)
        for target, value in updates:
            assign(local(target), value._value)
    else:
        realize(extra, [(target, value._value) for target, value in updates])


def assign_because(target: Tensor, value: Tensor, cause: Tensor) -> None:
    """`target.assign(value)`, but taken back if a run that is to compute `cause` fails."""
    if (assignment := local(target.assign(value))._value).step is ASSIGN:
        assignment.cause = weakref.ref(local(cause)._value)
