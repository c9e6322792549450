"""What `torch.compile` calls with each graph that it captures.

AOTAutograd turns that into graphs of ATen operations without side effects, one for each of the
forward and the backward pass. Only their last nodes write to inputs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from uopc.pytorch import operators
from uopc.pytorch.options import Options
from uopc.pytorch.steps import NAMED, Steps
from uopc.pytorch.symbols import sources


class Compiled:
    """An ATen graph as a function of the list of its inputs."""

    _boxed_call = True  # It empties that list, so that each input can be freed after its last use.

    def __init__(self, module: GraphModule, _: Sequence[Any], *, options: Options) -> None:
        graph = module.graph
        self._inputs = graph.find_nodes(op="placeholder")
        self._constants = {
            node: functools.reduce(getattr, node.target.split("."), module)
            for node in graph.find_nodes(op="get_attr")
        }
        for node, constant in self._constants.items():
            node.meta.setdefault("val", constant)
        told = {
            source.symbol: (slot, source)
            for slot, node in reversed(list(enumerate(self._inputs)))
            for source in sources(node.meta.get("val"))
        }
        self._sources = list(told.values())
        output: Node = graph.output_node()
        self._outputs = output.args[0]
        nodes = [node for node in graph.nodes if node.op == "call_function"]
        self._steps = Steps(nodes, output.all_input_nodes, told, {}, options)

    def __call__(self, inputs: list[Any]) -> Any:
        symbols = {source.symbol: source.read(inputs[slot]) for slot, source in self._sources}
        values = dict(zip(self._inputs, inputs, strict=True)) | self._constants
        inputs.clear()
        self._steps.run(values, symbols)
        return [values[x] if isinstance(x, Node) else map_arg(x, values.get) for x in self._outputs]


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
    compiler = functools.partial(Compiled, options=Options.of(options or {}))
    backend = aot_autograd(
        fw_compiler=compiler,
        decompositions=operators.decompositions(),
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )
    compiled: Callable[..., Any] = backend(module, examples)
    return compiled


compile_graph.reset = NAMED.clear  # type: ignore[attr-defined]  # `torch.compiler.reset` calls it.
