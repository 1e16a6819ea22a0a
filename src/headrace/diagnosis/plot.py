"""The page's time plot, as SVG: the buffer, the consumer's waits, and the workers."""

import math
from collections.abc import Iterator
from html import escape
from itertools import groupby

from headrace.diagnosis.timeline import Span, Timeline, coverage
from headrace.support.wording import format_bytes

MOST_TRACKS = 12

_WIDTH, _LEFT, _RIGHT = 920, 72, 912
_BINS = 280
_BIN_WIDTH = (_RIGHT - _LEFT) / _BINS
_TITLE_HEIGHT, _GAP = 26, 16
_BUFFER_HEIGHT, _WAIT_HEIGHT, _TRACK_HEIGHT = 130, 56, 16
_SHADES = 8


def plot_of(timeline: Timeline) -> str:
    plot = _Plot(timeline)
    if timeline.levels:
        plot.buffer()
    plot.waits()
    if timeline.workers:
        plot.workers()
    plot.time_axis()
    return (
        f'<svg viewBox="0 0 {_WIDTH} {plot.top}" role="img" '
        f'aria-label="The buffer and the stalls over time">{"".join(plot.parts)}</svg>'
    )


class _Plot:
    """Panels with one time axis. Each is drawn at `top`, and moves that down."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self.parts: list[str] = []
        self.top = 0

    def buffer(self) -> None:
        levels = self._timeline.levels
        most, nbytes = max(each.elements for each in levels), max(each.nbytes for each in levels)
        self._title("Elements in the buffer", f"at most {most:,}, in {format_bytes(nbytes)}")
        step = max(1, round(_round_step(max(1, most) / 4)))
        ceiling, bottom = step * max(1, math.ceil(most / step)), self.top + _BUFFER_HEIGHT
        self._shade(self._timeline.stalls, _BUFFER_HEIGHT, "stall behind")
        for value in range(0, ceiling + 1, step):
            self._grid_line(bottom - _BUFFER_HEIGHT * value / ceiling, f"{value:,}")
        path = f"M{_LEFT} {bottom}"
        for elements, run in groupby(levels, lambda level: level.elements):
            height = _BUFFER_HEIGHT * elements / ceiling
            path += f"H{self._x(next(run).time):.1f}V{bottom - height:.1f}"
        self.parts.append(f'<path class="level" d="{path}H{_RIGHT}V{bottom}Z"/>')
        self.parts.append(f'<path class="level-line" d="{path}H{_RIGHT}"/>')
        self.top = bottom + _GAP

    def waits(self) -> None:
        timeline = self._timeline
        self._title("The consumer's wait", "as a share of its time")
        self._legend(_RIGHT - 226, "opening", "first element of an epoch")
        self._legend(_RIGHT - 44, "stall", "stall")
        bottom = self.top + _WAIT_HEIGHT
        for share in (0, 0.5, 1):
            self._grid_line(bottom - _WAIT_HEIGHT * share, f"{share:.0%}")
        for kind, spans in ("opening", timeline.openings), ("stall", timeline.stalls):
            shares = coverage(spans, timeline.seconds, _BINS)
            heights = [math.ceil(_WAIT_HEIGHT * round(share, 6)) for share in shares]
            bars = "".join(
                f"M{x:g} {bottom}v-{height}h{width:g}v{height}z"
                for x, width, height in _runs(heights)
            )
            if bars:
                self.parts.append(f'<path class="{kind} bars" d="{bars}"/>')
        self._forgotten(timeline.stalls_since, _WAIT_HEIGHT)
        self.top = bottom + _GAP

    def workers(self) -> None:
        tracks = list(self._timeline.workers.items())
        shown = f"; {MOST_TRACKS} of {len(tracks)} are shown" * (len(tracks) > MOST_TRACKS)
        self._title("The workers", f"the stronger the colour, the busier{shown}")
        for title, spans in tracks[:MOST_TRACKS]:
            self._text(_LEFT - 8, self.top + 12, title, "end")
            self._box(_LEFT, _RIGHT - _LEFT, _TRACK_HEIGHT, 'class="idle"')
            self._shade(spans, _TRACK_HEIGHT, "busy")
            self._forgotten(self._timeline.steps_since, _TRACK_HEIGHT)
            self.top += _TRACK_HEIGHT + 3
        self.top += _GAP - 3

    def time_axis(self) -> None:
        seconds = self._timeline.seconds
        units = (10800, 3600, "h"), (300, 60, "min"), (1, 1, "s"), (0, 1e-3, "ms")
        scale, unit = next((scale, unit) for least, scale, unit in units if seconds >= least)
        step, y = _round_step(seconds / scale / 9), self.top - _GAP + 4
        for number in range(int(seconds / scale / step) + 1):
            x = self._x(number * step * scale)
            self.parts.append(f'<path class="tick" d="M{x:.1f} {y}v5"/>')
            anchor = "end" if x > _RIGHT - 16 else "middle"
            self._text(x, y + 19, f"{number * step:g} {unit}", anchor)
        self.top = y + 24

    def _x(self, time: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * time / self._timeline.seconds

    def _shade(self, spans: list[Span], height: int, kind: str) -> None:
        shares = coverage(spans, self._timeline.seconds, _BINS)
        self.parts.append(f'<g class="{kind}">')
        for x, width, shade in _runs([math.ceil(_SHADES * round(each, 2)) for each in shares]):
            self._box(x, width, height, f'fill-opacity="{shade / _SHADES:g}"')
        self.parts.append("</g>")

    def _forgotten(self, until: float, height: int) -> None:
        """An empty stretch would otherwise look like one in which nothing happened."""
        if until > 0:
            width = self._x(until) - _LEFT
            self._box(_LEFT, width, height, 'class="forgotten"')
            if width > 100:
                self._text(_LEFT + width / 2, self.top + height / 2 + 4, "no longer kept", "middle")

    def _title(self, title: str, detail: str) -> None:
        self.parts.append(
            f'<text x="{_LEFT}" y="{self.top + 14}"><tspan class="title">{escape(title)}</tspan>'
            f'<tspan dx="8">{escape(detail)}</tspan></text>'
        )
        self.top += _TITLE_HEIGHT

    def _legend(self, x: float, kind: str, text: str) -> None:
        y = self.top - _TITLE_HEIGHT + 14
        self.parts.append(f'<rect class="{kind}" x="{x}" y="{y - 9}" width="10" height="10"/>')
        self._text(x + 15, y, text, "start")

    def _grid_line(self, y: float, label: str) -> None:
        self.parts.append(f'<path class="grid" d="M{_LEFT} {y:.1f}H{_RIGHT}"/>')
        self._text(_LEFT - 8, y + 4, label, "end")

    def _box(self, x: float, width: float, height: int, style: str) -> None:
        self.parts.append(
            f'<rect x="{x:g}" y="{self.top}" width="{width:g}" height="{height}" {style}/>'
        )

    def _text(self, x: float, y: float, text: str, anchor: str) -> None:
        self.parts.append(
            f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'
        )


def _runs(bins: list[int]) -> Iterator[tuple[float, float, int]]:
    """The left edge, width and value of each run of equal bins that are not zero."""
    x = float(_LEFT)
    for value, run in groupby(bins):
        width = _BIN_WIDTH * len(list(run))
        if value:
            yield x, width, value
        x += width


def _round_step(least: float) -> float:
    power: float = 10 ** math.floor(math.log10(least))
    return next(power * digit for digit in (1, 2, 5, 10) if power * digit >= least)
