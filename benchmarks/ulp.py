"""Measure the error of the compiled f32 functions, with and without FMA, and print a table.

    python benchmarks/ulp.py [--stride N] [FUNCTION ...]

A stride of 1 tries all 2**32 inputs. The reference is NumPy's or SciPy's f64 function. `pow` gets
as many random pairs as the others get inputs, up to 2**28. The exit status is 1 if any error is
over 3 ULP, or if a NaN or the sign of a zero is wrong.
"""

import argparse
import dataclasses
import sys
from collections.abc import Callable, Iterator

import numpy as np
import scipy.special
from numpy.typing import NDArray
from tqdm import tqdm

from uopc.ir.abi import DeviceOptions
from uopc.lower import lower
from uopc.runtime.cpu import CPUDevice
from uopc.tensor import Tensor

Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]

CHUNK = 1 << 16  # Small enough that NumPy's temporaries stay in the cache.
PROMISE = 3.0
REFERENCES: dict[str, Callable[..., Doubles]] = {
    "exp": np.exp,
    "exp2": np.exp2,
    "expm1": np.expm1,
    "log": np.log,
    "log2": np.log2,
    "log1p": np.log1p,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": scipy.special.erf,
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "log10": np.log10,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
}


def compiled(name: str, fma: bool) -> Callable[..., Floats] | None:
    """The function as a kernel on CHUNK elements, or None for FMA on a CPU without it."""
    device = CPUDevice(DeviceOptions(threads=1))
    if fma and not device.target.fma:
        return None
    sources = [Tensor(np.zeros(CHUNK)) for _ in range(2 if name == "pow" else 1)]
    target = dataclasses.replace(device.target, fma=fma)
    kernel = device.load(lower(getattr(Tensor, name)(*sources).uop, target))
    output, *inputs = (device.allocate(4 * CHUNK) for _ in range(len(sources) + 1))

    def run(*operands: Floats) -> Floats:
        for buffer, operand in zip(inputs, operands, strict=True):
            buffer.write(operand.data.cast("B"))
        kernel.run(inputs, [output])
        result = np.empty(CHUNK, np.float32)
        output.read(result.data.cast("B"))
        return result

    return run


def singles(chunks: int, stride: int) -> Iterator[tuple[Floats, ...]]:
    steps = np.arange(CHUNK, dtype=np.uint32) * np.uint32(stride)
    for chunk in range(chunks):
        yield ((steps + np.uint32(chunk * CHUNK * stride)).view(np.float32),)


def pairs(chunks: int) -> Iterator[tuple[Floats, ...]]:
    """Bases of any size or near 1, with exponents that spread the results over all of f32."""
    random = np.random.default_rng(0)
    for chunk in range(chunks):
        low, high = (0x3F000000, 0x40000000) if chunk % 2 else (0, 1 << 32)
        x = random.integers(low, high, CHUNK, np.uint32).view(np.float32)
        y = random.uniform(-155, 130, CHUNK) / np.log2(np.abs(x))
        yield x, np.where(x < 0, np.rint(y), y).astype(np.float32)


def worst(got: Floats, exact: Doubles) -> tuple[float, int]:
    """The largest error in ULPs among the results that are not correctly rounded, and its place."""
    differs = got.view(np.uint32) != exact.astype(np.float32).view(np.uint32)
    places = np.flatnonzero(differs & ~(np.isnan(got) & np.isnan(exact)))
    if not len(places):
        return 0.0, 0
    # Infinity counts as the value that would follow the largest float.
    have, want = (np.clip(x[places].astype(float), -(2.0**128), 2.0**128) for x in (got, exact))
    errors = np.ldexp(np.abs(have - want), 24 - np.clip(np.frexp(want)[1], -125, 128))
    errors[np.isnan(errors) | (want == 0) | (np.signbit(have) != np.signbit(want))] = np.inf
    return float(errors.max()), int(places[errors.argmax()])


def sweep(name: str, stride: int) -> list[tuple[float, str]]:
    """The worst error and its input, with FMA and without."""
    functions = [compiled(name, True), compiled(name, False)]
    found = [(0.0, "")] * 2
    chunks = min(-(-(1 << 32) // (CHUNK * stride)), 1 << (12 if name == "pow" else 16))
    inputs = pairs(chunks) if name == "pow" else singles(chunks, stride)
    for operands in tqdm(inputs, name, chunks, leave=False, disable=None):
        exact = REFERENCES[name](*(x.astype(float) for x in operands))
        for column, function in enumerate(functions):
            error, place = worst(function(*operands), exact) if function else (0.0, 0)
            if error > found[column][0]:
                found[column] = error, ", ".join(str(x[place]) for x in operands)
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description="Measure the error of the f32 functions in ULPs.")
    parser.add_argument("functions", nargs="*", metavar="FUNCTION", help=", ".join(REFERENCES))
    parser.add_argument("--stride", type=int, default=1, help="try every Nth bit pattern")
    arguments = parser.parse_args()
    if not 1 <= arguments.stride <= CHUNK or set(arguments.functions) - set(REFERENCES):
        parser.error(f"expected a stride from 1 to {CHUNK}, and some of {', '.join(REFERENCES)}")
    print("| Function | ULP with FMA | at | ULP without | at |\n|---|---|---|---|---|")
    failed = False
    for name in arguments.functions or REFERENCES:
        with np.errstate(all="ignore"):
            found = sweep(name, arguments.stride)
        cells = [f"{error:.2f} | {where}" if where else "- | -" for error, where in found]
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)
        failed |= max(found)[0] > PROMISE
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
