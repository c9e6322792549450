"""Sizes that are known only at run time. A `Size` is an int or a `Dim`.

These functions take either, so that code which uses them serves fixed shapes too.
"""

from uopc.ir.sizes.dims import Dim, Size, UndecidedError, assuming, assumptions, equal, guess
from uopc.ir.sizes.relations import (
    at_most,
    capacity,
    exact_quotient,
    fixed_factor,
    gcd,
    hint,
    lengths_in,
    lowest,
    resized,
    unmet,
)
from uopc.ir.sizes.solving import solve

__all__ = [
    "Dim",
    "Size",
    "UndecidedError",
    "assuming",
    "assumptions",
    "at_most",
    "capacity",
    "equal",
    "exact_quotient",
    "fixed_factor",
    "gcd",
    "guess",
    "hint",
    "lengths_in",
    "lowest",
    "resized",
    "solve",
    "unmet",
]
