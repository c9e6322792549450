"""Optimizers, and gradient clipping.

All that a step reads is a tensor, hyperparameters included. So `jit` finds it by itself, and a new
learning rate compiles nothing. Updates and state are at least f32, since the square of a gradient
underflows 16 bits.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from uopc.ir import Ops, UOp, dtypes, sink
from uopc.nn.state import load_state_dict
from uopc.tensor import Tensor, no_grad
from uopc.tensor.ops.alignment import wide_dtype
from uopc.tensor.updates import Update, compute, is_tracing, update

Params = Iterable[Tensor] | Iterable[Mapping[str, Any]]

# PyTorch's names for hyperparameters, which a port is likely to try.
_OTHER_SPELLINGS = {"weight_decay": "wd", "betas": "b1 and b2"}


class Group(Mapping[str, Any]):
    """Parameters that share hyperparameters. Read and set those as `group["lr"]`."""

    def __init__(self, params: list[Tensor], values: Mapping[str, float]) -> None:
        self._params, self._names = params, list(values)
        self._has_momentum = values.get("momentum", 0) > 0
        numbers = [_checked(name, value) for name, value in values.items()]
        self._values = Tensor(numbers, dtypes.f64, device=params[0].device if params else None)

    def __getitem__(self, name: str) -> Any:
        if name == "params":
            return self._params
        if name not in self._names:
            raise KeyError(name)
        return self._values.tolist()[self._names.index(name)]

    def __setitem__(self, name: str, value: float) -> None:
        _require_known([name], self._names)
        if name == "momentum" and value and not self._has_momentum:
            raise ValueError("optimizer: to use momentum later, start with a momentum above 0")
        number, index = _checked(name, value), self._names.index(name)
        if is_tracing():
            self._values.assign(compute(_replaced, self._values, number, index=index)[0])
        else:  # Writing the numbers anew needs no kernel.
            numbers = self._values.numpy()
            numbers[index] = number
            self._values.assign(numbers)

    def __iter__(self) -> Iterator[str]:
        return iter(["params", *self._names])

    def __len__(self) -> int:
        return 1 + len(self._names)


def _replaced(values: UOp, number: UOp, *, index: int) -> UOp:
    return sink(UOp.arange(values.shape[0]).eq(index).where(number.expand(values.shape), values))


def _checked(name: str, value: float) -> float:
    limit = 1 if name in ("b1", "b2") else math.inf
    if not 0 <= (number := float(value)) < limit:
        raise ValueError(f"optimizer: {name} must be at least 0 and below {limit}, got {value}")
    return number


def _require_known(names: Iterable[str], known: Iterable[str]) -> None:
    for name in names:
        if name not in known:
            remedy = _OTHER_SPELLINGS.get(name) or f"one of {', '.join(known)}"
            raise ValueError(f"optimizer: there is no hyperparameter {name!r}; use {remedy}")


class Optimizer:
    """What the optimizers share. `params` are tensors, or groups like `{"params": ..., "lr": 1}`.

    Each parameter is set to require a gradient. One that has no gradient at a step is left alone.
    """

    _name: ClassVar[str]

    def __init__(self, params: Params, **defaults: float) -> None:
        if isinstance(params, Tensor):
            raise TypeError("optimizer: expected a list of tensors, such as nn.parameters(model)")
        given: list[Any] = list(params)
        grouped = bool(given) and all(isinstance(entry, Mapping) for entry in given)
        self.param_groups: list[Group] = []
        for entry in given if grouped else [{"params": given}]:
            values = dict(entry)
            members = values.pop("params", None)
            if members is None:
                raise ValueError('optimizer: a group needs its "params"')
            _require_known(values, defaults)
            members = [members] if isinstance(members, Tensor) else list(members)
            for param in members:
                if not isinstance(param, Tensor):
                    raise TypeError(f"optimizer: expected tensors, got a {type(param).__name__}")
            distinct = list({id(param): param for param in members}.values())
            self.param_groups.append(Group(distinct, defaults | values))
        self.params: list[Tensor] = [p for group in self.param_groups for p in group["params"]]
        if not self.params:
            raise ValueError("optimizer: there are no parameters; is requires_grad set on them?")
        if len(set(map(id, self.params))) < len(self.params):
            raise ValueError("optimizer: a parameter is in more than one group")
        for param in self.params:
            param.requires_grad_(param.is_leaf).requires_grad_()  # This drops a history, if any.
        Tensor.realize_all(*self.params)
        self._state = {f"groups.{k}": group._values for k, group in enumerate(self.param_groups)}

    @property
    def lr(self) -> float:
        """The first group's learning rate. Setting it sets that of every group."""
        return float(self.param_groups[0]["lr"])

    @lr.setter
    def lr(self, value: float) -> None:
        for group in self.param_groups:
            group["lr"] = value

    def zero_grad(self) -> None:
        """Set each parameter's gradient to None."""
        for param in self.params:
            param.grad = None

    def step(self, *extra: Tensor) -> None:
        """Update the parameters, and compute `extra` in the same plan. A failure changes none."""
        gradients = [param.grad for param in self.params]
        if all(gradient is None for gradient in gradients):
            raise ValueError("step: no parameter has a gradient; call backward() first")
        updates: list[Update] = []
        start = 0
        for number, group in enumerate(self.param_groups):
            span = range(start, start := start + len(group._params))
            pairs = [(k, gradient) for k in span if (gradient := gradients[k]) is not None]
            updates += self._updates(number, group._values, pairs) if pairs else []
        # A gradient that stayed lazy would keep the old parameters alive.
        update(updates, *extra, *[gradient for gradient in gradients if gradient is not None])

    def _updates(
        self, group: int, values: Tensor, gradients: list[tuple[int, Tensor]]
    ) -> list[Update]:
        """The new values of one group's parameters and state, given gradients by position."""
        raise NotImplementedError

    def _add_state(self, name: str, positions: Iterable[int]) -> None:
        for position in positions:
            param = self.params[position]
            zeros = np.zeros(param.shape, np.float32)
            self._state[f"{name}.{position}"] = Tensor(
                zeros, wide_dtype(param.dtype), device=param.device
            )

    def state_dict(self) -> dict[str, Tensor]:
        """A snapshot of the hyperparameters and of what is kept for each parameter, by position."""
        return {f"{self._name}.{name}": value.detach() for name, value in self._state.items()}

    def load_state_dict(self, state: Mapping[str, Tensor], /) -> None:
        """Go on from a `state_dict`. One that does not fit raises `ValueError`."""
        load_state_dict({self._name: self._state}, state)


def _elements(vector: UOp) -> list[UOp]:
    return [vector.shrink([(k, k + 1)]).reshape(()) for k in range(vector.shape[0])]


class SGD(Optimizer):
    """Gradient descent: v = momentum * v + grad + wd * p, and then p -= lr * v."""

    _name = "sgd"

    def __init__(
        self, params: Params, lr: float = 0.01, momentum: float = 0.0, wd: float = 0.0
    ) -> None:
        super().__init__(params, lr=lr, momentum=momentum, wd=wd)
        start = 0
        for group in self.param_groups:
            span = range(start, start := start + len(group["params"]))
            self._add_state("velocity", span if group._has_momentum else ())

    def _updates(
        self, group: int, values: Tensor, gradients: list[tuple[int, Tensor]]
    ) -> list[Update]:
        updates: list[Update] = []
        for position, gradient in gradients:
            state = [self.params[position]]
            if (name := f"velocity.{position}") in self._state:
                state.append(self._state[name])
            updates += zip(state, compute(_descend, values, gradient, *state), strict=True)
        return updates


def _descend(values: UOp, gradient: UOp, param: UOp, *velocity: UOp) -> UOp:
    wide = param.cast(wide_dtype(param.dtype))
    lr, momentum, decay = (x.cast(wide.dtype).expand(wide.shape) for x in _elements(values))
    # 0 * inf is NaN, and an infinite parameter, such as a mask, is to stay as it is.
    direction = gradient.cast(wide.dtype) + decay.ne(0).where(decay * wide, 0)
    if velocity:
        direction = momentum * velocity[0] + direction
    return sink((wide - lr * direction).cast(param.dtype), *[direction] * len(velocity))


class AdamW(Optimizer):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019).

    With m and v the running means of grad and grad², corrected for starting at zero,
    p = p * (1 - lr * wd) - lr * m / (√v + eps). The correction counts a group's steps.
    """

    _name = "adamw"

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-8,
        wd: float = 0.0,
    ) -> None:
        super().__init__(params, lr=lr, b1=b1, b2=b2, eps=eps, wd=wd)
        for number, group in enumerate(self.param_groups):
            powers = Tensor([1, 1], dtypes.f64, device=group._values.device)
            self._state[f"powers.{number}"] = powers  # b1 and b2, to the power of the steps taken
        for name in ("mean", "square"):
            self._add_state(name, range(len(self.params)))

    def _updates(
        self, group: int, values: Tensor, gradients: list[tuple[int, Tensor]]
    ) -> list[Update]:
        state = self._state
        powers = state[f"powers.{group}"]
        (advanced,) = compute(_advance, powers, values)
        updates = [(powers, advanced)]
        for k, gradient in gradients:
            own = self.params[k], state[f"mean.{k}"], state[f"square.{k}"]
            updates += zip(own, compute(_adam, values, advanced, gradient, *own), strict=True)
        return updates


def _advance(powers: UOp, values: UOp) -> UOp:
    return sink(powers * values.shrink([(1, 3)]))


def _adam(values: UOp, powers: UOp, gradient: UOp, param: UOp, mean: UOp, square: UOp) -> UOp:
    def each(scalar: UOp) -> UOp:
        return scalar.cast(mean.dtype).expand(mean.shape)

    lr, b1, b2, eps, decay = _elements(values)
    first, second = _elements(powers)
    gradient = gradient.cast(mean.dtype)
    mean = mean * each(b1) + gradient * each(1 - b1)
    square = square * each(b2) + gradient * gradient * each(1 - b2)
    spread = square.apply(Ops.SQRT) * each(1 / (1 - second).apply(Ops.SQRT)) + each(eps)
    moved = param.cast(mean.dtype) * each(1 - lr * decay) - mean * each(lr / (1 - first)) / spread
    return sink(moved.cast(param.dtype), mean, square)


@no_grad()
def clip_grad_norm_(params: Iterable[Tensor], max_norm: float) -> Tensor:
    """Scale the gradients down so that their joint L2 norm is at most `max_norm`.

    Returns the norm that they had. To read it cheaply, pass it to the optimizer's `step`.
    """
    if not max_norm >= 0:
        raise ValueError(f"clip_grad_norm_: max_norm must be at least 0, got {max_norm}")
    params = [params] if isinstance(params, Tensor) else params
    pairs = {id(param): (param, grad) for param in params if (grad := param.grad) is not None}
    squares = [grad.cast(wide_dtype(grad.dtype)).square().sum() for _, grad in pairs.values()]
    if not squares:
        return Tensor(0.0)
    norm = sum(squares[1:], squares[0]).sqrt()
    scale = (max_norm / (norm + 1e-6)).minimum(1.0).contiguous()
    for param, grad in pairs.values():
        param.grad = (grad * scale).cast(grad.dtype)
    return norm
