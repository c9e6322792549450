"""Runs kernels that are written as CUDA text, on the simulator and on a GPU if there is one."""

import functools
import hashlib
import os

from uopc.ir import dtypes
from uopc.ir.abi import Argument, DeviceOptions, Kernel, Layout, Output, Program, Region
from uopc.lower.gpu.intrinsics import CUDAIntrinsics
from uopc.runtime.cuda import CUDADevice, CUDASimulator

TYPES = {
    "float32": dtypes.f32,
    "float64": dtypes.f64,
    "uint16": dtypes.u16,
    "int32": dtypes.i32,
    "uint32": dtypes.u32,
    "int64": dtypes.i64,
    "uint64": dtypes.u64,
}
# Where a GPU was asked for, a missing one is a failure.
DEVICE = "cuda" if os.environ.get("UOPC_DEVICE") == "cuda" else "cuda-sim"


@functools.cache
def device(name=DEVICE, compiler=None):
    options = DeviceOptions(cache=os.environ.get("UOPC_CACHE"), compiler=compiler)
    return {"cuda": CUDADevice, "cuda-sim": CUDASimulator}[name](options)


class Text(CUDAIntrinsics):
    """The primitives of generated kernels, for use in one that is written by hand."""

    def __init__(self, on=None):
        self.device = on or device()
        super().__init__(self.device.target)

    def run(self, body, *arrays, blocks=1, threads=32, shared=0):
        """The body sees the arrays as a, b and c, the thread as t, and shared memory as s."""
        layouts = [Layout(TYPES[array.dtype.name], array.size) for array in arrays]
        parameters = ", ".join(f"{self.type(x.dtype)} *{name}" for x, name in zip(layouts, "abc"))
        text = (
            f"({parameters}) {{\n  extern __shared__ __align__(16) char shared[];\n"
            f"  {self.type(layouts[0].dtype)} *s = ({layouts[0].dtype} *)shared;\n"
            f"  int t = threadIdx.x;\n  {body}\n}}\n"
        )
        symbol = f"k_{hashlib.sha256(text.encode()).hexdigest()[:12]}"
        kernel = Kernel(
            name="k",
            symbol=symbol,
            src=f'extern "C" __global__ void __launch_bounds__({threads})\n{symbol}{text}',
            declarations=tuple(self.declarations),
            arguments=tuple(Argument(Region.INPUT, slot) for slot in range(len(arrays))),
            chunks=blocks,
            block_threads=threads,
            shared_bytes=shared,
        )
        program = Program(
            target=self.target,
            kernels=(kernel,),
            inputs=tuple(layouts),
            scalars=(),
            outputs=tuple(Output(layout, slot) for slot, layout in enumerate(layouts)),
            arena_bytes=0,
        )
        self.device.run(program, *arrays)
        return arrays[0]
