"""Compiles random convolutions and their gradients with `precision="fast"`, and checks the error.

python random_convolutions.py 0 100       seeds 0 to 99
"""

import math
import random
import sys
from unittest import mock

import numpy as np
from lowering import Inputs, device, target

from uopc.ir import Dim, Ops, UOp, dtypes, gradient, sink
from uopc.ir.interpreter import interpret
from uopc.lower import Options, lower

TOLERANCE = 1e-4  # of the largest result, as the manual promises


def convolution(rng, batch, first):
    """A graph and its filters, with the axes of each operand and of the term in any order."""
    rank, slots = rng.choice([1, 2, 2, 2, 3]), iter(range(2))
    sizes = {"batch": batch, "group": rng.choice([1, 1, 2])}
    sizes |= {"in": rng.choice([1, 3, 8, 13]), "out": rng.choice([1, 4, 9])}
    places, taps = [f"place{k}" for k in range(rank)], [f"tap{k}" for k in range(rank)]
    sizes |= {name: rng.randint(6, 20 - 4 * rank) for name in places} | {"place0": first}
    sizes |= {name: rng.choice([1, 2, 3, 3, 3, 3, 4, 5, 6]) for name in taps}

    def array(names):
        rng.shuffle(names)
        shape = [sizes[name] for name in names]
        return UOp.buffer(next(slots), dtypes.f32, math.prod(shape)).reshape(shape), names

    x, seen = array(["batch", "group", "in", *places])
    filters, used = array(["group", "in", "out", *taps])
    x = x.pad([(rng.randint(0, 2), rng.randint(0, 2)) if at in places else (0, 0) for at in seen])
    for place, tap in zip(places, taps):
        x = x.window(seen.index(place), sizes[tap], rng.choice([1] * 9 + [2]))
        seen.append(tap)
    sizes |= zip(seen, x.shape)
    kept, summed = ["batch", "group", "out", *places], ["in", *taps]
    order = rng.sample(kept, len(kept)) + rng.sample(summed, len(summed))

    def aligned(value, names):
        value = value.permute([names.index(name) for name in order if name in names])
        value = value.reshape([sizes[name] if name in names else 1 for name in order])
        return value.expand([sizes[name] for name in order])

    a, b = rng.sample([aligned(x, seen), aligned(filters, used)], 2)
    return (a * b).reduce(Ops.ADD, len(summed)), filters


def check(seed):
    """Raise if the results are wrong. Return whether Winograd's rewrite applied."""
    rng = random.Random(seed)
    batch = rng.choice([1, 2, 3, Dim("n", 64, hint=4, low=1)])
    first = rng.choice([7, 12, Dim("m", 64, hint=12, low=6)])
    y, filters = convolution(rng, batch, first)
    cotangent = UOp.buffer(2, dtypes.f32, math.prod(y.shape)).reshape(y.shape)
    graph = sink(y.maximum(0) if rng.random() < 0.3 else y, *gradient(y, [filters], cotangent))
    machine = target(rng.choice([None, None, 128, 512]), threads=rng.choice([1, 2, 3]))
    seen = {}
    with mock.patch("uopc.lower.graph.winograd._MIN_GAIN", 0):  # These are too small to gain.
        how = {"observe": lambda name, result, _: seen.setdefault(name, result)}
        program = lower(graph, machine, Options(precision="fast"), **how)
    for _ in range(3 if program.lengths else 1):
        lengths = {"n": rng.randint(1, 3), "m": rng.randint(6, 14)}
        fixed, inputs = graph.resized(lengths), Inputs(seed)
        buffers = {x.arg.slot: x.arg.size for x in fixed.toposort() if x.op is Ops.BUFFER}
        for slot in range(3):
            inputs.normal(buffers[slot])
        values = {x.name: lengths[x.name] for x in program.lengths}
        outputs = device().run(program.at(values), *inputs.arrays, *values.values())
        for raw, wanted in zip(outputs, interpret(fixed, inputs.arrays), strict=True):
            got = np.frombuffer(raw, "f").reshape(wanted.shape)
            assert np.abs(got - wanted).max() <= TOLERANCE * np.abs(wanted).max(), f"seed {seed}"
    return seen["winograd"] is not seen["crop"]


if __name__ == "__main__":
    seeds = range(int(sys.argv[1]), int(sys.argv[2]))
    print(f"all {len(seeds)} are right, and {sum(map(check, seeds))} were rewritten")
