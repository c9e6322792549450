"""The CPU as a `Device`."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from uopc.ir.abi import Buffer, DeviceOptions, Executable, Number, Program, Target
from uopc.ir.abi.runtime import require_consistent, run_on_arrays, wrong_target
from uopc.ir.abi.storage import DiskCache, entry_for
from uopc.runtime.cpu import machine
from uopc.runtime.cpu.compiler import INSTRUCTION_SETS, Compiler
from uopc.runtime.cpu.executable import CPUExecutable
from uopc.runtime.cpu.loader import Loader
from uopc.runtime.cpu.memory import CPUBuffer


class CPUDevice:
    """Builds programs with a C compiler and runs them on this machine's cores.

    The compiler is first needed by `target` or `load`, which raise `CompileError` without one.
    """

    def __init__(self, options: DeviceOptions = DeviceOptions()) -> None:
        if options.threads is not None and options.threads < 1:
            raise ValueError(f"CPUDevice: threads must be at least 1, not {options.threads}")
        self._options = options
        self._disk = DiskCache(options.cache, "cpu-v1")
        self._ready: tuple[Target, Loader] | None = None

    @property
    def target(self) -> Target:
        """This CPU, as the compiler sees it under the given flags."""
        return (self._ready or self._start())[0]

    def __str__(self) -> str:
        """The compiler's command and version."""
        return (self._ready or self._start())[1].compiler.description

    def allocate(self, nbytes: int) -> Buffer:
        """Aligned memory with undefined contents. Raises `MemoryError` if there is no room."""
        return CPUBuffer(operator.index(nbytes))

    def load(self, program: Program) -> Executable:
        """Build a program, or find its kernels in a cache. Raises `CompileError`."""
        target, loader = self._ready or self._start()
        if not loader.compiler.supports(program.target.isa):
            raise wrong_target(program, target)
        require_consistent(program)
        return CPUExecutable(program, loader, target.threads)

    def recall(self, name: str) -> bytes | None:
        """What any process gave to `remember` under this name, if the cache still has it."""
        return self._disk.get(entry_for(name))

    def remember(self, name: str, data: bytes) -> None:
        """Keep bytes in the disk cache, if it can be written, under a hexadecimal digest."""
        self._disk.put(entry_for(name), data)

    def run(
        self, program: Program, *arrays: object, scalars: Sequence[Number] = ()
    ) -> list[memoryview]:
        """Run a program on arrays, and return each output as a flat, typed memoryview.

        `arrays` has a C-contiguous array (NumPy's, or anything with the buffer protocol) of the
        right dtype and size for each input slot; what is in an unused slot is ignored. An output
        that reuses an input is also written back into that array, unless the run fails.
        bf16 arrays are given as u16 bits, and both 16-bit floats are returned as u16 bits.
        """
        return run_on_arrays(self, program, arrays, scalars)

    def _start(self) -> tuple[Target, Loader]:
        compiler = Compiler(self._options, self._disk)
        _, vector_bytes, registers = INSTRUCTION_SETS[compiler.isa]
        caches = machine.cache_bytes()
        target = Target(
            isa=compiler.isa,
            vector_bytes=vector_bytes,
            registers=registers,
            fma=compiler.fma,
            l1_bytes=caches.get(1) or Target.l1_bytes,
            l2_bytes=caches.get(2) or Target.l2_bytes,
            threads=self._options.threads or machine.cores(),
        )
        self._ready = target, Loader(compiler, self._disk)
        return self._ready
