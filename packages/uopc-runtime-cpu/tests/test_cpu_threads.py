import os
import platform
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from handwritten import ARENA, IN, OUT, kernel, output_of, program

from uopc.ir.abi import DeviceOptions
from uopc.runtime.cpu import CPUDevice

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")

# No chunk ends before all have begun, so each needs a thread of its own.
MEET = """
    __atomic_fetch_add(b, 1, __ATOMIC_SEQ_CST);
    for (int tries = 0; tries < 60000 && __atomic_load_n(b, __ATOMIC_SEQ_CST) < 4; tries++)
        usleep(500);
"""


def meeting(body):
    """The source of a script's `meeting`, a program whose four chunks run on four threads."""
    return f"""
    clear = kernel("*a = 0;", ARENA, symbol="clear")
    includes = ("#include <unistd.h>", "#include <pthread.h>")
    meet = kernel({MEET + body!r}, OUT, ARENA, chunks=4, scratch_bytes=8, declarations=includes)
    meeting = program(clear, meet, size=4, arena_bytes=4)
    device = make_device(threads=4)
    """


@pytest.mark.parametrize("threads", [1, 2, 3, 8])
def test_every_chunk_runs_once_over_many_launches(kernel_cache, threads):
    device = CPUDevice(DeviceOptions(cache=kernel_cache, threads=threads))
    counts = [1, 2, 3, 5, 8, 64, 129, 1031] * 250
    kernels = [kernel("a[chunk]++;", OUT, chunks=count) for count in counts]
    totals = np.zeros(1031, np.int32)
    device.run(program(*kernels, size=1031, inputs=1, reuses=0), totals)
    assert totals.tolist() == (np.array(counts) > np.arange(1031)[:, None]).sum(1).tolist()


def test_a_kernel_sees_all_that_the_one_before_wrote(device):
    forth = kernel("a[chunk] = b[(chunk + 37) % 64] + 1;", ARENA, OUT, chunks=64)
    back = kernel("a[chunk] = b[(chunk + 37) % 64] + 1;", OUT, ARENA, chunks=64)
    values = np.arange(64, dtype=np.int32)
    made = program(*[forth, back] * 2000, size=64, inputs=1, reuses=0, arena_bytes=256)
    device.run(made, values)
    assert values.tolist() == (np.roll(np.arange(64), -37 * 4000) + 4000).tolist()


def test_chunks_run_side_by_side_each_with_its_own_scratch(kernel_cache):
    text = meeting("a[chunk] = *b == 4 ? (scratch - (char *)b) : -1;")
    text += "print(len({offset for offset in device.run(meeting)[0] if offset > 0}))"
    assert output_of(text, kernel_cache) == "4"


def test_the_caller_takes_the_first_share_and_each_worker_its_own(kernel_cache):
    text = meeting("a[chunk] = (long)pthread_self() >> 12 & 0xfffffff;")
    text += """import threading
    caller = threading.get_ident() >> 12 & 0xfffffff
    runs = (device.run(meeting)[0] for _ in range(200))
    print({(run[0] == caller, len(set(run))) for run in runs})
    """
    assert output_of(text, kernel_cache) == "{(True, 4)}"


def test_python_threads_share_a_program(device):
    first = kernel("a[chunk] = b[chunk] * 2;", ARENA, IN, symbol="first", chunks=500)
    second = kernel("a[chunk] = b[chunk] + 1;", OUT, ARENA, symbol="second", chunks=500)
    made = program(first, second, size=500, inputs=1, arena_bytes=2000)

    def results(value):
        data = np.full(500, value, np.int32)
        return {each for _ in range(200) for each in device.run(made, data)[0]}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(results, range(4))) == [{1}, {3}, {5}, {7}]


def test_a_forked_child_gets_new_workers_even_in_the_middle_of_a_run(kernel_cache):
    text = meeting("a[chunk] = *b == 4 ? (scratch - (char *)b) : -1;")
    text += """import signal, threading
    device.run(meeting)
    busy = program(*squares(500).kernels * 500, size=500)
    def keep_busy():
        while True:
            device.run(busy)
    device.run(busy)
    threading.Thread(target=keep_busy, daemon=True).start()
    statuses = []
    for _ in range(10):
        if not (child := os.fork()):
            signal.alarm(60)
            offsets = set(device.run(meeting)[0])
            os._exit(len(offsets - {-1}) * device.run(constant(2))[0][0])
        statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    print(set(statuses))
    """
    assert output_of(text, kernel_cache) == "{8}"


@on_linux
def test_idle_workers_sleep_and_wake(kernel_cache):
    text = meeting("a[chunk] = *b;")
    text += """from pathlib import Path
    def states():
        others = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
        return [Path(f"/proc/self/task/{task}/stat").read_text().split()[2] for task in others]
    for _ in range(2):
        result = device.run(meeting)[0].tolist()
        while "R" in states():
            time.sleep(0.01)
        print(result, states())
    """
    assert output_of(text, kernel_cache).splitlines() == ["[4, 4, 4, 4] ['S', 'S', 'S']"] * 2


@on_linux
@pytest.mark.parametrize(
    "create",
    ["*id = 0; return 0;", "return 11;"],
    ids=["workers never start", "the system refuses threads"],
)
def test_the_caller_finishes_alone(tmp_path, create):
    shim = tmp_path / "shim.h"
    shim.write_text(
        "#define _GNU_SOURCE\n#include <pthread.h>\n"
        f"static int pretend(pthread_t *id, ...) {{ {create} }}\n"
        "#define pthread_create pretend\n"
    )
    text = f"""
    result = make_device(threads=4, flags=("-include", "{shim}")).run(squares(9))[0]
    print(result.tolist(), len(os.listdir("/proc/self/task")))
    """
    assert output_of(text, tmp_path) == "[0, 1, 4, 9, 16, 25, 36, 49, 64] 1"


@on_linux
@pytest.mark.parametrize("variable", ["OMP_PROC_BIND=true", "OMP_PLACES=threads"])
def test_openmp_binds_neither_the_workers_nor_the_compiler(tmp_path, variable):
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2 or not shutil.which("gcc"):
        pytest.skip("needs two cores, and gcc for its libgomp")
    wrapper = tmp_path / "wrapper"
    wrapper.write_text(f'#!/bin/sh\nenv -i nproc > {tmp_path}/seen\nexec cc "$@"\n')
    wrapper.chmod(0o755)
    text = f"""
    import cffi
    from uopc.runtime.cpu import machine
    before = machine.cores()
    openmp = cffi.FFI().dlopen("libgomp.so.1")
    print(make_device().target.threads == before)
    make_device(threads=2, compiler="{wrapper}").run(squares(9))
    main, worker = sorted(map(int, os.listdir("/proc/self/task")), key=os.getpid().__ne__)
    while open(f"/proc/self/task/{{worker}}/stat").read().split()[2] == "R":
        time.sleep(0.01)  # It narrows its mask for a moment when it moves to another core.
    print([sorted(os.sched_getaffinity(task)) for task in (main, worker)])
    os.sched_setaffinity(0, [{cores[1]}])
    print(make_device().target.threads)
    """
    lines = output_of(text, tmp_path, **dict([variable.split("=")])).splitlines()
    assert lines == ["True", str([cores[:1], cores]), "1"]
    assert int((tmp_path / "seen").read_text()) == len(cores)


def test_a_long_run_resumes_after_each_pause(device):
    slow = kernel("usleep(60000); ++*a;", OUT, symbol="slow", declarations=("#include <unistd.h>",))
    assert device.run(program(kernel("*a = 0;", OUT), *[slow] * 5))[0].tolist() == [5]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")
def test_kernels_keep_subnormals_when_the_caller_flushes_them(tmp_path):
    text = meeting("volatile float tiny = 1e-38f; tiny /= 16; a[chunk] = tiny != 0;")
    text += f"""import cffi, subprocess
    source = "void flush(void) {{ __builtin_ia32_ldmxcsr(0x9fc0); }}"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", "{tmp_path}/flush.so"]
    subprocess.run(command, input=source, text=True, check=True)
    ffi = cffi.FFI()
    ffi.cdef("void flush(void);")
    ffi.dlopen("{tmp_path}/flush.so").flush()
    print(device.run(meeting)[0].tolist(), sys.float_info.min / 2)
    """
    assert output_of(text, tmp_path) == "[1, 1, 1, 1] 0.0"


def test_more_threads_than_the_pool_allows_still_work(kernel_cache):
    text = """
    count = kernel("__atomic_fetch_add(a, 1, __ATOMIC_RELAXED);", OUT, chunks=100_000)
    made = program(kernel("*a = 0;", OUT, symbol="clear"), count)
    print(make_device(threads=2000).run(made)[0][0])
    """
    assert output_of(text, kernel_cache) == "100000"
