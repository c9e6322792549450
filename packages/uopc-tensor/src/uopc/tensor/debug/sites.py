"""The Python line that made each value, and so each node of a plan's graph.

Lines are noted only under a setting that needs them, and are kept beside the values, not in them.
"""

from __future__ import annotations

import linecache
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from types import FrameType
from typing import Final, NamedTuple

from uopc.ir import Ops, UOp, sink
from uopc.tensor.lazy.graph import Entries
from uopc.tensor.lazy.values import Kind, Operation, Value

# Frames of these modules are not the user's. Those of the second kind do not name an operation.
_LIBRARY: Final = ("uopc.tensor.", "uopc.nn.", "uopc.onnx.", "contextlib")
_WRAPPERS: Final = ("uopc.tensor.debug.", "uopc.tensor.jit.", "uopc.onnx.", "contextlib")
# The node of an imported graph that is being built. All have one Python line, so it names them.
NODE: Final = ContextVar("NODE", default="")

_Terms = Callable[[], Sequence[tuple[UOp, int]]]


class Site(NamedTuple):
    """What a line of the user's code called. With no `file`, the line is not known."""

    operation: str
    file: str = ""
    line: int = 0
    gradient: bool = False  # The work is that of the operation's gradient.

    @property
    def what(self) -> str:
        return f"the gradient of {self.operation}" if self.gradient else self.operation

    @property
    def code(self) -> str:
        return linecache.getline(self.file, self.line).strip()


class Note(NamedTuple):
    """A value's site. That of `backward` also has the `forward` sites, and can list its terms.

    A term is a node over the PARAMs of the value's operation, with a position in `forward`.
    """

    site: Site
    forward: Sequence[Site] = ()
    terms: _Terms = list


_NOTES: Final[weakref.WeakKeyDictionary[Value, Note]] = weakref.WeakKeyDictionary()


def note(value: Value, forward: Iterable[Value] = (), terms: _Terms = list) -> None:
    """Remember that the user's code is making this value now."""
    frame: FrameType | None = sys._getframe(1)
    called = ""
    while frame and (module := str(frame.f_globals.get("__name__"))).startswith(_LIBRARY):
        name = frame.f_code.co_qualname
        if not module.startswith(_WRAPPERS) and "<" not in name:  # A closure is a decorator's.
            is_layer = module.startswith("uopc.nn.")
            called = name.removesuffix(".__call__") if is_layer else frame.f_code.co_name.strip("_")
        frame = frame.f_back
    place = (frame.f_code.co_filename, frame.f_lineno) if frame else ("", 0)
    _NOTES[value] = Note(
        Site(NODE.get() or called, *place), [x.site for x in notes(forward)], terms
    )


def notes(values: Iterable[Value]) -> list[Note]:
    """What is known of each value. The result holds none of them."""
    return [
        _NOTES.get(value) or Note(Site(value.step.name if value.step else "an input"))
        for value in values
    ]


def attribute(
    entries: Entries, known: Sequence[Note], nodes: Sequence[UOp]
) -> tuple[dict[UOp, Site], list[UOp]]:
    """Give each node under `nodes`, the UOps of the entries, to the first operation to build it.

    Returns their sites, and those that are whole results, in program order.
    """
    inputs = [node for entry, node in zip(entries, nodes) if isinstance(entry, Kind)]
    seen = set(sink(*inputs).toposort())
    sites: dict[UOp, Site] = {}
    results: dict[UOp, None] = {}
    for entry, (site, forward, terms), node in zip(entries, known, nodes, strict=True):
        if isinstance(entry, Kind) or not isinstance(entry[0], Operation):
            continue
        parts = [(term, forward[at]._replace(gradient=True)) for term, at in terms()]
        if parts:
            whole = Operation("terms", sink(*[term for term, _ in parts]), "")
            built = whole.apply([nodes[at] for at in entry[1:]]).src
            parts = [(term, own) for term, (_, own) in zip(built, parts, strict=True)]
        parts += [(result, site) for result in (node.src if node.op is Ops.SINK else [node])]
        for result, own in parts:
            results[result] = None
            stack = [result]
            while stack:
                if (part := stack.pop()) not in seen:
                    seen.add(part)
                    sites[part] = own
                    stack += part.src[part.op is Ops.CALL :]
    return sites, [result for result in results if result in sites]
