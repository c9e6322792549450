"""NVRTC, which needs no driver and no GPU, and the disk cache of what it builds.

Each kernel is a cubin of its own. PTX would be refused by a driver that is older than NVRTC.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Final, NamedTuple

from uopc.ir.abi import CompileError, Kernel
from uopc.ir.abi.storage import DiskCache, digest
from uopc.runtime.cuda.driver import bindings

# An expression must round the same way in every kernel. NVRTC's other defaults are IEEE's.
FLAGS: Final = ("--fmad=false", "--ptxas-options=-v")
_MAX_THREADS: Final = 8
_MESSAGE_CHARACTERS: Final = 240  # Of the compiler's own words, in an error.


class Built(NamedTuple):
    """A kernel's machine code, the PTX that it came from, and a log of its registers and spills."""

    cubin: bytes
    ptx: str
    log: str


class Compiler:
    """Builds kernels for one architecture, such as "sm_90"."""

    def __init__(self, isa: str, disk: DiskCache) -> None:
        self._nvrtc, self._disk = bindings("nvrtc"), disk
        try:
            _, major, minor = self._nvrtc.nvrtcVersion()
        except RuntimeError:
            raise CompileError("cuda: NVRTC was not found; install nvidia-cuda-nvrtc") from None
        self._flags = [f"--gpu-architecture={isa}", *FLAGS]
        self._fingerprint = digest(f"{major}.{minor}", *self._flags)

    def key(self, kernel: Kernel) -> str:
        """A name for all that decides a kernel's cubin."""
        return digest(self._fingerprint, kernel.symbol, *kernel.declarations, kernel.src)

    def cubins(self, kernels: Sequence[Kernel]) -> tuple[list[bytes], int]:
        """Each kernel's cubin, and how many of them the disk cache did not have."""
        names = [f"{self.key(kernel)}.cubin" for kernel in kernels]
        found = {name: cubin for name in names if (cubin := self._disk.get(name))}
        missing = {name: kernel for name, kernel in zip(names, kernels) if name not in found}
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
            for name, built in zip(missing, pool.map(self.build, missing.values())):
                found[name] = built.cubin
                self._disk.put(name, built.cubin)
        return [found[name] for name in names], len(missing)

    def build(self, kernel: Kernel) -> Built:
        """Raises `CompileError`."""
        source = "\n".join([*kernel.declarations, kernel.src]).encode()
        program = self._call("nvrtcCreateProgram", source, f"{kernel.name}.cu".encode(), 0, [], [])
        try:
            flags = [flag.encode() for flag in self._flags]
            (status,) = self._nvrtc.nvrtcCompileProgram(program, len(flags), flags)
            log = self._text("ProgramLog", program)
            if status:
                cause = next((line for line in log.splitlines() if "error" in line), log.strip())
                raise CompileError(
                    f"cuda: kernel {kernel.name} failed to build with {status.name} "
                    f"({cause[:_MESSAGE_CHARACTERS]})"
                )
            return Built(self._bytes("CUBIN", program), self._text("PTX", program), log)
        finally:
            self._nvrtc.nvrtcDestroyProgram(program)

    def _call(self, function: str, *arguments: object) -> Any:
        status, *results = getattr(self._nvrtc, function)(*arguments)
        if status:
            raise CompileError(f"cuda: {function} failed with {status.name}")
        return results[0] if results else None

    def _bytes(self, what: str, program: object) -> bytes:
        data = bytearray(self._call(f"nvrtcGet{what}Size", program))
        self._call(f"nvrtcGet{what}", program, data)
        return bytes(data)

    def _text(self, what: str, program: object) -> str:
        return self._bytes(what, program).replace(b"\0", b"").decode(errors="replace")
