"""Making, reading and assigning tensors, and Python's protocols."""

import copy
import math
import pickle
import sys
import weakref

import numpy as np
import pytest

from uopc.ir import Ops, UOp, range_, sink
from uopc.ir.interpreter import interpret
from uopc.tensor import Tensor, custom_kernel, dtypes, get_rng_state, jit, plan, set_rng_state


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        (1.5, dtypes.f32),
        ([1, 2], dtypes.i64),
        ([1, 2.5], dtypes.f32),
        ([True], dtypes.bool),
        ([], dtypes.f32),
        (range(3), dtypes.i64),
        (np.float64(2), dtypes.f32),
        (np.uint64([7]), dtypes.u64),
        (np.float16([1.5]), dtypes.f16),
        (np.uint16([65535]), dtypes.u16),
        (np.arange(6, dtype=">i2").reshape(2, 3).T, dtypes.i16),
        (np.broadcast_to(np.float32(2), (2, 2)), dtypes.f32),
        ([Tensor([1.0]), Tensor([2.0])], dtypes.f32),
    ],
)
def test_data_keeps_its_elements_and_gets_a_dtype(data, dtype):
    tensor = Tensor(data)
    assert (tensor.dtype, tensor.tolist()) == (dtype, np.asarray(data).tolist())


@pytest.mark.parametrize(
    ("data", "dtype", "error", "message"),
    [
        ([2**31], dtypes.i32, OverflowError, "2147483648 does not fit i32"),
        ([2**70], None, OverflowError, "does not fit i64"),
        ([2**63, -1], None, OverflowError, "does not fit i64"),
        ([2**63, -1], dtypes.i64, OverflowError, "does not fit i64"),
        ([-1], dtypes.u8, OverflowError, "-1 does not fit u8"),
        ([math.nan], dtypes.i32, OverflowError, "nan does not fit i32"),
        ([[1], [1, 2]], None, ValueError, "unequal lengths"),
        (np.ma.array([1, 2], mask=[0, 1]), None, ValueError, "masked"),
        ("12", None, TypeError, "expected real numbers"),
        ([1j], None, TypeError, "expected real numbers"),
        ([None], None, TypeError, "expected numbers, got a NoneType"),
        ([1], np.float32, TypeError, "dtype must be one of dtypes"),
    ],
)
def test_data_that_would_be_lost_is_refused(data, dtype, error, message):
    with pytest.raises(error, match=message):
        Tensor(data, dtype)


def test_the_widest_integers_are_exact():
    assert Tensor([2**64 - 1, 1], dtypes.u64).tolist() == [2**64 - 1, 1]
    assert Tensor([-(2**63), 2**63 - 1], dtypes.i64).tolist() == [-(2**63), 2**63 - 1]


def test_bf16_is_rounded_once():
    tie = 1 + 2**-8
    got = Tensor([tie, tie + 2**-40, 3 * tie - 2, 1e39, -0.0, math.nan], dtypes.bf16).numpy()
    want = np.float32([1, 1 + 2**-7, 1 + 2**-6, math.inf, -0.0, math.nan])
    assert got.tobytes() == want.tobytes()


def test_an_array_from_a_tensor_is_a_copy():
    x = Tensor([1.0, 2.0])
    x.numpy()[:] = 0
    np.asarray(x)[:] = 0
    np.from_dlpack(x).copy()[:] = 0
    assert x.tolist() == np.from_dlpack(x).tolist() == [1, 2]
    with pytest.raises(ValueError, match="without a copy"):
        np.asarray(x, copy=False)
    with pytest.raises(BufferError, match="bf16"):
        np.from_dlpack(Tensor([1.0], dtypes.bf16))


def test_an_array_on_the_left_gives_a_tensor():
    x = Tensor([1.0, 2.0])
    for result in (np.float32([2, 2]) * x, np.float32(2) * x):
        assert isinstance(result, Tensor) and result.tolist() == [2, 4]


def test_python_protocols():
    x = Tensor([[3], [4]])
    assert (len(x), int(x[0]), float(x[1]), [5, 6][Tensor(1)]) == (2, 3, 4.0, 6)
    assert f"{Tensor(0.5):.2f}" == "0.50"
    assert repr(Tensor([1.5], dtypes.f16, True)) == (
        "Tensor([1.5], dtype=dtypes.f16, requires_grad=True)"
    )
    assert {x: 1}[x] == 1
    for misuse, message in [
        (lambda: bool(x), "ambiguous"),
        (x.item, r"one element, got the shape \(2, 1\)"),
        (lambda: len(Tensor(1)), "no length"),
        (lambda: [1][Tensor(0.0)], "one integer"),
        (lambda: Tensor([1], requires_grad=True), "only floats"),
        (lambda: Tensor([1], device="tpu"), "no device 'tpu'.*cpu"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            misuse()


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_of_a_parameter_is_another_parameter(duplicate):
    first = Tensor([1.5, 2.5], dtypes.bf16, requires_grad=True)
    second = duplicate(first)
    (second * 2).sum().backward()
    assert first.grad is None and second.grad.tolist() == [2, 2]
    second.assign(second + 1).realize()
    assert (first.tolist(), second.tolist()) == ([1.5, 2.5], [2.5, 3.5])


def test_uop_is_the_graph_of_the_expression():
    graph = (Tensor([1.0, 2.0]) * 3).sum().uop
    assert interpret(graph, [np.float32([1, 2])]) == 9
    assert Tensor([1.0, 2.0]).uop.op is Ops.BUFFER


def storage(tensor):
    return weakref.ref(tensor.realize()._value.data)


def test_an_assign_overwrites_storage_that_nothing_else_reaches():
    x = Tensor([1.0, 2.0])
    before = storage(x)
    assert storage(x.assign(x + 1))() is before()
    x += 1
    assert storage(x)() is before() and x.tolist() == [3, 4]


@pytest.mark.parametrize("jitted", [False, True])
@pytest.mark.parametrize(
    "keep", [Tensor.detach, Tensor.clone, copy.copy, lambda x: x * 1, lambda x: x[None].realize()]
)
def test_an_assign_spares_storage_that_something_reaches(keep, jitted):
    x = Tensor([1.0, 2.0])

    def bump():
        x.assign(x + 1).realize()

    bump = jit(bump) if jitted else bump
    bump()
    kept = keep(x)
    bump()
    bump()
    assert (kept.numpy().ravel().tolist(), x.tolist()) == ([2, 3], [4, 5])


def test_an_assign_spares_storage_that_a_part_of_its_own_expression_reaches():
    x = Tensor([1.0, 2.0])
    half = x * 2
    x.assign(half + 1).realize()
    assert (half.tolist(), x.tolist()) == ([2, 4], [3, 5])


def test_two_tensors_can_trade_values():
    a, b = Tensor([1.0, 2.0]), Tensor([3.0, 4.0])
    old = a + 0.5
    a.assign(b + 0.5)
    b.assign(old)
    del old
    assert (a.tolist(), b.tolist()) == ([3.5, 4.5], [1.5, 2.5])


def test_assign_broadcasts_but_does_not_convert():
    x = Tensor([[1.0, 2.0], [3.0, 4.0]])
    assert x.assign(Tensor([5.0, 6.0])).tolist() == [[5, 6], [5, 6]]
    assert x.assign(0).tolist() == [[0, 0], [0, 0]]
    for wrong in (Tensor([1, 2]), Tensor([1.0, 2.0, 3.0])):
        with pytest.raises(ValueError, match=r"assign: a tensor of f32\[2, 2\] cannot take"):
            x.assign(wrong)


def test_a_failed_assign_is_taken_back_and_others_stand():
    good, bad = Tensor([1, 2]), Tensor([6, 8])
    good.assign(good + 1)
    bad.assign(bad + 1)
    bad.assign(bad // Tensor([1, 0]))
    with pytest.raises(ZeroDivisionError):
        bad.realize()
    assert (good.tolist(), bad.tolist()) == ([2, 3], [7, 9])


def test_state_that_nobody_reads_grows_no_chain():
    total, x = Tensor(0.0), Tensor(1.0)
    for _ in range(50):
        total.assign(total + x)
        (x + x).item()
    assert total.uop.src[0].op is Ops.BUFFER and total.item() == 50


def test_nothing_recurses_on_depth():
    leaf = Tensor([1.0], requires_grad=True)
    x = leaf
    for _ in range(5 * sys.getrecursionlimit()):
        x = x.reshape(1, 1).reshape(1)
    x.sum().backward()
    assert (x.item(), leaf.grad.item()) == (1, 1)
    leaf.assign(2.0)
    for _ in range(100_000):
        x = -x
    del x


def test_an_allocation_that_cannot_fit_is_a_memory_error():
    with pytest.raises(MemoryError, match="more bytes than a machine can address"):
        Tensor.ones(2**40, 2**40)
    with pytest.raises(MemoryError):
        (Tensor([1.0]).expand(1 << 46) + 1).realize()


def test_a_seed_repeats_the_draws_whenever_they_are_read():
    Tensor.manual_seed(3)
    first, second = Tensor.randn(4), Tensor.randn(4)
    state, third = get_rng_state(), Tensor.randn(4).tolist()
    Tensor.manual_seed(3)
    assert [Tensor.randn(4).tolist() for _ in range(2)] == [first.tolist(), second.tolist()]
    assert first.tolist() != second.tolist()
    Tensor.manual_seed(4)
    assert Tensor.randn(4).tolist() not in (first.tolist(), second.tolist())
    set_rng_state(state)
    assert Tensor.randn(4).tolist() == third


def running_sum(size):
    """out[i] = out[i - 1] * decay + x[i]."""
    out, x = UOp.buffer(0, dtypes.f32, size + 1), UOp.buffer(1, dtypes.f32, size)
    i = range_(size, 0)
    value = out.after(i).index(i).load() * UOp.param(2, dtypes.f32) + x.index(i).load()
    return sink(out.index(i + 1).store(value).end(i))


def test_a_loop_program_runs_on_tensors():
    start, x = Tensor([8.0, 0.0, 0.0]), Tensor([1.0, 2.0])
    scan = jit(lambda decay: custom_kernel(running_sum(2), start, x * 2, decay, name="scan") + 1)
    assert [scan(decay).tolist() for decay in (0.5, 1)] == [[9, 7, 8], [9, 11, 15]]
    assert start.tolist() == [8, 0, 0]
    assert plan(custom_kernel(running_sum(2), start, x, 0.5)).kernels


def test_a_loop_program_checks_its_arguments_and_has_no_gradient():
    with pytest.raises(ValueError, match=r"argument 1 of kernel must be f32\[2\], got f32\[3\]"):
        custom_kernel(running_sum(2), Tensor.zeros(3), Tensor.zeros(3), 0.5)
    x = Tensor([1.0, 2.0], requires_grad=True)
    result = custom_kernel(running_sum(2), Tensor.zeros(3), x, 0.5)
    with pytest.raises(ValueError, match="no derivative"):
        result.sum().backward()
