"""`jit`: trace a function once for each kind of call, and replay the plan from then on."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Final, NamedTuple, ParamSpec, TypeVar, overload

from uopc.tensor import reports
from uopc.tensor.config import current
from uopc.tensor.handle import TRACE, Handle
from uopc.tensor.inspecting.recompiles import call_difference
from uopc.tensor.jitting import trees
from uopc.tensor.jitting.bindings import Bindings
from uopc.tensor.jitting.replay import Replay
from uopc.tensor.jitting.staleness import difference
from uopc.tensor.jitting.tracing import Recording, record
from uopc.tensor.modes import modes
from uopc.tensor.values import LOCK

_Arguments = ParamSpec("_Arguments")
_Returned = TypeVar("_Returned")

MAX_SIGNATURES: Final = 64
# Recordings for one signature differ in the state that they found, such as gradients or none.
_MAX_VARIANTS: Final = 4
# A full garbage collection is slow, so a function that keeps tensors every time is spared it.
_MAX_COLLECTIONS: Final = 2


@overload
def jit(function: Callable[_Arguments, _Returned], /) -> Callable[_Arguments, _Returned]: ...
@overload
def jit(
    *, check: bool = False
) -> Callable[[Callable[_Arguments, _Returned]], Callable[_Arguments, _Returned]]: ...
def jit(function: Any = None, /, *, check: bool = False) -> Any:
    """Make a function of tensors run as one plan, without running its Python code again.

    The tensors that it reads and assigns, their gradients and the random state are found by
    themselves. Shapes, dtypes, Python arguments and the modes select the plan. So do the
    function's variables and their attributes. What a module, a class or an array holds is fixed at
    the first call. With `check`, or the setting `check_jit`, every call is traced anew, and raises
    `RuntimeError` if the replay would have been stale.
    """
    if function is None:
        return functools.partial(jit, check=check)
    if not callable(function):
        raise TypeError(f"jit: expected a function, got a {type(function).__name__}")
    call = _Jitted(function, check).call

    def jitted(*args: Any, **kwargs: Any) -> Any:
        return call(args, kwargs)

    return functools.update_wrapper(jitted, function, updated=())


class _Variant(NamedTuple):
    """A replay, and the Python state in which it is valid."""

    replay: Replay
    bindings: Bindings


class _Jitted:
    def __init__(self, function: Callable[..., Any], check: bool) -> None:
        self._function, self._check = function, check
        self._name = getattr(function, "__name__", type(function).__name__)
        self._replays: OrderedDict[tuple[Any, ...], tuple[_Variant, ...]] = OrderedDict()
        # The ids of tensors that the function gets as an argument and also finds by itself.
        self._pinned: set[int] = set()
        self._collections = 0

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if TRACE.get() is not None:
            return self._function(*args, **kwargs)
        chosen = current()
        tensors: dict[int, Handle] = {}
        pinned = self._pinned
        named = trees.signature(kwargs, tensors, pinned) if kwargs else None
        given = [trees.signature(argument, tensors, pinned) for argument in args]
        arguments = list(tensors.values())
        key = (
            named,
            *modes(),
            chosen.key,
            chosen.device,
            chosen.lines,
            *given,
        )
        try:
            variants = self._replays.get(key, ())
        except TypeError:  # An array, say, could change without the key changing.
            self._report("runs without a trace, since an argument is not hashable")
            return self._function(*args, **kwargs)
        roots = self._function, args, kwargs
        for replay, bindings in variants:
            if (handles := replay.bind(arguments)) is not None and not bindings.changes(roots):
                if self._check or chosen.check_jit:
                    self._require_fresh(replay.recording, self._record(args, kwargs, arguments))
                return replay.run(handles)

        changes = variants[0].bindings.changes(roots) if variants else []
        if chosen.debug:
            with LOCK:
                if not variants:
                    why = call_difference(key, reversed(self._replays))
                elif variants[0].replay.bind(arguments) is None or not changes:
                    why = variants[0].replay.misfit(arguments)
                else:
                    why = f"{changes[0].path} has changed"
            self._report(f"is traced, since {why}")
        bindings = Bindings(roots, variants[0].bindings.ignored if variants else frozenset())
        recording = self._record(args, kwargs, arguments)
        captured, recording.alive = recording.alive, []
        if twice := set(map(id, captured)).intersection(tensors):
            self._pinned |= twice
            return self.call(args, kwargs)
        if changes and difference(variants[0].replay.recording, recording) is None:
            # A count of steps, say, that the function does not read must not cost a trace a call.
            unread = [place.path for place in changes if not place.is_variable]
            bindings.ignored = bindings.ignored.union(unread)
        bindings.settle(roots, set(map(id, captured)))
        replay = Replay(recording)
        if recording.escaped:
            self._collections += 1
            self._report("keeps a tensor that it made, so it will be traced again")
        else:
            with LOCK:
                self._replays[key] = (_Variant(replay, bindings), *variants)[:_MAX_VARIANTS]
                while len(self._replays) > MAX_SIGNATURES:
                    self._replays.popitem(last=False)
        if (handles := replay.bind(arguments)) is None:
            raise RuntimeError(
                f"jit: another thread changed the state of {self._name} in its trace"
            )
        return replay.run(handles)

    def _record(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], arguments: list[Handle]
    ) -> Recording:
        collect = self._collections < _MAX_COLLECTIONS
        return record(self._function, (args, kwargs), arguments, collect=collect)

    def _require_fresh(self, old: Recording, new: Recording) -> None:
        if (change := difference(old, new)) is not None:
            raise RuntimeError(
                f"jit: a replay of {self._name} would be stale, since {change}; "
                "pass what changes as an argument, or keep it in a tensor and assign() to that"
            )

    def _report(self, text: str) -> None:
        if current().debug:
            reports.say(f"{self._name} {text}")
