"""The gradient of a parameter that every loss ignored: zeros to its user, and none to an optimizer.

The parameter holds an empty stack of gradients, so `jit` tells it from a gradient by its shape.
`grad` shows the stack's sum. Those zeros take the stack's place once they are written to.
"""

from __future__ import annotations

import weakref
from typing import Any

from uopc.ir import UOp
from uopc.tensor.lazy.handle import AnyHandle, Handle, gradient_of, set_gradient, viewed


class _Parameter(weakref.ref[Handle]):
    """The base of such zeros. It holds their `stack`, so that no replay reuses that for another."""

    stack: Handle


def empty_stack(like: UOp) -> UOp:
    return UOp.const(0, like.dtype).expand((0, *like.shape))


def reached_gradient(parameter: AnyHandle) -> AnyHandle | None:
    """The gradient, unless every loss ignored this parameter."""
    gradient = gradient_of(parameter)
    return gradient if gradient is None or gradient._value.kind is parameter._value.kind else None


def zeros_of(stack: Handle) -> Any:
    """The tensor that shows this stack, if one is alive. It is noted as the stack's base."""
    return next(iter(viewed(stack)), None)


def mark_zeros(zeros: AnyHandle, parameter: Handle) -> AnyHandle:
    """Note that these zeros show the parameter's stack, and return them."""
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
