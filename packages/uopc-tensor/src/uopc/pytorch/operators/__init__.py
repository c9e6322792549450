"""ATen's operators in terms of UOps, a file for each family. `registry` says how to add one."""

from uopc.pytorch.operators import (  # noqa: F401 - importing a family registers its operators
    activations,
    arithmetic,
    attention,
    creation,
    functions,
    indexing,
    losses,
    normalization,
    products,
    randomness,
    reductions,
    resampling,
    shapes,
    sorting,
    windows,
)
from uopc.pytorch.operators.composites import decompositions as decompositions
from uopc.pytorch.operators.conversion import convert as convert
from uopc.pytorch.operators.conversion import supports as supports
from uopc.pytorch.operators.registry import DTYPES as DTYPES
from uopc.pytorch.operators.registry import Unsupported as Unsupported
