"""`settings(schedule=...)`: which kernels get a schedule, what is refused, and the caches."""

import base64
import dataclasses
import gzip
import pickle
import re

import numpy as np
import pytest

from uopc.ir.abi import Target
from uopc.lower import Opts, lower
from uopc.tensor import Tensor, explain, export, jit, no_grad, plan, settings
from uopc.tensor.plans import cache, programs

each_way = pytest.mark.parametrize("wrap", [lambda f: f, jit], ids=["plain", "jit"])
TILED = Opts(upcast={0: 3, 1: 4}, tile={1: 8}, thread=1, unroll=2, pack=(1,))


def integers(*shape):
    """Their sums are exact in any order."""
    return np.random.default_rng(len(shape)).integers(-4, 5, shape).astype("f")


def schedules(*tensors):
    return [kernel.schedule for kernel in plan(*tensors).kernels]


def asked(*tensors):
    seen = []
    with settings(schedule=seen.append):
        plan(*tensors)
    return list(dict.fromkeys(seen))


@pytest.fixture
def ran(monkeypatch):
    """The schedule of the first kernel of each plan that has run."""
    found = []
    run = cache.Plan._run

    def noted(self, *arguments):
        found.extend([kernel.schedule for kernel in self.kernels[:1]])
        return run(self, *arguments)

    monkeypatch.setattr(cache.Plan, "_run", noted)
    return found


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"upcast": {1: 0}}, "upcast of axis 1 must be a whole number of at least 1, got 0"),
        ({"tile": {0: 2.5}}, "tile of axis 0 must be a whole number"),
        ({"local": {"rows": 2}}, "local has axis 'rows', which is not a whole number"),
        ({"upcast": {0: 10**9}}, "1000000000 along axis 0, but a register tile holds at most"),
        ({"local": {0: 64, 1: 32}}, "32 along axis 1, but a block has at most 1,024 threads"),
        ({"unroll": 10**6}, "unroll of the summed axis must be a whole number from 1 to 256"),
        ({"depth": 0}, "depth along the summed axis"),
        ({"pack": (2,)}, "pack has operand 2"),
        ({"thread": 2}, "thread has axis 2, but the kernel r_5_7, of shape (5, 7), has 2 axes"),
        ({"tile": {-3: 4}}, "tile has axis -3"),
        ({"vector": 2}, "vector has axis 2"),
        ({"upcast": {1: 2, -1: 4}}, "upcast has axis 1 twice"),
    ],
)
@pytest.mark.parametrize("as_function", [False, True])
def test_an_illegal_schedule_names_the_axis_and_the_reason(fields, message, as_function):
    product = Tensor(integers(5, 6)) @ Tensor(integers(6, 7))

    def compute():
        with settings(schedule=(lambda _: Opts(**fields)) if as_function else Opts(**fields)):
            product.realize()

    with pytest.raises(ValueError, match=re.escape(message)):
        compute()


def test_what_is_no_schedule_is_refused():
    with pytest.raises(TypeError, match="must be an Opts or a function"):
        settings(schedule={"unroll": 2})
    with pytest.raises(TypeError, match="an Opts or None, got 4"), settings(schedule=lambda _: 4):
        (Tensor([1.0]) + 1).realize()


def test_a_schedule_is_a_value_that_cannot_change():
    sizes = {1: 4, 0: 2}
    opts = Opts(upcast=sizes, pack=[1])
    sizes[0] = 3
    assert {opts, pickle.loads(pickle.dumps(opts)), eval(repr(opts))} == {
        Opts({0: 2, 1: 4}, pack=(1,))
    }
    with pytest.raises(TypeError, match="cannot be changed"):
        opts.upcast[0] = 3


def test_the_axes_are_those_of_the_result():
    a, b = Tensor(integers(6, 5)), Tensor(integers(5, 8))
    for result in (a @ b, (a @ b).T, (a @ b).reshape(3, 1, 16), a.sum(1, keepdim=True), a + 1):
        assert [kernel.shape for kernel in asked(result)] == [result.shape]
    with settings(schedule=Opts(thread=0, tile={0: 1})):
        chunks = [plan(x).kernels[0].chunks for x in (a @ b, (a @ b).T, (a @ b).reshape(3, 16))]
    assert chunks == [6, 8, 3]


def test_operand_0_is_the_left_one():
    a, b = Tensor(integers(30, 100)), Tensor(integers(100, 50))
    x, w = Tensor(integers(1, 4, 12, 12)), Tensor(integers(20, 4, 3, 3))
    for result, sizes in ((a @ b, (3000, 5000)), (x.conv2d(w), (3600, 720))):
        for operand, size in enumerate(sizes):
            with settings(schedule=Opts(pack=(operand,))):
                assert 0 <= plan(result).kernels[0].scratch_bytes - 4 * size < 64


def test_one_schedule_is_for_the_kernels_that_have_its_axes():
    a, b = integers(7, 9), integers(9, 11)
    total = (Tensor(a) @ Tensor(b)).max()
    with settings(schedule=TILED):
        assert [x == TILED for x in schedules(total)] == [True, False]
        assert total.item() == (a @ b).max()


@each_way
def test_the_count_of_a_mask_needs_no_axes(wrap):
    a, run = integers(9, 6), wrap(lambda x: x[x[:, 0] > 0] @ x.T)
    with settings(schedule=TILED):
        for sign in (1, -1):
            expected = (sign * a)[sign * a[:, 0] > 0] @ (sign * a).T
            np.testing.assert_array_equal(run(Tensor(sign * a)).numpy(), expected)


def test_the_page_of_explain_has_the_schedule(tmp_path):
    x = Tensor(integers(6, 6))
    with settings(schedule=lambda _: TILED):
        explain(lambda: x @ x, path=tmp_path / "page.html")
    packed = re.search("[A-Za-z0-9+/=]{500,}", (tmp_path / "page.html").read_text("utf-8"))[0]
    assert repr(TILED) in gzip.decompress(base64.b64decode(packed)).decode()


def test_none_gives_the_default_and_a_scheduled_sum_keeps_its_axes():
    a, b = Tensor(integers(4, 40000)), Tensor(integers(40000, 8))
    results = (a @ b, a.softmax())
    with settings(threads=4):
        default = plan(*results).kernels
        with settings(schedule=lambda _: None):
            assert plan(*results).kernels == default
        with settings(schedule=TILED):
            assert (len(default) > 2, schedules(a @ b)) == (True, [TILED])


def test_the_default_schedule_of_a_product_can_be_given_back():
    product = Tensor(integers(300, 256)) @ Tensor(integers(256, 320))
    [default] = plan(product).kernels
    with settings(schedule=dataclasses.replace(default.schedule)):
        [given] = plan(product).kernels
    assert (given.chunks, given.scratch_bytes) == (default.chunks, default.scratch_bytes)
    assert given.src.count("for (") == default.src.count("for (")


def test_the_largest_schedules_compile_to_little_code():
    a, b = integers(70, 300), integers(300, 70)
    with settings(schedule=Opts(upcast={0: 63, 1: 65}, unroll=256, tile={0: 10**30})):
        product = Tensor(a) @ Tensor(b)
        copies = re.findall(r"unroll (\d+)", plan(product).kernels[0].src)
        assert set(copies) == {"65"}
        np.testing.assert_array_equal(product.numpy(), a @ b)


@each_way
def test_a_changed_function_meets_no_stale_plan(wrap, ran):
    a, chosen = integers(6, 6), [None]
    x, run = Tensor(a), wrap(lambda x: x @ x)
    with settings(schedule=lambda _: chosen[0]):
        for chosen[0] in (TILED, Opts(), TILED):
            for _ in range(3):
                np.testing.assert_array_equal(run(x).numpy(), a @ a)
                assert ran[-1] == chosen[0]


@each_way
def test_sizes_share_a_plan_only_while_they_get_the_same_schedule(wrap, ran):
    b, run = Tensor(integers(5, 9)), wrap(lambda x, y: x @ y)
    with settings(schedule=lambda kernel: Opts() if kernel.shape[0] == 23 else TILED):
        for rows in (20, 21, 22, 23, 24, 23):
            a = integers(rows, 5)
            np.testing.assert_array_equal(run(Tensor(a), b).numpy(), a @ b.numpy())
            assert ran[-1] == (Opts() if rows == 23 else TILED)


def test_the_disk_cache_is_keyed_on_the_answers(tmp_path, monkeypatch):
    x, chosen, lowered = Tensor(integers(6, 6)), [None], []
    lower = programs.uopc.lower.lower
    monkeypatch.setattr("uopc.lower.lower", lambda *a, **k: lowered.append(1) or lower(*a, **k))
    for as_function in (False, True):
        for chosen[0] in (TILED, Opts(), TILED, Opts()):
            cache.forget_plans()
            given = (lambda _: chosen[0]) if as_function else chosen[0]
            with settings(schedule=given, cache=tmp_path):
                assert schedules(x @ x) == chosen
    assert len(lowered) == 4


def test_an_export_has_the_schedule(tmp_path):
    x = Tensor(integers(14, 6))
    with settings(schedule=Opts(upcast={0: 7})):
        export(lambda x: x @ x.T, (x,), tmp_path / "model")
    assert any("unroll 7" in path.read_text() for path in (tmp_path / "model").glob("*.c"))


def test_a_convolution_inside_a_plan_has_its_own_axes():
    images = Tensor(integers(2, 5, 9, 11)).conv2d(Tensor(integers(7, 5, 3, 3)))
    assert asked(images.relu().max_pool2d(2))[0].shape == (2, 7, 7, 9)


@pytest.fixture
def network():
    """Two convolutions and two linear layers, whose weights are worth packing."""
    shapes = [(16, 16, 3, 3), (16, 16, 3, 3), (128, 256), (64, 128)]
    first, second, hidden, last = (Tensor(integers(*x) / 4, requires_grad=True) for x in shapes)
    images = Tensor(integers(3, 16, 8, 8))

    @no_grad()
    def run():
        features = images.conv2d(first).relu().conv2d(second).relu().reshape(3, -1)
        return (features @ hidden.T).relu() @ last.T

    return run


@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_a_function_that_gives_no_schedule_changes_nothing(network, precision):
    with settings(precision=precision):
        default = plan(network()).kernels
        with settings(schedule=lambda kernel: None):
            assert plan(network()).kernels == default


def test_the_kernels_beside_a_scheduled_one_stay_as_they_were(network):
    default, expected = plan(network()).kernels, network().numpy()
    with settings(schedule=lambda kernel: TILED if kernel.shape == (3, 64) else None):
        *others, last = plan(network()).kernels
        np.testing.assert_allclose(network().numpy(), expected, rtol=1e-5, atol=1e-2)
    assert last.schedule == TILED
    assert [kernel.src for kernel in others] == [kernel.src for kernel in default[:-1]]


def test_each_kernel_that_is_given_a_schedule_has_it(network):
    expected = network().numpy()
    for chosen in asked(network()):
        with settings(schedule=lambda kernel, chosen=chosen: TILED if kernel == chosen else None):
            assert schedules(network()).count(TILED) == 1
            np.testing.assert_allclose(network().numpy(), expected, rtol=1e-5, atol=1e-2)


@each_way
def test_the_second_size_may_get_another_schedule_than_a_typical_one(wrap, ran):
    right, run = integers(6, 9), wrap(lambda a, b: (a @ b) * 2)
    with settings(schedule=lambda kernel: Opts(upcast={0: min(kernel.shape[0], 64)})):
        for rows in (5, 3, 7):
            left = integers(rows, 6)
            assert (run(Tensor(left), Tensor(right)).numpy() == left @ right * 2).all()
    assert [opts.upcast[0] for opts in ran] == [5, 3, 7]


def test_lower_takes_a_schedule_only_inside_its_options():
    with pytest.raises(TypeError, match=r"Options\(schedule=...\), got Opts"):
        lower(Tensor([1.0]).exp().uop, Target(), TILED)
