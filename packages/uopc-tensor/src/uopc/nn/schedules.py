"""Learning-rate schedules. Call `step()` after each of the optimizer's steps, outside `jit`."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from uopc.nn.optim import Optimizer
from uopc.nn.state import load_state_dict
from uopc.tensor import Tensor, dtypes
from uopc.tensor.updates import is_tracing


class Schedule:
    """Sets each group's learning rate from its initial one and the number of steps taken."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._initial: list[float] = [group["lr"] for group in optimizer.param_groups]
        self._go_to(0)

    def _rate(self, initial: float, steps: int) -> float:
        raise NotImplementedError

    def _go_to(self, steps: int) -> None:
        if is_tracing():
            raise RuntimeError("jit: a schedule counts its steps in Python; step it outside")
        for group, initial in zip(self._optimizer.param_groups, self._initial, strict=True):
            group["lr"] = self._rate(initial, steps)
        self._steps = steps

    def step(self) -> None:
        """Count one more step, and set the learning rates for the next."""
        self._go_to(self._steps + 1)

    def state_dict(self) -> dict[str, Tensor]:
        """The steps taken, and the initial learning rates."""
        return {
            "steps": Tensor(self._steps, dtypes.i64),
            "initial": Tensor(self._initial, dtypes.f64),
        }

    def load_state_dict(self, state: Mapping[str, Tensor], /) -> None:
        """Go on from a `state_dict`. The rates in force are part of the optimizer's state."""
        own = self.state_dict()
        load_state_dict(own, state)
        self._steps, self._initial = own["steps"].item(), own["initial"].tolist()


class LambdaLR(Schedule):
    """The initial rate times `lr_lambda(steps)`, which can express a warm-up or any other shape."""

    def __init__(self, optimizer: Optimizer, lr_lambda: Callable[[int], float]) -> None:
        self._factor = lr_lambda
        super().__init__(optimizer)

    def _rate(self, initial: float, steps: int) -> float:
        return initial * self._factor(steps)


class StepLR(Schedule):
    """The rate is multiplied by `gamma` every `step_size` steps."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        if step_size < 1:
            raise ValueError(f"StepLR: step_size must be at least 1, got {step_size}")
        self._step_size, self._gamma = step_size, gamma
        super().__init__(optimizer)

    def _rate(self, initial: float, steps: int) -> float:
        return initial * self._gamma ** (steps // self._step_size)


class CosineAnnealingLR(Schedule):
    """Half a cosine, from the initial rate down to `eta_min` at step `T_max`."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0) -> None:  # noqa: N803
        if T_max < 1:
            raise ValueError(f"CosineAnnealingLR: T_max must be at least 1, got {T_max}")
        self._length, self._least = T_max, eta_min
        super().__init__(optimizer)

    def _rate(self, initial: float, steps: int) -> float:
        share = (1 + math.cos(math.pi * steps / self._length)) / 2
        return self._least + (initial - self._least) * share
