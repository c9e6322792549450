import dataclasses
import importlib.util
import os
import re
import signal

import numpy as np
import pytest

from benchmarks import compiled, ladder, lengths, workloads
from benchmarks.__main__ import main
from benchmarks.race import Effort, Outcome, PeerError, Remote, disagreements, race, remotes
from benchmarks.report import draw_chart, number
from benchmarks.sweep import sweep
from benchmarks.workloads import Workload

BRIEF = Effort(rounds=1, seconds=0.001)
PRODUCT = Workload(
    "product", "matmul", ((2, 7, 5), (2, 3, 7)), {"transpose_left": 1, "transpose_right": 1}
)
SMALL = [
    PRODUCT,
    *(workloads.rows(kind, kind, (5, 19)) for kind in ("softmax", "layernorm", "gelu")),
    workloads.attention("attention", (1, 2, 9, 4)),
    Workload("attention-gradient", "attention-gradient", ((1, 2, 9, 4),) * 3),
    workloads.convolution("depthwise", (2, 3, 9, 9), (3, 1, 3, 3), stride=2),
    Workload("sum", "sum", ((9, 5),), {"axis": 0}),
    dataclasses.replace(workloads.MLP, shapes=((4, 784),)),
    dataclasses.replace(workloads.CNN, shapes=((2, 784),)),
    workloads.gpt("gpt", layers=1, dim=8, context=4, batch=2),
]


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
def test_uopc_and_pytorch_compute_the_same_workloads():
    with remotes(["uopc", "torch"]) as entrants:
        for workload in SMALL:
            outcome = race(workload, entrants, BRIEF)
            assert (workload.name, outcome.problems) == (workload.name, {})
            assert outcome.times.keys() == {"uopc", "torch"}


def test_the_command_prints_and_writes_its_tables(tmp_path, capsys):
    file = tmp_path / "report.md"
    flags = ["--quick", "-w", "matmul-1x", "-p", "numpy", "--markdown", str(file)]
    assert main(["speed", "kernels", *flags]) == 0
    text = file.read_text(encoding="utf-8")
    assert text == capsys.readouterr().out
    row = next(line for line in text.splitlines() if line.startswith("| matmul-1x768x3072 "))
    assert [float(cell.strip(" ~")) > 0 for cell in row.split("|")[2:-1]] == [True] * 3
    assert re.search(r"^\| r_(1_)?3072 ", text, re.MULTILINE)


@pytest.mark.parametrize("arguments", [["sped"], ["-p", "torhc"], ["memory", "--chart", "a.svg"]])
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)


@pytest.mark.parametrize("wrong", [[1, 2.01], [1, np.nan], [[1, 2]]])
def test_a_different_result_is_caught(wrong):
    results = {"uopc": np.array(wrong), "torch": np.array([1, 2.0]), "jax": np.array([1, 2.00001])}
    assert list(disagreements(results)) == ["uopc"]


def test_a_peer_that_fails_or_dies_is_reported_and_started_again():
    with Remote("numpy") as remote:
        outcome = race(Workload("bad", "matmul", ((2, 3), (4, 5))), [remote], BRIEF)
        assert not outcome.times
        assert outcome.problems["numpy"].startswith("ValueError: matmul")
        os.kill(remote._process.pid, signal.SIGKILL)
        with pytest.raises(PeerError, match="ended with status -9"):
            remote.ask("prepare", PRODUCT)
        assert remote.ask("prepare", PRODUCT).shape == (2, 5, 3)


def test_the_sweep_follows_its_seed():
    assert sweep(1) == sweep(1) != sweep(2)
    assert {workload.kind for workload in sweep(1)} == {
        *("matmul", "softmax", "layernorm", "gelu", "attention", "conv", "sum")
    }


def test_figures_have_three_digits():
    assert [number(x) for x in (None, 0.12345, 1.2345, 12.345, 1234.5)] == [
        *("-", "0.123", "1.23", "12.3", "1234")
    ]


def test_a_ratio_is_taken_within_each_round_against_the_best_peer():
    outcome = Outcome({"uopc": [1, 4, 1], "torch": [2, 8, 9], "jax": [3, 12, 3]})
    assert outcome.ratio("uopc", ["torch", "jax", "numpy"]) == 2
    assert outcome.ratio("uopc", ["numpy"]) is None


def test_the_chart_names_each_workload(tmp_path):
    pytest.importorskip("matplotlib")
    draw_chart(tmp_path / "chart.svg", "A CPU", {"softmax": 1.7, "conv": 0.8})
    text = (tmp_path / "chart.svg").read_text(encoding="utf-8")
    assert all(word in text for word in ("A CPU", "softmax", "1.70×", "conv", "0.80×"))


def test_every_rung_of_the_ladder_gives_the_product(monkeypatch, capsys):
    monkeypatch.setattr(ladder, "SECONDS", 0)
    monkeypatch.setattr(ladder.roofline, "peaks", lambda threads: (1e11, 1e10))
    assert ladder.main(70) == 0
    assert capsys.readouterr().out.count("| + ") == 5


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
def test_a_job_of_changing_lengths_is_timed_twice_and_a_failure_is_noted():
    sums = [Workload("sum", "sum", ((n, 5),), {"axis": 0}, seed=n) for n in range(3, 15)]
    passes = lengths.run_job(lengths.Job("sums", "torch", sums), ["uopc", "torch", "numpy"])
    assert list(passes.problems) == ["numpy"]
    assert {name: min(x) > 0 for name, x in passes.seconds.items()} == {"uopc": True, "torch": True}


def test_the_jobs_follow_their_seed():
    assert lengths.jobs(1) == lengths.jobs(1) != lengths.jobs(2)
    assert [len(job.calls) for job in lengths.jobs(0)] == [300, 200]


@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")
def test_torch_compile_is_checked_and_timed():
    job = lengths.Job("bert", "torch", [Workload("bert", "bert", ((2, 9),))])
    passes = lengths.run_job(job, ["uopc", "torch"], compiled.RemoteBackend)
    assert passes.problems == {}
    assert {name: min(x) > 0 for name, x in passes.seconds.items()} == {"uopc": True, "torch": True}
