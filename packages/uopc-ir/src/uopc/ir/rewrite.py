"""Rules, and the engine that applies them bottom-up until none applies.

Nothing recurses, and each node is visited once. Rules that never settle raise `RewriteError`.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import Any, Final

from uopc.ir.errors import RewriteError
from uopc.ir.node import UOp
from uopc.ir.ops import Ops
from uopc.ir.pattern import Attempt, UPat, compile_pattern

Rule = tuple[UPat, Callable[..., UOp | None]]
Trace = Callable[[str, UOp, UOp], object]

# How many rewrites may wait on one another's results. A rule that pushes something down through a
# graph nests once for each level, so the allowance grows with the graph.
_BASE_DEPTH: Final = 5000
_DEPTH_PER_NODE: Final = 4
# A runaway rewrite is blamed on the rules among its latest steps.
_STEPS_BLAMED: Final = 100


class PatternMatcher:
    """A list of (pattern, function) rules, tried in order. `+` joins two lists.

    A function takes the pattern's bindings as keywords, and returns the node that replaces the
    match, or None to decline. A rule is named after its function.
    """

    def __init__(self, rules: Iterable[Rule]) -> None:
        self.rules: Final = tuple(rules)
        for rule in self.rules:
            is_pair = isinstance(rule, tuple | list) and len(rule) == 2
            if not (is_pair and isinstance(rule[0], UPat) and callable(rule[1])):
                raise TypeError(f"PatternMatcher: a rule is a (UPat, function), got {rule!r}")
        self._compiled: dict[int, tuple[Attempt, str]] = {}
        self._by_op: dict[Ops, list[tuple[Attempt, str]]] = {}

    def __add__(self, other: PatternMatcher) -> PatternMatcher:
        if not isinstance(other, PatternMatcher):
            return NotImplemented
        return PatternMatcher(self.rules + other.rules)

    def rewrite(self, node: UOp) -> UOp | None:
        """What the first rule that applies makes of `node` itself, or None if none does."""
        for attempt, name in self._rules_for(node.op):
            if (result := attempt(node)) is not None:
                return _checked(result, name)
        return None

    def _rules_for(self, op: Ops) -> list[tuple[Attempt, str]]:
        if op not in self._by_op:
            found = []
            for position, (pattern, function) in enumerate(self.rules):
                if pattern.op is None or op in pattern.op:
                    if position not in self._compiled:
                        attempt = compile_pattern(pattern, function)
                        self._compiled[position] = attempt, _name(function)
                    found.append(self._compiled[position])
            self._by_op[op] = found
        return self._by_op[op]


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
    trace: Trace | None = None,
    enter_calls: bool = True,
    max_depth: int | None = None,
) -> UOp:
    """`root` with the rules applied, sources first, until none applies anywhere.

    `trace(rule_name, before, after)` sees each step. With `enter_calls` false, the bodies of CALLs
    are left alone. `RewriteError` names the rules that go round in a circle, or that nest more
    than `max_depth` rewrites: by default 5,000, plus 4 for each node of the graph.
    """
    return rewrite_with(root, matcher, {}, trace, enter_calls, max_depth)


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
    by_op, final, opaque = matcher._by_op, done.get, None if enter_calls else Ops.CALL
    limit = _BASE_DEPTH if max_depth is None else max_depth
    # The nodes whose replacements are being rewritten, oldest first, with the rule of each.
    waiting: dict[UOp, str] = {}
    # A node to visit, or (node, its form with final sources, what a rule made of that).
    stack: list[Any] = [root]
    while stack:
        node = stack.pop()
        if type(node) is tuple:
            node, current, result = node
            done[node] = done[current] = done[result]
            del waiting[current]
            continue
        if node in done:
            continue
        current, op, src = node, node.op, node.src
        if src:
            new: Any = (src[0], *map(final, src[1:])) if op is opaque else tuple(map(final, src))
            if None in new:
                stack.append(node)
                stack += src[:0:-1] if op is opaque else src[::-1]
                continue
            if new != src:
                current = UOp(op, new, node.arg)
                if current in done:
                    done[node] = done[current]
                    continue
        for attempt, name in by_op[op] if op in by_op else matcher._rules_for(op):
            if (result := attempt(current)) is None:
                continue
            if type(result) is not UOp:
                _checked(result, name)
            if current in waiting:
                circle = list(waiting.values())[list(waiting).index(current) :]
                raise _runaway(f"they keep coming back to {current!r}", circle)
            if trace is not None:
                trace(name, current, result)
            waiting[current] = name
            if len(waiting) > limit:
                if max_depth is None:
                    limit = max_depth = limit + _DEPTH_PER_NODE * len(root.toposort())
                else:
                    latest = list(waiting.values())[-_STEPS_BLAMED:]
                    raise _runaway(f"they nest over max_depth={limit} rewrites", latest)
            stack += ((node, current, result), result)
            break
        else:
            done[node] = done[current] = current
    return done[root]


def _runaway(symptom: str, rules: list[str]) -> RewriteError:
    names = ", ".join(dict.fromkeys(rules))
    return RewriteError(f"graph_rewrite: no fixed point with the rules {names}: {symptom}")
