"""PyTorch's own database of operations and sample inputs, compiled by uopc and compared with eager.

`nox -s opinfo` runs it. Each operation is one graph of several samples. It *agrees* if that graph
compiles under `strict` and gives eager's results. If it does not compile so, it is *left* to
PyTorch, and must still give them. Samples that draw random numbers are passed over.
"""

import argparse
import collections
import concurrent.futures
import logging
import multiprocessing
import os
import random
import sys
import warnings

import torch
from torch._dynamo.exc import TorchDynamoException
from torch.testing._internal import common_methods_invocations as database
from torch.utils._pytree import tree_leaves

OPERATIONS = {op.full_name: op for op in database.op_db}
LEAST_AGREEING = 470
# Every operation runs in float32. These suites run too, for one operation in so many.
SAMPLED = {"gradients": 4, "dynamic": 8, "bfloat16": 8, "int64": 8, "uint8": 8, "bool": 8}
# Relative to each element, and to the greatest.
TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.float32: 2e-5, torch.float64: 1e-9}
# Their elements are whatever the memory held.
UNINITIALIZED = ("empty", "new_empty", "resize_", "resize_as_")

database.wrapper_set_seed = lambda function, *args, **kwargs: function(*args, **kwargs)
warnings.simplefilter("ignore")
logging.disable(logging.WARNING)
torch.set_num_threads(1)


def chosen(op, dtype, count, differentiates):
    """The arguments of some samples. Every call gives the same ones, in tensors of their own."""
    torch.manual_seed(0)
    samples = list(op.sample_inputs("cpu", dtype, requires_grad=differentiates))
    samples = random.Random(0).sample(samples, min(count, len(samples)))
    return [((sample.input, *sample.args), sample.kwargs) for sample in samples]


def is_repeatable(function, args, kwargs):
    state = torch.get_rng_state()
    try:
        function(*args, **kwargs)
    except Exception:
        return False
    return torch.equal(state, torch.get_rng_state())


def with_gradients(results, samples):
    outputs, inputs = (
        [x for x in tree_leaves(tree) if torch.is_tensor(x) and x.requires_grad]
        for tree in (results, samples)
    )
    if not outputs or not inputs:
        return results
    seeds = [torch.arange(y.numel()).cos().reshape(y.shape).to(y.dtype) for y in outputs]
    return results, torch.autograd.grad(outputs, inputs, seeds, materialize_grads=True)


def require_close(got, wanted):
    for x, y in zip(tree_leaves(got), tree_leaves(wanted), strict=True):
        if torch.is_tensor(y) and y.layout is torch.strided and y.dtype in TOLERANCES:
            finite = y.detach()[y.isfinite()].abs()
            rtol, scale = TOLERANCES[y.dtype], max(finite.max().item(), 1) if len(finite) else 1
            torch.testing.assert_close(x, y, rtol=rtol, atol=rtol * scale / 4, equal_nan=True)
        elif not isinstance(y, str | None):
            torch.testing.assert_close(x, y, equal_nan=True)


def verdict(name, suite, count):
    op, differentiates = OPERATIONS[name], suite == "gradients"
    dtype, function = getattr(torch, suite, torch.float32), op.op
    if dtype not in op.supported_dtypes("cpu") or (differentiates and not op.supports_autograd):
        return "passed over", ""
    kept = [is_repeatable(function, *x) for x in chosen(op, dtype, count, differentiates)]
    if not any(kept) or name.startswith(UNINITIALIZED):
        return "passed over", ""

    def apply(samples):
        results = [function(*args, **kwargs) for args, kwargs in samples]
        # PyTorch does not say which of several equal elements these name.
        return [x[0] for x in results] if name in ("topk", "kthvalue") else results

    def run(runner):
        torch.compiler.reset()
        samples = [x for x, keeps in zip(chosen(op, dtype, count, differentiates), kept) if keeps]
        return with_gradients(runner(samples), samples)

    wanted = run(apply)
    for outcome, strict in (("agree", True), ("left", False)):
        settings = {
            "fullgraph": strict,
            "dynamic": suite == "dynamic",
            "options": {"strict": strict},
        }
        try:
            require_close(run(torch.compile(apply, backend="uopc", **settings)), wanted)
        except (TorchDynamoException, NotImplementedError):
            continue
        except Exception as error:
            return "wrong", " ".join(f"{type(error).__name__}: {error}".split())[:300]
        return outcome, ""
    # No back end gets a graph that PyTorch itself cannot trace.
    try:
        run(torch.compile(apply, backend="aot_eager", dynamic=suite == "dynamic"))
    except Exception:
        return "passed over", ""
    return "wrong", "it does not compile"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these operations")
    parser.add_argument("--suite", help="only gradients, dynamic, or a dtype such as int8")
    parser.add_argument("--samples", type=int, default=3, help="how many of each operation")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count(), 8))
    given = parser.parse_args()
    failed, context = False, multiprocessing.get_context("spawn")
    suites = {given.suite: 1} if given.suite else {"float32": 1, **SAMPLED}
    with concurrent.futures.ProcessPoolExecutor(given.jobs, context) as pool:
        for offset, (suite, step) in enumerate(suites.items()):
            names = given.names or list(OPERATIONS)[offset % step :: step]
            runs = {name: pool.submit(verdict, name, suite, given.samples) for name in names}
            found = collections.defaultdict(list)
            for name, run in runs.items():
                outcome, detail = run.result()
                found[outcome].append(name)
                if detail:
                    print(f"{suite}: {name} is wrong: {detail}", flush=True)
            print(f"{suite}: left to PyTorch:", *found["left"])
            print(
                f"{suite}:",
                ", ".join(f"{len(x)} {key}" for key, x in sorted(found.items())),
                flush=True,
            )
            is_whole = suite == "float32" and not given.names
            failed |= bool(found["wrong"]) or (is_whole and len(found["agree"]) < LEAST_AGREEING)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
