"""The records and protocols that lowering, the runtimes and the tensor library share.

Lowering turns a graph into a `Program` for a `Target`. A `Device` allocates `Buffer`s and loads a
`Program` into an `Executable`. Nothing here refers to a UOp.

On a CPU each kernel is a C function that does one of `chunks` independent shares of the work:

    void SYMBOL(void *const *arguments, char *scratch, long long chunk);

`arguments` holds an address for each of `Kernel.arguments`. `scratch` is `scratch_bytes` of memory
that no other running chunk uses. Scratch, the arena and buffers start on `ALIGNMENT` bytes.
Ctrl-C may abandon a kernel at any instruction, so it must not take a lock, as `malloc` does.

On a GPU each kernel is a CUDA kernel that takes each address as a parameter. It runs on a grid of
`chunks` blocks of `block_threads` threads, both along x, with `shared_bytes` of dynamic shared
memory. Each thread's own arrays take `scratch_bytes`.

The submodules hold what every runtime does alike. They are not public.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Protocol, runtime_checkable

from uopc.ir.dtype import DType, Number, dtypes
from uopc.ir.ops import CHECK_ERRORS, CheckArg

__all__ = [
    "ALIGNMENT",
    "CHECK_ERRORS",
    "Argument",
    "Buffer",
    "CheckArg",
    "CompileError",
    "DType",
    "Device",
    "DeviceOptions",
    "Executable",
    "HostBuffer",
    "Kernel",
    "Layout",
    "Number",
    "Output",
    "Program",
    "Region",
    "Target",
    "dtypes",
]

ALIGNMENT = 64  # A cache line, and the widest vector.


class CompileError(RuntimeError):
    """A device could not build a program. The message gives the remedy."""


@dataclass(frozen=True, kw_only=True)
class Target:
    """What lowering needs to know about a machine.

    `isa` selects the compiler builtins that generated code may use: "avx512", "avx2", "sse2" or
    "neon". "generic" uses none, so it builds anywhere with any `vector_bytes`.

    A GPU is a target with `shared_bytes`, the most shared memory that a block can have. Its `isa`
    is an architecture such as "sm_90", and its `threads` are its multiprocessors.
    """

    isa: str = "generic"
    vector_bytes: int = 16
    registers: int = 16
    fma: bool = False
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    threads: int = 1
    shared_bytes: int = 0


class Region(Enum):
    """Where a kernel's argument lives."""

    INPUT = "input"
    OUTPUT = "output"
    SCALAR = "scalar"
    ARENA = "arena"


@dataclass(frozen=True)
class Argument:
    """An address: `offset` bytes into the arena, or into input, output or scalar number `index`."""

    region: Region
    index: int = 0
    offset: int = 0


@dataclass(frozen=True)
class Layout:
    """The element type and count of a buffer."""

    dtype: DType
    size: int

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * self.size


@dataclass(frozen=True)
class Output:
    """A result. If `reuses` is an input's slot, the caller passes that same buffer for both.

    No kernel writes to that buffer before the first that takes it as this output, if one does.
    """

    layout: Layout
    reuses: int | None = None


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """One launch of one function.

    `src` defines `symbol`, and needs `declarations` before it. Equal symbols mean equal source,
    and equal declarations are equal strings, so kernels can share a file in any combination.

    If `check` is set, the first argument is one byte. A kernel that leaves it non-zero ends the run
    with `CHECK_ERRORS[check.kind](check.message)`. No input is overwritten before the last check.

    `operations` bounds its loads, stores and arithmetic of every dtype, if a bound is known.
    """

    name: str
    symbol: str
    src: str
    declarations: tuple[str, ...] = ()
    arguments: tuple[Argument, ...] = ()
    chunks: int = 1
    scratch_bytes: int = 0
    block_threads: int = 0
    shared_bytes: int = 0
    flops: int = 0
    bytes_moved: int = 0
    operations: int | None = None
    check: CheckArg | None = None


@dataclass(frozen=True, kw_only=True)
class Program:
    """Kernels to run in order, and the memory they need.

    `inputs` and `scalars` are listed by slot, with None for a slot that the graph does not use.
    A scalar is passed to kernels as the address of one element.
    """

    target: Target
    kernels: tuple[Kernel, ...]
    inputs: tuple[Layout | None, ...]
    scalars: tuple[DType | None, ...]
    outputs: tuple[Output, ...]
    arena_bytes: int


@dataclass(frozen=True, kw_only=True)
class DeviceOptions:
    """What an entry point in the group `uopc.devices` is called with. None asks for the default.

    `flags` were chosen for uopc, and override the device's own. `inherited_flags` may have been set
    for other programs, as `CFLAGS` is, so the device's own override them.
    """

    threads: int | None = None
    cache: str | None = None
    compiler: str | None = None
    flags: tuple[str, ...] = ()
    inherited_flags: tuple[str, ...] = ()


class Buffer(Protocol):
    """Memory on a device, freed when the object is."""

    @property
    def nbytes(self) -> int: ...

    def copy(self) -> Buffer:
        """A new buffer with the same bytes."""

    def write(self, data: memoryview) -> None:
        """Fill the buffer from `nbytes` contiguous bytes."""

    def read(self, into: memoryview) -> None:
        """Copy the buffer to `nbytes` contiguous bytes."""


@runtime_checkable
class HostBuffer(Protocol):
    """What a `Buffer` in this process's memory may add, so that files pass without a copy."""

    def view(self) -> memoryview:
        """Its own bytes, which last as long as the view does."""


class Executable(Protocol):
    """A loaded program. Several threads may run it at once."""

    @property
    def compiled(self) -> int:
        """How many kernels loading had to compile, since no cache held them."""

    def run(
        self,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        scalars: Sequence[Number] = (),
        finished: bytearray | None = None,
    ) -> None:
        """Run every kernel. Entries in unused slots, and past the last slot, are ignored.

        `finished[0]` becomes 1 once the last kernel has run. After a KeyboardInterrupt, it tells a
        run that overwrote its inputs from one that stopped before it touched them.
        """

    def profile(
        self,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        scalars: Sequence[Number] = (),
        finished: bytearray | None = None,
    ) -> list[float]:
        """Run as `run` does, and return the seconds that each kernel took."""


class Device(Protocol):
    """Something that runs programs."""

    @property
    def target(self) -> Target: ...

    def allocate(self, nbytes: int) -> Buffer:
        """Memory with undefined contents. Raises `MemoryError` if there is no room."""

    def load(self, program: Program) -> Executable:
        """Build a program, or find it in a cache. Raises `CompileError`."""

    def recall(self, name: str) -> bytes | None:
        """What any process gave to `remember` under this name, if the cache still has it."""

    def remember(self, name: str, data: bytes) -> None:
        """Keep bytes in the device's disk cache, under 32 to 128 lower-case hexadecimal digits."""
