"""A loader names what is slow, and its advice helps."""

import asyncio
import collections
import itertools
import json
import re
import time

import numpy as np
import pytest
from support import outgrowing_noise, run_script

import headrace as hr

COUNT = 60
DELAY = 0.008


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
    with dataset.prefetch(**options) as loader:
        for _ in itertools.islice(loader, most):
            if step_seconds:
                time.sleep(step_seconds)
        return loader.stats()


@pytest.mark.parametrize("slow", [*NAMES, "collate"])
@outgrowing_noise
def test_a_planted_delay_is_named(slow, executor, scale=1):
    stats = run(pipeline(slow, scale * DELAY), **executor)
    assert stats.bottleneck
    assert f"({slow})" in stats.bottleneck.name
    assert stats.bottleneck in stats.stages
    assert stats.bottleneck.seconds > 0.9 * COUNT * scale * DELAY
    assert (stats.slow_side, stats.bottleneck.name in stats.verdict) == ("producer", True)
    assert {stage.elements_out for stage in stats.stages} == {COUNT}


@pytest.mark.parametrize("kind", ["plain", "async"])
@outgrowing_noise
def test_a_slow_generator_is_named(kind, executor, scale=1):
    def plain():
        yield from (time.sleep(scale * DELAY) for _ in range(COUNT))

    async def waiting():
        for _ in range(COUNT):
            yield await asyncio.sleep(scale * DELAY)

    stats = run(hr.generate(plain if kind == "plain" else waiting).batch(2).map(str), **executor)
    assert stats.bottleneck is stats.stages[0]
    assert executor["workers"] == 0 or "interleave" in stats.advice[0]


@outgrowing_noise
def test_a_slow_consumer_is_named(executor, scale=1):
    stats = run(hr.range(30).map(lambda _: time.sleep(0.001)), scale * 0.03, **executor)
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


@outgrowing_noise
def test_a_bursty_producer_is_told_the_buffer_that_covers_its_gaps(mode, scale=1):
    step = scale * 0.004

    def bursts():
        for i in itertools.count(1):
            time.sleep(scale * 0.25 * (i % 150 == 0))
            yield np.zeros(1000)

    stats = run(hr.generate(bursts), step, 460, size=4, mode=mode)
    assert stats.slow_side == "bursts"
    assert stats.bottleneck.name == "generate(bursts)"
    elements = int(re.search(r"about (\d+) elements", stats.advice[0])[1])
    assert 30 < elements < 300
    with hr.generate(bursts).prefetch(elements, mode=mode) as loader:
        loader.fill()
        collections.deque((time.sleep(step) for _ in itertools.islice(loader, 460)), 0)
        assert loader.stats().slow_side == "consumer"


def epochs_of(loader, step, epoch_of=iter, between=0.0):
    """Runs four epochs, and gives the share of its time in them that the loop waited."""
    waited = stepped = 0.0
    for _ in range(4):
        elements = epoch_of(loader)
        time.sleep(between)
        asked = time.perf_counter()
        for _ in elements:
            got = time.perf_counter()
            time.sleep(step)
            waited, asked = waited + got - asked, time.perf_counter()
            stepped += asked - got
    return waited / (waited + stepped)


@outgrowing_noise
def test_the_wait_at_each_epochs_start_is_counted_and_its_advice_ends_it(mode, scale=1):
    step, dataset = scale * 0.04, hr.range(3).map(lambda _: time.sleep(scale * 0.04))
    with dataset.prefetch(workers=3, mode=mode) as loader:
        loader.fill()
        share, stats = epochs_of(loader, step), loader.stats()
    assert share > 0.15
    assert stats.wait_share == pytest.approx(share, abs=0.03)
    assert (stats.slow_side, stats.bottleneck.name) == ("epochs", "map(<lambda>)")

    assert "repeat()" in stats.advice[0]
    with dataset.repeat().prefetch(workers=3, mode=mode) as loader:
        loader.fill()
        elements = iter(loader)
        epochs_of(loader, step, lambda _: itertools.islice(elements, 3))
        assert loader.stats().slow_side == "consumer"

    assert "iter(loader) before that work" in stats.advice[1]
    with dataset.prefetch(workers=3, mode=mode) as loader:
        loader.fill()
        epochs_of(loader, step, between=2 * step)
        assert loader.stats().slow_side == "consumer"


@outgrowing_noise
def test_short_epochs_of_a_slow_producer_blame_the_producer(scale=1):
    with hr.range(3).map(slowed(scale)).prefetch(workers=1, mode="thread") as loader:
        epochs_of(loader, 0)
        assert loader.stats().slow_side == "producer"


@outgrowing_noise
def test_the_wait_share_counts_the_first_element_but_not_the_workers_start(scale=1):
    class SlowToLoad:
        def __reduce__(self):
            return time.sleep, (scale * 0.5,)

    baggage, delay = SlowToLoad(), scale * 0.1
    stats = run(hr.range(1).map(lambda _: time.sleep(delay) or baggage), 3 * delay, workers=1)
    assert stats.wait_seconds > scale * 0.5
    assert stats.wait_share == pytest.approx(0.25, abs=0.05)
    assert stats.slow_side == "consumer"


def spin(x, seconds=0.002):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass
    return x


# Each is given a function that waits, and one that computes.
ADVICE = {
    "concurrency=": lambda wait, _: hr.range(99).map(wait),
    "Raise the concurrency": lambda wait, _: hr.range(99).map(wait, concurrency=2),
    "batched=True": lambda *_: hr.range(200_000).map(lambda i: str(i) * 2 + "x").batch(999),
    r"cache\(\) after filter": lambda _, work: (
        hr.range(99).map(work).filter(bool).shuffle(buffer=2)
    ),
    "Move the shuffle": lambda _, work: hr.range(99).shuffle().map(work),
    "drops 90%": lambda _, work: hr.range(100).map(work).filter(lambda i: i % 10 == 0),
    "depends on order": lambda _, work: hr.range(99).transform(lambda rows: map(work, rows)),
}


@pytest.mark.parametrize("words", ADVICE)
@outgrowing_noise
def test_the_advice_fits_the_stage(words, scale=1):
    dataset = ADVICE[words](lambda _: time.sleep(scale * DELAY), lambda x: spin(x, scale * 0.002))
    advice = " ".join(run(dataset, workers=1).advice)
    assert re.search(words, advice)
    for other in {"concurrency=", "batched=True", "drops 90%"} - {words}:
        assert other not in advice or (other == "concurrency=" and "waits" in advice)


def test_no_cache_is_advised_for_what_changes_each_epoch():
    assert "cache" not in str(run(hr.range(99).random_map(lambda x, _: spin(x)), workers=1))


def test_the_chosen_workers_and_depth_show(mode):
    stats = run(hr.range(50).map(spin), mode=mode)
    assert stats.workers >= 1
    assert f"chosen depth of about {stats.depth:,}" in str(stats)
    assert run(hr.range(50), size=5, mode=mode).depth is None


def test_as_dict_is_flat():
    flat = run(hr.range(9).map(int).map(int), workers=0).as_dict()
    assert json.loads(json.dumps(flat)) == flat
    assert flat["stages/1_map(int)/elements_out"] == flat["stages/2_map(int)/elements_in"] == 9
    words = {name for name, value in flat.items() if not isinstance(value, int | float)}
    assert words == {"bottleneck", "slow_side", "verdict"}


@outgrowing_noise
def test_markup_and_escapes_in_a_name_stay_text(scale=1):
    def slow(_):
        time.sleep(scale * 0.002)

    slow.__name__ = "<img src=x>\x1b[2J\n\u202e"
    dataset = hr.range(20).map(slow)
    stats = run(dataset, workers=0)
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


def test_a_timeout_shows_where_each_worker_is_and_loses_nothing(mode, tmp_path):
    def wait_for_the_gate(i):
        while i == 3 and not (tmp_path / "gate").exists():
            time.sleep(0.01)
        return i

    with hr.range(9).map(wait_for_the_gate).prefetch(workers=2, mode=mode, timeout=30) as loader:
        elements = iter(loader)
        assert [next(elements) for _ in range(3)] == [0, 1, 2]
        loader._driver.turns.receiver._timeout = 0.3
        for wait in (lambda: next(elements), lambda: next(elements), loader.fill):
            with pytest.raises(TimeoutError, match=r"timeout of 0\.3 s") as caught:
                wait()
            assert str(caught.value).count("in wait_for_the_gate") == 1
            assert len(re.findall(r"^Worker \d+", str(caught.value), re.M)) == 2
        (tmp_path / "gate").touch()
        loader._driver.turns.receiver._timeout = 30
        assert list(elements) == [3, 4, 5, 6, 7, 8]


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


def slowed(scale=1):
    def slow(x):
        time.sleep(scale * 0.005)
        return x

    return slow


@pytest.mark.parametrize(
    "build", [lambda d, fn: d.map(fn).cache().map(abs), lambda d, fn: d.filter(fn, indexed=True)]
)
@outgrowing_noise
def test_a_delay_in_a_hidden_pass_is_named(build, executor, scale=1):
    stats = run(build(hr.range(100), slowed(scale)), **executor)
    assert stats.bottleneck
    assert "(slow)" in stats.bottleneck.name
    assert stats.wait_seconds > scale * 0.15


@outgrowing_noise
def test_the_verdict_stays_when_the_consumer_has_left_its_loop(scale=1):
    with hr.range(999).map(slowed(scale)).prefetch(workers=1, mode="thread") as loader:
        collections.deque(itertools.islice(loader, 30), 0)
        time.sleep(scale * 0.5)
        assert loader.stats().slow_side == "producer"


@outgrowing_noise
def test_a_full_buffer_with_nothing_taken_names_its_slowest_stage(scale=1):
    with hr.range(9).map(slowed(scale)).prefetch(mode="thread") as loader:
        loader.fill()
        stats = loader.stats()
    assert (stats.slow_side, stats.bottleneck) == ("unknown", None)
    assert "map(slow)" in stats.verdict


def test_a_replay_that_advances_does_not_time_out(mode):
    with hr.generate(lambda: range(400)).prefetch(workers=0) as loader:
        collections.deque(itertools.islice(loader, 390), 0)
        state = loader.state_dict()
    with hr.generate(lambda: map(slowed(), range(400))).prefetch(mode=mode, timeout=1) as loader:
        loader.load_state_dict(state)
        assert list(loader) == list(range(390, 400))
        assert loader._driver.executor.report().replay == (390, 390)
