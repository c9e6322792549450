"""What becomes one kernel, what is cut, and what that does to work and memory."""

import numpy as np
import pytest
from lowering import Inputs, attention, layer_norm, matmul, over, softmax, swapped, target

from uopc.ir import Ops, UOp, dtypes, gradient, sink
from uopc.lower import Options, lower
from uopc.lower.graph import recompute

MACHINE = target(256, threads=2, l1_bytes=32 << 10, l2_bytes=512 << 10)


def buffers(*shapes):
    return [
        UOp.buffer(slot, dtypes.f32, int(np.prod(shape))).reshape(shape)
        for slot, shape in enumerate(shapes)
    ]


def names(*results, **options):
    return [kernel.name for kernel in lower(sink(*results), MACHINE, Options(**options)).kernels]


def test_an_elementwise_chain_is_one_kernel_named_for_its_shape():
    x, y = buffers((1, 30, 7), (1, 30, 7))
    assert names(((x + y) * x).maximum(0).apply(Ops.EXP)) == ["e_1_30_7"]


@pytest.mark.parametrize("function", [softmax, layer_norm])
def test_passes_over_a_row_share_a_kernel_unless_unoptimized(function):
    [x] = buffers((64, 100))
    assert len(names(function(x))) == 1
    assert len(names(function(x), opt=0)) == 3


def test_a_product_takes_its_epilogue_and_several_outputs():
    x, w, bias = buffers((64, 50), (50, 40), (40,))
    before = matmul(x, w) + bias.expand((64, 40))
    assert names(before, before.maximum(0)) == ["r_64_40"]


def test_a_chain_of_products_does_cubic_work_unless_told_to_nest():
    a, b, c = buffers(*[(48, 48)] * 3)
    graph = matmul(matmul(a, b), c)
    work = [
        sum(kernel.flops for kernel in lower(graph, MACHINE, Options(fuse_reduce=nest)).kernels)
        for nest in (False, True)
    ]
    assert work[0] == 4 * 48**3
    assert work[1] > 48**4


def test_equal_layers_share_their_code_and_their_memory():
    def program(layers):
        x, *weights = buffers(*[(256, 256)] * (1 + layers))
        for weight in weights:
            x = matmul(x, weight).maximum(0)
        return lower(x, MACHINE)

    shallow, deep = program(3), program(12)
    assert len({kernel.symbol for kernel in deep.kernels}) == 1
    assert deep.arena_bytes == shallow.arena_bytes == 2 * 256 * 256 * 4


@pytest.mark.parametrize("causal", [True, False])
def test_attention_keeps_no_scores(causal):
    program = lower(attention(*buffers(*[(8, 16384, 64)] * 3), causal), MACHINE)
    [kernel] = program.kernels
    assert program.arena_bytes + kernel.scratch_bytes < 16 << 20


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("shape", [(2, 1024, 64), (4096, 64)])
def test_the_gradient_of_attention_needs_memory_linear_in_its_length(shape, causal):
    operands = buffers(*[shape] * 3)
    result = attention(*operands, causal)
    for loss in (result * result, result):
        program = lower(sink(*gradient(loss, operands)), MACHINE)
        assert program.arena_bytes < 4 * np.prod(shape) * 4


def test_the_gradient_of_many_heads_of_attention_takes_five_products():
    *operands, seed = buffers(*[(8, 1024, 64)] * 4)
    program = lower(sink(*gradient(attention(*operands, False), operands, seed)), MACHINE)
    product = 2 * 8 * 1024 * 1024 * 64
    assert sum(kernel.flops for kernel in program.kernels) < 6.5 * product  # One is for the maxima.


@pytest.mark.parametrize(("rows", "columns"), [(200, 200), (131, 260), (260, 131)])
def test_recomputed_scores_give_the_same_gradients(monkeypatch, rows, columns):
    monkeypatch.setattr(recompute, "_MIN_BYTES", 0)
    inputs = Inputs()
    operands = [inputs.normal(2, length, 4) for length in (rows, columns, columns)]
    result = attention(*operands)
    gradients = gradient(result * result, operands)
    assert lower(sink(*gradients), target()).arena_bytes < rows * columns * 4
    inputs.check(*gradients)


def test_the_gradient_of_a_greatest_score_finds_it_whatever_the_schedules():
    inputs = Inputs()
    q, k = inputs.normal(270, 32), inputs.normal(30000, 32)
    gradients = gradient(over(matmul(q, swapped(k)), Ops.MAX, 1), [q, k])
    # So many threads make blocks of one row, whose products are summed in another order.
    many = target(512, threads=192, l1_bytes=48 << 10, l2_bytes=2 << 20)
    _, to_keys = inputs.run(*gradients, on=many)
    np.testing.assert_allclose(to_keys.sum(0), inputs.arrays[0].reshape(q.shape).sum(0), atol=1e-3)


def test_a_deep_product_is_stored_rather_than_recomputed():
    x, w = buffers((16384, 512), (512, 16384))
    logits = matmul(x, w).apply(Ops.EXP)
    program = lower(sink(matmul(logits, swapped(w)), over(logits, Ops.ADD, 0)), MACHINE)
    assert sum(kernel.flops for kernel in program.kernels) < 2.1 * 2 * 16384 * 16384 * 512


def test_an_update_overwrites_its_input_only_if_no_other_element_is_read():
    x, change = buffers((40, 40), (40, 40))
    assert lower(x + change, MACHINE, donated={0}).outputs[0].reuses == 0
    assert lower(swapped(x) + change, MACHINE, donated={0}).outputs[0].reuses is None


def test_only_the_operand_that_a_product_packs_may_be_computed_in_it():
    x, w = buffers((300, 40), (40, 300))
    assert names(matmul(x, w * w)) == ["r_300_300"]
    assert names(matmul(x * x, w)) == ["e_300_40", "r_300_300"]


def test_a_mask_of_wide_integers_leaves_a_product_its_lanes():
    x, w = buffers((64, 40), (40, 64))
    hidden = UOp.buffer(2, dtypes.i64, 64).eq(0).expand((64, 64))
    *_, product = lower(hidden.where(0, matmul(x, w)), MACHINE).kernels
    assert "f32x8" in product.src and "i64x" not in product.src


def test_gathered_matrices_are_multiplied_where_they_lie():
    x, matrices = buffers((20, 16, 96), (4, 96, 64))
    chosen = matrices.index(UOp.buffer(2, dtypes.u8, 20).cast(dtypes.i32) % 4)
    assert names(matmul(x, chosen)) == ["e_20", "r_20_16_64"]


def test_a_mask_that_is_added_to_every_head_leaves_attention_one_kernel():
    q, k, v = buffers(*[(4, 6, 128, 64)] * 3)
    shape = (4, 1, 128, 128)
    rows, columns = UOp.arange(128).reshape(128, 1).expand(shape), UOp.arange(128).expand(shape)
    texts = UOp.buffer(3, dtypes.i64, 512).reshape(4, 1, 1, 128).expand(shape)
    mask = ((columns <= rows) & texts.eq(swapped(texts)) & (texts > 0)).where(0.0, -np.inf)
    scores = matmul(q, swapped(k))
    weights = softmax(scores + mask.expand(scores.shape))
    assert [name for name in names(matmul(weights, v)) if name[0] == "r"] == ["r_4_6_128_64"]


def test_a_product_that_does_not_wait_for_memory_shares_no_rows():
    x, narrow, wide = buffers((1024, 384), (384, 32), (384, 384))
    assert len(names(matmul(layer_norm(x), narrow))) == 1
    assert len(names(matmul(layer_norm(x), wide))) == 2


def test_a_broadcast_value_is_stored_in_the_order_in_which_it_is_read():
    x, bias = buffers((9, 40, 900), (900, 40))
    assert names(x + swapped(bias.apply(Ops.EXP)).expand(x.shape)) == ["e_40_900", "e_9_40_900"]
