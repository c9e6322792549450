"""The scoped modes that change what an operation builds. Each thread and each task has its own.

A thread does not inherit the mode of whoever gives it work. So where that may have been
`eval_mode`, a worker with no mode of its own is in doubt, and `is_training` refuses to guess.
"""

from __future__ import annotations

import threading
import weakref
from contextvars import ContextVar
from typing import Final

from uopc.tensor.context.scopes import Scope

GRADIENTS: Final = ContextVar("uopc.gradients", default=True)
TRAINING: Final[ContextVar[bool | None]] = ContextVar("uopc.training", default=None)

# For each thread's open `eval_mode` blocks, the threads that it is taken not to give work to.
EVALUATING: Final[dict[threading.Thread, list[frozenset[threading.Thread]]]] = {}
# The threads that may still have work from a block that has ended.
IN_DOUBT: Final[set[weakref.ref[threading.Thread]]] = set()


class _Evaluation(Scope):
    """Any thread may work for the main one. For another, only those that start in its block do."""

    def __enter__(self) -> None:
        thread = threading.current_thread()
        others = [thread] if thread is threading.main_thread() else threading.enumerate()
        EVALUATING.setdefault(thread, []).append(frozenset(others))
        super().__enter__()

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        if blocks := EVALUATING.get(thread := threading.current_thread()):
            started = set(threading.enumerate()) - blocks[-1]
            IN_DOUBT.update([weakref.ref(other, IN_DOUBT.discard) for other in started])
            blocks.pop()
            if not blocks:
                del EVALUATING[thread]


def no_grad() -> Scope:
    """A block, or a decorator, within which results keep no history and pass no gradient."""
    return Scope(GRADIENTS, False)


def train_mode(enabled: bool = True) -> Scope:
    """A block, or a decorator, within which dropout drops and BatchNorm learns: the default."""
    return Scope(TRAINING, True) if enabled else eval_mode()


def eval_mode() -> Scope:
    """`train_mode(False)`: dropout is off, and BatchNorm uses its running statistics."""
    return _Evaluation(TRAINING, False)


def modes() -> tuple[bool | None, bool]:
    """Whether layers train, which is None if in doubt, and whether gradients are tracked."""
    training = TRAINING.get()
    if training is None and not ((EVALUATING or IN_DOUBT) and _is_in_doubt()):
        training = True
    return training, GRADIENTS.get()


def _is_in_doubt() -> bool:
    if (thread := threading.current_thread()) is threading.main_thread():
        return False
    # A block that ends moves its threads from the first to the second, so look in this order.
    blocks = [others for blocks in list(EVALUATING.values()) for others in list(blocks)]
    return any(thread not in others for others in blocks) or weakref.ref(thread) in IN_DOUBT


def is_training() -> bool:
    """Whether layers are in training mode.

    In a thread with no mode of its own, it is an error if another's `eval_mode` may be meant.
    """
    if (training := modes()[0]) is None:
        raise RuntimeError(
            "is_training: another thread's eval_mode() does not reach this thread, which has no "
            "mode of its own; put this thread's work within eval_mode() or train_mode()"
        )
    return training
