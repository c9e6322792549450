"""Dividing an ATen graph into groups that uopc runs, and the nodes between them that PyTorch does.

A graph that uopc has every operation of is one group. Views compute nothing, so they belong to
whoever reads them: a group reads through them, and PyTorch takes them of the tensors that a group
has stored. Arithmetic on sizes, and checks of it, are done in Python.
"""

from __future__ import annotations

import operator
from collections.abc import Container, Iterable, Sequence
from typing import Final

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from uopc.pytorch import operators
from uopc.pytorch.symbols import SYMBOLIC, Source, formula, sources, symbols_in

aten: Final = torch.ops.aten

_NUMBERS: Final = (*SYMBOLIC, int, float)
_MEASURES: Final = (aten.sym_size, aten.sym_stride, aten.sym_numel, aten.sym_storage_offset)
# PyTorch chooses a branch or repeats a body, each of which is a graph of its own.
CONTROL_FLOW: Final = (torch.ops.higher_order.cond, torch.ops.higher_order.while_loop)
# These compute no elements. They act on a tensor's memory, or check numbers.
_CLERICAL: Final = (
    *(aten.copy_, aten.set_, aten._assert_async),
    *(aten._assert_scalar, aten.sym_constrain_range, aten.sym_constrain_range_for_size),
)


class Division:
    """`order` has the groups, and the nodes that are neither in one nor `views`.

    `measures` are sizes that follow from the symbols, so they need no tensor. `told` has the
    symbols that each node's value adds to those that are `known`.
    """

    def __init__(
        self, nodes: Sequence[Node], known: Iterable[str], refused: Container[Node]
    ) -> None:
        self.order: list[Node | list[Node]] = []
        self.groups: dict[Node, list[Node]] = {}
        self.views: set[Node] = set()
        self.measures: set[Node] = set()
        self.told: dict[Node, list[Source]] = {}
        self.known = set(known)
        self._open: list[Node] = []
        for node in nodes:
            self._add(node, node not in refused)
        self._close()

    def base(self, node: Node) -> Node:
        """What a node is a view of, or else itself."""
        while node in self.views:
            node = node.args[0]
        return node

    def left(self) -> list[Node]:
        """The computations that are left to PyTorch."""
        return [x for x in self.order if isinstance(x, Node) and _computes(x)]

    def _add(self, node: Node, is_allowed: bool) -> None:
        is_item, fake = node.target is operator.getitem, node.meta.get("val")
        if _packet(node) in _MEASURES and symbols_in(fake) <= self.known:
            self.measures.add(node)
            self.order.append(node)
        elif is_item and node.args[0] in self.groups:
            self._join(node, self.groups[node.args[0]])
        elif is_item and node.args[0] in self.views:
            self.views.add(node)
        elif is_allowed and not is_item and self._is_convertible(node):
            if is_view(node):
                self.views.add(node)
            else:
                self._join(node, self._open)
        elif is_allowed and self._is_write(node):
            self._join(node, self._open)
        else:
            # What needs nothing from the open group goes before it, so that the group can grow.
            schema = getattr(node.target, "_schema", None)
            if getattr(schema, "is_mutable", False) or any(
                map(self._is_open, node.all_input_nodes)
            ):
                self._close()
            self.told[node] = [x for x in sources(fake) if x.symbol not in self.known]
            self.known |= {source.symbol for source in self.told[node]}
            self.order.append(node)

    def _is_convertible(self, node: Node) -> bool:
        if _is_clerical(node) or not operators.supports(node) or self._is_absolute(node):
            return False
        fakes = tree_leaves([x.meta.get("val") for x in (node, *node.all_input_nodes)])
        # A size that depends on elements is not known in time. A negative view holds negatives.
        return all(
            symbols_in(*fake.shape, *fake.stride()) <= self.known and not fake.is_neg()
            for fake in fakes
            if isinstance(fake, torch.Tensor)
        )

    def _is_absolute(self, node: Node) -> bool:
        """Whether it names an offset into an input's storage, where that input may lie anywhere."""
        if _packet(node) is not aten.as_strided or self.base(node.args[0]).op != "placeholder":
            return False
        return [*node.args[3:], node.kwargs.get("storage_offset")][0] is not None

    def _join(self, node: Node, group: list[Node]) -> None:
        group.append(node)
        self.groups[node] = group

    def _is_open(self, node: Node) -> bool:
        return self.groups.get(self.base(node)) is self._open

    def _close(self) -> None:
        if self._open:
            self.order.append(self._open)
            self._open = []

    def _is_write(self, node: Node) -> bool:
        """Whether it copies a value of the open group, as it is, into an input of the graph."""
        if not is_write(node) or any(user.op != "output" for user in node.users):
            return False
        target, source = node.args[:2]
        if target.op != "placeholder" or not self._is_open(source):
            return False
        if any(is_write(x) and x.args[0] is target and x is not node for x in target.users):
            return False
        old, new = target.meta["val"], source.meta["val"]
        is_alike = list(map(formula, old.shape)) == list(map(formula, new.shape))
        return is_alike and old.dtype == new.dtype and old.is_cpu and not old.is_neg()


def is_write(node: Node) -> bool:
    return node.target is aten.copy_.default


def is_view(node: Node) -> bool:
    return bool(getattr(node.target, "is_view", False)) or _packet(node) is aten._unsafe_view


def _packet(node: Node) -> object:
    return getattr(node.target, "overloadpacket", None)


def _is_clerical(node: Node) -> bool:
    is_number = isinstance(node.meta.get("val"), _NUMBERS)
    return is_number or _packet(node) in _CLERICAL or node.target in CONTROL_FLOW


def _computes(node: Node) -> bool:
    return not (node.target is operator.getitem or _is_clerical(node) or is_view(node))
