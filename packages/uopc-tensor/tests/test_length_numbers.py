"""A Length acts as the int that it stands for, and notes what was learned about it."""

import copy
import json
import math
import operator
import pickle
from fractions import Fraction

import numpy as np
import pytest

from uopc.ir import Dim
from uopc.ir.sizes import assuming
from uopc.tensor.lazy.lengths import SYMBOLIC, raw, wrapped

N = Dim("n", 64)
NAMES = {"math": math, "np": np, "copy": copy, "pickle": pickle, "json": json}
NAMES |= {"operator": operator, "Fraction": Fraction}
EVERY = range(65)


def outcome(source, seen):
    """The result for a Length that is assumed to be `seen`, and the sizes that it holds for."""
    with assuming({"n": seen}) as conditions:
        result = eval(source, NAMES | {"n": wrapped(N)})
        formula = raw(result) if type(result) in SYMBOLIC else None
    allowed = [n for n in EVERY if all(condition.at({"n": n}) >= 0 for condition in conditions)]
    for n in allowed:
        got = result if formula is None else formula.at({"n": n})
        want = eval(source, NAMES | {"n": n})
        assert (type(got), repr(got)) == (type(want), repr(want)), n
    return allowed


@pytest.mark.parametrize(
    "source",
    [
        *("n + 1", "3 - n", "n * n - n", "-n", "+n", "~n", "abs(-n - 1)", "n**3", "n**0", "n - n"),
        *("n // 3", "n % -3", "-n // 4", "sum(divmod(n, 4))", "True + n", "sum([n, n])"),
        *("round(n)", "round(n, 1)", "math.ceil(n)", "math.floor(n)", "math.trunc(n)"),
        *("n / 3", "n * 0.1 - 2", "0.5**n", "-(n / 7)", "1 / (n + 1) ** 0.5", "abs(n + 0.5)"),
        *("math.ceil(n / 3)", "math.floor((5 - n) / 2)", "math.prod((2, n, n))"),
        *("n >= 0", "n < 1e9", "n / 2 < 40", "n / 2 == -1", "n == None", "(n, 2) == (n, 2)"),
        *("isinstance(n, int)", "isinstance(n / 2, float)", "hasattr(n, 'shape')", "max(n, 0)"),
    ],
)
def test_arithmetic_asks_nothing(source):
    assert outcome(source, 5) == list(EVERY)


@pytest.mark.parametrize(
    ("source", "allowed"),
    [
        *[(source, EVERY[1:]) for source in ("bool(n)", "1 / n", "n**-0.5", "n**-1", "6 * n // n")],
        ("n / (n - 1)", EVERY[2:]),
        ("n > 3", EVERY[4:]),
        ("2.5 < n <= 9", EVERY[3:10]),
        ("abs(n - 7)", EVERY[:7]),
        ("min(n, 8) * 2", EVERY[:9]),
        ("n == 6", [n for n in EVERY if n != 6]),
        ("n % 2 == 1", EVERY[1::2]),
        ("[0] * (n // 4)", EVERY[4:8]),
    ],
)
def test_a_question_holds_for_the_sizes_with_the_same_answer(source, allowed):
    assert outcome(source, 5) == list(allowed)


@pytest.mark.parametrize(
    "source",
    [
        *("int(n)", "float(n)", "complex(n)", "hash(n)", "str(n)", "f'{n:03d}'", "'%d' % n"),
        *("range(n)", "'abcdefg'[:n]", "{5: 'five'}.get(n)", "n.bit_length()", "n.real", "n == 5"),
        *("n & 3", "1 << n", "2**n", "17 // n", "round(n, -1)", "math.sqrt(n)", "n < math.nan"),
        *("copy.deepcopy(n)", "pickle.loads(pickle.dumps(n))", "n * Fraction(1, 2)", "n * 1j"),
        *("np.ones(2, 'f') * n", "np.int8(2) * n", "n * np.float64(2)", "np.array([n, 1])"),
        *("np.zeros(n)", "np.sqrt(n)", "n / 2 > 1", "round(n / 2)", "n / 2 // 1", "str(n / 2)"),
        *("(-n) ** 0.5", "n * 1e308", "n == 5.0"),
    ],
)
def test_what_needs_the_number_pins_it(source):
    assert outcome(source, 5) == [5]


@pytest.mark.parametrize("source", ["n // n", "0 % n", "1 / n", "n**-0.5", "1 / (n / 2)"])
def test_dividing_by_a_length_of_zero_fails(source):
    with pytest.raises(ZeroDivisionError):
        outcome(source, 0)


def test_a_length_that_outlives_its_trace_is_its_number():
    with assuming({"n": 5}):
        n = wrapped(N)
        half = n / 2
    with assuming({"n": 6}) as conditions:
        assert (n + 1, n == 5, ~n, half * 2, math.ceil(half), str(n)) == (6, True, -6, 5, 3, "5")
    assert not conditions
