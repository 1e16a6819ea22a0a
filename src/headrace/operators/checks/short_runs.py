"""Warns when a window drops nearly all its input, since its runs are too short to fill one."""

import logging

from headrace.graph.context.scope import Scope

NEARLY_ALL = 0.9

# Endless data has no end to wait for, and the rest of a resumed pass may be too little to judge.
ENOUGH_ELEMENTS = 10_000

KEY_ADVICE = (
    "A run ends wherever the key changes, so the rows of a series have to follow each other. If "
    "they are sorted by time instead, group them with hr.series(rows, by=..., time=...), and take "
    "the windows with hr.steps."
)
GAP_ADVICE = (
    "With contiguous=True, a run ends at each dropped element, and with each file or input of a "
    "flat_map. If the rows of several series are interleaved, group them with "
    "hr.series(rows, by=..., time=...)."
)


class ShortRuns:
    """Counts the runs of one pass. It logs, since a log reaches the trainer from any process."""

    def __init__(self, stage: str, span: int, advice: str, scope: Scope) -> None:
        self._stage, self._span, self._advice, self._scope = stage, span, advice, scope
        self._runs = self._read = self._dropped = 0

    def add(self, length: int) -> None:
        """Of a run that has ended."""
        self._runs += length > 0
        self._read += length
        if length < self._span:
            self._dropped += length
            if self._read >= ENOUGH_ELEMENTS:
                self.judge()

    def judge(self) -> None:
        if self._runs > 1 and self._dropped >= NEARLY_ALL * self._read:
            self._scope.once((ShortRuns, self._stage), self._warn, lambda _: None)

    def _warn(self) -> None:
        logging.getLogger("headrace").warning(
            f"{self._stage} has dropped {self._dropped:,} of {self._read:,} elements, because they "
            f"came in runs shorter than the {self._span:,} that a window needs, and "
            f"drop_remainder is set. {self._advice}"
        )
