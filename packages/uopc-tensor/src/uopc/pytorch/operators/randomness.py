"""Random operators. They follow the run's seed, but draw other numbers from it than PyTorch."""

from __future__ import annotations

from typing import Any

from uopc.ir import UOp, dtypes
from uopc.ir.sizes import Size
from uopc.pytorch.operators.registry import Call, Operand, cast, filled, operator
from uopc.tensor.ops import randomness
from uopc.tensor.ops.sorting import first_in_order
from uopc.tensor.random import sampling


@operator("rand", "rand_like")
def rand(call: Call, _: Any = None) -> UOp:
    return sampling.uniform(call.key(), call.shape, call.dtype)


@operator("uniform")
def uniform(call: Call, _: UOp, low: Operand, high: Operand) -> UOp:
    limits = cast(low, call.wide), cast(high, call.wide)
    return randomness.uniform(call.key(), *limits, call.shape, call.dtype)


@operator("randn", "randn_like")
def randn(call: Call, _: Any = None) -> UOp:
    return sampling.normal(call.key(), call.shape, call.wide)


@operator("normal")
def normal(call: Call, mean: Operand, deviation: Operand, _: Any = None) -> UOp:
    spread = call.operand(deviation)
    spread = spread.check(spread >= 0, "normal: a standard deviation is negative")
    return randn(call) * spread + call.operand(mean)


operator("normal_functional")(lambda call, _, mean, deviation: normal(call, mean, deviation))


def _integers(call: Call, *limits: Operand) -> UOp:
    low, high = (cast(x, dtypes.i64) for x in (0, *limits)[-2:])
    count = (high - low).check(low < high, "randint: the upper limit must be above the lower")
    drawn = sampling.integers(call.key(), call.shape, count)
    return (drawn + low.expand(call.shape)).cast(call.dtype)


operator("randint")(lambda call, *arguments: _integers(call, *arguments[:-1]))
operator("randint_like")(lambda call, _, *limits: _integers(call, *limits))


def _happens(call: Call, p: Operand) -> UOp:
    dtype = dtypes.f64 if call.dtype is dtypes.f64 else dtypes.f32
    chance = cast(p, dtype)
    chance = chance.check((chance >= 0) & (chance <= 1), "a probability lies outside [0, 1]")
    return sampling.uniform(call.key(), call.shape, dtype) < filled(chance, dtype, call.shape)


@operator("bernoulli")
def bernoulli(call: Call, x: UOp, p: Operand | None = None) -> UOp:
    return _happens(call, x if p is None else p).cast(call.dtype)


@operator("native_dropout")
def dropout(call: Call, x: UOp, p: Operand, trains: bool | None) -> list[UOp]:
    if trains is False or p == 0:
        return [x, filled(True, dtypes.bool, call.shape)]
    kept, rest = ~_happens(call, p), 1 - cast(p, dtypes.f64)
    scale = filled(rest.ne(0).where(1 / rest, 0), call.wide, call.shape)
    return [call.operand(x) * kept.where(scale, 0), kept]


@operator("randperm")
def randperm(call: Call, count: Size) -> UOp:
    keys = sampling.uniform(call.key(), (count,), dtypes.f64)
    return first_in_order(keys, count, descending=False).cast(call.dtype)


@operator("multinomial")
def multinomial(call: Call, weights: UOp, count: Size, replacement: bool) -> UOp:
    return randomness.multinomial(call.key(), weights, count, replacement)
