import copy
import gc
import pickle
import sys

import numpy as np
import pytest
from handwritten import OUT, kernel, program

from uopc.runtime.cpu import machine, memory

MEGABYTE = 1 << 20


def address(buffer):
    return memory.RECORD.unpack(buffer.record)[0]


@pytest.mark.parametrize("size", [0, 1, 63, 4097, MEGABYTE + 1, 2 * MEGABYTE, 16 * MEGABYTE + 1])
def test_buffers_are_aligned_and_keep_their_bytes(device, size):
    data, back = np.random.default_rng(size).bytes(size), bytearray(size)
    buffer = device.allocate(size)
    buffer.write(memoryview(data))
    duplicate = buffer.copy()
    buffer.write(memoryview(bytes(size)))
    duplicate.read(memoryview(back))
    assert back == data
    assert address(buffer) % 64 == 0


def test_freed_memory_is_reused_and_live_memory_is_not(device):
    first, second = device.allocate(1000), device.allocate(1000)
    freed = address(first)
    assert freed != address(second)
    del first
    assert address(device.allocate(1000)) == freed


@pytest.mark.parametrize("size", [40, 2 * MEGABYTE])
def test_a_buffer_in_a_cycle_lasts_through_finalizers_and_is_then_reused_not_freed(
    device, monkeypatch, size
):
    class Holder:
        def __del__(self):
            seen.extend([address(self.buffer), address(device.allocate(size))])

    seen, freed = [], []
    monkeypatch.setattr(memory, "free", freed.append)
    monkeypatch.setattr(memory, "POOL", memory.Pool(memory.POOL_BYTES))
    holder = Holder()
    holder.buffer, holder.cycle = device.allocate(size), holder
    del holder
    gc.collect()
    assert len(set(seen)) == 2
    assert not freed
    assert set(map(address, [device.allocate(size), device.allocate(size)])) == set(seen)
    assert len(memory.POOL._mappings) == (0 if size == 40 else 2)


def test_freeing_a_small_buffer_runs_no_python_that_could_swallow_ctrl_c(device):
    buffer, calls = device.allocate(4), []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame))
    del buffer
    sys.setprofile(None)
    assert not calls


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the resident size from /proc")
def test_buffers_that_share_a_slab_are_apart_and_are_freed_one_by_one(device, monkeypatch):
    monkeypatch.setattr(memory, "POOL", memory.Pool(0))
    size, back = MEGABYTE + 1, bytearray(MEGABYTE + 1)
    buffers = {number: device.allocate(size) for number in range(70)}
    for number, buffer in buffers.items():
        buffer.write(memoryview(bytes([number + 1]) * size))
    before = machine.touched_bytes()
    buffers = {number: buffers[number] for number in range(0, 70, 7)}
    device.allocate(0)  # The pool takes small buffers back at its next allocation.
    assert before - machine.touched_bytes() > 40 * MEGABYTE
    for number, buffer in buffers.items():
        buffer.read(memoryview(back))
        assert back == bytes([number + 1]) * size


def test_the_pool_is_bounded():
    pool = memory.Pool(MEGABYTE)
    for size in [*range(1000, 300_000, 1000), 2 * MEGABYTE]:
        pool.give(size, pool.take(size))
        assert sum(size * len(blocks) for size, blocks in pool.spare.items()) <= MEGABYTE


def test_small_new_buffers_keep_a_spare_arena_and_large_ones_free_it():
    pool, arena = memory.Pool(memory.POOL_BYTES), 100 * MEGABYTE
    pool.give(arena, pool.take(arena))
    losses = [pool.take(4) for _ in range(1000)]
    assert len({record for record, _, _ in losses}) == 1000
    assert len(pool.spare[arena]) == 1
    pool.take(arena + 1)
    assert arena not in pool.spare


@pytest.mark.parametrize("size", [1 << 46, 1 << 63, 1 << 80])
def test_what_cannot_fit_is_a_memory_error(device, size):
    with pytest.raises(MemoryError, match=f"cannot allocate {size:,} bytes"):
        device.allocate(size)
    assert device.allocate(8).nbytes == 8


def test_an_arena_that_cannot_fit_is_a_memory_error(device):
    with pytest.raises(MemoryError, match="cannot allocate"):
        device.run(program(kernel("*a = 1;", OUT), arena_bytes=1 << 50))


def test_memory_that_is_promised_but_untouched_counts_as_used(monkeypatch):
    monkeypatch.setattr(machine, "free_bytes", lambda: 100 * MEGABYTE)
    monkeypatch.setattr(machine, "touched_bytes", lambda: 0)
    pool = memory.Pool(memory.POOL_BYTES)
    held = pool.take(60 * MEGABYTE)
    with pytest.raises(MemoryError, match="only 41,943,040 are free"):
        pool.take(60 * MEGABYTE)
    del held
    pool.take(60 * MEGABYTE)


def test_bad_sizes_and_views_are_refused(device):
    with pytest.raises(ValueError, match="cannot have -1 bytes"):
        device.allocate(-1)
    with pytest.raises(TypeError):
        device.allocate(1.5)
    buffer = device.allocate(4)
    with pytest.raises(ValueError, match="has 4 bytes, not 5"):
        buffer.write(memoryview(bytes(5)))
    with pytest.raises(ValueError, match="not contiguous"):
        buffer.write(memoryview(bytes(8))[::2])
    with pytest.raises(ValueError, match="read-only"):
        buffer.read(memoryview(bytes(4)))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_a_buffer_cannot_get_two_owners(device, duplicate):
    with pytest.raises(TypeError, match="cannot be copied or pickled"):
        duplicate(device.allocate(4))


def test_a_buffer_can_be_freed_after_an_exit_has_cleared_the_module(monkeypatch):
    block, errors = memory.Pool(0)._create(memory.SLAB_SIZES.start), []
    monkeypatch.setattr(sys, "unraisablehook", errors.append)
    for name in ("contextlib", "mmap"):
        monkeypatch.setattr(memory, name, None)
    del block
    assert not errors


def test_a_small_block_is_not_lent_again_while_a_view_of_it_lives(device):
    view = device.allocate(24).view()
    view[:] = bytes(range(24))
    for _ in range(10):
        device.allocate(24).write(memoryview(bytes(24)))
    assert bytes(view) == bytes(range(24))


def test_a_block_is_not_lent_again_before_its_buffer_holds_it(device, monkeypatch):
    lend, others = memory.Pool.lend, []

    def interrupted(pool, nbytes):  # As another thread or a signal handler might.
        loan = lend(pool, nbytes)
        monkeypatch.undo()
        others.append(device.allocate(nbytes))
        return loan

    monkeypatch.setattr(memory.Pool, "lend", interrupted)
    assert address(device.allocate(1237)) != address(others[0])
