"""The gradient of a parameter that every loss ignored: zeros to its user, and none to an optimizer.

The parameter holds an empty stack of gradients, so `jit` tells it from a gradient by its shape.
`grad` shows the stack's sum. Those zeros take the stack's place once they are written to.

A rank whose loss ignored a parameter learns only at run time whether another's reached it. Its
stack is then a vector: the gradient's elements, and last a flag that is 0 if there is none.

A table of which few rows were read holds a list of their gradients in the same way: see `listed`.
"""

from __future__ import annotations

import math
import weakref
from typing import Any

from uopc.ir import Ops, Shape, UOp
from uopc.tensor.autograd.listed import whole
from uopc.tensor.lazy.handle import (
    AnyHandle,
    Handle,
    current_kind,
    gradient_of,
    local,
    set_gradient,
    viewed,
)
from uopc.tensor.lazy.operations import Function, apply


class _Parameter(weakref.ref[Handle]):
    """The base of such zeros. It holds their `stack`, so that no replay reuses that for another."""

    stack: Handle


def empty_stack(like: UOp) -> UOp:
    return UOp.const(0, like.dtype).expand((0, *like.shape))


def reached_gradient(parameter: AnyHandle) -> AnyHandle | None:
    """The gradient, unless every loss is known to have ignored this parameter."""
    gradient, kind = gradient_of(parameter), parameter._value.kind
    if gradient is None or gradient._value.kind is kind:
        return gradient
    if listed_gradient(parameter) is not None:
        static = {"length": current_kind(parameter).shape[0], "dtype": kind.dtype}
        return gradient._of(apply(whole, [local(gradient)._value], static, tracked=True))
    return _applied(_elements, gradient, shape=kind.shape) if gradient._value.kind.size else None


def listed_gradient(parameter: AnyHandle) -> AnyHandle | None:
    """The list of rows that stands for the gradient, if there is one."""
    stack = gradient_of(parameter)
    if stack is None or (len(stack._value.kind.shape), len(parameter._value.kind.shape)) != (3, 2):
        return None
    return stack if stack._value.kind.shape[0] else None


def run_time_flag(parameter: AnyHandle) -> AnyHandle | None:
    """A bool that tells whether any loss reached the parameter, if only a run can tell."""
    stack = gradient_of(parameter)
    if stack is None or stack._value.kind is parameter._value.kind or not stack._value.kind.size:
        return None
    return None if listed_gradient(parameter) is stack else _applied(_flag, stack)


def set_gradient_if(parameter: AnyHandle, gradient: AnyHandle, flag: AnyHandle | None) -> None:
    """Set a gradient, which counts only if `flag` is true or None."""
    set_gradient(parameter, gradient if flag is None else _applied(_flagged, gradient, flag))


def _applied(function: Function, first: AnyHandle, *others: AnyHandle, **static: Any) -> AnyHandle:
    operands = [local(handle)._value for handle in (first, *others)]
    return first._of(apply(function, operands, static, tracked=False))


def _flagged(gradient: UOp, flag: UOp) -> UOp:
    parts = [x.cast(gradient.dtype).reshape((math.prod(x.shape),)) for x in (gradient, flag)]
    return UOp(Ops.CAT, parts, 0)


def _elements(vector: UOp, shape: Shape) -> UOp:
    return vector.shrink([(0, math.prod(shape))]).reshape(shape)


def _flag(vector: UOp) -> UOp:
    return vector.shrink([(vector.shape[0] - 1, vector.shape[0])]).reshape(()).ne(0)


def mark_zeros(zeros: AnyHandle, parameter: Handle) -> AnyHandle:
    """Note that these zeros show the parameter's stack, and return them. They become its base."""
    base, stack = _Parameter(parameter), gradient_of(parameter)
    assert stack is not None
    base.stack, stack._bases, zeros._bases = stack, (weakref.ref(zeros), None), (base, None)
    return zeros


def stack_shown_by(handle: Handle) -> Handle | None:
    """The stack, if this tensor is such zeros."""
    base = handle._bases[0] if handle._bases else None
    return base.stack if isinstance(base, _Parameter) else None


def note_write(handle: Handle) -> None:
    """If the tensor that was written to shows a parameter's stack, make it the gradient."""
    if (stack := stack_shown_by(handle)) is not None:
        for parameter in viewed(handle):
            if gradient_of(parameter) is stack:
                set_gradient(parameter, handle)
        handle._bases = None
