"""A group of parameters: its settings, and what an optimizer keeps for it.

All that a step reads is a tensor, settings included. So `jit` finds it by itself, and a new
learning rate compiles nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Final

import numpy as np

from uopc.ir import UOp, dtypes, sink
from uopc.tensor import Tensor
from uopc.tensor.ops.alignment import wide_dtype
from uopc.tensor.updates import compute, is_tracing

# PyTorch's names for settings, which a port is likely to try.
OTHER_SPELLINGS: Final = {"weight_decay": ("wd",), "betas": ("b1", "b2")}
_LIMITS: Final = {"b1": 1, "b2": 1}


class Group(Mapping[str, Any]):
    """Parameters that share settings. Read and set those as `group["lr"]`.

    `state` has, under each of `kept`, a tensor for each parameter. If `needs` names a setting, it
    stays empty while that has always been 0. `steps` may count each parameter's updates, and
    `initial` is the rate that the group had when a schedule first saw it.
    """

    __slots__ = (
        *("_decays", "_kept", "_names", "_needs", "_params"),
        *("initial", "settings", "state", "steps"),
    )

    def __init__(
        self,
        params: list[Tensor],
        settings: Mapping[str, float],
        kept: tuple[str, ...],
        needs: str | None,
        *,
        counts_steps: bool,
    ) -> None:
        self._params, self._names, self._kept, self._needs = params, tuple(settings), kept, needs
        device = params[0].device if params else None
        numbers = [_checked(name, value) for name, value in settings.items()]
        self.settings = Tensor(numbers, dtypes.f64, device=device)
        self._decays = bool(settings.get("wd"))  # A trace cannot read that from the tensor.
        self.initial: float | None = None
        self.steps = Tensor([0] * len(params), dtypes.i64, device=device) if counts_steps else None
        self.state = self.zeros() if needs is None or settings[needs] else {}

    def zeros(self) -> dict[str, list[Tensor]]:
        """A new `state`. It is at least f32, since the square of a gradient underflows 16 bits."""
        return {name: list(map(_zeros, self._params)) for name in self._kept}

    def _undecayed(self) -> Tensor:
        """The settings, for a plan that skips rows. An export can get a decay from a checkpoint."""
        return compute(_without_decay, self.settings, at=self._names.index("wd"))[0]

    def __getitem__(self, name: str) -> Any:
        if name == "params":
            return self._params
        if name not in self._names:
            raise KeyError(name)
        return self.settings.tolist()[self._names.index(name)]

    def __setitem__(self, name: str, value: float | Tensor) -> None:
        require_known([name], self._names)
        number = value if isinstance(value, Tensor) and is_tracing() else _checked(name, value)
        if name == self._needs and not self.state and (isinstance(number, Tensor) or number):
            self.state = self.zeros()
        if name == "wd" and not self._decays and (isinstance(number, Tensor) or number):
            self._decays = True
        if isinstance(number, Tensor):
            (number,) = compute(_checked_when_run, number, name=name)
        if is_tracing():
            (new,) = compute(_replaced, self.settings, number, at=self._names.index(name))
            self.settings.assign(new)
        else:  # Writing the numbers anew needs no kernel.
            numbers = self.settings.numpy()
            numbers[self._names.index(name)] = number
            self.settings.assign(numbers)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in Group.__slots__:
            raise AttributeError(f"optimizer: set a group's {name} as group[{name!r}] = value")
        object.__setattr__(self, name, value)

    def __iter__(self) -> Iterator[str]:
        return iter(["params", *self._names])

    def __len__(self) -> int:
        return 1 + len(self._names)


def require_known(
    names: Iterable[str], known: Iterable[str], error: Callable[[str], Exception] = ValueError
) -> None:
    for name in names:
        if name not in known:
            ours = [each for each in OTHER_SPELLINGS.get(name, ()) if each in known]
            remedy = " and ".join(ours) or f"one of {', '.join(known)}"
            raise error(f"optimizer: there is no hyperparameter {name!r}; use {remedy}")


def _zeros(param: Tensor) -> Tensor:
    return Tensor(np.zeros(param.shape, np.float32), wide_dtype(param.dtype), device=param.device)


def _checked(name: str, value: float | Tensor) -> float:
    if not 0 <= (number := float(value)) < _LIMITS.get(name, math.inf):
        raise ValueError(f"{_bounds(name)}, got {value}")
    return number


def _bounds(name: str) -> str:
    return f"optimizer: {name} must be at least 0 and below {_LIMITS.get(name, math.inf)}"


def _without_decay(settings: UOp, *, at: int) -> UOp:
    is_zero = settings.shrink([(at, at + 1)]).reshape(()).eq(0)
    message = "optimizer: this step was compiled without weight decay; set wd before exporting it"
    return sink(settings.check(is_zero, message))


def _checked_when_run(number: UOp, *, name: str) -> UOp:
    if math.prod(number.shape) != 1:
        raise ValueError(f"optimizer: {name} must be one number, got the shape {number.shape}")
    number = number.reshape(()).cast(dtypes.f64)
    return sink(number.check((number >= 0) & (number < _LIMITS.get(name, math.inf)), _bounds(name)))


def _replaced(settings: UOp, number: UOp, *, at: int) -> UOp:
    is_it = UOp.arange(settings.shape[0]).eq(at)
    return sink(is_it.where(number.expand(settings.shape), settings))
