"""The machine's limits, within whatever container this runs in, and the most that a rank may use.

`share.py` lowers that while other loaders or programs need their part.
"""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from headrace.support.system.ranks import from_framework

ROOT = ""
"""The folder that `/proc` and `/sys` lie in."""

_RANKS_PER_NODE = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "SLURM_STEP_TASKS_PER_NODE",
)

_LOOPBACK = re.compile(r"localhost|127\.[\d.]+|::1")

# The files with a group's limit and its use, in each version of cgroups.
_MEMORY_FILES = (
    ("memory.max", "memory.current"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes"),
)

# Version 1 writes a number near 2**63 where there is no limit.
_NO_LIMIT = 1 << 62

# A group that looks full can still reclaim about this part of its limit.
_RECLAIMABLE_SHARE = 1 / 20


class Sharing(NamedTuple):
    """What a loader shares with the other loaders of its machine."""

    memory: bool = False
    """Whether its buffer does. One with a `memory` of its own is like any other program to them."""

    cores: int = 0
    """All that the machine has, or 0 if the loader's workers run elsewhere."""

    root: str = ""


def sharing(*, memory: bool, cores: bool) -> Sharing:
    return Sharing(memory, core_limit(ROOT)[0] if cores else 0, ROOT)


def local_ranks() -> int:
    """How many ranks of this job are known to be on this machine."""
    for name in _RANKS_PER_NODE:
        if digits := re.match(r"\d+", os.environ.get(name, "")):  # SLURM writes "4(x2)"
            return max(1, int(digits[0]))
    # Lightning and torch's spawn do not say. But ranks that meet on loopback are all here.
    if not _LOOPBACK.fullmatch(os.environ.get("MASTER_ADDR", "")):
        return 1
    if rank := from_framework():
        return rank.ranks
    ranks = os.environ.get("WORLD_SIZE", "")
    return max(1, int(ranks)) if ranks.isdecimal() else 1


def core_limit(root: str) -> tuple[int, str]:
    """How many cores the machine or the container has, and the file that says so."""
    limits = [(float(os.cpu_count() or 1), f"{root}/proc/cpuinfo")]
    for folder in _control_groups(root, "cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(ValueError):
                quota, period = (int(word) for n in names for word in _words(f"{folder}/{n}"))
                if quota > 0:
                    limits.append((quota / period, f"{folder}/{names[0]}"))
    cores, file = min(limits)
    return math.ceil(cores), file


def machine_cores() -> int:
    """All that this process may run on, whatever other ranks there are."""
    cores = core_limit(ROOT)[0]
    return min(cores, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else cores


def usable_cores() -> int:
    # An affinity narrower than the rank's share is the launcher's way of giving it that share.
    return max(1, math.ceil(min(machine_cores(), core_limit(ROOT)[0] / local_ranks())))


def default_memory() -> int:
    """Half of the available memory, divided among the ranks on this machine."""
    return max(1, available_memory() // 2 // local_ranks())


def available_memory() -> int:
    return MemoryLimits(ROOT).available()


def total_memory() -> int:
    """All that the machine or the container has."""
    return MemoryLimits(ROOT).total()


class MemoryLimits:
    """The machine's own, and those of the control groups that this process is in."""

    def __init__(self, root: str) -> None:
        self._meminfo = f"{root}/proc/meminfo"
        self._groups: list[tuple[int, str, str, str]] = []
        for folder in _control_groups(root, "memory"):
            for names in _MEMORY_FILES:
                paths = [f"{folder}/{name}" for name in (*names, "memory.stat")]
                with contextlib.suppress(ValueError):
                    [limit] = map(int, _words(paths[0]))
                    if limit < _NO_LIMIT:
                        self._groups.append((limit, paths[0], paths[1], paths[2]))

    @property
    def file(self) -> str:
        """The one that states the lowest limit. Of equal ones, the outermost has the most users."""
        lowest = min(reversed(self._groups), key=lambda group: group[0], default=None)
        return self._meminfo if lowest is None else lowest[1]

    def total(self) -> int:
        physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return min([physical, *(group[0] for group in self._groups)])

    def available(self) -> int:
        available = _field(self._meminfo, "MemAvailable:") * 1024
        available = available or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
        for limit, _, usage, stat in self._groups:
            with contextlib.suppress(ValueError):
                [used] = map(int, _words(usage))
                cached = _field(stat, "total_inactive_file") or _field(stat, "inactive_file")
                free = max(limit - used + cached, int(limit * _RECLAIMABLE_SHARE))
                available = min(available, free)
        return available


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
