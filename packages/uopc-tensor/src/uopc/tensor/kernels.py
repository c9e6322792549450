"""For those who work on kernels: `plan` shows the generated ones, and `custom_kernel` adds one."""

from __future__ import annotations

from uopc.ir import Number, Ops, UOp, dtypes
from uopc.tensor.context.modes import GRADIENTS
from uopc.tensor.devices.registry import device_name
from uopc.tensor.lazy.graph import Graph
from uopc.tensor.lazy.handle import local
from uopc.tensor.lazy.operations import apply
from uopc.tensor.lazy.values import LOCK
from uopc.tensor.lazy.weights import weight_slots
from uopc.tensor.ops.base import Scalar, operand_values
from uopc.tensor.plans.cache import plan_for
from uopc.tensor.plans.plan import Plan
from uopc.tensor.plans.runs import Slots
from uopc.tensor.tensor import Tensor, require_tensors


def plan(*tensors: Tensor) -> Plan:
    """Compile what computing these tensors takes, without running it."""
    require_tensors("plan", tensors)
    devices = {tensor.device for tensor in tensors} or {device_name(None)}
    if len(devices) > 1:
        raise ValueError(f"plan: the tensors are on {' and '.join(sorted(devices))}")
    values = dict.fromkeys([local(tensor)._value for tensor in tensors])
    graph = Graph()
    with LOCK:
        graph.add([value for value in values if value.data is None], stop_at_parameters=True)
    return plan_for(graph, devices.pop(), Slots(weights=weight_slots(graph, ())), specialised=True)


def custom_kernel(
    program: UOp, *arguments: Tensor | Number, result: int = 0, name: str = "kernel"
) -> Tensor:
    """Run a hand-written loop program on tensors, as part of the lazy graph.

    The program's BUFFER of slot i is a copy of tensor i, and its scalar PARAM of slot i is number
    i. The value is what the copy of argument `result` holds at the end. It has no derivative.
    """
    if not isinstance(program, UOp) or program.dtype is not dtypes.void:
        raise TypeError(f"custom_kernel: expected a loop program, such as a SINK, got {program!r}")
    if not 0 <= result < len(arguments) or not isinstance(first := arguments[result], Tensor):
        raise ValueError(f"custom_kernel: argument {result}, the result, must be a tensor")
    nodes = program.toposort(enter_calls=False)
    scalars = {node.arg.slot: node.dtype for node in nodes if node.op is Ops.PARAM}
    operands = [
        Scalar(given, scalars[slot]) if slot in scalars and not isinstance(given, Tensor) else given
        for slot, given in enumerate(arguments)
    ]
    static = {"program": program, "result": result, "name": name}
    values = operand_values(operands, first.device)
    return Tensor._of(apply(_call, values, static, tracked=GRADIENTS.get()))


def _call(*arguments: UOp, program: UOp, result: int, name: str) -> UOp:
    return program.call(*arguments, name=name, result=result)
