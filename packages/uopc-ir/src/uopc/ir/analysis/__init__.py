"""What a pass can ask of a graph: its effects, its loops, its indices and its size.

Nothing here changes a graph.
"""

from uopc.ir.analysis.binding import find_lengths
from uopc.ir.analysis.effects import has_effect
from uopc.ir.analysis.lengths import lengths_of, lies_within, size_conditions
from uopc.ir.analysis.limits import require_within_limits, steps
from uopc.ir.analysis.linear import Linear
from uopc.ir.analysis.scopes import CLOSERS, closed_ranges, memory_root, nest_around, open_ranges
from uopc.ir.analysis.verifier import refuse_opaque, require_shaped
from uopc.ir.constant import uniform_value
from uopc.ir.errors import limit

__all__ = [
    "CLOSERS",
    "Linear",
    "closed_ranges",
    "find_lengths",
    "has_effect",
    "lengths_of",
    "lies_within",
    "limit",
    "memory_root",
    "nest_around",
    "open_ranges",
    "refuse_opaque",
    "require_shaped",
    "require_within_limits",
    "size_conditions",
    "steps",
    "uniform_value",
]
