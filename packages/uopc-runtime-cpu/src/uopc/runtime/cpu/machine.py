"""What the operating system says of this machine: features, caches, cores and free memory.

Nothing here runs a program or fails: a fact that cannot be read gets a modest default.
"""

from __future__ import annotations

import contextlib
import math
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

from uopc.runtime.cpu.binding import unbound_cores

PROC = Path("/proc")
CPU_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")

# The lines of cpuinfo that tell one kind of processor from another, on x86, Arm, POWER and RISC-V.
MODEL_FIELDS = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part", "cpu", "isa")


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _numbers(path: Path) -> dict[str, int]:
    """The lines of a file that are a name and a number."""
    rows = (line.split() for line in _read(path).splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if row[1:] and row[1].isdigit()}


def processor() -> tuple[str, frozenset[str]]:
    """The processor's model, and its features (none if the system does not list them)."""
    fields = {}
    with contextlib.suppress(OSError), (PROC / "cpuinfo").open(errors="replace") as file:
        # Only the first core is read, since the kernel takes its time over each.
        for line in iter(lambda: file.readline().strip(), ""):
            name, _, value = line.partition(":")
            fields[name.strip()] = value.strip()
    system = os.uname()
    # A home folder may be shared by unlike machines, so an unknown model is named by its host.
    model = [fields[name] for name in MODEL_FIELDS if name in fields] or [system.nodename]
    features = fields.get("flags") or fields.get("Features", "")
    return " ".join([system.sysname, system.machine, *model]), frozenset(features.split())


def cache_bytes() -> dict[int, int]:
    """The size of the data cache at each level."""
    sizes = {}
    for folder in CPU_CACHES.glob("index*"):
        level, size = _read(folder / "level"), _read(folder / "size").removesuffix("K")
        if _read(folder / "type") != "Instruction" and level.isdigit() and size.isdigit():
            sizes[int(level)] = int(size) << 10
    return sizes


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of its ancestors, in version 1 and version 2."""
    groups = {}
    for line in _read(PROC / "self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in _read(PROC / "self/mountinfo").splitlines():
        if len(fields := line.split(" ")) < 5:
            continue
        root, mount, kind, options = fields[3], fields[4], fields[-3], fields[-1]
        if kind in groups and (kind == "cgroup2" or controller in options.split(",")):
            # A container sees only the part of the tree below `root`.
            group = groups[kind]
            below = group.relative_to(root) if group.is_relative_to(root) else Path()
            yield from (mount / part for part in (below, *below.parents))


def cores() -> int:
    """How many cores the affinity mask and every enclosing CPU quota allow."""
    has_mask = hasattr(os, "sched_getaffinity")
    count = len(unbound_cores() or os.sched_getaffinity(0)) if has_mask else os.cpu_count()
    limits = [count or 1]
    for group in _control_groups("cpu"):
        quota, _, period = _read(group / "cpu.max").partition(" ")
        if not quota:
            quota, period = _read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit() and int(period):
            # Rounded down: a thread too many gets the whole process throttled.
            limits.append(int(quota) // int(period))
    return max(1, min(limits))


def free_bytes() -> float:
    """How much more memory this process could touch before the system would kill it."""
    system = _numbers(PROC / "meminfo")
    limits = [math.inf]
    if "MemAvailable" in system:
        limits.append((system["MemAvailable"] + system.get("SwapFree", 0)) << 10)
    elif "SC_PHYS_PAGES" in os.sysconf_names:
        limits.append(os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE)
    for group in _control_groups("memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdigit() and int(limit) < 1 << 62:
            used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes")
            parts = _numbers(group / "memory.stat")
            cached = sum(
                parts.get(f"total_{name}", parts.get(name, 0))
                for name in ("active_file", "inactive_file")
            )
            limits.append(int(limit) - int(used or 0) + cached)
    return min(limits)


def touched_bytes() -> float:
    """How much private memory this process has touched, or infinity if that is unknown."""
    status = _numbers(PROC / "self/status")
    if "RssAnon" not in status:
        return math.inf
    return (status["RssAnon"] + status.get("VmSwap", 0)) << 10
