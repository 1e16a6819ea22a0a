"""What a loader may ask about its workers at any time. Times are those of `time.monotonic`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from headrace.graph.context.tally import Totals, combined
from headrace.protocol.losses import Lost

MOST_LEVELS = 2000
MOST_STEPS = 10_000


class Ask(NamedTuple):
    """Asks for a `Report`."""

    number: int
    filling: bool
    history: bool = False


class History(NamedTuple):
    levels: tuple[tuple[float, int, int], ...] = ()
    """Over the loader's whole life: a time, and the buffer's elements and bytes then."""

    steps: tuple[tuple[float, float, int, str], ...] = ()
    """The latest: when one began, its seconds, its worker or -1 for a serial stage, its segment."""

    def then(self, later: History) -> History:
        levels = self.levels + later.levels
        steps = self.steps + later.steps
        return History(levels[:: 1 + len(levels) // (2 * MOST_LEVELS)], steps[-MOST_STEPS:])


class Report(NamedTuple):
    number: int = 0
    elements: int = 0
    nbytes: int = 0
    full: bool = True
    ended: bool = False
    skipped: int = 0
    workers: int = 0
    worker_pids: tuple[int, ...] = ()
    replay: tuple[int, int] = (0, 0)
    """The elements that this job has replayed, and those that it is known to have to."""

    lost: Lost | None = None
    meter: bytes = b""
    depth: int | None = None
    most_buffered: int = 0
    element_bytes: float = 0.0
    ready_at: float = 0.0
    """When the first worker process had loaded the pipeline."""

    history: History | None = None
    starting: bool = False
    """Whether no worker has loaded the latest plan yet."""

    memory: int | None = None
    """The buffer's bound at present."""

    totals: Totals = Totals()

    out_of_rounds: tuple[int, ...] = ()
    """The numbers of the stages of actors that the consumer and everything else wait for."""

    is_at_lag: bool = False
    """Whether nothing more can be made until a policy is set."""

    def then(self, later: Report) -> Report:
        """`later`, with the totals of this report from processes that have been replaced."""
        if not self.meter:
            return later
        return later._replace(
            skipped=self.skipped + later.skipped,
            meter=summed([self.meter, later.meter]),
            totals=combined([self.totals, later.totals]),
            ready_at=self.ready_at,
            history=later.history and (self.history or History()).then(later.history),
        )


def summed(tables: list[bytes]) -> bytes:
    """The sum of some meters' tables, which may have unequal numbers of rows."""
    sums = np.zeros(max(map(len, tables), default=0) // 8)
    for table in tables:
        sums[: len(table) // 8] += np.frombuffer(table)
    return sums.tobytes()
