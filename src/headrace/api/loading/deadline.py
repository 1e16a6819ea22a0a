"""`prefetch(timeout=...)`: when a wait has gone on for too long."""

import time

from headrace.protocol.executor import Executor

PATIENCE_SECONDS = 0.1
LONGEST_START_SECONDS = 15.0


class Deadline:
    """For one wait. It starts over while workers start, the buffer grows or a replay advances."""

    def __init__(self, executor: Executor, timeout: float) -> None:
        self._executor = executor
        self._timeout = timeout
        self._began = self._since = time.monotonic()
        self._answer = 0
        self._progress: tuple[int, int] | None = None

    def check(self) -> None:
        report, now = self._executor.report(patience=PATIENCE_SECONDS), time.monotonic()
        progress = report.elements, report.replay[0]
        # A coordinator that has answered before, and no longer does, is stuck and not starting.
        stuck, self._answer = 0 < report.number == self._answer, report.number
        starting = report.starting and not stuck and now - self._began < LONGEST_START_SECONDS
        if starting or progress != (self._progress or progress):
            self._since = now
        self._progress = progress
        if now - self._since > self._timeout:
            raise TimeoutError(
                f"No element came within prefetch's timeout of {self._timeout:g} s. Mend the call "
                f"that is stuck below, or raise the timeout.\n{self._executor.stacks()}"
            )
