"""`custom_op`: a user's function of UOps as an operation on tensors.

The function runs at every call, and only ever on ints. The operation is then found by the graph
that came back, so nothing that the function reads can be stale. That graph is listed as a static
argument with its sizes marked, and so gets run-time lengths as any recipe does.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Final, NamedTuple

from uopc.ir import Ops, Shape, UOp, UOpError, sink, verify
from uopc.ir.analysis import lengths_of
from uopc.ir.sizes import UndecidedError, lengths_in
from uopc.tensor.context.modes import GRADIENTS
from uopc.tensor.lazy.operations import Function, apply, results
from uopc.tensor.lazy.pending import settle
from uopc.tensor.ops.base import operand_values
from uopc.tensor.tensor import Tensor

# A few for each operation that a program defines, at each of its shapes.
_MAX_GRAPHS: Final = 1024
# A whole number up to this may have come from a shape. A larger one is a mask or a limit.
_LARGEST_SIZE: Final = 1 << 24
_SIZED: Final = frozenset({Ops.RESHAPE, Ops.EXPAND, Ops.SHRINK, Ops.PAD})
_FREE: Final = frozenset({Ops.PARAM, Ops.BUFFER, Ops.VAR})


class _Row(NamedTuple):
    """One node. Its sources are numbered after the operands, and `sizes` may stand for its arg."""

    op: Ops
    sources: tuple[int, ...]
    arg: Hashable
    sizes: Shape | None = None


def custom_op(function: Callable[..., UOp | Sequence[UOp]], /) -> Callable[..., Any]:
    """Make a function of UOps callable on tensors. It fuses and differentiates like any operation.

    It gets a UOp for each tensor that is passed by position, a scalar UOp for each such number, and
    keyword arguments as they are. It returns a UOp, or a tuple of them for a tuple of tensors.
    """
    if not callable(function):
        raise TypeError(f"custom_op: expected a function, got a {type(function).__name__}")
    name = getattr(function, "__name__", type(function).__name__)

    @functools.wraps(function, updated=())
    def operation(*operands: Any, **keywords: Any) -> Any:
        if (first := next((x for x in operands if isinstance(x, Tensor)), None)) is None:
            raise TypeError(f"{name}: at least one argument must be a tensor, passed by position")
        for keyword, value in keywords.items():
            if isinstance(value, Tensor):
                raise TypeError(f"{name}: pass the tensor {keyword} by position")
        values = operand_values(operands, first.device)
        settle(*values)
        kinds = [value.kind for value in values]
        if lengths_in(tuple([kind.shape for kind in kinds])):
            raise UndecidedError(f"{name} is a custom_op, which has to see each size")
        params = tuple([UOp.param(slot, x.dtype, x.shape) for slot, x in enumerate(kinds)])
        body = _body(name, function(*params, **keywords))
        static = {"rows": _listed(name, body, params)}
        made = apply(_assembler(name), values, static, tracked=GRADIENTS.get())
        return tuple(map(Tensor._of, results(made))) if body.op is Ops.SINK else Tensor._of(made)

    return operation


def _body(name: str, returned: Any) -> UOp:
    is_several = isinstance(returned, tuple | list)
    nodes = returned if is_several else [returned]
    if not nodes or not all(isinstance(node, UOp) and node.op is not Ops.SINK for node in nodes):
        raise TypeError(f"{name}: a custom_op returns a UOp or a tuple of them, got {returned!r}")
    return sink(*nodes) if is_several else nodes[0]


@functools.lru_cache(maxsize=_MAX_GRAPHS)
def _listed(name: str, body: UOp, params: tuple[UOp, ...]) -> tuple[_Row | UOp | int, ...]:
    """The body's nodes in order, and last the number of its root. A UOp is used as it is."""
    try:
        verify(body, "shaped")
    except UOpError as error:
        raise UOpError(f"{name}: {error}") from None
    if lengths := lengths_of(body):
        raise UOpError(f"{name}: its result uses the length {lengths[0]}, which no argument has")
    numbers = {param: slot for slot, param in enumerate(params)}
    rows: list[_Row | UOp] = []
    for node in body.toposort(enter_calls=False):
        if node in numbers:
            continue
        if node.op in _FREE:
            raise UOpError(f"{name}: its result reads {node!r}, which is not one of its arguments")
        sources = []
        if node.op is Ops.CALL:
            sources.append(len(params) + len(rows))
            rows.append(node.src[0])
        sources += [numbers[source] for source in node.src[len(sources) :]]
        numbers[node] = len(params) + len(rows)
        rows.append(_row(node, tuple(sources)))
    return (*rows, numbers[body])


def _row(node: UOp, sources: tuple[int, ...]) -> _Row | UOp:
    if node.op in _SIZED:
        return _Row(node.op, sources, None, node.arg)
    if node.op is not Ops.CONST:
        return _Row(node.op, sources, node.arg)
    is_size = type(node.arg) is not bool and 1 < node.arg <= _LARGEST_SIZE and node.arg % 1 == 0
    return _Row(Ops.CONST, (), node.dtype, (int(node.arg),)) if is_size else node


@functools.lru_cache(maxsize=_MAX_GRAPHS)
def _assembler(name: str) -> Function:
    """The function that makes a graph from its rows. An operation takes its name from it."""

    def assemble(*operands: UOp, rows: tuple[Any, ...]) -> UOp:
        nodes = list(operands)
        for row in rows[:-1]:
            if isinstance(row, UOp):
                nodes.append(row)
            elif row.op is Ops.CONST:
                nodes.append(UOp.const(row.sizes[0], row.arg))
            else:
                arg = row.arg if row.sizes is None else row.sizes
                nodes.append(UOp(row.op, [nodes[at] for at in row.sources], arg))
        return nodes[int(rows[-1])]

    assemble.__name__ = name
    return assemble
