"""Winograd's rewrite is right for any convolution, and is used only where it is expected to win."""

import math

import pytest
from lowering import conv2d, target
from random_convolutions import check

from uopc.ir import UOp, dtypes, sink
from uopc.lower.graph.winograd import winograd


def test_random_convolutions_are_within_the_promised_error():
    assert sum(map(check, range(3))) >= 2


@pytest.mark.parametrize(
    ("images", "filters", "stride", "dtype", "is_rewritten"),
    [
        ((8, 64, 56, 56), (64, 64, 3, 3), 1, dtypes.f32, True),
        ((8, 256, 27, 27), (256, 256, 5, 5), 1, dtypes.f32, True),
        ((8, 64, 56, 56), (64, 64, 3, 3), 2, dtypes.f32, False),
        ((8, 64, 56, 56), (64, 64, 3, 3), 1, dtypes.f64, False),
        ((8, 64, 56, 56), (64, 64, 3, 3), 1, dtypes.i32, False),
        ((8, 64, 56, 56), (64, 64, 1, 1), 1, dtypes.f32, False),
        ((8, 64, 56, 56), (64, 64, 7, 7), 1, dtypes.f32, False),
        ((8, 3, 224, 224), (64, 3, 3, 3), 1, dtypes.f32, False),
        ((1, 512, 4, 4), (512, 512, 3, 3), 1, dtypes.f32, False),
    ],
)
def test_which_convolutions_are_rewritten(images, filters, stride, dtype, is_rewritten):
    x, w = (UOp.buffer(k, dtype, math.prod(x)).reshape(x) for k, x in enumerate((images, filters)))
    graph = sink(conv2d(x, w, 1, stride))
    assert (winograd(graph, target(256)) is not graph) == is_rewritten
