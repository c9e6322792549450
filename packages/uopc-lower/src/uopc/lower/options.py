"""The choices that a caller makes about lowering."""

from dataclasses import dataclass

from uopc.lower.opts import Opts, Scheduler


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to lower a graph. Options change how sums round, and whether masked weights are used.

    opt: 0 gives plain scalar loops and a kernel at every reduction; 1 gives tuned kernels;
        2 also offers other schedules to the `measure` function that `lower` is given.
    fuse_reduce: nest reductions in one kernel, however much work that repeats.
    precision: "fast" also allows algorithms that lose a few digits, such as Winograd's.
        "bf16" also allows the f32 operands of contractions to be rounded to bf16.
    schedule: an `Opts`, or a function from a `KernelInfo` to one, or to None for the default.
    """

    opt: int = 1
    fuse_reduce: bool = False
    precision: str = "exact"
    schedule: Scheduler | None = None

    def __post_init__(self) -> None:
        if self.opt not in (0, 1, 2):
            raise ValueError(f"opt must be 0, 1 or 2, got {self.opt!r}")
        if self.precision not in ("exact", "fast", "bf16"):
            allowed = '"exact", "fast" or "bf16"'
            raise ValueError(f"precision must be {allowed}, got {self.precision!r}")
        given = self.schedule
        if not (given is None or isinstance(given, Opts) or callable(given)):
            raise TypeError(f"schedule must be an Opts or a function, got {given!r}")
