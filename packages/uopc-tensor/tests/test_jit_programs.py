"""Seeded random programs over Python state, which changes between calls, with `jit` and without."""

import random

import pytest
from fuzz_scripts import interpreted
from jit_checks import counted

SEEDS = 150
SIZED_SEEDS = 20

PRELUDE = """
import collections, functools, operator, types
import numpy as np
from uopc.tensor import Tensor

def same(value): return value
def instance(value, **members):
    made = type("Holder", (), members)()
    made.a = value
    return made
def inherited(value):
    return type("Child", (type("Base", (), {"a": value}),), {})()
def module(value):
    made = types.ModuleType("made")
    made.a = value
    return made
def closure(value):
    def put(new):
        nonlocal value
        value = new
    return (lambda: value), put
def defaulted(value): return lambda held=value: held
"""

# For each holder: how to make one of `{}`, the ways to read `{}`, and to put `{1}` in `{0}`.
_GET = ["{}.a", "same({}).a", "getattr({}, 'a')", "getattr({}, ''.join('a'))", "[{}][0].a"]
_GET += ["operator.attrgetter('a')({})", "(lambda held: held.a)({})"]
_SET = ["{0}.a = {1}", "setattr({0}, 'a', {1})", "same({0}).a = {1}"]
_ITEM = ["{}[0]", "{}[-1]", "[*{}][0]", "next(iter({}))", "[each for each in {}][0]"]
_ITEM += ["[(each, 0) for each in ({},)][0][0][0]"]
_VALUE = [
    "{}['value']",
    "{}.get('value')",
    "same(**{})",
    "[*{}.values()][0]",
    "dict(**{})['value']",
]
_VALUE += [
    "[each for _, each in {}.items()][0]",
    "same({}.get)('value')",
    "dict().get(0, {})['value']",
]
HOLDERS = [
    ("instance({})", [*_GET, "vars({})['a']"], [*_SET, "vars({0}).update(a={1})"]),
    ("instance({}, __slots__=('a',))", _GET, _SET),
    ("instance({}, b=property(lambda self: self.a))", ["{}.b", "same({}).b"], _SET),
    ("instance({}, __call__=lambda self: self.a)", ["{}()", "operator.call({})"], _SET),
    ("instance({}, __getitem__=lambda self, _: self.a)", ["{}[3]", "next(iter({}))"], _SET),
    ("instance({}, get=lambda self: self.a)", ["{}.get()", "same({}.get)()"], _SET),
    ("inherited({})", _GET, [*_SET, "type({0}).a = {1}", "type({0}).__base__.a = {1}"]),
    ("type('Class', (), dict(a={}))", _GET, _SET),
    ("types.SimpleNamespace(a={})", _GET, _SET),
    ("module({})", ["{}.a", "same({}).a"], _SET),
    (
        "[{}]",
        [*_ITEM, "same(*{})"],
        ["{0}[0] = {1}", "{0}[:] = [{1}]", "{0}.append({1}); {0}.pop(0)"],
    ),
    ("collections.deque([{}], 1)", _ITEM, ["{0}.append({1})"]),
    (
        "dict(value={})",
        _VALUE,
        ["{0}['value'] = {1}", "{0}.update(value={1})"],
    ),
    (
        "instance(({},))",
        ["{}.a[0]", "same(*{}.a)"],
        ["{0}.a = ({1},)", "setattr({0}, 'a', ({1},))"],
    ),
    ("closure(({},))", ["{}[0]()[0]"], ["{0}[1](({1},))"]),
    ("closure({})", ["{}[0]()", "same({}[0])()"], ["{0}[1]({1})"]),
    ("[defaulted({})]", ["{}[0]()"], ["{0}[0].__defaults__ = ({1},)"]),
    ("[functools.partial(same, value={})]", ["{}[0]()"], ["{0}[0].keywords['value'] = {1}"]),
]
# For each leaf: how to make one of a number, the ways to use it, and to change it in place.
LEAVES = [
    ("{}", ["x * {}", "(x if {} > 1 else -x)", "x[:{} % 2 + 1].sum()"], []),
    ("np.full(2, {})", ["x * Tensor({})", "x * {}", "x * {}.sum()"], ["{0}[0] = {1}"]),
    (
        "[np.full(2, {})]",
        [
            "sum(x * each for each in {})",
            "sum([each.sum() * x for each in {}])",
            "sum([x * first for first, _ in {}])",
            "x * sum(map(Tensor, {}))",
        ],
        ["{0}[0][0] = {1}", "{0}.append(np.full(2, {1}))"],
    ),
    ("[(1, {})]", ["x * max({})[1]"], ["{0}.append((2, {1}))"]),
    ("Tensor([{}.0])", ["x * {}", "x * len({})"], ["{0}.assign({1}.0)"]),
    ("set([{}])", ["x * (1 in {})", "x * max({})"], ["{0}.add({1})"]),
]
# Ways to use a number that depend on how many rows `x` has.
SIZED = [
    "x * (x.shape[0] + {})",
    "(x if x.shape[0] > {} else -x)",
    "x[{}:].sum()",
    "x * (len(x) - {})",
    "x[x > {} - 2].sum()",
]


class Chain:
    """A variable that holds a leaf inside some holders."""

    def __init__(self, name, draw, leaves):
        self.name, self.draw = name, draw
        self.holders, self.leaf = draw.choices(HOLDERS, k=draw.randrange(4)), draw.choice(leaves)

    def made(self, depth=0):
        text = self.leaf[0].format(self.draw.randrange(4))
        for make, _, _ in reversed(self.holders[depth:]):
            text = make.format(text)
        return text

    def read(self, depth):
        text = self.name
        for _, reads, _ in self.holders[:depth]:
            text = self.draw.choice(reads).format(text)
        return text

    def used(self):
        return self.draw.choice(self.leaf[1]).format(self.read(len(self.holders)))

    def change(self):
        depth, draw = self.draw.randrange(-1, len(self.holders) + bool(self.leaf[2])), self.draw
        if depth < 0:
            return f"{self.name} = {self.made()}"
        if depth == len(self.holders):
            return draw.choice(self.leaf[2]).format(self.read(depth), draw.randrange(4))
        return draw.choice(self.holders[depth][2]).format(self.read(depth), self.made(depth + 1))


def program(seed, is_sized=False):
    draw = random.Random(seed)
    leaves = LEAVES + [("{}", SIZED, [])] * len(LEAVES) * is_sized
    chains = [Chain(f"v{n}", draw, leaves) for n in range(3)]
    body = [f"total = total + {draw.choice(chains).used()}" for _ in range(draw.randint(1, 3))]
    if draw.random() < 0.3:
        body.insert(draw.randint(0, len(body)), draw.choice(chains).change())
    lines = [f"{chain.name} = {chain.made()}" for chain in chains]
    lines += ["@wrap", "def f(x):", "  global v0, v1, v2", "  total = x"]
    lines += [f"  {line}" for line in (*body, "return total")]
    for _ in range(6):
        lines += [draw.choice(chains).change() for _ in range(draw.randrange(3))]
        shapes = [(rows, 2) for rows in draw.sample(range(7), 4)] if is_sized else [(2,)] * 2
        for shape in shapes:
            lines += [f"results.append(f(Tensor(np.resize([-1.0, 2.0], {shape}))).tolist())"]
    lines += [
        f"x = Tensor([1.0, 1.0]); results.append(({chain.used()}).tolist())" for chain in chains
    ]
    return "\n".join(lines)


def run(text, wrap):
    scope = {"__name__": "program", "results": [], "wrap": wrap}
    exec(PRELUDE + text, scope)
    return scope["results"]


@pytest.mark.parametrize("part", range(3))
def test_random_programs_give_the_same_with_jit(part):
    counts = []

    def wrap(function):
        jitted, traces = counted(function)
        counts.append(traces)
        return jitted

    for seed in range(part, SEEDS, 3):
        text = program(seed)
        assert run(text, wrap) == run(text, lambda function: function), f"seed {seed}:\n{text}"
    # Of a program's twelve calls, each second one finds nothing changed.
    assert sum(map(len, counts)) < 6 * len(counts)


def test_random_programs_give_the_same_at_changing_sizes():
    counts = []

    def wrap(function):
        jitted, traces = counted(function)
        counts.append(traces)
        return jitted

    for seed in range(SIZED_SEEDS):
        text = program(seed, is_sized=True)
        with interpreted():
            assert run(text, wrap) == run(text, lambda function: function), f"seed {seed}:\n{text}"
    # A program has 24 calls, and would be traced at nearly all of them if sizes stayed fixed.
    assert sum(map(len, counts)) < 14 * len(counts)
