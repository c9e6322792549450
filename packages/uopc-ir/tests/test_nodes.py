import copy
import math
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import uopc.ir
from uopc.ir import AddrSpace, AxisType, Ops, UOp, UOpError, dtypes, parse, range_, sink
from uopc.ir.interpreter import interpret

const = UOp.const
X, N = UOp.param(0, dtypes.f32, (2, 3)), UOp.param(1, dtypes.i32)
MEMORY = UOp.buffer(0, dtypes.f32, 4)


def test_equal_structure_is_one_node():
    assert UOp(Ops.ADD, [N, const(1)]) is N + 1
    assert UOp(Ops.PARAM, (), (1, dtypes.i32)) is N
    assert X.reshape([np.int64(6)]) is X.reshape((6,))
    assert X.reshape(6) is X.reshape((6,))
    assert X.permute(1, 0).expand(4, 3, 2) is X.permute([1, 0]).expand((4, 3, 2))
    assert const(np.bool_(True)) is const(True)
    assert (const(1) << N, const(8) >> N) == (1 << N, 8 >> N)
    assert N + 1 is not 1 + N


def test_constants_that_python_calls_equal_are_distinct():
    nodes = [UOp(Ops.CONST, arg=value) for value in (1, 1.0, True, 0.0, -0.0)]
    nodes += [const(1, dtypes.i64), const(1, dtypes.f64), const(0), const(False)]
    assert len(set(nodes)) == len(nodes)
    assert [UOp(node.op, node.src, node.arg) for node in nodes] == nodes
    assert math.copysign(1, const(-0.0).arg) == -1
    assert const(0, dtypes.f32) is const(0.0)


def test_a_constant_is_held_as_its_dtype_holds_it():
    assert const(0.1).arg == float(np.float32(0.1))
    assert const(0.1) is const(np.float32(0.1)) is const(const(0.1).arg)
    assert const(2**24 + 1, dtypes.f32).arg == 2**24
    assert const(1e39).arg == math.inf
    assert const(2**31).dtype is dtypes.i64
    assert const(-math.nan) is const(math.nan)
    assert math.copysign(1, const(-math.nan, dtypes.f16).arg) == 1


def test_types_are_inferred():
    total = X.permute((1, 0)).reduce(Ops.ADD, 1)
    assert (total.dtype, total.shape, total.addrspace) == (dtypes.f32, (3,), None)
    assert (X < 1).dtype is dtypes.bool
    choices = [(X < 1).where(*pair) for pair in ((0, 1), (0, 2**40), (1, 0.5), (True, False))]
    assert [x.dtype for x in choices] == [dtypes.i32, dtypes.i64, dtypes.f32, dtypes.bool]
    assert MEMORY.index(0).addrspace is AddrSpace.GLOBAL
    assert MEMORY.index(0).load().addrspace is None
    assert MEMORY.index(0).store(1).dtype is dtypes.void


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: X + const(1.0), "add: dtypes and shapes must be equal, got f32[2, 3], f32[]"),
        (lambda: N + const(1.0), "dtypes and shapes must be equal"),
        (lambda: N + 0.5, "0.5 does not fit i32"),
        (lambda: N + "1", "expected a bool, an int or a float, got str"),
        (lambda: N / N, "div: takes float operands, got i32"),
        (lambda: X // X, "floordiv: takes integer operands"),
        (lambda: -(N < 1), "a bool has no negative"),
        (lambda: const(256, dtypes.u8), "256 does not fit u8"),
        (lambda: const(1, dtypes.void), "not a dtype that has values"),
        (lambda: const([1]), "got list"),
        (lambda: UOp(Ops.CONST, (N,), 1), "const: takes 0 sources"),
        (lambda: UOp("ADD", (N, N)), "expected one of Ops"),
        (lambda: UOp(Ops.ADD, (N,)), "takes 2 sources, got 1"),
        (lambda: UOp(Ops.ADD, (N, 1)), "a source must be a UOp"),
        (lambda: UOp(Ops.ADD, (N, N), 1), "takes no argument"),
        (lambda: UOp(Ops.RESHAPE, (X,), [6]), "must be hashable"),
        (lambda: UOp(Ops.STACK, (X, N)), "stack: dtypes and shapes must be equal"),
        (lambda: N.where(N, N), "where: needs a bool"),
        (lambda: X.reshape((5,)), "(5,) does not suit the shape (2, 3)"),
        (lambda: UOp(Ops.SQRT, X), "the sources must be a tuple"),
        (lambda: X.reshape((-1,)), "-1 is out of range"),
        (lambda: X.expand((4, 3)), "does not suit"),
        (lambda: X.permute((0, 0)), "does not suit"),
        (lambda: X.shrink([(0, 3), (0, 3)]), "does not lie within"),
        (lambda: X.window(1, 4), "does not suit"),
        (lambda: X.index(0, 0, 0), "3 indices are too many"),
        (lambda: X.index(const(0.0)), "indices must be integers"),
        (lambda: X.reduce(Ops.ADD, 3), "cannot pop 3 axes"),
        (lambda: X.reduce(Ops.DIV, 1), "combines with ADD, MAX or MUL"),
        (lambda: UOp.param(0, dtypes.f32, (0,)).reduce(Ops.MAX, 1), "has no maximum"),
        (lambda: N.bitcast(dtypes.f64), "two number types of one size"),
        (lambda: UOp.variable("n", 2, 1), "[2, 1] is not a range"),
        (lambda: N.call(N), "body reads argument 1, but there are 1"),
        (lambda: X.call(N), "argument 0 of body must be f32[2, 3], got i32[]"),
        (X.load, "load: needs memory"),
        (lambda: MEMORY.index(0).store(N), "cannot store i32 in memory of f32"),
        (lambda: MEMORY.store(0).end(N), "must be distinct RANGEs"),
        (lambda: range_(const(2.0), 0), "the count must be an integer scalar"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_malformed_node_is_refused(build, message):
    with pytest.raises(UOpError, match=re.escape(message)):
        build()


def test_operators_mean_what_they_mean_in_numpy():
    def results(a, b):
        return [a - b, 3 - a, a - 3, -a, ~a, a // b, 7 % b, a <= b, a >= 0, a << 1, 5 ^ b]

    for kind, dtype in ((np.int8, dtypes.i8), (np.uint8, dtypes.u8)):
        a, b = np.int8([-128, -7, 0, 127]).astype(kind), np.int8([3, -2, 1, -1]).astype(kind)
        x, y = (UOp.param(slot, dtype, (4,)) for slot in (0, 1))
        found = interpret(sink(*results(x, y), x.minimum(y)), params=[a, b])
        np.testing.assert_equal(found, [*results(a, b), np.minimum(a, b)])
    nan = const(math.nan)
    assert interpret(sink(nan <= 1, nan >= 1, nan.eq(nan), nan.ne(nan))) == [0, 0, 0, 1]


def test_a_node_is_immutable_and_has_no_truth_value():
    with pytest.raises(AttributeError, match="immutable"):
        N.arg = 1
    with pytest.raises(TypeError, match="no truth value"):
        bool(N < 1)


def test_toposort_lists_sources_first_and_once():
    square = N * N
    assert (square + square * 2).toposort() == [
        N,
        square,
        const(2),
        square * 2,
        square + square * 2,
    ]
    call = square.call(X, const(1))
    assert call.toposort() == [N, square, X, const(1), call]
    assert call.toposort(enter_calls=False) == [X, const(1), call]


def test_replace_changes_the_given_fields():
    assert (N + 1).replace(op=Ops.MUL) is N * 1
    assert (N + 1).replace(src=[N, N]) is N + N
    assert const(1).replace(arg=2.0) is const(2.0)
    assert const(1, dtypes.i64).replace(arg=2) is const(2, dtypes.i64)
    assert const(1, dtypes.f64).replace(arg=0.1) is const(0.1, dtypes.f64)
    assert MEMORY.index(0).load().replace(arg=2).replace(arg=None).shape == ()


def test_substitution_is_simultaneous_and_leaves_bodies_alone():
    m = UOp.param(0, dtypes.i32)
    assert (m - N).substitute({m: N, N: m + N}) is N - (m + N)
    assert (m * 2).call(m).substitute({m: N}) is (m * 2).call(N)
    assert (N + 1).substitute({N: X, N + 1: m}) is m


def test_repr_is_short_whatever_the_graph():
    assert repr(X + X) == "<UOp ADD f32[2, 3]>"
    assert repr(const(2.5)) == "<UOp CONST 2.5 f32[]>"
    wide = sink(*map(const, range(1000)))
    wordy = N.reshape((1,) * 1000).check(const(True), "!" * 1000)
    assert len(repr(wide)) + len(repr(wordy)) < 250


def test_pickling_and_copying_give_the_same_node():
    graph = parse((Path(__file__).parent / "fixtures" / "version-1.uir").read_bytes())
    graph = sink(graph, const(-0.0, dtypes.f16), const(math.nan), range_(2, 0, AxisType.THREAD))
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        assert pickle.loads(pickle.dumps(graph, protocol)) is graph
    assert copy.copy(graph) is copy.deepcopy([graph])[0] is graph


def python(code, given=b""):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, input=given, capture_output=True, check=True)


def test_a_pickle_opens_in_another_process():
    graph = X * 0.1 + const(3, dtypes.u8).cast(dtypes.f32).expand(X.shape)
    code = "import pickle, sys, uopc.ir; print(uopc.ir.to_uir(pickle.load(sys.stdin.buffer)))"
    done = python(code, pickle.dumps(graph))
    assert parse(done.stdout) is graph
    assert not done.stderr


def test_importing_loads_only_the_standard_library():
    code = "import sys; old = set(sys.modules); import uopc.ir; print(*set(sys.modules) - old)"
    loaded = {name.partition(".")[0] for name in python(code).stdout.decode().split()}
    assert loaded - sys.stdlib_module_names == {"uopc"}


def test_every_public_name_is_documented():
    public = [getattr(uopc.ir, name) for name in uopc.ir.__all__]
    for cls in (uopc.ir.UOp, uopc.ir.UPat, uopc.ir.PatternMatcher):
        public += [value for name, value in vars(cls).items() if name[0] != "_" and callable(value)]
    assert [value for value in public if not value.__doc__] == []
