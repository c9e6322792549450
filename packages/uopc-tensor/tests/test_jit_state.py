"""Whatever Python state a function reads or writes, `jit` gives the plain function's result.

A case has statements that set state up, the body of `f(x)`, and statements that change the state.
"""

import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from jit_checks import counted

from uopc.tensor import Tensor, jit, settings
from uopc.tensor.jit import bytecode, guards

PRELUDE = """
import abc, argparse, collections, contextlib, copy, dataclasses, enum, functools, itertools, json
import logging, math, operator, os, random, threading, time, types, typing, weakref
import numpy as np
from types import SimpleNamespace as Space
from uopc import nn
from uopc.tensor import Tensor, dtypes, eval_mode, jit, no_grad

class Box:
    def __init__(self, **names):
        vars(self).update(names)
def same(value):
    return value
"""

# These are replayed until the change, and again after it.
FOLLOWED = {
    "global": ("k = 2", "x * k", "k = 3"),
    "int to float": ("k = 1", "x.long() * k / 3 * (k.__class__ is int)", "k = 1.0"),
    "signed zero": ("k = 0.0", "1 / (x * k)", "k = -0.0"),
    "NaN": ("k = float('nan')", "x * k", "k = 1.0"),
    "shadowed builtin": ("", "x * abs(-2)", "abs = lambda _: 5"),
    "attribute": ("s = Box(k=2)", "x * s.k", "s.k = 3"),
    "attribute of a result": ("s = Box(k=2)", "x * same(s).k", "s.k = 3"),
    "namespace": ("s = Space(k=2)", "x * s.k", "s.k = 3"),
    "compared namespace": ("s = Space(k=2)", "x * (s == Space(k=2))", "s.k = 3"),
    "argparse": ("s = argparse.Namespace(k=2)", "x * s.k", "s.k = 3"),
    "module": ("m = types.ModuleType('m'); m.k = 2", "x * m.k", "m.k = 3"),
    "class attribute": ("class A: k = 2", "x * A.k", "A.k = 3"),
    "attribute over the class's": ("class A: k = 2\ns = A()", "x * s.k", "s.k = 3"),
    "deleted attribute": ("class A: k = 2\ns = A(); s.k = 3", "x * same(s).k", "del s.k"),
    "base's attribute": ("class A: k = 2\nclass B(A): pass", "x * B().k", "A.k = 3"),
    "override": ("class A: k = 2\nclass B(A): pass", "x * B().k", "B.k = 3"),
    "other class": ("class A: k = 2\nclass B: k = 3\ns = A()", "x * s.k", "s.__class__ = B"),
    "other bases": (
        "class A: k = 2\nclass B: k = 3\nclass C(A): pass",
        "x * C.k",
        "C.__bases__ = (B,)",
    ),
    "slot": ("class A: __slots__ = 'k',\ns = A(); s.k = 2", "x * same(s).k", "s.k = 3"),
    "empty slot": ("class A: __slots__ = 'k',\ns = A()", "x * getattr(s, 'k', 2)", "s.k = 3"),
    "hasattr": ("s = Box()", "x * hasattr(s, 'k')", "s.k = None"),
    "computed name": ("s = Box(k1=2); n = 1", "x * getattr(s, f'k{n}')", "s.k1 = 3"),
    "vars": ("s = Box(a=2)", "x * sum(vars(s).values())", "s.b = 3"),
    "attrgetter": ("s = Box(k=2); g = operator.attrgetter('k')", "x * g(s)", "s.k = 3"),
    "format": ("s = Box(k=2)", "x * int('{0.k}'.format(s))", "s.k = 3"),
    "state for a copy": (
        "s = Box(k=2); copy.copy(s)",
        "x * len(str(s.__reduce_ex__(2)[2]))",
        "s.k = 33",
    ),
    "property": (
        "class A:\n  _k = 2\n  k = property(lambda self: self._k)\ns = A()",
        "x * s.k",
        "s._k = 3",
    ),
    "cached property": (
        "class A:\n  @functools.cached_property\n  def k(self): return 2\ns = A(); s.k",
        "x * s.k",
        "s.k = 3",
    ),
    "__getattr__": (
        "class A(dict):\n  def __getattr__(self, name): return self[name]\ns = A(k=2)",
        "x * s.k",
        "s['k'] = 3",
    ),
    "special method": (
        "class A:\n  def __float__(self): return k\ns, k = A(), 2.0",
        "x * float(s)",
        "k = 3.0",
    ),
    "new special method": ("class A: pass\ns = A()", "x * bool(s)", "A.__len__ = lambda _: 0"),
    "method": ("class A:\n  def m(self): return 2\ns = A()", "x * s.m()", "A.m = lambda _: 3"),
    "method of one": ("class A:\n  def m(self): return 2\ns = A()", "x * s.m()", "s.m = lambda: 3"),
    "bound method": (
        "class A:\n  def m(self): return self.k\ns = A(); s.k = 2; m = s.m",
        "x * m()",
        "s.k = 3",
    ),
    "class method": (
        "class A:\n  k = 2\n  m = classmethod(lambda cls: cls.k)",
        "x * A.m()",
        "A.k = 3",
    ),
    "super": (
        "class A: m = lambda _: 2\nclass B(A):\n  def m(self): return super().m()\ns = B()",
        "x * s.m()",
        "A.m = lambda _: 3",
    ),
    "abstract base": ("class A(abc.ABC): k = 2\ns = A()", "x * s.k * isinstance(s, A)", "A.k = 3"),
    "method of Tensor": ("Tensor.scaled = lambda x: x * k; k = 2", "(x + 0).scaled()", "k = 3"),
    "dataclass": (
        "@dataclasses.dataclass\nclass A: k: int\ns = A(2)",
        "x * (s == A(2))",
        "s.k = 3",
    ),
    "enum": ("E = enum.Enum('E', 'A B'); e = E.A", "x * (e is E.A) + e.value", "e = E.B"),
    "integer enum": ("E = enum.IntEnum('E', 'A B'); e = E.A", "x * int(e)", "e = E.B"),
    "namedtuple": ("P = collections.namedtuple('P', 'k'); s = P([2])", "x * s.k[0]", "s.k[0] = 3"),
    "match": ("s = Box(k=2)", "match s:\n  case Box(k=k): return x * k", "s.k = 3"),
    "dtype": ("d = dtypes.f32", "(x / 3).cast(d)", "d = dtypes.f16"),
    "dict": ("d = dict.fromkeys(range(999), 2)", "x * d[998]", "d[998] = 3"),
    "new key": ("d = {}", "x * d.get('k', 2)", "d['k'] = 3"),
    "order of keys": ("d = {'a': [1], 'b': [2]}", "x * [*d.values()][0][0]", "d['a'] = d.pop('a')"),
    "ordered dict": (
        "d = collections.OrderedDict(a=1, b=2)",
        "x * [*d.values()][0]",
        "d.move_to_end('a')",
    ),
    "default dict": ("d = collections.defaultdict(int, k=2)", "x * d['k']", "d['k'] += 1"),
    "objects as keys": ("a, b = Box(), Box(); d = {a: 2, b: 3}", "x * d[a]", "a = b"),
    "ids as keys": ("a, b = Box(), Box(); d = {id(a): 2, id(b): 3}", "x * d[id(a)]", "a, b = b, a"),
    "identity": ("a, b = Box(), Box()", "x * (a is b)", "a = b"),
    "identity of tuples": ("a, b = ([],), ([],)", "x * (a is b)", "a = b"),
    "lost identity": ("a = b = []", "x * (a is b)", "a = []"),
    "long list": ("ks = [1.0] * 5000", "x * Tensor(ks).sum()", "ks[-1] = 9.0"),
    "nested list": ("ks = [[1.0], [2.0]]", "x * Tensor(ks).sum()", "ks[1][0] = 9.0"),
    "length": ("ks = [0]", "x * len(ks)", "ks.append(0)"),
    "unpacking": ("ks = [Box(k=1), 2]", "a, b = ks\nreturn x * a.k * b", "ks[0].k = 5"),
    "star arguments": ("ks = [[1]]; g = lambda *a: sum(*a)", "x * g(*ks)", "ks[0][0] = 5"),
    "keywords": ("ks = [1]; g = lambda **a: len(str(a))", "x * g(k=ks)", "ks[0] = 55"),
    "set": ("s = {1}", "x * (2 in s)", "s.add(2)"),
    "deque": ("q = collections.deque([2], 1)", "x * q[-1]", "q.append(3)"),
    "bytearray": ("b = bytearray(b'a')", "x * b[0]", "b[0] = 3"),
    "slice": ("s = slice(0, 1)", "x[s]", "s = slice(1, 2)"),
    "bound builtin": ("d = {'k': 2}; get = d.get", "x * get('k')", "d['k'] = 3"),
    "closure": (
        "def make(k):\n  return lambda: (lambda: k)()\ng = make(2)",
        "x * g()",
        "g.__closure__[0].cell_contents = 3",
    ),
    "default argument": ("s = Box(k=2); g = lambda s=s: s.k", "x * g()", "s.k = 3"),
    "other default": ("g = lambda *, k=2: k", "x * g()", "g.__kwdefaults__['k'] = 3"),
    "other code": ("g = lambda: 2", "x * g()", "g.__code__ = (lambda: 3).__code__"),
    "attribute of a function": ("same.k = 2", "x * same.k", "same.k = 3"),
    "partial": ("ks = [2]; g = functools.partial(sum, ks)", "x * g()", "ks[0] = 3"),
    "generator": ("k = 2\ndef g(): yield k", "x * sum(g())", "k = 3"),
    "comprehension": ("ss = [Box(k=2)]", "sum([x * s.k for s in ss])", "ss[0].k = 3"),
    "callback": ("ss = [Box(k=2)]", "x * max(map(lambda s: s.k, ss))", "ss[0].k = 3"),
    "exception": ("s = Box()", "try: return x * s.k\nexcept AttributeError: return x", "s.k = 3"),
    "context": (
        "k = 2\n@contextlib.contextmanager\ndef c(): yield k",
        "with c() as n: return x * n",
        "k = 3",
    ),
    "decorated": ("k = 2; g = no_grad()(lambda x: x * k)", "g(x)", "k = 3"),
    "nested jit": ("k = 2; g = jit(lambda x: x * k)", "g(x)", "k = 3"),
    "mode inside": ("k = 2", "with eval_mode(): return x.dropout() * k", "k = 3"),
    "restored write": (
        "s = Box(k=2, on=1)",
        "s.on = 0; y = x * s.k; s.on = 1; return y",
        "s.k = 3",
    ),
    "silent logger": (
        "g = logging.getLogger('j'); g.debug(''); k = 2",
        "g.debug('x'); return x * k",
        "k = 3",
    ),
    "many constants": (
        "s = Box(k=2)",
        "".join(f"_ = {n}.5; " for n in range(300)) + "return x * s.k",
        "s.k = 3",
    ),
    "layer": ("m = nn.Sequential(Tensor.relu)", "m(x)", "m.layers[0] = Tensor.abs"),
    "parameters": (
        "m = Box(a=Tensor(1.0, requires_grad=True))",
        "x * sum(nn.parameters(m))",
        "m.b = [Tensor(2.0, requires_grad=True)]",
    ),
    "only the shape": ("t = Tensor([1])", "x * t.shape[0]", "t = Tensor([1, 1])"),
    "tied tensors": ("a, b = Tensor(1.0), Tensor(1.0)", "a.assign(a * 0 + 7) + b", "b = a"),
    "array that NumPy reads": ("a = np.ones(2)", "x * a.sum()", "a[0] = 5"),
    "view of an array": ("a = np.ones((2, 2))", "t = a.T\nreturn x * Tensor(t[0])", "a[0] = 5"),
    "base of an array": ("a = np.ones(4); v = a[:2]", "x * v.base.sum()", "a[3] = 5"),
    "array read as a tensor": ("a = np.ones(())", "x * Tensor(a).item()", "a[()] = 5"),
    "arrays in a list": ("a = [np.ones(2)]", "x * Tensor(a)", "a[0][0] = 5"),
    "bisect": ("from bisect import bisect\nks = [1, 5]", "x * bisect(ks, 3)", "ks[1] = 2"),
    "pairs": ("ks = [(1, 2), (3, 4)]", "x * sum(a * b for a, b in ks)", "ks[0] = 5, 6"),
    "shapes as keys": ("d = {(2,): 2}", "x * sum(d.values()) * ((2,) in d)", "d[2,] = 3"),
    "members as keys": (
        "E = enum.Enum('E', 'A B'); d = {E.A: 2, E.B: 3}; e = E.A",
        "x * d[same(e)]",
        "e = E.B",
    ),
    "protocol": (
        "@typing.runtime_checkable\nclass A(typing.Protocol): k: int\ns = Box(); isinstance(s, A)",
        "x * isinstance(s, (int, A))",
        "s.k = 3",
    ),
    "registered class": (
        "class A(abc.ABC): 0\ns = Box()",
        "x * isinstance(s, A)",
        "A.register(Box)",
    ),
    "key that is tested": ("d = {}", "x * ('k' in d)", "d['k'] = 3"),
    "default of get": ("d, s = {}, [2]", "x * sum(d.get('k', s))", "s[0] = 3"),
    "method of a dict": (
        "d = {'k': [2]}",
        "g = d.get\nreturn x * sum(*map(g, 'k'))",
        "d['k'][0] = 3",
    ),
    "view of a dict": ("d = {'k': 2}", "v = d.values()\nreturn x * sum(v)", "d['k'] = 3"),
    "keywords of a builtin": ("d = {'start': [2]}", "x * sum([], **d)[0]", "d['start'][0] = 3"),
    "tuple that is built": ("s = [2]", "t = 0, (s, 1)\nreturn x * len(str(t))", "s[0] = 33"),
    "arrays that a loop reads": (
        "b = [np.ones(2)]",
        "sum([a.sum() * x for a in b])",
        "b[0][0] = 5",
    ),
    "arrays that a loop unpacks": ("b = [np.ones(2)]", "sum(x * p for p, _ in b)", "b[0][0] = 5"),
    "arrays that a loop pairs": (
        "b = {'a': np.ones(2)}",
        "sum(x * same(pair)[1].sum() for pair in b.items())",
        "b['a'][0] = 5",
    ),
    "arrays in two loops": (
        "b = [np.ones(2)]",
        "[Tensor(a) * p for a in b for p, _ in b][0] - Tensor(b[0])",
        "b[0][0] = 5",
    ),
    "array written through another": (
        "a = np.zeros(3); v = a[:2]",
        "a[0] = 5; y = x * v; a[0] = 0; return y",
        "a[1] = 3",
    ),
    "scalar of NumPy": ("k = np.float32(2)", "x * k", "k = np.float32(3)"),
}

# A replay takes the change as it comes.
BOUND = {
    "another tensor": ("t = Tensor(2.0)", "x * t", "t = Tensor(3.0)"),
    "another layer": ("m = nn.Linear(2, 2)", "m(x)", "m = nn.Linear(2, 2)"),
    "refilled array": ("a = np.ones(2)", "x * Tensor(a)", "a[:] = 5"),
    "large array": ("a = np.ones(1 << 21, 'f')", "x * Tensor(a).sum() / len(a)", "a[:] = 5"),
    "array as an operand": ("a = np.ones(2)", "x * a + a * x + x.matmul(a)", "a = np.zeros(2)"),
    "array as a mask": ("a = np.array([True, False])", "x[a]", "a[1] = True"),
    "array as an index": ("a = np.array([0, 0])", "x[a]", "a[0] = 1"),
    "array in a batch": (
        "b = np.ones(2), 0",
        "a, _ = b\nreturn x * Tensor(a) * a.ndim",
        "b[0][0] = 5",
    ),
    "array through a wrapper": (
        "a = np.ones(2); g = no_grad()(Tensor); h = lambda *b, **c: g(*b, **c)",
        "x * h(a)",
        "a[0] = 5",
    ),
    "arrays in a loop": ("b = [np.ones(2), 1]", "x * sum([Tensor(a) for a in b])", "b[0][0] = 5"),
    "arrays in a dict": (
        "b = {'a': np.ones(2)}",
        "x * {k: Tensor(a) for k, a in b.items()}['a'] * sum(Tensor(a) for a in b.values())",
        "b['a'][0] = 5",
    ),
    "mapped arrays": ("b = np.ones(2), np.ones(2)", "x * sum(map(Tensor, b))", "b[0][0] = 5"),
    "optional array": (
        "b = {'a': np.ones(2)}",
        "x * Tensor(b.get('a')) * b.get('k', 2) * ('a' in b)",
        "b['a'][0] = 5",
    ),
    "array as a keyword": (
        "b = {'data': np.ones(2)}; g = lambda **named: Tensor(**named)",
        "x * g(**b)",
        "b['data'][0] = 5",
    ),
    "array among indices": ("a = np.array([0, 0])", "x[None][:, a]", "a[0] = 1"),
    "array that is stored": ("a = np.ones(1)", "x[...] = a; return x", "a[0] = 5"),
    "unread attribute": (
        "s = Box(k=2, step=0); o = Box(step=int)",
        "x * s.k + o.step()",
        "s.step += 1",
    ),
    "unread item": ("d = {'k': 2, 'step': 0}; g = lambda d: d['k']", "x * g(d)", "d['step'] += 1"),
    "unread branch": ("on, step = False, 0", "x * step if on else x", "step += 1"),
}

# The Python code runs at every call. `log` is compared too.
RUN = {
    "counter": ("s = Box(n=0)", "s.n += 1; return x * s.n", ""),
    "global counter": ("n = 0", "global n; n += 1; return x * n", ""),
    "cell counter": (
        "def make(n):\n  def g():\n    nonlocal n; n += 1; return n\n  return g\ng = make(0)",
        "x * g()",
        "",
    ),
    "setattr": ("s = Box(n=0)", "setattr(same(s), 'n', len(log) + s.n + 1); return x * s.n", ""),
    "log": ("", "log.append(len(log)); return x", ""),
    "stored tensor": ("s = Box(h=Tensor(0.0))", "s.h = s.h + x; return s.h", ""),
    "stored pair": ("s = Box(t=([], 0))", "s.t = [], 0; return x", ""),
    "global pair": ("t = [], 0", "global t; t = x + 1, 0; return x", ""),
    "pair in a cell": (
        "def make(t):\n  def g(x):\n    nonlocal t; t = x + 1, 0\n  return g\ng = make(([], 0))",
        "g(x); return x",
        "",
    ),
    "stored method": ("s = Box(m=Box().__init__)", "s.m = Box().__init__; return x", ""),
    "iterator": ("it = iter(range(99))", "x * next(it)", ""),
    "generator": ("it = (n for n in range(99))", "x * next(it)", ""),
    "random": ("random.seed(0)", "x * random.random()", ""),
    "own random": (
        "",
        "x * random.Random(len(os.environ.get('K_', ''))).random()",
        "os.environ['K_'] = 'k'",
    ),
    "NumPy's random": ("np.random.seed(0)", "x * np.random.rand()", ""),
    "NumPy's generator": ("r = np.random.default_rng(0)", "x * r.random()", ""),
    "clock": ("", "x * (time.time() > 0)", ""),
    "print": ("", "print(end=''); return x", ""),
    "file": ("np.save(file, 2.0)", "x * np.load(file)", "np.save(file, 3.0)"),
    "weights": (
        "nn.save({'k': Tensor(2.0)}, file)",
        "x * nn.load(file)['k']",
        "nn.save({'k': Tensor(3.0)}, file)",
    ),
    "thread's own": ("class A(threading.local): k = 2\ns = A()", "x * s.k", "s.k = 3"),
    "weak reference": ("s = Box(k=2); r = weakref.ref(s)", "x * r().k", "s.k = 3"),
    "proxy": ("s = Box(k=2); r = weakref.proxy(s)", "x * r.k", "s.k = 3"),
    "memoized": ("k = 2; g = functools.cache(lambda: k)", "x * g()", "k = 3; g.cache_clear()"),
    "globals": ("k = 2", "x * globals()['k']", "k = 3"),
    "eval": ("k = 2", "x * eval('k')", "k = 3"),
    "import": ("json.k_ = 2", "from json import k_\nreturn x * k_", "json.k_ = 3"),
    "__getattribute__": (
        "class A:\n  def __getattribute__(self, name): return k\ns, k = A(), 2",
        "x * s.k",
        "k = 3",
    ),
    "changed array": ("a = np.zeros(2)", "y = x * Tensor(a); a.__iadd__(1); return y", ""),
    "masked array": ("a = np.ma.ones(2)", "x * Tensor(a)", "a[0] = 5"),
    "large array that NumPy reads": ("a = np.ones(1 << 20)", "x * a[-1]", "a[-1] = 5"),
    "memoryview": ("b = bytearray(b'a'); v = memoryview(b)", "x * v[0]", "b[0] = 3"),
    "equal object": ("s = [[]]", "s[0] = []; return x", ""),
}


def outcome(case, wrap, folder):
    """The results of three calls, and of three more after the change."""
    setup, body, change = case
    body = body if "return" in body else f"return {body}"
    scope = {"__name__": "case", "log": [], "file": folder / "saved.npy"}
    Tensor.manual_seed(0)
    exec(f"{PRELUDE}\n{setup}\ndef f(x):\n{textwrap.indent(body, '  ')}", scope)
    f, traces = wrap(scope["f"])
    results = []
    for step in range(6):
        exec(change if step == 3 else "", scope)
        results.append(str(f(Tensor([-1.0, 2.0])).tolist()))
    return (results, [each for each in scope["log"] if type(each) is int]), len(traces)


@pytest.fixture
def traces_of(tmp_path, monkeypatch):
    def compare(case):
        found = []
        for wrap in (lambda f: (f, []), counted):
            with monkeypatch.context() as patch:
                patch.setattr("os.environ", {})
                patch.setattr("json.k_", 0, raising=False)
                try:
                    found.append(outcome(case, wrap, tmp_path))
                finally:
                    if "scaled" in vars(Tensor):
                        del Tensor.scaled
        (plain, _), (jitted, count) = found
        assert jitted == plain
        return count, plain[0][2] != plain[0][3]

    return compare


@pytest.mark.parametrize("name", FOLLOWED)
def test_a_change_costs_one_trace(name, traces_of):
    assert traces_of(FOLLOWED[name]) == (2, True)


@pytest.mark.parametrize("name", BOUND)
def test_a_change_costs_no_trace(name, traces_of):
    assert traces_of(BOUND[name]) == (1, not name.startswith("unread"))


@pytest.mark.parametrize("name", RUN)
def test_what_cannot_be_proven_is_run(name, traces_of):
    assert traces_of(RUN[name])[0] == 6


@pytest.mark.parametrize("dtype", ["f4", "f8", "i8", "u1", "?"])
def test_array_arguments_are_replayed_like_tensors(dtype):
    f, traces = counted(lambda batch, *, by: Tensor(batch["x"]).sum() * by)
    for n in range(4):
        x, by = np.full((2, 3), n % 2, dtype)[:, ::2], np.array(n, "f")
        assert f({"x": x}, by=by).item() == 4 * (n % 2) * n
    assert len(traces) == 1
    assert f({"x": np.ones(3, dtype)}, by=by).item() == 9 and len(traces) == 2


def test_a_replay_refuses_the_arrays_that_a_tensor_does():
    f, traces = counted(lambda array: Tensor(array) + 1)
    f(np.ones(1))
    with pytest.raises(OverflowError, match="1e\\+300"):
        f(np.array([1e300]))
    assert len(traces) == 1


def test_a_static_method_takes_no_instance():
    class Scaler:
        @jit
        @staticmethod
        def doubled(x):
            return x * 2

    assert Scaler().doubled(Tensor(2)).item() == Scaler.doubled(Tensor(2)).item() == 4


def test_a_subclass_of_tensor_is_replayed_and_keeps_its_class():
    class Parameter(Tensor):
        pass

    weight = Parameter([1.0, 2.0], requires_grad=True)

    def step(is_named):
        weight.grad = None
        (loss := weight.square().sum()).backward()
        if is_named:
            loss.name = "loss"
        return loss

    f, traces = counted(step)
    for _ in range(3):
        assert type(f(False)) is type(weight.grad) is Parameter
    assert (weight.grad.tolist(), len(traces)) == ([2, 4], 1)
    assert [f(True).name for _ in range(2)] == ["loss"] * 2


def test_a_tensor_that_another_thread_derives_from_a_trace_says_so():
    with ThreadPoolExecutor(1) as pool, pytest.raises(RuntimeError, match="another thread"):
        jit(lambda x: pool.submit(Tensor.relu, x * 2).result())(Tensor(1.0)).item()


def test_threads_lose_no_update_in_calls_that_are_not_replayed():
    total, log, interval = Tensor.zeros(1), [], sys.getswitchinterval()
    add = jit(lambda x: log.append(total.assign(total + x)))
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(add, [Tensor([1.0])] * 200))
    finally:
        sys.setswitchinterval(interval)
    assert total.item() == len(log) == 200


def test_each_thread_has_its_own_locals():
    local, results = threading.local(), []
    f = jit(lambda x: x * local.scale)

    def serve(scale):
        local.scale = scale
        results.append(f(Tensor(1.0)).item())

    for scale in (1.0, 2.0):
        (thread := threading.Thread(target=serve, args=(scale,))).start()
        thread.join()
    assert results == [1, 2]


def test_state_that_never_settles_is_seldom_watched_and_replayed_once_it_does(monkeypatch):
    watched, run = [], bytecode.Watch.run
    monkeypatch.setattr(bytecode.Watch, "run", lambda *call: watched.append(0) or run(*call))
    f, traces = counted(lambda x, step: x * min(step, 2))
    for step in range(300):
        assert f(Tensor(1.0), float(min(step, 200))).item() == min(step, 2)
    assert (len(watched), len(traces), len(f._variants)) == (20, 256, 1)


@pytest.mark.parametrize(
    ("module", "limit"), [(bytecode, "MAX_INSTRUCTIONS"), (guards, "MAX_PLACES")]
)
def test_past_a_limit_the_code_runs(module, limit, monkeypatch, capsys):
    monkeypatch.setattr(module, limit, 100)
    rows = [[n] for n in range(200)]
    f = jit(lambda x: x * sum([row[0] for row in rows]))
    with settings(debug=1):
        assert [f(Tensor(1)).item() for _ in range(2)] == [19900] * 2
    assert "more than 100 Python" in capsys.readouterr().err


def test_another_tracer_sees_the_first_call_and_stays():
    def doubled(x):
        return x * 2

    seen, before = [], sys.gettrace()
    f, traces = counted(doubled)
    sys.settrace(tracer := lambda frame, *_: seen.append(frame.f_code.co_name))
    try:
        results = [f(Tensor(1)) for _ in range(4)]
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(before)
    assert ([x.item() for x in results], seen.count("doubled"), len(traces)) == ([2] * 4, 1, 2)


def test_names_stay_text():
    class Odd:
        pass

    odd, name = Odd(), "k}\n); raise SystemExit #{0}"
    f = jit(lambda x: x * getattr(odd, name) * vars(odd)[name] * vars(odd).get("{}", 1))
    for k in (2, 2, 3):
        setattr(odd, name, k)
        assert f(Tensor(1)).item() == k * k
