"""The writer of files: what it keeps, and what a failure leaves."""

import errno
import os
import struct
import subprocess
import sys

import pytest

from uopc.ir.abi.storage import replacing


def write(path, data=b"new", **options):
    with replacing(path, **options) as file:
        file.write(data)


def mode(path):
    return path.stat().st_mode & 0o777


@pytest.fixture
def old(tmp_path):
    path, before = tmp_path / "weights", os.umask(0o002)
    path.write_bytes(b"old")
    yield path
    os.umask(before)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
def test_a_failure_leaves_the_old_file_and_nothing_else(old, error):
    with pytest.raises(type(error)) as caught, replacing(old) as file:
        file.write(b"half")
        file.flush()
        raise error
    assert [path.read_bytes() for path in old.parent.iterdir()] == [b"old"]
    assert getattr(caught.value, "filename", str(old)) == str(old)


def test_errors_name_the_file_that_they_are_about(old):
    with pytest.raises(FileNotFoundError, match="nowhere/file"):
        write(old.parent / "nowhere" / "file")
    with pytest.raises(IsADirectoryError):
        write(old.parent)
    with pytest.raises(FileNotFoundError, match="source"), replacing(old):
        (old.parent / "source").read_bytes()


def test_a_new_file_follows_the_umask_unless_it_is_a_caches(old):
    write(old.with_name("plain"))
    write(old.with_name("entry"), cached=True)
    assert (mode(old.with_name("plain")), mode(old.with_name("entry"))) == (0o664, 0o600)


@pytest.mark.parametrize("permissions", [0o600, 0o640, 0o755, 0o666])
def test_permissions_are_kept_and_never_wider_on_the_way(old, permissions, monkeypatch):
    old.chmod(permissions)
    at_birth, chown = [], os.fchown
    monkeypatch.setattr(os, "fchown", lambda *x: (at_birth.append(os.fstat(x[0])), chown(*x)))
    write(old)
    assert (at_birth[0].st_mode & 0o777, mode(old)) == (0o600, permissions)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_the_owner_is_kept_and_another_group_gains_nothing(old, monkeypatch):
    os.chown(old, 4321, 8765)
    old.chmod(0o664)
    write(old)
    assert (old.stat().st_uid, old.stat().st_gid, mode(old)) == (4321, 8765, 0o664)
    monkeypatch.setattr(os, "fchown", lambda *_: None)
    write(old)
    assert mode(old) == 0o644


def test_an_access_list_is_kept(old):
    entries = [(1, 6, -1), (2, 4, 4321), (4, 0, -1), (16, 4, -1), (32, 0, -1)]  # One more reader.
    rights = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(old, "system.posix_acl_access", rights)
    except OSError:
        pytest.skip("this file system has no access lists")
    write(old)
    assert os.getxattr(old, "system.posix_acl_access") == rights


def test_a_read_only_file_is_refused(old, monkeypatch):
    old.chmod(0o444)
    if os.geteuid() == 0:
        monkeypatch.setattr(os, "access", lambda *_: False)  # Root may write to anything.
    with pytest.raises(PermissionError, match="weights"):
        write(old)
    assert old.read_bytes() == b"old"


def test_a_symbolic_link_is_followed_and_a_hard_link_is_a_backup(old):
    latest, backup, dangling = map(old.with_name, ["latest", "backup", "dangling"])
    latest.symlink_to(old.name)
    backup.hardlink_to(old)
    dangling.symlink_to("future")
    write(latest)
    write(dangling)
    assert [path.is_symlink() for path in (latest, dangling)] == [True, True]
    assert [x.read_bytes() for x in (old, backup, dangling)] == [b"new", b"old", b"new"]


def test_a_pipe_is_written_to():
    reader, writer = os.pipe()
    write(f"/dev/fd/{writer}")
    assert os.read(reader, 9) == b"new"
    os.close(reader)
    os.close(writer)


def test_standard_output_that_goes_to_a_file_is_continued(old):
    code = """from uopc.ir.abi.storage.files import replacing
with replacing("/dev/stdout") as file: file.write(b" new")
print(" more", end="")"""
    with old.open("ab") as output:
        subprocess.run([sys.executable, "-c", code], stdout=output, check=True)
    assert old.read_bytes() == b"old new more"
