import errno
import gc
import os
import shutil
import tempfile
from functools import partial
from pathlib import Path

import pytest
from handwritten import OUT, constant, finish, kernel, output_of, program, start

from uopc.ir.abi import DeviceOptions
from uopc.ir.abi.storage import DiskCache, digest
from uopc.runtime.cpu import CPUDevice, loader, machine


def compiled(cache, made=None, **options):
    """How many kernels a new device compiles, once the program is seen to give 7."""
    made = made or constant(7)
    device = CPUDevice(DeviceOptions(cache=str(cache), **options))
    count = device.load(made).compiled
    assert device.run(made)[0].tolist() == [7]
    return count


def test_a_second_process_starts_no_compiler(tmp_path):
    wrapper, log = tmp_path / "logged", tmp_path / "log"
    wrapper.write_text(f'#!/bin/sh\necho >> {log}\nexec cc "$@"\n')
    wrapper.chmod(0o755)
    text = f"print(make_device(compiler='{wrapper}').run(constant(7))[0].tolist())"
    assert output_of(text, tmp_path) == "[7]"
    log.unlink()
    assert output_of(text, tmp_path) == "[7]"
    assert not log.exists()


def test_kernels_are_cached_one_by_one(tmp_path):
    three, four = kernel("*a = 3;", OUT, symbol="three"), kernel("*a += 4;", OUT, symbol="four")
    assert compiled(tmp_path, program(three, four)) == 2
    assert compiled(tmp_path, program(kernel("*a = -1;", OUT), four, four)) == 1


def test_the_key_has_source_flags_compiler_and_cpu(tmp_path, monkeypatch):
    assert [compiled(tmp_path), compiled(tmp_path)] == [1, 0]
    assert compiled(tmp_path, constant("3 + 4")) == 1
    assert compiled(tmp_path, flags=("-O1",)) == 1
    wrapper = tmp_path / "wrapper"
    for version in ("1", "1.1"):
        wrapper.write_text(f'#!/bin/sh\n# {version}\nexec cc "$@"\n')
        wrapper.chmod(0o755)
        assert [compiled(tmp_path, compiler=str(wrapper)) for _ in range(2)] == [1, 0]
    model, features = machine.processor()
    for other in ((model, features | {"new"}), (f"{model} 2", features)):
        monkeypatch.setattr(machine, "processor", lambda other=other: other)
        assert compiled(tmp_path) == 1


DAMAGE = {
    "truncated": lambda data: data[: len(data) // 2],
    "emptied": lambda data: b"",
    "one bit": lambda data: data[:9] + bytes([data[9] ^ 1]) + data[10:],
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(("suffix", "rebuilt"), [("so", 1), ("kernel", 1), ("json", 0)])
def test_damaged_entries_are_rebuilt(tmp_path, damage, suffix, rebuilt):
    compiled(tmp_path)
    for path in tmp_path.rglob(f"*.{suffix}"):
        path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert [compiled(tmp_path), compiled(tmp_path)] == [rebuilt, 0]


def test_a_loaded_program_outlives_its_cache(tmp_path):
    device = CPUDevice(DeviceOptions(cache=str(tmp_path)))
    device.load(constant(7))
    for path in tmp_path.rglob("*.so"):
        path.write_bytes(b"")
    assert device.run(constant(7))[0].tolist() == [7]
    shutil.rmtree(tmp_path)
    assert device.run(constant(8))[0].tolist() == [8]


def test_a_cache_that_is_not_a_folder_is_done_without(tmp_path):
    (tmp_path / "file").write_text("mine")
    assert compiled(tmp_path / "file") == 1
    assert (tmp_path / "file").read_text() == "mine"


@pytest.mark.parametrize(
    ("module", "function", "code"),
    [(Path, "mkdir", errno.EROFS), (os, "replace", errno.ENOSPC)],
)
def test_a_read_only_or_full_cache_is_still_read(tmp_path, monkeypatch, module, function, code):
    def refuse(*arguments, **keywords):  # Permissions would not stop root.
        raise OSError(code, os.strerror(code))

    compiled(tmp_path)
    before = set(tmp_path.rglob("*"))
    monkeypatch.setattr(module, function, refuse)
    monkeypatch.setattr(os, "utime", refuse)
    assert [compiled(tmp_path), compiled(tmp_path, constant("8 - 1"))] == [0, 1]
    assert set(tmp_path.rglob("*")) == before


def filled(folder):
    disk = DiskCache(str(folder), "cpu-v1")
    disk.put(digest("code"), b"code")
    return disk


@pytest.mark.parametrize(("part", "mode"), [("", 0o777), ("cpu-v1", 0o770), ("cpu-v1", 0o1777)])
def test_a_cache_that_others_can_write_to_is_neither_read_nor_written(tmp_path, part, mode):
    compiled(tmp_path)
    disk, before = filled(tmp_path), set(tmp_path.rglob("*"))
    (tmp_path / part).chmod(mode)
    with pytest.warns(RuntimeWarning, match="another user can write to .*UOPC_CACHE"):
        assert [compiled(tmp_path), compiled(tmp_path, constant("9 - 2"))] == [1, 1]
        assert (disk.get(digest("code")), disk.is_private()) == (None, False)
    assert set(tmp_path.rglob("*")) == before


def test_an_entry_that_others_can_write_to_is_built_again(tmp_path):
    compiled(tmp_path)
    for path in tmp_path.rglob("*.so"):
        path.chmod(0o660)
    assert [compiled(tmp_path), compiled(tmp_path)] == [1, 0]


@pytest.mark.filterwarnings("ignore:kernels are not cached")
@pytest.mark.parametrize("part", ["", "cpu-v1", f"cpu-v1/{digest('code')}"])
def test_what_another_user_owns_is_not_read(tmp_path, monkeypatch, part):
    disk = filled(tmp_path)
    if os.geteuid():
        monkeypatch.setattr(os, "geteuid", lambda: 54321)
    else:
        os.chown(tmp_path / part, 54321, -1)
    assert disk.get(digest("code")) is None


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", [0o775, 0o1777])
def test_a_folder_that_is_sticky_or_has_the_users_group_holds_a_cache(tmp_path, mode):
    os.chown(tmp_path, -1, os.getegid())
    tmp_path.chmod(mode)
    assert filled(tmp_path).get(digest("code")) == b"code"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a link away")
def test_another_users_link_in_a_sticky_folder_is_not_followed(tmp_path):
    shared = tmp_path / "shared"
    shared.mkdir(0o1777)
    (shared / "cpu-v1").symlink_to(filled(tmp_path).folder)
    assert DiskCache(str(shared), "cpu-v1").get(digest("code")) == b"code"
    os.lchown(shared / "cpu-v1", 54321, -1)
    with pytest.warns(RuntimeWarning, match="another user"):
        assert DiskCache(str(shared), "cpu-v1").get(digest("code")) is None


def test_a_new_cache_is_private_under_any_umask(tmp_path, request):
    request.addfinalizer(partial(os.umask, os.umask(0)))
    filled(tmp_path / "new")
    assert sorted(path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")) == [
        0o600,
        0o700,
        0o700,
    ]


def test_many_processes_share_one_cache(tmp_path):
    text = "device = make_device(); print([device.run(constant(n))[0][0] for n in range(4)])"
    for process in [start(text, tmp_path) for _ in range(4)]:
        status, output, errors = finish(process)
        assert (status, output) == (0, "[0, 1, 2, 3]"), errors
    assert not list(tmp_path.rglob("*.tmp"))


def test_a_device_recalls_what_another_remembered(tmp_path):
    options = DeviceOptions(cache=str(tmp_path), compiler="not-needed")
    CPUDevice(options).remember("ab" * 16, b"a plan")
    assert CPUDevice(options).recall("ab" * 16) == b"a plan"
    assert CPUDevice(options).recall("cd" * 16) is None
    with pytest.raises(ValueError, match="hexadecimal digits, not 'plan'"):
        CPUDevice(options).remember("plan", b"")


def test_the_disk_cache_is_bounded_and_keeps_what_is_used(tmp_path):
    (tmp_path / "other").write_bytes(bytes(2 << 20))
    disk = DiskCache(str(tmp_path), "cpu-v1", limit=1 << 20)
    disk.put(digest("used"), b"often")
    for number in range(600):
        disk.put(digest(str(number)), bytes(8000))
        assert disk.get(digest("used")) == b"often"
        if number % 20 == 0:
            assert sum(path.stat().st_size for path in disk.folder.iterdir()) <= disk.limit
    assert disk.get(digest("0")) is None
    assert disk.get(digest("599")) == bytes(8000)
    assert (tmp_path / "other").exists()


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs /proc")
def test_loaded_libraries_level_off_but_those_in_use_stay(tmp_path, monkeypatch, device):
    def libraries():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return {line.split()[5] for line in lines if ".so (deleted)" in line}

    monkeypatch.setattr(loader, "RECENT_LIBRARIES", 3)
    own = CPUDevice(DeviceOptions(cache=str(tmp_path)))
    kept = own.load(constant(-1))
    before = libraries()
    for value in range(10):
        assert own.run(constant(value))[0].tolist() == [value]
    gc.collect()
    assert len(libraries() - before) == 3
    buffer, result = own.allocate(4), bytearray(4)
    kept.run([], [buffer])
    buffer.read(memoryview(result))
    assert result == b"\xff" * 4


def test_nothing_is_left_in_the_temporary_folder(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    compiled(tmp_path / "cache")
    assert not list((tmp_path / "tmp").iterdir())
