"""The stages of lowering, one at a time. They are the functions that `lower` is made of.

Each takes the result of the one before, or a bare graph of that form, which it checks first.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Final, Literal

from uopc.ir import Ops, UOp, UOpError, to_uir, verify
from uopc.ir.abi import Argument, Kernel, Region, Target
from uopc.ir.analysis import lengths_of, require_within_limits
from uopc.ir.sizes import assuming
from uopc.lower import forms
from uopc.lower.emit import linearize as ordering
from uopc.lower.fusion.cut import Buffer
from uopc.lower.fusion.extract import ShapedKernel
from uopc.lower.gpu.launch import BLOCK, THREAD
from uopc.lower.graph.calls import scalars_as_buffers
from uopc.lower.kernels import Draft, c_name, linearized, rendered, scheduled, with_loops
from uopc.lower.loops.handwritten import normalize
from uopc.lower.options import Options
from uopc.lower.passes import Passes
from uopc.lower.pipeline import divided

_Stage = Literal["kernelize", "rangeify", "schedule", "linearize"]
_ORDER: Final = ("kernelize", "rangeify", "schedule", "linearize", "render")
_UNOBSERVED: Final = Passes(None)
_NAME: Final = "kernel"  # of one that began as a bare loop program


@dataclass(frozen=True, repr=False)
class KernelGraph:
    """One kernel's `graph`, as the stage named `stage` left it. `str` gives it as `.uir` text.

    It also remembers what the graph does not say, such as the kernel's name and a GPU's grid.
    `arguments` tell what each BUFFER is in the graph that `kernelize` was given, by slot. The
    arena is not yet laid out, so its temporaries are told apart by their `index`.
    """

    graph: UOp
    stage: _Stage
    arguments: tuple[Argument, ...]
    _target: Target = field(compare=False)
    _made: ShapedKernel | Draft = field(compare=False)

    def with_graph(self, graph: UOp) -> KernelGraph:
        """The same kernel with an edited graph, which the next stage checks."""
        if not isinstance(graph, UOp):
            raise TypeError(f"with_graph: expected a UOp, got a {type(graph).__name__}")
        return replace(self, graph=graph)

    def statements(self) -> list[UOp]:
        """After `linearize`, the nodes in the order in which they run.

        A loop begins with its RANGE, and ends with its END.
        """
        if self.stage != "linearize":
            raise UOpError(f"statements: a kernel has no order until linearize, got {self!r}")
        order = ordering.linearize(self.graph, lambda node: node.src[node.op is Ops.CALL :])

        def listed(body: list[UOp]) -> Iterator[UOp]:
            for node in body:
                if node.op is Ops.END:
                    yield node.src[1]
                    yield from listed(order.bodies[node])
                yield node

        return list(listed(order.top))

    def __str__(self) -> str:
        return to_uir(self.graph)

    def __repr__(self) -> str:
        return f"<KernelGraph of {len(self.graph.toposort())} nodes, after {self.stage}>"


def kernelize(
    graph: UOp,
    target: Target,
    options: Options = Options(),
    *,
    donated: Collection[int] = frozenset(),
) -> list[KernelGraph]:
    """Simplify a graph that `lower` takes, and cut it into kernels, in the order in which they run.

    A kernel is a SINK of nests, each a SINK of shaped STOREs, or else a hand-written loop program.
    """
    with _stage("kernelize", graph, target, options):
        if isinstance(graph, KernelGraph) or _is_shaped_kernel(graph):
            raise UOpError("this is already a kernel, and not a graph of values")
        temporaries: dict[Buffer, int] = {}
        kernels = []
        for launch in divided(graph, target, options, donated, _UNOBSERVED).launches:
            arguments = []
            for buffer, offset in launch.places:
                index = buffer.index
                if buffer.region is Region.ARENA:
                    index = temporaries.setdefault(buffer, len(temporaries))
                nbytes = offset * buffer.layout.dtype.itemsize
                arguments.append(Argument(buffer.region, index, nbytes))
            made = launch.kernel
            kernels.append(KernelGraph(made.graph, "kernelize", tuple(arguments), target, made))
        return kernels


def rangeify(
    kernel: KernelGraph | UOp, target: Target, options: Options = Options()
) -> KernelGraph:
    """Give each axis of a kernel a loop, and turn its views into arithmetic on indices.

    A bare kernel is a STORE of a shaped value to a BUFFER, a SINK of them, or a SINK of such SINKs.
    """
    with _stage("rangeify", kernel, target, options) as graph:
        made = kernel._made if isinstance(kernel, KernelGraph) else None
        if isinstance(made, ShapedKernel) and (made.graph is graph or made.name is not None):
            made = made._replace(graph=graph)
        elif forms.has_loops(graph):
            raise UOpError("this graph already has loops; give it to schedule or to linearize")
        else:
            made = forms.shaped_kernel(graph)
        return _after("rangeify", kernel, target, with_loops(made, target, _UNOBSERVED))


def schedule(
    kernel: KernelGraph | UOp, target: Target, options: Options = Options()
) -> KernelGraph:
    """Fit a kernel's loops to the target: their order, tiles, vectors, threads and packing.

    A bare kernel is a nest of plain loops whose passes may run in any order, with a REDUCE for each
    sum. A hand-written kernel that comes from `kernelize` keeps its loops.
    """
    with _stage("schedule", kernel, target, options) as graph:
        draft = _draft(kernel, generated=True)
        if draft.is_generated and (draft.graph is not graph or draft.nests is None):
            nests = forms.plain_nests(graph)
            draft = draft._replace(nests=nests, plain=nests.program())
        elif draft.graph is not graph:
            draft = _handwritten(draft, graph, target)
        return _after("schedule", kernel, target, scheduled(draft, target, options, _UNOBSERVED))


def linearize(
    kernel: KernelGraph | UOp, target: Target, options: Options = Options()
) -> KernelGraph:
    """Turn scheduled loops into statements in order, each of which C or CUDA can say.

    Sums get accumulators, VECTOR loops become vectors, and functions such as `exp` are expanded. A
    bare kernel is any loop program, and is treated as `lower` treats a hand-written one.
    """
    with _stage("linearize", kernel, target, options) as graph:
        draft = _draft(kernel, generated=False)
        if isinstance(kernel, UOp) or (draft.graph is not graph and not draft.is_generated):
            draft = _handwritten(draft, graph, target)
        elif draft.graph is not graph:
            verify(graph, "ranged")
            draft = draft._replace(graph=graph)
        return _after("linearize", kernel, target, linearized(draft, target, options, _UNOBSERVED))


def render(kernel: KernelGraph | UOp, target: Target, options: Options = Options()) -> Kernel:
    """Write a linearized kernel as C or CUDA. Its `arguments` are its BUFFERs, as inputs by slot.

    An edit is written as it stands, with no checks of indices, and divides and shifts as C does.
    """
    with _stage("render", kernel, target, options) as graph:
        draft = _draft(kernel, generated=False)
        if isinstance(kernel, UOp) or draft.graph is not graph:
            forms.require_statements(graph, target)
        if isinstance(kernel, UOp) and target.kind == "gpu":
            if lengths_of(graph):
                raise UOpError("a bare graph with lengths does not say its grid; use with_graph")
            counts = {x.arg.name: x.arg.high + 1 for x in graph.toposort() if x.op is Ops.VAR}
            draft = draft._replace(blocks=counts.get(BLOCK, 1), threads=counts.get(THREAD, 1))
        lowered = rendered(draft._replace(graph=graph), target, _UNOBSERVED)
        arguments = tuple([Argument(Region.INPUT, slot) for slot in lowered.slots])
        return replace(lowered.kernel, arguments=arguments)


@contextlib.contextmanager
def _stage(name: str, given: object, target: Target, options: Options) -> Iterator[UOp]:
    """The graph that a stage was given. An error about it starts with the stage's name."""
    if not (isinstance(given, UOp | KernelGraph) and isinstance(target, Target)):
        kinds = f"{type(given).__name__} and {type(target).__name__}"
        each = "; take one kernel at a time" * isinstance(given, list)
        raise TypeError(f"{name}: takes a graph and a Target, got {kinds}{each}")
    if not isinstance(options, Options):
        raise TypeError(f"{name}: options must be an Options, got a {type(options).__name__}")
    graph = given if isinstance(given, UOp) else given.graph
    try:
        require_within_limits(graph)
        if name != "kernelize":
            _require_turn(name, given, graph, target)
        with assuming({}):  # As in `lower`, the result serves all lengths.
            yield graph
    except UOpError as error:
        problem = str(error).removeprefix("lower: ").removeprefix("verify: ")
        raise UOpError(f"{name}: {problem}") from None


def _require_turn(name: str, given: KernelGraph | UOp, graph: UOp, target: Target) -> None:
    if isinstance(given, KernelGraph):
        if (due := _ORDER[_ORDER.index(given.stage) + 1]) != name:
            raise UOpError(f"this kernel comes from {given.stage}, so its next stage is {due}")
        if given.stage in ("schedule", "linearize") and given._target.kind != target.kind:
            kinds = f"a {given._target.kind.upper()}, but the target is a {target.kind.upper()}"
            raise UOpError(f"this kernel was scheduled for {kinds}")
    if not _is_effect(graph):
        raise UOpError("this graph computes values and stores none; give it to kernelize")
    if name != "rangeify" and not forms.has_loops(graph):
        raise UOpError("this kernel has no loops yet; give it to rangeify")


def _is_effect(graph: UOp) -> bool:
    parts = graph.src if graph.op is Ops.SINK else (graph,)
    return bool(parts) and all(x.op in (Ops.STORE, Ops.END, Ops.SINK, Ops.BARRIER) for x in parts)


def _is_shaped_kernel(graph: UOp) -> bool:
    return _is_effect(graph) and not forms.has_loops(graph)


def _draft(kernel: KernelGraph | UOp, *, generated: bool) -> Draft:
    if isinstance(kernel, UOp):
        return Draft(kernel, kernel, c_name(_NAME), c_name(_NAME), generated)
    assert isinstance(kernel._made, Draft)
    return kernel._made


def _handwritten(draft: Draft, graph: UOp, target: Target) -> Draft:
    """A scalar PARAM becomes a BUFFER after all the others."""
    slots = [node.arg.slot for node in graph.toposort() if node.op is Ops.BUFFER]
    program = scalars_as_buffers(graph, 1 + max(slots, default=-1))
    program = normalize(program, on_gpu=target.kind == "gpu")
    return draft._replace(graph=program, plain=program)


def _after(stage: _Stage, given: KernelGraph | UOp, target: Target, draft: Draft) -> KernelGraph:
    arguments = given.arguments if isinstance(given, KernelGraph) else ()
    return KernelGraph(draft.graph, stage, arguments, target, draft)
