"""Bad input raises an error that names the operation and what it got."""

import re

import pytest

from uopc import nn
from uopc.tensor import Tensor, dtypes

NAMES = {
    "Tensor": Tensor,
    "dtypes": dtypes,
    "nn": nn,
    "ones": Tensor.ones,
    "x": Tensor.ones(2, 3),
    "i": Tensor([1, 2]),
    "image": Tensor.ones(1, 2, 4, 4),
}

AT_ONCE = {
    ValueError: {
        "x + ones(2)": "add: the shapes (2, 3) and (2,) do not broadcast",
        "x < ones(2)": "lt: the shapes (2, 3) and (2,)",
        "y = ones(3); y += x": "+=: the result, f32 (2, 3), does not fit f32 (3,)",
        "x.clamp()": "clamp: give min, max or both",
        "x @ x": "matmul: inner sizes differ, (2, 3) @ (2, 3)",
        "ones(2, 1, 3) @ ones(3, 3, 1)": "matmul: batch sizes do not broadcast",
        "x @ 2": "matmul: a scalar is no matrix",
        "x.linear(x.T, ones(3))": "linear: the shape (3,) does not broadcast to (2, 2)",
        "x.reshape(4, -1)": "reshape: cannot arrange the 6 elements of (2, 3) as (4, -1)",
        "x.reshape(-1, -1)": "reshape: cannot arrange",
        "ones(0).reshape(0, -1)": "reshape: cannot arrange",
        "x.permute(0, 0)": "permute: (0, 0) must name each axis of (2, 3) once",
        "x.expand(3, 3)": "expand: the shape (2, 3) does not broadcast to (3, 3)",
        "x.expand(-1, 2, 3)": "expand: the shape (2, 3)",
        "x.pad((1, 1))": "pad: needs a pair for each axis of (2, 3), first axis first",
        "x.pad([None, (3, 0)], mode='reflect')": "pad: the shape (2, 3) is too small",
        "x.shrink([(0, 3), None])": "shrink: ((0, 3), None) does not lie within",
        "x.split([1, 1], 1)": "split: cannot cut axis 1 of (2, 3)",
        "x.split(0)": "split: cannot cut",
        "Tensor.cat([x, x.T])": "cat: (2, 3) and (3, 2) may differ only along axis 0",
        "Tensor.cat([])": "cat: needs at least one tensor",
        "Tensor.stack([x, x.T])": "stack: the shapes (2, 3) and (3, 2) differ",
        "x.sum((0, -2))": "sum: (0, -2) names an axis of (2, 3) twice",
        "x[:0].min()": "min: there is no element to choose along an empty axis of (0, 3)",
        "x[:0].argmax(0)": "argmax: there is no element",
        "x.topk(4)": "topk: cannot take 4 elements along axis 1 of (2, 3)",
        "x[::0]": "index: slice step cannot be zero",
        "x.clone()[0] = ones(2)": "index assignment: the shape (2,) does not broadcast to (3,)",
        "x.gather(0, i)": "gather: the index (2,) does not suit (2, 3)",
        "Tensor.einsum('ij,jk', x, x)": "einsum: the sizes of j differ, in 'ij,jk' of (2, 3)",
        "Tensor.einsum('ij->k', x)": "einsum: each letter of 'k' must come from an operand",
        "Tensor.einsum('i', x)": "einsum: 'i' does not name 2 axes",
        "image.conv2d(ones(1, 3, 3, 3))": "conv2d: channels differ, input (1, 2, 4, 4)",
        "image.conv2d(ones(1, 2, 5, 5))": "conv2d: the weight (1, 2, 5, 5) is larger",
        "image.conv2d(ones(1, 2, 3, 3), stride=0)": "conv2d: stride must be",
        "image.conv2d(ones(1, 2, 3, 3), stride=())": "conv2d: stride must be",
        "image.conv2d(ones(1, 2, 3, 3), ones(2))": "conv2d: the bias (2,)",
        "image.max_pool2d(5)": "max_pool2d: the window (5, 5) is larger than the input",
        "image.avg_pool2d(2, padding=2)": "avg_pool2d: the padding 2 is more than half",
        "x.layer_norm(2)": "layer_norm: cannot normalize (2, 3) over the shape (2,)",
        "x.gelu('erf')": "gelu: approximate must be one of ['tanh', 'none']",
        "x.cross_entropy(Tensor([0, 1, 2]))": "cross_entropy: (2, 3) does not suit i64 (3,)",
        "x.cross_entropy(i.float())": "cross_entropy: (2, 3) does not suit f32 (2,)",
        "ones(1, 2, 2).cross_entropy(i[None])": "could be axis 1 or -1; give axis",
        "x[:, :1].mse_loss(ones(2))": "mse_loss: the prediction (2, 1) and the target (2,) differ",
        "x.scaled_dot_product_attention(x.T, x)": "got (2, 3), (3, 2) and (2, 3)",
        "x.dropout(1.5)": "dropout: p must lie between 0 and 1",
        "x.multinomial(4)": "multinomial: cannot draw 4 samples",
        "Tensor.zeros(2, -1)": "zeros: sizes cannot be negative",
        "Tensor.full((2,), 2**63)": "full: 9223372036854775808 does not fit i64",
        "Tensor.arange(0, 5, 0)": "arange: cannot go from 0 to 5 in steps of 0",
        "Tensor.arange(2**31 + 1, dtype=dtypes.i32)": "arange: 2147483648 does not fit i32",
        "Tensor.randint(3, 3, (2,))": "randint: [3, 3) is empty",
        "nn.Conv2d(3, 4, 3, groups=2)": "Conv2d: 3 and 4 channels do not form 2 groups",
        "nn.MultiheadAttention(10, 4)": "dim 10 is not a multiple of heads 4",
        "nn.MultiheadAttention(3, 1)(ones(3))": "needs (..., length, 3), got (3,)",
        "nn.BatchNorm(3)(ones(1, 3))": "BatchNorm: training needs two values for each channel",
        "nn.BatchNorm(2)(x)": "BatchNorm: needs (batch, 2, ...), got (2, 3)",
    },
    IndexError: {
        "x.sum(2)": "sum: axis 2 is out of range for the shape (2, 3)",
        "x.softmax(-3)": "softmax: axis -3 is out of range",
        "x[2]": "index: 2 is out of range for axis 0 of the shape (2, 3)",
        "x[0, 0, 0]": "index: 3 indices are too many for the shape (2, 3)",
        "x[..., ...]": "index: a key can hold only one ...",
        "x[[True, False, True]]": "index: the mask (3,) does not match (2, 3) at axis 0",
    },
    TypeError: {
        "x[0.5]": "index: takes integers",
        "x[True]": "index: takes integers",
        "x[i.float()]": "index: an index must be an integer, got a tensor of f32",
        "i.clone()[0] = 0.5": "index assignment: cannot put f32 () into i64 (2,)",
        "y = i.clone(); y /= 2": "/=: the result, f32 (2,), does not fit i64 (2,)",
        "x & x": "&: needs integers",
        "-(x > 0)": "neg: a bool tensor has no negative",
        "x.masked_fill(x, 0)": "masked_fill: the mask must be bool",
        "x.where(x > 0, x)": "where: the condition comes first",
        "x.max(x)": "max: takes an axis; to compare two tensors, use maximum",
        "x.sum(axis=0, dim=0)": "sum: give either axis or dim",
        "x.reshape(1.5, 4)": "reshape: expected an integer, got 1.5",
        "x.cast('f32')": "cast: expected a dtype such as dtypes.f32",
        "x.cat(x)": "cat: takes a list of tensors",
        "Tensor.randn(2, dtype=dtypes.i32)": "needs a float dtype",
        "iter(x.sum())": "iter: a tensor of shape () has no rows",
    },
    OverflowError: {"i.clone()[0] = 2**63": "does not fit i64"},
}

WHEN_RUN = {
    IndexError: {
        "x[i]": "index: an index is out of range for an axis of size 2",
        "x[Tensor([2**32], dtypes.i64)]": "index: an index is out of range",
        "x[Tensor([2**64 - 1], dtypes.u64)]": "index: an index is out of range",
        "x[:0][i]": "index: an index is out of range for an axis of size 0",
        "(-i).embedding(x)": "embedding: an index is out of range",
        "x.scatter_add(0, i[None], 1.0)": "scatter_add: an index is out of range",
        "i.one_hot(2)": "one_hot: a label is out of range",
        "x.cross_entropy(i - 2)": "cross_entropy: a label is out of range for an axis of size 3",
    },
    ZeroDivisionError: {"i // 0": "division by zero", "i % (i - 1)": "division by zero"},
    ValueError: {
        "i ** -i": "pow: an integer has no negative power",
        "(x * 2).binary_cross_entropy(x)": "a probability lies outside [0, 1]",
        "(-x).multinomial(1)": "multinomial: ",
        "x.tril().multinomial(2)": "multinomial: too few weights of a row are above zero",
    },
}


def cases(table):
    rows = [(code, kind, text) for kind in table for code, text in table[kind].items()]
    return pytest.mark.parametrize(("code", "kind", "text"), rows, ids=[row[0] for row in rows])


@cases(AT_ONCE)
def test_a_bad_shape_axis_or_dtype_fails_at_its_line(code, kind, text):
    with pytest.raises(kind, match=re.escape(text)):
        exec(code, dict(NAMES))


@cases(WHEN_RUN)
def test_a_bad_value_fails_when_the_plan_runs(code, kind, text):
    result = eval(code, dict(NAMES))
    with pytest.raises(kind, match=re.escape(text)):
        result.realize()


def test_a_bad_label_fails_the_gradient_alone_too():
    logits = Tensor.ones(2, 3, requires_grad=True)
    logits.cross_entropy(Tensor([0, 3])).backward()
    with pytest.raises(IndexError, match="a label is out of range"):
        logits.grad.realize()


def test_comparing_with_something_that_is_no_array_is_identity():
    x = NAMES["x"]
    assert (x == None, x != "x", {x: 1}[x]) == (False, True, 1)  # noqa: E711
