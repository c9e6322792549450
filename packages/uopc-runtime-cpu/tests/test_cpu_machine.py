import os

import pytest

from uopc.runtime.cpu import machine


@pytest.fixture
def system(tmp_path, monkeypatch):
    """Writes the files of a made-up machine with 16 cores."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text.replace("ROOT", str(tmp_path)) + "\n")

    monkeypatch.setattr(machine, "PROC", tmp_path / "proc")
    monkeypatch.setattr(machine, "CPU_CACHES", tmp_path / "caches")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)
    return write


VERSION_2 = {
    "proc/self/cgroup": "0::/pod/box",
    "proc/self/mountinfo": "30 23 0:26 / ROOT/groups rw shared:4 - cgroup2 cgroup2 rw",
}
VERSION_1 = {
    "proc/self/cgroup": "5:cpuset:/docker/id\n4:cpu,cpuacct:/docker/id\n3:memory:/docker/id",
    "proc/self/mountinfo": "31 23 0:27 /docker/id ROOT/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
    "32 23 0:28 /docker/id ROOT/memory rw - cgroup cgroup rw,memory",
}


@pytest.mark.parametrize(
    ("own", "parent", "expected"),
    [
        ("max 100000", "max 100000", 16),
        ("400000 100000", "max 100000", 4),
        ("400000 100000", "250000 100000", 2),
        ("5000 100000", "max 100000", 1),
        ("6400000 100000", "nonsense", 16),
        ("100000 0", "", 16),
    ],
)
def test_cores_follow_the_tightest_quota(system, own, parent, expected):
    system(VERSION_2 | {"groups/pod/box/cpu.max": own, "groups/pod/cpu.max": parent})
    assert machine.cores() == expected


@pytest.mark.parametrize(("quota", "expected"), [("300000", 3), ("-1", 16)])
def test_cores_follow_a_version_1_quota_in_a_container(system, quota, expected):
    system(VERSION_1 | {"cpu/cpu.cfs_quota_us": quota, "cpu/cpu.cfs_period_us": "100000"})
    assert machine.cores() == expected


def test_free_memory_follows_the_cgroup_and_counts_its_file_cache(system):
    system({"proc/meminfo": "MemAvailable: 1000 kB\nSwapFree: 24 kB"})
    assert machine.free_bytes() == 1 << 20
    usage = {"max": "9000", "current": "7000", "stat": "active_file 300\ninactive_file 20"}
    system(VERSION_2 | {f"groups/pod/memory.{name}": text for name, text in usage.items()})
    assert machine.free_bytes() == 2320
    usage = {"limit_in_bytes": "500", "usage_in_bytes": "100"}
    system(VERSION_1 | {f"memory/memory.{name}": text for name, text in usage.items()})
    assert machine.free_bytes() == 400


def test_data_caches_are_listed_by_level(system):
    caches = [(1, "Data", "48K"), (1, "Instruction", "32K"), (2, "Unified", "1024K")]
    for index, values in enumerate(caches):
        names = (f"caches/index{index}/{name}" for name in ("level", "type", "size"))
        system(dict(zip(names, map(str, values))))
    assert machine.cache_bytes() == {1: 48 << 10, 2: 1 << 20}


@pytest.mark.parametrize(
    ("text", "model", "features"),
    [
        ("vendor_id\t: AMD\nmodel\t: 1\nflags\t: fma avx2\n\nmodel\t: 2", "AMD 1", {"fma", "avx2"}),
        ("Features\t: fp asimd\nCPU part\t: 0xd0c", "0xd0c", {"fp", "asimd"}),
    ],
)
def test_the_processor_is_read_on_x86_and_arm(system, text, model, features):
    system({"proc/cpuinfo": text})
    assert machine.processor()[0].endswith(model)
    assert machine.processor()[1] == features


@pytest.mark.parametrize("files", [{}, {"proc/self/cgroup": "odd", "proc/self/mountinfo": "odd"}])
def test_a_system_that_says_nothing_useful_gets_defaults(system, files):
    system(files)
    assert machine.cores() == 16
    assert machine.cache_bytes() == {}
    assert machine.processor()[1] == frozenset()
    assert machine.free_bytes() > 0
