"""`jit` does to tensors what the plain function does."""

import collections
import copy
import functools
import gc
import itertools
import pickle
import weakref

import numpy as np
import pytest
from jit_checks import counted, same_with_and_without

from uopc import nn
from uopc.tensor import Tensor, dtypes, eval_mode, is_training, jit, no_grad, settings
from uopc.tensor.jit.tracing import Trace


def unprovable(function):
    """The same function, but one whose Python code has to run each time."""
    calls = itertools.count()
    return lambda *args: (next(calls), function(*args))[1]


each_way = pytest.mark.parametrize("way", [lambda f: f, unprovable], ids=["replayed", "run"])


def test_shapes_dtypes_arguments_and_modes_select_the_plan():
    f, traces = counted(lambda x, k=1: x * k * (2 if is_training() else 3))
    for _ in range(2):
        assert f(Tensor([1.0])).tolist() == [2]
        assert f(Tensor([1.0, 2.0])).tolist() == [2, 4]
        assert f(Tensor([1])).dtype is dtypes.i64
        assert f(Tensor([1]), 1.0).dtype is dtypes.f32
        assert f(Tensor([1]), 1).dtype is dtypes.i64
        assert f(Tensor([1.0]), k=5).tolist() == [10]
        assert [np.signbit(f(Tensor([1.0]), k).item()) for k in (0.0, -0.0)] == [False, True]
        with eval_mode():
            assert f(Tensor([1.0])).tolist() == [3]
    assert len(traces) == 9


def test_arguments_and_results_may_be_nested():
    Pair = collections.namedtuple("Pair", "low high")
    f, traces = counted(lambda xs: {"pair": Pair(xs["a"][0] - 1, xs["b"] + 1), "rest": [None, 7]})
    for n in (1, 2):
        result = f({"a": [Tensor(n)], "b": Tensor(10 * n)})
        assert (result["pair"].low.item(), result["pair"].high.item()) == (n - 1, 10 * n + 1)
        assert result["rest"] == [None, 7]
    assert len(traces) == 1


def test_state_is_found_and_followed():
    scale, total = Tensor(2.0), Tensor(0.0)
    f, traces = counted(lambda x: total.assign(total + x * scale).clone())
    results = [f(Tensor(1.0)), f(Tensor(1.0))]
    scale.assign(scale * 5)
    total.assign(100.0)
    results.append(f(Tensor(1.0)))
    assert [result.item() for result in results] == [2, 4, 110]
    assert (total.item(), len(traces)) == (110, 1)


@each_way
def test_state_is_updated_in_place(way):
    cache = Tensor(np.zeros(8, "f"))
    storage = weakref.ref(cache._value.data)

    @jit
    @way
    def put(position, value):
        cache[position] = value

    for position in range(3):
        put(Tensor(position), Tensor(position + 1.0))
    assert cache.tolist() == [1, 2, 3, 0, 0, 0, 0, 0] and cache._value.data is storage()


def test_an_argument_may_be_assigned():
    f = jit(lambda x, y: x.assign(x + 1) * y)
    a, b = Tensor(1.0), Tensor(5.0)
    assert [f(a, b).item(), f(b, a).item(), f(a, a).item()] == [10, 12, 9]
    assert (a.item(), b.item()) == (3, 6)


def test_an_argument_that_is_also_state():
    def program(wrap):
        base, other = Tensor(1.0), Tensor(10.0)
        f = wrap(lambda x: base.assign(base * 2) + x)
        return [f(x).item() for x in (base, other, base, other, base)]

    assert same_with_and_without(program) == [4, 14, 16, 26, 64]


def test_state_can_trade_places_and_its_old_value_be_returned():
    def program(wrap):
        a, b = Tensor([1.0, 2.0]), Tensor([3.0, 4.0])

        @wrap
        def step():
            old = a.detach()
            a.assign(b)
            b.assign(old + b.flip(0))
            return old

        return [x.tolist() for x in (step(), step(), step(), a, b)]

    assert same_with_and_without(program)[:3] == [[1, 2], [3, 4], [5, 5]]


def test_a_constant_of_the_function_starts_anew_each_call():
    @jit
    def f(x):
        start = Tensor([1.0])
        return start.assign(start + x), Tensor([7.0])

    for _ in range(3):
        moved, constant = f(Tensor([1.0]))
        assert (moved.item(), constant.item()) == (2, 7)
        constant.assign(constant + 1).realize()


def test_a_tensor_that_the_function_keeps_is_kept():
    class Filter:
        def __init__(self):
            self.level, self.seen, self.offset = Tensor(0.0), [], None

        @jit
        def __call__(self, x):
            self.level = self.level * 0.5 + x
            self.seen.append(x)
            return self.level

    smooth = Filter()
    assert [smooth(Tensor(x)).item() for x in (4.0, 2.0, 1.0)] == [4, 4, 3]
    assert [x.item() for x in smooth.seen] == [4, 2, 1]


def test_state_may_be_made_by_the_first_call():
    state = {}

    def count():
        if not state:
            state["count"] = Tensor.zeros(())
        return state["count"].assign(state["count"] + 1)

    f, traces = counted(count)
    assert [f().item() for _ in range(4)] == [1, 2, 3, 4] and len(traces) == 2


def test_replacing_a_captured_tensor_is_noticed():
    model = {"w": Tensor(2.0)}
    f = jit(lambda x: x * model["w"])
    assert f(Tensor(1.0)).item() == 2
    model["w"] = Tensor(3.0)
    assert f(Tensor(1.0)).item() == 3


def test_a_jitted_method_keeps_no_model_alive():
    class Model:
        def __init__(self, w):
            self.w = Tensor(w)

        @jit
        def __call__(self, x):
            return x * self.w

    first, second = Model(2.0), Model(3.0)
    assert [model(Tensor(1.0)).item() for model in (first, second, first)] == [2, 3, 2]
    storage = weakref.ref(first.w._value.data)
    del first
    gc.collect(0)
    assert storage() is None


def test_random_numbers_are_the_same_as_without():
    def program(wrap):
        f = wrap(lambda: Tensor.uniform(3) - Tensor.uniform(3))
        reseeding = wrap(lambda: (f(), Tensor.manual_seed(5), f())[::2])
        results = [f(), Tensor.uniform(3), f(), *reseeding(), f(), *reseeding(), f()]
        return [tuple(x.tolist()) for x in results]

    assert len(set(same_with_and_without(program))) == 7


def test_gradients_accumulate_across_calls():
    def program(wrap):
        w = Tensor([1.0, 2.0], requires_grad=True)
        opt = nn.SGD([w], lr=0.5)
        accumulate = wrap(lambda x: (w * w * x).sum().backward())
        apply = wrap(lambda: (opt.step(), opt.zero_grad()))
        seen = []
        for _ in range(2):
            for x in (1.0, 0.5, 0.25):
                accumulate(Tensor(x))
                seen.append(w.grad.tolist())
            apply()
            seen.append((w.tolist(), w.grad))
        return seen

    assert same_with_and_without(program)[:4] == [[2, 4], [3, 6], [3.5, 7], ([-0.75, -1.5], None)]


def test_a_result_can_be_differentiated():
    def program(wrap):
        w = Tensor([1.0, 2.0], requires_grad=True)
        f = wrap(lambda x: (w * x * w.detach()).dropout(0.5))
        seen = []
        for _ in range(3):
            x = Tensor([3.0, 4.0], requires_grad=True)
            w.grad = None
            f(x * 2).sum().backward()
            seen += w.grad.tolist(), x.grad.tolist()
            w.assign(w + 1)
        with no_grad():
            assert not f(x).requires_grad
        return seen

    assert any(map(any, same_with_and_without(program)))


def test_each_result_depends_on_its_own_parameters():
    p, q = Tensor(1.0, requires_grad=True), Tensor(2.0, requires_grad=True)
    f = jit(lambda carried: (p * q.detach(), q * carried.detach()))
    of_p, of_q = f(Tensor(3.0))
    of_q.backward()
    assert (p.grad, q.grad.item()) == (None, 3)
    q.assign(5.0)
    of_p.backward()
    f(of_q)[1].backward()
    assert (p.grad.item(), q.grad.item()) == (2, 9)


def test_the_gradient_of_an_argument():
    f, traces = counted(lambda x: (x * x).sum().backward())
    for value in (1.0, 2.0):
        f(x := Tensor([value], requires_grad=True))
        assert x.grad.tolist() == [2 * value]
    assert len(traces) == 1
    with pytest.raises(RuntimeError, match="computed from outside the function"):
        f(x * 2)


def test_freezing_a_parameter_is_noticed():
    a, b = Tensor(1.0, requires_grad=True), Tensor(1.0, requires_grad=True)
    opt = nn.SGD([a, b], lr=1.0)
    step = jit(lambda: (opt.zero_grad(), (a + b).backward(opt.params), opt.step()))
    step()
    b.requires_grad = False
    step()
    assert (a.item(), b.item()) == (-1, 0)


def test_a_replayed_update_expires_earlier_results():
    w = Tensor(2.0, requires_grad=True)
    halve = jit(lambda: w.assign(w / 2) is None)
    halve()
    loss = (w * w).realize()
    halve()
    with pytest.raises(RuntimeError, match="before a parameter was assigned"):
        loss.backward()
    (w * w).backward()
    assert (loss.item(), w.grad.item()) == (1, 1)


def test_a_failed_call_changes_nothing():
    total = Tensor([8, 8])
    f = jit(lambda divisor: total.assign(total // divisor))
    f(Tensor([2, 2]))
    with pytest.raises(ZeroDivisionError):
        f(Tensor([2, 0]))
    assert total.tolist() == [4, 4]

    leaked = []

    @jit
    def broken():
        leaked.append(total.assign(total + 1) * 2)
        raise KeyError

    with pytest.raises(KeyError):
        broken()
    assert total.tolist() == [4, 4]
    assert leaked[0].tolist() == [10, 10]


def test_realizing_in_a_trace_keeps_the_checks():
    f = jit(lambda x: (x // x).realize() is None)
    with pytest.raises(ZeroDivisionError):
        f(Tensor(0))


@pytest.mark.parametrize("read", [Tensor.item, Tensor.numpy, bool, float, np.asarray])
@pytest.mark.parametrize("source", ["argument", "state", "random"])
def test_reading_a_value_in_a_trace_is_an_error(read, source):
    state = Tensor(1.0)
    f = jit(lambda x: read({"argument": x, "state": state, "random": Tensor.randn()}[source]))
    with pytest.raises(RuntimeError, match="read during a trace"):
        f(Tensor(1.0))


def test_a_constant_can_be_read_in_a_trace():
    assert jit(lambda x: x * (Tensor(2.0) + 1).item())(Tensor(1.0)).item() == 3


def test_a_list_argument_may_be_changed():
    f, xs = jit(lambda xs: xs.append(xs[-1] + 1)), [Tensor(1.0)]
    f(xs), f(xs)
    assert [x.item() for x in xs] == [1, 2, 3]


def test_checking_catches_a_change_inside_uopc(monkeypatch):
    def f(x):
        return x.sqrt()

    checked, unchecked, x = jit(f, check=True), jit(f), Tensor(4.0)
    assert [g(x).item() for g in (checked, checked, unchecked)] == [2, 2, 2]
    mixin = next(base for base in Tensor.__mro__ if "sqrt" in vars(base))
    monkeypatch.setattr(mixin, "sqrt", Tensor.square)
    with pytest.raises(RuntimeError, match="f would be stale, since it does other operations"):
        checked(x)
    with settings(check_jit=True), pytest.raises(RuntimeError, match="would be stale"):
        unchecked(x)


def test_what_the_function_returns_keeps_its_identity():
    w, caches = Tensor([1.0], requires_grad=True), [Tensor(0.0)]

    def f(x, caches):
        w.grad = None
        (y := w * x).sum().backward()
        x += 1
        return x, w, w.grad, y, y, caches

    f, traces = counted(f)
    for _ in range(3):
        x = Tensor([2.0])
        got = f(x, caches)
        assert [id(each) for each in got] == list(map(id, (x, w, w.grad, got[3], got[3], caches)))
        assert (x.item(), w.grad.item()) == (3, 2)
    assert len(traces) == 1


def test_a_view_stays_a_view():
    flipped, fill = jit(lambda x: x.T), jit(lambda x: x.__setitem__(0, 5.0))
    for _ in range(2):
        x = Tensor.zeros(2, 2)
        fill(Tensor.zeros(2))
        with pytest.raises(RuntimeError, match="view of another tensor"):
            flipped(x)[0] = 1.0
        with pytest.raises(RuntimeError, match="view of another tensor"):
            fill(x[0])


@each_way
def test_a_result_can_be_differentiated_by_another(way):
    def program(wrap):
        w = Tensor([1.0, 2.0], requires_grad=True)
        f = wrap(way(lambda: ((hidden := w * w), (hidden * hidden + w).sum())))
        seen = []
        for _ in range(2):
            hidden, loss = f()
            loss.backward([hidden, w])
            seen += hidden.grad.tolist(), w.grad.tolist()
        return seen

    assert same_with_and_without(program)[:2] == [[2, 8], [5, 33]]


@each_way
@pytest.mark.parametrize("new", [lambda w: w + 1, lambda w: Tensor([3.0])])
def test_a_gradient_reaches_what_the_function_assigned(way, new):
    def program(wrap):
        w = Tensor([2.0], requires_grad=True)
        f = wrap(way(lambda: w.assign(new(w)).square().sum()))
        return [(f().backward(), w.grad.item())[1] for _ in range(2)]

    assert same_with_and_without(program)[0] == 6


@each_way
def test_training_is_the_same_also_after_a_failed_step(way):
    def program(wrap):
        model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm(3), nn.Dropout(), nn.Linear(3, 2))
        opt = nn.AdamW(nn.parameters(model))

        def step(x, labels):
            loss = model(x).cross_entropy(labels)
            opt.zero_grad()
            loss.backward()
            opt.step(loss)
            return loss

        step, x = wrap(way(step)), Tensor([[1.0, 2.0], [3.0, 5.0]])
        losses = [step(x, Tensor([0, 1])).item()]
        with pytest.raises(IndexError):
            step(x, Tensor([0, 2]))
        losses += [step(x, Tensor([0, 1])).item() for _ in range(2)]
        return losses, [each.tolist() for each in nn.state_dict(model).values()]

    same_with_and_without(program)


@pytest.mark.parametrize("optimizer", [nn.AdamW, functools.partial(nn.SGD, momentum=0.5)])
def test_the_usual_training_step_is_traced_once(optimizer):
    class Trainer:
        def __init__(self):
            layers = nn.Embedding(4, 2), nn.LayerNorm(2), nn.Dropout(), nn.Linear(2, 2)
            self.model, self.step, self.losses = nn.Sequential(*layers), 0, []
            self.opt = optimizer(nn.parameters(self.model))

        def train(self, batch):
            tokens, labels = batch
            loss = self.model(Tensor(tokens)).cross_entropy(labels)
            self.opt.zero_grad()
            loss.backward()
            nn.clip_grad_norm_(nn.parameters(self.model), 1.0)
            self.opt.step(loss)
            return loss

    trainer = Trainer()
    (train, traces), schedule = counted(trainer.train), nn.StepLR(trainer.opt, 1)
    for trainer.step in range(4):
        trainer.losses.append(train((np.array([trainer.step, 0]), np.array([0, 1]))).item())
        schedule.step()
    assert len(traces) == 1 and len(set(trainer.losses)) == 4


def test_a_layer_may_make_its_weight_in_its_first_call():
    class Lazy:
        weight = None

        def __call__(self, x):
            if self.weight is None:
                self.weight = Tensor.ones(x.shape, requires_grad=True)
            return (self.weight * x).sum()

    f, traces = counted(layer := Lazy())
    for _ in range(4):
        f(Tensor([1.0, 2.0])).backward()
    assert (layer.weight.grad.tolist(), len(traces)) == ([4, 8], 2)


def test_an_assignment_between_calls_is_computed_by_the_next():
    f, average = jit(lambda x: x * 2), Tensor(0.0)
    for _ in range(3):
        result = f(Tensor(1.0))
        assert average._value.data is not None
        average.assign(average * 0.5 + result)
    assert average.item() == 3.5


class Averaged:
    def __init__(self):
        self.weight = Tensor(1.0)
        self.predict = jit(self.forward)

    def forward(self, x):
        return x * self.weight


@jit
def doubled(x):
    return x * 2


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_model_uses_its_own_weights(copied):
    (model := Averaged()).predict(Tensor(1.0))
    (other := copied(model)).weight.assign(5.0)
    assert [each.predict(Tensor(1.0)).item() for each in (model, other)] == [1, 5]
    assert copied(doubled) is doubled


class Gate:
    def __init__(self):
        self.layers = [nn.Linear(2, 2)]
        self.dropout = nn.Dropout(0.5)
        self.activation = Tensor.relu
        self.training, self.offset, self.steps = True, None, 0
        self.options = {"gain": 1.0}

    def __call__(self, x):
        for layer in self.layers:
            x = self.activation(layer(x) + 1)
        x = self.dropout(x) if self.training else -x
        return (x if self.offset is None else x + self.offset) * self.options["gain"]


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.layers[0], "weight", Tensor.ones(2, 2)),
        lambda model: model.layers.__setitem__(0, nn.Linear(2, 2)),
        lambda model: model.layers.append(nn.Linear(2, 2)),
        lambda model: setattr(model.dropout, "p", 0.0),
        lambda model: setattr(model, "activation", Tensor.tanh),
        lambda model: setattr(model, "training", False),
        lambda model: setattr(model, "offset", Tensor(3.0)),
        lambda model: model.options.update(gain=-0.0),
    ],
)
@pytest.mark.parametrize("way", ["variable", "argument", "method", "partial"])
def test_an_attribute_that_is_bound_anew_is_noticed(change, way):
    def program(wrap):
        model, x = Gate(), Tensor.ones(4, 2)
        kept = nn.parameters(model)  # As an optimizer would.
        call = {
            "variable": wrap(lambda x: model(x) + 0),
            "argument": functools.partial(wrap(lambda model, x: model(x)), model),
            "method": wrap(model.__call__),
            "partial": wrap(functools.partial(Gate.__call__, model)),
        }[way]
        results = [call(x), call(x)]
        change(model)
        return len(kept), str([result.numpy().round(4) for result in [*results, call(x), call(x)]])

    same_with_and_without(program)


def test_a_variable_that_changes_is_noticed_even_if_it_first_made_no_difference():
    f = jit(lambda x: x * 2 if epoch < 3 else x * 3)
    results = []
    for epoch in range(5):  # noqa: B007
        results.append(f(Tensor(1.0)).item())
    assert results == [2, 2, 2, 3, 3]


def test_an_attribute_that_is_not_read_costs_no_trace_and_a_flag_one():
    model = Gate()
    f, traces = counted(model)
    for model.steps in range(10):
        f(Tensor.ones(4, 2))
    assert len(traces) == 1
    for model.training in [False, True] * 5:
        f(Tensor.ones(4, 2))
    assert len(traces) == 2


def test_numpy_zeros_of_either_sign_are_two_arguments():
    f = jit(lambda x, k: x * k)
    assert [np.signbit(f(Tensor(1.0), np.float32(k)).item()) for k in (0.0, -0.0)] == [False, True]


def test_a_call_that_has_settled_still_notices_every_change():
    w, scale = Tensor([1.0, 2.0]), [2]
    f = jit(lambda x: (x + w) * scale[0] * (1 if is_training() else -1))
    x = Tensor([1.0, 1.0])

    def settle():
        results = [f(x) for _ in range(5)]
        assert len({id(result._value.data) for result in results}) == 5
        return [result.tolist() for result in results][-1]

    assert settle() == [4, 6]
    with eval_mode():
        assert settle() == [-4, -6]
    assert settle() == [4, 6]
    assert f(x + 1).tolist() == [6, 8]
    w.assign(w + 1)
    assert settle() == [6, 8]
    scale[0] = 1
    assert settle() == [3, 4]
    w.assign(w * float("nan")).realize()
    with settings(check_nan=True), pytest.raises(FloatingPointError):
        f(x)


def test_a_trace_lists_its_tensors_in_the_order_of_birth_wherever_they_lie_in_memory():
    def function():
        temporaries = [Tensor([0.0]) for _ in range(50)]
        del temporaries
        return [Tensor([1.0]) for _ in range(50)]

    trace = Trace()
    made = trace.run(function)
    assert list(map(id, trace.living())) == list(map(id, made))
