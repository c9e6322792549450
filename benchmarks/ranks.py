"""Data-parallel steps on this machine: two MPI ranks beside one process with the whole batch.

python -m benchmarks.ranks [PART-OF-A-NAME...]
"""

from __future__ import annotations

import importlib.util
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks import workloads
from benchmarks.report import Report, number
from benchmarks.workloads import CNN, LARGE_GPT, MLP, SMALL_GPT, Workload
from uopc import distributed, nn
from uopc.distributed.ranks import world
from uopc.examples import gpt, mnist
from uopc.tensor import Tensor, jit

# Each workload, and how many steps to time.
STEPS = {MLP.name: 2000, CNN.name: 100, SMALL_GPT.name: 100, LARGE_GPT.name: 6}
MODELS: dict[str, Callable[..., mnist.Model]] = {
    "mlp": mnist.MLP,
    "cnn": mnist.CNN,
    "gpt": partial(gpt.GPT, workloads.VOCABULARY),
}
COMPARED_STEPS = 8
TOLERANCE = 1e-4
METHOD = """\
Milliseconds per step of the same whole batch, in one process with every core and in two ranks with
half of them each. Of a rank's time, one share goes to moving and summing gradients, and one to
waiting for the other rank. The last figure is the largest difference in the first {} losses."""


def measure(workload: Workload) -> dict[str, Any]:
    """What this rank sees. Shares are means over the ranks."""
    job, model = world(), MODELS[workload.kind](**workload.options)
    optimizer = nn.AdamW(nn.parameters(model), workloads.LEARNING_RATE)
    distributed.broadcast(model)

    @jit
    def step(x: Tensor, y: Tensor) -> Tensor:
        logits = model(x)
        loss = logits.reshape(-1, logits.shape[-1]).cross_entropy(y)
        optimizer.zero_grad()
        loss.backward(optimizer.params)
        distributed.average_gradients(optimizer.params)
        optimizer.step(loss)
        return distributed.average(loss)

    def clocks() -> list[float]:
        return [
            time.perf_counter(),
            *([job.seconds_moving, job.seconds_waiting] if job else [0, 0]),
        ]

    x = Tensor(distributed.shard(next(workloads.operands(workload))))
    labels = itertools.cycle([Tensor(distributed.shard(y)) for y in workloads.labels(workload)])
    losses = [step(x, next(labels)).item() for _ in range(COMPARED_STEPS)]
    steps = []
    for _ in range(STEPS[workload.name]):
        before = clocks()
        step(x, next(labels))
        steps.append([now - then for now, then in zip(clocks(), before)])
    totals = distributed.average(Tensor([sum(column) for column in zip(*steps)])).tolist()
    seconds = statistics.median(each[0] for each in steps)
    return {"losses": losses, "seconds": seconds, "shares": [x / totals[0] for x in totals[1:]]}


def launch(launcher: list[str], name: str) -> Any:
    command = [*launcher, sys.executable, "-m", "benchmarks.ranks", "--measure", name]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def main(arguments: list[str]) -> int:
    if arguments[:1] == ["--measure"]:
        named = {each.name: each for each in workloads.TABLE}
        found = measure(named[arguments[1]])
        if distributed.rank() == 0:
            print(json.dumps(found))
        return 0
    folders = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    mpiexec, report = shutil.which("mpiexec", path=folders), Report()
    if mpiexec is None or not importlib.util.find_spec("mpi4py"):
        report.write("Not installed: mpi4py and mpiexec.")
        return 0
    names = [name for name in STEPS if any(part in name for part in arguments or [""])]
    report.write(METHOD.format(COMPARED_STEPS))
    report.table(names, "workload", "1 process", "2 ranks", "moving", "waiting", "losses")
    agreed = True
    for name in names:
        one, two = launch([], name), launch([mpiexec, "-n", "2"], name)
        error = max(abs(a - b) for a, b in zip(one["losses"], two["losses"], strict=True))
        agreed &= error <= TOLERANCE
        report.row(
            name,
            *(number(side["seconds"], 1e3) for side in (one, two)),
            *(f"{share:.1%}" for share in two["shares"]),
            f"{error:.1e}",
        )
    return 0 if agreed else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
