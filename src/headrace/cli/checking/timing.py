"""Whether a column of times rises evenly, and at the declared rate."""

from collections.abc import Iterator

import numpy as np

from headrace.cli.checking.findings import Finding, Kind, spans_of
from headrace.data.keys import Array
from headrace.support.wording import counted

LONGEST_GAP = 1.5
"""In usual gaps. It is halfway to that of one lost step, which leaves room for jitter."""

RATE_TOLERANCE = 0.1


def time_findings(path: str, values: Array, fps: float | None) -> Iterator[Finding]:
    """Gaps are measured against the episode's median, so the unit does not matter."""
    times = values.astype(np.float64).ravel()
    if len(times) != len(values) or len(times) < 2 or not np.isfinite(times).all():
        return
    gaps = np.diff(times)
    usual = float(np.quantile(gaps[gaps > 0], 0.5, method="lower")) if (gaps > 0).any() else 0.0
    if len(steps := np.flatnonzero((gaps <= 0) | (gaps > LONGEST_GAP * usual)) + 1):
        before, after = values.ravel()[steps[0] - 1 : steps[0] + 1]
        problem = (
            f"Expected it to rise{f' by about {usual:.4g}' * bool(usual)} at each step, but it "
            f"goes from {before!s} to {after!s}"
            + f", the first of {counted(len(steps), 'jump')}"
            * (len(steps) > 1)
        )
        yield Finding(Kind.TIME_JUMP, f"{problem}.", path, spans_of(steps))
    # Only LeRobot's column is known to be in seconds.
    if fps and usual and path == "timestamp" and abs(usual * fps - 1) > RATE_TOLERANCE:
        problem = f"Expected {fps:g} steps a second, but got {1 / usual:.4g}."
        yield Finding(Kind.WRONG_RATE, problem, path)
