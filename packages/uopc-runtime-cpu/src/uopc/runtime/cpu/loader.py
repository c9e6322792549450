"""From kernels to function addresses: found in this process, found on disk, or else compiled.

Kernels are built many to a library but cached one by one. On disk, `KEY.kernel` names the library
that holds a kernel. A library stays loaded while an executable needs it or it was used recently.
There is no lock for a fork to inherit; at worst, two threads compile the same kernel.
"""

from __future__ import annotations

import contextlib
import tempfile
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from uopc.ir.abi import CompileError, Kernel
from uopc.ir.abi.runtime import ieee_source
from uopc.ir.abi.storage import DiskCache, digest
from uopc.runtime.cpu import machine
from uopc.runtime.cpu.binding import unbound_cores
from uopc.runtime.cpu.compiler import Compiler
from uopc.runtime.cpu.native import close_library, ffi, find_symbol, open_library

RECENT_LIBRARIES = 64  # Kept though no executable needs them. Each is about five mappings.
FILE_CHARACTERS = 2000  # Less source than this compiles faster than another compiler starts.

PROBE = """
__attribute__((no_sanitize("thread"))) const char *uopc_probe(void) {
    unsigned long mode = swap_float_mode(IEEE_MODE);
    const char *how = unsafe_math();
    swap_float_mode(mode);
    return how;
}
"""

# The process has one launcher, and so one pool of threads. It is never unloaded.
_launcher: dict[str, Any] = {}


class Library:
    """A shared library of kernels, unloaded with this object."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle
        # Not at exit, when a daemon thread may still be inside it.
        weakref.finalize(self, close_library, handle).atexit = False


class Loader:
    """The kernel caches of one compiler."""

    def __init__(self, compiler: Compiler, disk: DiskCache) -> None:
        self.compiler = compiler
        self._disk = disk
        self._by_kernel = weakref.WeakValueDictionary[str, Library]()
        self._by_name = weakref.WeakValueDictionary[str, Library]()
        self._recent = OrderedDict[Library, None]()
        self._probed = False
        self._warned = False

    def load(self, kernels: Sequence[Kernel]) -> tuple[dict[str, Any], list[Library], int]:
        """The launcher's functions, each kernel's library, and how many kernels were compiled."""
        if self.compiler.forgone and not self._warned:
            self._warned = True
            warnings.warn(
                f"kernels will be slow: {self.compiler.description} will not build with "
                f"{', '.join(self.compiler.forgone)}; set CC to a plain gcc or clang",
                RuntimeWarning,
                stacklevel=1,
            )
        keys = [
            digest(self.compiler.fingerprint, kernel.symbol, *kernel.declarations, kernel.src)
            for kernel in kernels
        ]
        distinct = dict(zip(keys, kernels))
        found = {key: library for key in distinct if (library := self._find(key))}
        missing = {key: kernel for key, kernel in distinct.items() if key not in found}
        files = _balance(missing, machine.cores()) if missing else []
        built = self._compile([joined([missing[key] for key in file]) for file in files])
        for file, (image, library) in zip(files, built):
            name = f"{digest(*file)}.so"
            self._by_name[name] = library
            self._disk.put(name, image)
            for key in file:
                found[key] = library
                self._disk.put(f"{key}.kernel", name.encode())
        for key, library in found.items():
            self._by_kernel[key] = library
            self._recent.pop(library, None)
            self._recent[library] = None
        while len(self._recent) > RECENT_LIBRARIES:
            self._recent.popitem(last=False)
        if cores := unbound_cores():
            _launcher["set_cores"](list(cores), len(cores))
        return _launcher, [found[key] for key in keys], len(missing)

    def _find(self, key: str) -> Library | None:
        if library := self._by_kernel.get(key):
            return library
        name = (self._disk.get(f"{key}.kernel") or b"").decode()
        library = self._by_name.get(name)
        if library is None and name and (handle := self._open_cached(name)):
            library = self._by_name[name] = Library(handle)
        return library

    def _compile(self, sources: list[str]) -> list[tuple[bytes, Library]]:
        """The first build of each process carries a test of its arithmetic.

        No flag is trusted to tell that, since a wrapper script can add any. Only what has passed is
        stored, so a process that finds all its kernels in the cache has nothing to test.
        """
        if probing := bool(sources) and not self._probed:
            sources[-1] += ieee_source() + PROBE
        built = [(image, Library(self._open(image))) for image in self._build(sources)]
        if probing:
            if how := ffi.cast("Probe", find_symbol(built[-1][1].handle, "uopc_probe"))():
                raise CompileError(
                    f"the compiler is set so that it {ffi.string(how).decode()}, which would give "
                    "wrong numbers; take fast-math and its like out of CC, CFLAGS and UOPC_CFLAGS"
                )
            self._probed = True
        return built

    def _build(self, sources: list[str]) -> list[bytes]:
        """Compile sources, and beside them the launcher if this process still needs it."""
        if _launcher:
            return self.compiler.build(sources) if sources else []
        source = ieee_source() + "".join(
            Path(__file__).with_name(file).read_text(encoding="utf-8")
            for file in ("stopping.c", "threads.c", "launch.c")
        )
        name = f"{digest(self.compiler.fingerprint, source)}.so"
        if handle := self._open_cached(name):
            images = self.compiler.build(sources) if sources else []
        else:
            *images, launcher = self.compiler.build([*sources, source])
            handle = self._open(launcher)
            self._disk.put(name, launcher)
        types = {"run": "Run", "run_small": "RunSmall", "set_cores": "SetCores"}
        found = {x: ffi.cast(types[x], find_symbol(handle, f"uopc_{x}")) for x in types}
        if not _launcher:  # Another thread may have been quicker.
            _launcher.update(found)
        return images

    def _open_cached(self, name: str) -> Any:
        if image := self._disk.get(name):
            with contextlib.suppress(CompileError):  # Built against another C library, perhaps.
                return self._open(image)
        return None

    def _open(self, image: bytes) -> Any:
        folders = [self._disk.folder] if self._disk.is_private() else []
        with contextlib.suppress(OSError):
            folders.insert(0, Path(tempfile.gettempdir()))
        return open_library(image, folders, keep=self.compiler.debugging)


def _balance(kernels: dict[str, Kernel], cores: int) -> list[list[str]]:
    """The keys in at most one file per core, with about as much source in each."""
    sizes = {key: len(kernel.src) for key, kernel in kernels.items()}
    count = min(cores, len(sizes), 1 + sum(sizes.values()) // FILE_CHARACTERS)
    files: list[list[str]] = [[] for _ in range(count)]
    totals = [0] * count
    for key in sorted(sizes, key=sizes.__getitem__, reverse=True):
        lightest = totals.index(min(totals))
        files[lightest].append(key)
        totals[lightest] += sizes[key]
    return files


def joined(kernels: Sequence[Kernel]) -> str:
    """One file that defines these kernels, which are distinct."""
    declarations = dict.fromkeys(text for kernel in kernels for text in kernel.declarations)
    return "\n".join([*declarations, *(kernel.src for kernel in kernels), ""])
