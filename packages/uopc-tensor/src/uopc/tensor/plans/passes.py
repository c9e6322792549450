"""The user's own passes, which `settings(passes=...)` runs on a plan's graph before it is lowered.

A pass may read any Python state, so no cache is keyed on the pass. The disk cache is keyed on the
graph that it leaves, and a plan in memory is used only while it would still leave that graph.
The passes are run again to find that out, unless all that they read is proven to be unchanged.

A rule may look for a constant, so a number is a run-time argument only while no pass minds that.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any, Final

from uopc.ir import (
    Ops,
    PatternMatcher,
    RewriteError,
    UOp,
    UOpError,
    graph_rewrite,
    simplify,
    sink,
    verify,
)
from uopc.ir.analysis import lengths_of
from uopc.tensor.context import hooks
from uopc.tensor.context.config import Pass, current, pass_name
from uopc.tensor.lazy.graph import Entries, number_kinds, plan_nodes

_INPUTS: Final = frozenset({Ops.BUFFER, Ops.PARAM, Ops.VAR})
_RERUNS_UNWATCHED: Final = 8  # A plan that is used less often would not repay the watching.


class Rewriting:
    """A SINK, and what the passes made of it."""

    def __init__(self, before: UOp, after: UOp) -> None:
        self.before, self.after = before, after
        self._reruns = 0
        self._are_same: hooks.Sameness | None = None

    def is_stale(self) -> bool:
        """Whether the passes that are now in force make something else of it."""
        passes = current().passes
        if self._are_same is not None and self._are_same(passes):
            return False
        self._reruns = reruns = self._reruns + 1
        # Watching is slow, so it is tried ever more rarely. It would also blind another tracer.
        if reruns < _RERUNS_UNWATCHED or reruns.bit_count() != 1 or sys.gettrace() is not None:
            return self._rerun(passes) is not self.after
        graph, are_same = hooks.watched(passes, lambda: self._rerun(passes))
        if graph is self.after:
            self._are_same = are_same
        return graph is not self.after

    def _rerun(self, passes: Sequence[Pass]) -> UOp | None:
        graph = self.before
        try:
            for each in passes:
                graph = (
                    graph_rewrite(graph, each) if isinstance(each, PatternMatcher) else each(graph)
                )
        except Exception:  # Compiling again raises it, with the pass's name.
            return None
        return graph


class NumberTest:
    """Whether the passes make something else of a graph if they see `every` number as a constant.

    Its plan has only `some` of them as constants.
    """

    def __init__(
        self,
        entries: Entries,
        roots: Sequence[int],
        some: Mapping[int, Any],
        every: Mapping[int, Any],
    ) -> None:
        self.some, self._rewritings = some, []
        for constants in (some, every):
            made = plan_nodes(entries, constants)
            whole = sink(*[made[at] for at in roots])
            self._rewritings.append(Rewriting(whole, rewritten(whole, current().passes)))
        dtypes = [kind.dtype for kind in number_kinds(entries)]
        values = {UOp.param(at, dtypes[at]): UOp.const(x, dtypes[at]) for at, x in every.items()}
        first, second = (simplify(x.after.substitute(values), exact=True) for x in self._rewritings)
        self.do_numbers_matter = first is not second

    def is_stale(self) -> bool:
        return any(rewriting.is_stale() for rewriting in self._rewritings)


def rewritten(graph: UOp, passes: Sequence[Pass]) -> UOp:
    """A SINK after the passes. `UOpError` names the one that leaves a bad graph."""
    for position, each in enumerate(passes):
        rules: list[str] = []
        try:
            graph = _checked(graph, _applied(each, graph, rules))
        except Exception as error:
            applied = f", which applied {', '.join(dict.fromkeys(rules))}" * bool(rules)
            name = f"passes[{position}] ({pass_name(each)}{applied})"
            if isinstance(error, UOpError | RewriteError):
                raise UOpError(f"{name}: {error}") from error
            error.add_note(f"It was raised in {name}.")
            raise
    return graph


def _applied(each: Pass, graph: UOp, rules: list[str]) -> object:
    """What a pass returns. The name of each rule that it applies is added to `rules`."""
    if isinstance(each, PatternMatcher):
        return graph_rewrite(graph, each, trace=lambda rule, *_: rules.append(rule))
    return each(graph)


def _checked(before: UOp, after: object) -> UOp:
    """A plan's buffers are fixed, so a pass must keep the results' types and add no input."""
    if after is before:
        return before
    if not isinstance(after, UOp) or after.op is not Ops.SINK or len(after.src) != len(before.src):
        raise UOpError(f"it must return a SINK of as many results as it is given, got {after!r}")
    for number, (old, new) in enumerate(zip(before.src, after.src)):
        if (old.dtype, old.shape) != (new.dtype, new.shape):
            was, now = (f"{node.dtype}{list(node.shape)}" for node in (old, new))
            raise UOpError(f"result {number} was {was} and is now {now}")
    verify(after, "shaped")
    given = {*before.toposort(enter_calls=False), *lengths_of(before)}
    inputs = [node for node in after.toposort(enter_calls=False) if node.op in _INPUTS]
    for read in (*inputs, *lengths_of(after)):
        if read not in given:
            raise UOpError(f"the graph now reads {read!r}, which is not one of its inputs")
    return after
