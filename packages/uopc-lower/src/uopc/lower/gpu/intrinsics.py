"""The CUDA types and primitives that kernels are written in, each declared on first use.

They need no header, since NVRTC has none, and they keep to what C and C++ have in common, so that
the simulator builds the same text with a C compiler.
"""

from __future__ import annotations

from uopc.ir import DType, UOpError, dtypes
from uopc.lower.codegen.intrinsics import Intrinsics
from uopc.lower.gpu.limits import ACCESS_BYTES


class CUDAIntrinsics(Intrinsics):
    """A vector is a run of elements that is loaded or stored at once. It has no arithmetic."""

    inline = "static __device__ __forceinline__"
    outline = "static __device__"

    def type(self, dtype: DType, lanes: int = 0) -> str:
        if not lanes:
            return super().type(dtype)
        nbytes, name = lanes * dtype.itemsize, f"{dtype}x{lanes}"
        if nbytes not in (4, 8, ACCESS_BYTES) or dtype is dtypes.bool:
            raise UOpError(f"lower: a GPU moves vectors of 4, 8 or 16 bytes, not {lanes} × {dtype}")
        word = dtype if dtype.itemsize >= 4 else dtypes.u32
        fields = f"{self.type(word)} word[{nbytes // word.itemsize}];"
        self.declarations[f"typedef struct __align__({nbytes}) {{ {fields} }} {name};"] = None
        return name

    def library(self, function: str, dtype: DType, lanes: int, arity: int) -> str:
        return f"{function}{'f' if dtype is dtypes.f32 else ''}"

    def bitcast(self, old: DType, new: DType) -> str:
        a, b = self.type(old), self.type(new)
        return self.define(
            b, f"{a}_as_{b}", f"{a} x", f"{b} y;", "memcpy(&y, &x, sizeof y);", "return y;"
        )

    def load(self, dtype: DType, lanes: int) -> str:
        """`load(p, wanted)` is zeros if not wanted."""
        vector, element = self.type(dtype, lanes), self.type(dtype)
        read = f"x = *(const {vector} *)__builtin_assume_aligned(p, sizeof x);"
        body = (f"{vector} x = {{{{0}}}};", f"if (wanted) {read}", "return x;")
        return self.define(vector, f"load_{vector}", f"const {element} *p, int wanted", *body)

    def store(self, dtype: DType, lanes: int) -> str:
        vector, element = self.type(dtype, lanes), self.type(dtype)
        body = f"*({vector} *)__builtin_assume_aligned(p, sizeof x) = x;"
        return self.define("void", f"store_{vector}", f"{element} *p, {vector} x", body)

    def atomic_add(self, dtype: DType) -> str:
        kind, body = self.type(dtype), ["atomicAdd(p, x);"]
        if dtype is dtypes.i64:
            body = [f"atomicAdd(({self.type(dtypes.u64)} *)p, (u64)x);"]
        elif dtype is dtypes.f32:
            bits, value = self.bitcast(dtype, dtypes.u32), self.bitcast(dtypes.u32, dtype)
            body = [
                "// atomicAdd flushes denormals, which changes no sum with so large a term.",
                "if (x > 1e-30f || x < -1e-30f) { atomicAdd(p, x); return; }",
                "u32 seen = *(volatile u32 *)p, old, sum;",
                "do {",
                f"  old = seen, sum = {bits}({value}(old) + x);",
                "  if (sum != old) seen = atomicCAS((u32 *)p, old, sum);",
                "} while (seen != old);",
            ]
        return self.define("void", f"atomic_add_{kind}", f"{kind} *p, {kind} x", *body)

    def mma(self, name: str) -> str:
        """`mma_f16` or `mma_bf16`: c + a @ b, on the fragments that a warp's threads hold."""
        a, b, c = self.type(dtypes.u16, 8), self.type(dtypes.u16, 4), self.type(dtypes.f32, 4)
        half = name.rpartition("_")[2]
        totals = ", ".join(f'"+f"(c.word[{at}])' for at in range(4))
        factors = [
            f'"r"({x}.word[{at}])' for x, words in (("a", 4), ("b", 2)) for at in range(words)
        ]
        body = (
            f'asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.{half}.{half}.f32 "',
            '             "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"',
            f"             : {totals}",
            f"             : {', '.join(factors)});",
            "return c;",
        )
        return self.define(c, name, f"{a} a, {b} b, {c} c", *body)
