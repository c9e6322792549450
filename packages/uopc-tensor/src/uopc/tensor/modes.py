"""The scoped modes that change what an operation builds. Each thread has its own."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Final, TypeVar

_Value = TypeVar("_Value")

GRADIENTS: Final = ContextVar("uopc.gradients", default=True)
TRAINING: Final = ContextVar("uopc.training", default=True)


@contextmanager
def scoped(variable: ContextVar[_Value], value: _Value) -> Iterator[None]:
    """Give `variable` a value within a block, or within a decorated function."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def no_grad() -> Iterator[None]:
    """A block, or a decorator, within which results keep no history and pass no gradient."""
    with scoped(GRADIENTS, False):
        yield


@contextmanager
def train_mode(enabled: bool = True) -> Iterator[None]:
    """A block, or a decorator, within which dropout drops and BatchNorm learns: the default."""
    with scoped(TRAINING, bool(enabled)):
        yield


@contextmanager
def eval_mode() -> Iterator[None]:
    """`train_mode(False)`: dropout is off, and BatchNorm uses its running statistics."""
    with scoped(TRAINING, False):
        yield


def is_training() -> bool:
    """Whether layers are in training mode."""
    return TRAINING.get()
