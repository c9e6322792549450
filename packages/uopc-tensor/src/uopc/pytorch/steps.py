"""Running an ATen graph: a segment for each of its groups, and PyTorch for the other nodes."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Final, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from uopc.pytorch.conversion import Part, RefusedError
from uopc.pytorch.division import Division, is_write
from uopc.pytorch.options import Options
from uopc.pytorch.segments import Segment
from uopc.pytorch.symbols import Source, evaluated, formula

Values = dict[Node, Any]
Symbols = dict[str, int]

# The operations that a warning has named.
NAMED: Final[set[str]] = set()
# The strides of a tensor that PyTorch made or saved can differ from those that it foresaw.
_INSTEAD: Final = {
    torch.ops.aten.view.default: torch.reshape,
    torch.ops.aten._unsafe_view.default: torch.reshape,
    torch.ops.aten.permute.default: torch.permute,
}


class Step(NamedTuple):
    """`run` adds the values of `makes`, given those of `reads`."""

    run: Callable[[Values, Symbols], None]
    reads: Sequence[Node]
    makes: Sequence[Node]


class Steps:
    """Computes `wanted` from `nodes`, given the values of all else that those read.

    `known` are the symbols that have values by then. `refused` says why some nodes cannot be
    converted. It raises `NotImplementedError` if `strict` forbids what that leaves to PyTorch.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        wanted: Sequence[Node],
        known: Iterable[str],
        refused: Mapping[Node, str],
        options: Options,
    ) -> None:
        self._division = division = Division(nodes, known, refused)
        _report(division.left(), refused, options)
        self._refused, self._options = refused, options
        self._places = {node: place for place, node in enumerate(nodes)}
        self._steps: list[Step] = []
        self._taken: set[Node] = set()
        shared = self._shared(wanted)
        for entry in division.order:
            if isinstance(entry, list):
                self._steps.append(self._segment(entry, shared))
            elif entry in division.measures:
                self._steps.append(_measure(entry))
            else:
                self._take_views(entry.all_input_nodes)
                self._steps.append(_in_pytorch(entry, division.told[entry]))
        self._take_views(wanted)
        last = {x: at for at, step in enumerate(self._steps) for x in (*step.reads, *step.makes)}
        self._dead: list[list[Node]] = [[] for _ in self._steps]
        for node in last.keys() - wanted:
            self._dead[last[node]].append(node)

    def run(self, values: Values, symbols: Symbols) -> None:
        """Add the wanted values. Each other is dropped after its last use, to free its memory."""
        for step, dead in zip(self._steps, self._dead):
            step.run(values, symbols)
            for node in dead:
                del values[node]

    def _shared(self, wanted: Iterable[Node]) -> set[Node]:
        """The nodes whose values are read outside of their own groups."""
        division = self._division
        shared = set(map(division.base, wanted))
        for node in self._places.keys() - division.views - division.measures:
            bases = map(division.base, node.all_input_nodes)
            own = division.groups.get(node)
            shared.update([base for base in bases if division.groups.get(base) is not own])
        return shared

    def _take_views(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            chain = []
            while node in self._division.views and node not in self._taken:
                chain.append(node)
                node = node.args[0]
            self._taken.update(chain)
            self._steps += [_in_pytorch(view, ()) for view in reversed(chain)]

    def _segment(self, group: list[Node], shared: Collection[Node]) -> Step:
        inside, pending = set(group), list(group)
        while pending:
            views = self._division.views.intersection(pending.pop().all_input_nodes) - inside
            inside |= views
            pending += views
        nodes = sorted(inside, key=self._places.__getitem__)
        reads = list({x: None for node in nodes for x in node.all_input_nodes if x not in inside})
        writes = list(filter(is_write, nodes))
        results = [node for node in nodes if node in shared and not is_write(node)]
        fakes = {node: node.meta["val"] for node in reads}
        tensors = [node for node in reads if isinstance(fakes[node], torch.Tensor)]
        floats = [node for node in reads if isinstance(fakes[node], torch.SymFloat | float)]
        part = Part(
            nodes=[node for node in nodes if not is_write(node)],
            tensors=tensors,
            integers=[
                x for x in reads if not isinstance(fakes[x], torch.Tensor) and x not in floats
            ],
            floats=floats,
            stored=[*[write.args[1] for write in writes], *results],
        )
        segment = Segment(part, [tensors.index(write.args[0]) for write in writes], self._options)
        makes, divided = [*writes, *results], None

        def run(values: Values, symbols: Symbols) -> None:
            nonlocal divided
            if divided is None:
                try:
                    return values.update(zip(makes, segment.run(values, symbols)))
                except RefusedError as error:
                    refused = {**self._refused, error.node: str(error.__cause__)}
                    divided = Steps(nodes, makes, symbols, refused, self._options)
            own = {node: values[node] for node in reads}
            divided.run(own, symbols)
            return values.update({node: own[node] for node in makes})

        return Step(run, reads, makes)


def _measure(node: Node) -> Step:
    size = formula(node.meta["val"])

    def run(values: Values, symbols: Symbols) -> None:
        values[node] = evaluated(size, symbols)

    return Step(run, (), (node,))


def _in_pytorch(node: Node, told: Sequence[Source]) -> Step:
    function, args, kwargs = _INSTEAD.get(node.target, node.target), node.args, node.kwargs
    is_simple = bool(args) and node.all_input_nodes == [args[0]] and not kwargs
    is_simple = is_simple and not _has_nodes(args[1:])

    def run(values: Values, symbols: Symbols) -> None:
        if is_simple:  # Most are, and a training step takes hundreds of views.
            result = function(values[args[0]], *args[1:])
        else:
            given = values.__getitem__
            result = function(*map_arg(args, given), **map_arg(kwargs, given))
        values[node] = result
        for source in told:
            symbols[source.symbol] = source.read(result)

    return Step(run, node.all_input_nodes, (node,))


def _has_nodes(arguments: Any) -> bool:
    found: list[Node] = []
    map_arg(arguments, found.append)
    return bool(found)


def _name(node: Node) -> str:
    """An operator with an effect, such as changing a tensor, is an argument of a wrapper."""
    is_wrapper = isinstance(node.target, torch._ops.HigherOrderOperator)
    wrapped = [x for x in node.args if is_wrapper and isinstance(x, torch._ops.OpOverload)]
    return str([*wrapped, node.target][0])


def _report(left: Sequence[Node], refused: Mapping[Node, str], options: Options) -> None:
    """Name what is left to PyTorch: in an error if `strict`, and otherwise once in a warning."""
    reasons = {_name(node): refused.get(node) for node in left}
    names = [name for name in reasons if options.strict or name not in NAMED]
    if not names:
        return
    listed = ", ".join([name + (f" ({reasons[name]})" if reasons[name] else "") for name in names])
    if options.strict:
        raise NotImplementedError(
            f"uopc cannot compile {listed}; without the option strict, PyTorch would run that"
        )
    warnings.warn(f"uopc leaves to PyTorch: {listed}", stacklevel=1)
    NAMED.update(names)
