"""This rank's share of the machine, within whatever container it runs in."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

_RANKS_PER_NODE = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "SLURM_STEP_TASKS_PER_NODE",
)


def local_ranks() -> int:
    for name in _RANKS_PER_NODE:
        if digits := re.match(r"\d+", os.environ.get(name, "")):  # SLURM writes "4(x2)"
            return max(1, int(digits[0]))
    return 1


def usable_cores(root: Path = Path("/")) -> int:
    shared = float(os.cpu_count() or 1)
    for folder in _control_groups(root, "cpu"):
        with contextlib.suppress(ValueError):
            quota, period = _words(folder / "cpu.max") or (
                _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
            )
            if int(quota) > 0:
                shared = min(shared, int(quota) / int(period))
    # An affinity narrower than the rank's share is the launcher's way of giving it that share.
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else math.inf
    return max(1, math.ceil(min(allowed, shared / local_ranks())))


def default_memory(root: Path = Path("/")) -> int:
    """Half of the available memory, divided among the ranks on this machine."""
    available = _field(root / "proc/meminfo", "MemAvailable:") * 1024
    available = available or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    for folder in _control_groups(root, "memory"):
        with contextlib.suppress(ValueError):
            [limit] = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
            [used] = _words(folder / "memory.current") or _words(folder / "memory.usage_in_bytes")
            stat = folder / "memory.stat"
            cached = _field(stat, "total_inactive_file") or _field(stat, "inactive_file")
            available = min(available, max(int(limit) - int(used) + cached, int(limit) // 20))
    return max(1, available // 2 // local_ranks())


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and those above it, in either version of cgroups."""
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            top = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(group.lstrip("/"))
            yield from (top / part for part in (own, *own.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _field(path: Path, name: str) -> int:
    words = _words(path)
    return int(words[words.index(name) + 1]) if name in words else 0
