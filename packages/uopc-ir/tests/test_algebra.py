import math

import numpy as np
import pytest

from uopc.ir import (
    Ops,
    PatternMatcher,
    UOp,
    UPat,
    dtypes,
    range_,
    simplify,
    sink,
    verify,
    vmax,
    vmin,
)
from uopc.ir.interpreter import interpret

const, variable = UOp.const, UOp.variable
i, j, n = variable("i", 0, 3), variable("j", 0, 7), variable("n", 1, 100)
x, signed = variable("x", 0, 239), variable("signed", -50, 50)
p, f, b = UOp.param(0, dtypes.i32), UOp.param(1, dtypes.f32), UOp.param(2, dtypes.bool)
table = UOp.param(3, dtypes.i32, (2, 3))
counter = range_(n, 0)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((i * 8 + j) // 8, i),
        ((i * 8 + j) % 8, j),
        ((i * 8 + j) // 16, i // 2),
        ((i * 8 + j) % 16, i % 2 * 8 + j),
        ((31 - (i * 8 + j)) // 8, i * -1 + 3),
        (j * 9 % 8, j),
        (x // 24 * 24 + x // 6 % 4 * 6 + x % 6, x),
        (x % 24 // 6 * 6 + x % 6, x % 24),
        (signed // 4 * 4 + signed % 4, signed),
        (p // 2 // 3, p // 6),
        (p % 8 % 4, p % 4),
        (j + i - j, i),
        (p * 3 - p - p, p),
        (i * 8 + j < 16, i < 2),
        (i * 8 + j < 32, const(True)),
        (x // 4 < 3, x < 12),
        (j + i < j + 4, const(True)),
        (i.maximum(j + 3), j + 3),
        ((i * n + j) // n, j // n + i),
        ((i * n + counter) // n, i),
        ((i * n + counter) % n, counter),
        (p % n % n, p % n),
        (f * 1, f),
        (f + -0.0, f),
        (f / 4, f * 0.25),
        (f * -1 * -1, f),
        (f.cast(dtypes.f64).cast(dtypes.f32), f),
        (p.bitcast(dtypes.f32).bitcast(dtypes.i32), p),
        (b & ~b, const(False)),
        ((~b).where(False, True), b),
        (b.where(b.where(p, i), j), b.where(p, j)),
        (p.check(i < 4, "never"), p),
        (table.permute((1, 0)).permute((1, 0)), table),
        (table.reshape((6,)).reshape((3, 2)), table.reshape((3, 2))),
        (table * 0, table.const_like(0)),
        (UOp(Ops.STACK, (p, i)).index(1), i),
        (UOp.arange(8).index(j), j),
    ],
    ids=lambda value: "",
)
def test_identities(before, after):
    assert simplify(before) is simplify(after)
    assert len(simplify(before).toposort()) == len(after.toposort())


@pytest.mark.parametrize(
    "graph",
    [
        p * 4 // 4,
        p + 1 < p,
        p * n // n,
        signed % 64,
        f + 0,
        f * 0,
        f - f,
        f.ne(f),
        f / 3,
        f + 1e8 - 1e8,
        f.cast(dtypes.f16).cast(dtypes.f32),
        p.cast(dtypes.f32).cast(dtypes.i32),
        const(-1).bitcast(dtypes.f32),
        const(1) // 0,
        n // signed * 0,
        table.index(j, j) * 0,
        const(True).where(i, p.check(b, "may fail")),
    ],
    ids=lambda value: "",
)
def test_what_overflow_rounding_or_failure_forbids(graph):
    assert simplify(graph) is graph


@pytest.mark.parametrize(
    ("graph", "value"),
    [
        (const(2**31 - 1) + 1, -(2**31)),
        (const(-(2**31)) // -1, -(2**31)),
        (const(-7) // 2, -4),
        (const(7) % -2, -1),
        (const(200, dtypes.u8) * 2, 144),
        (const(1) << 32, 0),
        (const(1.5) + 1e8 - 1e8, 0.0),
        (const(65504, dtypes.f16) + 16, math.inf),
        (const(-0.0).apply(Ops.RECIP), -math.inf),
        (const(-0.0).maximum(0.0), -0.0),
        (const(1.0).maximum(math.nan), math.nan),
        (const(3e9).cast(dtypes.i32), 2**31 - 1),
        (const(math.nan).cast(dtypes.i32), 0),
        (const(-1.0).apply(Ops.LOG2), math.nan),
        (const(3.0).apply(Ops.EXP2), 8.0),
    ],
    ids=lambda value: "",
)
def test_folding_follows_the_machine(graph, value):
    assert simplify(graph) is const(value, graph.dtype)


def test_exact_simplification_leaves_transcendentals_to_the_compiler():
    assert simplify((const(1.0) + 1).apply(Ops.EXP), exact=True) is const(2.0).apply(Ops.EXP)


def test_bounds():
    def bounds(node):
        return vmin(node), vmax(node)

    assert bounds(i * 8 + j) == (0, 31)
    assert bounds(signed // -8) == (-7, 6)
    assert bounds(p % n) == (0, 99)
    assert bounds(counter) == (0, 99)
    assert bounds(p + 1) == (dtypes.i32.min, dtypes.i32.max)
    assert bounds(f) == (-math.inf, math.inf)


def test_a_variable_is_bound_by_substitution():
    assert simplify(((i * n + j) // 8).substitute({n: const(8)})) is i


def test_rules_of_the_caller_work_with_the_algebra_and_are_traced():
    def shift_to_product(x, c):
        return x * (1 << c.arg)

    names, rules = [], PatternMatcher([(UPat.var("x") << UPat.cvar("c"), shift_to_product)])
    assert simplify(((i << 3) + j) // 8, rules, trace=lambda name, *_: names.append(name)) is i
    assert names == ["shift_to_product", "divide_index"]


def test_an_update_stays_in_its_loop_when_its_index_folds():
    k, total = range_(8, 0), UOp.buffer(0, dtypes.i32, 1)
    place = total.index(k // 8)
    simple = simplify(place.store(place.load() + 1).end(k))
    assert Ops.FLOORDIV not in {node.op for node in simple.toposort()}
    verify(simple, "loops")
    interpret(simple, [result := np.int32([0])])
    assert result[0] == 8


def test_a_store_survives_when_the_load_after_it_is_not_needed():
    first, second = UOp.buffer(0, dtypes.i32, 1), UOp.buffer(1, dtypes.i32, 1)
    written = first.after(first.index(0).store(5)).index(0).load()
    buffers = [np.int32([1]), np.int32([1])]
    interpret(simplify(sink(second.index(0).store(written * 0))), buffers)
    assert buffers == [5, 0]
