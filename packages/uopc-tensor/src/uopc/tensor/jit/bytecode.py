"""Watching a function's Python code run, one instruction at a time, to learn what it reads.

Python shows a tracer the variables of a frame, but not its stack. So each frame keeps a model of
the top of its stack, which is enough to follow `self.layers[i].weight`. An instruction that is not
modelled here lets all of that escape, which is always safe.
"""

from __future__ import annotations

import abc
import dis
import functools
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, get_args

import numpy as np
from numpy.typing import NDArray

from uopc.tensor.jit import trust
from uopc.tensor.jit.courses import Course
from uopc.tensor.jit.reach import MAX_ARRAY_BYTES, UNKNOWN, Reach
from uopc.tensor.jit.trust import UnprovenError
from uopc.tensor.lazy.handle import Upload
from uopc.tensor.lazy.operations import build_operation
from uopc.tensor.lazy.values import interned
from uopc.tensor.plans.counts import counted
from uopc.tensor.plans.realize import realize
from uopc.tensor.tensor import Tensor

# Each takes some microseconds to watch. A model of a thousand layers runs a tenth as many.
MAX_INSTRUCTIONS: Final = 1_000_000

# These leave the model as it is. It has no slots for the NULLs and the `self` of a call.
_IDLE: Final = frozenset(
    {"NOP", "RESUME", "PRECALL", "PUSH_NULL", "KW_NAMES", "JUMP_FORWARD", "JUMP_BACKWARD"}
)
# These take one operand, and look no further than at which object it is.
_DROPPING: Final = frozenset(
    {"POP_TOP", "STORE_DEREF", *[op for op in dis.opmap if op.endswith("_NONE")]}
)
# How many operands each takes that escape, and then gives one result. None: its argument says.
_OPERATORS: Final[Mapping[str, int | None]] = {
    **dict.fromkeys(["UNARY_NEGATIVE", "UNARY_INVERT"], 1),
    **dict.fromkeys(["BINARY_OP", "BINARY_SUBSCR", "COMPARE_OP"], 2),
    **dict.fromkeys(["BUILD_LIST", "BUILD_SLICE"], None),
}
_NAMING: Final = frozenset([*dis.hasname, *dis.hasfree]) - {
    dis.opmap.get(name) for name in ("LOAD_CLOSURE", "MAKE_CELL", "DELETE_DEREF")
}
# What each instruction on local variables does to them.
_MOVING: Final = {
    op: [word for word in op.split("_") if word in ("LOAD", "STORE")]
    for op in dis.opmap
    if op.startswith(("LOAD_FAST", "STORE_FAST")) and op != "LOAD_FAST_AND_CLEAR"
}
_STORING: Final = frozenset({"STORE_FAST", "STORE_FAST_STORE_FAST", "STORE_DEREF"})
_BY_NAME: Final = (getattr, hasattr, setattr, delattr)
# An operation or a plan is made once and then looked up, with `jit` or without.
_UNWATCHED: Final = frozenset(
    [id(x.__code__) for x in (build_operation, interned, counted, realize)]
)


@functools.lru_cache(maxsize=1024)
def _instructions(code: types.CodeType) -> dict[int, dis.Instruction]:
    """By offset. An instruction with a wide argument may be announced at its prefix, or at both."""
    found, prefixes = dict[int, dis.Instruction](), []
    for instruction in dis.get_instructions(code):
        prefixes.append(instruction.offset)
        if instruction.opname != "EXTENDED_ARG":
            found |= dict.fromkeys(prefixes, instruction)
            prefixes.clear()
    return found


class Watch:
    """Tells a `Reach` all that some Python code does. `failure` is why that proves nothing, if so.

    `uploads` has the arrays that have become tensors so far. `looped` has those that a loop has
    yet to put in a variable, each with its content. The model sees them again there.
    If the code has run before, it must take the `first` course again.
    """

    def __init__(
        self, reach: Reach, uploads: Sequence[Upload], first: Course | None = None
    ) -> None:
        self.reach, self.uploads, self.course = reach, uploads, Course(reach, first)
        self.failure: str | None = None
        self.instructions = 0
        self.looped: list[tuple[NDArray[Any], bytes]] = []
        self._building: types.FrameType | None = None
        self._nested: dict[int, types.CodeType] = {}
        self._trusted: dict[int, tuple[types.CodeType, object]] = {}  # with its globals, by id
        self._heard = False

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call a function. A debugger or a coverage tool does not see it run."""
        hook, before, outermost = self._on_call, sys.gettrace(), _Frame(self, {}, False)
        self.attempt(outermost.call, function, [*args, *kwargs.values()])
        sys._getframe().f_trace_opcodes = True  # Or Python 3.12 reports no instruction.
        sys.settrace(hook)
        try:
            # A debugger's own code is not traced, so see that the hook hears of this lambda.
            return (lambda: function(*args, **kwargs))()
        finally:
            after = sys.gettrace()
            sys.settrace(before if after is hook or after is None else after)
            if after is not hook or not self._heard:
                self.failure = self.failure or "a debugger is in the way"
            self.attempt(outermost.take_back)
            for array, content in self.looped:
                self.attempt(self.give_up, array, content)

    def give_up(self, array: NDArray[Any], before: bytes) -> None:
        """Let an array escape that went out of sight earlier, when it had this content."""
        self.reach.escape(array)
        if _content(array) != before:
            raise UnprovenError(f"it changes {self.reach.guards.path(array)}")

    def attempt(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """Do something for the proof. If that fails, the function itself must go on."""
        if self.failure is None:
            try:
                result = action(*arguments)
                self.reach.settle()
            except UnprovenError as error:
                self.failure = str(error)
            except (*trust.READ_ERRORS, RuntimeError) as error:
                self.failure = f"following its reads gave {error!r}"
            else:
                return result
            self.course.stop_if_second(self.failure)
        return None

    def _on_call(self, frame: types.FrameType, event: str, _: object) -> Any:
        self._heard = True
        if self._building is not None:
            return None
        if (known := self._trusted.get(key := id(frame.f_code))) and known[1] is frame.f_globals:
            return None
        if key in _UNWATCHED:
            self._building, frame.f_trace_lines = frame, False
            return self._on_built
        return self.attempt(self._enter, frame)

    def _on_built(self, frame: types.FrameType, event: str, _: object) -> None:
        if event == "return":
            self._building = None

    def _enter(self, frame: types.FrameType) -> Any:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if trust.is_trusted(module):
            self.reach.use(f"{module}.{code.co_name}")
            self._trusted[id(code)] = code, frame.f_globals
            return None
        if not self.reach.enter(code) and id(code) not in self._nested:
            if trust.is_library(module):
                return None
            raise UnprovenError(f"it runs {module}.{code.co_name} by a way that it does not show")
        self.course.enter(code, module)
        self._nested |= {id(x): x for x in code.co_consts if type(x) is types.CodeType}
        if "__class__" in code.co_freevars and code.co_argcount:  # What `super()` looks at.
            self.reach.escape(frame.f_locals.get(code.co_varnames[0]))
        frame.f_trace = model = _Frame(self, _instructions(code), not trust.is_own(module))
        frame.f_trace_lines, frame.f_trace_opcodes = False, True
        return model


class _Frame:
    """The tracer of one frame."""

    def __init__(
        self, watch: Watch, instructions: Mapping[int, dis.Instruction], is_users: bool
    ) -> None:
        self._watch, self._reach = watch, watch.reach
        self._instructions, self._is_users = instructions, is_users
        self._stack: list[Any] = []
        self._lent: list[tuple[NDArray[Any], bytes, int]] = []
        self._targets: set[str] | None = None  # The variables that a loop is assigning.
        self._end = 0  # The offset at which that loop ends.
        self._prefixed: dis.Instruction | None = None
        self._heard = False

    def __call__(self, frame: types.FrameType, event: str, _: object) -> Any:
        self._watch.attempt(self._on_event, frame, event)
        # Python up to 3.12 copies this back, which must not undo another thread's assignment.
        frame.f_locals  # noqa: B018
        if self._watch.failure is None and event != "return":
            return self
        frame.f_trace, frame.f_trace_lines, frame.f_trace_opcodes = None, True, False
        return None

    def _on_event(self, frame: types.FrameType, event: str) -> None:
        if self._lent:
            self.take_back()
        if event == "return" and not self._heard:
            raise UnprovenError("Python does not report its instructions")
        self._heard = True
        if event != "opcode":
            self._stack.clear()
            return
        self._watch.instructions += 1
        if self._watch.instructions > MAX_INSTRUCTIONS:
            raise UnprovenError(f"it runs more than {MAX_INSTRUCTIONS:,} Python instructions")
        instruction, announced = self._instructions[frame.f_lasti], self._prefixed
        self._prefixed = instruction if instruction.offset != frame.f_lasti else None
        if instruction is not announced and instruction.opname not in _IDLE:
            if self._is_users:
                self._watch.course.note(frame, instruction, self._stack)
            if self._targets is not None or self._watch.looped:
                self._follow_loop(frame, instruction)
            self._step(frame, instruction)

    def _follow_loop(self, frame: types.FrameType, instruction: dis.Instruction) -> None:
        op, name, looped = instruction.opname, instruction.argval, self._watch.looped
        if self._targets is not None and op in _STORING and instruction.offset < self._end:
            self._targets.update(name if type(name) is tuple else [name])
        elif op != "UNPACK_SEQUENCE" or self._targets:
            for value in map(frame.f_locals.get, self._targets) if self._targets else ():
                for at in [at for at, each in enumerate(looped) if each[0] is value][:1]:
                    del looped[at]
            self._targets = set() if op == "FOR_ITER" and looped else None
            self._end = name if op == "FOR_ITER" else 0

    def _pop(self, count: int = 1) -> list[Any]:
        taken = self._stack[max(len(self._stack) - count, 0) :] if count else []
        del self._stack[len(self._stack) - len(taken) :]
        return [UNKNOWN] * (count - len(taken)) + taken

    def _step(self, frame: types.FrameType, instruction: dis.Instruction) -> None:
        op, name, count = instruction.opname, instruction.argval, instruction.arg or 0
        reach, stack = self._reach, self._stack
        if op in _MOVING:
            self._move_locals(frame, _MOVING[op], name if type(name) is tuple else (name,))
            return
        below, top = [UNKNOWN, UNKNOWN, *stack[-2:]][-2:]
        if op.endswith("_DEREF") and name in frame.f_code.co_freevars:
            reach.use_cell(name)
            if op != "LOAD_DEREF":
                reach.overwrite(frame.f_locals.get(name))
        if op == "LOAD_CONST":
            stack.append(name)
        elif op == "LOAD_DEREF":
            stack.append(frame.f_locals.get(name, UNKNOWN))
        elif op == "LOAD_GLOBAL":
            stack.append(reach.use_global(frame, name))
        elif op in ("LOAD_ATTR", "LOAD_METHOD"):
            stack[-1:] = [reach.attribute(top, name)]
        elif op in _DROPPING:
            self._pop()
        elif op == "COPY":  # With SWAP, it is how `y[i] += x` keeps hold of `y`.
            taken = self._pop(count)
            stack += [*taken, taken[0]]
        elif op == "SWAP":
            deepest, *between, last = self._pop(count)
            stack += [last, *between, deepest]
        elif op == "IS_OP" or (op == "CONTAINS_OP" and reach.has(top, below) is not None):
            stack[-2:] = [UNKNOWN]
        elif op == "BUILD_TUPLE":
            stack.append(tuple(self._pop(count)))
        elif op == "STORE_SUBSCR":
            value, owner, key = self._pop(3)
            reach.escape(owner)
            self._lend([value, key])
        elif op == "GET_ITER":
            self._watch.looped += [(x, _content(x)) for x in reach.spill(top) if reach.is_intact(x)]
            stack[-1:] = [UNKNOWN]
        elif op == "BINARY_SUBSCR" and (item := reach.item(below, top)) is not UNKNOWN:
            stack[-2:] = [item]
        elif op in _OPERATORS or (op == "BUILD_MAP" and not count):
            self._lend(self._pop(_OPERATORS.get(op) or count))
            stack.append(UNKNOWN)
        elif op == "UNPACK_SEQUENCE" and len(items := self._items(top) or ()) == count > 0:
            stack[-1:] = items[::-1]
        elif op in ("CALL", "CALL_KW"):
            function, *operands = self._pop(count + 1 + (op == "CALL_KW"))
            stack.append(self.call(function, operands))
        elif op == "DICT_MERGE" and count == 1:
            items = reach.items(top) if type(top) is dict else None
            reach.escape(*[top] * (items is None))
            stack[-2:] = [(below, *(items or ()))]  # A tuple of the values stands for the keywords.
        elif op == "CALL_FUNCTION_EX" and instruction.arg is not None:
            function, given, *named = self._pop(2 + (count & 1))
            items = self._items(given)
            reach.escape(*[given] * (items is None))
            stack.append(self.call(function, items or [], named))
        else:
            if op in ("STORE_GLOBAL", "DELETE_GLOBAL"):
                reach.overwrite(reach.use_global(frame, name))
            elif op in ("STORE_ATTR", "DELETE_ATTR"):
                reach.overwrite(reach.attribute(top, name))
            elif op == "LOAD_SUPER_ATTR":
                reach.attribute(UNKNOWN, name)
            elif op == "MATCH_CLASS":
                reach.reflect()
            elif instruction.opcode in _NAMING or op == "LOAD_BUILD_CLASS":
                raise UnprovenError("it imports a module or defines a class")
            reach.escape(*stack)
            stack.clear()

    def _move_locals(
        self, frame: types.FrameType, actions: list[str], names: tuple[str, ...]
    ) -> None:
        """Python 3.13 may load or store two variables at once, and loads a cell as a variable."""
        stored, code = {}, frame.f_code
        for action, name in zip(actions, names, strict=True):
            if action == "STORE":
                stored[name] = self._pop()[0]
            elif name in code.co_cellvars or name in code.co_freevars:
                self._stack.append(UNKNOWN)
            else:
                self._stack.append(stored.get(name, frame.f_locals.get(name, UNKNOWN)))

    def _items(self, value: Any) -> Any:
        return self._reach.items(value) if issubclass(type(value), (tuple, list)) else None

    def call(self, function: Any, operands: list[Any], named: Sequence[Any] = ()) -> Any:
        """Allow for a call, and return its result if that is known."""
        reach = self._reach
        first, second = [*operands, UNKNOWN, UNKNOWN][:2]
        if type(function) is types.BuiltinFunctionType and type(owner := function.__self__) is dict:
            name = "" if reach.guards.knows(function) else function.__name__
            if name in ("items", "values"):
                return function()
            if name == "get" and (is_there := reach.has(owner, first)) is not None:
                return reach.item(owner, first) if is_there else second
        if function is map and first is Tensor and len(operands) == 2:
            reach.spill(second)
            return UNKNOWN
        if first is not UNKNOWN:
            if function is hash and trust.is_plain(first):
                return UNKNOWN
            if function is len or function is id:
                reach.measure(function, first)
                return UNKNOWN
            if (function is isinstance and _goes_by_class(second)) or (
                function is type and len(operands) == 1
            ):
                reach.escape(type(first), second)
                return type(first) if function is type else UNKNOWN
            if function is vars:
                return reach.attribute(first, "__dict__")
        if type(second) is str and any(function is each for each in _BY_NAME):
            value = reach.attribute(first, second)
            if function is getattr and len(operands) == 2:
                return value
            if function is not hasattr:
                reach.escape(value, *operands[2 * (function is getattr) :])
        elif not reach.is_watched(function):
            reach.escape(function)
            self._lend([*operands, *named])
        return UNKNOWN

    def _lend(self, operands: list[Any]) -> None:
        """Let operands escape. An array need not, if it only becomes a tensor."""
        for operand in operands:
            if type(operand) is np.ndarray and self._reach.is_intact(operand):
                self._lent.append((operand, _content(operand), len(self._watch.uploads)))
            elif type(operand) is tuple and not self._reach.guards.knows(operand):
                self._lend(list(operand))
            else:
                self._reach.escape(operand)

    def take_back(self) -> None:
        """The instruction has ended, and it shows what became of the arrays that were lent."""
        while self._lent:
            array, before, count = self._lent.pop()
            if not any(upload.array is array for upload in self._watch.uploads[count:]):
                self._watch.give_up(array, before)


def _goes_by_class(classes: Any) -> bool:
    """Whether `isinstance` looks no further than at an object's class, as a protocol would."""
    if type(classes) in (tuple, types.UnionType):
        return all(map(_goes_by_class, get_args(classes) or classes))
    return type(classes) in (type, abc.ABCMeta)


def _content(array: NDArray[Any]) -> bytes:
    return array.tobytes() if array.nbytes <= MAX_ARRAY_BYTES else b""
