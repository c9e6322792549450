"""The examples in docs/kernels.md run, at their own sizes and at others."""

import re
from pathlib import Path

import numpy as np
import pytest
from lowering import device, target

from uopc.ir.interpreter import interpret
from uopc.lower import Options, lower

PAGE = Path(__file__).parents[3] / "docs" / "kernels.md"


@pytest.fixture(scope="module")
def page():
    if not PAGE.exists():
        pytest.skip("the docs are not part of this package")
    names = {}
    for block in re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL):
        if "uopc.tensor" not in block:  # The tests of uopc-tensor run that one.
            exec(block, names)
    return names


@pytest.mark.parametrize(("bits", "opt"), [(None, 0), (None, 1), (128, 1)])
@pytest.mark.parametrize(
    ("name", "arguments", "sizes"),
    [
        ("gemm", (4, 8, 1), (32, 4, 8)),
        ("gemm", (8, 24, 7), (192, 56, 168)),
        ("convolution", (1, 3), (1, 1, 3)),
        ("convolution", (64, 11), (64, 64, 11)),
        ("causal_attention", (1, 1), (1, 1, 1, 1)),
        ("causal_attention", (13, 5), (65, 65, 65, 65)),
    ],
)
def test_examples_agree_with_the_interpreter(page, name, arguments, sizes, bits, opt):
    program, random = page[name](*arguments), np.random.default_rng(0)
    arrays = [random.random(size, "f") for size in sizes]
    expected = [array.copy() for array in arrays]
    interpret(program, expected)
    device().run(lower(program, target(bits), Options(opt=opt)), *arrays)
    for got, wanted in zip(arrays, expected):
        np.testing.assert_allclose(got, wanted, rtol=1e-5)


def test_gemm_is_threaded_and_keeps_its_tile_in_vectors(page):
    (kernel,) = lower(page["gemm"](64, 32, 16), target()).kernels
    assert kernel.chunks == 16
    assert re.search(r"f32x8 local\d+\[4\]", kernel.src)


def test_attention_stores_no_scores(page):
    program = lower(page["causal_attention"](4096, 64), target())
    (kernel,) = program.kernels
    assert (kernel.chunks, kernel.scratch_bytes, program.arena_bytes) == (4096, 0, 0)
