"""The GPU benchmark's own logic, with both libraries on the CPU."""

import pytest

pytest.importorskip("torch")

from benchmarks import gpu
from benchmarks.peers import with_uopc
from benchmarks.workloads import Workload

PRODUCT = Workload("product", "matmul", ((8, 16), (16, 8)))


@pytest.mark.parametrize("bfloat", [False, True])
def test_a_row_has_both_times_and_waits_around_each_round(bfloat):
    waits = []
    name, *figures = gpu.row(PRODUCT, bfloat, "cpu", lambda: waits.append(1)).split("|")[1:-1]
    assert (name.strip(), len(figures), len(waits)) == ("product", 3, 4 * (1 + gpu.ROUNDS))


def test_a_wrong_result_is_not_timed(monkeypatch):
    monkeypatch.setitem(with_uopc.OPERATIONS, "matmul", lambda a, b: a @ b * 1.01)
    with pytest.raises(ValueError, match="differs from PyTorch"):
        gpu.row(PRODUCT, False, "cpu", pytest.fail)
