"""Sizes with run-time lengths, against the same arithmetic on plain ints."""

import itertools
import math
import operator
import pickle
import random

import pytest
from programs import seeded

from uopc.ir import Dim, UOpError
from uopc.ir.sizes import (
    UndecidedError,
    assuming,
    at_most,
    capacity,
    equal,
    exact_quotient,
    gcd,
    hint,
    lengths_in,
    lowest,
    resized,
    solve,
)

N, M, K = Dim("n", 12, hint=8), Dim("m", 9, hint=4, low=1), Dim("k", 6, hint=3, low=2)
LENGTHS = {"n": N, "m": M, "k": K}


def formula(rng, depth=3, names="nmk"):
    """Python source, which `value` computes on Dims or on ints."""
    if not depth or rng.random() < 0.15:
        return rng.choice([*names, *names, str(rng.randint(-3, 9))])
    sign = rng.choice(["+", "+", "-", "*", "*", "//", "//", "%"])
    divisor = rng.choice([1, 2, 2, 3, 4, 6, 8, -2, -3])
    right = divisor if sign in ("//", "%") else formula(rng, depth - 1, names)
    return f"({formula(rng, depth - 1, names)} {sign} {right})"


def value(text, lengths=LENGTHS):
    return eval(text, dict(lengths))


def point(rng):
    return {
        name: rng.choice([x.low, x.capacity, *[rng.randint(x.low, x.capacity)] * 3])
        for name, x in LENGTHS.items()
    }


@seeded(share=0.5)
def test_arithmetic_and_bounds_agree_with_ints(rng):
    size = value(text := formula(rng, 4))
    for lengths in (point(rng) for _ in range(5)):
        assert lowest(size) <= resized(size, lengths) == value(text, lengths) <= capacity(size), (
            text
        )
    if isinstance(size, Dim):
        assert size.hint == value(text, {name: x.hint for name, x in LENGTHS.items()})
        assert hint(size) == max(size.hint, 1)


@seeded(share=0.5)
def test_a_size_is_read_back_from_its_repr_and_its_pickle(rng):
    size = value(formula(rng, 4))
    for copy in (value(repr(size)), pickle.loads(pickle.dumps(size))):
        assert (copy, hash(copy)) == (size, hash(size))


@seeded(share=0.2)
def test_a_length_can_be_replaced_by_a_size(rng):
    text, lengths = formula(rng), point(rng)
    smaller = (N + M) // 2
    expected = value(text, lengths | {"n": resized(smaller, lengths)})
    assert resized(resized(value(text), {"n": smaller}), lengths) == expected, text


@seeded(share=0.3)
def test_products_divide_exactly_and_share_their_factor(rng):
    a, b, shared = (value(formula(rng, 2)) for _ in range(3))
    if shared != 0:
        assert exact_quotient(a * shared, shared) == a
        assert a * shared // shared == a
    common = gcd(a * shared, b * shared)
    if common != 0:
        assert exact_quotient(common, shared) is not None
        assert all(exact_quotient(x * shared, common) * common == x * shared for x in (a, b))
    if (quotient := exact_quotient(a, b)) is not None:
        assert quotient * b == a
    if at_most(a, b):
        assert resized(b - a, point(rng)) >= 0


def test_common_divisors_are_the_greatest_and_positive():
    assert gcd(6 * N * M, 4 * N * N) == 2 * N
    assert gcd(N * N - 1, 3 - 3 * N) == N - 1
    assert (gcd(N, M), gcd(N, 0), gcd(12, 18), gcd()) == (1, N, 6, 0)
    assert exact_quotient(N + 1, N) is exact_quotient(N, 0) is exact_quotient(3, N) is None


def test_long_sums_settle_for_a_common_term():
    rng, lengths = random.Random(0), [Dim(f"n{k}", 9) for k in range(8)]
    a, b = (sum(math.prod(rng.choices(lengths, k=k % 7)) for k in range(40)) for _ in "ab")
    assert gcd(6 * N * a, 4 * N * M * b) == 2 * N


QUESTIONS = [operator.lt, operator.le, operator.gt, operator.ge, equal]
QUESTIONS += [lambda a, b: bool(a), lambda a, b: int(a), lambda a, b: a < 2.5]
QUESTIONS += [lambda a, b: a // b if b else None, lambda a, b: a % b if b else None, min, max]


@seeded(share=0.4)
def test_an_answer_holds_wherever_its_conditions_do(rng):
    texts, ask, assumed = [formula(rng, 2), formula(rng, 2)], rng.choice(QUESTIONS), point(rng)
    with assuming(assumed) as conditions:
        answer = ask(*map(value, texts))
    assert all(condition.at(assumed) >= 0 for condition in conditions)
    nearby = [point(rng) | {name: assumed[name]} for name in assumed for _ in range(3)]
    for lengths in (assumed, *nearby):
        if all(condition.at(lengths) >= 0 for condition in conditions):
            assert resized(answer, lengths) == ask(*[value(x, lengths) for x in texts]), texts


def test_only_the_bounds_answer_outside_assuming():
    assert N < 13 and M and not equal(N, 13) and equal(N % 2 + N // 2 * 2, N) and math.inf > N
    assert not any(compare(N, math.nan) for compare in QUESTIONS[:4])
    for ask in (bool, int, lambda n: n < 5, lambda n: equal(n, M), lambda n: 7 // n):
        with pytest.raises(UndecidedError, match="not known yet"):
            ask(N)


def test_inequality_does_not_pin_a_length():
    with assuming({"n": 5}) as conditions:
        assert not equal(N, 3)
    assert [n for n in range(13) if not all(x.at({"n": n}) >= 0 for x in conditions)] == [3]


@pytest.mark.parametrize(
    "arguments",
    [{"name": "a b"}, {"capacity": 1.5}, {"hint": 10}, {"low": -1}, {"low": 5, "hint": 4}],
)
def test_a_malformed_length_is_refused(arguments):
    with pytest.raises(UOpError, match="Dim: "):
        Dim(**{"name": "n", "capacity": 9} | arguments)


def test_lengths_are_listed_once_from_nested_tuples():
    assert lengths_in((3, (N // 2, "text"), M * N)) == [N, M]


@seeded(share=0.2)
def test_solving_finds_a_length_if_just_one_value_fits(rng):
    size, wanted = value(text := formula(rng, names="n")), rng.randint(-1, 12)
    fitting = [n for n in range(13) if value(text, {"n": n}) == wanted]
    if not fitting:
        with pytest.raises(UOpError, match=f"the size is {wanted}, but must be"):
            solve({"the size": (size, wanted)}, {})
    else:
        expected = {"n": fitting[0]} if len(fitting) == 1 else {}
        assert solve({"the size": (size, wanted)}, {}) == expected, text


def test_solving_takes_equations_in_any_order_and_lengths_of_any_capacity():
    huge = Dim("huge", 2**63 - 1)
    equations = {"a": (huge * huge * M, 3 * 10**30), "b": (M * K, 12), "c": (K + 1, 5)}
    for order in itertools.permutations(equations.items()):
        assert solve(dict(order), {"n": 1}) == {"n": 1, "k": 4, "m": 3, "huge": 10**15}
    with pytest.raises(UOpError, match=r"^b is 12, but must be k \* m, where k is 4 and m is 2$"):
        solve({"b": equations["b"]}, {"k": 4, "m": 2})
