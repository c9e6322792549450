"""`x[mask]` and `nonzero`, whose counts are lengths: with `jit` and without."""

import pickle
import sys

import numpy as np
import pytest
from fuzz_scripts import interpreted
from jit_checks import counted

from uopc.tensor import Tensor, get_rng_state, jit
from uopc.tensor.lazy import operations
from uopc.tensor.plans import plan as plans

COUNTS = [3, 5, 0, 1, 8, 2]


def signs(positive, size=8):
    """A vector of whole numbers, of which so many are above 0."""
    order = np.random.default_rng(positive).permutation(size)
    return np.where(order < positive, order + 1, -order).astype("f")


def traces_over(function, arrays, reference=None, **options):
    """How many calls are traced. Each must give what NumPy does with the same code."""
    jitted, traces = counted(function, **options)
    for array in arrays:
        expected = np.asarray((reference or function)(array.copy()))
        np.testing.assert_array_equal(jitted(Tensor(array)).numpy(), expected, strict=True)
    return len(traces)


def written(x):
    x[x > 0] = x[x > 0] * 2
    return x


def selected_twice(x):
    y = x[x > 0]
    return y[y > 2]


SELECTIONS = {
    "elements": lambda x: x[x > 0] * 2,
    "a mask computed twice": lambda x: x[x > 0] * (x + 1)[x > 0],
    "two masks with equal counts": lambda x: x[x > 0] + x[-x < 0],
    "two masks": lambda x: x[x > 0].sum() - x[x < 0].sum(),
    "a mask of a selection": selected_twice,
    "assignment": written,
    "the count as a number": lambda x: x * x[x > 0].shape[0],
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_one_trace_serves_every_count(name):
    assert traces_over(SELECTIONS[name], map(signs, COUNTS), check=True) == 1


def test_without_jit_nothing_runs_until_a_shape_or_a_value_is_read(compiles):
    x = Tensor(signs(3))
    mask = x > 0
    doubled, total = (x[mask] + x[mask]).relu(), x[x < 0].sum() + 1
    assert not compiles
    assert (doubled.shape, type(len(doubled)), doubled.numel()) == ((3,), int, 3)
    x.assign(0.0)
    assert (sorted(doubled.tolist()), total.item()) == ([2, 4, 6], -24)


def test_a_new_count_builds_no_operation(monkeypatch):
    w = Tensor([2.0] * 8, requires_grad=True)

    def step(count):
        w.grad, x = None, Tensor(signs(count))
        (x * w)[x > 0].relu().sum().backward()
        assert w.grad.tolist() == np.maximum(signs(count), 0).tolist()

    for count in (2, 3, 4, 5):
        step(count)
    monkeypatch.setattr(operations, "build_operation", None)
    step(7)


@pytest.mark.parametrize(
    "use",
    [
        lambda y: y + Tensor([1.0, 2.0, 3.0]),
        lambda y: y[1:],
        lambda y: Tensor.zeros(3).assign(y),
        lambda y: pickle.loads(pickle.dumps(y)),
        lambda y: y.sort()[0],
        lambda y: y.sum().item() * y,
        jit(lambda y: y * 2),
    ],
)
def test_a_waiting_selection_serves_as_any_tensor(use):
    x = Tensor(signs(3))
    assert use(x[x > 0]).tolist() == use(Tensor(signs(3)[signs(3) > 0])).tolist()


def test_no_method_shows_that_a_selection_was_waiting():
    def outcome(name, is_settled):
        Tensor.manual_seed(0)
        y = (x := Tensor(signs(3)))[x > 0]
        if is_settled:
            len(y)
        try:
            found = getattr(y, name)
            return repr(found() if callable(found) else found)
        except (TypeError, ValueError, RuntimeError, IndexError) as error:
            return repr(error)

    with interpreted():
        for name in ["__index__", *[name for name in dir(Tensor) if name[0] != "_"]]:
            assert outcome(name, False) == outcome(name, True), name


def test_ctrl_c_cannot_leave_a_freed_selection_waiting(monkeypatch):
    """The next value at its address would be given its operation."""

    def interrupt(frame, event, argument):
        if event == "call":
            raise KeyboardInterrupt

    selected = (x := Tensor(signs(3)))[x > 0]
    address = id((doubled := selected * 2)._value)
    assert address in operations.PENDING
    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)
    sys.setprofile(interrupt)
    del doubled
    sys.setprofile(None)
    assert address not in operations.PENDING


def test_errors_name_real_sizes_and_spare_other_selections():
    x = Tensor(signs(3))
    with pytest.raises(ValueError, match=r"\(3,\)"):
        x[x > 0] + x
    broken, many = x[x[Tensor([9] * 8)] > 0], [x[x > 0] for _ in range(20)]
    assert [jit(lambda y: y.sum())(y).item() for y in many[::19]] == [6, 6]
    with pytest.raises(IndexError):
        len(broken)


@pytest.mark.parametrize("density", [0, 0.3, 1])
def test_the_positions_in_a_long_mask(density):
    mask = np.random.default_rng(0).random(1003) < density
    assert Tensor(mask).nonzero().tolist() == np.argwhere(mask).tolist()


def test_sizes_and_counts_change_together():
    shapes = [(3, 2, 4), (5, 3, 4), (0, 4, 4), (9, 6, 4), (0, 0, 4)]
    arrays = [
        signs(count, rows * columns).reshape(rows, columns) for count, rows, columns in shapes
    ]
    assert traces_over(lambda x: (x > 0).nonzero(), arrays, lambda a: np.argwhere(a > 0)) == 2


def test_each_branch_on_a_count_gets_a_replay():
    def f(x):
        y = x[x > 0]
        return y.max() if y.shape[0] else x.sum()

    assert traces_over(f, map(signs, [*COUNTS, 0, 4])) == 2


def test_the_maximum_of_nothing_is_an_error_that_changes_nothing():
    calls = Tensor(0)

    @jit
    def f(x):
        calls.assign(calls + 1)
        return x[x > 0].max()

    assert f(Tensor(signs(3))).item() == 3
    with pytest.raises(ValueError, match="max"):
        f(Tensor(signs(0)))
    assert (f(Tensor(signs(5))).item(), calls.item()) == (5, 2)


def test_code_that_cannot_be_replayed_sees_real_counts():
    seen = []

    def logs(x):
        seen.append((y := x[x > 0]).shape[0])
        return y * 2

    traces_over(logs, map(signs, COUNTS), SELECTIONS["elements"])
    assert (seen, set(map(type, seen))) == (COUNTS, {int})
    traces_over(lambda x: x * len(x[x > 0]), map(signs, COUNTS * 2))


def test_a_random_mask_is_that_of_the_plain_function():
    def program(wrap):
        Tensor.manual_seed(0)
        f = wrap(lambda x: (x + (noise := Tensor.randint(0, 9, (8,))))[noise > 4])
        return [f(Tensor(signs(3))).tolist() for _ in range(4)], get_rng_state().item()

    def unprovable(function):
        return jit(lambda x: (print(end=""), function(x))[1])

    assert program(jit) == program(unprovable) == program(lambda function: function)


@pytest.mark.parametrize("way", ["plain", "backward inside", "backward outside"])
def test_a_loss_over_a_selection_has_its_gradient_and_stops_compiling(way, compiles):
    w = Tensor([2.0] * 8, requires_grad=True)

    def loss(x):
        return (y := x * w)[y > 0].square().mean()

    def step(x):
        w.grad = None
        loss(x).backward()

    loss = jit(loss) if way == "backward outside" else loss
    step = jit(step) if way == "backward inside" else step
    for number, count in enumerate([3, 5, 6, 2, 7, 4]):
        made, x = len(compiles), signs(count)
        step(Tensor(x))
        np.testing.assert_allclose(w.grad.numpy(), 4 * np.maximum(x, 0) ** 2 / count, rtol=1e-6)
        assert number < 3 or len(compiles) == made


@pytest.mark.parametrize("wrap", [jit, lambda function: function], ids=["jit", "plain"])
def test_routed_layers_compute_each_product_once(wrap, monkeypatch):
    weight, layers = Tensor(np.roll(np.eye(16, dtype="f"), 1, 0)), 4

    @wrap
    def routed(x):
        for _ in range(layers):
            x = x @ weight
            x = x + x[x[:, 0] > 0].sum()
        return x

    x = Tensor(signs(20, 128).reshape(8, 16))
    routed(x).realize()
    flops, run = [], plans.Plan._run

    def counting(plan, *arguments):
        flops.extend(kernel.flops for kernel in plan.kernels)
        run(plan, *arguments)

    monkeypatch.setattr(plans.Plan, "_run", counting)
    routed(x).realize()
    assert sum(each >= 2 * 8 * 16 * 16 for each in flops) == layers
