import functools
import math
import operator

import pytest

from uopc.ir import (
    DTYPES,
    Ops,
    PatternMatcher,
    RewriteError,
    UOp,
    UOpError,
    UPat,
    dtypes,
    graph_rewrite,
    simplify,
)

const, var = UOp.const, UPat.var
A, B, C = (UOp.param(slot, dtypes.i32) for slot in range(3))
F = UOp.param(3, dtypes.f32, (2,))


@pytest.mark.parametrize(
    ("pattern", "hit", "miss"),
    [
        (UPat((Ops.ADD, Ops.MUL)), A * B, A // B),
        (UPat(dtype=dtypes.f32), F, A),
        (UPat(Ops.CONST, arg=0), const(0), const(1)),
        (UPat(Ops.CONST, arg=0.0), const(0.0), const(-0.0)),
        (UPat(Ops.CONST, arg=math.nan), const(math.nan), const(0.0)),
        (UPat(Ops.RESHAPE, arg=(1, 2)), F.reshape((1, 2)), F.reshape((2, 1))),
        (UPat(src=()), A, A + B),
        (UPat(Ops.ADD, src=(var(), UPat.cvar())), A + 1, 1 + A),
        (UPat(Ops.ADD, src=[var(), UPat.cvar()]), 1 + A, A + B),
        (UPat.cvar(), const(2.0), F.const_like(2)),
        (UPat.cvar(broadcast=True), F.const_like(2), F.reshape((1, 2))),
        (var() * UPat.cvar(broadcast=True).named("c"), F * 2, F * F.expand((2,)).flip([0])),
        (UPat(src=(var(), UPat.cvar()), allow_any_len=True), (A < B).where(1, A), -F),
        (UPat(src=(var(), var()), allow_any_len=True).named("x"), A + B, A.cast(dtypes.u8)),
        (
            UPat(src=[UPat.cvar(), var()], allow_any_len=True),
            (A < B).where(1, A),
            (A < B).where(A, 1),
        ),
        (UPat(Ops.CALL, arg="f"), A.call(B, name="f"), A.call(B, name="g")),
        (UPat(Ops.OPAQUE, arg="f"), A.opaque("f"), A.opaque("g")),
        (var() ** 2, F**2, 2**F),
        (~var(), ~A, A ^ 1),
        (~var(), ~(A < B), A.ne(-1)),
        (var() <= 2, F <= 2, F >= 2),
        (var() <= var(), A <= B, ~(F < F * 2)),
        (var().minimum(2), const(2).minimum(A), A.maximum(2)),
        (abs(var()), abs(F), F.maximum(-F)),
        (var("x") + var("x"), A + A, A + B),
        (var() * 0.1, 0.1 * F, F * 0.2),
        (var() + 0, F + 0, F + -0.0),
        (var() - var(), A - B, A + B),
        (var() - 1, A - 1, A + 1),
        (1 - var(), 1 - F, F - 1),
        (-var(), -A.cast(dtypes.u8), A * 1),
        (~var(), ~(A < B), (A < B).ne(False)),
        (var() // 2, A // 2, 2 // A),
        (var() > 2, A > 2, A < 2),
        (var().where(1, var()), (A < B).where(1, A), (A < B).where(A, 1)),
        (var().cast(dtypes.f32), A.cast(dtypes.f32), A.cast(dtypes.f64)),
    ],
    ids=lambda value: "",
)
def test_what_a_pattern_matches(pattern, hit, miss):
    assert pattern.match(hit)
    assert not pattern.match(miss)


@pytest.mark.parametrize("dtype", [x for x in DTYPES.values() if x is not dtypes.void], ids=str)
def test_an_operator_matches_what_it_builds_in_every_dtype(dtype):
    a, b = (UOp.param(slot, dtype, (3,)) for slot in range(2))
    builds = [operator.le, operator.ge, lambda a, b: a.eq(b), lambda a, b: a.minimum(b)]
    builds += [] if dtype.is_float else [lambda a, b: ~a & b]
    builds += [lambda a, b: abs(a) < b] if dtype.min < 0 else []
    for build in builds:
        assert {"a": a, "b": b} in build(var("a"), var("b")).match(build(a, b))
    assert (var("a") <= var("b")).match(a <= b) == [{"a": a, "b": b}]


def test_a_list_of_sources_matches_in_every_order():
    ways = UPat(Ops.STACK, src=[var("a"), var("b"), var("c")]).match(UOp(Ops.STACK, (A, B, C)))
    assert len(ways) == 6
    assert (var("x") * var("y") + var("x")).match(B + A * B) == [{"x": B, "y": A}]


def test_a_rule_that_declines_is_offered_the_next_way_and_then_the_next_rule():
    only_b = PatternMatcher([(var("x") + var("y"), lambda x, y: y if x is B else None)])
    fallback = PatternMatcher([(var() + var(), lambda: C)])
    assert (only_b + fallback).rewrite(A + B) is A
    assert (only_b + fallback).rewrite(A + A) is C
    assert (fallback + only_b).rewrite(A + B) is C
    assert only_b.rewrite(A + A) is None


def test_any_string_is_a_name():
    for name in ("class", "n0", "function", "__debug__", "a b", "x=1", "\ufb01", ""):
        assert var(name).match(A) == [{name: A}]


def drop_zero(x):
    return x


def distribute(a, b, c):
    return a * c + b * c


RULES = PatternMatcher(
    [(var("x") + 0, drop_zero), ((var("a") + var("b")) * UPat.cvar("c"), distribute)]
)


def test_rewriting_goes_bottom_up_and_into_what_rules_return():
    assert graph_rewrite((A + B + 0 + C) * 2, RULES) is A * 2 + B * 2 + C * 2


def test_a_trace_names_each_step_and_shared_nodes_are_rewritten_once():
    steps, shared = [], (A + 0 + B) * 2
    graph_rewrite(shared // shared, RULES, trace=lambda *step: steps.append(step))
    assert steps == [("drop_zero", A + 0, A), ("distribute", (A + B) * 2, A * 2 + B * 2)]


def test_lambdas_and_partials_have_names():
    names = []
    rules = [(var("x") * 1, lambda x: x), (var("x") + 0, functools.partial(drop_zero))]
    graph_rewrite(A * 1 + 0, PatternMatcher(rules), trace=lambda name, *_: names.append(name))
    assert [name.partition(":")[0] for name in names] == [
        "lambda at test_rewriting.py",
        "drop_zero",
    ]


def test_bodies_are_rewritten_unless_asked_otherwise():
    call = (A + 0).call(A + 0)
    assert graph_rewrite(call, RULES) is A.call(A)
    assert graph_rewrite(call, RULES, enter_calls=False) is (A + 0).call(A)


def test_simplify_can_leave_bodies_alone():
    assert simplify((A * 1).call(A * 1), enter_calls=False) is (A * 1).call(A)


def test_the_context_goes_to_the_rules_that_ask_for_it():
    def look_up(ctx, x):
        return ctx.get(x)

    rules = RULES + PatternMatcher([(UPat(Ops.PARAM, name="x"), look_up)])
    assert graph_rewrite(A + B, rules, ctx={B: const(0)}) is A
    assert graph_rewrite(A + B, rules, ctx={A: const(0)}) is B
    assert graph_rewrite(A + B, rules, ctx={}) is A + B
    assert simplify(A * B, rules, ctx={B: const(1)}) is A
    assert rules.rewrite(A, ctx={A: C}) is C


def test_ctx_can_still_be_a_name_in_a_pattern_or_have_a_default():
    assert graph_rewrite(A + 0, PatternMatcher([(var("ctx") + 0, lambda ctx: ctx)]), ctx=B) is A
    rules = PatternMatcher([(var() + 0, lambda ctx=B: ctx)])
    assert graph_rewrite(A + 0, rules) is B
    assert graph_rewrite(A + 0, rules, ctx=C) is C


def widen(x):
    return UOp.param(x.arg.slot, dtypes.i64) if x.dtype is dtypes.i32 else None


def test_a_rule_that_breaks_a_consumer_with_a_new_type_is_named():
    def total(x):
        return x.reduce(Ops.ADD, 1)

    rules = RULES + PatternMatcher([(UPat(Ops.PARAM, name="x"), widen), (var("x") * 3, total)])
    with pytest.raises(UOpError, match=r"rule widen replaced a PARAM of i32\[\] with i64\[\].*mul"):
        graph_rewrite((A + B) * 5, rules)
    with pytest.raises(UOpError, match=r"rule total replaced a MUL of f32\[2\] with f32\[\], but"):
        graph_rewrite((F * 3).apply(Ops.EXP) + F, rules)
    for root in (F * 3, (F * 3).apply(Ops.EXP)):  # Here no consumer would object.
        with pytest.raises(UOpError, match="rule total replaced"):
            graph_rewrite(root, PatternMatcher([(var("x") * 3, total)]))


def test_rules_may_change_the_types_of_a_whole_graph():
    wide = graph_rewrite(A * B + A, PatternMatcher([(UPat(Ops.PARAM, name="x"), widen)]))
    assert wide is widen(A) * widen(B) + widen(A)


def test_rules_that_undo_each_other_are_named():
    def factor(a, b, c):
        return (a + b) * c

    both = RULES + PatternMatcher([(var("a") * var("c") + var("b") * var("c"), factor)])
    with pytest.raises(RewriteError, match="the rules distribute, factor: they keep coming back"):
        graph_rewrite((A + 0 + B) * 2, both)


def test_a_rule_that_never_stops_is_named():
    def count_on(c):
        return const(c.arg + 1)

    def wrap(x):
        return x + 0

    with pytest.raises(RewriteError, match="the rules count_on: they nest over"):
        graph_rewrite(const(0), PatternMatcher([(UPat.cvar("c"), count_on)]))
    with pytest.raises(RewriteError, match="max_depth=10 "):
        graph_rewrite(const(0), PatternMatcher([(UPat.cvar("c"), count_on)]), max_depth=10)
    with pytest.raises(RewriteError, match="the rules wrap"):
        graph_rewrite(A, PatternMatcher([(UPat(Ops.PARAM, name="x"), wrap)]))


def test_a_rule_may_push_through_a_graph_of_any_depth():
    total, expected = A, A * 2
    for _ in range(8000):
        total, expected = total + B, expected + B * 2
    assert graph_rewrite(total * 2, RULES) is expected


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: UPat("ADD"), "expected one Ops or several"),
        (lambda: UPat(Ops.ADD, src=(A, B)), "src must be a tuple or a list of UPats"),
        (lambda: var() + A, "an operand must be a UPat or a number"),
        (lambda: PatternMatcher([var()]), "a rule is a"),
        (lambda: graph_rewrite(RULES, A), "takes a UOp and a PatternMatcher"),
        (lambda: graph_rewrite(A, PatternMatcher([(var(), lambda: 0)])), "must return a UOp"),
    ],
)
def test_misuse_is_explained(misuse, message):
    with pytest.raises(TypeError, match=message):
        misuse()


def test_a_pattern_with_too_many_orders_is_refused():
    with pytest.raises(ValueError, match="may match in any order"):
        sum([var()] * 25).match(A + B)
