"""Rules, and the engine that applies them bottom-up until none applies.

Nothing recurses, and each node is visited once. Rules that never settle raise `RewriteError`.
"""

from __future__ import annotations

import copy
import functools
import inspect
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Final

from uopc.ir.dtype import DType
from uopc.ir.errors import RewriteError, UOpError
from uopc.ir.node import UOp, build
from uopc.ir.ops import Ops
from uopc.ir.rewrite.pattern import Attempt, UPat, compile_pattern
from uopc.ir.sizes import hint

Rule = tuple[UPat, Callable[..., UOp | None]]
Trace = Callable[[str, UOp, UOp], object]

# How many rewrites may wait on one another's results. A rule that pushes something down through a
# graph nests once for each level, so the allowance grows with the graph.
_BASE_DEPTH: Final = 5000
_DEPTH_PER_NODE: Final = 4
# A runaway rewrite is blamed on the rules among its latest steps.
_STEPS_BLAMED: Final = 100
# The type of any other node follows from its sources, so a rule that changes it has made a mistake.
_DECLARE_TYPES: Final = frozenset(
    {Ops.PARAM, Ops.BUFFER, Ops.ALLOC, Ops.VAR, Ops.CONST, Ops.CAST, Ops.BITCAST, Ops.OPAQUE}
)


class _Entry:
    """A rule, compiled on first use. Sums of matchers share their entries."""

    def __init__(self, rule: Rule) -> None:
        is_pair = isinstance(rule, tuple | list) and len(rule) == 2
        if not (is_pair and isinstance(rule[0], UPat) and callable(rule[1])):
            raise TypeError(f"PatternMatcher: a rule is a (UPat, function), got {rule!r}")
        self.pattern, self.function = rule
        self._compiled: tuple[Attempt, str, bool] | None = None

    def compiled(self, ctx: object) -> tuple[Attempt, str]:
        # Racing threads may both compile it. A lock could be left held in a forked child.
        if self._compiled is None:
            default = _context_default(self.function)
            attempt, takes_context = compile_pattern(self.pattern, self.function, default)
            self._compiled = attempt, _name(self.function), takes_context
        attempt, name, takes_context = self._compiled
        if takes_context and ctx is not None:
            return functools.partial(attempt, ctx=ctx), name
        return attempt, name


def _context_default(function: Callable[..., object]) -> tuple[object] | None:
    """What a function gets as `ctx` if none is given, or None if it has no such parameter."""
    try:
        parameter = inspect.signature(function).parameters["ctx"]
    except (KeyError, TypeError, ValueError):  # Some builtins have no signature.
        return None
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        return None
    return (None if parameter.default is parameter.empty else parameter.default,)


class PatternMatcher:
    """A list of (pattern, function) rules, tried in order. `+` joins two lists.

    A function takes the pattern's bindings as keywords, and returns the node that replaces the
    match, or None to decline. One with a parameter `ctx` also gets the context of the rewrite.
    A rule is named after its function. `rules` has them all, to be read.
    """

    def __init__(self, rules: Iterable[Rule]) -> None:
        self._entries = [_Entry(rule) for rule in rules]
        self.rules: tuple[Rule, ...] = tuple([(x.pattern, x.function) for x in self._entries])
        self._index: dict[Ops, dict[DType, list[tuple[Attempt, str]]]] = {}
        self._ctx: object = None

    def __add__(self, other: PatternMatcher) -> PatternMatcher:
        if not isinstance(other, PatternMatcher):
            return NotImplemented
        both = PatternMatcher(())
        both._entries, both.rules = self._entries + other._entries, self.rules + other.rules
        return both

    def rewrite(self, node: UOp, *, ctx: object = None) -> UOp | None:
        """What the first rule that applies makes of `node` itself, or None if none does."""
        for attempt, name in in_context(self, ctx)._rules_for(node.op, node.dtype):
            if (result := attempt(node)) is not None:
                return _checked(result, name)
        return None

    def _rules_for(self, op: Ops, dtype: DType) -> list[tuple[Attempt, str]]:
        by_dtype = self._index.setdefault(op, {})
        if dtype not in by_dtype:
            by_dtype[dtype] = [
                entry.compiled(self._ctx)
                for entry in self._entries
                if entry.pattern.op is None or op in entry.pattern.op
                if entry.pattern.dtype is None or dtype in entry.pattern.dtype
            ]
        return by_dtype[dtype]


def in_context(matcher: PatternMatcher, ctx: object) -> PatternMatcher:
    """The same rules, with `ctx` for those that ask. The others pay nothing for it."""
    if ctx is None or not isinstance(matcher, PatternMatcher):
        return matcher
    bound = copy.copy(matcher)
    bound._index, bound._ctx = {}, ctx
    return bound


def _name(function: Any) -> str:
    function = getattr(function, "func", function)  # What a functools.partial wraps.
    name: str = getattr(function, "__name__", type(function).__name__)
    if name == "<lambda>":
        code = function.__code__
        return f"lambda at {os.path.basename(code.co_filename)}:{code.co_firstlineno}"
    return name


def _checked(result: object, rule: str) -> UOp:
    if not isinstance(result, UOp):
        raise TypeError(f"the rule {rule} must return a UOp or None, got {result!r}")
    return result


def graph_rewrite(
    root: UOp,
    matcher: PatternMatcher,
    *,
    ctx: object = None,
    trace: Trace | None = None,
    enter_calls: bool = True,
    max_depth: int | None = None,
) -> UOp:
    """`root` with the rules applied, sources first, until none applies anywhere.

    `ctx` goes to each rule that has a parameter of that name. `trace(rule_name, before, after)`
    sees each step. With `enter_calls` false, the bodies of CALLs are left alone. `RewriteError`
    names the rules that go round in a circle, or that nest more than `max_depth` rewrites: by
    default 5,000, plus 4 for each node of the graph. `UOpError` names a rule that changes a
    node's dtype or shape. Only a node that declares its own type, as an input, a constant or a cast
    does, may get another, if its consumers can take that.
    """
    return rewrite_with(root, in_context(matcher, ctx), {}, trace, enter_calls, max_depth)


def rewrite_with(
    root: UOp,
    matcher: PatternMatcher,
    done: dict[UOp, UOp],
    trace: Trace | None = None,
    enter_calls: bool = True,
    max_depth: int | None = None,
) -> UOp:
    """`graph_rewrite`, reading and extending `done`, the final form of each node seen so far."""
    if not isinstance(root, UOp) or not isinstance(matcher, PatternMatcher):
        given = f"{type(root).__name__} and {type(matcher).__name__}"
        raise TypeError(f"graph_rewrite: takes a UOp and a PatternMatcher, got {given}")
    index, final, opaque = matcher._index, done.__getitem__, None if enter_calls else Ops.CALL
    limit = _BASE_DEPTH if max_depth is None else max_depth
    # The nodes whose replacements are being rewritten, oldest first, with the rule of each.
    waiting: dict[UOp, str] = {}
    # The steps that changed a declared type. That is a fault only if a consumer refuses it.
    retypings: list[tuple[str, UOp, UOp]] = []
    # A frame is a node and its unvisited sources. Once a rule has fired, it is the triple
    # (node, its form with final sources, what the rule made of that) and the last of those.
    stack: list[tuple[Any, Iterator[UOp]]] = []
    node: Any = None
    pending: Iterator[UOp] = iter((root,))
    while True:
        for source in pending:
            if source not in done:
                stack.append((node, pending))
                node, pending = source, iter(source.src[1:] if source.op is opaque else source.src)
                break
        else:
            if type(node) is not UOp:
                if node is None:
                    return done[root]
                done[node[0]] = done[node[1]] = done[node[2]]
                del waiting[node[1]]
                node, pending = stack.pop()
                continue
            current, op, old = node, node.op, node.src
            src = (old[0], *map(final, old[1:])) if op is opaque else tuple(map(final, old))
            if src != old:
                try:
                    current = build(op, src, node.arg)
                except UOpError as error:
                    raise _blamed(error, old, done, retypings) from None
                if current in done:
                    done[node] = done[current]
                    node, pending = stack.pop()
                    continue
            try:
                rules = index[op][current.dtype]
            except KeyError:
                rules = matcher._rules_for(op, current.dtype)
            for attempt, name in rules:
                if (result := attempt(current)) is None:
                    continue
                if type(result) is not UOp:
                    _checked(result, name)
                if result.dtype is not current.dtype or result.shape != current.shape:
                    if op not in _DECLARE_TYPES and not _is_respelled(current, result):
                        raise UOpError(
                            f"{_retyping(name, current, result)}, but must keep its type"
                        )
                    retypings.append((name, current, result))
                if current in waiting:
                    circle = list(waiting.values())[list(waiting).index(current) :]
                    raise _runaway(f"they keep coming back to {current!r}", circle)
                if trace is not None:
                    trace(name, current, result)
                waiting[current] = name
                if len(waiting) > limit:
                    if max_depth is not None:
                        latest = list(waiting.values())[-_STEPS_BLAMED:]
                        raise _runaway(f"they nest over max_depth={limit} rewrites", latest)
                    limit = max_depth = limit + _DEPTH_PER_NODE * len(root.toposort())
                node, pending = (node, current, result), iter((result,))
                break
            else:
                done[node] = done[current] = current
                node, pending = stack.pop()


def _type(node: UOp) -> str:
    return f"{node.dtype}{list(node.shape)}"


def _is_respelled(before: UOp, after: UOp) -> bool:
    """Whether only the formulas for sizes differ, which may be equal where the graph is valid."""
    sizes, others = (list(map(hint, node.shape)) for node in (before, after))
    return before.dtype is after.dtype and sizes == others


def _retyping(rule: str, before: UOp, after: UOp) -> str:
    change = f"replaced a {before.op.name} of {_type(before)} with {_type(after)}"
    return f"graph_rewrite: the rule {rule} {change}"


def _blamed(
    error: UOpError,
    sources: tuple[UOp, ...],
    done: dict[UOp, UOp],
    retypings: list[tuple[str, UOp, UOp]],
) -> UOpError:
    """The error of a node that cannot take its new sources, with the step that is to blame.

    A new type spreads to consumers, so the search goes down through the nodes that have one.
    """
    steps = {
        done[after]: (name, before, after) for name, before, after in retypings if after in done
    }
    nodes = list(sources)
    seen = set(nodes)
    for node in nodes:
        if _type(new := done.get(node, node)) == _type(node):
            continue
        if new in steps:
            return UOpError(f"{_retyping(*steps[new])}, and then {error}")
        nodes += [source for source in node.src if source not in seen]
        seen.update(node.src)
    return error


def _runaway(symptom: str, rules: list[str]) -> RewriteError:
    names = ", ".join(dict.fromkeys(rules))
    return RewriteError(f"graph_rewrite: no fixed point with the rules {names}: {symptom}")
