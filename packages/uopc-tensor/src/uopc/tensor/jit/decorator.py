"""`jit`: trace a function, and replay the plan for as long as that is proven to do the same."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any, Final, ParamSpec, TypeVar, overload

from uopc.tensor.context.config import current, say, setting_change
from uopc.tensor.context.modes import modes
from uopc.tensor.jit import trust
from uopc.tensor.jit.finishing import abandon, finish
from uopc.tensor.jit.guards import Check, Miss
from uopc.tensor.jit.proof import Proof
from uopc.tensor.jit.replay import Replay
from uopc.tensor.jit.staleness import difference
from uopc.tensor.jit.tracing import Trace
from uopc.tensor.lazy.handle import TRACE

_Arguments = ParamSpec("_Arguments")
_Returned = TypeVar("_Returned")

MAX_RECORDINGS: Final = 64
# Watching is slow. After this many traces that nothing replayed, ever fewer calls are watched.
_PATIENCE: Final = 16


@overload
def jit(function: Callable[_Arguments, _Returned], /) -> Callable[_Arguments, _Returned]: ...
@overload
def jit(
    *, check: bool = False
) -> Callable[[Callable[_Arguments, _Returned]], Callable[_Arguments, _Returned]]: ...
def jit(function: Any = None, /, *, check: bool = False) -> Any:
    """Make a function of tensors run as one plan, and spare its Python code where that is safe.

    The result is always the plain function's. A call replays an earlier one if all the Python state
    that the code read is unchanged, and the code changed nothing but tensors. Otherwise the code
    runs. With `check`, or the setting `check_jit`, it always runs, and `RuntimeError` is raised if
    a replay would have differed.
    """
    if function is None:
        return functools.partial(jit, check=check)
    if not callable(function):
        raise TypeError(f"jit: expected a function, got a {type(function).__name__}")
    return _Jitted(function, check)


@dataclass(eq=False, slots=True)
class _Variant:
    """A replay, and the modes and the Python state in which it is valid."""

    key: tuple[Any, ...]
    check: Check
    replay: Replay
    is_used: bool = False


class _Jitted:
    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], check: bool) -> None:
        functools.update_wrapper(self, function, updated=())
        self._check = check
        self._variants: list[_Variant] = []  # The latest to be used comes first.
        self._misses = 0
        self._obstacle = ""

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        is_method = instance is not None and hasattr(type(self.__wrapped__), "__get__")
        is_static = isinstance(self.__wrapped__, staticmethod)
        return MethodType(self, instance) if is_method and not is_static else self

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A function goes by its name. A copy of a method or a model gets a `jit` of its own."""
        name = getattr(self, "__qualname__", "")
        try:
            if operator.attrgetter(name)(sys.modules[self.__module__]) is self:
                return name
        except (AttributeError, KeyError):
            pass
        return _Jitted, (self.__wrapped__, self._check)

    def __repr__(self) -> str:
        return f"jit({self.__wrapped__!r})"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function = self.__wrapped__
        if TRACE.get() is not None:
            return function(*args, **kwargs)
        chosen = current()
        training, gradients = modes()
        key = (training, gradients, chosen.key, chosen.device, chosen.lines)
        for variant in self._variants:
            if (
                variant.key == key
                and type(found := variant.check.run(function, args, kwargs)) is list
            ):
                if not variant.is_used or variant is not self._variants[0]:
                    self._use(variant)
                if self._check or chosen.check_jit:
                    self._require_fresh(variant.replay, found, args, kwargs)
                return variant.replay.run(found)
        return self._trace(key, args, kwargs)

    def _use(self, variant: _Variant) -> None:
        if not variant.is_used:
            variant.is_used, self._misses = True, 0
        self._variants = [variant, *[other for other in self._variants if other is not variant]]

    def _trace(self, key: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function, trace = self.__wrapped__, Trace()
        if current().debug:
            say(f"{trust.name_of(function)} is traced, since {self._cause(key, args, kwargs)}")
        self._misses += 1
        is_watched = self._misses <= _PATIENCE or self._misses.bit_count() == 1
        if sys.gettrace() is not None and not (self._variants or self._obstacle):
            is_watched, self._obstacle = False, "its first call was left to the debugger"
        proof = Proof(trace, function, args, kwargs) if is_watched else None
        try:
            returned = trace.run(proof.run if proof else lambda: function(*args, **kwargs))
        except BaseException:
            abandon(trace)
            raise
        if proof:
            try:
                check, replay, found = proof.conclude(returned)
            except trust.UnprovenError as error:
                self._obstacle = str(error)
            else:
                del trace, proof, returned  # They would keep tensors from being updated in place.
                used = [variant for variant in self._variants if variant.is_used]
                fresh = [variant for variant in self._variants if not variant.is_used]
                # Each is checked at every call, so drop those that no cycle of calls comes back to.
                room = _PATIENCE - 1 if self._misses <= MAX_RECORDINGS else 0
                kept = [*fresh[:room], *used[:MAX_RECORDINGS]]
                self._variants, self._obstacle = [_Variant(key, check, replay), *kept], ""
                return replay.run(found)
        del proof
        finish(trace)
        return returned

    def _cause(self, key: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        """Why no replay fits: what the one that comes nearest finds changed."""
        if self._obstacle or not self._variants:
            return self._obstacle or "this is its first call"
        checks = [variant.check for variant in self._variants if variant.key == key]
        runs = [(check.run(self.__wrapped__, args, kwargs), check) for check in checks]
        misses = [(miss, check) for miss, check in runs if isinstance(miss, Miss)]
        if not misses:
            return _mode_difference(key, [variant.key for variant in self._variants])
        miss, check = max(misses, key=lambda each: each[0].line)
        return check.explain(miss)

    def _require_fresh(
        self, old: Replay, found: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        proof = Proof(trace := Trace(), self.__wrapped__, args, kwargs)
        try:
            change = difference(old, found, *proof.conclude(trace.run(proof.run))[1:])
        except trust.UnprovenError as error:
            change = str(error)
        if change is not None:
            name = trust.name_of(self.__wrapped__)
            raise RuntimeError(f"jit: a replay of {name} would be stale, since {change}")


def _mode_difference(key: tuple[Any, ...], earlier: list[tuple[Any, ...]]) -> str:
    """How the modes and settings of a call differ from the most similar `earlier` ones."""
    training, gradients, settings, device, lines = key
    before = min(earlier, key=lambda other: sum(map(operator.ne, other, key)))
    changes = (
        f"it is now in {'train' if training else 'eval'} mode",
        f"gradients are now {'on' if gradients else 'off'}",
        settings != before[2] and setting_change(before[2], settings),
        f"the setting device was {before[3]!r} and is now {device!r}",
        f"Python lines are {'now' if lines else 'no longer'} recorded",
    )
    differing = [str(text) for text, old, new in zip(changes, before, key) if old != new]
    return differing[0] if differing else "another thread changed its state"
