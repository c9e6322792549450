"""Bring a hand-written loop program to the form that scheduling leaves a generated one in.

Its addresses become flat i64 indices, and its scalar PARAMs loads. A load that may be out of range
gets a gate, since it may be hoisted out of a loop that makes no pass.
"""

from __future__ import annotations

from uopc.ir import AxisType, Ops, UOp, UOpError, verify
from uopc.ir.algebra import simplify_exactly
from uopc.ir.calls import inline_calls
from uopc.ir.linear import Linear
from uopc.ir.scopes import memory_root, open_ranges
from uopc.lower.indices import INDEX, TRUE, ZERO, as_index, both, gate_of, gated, in_range, tidy


def scalars_as_buffers(program: UOp, first_slot: int) -> UOp:
    """The program with each PARAM read from a one-element BUFFER, `first_slot` slots on."""
    loads = {}
    for node in program.toposort(enter_calls=False):
        if node.op is Ops.VAR or (node.op is Ops.PARAM and node.shape):
            raise UOpError(f"lower: a loop program reads BUFFERs and scalar PARAMs, not {node!r}")
        if node.op is Ops.PARAM:
            loads[node] = UOp.buffer(first_slot + node.arg.slot, node.dtype, 1).index(0).load()
    return program.substitute(loads)


def normalize(program: UOp, *, on_gpu: bool = False) -> UOp:
    """The program, verified and with flat addresses."""
    verify(program, "ranged")
    nodes = simplify_exactly(inline_calls(program)).toposort()
    may_skip = any(node.op is Ops.RANGE and node.src[0].vmin < 1 for node in nodes)
    new: dict[UOp, UOp] = {}
    whole: dict[UOp, UOp] = {}
    for node in nodes:
        src = [new[source] for source in node.src]
        is_local = node.op is Ops.RANGE and node.arg.kind is AxisType.LOCAL
        if not on_gpu and (is_local or node.op is Ops.BARRIER):
            raise UOpError("lower: LOCAL ranges and BARRIER need a GPU; a CPU has THREAD ranges")
        if node.op is Ops.RANGE and node.dtype is not INDEX:
            new[node] = node.replace(src=(_index(src[0]).node(), *src[1:])).cast(node.dtype)
            continue
        if node.op in (Ops.END, Ops.REDUCE, Ops.STAGE, Ops.AFTER):
            src[1:] = [
                x.src[0] if old.op is Ops.RANGE and x.op is Ops.CAST else x
                for old, x in zip(node.src[1:], src[1:])
            ]
        if node.op in (Ops.LOAD, Ops.STORE):
            src[0] = _flat(src[0])
        new[node] = node.replace(src=src)
        if node.op is Ops.REDUCE and node.src[1:]:
            whole |= {} if any(map(_is_vector, src[1:])) else {node: new[node]}
            new[node] = _by_lane(new[node])
        elif node.op is Ops.STAGE and node.src[0] in whole and any(map(_is_vector, src[1:])):
            # This already gives each lane its accumulator, in a tile that should stay whole.
            new[node] = node.replace(src=(whole[node.src[0]], *src[1:]))
        elif node.op is Ops.CMPLT and not node.shape:
            new[node] = tidy(new[node])
        elif node.op is Ops.LOAD and may_skip and not src[0].shape:
            new[node] = gated(new[node], both(gate_of(new[node]), _in_memory(new[node])))
    return new[nodes[-1]]


def _is_vector(loop: UOp) -> bool:
    return loop.arg.kind is AxisType.VECTOR


def _by_lane(reduction: UOp) -> UOp:
    """A reduction with an accumulator for each lane of the VECTOR range in or around it."""
    value, *loops = reduction.src
    around = [*loops, *open_ranges(reduction)[reduction]]
    lane = next(filter(_is_vector, around), None)
    if lane is None or loops == [lane]:
        return reduction
    each = reduction.replace(src=(value, *[loop for loop in loops if loop is not lane]))
    each = UOp(Ops.STAGE, (each, lane)).index(lane)
    return reduction.replace(src=(each, lane)) if lane in loops else each


def _index(value: UOp) -> Linear:
    return as_index(value) or Linear.of(value.cast(INDEX))


def _flat(address: UOp) -> UOp:
    """An address as one index into flat memory, through any RESHAPE and partial INDEX."""
    if address.op is Ops.INDEX and address.src[1].shape and len(address.src[0].shape) == 1:
        return address  # a gather
    offset, node = ZERO, address
    effects: list[UOp] = []
    while node.src:
        if node.op is Ops.INDEX and not node.src[1].shape:
            stride = 1
            for axis, length in reversed(list(enumerate(node.src[0].shape))):
                if axis + 1 < len(node.src):
                    offset += _index(node.src[axis + 1]) * stride
                stride *= length
        elif node.op is Ops.AFTER:
            effects += node.src[1:]
        elif node.op is not Ops.RESHAPE:
            raise UOpError(
                f"lower: memory in a loop program may be reshaped, but not a {node.op.name}"
            )
        node = node.src[0]
    if address.shape:
        raise UOpError(f"lower: index memory down to one element, not to the shape {address.shape}")
    return node.after(*dict.fromkeys(effects)).index(offset.node())


def _in_memory(load: UOp) -> UOp:
    form = Linear.of(load.src[0].src[1])
    if not form.fits() or gate_of(load).shape:
        return TRUE
    room = memory_root(load).shape[0] - (load.shape[0] - 1 if load.shape else 0)
    return in_range(form, room)
