"""The environment variables, their scoped forms, and devices from other packages."""

import platform
import threading
from types import SimpleNamespace

import cffi
import pytest

from uopc.lower import Options
from uopc.tensor import Tensor, settings
from uopc.tensor.context.config import Changes, Settings, current, from_environment
from uopc.tensor.devices import registry
from uopc.tensor.plans.programs import context


@pytest.mark.parametrize(
    ("environment", "want"),
    [
        ({}, Settings()),
        ({"UOPC_OPT": "0", "UOPC_DEBUG": " 4 "}, Settings(opt=0, debug=4)),
        ({"OPT": "0", "DEBUG": "2"}, Settings(opt=0, debug=2)),
        ({"OPT": "-O2", "DEBUG": "true", "THREADS": "3"}, Settings()),
        ({"OPT": "3", "DEBUG": "5"}, Settings()),
        ({"DEBUG": "2", "UOPC_DEBUG": "0"}, Settings()),
        ({"UOPC_OPT": "", "UOPC_THREADS": "", "CC": ""}, Settings()),
        ({"UOPC_THREADS": "3", "UOPC_CHECK_JIT": "1"}, Settings(threads=3, check_jit=True)),
        ({"UOPC_OPT": "2", "UOPC_SEARCH_SECONDS": "90"}, Settings(opt=2, search_seconds=90)),
        ({"UOPC_DEVICE": "CUDA", "UOPC_CACHE": "a b"}, Settings(device="cuda", cache="a b")),
        ({"CC": "clang", "UOPC_CFLAGS": "-O1"}, Settings(cc="clang", cflags=("-O1",))),
        ({"CFLAGS": "-g '-DX=a b'"}, Settings(inherited_cflags=("-g", "-DX=a b"))),
    ],
)
def test_variables_are_read(environment, want):
    assert from_environment(environment) == want


@pytest.mark.parametrize(
    ("name", "text"),
    [("UOPC_OPT", "3"), ("UOPC_DEBUG", "yes"), ("UOPC_THREADS", "0"), ("CFLAGS", "'-g")],
)
def test_a_bad_variable_is_named(name, text):
    with pytest.raises(ValueError, match=f"^{name} "):
        from_environment({name: text})


def test_scopes_nest_end_and_belong_to_their_thread():
    before, seen = current(), []
    with settings(opt=0, cflags="-g -O1"), settings(threads=1):
        assert (current().opt, current().threads, current().cflags) == (0, 1, ("-g", "-O1"))
        thread = threading.Thread(target=lambda: seen.append(current()))
        thread.start()
        thread.join()
    assert current() == before and seen[0].cflags == before.cflags
    with pytest.raises(ValueError, match="opt must be a whole number from 0 to 2"), settings(opt=7):
        pass


def test_decorated_settings_hold_in_a_generators_body_and_nowhere_else():
    @settings(opt=0)
    def seen():
        while True:
            yield current().opt, current().threads

    steps, outside = seen(), current()
    assert (next(steps), current()) == ((0, outside.threads), outside)
    with settings(threads=7):
        assert next(steps) == (0, 7)


def test_programs_folded_in_another_rounding_mode_are_cached_apart():
    upward = {"x86_64": 0x800, "aarch64": 0x400000}.get(platform.machine())
    if upward is None:
        pytest.skip("needs x86-64 or 64-bit Arm")
    ffi, device = cffi.FFI(), registry.open_device("cpu")
    ffi.cdef("int fesetround(int mode);")
    library, usual = ffi.dlopen(None), context(device, Options())
    try:
        library.fesetround(upward)
        assert context(device, Options()) != usual
    finally:
        library.fesetround(0)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")
def test_only_flags_that_were_meant_for_uopc_narrow_the_target():
    with settings(cflags=""):
        native = registry.open_device("cpu").target
        with Changes(inherited_cflags=("-march=nocona", "-mtune=haswell")):
            assert registry.open_device("cpu").target == native
            with settings(cflags="-march=nocona"):
                assert registry.open_device("cpu").target.isa == "sse2"


def test_an_entry_point_adds_a_device(monkeypatch):
    installed, opened = registry._entry_points(), []

    def factory(options):
        opened.append(options.threads)
        return installed["cpu"].load()(options)

    other = {"other": SimpleNamespace(load=lambda: factory)}
    monkeypatch.setattr(registry, "_entry_points", lambda: installed | other)
    with settings(device="other", threads=1):
        x = Tensor([1.0, 2.0]) + Tensor.ones(2)
        here = Tensor([1.0], device="cpu") * 2
        Tensor.realize_all(x, here)
        assert (x.device, x.tolist(), here.tolist(), opened) == ("other", [2, 3], [2], [1])
        assert (x.to("cpu") + here).tolist() == [4, 5]
        with pytest.raises(ValueError, match="tensors are on cpu and other; move one with to"):
            x + here
