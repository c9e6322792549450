import dataclasses
import math
import struct
from importlib.metadata import entry_points

import numpy as np
import pytest
from handwritten import ARENA, IN, OUT, constant, kernel, program

from uopc.ir.abi import Argument, CheckArg, DeviceOptions, Layout, Region, dtypes
from uopc.runtime.cpu import CPUDevice

COPY = program(kernel("a[chunk] = b[chunk];", OUT, IN, chunks=3), size=3, inputs=1)
INCREMENT = kernel("a[chunk] += 1;", OUT, symbol="increment", chunks=3)


def test_the_device_is_an_entry_point():
    assert entry_points(group="uopc.devices")["cpu"].load() is CPUDevice


def test_kernels_run_in_order_through_the_arena(device):
    later = Argument(Region.ARENA, offset=64)
    kernels = (
        kernel("a[chunk] = b[chunk] + 1;", ARENA, IN, symbol="first", chunks=3),
        kernel("a[chunk] = b[2 - chunk] * 10;", later, ARENA, symbol="second", chunks=3),
        kernel("a[chunk] = b[chunk] + c[chunk];", OUT, ARENA, later, symbol="third", chunks=3),
    )
    made = program(*kernels, size=3, inputs=1, arena_bytes=128)
    assert device.run(made, np.int32([1, 2, 3]))[0].tolist() == [42, 33, 24]


def test_buffers_arena_and_scratch_are_aligned(device):
    body = "a[chunk] = ((long)a | (long)b | (long)scratch) % 64;"
    made = program(kernel(body, OUT, ARENA, chunks=99, scratch_bytes=7), size=99, arena_bytes=5)
    assert device.run(made)[0].tolist() == [0] * 99


def test_empty_programs_kernels_and_buffers(device):
    assert device.run(program(size=0, inputs=1), np.int32([]))[0].tolist() == []
    never = kernel("*a = 9;", OUT, symbol="never", chunks=0)
    assert device.run(program(kernel("*a = 1;", OUT), never))[0].tolist() == [1]


def test_unused_slots_are_ignored(device):
    copy = kernel("*a = *b;", OUT, Argument(Region.INPUT, 1))
    made = dataclasses.replace(program(copy), inputs=(None, Layout(dtypes.i32, 1), None))
    assert device.run(made, "anything", np.int32([5]))[0].tolist() == [5]


def test_an_output_that_reuses_an_input_updates_it(device):
    values = np.int32([1, 2, 3])
    device.run(program(INCREMENT, size=3, inputs=1, reuses=0), values)
    assert values.tolist() == [2, 3, 4]


def test_kernels_may_call_the_math_and_c_libraries(device):
    body = "__builtin_memset(a, 0, b[0] * 8); a[1] = __builtin_fmod(b[1], b[0]);"
    made = program(kernel(body, OUT, IN, element="double"), size=2, dtype=dtypes.f64, inputs=1)
    assert device.run(made, np.float64([2, 7.5]))[0].tolist() == [0, 1.5]


def test_products_are_not_contracted(device):
    body = "a[0] = a[1] = b[0] * b[0] - b[1];"
    made = program(kernel(body, OUT, IN, element="float"), size=2, dtype=dtypes.f32, inputs=1)
    x = np.float32(1 + 2**-12)
    assert device.run(made, np.float32([x, x * x]))[0].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("kind", "error"),
    [("value", ValueError), ("index", IndexError), ("division", ZeroDivisionError)],
)
def test_a_failed_check_stops_the_run(device, kind, error):
    check = kernel("*(char *)a = b[0] < 0;", ARENA, IN, check=CheckArg("it is negative", kind))
    loaded = device.load(program(check, INCREMENT, size=3, inputs=1, reuses=0, arena_bytes=1))
    buffer, values = device.allocate(12), np.int32([-1, 2, 3])
    buffer.write(values.data)
    finished = bytearray(1)
    with pytest.raises(error, match="it is negative"):
        loaded.run([buffer], [buffer], finished=finished)
    assert not finished[0]
    buffer.read(values.data)
    assert values.tolist() == [-1, 2, 3]
    buffer.write(np.int32([1, 2, 3]).data)
    loaded.run([buffer], [buffer])
    buffer.read(values.data)
    assert values.tolist() == [2, 3, 4]


def passed_scalar(device, dtype, value):
    """The bytes that a kernel finds at a scalar's address."""
    scalar = Argument(Region.SCALAR, 1)
    copy = kernel("a[chunk] = b[chunk];", OUT, scalar, element="char", chunks=dtype.itemsize)
    made = program(copy, size=dtype.itemsize, dtype=dtypes.u8, scalars=(None, dtype))
    return bytes(device.run(made, scalars=[None, value])[0])


@pytest.mark.parametrize(
    ("dtype", "value", "code", "expected"),
    [
        (dtypes.bool, 2, "?", True),
        (dtypes.i8, -128, "b", -128),
        (dtypes.u32, 2**32 - 1, "I", 2**32 - 1),
        (dtypes.i64, np.int64(-(2**40)), "q", -(2**40)),
        (dtypes.f32, 0.1, "f", 0.1),
        (dtypes.f32, 3, "f", 3),
        (dtypes.f32, -1e300, "f", -math.inf),
        (dtypes.f64, -0.0, "d", -0.0),
        (dtypes.f16, 1e6, "e", math.inf),
        (dtypes.bf16, 1 + 2**-8, "H", 0x3F80),
        (dtypes.bf16, 1 + 2**-8 + 2**-40, "H", 0x3F81),
        (dtypes.bf16, -3.4e38, "H", 0xFF80),
        (dtypes.bf16, 1.7976931348623157e308, "H", 0x7F80),
        (dtypes.f32, 10**400, "f", math.inf),
    ],
    ids=lambda value: str(value)[:12],
)
def test_scalars_arrive_in_their_dtype(device, dtype, value, code, expected):
    assert passed_scalar(device, dtype, value) == struct.pack(code, expected)


@pytest.mark.parametrize(
    ("dtype", "value", "error", "message"),
    [
        (dtypes.i32, 2**31, OverflowError, "scalar 1 is 2147483648, which does not fit i32"),
        (dtypes.i32, 1.5, TypeError, "scalar 1 must be i32, not 1.5"),
        (dtypes.f32, "1", TypeError, "scalar 1 must be f32"),
    ],
)
def test_a_bad_scalar_is_named(device, dtype, value, error, message):
    with pytest.raises(error, match=message):
        passed_scalar(device, dtype, value)


def test_missing_arguments_are_counted(device):
    with pytest.raises(ValueError, match="needs 1 scalars, got 0"):
        device.run(program(scalars=(dtypes.f32,)))
    with pytest.raises(TypeError, match="needs 1 arrays, got 0"):
        device.run(COPY)


@pytest.mark.parametrize(
    ("array", "error", "message"),
    [
        ([1, 2, 3], TypeError, "must be an array, not list"),
        (np.float32([1, 2, 3]), TypeError, "must be i32, not f32"),
        (np.int64([1, 2, 3]), TypeError, "must be i32, not i64"),
        (np.zeros(3, np.dtype("i4").newbyteorder()), TypeError, "must be i32, not format"),
        (np.int32([1, 2]), ValueError, "must have 3 elements, not 2"),
        (np.zeros(6, np.int32)[::2], ValueError, "is not contiguous"),
        (np.frombuffer(bytes(12), np.int32), ValueError, "is read-only"),
    ],
)
def test_a_bad_array_is_named(device, array, error, message):
    with pytest.raises(error, match=f"input 0 {message}"):
        device.run(program(INCREMENT, size=3, inputs=1, reuses=0), array)


def test_a_wrong_buffer_is_named(device):
    right, other, short = map(device.allocate, (12, 12, 8))
    copy = device.load(COPY)
    with pytest.raises(ValueError, match="input 0 must have 12 bytes, not 8"):
        copy.run([short], [right])
    with pytest.raises(ValueError, match="output 0 is missing"):
        copy.run([right], [])
    with pytest.raises(TypeError, match="output 0 must be a CPU buffer, not bytearray"):
        copy.run([right], [bytearray(12)])
    with pytest.raises(ValueError, match="output 0 must be the same buffer as input 0"):
        device.load(program(INCREMENT, size=3, inputs=1, reuses=0)).run([right], [other])


@pytest.mark.parametrize(
    ("made", "message"),
    [
        (program(kernel("", IN)), "takes byte 0 of input 0"),
        (program(kernel("", Argument(Region.ARENA, offset=64))), "takes byte 64 of arena"),
        (program(kernel("", Argument(Region.SCALAR))), "takes byte 0 of scalar 0"),
        (program(kernel("", check=CheckArg("no"))), "has a check but no argument"),
        (program(reuses=0), "reuses input 0, which is unused"),
    ],
)
def test_a_malformed_program_is_refused(device, made, message):
    with pytest.raises(ValueError, match=message):
        device.load(made)


def test_profile_runs_and_times_each_kernel(device):
    loaded = device.load(program(*constant(1).kernels, kernel("*a += 6;", OUT, symbol="add")))
    buffer, result = device.allocate(4), np.int32([0])
    seconds = loaded.profile([], [buffer])
    buffer.read(result.data)
    assert result.tolist() == [7]
    assert len(seconds) == 2
    assert min(seconds) >= 0


def test_a_thread_count_below_one_is_refused():
    with pytest.raises(ValueError, match="threads must be at least 1, not 0"):
        CPUDevice(DeviceOptions(threads=0))
