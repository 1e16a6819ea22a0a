"""One loader's share of the machine, which changes as other loaders and programs come and go."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

from headrace.scheduler.scheduler import Usage
from headrace.support.system import machine
from headrace.support.system.claims import Claim

# Memory is claimed in these splits, so that a claim's amount has room for any machine.
CLAIM_BYTES = 1 << 16


class Allowance(NamedTuple):
    """None for what the loader does not share."""

    nbytes: int | None
    workers: int | None


class MachineShare:
    """Claims what a loader uses, and works out what the other loaders leave it."""

    def __init__(self, sharing: machine.Sharing) -> None:
        self._sharing = sharing
        self._limits = machine.MemoryLimits(sharing.root)
        self._memory = Claim(self._limits.file)
        self._cores = Claim(machine.core_limit(sharing.root)[1])
        self._lock = threading.Lock()  # one thread may close it during another's update

    def update(self, usage: Usage) -> Allowance:
        nbytes = workers = None
        with self._lock:
            if self._sharing.memory:
                self._memory.set(1 + usage.nbytes // CLAIM_BYTES)
                others = [amount * CLAIM_BYTES for amount in self._memory.others()]
                nbytes = memory_share(self._limits.available(), usage, others)
            if self._sharing.cores:
                self._cores.set(usage.workers)
                workers = core_share(self._sharing.cores, self._cores.others())
        return Allowance(nbytes, workers)

    def close(self) -> None:
        with self._lock:
            self._memory.close()
            self._cores.close()


def memory_share(available: int, usage: Usage, others: Sequence[int]) -> int:
    """All buffers together get half of what would be available without them.

    A loader may use what the others leave, but it leaves each room to double, up to an equal
    part. So a small buffer costs the rest little, and hungry ones end up equal.
    """
    half = (available + usage.nbytes + sum(others)) // 2
    equal = half // (1 + len(others))
    left = half - sum(others)
    left_after_growth = half - sum(max(other, min(equal, 2 * other)) for other in others)
    # An idle loader gives nothing back, and must not keep this one's workers from working.
    return max(1, left_after_growth, min(equal, max(left, usage.least_bytes)))


def core_share(cores: int, others: Sequence[int]) -> int:
    """An equal part among the loaders that are at work, or more if those leave more."""
    return max(-(-cores // (1 + len(others))), cores - sum(others))
