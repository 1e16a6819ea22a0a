"""A loader's history in Chrome's trace event format, which Perfetto reads."""

import json
from collections.abc import Iterator
from typing import Any

from headrace.diagnosis.observer import Observation
from headrace.diagnosis.timeline import Span, Timeline, timeline_of

_PROCESS = 1

Event = dict[str, Any]


def trace_of(observation: Observation) -> str:
    events = list(_events(timeline_of(observation)))
    trace = {"traceEvents": events, "otherData": {"verdict": observation.stats().verdict}}
    return json.dumps(trace, separators=(",", ":"))


def _events(timeline: Timeline) -> Iterator[Event]:
    yield _event("M", "process_name", args={"name": "Headrace loader"})
    waits = [span._replace(name="stall") for span in timeline.stalls]
    waits += [span._replace(name="first element of an epoch") for span in timeline.openings]
    thread = _PROCESS  # a thread with its process's number would be taken for the main one
    for track, spans in ({"consumer": sorted(waits)} | timeline.workers | timeline.serial).items():
        category = "wait" if track == "consumer" else "step"
        for number, lane in enumerate(_lanes(spans), 1):
            thread += 1
            name = track if number == 1 else f"{track} ({number})"
            yield _event("M", "thread_name", tid=thread, args={"name": name})
            yield _event("M", "thread_sort_index", tid=thread, args={"sort_index": thread})
            for span in lane:
                start, stop = _microseconds(span.start), _microseconds(span.stop)
                yield _event("X", span.name, tid=thread, cat=category, ts=start, dur=stop - start)
    last = None
    for level in timeline.levels:
        if level[1:] != last:
            time, last = _microseconds(level.time), level[1:]
            yield _event("C", "buffer", ts=time, args={"elements": level.elements})
            yield _event("C", "buffer memory", ts=time, args={"bytes": level.nbytes})


def _event(phase: str, name: str, **fields: Any) -> Event:
    return {"ph": phase, "name": name, "pid": _PROCESS, **fields}


def _microseconds(seconds: float) -> int:
    return round(seconds * 1e6)


def _lanes(spans: list[Span]) -> list[list[Span]]:
    """The slices of one thread may not overlap, and the steps of concurrent calls do."""
    lanes: list[list[Span]] = [[]]
    for span in spans:
        lane = next((each for each in lanes if not each or each[-1].stop <= span.start), None)
        if lane is None:
            lanes.append(lane := [])
        lane.append(span)
    return lanes
