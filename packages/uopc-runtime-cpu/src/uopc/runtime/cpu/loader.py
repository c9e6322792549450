"""From kernels to function addresses: found in this process, found on disk, or else compiled.

Kernels are built many to a library but cached one by one. On disk, `KEY.kernel` names the library
that holds a kernel. A library stays loaded while an executable needs it or it was used recently.
There is no lock for a fork to inherit; at worst, two threads compile the same kernel.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import tempfile
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from uopc.ir.abi import CompileError, Kernel
from uopc.ir.abi.runtime import ieee_source
from uopc.ir.abi.storage import DiskCache, digest
from uopc.runtime.cpu import machine
from uopc.runtime.cpu.binding import unbound_cores
from uopc.runtime.cpu.compiler import Compiler, Job
from uopc.runtime.cpu.native import close_library, ffi, find_symbol, open_library

RECENT_LIBRARIES = 64  # Kept though no executable needs them. Each is about five mappings.
FILE_CHARACTERS = 2000  # Less source than this compiles faster than another compiler starts.
EARLY_CHARACTERS = 8000  # With this much, starting the compiler is a fifth of a build or less.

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
        with self.batch() as batch:
            keys = [batch.add(kernel) for kernel in kernels]
        if cores := unbound_cores():
            _launcher["set_cores"](list(cores), len(cores))
        return _launcher, [batch.found[key] for key in keys], len(batch.missing)

    @contextlib.contextmanager
    def batch(self) -> Iterator[Batch]:
        """A block at whose end the launcher, and each kernel that was added, is loaded."""
        if self.compiler.forgone and not self._warned:
            self._warned = True
            warnings.warn(
                f"kernels will be slow: {self.compiler.description} will not build with "
                f"{', '.join(self.compiler.forgone)}; set CC to a plain gcc or clang",
                RuntimeWarning,
                stacklevel=1,
            )
        with contextlib.ExitStack() as stack:
            finish_launcher = None if _launcher else self._start_launcher(stack)
            batch = Batch(self.compiler, self._find, stack, "" if self._probed else _probe_source())
            yield batch
            built = [(keys, image, Library(self._open(image))) for keys, image in batch.images()]
            if finish_launcher:
                finish_launcher()
        if built and batch.has_probe:
            _require_ieee(built[0][2])
            self._probed = True
        for keys, image, library in built:
            name = f"{digest(*keys)}.so"
            self._by_name[name] = library
            self._disk.put(name, image)
            for key in keys:
                batch.found[key] = library
                self._disk.put(f"{key}.kernel", name.encode())
        for key, library in batch.found.items():
            self._by_kernel[key] = library
            self._recent.pop(library, None)
            self._recent[library] = None
        while len(self._recent) > RECENT_LIBRARIES:
            self._recent.popitem(last=False)

    def _find(self, key: str) -> Library | None:
        if library := self._by_kernel.get(key):
            return library
        name = (self._disk.get(f"{key}.kernel") or b"").decode()
        library = self._by_name.get(name)
        if library is None and name and (handle := self._open_cached(name)):
            library = self._by_name[name] = Library(handle)
        return library

    def _start_launcher(self, stack: contextlib.ExitStack) -> Callable[[], None] | None:
        """Load the launcher from the cache, or else start to build it and return what loads it."""
        source = ieee_source() + "".join(
            Path(__file__).with_name(file).read_text(encoding="utf-8")
            for file in ("stopping.c", "threads.c", "launch.c")
        )
        name = f"{digest(self.compiler.fingerprint, source)}.so"
        if handle := self._open_cached(name):
            _adopt_launcher(handle)
            return None
        job = stack.enter_context(self.compiler.building(source))

        def finish() -> None:
            _adopt_launcher(self._open(image := job.image()))
            self._disk.put(name, image)

        return finish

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


def _adopt_launcher(handle: Any) -> None:
    types = {"run": "Run", "run_small": "RunSmall", "set_cores": "SetCores"}
    found = {name: ffi.cast(types[name], find_symbol(handle, f"uopc_{name}")) for name in types}
    if not _launcher:  # Another thread may have been quicker.
        _launcher.update(found)


@functools.cache
def _probe_source() -> str:
    return ieee_source() + PROBE


def _require_ieee(library: Library) -> None:
    """The first build of each process carries a test of its arithmetic.

    No flag is trusted to tell that, since a wrapper script can add any. Only what has passed is
    stored, so a process that finds all its kernels in the cache has nothing to test.
    """
    if how := ffi.cast("Probe", find_symbol(library.handle, "uopc_probe"))():
        raise CompileError(
            f"the compiler is set so that it {ffi.string(how).decode()}, which would give "
            "wrong numbers; take fast-math and its like out of CC, CFLAGS and UOPC_CFLAGS"
        )


class Batch:
    """Kernels to load together: those that are `found` in a cache, and those that are `missing`."""

    def __init__(
        self,
        compiler: Compiler,
        find: Callable[[str], Library | None],
        stack: contextlib.ExitStack,
        probe: str,
    ) -> None:
        """The builds end with `stack`, and the first one also has the source `probe`."""
        self._compiler, self._find, self._stack, self._probe = compiler, find, stack, probe
        self.has_probe = bool(probe)
        self.found: dict[str, Library] = {}
        self.missing: dict[str, Kernel] = {}
        self._waiting: dict[str, int] = {}  # The length of each source that no build has yet.
        self._jobs: list[tuple[list[str], Job]] = []

    @functools.cached_property
    def _cores(self) -> int:
        return machine.cores()

    def add(self, kernel: Kernel) -> str:
        """Returns the kernel's key."""
        key = digest(self._compiler.fingerprint, kernel.symbol, *kernel.declarations, kernel.src)
        if key not in self.found and key not in self.missing:
            if library := self._find(key):
                self.found[key] = library
            else:
                self.missing[key], self._waiting[key] = kernel, len(kernel.src)
        return key

    def add_early(self, kernel: Kernel) -> None:
        """`add`, while the caller is busy making more. A core that is idle starts on some of them.

        It takes only its share of a backlog, so that it does not end long after the others.
        """
        self.add(kernel)
        if (backlog := sum(self._waiting.values())) < EARLY_CHARACTERS:
            return
        if sum([job.is_running() for _, job in self._jobs]) < self._cores - 1:
            share = max(backlog // (self._cores + 1), EARLY_CHARACTERS)
            starts = itertools.accumulate(self._waiting.values(), initial=0)
            self._start([key for key, start in zip(self._waiting, starts) if start < share])

    def images(self) -> list[tuple[list[str], bytes]]:
        """Build the rest. Returns each library's bytes, after the keys of its kernels."""
        for keys in _balance(self._waiting, self._cores) if self._waiting else ():
            self._start(keys)
        return [(keys, job.image()) for keys, job in self._jobs]

    def _start(self, keys: list[str]) -> None:
        source = joined([self.missing[key] for key in keys]) + ("" if self._jobs else self._probe)
        self._jobs.append((keys, self._stack.enter_context(self._compiler.building(source))))
        for key in keys:
            del self._waiting[key]


def _balance(sizes: dict[str, int], cores: int) -> list[list[str]]:
    """The keys in at most one file per core, with about as much source in each."""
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
