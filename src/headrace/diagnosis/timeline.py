"""A loader's history in seconds from its start, as the page and the trace show it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from headrace.diagnosis.consumption import MOST_STALLS
from headrace.diagnosis.observer import Observation
from headrace.protocol.reports import MOST_STEPS, History
from headrace.support.wording import printable

MOST_LATENCY_SECONDS = 0.02


class Span(NamedTuple):
    start: float
    stop: float
    name: str = ""


class Level(NamedTuple):
    time: float
    elements: int
    nbytes: int


class Timeline(NamedTuple):
    seconds: float
    levels: list[Level]
    stalls: list[Span]
    openings: list[Span]
    """The waits for each epoch's first element, and for the pre-passes before it."""

    workers: dict[str, list[Span]]
    """The steps of each, by its title."""

    serial: dict[str, list[Span]]
    """The steps of serial stages, which include their wait for input."""

    stalls_since: float
    """Earlier ones have been forgotten."""

    steps_since: float


def timeline_of(observation: Observation) -> Timeline:
    levels, steps = observation.report.history or History()
    waits = list(observation.consumption.stalls)
    lasting = [step[:2] for step in steps] + [wait[:2] for wait in waits]
    starts = [level[0] for level in levels[:1]] + [start for start, _ in lasting]
    stops = [level[0] for level in levels[-1:]] + [start + seconds for start, seconds in lasting]
    if (asked := observation.consumption.first_asked) is not None:
        starts.append(asked)
    origin = min(starts, default=0.0)

    def span(start: float, seconds: float, name: str = "") -> Span:
        return Span(start - origin, start - origin + seconds, name)

    workers: defaultdict[str, list[Span]] = defaultdict(list)
    serial: defaultdict[str, list[Span]] = defaultdict(list)
    names = {last: _stages_up_to(last, observation) for last in {step[3] for step in steps}}
    for start, seconds, worker, segment in sorted(steps, key=lambda step: step[2]):
        track = serial[f"serial: {names[segment]}"] if worker < 0 else workers[f"worker {worker}"]
        track.append(span(start, seconds, names[segment]))
    return Timeline(
        seconds=max(stops, default=origin) - origin,
        levels=[Level(time - origin, max(0, count), max(0, size)) for time, count, size in levels],
        stalls=[span(start, seconds) for start, seconds, opening in waits if not opening],
        openings=[span(start, seconds) for start, seconds, opening in waits if opening],
        workers={title: _untangled(spans) for title, spans in workers.items()},
        serial={title: _untangled(spans) for title, spans in serial.items()},
        stalls_since=waits[0][0] - origin if len(waits) >= MOST_STALLS else 0.0,
        steps_since=steps[0][0] - origin if len(steps) >= MOST_STEPS else 0.0,
    )


def _stages_up_to(last: str, observation: Observation) -> str:
    """A segment has the name of its last stage, which may be its quickest."""
    segments: defaultdict[int, list[str]] = defaultdict(list)
    for node in observation.node.walk():
        if assignment := observation.assignments.get(node.number):
            segments[assignment.segment].append(node.name)
    matches = {tuple(names) for names in segments.values() if names[-1] == last}
    stages = matches.pop() if len(matches) == 1 else ("...", last)
    return " -> ".join(printable(name, 60) for name in stages)


def _untangled(steps: list[Span]) -> list[Span]:
    """A step is dated by its result's arrival, so a late one seems to run into the next."""
    moved: list[Span] = []
    for step in reversed(steps):
        late = step.stop - moved[-1].start if moved else 0.0
        if 0 < late < min(MOST_LATENCY_SECONDS, step.start):
            step = Span(step.start - late, moved[-1].start, step.name)
        moved.append(step)
    return sorted(moved)


def coverage(spans: Iterable[Span], seconds: float, bins: int) -> list[float]:
    """For each of some equal parts of the run, the share of it that lies in any span."""
    shares, width, reached = [0.0] * bins, seconds / bins, 0.0
    for span in sorted(spans):
        start, stop = max(span.start, reached) / width, span.stop / width
        for number in range(int(start), min(bins, int(stop) + 1)):
            shares[number] += max(0.0, min(stop, number + 1) - max(start, number))
        reached = max(reached, span.stop)
    return shares
