"""Learning-rate schedules. Call `step()` after each of the optimizer's steps, outside `jit`.

As in PyTorch, `StepLR` and `CosineAnnealingLR` scale the rate that is in force. So they compose
with each other, with a warm-up, and with a rate that is set by hand.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from uopc.nn.optimizer import Optimizer
from uopc.nn.state import Finish, Trainer
from uopc.tensor import Tensor, dtypes
from uopc.tensor.updates import is_tracing
from uopc.tensor.weights.walk import Survey


class Schedule(Trainer):
    """Sets each group's learning rate from its current one, its initial one and the steps taken."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._go_to(0)

    def _rate(self, current: float, initial: float, steps: int) -> float:
        raise NotImplementedError

    def _go_to(self, steps: int) -> None:
        if is_tracing():
            raise RuntimeError("jit: a schedule counts its steps in Python; step it outside")
        for group in self._optimizer.param_groups:
            current = group["lr"]
            group.initial = current if group.initial is None else group.initial
            if (rate := self._rate(current, group.initial, steps)) != current:
                group["lr"] = rate
        self._steps = steps

    def step(self) -> None:
        """Count one more step, and set the learning rates for the next."""
        self._go_to(self._steps + 1)

    def _named_state(self, names: Mapping[int, str] | None) -> dict[str, Tensor]:
        return {"steps": Tensor(self._steps, dtypes.i64)}  # The rates are the optimizer's.

    def _receive(
        self, state: dict[str, Tensor], model: Survey | None
    ) -> tuple[dict[str, Tensor], Finish]:
        own, groups = self._named_state(None), self._optimizer.param_groups
        # Version 1 kept the initial rates here, and nothing of a schedule that was in the model.
        if "initial" in state:
            own["initial"] = Tensor([0] * len(groups), dtypes.f64)

        def finish() -> None:
            self._steps = own["steps"].item()
            for group, initial in zip(groups, own["initial"].tolist() if "initial" in own else ()):
                group.initial = initial

        return own if state else {}, finish


class LambdaLR(Schedule):
    """The initial rate times `lr_lambda(steps)`, which can express a warm-up or any other shape."""

    def __init__(self, optimizer: Optimizer, lr_lambda: Callable[[int], float]) -> None:
        self._factor = lr_lambda
        super().__init__(optimizer)

    def _rate(self, current: float, initial: float, steps: int) -> float:
        return initial * self._factor(steps)


class StepLR(Schedule):
    """The rate is multiplied by `gamma` every `step_size` steps."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        if step_size < 1:
            raise ValueError(f"StepLR: step_size must be at least 1, got {step_size}")
        self._step_size, self._gamma = step_size, gamma
        super().__init__(optimizer)

    def _rate(self, current: float, initial: float, steps: int) -> float:
        return current * self._gamma if steps and steps % self._step_size == 0 else current


class CosineAnnealingLR(Schedule):
    """Half a cosine, from the rate in force down to `eta_min` at step `T_max`."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0) -> None:  # noqa: N803
        if T_max < 1:
            raise ValueError(f"CosineAnnealingLR: T_max must be at least 1, got {T_max}")
        self._length, self._least = T_max, eta_min
        super().__init__(optimizer)

    def _fraction(self, steps: int) -> float:
        """(1 + cos(π steps / T_max)) / 2, in a form that keeps its digits near 0."""
        left = self._length - steps % (2 * self._length)
        return math.sin(math.pi * left / (2 * self._length)) ** 2

    def _rate(self, current: float, initial: float, steps: int) -> float:
        if not steps:
            return current
        before, now = self._fraction(steps - 1), self._fraction(steps)
        if not before:  # Past T_max it rises again, and no ratio leads away from 0.
            return max(current + (initial - self._least) * now, 0)
        return max(self._least + (current - self._least) * now / before, 0)
