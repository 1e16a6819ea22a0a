"""Defaults follow the container, on file trees laid out as Linux lays them out."""

import os
from pathlib import Path

import numpy as np
import pytest
from support import MB

import headrace as hr
from headrace.core.memory_file import MemoryFile
from headrace.runtime import machine

GB = 10**9

VERSION_2 = {
    "proc/self/cgroup": "0::/pod/job\n",
    "sys/fs/cgroup/pod/cpu.max": "400000 100000\n",
    "sys/fs/cgroup/pod/job/cpu.max": "max 100000\n",
    "sys/fs/cgroup/pod/memory.max": "max\n",
    "sys/fs/cgroup/pod/job/memory.max": f"{10 * GB}\n",
    "sys/fs/cgroup/pod/job/memory.current": f"{5 * GB}\n",
    "sys/fs/cgroup/pod/job/memory.stat": f"anon 1\ninactive_file {3 * GB}\n",
}

VERSION_1 = {
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "400000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{10 * GB}\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{2 * GB}\n",
}


@pytest.mark.parametrize(
    ("files", "cores", "memory"),
    [(VERSION_2, 4, 4 * GB), (VERSION_1, 4, 4 * GB), ({}, 96, 512 * GB)],
)
def test_defaults_follow_the_container(files, cores, memory, tmp_path, monkeypatch):
    for name, text in {"proc/meminfo": f"MemAvailable: {GB} kB\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(os, "cpu_count", lambda: 96)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(96)))
    assert (machine.usable_cores(tmp_path), machine.default_memory(tmp_path)) == (cores, memory)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert machine.usable_cores(tmp_path) == cores // 2
    assert machine.default_memory(tmp_path) == memory // 2
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    assert machine.usable_cores(tmp_path) == 1


def test_the_buffer_is_in_memory_on_a_python_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with hr.range(2).map(lambda _: np.ones(MB, np.uint8)).prefetch(workers=1) as loader:
        address = next(iter(loader)).ctypes.data
        [mapping] = [
            line
            for line in Path("/proc/self/maps").read_text().splitlines()
            if address in range(*(int(end, 16) for end in line.split()[0].split("-")))
        ]
    assert "memfd:headrace" in mapping
    file = MemoryFile()
    assert not os.get_inheritable(file.fileno())
