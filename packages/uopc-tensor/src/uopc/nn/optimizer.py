"""What optimizers share: groups, the step, and state that is named after its parameters.

A subclass says what it keeps for each parameter, and gives the rule that updates one. A step
changes nothing but tensors, so `jit` can replay it.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, ClassVar

from uopc.ir import UOp, dtypes, sink
from uopc.nn import optimizer_state
from uopc.nn.groups import OTHER_SPELLINGS, Group, require_known
from uopc.nn.state import Finish, Parameters, Trainer
from uopc.tensor import Tensor
from uopc.tensor.autograd.ignored import reached_gradient, run_time_flag
from uopc.tensor.lazy.operations import Function
from uopc.tensor.ops.alignment import wide_dtype
from uopc.tensor.updates import Update, compute, compute_each, update
from uopc.tensor.weights.walk import Survey

Params = Iterable[Tensor] | Iterable[Mapping[str, Any]]


class Optimizer(Trainer):
    """`params` are tensors, or groups like `{"params": ..., "lr": 1}`.

    A parameter that is frozen, or has no gradient at a step, is left alone. Each setting is an
    attribute, as `lr` is.
    """

    _kept: ClassVar[tuple[str, ...]] = ()  # What is kept for each parameter: zeros at first.
    _needs: ClassVar[str | None] = None  # The setting without which nothing need be kept.
    _counts_steps: ClassVar[bool] = False  # Whether `_factors` uses its `steps`.

    def __init__(self, params: Params, **defaults: float) -> None:
        if isinstance(params, Tensor):
            raise TypeError("optimizer: expected a list of tensors, such as nn.parameters(model)")
        self.param_groups: list[Group] = []
        """A mapping for each group, of its `"params"` and its settings, which can be set."""
        self.params: list[Tensor] = []
        """The parameters of all groups."""
        self._names: list[str | None] = []  # As `nn.parameters` found them.
        self._defaults = defaults
        given: Any = params if isinstance(params, list | set) else list(params)
        grouped = bool(given) and all(isinstance(entry, Mapping) for entry in given)
        for entry in given if grouped else [{"params": given}]:
            self.add_param_group(entry)
        if not self.params:
            raise ValueError("optimizer: there are no parameters; is requires_grad set on them?")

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

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Train more parameters. Settings that the group lacks are the constructor's."""
        if not isinstance(param_group, Mapping) or "params" not in param_group:
            raise ValueError('optimizer: a group is a dict, which needs its "params"')
        settings = dict(param_group)
        given = settings.pop("params")
        names = given.names if isinstance(given, Parameters) else {}
        members = _members(given, names)
        require_known(settings, self._defaults)
        if not set(map(id, self.params)).isdisjoint(map(id, members)):
            raise ValueError("optimizer: a parameter is in more than one group")
        Tensor.realize_all(*members)
        settings = self._defaults | settings
        group = Group(members, settings, self._kept, self._needs, counts_steps=self._counts_steps)
        self.param_groups.append(group)
        self.params += members
        # Two layers that were searched apart each have a "weight".
        names = names if set(self._names).isdisjoint(names.values()) else {}
        self._names += [names.get(id(param)) for param in members]

    @property
    def lr(self) -> float:
        """The first group's learning rate. Setting it sets that of every group."""
        return float(self.param_groups[0]["lr"])

    @lr.setter
    def lr(self, value: float) -> None:
        self.__setattr__("lr", value)

    def __getattr__(self, name: str) -> float:
        if name not in vars(self).get("_defaults", ()):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return float(self.param_groups[0][name])

    def __setattr__(self, name: str, value: Any) -> None:
        settings = vars(self).get("_defaults", {})
        if name in settings:
            for group in self.param_groups:
                group[name] = value
            return
        # A subclass may have attributes of its own. Any other new name is a misspelled setting.
        is_open = not type(self).__module__.startswith("uopc.") and name not in OTHER_SPELLINGS
        if settings and not (is_open or name.startswith("_") or hasattr(self, name)):
            require_known([name], settings, AttributeError)
        object.__setattr__(self, name, value)

    def zero_grad(self) -> None:
        """Set each parameter's gradient to None."""
        for param in self.params:
            param.grad = None

    def step(self, *extra: Tensor) -> None:
        """Update the parameters, and compute `extra` in the same plan. A failure changes none."""
        self._require_unaltered()
        gradients = list(map(reached_gradient, self.params))
        remaining = iter(gradients)
        updates = [each for group in self.param_groups for each in self._updates(group, remaining)]
        if not updates and not any(x.requires_grad and x.grad is not None for x in self.params):
            raise ValueError(
                "step: no parameter has a gradient; set requires_grad, and call backward() first"
            )
        # A gradient that stayed lazy would keep the old parameters alive.
        update(updates, *extra, *[gradient for gradient in gradients if gradient is not None])

    def _require_unaltered(self) -> None:
        groups = [group._params if type(group) is Group else [None] for group in self.param_groups]
        grouped = [param for params in groups for param in params]
        if len(grouped) != len(self.params) or any(map(operator.is_not, grouped, self.params)):
            raise ValueError("step: a list of parameters was changed by hand; use add_param_group")

    def _updates(self, group: Group, gradients: Iterator[Tensor | None]) -> list[Update]:
        """The new values of a group's tensors. It takes as many `gradients` as it has members."""
        settings, members = group.settings, zip(group._params, *group.state.values())
        rows = {
            at: (settings, gradient, *own)
            for at, (own, gradient) in enumerate(zip(members, gradients))
            if gradient is not None and own[0].requires_grad
        }
        flags: list[Any] = list(map(run_time_flag, group._params))
        doubtful = [at for at in rows if flags[at] is not None]
        method: Any = (type(self), group._names)
        updates, factors = list[Update](), list[Tensor]()
        if rows and group.steps is not None:
            moving = tuple([at in rows for at in range(len(group._params))])
            steps, *factors = compute(_count, settings, group.steps, method=method, moving=moving)
            for at in doubtful:
                steps[at] = flags[at].where(steps[at], group.steps[at])
            updates.append((group.steps, steps))
        new = compute_each(_mover(method, 1 + len(group.state)), rows, factors)
        old = [x for row in rows.values() for x in row[2:]]
        if doubtful:
            each = [flags[at] for at, row in rows.items() for _ in row[2:]]
            new = [b if flag is None else flag.where(b, a) for a, b, flag in zip(old, new, each)]
        return updates + list(zip(old, new, strict=True))

    def _named_state(self, names: Mapping[int, str] | None) -> dict[str, Tensor]:
        return optimizer_state.named(self._layout(names))

    def _receive(
        self, state: dict[str, Tensor], model: Survey | None
    ) -> tuple[dict[str, Tensor], Finish]:
        layout = self._layout(None if model is None else model.names())
        return optimizer_state.receive(layout, state, model)

    def _layout(self, names: Mapping[int, str] | None) -> optimizer_state.Layout:
        known = self._names if names is None else [names.get(id(param)) for param in self.params]
        definer = next(cls for cls in type(self).__mro__ if "_rule" in vars(cls))
        numbers = itertools.count()
        labels = iter([f"#{next(numbers)}" if name is None else name for name in known])
        grouped = [[next(labels) for _ in group._params] for group in self.param_groups]
        name, has_model = definer.__name__.lower(), names is not None
        return optimizer_state.Layout(name, self.param_groups, grouped, has_model)


def _members(given: Any, names: Mapping[int, str]) -> list[Tensor]:
    if isinstance(given, set | frozenset):
        raise TypeError("optimizer: a set has another order in each run; give a list")
    members = [given] if isinstance(given, Tensor) else list(given)
    for position, param in enumerate(members):
        if not isinstance(param, Tensor):
            raise TypeError(f"optimizer: expected tensors, got a {type(param).__name__}")
        if not param.dtype.is_float:
            raise TypeError(f"optimizer: only floats have gradients, not {param.dtype}")
        if not param.is_leaf:
            raise ValueError(
                f"optimizer: {names.get(id(param)) or f'parameter {position}'} is computed from "
                "another parameter, and a step would untie them; compute it at each call, or make "
                "it a parameter of its own with detach().requires_grad_()"
            )
    return list({id(param): param for param in members}.values())


# An optimizer's class, and the names of its settings.
_Method = tuple[type[Optimizer], tuple[str, ...]]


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
    at, start, spans = UOp.arange(len(moving)), 0, []
    for moves, run in itertools.groupby(moving):
        span = (at >= start) & (at < (start := start + len(list(run))))
        spans += [span] * moves
    steps = steps + (1 if all(moving) else functools.reduce(operator.or_, spans).cast(steps.dtype))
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
