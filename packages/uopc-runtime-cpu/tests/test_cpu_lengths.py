"""Programs with run-time lengths: binding them, and the threads and the memory that they take."""

import dataclasses
import gc
import pickle
import sys
import weakref

import numpy as np
import pytest
from handwritten import ARENA, IN, OUT, kernel, output_of, program

from uopc.ir.abi import Argument, CheckArg, DeviceOptions, Dim, Layout, Region, dtypes
from uopc.runtime.cpu import CPUDevice, executable, linked, loader, machine, memory

MEGABYTE = 1 << 20
N, LENGTH = Dim("n", 1 << 24, hint=64), Argument(Region.SCALAR)


def with_length(*kernels, length=N, **fields):
    return program(*kernels, scalars=(dtypes.i64,), lengths=(length,), **fields)


def mirrored(n=N, **fields):
    """x + 1 and 10 * x lie side by side in the arena, the second reversed. They are added."""
    second = Argument(Region.ARENA, offset=(4 * n + 63) // 64 * 64)
    first = "a[chunk] = c[chunk] + 1; b[*(long long *)d - 1 - chunk] = 10 * c[chunk];"
    kernels = (
        kernel(first, ARENA, second, IN, LENGTH, symbol="first", chunks=n),
        kernel("a[chunk] = b[chunk] + c[chunk];", OUT, ARENA, second, symbol="second", chunks=n),
    )
    arena_bytes = second.offset + 4 * n
    return with_length(*kernels, length=n, size=n, inputs=1, arena_bytes=arena_bytes, **fields)


def expected(x):
    return (x + 1 + 10 * x[::-1]).tolist()


@pytest.mark.parametrize("name", ["n", "lambda", "lengths"])
def test_one_program_runs_at_every_length(device, name):
    made = mirrored(Dim(name, 1000))
    for n in (5, 0, 1, 16, 17, 1000):
        x = np.arange(n, dtype="i4")
        assert device.run(made, x)[0].tolist() == expected(x)


def test_a_new_length_hashes_no_source_and_looks_up_no_symbol(device, monkeypatch):
    made = mirrored()
    device.load(made.at({"n": 2}))
    monkeypatch.delattr(loader, "digest")
    monkeypatch.delattr(linked, "find_symbol")
    bound = made.at({"n": 3})
    assert device.load(bound).compiled == 0
    assert "kernels" not in vars(bound)


def test_what_a_device_keeps_for_a_program_goes_with_it(device):
    made = mirrored()
    kept = weakref.ref(device.load(made.at({"n": 2}))._linked)
    assert kept() is not None
    del made
    gc.collect()
    assert kept() is None


@pytest.mark.parametrize("copied", [dataclasses.replace, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_bound_program_is_plain_data_for_a_device_that_knows_no_lengths(device, copied):
    bound, x = copied(mirrored().at({"n": 20})), np.arange(20, dtype="i4")
    assert [k.chunks for k in bound.kernels] == [20, 20]
    assert [argument.offset for argument in bound.kernels[1].arguments] == [0, 0, 128]
    assert (bound.lengths, bound.arena_bytes, bound.inputs[0].size) == ((), 208, 20)
    assert device.run(bound, x)[0].tolist() == expected(x)
    with pytest.raises(ValueError, match=r"must end with its lengths, \(20,\), not \(21,\)"):
        device.run(bound, x, scalars=[21])


def test_a_bound_program_refuses_other_lengths_and_other_buffers(device):
    loaded, right, long = device.load(mirrored().at({"n": 3})), *map(device.allocate, (12, 16))
    with pytest.raises(ValueError, match=r"must end with its lengths, \(3,\), not \(4,\)"):
        loaded.run([right], [right], [4])
    with pytest.raises(ValueError, match="needs 1 scalars, got 0"):
        loaded.run([right], [right])
    with pytest.raises(ValueError, match="input 0 must have 12 bytes, not 16"):
        loaded.run([long], [right], [3])


def test_lengths_that_are_missing_or_not_allowed_are_named(device):
    made, x = mirrored(Dim("n", 9), conditions=(Dim("n", 9) - 2,)), np.zeros(10, "i4")
    with pytest.raises(ValueError, match=r'has lengths; load program.at\({"n": ...}\)'):
        device.load(made)
    with pytest.raises(ValueError, match="n must be from 0 to 9"):
        made.at({})
    with pytest.raises(ValueError, match="size of input 0 is 10, but must be n"):
        device.run(made, x)
    with pytest.raises(ValueError, match="n - 2 must not be negative"):
        device.run(made, x[:1])
    with pytest.raises(ValueError, match="has no length 'm'"):
        device.run(made, x[:3], lengths={"m": 3})
    with pytest.raises(ValueError, match="are the lengths, and must be i64"):
        device.run(dataclasses.replace(made, scalars=(dtypes.i32,)), x[:3])


def test_a_length_that_no_array_tells_is_given_and_follows_the_other_scalars(device):
    scalars = Argument(Region.SCALAR, 0), Argument(Region.SCALAR, 1)
    fill = kernel("a[chunk] = *b + *(long long *)c;", OUT, *scalars, chunks=N)
    made = program(fill, size=N, scalars=(dtypes.i32, dtypes.i64), lengths=(N,))
    assert device.run(made, scalars=[40], lengths={"n": 2})[0].tolist() == [42, 42]
    with pytest.raises(ValueError, match=r'do not tell n; pass lengths={"n": ...}'):
        device.run(made, scalars=[40])
    with pytest.raises(ValueError, match="needs 1 scalars, got 0"):
        device.run(made, lengths={"n": 2})


def test_an_empty_view_may_start_beyond_its_buffer(device):
    column = kernel("a[chunk] = b[2 * chunk];", OUT, Argument(Region.INPUT, 0, 4), chunks=N)
    made = dataclasses.replace(with_length(column, size=N), inputs=(Layout(dtypes.i32, 2 * N),))
    assert device.run(made, np.int32([1, 2, 3, 4]))[0].tolist() == [2, 4]
    assert device.run(dataclasses.replace(made.at({"n": 0})), np.int32([]))[0].tolist() == []


def test_a_failed_check_gives_the_size_of_that_run(device):
    check = CheckArg("the index must be below", "index", N + 1)
    made = with_length(kernel("*(char *)a = 1;", ARENA, check=check), arena_bytes=1)
    for n in (3, 8):
        with pytest.raises(IndexError, match=f"must be below {n + 1}$"):
            device.run(made, lengths={"n": n})


@pytest.mark.skipif(sys.platform != "linux", reason="it counts the threads in /proc")
def test_a_length_too_short_to_repay_a_thread_starts_none(kernel_cache):
    script = """
    n, device = Dim("n", 1 << 20), make_device(threads=4)
    work = kernel("a[chunk] = 1;", OUT, chunks=8, operations=10 * n)
    made = program(work, size=8, scalars=(dtypes.i64,), lengths=(n,))
    device.load(made.at({"n": 0}))
    before = len(os.listdir("/proc/self/task"))
    for length in (100, 5000, 1 << 20):
        assert device.run(made, lengths={"n": length})[0].tolist() == [1] * 8
        print(len(os.listdir("/proc/self/task")) - before)
    """
    assert output_of(script, kernel_cache).split() == ["0", "1", "3"]


@pytest.fixture
def created(monkeypatch):
    """The size of each block that a fresh pool takes from the system."""
    pool, sizes = memory.Pool(memory.POOL_BYTES), []
    monkeypatch.setattr(pool, "_create", lambda n: sizes.append(n) or memory.Pool._create(pool, n))
    monkeypatch.setattr(memory, "POOL", pool)
    monkeypatch.setattr(executable, "POOL", pool)
    return sizes


def test_hundreds_of_lengths_share_one_workspace(device, created):
    made = with_length(kernel("*a = 1;", OUT), arena_bytes=N * (256 << 10))
    for n in np.random.default_rng(0).permutation(300):
        device.run(made, lengths={"n": n})
    assert len(created) < 12
    assert memory.POOL.spare_bytes < 90 * MEGABYTE  # The longest takes 75.


def test_hundreds_of_sizes_of_buffer_share_a_few_blocks(device, created):
    for nbytes in np.random.default_rng(0).integers(100_000, 2_000_000, 500).tolist():
        buffer = device.allocate(nbytes)
        assert len(buffer.view()) == memory.RECORD.unpack(buffer.record)[1] == nbytes
        del buffer
    assert len(created) < 40


def test_buffers_that_are_kept_get_no_more_than_they_ask_for(device, created):
    kept = [device.allocate(100_000 + step) for step in range(20)]
    assert created == [buffer.nbytes for buffer in kept]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the resident size from /proc")
def test_scratch_costs_only_the_pages_that_are_touched(kernel_cache, monkeypatch):
    body = "for (int at = 0; at < 64; at++) scratch[at << 22] = 1; a[chunk] = scratch[0];"
    made = with_length(kernel(body, OUT, chunks=N, scratch_bytes=1 << 28), size=N)
    device = CPUDevice(DeviceOptions(cache=kernel_cache, threads=2))
    device.load(made.at({"n": 1}))
    monkeypatch.setattr(machine, "free_bytes", lambda: 100 * MEGABYTE)
    before = machine.touched_bytes()
    for n in range(1, 20):
        assert device.run(made, lengths={"n": n})[0].tolist() == [1] * n
    assert machine.touched_bytes() - before < 16 * MEGABYTE
