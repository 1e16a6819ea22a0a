"""A loader names what is slow, and its advice fits.

A busy machine makes any measured time longer. So these tests check measurements only against bounds
that it cannot break, and check verdicts on times that they give. The `verdicts` benchmark plants
delays and goes by the real clock throughout.
"""

import asyncio
import collections
import itertools
import json
import re
import time
from unittest import mock

import numpy as np
import pytest
from support import run_script, wait_until

import headrace as hr
from headrace.diagnosis import consumption, observer
from headrace.diagnosis.verdict import judge

COUNT = 30
DELAY = 0.005


def pipeline(slow, delay):
    """Each stage calls a function of its own name, and the one named `slow` sleeps."""

    def named(name, fn):
        def call(*arguments):
            if name == slow:
                time.sleep(delay)
            return fn(*arguments)

        call.__name__ = name
        return call

    class Source:
        __len__ = named("length", lambda _: COUNT)
        __getitem__ = named("Source", lambda _, i: i)

    def expand(i):
        yield named("expand", int)(i)

    def carry(rows):
        return map(named("carry", int), rows)

    def mask(rows):
        return np.array([named("mask", lambda _: True)(row) for row in rows])

    return (
        hr.source(Source())
        .shuffle()
        .map(named("first", int))
        .filter(named("keep", lambda _: True))
        .map(named("second", int))
        .random_map(named("jitter", lambda i, _: i))
        .filter(mask, batched=True)
        .interleave(expand, cycle=2)
        .transform(carry)
        .map(named("fetch", int), concurrency=2)
        .window(1, key=named("key", bool))
        .batch(1, collate=named("collate", list))
    )


NAMES = "Source", "first", "keep", "second", "jitter", "mask", "expand", "carry", "fetch", "key"


def run(dataset, step_seconds=0.0, most=None, **options):
    """The loader after one epoch. It is closed, and still has its statistics."""
    with dataset.prefetch(**options) as loader:
        for _ in itertools.islice(loader, most):
            if step_seconds:
                time.sleep(step_seconds)
        loader.stats()
    return loader


def measured(loader):
    """The facts that the loader's verdict goes by."""
    with mock.patch.object(observer, "judge", wraps=judge) as watched:
        loader.stats()
    return watched.call_args.args[0]


# A consumer that does nothing but wait.
IDLE_CONSUMER = {
    "consumer_seconds": 1e-3,
    "stall_seconds": 1.0,
    "opening_seconds": 0.0,
    "first_seconds": 0.0,
    "turnover_seconds": 0.0,
    "unpacking_seconds": 0.0,
}


def stats_if(loader, slow, seconds=1.0, waits=True, **times):
    """Its statistics, had only the stage with `slow` in its name taken any time to speak of."""

    def on_given_times(facts):
        for number, work in enumerate(facts.stages):
            spent = seconds if slow in work.node.name else 1e-6
            facts.stages[number] = work._replace(seconds=spent, blocked=spent * waits)
        return judge(facts._replace(**IDLE_CONSUMER | times))

    with mock.patch.object(observer, "judge", on_given_times):
        return loader.stats()


@pytest.mark.parametrize("slow", [*NAMES, "collate"])
def test_a_planted_delay_is_named(slow, executor):
    began = time.monotonic()
    loader = run(pipeline(slow, DELAY), **executor)
    elapsed, stages = time.monotonic() - began, loader.stats().stages
    [planted] = [stage for stage in stages if f"({slow})" in stage.name]
    assert planted.seconds > 0.8 * COUNT * DELAY
    assert {stage.elements_out for stage in stages} == {COUNT}
    if not executor["workers"]:  # No second is charged twice. The calls of fetch overlap.
        assert sum(stage.seconds for stage in stages if "fetch" not in stage.name) < elapsed

    stats = stats_if(loader, planted.name)
    assert stats.bottleneck.name == planted.name
    assert stats.bottleneck in stats.stages
    assert (stats.slow_side, planted.name in stats.verdict) == ("producer", True)


@pytest.mark.parametrize("kind", ["plain", "async"])
def test_a_slow_generator_is_named(kind, executor):
    def plain():
        yield from (time.sleep(DELAY) for _ in range(COUNT))

    async def waiting():
        for _ in range(COUNT):
            yield await asyncio.sleep(DELAY)

    loader = run(hr.generate(plain if kind == "plain" else waiting).batch(2).map(str), **executor)
    assert loader.stats().stages[0].seconds > 0.8 * COUNT * DELAY
    stats = stats_if(loader, "generate")
    assert stats.bottleneck is stats.stages[0]
    assert executor["workers"] == 0 or "interleave" in stats.advice[0]


def test_a_slow_consumer_is_named(executor):
    loader = run(hr.range(30).map(abs), 0.01, **executor)
    assert measured(loader).consumer_seconds > 0.15
    stats = stats_if(loader, "map", 0.03, consumer_seconds=1.0, stall_seconds=0.02)
    assert (stats.bottleneck, stats.slow_side) == (None, "consumer")
    assert "The consumer is the slow side" in str(stats)


def test_counts_add_up_over_workers_and_epochs(executor):
    rows = hr.range(1000).map(int).filter(lambda i: i % 4).map(lambda i: 1 // (i % 10))
    dataset = hr.zip([rows.skip_errors(99).batch(7), hr.range(100)]).flat_map(lambda pair: pair)
    with dataset.prefetch(**executor) as loader:
        assert loader.stats().slow_side == "unknown"
        assert len(list(loader)) == len(list(loader)) == 200
    stats = loader.stats()
    assert [(s.name, s.elements_in // 2, s.elements_out // 2) for s in stats.stages] == [
        ("range", 0, 1000),
        ("map(int)", 1000, 1000),
        ("filter(<lambda>)", 1000, 750),
        ("map(<lambda>)", 750, 750),
        ("skip_errors", 750, 700),
        ("batch", 700, 100),
        ("range", 0, 100),
        ("zip", 200, 100),
        ("flat_map(<lambda>)", 100, 200),
    ]
    assert stats.skipped == 100
    assert sum(stage.share for stage in stats.stages) == pytest.approx(1)
    assert all(stage.seconds > 0 for stage in stats.stages)


def test_a_bursty_producer_is_told_the_buffer_that_covers_its_gaps(mode):
    def bursts():
        yield from itertools.repeat(np.zeros(1000))

    # The producer stops after each 150 elements, and a buffer of 4 hides 4 steps of that.
    step, gap = 0.004, 0.25
    stalls = [(n * (150 * step + gap), gap - 4 * step) for n in (1, 2, 3)]
    times = {"consumer_seconds": 460 * step, "stall_seconds": 3 * stalls[0][1], "stalls": stalls}
    loader = run(hr.generate(bursts), most=460, size=4, mode=mode)
    stats = stats_if(loader, "generate", 3 * gap, **times)
    assert stats.slow_side == "bursts"
    assert stats.bottleneck.name == "generate(bursts)"
    elements = int(re.search(r"about (\d+) elements", stats.advice[0])[1])
    assert gap / step < elements < 300


class Clock:
    """It stands still, but for `sleep`."""

    now = 1.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(time, "monotonic", clock.monotonic)
    return clock


def test_the_wait_share_is_that_which_the_loop_sees(clock):
    rows = hr.range(3).map(lambda i: clock.sleep(1 if i == 0 else 0))
    with rows.prefetch(workers=0) as loader:
        for _ in range(4):
            for _ in loader:
                clock.sleep(1)
            clock.sleep(100)  # The time between epochs is not the loop's.
        assert loader.stats().wait_share == pytest.approx(0.25)
        facts = measured(loader)
    assert (facts.first_seconds, facts.turnover_seconds, facts.stall_seconds) == (1, 3, 0)


def four_epochs(dataset, **options):
    with dataset.prefetch(**options) as loader:
        assert [sum(1 for _ in loader) for _ in range(4)] == [3] * 4
        loader.stats()
    return loader


def test_a_wait_at_each_epochs_start_gets_its_own_advice(mode):
    loader = four_epochs(hr.range(3).map(abs), workers=3, mode=mode)
    waits = {"opening_seconds": 3, "turnover_seconds": 3, "stall_seconds": 0}
    stats = stats_if(loader, "map", 12, consumer_seconds=12, **waits)
    assert (stats.slow_side, stats.bottleneck.name) == ("epochs", "map(abs)")
    assert "repeat()" in stats.advice[0]
    assert "iter(loader) before that work" in stats.advice[1]


def test_short_epochs_of_a_slow_producer_blame_the_producer():
    loader = four_epochs(hr.range(3).map(abs), workers=1, mode="thread")
    waits = {"opening_seconds": 4, "first_seconds": 1, "turnover_seconds": 3, "stall_seconds": 8}
    assert stats_if(loader, "map", 12, **waits).slow_side == "producer"


def test_the_wait_share_counts_the_first_element_but_not_the_workers_start(clock):
    loop = consumption.Consumption()
    loop.begin()
    asked = clock.now
    clock.sleep(5)
    ready = clock.now
    clock.sleep(1)
    loop.waited(asked, opening=True)
    assert (loop.wait_seconds, loop.first_seconds(ready)) == (6, 1)


def loaded_late():
    time.sleep(0.3)
    return time.monotonic()


def test_workers_are_ready_only_when_they_have_loaded_the_program():
    class SlowToLoad:
        def __reduce__(self):
            return loaded_late, ()

    baggage = SlowToLoad()
    with hr.range(1).map(lambda _: baggage).prefetch(workers=1) as loader:
        [loaded_at] = loader
        assert measured(loader).first_seconds <= time.monotonic() - loaded_at
    times = {"opening_seconds": 1, "first_seconds": 1, "stall_seconds": 0, "consumer_seconds": 3}
    assert stats_if(loader, "map", **times).slow_side == "consumer"


def spin(x, seconds=0.002):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass
    return x


# Each has a slow `map(abs)` or `transform`, which either waits or computes.
ADVICE = {
    "concurrency=": (lambda: hr.range(99).map(abs), True),
    "Raise the concurrency": (lambda: hr.range(99).map(abs, concurrency=2), True),
    "batched=True": (lambda: hr.range(200_000).map(abs).batch(999), False),
    r"cache\(\) after filter": (
        lambda: hr.range(99).map(abs).filter(bool).shuffle(buffer=2),
        False,
    ),
    "Move the shuffle": (lambda: hr.range(99).shuffle().map(abs), False),
    "drops 90%": (lambda: hr.range(100).map(abs).filter(lambda i: i % 10 == 0), False),
    "depends on order": (lambda: hr.range(99).transform(lambda rows: map(abs, rows)), False),
}


@pytest.mark.parametrize("words", ADVICE)
def test_the_advice_fits_the_stage(words):
    build, waits = ADVICE[words]
    slow = "transform" if words == "depends on order" else "map(abs)"
    advice = " ".join(stats_if(run(build(), workers=1), slow, waits=waits).advice)
    assert re.search(words, advice)
    for other in {"concurrency=", "batched=True", "drops 90%"} - {words}:
        assert other not in advice


def test_a_sleep_counts_as_a_wait_and_computing_does_not(executor):
    def naps(x):
        time.sleep(0.02)

    stages = measured(run(hr.range(9).map(naps).transform(iter).map(spin), **executor)).stages
    assert stages[1].blocked > 0.8 * 9 * 0.02
    assert stages[3].seconds - stages[3].blocked > 0.8 * 9 * 0.002


def test_no_cache_is_advised_for_what_changes_each_epoch():
    stats = stats_if(run(hr.range(99).random_map(lambda x, _: x), workers=1), "random_map")
    assert stats.bottleneck
    assert "cache" not in str(stats)


def test_the_chosen_workers_and_depth_show(mode):
    stats = run(hr.range(50).map(spin), mode=mode).stats()
    assert stats.workers >= 1
    assert f"chosen depth of about {stats.depth:,}" in str(stats)
    assert run(hr.range(50), size=5, mode=mode).stats().depth is None


def test_as_dict_is_flat():
    flat = run(hr.range(9).map(int).map(int), workers=0).stats().as_dict()
    assert json.loads(json.dumps(flat)) == flat
    assert flat["stages/1_map(int)/elements_out"] == flat["stages/2_map(int)/elements_in"] == 9
    words = {name for name, value in flat.items() if not isinstance(value, int | float)}
    assert words == {"bottleneck", "slow_side", "verdict"}


def test_markup_and_escapes_in_a_name_stay_text():
    def slow(_):
        pass

    slow.__name__ = "<img src=x>\x1b[2J\n\u202e"
    dataset = hr.range(20).map(slow)
    stats = stats_if(run(dataset, workers=0), "map")
    for text in (str(stats), repr(stats), repr(dataset), stats.as_dict()["verdict"]):
        assert r"<img src=x>\x1b[2J\n\u202e" in text
        assert "\x1b" not in text
    assert "<img" not in stats._repr_html_()
    assert "&lt;img src=x&gt;" in stats._repr_html_()


def test_a_dataset_prints_its_stages_and_nothing_of_its_data():
    class Touchy:
        __repr__ = __str__ = __len__ = __getitem__ = lambda *_: 1 / 0

    dataset = hr.zip([hr.source([Touchy()]).map(id), hr.generate(Touchy)]).batch(2)
    assert str(dataset) == "<Dataset zip(source -> map(id), generate(Touchy)) -> batch>"


def patiently(elements):
    """The same elements, however many timeouts a busy machine puts between them."""
    while True:
        try:
            yield next(elements)
        except StopIteration:
            return
        except TimeoutError:
            pass


def test_a_timeout_shows_where_each_worker_is_and_loses_nothing(mode, tmp_path):
    def wait_for_the_gate(i):
        while i == 3 and not (tmp_path / "gate").exists():
            (tmp_path / "stuck").touch()
            time.sleep(0.01)
        return i

    # With a size of 1, no earlier element can share a block with the one that is stuck.
    dataset = hr.range(9).map(wait_for_the_gate)
    with dataset.prefetch(1, workers=2, mode=mode, timeout=0.3) as loader:
        elements = iter(loader)
        assert list(itertools.islice(patiently(elements), 3)) == [0, 1, 2]
        wait_until((tmp_path / "stuck").exists)
        for wait in (lambda: next(elements), lambda: next(elements), loader.fill):
            with pytest.raises(TimeoutError, match=r"timeout of 0\.3 s") as caught:
                wait()
            assert str(caught.value).count("in wait_for_the_gate") == 1
            assert len(re.findall(r"^Worker \d+", str(caught.value), re.M)) == 2
        (tmp_path / "gate").touch()
        assert list(patiently(elements)) == [3, 4, 5, 6, 7, 8]


@pytest.mark.parametrize(
    "stage", ["map(holds_the_gil)", "filter(bool).batch(2, collate=holds_the_gil)"]
)
def test_a_timeout_and_close_get_past_a_call_that_holds_the_gil(stage, tmp_path):
    code = f"""
        import itertools
        def holds_the_gil(_):
            sum(itertools.count())
        with hr.range(9).{stage}.prefetch(workers=1, timeout=1) as loader:
            try:
                list(loader)
            except TimeoutError as error:
                print(error)
    """
    assert 'script.py", line 7, in holds_the_gil' in run_script(tmp_path, code)


def slow(x):
    time.sleep(DELAY)
    return x


@pytest.mark.parametrize(
    "build", [lambda d: d.map(slow).cache().map(abs), lambda d: d.filter(slow, indexed=True)]
)
def test_a_delay_in_a_hidden_pass_is_named(build, executor):
    loader = run(build(hr.range(COUNT)), **executor)
    [planted] = [stage for stage in loader.stats().stages if "(slow)" in stage.name]
    assert planted.seconds > 0.8 * COUNT * DELAY
    assert loader.stats().wait_seconds > COUNT * DELAY / 4  # Three workers may share the pass.
    stats = stats_if(loader, "(slow)", opening_seconds=1.0, stall_seconds=0.0)
    assert "(slow)" in stats.bottleneck.name


def test_the_verdict_stays_when_the_consumer_has_left_its_loop(clock):
    with hr.generate(lambda: (clock.sleep(1) for _ in itertools.count())).prefetch(
        workers=0
    ) as loader:
        collections.deque(itertools.islice(loader, 30), 0)
        clock.sleep(10**9)
        assert loader.stats().slow_side == "producer"


def test_a_full_buffer_with_nothing_taken_names_its_slowest_stage():
    with hr.range(9).map(slow).prefetch(mode="thread") as loader:
        loader.fill()
        stats = loader.stats()
        assert (stats.slow_side, stats.bottleneck) == ("unknown", None)
        assert "map(slow)" in stats_if(loader, "map", stall_seconds=0.0).verdict


def test_a_replay_that_advances_does_not_time_out(mode):
    with hr.generate(lambda: range(400)).prefetch(workers=0) as loader:
        collections.deque(itertools.islice(loader, 390), 0)
        state = loader.state_dict()
    with hr.generate(lambda: map(slow, range(400))).prefetch(mode=mode, timeout=1) as loader:
        loader.load_state_dict(state)
        assert list(loader) == list(range(390, 400))
        assert loader._driver.executor.report().replay == (390, 390)
