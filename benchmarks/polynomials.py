"""Derive the coefficients in `uopc.lower.emit.elementary`, and print them with their errors.

Each is a weighted minimax fit, found by Lawson's iteration: least squares on a grid, reweighted by
the error until that is level. For f32, coefficients are rounded one at a time from the lowest
power up, and the rest are refitted to absorb each rounding.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Function = Callable[[Array], Array]

erf: Function = np.vectorize(math.erf)
erfc: Function = np.vectorize(math.erfc)


def minimax(basis: Array, target: Array) -> Array:
    """The c that makes the largest element of |basis @ c - target| least."""
    emphasis: Array = np.ones(len(target))
    for _ in range(400):
        root = np.sqrt(emphasis)
        solution = np.linalg.lstsq(basis * root[:, None], target * root, rcond=None)[0]
        emphasis *= np.abs(basis @ solution - target) + 1e-30
        emphasis /= emphasis.sum()
    return solution.astype(np.float64)


def fit(
    name: str,
    function: Function,
    weight: Function,
    span: tuple[float, float],
    terms: int,
    precision: type[np.float32 | np.float64] = np.float32,
) -> None:
    """Print the polynomial that is nearest to `function` on `span`, errors scaled by `weight`."""
    low, high = span
    x = (low + high + (high - low) * np.cos(np.pi * (np.arange(1000) + 0.5) / 1000)) / 2
    basis = np.vander(x, terms, increasing=True) * weight(x)[:, None]
    rest = function(x) * weight(x)
    coefficients = []
    for power in range(terms):
        coefficients.append(precision(minimax(basis[:, power:], rest)[0]))
        rest = rest - float(coefficients[-1]) * basis[:, power]
    print(f"{name} = ({', '.join(map(str, coefficients))})  # {np.abs(rest).max():.1e}")


def in_ulps(y: Array) -> Array:
    """The weight that measures an error in y, near 1, in units of the spacing just above 1."""
    return np.where(y < 1, 2.0, 1.0)


def main() -> None:
    # The spans are a little wider than in exact arithmetic, since range reduction rounds.
    r, half, f = (-0.3467, 0.3467), (-0.5, 0.5), (-0.293, 0.4143)
    root, exp, expm1, log1p, ln2 = np.sqrt, np.exp, np.expm1, np.log1p, math.log(2)
    fit("_EXP", lambda r: expm1(r) / r, lambda r: r * in_ulps(exp(r)), r, 5)
    fit("_EXP2", lambda r: expm1(r * ln2) / r, lambda r: r * in_ulps(2**r), half, 5)
    fit("_EXPM1", lambda r: (expm1(r) - r) / r**2, lambda r: r**2 / expm1(r), r, 5)
    fit("_LOG", lambda f: (log1p(f) - f) / f**2, lambda f: f**2 / log1p(f), f, 8)
    fit("_LOG2", lambda f: log1p(f) / ln2 / f - 1, lambda f: f * ln2 / log1p(f), f, 9)
    fit("_ERF_NEAR", lambda z: erf(root(z)) / root(z) - 1, np.ones_like, (0, 1), 7)
    slope: Function = lambda t: 4 * np.maximum(erfc(t + 1), 3e-8) ** 0.75  # noqa: E731
    fit("_ERF_FAR", lambda t: erfc(t + 1) ** 0.25, slope, (0, 3), 8)
    sine: Function = lambda z: np.sin(np.pi * root(z)) / root(z)  # noqa: E731
    fit("_SIN_PI", sine, lambda z: 1 / sine(z), (0, 0.504**2), 5, np.float64)
    log2: Function = lambda z: 2 * np.arctanh(root(z)) / root(z) / ln2  # noqa: E731
    fit("_LOG2_WIDE", log2, lambda z: 1 / log2(z), (0, 0.1716**2), 5, np.float64)
    fit("_EXP2_WIDE", lambda r: expm1(r * ln2) / r, lambda r: r * 2**-r, half, 7, np.float64)


if __name__ == "__main__":
    main()
