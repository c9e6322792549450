"""`torch.compile(f, backend="uopc")` does what `f` does, whatever it is called with."""

import copy
import gc
import threading
import warnings
import weakref

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402

from uopc.pytorch import frozen, operators  # noqa: E402
from uopc.pytorch.options import Options  # noqa: E402
from uopc.tensor.context.config import Changes  # noqa: E402
from uopc.tensor.plans import setups  # noqa: E402

close = torch.testing.assert_close


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def compiled(function, dynamic=None, fullgraph=True, **options):
    options = {"strict": True, **options}
    return torch.compile(
        function, backend="uopc", dynamic=dynamic, fullgraph=fullgraph, options=options
    )


@pytest.fixture
def runs():
    """Each run of a plan."""
    seen = []
    with Changes(watcher=seen.append):
        yield seen


def address(buffer):
    return torch.frombuffer(buffer.view(), dtype=torch.uint8).data_ptr()


def gradients(result, inputs):
    results = result if isinstance(result, tuple) else (result,)
    return torch.autograd.grad(sum(y.square().sum() for y in results), inputs, retain_graph=True)


def test_a_call_is_one_plan_on_pytorchs_own_memory(runs):
    x, w = torch.randn(600, 5), torch.randn(500, 5)
    large, small = compiled(lambda x, w: ((x @ w.T).T, x.sum(1)))(x, w)
    close((large, small), ((x @ w.T).T, x.sum(1)), check_stride=True)
    (run,) = runs
    assert {*map(address, run.inputs)} == {x.data_ptr(), w.data_ptr()}
    assert {large.data_ptr(), small.data_ptr()} <= {*map(address, run.outputs)}


def test_results_outlive_later_calls_and_inputs_are_not_kept():
    double, x = compiled(lambda x: x * 2), torch.ones(1 << 19)
    first, reference = double(x)[5:], weakref.ref(x)
    del x
    gc.collect()
    for _ in range(3):
        double(torch.zeros(1 << 19))
    assert reference() is None
    assert first.eq(2).all()


@pytest.mark.parametrize("dynamic", [False, True])
def test_any_strides_give_eagers_values_and_strides(dynamic):
    def f(x):
        return x.tanh(), x.sum(0)

    ours, base = compiled(f, dynamic), torch.randn(12, 14)
    raw = bytearray(1) + base.numpy().tobytes()
    misaligned = torch.frombuffer(raw, dtype=torch.float32, offset=1)[:24].view(4, 6)
    overlapping = base.flatten().unfold(0, 6, 2)[:5]
    for x in (base.T, base[1::3, 3::2], base[5, 2:8].expand(4, 6), overlapping, misaligned):
        close(ours(x), f(x), check_stride=True)


def test_results_share_memory_only_where_eagers_do():
    def f(x):
        y = x + 1
        return y, x + 1, x.clone(), y[1:].T, x[0]

    x = torch.randn(3, 4)
    y, twin, clone, view, row = results = compiled(f)(x)
    close(results, f(x), check_stride=True)
    assert len({each.data_ptr() for each in (x, y, twin, clone)}) == 4
    assert (view.data_ptr(), row.data_ptr()) == (y[1].data_ptr(), x.data_ptr())


def test_as_strided_sees_the_memory_that_eager_would():
    def f(x):
        return (x.T * 2).as_strided((2, 2), (1, 3), 1) + x.as_strided((2, 2), (7, 1))

    x = torch.randn(5, 7)[1:4, :4]
    close(compiled(f)(x), f(x))


def test_updates_are_made_in_place_and_after_all_reads(runs):
    def f(table, other, rows):
        before = table * 3
        other.add_(table)
        table.sqrt_()
        table[rows] = 0.5
        return before, table

    theirs = torch.rand(4, 19) + 1, torch.rand(19, 4).T
    ours, rows = copy.deepcopy(theirs), torch.tensor([-2, 1])
    results = compiled(f)(*ours, rows)
    close((results, ours), (f(*theirs, rows), theirs))
    assert results[1] is ours[0]
    assert any(output.reuses is not None for output in runs[0].program.outputs)


def test_an_update_is_right_when_its_inputs_come_to_overlap():
    def f(a, b):
        a.copy_(a + b)

    ours, x = compiled(f), torch.randn(40, 40)
    ours(torch.randn(40, 40), torch.randn(40, 40).T)
    wanted = x + x.T
    ours(x, x.T)
    close(x, wanted)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("starts", [[(0, 8), (0, 2), (3, 1)], [(0, 2), (1, 2), (0, 8), None]])
def test_an_update_shows_in_whatever_inputs_overlap_it_in_that_call(starts, dynamic):
    def f(a, b):
        return a.mul_(2) + b

    def call(function, pair):
        x = torch.arange(14.0)
        inputs = [x[at : at + 6] for at in pair] if pair else (x[:6], torch.ones(6))
        return function(*inputs), x

    ours = compiled(f, dynamic)
    for pair in starts * 2:
        close(call(ours, pair), call(f, pair))


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_backward_pass_sees_a_buffer_as_it_was_before_its_update(dynamic):
    def f(x, early, late):
        y = (x * early.add_(1) * late.T.clone()).sin()
        late.mul_(3)
        return y

    x, theirs = torch.randn(3, 2, requires_grad=True), (torch.randn(3, 2), torch.randn(2, 3))
    ours = copy.deepcopy(theirs)
    got, wanted = compiled(f, dynamic)(x, *ours), f(x, *theirs)
    close((gradients(got, x), ours), (gradients(wanted, x), theirs))


def test_an_overlap_that_cannot_be_traced_is_an_error():
    ours, x = compiled(lambda a, b, scale: a.mul_(scale) + b, fullgraph=False), torch.ones(14)
    for scale in (0.5, 0.25):
        ours(x[:6], x[8:], scale)
    with pytest.raises(RuntimeError, match="overlaps others in a new way"):
        ours(x[:6], x[2:8], 0.75)


def test_a_gradient_may_be_only_marked_as_zero_or_as_negated():
    ours, x = compiled(lambda x: x.sin()), torch.randn(1, requires_grad=True)
    for after in (torch.sgn, lambda y: (torch.complex(y.detach(), y).conj() * (2 + 3j)).real):
        close(gradients(after(ours(x)), x), gradients(after(x.sin()), x))
    close(torch.autograd.grad(ours(x), x, torch.tensor([1j]).conj().imag)[0], -x.cos())


def test_an_update_of_a_slice_changes_only_the_slice():
    theirs = torch.randn(6, 8)
    ours = theirs.clone()
    compiled(lambda x: x.mul_(2))(ours[1::2, 2:7])
    theirs[1::2, 2:7].mul_(2)
    close(ours, theirs)


def test_an_update_reaches_memory_that_is_not_aligned():
    x = torch.frombuffer(bytearray(41), dtype=torch.float32, offset=1)
    compiled(lambda x: x.add_(2))(x)
    assert x.tolist() == [2] * 10


def test_an_assertion_about_elements_holds():
    def f(x):
        torch._assert_async((x > 0).all(), "not positive")
        return x.log()

    close(compiled(f)(torch.ones(3)), torch.zeros(3))
    with pytest.raises(RuntimeError, match="not positive"):
        compiled(f)(-torch.ones(3))


def test_a_failed_call_raises_as_eager_does_and_changes_nothing():
    def f(state, table, rows, divisor):
        state.add_(1)
        return functional.embedding(rows, table), rows // divisor

    ours, state, table = compiled(f), torch.zeros(3), torch.randn(4, 3)
    with pytest.raises(IndexError):
        ours(state, table, torch.tensor([1, 4]), torch.tensor(1))
    with pytest.raises(RuntimeError):
        ours(state, table, torch.tensor([1, 3]), torch.tensor(0))
    assert not state.any()


def test_changing_sizes_share_plans(compiles):
    def f(x, n):
        return x.mean(1), x.softmax(1)[:, 1:] / (x.shape[1] + 1), x[:, ::2] + n

    ours = compiled(f, dynamic=True)
    for at, shape in enumerate([(3, 17), (5, 33), (9, 12), (4, 100)]):
        x = torch.randn(shape, requires_grad=True)
        got, wanted = ours(x, 50 + at), f(x, 50 + at)
        close((got, gradients(got, x)), (wanted, gradients(wanted, x)))
    assert len(compiles) == 2


def test_so_do_sizes_that_are_scaled_by_a_float(compiles):
    def f(x):
        return functional.interpolate(x, scale_factor=1.5)

    ours = compiled(f, dynamic=True)
    for length in (20, 27, 34):
        x = torch.randn(1, 1, length)
        close(ours(x), f(x))
    assert len(compiles) == 1


def test_sizes_that_outgrow_a_plan_or_settle_get_another(compiles):
    ours = compiled(lambda x, n: x.sum() * n, dynamic=True)
    for size, n in [(20, 3), (30, 4), (5000, 5), (20, -7), (20, -8), *[(40, 20)] * 20]:
        assert ours(torch.ones(size), n) == size * n
    assert len(compiles) == 4


def test_a_changing_float_is_neither_stale_nor_compiled_again(compiles):
    ours, x = compiled(lambda x, scale: x * scale + 1), torch.randn(9)
    for scale in (1.5, 0.25, 0.75, 2.0, 3.0):
        close(ours(x, scale), x * scale + 1)
    assert len(compiles) == 2


def test_numbers_and_sizes_that_depend_on_elements(compiles):
    def f(x):
        return (x[x > 0] * x.sum().item()).exp().sum()

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ours = compiled(f, strict=False)
        for x in torch.randn(5, 40) / 10:
            close(ours(x), f(x))
    assert len(compiles) <= 3


def test_an_operation_that_uopc_lacks_is_left_to_pytorch_and_named_once():
    def f(x):
        y = torch.linalg.inv(x @ x.T + torch.eye(3)).T * 2
        torch._dynamo.graph_break()
        return torch.linalg.inv(y).relu() + x[:, :3]

    x = torch.randn(3, 5)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        close(compiled(f, fullgraph=False, strict=False)(x), f(x))
    assert sum("linalg_inv_ex" in str(each.message) for each in caught) == 1
    with pytest.raises(Exception, match=r"uopc cannot compile aten\.linalg_inv_ex"):
        compiled(f, fullgraph=False)(x)


def test_so_is_one_that_turns_out_not_to_convert(monkeypatch):
    def refuse(call, x):
        raise operators.Unsupported("not today")

    def f(x, state):
        y = (x + 1).T.relu()[1:]
        state.add_(y.sum())
        return y * 2, (x + 1).T

    monkeypatch.setitem(operators.registry.OPERATORS, "relu", refuse)
    x, ours, theirs = torch.randn(3, 4), torch.zeros(2), torch.zeros(2)
    lenient = compiled(f, strict=False)
    with pytest.warns(UserWarning, match="aten.relu.*not today"):
        for _ in range(2):
            close((lenient(x, ours), ours), (f(x, theirs), theirs))
    with pytest.raises(NotImplementedError, match="not today"):
        compiled(f)(x, ours)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"stirct": True}}, "no option 'stirct'"),
        ({"options": {"freeze": "no"}}, "True or False"),
        ({"mode": "max-autotune"}, "no mode"),
    ],
)
def test_unknown_options_are_errors(settings, message):
    with pytest.raises(Exception, match=message):
        torch.compile(lambda x: x + 1, backend="uopc", **settings)(torch.ones(2))


def test_dropout_follows_the_seed_and_its_gradient_has_the_same_mask():
    ours = compiled(lambda x: (functional.dropout(x, 0.25), functional.dropout(x, 0.25)))
    x = torch.ones(4000, requires_grad=True)
    torch.manual_seed(1)
    (first, beside), (second, _) = ours(x), ours(x)
    torch.manual_seed(1)
    assert torch.equal(ours(x)[0], first)
    assert not torch.equal(first, second) and not torch.equal(first, beside)
    assert 0.2 < first.eq(0).float().mean() < 0.3
    close(torch.autograd.grad(first.sum(), x)[0], first)


def test_training_follows_eager_with_its_buffers():
    layers = nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 3, 1)
    theirs = nn.Sequential(*layers, nn.Flatten(), nn.Linear(48, 5))
    ours, x = copy.deepcopy(theirs), torch.randn(3, 2, 6, 6)
    for model, forward in ((theirs, theirs), (ours, compiled(ours))):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for _ in range(3):
            optimizer.zero_grad()
            forward(x).square().mean().backward()
            optimizer.step()
    close(ours.state_dict(), theirs.state_dict())


def test_weights_are_read_at_every_call():
    model, x = nn.Linear(64, 96), torch.randn(32, 64)
    ours = torch.no_grad()(compiled(model))
    for _ in range(4):
        close(ours(x), model(x))
        model.weight.data.mul_(1.5)  # No version counter sees this,
        model.bias.data = torch.randn(96)  # nor this.


def test_frozen_models_of_one_class_keep_their_own_weights():
    models, x = [nn.Linear(128, 192) for _ in range(2)], torch.randn(48, 128)
    ours = [compiled(model, freeze=True) for model in models]
    with torch.inference_mode():
        for _ in range(4):
            close([each(x) for each in ours], [each(x) for each in models])
            x = x * 0.5


def test_a_frozen_weight_is_packed_once_and_freed_with_its_model(monkeypatch):
    packings, run = [], setups._Maker.run
    monkeypatch.setattr(setups._Maker, "run", lambda *given: packings.append(1) or run(*given))
    model, x = nn.Linear(128, 192), torch.randn(48, 128)
    ours = torch.no_grad()(compiled(model, freeze=True))
    for _ in range(3):
        close(ours(x), model(x))
    assert len(packings) == 1
    model.load_state_dict(nn.Linear(128, 192).state_dict())
    close(ours(x), model(x))
    kept = weakref.ref(frozen._FROZEN[id(model.weight)].value.keeper)
    del model, ours
    torch.compiler.reset()
    gc.collect()
    assert kept() is None


def test_autocast_gives_eagers_dtypes():
    model, x = nn.Sequential(nn.Linear(16, 24), nn.LayerNorm(24)), torch.randn(5, 16)
    with torch.autocast("cpu", torch.bfloat16):
        got, wanted = compiled(model)(x), model(x)
    close(got, wanted, atol=0.02, rtol=0.02)
    close(
        *[torch.autograd.grad(y[:, 0].sum(), model[0].bias) for y in (got, wanted)],
        atol=0.05,
        rtol=0.02,
    )


def test_a_plan_has_as_many_threads_as_pytorch(runs):
    ours, before = compiled(lambda x: x.exp()), torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            ours(torch.ones(8))
    finally:
        torch.set_num_threads(before)
    assert [run.program.target.threads for run in runs] == [1, 3]


def test_threads_may_call_one_function_at_once():
    ours, wrong = compiled(lambda x: x.cumsum(0), dynamic=True), []
    ours(torch.ones(20))

    def work(first):
        for size in range(first, 200, 3):
            wrong.extend([size] * (ours(torch.ones(size))[-1] != size))

    threads = [threading.Thread(target=work, args=(first,)) for first in (20, 21, 22)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong


@pytest.mark.parametrize(
    ("beside", "given", "wanted"),
    [
        *[(None, None, "bf16"), ("conv", None, None), (None, "exact", "exact")],
        *[("mm", None, "fast"), ("attention", None, "fast"), ("sum", None, "fast")],
    ],
)
def test_products_in_bf16_may_use_its_instructions_and_those_in_f32_keep_their_bits(
    monkeypatch, beside, given, wanted
):
    def function(x):
        with torch.autocast("cpu", torch.bfloat16):
            y = x @ x
        image = x[None, None]
        if beside == "attention":
            return y, functional.scaled_dot_product_attention(image, image, image)
        if beside == "sum":
            return y, (x[:, None] * x).sum(2)
        return y, x @ x if beside == "mm" else torch.conv2d(image, image) if beside else None

    seen, choose, x = [], Options.precision_of, torch.randn(8, 8)
    monkeypatch.setattr(Options, "precision_of", lambda *a: seen.append(choose(*a)) or seen[-1])
    got = compiled(function, **({"precision": given} if given else {}))
    close(got(x), function(x))
    assert seen == [wanted]
