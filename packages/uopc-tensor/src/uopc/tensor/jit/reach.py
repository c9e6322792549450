"""The Python state that a trace can read, followed as the trace comes to it.

Every object that is older than the call, and that the function gets hold of, has a place in the
guards. Where the bytecode shows what is read from which object, only that is guarded. An object
*escapes* when it goes where the bytecode does not show, such as into a builtin. Then all that
native code can read of it is guarded: its items and its special methods. An attribute that is read
from an unknown object is *loose*: it is guarded on every object that has escaped.

A place is guarded before it is written, too. So a call that changes Python state fails its own
check.
"""

from __future__ import annotations

import abc
import gc
import keyword
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from uopc.tensor.jit import trust
from uopc.tensor.jit.guards import WRAPPERS, Guards
from uopc.tensor.jit.trust import FIELDS, MISSING, PARTS, UnprovenError, is_plain
from uopc.tensor.lazy.handle import Handle
from uopc.tensor.tensor import Tensor

UNKNOWN: Final = object()

# Comparing an array that NumPy computes with takes a quarter of a millisecond at this size.
MAX_ARRAY_BYTES: Final = 4 << 20
_ARRAY_FIELDS: Final = ("shape", "dtype", "ndim", "size", "base")
_TRANSPARENT: Final = frozenset([*PARTS, type, types.FunctionType, np.ndarray])
_VIEWS: Final[tuple[type, ...]] = (type({}.values()), type({}.items()))


class Reach:
    """A method returns what the function is about to get, or `UNKNOWN`. `settle` must follow."""

    def __init__(
        self, guards: Guards, roots: Iterable[object], harmless: Iterable[str] = ()
    ) -> None:
        self.guards = guards
        self.used = set(harmless)  # The unwatched code that is allowed for.
        self._waiting: list[Any] = [Tensor]
        self._escaped: dict[int, Any] = {}
        self._scopes: dict[int, Mapping[str, Any]] = {}
        self._loose = {"keys"}  # `dict(x)` and `**x` ask for it.
        self._reflects = False
        self._functions: dict[int, dict[int, Any]] = {}  # by the id of their code, and their own
        self._entered: dict[int, types.FunctionType] = {}
        self._cells: set[str] = set()
        for root in roots:
            self._found(root)

    # Variables.

    def enter(self, code: types.CodeType) -> bool:
        """Note that some code starts to run. Returns whether a function with a place has it."""
        for function in self._functions.get(id(code), {}).values():
            if id(function) in self._entered:
                continue
            self._entered[id(function)] = function
            if not trust.is_own(trust.module_of(function)):
                self.guards.read(function, "{0}.__code__", "'s code")
            for name in ("__defaults__", "__kwdefaults__"):
                if getattr(function, name):
                    self.items(self._read(function, f"{{0}}.{name}", f".{name}"))
            self._read_cells(function, self._cells)
        return id(code) in self._functions

    def use_cell(self, name: str) -> None:
        """A frame does not say which function it belongs to, so guard the variable in them all."""
        if name not in self._cells:
            self._cells.add(name)
            for function in self._entered.values():
                self._read_cells(function, [name])

    def _read_cells(self, function: types.FunctionType, names: Iterable[str]) -> list[Any]:
        found = []
        for position, name in enumerate(function.__code__.co_freevars):
            if name in names:
                template = f"{{0}}.__closure__[{position}].cell_contents"
                found.append(self._found(self.guards.read(function, template, name)))
        return found

    def use_global(self, frame: types.FrameType, name: str) -> Any:
        value = MISSING
        for scope in (frame.f_globals, frame.f_builtins):
            if value is not MISSING:
                break
            if trust.is_own(str(frame.f_globals.get("__name__"))):
                # They only tell objects apart by `id`, and memoize only what is pure.
                if (value := scope.get(name, MISSING)) is id or hasattr(value, "cache_info"):
                    return UNKNOWN
                self.guards.pin(value, name)
            else:
                self.guards.pin(scope, "")
                template = "{0}[{1}]" if name in scope else "{0}.get({1}, MISSING)"
                value = self.guards.read(scope, template, name, name)
        return self._found(value)

    # Attributes and items.

    def attribute(self, owner: Any, name: str) -> Any:
        self.use(f"builtins.object.{name}")
        if owner is UNKNOWN:
            self._loosen(name)
            return UNKNOWN
        kind, is_state = type(owner), self.guards.knows(owner)
        if is_plain(owner) or (is_state and trust.native_base(kind) not in _TRANSPARENT):
            self.escape(owner)
            return UNKNOWN
        if kind is dict and name in ("get", "items", "values"):
            return getattr(owner, name)
        own = _attributes(owner)
        if is_state and self._is_stored(owner, name):
            return self._stored(owner, name)
        if is_state and own is not None:
            self.guards.keep(owner, "{1} in {0}.__dict__", f"whether {{}} has {name!r}", name)
            if issubclass(kind, types.ModuleType) and "__getattr__" in own:
                raise UnprovenError(f"the module {self.guards.path(owner)} computes {name!r}")
        is_class = issubclass(kind, type)
        members = self._members(kind, name)
        if is_class and not members:
            members = self._members(owner, name)
        elif is_class:
            self.escape(*members, *self._members(owner, name), owner)
            return UNKNOWN
        first = members[0] if members else MISSING
        if own and name in own and not hasattr(type(first), "__set__"):
            return own[name]
        if type(first) is types.FunctionType:
            return first if is_class else types.MethodType(first, owner)
        if members and not hasattr(type(first), "__get__"):
            return first
        self.escape(owner, *members)
        if is_state and own and name in own:  # A descriptor may give what it has stored there.
            self.escape(self._read(owner, "{0}.__dict__[{1}]", f".{name}", name))
        return UNKNOWN

    def _is_stored(self, owner: Any, name: str) -> bool:
        """Whether an object holds this attribute itself, and reading it runs no Python code."""
        kind = type(owner)
        if kind is np.ndarray:
            return name in _ARRAY_FIELDS
        member = _lookup(kind, name)
        if type(member) in FIELDS:
            is_set = _lookup(kind, "__getattr__") is MISSING or _has_field(member, owner)
            return is_set and name not in (*Handle.__slots__, "__weakref__")
        return name in (_attributes(owner) or ()) and not hasattr(type(member), "__set__")

    def _stored(self, owner: Any, name: str) -> Any:
        is_word = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        is_quick = is_word and hasattr(owner, name)
        template = f"{{0}}.{name}" if is_quick else "getattr({0}, {1}, MISSING)"
        value = self._read(owner, template, f".{name}", name)
        if getattr(owner, name, MISSING) is value:
            return value
        self.escape(value)  # The function gets another such object, which has no place.
        return UNKNOWN

    def _members(self, cls: type, name: str) -> list[Any]:
        """What a class and its bases have under this name, the one that counts first."""
        members = []
        for base in cls.__mro__:
            scope = self._scope(base)
            if name in vars(base):
                member = vars(base)[name]
                members.append(self._read(scope, "{0}[{1}]", f".{name}", name) if scope else member)
        return members

    def _scope(self, cls: type) -> Mapping[str, Any] | None:
        """The namespace of a class, with its names guarded. None if the class never changes."""
        if trust.is_native(cls) or (trust.is_trusted(trust.module_of(cls)) and cls is not Tensor):
            return None
        if (scope := self._scopes.get(id(cls))) is None:
            scope = self._scopes[id(cls)] = vars(cls)
            self.guards.pin(cls, cls.__name__)
            self.guards.pin(scope, cls.__name__)
            names = "len({0})" if trust.is_own(trust.module_of(cls)) else "tuple({0})"
            self.guards.keep(scope, names, "the list of {}'s attributes")
            if not trust.is_own(trust.module_of(cls)):
                self.guards.keep(cls, "{0}.__mro__", "the list of {}'s bases")
        return scope

    def item(self, owner: Any, key: Any) -> Any:
        """`owner[key]`, or `UNKNOWN` if more than a look-up happens. Nothing escapes."""
        kind = type(owner)
        if kind in (list, tuple):
            is_there = type(key) is int and -len(owner) <= key < len(owner)
        else:
            is_there = kind is dict and is_plain(key) and key in owner
        if not is_there:
            return UNKNOWN
        if not self.guards.knows(owner):
            return owner[key]
        return self._read(owner, "{0}[{1}]", f"[{key!r:.40}]", key)

    def has(self, owner: Any, key: Any) -> bool | None:
        """`key in owner`, or None if more than a look-up happens. Nothing escapes."""
        if type(owner) is not dict or not is_plain(key):
            return None
        if self.guards.knows(owner):
            self.guards.keep(owner, "{1} in {0}", "whether {} has a key that it looks up", key)
        return key in owner

    def spill(self, container: Any) -> list[NDArray[Any]]:
        """Let all in a sequence or in a view of a dict escape, but the arrays. Returns those."""
        kind = type(container)
        owner = gc.get_referents(container)[0] if kind in _VIEWS else container
        is_open = kind in (list, tuple) or (kind in _VIEWS and type(owner) is dict)
        is_batch = is_open and np.ndarray in map(type, _contents(owner, type(owner)))
        if not is_batch or (items := self.items(owner)) is None:
            self.escape(container)
            return []
        self.escape(*[item for item in items if type(item) is not np.ndarray])
        return [item for item in items if type(item) is np.ndarray]

    def items(self, owner: Any) -> list[Any] | None:
        """All that a tuple, a list or a dict holds. None for any other object."""
        base = trust.native_base(type(owner))
        if base not in (tuple, list, dict) or type(owner).__iter__ is not base.__iter__:
            return None
        if is_plain(owner) or not self.guards.knows(owner):
            return list(dict.values(owner) if base is dict else owner)
        self._members(type(owner), "__iter__")
        if base is dict and not all(type(key) is str for key in owner):
            return None
        if base is dict:
            self.guards.keep(owner, "tuple({0})", "the list of {}'s keys")
        else:
            length = "len({0})" if type(owner) is base else base.__name__ + ".__len__({0})"
            self.guards.keep(owner, length, "the length of {}")
        is_exact = type(owner).__getitem__ is base.__getitem__
        exact = "{0}[{1}]" if is_exact else base.__name__ + ".__getitem__({0}, {1})"
        keys = owner if base is dict else range(base.__len__(owner))
        return [self._read(owner, exact, f"[{key!r:.40}]", key) for key in keys]

    def measure(self, function: Callable[[Any], int], owner: Any) -> None:
        """Allow for `len(owner)` or `id(owner)`."""
        if function is len and type(owner) not in (list, tuple, dict, np.ndarray):
            self.escape(owner)
        elif self.guards.knows(owner):
            self.guards.keep(owner, function.__name__ + "({0})", f"{function.__name__}({{}})")

    def is_watched(self, function: Any) -> bool:
        """Whether calling this goes straight to code that is watched, so that nothing escapes."""
        if type(function) is types.MethodType:
            if self.guards.knows(function):
                self._read(function, "{0}.__self__", ".__self__")
                self._read(function, "{0}.__func__", "")
            function = function.__func__
        elif type(function) is not types.FunctionType:
            function = [*self._members(type(function), "__call__"), None][0]
        return _is_untrusted_function(function)

    def _read(self, owner: object, template: str, step: str, key: object = None) -> Any:
        return self._found(self.guards.read(owner, template, step, key))

    def _found(self, value: Any) -> Any:
        if type(value) is types.FunctionType and self.guards.knows(value):
            self._functions.setdefault(id(value.__code__), {})[id(value)] = value
        return value

    # Escaping.

    def escape(self, *values: Any) -> None:
        self._waiting += values

    def overwrite(self, old: object) -> None:
        """Allow for a store in place of `old`. Only its parts tell one tuple from the next."""
        if type(old) in WRAPPERS:
            self.escape(old)

    def is_intact(self, value: object) -> bool:
        """Whether an object is older than the call, and all that was read of it has been seen."""
        return self.guards.knows(value) and id(value) not in self._escaped

    def may_have_changed(self, array: NDArray[Any]) -> bool:
        """Whether an array shares memory with one that has escaped."""
        others = [each for each in self._escaped.values() if type(each) is np.ndarray]
        return any(np.may_share_memory(array, other) for other in others)

    def reflect(self) -> None:
        """Allow for any attribute of any object that escapes."""
        if not self._reflects:
            self._reflects = True
            for value in self.escaped_states():
                self._spread(value, ())

    def _loosen(self, name: str) -> None:
        if name not in self._loose:
            self._loose.add(name)
            for value in self.escaped_states():
                self._spread(value, [name])

    def escaped_states(self) -> list[Any]:
        return [value for value in self._escaped.values() if self.guards.knows(value)]

    def settle(self) -> None:
        """Guard what has escaped, and all that escapes with it."""
        while self._waiting:
            value = self._waiting.pop()
            if value is UNKNOWN or id(value) in self._escaped or is_plain(value):
                continue
            kind = type(value)
            if issubclass(kind, type):
                self.guards.pin(value, value.__name__)
            if self.guards.knows(value):
                self._escaped[id(value)] = value
                self._open(value)
                self._spread(value, self._loose)
            elif kind is tuple:  # A call makes one of its arguments, and a dictionary too.
                self.escape(*value)
            elif kind is dict:
                self._escaped[id(value)] = value
                self.escape(*value.values())
            elif kind is types.MethodType:
                self.escape(value.__self__, value.__func__)
            elif kind in _VIEWS or kind is types.BuiltinFunctionType:
                self.escape(*[each for each in gc.get_referents(value) if type(each) is dict])

    def _open(self, value: Any) -> None:
        """Guard what native code can read of an object, and let that escape."""
        kind, name = type(value), trust.native_name(value)
        base = trust.native_base(kind)
        if name is not None:
            self.use(name)
        elif base is type:
            self._open_class(value)
        elif kind is np.ndarray:
            if value.nbytes > MAX_ARRAY_BYTES or value.dtype.hasobject:
                raise UnprovenError(f"NumPy computes with the large {self.guards.path(value)}")
            self.guards.keep(value, "{0}.shape", "the shape of {}")
            self.guards.keep(value, "{0}.tobytes()", "the content of {}")
        elif kind in (types.BuiltinFunctionType, types.MethodWrapperType):
            self.guards.keep(value, "{0}.__name__", "{}")
            self.escape(self.attribute(self._read(value, "{0}.__self__", ""), value.__name__))
        elif kind in (property, staticmethod, classmethod) or _is_untrusted_function(value):
            for part in ("fget", "fset", "fdel", "__func__"):  # These cannot be assigned.
                self.guards.pin(function := getattr(value, part, None), self.guards.path(value))
                self.escape(self._found(function))
        elif base not in PARTS and base is not types.FunctionType:
            raise UnprovenError(f"it uses {self.guards.path(value)}, a {kind.__name__}")
        elif trust.is_trusted(trust.module_of(value if kind is types.FunctionType else kind)):
            # Trusted code reads what its objects show to users, and calls what they wrap.
            names = [x for x in _attributes(value) or () if x[:1] != "_" or x == "__wrapped__"]
            self.escape(*[self.attribute(value, name) for name in names])
        else:
            self.escape(kind)
            if _attributes(value) is not None:
                self.guards.keep(value, "tuple({0}.__dict__)", "the list of {}'s attributes")
            # One line guards any number of plain items.
            is_mixed = base in (tuple, list, dict) and not is_plain(_contents(value, base))
            if is_mixed and (items := self.items(value)) is not None:
                self.escape(*items)
            else:
                self.escape(*[self._read(value, part, "", base) for part in PARTS.get(base, ())])

    def _open_class(self, cls: type) -> None:
        self.escape(type(cls))
        if issubclass(type(cls), abc.ABCMeta):
            self.guards.pin(abc, "abc")
            self.guards.keep(abc, "{0}.get_cache_token()", "the number of registered subclasses")
        for base in cls.__mro__:
            if trust.is_native(base) or trust.is_trusted(trust.module_of(base)):
                self.use(f"{base.__module__}.{base.__name__}")
            scope = self._scope(base)
            for name, member in list((scope or {}).items()):
                is_method = member is None or callable(member) or hasattr(type(member), "__get__")
                is_own = base is Tensor and trust.is_trusted(trust.module_of(member))
                is_special = name[:2] == "__" == name[-2:] and name != "__doc__"
                if is_special and is_method and not is_own and type(member) not in FIELDS:
                    self.escape(self._read(scope, "{0}[{1}]", f".{name}", name))

    def use(self, name: str) -> None:
        """Allow for a call of the unwatched code that has this full name."""
        if name not in self.used and trust.reflects(name):
            self.reflect()
        self.used.add(name)

    def _spread(self, value: Any, names: Iterable[str]) -> None:
        """Let these attributes of an object escape, where it has them itself."""
        kind = type(value)
        is_class = issubclass(kind, type)
        if kind is Tensor or kind in (list, tuple, dict):
            return
        if self._reflects and not trust.is_trusted(trust.module_of(value if is_class else kind)):
            scopes = [self._scope(base) or () for base in (value if is_class else kind).__mro__]
            every = [name for scope in (*scopes, _attributes(value) or ()) for name in scope]
            names = [*names, *[name for name in every if name[:2] != "__"]]
            if _is_untrusted_function(value):
                self.guards.keep(value, "tuple({0}.__dict__)", "the list of {}'s attributes")
                self.escape(*self._read_cells(value, value.__code__.co_freevars))
        for name in list(names):
            if is_class:
                self.escape(*self._members(value, name))
            if self._is_stored(value, name):
                self.escape(self._stored(value, name))


def _is_untrusted_function(value: object) -> bool:
    return type(value) is types.FunctionType and not trust.is_trusted(trust.module_of(value))


def _lookup(cls: type, name: str) -> Any:
    for scope in map(vars, cls.__mro__):
        if name in scope:
            return scope[name]
    return MISSING


def _attributes(value: Any) -> dict[str, Any] | None:
    """The `__dict__` of an object that is not a class."""
    kind = type(value)
    if type(_lookup(kind, "__getattribute__")) is not types.WrapperDescriptorType:
        raise UnprovenError(f"{kind.__name__} defines __getattribute__")
    if not kind.__dictoffset__ or issubclass(kind, type):
        return None
    attributes: dict[str, Any] = object.__getattribute__(value, "__dict__")
    return attributes


def _has_field(field: Any, owner: object) -> bool:
    try:
        field.__get__(owner)
    except AttributeError:
        return False
    return True


def _contents(value: Any, base: Any) -> tuple[Any, ...]:
    return tuple(dict.values(value) if base is dict else base.__iter__(value))
