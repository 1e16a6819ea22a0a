"""`Loader.report` and `Loader.trace`, and the history that they show."""

import html
import itertools
import json
import re
import time
from collections import defaultdict
from types import SimpleNamespace

import pytest
from browser import evaluate, needs_chromium

import headrace as hr
from headrace.diagnosis import consumption as history
from headrace.diagnosis import page, trace
from headrace.diagnosis.consumption import Consumption
from headrace.diagnosis.timeline import Span, coverage
from headrace.protocol.reports import MOST_LEVELS, MOST_STEPS, History
from headrace.scheduler.recorder import Recorder

MARKUP = '</code></svg><img src=x onerror="document.title=1"><script>alert(1)</script>&amp;\x1b[31m'


def slow_pipeline(name="decode"):
    def decode(x):
        time.sleep(0.01)
        return x

    decode.__name__ = name
    return hr.range(40).map(decode).filter(lambda x: x % 10).batch(2)


def text_of(path):
    return html.unescape(re.sub(r"<style>.*?</style>|<[^>]*>", " ", path.read_text(), flags=re.S))


def tracks_of(text):
    """The slices of each track, checked for what a viewer needs, and the counters."""
    events = json.loads(text)["traceEvents"]
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    tracks = {name: [] for name in names.values()}
    counters = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            tracks[names[event["tid"]]].append(event)
        elif event["ph"] == "C":
            counters[event["name"]].append(event)
    for slices in tracks.values():
        assert all(each["ts"] >= 0 and each["dur"] >= 0 for each in slices)
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(slices))
    return tracks, counters


def test_before_during_and_after_a_run(executor, tmp_path):
    report, traced = tmp_path / "new" / "report.html", tmp_path / "trace.json"
    inline = executor["workers"] == 0
    with slow_pipeline().prefetch(**executor) as loader:
        loader.report(report)
        loader.trace(traced)
        assert "No verdict yet" in text_of(report)
        assert "Nothing has happened yet" in text_of(report)
        assert tracks_of(traced.read_text()) == ({"consumer": []}, {})
        assert not loader.stats().worker_pids

        batches = iter(loader)
        taken = [next(batches), next(batches)]
        loader.report(str(report))
        assert "map(decode)" in text_of(report)
        assert "<svg" in report.read_text()
        assert len([*taken, *batches]) == 18
    loader.report(report)
    loader.trace(traced)
    stats = loader.stats()
    for words in (stats.verdict, *stats.advice, "The loader is closed."):
        assert words in text_of(report)
    assert ('class="level"' in report.read_text()) != inline

    tracks, counters = tracks_of(traced.read_text())
    assert tracks["consumer"][0]["name"] == "first element of an epoch"
    waited = sum(each["dur"] for each in tracks["consumer"]) / 1e6
    assert waited == pytest.approx(stats.wait_seconds, abs=1e-3)
    steps = [each for name, some in tracks.items() if name.startswith("worker") for each in some]
    if inline:
        assert (list(tracks), counters) == (["consumer"], {})
    else:
        assert sum(each["dur"] for each in steps) >= 40 * 10_000
        assert {each["name"] for each in steps} == {"range -> map(decode) -> filter(<lambda>)"}
        assert tracks["serial: batch"]
        assert counters["buffer"]


def test_a_full_buffer_shows_though_nothing_was_taken(mode, tmp_path):
    with hr.range(70).batch(10).prefetch(memory="1MB", workers=1, mode=mode) as loader:
        loader.fill()
        loader.report(tmp_path / "report.html")
        loader.trace(tmp_path / "trace.json")
    assert "at most 7, in " in text_of(tmp_path / "report.html")
    _, counters = tracks_of((tmp_path / "trace.json").read_text())
    assert counters["buffer"][-1]["args"] == {"elements": 7}


def test_the_wait_for_a_hidden_pass_shows(tmp_path):
    with hr.range(1).map(lambda _: time.sleep(0.1)).cache().prefetch(mode="thread") as loader:
        list(loader)
        loader.trace(tmp_path / "trace.json")
    tracks, _ = tracks_of((tmp_path / "trace.json").read_text())
    assert sum(each["dur"] for each in tracks["consumer"]) >= 100_000


def test_a_failed_loader_still_reports(tmp_path):
    with hr.range(9).map(lambda x: 1 / (5 - x)).prefetch(mode="thread") as loader:
        with pytest.raises(ZeroDivisionError):
            list(loader)
        loader.report(tmp_path / "report.html")
    assert "map(<lambda>)" in text_of(tmp_path / "report.html")


@pytest.mark.parametrize("method", ["report", "trace"])
def test_bad_paths(method, tmp_path):
    write = getattr(hr.range(3).prefetch(), method)
    with pytest.raises(TypeError, match=f'such as "{method}.*but got int'):
        write(1)
    with pytest.raises(IsADirectoryError, match="is a folder"):
        write(tmp_path)
    with pytest.raises(ValueError, match="local path"):
        write("memory://report")


def observed(consumption=None, **recorded):
    observation = hr.range(3).prefetch()._driver.observation()
    report = observation.report._replace(history=History(**recorded))
    return observation._replace(report=report, consumption=consumption or Consumption())


def test_late_steps_stay_on_their_track_and_concurrent_ones_get_another():
    late = (1, 1, 0, "a"), (2.005, 1, 0, "b"), (3, 1, 0, "c")
    concurrent = (1, 2, 1, "d"), (1.5, 2, 1, "e")
    tracks, _ = tracks_of(trace.trace_of(observed(steps=late + concurrent)))
    assert {
        name: [(e["name"][-1], e["dur"]) for e in slices] for name, slices in tracks.items()
    } == {
        "consumer": [],
        "worker 0": [("a", 10**6), ("b", 10**6), ("c", 10**6)],
        "worker 1": [("d", 2 * 10**6)],
        "worker 1 (2)": [("e", 2 * 10**6)],
    }


def test_coverage_counts_an_overlap_once():
    spans = [Span(0.5, 2), Span(1, 2.25), Span(1.2, 1.4), Span(3.5, 4)]
    assert coverage(spans, 4, 4) == [0.5, 1, 0.25, 0.5]


def test_history_stays_bounded_over_days(monkeypatch):
    clock = SimpleNamespace(now=1.0)
    monkeypatch.setattr(history, "time", SimpleNamespace(monotonic=lambda: clock.now))
    recorder, consumption, whole = Recorder(), Consumption(), History()
    consumption.begin()
    for step in range(100_000):
        clock.now += 2
        recorder.level(clock.now, step % 97, step)
        recorder.steps.append((clock.now - 1, 1, step % 40, "map(f)"))
        consumption.waited(clock.now - 0.5, opening=False)
    levels, steps = recorder.history()
    assert MOST_LEVELS / 4 < len(levels) <= MOST_LEVELS + 2
    assert (levels[0][0], levels[-1][0]) == (3, clock.now)
    assert max(b[0] - a[0] for a, b in itertools.pairwise(levels)) < clock.now / 200
    assert (len(steps), len(consumption.stalls)) == (
        MOST_STEPS,
        history.MOST_STALLS,
    )
    for _ in range(20):  # as when the coordinator is replaced
        whole = whole.then(recorder.history())
        assert len(whole.levels) <= 2 * MOST_LEVELS
        assert len(whole.steps) == MOST_STEPS

    observation = observed(consumption, levels=levels, steps=steps)
    text = page.page_of(observation)
    assert len(text) < 150_000
    for words in ("no longer kept", ">50 h<", "12 of 40 are shown"):
        assert words in text
    assert len(trace.trace_of(observation)) < 2_000_000


def test_a_real_loader_forgets_its_old_steps(monkeypatch):
    monkeypatch.setattr("headrace.scheduler.recorder.MOST_STEPS", 20)
    monkeypatch.setattr(history, "MOST_STALLS", 10)
    with hr.range(200).map(lambda _: time.sleep(0.001)).prefetch(1, mode="thread") as loader:
        assert len(list(loader)) == 200
        observation = loader._driver.observation(history=True)
    assert len(observation.report.history.steps) == 20
    assert len(observation.consumption.stalls) == 10


LOOK = """(document, window) => {
    const all = selector => [...document.querySelectorAll(selector)];
    const width = selector => document.querySelector(selector).getBoundingClientRect().width;
    const plot = document.querySelector('svg').getBoundingClientRect();
    return {
        title: document.title,
        tags: all('*').map(each => each.localName),
        links: all('[src], [href]').length,
        fetched: window.performance.getEntriesByType('resource').length,
        verdict: document.querySelector('#verdict p').textContent,
        advice: all('#verdict li').map(each => each.textContent),
        stages: all('#stages code').map(each => each.textContent),
        bottleneck: all('.bottleneck code').map(each => each.textContent),
        bar: width('.bottleneck .bar div') / width('.bottleneck .bar'),
        stalls: width('path.stall') / plot.width,
        level: width('path.level') / plot.width,
        colour: window.getComputedStyle(document.querySelector('path.stall')).fill,
        clipped: all('svg text').map(each => each.getBoundingClientRect())
            .filter(box => box.left < plot.left || box.right > plot.right + 1).length,
        overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
    };
}"""


@needs_chromium
def test_the_page_in_a_browser(tmp_path):
    with slow_pipeline(MARKUP + "\udcff").prefetch(mode="thread", workers=2) as loader:
        list(loader)
    loader.report(tmp_path / "report.html")
    stats, name = loader.stats(), f"map({MARKUP}\\udcff)".replace("\x1b", "\\x1b")
    for seen in evaluate(tmp_path / "report.html", LOOK, widths=[1200, 380]):
        assert seen["title"] == "Headrace report: the pipeline is too slow"
        assert not {"img", "script", "link", "iframe"} & set(seen["tags"])
        assert (seen["verdict"], seen["advice"]) == (stats.verdict, list(stats.advice))
        assert "<img" in seen["verdict"]
        assert seen["stages"] == ["range", name, "filter(<lambda>)", "batch"]
        assert seen["bottleneck"] == [name]
        assert seen["bar"] == pytest.approx(stats.bottleneck.share, abs=0.01)
        assert seen["stalls"] > 0
        assert seen["level"] > 0.9
        assert seen["colour"] != "rgb(0, 0, 0)"
        assert [seen[key] for key in ("links", "fetched", "clipped", "overflow")] == [0, 0, 0, 0]
