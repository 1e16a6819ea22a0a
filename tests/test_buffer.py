"""The buffer fills by itself, keeps its bounds, and never holds back what is ready."""

import asyncio
import itertools
import time
import weakref

import numpy as np
import pytest
from support import MB, Log, run_script, shown_on_terminal, wait_until

import headrace as hr
from headrace.scheduler.flow.depth import FIRST_REVIEW_SECONDS, MODEST_BYTES, Depth


def counted(log):
    return lambda x: log.add(x) or x


def counting(log):
    return hr.generate(lambda: map(counted(log), itertools.count()))


# With the inputs that `size=4` allows.
BOUNDED = {
    "map": (lambda log: hr.range(10**9).map(counted(log)), 4),
    "map, batch": (lambda log: hr.range(10**9).map(counted(log)).batch(5), 20),
    "concurrent map": (lambda log: hr.range(10**9).map(counted(log), concurrency=9), 4),
    "generator": (counting, 4),
    "generator, batch": (lambda log: counting(log).batch(5), 20),
    "generator, map, batch": (lambda log: counting(log).map(int).batch(5), 20),
    "map, window": (lambda log: hr.range(10**9).map(counted(log)).window(3, shift=1), 6),
    "interleave": (lambda log: hr.range(2).interleave(lambda _: counting(log)), 4),
    "flat_map": (lambda log: hr.range(9).flat_map(lambda _: counting(log)), 4),
}


@pytest.mark.parametrize("case", BOUNDED)
def test_size_bounds_what_is_finished_or_started(case, mode, tmp_path):
    log = Log(tmp_path / "log")
    build, inputs = BOUNDED[case]
    with build(log).prefetch(4, workers=2, mode=mode) as loader:
        assert (loader.stats().worker_pids, log.lines()) == ((), [])
        loader.fill()
        time.sleep(0.2)
        assert (loader.stats().buffered_elements, len(log.lines())) == (4, inputs)
        assert len(list(itertools.islice(loader, 30))) == 30
        wait_until(lambda: loader.stats().buffered_elements >= 3)
        assert loader.stats().buffered_elements <= 4


MEGABYTES = {
    "map": lambda make: hr.range(10**9).map(make),
    "generator": lambda make: hr.generate(lambda: map(make, itertools.count())),
    "generator, map": lambda make: hr.generate(itertools.count).map(make),
    "filter, batch": lambda make: hr.range(10**9).filter(bool).map(make).batch(1),
    "interleave": lambda make: hr.range(3).interleave(lambda _: map(make, itertools.count())),
    "flat_map": lambda make: hr.range(10**9).flat_map(lambda _: map(make, range(30))),
}


@pytest.mark.parametrize("case", MEGABYTES)
def test_the_buffer_fills_to_its_memory_by_itself(case, mode):
    dataset = MEGABYTES[case](lambda _: np.ones(MB, np.uint8))
    with dataset.prefetch(10**15, memory="64MB", workers=2, mode=mode) as loader:
        elements = iter(loader)
        for _ in range(2):
            wait_until(lambda: loader.stats().buffered_bytes >= 54 * MB)
            time.sleep(0.1)
            stats = loader.stats()
            assert stats.buffered_bytes <= 64 * MB + 2 * 5 * MB
            assert stats.buffered_elements == stats.buffered_bytes // MB
            assert len(list(itertools.islice(elements, 100))) == 100


SIDE_BY_SIDE = {
    "interleave": (lambda stream: hr.range(16).interleave(lambda _: stream()), True),
    "interleave, unordered": (lambda stream: hr.range(16).interleave(lambda _: stream()), False),
    "mix": (lambda stream: hr.mix([hr.generate(stream) for _ in range(16)]), True),
}


@pytest.mark.parametrize("case", SIDE_BY_SIDE)
@pytest.mark.long
def test_many_streams_neither_overfill_the_buffer_nor_keep_it_from_filling(case):
    build, ordered = SIDE_BY_SIDE[case]
    dataset = build(lambda: (np.ones(50_000, np.uint8) for _ in itertools.count()))
    with dataset.prefetch(memory="64MB", workers=2, ordered=ordered) as loader:
        elements = iter(loader)
        for _ in range(2):
            loader.fill()
            assert loader.stats().buffered_bytes <= 64 * MB + 2 * 5 * MB
            assert sum(1 for _ in itertools.islice(elements, 3000)) == 3000
        wait_until(lambda: loader.stats().buffered_bytes >= 54 * MB)


def test_calls_in_flight_count_against_memory_once_their_size_is_known(mode):
    dataset = hr.range(10**9).map(lambda _: np.ones(MB, np.uint8), concurrency=64)
    with dataset.prefetch(memory="64MB", workers=2, mode=mode) as loader:
        elements = iter(loader)
        for _ in range(3):
            assert sum(1 for _ in itertools.islice(elements, 300)) == 300
            loader.fill()
            assert loader.stats().buffered_bytes <= 64 * MB + 2 * 9 * MB


def growing(i):
    time.sleep(0.005)
    return np.full(100 if i < 600 else MB, i % 256, np.uint8)


async def growing_async(i):
    await asyncio.sleep(0.005)
    return np.full(100 if i < 600 else MB, i % 256, np.uint8)


@pytest.mark.parametrize(("fn", "batch"), [(growing, None), (growing_async, None), (growing, 4)])
def test_results_that_suddenly_grow_overfill_the_buffer_by_the_calls_in_flight(fn, batch, mode):
    dataset = hr.range(900).map(fn, concurrency=16)
    dataset = dataset.batch(batch) if batch else dataset
    with dataset.prefetch(memory="16MB", workers=2, mode=mode) as loader:
        loader.fill()
        # Each worker finishes the batches of the calls that it had queued, too.
        assert loader.stats().buffered_bytes <= (16 + (64 if batch else 32)) * MB
        last = np.concatenate([np.ravel(element[..., -1]) for element in loader])
    assert last.tolist() == [i % 256 for i in range(900)]


def test_a_call_that_is_put_off_runs_once():
    calls = []
    dataset = hr.range(700).map(lambda i: calls.append(i) or growing(i), concurrency=16)
    with dataset.prefetch(memory="4MB", workers=2, mode="thread") as loader:
        loader.fill()
        assert len(calls) <= 600 + 4 + 2 * 16
        assert sum(1 for _ in loader) == 700
    assert sorted(calls) == list(range(700))


@pytest.mark.parametrize("mapped", [False, True])
def test_unbatch_leaves_few_batches_in_the_workers(mapped):
    alive = weakref.WeakValueDictionary()

    def make(i):
        alive[i] = batch = np.ones((16, MB // 4), np.uint8)
        return batch

    rows = hr.range(10**6).map(make).unbatch()
    rows = rows.map(np.copy) if mapped else rows
    with rows.prefetch(memory="16MB", workers=2, mode="thread") as loader:
        elements = iter(loader)
        for _ in range(12):
            loader.fill()
            assert len(alive) <= (5 if mapped else 0)
            assert sum(1 for _ in itertools.islice(elements, 80)) == 80


def test_few_calls_start_before_the_size_of_a_result_is_known(mode):
    dataset = hr.range(10**9).map(lambda _: np.ones(MB // 10, np.uint8), concurrency=8).batch(32)
    with dataset.prefetch(memory="2MB", workers=2, mode=mode) as loader:
        loader.fill()
        assert 0 < loader.stats().buffered_elements <= 3


def test_an_element_larger_than_memory_still_comes(executor):
    dataset = hr.range(6).map(lambda i: np.full(MB, i, np.uint8)).filter(len).batch(2)
    with dataset.prefetch(memory=10, **executor) as loader:
        loader.fill()
        assert [batch[:, 0].tolist() for batch in loader] == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize("growth", ["gradual", "sudden"])
@pytest.mark.parametrize(
    "source", ["hr.range(10**5).map(make)", "hr.generate(lambda: map(make, range(10**5)))"]
)
def test_the_bound_holds_as_elements_grow(growth, source, tmp_path):
    code = f"""
        import psutil
        def footprint():
            me = psutil.Process()
            return sum(p.memory_full_info().pss for p in [me, *me.children(True)])
        def make(i):
            gradual = int(1000 * 1.05 ** max(0, min(i - 2800, 300)))
            size = gradual if {growth == "gradual"} else 1000 if i < 3000 else 10**9
            return np.full(min(size, 20_000_000), i % 256, np.uint8)
        with {source}.prefetch(memory="256MB", workers=2) as loader:
            before, most_bytes, most_pss = footprint(), 0, 0
            for i, element in zip(range(3100), loader):
                assert element[0] == element[-1] == i % 256
                if i % 500 == 0 or (i > 2900 and i % 20 == 0):
                    loader.fill()
                    most_bytes = max(most_bytes, loader.stats().buffered_bytes)
                    most_pss = max(most_pss, footprint() - before)
        print(most_bytes, most_pss)
    """
    buffered, pss = map(int, run_script(tmp_path, code).split())
    block = 20 * MB + 16 * MB
    assert 200 * MB < buffered <= 256 * MB + 2 * block
    # Beside the buffer: the interpreters, and the element that each process has in hand.
    assert pss <= 256 * MB + 2 * block + 40 * MB + 3 * 20 * MB


@pytest.mark.parametrize("ordered", [True, False])
def test_others_go_on_past_a_slow_element(ordered, mode, tmp_path):
    gate = tmp_path / "gate"

    def work(i):
        if i == 0:
            wait_until(gate.exists)
        return i

    with hr.range(1000).map(work).prefetch(100, workers=3, mode=mode, ordered=ordered) as loader:
        elements = iter(loader)
        wait_until(lambda: loader.stats().buffered_elements == 99)
        early = [] if ordered else list(itertools.islice(elements, 999))
        gate.touch()
        assert sorted(early) + list(elements) == (
            list(range(1000)) if ordered else [*range(1, 1000), 0]
        )


DOWNSTREAM = {
    "nothing": lambda data: data,
    "map": lambda data: data.map(int),
    "batched map": lambda data: data.map(lambda x: x + 0, batched=True),
    "batch": lambda data: data.batch(5).unbatch(),
    "filter, window": lambda data: data.filter(lambda _: True).window(5).unbatch(),
    "transform": lambda data: data.map(int).transform(lambda rows: (x for x in rows)).map(int),
    "inside flat_map": lambda data: hr.range(1).flat_map(lambda _: iter(data)).map(int),
}


@pytest.mark.parametrize("case", DOWNSTREAM)
@pytest.mark.parametrize(("workers", "size"), [(0, None), (1, None), (1, 3), (2, None)])
def test_a_generator_that_waits_for_the_consumer(case, workers, size, mode):
    rounds = hr.Shared(0)

    def on_policy():
        for round_number in range(2):
            wait_until(lambda: rounds.get() == round_number)  # noqa: B023
            yield from range(300)

    dataset = DOWNSTREAM[case](hr.generate(on_policy))
    with dataset.prefetch(size, workers=workers, mode=mode) as loader:
        elements = iter(loader)
        assert list(itertools.islice(elements, 300)) == list(range(300))
        rounds.set(1)
        assert list(elements) == list(range(300))


def test_the_depth_starts_shallow_and_grows_after_stalls(mode):
    def slow(i):
        time.sleep(0.025)
        return i

    with hr.range(10**6).map(slow).prefetch(workers=1, mode=mode) as loader:
        loader.fill()
        first = loader.stats().buffered_elements
        assert 1 <= first <= 8
        list(itertools.islice(loader, first + 3))
        loader.fill()
        stats = loader.stats()
        assert stats.buffered_elements > first
        assert stats.wait_seconds > 0
        assert "grows after stalls" in str(stats)


@pytest.mark.parametrize(("final", "earlier", "growth"), [(9, 9, 8), (MB, 0, 2), (9, MB, 2)])
def test_only_a_slight_buffer_deepens_fast(final, earlier, growth):
    depth = Depth(adaptive=True, clock=time.monotonic)
    depth.reached(final, earlier, final)
    depth.stalled(0)
    depth.stalled(0)
    assert (depth.blocks(4), depth.nbytes) == (4 * growth, final * growth)


class Training:
    """A `Depth` under a simulated consumer, whose workers make 1 GB a second."""

    def __init__(self):
        self.now = self.taken = 0
        self.depth = Depth(adaptive=True, clock=lambda: self.now)

    @property
    def full(self):
        return max(10 * MB, self.depth.nbytes)

    def burst(self, nbytes, pause=1.0):
        """Takes `nbytes` at once from a full buffer, and gives the seconds that it had to wait."""
        self.now += pause
        self.depth.reached(full := self.full, 0, full)
        self.taken += min(nbytes, full)
        self.depth.took(self.taken, max(0, full - nbytes))
        missing = range(0, int(nbytes - full), 10 * MB)
        for _ in missing:
            self.depth.stalled(self.taken)
            self.now, self.taken = self.now + 0.01, self.taken + 10 * MB
            self.depth.delivered()
        self.now += full / 1e9
        self.depth.reached(full, 0, full)
        return 0.01 * len(missing)


def test_the_depth_grows_until_a_burst_needs_no_wait_and_no_further():
    training = Training()
    waits = [training.burst(1000 * MB) for _ in range(20)]
    assert waits == sorted(waits, reverse=True)
    assert (waits[-1], training.full < 1500 * MB) == (0, True)


def test_the_depth_does_not_grow_for_a_consumer_that_drains_any_buffer():
    training = Training()
    for _ in range(40):
        training.burst(3 * training.full + 60 * MB)
        assert training.full <= 1.5 * MODEST_BYTES


def test_the_depth_does_not_grow_large_to_save_next_to_nothing():
    training = Training()
    for _ in range(40):
        training.burst(1000 * MB, pause=600)
    assert training.full == MODEST_BYTES


def test_the_depth_shrinks_once_it_is_not_needed():
    training = Training()
    for _ in range(20):
        training.burst(1000 * MB)
    assert training.full >= 1000 * MB
    assert not sum(training.burst(MB, pause=FIRST_REVIEW_SECONDS / 4) for _ in range(40))
    assert training.full == pytest.approx(MODEST_BYTES)


def test_a_late_element_deepens_a_large_buffer_once():
    training = Training()
    depth = training.depth
    depth.stalled(0)
    for _ in range(40):
        training.now += 0.05
        depth.reached(max(10 * MB, depth.nbytes), 0, 0)
        depth.still_stalled()
    assert depth.nbytes == 1.5 * MODEST_BYTES


def test_the_first_stalls_of_an_epoch_do_not_deepen_the_buffer():
    depth = Depth(adaptive=True, clock=time.monotonic)
    depth.reached(MB, 0, MB)
    depth.restart()
    depth.stalled(0)
    assert depth.blocks(4) == 4


def test_a_depth_that_was_learnt_on_small_parcels_is_not_kept_for_large_ones(mode):
    def make(i):
        time.sleep(0.025)
        return np.ones(100 if i < 60 else MB, np.uint8)

    with hr.range(10**6).map(make).prefetch(workers=1, mode=mode) as loader:
        elements, taken = iter(loader), 0
        for _ in range(2):
            loader.fill()
            count = loader.stats().buffered_elements + 2
            taken += len(list(itertools.islice(elements, count)))
        loader.fill()
        learnt = loader.stats().buffered_elements
        while taken < 56:  # with no stall
            taken += len(list(itertools.islice(elements, min(4, 56 - taken))))
            loader.fill()
        assert learnt >= 12
        assert loader.stats().buffered_bytes < learnt * MB * 0.7


def test_a_billion_shuffled_elements_take_no_memory(tmp_path):
    code = """
        import resource
        list(hr.range(9).shuffle())
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        data = hr.range(10**9).shuffle()
        first = next(iter(data))
        assert first == data[0] == next(iter(data.prefetch())) and len(data) == 10**9
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    """
    assert int(run_script(tmp_path, code)) * 1024 < 10 * MB


@pytest.mark.long
def test_fill_shows_progress_on_a_terminal_only(tmp_path):
    code = (
        "import time, headrace as hr\n"
        "hr.range(60).map(lambda x: time.sleep(0.02)).prefetch(99, workers=1).fill()"
    )
    assert run_script(tmp_path, code) == ""
    shown = shown_on_terminal(code)
    assert "Filling the buffer" in shown
    assert "elements" in shown


@pytest.mark.parametrize("case", ["filter", "transform"])
def test_size_keeps_bounding_where_the_need_cannot_be_known(case, mode, tmp_path):
    log = Log(tmp_path / "log")
    rows = counting(log).map(int)
    rows = rows.filter(lambda i: i % 2) if case == "filter" else rows.transform(lambda it: it)
    with rows.batch(4).prefetch(2, workers=2, mode=mode) as loader:
        *_, last = itertools.islice(loader, 300)
        loader.fill()
        assert len(log.lines()) - last[-1] < 100
