"""Render the program of one thread as a CUDA kernel, with the writer that C is rendered by."""

from __future__ import annotations

import math
from collections.abc import Sequence

from uopc.ir import AddrSpace, Ops, UOp, UOpError, dtypes, fold
from uopc.ir.abi import Target
from uopc.ir.analysis import memory_root
from uopc.ir.sizes import capacity
from uopc.lower.costs import ceil_div
from uopc.lower.emit.expressions import SUM, Code, lanes_of, literal, operands
from uopc.lower.emit.writer import Lowered, Writer
from uopc.lower.gpu.intrinsics import CUDAIntrinsics
from uopc.lower.gpu.launch import Launch
from uopc.lower.gpu.limits import ACCESS_BYTES
from uopc.lower.loops.gates import TRUE, gate_of
from uopc.lower.loops.indices import INDEX


def render_cuda(launch: Launch, target: Target, name: str, heading: str) -> Lowered:
    """The kernel `name`, which must be a C identifier."""
    writer = _CUDAWriter(launch.program, target)
    buffers = writer.buffers()
    parameters = list(buffers.values())
    for length in writer.lengths:
        parameters.append(f"const {writer.c.type(INDEX)} *length_{length}")
        writer.line(f"{writer.c.type(INDEX)} {length} = *length_{length};")
    taken = dict.fromkeys(AddrSpace, 0)
    for number, memory in enumerate(x for x in writer.order.top if x.op is Ops.ALLOC):
        kind, space = writer.c.type(memory.dtype), memory.arg.space
        size = max(capacity(memory.shape[0]), 1)
        writer.codes[memory] = Code(array := f"{space.name.lower()}{number}")
        if space is AddrSpace.SHARED:
            writer.line(f"{kind} *{array} = ({kind} *)(shared + {taken[space]});")
        else:
            writer.line(f"__align__({ACCESS_BYTES}) {kind} {array}[{size}];")
        taken[space] += ceil_div(size * memory.dtype.itemsize, ACCESS_BYTES) * ACCESS_BYTES
    if (shared := taken[AddrSpace.SHARED]) > target.shared_bytes:
        raise UOpError(
            f"lower: {name} needs {shared:,} bytes of shared memory, "
            f"but a block has {target.shared_bytes:,}"
        )
    if shared:
        writer.lines.insert(0, f"  extern __shared__ __align__({ACCESS_BYTES}) char shared[];")
    writer.body(writer.order.top)
    start = f'extern "C" __global__ void __launch_bounds__({launch.threads})\n'
    source = writer.source(name, heading, start, ", ".join(parameters), buffers)
    return source.changed(
        chunks=launch.blocks,
        scratch_bytes=taken[AddrSpace.LOCAL],
        block_threads=launch.threads,
        shared_bytes=shared,
    )


class _CUDAWriter(Writer):
    c: CUDAIntrinsics
    intrinsics = CUDAIntrinsics
    unroll = "#pragma unroll"

    def sources(self, node: UOp) -> Sequence[UOp]:
        if node.op is Ops.LDMATRIX:
            node = node.src[0]
        if node.op not in (Ops.LOAD, Ops.STORE):
            return super().sources(node)
        address, rest = node.src[0], list(node.src[1:])
        if address.op is not Ops.INDEX or address.shape or gate_of(node).shape:
            raise UOpError(f"lower: on a GPU, a {node.op.name} has one index and a scalar gate")
        if node.op is Ops.STORE and rest[0].op is Ops.ATOMIC_ADD:
            rest[0] = rest[0].src[0]
        return [*address.src, *rest]

    def code(self, node: UOp) -> Code:
        if node.op is Ops.BARRIER:
            return Code("__syncthreads();")
        if node.op is Ops.VAR:
            return Code(f"({self.c.type(node.dtype)}){node.arg.name}")
        if node.op is Ops.CONST and node.dtype.is_float and not math.isfinite(node.arg):
            bits = dtypes.u32 if node.dtype is dtypes.f32 else dtypes.u64
            value = literal(fold(Ops.BITCAST, bits, [node.arg], node.dtype), bits)
            return Code(f"{self.c.bitcast(bits, node.dtype)}({value.text})")
        if node.op in (Ops.LOAD, Ops.STORE):
            return self.access(node)
        if node.op is Ops.LDMATRIX:
            function = self.c.ldmatrix(transposed=node.arg == "transposed")
            return self.named(node, Code(f"{function}(&{self.element(node.src[0])})"))
        if node.op in (Ops.SHUFFLE, Ops.MMA):  # The whole warp takes part, so under no condition.
            given = ", ".join(self.codes[source].text for source in node.src)
            if node.op is Ops.MMA:
                return self.named(node, Code(f"{self.c.mma(node.arg)}({given})"))
            return self.named(node, Code(f"__shfl_xor_sync(0xffffffff, {given})"))
        if any(x.shape for x in (node, *operands(node))):
            raise UOpError(f"lower: a GPU computes on scalars; use an UPCAST range for {node!r}")
        return super().code(node)

    def element(self, access: UOp) -> str:
        return f"{self.codes[memory_root(access)].text}[{self.codes[access.src[0].src[1]].text}]"

    def access(self, node: UOp) -> Code:
        rest, element = self.sources(node)[2:], self.element(node)
        dtype, gate = node.src[0].dtype, gate_of(node)
        condition = Code("1") if gate is TRUE else self.codes[gate]
        if node.op is Ops.LOAD:
            if node.shape:
                return Code(f"{self.c.load(dtype, lanes_of(node))}(&{element}, {condition.text})")
            zero = f"({self.c.type(dtype)})0"
            return Code(element if gate is TRUE else f"({condition.at(SUM)} ? {element} : {zero})")
        value, text = self.codes[rest[0]].text, f"{element} = {self.codes[rest[0]].text};"
        if node.src[1].op is Ops.ATOMIC_ADD:
            text = f"{self.c.atomic_add(dtype)}(&{element}, {value});"
        elif rest[0].shape:
            text = f"{self.c.store(dtype, lanes_of(rest[0]))}(&{element}, {value});"
        return Code(text if gate is TRUE else f"if ({condition.text}) {text}")
