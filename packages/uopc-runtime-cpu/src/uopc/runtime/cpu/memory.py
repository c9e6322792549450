"""Aligned buffers, and a bounded pool that hands freed memory to the next buffer of its size.

A training step frees and allocates the same sizes every time, and fresh pages cost more than
most kernels do. The pool takes no lock, since a buffer can be finalized at any point in any thread:
a block changes hands by one `list.pop` or `list.append`, so it never has two owners.
"""

from __future__ import annotations

import contextlib
import mmap
import operator
import struct
import sys
import weakref
from typing import Any, NoReturn

from uopc.ir.abi import ALIGNMENT
from uopc.ir.abi.runtime import check_transfer
from uopc.runtime.cpu import machine, sanitizer
from uopc.runtime.cpu.native import ffi, free, posix_memalign

HUGE_PAGE = 2 << 20
NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # Python names MAP_NORESERVE from 3.13 on.
# Buffers of these sizes would lie largely on small pages, so they lie side by side in slabs of huge
# ones. That makes reading the many matrices of a model a sixth faster.
SLAB_SIZES = range(256 << 10, 16 << 20)
SLAB_BYTES = 64 << 20
POOL_BYTES = 1 << 30  # Enough for the arena and the outputs of a large training step.
POOL_BYTES_WHILE_GROWING = 32 << 20  # What the pool keeps when much new memory is being taken.
BLOCK_OVERHEAD = 512  # Python's and malloc's bookkeeping, so that tiny blocks are bounded too.
# After this much new memory, the pool shrinks and the system is asked how much is free. A loop that
# only keeps each step's loss must not lose its arena to that.
UNCHECKED_BYTES = 32 << 20
# From this size on, buffers whose size keeps changing share blocks. Below it, malloc does as well.
SHARED_BYTES = 16 << 10
CLASSES_PER_DOUBLING = 4  # Such a block is at most a quarter too large.
# Smaller blocks are lent again without coming back first. A loop that keeps its latest result
# needs two of a size.
RECENT_LOANS = 3
RECENT_SIZES = 256

# A block is a record for launch.c (address and size), a pointer, and whatever owns the memory.
Block = tuple[bytes, Any, object]
RECORD = struct.Struct("Pq")
POINTER_CELL, BYTE_POINTER, BYTES, INTEGER = map(
    ffi.typeof, ("void **", "char *", "char[]", "uintptr_t")
)


class Pool:
    """Blocks of memory that no buffer is using, by size, in the order the sizes first came."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.spare: dict[int, list[Block]] = {}
        self.spare_bytes = 0
        self.recent: dict[int, tuple[tuple[bytes, Any], ...]] = {}  # Small loans, by their size.
        self._lent: dict[weakref.ref[Any], tuple[int, Block]] = {}
        self._ended: list[weakref.ref[Any]] = []
        self._unchecked = 0
        self._slabs: list[tuple[mmap.mmap, Any, int]] = []  # with the offset of what is still free
        self._mappings: dict[weakref.ref[Any], int] = {}
        self._latest: dict[int, int] = {}  # The size of the newest block in each class of sizes.
        self._workspace = 0

    def lend(self, nbytes: int) -> tuple[bytes, Any]:
        """A block's record, and a pointer to it. The block comes back when that pointer is freed.

        The cycle collector does not track a pointer, so it lasts while any finalizer can use it.
        """
        if block := self.idle(nbytes):
            size, record = nbytes, block[0]
        else:
            block = self.take(size := self._block_size(nbytes))
            record = RECORD.pack(RECORD.unpack(block[0])[0], nbytes)
        pointer = block[1] + 0
        # Python drops a Ctrl-C that lands in a callback, so the frequent one runs no Python code.
        callback = self._ended.append if nbytes < HUGE_PAGE else self._take_back
        self._lent[weakref.ref(pointer, callback)] = size, block
        return record, pointer

    def note_recent(self, nbytes: int, loan: tuple[bytes, Any]) -> None:
        """Offer a small loan again once it ends. A buffer must hold it, or it would seem ended."""
        if nbytes < SHARED_BYTES <= self.limit:
            if len(self.recent) > RECENT_SIZES:
                self.recent = {}
            self.recent[nbytes] = (loan, *self.recent.get(nbytes, ())[: RECENT_LOANS - 1])

    def _block_size(self, nbytes: int) -> int:
        """The size itself, unless a block of about that size lies idle: then the top of its class.

        So weights get exact blocks, and results that follow a length share a few.
        """
        if nbytes < SHARED_BYTES:
            return nbytes
        step = (1 << nbytes.bit_length() - 1) // CLASSES_PER_DOUBLING
        top = -(-nbytes // step) * step
        if self.spare.get(top) or self.spare.get(self._latest.get(top, top)):
            return top
        self._latest[top] = nbytes
        return nbytes

    def workspace_size(self, nbytes: int) -> int:
        """The block to take for a run with lengths: the last such run's, if it is idle and fits."""
        last = self._workspace
        if self.spare.get(last):
            if nbytes <= last:
                return last
            self.idle(last)  # It is outgrown, and goes back to the system.
        self._workspace = nbytes
        return nbytes

    def _take_back(self, loan: weakref.ref[Any]) -> None:
        self.give(*self._lent.pop(loan))

    def take(self, nbytes: int) -> Block:
        return self.idle(nbytes) or self._create(nbytes)

    def idle(self, nbytes: int) -> Block | None:
        """A spare block of just this size, if there is one."""
        while self._ended:
            try:
                loan = self._ended.pop()
            except IndexError:  # Another thread was quicker.
                break
            self.give(*self._lent.pop(loan))
        try:
            block = self.spare[nbytes].pop()
        except (KeyError, IndexError):
            return None
        self.spare_bytes -= nbytes + BLOCK_OVERHEAD
        return block

    def give(self, nbytes: int, block: Block) -> None:
        if nbytes < self.limit:
            self.spare.setdefault(nbytes, []).append(block)
            self.spare_bytes += nbytes + BLOCK_OVERHEAD
            if self.spare_bytes > self.limit:
                self.trim(self.limit * 7 // 8)  # With room to spare, since a trim visits each size.

    def trim(self, limit: int) -> None:
        """Return the oldest sizes to the system, until at most `limit` bytes are spare."""
        held = 0
        for nbytes, blocks in reversed(self.spare.copy().items()):
            cost = nbytes + BLOCK_OVERHEAD
            del blocks[(limit - held) // cost :]
            held += len(blocks) * cost
            if not blocks:
                self.spare.pop(nbytes, None)
        self.spare_bytes = held

    def _create(self, nbytes: int) -> Block:
        if nbytes < 0:
            raise ValueError(f"allocate: a buffer cannot have {nbytes} bytes")
        self._unchecked += nbytes + BLOCK_OVERHEAD
        if self._unchecked >= UNCHECKED_BYTES:
            self._unchecked = 0
            self.trim(POOL_BYTES_WHILE_GROWING)
            self._require_room(nbytes)
        if nbytes < SLAB_SIZES.start or sanitizer.ACTIVE:
            pointer, owner = _from_heap(nbytes)
        else:
            pointer, owner = self._from_slab(nbytes) if nbytes in SLAB_SIZES else _mapped(nbytes)
            self._mappings[weakref.ref(owner, self._mappings.pop)] = nbytes
        return RECORD.pack(int(ffi.cast(INTEGER, pointer)), nbytes), pointer, owner

    def _require_room(self, nbytes: int) -> None:
        """Refuse now what the system would promise, and then kill the process for using."""
        if nbytes > self._room():
            self.trim(0)
            if nbytes > (room := self._room()):
                raise MemoryError(f"cannot allocate {nbytes:,} bytes: only {room:,.0f} are free")

    def _room(self) -> float:
        untouched = sum(self._mappings.copy().values()) - machine.touched_bytes()
        return max(0, machine.free_bytes() - max(0, untouched))

    def _from_slab(self, nbytes: int) -> tuple[Any, Any]:
        """The next pages of a slab. They go back to the system when their owner is freed."""
        # An odd number of pages keeps buffers of equal size from competing for the same cache sets.
        span = (-(-nbytes // mmap.PAGESIZE) | 1) * mmap.PAGESIZE
        try:
            mapping, base, start = self._slabs.pop()
        except IndexError:
            start = SLAB_BYTES
        if start + span > SLAB_BYTES:
            mapping, base, start = _map(SLAB_BYTES)
        self._slabs.append((mapping, base, start + span))

        # At exit, a buffer can outlive this module's globals.
        suppress, advice = contextlib.suppress, mmap.MADV_DONTNEED

        def release(_: object) -> None:
            with suppress(OSError):  # Locked memory stays until its whole slab is free.
                mapping.madvise(advice, start, span)

        return base + start, ffi.gc(base + start, release)


class SparsePool(Pool):
    """Blocks of which most is never touched. They have small pages, and no memory is set aside."""

    def _create(self, nbytes: int) -> Block:
        if sanitizer.ACTIVE:
            return super()._create(nbytes)
        mapping = _anonymous(nbytes, NO_RESERVE)
        with contextlib.suppress(AttributeError, OSError):
            mapping.madvise(mmap.MADV_NOHUGEPAGE)
        base = ffi.from_buffer(BYTES, mapping)
        return RECORD.pack(int(ffi.cast(INTEGER, base)), nbytes), base + 0, base


def _anonymous(nbytes: int, flags: int = 0, *, extra: int = 0) -> mmap.mmap:
    try:
        return mmap.mmap(-1, nbytes + extra, flags=mmap.MAP_PRIVATE | flags)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {nbytes:,} bytes: {error}") from None


def _map(nbytes: int) -> tuple[mmap.mmap, Any, int]:
    """A mapping, a pointer that holds it, and an offset from which `nbytes` are on huge pages."""
    mapping = _anonymous(nbytes, extra=HUGE_PAGE)
    base = ffi.from_buffer(BYTES, mapping)
    start = -int(ffi.cast(INTEGER, base)) % HUGE_PAGE
    with contextlib.suppress(AttributeError, OSError):  # Not every system has huge pages.
        mapping.madvise(mmap.MADV_HUGEPAGE, start, nbytes - nbytes % HUGE_PAGE)
    return mapping, base, start


def _mapped(nbytes: int) -> tuple[Any, Any]:
    _, base, start = _map(nbytes)
    return base + start, base


def _from_heap(nbytes: int) -> tuple[Any, Any]:
    cell = ffi.new(POINTER_CELL)
    if posix_memalign(cell, ALIGNMENT, max(nbytes, 1)):
        raise MemoryError(f"cannot allocate {nbytes:,} bytes")
    return ffi.cast(BYTE_POINTER, cell[0]), ffi.gc(cell[0], free)


POOL = Pool(0 if sanitizer.ACTIVE else POOL_BYTES)
SPARSE_POOL = SparsePool(POOL.limit)


class CPUBuffer:
    """`nbytes` of aligned memory, which go back to the pool with this object."""

    __slots__ = ("__weakref__", "_pointer", "nbytes", "record")
    _pointer: Any
    nbytes: int
    record: bytes

    def __reduce__(self) -> NoReturn:
        raise TypeError("a buffer cannot be copied or pickled; read its bytes instead")

    def copy(self) -> CPUBuffer:
        """A new buffer with the same bytes."""
        other = allocate(self.nbytes)
        ffi.memmove(other._pointer, self._pointer, self.nbytes)
        return other

    def view(self) -> memoryview:
        """Its own bytes, which last as long as the view does."""
        return memoryview(ffi.buffer(self._pointer, self.nbytes))

    def write(self, data: memoryview) -> None:
        """Fill the buffer from `nbytes` contiguous bytes."""
        check_transfer("write", data, self.nbytes)
        ffi.memmove(self._pointer, data, self.nbytes)

    def read(self, into: memoryview) -> None:
        """Copy the buffer to `nbytes` contiguous bytes."""
        check_transfer("read", into, self.nbytes)
        ffi.memmove(into, self._pointer, self.nbytes)


def allocate(nbytes: int) -> CPUBuffer:
    """A new buffer. Python's count of references tells whether a recent loan has ended."""
    buffer = CPUBuffer()
    buffer.nbytes = nbytes = operator.index(nbytes)
    for loan in POOL.recent.get(nbytes, ()):
        # The buffer takes hold first, so that two threads cannot both find that they are alone.
        buffer.record, buffer._pointer = loan
        if sys.getrefcount(buffer._pointer) == 3:  # The loan, this buffer and the argument.
            return buffer
    buffer.record, buffer._pointer = loan = POOL.lend(nbytes)
    POOL.note_recent(nbytes, loan)
    return buffer


class BorrowedBuffer(CPUBuffer):
    """Another library's memory, which lasts as long as `owner` does."""

    __slots__ = ("_owner",)

    def __init__(self, address: int, nbytes: int, owner: object) -> None:
        self.record, self.nbytes, self._owner = RECORD.pack(address, nbytes), nbytes, owner

    @property
    def _pointer(self) -> Any:
        """It is made on demand, as a run needs only the record. Its destructor holds the owner."""
        pointer, owner = ffi.cast(BYTE_POINTER, RECORD.unpack(self.record)[0]), self._owner
        return ffi.gc(pointer, lambda _: owner)
