"""Times uopc.ir against tinygrad's UOps on the same expressions, and shows how it scales.

    python -m benchmarks.ir [--rounds N]

Each library runs in a process of its own, in alternating rounds, and the best time counts. Every
workload returns a summary of its result, and the two libraries must agree on it.
"""

from __future__ import annotations

import argparse
import gc
import importlib
import json
import pickle
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, Final

from uopc import ir

STEPS: Final = 10_000
INDICES: Final = 300
CHAINS: Final = (25_000, 50_000, 100_000)
IMPORT: Final = (
    "import time; t = time.perf_counter(); import uopc.ir; print(time.perf_counter() - t)"
)


class Library:
    """The few calls that the two libraries spell differently."""

    def __init__(self, name: str) -> None:
        self.ours = name == "uopc"
        self.api: Any = importlib.import_module("uopc.ir" if self.ours else "tinygrad.uop.ops")

    def variable(self, name: str, high: int) -> Any:
        return self.api.UOp.variable(name, 0, high)

    def sink(self, nodes: list[Any]) -> Any:
        return ir.sink(*nodes) if self.ours else self.api.UOp.sink(*nodes)

    def simplify(self, node: Any) -> Any:
        return ir.simplify(node) if self.ours else node.simplify()

    def value(self, node: Any, values: dict[Any, int]) -> int:
        constants = {variable: variable.const_like(value) for variable, value in values.items()}
        return int(self.simplify(node.substitute(constants)).vmin)


# A workload prepares its input, and returns what to time and how to summarize the outcome.
Prepared = tuple[Callable[[], Any], Callable[[Any], object]]


def count(root: Any) -> int:
    return sum(node.op.name in ("ADD", "MUL", "MAX") for node in root.toposort())


def chain(x: Any, y: Any, a: Any, b: Any) -> Any:
    for _ in range(STEPS):
        x = (x * a + y).maximum(b)
    return x


def operators(library: Library) -> Prepared:
    x, y = library.variable("x", 9), library.variable("y", 9)
    return lambda: chain(x, y, y, y), count


def operators_with_numbers(library: Library) -> Prepared:
    x, y = library.variable("x", 9), library.variable("y", 9)
    return lambda: chain(x, y, 3, 5), count


def constructor(library: Library) -> Prepared:
    node, add, y = library.api.UOp, library.api.Ops.ADD, library.variable("y", 9)

    def build() -> Any:
        x = y
        for _ in range(3 * STEPS):
            x = node(add, src=(x, y))
        return x

    return build, count


def existing_nodes(library: Library) -> Prepared:
    build, _ = constructor(library)
    first = build()
    return build, lambda second: second is first


def toposort(library: Library) -> Prepared:
    root = operators(library)[0]()
    return root.toposort, lambda nodes: sum(node.op.name == "MAX" for node in nodes)


def substitute(library: Library) -> Prepared:
    root = operators(library)[0]()
    replacements = {library.variable("x", 9): library.variable("z", 9)}
    return lambda: root.substitute(replacements), count


def rewrite(library: Library, factor: int) -> Prepared:
    api, x, y = library.api, library.variable("x", 9), library.variable("y", 9)
    a, b, c = api.UPat.var("a"), api.UPat.var("b"), api.UPat.cvar("c")
    rules = api.PatternMatcher(
        [
            (a + 0, lambda a: a),
            (a * 1, lambda a: a),
            (a * c + a, lambda a, c: a * (c + 1)),
            (a.maximum(a), lambda a: a),
            (a * b + b, lambda a, b: (a + 1) * b),
        ]
    )
    root = chain(x, y, factor, 5)
    api.graph_rewrite((x * 1 + y).maximum(5), rules)  # Both compile their patterns on first use.
    return lambda: api.graph_rewrite(root, rules), count


def simplify_indices(library: Library) -> Prepared:
    """The addresses of reshapes and transposes."""
    rng, addresses, values = random.Random(0), [], {}
    for number in range(INDICES):
        shape, flat = [rng.choice([2, 3, 4, 6, 8]) for _ in range(4)], 0
        for axis, size in enumerate(shape):
            counter = library.variable(f"i{number}_{axis}", size - 1)
            flat, values[counter] = flat * size + counter, rng.randrange(size)
        for _ in range(2):
            positions: list[tuple[Any, int]] = []
            for size in reversed(shape):
                flat, positions = flat // size, [(flat % size, size), *positions]
            rng.shuffle(positions)
            shape, flat = [size for _, size in positions], positions[0][0]
            for position, size in positions[1:]:
                flat = flat * size + position
            shape = [shape[0] * shape[1], *shape[2:]] if rng.random() < 0.5 else shape[::-1]
        addresses.append(flat)
    root = library.sink(addresses[1:])
    library.simplify(addresses[0])
    return (
        lambda: library.simplify(root),
        lambda result: [library.value(address, values) for address in result.src[:20]],
    )


WORKLOADS: Final[dict[str, Callable[[Library], Prepared]]] = {
    "build 30,000 nodes with UOp(...)": constructor,
    "build them with operators": operators,
    "build them with numbers as operands": operators_with_numbers,
    "find 30,000 existing nodes": existing_nodes,
    "toposort 30,000 nodes": toposort,
    "substitute under 30,000 nodes": substitute,
    "rewrite 30,000 nodes, no match": lambda library: rewrite(library, 3),
    "rewrite 30,000 nodes, 10,000 matches": lambda library: rewrite(library, 1),
    "simplify 300 addresses": simplify_indices,
}


def timed(work: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    """Processor time in milliseconds, which other processes disturb least, and the result."""
    gc.collect()
    start = time.process_time()
    result = work(*arguments)
    return 1e3 * (time.process_time() - start), result


def measure(library: Library, workload: Callable[[Library], Prepared]) -> tuple[float, object]:
    work, summary = workload(library)
    elapsed, result = timed(work)
    return elapsed, summary(result)


def child(*arguments: str) -> Any:
    command = [sys.executable, *arguments]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def compare(rounds: int) -> None:
    names = ("uopc", "tinygrad")
    runs = [[child("-m", "benchmarks.ir", "--only", x) for x in names] for _ in range(rounds)]
    print(f"{'ms':40}{'uopc':>10}{'tinygrad':>10}{'ratio':>8}")
    for title in WORKLOADS:
        if any(ours[title][1] != theirs[title][1] for ours, theirs in runs):
            sys.exit(f"{title}: the results differ")
        best = [min(run[side][title][0] for run in runs) for side in (0, 1)]
        print(f"{title:40}{best[0]:10.1f}{best[1]:10.1f}{best[1] / best[0]:8.1f}")


def life_of_a_chain(length: int) -> dict[str, float]:
    x = ir.UOp.param(0, ir.dtypes.f32)

    def build() -> ir.UOp:
        node = x
        for _ in range(length // 4):
            node = (node * 1 + x).apply(ir.Ops.SIN) * x
        return node

    times, held = {}, []
    times["build"], root = timed(build)
    times["simplify"] = timed(ir.simplify, root)[0]
    times["differentiate"] = timed(ir.gradient, root, [x])[0]
    times["print"], text = timed(ir.to_uir, root)
    times["pickle"], blob = timed(pickle.dumps, root)
    held.append(root)
    del root
    times["free"] = timed(held.clear)[0]
    times["parse"] = timed(ir.parse, text)[0]
    times["unpickle"] = timed(pickle.loads, blob)[0]
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description="Time uopc.ir against tinygrad's UOps.")
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument("--only", choices=("uopc", "tinygrad"), help="time one library, as JSON")
    options = parser.parse_args()
    if options.only:
        library = Library(options.only)
        print(json.dumps({title: measure(library, each) for title, each in WORKLOADS.items()}))
        return
    compare(options.rounds)
    chains = [life_of_a_chain(length) for length in CHAINS]
    print(f"\n{'ms, by nodes in a chain':40}" + "".join(f"{length:10,}" for length in CHAINS))
    for step in chains[0]:
        print(f"{step:40}" + "".join(f"{times[step]:10.0f}" for times in chains))
    seconds = statistics.median(child("-c", IMPORT) for _ in range(9))
    print(f"\nimport uopc.ir: {1e3 * seconds:.0f} ms")


if __name__ == "__main__":
    main()
