"""Seeded data, and the leaves of random graphs."""

import math
import random

import numpy as np
from allowed import narrowed

from uopc.ir import DTYPES, Ops, UOp, convert, dtypes
from uopc.ir.sizes import capacity, guess

KINDS = [dtype for dtype in DTYPES.values() if dtype is not dtypes.void]
INTEGERS = [dtype for dtype in KINDS if dtype.is_int]
FLOATS = [dtypes.f32] * 7 + [dtypes.f64, dtypes.f16, dtypes.bf16]
ON_BITS = [Ops.AND, Ops.OR, Ops.XOR]
SHORT = [1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8]
MEDIUM = [9, 11, 12, 13, 15, 16, 16, 17, 23, 24, 31, 32, 32, 33, 37, 48, 50]
LONG = [63, 64, 64, 65, 96, 97, 100, 127, 128, 130, 200, 256, 257, 513, 600, 1024, 1031, 4100]
SPECIAL = [math.nan, math.inf, -math.inf, -0.0, 1e-40, -1e30, 3e38, 65504.0, 2.0**31, -(2.0**63)]


def numpy_type(dtype):
    """As the interpreter holds it."""
    names = {dtypes.bool: "?", dtypes.bf16: "f4"}
    return np.dtype(names.get(dtype, f"{dtype.name[0]}{dtype.itemsize}"))


def data(seed, slot, dtype, size, style):
    """Sums of "small" numbers are exact, "real" ones use every bit, and "wild" ones hold limits.

    A style that is a number n gives indices below n.
    """
    rng = np.random.default_rng([seed, slot])
    if dtype is dtypes.bool:
        return rng.random(size) < 0.5
    if isinstance(style, int):
        return rng.integers(0, style, size).astype(numpy_type(dtype))
    values = rng.integers(-4 if dtype.min < 0 else 0, 6, size)
    if dtype.is_float:
        values = values.astype("d") if style == "small" else rng.standard_normal(size)
        if style == "wild":
            values = np.where(rng.random(size) < 0.05, rng.choice(SPECIAL, size), values * 9)
        return narrowed(values, dtype)
    kind = numpy_type(dtype)
    if style == "small":
        return values.astype(kind)
    limits = rng.choice(np.array([dtype.min, dtype.max, dtype.max // 2 + 1, 31, 64], kind), size)
    anything = rng.integers(dtype.min, dtype.max, size, kind, endpoint=True)
    return np.choose(rng.integers(0, 3, size), [values.astype(kind), anything, limits])


def size_of(x):
    """The number of elements, when each length has the value that is assumed."""
    return guess(math.prod(x.shape))


class Leaves(random.Random):
    """Shapes, operands, masks and indices. It keeps the data for each BUFFER and PARAM."""

    def __init__(self, seed):
        super().__init__(seed)
        self.data_seed = seed
        self.styles, self.arrays, self.scalars, self.leaves, self.values = [], [], [], [], []
        self.budget = self.choice([60, 500, 500, 4000, 4000, 30_000, 30_000, 150_000])
        self.style = self.choice(["small"] * 5 + ["real", "real", "wild"])
        self.dtype = self.choice(FLOATS if self.chance(0.75) else KINDS)
        self.empties = self.chance(0.05)

    def chance(self, probability):
        return self.random() < probability

    def length(self, most):
        if self.empties and self.chance(0.2):
            return 0
        options = self.choice([SHORT, MEDIUM, MEDIUM, LONG, LONG])
        options = [n for n in options if n <= most] or [self.randint(1, max(guess(most), 1))]
        return self.size(self.choice(options))

    def size(self, n):
        """The size for an axis of about `n` elements."""
        return n

    def up_to(self, n):
        """A size from 0 to `n`."""
        return self.randint(0, n)

    def lengths(self, rank, budget):
        shape = []
        for left in reversed(range(rank)):
            shape.append(self.length(budget // 3**left))
            budget //= max(guess(shape[-1]), 1)
        return self.sample(shape, rank)

    def axes(self, x, least=1):
        return self.sample(
            range(len(x.shape)), self.randint(min(least, len(x.shape)), len(x.shape))
        )

    def buffer(self, shape, dtype, style=None):
        slot, style = len(self.arrays), style or self.style
        self.styles.append(style)
        self.arrays.append(data(self.data_seed, slot, dtype, guess(math.prod(shape)), guess(style)))
        self.leaves.append(UOp.buffer(slot, dtype, math.prod(shape)).reshape(shape))
        return self.leaves[-1]

    def number(self, dtype):
        usual = [0, 1, -1, 2, 3, -2, 4, 7, 0.5, 0.1]
        rare = SPECIAL if dtype.is_float else [dtype.min, dtype.max, 8, 31, 32, 64, 2**31 - 9]
        return convert(self.choice(rare if self.chance(0.15) else usual), dtype)

    def scalar(self, value, dtype):
        self.scalars.append(value)
        return UOp.param(len(self.scalars) - 1, dtype)

    def position(self, shape, axis, dtype=dtypes.i32):
        ones = [n if at == axis else 1 for at, n in enumerate(shape)]
        return UOp.arange(shape[axis], dtype).reshape(ones).expand(shape)

    def array(self, shape, dtype):
        """New data, often laid out in another way than it is read."""
        kind, rank = self.random(), len(shape)
        if kind < 0.25:
            order = self.sample(range(rank), rank)
            stored = self.buffer([shape[order.index(axis)] for axis in range(rank)], dtype)
            return stored.permute(order)
        if kind < 0.33:
            starts = [self.randint(0, 2) for _ in shape]
            whole = self.buffer([a + n + self.randint(0, 1) for a, n in zip(starts, shape)], dtype)
            return whole.shrink([(start, start + n) for start, n in zip(starts, shape)])
        if kind < 0.38:
            return self.buffer(shape, self.choice(KINDS)).cast(dtype)
        x = self.buffer(shape, dtype)
        return x.flip(self.axes(x)) if kind < 0.44 else x

    def operand(self, shape, dtype):
        kind = self.random()
        if kind < 0.4 and (alike := [x for x in self.values if x.shape == tuple(shape)]):
            return self.choice(alike).cast(dtype)
        if kind < 0.5:
            return UOp.const(self.number(dtype), dtype).expand(shape)
        if kind < 0.56:
            return self.scalar(self.number(dtype), dtype).expand(shape)
        if kind < 0.62 and shape:
            index = self.choice([dtypes.i32, dtypes.i64, dtypes.u32])
            return self.position(shape, self.randrange(len(shape)), index).cast(dtype)
        if kind < 0.8:
            return self.array([n if self.chance(0.5) else 1 for n in shape], dtype).expand(shape)
        return self.array(shape, dtype)

    def condition(self, shape):
        if not shape or self.chance(0.25):
            return self.operand(shape, dtypes.bool)
        dtype, rank = self.choice([dtypes.i32, dtypes.i64]), len(shape)
        axis = rank - 1 if self.chance(0.6) else self.randrange(rank)
        left, limit = self.position(shape, axis, dtype), self.randint(-1, guess(shape[axis]) + 1)
        if self.chance(0.6):
            right = self.position(
                shape, self.choice([max(rank - 2, 0), self.randrange(rank)]), dtype
            )
            right = right * self.choice([1, 1, 1, 2, -1]) + self.choice([0, 0, 1, 1, -3, limit])
        else:
            right = self.scalar(limit, dtype) if self.chance(0.5) else UOp.const(limit, dtype)
        left = self.choice([left] * 6 + [left // 2, left % 5, left * 3])
        mask = self.choice([UOp.__lt__, UOp.__le__, UOp.__gt__, UOp.ne])(left, right.expand(shape))
        return mask.apply(self.choice(ON_BITS), self.condition(shape)) if self.chance(0.2) else mask

    def indices(self, shape, length):
        dtype = self.choice([x for x in INTEGERS if x.max >= capacity(length)] + [dtypes.i32] * 4)
        kind = self.random()
        if kind < 0.25:
            return self.operand(shape, dtype) % length
        if kind < 0.35:
            return self.scalar(guess(self.up_to(length - 1)), dtype).expand(shape)
        if kind < 0.42:
            return UOp.const(self.randrange(length), dtype).expand(shape)
        return self.buffer(shape, dtype, length)

    def floating(self, x):
        return x if x.dtype.is_float else x.cast(self.choice(FLOATS))
