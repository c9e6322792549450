"""Optimizers whose rule is a function of UOps, so that a step builds one operation per parameter.

That function is run once for each shape and remembered, so it must read nothing but its arguments.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from uopc.ir import UOp, dtypes, sink
from uopc.nn.groups import Group
from uopc.nn.optimizer import Optimizer, Params, Row, advanced
from uopc.tensor import Tensor
from uopc.tensor.lazy.operations import Function
from uopc.tensor.ops.alignment import wide_dtype
from uopc.tensor.updates import compute, compute_each


class FusedOptimizer(Optimizer):
    def __init__(self, params: Params, **defaults: float) -> None:
        if type(self).rule is not Optimizer.rule:
            name = type(self).__name__
            raise TypeError(f"{name}: to have a rule of its own, derive it from nn.Optimizer")
        super().__init__(params, **defaults)

    @staticmethod
    def _rule(numbers: Any, gradient: UOp, param: UOp, *kept: UOp) -> list[UOp]:
        """The new `param` and `kept`. `numbers` has each setting and factor as an attribute.

        All of them have the parameter's shape, and a dtype of at least 32 bits.
        """
        raise NotImplementedError

    @staticmethod
    def _factors(settings: Any, steps: UOp) -> dict[str, UOp]:
        """Numbers to work out in f64, from the settings and a parameter's count of steps."""
        return {}

    def _counted(self, group: Group, steps: Tensor, moving: tuple[bool, ...]) -> list[Tensor]:
        method: Any = (type(self), group._names)
        return compute(_count, group.settings, steps, method=method, moving=moving)

    def _moved(
        self, group: Group, rows: Mapping[int, Row], counted: Sequence[Tensor]
    ) -> list[Tensor]:
        method: Any = (type(self), group._names)
        return compute_each(_mover(method, 1 + len(group.state)), rows, counted[1:])


# An optimizer's class, and the names of its settings.
_Method = tuple[type[FusedOptimizer], tuple[str, ...]]


def _numbers(method: _Method, settings: UOp, steps: UOp) -> tuple[dict[str, UOp], list[str]]:
    """The settings and factors in the shape of `steps`, and the names of those that use it."""
    kind, names = method
    numbers = {
        name: settings.shrink([(at, at + 1)]).reshape(()).expand(steps.shape)
        for at, name in enumerate(names)
    }
    numbers |= kind._factors(SimpleNamespace(**numbers), steps)
    return numbers, [name for name, number in numbers.items() if steps in number.toposort()]


def _count(settings: UOp, steps: UOp, *, method: _Method, moving: tuple[bool, ...]) -> UOp:
    """One kernel for a group: each parameter's new count, and the factors that follow from it."""
    (steps,) = advanced(steps, moving=moving).src
    numbers, counted = _numbers(method, settings, steps.cast(dtypes.f64).maximum(1))
    return sink(steps, *[numbers[name] for name in counted])


@functools.lru_cache(maxsize=256)
def _mover(method: _Method, own: int) -> Function:
    """The operation that updates a parameter which has `own` tensors, itself among them."""

    def move(settings: UOp, gradient: UOp, *rest: UOp) -> UOp:
        """`rest` is those tensors, the parameter's place, and `_count`'s factors."""
        param, dtype = rest[0], wide_dtype(rest[0].dtype)
        numbers, counted = _numbers(method, settings, UOp.param(len(rest) + 2, dtypes.f64))
        for name, vector in zip(counted, rest[own + 1 :], strict=True):
            numbers[name] = vector.index(
                rest[own].cast(dtypes.i32).maximum(0).minimum(vector.shape[0] - 1)
            )
        spread = {name: number.cast(dtype).expand(param.shape) for name, number in numbers.items()}
        operands = gradient.cast(dtype), param.cast(dtype), *rest[1:own]
        new, *kept = method[0]._rule(SimpleNamespace(**spread), *operands)
        return sink(new.cast(param.dtype), *kept)

    return move
