"""When each frame of a video file is shown, found with no decoding."""

import math
from typing import Any, NamedTuple

import numpy as np

from headrace.data.keys import Array
from headrace.support.errors import DataError

# So many entries of an index are looked at, to tell that its frames come at a constant rate.
_PROBES = 32


class FrameTimes(NamedTuple):
    """Times in seconds, on the file's clock. It may have a million frames, evenly spaced."""

    total: int
    first: float
    period: float
    listed: Array | None = None
    """All of the times, in order, unless they are evenly spaced."""

    def between(self, start: float, stop: float) -> Array:
        if self.listed is not None:
            low, high = self.listed.searchsorted([start, stop])
            return self.listed[low:high]
        places = (
            min(max((time - self.first) / self.period, 0), self.total) for time in (start, stop)
        )
        return self.first + np.arange(*map(math.ceil, places)) * self.period


def from_index(stream: Any) -> FrameTimes | None:
    """None unless the container lists every frame, at a constant rate. It reads nothing more."""
    entries: Any = getattr(stream, "index_entries", ())  # which an older PyAV lacks
    total = stream.frames
    if total < 2 or len(entries) != total or stream.start_time is None:
        return None
    # These are the times of decoding. At a constant rate, those of showing only lag behind them.
    origin, ticks = entries[0].timestamp, entries[1].timestamp - entries[0].timestamp
    for number in np.linspace(0, total - 1, _PROBES).astype(int).tolist():
        if entries[number].is_discard or entries[number].timestamp != origin + number * ticks:
            return None
    first, period = (float(each * stream.time_base) for each in (stream.start_time, ticks))
    return FrameTimes(total, first, period) if period > 0 else None


def from_packets(container: Any, stream: Any) -> FrameTimes:
    """It reads the whole file."""
    packets = (each for each in container.demux(stream) if each.size and not each.is_discard)
    ticks = [each.dts if each.pts is None else each.pts for each in packets]
    if not ticks:
        raise DataError("has no frames. Download it again.")
    if None in ticks or len(set(ticks)) < len(ticks):
        raise DataError("has frames whose timestamps are missing or repeat. Encode it again.")
    times = np.sort(ticks) * float(stream.time_base)
    period = float(np.median(np.diff(times))) if len(times) > 1 else 1.0
    return FrameTimes(len(times), float(times[0]), period, times)
