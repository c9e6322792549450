"""Dividing a training graph into its two passes, and choosing how what they share is stored."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Final

import torch
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule, Node

from uopc.pytorch.division import Division, is_view, is_write
from uopc.pytorch.layouts import ORDER
from uopc.pytorch.symbols import sources

_CHANNELS_LAST: Final = (0, 2, 3, 1)


def partition(
    joint: GraphModule, inputs: Sequence[Any], *, num_fwd_outputs: int, **rest: Any
) -> tuple[GraphModule, GraphModule]:
    """The forward and the backward graph. Cheap values are computed again, and not saved.

    Lowering keeps the images around convolutions with their channels last. No user sees those that
    are saved, so they stay that way, and neither pass has to transpose them.
    """
    forward, backward = min_cut_rematerialization_partition(
        joint, inputs, num_fwd_outputs=num_fwd_outputs, **rest
    )
    _save_old_elements(forward, backward, num_fwd_outputs)
    if _ignores_strides(forward) and _ignores_strides(backward):
        results = forward.graph.output_node().args[0]
        seen = {_base(x) for x in results[:num_fwd_outputs] if isinstance(x, Node)}
        seen |= {_base(x) for x in results[num_fwd_outputs:] if _base(x) is not x}
        for node in _images(forward).intersection(results) - seen:
            node.meta[ORDER] = _CHANNELS_LAST
    return forward, backward


def _save_old_elements(forward: GraphModule, backward: GraphModule, first_saved: int) -> None:
    """PyTorch may save an input that the forward pass overwrites. Save a copy in its place."""
    graph, output = forward.graph, forward.graph.output_node()
    writes, results = list(filter(is_write, graph.nodes)), list(output.args[0])
    overwritten = {_base(write.args[0]).name for write in writes}
    # What both passes update has to reach the second as itself.
    overwritten -= {_base(node.args[0]).name for node in backward.graph.nodes if is_write(node)}
    for at, saved in enumerate(results[first_saved:], first_saved):
        if _base(saved).name in overwritten:
            with graph.inserting_before(max(saved.next, _first_call(forward))):
                results[at] = graph.call_function(torch.ops.aten.clone.default, (saved,))
            results[at].meta["val"] = saved.meta["val"].clone()
    output.args = (type(output.args[0])(results),)
    forward.recompile()


def _first_call(module: GraphModule) -> Node:
    return next(node for node in module.graph.nodes if node.op != "placeholder")


def _ignores_strides(module: GraphModule) -> bool:
    """Whether uopc runs all of a graph, and no node of it looks at memory."""
    nodes = [node for node in module.graph.nodes if node.op == "call_function"]
    known = [x.symbol for node in module.graph.nodes for x in sources(node.meta.get("val"))]
    looks = any("as_strided" in str(node.target) for node in nodes)
    return not looks and not Division(nodes, known, ()).left()


def _base(node: Node) -> Node:
    while node.op == "call_function" and (is_view(node) or _is_part_of_view(node)):
        node = node.args[0]
    return node


def _is_part_of_view(node: Node) -> bool:
    whole = node.args[0] if node.args else None
    return (
        isinstance(whole, Node) and is_view(whole) and isinstance(whole.meta["val"], list | tuple)
    )


def _is_image(node: Node) -> bool:
    fake = node.meta.get("val")
    fake = fake[0] if isinstance(fake, list | tuple) and fake else fake
    is_computed = node.op == "call_function" and _base(node) is node
    return is_computed and isinstance(fake, torch.Tensor) and fake.ndim == 4


def _images(module: GraphModule) -> set[Node]:
    """The values of four axes that are linked to a convolution, with no view in between."""
    found: set[Node] = set()
    pending = module.graph.find_nodes(op="call_function", target=torch.ops.aten.convolution.default)
    while pending:
        if (node := pending.pop()) not in found and _is_image(node):
            found.add(node)
            pending += [*node.users, *node.all_input_nodes]
    return found
