"""The settings: read once from the environment, and changed within a scope by `settings`."""

from __future__ import annotations

import dataclasses
import os
import re
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any, Final, TypeAlias

from uopc.ir import PatternMatcher, UOp
from uopc.ir.abi.storage import cache_root
from uopc.lower import KernelInfo, Options, Opts
from uopc.tensor.context.scopes import Scope

Pass: TypeAlias = PatternMatcher | Callable[[UOp], UOp]
Scheduler: TypeAlias = Opts | Callable[[KernelInfo], Opts | None]

_RANGES: Final = {
    "opt": range(3),
    "debug": range(5),
    "threads": range(1, 1025),
    "search_seconds": range(1, 86401),
}
_SWITCHES: Final = {"check_jit": range(2), "check_nan": range(2)}
PRECISIONS: Final = ("exact", "fast", "bf16")
# All that a plan depends on.
_PLAN_FIELDS: Final = (
    *("opt", "threads", "cache", "fuse_reduce", "precision", "search_seconds"),
    *("cc", "cflags", "inherited_cflags"),
)
# Empty until some settings ask for Python lines, so that operations need not look the settings up.
LINES_ASKED: Final[set[bool]] = set()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Every choice that a user can make about compiling and running. None asks for the default."""

    device: str = "cpu"
    opt: int = 1
    debug: int = 0
    threads: int | None = None
    cache: str | None = None
    cc: str | None = None
    cflags: tuple[str, ...] = ()
    inherited_cflags: tuple[str, ...] = ()  # CFLAGS, which may be meant for other programs.
    fuse_reduce: bool = False
    precision: str = "exact"
    check_jit: bool = False
    check_nan: bool = False
    profile: str | None = None
    search_seconds: int = 20
    passes: tuple[Pass, ...] = ()
    schedule: Scheduler | None = None
    watcher: Callable[[Any], None] | None = None  # It is shown each run before it starts.

    def __post_init__(self) -> None:
        for name in _RANGES:
            value = getattr(self, name)
            unset = value is None and name == "threads"
            if not unset and (not isinstance(value, int) or value not in _RANGES[name]):
                raise ValueError(f"settings: {name} {_must_be(_RANGES[name], value)}")
        _check_precision("settings: precision", self.precision)
        if lines := bool(self.check_nan or self.watcher):
            LINES_ASKED.add(True)
        key = "\n".join([f"{name}={getattr(self, name)!r}" for name in _PLAN_FIELDS])
        # Passes that share a name share this key, and are told apart by what they do to a graph.
        key += f"\npasses={list(map(pass_name, self.passes))}"
        object.__setattr__(self, "key", f"{key}\nschedule={_schedule_name(self.schedule)}")
        object.__setattr__(self, "calls_back", bool(self.passes) or callable(self.schedule))
        object.__setattr__(self, "lines", lines)
        object.__setattr__(self, "watched", bool(lines or self.debug or self.profile))

    key: str = dataclasses.field(init=False, repr=False)  # A string is quick to hash.
    # Whether a plan depends on the user's code, which must be asked again before each use.
    calls_back: bool = dataclasses.field(init=False, repr=False)
    lines: bool = dataclasses.field(init=False, repr=False)
    watched: bool = dataclasses.field(init=False, repr=False)


SCOPED: Final[ContextVar[Settings | None]] = ContextVar("uopc.settings", default=None)


def current() -> Settings:
    """The settings in force in this thread."""
    return SCOPED.get() or _defaults()


class Changes(Scope):
    """Some fields, laid over the settings that are in force whenever the block begins."""

    def __init__(self, **fields: Any) -> None:
        super().__init__(SCOPED, None)
        self._fields = fields

    def value(self) -> Settings:
        return dataclasses.replace(current(), **self._fields)


def settings(
    *,
    device: str | None = None,
    opt: int | None = None,
    debug: int | None = None,
    threads: int | None = None,
    cache: str | os.PathLike[str] | None = None,
    cc: str | None = None,
    cflags: str | Sequence[str] | None = None,
    fuse_reduce: bool | None = None,
    precision: str | None = None,
    check_jit: bool | None = None,
    check_nan: bool | None = None,
    profile: str | os.PathLike[str] | None = None,
    search_seconds: int | None = None,
    passes: Sequence[Pass] | None = None,
    schedule: Scheduler | None = None,
) -> Scope:
    """A block, or a decorator, within which this thread uses other settings.

    `device` applies when a tensor is made, and the others when a plan is compiled or run.
    `passes` are `PatternMatcher`s, or functions from a SINK to a SINK, which rewrite each plan's
    graph in this order. `schedule` is an `Opts` for every kernel that has its axes, or a function
    from a `KernelInfo` to an `Opts`, or to None for the default.
    """
    flags = shlex.split(cflags) if isinstance(cflags, str) else cflags
    given: dict[str, Any] = {
        "device": device,
        "opt": opt,
        "debug": debug,
        "threads": threads,
        "cache": None if cache is None else os.fspath(cache),
        "cc": cc,
        "cflags": None if flags is None else tuple(flags),
        "inherited_cflags": None if flags is None else (),
        "fuse_reduce": fuse_reduce,
        "precision": precision,
        "check_jit": check_jit,
        "check_nan": check_nan,
        "profile": profile and os.path.abspath(profile),
        "search_seconds": search_seconds,
        "passes": None if passes is None else _passes(passes),
        "schedule": Options(schedule=schedule).schedule,
    }
    return Changes(**{name: value for name, value in given.items() if value is not None})


def _passes(given: Sequence[Pass]) -> tuple[Pass, ...]:
    if not isinstance(given, list | tuple):
        raise TypeError(f"settings: passes must be a list, got a {type(given).__name__}")
    for each in given:
        if not (isinstance(each, PatternMatcher) or callable(each)):
            raise TypeError(f"settings: a pass is a PatternMatcher or a function, got {each!r}")
    return tuple(given)


def pass_name(given: Pass) -> str:
    named = getattr(given, "func", given)  # What a functools.partial wraps.
    return str(getattr(named, "__name__", type(named).__name__))


def _schedule_name(given: Scheduler | None) -> str:
    """Functions that share a name and a line are told apart by their answers."""
    if not callable(given):
        return repr(given)
    line = getattr(getattr(given, "__code__", None), "co_firstlineno", None)
    name = getattr(given, "__name__", type(given).__name__)
    return f"{name} of line {line}" if line else str(name)


def say(text: str) -> None:
    """Print a line that the `debug` setting asks for."""
    print(f"uopc: {text}", file=sys.stderr)


def setting_change(before: str, after: str) -> str:
    """How two settings with these different keys differ."""
    old, new = next((a, b) for a, b in zip(before.split("\n"), after.split("\n")) if a != b)
    return f"the setting {old.replace('=', ' was ', 1)} and is now {new.partition('=')[2]}"


def cache_folder() -> str:
    """The folder that holds compiled plans and downloads."""
    return cache_root(current().cache or None)


@cache
def _defaults() -> Settings:
    return from_environment(os.environ)


def from_environment(environment: Mapping[str, str]) -> Settings:
    """The settings that these variables ask for. An empty variable counts as unset."""
    given = {name: text.strip() for name, text in environment.items() if text.strip()}
    fields: dict[str, Any] = {}
    for name, allowed in (_RANGES | _SWITCHES).items():
        if (text := given.get(variable := f"UOPC_{name.upper()}")) is not None:
            if not _spells(text, allowed):
                raise ValueError(f"{variable} {_must_be(allowed, text)}")
            fields[name] = int(text)
        elif name in ("opt", "debug") and _spells(plain := given.get(name.upper(), ""), allowed):
            fields[name] = int(plain)  # Other programs use these names for other things.
    for name, variable in (("cflags", "UOPC_CFLAGS"), ("inherited_cflags", "CFLAGS")):
        try:
            fields[name] = tuple(shlex.split(given.get(variable, "")))
        except ValueError as error:
            raise ValueError(f"{variable} cannot be split into words: {error}") from None
    fields["precision"] = given.get("UOPC_PRECISION", "exact").lower()
    _check_precision("UOPC_PRECISION", fields["precision"])
    device = given.get("UOPC_DEVICE", "cpu").lower()
    if profile := given.get("UOPC_PROFILE"):
        fields["profile"] = os.path.abspath(profile)  # The process may change its folder.
    return Settings(device=device, cache=given.get("UOPC_CACHE"), cc=given.get("CC"), **fields)


def _check_precision(name: str, value: str) -> None:
    if value not in PRECISIONS:
        raise ValueError(f"{name} must be one of {', '.join(PRECISIONS)}, got {value!r}")


def _spells(text: str, allowed: range) -> bool:
    return re.fullmatch("0|[1-9][0-9]{0,8}", text) is not None and int(text) in allowed


def _must_be(allowed: range, value: object) -> str:
    return f"must be a whole number from {allowed[0]} to {allowed[-1]}, got {value!r}"
