"""A write reaches the tensor that it names and no other, or is refused; a failed run makes none."""

import inspect

import numpy as np
import pytest

from uopc import nn
from uopc.tensor import Tensor, dtypes, eval_mode, no_grad, plan


@pytest.mark.parametrize("dtype", [dtypes.i64, dtypes.u64, dtypes.u8, dtypes.bool])
@pytest.mark.parametrize("value", [1.7, [1.7, 0], np.array([1.7, 0.5]), np.float16(0.5)])
def test_a_float_is_never_truncated_by_a_write(dtype, value):
    x = Tensor([0, 0], dtype)
    with pytest.raises(TypeError, match="assign: cannot put a float"):
        x.assign(value)
    with pytest.raises(TypeError, match="index assignment: cannot put"):
        x[:] = value
    assert x.tolist() == [0, 0]


@pytest.mark.parametrize("value", [300, -1, np.int64(300), [1, 300], np.array([1, 300])])
def test_a_written_integer_has_to_fit(value):
    x = Tensor([0, 0], dtypes.u8)
    with pytest.raises(OverflowError, match="does not fit u8"):
        x.assign(value)
    with pytest.raises(OverflowError, match="does not fit u8"):
        x[:] = value


@pytest.mark.parametrize(
    "write",
    [
        lambda x, value: x.__setitem__(0, value) or x,
        lambda x, value: x.__setitem__(x == 0, value) or x,
        lambda x, value: x.scatter(0, [0], value),
        lambda x, value: x.masked_fill(x == 0, value),
        lambda x, value: x.pad([(1, -1)], value),
    ],
)
def test_a_written_tensor_has_to_fit(write):
    assert write(Tensor([0, 1], dtypes.i32), Tensor(-(2**31)))[0].item() == -(2**31)
    for value in (Tensor(2**40), Tensor(-(2**31) - 1), Tensor(2**63, dtypes.u64)):
        with pytest.raises(ValueError, match="does not fit i32"):
            write(Tensor([0, 1], dtypes.i32), value).realize()


def test_a_written_tensor_that_is_known_to_fit_is_not_checked():
    x = Tensor([0, 1], dtypes.i32)
    x[0] = Tensor(2**40).clamp(0, 9) % 7
    assert not any(kernel.check for kernel in plan(x).kernels)


def test_another_librarys_array_has_to_fit_too():
    torch = pytest.importorskip("torch")
    with pytest.raises(OverflowError, match="does not fit i32"):
        Tensor([0, 0], dtypes.i32)[:] = torch.tensor([1, 2**40])


@pytest.mark.parametrize("value", [1e300, np.float64(-3.5e38), 10**40])
def test_a_written_float_has_to_fit_f32(value):
    x = Tensor([0.0, 0.0])
    writes = [x.assign, x.full_like, lambda v: x.__setitem__(0, v), lambda v: x.pad([(1, 0)], v)]
    for write in [*writes, lambda v: x.masked_fill(x > 0, v)]:
        with pytest.raises(OverflowError, match="does not fit f32"):
            write(value)
    x[0], x[1] = 3.4028235e38, -np.inf
    assert x.tolist() == [np.finfo("f").max, -np.inf]


def test_integers_and_nothing_at_all_can_be_written():
    assert Tensor([0, 0], dtypes.u64).assign([2**64 - 1, 1]).tolist() == [2**64 - 1, 1]
    assert Tensor([0.0, 0.0]).assign(np.array([1, 2])).tolist() == [1, 2]
    assert Tensor([], dtypes.i32).assign([]).tolist() == []


def test_no_operation_returns_its_input():
    x, tried = Tensor([[1.0]]), set()
    choices = [(), (0,), (1,), (x,), (x.shape,), ([None, None],), (0, 0), (x.dtype,), ("cpu",)]
    for name, method in inspect.getmembers(x, inspect.ismethod):
        if name[0] == "_" or name in ("assign", "realize", "requires_grad_", "manual_seed"):
            continue
        for arguments in choices:
            try:
                with eval_mode():
                    result = method(*arguments)
            except (TypeError, ValueError, IndexError, AttributeError):
                continue
            tried.add(name)
            parts = result if isinstance(result, tuple) else (result,)
            assert all(part is not x for part in parts), (name, arguments)
    assert {"dropout", "to", "cast", "reshape", "split", "pad", "contiguous"} <= tried
    others = [+x, x[...], x.T, Tensor.cat([x]), Tensor.einsum("ij", x), nn.Sequential()(x)]
    assert all(other is not x for other in others)


VIEWS = {
    "row": lambda x: x[0],
    "row by a tensor": lambda x: x[Tensor(0)],
    "slice": lambda x: x[:, 1:],
    "view of a view": lambda x: x[None][0].T,
    "iteration": lambda x: next(iter(x)),
    "reshape": lambda x: x.view(-1),
    "squeeze": lambda x: x.unsqueeze(0).squeeze(),
    "expand": lambda x: x.expand(3, 2, 2),
    "chunk": lambda x: x.chunk(2)[1],
    "unbind": lambda x: x.unbind(1)[0],
    "diagonal": Tensor.diagonal,
    "detach": Tensor.detach,
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_write_to_a_view_is_refused_while_it_would_miss_the_base(view):
    x = Tensor([[1.0, 2.0], [3.0, 4.0]])
    part = view(x)
    with pytest.raises(RuntimeError, match=r"index that one once.*clone\(\)"):
        part[0] = 5
    own = part.clone()
    own[0] = 5
    del x
    part[0] = 5
    assert part.tolist() == own.tolist() and part.numpy().ravel()[0] == 5


def test_a_view_of_a_living_view_is_refused_too():
    x = Tensor.arange(4).reshape(2, 2)
    with pytest.raises(RuntimeError, match="index assignment: this is a view"):
        x[0][1] += 5
    x[0] += 10
    x[:, 1] *= 2
    assert x.tolist() == [[10, 22], [2, 6]]


def test_a_copy_by_indexing_can_be_written():
    x = Tensor([1, 2, 3])
    for own in (x[[0, 1, 2]], x.flip().flip()):
        own[0] = 5
        assert (own.tolist(), x.tolist()) == ([5, 2, 3], [1, 2, 3])


def test_an_assign_to_a_view_changes_that_view_alone():
    x = Tensor([[1, 2], [3, 4]])
    row = x[0]
    row.assign(0)
    assert (row.tolist(), x.tolist()) == ([0, 0], [[1, 2], [3, 4]])


@pytest.mark.skipif("sys.version_info >= (3, 14)", reason="a name may hold no reference")
def test_an_assign_that_nobody_could_see_is_refused():
    x = Tensor([[1, 2], [3, 4]])
    with pytest.raises(RuntimeError, match="assign: this is a view"):
        x[0].assign(0)


class Net:
    def __init__(self):
        self.first, self.linear, self.second = nn.BatchNorm(2), nn.Linear(2, 2), nn.BatchNorm(2)

    def __call__(self, x):
        hidden = self.linear(self.first(x))
        return self.second(self.second(hidden))


def state(*objects):
    return {name: tensor.tolist() for name, tensor in nn.named_tensors(list(objects)).items()}


def trained(labels, ending):
    Tensor.manual_seed(0)
    net, total = Net(), Tensor(0.0)
    average = Tensor.zeros(2)
    optimizer = nn.SGD(nn.parameters(net), lr=0.1)
    x = Tensor([[1.0, 2.0], [3.0, 5.0], [4.0, 1.0]])
    for label in labels:
        try:
            loss = net(x).cross_entropy(Tensor([0, 1, label]))
            if ending == "step":
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            elif ending == "item":
                loss.item()
            elif ending == "by hand":
                optimizer.zero_grad()
                loss.backward()
                for p in optimizer.params:
                    p.assign(p - 0.1 * p.grad)
                if label > 1:
                    loss.item()
            else:
                total.assign(total + loss.detach()).realize()
        except IndexError:
            continue
        average.assign(average * 0.5 + net.linear.bias + 1)
    return state(net, total, average)


@pytest.mark.parametrize("ending", ["step", "item", "by hand", "total"])
def test_a_failed_step_leaves_no_trace(ending):
    got, want = trained([7, 0, 7, 1, 7], ending), trained([0, 1], ending)
    assert got.keys() == want.keys()
    for name in want:
        np.testing.assert_allclose(got[name], want[name], rtol=1e-5, atol=1e-6, err_msg=name)


def test_a_failed_run_takes_back_statistics_without_gradients_too():
    norm = nn.BatchNorm(2)
    with no_grad(), pytest.raises(IndexError):
        norm(Tensor([[1.0, 2.0], [3.0, 5.0]])).cross_entropy(Tensor([0, 2])).item()
    assert (norm.running_mean.tolist(), norm.running_var.tolist()) == ([0, 0], [1, 1])


def test_a_failed_run_keeps_the_assignments_that_can_be_computed():
    layer, unused, shift = nn.Linear(2, 2), nn.Linear(2, 2), Tensor([0.0, 0.0])
    x = Tensor([[2.0, 4.0]]) / 2
    layer.weight.assign(Tensor.eye(2))
    hidden = layer(x)
    unused.bias.assign(hidden[0] * 3)
    shift.assign(shift + 1)
    with pytest.raises(IndexError):
        (hidden + shift).cross_entropy(Tensor([2])).item()
    assert layer.weight.tolist() == [[1, 0], [0, 1]]
    assert (unused.bias.tolist(), shift.tolist()) == ([3, 6], [1, 1])


def test_statistics_that_nobody_reads_grow_no_chain():
    norm, x = nn.BatchNorm(2), Tensor([[1.0, 2.0], [3.0, 5.0]])
    sizes = []
    for _ in range(6):
        norm.bias.grad = None
        norm(x).sum().backward()
        norm.bias.assign(norm.bias - norm.bias.grad)
        sizes.append(len(norm.running_mean.uop.toposort()))
    assert sizes[-1] == sizes[2]
    np.testing.assert_allclose(norm.running_mean.numpy(), np.array([2, 3.5]) * (1 - 0.9**6), 1e-6)
