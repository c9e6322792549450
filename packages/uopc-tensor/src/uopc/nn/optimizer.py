"""What optimizers share: groups, the step, and state that is named after its parameters.

A subclass says what it keeps for each parameter, and gives the rule that updates one. A step
changes nothing but tensors, so `jit` can replay it.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, ClassVar

from uopc.ir import DType, UOp, sink
from uopc.nn import optimizer_state
from uopc.nn.groups import OTHER_SPELLINGS, Group, require_known
from uopc.nn.state import Finish, Parameters, Trainer
from uopc.tensor import Tensor, no_grad
from uopc.tensor.autograd.ignored import listed_gradient, reached_gradient, run_time_flag
from uopc.tensor.autograd.listed import reached_rows, with_rows
from uopc.tensor.ops.alignment import respelled, same_shape, wide_dtype
from uopc.tensor.updates import Update, compute, update
from uopc.tensor.weights.walk import Survey

Params = Iterable[Tensor] | Iterable[Mapping[str, Any]]
# A group's settings, a parameter's gradient, the parameter, and what is kept for it.
Row = tuple[Tensor, ...]


class Optimizer(Trainer):
    """The base of optimizers. A subclass names what is `kept`, and defines a `rule`.

    `params` are tensors, or groups like `{"params": ..., "lr": 1}`. `defaults` are the
    hyperparameters, each of which becomes an attribute, as `lr` is. A parameter that is frozen, or
    has no gradient at a step, is left alone.
    """

    kept: ClassVar[tuple[str, ...]] = ()
    """The names of the tensors that are kept for each parameter, which start as zeros."""
    _needs: ClassVar[str | None] = None  # The setting without which nothing need be kept.
    _counts_steps: ClassVar[bool] = True

    def __init__(self, params: Params, **defaults: float) -> None:
        if isinstance(params, Tensor):
            raise TypeError("optimizer: expected a list of tensors, such as nn.parameters(model)")
        _require_free_names(type(self), defaults)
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

    def rule(self, group: Any, param: Tensor, grad: Tensor, /, *kept: Tensor) -> Any:
        """What a subclass defines: the new parameter, followed by the new value of each of `kept`.

        `group` has each hyperparameter as an attribute, and `steps`, which counts this parameter's
        updates from 1. All are tensors, and floats of at least 32 bits.
        """
        raise NotImplementedError(f"{type(self).__name__}: a subclass of Optimizer needs a rule")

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
        group = Group(members, settings, self.kept, self._needs, counts_steps=self._counts_steps)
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
        pairs = zip(map(listed_gradient, self.params), gradients)
        held = [gradient if listed is None else listed for listed, gradient in pairs]
        update(updates, *extra, *[gradient for gradient in held if gradient is not None])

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
        indices: dict[int, Tensor] = {}
        for at, (_, _, param, *_) in rows.items() if self._moves_only_by_gradient(group) else ():
            if (listed := listed_gradient(param)) is not None:
                indices[at], gradient, reached = compute(reached_rows, listed, param)
                rows[at] = group._undecayed(), gradient, reached
        flags: list[Any] = list(map(run_time_flag, group._params))
        doubtful = [at for at in rows if flags[at] is not None]
        updates, counted = list[Update](), list[Tensor]()
        if rows and group.steps is not None:
            moving = tuple([at in rows for at in range(len(group._params))])
            counted = self._counted(group, group.steps, moving)
            steps = counted[0]
            for at in doubtful:
                steps[at] = flags[at].where(steps[at], group.steps[at])
            updates.append((group.steps, steps))
        new = self._moved(group, rows, counted)
        old = [x for row in rows.values() for x in row[2:]]
        for position, at in enumerate(rows) if indices else ():
            if at in indices:
                old[position] = table = group._params[at]
                (new[position],) = compute(with_rows, table, indices[at], new[position])
        if doubtful:
            each = [flags[at] for at, row in rows.items() for _ in row[2:]]
            new = [b if flag is None else flag.where(b, a) for a, b, flag in zip(old, new, each)]
        return updates + list(zip(old, new, strict=True))

    def _moves_only_by_gradient(self, group: Group) -> bool:
        """Whether nothing is kept, and the rule leaves an element whose gradient is 0 as it is."""
        return False

    def _counted(self, group: Group, steps: Tensor, moving: tuple[bool, ...]) -> list[Tensor]:
        """The group's new counts, and then whatever else `_moved` needs of the whole group."""
        return compute(advanced, steps, moving=moving)

    def _moved(
        self, group: Group, rows: Mapping[int, Row], counted: Sequence[Tensor]
    ) -> list[Tensor]:
        """The new value of each parameter, each followed by those of what is kept for it."""
        numbers: dict[DType, dict[str, Tensor]] = {}
        moved = []
        with no_grad():
            for at, (settings, gradient, *own) in rows.items():
                if (dtype := wide_dtype(own[0].dtype)) not in numbers:
                    numbers[dtype] = {
                        x: settings[k].cast(dtype) for k, x in enumerate(group._names)
                    }
                given = SimpleNamespace(**numbers[dtype], steps=counted[0][at].cast(dtype))
                # The rule may write to these, and a step that fails must have changed nothing.
                param, grad, *kept = [x.cast(dtype).clone() for x in (own[0], gradient, *own[1:])]
                moved += self._fitted(self.rule(given, param, grad, *kept), own)
        return moved

    def _fitted(self, returned: Any, own: Sequence[Tensor]) -> list[Tensor]:
        """What the rule returned, in the dtypes of the tensors that it replaces."""
        new = returned if isinstance(returned, tuple | list) else [returned]
        rule, names = f"{type(self).__name__}.rule", ("param", *self.kept)
        if len(new) != len(names) or not all(isinstance(x, Tensor) for x in new):
            got = ", ".join([type(x).__name__ for x in new])
            raise TypeError(f"{rule}: expected the new tensors ({', '.join(names)}), got ({got})")
        whats = [f"{rule}: the new {name}" for name in names]
        return [compute(_stored, x, old, what=what)[0] for x, old, what in zip(new, own, whats)]

    def _named_state(self, names: Mapping[int, str] | None) -> dict[str, Tensor]:
        return optimizer_state.named(self._layout(names))

    def _receive(
        self, state: dict[str, Tensor], model: Survey | None
    ) -> tuple[dict[str, Tensor], Finish]:
        layout = self._layout(None if model is None else model.names())
        return optimizer_state.receive(layout, state, model)

    def _layout(self, names: Mapping[int, str] | None) -> optimizer_state.Layout:
        known = self._names if names is None else [names.get(id(param)) for param in self.params]
        definer = next(cls for cls in type(self).__mro__ if {"rule", "_rule"} & {*vars(cls)})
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


def _require_free_names(cls: type[Optimizer], settings: Collection[str]) -> None:
    """Settings become attributes, and what is kept becomes part of the names in a checkpoint."""
    if "lr" not in settings:
        raise TypeError(f"{cls.__name__}: an optimizer needs the hyperparameter lr")
    for name in settings:
        if name in ("params", "param_groups", "steps") or (name != "lr" and hasattr(cls, name)):
            raise TypeError(
                f"{cls.__name__}: {name!r} is taken; give the hyperparameter another name"
            )
    kept, taken = cls.kept, optimizer_state.RESERVED
    are_names = type(kept) is tuple and all(type(x) is str and x.isidentifier() for x in kept)
    if not are_names or len(set(kept) - taken) < len(kept):
        raise TypeError(
            f"{cls.__name__}: kept must be a tuple of distinct names other than "
            f"{', '.join(sorted(taken))}, got {kept!r}"
        )


def advanced(steps: UOp, *, moving: tuple[bool, ...]) -> UOp:
    """A SINK of a group's counts, each one higher if its parameter is moving."""
    at, start, spans = UOp.arange(len(moving)), 0, []
    for moves, run in itertools.groupby(moving):
        span = (at >= start) & (at < (start := start + len(list(run))))
        spans += [span] * moves
    steps = steps + (1 if all(moving) else functools.reduce(operator.or_, spans).cast(steps.dtype))
    return sink(steps)


def _stored(new: UOp, old: UOp, *, what: str) -> UOp:
    if not same_shape(new.shape, old.shape):
        raise ValueError(f"{what} must have the shape {old.shape}, got {new.shape}")
    return sink(respelled(new, old.shape).cast(old.dtype))
