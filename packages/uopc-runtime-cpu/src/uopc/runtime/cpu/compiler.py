"""The C compiler: finding it, learning what it will enable, and building libraries with it.

A command is CC, the inherited flags, the flags here, and the flags that were chosen for uopc. The
last word wins, so what an environment sets for other programs costs no speed.

The instruction set comes from the compiler's own predefined macros, so it follows all those flags.
The answer is kept on disk, so a process whose kernels are all cached starts no compiler.
"""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from uopc.ir.abi import DOTS, CompileError, DeviceOptions
from uopc.ir.abi.storage import DiskCache, digest
from uopc.runtime.cpu import machine, sanitizer
from uopc.runtime.cpu.binding import unbound

COMPILERS = ("gcc", "cc", "clang")
FLAGS = (
    "-O2",
    "-finline",
    "-ffp-contract=off",  # An expression must round the same way in every kernel.
    "-fwrapv",
    "-fno-math-errno",
    "-fno-strict-aliasing",  # The arena holds one type after another.
    "-Wno-psabi",  # Vectors never cross a library's edge.
    "-fPIC",
    "-fvisibility=default",
    "-pipe",
)
# Passes that take gcc a third of its time, and find nothing in loops that are already tiled,
# vectorized and hoisted. Turning off more, as -O1 does, halves the speed of some kernels.
GCC_FLAGS = (
    "--param=iv-consider-all-candidates-bound=12",  # Beyond so many, not every pair is priced.
    "-fno-aggressive-loop-optimizations",
    "-fno-code-hoisting",
    "-fno-thread-jumps",
    "-fno-tree-bit-ccp",
    "-fno-tree-loop-distribute-patterns",
    "-fno-tree-loop-ivcanon",
    "-fno-tree-pre",
    "-fno-tree-vectorize",
    "-fno-tree-vrp",
)
# The dialect and the warnings that inherited flags ask for are meant for other programs' code.
AFTER_INHERITED = ("-std=gnu11", "-w")
LIBRARIES = ("-lm", "-pthread")
# Reading the C library takes the linker a third of a small build, and the process has it already.
FEWEST_LIBRARIES = ("-nostdlib", "-lm", "-lgcc")

# For each instruction set, best first: the macros that it needs, its vector bytes and registers.
AVX2 = {"__AVX2__", "__FMA__", "__F16C__"}
INSTRUCTION_SETS: dict[str, tuple[set[str], int, int]] = {
    "avx512": (AVX2 | {"__AVX512F__", "__AVX512VL__", "__AVX512BW__", "__AVX512DQ__"}, 64, 32),
    "avx2": (AVX2, 32, 16),
    "sse2": ({"__SSE2__"}, 16, 16),
    "neon": ({"__aarch64__", "__ARM_NEON"}, 16, 32),
    "generic": (set(), 16, 16),
}

# Extensions that a compiler uses unasked once they are enabled, by macro and by name in cpuinfo.
EXTENSIONS = {
    f"__{name.upper().replace('_', '')}__": name
    for name in (
        *("avx", "avx2", "fma", "fma4", "xop", "f16c", "bmi2", "avx512f", "avx512vl", "avx512bw"),
        *("avx512dq", "avx512er", "avx512vbmi", "avx512_vbmi2", "avx512_fp16"),
        *("avx512_vnni", "avx_vnni", "avx512_bf16"),
    )
} | {
    "__ARM_FEATURE_SVE": "sve",
    "__ARM_FEATURE_SVE2": "sve2",
    "__ARM_FEATURE_DOTPROD": "asimddp",
    "__ARM_FEATURE_BF16_VECTOR_ARITHMETIC": "bf16",
}
# On these makers' cores, that instruction is not expected to multiply faster than f32's do.
NO_GAIN = {"vdpbf16ps": "GenuineIntel"}

# A flag such as -mno-avx2 outlasts a later -march, so those that the CPU has are asked for by name.
VECTOR_UNITS = sorted(EXTENSIONS[macro] for macro in INSTRUCTION_SETS["avx512"][0])
HARMLESS = ("-march=", "-mcpu=", "-mtune=", "-mno-")  # Before the flags here, they enable nothing.

# The least that a processor with each instruction set has, and the macro of its architecture.
BASELINES = {
    "avx512": ("__x86_64__", "-march=x86-64-v4", "-mprefer-vector-width=512", "-mno-red-zone"),
    "avx2": ("__x86_64__", "-march=x86-64-v3", "-mno-red-zone"),
    "sse2": ("__x86_64__", "-march=x86-64", "-mno-red-zone"),
    "neon": ("__aarch64__", "-march=armv8-a"),
    "generic": ("__GNUC__",),
}
# Assembly to read: the instructions, without tables for debuggers, unwinders or the linker.
READABLE = ("-S", "-g0", "-fno-lto", "-fno-asynchronous-unwind-tables", "-fno-unwind-tables")

MESSAGE_CHARACTERS = 240  # Of the compiler's own words, in an error.


class Job(NamedTuple):
    """A build that has started. `image()` waits for it, and may raise `CompileError`."""

    is_running: Callable[[], bool]
    image: Callable[[], bytes]


class Compiler:
    """A working compiler and its flags. `fingerprint` stands for all that decides its output."""

    def __init__(self, options: DeviceOptions, disk: DiskCache) -> None:
        self._command, flags = [*_find(options.compiler), *options.inherited_flags], options.flags
        words = [*self._command, *flags]
        self._command += AFTER_INHERITED if len(self._command) > 1 else ()
        sanitizer.require_runtime(words)
        model, features = machine.processor()
        identity = digest(*self._command, *FLAGS, *flags, *_stamps(words), model, *sorted(features))
        answer = disk.get(f"{identity}.json")
        if answer is None:
            answer = json.dumps(self._probe(flags, features)).encode()
            disk.put(f"{identity}.json", answer)
        native, version, macros = json.loads(answer)
        self._macros = set(macros)
        lacking = [name for macro, name in EXTENSIONS.items() if macro in macros]
        lacking = [name for name in lacking if name not in features]
        chosen = not native or any(x.startswith("-m") and not x.startswith(HARMLESS) for x in words)
        if features and lacking and chosen:
            raise CompileError(
                f"the compiler is set to use {', '.join(lacking)}, which this CPU lacks; "
                "change CFLAGS or UOPC_CFLAGS"
            )
        self.isa = next(filter(self.supports, INSTRUCTION_SETS))
        self.fma = self.isa in ("avx512", "avx2", "neon")
        self.dots = dots_of(self._macros, INSTRUCTION_SETS[self.isa][1], model)
        self.debugging = "-g" in words
        self.forgone = [] if flags else self._forgone(features)
        plain = len(words) == 1  # A flag may bring a library of its own.
        self._links_lightly = plain and sys.platform == "linux" and "__clang__" not in macros
        # Tuned for some CPUs, clang would split each 512-bit vector in two.
        wide = ["-mprefer-vector-width=512"] if self.isa == "avx512" else []
        # gcc 12 can misalign a slot below the stack pointer, and then use an aligned store on it.
        framed = ["-mno-red-zone"] if "__x86_64__" in macros else []
        self._common = [*FLAGS, *(GCC_FLAGS if _is_gcc(self._macros, version) else ())]
        self._flags = [*self._common, *native, *wide, *framed, *flags]
        self.description = " ".join([shlex.join(words), version.strip('"')])
        self.fingerprint = digest(identity, version, *self._flags)

    def _forgone(self, features: frozenset[str]) -> list[str]:
        """What was asked for and is not enabled, as when a wrapper script has the last word."""
        enabled = {EXTENSIONS.get(macro) for macro in self._macros}
        fast = "__OPTIMIZE__" in self._macros and "__OPTIMIZE_SIZE__" not in self._macros
        return ["-O2"] * (not fast) + sorted(features.intersection(VECTOR_UNITS) - enabled)

    def supports(self, isa: str) -> bool:
        return isa in INSTRUCTION_SETS and INSTRUCTION_SETS[isa][0] <= self._macros

    @contextlib.contextmanager
    def building(self, source: str) -> Iterator[Job]:
        """A block during which the source is built into a shared library, beside other work."""
        with contextlib.ExitStack() as stack:
            try:
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="uopc-"))
                file = Path(folder, "kernels.c")
                file.write_text(source, encoding="utf-8")
                with unbound():
                    process = stack.enter_context(self._start(file, source))
                    stack.callback(process.terminate)  # After an error or Ctrl-C.
            except OSError as error:
                raise _unbuildable(error) from None
            yield Job(lambda: process.poll() is None, lambda: self._library(process, file))

    def _library(self, process: subprocess.Popen[bytes], file: Path) -> bytes:
        try:
            if process.wait() or not file.with_suffix(".so").exists():
                log = file.with_suffix(".log").read_text(errors="replace")
                raise self._failure(log.replace(f"{file.parent}{os.sep}", ""), process.returncode)
            return file.with_suffix(".so").read_bytes()
        except OSError as error:
            raise _unbuildable(error) from None

    def assembly(self, source: str, isa: str) -> str:
        """The source as `building` would compile it, or else for any processor of another `isa`."""
        flags = self._flags
        if isa != self.isa:
            if isa not in BASELINES or BASELINES[isa][0] not in self._macros:
                raise CompileError(f"{Path(self._command[0]).name} cannot write assembly for {isa}")
            flags = [*self._common, *BASELINES[isa][1:]]
        done = self._run([*flags, *READABLE, "-o", "-"], source)
        if done.returncode:
            raise self._failure(done.stderr, done.returncode)
        return done.stdout

    def _run(self, flags: Sequence[str], source: str) -> subprocess.CompletedProcess[str]:
        try:
            return subprocess.run(
                [*self._command, *flags, "-x", "c", "-"],
                env=sanitizer.compiler_environment(),
                input=source,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                check=False,
            )
        except OSError as error:
            raise self._failure(str(error), 1) from None

    def _start(self, file: Path, source: str) -> subprocess.Popen[bytes]:
        library = file.with_suffix(".so")
        light = self._links_lightly and "#include" not in source
        flags = [*self._flags, *(FEWEST_LIBRARIES if light else LIBRARIES)]
        with file.with_suffix(".log").open("wb") as log:
            return subprocess.Popen(
                [*self._command, "-shared", file, "-o", library, *flags],
                env=sanitizer.compiler_environment(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def _probe(
        self, flags: Sequence[str], features: frozenset[str]
    ) -> tuple[list[str], str, list[str]]:
        """The flags that select this CPU, the compiler's version, and its predefined macros."""
        # On Arm and POWER the flag is -mcpu, and an old compiler may know neither.
        choices = [["-mcpu=native"], ["-march=native"], []]
        if os.uname().machine == "x86_64":
            units = [f"-m{name}" for name in VECTOR_UNITS if name in features]
            choices[0] = ["-march=native", "-mtune=native", *units]
        if any(flag.startswith(("-march=", "-mcpu=")) for flag in flags):
            choices = [[]]
        for native in choices:
            done = self._run([*FLAGS, *native, *flags, "-dM", "-E"], "")
            rows = (line.split(" ", 2) for line in done.stdout.splitlines())
            macros = {row[1]: row[-1] for row in rows if row[0] == "#define"}
            if done.returncode == 0 and "__GNUC__" in macros:
                enabled = [name for name, value in macros.items() if value != "0"]
                return native, macros.get("__VERSION__", ""), sorted(enabled)
        raise self._failure(done.stderr, done.returncode)

    def _failure(self, log: str, status: int) -> CompileError:
        lines = log.strip().splitlines() or [f"no output, exit status {status}"]
        cause = next(
            (line for line in lines if "error" in line and "collect2" not in line), lines[0]
        )
        return CompileError(
            f"{Path(self._command[0]).name} failed ({cause.strip()[:MESSAGE_CHARACTERS]}); "
            "check CFLAGS, or set CC to a working gcc or clang"
        )


def dots_of(macros: set[str], vector_bytes: int, model: str) -> tuple[str, ...]:
    """The dot instructions that a compiler with these macros has for a processor's vectors."""
    return tuple(
        name
        for name, dot in DOTS.items()
        if any(macros.issuperset(x.macros) and x.widest >= vector_bytes for x in dot.spellings)
        and NO_GAIN.get(name) not in model.split()
    )


def _unbuildable(error: OSError) -> CompileError:
    return CompileError(f"cannot build kernels ({error}); check CC and TMPDIR")


def _is_gcc(macros: set[str], version: str) -> bool:
    """Whether it is gcc 7 or later, and not another compiler that defines its macros."""
    major = version.strip('"').partition(".")[0]
    return "__clang__" not in macros and major.isdecimal() and int(major) >= 7


def _find(command: str | None) -> list[str]:
    """The words that start the compiler, such as those of "ccache gcc"."""
    candidates = (command,) if command and command.strip() else COMPILERS
    for candidate in candidates:
        with contextlib.suppress(ValueError):  # An unclosed quote.
            program, *rest = [candidate] if shutil.which(candidate) else shlex.split(candidate)
            if path := shutil.which(program):
                return [os.path.abspath(path), *rest]
    raise CompileError(
        f"no C compiler found (tried {', '.join(candidates)}); install one or set CC"
    )


def _stamps(words: Sequence[str]) -> list[str]:
    """A size and a time for each program and each @file of flags, which an upgrade changes."""
    paths = [word[1:] if word.startswith("@") else shutil.which(word) for word in words]
    files = [os.stat(path) for path in paths if path and os.path.exists(path)]
    return [f"{status.st_size} {status.st_mtime_ns}" for status in files]
