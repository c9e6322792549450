"""Deep graphs, memory and threads. benchmarks/ir.py shows that the time is linear."""

import gc
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from uopc.ir import (
    Ops,
    UOp,
    dtypes,
    gradient,
    node,
    parse,
    run,
    simplify,
    to_dot,
    to_python,
    to_uir,
    verify,
)

LENGTH = 100_000


@pytest.fixture
def no_leak():
    """Dropping a graph frees it at once, with no help from the cycle collector."""
    gc.collect()
    gc.disable()
    before = len(node._table)
    yield
    after = len(node._table)
    gc.enable()
    assert after == before


def test_a_long_chain_goes_through_everything_and_is_freed(no_leak):
    chain = expected = x = UOp.param(0, dtypes.f32)
    for _ in range(LENGTH // 2):
        chain, expected = chain * 1 + x, expected + x
    assert len(chain.toposort()) > LENGTH
    assert simplify(chain) is expected
    (slope,) = gradient(chain, [x])
    assert to_python(run(slope)) == LENGTH // 2 + 1
    assert parse(to_uir(chain)) is chain
    assert pickle.loads(pickle.dumps(chain)) is chain
    assert to_python(run(expected.call(UOp.const(1.0)))) == LENGTH // 2 + 1
    verify(chain, "shaped")


@pytest.mark.parametrize(
    "step",
    [
        lambda x, k: x + 1,
        lambda x, k: x * 31 + 7,
        lambda x, k: x + x,
        lambda x, k: x + UOp.variable(f"v{k}", 0, 1),
        lambda x, k: (x * 5 + 3) % 1024,
        lambda x, k: (x + k) // 2,
        lambda x, k: (x < k).where(x, 1),
        lambda x, k: x.reshape((1,)).pad([(1, 0)]).flip([0]).index(0),
    ],
)
def test_long_integer_chains_simplify(step, no_leak):
    chain = UOp.variable("x", 0, 1000)
    for k in range(3000):
        chain = step(chain, k)
    values = {leaf: UOp.const(1) for leaf in chain.toposort() if leaf.op is Ops.VAR}
    assert run(simplify(chain // 4).substitute(values)) is run((chain // 4).substitute(values))


def test_drawing_and_failing_leave_nothing_behind(no_leak):
    assert "123456" in to_dot(UOp.const(123456) + 1)
    try:
        parse("%a = const 654321\n%b = add %a, 0.5")
    except ValueError as error:
        assert "does not fit" in str(error)


def test_threads_that_race_to_build_and_free_nodes_agree(no_leak):
    threads = 4
    meeting = threading.Barrier(threads, timeout=60)
    shared = [None] * threads

    def work(me):
        for turn in range(40):
            i, j = UOp.variable("i", 0, turn + 1), UOp.variable("j", 0, 7)
            for k in range(20):
                assert simplify((i * 8 + j + 8 * k) // 8 - k) is i
            shared[me] = [i * k + j for k in range(50)]
            meeting.wait()
            assert shared[me] == shared[0]
            meeting.wait()
            shared[me] = None

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(work, range(threads)))
    finally:
        sys.setswitchinterval(interval)
