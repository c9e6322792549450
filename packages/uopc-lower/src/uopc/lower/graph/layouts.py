"""Choose the order of each value's axes in memory, so that convolutions have their channels last.

A convolution's tile wants its output channels in the lanes of a vector, and its input channels next
to each other. So each convolution marks those axes, and the marks spread to the values around it,
in both directions. Each marked value is then computed with its marked axes last. PERMUTEs are left
only where the marks stop: at inputs, at results, and at operations that mix channels with places.
Nothing changes but the order in which a reduction takes its terms.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import deque
from collections.abc import Container, Iterator, Sequence
from typing import Final

from uopc.ir import ELEMENTWISE, VIEWS, Ops, Shape, UOp
from uopc.ir.abi import Target
from uopc.ir.sizes import hint
from uopc.lower.costs import expected_size, is_long
from uopc.lower.graph.contraction import is_matmul_like, shaped_contraction
from uopc.lower.graph.shapes import under_views, unreshaped

# Fewer channels than fill a vector of this many bytes, or the target's, leave the lanes to places.
_MIN_CHANNEL_BYTES: Final = 32
# A value that is broadcast this many times costs next to nothing to store.
_SMALL: Final = 16

_SAME_AXES: Final = ELEMENTWISE | {Ops.EXPAND, Ops.SHRINK, Ops.PAD, Ops.FLIP, Ops.CAT}
_SAME_AXES_AND_MORE: Final = frozenset({Ops.WINDOW, Ops.UNWINDOW, Ops.REDUCE})
_REORDERINGS: Final = frozenset({Ops.RESHAPE, Ops.PERMUTE, Ops.FLIP})
_MOVABLE: Final = _SAME_AXES | _SAME_AXES_AND_MORE | {Ops.PERMUTE, Ops.RESHAPE, Ops.STAGE}

_Axes = tuple[int, ...]
_Consumers = dict[UOp, list[UOp]]


def choose_layouts(graph: UOp, target: Target, images: dict[UOp, UOp] | None = None) -> UOp:
    """The graph with its channels last. `images` is filled with what each node became."""
    nodes = graph.toposort(enter_calls=False)
    if not any(node.op in (Ops.WINDOW, Ops.UNWINDOW) for node in nodes):
        return graph
    fewest = min(_MIN_CHANNEL_BYTES, target.vector_bytes) // 4
    consumers: _Consumers = {}
    for node in nodes:
        for source in node.src:
            consumers.setdefault(source, []).append(node)

    def are_many(value: UOp, axes: _Axes) -> bool:
        return bool(axes) and hint(math.prod([value.shape[axis] for axis in axes])) >= fewest

    wanted = [pair for node in nodes for pair in _channels(node) if are_many(*pair)]
    filters = [
        x for node in nodes if (x := _filters(node, consumers)) is not None and are_many(x, (0,))
    ]
    marks = _spread([*wanted, *[(x, (0,)) for x in filters]], consumers, set(filters))
    if not marks:
        return graph
    orders = {node: _last(axes, range(len(node.shape))) for node, axes in marks.items()}
    orders = {node: x for node, x in orders.items() if not _keeps_order(node.shape, x)}
    for node in filter(_has_term, nodes):
        # The product stays right under its sum, and the channels are the innermost sum.
        term, rank = node.src[0], len(node.shape)
        channels = [axis for factor in term.src for axis in marks.get(factor, ())]
        summed = _last(channels, range(rank, len(term.shape)))
        if not orders.keys().isdisjoint((node, term, *term.src)):
            orders[term] = (*orders.get(node, range(rank)), *summed)
    new = {} if images is None else images
    arrange = _Arranger(marks, orders, new)
    for node in nodes:
        new[node] = arrange.node(node)
        is_framed = node.op is Ops.PAD and node in marks and _frames_a_sum(node, consumers)
        if is_framed or node in filters:
            new[node] = UOp(Ops.STAGE, (new[node],))
    return new[graph]


# What convolutions ask for.


def _channels(node: UOp) -> Iterator[tuple[UOp, _Axes]]:
    """If the node is a convolution or a gradient of one, the channels of the images that it has."""
    if node.op is Ops.WINDOW:  # Even pooling keeps the layout of an image that has them last.
        image, places = _through_windows(node)
        if _comes_last(image, channels := _axis_before(places, image.shape)):
            yield image, channels
    if node.op is Ops.UNWINDOW:
        windows, places = _through_windows(node)
        if _mixes_channels(under_views(windows)):
            yield node, _axis_before(places, node.shape)
    found = shaped_contraction(node) if _mixes_channels(node) else None
    if found is None:
        return
    for factor, free in zip(found.factors, found.free):
        windows, places, inputs = _image(factor)
        slides = not set(places).isdisjoint(free)  # A weight's gradient sums over the places.
        if slides != set(inputs).isdisjoint(found.summed):
            image, places = _through_windows(windows)
            yield image, _axis_before(places, image.shape)
        if slides:
            yield node, tuple([x for x in found.kept if x not in free and is_long(node.shape[x])])


def _comes_last(node: UOp, axes: _Axes) -> bool:
    """Whether the node only pads and rearranges a value in which these axes are last."""
    while axes and node.op in _REORDERINGS | {Ops.PAD, Ops.CAST}:
        node, axes = node.src[0], _hidden(node, axes)
        if axes and _keeps_order(node.shape, _last(axes, range(len(node.shape)))):
            return True
    return False


def _filters(node: UOp, consumers: _Consumers) -> UOp | None:
    """If the node sums the gradient of filters with several taps, that gradient in their shape.

    A tile cannot write such filters as they lie. They are stored with their output channels last,
    and what reads them transposes them.
    """
    found = shaped_contraction(node) if _mixes_channels(node) else None
    for factor, free in zip(found.factors, found.free) if found else ():
        _, places, _ = _image(factor)
        if places and set(places).isdisjoint(free) and len(free) > 1:
            while len(consumers[node]) == 1 and consumers[node][0].op in _REORDERINGS:
                node = consumers[node][0]
            return node if len(node.shape) > 2 else None
    return None


def _image(factor: UOp) -> tuple[UOp, _Axes, _Axes]:
    """The WINDOWs that a factor shows, and its axes for their places and their channels."""
    views = []
    while factor.op is not Ops.WINDOW and (factor.op in VIEWS or factor.op is Ops.CAST):
        views.append(factor)
        factor = factor.src[0]
    image, places = _through_windows(factor)
    channels = _axis_before(places, image.shape)
    for view in reversed(views):
        places, channels = _shown(view, places), _shown(view, channels)
    return factor, places, channels


def _has_term(node: UOp) -> bool:
    return node.op is Ops.REDUCE and node.src[0].op is Ops.MUL and is_matmul_like(node)


def _mixes_channels(node: UOp) -> bool:
    """Whether the node is a contraction in which each operand has axes of its own.

    A depthwise convolution is not. Like pooling, it takes the layout of the values around it.
    """
    found = shaped_contraction(node) if _has_term(node) else None
    return found is not None and all(found.free)


def _through_windows(node: UOp) -> tuple[UOp, _Axes]:
    """The source of a run of WINDOWs or of UNWINDOWs, and the axes along which they slide."""
    op, places = node.op, set()
    while node.op is op and op in (Ops.WINDOW, Ops.UNWINDOW):
        places.add(node.arg.axis)
        node = node.src[0]
    return node, tuple(sorted(places))


def _axis_before(places: _Axes, shape: Shape) -> _Axes:
    """The axis before the places, if they are the last axes of an image."""
    are_last = 0 < len(places) < len(shape) and places[0] == len(shape) - len(places)
    return (places[0] - 1,) if are_last else ()


# How the marks spread.


def _spread(
    wanted: Sequence[tuple[UOp, _Axes]], consumers: _Consumers, ends: Container[UOp]
) -> dict[UOp, _Axes]:
    """The marked axes of each value that has some. The nearest convolution decides.

    No mark passes from the `ends` to their consumers.
    """
    walls = {node.src[0] for node in consumers if _mixes_channels(node)}
    marks: dict[UOp, _Axes] = {}
    # What is broadcast may lack some of the channels, so any other mark goes before its own.
    pending, doubtful = deque(wanted), deque[tuple[UOp, _Axes]]()
    while pending or doubtful:
        node, axes = (pending or doubtful).popleft()
        if node in marks or node in walls or not _can_move(node):
            continue
        if not (axes := tuple([axis for axis in axes if is_long(node.shape[axis])])):
            continue
        marks[node] = axes
        pending += [(source, _hidden(node, axes)) for source in node.src]
        for consumer in () if node in ends else consumers[node]:
            if consumer.op in _MOVABLE:
                queue = doubtful if consumer.op is Ops.EXPAND else pending
                queue.append((consumer, _shown(consumer, axes)))
    return marks


def _can_move(node: UOp) -> bool:
    """An input lies as it does. A broadcast vector has no layout, and may be shared by chance."""
    if node.op is Ops.EXPAND:
        return sum(map(is_long, node.src[0].shape)) > 1
    return node.op in _MOVABLE and unreshaped(node).op is not Ops.BUFFER


def _shown(node: UOp, axes: _Axes) -> _Axes:
    """The axes of a node that stand for some axes of its source, or none if there are no such."""
    if node.op is Ops.PERMUTE:
        return tuple(sorted(map(node.arg.index, axes)))
    if node.op is Ops.RESHAPE:
        return _regrouped(axes, node.src[0].shape, node.shape)
    return tuple([axis for axis in axes if axis < len(node.shape)])


def _hidden(node: UOp, axes: _Axes) -> _Axes:
    """The reverse of `_shown`."""
    if node.op is Ops.PERMUTE:
        return tuple(sorted([node.arg[axis] for axis in axes]))
    if node.op is Ops.RESHAPE:
        return _regrouped(axes, node.shape, node.src[0].shape)
    return tuple([axis for axis in axes if axis < len(node.src[0].shape)])


def _regrouped(axes: _Axes, old: Shape, new: Shape) -> _Axes:
    """The axes of the shape `new` that hold the same elements as these of `old`, if any do."""
    before, after = (list(itertools.accumulate((1, *x), operator.mul)) for x in (old, new))
    found: list[int] = []
    long = [axis for axis, length in enumerate(old) if is_long(length)]
    for is_marked, group in itertools.groupby(long, axes.__contains__):
        run = list(group)
        start, stop = before[run[0]], before[run[-1] + 1]
        if start not in after or stop not in after:
            return ()
        found += range(after.index(start), after.index(stop)) if is_marked else ()
    return tuple([axis for axis in found if is_long(new[axis])])


def _last(marked: Sequence[int], axes: Sequence[int]) -> _Axes:
    return tuple(sorted(axes, key=marked.__contains__))


def _keeps_order(shape: Shape, order: Sequence[int]) -> bool:
    """Whether permuting a shape leaves every element where it is."""
    long = [axis for axis in order if is_long(shape[axis])]
    return long == sorted(long)


# Computing each value in its layout.


class _Arranger:
    """Builds each node with its axes in the given order. `new` holds those that are built."""

    def __init__(
        self, marks: dict[UOp, _Axes], orders: dict[UOp, _Axes], new: dict[UOp, UOp]
    ) -> None:
        self.marks, self.orders, self.new = marks, orders, new

    def order(self, node: UOp) -> _Axes:
        return self.orders.get(node) or tuple(range(len(node.shape)))

    def value(self, node: UOp, order: Sequence[int] | None = None) -> UOp:
        """A node that is built, with its axes in any order. By default that is their own."""
        if order is None and node not in self.orders:
            return self.new[node]
        order = range(len(node.shape)) if order is None else order
        return _permuted(self.new[node], list(map(self.order(node).index, order)))

    def node(self, node: UOp) -> UOp:
        op, arg = node.op, node.arg
        absorbs = op in (Ops.PERMUTE, Ops.REDUCE) and node.src[0] in self.orders
        if node not in self.orders and not absorbs:
            body = node.src[: op is Ops.CALL]
            src = (*body, *map(self.value, node.src[len(body) :]))
            return node if src == node.src else node.replace(src=src)
        order, source = self.order(node), node.src[0]
        shape = tuple([node.shape[axis] for axis in order])
        if op is Ops.PERMUTE:
            return self.value(source, [arg[axis] for axis in order])
        if op is Ops.RESHAPE:
            return self.reshape(node, order, shape)
        if op is Ops.WINDOW:
            inner = [axis for axis in order if axis < len(source.shape)]
            arg = arg._replace(axis=inner.index(arg.axis))
            windows = UOp(op, (self.value(source, inner),), arg)
            return _permuted(windows, list(map([*inner, len(inner)].index, order)))
        if op in (Ops.REDUCE, Ops.UNWINDOW):
            popped = [axis for axis in self.order(source) if axis >= len(order)]
            if op is Ops.REDUCE:
                return self.reduce(node, order, popped)
            arg = arg._replace(axis=order.index(arg.axis))
            return UOp(op, (self.value(source, [*order, *popped]),), arg)
        if op is Ops.EXPAND:
            return self.expand(node, order, shape)
        if op in (Ops.SHRINK, Ops.PAD):
            arg = tuple([arg[axis] for axis in order])
        elif op is Ops.FLIP:
            arg = tuple(sorted(map(order.index, arg)))
        elif op is Ops.CAT:
            arg = order.index(arg)
        return UOp(op, [self.value(each, order) for each in node.src], arg)

    def reduce(self, node: UOp, order: _Axes, popped: list[int]) -> UOp:
        source, combine = node.src[0], node.arg.op
        marked = self.marks.get(source, ())
        channels, places = ([x for x in popped if (x in marked) == side] for side in (True, False))
        is_grouped = 0 < len(channels) < len(marked) and not is_matmul_like(node)
        if is_grouped and any(is_long(source.shape[axis]) for axis in places):
            # A group of channels is short, so all channels are first reduced over the places.
            columns = self.value(source, [*order, *channels, *places]).reduce(combine, len(places))
            return UOp(Ops.STAGE, (columns,)).reduce(combine, len(channels))
        return self.value(source, [*order, *popped]).reduce(combine, len(popped))

    def expand(self, node: UOp, order: _Axes, shape: Shape) -> UOp:
        value, first = self.value(node.src[0], order), len(shape) - len(self.marks[node])
        every = (*value.shape[:first], *shape[first:])  # with every channel
        is_grouped = value.shape != every and any(map(is_long, value.shape[first:]))
        if is_grouped and _SMALL * hint(math.prod(every)) <= expected_size(node):
            value = UOp(Ops.STAGE, (value.expand(every),))  # One per group fills no vector.
        elif _is_permuted_input(value):
            value = UOp(Ops.STAGE, (value,))  # It is read many times, as a depthwise filter is.
        return value.expand(shape)

    def reshape(self, node: UOp, order: _Axes, shape: Shape) -> UOp:
        source = node.src[0]
        if inner := _hidden(node, self.marks[node]):
            return _reshaped(self.value(source, _last(inner, range(len(source.shape)))), shape)
        return _permuted(self.value(source).reshape(node.shape), order)


def _is_permuted_input(value: UOp) -> bool:
    permuted = False
    while value.op in (Ops.PERMUTE, Ops.RESHAPE, Ops.FLIP, Ops.CAST):
        permuted, value = permuted or value.op is Ops.PERMUTE, value.src[0]
    return permuted and value.op is Ops.BUFFER


def _frames_a_sum(pad: UOp, consumers: _Consumers) -> bool:
    """Whether windows read a PAD of a contraction's epilogue, which can be written into it."""
    if any(consumer.op is not Ops.WINDOW for consumer in consumers[pad]):
        return False
    own, pending = {pad}, [pad]
    while pending:
        if is_matmul_like(node := pending.pop()):
            return True
        if node is pad or node.op in ELEMENTWISE or node.op is Ops.RESHAPE:
            sources = [
                x for x in dict.fromkeys(node.src) if x not in own and own.issuperset(consumers[x])
            ]
            own.update(sources)
            pending += sources
    return False


def _reshaped(value: UOp, shape: Shape) -> UOp:
    return unreshaped(value).reshape(shape)


def _permuted(value: UOp, order: Sequence[int]) -> UOp:
    """`value.permute(order)`, in the form that shows the most of it to later passes."""
    shape = tuple([value.shape[axis] for axis in order])
    if list(order) == sorted(order):
        return value
    if value.op is Ops.PERMUTE:
        return _permuted(value.src[0], [value.arg[axis] for axis in order])
    if value.op is Ops.EXPAND:
        return _permuted(value.src[0], order).expand(shape)
    return _reshaped(value, shape) if _keeps_order(value.shape, order) else value.permute(order)
