"""This rank's share of the machine, within whatever container it runs in."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Iterator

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


def usable_cores(root: str = "") -> int:
    shared = float(os.cpu_count() or 1)
    for folder in _control_groups(root, "cpu"):
        with contextlib.suppress(ValueError):
            quota, period = _words(f"{folder}/cpu.max") or (
                _words(f"{folder}/cpu.cfs_quota_us") + _words(f"{folder}/cpu.cfs_period_us")
            )
            if int(quota) > 0:
                shared = min(shared, int(quota) / int(period))
    # An affinity narrower than the rank's share is the launcher's way of giving it that share.
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else math.inf
    return max(1, math.ceil(min(allowed, shared / local_ranks())))


def default_memory(root: str = "") -> int:
    """Half of the available memory, divided among the ranks on this machine."""
    available = _field(f"{root}/proc/meminfo", "MemAvailable:") * 1024
    available = available or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    for folder in _control_groups(root, "memory"):
        with contextlib.suppress(ValueError):
            [limit] = _words(f"{folder}/memory.max") or _words(f"{folder}/memory.limit_in_bytes")
            [used] = _words(f"{folder}/memory.current") or _words(f"{folder}/memory.usage_in_bytes")
            stat = f"{folder}/memory.stat"
            cached = _field(stat, "total_inactive_file") or _field(stat, "inactive_file")
            available = min(available, max(int(limit) - int(used) + cached, int(limit) // 20))
    return max(1, available // 2 // local_ranks())


def _control_groups(root: str, controller: str) -> Iterator[str]:
    """This process's group and those above it, in either version of cgroups."""
    for line in _words(f"{root}/proc/self/cgroup"):
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            top = f"{root}/sys/fs/cgroup/{controller if controllers else ''}"
            names = list(filter(None, group.split("/")))
            yield from ("/".join([top, *names[:depth]]) for depth in range(len(names), -1, -1))


def _words(path: str) -> list[str]:
    try:
        with open(path) as file:  # noqa: PTH123 (to import pathlib would delay the workers' start)
            return file.read().split()
    except OSError:
        return []


def _field(path: str, name: str) -> int:
    words = _words(path)
    return int(words[words.index(name) + 1]) if name in words else 0
