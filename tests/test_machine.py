"""Defaults follow the container, and share it with other loaders, ranks and programs."""

import itertools
import os
import time
from pathlib import Path

import numpy as np
import pytest
from support import MB, start_script, wait_until

import headrace as hr
from headrace.executors.coordination.share import CLAIM_BYTES, memory_share
from headrace.scheduler.scheduler import Usage
from headrace.support.system import machine
from headrace.support.system.claims import Claim
from headrace.support.system.memory_file import MemoryFile
from headrace.support.system.ranks import Rank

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
def test_defaults_follow_the_container(files, cores, memory, own_machine, monkeypatch):
    own_machine.set_available(1024 * GB)
    own_machine.set_cores(96)
    for name, text in files.items():
        own_machine.write(name, text)
    assert (machine.usable_cores(), machine.default_memory()) == (cores, memory)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert (machine.usable_cores(), machine.default_memory()) == (cores // 2, memory // 2)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    assert machine.usable_cores() == 1


@pytest.mark.parametrize(
    ("address", "ranks"), [("127.0.0.1", 4), ("localhost", 4), ("node-1.example", 1)]
)
def test_ranks_that_meet_on_loopback_are_all_on_this_machine(address, ranks, monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", address)
    assert machine.local_ranks() == 1
    with monkeypatch.context() as lightning:
        lightning.setenv("WORLD_SIZE", "4")
        assert machine.local_ranks() == ranks
    monkeypatch.setattr(machine, "from_framework", lambda: Rank(1, 4, "torch.distributed"))
    assert machine.local_ranks() == ranks


def test_claims_are_seen_by_all_others_and_end_with_their_process(tmp_path):
    (limit := tmp_path / "limit").touch()
    claims = [Claim(limit) for _ in range(9)]
    for amount, claim in enumerate(claims):
        claim.set(1000)
        claim.set(amount)
    assert sorted(claims[3].others()) == [1, 2, 4, 5, 6, 7, 8]
    for claim in claims[1:]:
        claim.close()
    code = """
        from headrace.support.system.claims import Claim
        Claim("limit").set(77)
        print(flush=True)
        time.sleep(60)
    """
    with start_script(tmp_path, code) as process:
        process.stdout.readline()
        seen = claims[0].others()
        process.kill()
    assert (seen, claims[0].others()) == ([77], [])
    claims[0].close()


def test_a_loader_is_alone_where_nothing_can_be_claimed(tmp_path):
    claim = Claim(tmp_path / "missing")
    claim.set(5)
    assert claim.others() == []
    claim.close()


@pytest.mark.parametrize("loaders", [1, 2, 8])
def test_hungry_buffers_that_come_one_by_one_end_up_with_equal_parts_of_half(loaders):
    held = []
    for _ in range(loaders):
        held.append(0)
        for _, own in itertools.product(range(40), range(len(held))):
            usage, others = Usage(held[own], MB, 0), held[:own] + held[own + 1 :]
            held[own] = memory_share(16 * GB - sum(held), usage, others)
            assert sum(held) <= 8 * GB + MB
    assert held == pytest.approx([8 * GB / loaders] * loaders, rel=0.01)


def test_a_small_buffer_costs_little_and_a_huge_one_leaves_enough_to_work():
    assert memory_share(16 * GB - 10 * MB, Usage(0, MB, 0), [10 * MB]) == 8 * GB - 20 * MB
    assert memory_share(8 * GB, Usage(0, 900 * MB, 0), [8 * GB]) == 900 * MB


def megabytes():
    return hr.range(10**9).map(lambda _: np.ones(MB, np.uint8))


def test_a_loader_leaves_room_for_the_others_until_they_end(own_machine, mode):
    own_machine.set_available(200 * MB)
    other = Claim(own_machine.root / "proc/meminfo")
    other.set(150 * MB // CLAIM_BYTES)
    with megabytes().prefetch(10**9, workers=1, mode=mode) as loader:
        loader.fill()
        # The available memory does not fall here as the buffer fills, so half of that adds to it.
        assert loader.stats().buffered_bytes < 70 * MB
        assert "other loaders or programs" in loader.stats().buffer_state
        wait_until(lambda: sum(other.others()) * CLAIM_BYTES >= loader.stats().buffered_bytes)
        other.close()
        wait_until(lambda: loader.stats().buffered_bytes > 90 * MB)
    watcher = Claim(own_machine.root / "proc/meminfo")
    assert watcher.others() == []
    watcher.close()


def shared_bytes(loader):
    folder = Path(f"/proc/{loader.stats().worker_pids[0]}/fd")
    return max(p.stat().st_blocks * 512 for p in folder.iterdir() if "memfd" in str(p.readlink()))


def test_the_buffer_backs_off_and_frees_its_pages_when_the_machine_runs_short(own_machine):
    own_machine.set_available(400 * MB)
    with megabytes().prefetch(10**9, workers=2) as loader:
        elements = iter(loader)
        wait_until(lambda: loader.stats().buffered_bytes > 180 * MB)
        own_machine.set_available(20 * MB)
        wait_until(lambda: [next(elements) for _ in range(20)] and shared_bytes(loader) < 50 * MB)
        wait_until(lambda: next(elements).any() and loader.stats().memory_limit < 50 * MB)
        own_machine.set_available(400 * MB)
        wait_until(lambda: loader.stats().buffered_bytes > 180 * MB)


def test_a_memory_of_your_own_is_kept_however_short_the_machine_runs(own_machine):
    own_machine.set_available(MB)
    with megabytes().prefetch(memory="30MB", workers=1, mode="thread") as loader:
        wait_until(lambda: iter(loader) and loader.stats().buffered_bytes > 25 * MB)


@pytest.mark.long
def test_an_idle_loader_gives_its_free_pages_back():
    with megabytes().take(100).prefetch(memory="1GB", workers=2) as loader:
        loader.fill()
        assert shared_bytes(loader) > 100 * MB
        assert sum(1 for _ in loader) == 100
        wait_until(lambda: shared_bytes(loader) < 20 * MB)


def test_loaders_at_work_share_the_cores_and_an_idle_one_takes_none(own_machine, mode):
    own_machine.set_cores(6)
    slow = hr.range(10**6).map(lambda _: time.sleep(0.02))
    other = Claim(own_machine.root / "proc/cpuinfo")
    other.set(6)
    with slow.prefetch(2, mode=mode) as idle, slow.prefetch(mode=mode) as loader:
        idle.fill()
        wait_until(lambda: not other.others())
        elements = iter(loader)

        def workers():
            assert len(list(itertools.islice(elements, 30))) == 30
            return loader.stats().workers

        wait_until(lambda: workers() >= 3 and other.others() == [3])
        assert workers() == 3
        other.close()
        wait_until(lambda: workers() == 6)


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
