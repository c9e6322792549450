"""What `torch.compile` calls with each graph that it captures.

AOTAutograd turns that into graphs of ATen operations without side effects, one for each of the
forward and the backward pass. Only their last nodes write to inputs.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext
from torch.fx import GraphModule
from torch.fx.node import map_arg

from uopc.pytorch import operators
from uopc.pytorch.division import CONTROL_FLOW
from uopc.pytorch.options import Options
from uopc.pytorch.overlap import guarded
from uopc.pytorch.partition import partition
from uopc.pytorch.steps import NAMED, Steps
from uopc.pytorch.symbols import sources


def _compiled(module: GraphModule, _: Sequence[Any], *, options: Options) -> Callable[..., Any]:
    """An ATen graph as a function of the list of its inputs."""
    graph, context = module.graph, TracingContext.try_get()
    if context is not None and context.fw_metadata is not None:
        # No saved tensor is overwritten, so `retain_graph=True` need not be refused.
        context.fw_metadata.bw_donated_idxs = []
    placeholders, output = graph.find_nodes(op="placeholder"), graph.output_node()
    constants = {x: operator.attrgetter(x.target)(module) for x in graph.find_nodes(op="get_attr")}
    for node, constant in constants.items():
        node.meta.setdefault("val", constant)
        if isinstance(constant, GraphModule) and all(x.target in CONTROL_FLOW for x in node.users):
            constants[node] = functools.partial(_branch, _compiled(constant, (), options=options))
    found = [
        (slot, x) for slot, node in enumerate(placeholders) for x in sources(node.meta.get("val"))
    ]
    # Strides tell a symbol only if nothing else does, since a saved tensor's may have changed.
    found.sort(key=lambda pair: pair[1].method in (None, "size"))
    told = {source.symbol: (slot, source) for slot, source in found}
    nodes = [node for node in graph.nodes if node.op == "call_function"]
    steps, results = Steps(nodes, output.all_input_nodes, told, {}, options), output.args[0]

    def run(inputs: list[Any]) -> Any:
        symbols = {name: source.read(inputs[slot]) for name, (slot, source) in told.items()}
        values = dict(zip(placeholders, inputs, strict=True)) | constants
        inputs.clear()  # So that each can be freed after its last use.
        steps.run(values, symbols)
        return map_arg(results, values.__getitem__)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _branch(run: Callable[[list[Any]], Any], *operands: Any) -> Any:
    return run(list(operands))


def compile_graph(
    module: GraphModule,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The entry point `uopc` of the group `torch_dynamo_backends`."""
    if mode is not None:
        raise ValueError(f"uopc: there is no mode {mode!r}; modes belong to Inductor")
    chosen = Options.of(options or {})
    backend = aot_autograd(
        inference_compiler=functools.partial(_compiled, options=chosen),
        fw_compiler=functools.partial(_compiled, options=dataclasses.replace(chosen, freeze=False)),
        decompositions=operators.decompositions(),
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )
    return guarded(functools.partial(backend, module), examples)


compile_graph.reset = NAMED.clear  # type: ignore[attr-defined]  # `torch.compiler.reset` calls it.
