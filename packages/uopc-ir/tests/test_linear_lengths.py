"""Index arithmetic whose strides and counts are run-time lengths keeps its value at all of them."""

import itertools
import os
import random

import pytest

from uopc.ir import Dim, Ops, UOp, dtypes, fold, range_, simplify
from uopc.ir.analysis.linear import Linear
from uopc.ir.sizes import resized

SEEDS = int(os.environ.get("UOPC_TEST_INDICES", "40"))


def value_of(root, lengths, counters):
    known = dict(counters)
    for node in root.toposort():
        if node.op in (Ops.CONST, Ops.DIM):
            known[node] = resized(node.arg, lengths)
        elif node.op is not Ops.RANGE:
            known[node] = fold(node.op, node.dtype, [known[x] for x in node.src], node.src[0].dtype)
    return known[root]


def cases(rng, sizes, loops):
    """Pairs of a plain expression and its form, and the divisors that have to be positive."""
    plain, divisors = UOp.const(0, dtypes.i64), []
    form = Linear.of(plain)
    for _ in range(4):
        for loop in rng.sample(loops, rng.randint(0, 2)):
            factor = rng.choice([1, 1, *sizes]) * rng.choice([1, 1, -1])
            plain, form = plain + loop * factor, form + Linear.of(loop) * factor
        start = rng.choice([0, 0, *sizes]) - rng.randint(0, 1)
        plain, form, n = plain + start, form + start, rng.choice(sizes)
        yield plain < n, form.below(n), list(divisors)
        divisors.append(n)
        plain, form = (plain // n, form // n) if rng.random() < 0.5 else (plain % n, form % n)
        yield plain, form, list(divisors)


@pytest.mark.parametrize("first", [0, 1])
def test_quotients_remainders_comparisons_and_bounds_are_right(first):
    for seed in range(first, SEEDS, 2):
        rng = random.Random(seed)
        n, m = (Dim(name, rng.choice([1, 2, 5, 64]), low=rng.randint(0, 1)) for name in "nm")
        sizes = [n, m, *rng.sample([n * m, n + 1, 2 * n, (m + 1) // 2, n + m, n - m, 2, 3, 4], 3)]
        counts = rng.choices(sizes, k=2)
        loops = [range_(UOp.const(count, dtypes.i64), at) for at, count in enumerate(counts)]
        for plain, form, divisors in cases(rng, sizes, loops):
            is_form = isinstance(form, Linear)
            others = [form.joined().node() if is_form else form, simplify(plain)]
            for _ in range(4):
                lengths = {x.name: rng.randint(x.low, min(x.capacity, 5)) for x in (n, m)}
                if min(resized((1, *divisors), lengths)) < 1:
                    continue
                ends = [range(resized(count, lengths)) for count in counts]
                for place in itertools.product(*[{*x[:2], *x[-1:]} for x in ends]):
                    counters = dict(zip(loops, place))
                    wanted = value_of(plain, lengths, counters)
                    assert [value_of(x, lengths, counters) for x in others] == [wanted] * 2, seed
                    assert not is_form or form.low <= wanted <= form.high, seed
