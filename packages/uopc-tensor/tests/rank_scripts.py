"""What the tests of MPI run on each rank: `python rank_scripts.py FUNCTION`."""

import json
import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from uopc import distributed, nn
from uopc.distributed import averaging
from uopc.runtime.cpu.compiler import Compiler
from uopc.tensor import Tensor, dtypes, export, jit, settings
from uopc.tensor.devices.registry import open_device


def losses(*, jitted):
    """Training on this rank's part of each batch, from weights that only rank 0 has right."""
    Tensor.manual_seed(distributed.rank())
    model = nn.Sequential(nn.Linear(6, 8), Tensor.tanh, nn.Linear(8, 3))
    opt = nn.AdamW(nn.parameters(model), lr=0.05)
    distributed.broadcast(model)

    def step(x, y):
        loss = model(x).cross_entropy(y)
        opt.zero_grad()
        loss.backward(opt.params)
        distributed.average_gradients(opt.params)
        nn.clip_grad_norm_(opt.params, 0.5)
        opt.step(loss)
        return distributed.average(loss)

    run, seen = jit(step) if jitted else step, []
    for x in np.random.default_rng(0).standard_normal((20, 8, 6)):
        batch = [Tensor(distributed.shard(each)) for each in (x, x[:, :3].argmax(1))]
        seen.append(run(*batch).item())
    return {"losses": seen, "weights": opt.params[0].tolist()}


def training():
    averaging._BUCKET_ELEMENTS = 60  # The model then takes two buckets.
    found = {"jit": losses(jitted=True), "plain": losses(jitted=False)}
    found["ignoring"] = [ignoring(jitted=jitted) for jitted in (False, True)]
    own = float(distributed.rank())

    @jit
    def variance(x):  # The second mean waits for the first.
        return distributed.average((x - distributed.average(x)).square())

    found["variance"] = [variance(Tensor([own * k, 1.0])).tolist() for k in (2, 4)]
    # The ranks' sizes differ, so one has a plan with a length while the other has none.
    sizes = [3 + k * distributed.rank() for k in range(4)]
    sums = [Tensor(np.ones(size, "f")).exp().log().sum() for size in sizes]
    found["lengths"] = [distributed.average(total).item() for total in sums]
    with settings(opt=2, search_seconds=1):
        found["half"] = distributed.average(Tensor([6e4 - own * 2e4], dtypes.f16)).tolist()
    try:
        export(variance, Tensor([1.0]), "unused")
    except ValueError as error:
        found["export"] = str(error)

    built, build = [], Compiler.building
    Compiler.building = lambda self, source: (
        built.append(1) or time.sleep(0.3) or build(self, source)
    )
    distributed.broadcast(x := Tensor([own + 3]))
    found |= {"new kernel": x.sin().item(), "builds": len(built)}
    found["threads"] = open_device("cpu").target.threads
    with open(f"rank{distributed.rank()}.json", "w", encoding="utf-8") as file:
        json.dump(found, file)


def ignoring(*, jitted):
    """The weights after steps in which each rank's loss reaches some parameters."""
    ranks = range(2) if distributed.world_size() == 1 else [distributed.rank()]
    params = [Tensor([1.0, -2.0], requires_grad=True) for _ in range(4)]
    opt = nn.AdamW(params, lr=0.1, wd=0.5)

    def step(used):
        opt.zero_grad()
        for _ in range(2):  # The second mean takes in the first.
            terms = [params[at].square().sum() for rank in ranks for at in used[rank]]
            (sum(terms) / len(ranks)).backward(params)
            distributed.average_gradients(params)
        nn.clip_grad_norm_(params, 0.5)
        opt.step()

    run = jit(step) if jitted else step
    for used in [((0,), (0,))] * 2 + [((0,), (0, 1)), ((0,), (0,)), ((0, 2), (1,)), ((0,), (0, 1))]:
        run(used)
    return [param.tolist() for param in (*params, params[3].grad)]


def resuming():
    """Rank 0 saves for both. Each must go on with its own numbers, whatever its seed is then."""
    model, own = nn.Linear(2, 1), distributed.rank()
    for seed, has_met in ((own, True), (own, False), (5, True)):
        Tensor.manual_seed(seed)
        if has_met:
            distributed.average(Tensor.rand(3))
        if own == 0:
            nn.save_checkpoint("run", model)
        unbroken = Tensor.rand(3).tolist()
        distributed.broadcast(model)
        Tensor.manual_seed(99 + own if has_met else seed)
        nn.load_checkpoint("run", model)
        assert Tensor.rand(3).tolist() == unbroken
        distributed.broadcast(model)

    optimizer = nn.AdamW(nn.parameters(model), lr=1 + own)
    distributed.broadcast(model, optimizer)
    assert optimizer.lr == 1


def raising():
    if distributed.rank() == 1:
        raise ValueError("the disk is full")
    distributed.average(Tensor(1.0))


def raising_while_others_are_busy():
    if distributed.rank() == 1:
        raise ValueError("the disk is full")
    time.sleep(600)


def raising_before_joining():
    if os.environ.get("PMI_RANK", os.environ.get("PMIX_RANK")) == "1":
        raise ValueError("the disk is full")
    distributed.rank()


def leaving():
    if distributed.rank() == 1:
        distributed.average(Tensor(1.0))


def differing():
    params = [Tensor(1.0, requires_grad=True) for _ in range(2)]
    params[distributed.rank()].grad = Tensor(1.0)
    distributed.average_gradients(params)


def crashing():
    if distributed.rank() == 1:
        os._exit(3)
    distributed.average(Tensor(1.0))


def _answers():
    said = []
    for call in (
        distributed.rank,
        distributed.world_size,
        lambda: distributed.broadcast(Tensor(1.0)),
    ):
        try:
            said.append(call())
        except RuntimeError as error:
            said.append(str(error).partition("; ")[2].split()[0])  # The way out's first word.
    return said


def answering():
    print(json.dumps(_answers()))


def starting_workers():
    def ask(method):
        with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
            return pool.submit(_answers).result()

    said = {"early": ask("fork")}
    rank = distributed.rank()
    said |= {method: ask(method) for method in ("fork", "spawn")}
    said["program"] = json.loads(subprocess.check_output([sys.executable, __file__, "answering"]))
    said["mean"] = distributed.average(Tensor(float(rank))).item()
    with open(f"rank{rank}.json", "w") as file:
        json.dump(said, file)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
