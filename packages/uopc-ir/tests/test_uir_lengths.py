import random
import re
from pathlib import Path

import numpy as np
import pytest
from programs import CASES, SEED, mutated

from uopc.ir import Dim, ParseError, UOp, dtypes, parse, range_, sink, to_dot, to_uir
from uopc.ir.interpreter import interpret

FIXTURE = (Path(__file__).parent / "fixtures" / "version-2.uir").read_text(encoding="utf-8")
N, M = Dim("n", 512, hint=64), Dim("M", 9, low=1)
X = UOp.param(0, dtypes.f32, (N,))
PRELUDE = """\
n = length : capacity=512 hint=64
M = LENGTH : low=1, capacity=9
%x = param : shape=(n)
"""
MANY = "".join(f"n{k} = length : capacity=3\n" for k in range(40))


def test_the_version_2_file_still_means_the_same():
    graph, x = parse(FIXTURE), np.arange(10, dtype=np.float32).reshape(2, 5)
    results = [value.tolist() for value in interpret(graph, [x])]
    assert results == [[[4, 20], [44, 60]], [[3, 4], [8, 9]], 1, [0, 1]]
    for node in graph.toposort():
        assert parse(to_uir(node)) is node


def test_the_printer_declares_each_length_once_and_writes_sizes_in_place():
    graph = (X / (N * M)).check(UOp.const(N) < 5, "too long:", size=N + 1).pad([(N % 2, 0)])
    assert to_uir(graph).splitlines() == [
        "# uir version 2",
        "n = length : capacity=512 hint=64 low=0",
        "M = length : capacity=9 hint=9 low=1",
        "%0 = param : dtype=f32 slot=0 shape=(n,)",
        "%1 = div %0, M * n",
        "%2 = cmplt n, 5",
        '%3 = check %1, %2, "too long:" : kind=value size=n + 1',
        "%4 = pad %3, ((n - 2 * (n // 2), 0),)",
    ]
    assert r'[label="n = length : capacity=512 hint=64 low=0\l", shape=note' in to_dot(X)


@pytest.mark.parametrize(
    "text",
    ["n-1", "n -1", "1-n", "2*n+1", "-n//2", "n%2", "n %2", "(n+1)//2*M", "n - -0x10", "2 * 3"],
)
def test_formulas_mean_what_they_do_in_python(text):
    size = eval(text, {"n": N, "M": M})
    assert parse(f"{PRELUDE}%y = dim {text}") is UOp.const(size, dtypes.i64)
    assert parse(f"{PRELUDE}%y = mul {text}, %x : shape=(n,)") is size * X
    assert parse(f"{PRELUDE}%y = pad %x, (({text}, 0))") is X.pad([(size, 0)])


def test_a_size_takes_the_dtype_that_its_position_calls_for():
    graph = parse(f"{PRELUDE}%i = range n : dtype=i32\n%j = add %i, M\n%all = sink %j, n")
    assert graph is sink(range_(UOp.const(N, dtypes.i32), 0) + M, UOp.const(N))


@pytest.mark.parametrize(
    ("text", "column", "cause"),
    [
        ("n = length : capacity=5", 1, "n is already defined, on line 1"),
        ("%k = length : capacity=5", 1, "an ASCII word that has no %"),
        ("nan = length : capacity=5", 1, "is not a number"),
        ("k = length 5", 12, "length takes only keys"),
        ("k = length : capacty=5", 14, "did you mean capacity?"),
        ("k = length : capacity=5.0", 23, "capacity must be an integer"),
        ("k = length : capacity=5 hint=6", 5, "0 <= low <= hint <= capacity"),
        ("%y = buffer 2 * N", 13, "N is not a length; declare it above"),
        ("%y = buffer 2 n", 15, "expected ','"),
        ("%y = buffer 2n", 13, "expected an integer, a length or '('"),
        ("%y = buffer n / 2", 13, "expected +, -, *, // or %, got '/'"),
        ("%y = buffer n * 1.5", 13, "got '1.5'"),
        ("%y = buffer n +", 13, "got the end of the size"),
        ("%y = buffer 2 * (n", 13, "expected ')'"),
        ("%y = buffer n // M", 13, "divided only by a positive integer, not by M"),
        ("%y = buffer n % 0", 13, "divided only by a positive integer"),
        ("%y = var 0, n", 10, "var takes an integer low"),
        ("%y = reshape %x, (M,)", 6, "(M,) does not suit the shape (n,)"),
        ("%y = add %x, %x : shape=(M,)", 25, "the shape of this add is (n,), not (M,)"),
        ("%y = const n : dtype=u8", 6, "n, which can be 512, does not fit u8"),
    ],
)
def test_an_error_gives_line_column_and_cause(text, column, cause):
    with pytest.raises(ParseError, match=re.escape(cause)) as caught:
        parse(PRELUDE + text)
    assert (caught.value.line, caught.value.column) == (4, column)


def test_a_length_must_be_declared_and_is_no_root():
    with pytest.raises(ParseError, match="n is not a length; declare it above"):
        parse("%x = param : shape=(n, 3)")
    assert parse(f"{PRELUDE}k = length : capacity=1") is X


def windows(count):
    """Each adds a length to an axis and halves it, which nests the quotients one deeper."""
    steps = "%p{0} = pad %w{0}, (0, n{1})\n%v{0} = window %p{0}, (0, 1, 2)\n%w{2} = reduce %v{0}\n"
    return "%w0 = buffer n0\n" + "".join(steps.format(k, 1 + k % 2, k + 1) for k in range(count))


SUM = "(n0 + n1 + n2 + n3 + n4 + n5 + 1)"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("%y = dim " + "(" * 10_000 + "n0" + ")" * 10_000 + " + 1", "nest at most 34 deep"),
        ("%y = dim " + " * ".join(["n0"] * 10_000), "at most 12 lengths multiplied"),
        ("%y = dim " + " * ".join([SUM] * 12), "at most 1024 terms"),
        ("%y = dim " + " + ".join(f"n{k}" for k in range(40)), "at most 12 different lengths"),
        ("%y = dim n0" + " * 65536" * 10_000, r"below 2\*\*64"),
        ("%y = dim 2" + " * 65536" * 10_000, r"below 2\*\*64"),
        (f"%y = param : shape=({f'{SUM[1:-1]},' * 12})", "at most 1024 terms"),
        (f"%y = reshape 1, ({f'{SUM[1:-1]},' * 12})", "at most 1024 terms"),
        (windows(30), "at most 16 nested quotients"),
        ("".join(f"%y{k} = param : shape=({f'{SUM} + {k},' * 3})\n" for k in range(400)), "in all"),
        ("".join(f"m{k} = length : capacity=3\n" for k in range(1000)), "at most 1000 lengths"),
        (
            f"%y = buffer {' * '.join(['n9'] * 12)} + 1\n%z = window %y, (0, 1, n9 + {SUM})",
            "must divide",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_a_formula_that_would_blow_up_is_refused(text, cause):
    with pytest.raises(ParseError, match=cause):
        parse(MANY + text)


def test_the_deepest_formula_allowed_is_read_back():
    graph = parse(MANY + windows(16))
    assert parse(to_uir(graph)) is graph


def test_damaged_text_gives_a_graph_or_a_parse_error():
    rng, accepted = random.Random(SEED), 0
    samples = [to_uir(node).partition("\n")[2] for node in parse(FIXTURE).toposort()]
    for _ in range(CASES):
        try:
            graph = parse(mutated(rng, rng.choice(samples)))
        except ParseError:
            continue
        accepted += 1
        assert parse(to_uir(graph)) is graph
    assert 0 < accepted < CASES
