"""The settings: read once from the environment, and changed within a scope by `settings`."""

from __future__ import annotations

import dataclasses
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, Final

from uopc.tensor.modes import scoped

_RANGES: Final = {
    "opt": range(3),
    "debug": range(5),
    "threads": range(1, 1025),
    "search_seconds": range(1, 86401),
}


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
    fuse_reduce: bool = False
    check_jit: bool = False
    search_seconds: int = 20

    def __post_init__(self) -> None:
        for name in _RANGES:
            value = getattr(self, name)
            unset = value is None and name == "threads"
            if not unset and (not isinstance(value, int) or value not in _RANGES[name]):
                raise ValueError(f"settings: {name} {_must_be(_RANGES[name], value)}")
        # All that a plan depends on, in a form that is quick to hash.
        fields = (self.opt, self.threads, self.cache, self.cc, self.cflags, self.fuse_reduce)
        object.__setattr__(self, "key", repr((*fields, self.search_seconds)))

    key: str = dataclasses.field(init=False, repr=False)


_SCOPED: Final[ContextVar[Settings | None]] = ContextVar("uopc.settings", default=None)


def current() -> Settings:
    """The settings in force in this thread."""
    return _SCOPED.get() or _defaults()


@contextmanager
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
    check_jit: bool | None = None,
    search_seconds: int | None = None,
) -> Iterator[None]:
    """A block, or a decorator, within which this thread uses other settings.

    `device` applies when a tensor is made, and the others when a plan is compiled or run.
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
        "fuse_reduce": fuse_reduce,
        "check_jit": check_jit,
        "search_seconds": search_seconds,
    }
    changes = {name: value for name, value in given.items() if value is not None}
    with scoped(_SCOPED, dataclasses.replace(current(), **changes)):
        yield


def cache_folder() -> str:
    """The folder that holds compiled plans and downloads."""
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "uopc")
    return os.path.expanduser(current().cache or default)


@cache
def _defaults() -> Settings:
    return from_environment(os.environ)


def from_environment(environment: Mapping[str, str]) -> Settings:
    """The settings that these variables ask for. An empty variable counts as unset."""
    given = {name: text.strip() for name, text in environment.items() if text.strip()}
    fields: dict[str, Any] = {}
    for name, allowed in (_RANGES | {"check_jit": range(2)}).items():
        if (text := given.get(variable := f"UOPC_{name.upper()}")) is not None:
            if not _spells(text, allowed):
                raise ValueError(f"{variable} {_must_be(allowed, text)}")
            fields[name] = int(text)
        elif name in ("opt", "debug") and _spells(plain := given.get(name.upper(), ""), allowed):
            fields[name] = int(plain)  # Other programs use these names for other things.
    try:
        flags = tuple(shlex.split(given.get("CFLAGS", "")))
    except ValueError as error:
        raise ValueError(f"CFLAGS cannot be split into words: {error}") from None
    device = given.get("UOPC_DEVICE", "cpu").lower()
    return Settings(
        device=device, cache=given.get("UOPC_CACHE"), cc=given.get("CC"), cflags=flags, **fields
    )


def _spells(text: str, allowed: range) -> bool:
    return re.fullmatch("0|[1-9][0-9]{0,8}", text) is not None and int(text) in allowed


def _must_be(allowed: range, value: object) -> str:
    return f"must be a whole number from {allowed[0]} to {allowed[-1]}, got {value!r}"
