"""`.uir` files that the first release wrote open whole, and still compute what they did.

The files in `released/` are frozen. No test may write them again.
"""

from pathlib import Path

import numpy as np
import pytest
from lowering import device, target

from uopc.ir import parse, to_uir
from uopc.ir.interpreter import interpret
from uopc.lower import lower

FOLDER = Path(__file__).parent / "released"
normal = np.random.default_rng(0).standard_normal
ROWS, TABLE, IMAGE, FILTERS = (normal(x, "f") for x in ((3, 11), (5, 4), (4, 4), (2, 3, 3)))
A, B, QKV = (normal(x, "f") for x in ((4, 3), (3, 8), (3, 3, 4)))
PICKS, LABELS = np.int32([4, 0, 2]), np.int32([1, 3, 0])


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def room(*shape):
    return np.zeros(shape, "f")


WINDOWS = np.lib.stride_tricks.sliding_window_view(np.pad(IMAGE, 1), (3, 3))
SCORES = np.where(np.tri(3), QKV[0] @ QKV[1].T / 2, -np.inf)
RUNS = {
    "tensor-softmax": ([ROWS], softmax(ROWS)),
    "tensor-loss": (
        [TABLE, PICKS, LABELS],
        -np.log(softmax(TABLE[PICKS])[range(3), LABELS]).mean(),
    ),
    "tensor-convolution": ([IMAGE, FILTERS], np.einsum("hwij,cij->chw", WINDOWS, FILTERS).clip(0)),
    "tensor-custom-kernel": ([room(4, 8), A, B], A @ B + 1),
    "loops-gemm": ([room(4, 8), A, B], A @ B),
    "loops-convolution": ([room(11), ROWS[0], A[0]], np.correlate(ROWS[0], A[0], "same")),
    "loops-attention": ([room(3, 4), *QKV], softmax(SCORES) @ QKV[2]),
    "softmax-cpu-rangeify": ([room(3, 11), ROWS], softmax(ROWS)),
    "softmax-cpu-schedule": ([room(3, 11), ROWS], softmax(ROWS)),
}


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.uir")), ids=lambda path: path.stem)
def test_no_statement_is_lost_or_changed(path):
    assert to_uir(parse(path.read_bytes())) == path.read_text(encoding="utf-8")


@pytest.mark.parametrize("name", RUNS)
def test_it_computes_the_same(name):
    (arrays, expected), graph = RUNS[name], parse((FOLDER / f"{name}.uir").read_bytes())
    (result,) = device().run(lower(graph, target()), *[array.copy() for array in arrays])
    np.testing.assert_allclose(np.asarray(result), np.ravel(expected), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("stage", ["vectorize", "expand"])
def test_a_late_stage_means_the_same_to_the_interpreter(stage):
    result = room(3, 11)
    interpret(parse((FOLDER / f"softmax-cpu-{stage}.uir").read_bytes()), [result, ROWS])
    np.testing.assert_allclose(result, softmax(ROWS), rtol=1e-5)
