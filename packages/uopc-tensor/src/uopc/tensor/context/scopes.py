"""A value that holds within a block or a decorated function, generators and coroutines included.

Blocks may end in any order, as those of two generators do: the latest that is still open decides.
"""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import AsyncGenerator, Callable, Generator
from contextvars import ContextVar
from typing import Any, Final, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])

# This context's open blocks, oldest first, each with what its variable goes back to.
_OPEN: Final[ContextVar[tuple[tuple[Scope, Any], ...]]] = ContextVar("uopc.scopes", default=())


class Scope:
    """Gives `variable`, which has a default, a value."""

    def __init__(self, variable: ContextVar[Any], value: object) -> None:
        self._variable, self._value = variable, value

    def __enter__(self) -> None:
        value = self.value()
        _OPEN.set((*_OPEN.get(), (self, self._variable.get())))
        self._variable.set(value)

    def value(self) -> object:
        """What a block that begins now gives the variable."""
        return self._value

    def __exit__(self, *error: object) -> None:
        blocks = list(_OPEN.get())
        own = [at for at, (scope, _) in enumerate(blocks) if scope is self]
        if not own:  # A generator is being closed in another thread or task than it ran in.
            return
        _, before = blocks.pop(own[-1])
        for at in range(own[-1], len(blocks)):
            if (later := blocks[at][0])._variable is self._variable:
                blocks[at] = later, before
                break
        else:
            self._variable.set(before)
        _OPEN.set(tuple(blocks))

    def __call__(self, function: _Function) -> _Function:
        for is_function, _, wrap in _KINDS:
            if is_function(function):
                return cast(_Function, functools.wraps(function)(wrap(function, self)))

        @functools.wraps(function)
        def plain(*args: Any, **keywords: Any) -> Any:
            with self:
                result = function(*args, **keywords)
            # Another decorator, or an object's `__call__`, may hide that the body has yet to run.
            for _, kind, wrap in _KINDS:
                if type(result) is kind:
                    return wrap(lambda: result, self)()
            return result

        return cast(_Function, plain)


def _generator(function: Callable[..., Any], scope: Scope) -> Callable[..., Any]:
    def generator(*args: Any, **keywords: Any) -> Any:
        return (yield from _resumed(function(*args, **keywords), [scope]))

    return generator


def _coroutine(function: Callable[..., Any], scope: Scope) -> Callable[..., Any]:
    async def coroutine(*args: Any, **keywords: Any) -> Any:
        return await _resumed(function(*args, **keywords), [scope])

    return coroutine


def _stream(function: Callable[..., Any], scope: Scope) -> Callable[..., Any]:
    async def stream(*args: Any, **keywords: Any) -> AsyncGenerator[Any, Any]:
        body, scopes = function(*args, **keywords), [scope]
        step = body.asend(None)
        while True:
            try:
                item = await _resumed(step, scopes)
            except StopAsyncIteration:
                return
            try:
                step = body.asend((yield item))
            except BaseException as error:
                step = body.athrow(error)

    return stream


# The functions whose bodies run after the call, what they return, and how to hold a scope in them.
_KINDS: Final[list[tuple[Callable[..., bool], type, Callable[..., Callable[..., Any]]]]] = [
    (inspect.isgeneratorfunction, types.GeneratorType, _generator),
    (inspect.iscoroutinefunction, types.CoroutineType, _coroutine),
    (inspect.isasyncgenfunction, types.AsyncGeneratorType, _stream),
]


@types.coroutine
def _resumed(body: Any, scopes: list[Scope]) -> Generator[Any, Any, Any]:
    """Run a generator or a coroutine. `scopes`, and those it opens, hold only while it runs."""
    step, argument = body.send, None
    while True:
        outer = _OPEN.get()
        try:
            for scope in scopes:
                scope.__enter__()
            item = step(argument)
        except StopIteration as stop:
            return stop.value
        finally:
            scopes[:] = [scope for scope, _ in _OPEN.get()[len(outer) :]]
            for scope in reversed(scopes):
                scope.__exit__()
        try:
            step, argument = body.send, (yield item)
        except BaseException as error:
            step, argument = body.throw, error
