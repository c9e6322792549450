"""Building graphs over NumPy arrays, and running them both compiled and interpreted."""

import dataclasses
import functools

import numpy as np

from uopc.ir import Ops, UOp, dtypes, sink
from uopc.ir.interpreter import interpret
from uopc.lower import Options, lower

DTYPES = {
    "float32": dtypes.f32,
    "float64": dtypes.f64,
    "float16": dtypes.f16,
    "bool": dtypes.bool,
    "int8": dtypes.i8,
    "uint8": dtypes.u8,
    "int16": dtypes.i16,
    "int32": dtypes.i32,
    "uint32": dtypes.u32,
    "int64": dtypes.i64,
}
NUMPY = {dtype: np.dtype(name) for name, dtype in DTYPES.items()}


@functools.cache
def device():
    from uopc.runtime.cpu import CPUDevice  # A machine with a GPU may lack what this needs.

    return CPUDevice()


def target(bits=None, **changes):
    """The host, or a target with vectors of that many bits that any machine can run."""
    host = device().target
    if bits is not None:
        host = dataclasses.replace(
            host, isa="generic", vector_bytes=bits // 8, registers=16 if bits == 256 else 32
        )
    return dataclasses.replace(host, **changes)


class Inputs:
    """Makes BUFFERs, and remembers the array for each."""

    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)
        self.arrays = []

    def array(self, values):
        values = np.asarray(values)
        self.arrays.append(values.reshape(-1).copy())
        return UOp.buffer(len(self.arrays) - 1, DTYPES[values.dtype.name], values.size).reshape(
            values.shape
        )

    def normal(self, *shape):
        return self.array(self.random.standard_normal(shape).astype("f"))

    def run(self, *results, on=None, options=Options(), donated=()):
        program = lower(sink(*results), on or target(), options, donated=donated)
        outputs = device().run(program, *[array.copy() for array in self.arrays])
        return [
            np.frombuffer(output, NUMPY[result.dtype]).reshape(result.shape)
            for output, result in zip(outputs, results)
        ]

    def check(self, *results, **how):
        """The compiled results are the interpreter's, but for the order of sums."""
        expected = interpret(sink(*results), self.arrays)
        for got, wanted in zip(self.run(*results, **how), expected, strict=True):
            if got.dtype.kind == "f":
                scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
                np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5 * scale)
            else:
                np.testing.assert_array_equal(got, wanted)


def over(x, op, *axes, keep=False):
    """A reduction over any axes."""
    axes = [axis % len(x.shape) for axis in axes]
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    result = x.permute(kept + axes).reduce(op, len(axes))
    return (
        result.reshape([1 if i in axes else n for i, n in enumerate(x.shape)]) if keep else result
    )


def swapped(x):
    rank = len(x.shape)
    return x.permute([*range(rank - 2), rank - 1, rank - 2])


def matmul(a, b):
    (*batch, m, k), n = a.shape, b.shape[-1]
    rows = a.reshape((*batch, m, 1, k)).expand((*batch, m, n, k))
    columns = swapped(b).reshape((*b.shape[:-2], 1, n, k)).expand((*batch, m, n, k))
    return (rows * columns).reduce(Ops.ADD, 1)


def softmax(x):
    shifted = x - UOp(Ops.DETACH, (over(x, Ops.MAX, -1, keep=True),)).expand(x.shape)
    weights = shifted.apply(Ops.EXP)
    return weights / over(weights, Ops.ADD, -1, keep=True).expand(x.shape)


def layer_norm(x):
    n = x.shape[-1]
    centred = x - (over(x, Ops.ADD, -1, keep=True) / n).expand(x.shape)
    spread = (over(centred * centred, Ops.ADD, -1, keep=True) / n + 1e-5).apply(Ops.SQRT)
    return centred * (1 / spread).expand(x.shape)


def conv2d(x, w, padding=0, stride=1):
    x = x.pad([(0, 0), (0, 0), (padding, padding), (padding, padding)])
    windows = x.window(2, w.shape[2], stride).window(3, w.shape[3], stride)
    n, c, height, width, *taps = windows.shape
    shape = (n, w.shape[0], height, width, c, *taps)
    patches = windows.permute((0, 2, 3, 1, 4, 5)).reshape((n, 1, *shape[2:])).expand(shape)
    return (patches * w.reshape((w.shape[0], 1, 1, c, *taps)).expand(shape)).reduce(Ops.ADD, 3)


def attention(q, k, v, causal=True):
    scores = matmul(q, swapped(k)) * q.shape[-1] ** -0.5
    if causal:
        *_, rows, columns = scores.shape
        row = UOp.arange(rows).reshape((rows, 1)).expand(scores.shape)
        scores = (row < UOp.arange(columns).expand(scores.shape)).where(-np.inf, scores)
    return matmul(softmax(scores), v)
