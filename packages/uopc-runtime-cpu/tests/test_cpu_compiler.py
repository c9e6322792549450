import dataclasses
import platform
import shutil
import subprocess

import numpy as np
import pytest
from handwritten import IN, OUT, constant, finish, kernel, output_of, program, start

from uopc.ir.abi import CompileError, DeviceOptions, Target, dtypes
from uopc.runtime.cpu import CPUDevice, machine
from uopc.runtime.cpu.compiler import Compiler

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


def error_of(made, **options):
    with pytest.raises(CompileError) as raised:
        CPUDevice(DeviceOptions(**options)).load(made)
    message = str(raised.value)
    assert "\n" not in message
    assert len(message) < 400
    return message


def test_no_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    message = error_of(constant(1), cache=str(tmp_path))
    assert message == "no C compiler found (tried gcc, cc, clang); install one or set CC"
    assert "(tried my-cc)" in error_of(constant(1), cache=str(tmp_path), compiler="my-cc")
    assert "no C compiler" in error_of(constant(1), cache=str(tmp_path), compiler="'unclosed")


def test_buffers_need_no_compiler():
    assert CPUDevice(DeviceOptions(compiler="no-such-compiler")).allocate(8).nbytes == 8


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("echo 'a note'; echo 'fatal error: no cc1' >&2; exit 1", "fatal error: no cc1"),
        ("exit 3", "no output, exit status 3"),
        ("exit 0", "no output, exit status 0"),
    ],
)
def test_a_broken_compiler_is_quoted_with_the_remedy(tmp_path, body, cause):
    message = error_of(constant(1), cache=str(tmp_path), compiler=script(tmp_path / "bad", body))
    assert message == f"bad failed ({cause}); check CFLAGS, or set CC to a working gcc or clang"


def test_a_bad_flag_is_named(kernel_cache):
    assert "-fno-such-flag" in error_of(constant(1), cache=kernel_cache, flags=("-fno-such-flag",))


def test_bad_source_gives_the_first_error(kernel_cache):
    assert "missing_name" in error_of(constant("missing_name"), cache=kernel_cache)


def test_a_missing_symbol_is_named(kernel_cache):
    renamed = dataclasses.replace(kernel("*a = 1;", OUT), symbol="elsewhere")
    assert "does not export elsewhere" in error_of(program(renamed), cache=kernel_cache)


def test_an_undefined_function_is_an_error_at_load(kernel_cache):
    made = program(kernel("*a = undefined_one();", OUT, declarations=("int undefined_one(void);",)))
    assert "undefined_one" in error_of(made, cache=kernel_cache)


def test_the_compiler_may_have_arguments_or_spaces_in_its_path(tmp_path):
    spaced = script(tmp_path / "my cc", 'exec cc -DVALUE=4 "$@"')
    for command, expected in ((spaced, 4), ("cc -DVALUE=5", 5)):
        device = CPUDevice(DeviceOptions(cache=str(tmp_path), compiler=command))
        assert device.run(constant("VALUE"))[0].tolist() == [expected]


@pytest.mark.skipif(not shutil.which("clang"), reason="needs clang")
def test_clang_builds_the_kernels_and_the_pool(tmp_path):
    text = "print(make_device(compiler='clang', threads=3).run(squares(4))[0].tolist())"
    assert output_of(text, tmp_path) == "[0, 1, 4, 9]"


def test_new_kernels_go_into_one_file_per_core(device, tmp_path, monkeypatch):
    device.load(constant(0))  # The launcher is built by now.
    monkeypatch.setattr(machine, "cores", lambda: 3)
    # Each build waits for the others to start, so they can only succeed side by side.
    body = f"""case "$1" in -shared)
        touch {tmp_path}/started.$$
        for try in $(seq 600); do
            [ $(ls {tmp_path}/started.* | wc -l) -ge 3 ] && exec cc "$@"
            sleep 0.05
        done
        exit 1;;
    esac
    exec cc "$@"
    """
    own = CPUDevice(DeviceOptions(cache=str(tmp_path), compiler=script(tmp_path / "meet", body)))
    shared = ("static int one(void) { return 1; }",)
    kernels = [
        kernel(f"a[{n}] = {n} + one();{' ' * 2000}", OUT, symbol=f"k{n}", declarations=shared)
        for n in range(7)
    ]
    made = program(*kernels, *kernels, size=7)
    assert own.load(made).compiled == 7
    assert own.run(made)[0].tolist() == [1, 2, 3, 4, 5, 6, 7]
    assert len(list(tmp_path.glob("started.*"))) == 3


AVX2 = "__SSE2__ __AVX2__ __FMA__ __F16C__"


@pytest.mark.parametrize(
    ("macros", "expected"),
    [
        (f"{AVX2} __AVX512F__ __AVX512VL__ __AVX512BW__ __AVX512DQ__", ("avx512", 64, 32, True)),
        (f"{AVX2} __AVX512F__", ("avx2", 32, 16, True)),
        (AVX2, ("avx2", 32, 16, True)),
        ("__SSE2__ __AVX__", ("sse2", 16, 16, False)),
        ("__aarch64__ __ARM_NEON", ("neon", 16, 32, True)),
        ("__riscv", ("generic", 16, 16, False)),
    ],
)
def test_the_target_follows_the_compilers_macros(tmp_path, macros, expected):
    body = f'for name in __GNUC__ {macros}; do echo "#define $name 1"; done'
    options = DeviceOptions(cache=str(tmp_path), compiler=script(tmp_path / "fake", body))
    target = CPUDevice(options).target
    assert (target.isa, target.vector_bytes, target.registers, target.fma) == expected


@on_x86
def test_flags_narrow_the_target_and_a_wider_program_is_refused(kernel_cache):
    device = CPUDevice(DeviceOptions(cache=kernel_cache, flags=("-march=x86-64",)))
    assert device.target.isa == "sse2"
    for isa in ("avx2", "neon", "unheard of"):
        with pytest.raises(CompileError, match=f"a program for {isa} cannot run on this sse2"):
            device.load(program(target=Target(isa=isa)))


@on_x86
@pytest.mark.parametrize("flag", ["-march=haswell", "-mavx2"])
def test_flags_beyond_the_cpu_are_refused(tmp_path, monkeypatch, flag):
    monkeypatch.setattr(machine, "processor", lambda: ("old", frozenset({"sse2"})))
    message = error_of(constant(1), cache=str(tmp_path), flags=(flag,))
    assert "avx2" in message
    assert "which this CPU lacks" in message


@pytest.mark.parametrize(
    "inherited",
    ["-march=nocona -mtune=haswell -O2", "-mno-avx -O0", "-Os -fno-inline -fvisibility=hidden"],
)
@pytest.mark.parametrize("through", ["CFLAGS", "CC"])
@pytest.mark.filterwarnings("error")
@on_x86
def test_flags_for_other_programs_cost_no_speed(device, kernel_cache, inherited, through):
    given = {"CFLAGS": {"inherited_flags": tuple(inherited.split())}}
    options = given.get(through, {"compiler": f"cc {inherited}"})
    own = CPUDevice(DeviceOptions(cache=kernel_cache, threads=4, **options))
    assert own.target == device.target
    body = "\n#if !__OPTIMIZE__ || __OPTIMIZE_SIZE__ || __NO_INLINE__\n#error\n#endif\n*a = 1;"
    assert own.run(program(kernel(body, OUT)))[0].tolist() == [1]


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_another_programs_warnings_and_dialect_stop_no_build(tmp_path, compiler):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    flags = "-Wall -Wextra -Werror -Werror=unused-parameter -std=c89 -pedantic-errors -D_GNU_SOURCE"
    device = f"make_device(compiler={compiler!r}, inherited_flags={tuple(flags.split())})"
    assert output_of(f"print({device}.run(squares(3))[0].tolist())", tmp_path) == "[0, 1, 4]"


def test_a_wrapper_that_insists_on_slow_code_is_named(tmp_path):
    slow = script(tmp_path / "slow", 'exec cc "$@" -O0')
    with pytest.warns(RuntimeWarning, match="kernels will be slow: .*slow .* with -O2"):
        CPUDevice(DeviceOptions(cache=str(tmp_path), compiler=slow)).load(constant(1))


@pytest.mark.parametrize(
    ("compiler", "flags", "finding"),
    [
        ("gcc", "-Ofast", "reorders sums"),
        ("gcc", "-ffinite-math-only", "no NaN"),
        ("gcc", "-fsingle-precision-constant", "rounds constants"),
        pytest.param("gcc", "-mfpmath=387", "extra precision", marks=on_x86),
        ("gcc", "-ffp-contract=fast", "fuses products"),
        ("clang", "-ffp-contract=on", "fuses products"),
        ("clang", "-funsafe-math-optimizations", "reorders sums"),
        ("clang", "-Xclang -mreassociate", "reorders products"),
        ("clang", "-freciprocal-math", "in place of dividing"),
        ("clang", "-fno-signed-zeros", "sign of zero"),
        ("clang", "-fno-honor-infinities", "no infinity"),
    ],
)
def test_unsafe_math_is_found_in_the_built_code(device, tmp_path, compiler, flags, finding):
    if not shutil.which(compiler) or ("fuses" in finding and not device.target.fma):
        pytest.skip(f"needs {compiler}, and a CPU that can fuse")
    device.load(constant(0))  # The launcher is built by now.
    hidden = script(tmp_path / "wrapper", f'exec {compiler} "$@" {flags}')
    message = error_of(constant(1), cache=str(tmp_path), compiler=hidden)
    assert finding in message
    assert "take fast-math" in message
    assert not list(tmp_path.rglob("*.kernel"))


def test_a_wrapper_that_turns_unsafe_later_is_caught(tmp_path, monkeypatch):
    options = {
        "cache": str(tmp_path),
        "compiler": script(tmp_path / "wrapper", 'exec cc "$@" $MORE'),
    }
    CPUDevice(DeviceOptions(**options)).load(constant(1))
    monkeypatch.setenv("MORE", "-fno-signed-zeros")
    assert "sign of zero" in error_of(constant(2), **options)


def test_a_changed_file_of_flags_builds_again(tmp_path):
    for value in (1, 22):
        (tmp_path / "flags").write_text(f"-DVALUE={value}")
        device = CPUDevice(DeviceOptions(cache=str(tmp_path), flags=(f"@{tmp_path}/flags",)))
        assert device.run(constant("VALUE"))[0].tolist() == [value]


@on_x86
def test_a_library_that_turns_on_flush_to_zero_leaves_the_process_as_it_was(tmp_path):
    text = """
    start = "__attribute__((constructor)) void start(void) { __builtin_ia32_ldmxcsr(0x9fc0); }"
    made = program(kernel("*a = 1;", OUT, declarations=(start,)))
    for flags in [("-Ofast", "-fno-fast-math"), ("-ffast-math",)] * 2:
        try:
            make_device(flags=flags).load(made)
        except CompileError:
            pass
        print(sys.float_info.min / 2 > 0)
    """
    assert output_of(text, tmp_path).split() == ["True"] * 4


@pytest.mark.parametrize("width", [16, 32, 64])
def test_generic_vectors_of_any_width_run(device, width):
    vector = (f"typedef float vector __attribute__((vector_size({width})));",)
    square = kernel("*a = *b * *b;", OUT, IN, element="vector", declarations=vector)
    target = Target(vector_bytes=width)
    made = program(square, size=width // 4, dtype=dtypes.f32, inputs=1, target=target)
    values = np.arange(width // 4, dtype="f")
    assert device.run(made, values)[0].tolist() == (values * values).tolist()


def test_the_address_sanitizer_without_its_runtime_is_an_error(kernel_cache):
    text = "make_device(flags=('-fsanitize=undefined,address',)).target"
    _, _, errors = finish(start(text, kernel_cache, LD_PRELOAD=""))
    assert "CompileError: -fsanitize=address needs its runtime" in errors


@pytest.mark.parametrize(
    ("body", "finding"),
    [
        ("a[0] = b[2] = ((int *)scratch)[2] = 1;", None),
        ("a[1] = 1;", "heap-buffer-overflow"),
        ("b[3] = 1;", "use-after-poison"),
        ("((int *)scratch)[3] = 1;", "use-after-poison"),
        ("*a = 1 << (chunk + 40);", "shift exponent"),
    ],
)
def test_sanitizers_see_past_buffers_arena_and_scratch(kernel_cache, body, finding):
    text = f"""
    made = program(kernel({body!r}, OUT, ARENA, scratch_bytes=12), arena_bytes=12)
    print(device.run(made)[0].tolist(), device.run(squares(4))[0].tolist())
    """
    status, output, errors = sanitized(text, kernel_cache)
    if finding:
        assert status != 0
        assert finding in errors
    else:
        assert (status, output) == (0, "[1] [0, 1, 4, 9]"), errors


@pytest.mark.parametrize("scratch_bytes", [12, 4 << 20])
def test_sanitizers_see_past_the_arena_of_the_length_in_use(kernel_cache, scratch_bytes):
    text = f"""
    n = Dim("n", 100)
    work = kernel("*a = b[5] = scratch[11] = 1;", OUT, ARENA, scratch_bytes={scratch_bytes})
    made = program(work, arena_bytes=4 * n, scalars=(dtypes.i64,), lengths=(n,))
    for length in (100, 6, 5):
        print(length, *device.run(made, lengths=dict(n=length))[0], flush=True)
    """
    _, output, errors = sanitized(text, kernel_cache)
    assert output.splitlines() == ["100 1", "6 1"]
    assert "use-after-poison" in errors


def sanitized(text, kernel_cache):
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    if "/" not in runtime:
        pytest.skip("needs libasan")
    opening = """
    flags = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")
    device = make_device(flags=flags, threads=3)"""
    options = "detect_leaks=0:symbolize=0"
    return finish(start(opening + text, kernel_cache, LD_PRELOAD=runtime, ASAN_OPTIONS=options))


def padded_kernels(count):
    return [kernel(f"a[{n}] = {n};{' ' * 5000}", OUT, symbol=f"k{n}") for n in range(count)]


def test_precompiling_starts_before_its_block_ends_and_leaves_load_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 2)
    own, started, building = CPUDevice(DeviceOptions(cache=str(tmp_path))), [], Compiler.building
    monkeypatch.setattr(Compiler, "building", lambda *a: started.append(a[1]) or building(*a))
    kernels = padded_kernels(5)
    with own.precompiling() as give:
        for each in [*kernels, *kernels]:
            give(each)
        assert any("k0(" in source for source in started)
    assert [sum(f"k{n}(" in source for source in started) for n in range(5)] == [1] * 5
    assert own.load(made := program(*kernels, size=5)).compiled == 0
    assert own.run(made)[0].tolist() == [0, 1, 2, 3, 4]


def test_an_error_while_precompiling_ends_the_builds_and_stores_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 2)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    own = CPUDevice(DeviceOptions(cache=str(tmp_path / "cache")))

    def interrupted():
        with own.precompiling() as give:
            list(map(give, padded_kernels(2)))
            assert list(tmp_path.glob("uopc-*"))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert not [*tmp_path.glob("uopc-*"), *tmp_path.rglob("*.kernel")]
