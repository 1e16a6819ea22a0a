"""`hr.actors`, and the `Shared` policy that paces them."""

import itertools
import os
import random
import signal
import threading
import time

import numpy as np
import pytest
from support import Log, full_text, load, run_script, wait_until

import headrace as hr
from headrace.api.loading import rounds

COUNT = 4


def reporting(policy):
    def actor(index, rng):
        first = rng.random()
        for step in itertools.count():
            yield {
                "index": index,
                "step": step,
                "seen": policy.get(),
                "first": first,
                "pid": os.getpid(),
            }

    return actor


def paced(lag=0, count=COUNT):
    policy = hr.Shared(0)
    return policy, hr.actors(reporting(policy), count, policy=policy, lag=lag)


def train(loader, policy, updates, sets=1):
    batches = []
    for batch in itertools.islice(loader, updates):
        batches.append(batch | {"lag": policy.version - batch["seen"]})
        for _ in range(sets):
            policy.set(policy.version + 1)
    return batches


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(rounds, "_SURE_SECONDS", 0.2)


@pytest.mark.parametrize(
    "options", [{"workers": 0}, {"workers": 1}, {"workers": 3}, {"mode": "thread"}]
)
@pytest.mark.parametrize("lag", [0, 2])
def test_each_version_gets_one_element_of_each_actor_in_order(options, lag):
    policy, actors = paced(lag)
    with actors.map(dict).batch(COUNT).map(dict).prefetch(**options) as loader:
        for step, batch in enumerate(train(loader, policy, 12)):
            assert batch["index"].tolist() == list(range(COUNT)) and set(batch["step"]) == {step}
            assert 0 <= batch["lag"].min() <= batch["lag"].max() <= lag
        assert loader.stats().lag == batch["lag"][-1]


def test_actors_run_ahead_by_their_lag_and_no_more(tmp_path):
    log, policy = Log(tmp_path / "log"), hr.Shared(0)

    def actor(index, rng):
        while True:
            yield log.add(index)

    with hr.actors(actor, 3, policy=policy, lag=1).prefetch(100) as loader:
        loader.fill()
        assert len(log.lines()) == 6
        assert len(list(itertools.islice(loader, 3))) == 3
        policy.set(1)
        loader.fill()
        assert sorted(log.lines()) == sorted("012" * 3)


def test_several_sets_for_one_batch_leave_no_stale_data(executor):
    policy, actors = paced()
    with actors.batch(COUNT).prefetch(**executor) as loader:
        batches = iter(loader)
        assert not any(batch["lag"].any() for batch in train(batches, policy, 5, sets=3))
        assert [set(next(batches)["seen"]) for _ in range(3)] == [{15}] * 3


def test_on_policy_data_is_the_same_on_any_workers():
    def run(seed=0, **options):
        policy = hr.Shared(0.0)

        def actor(index, rng):
            np.random.seed(index) if index == 2 else None
            while True:
                yield policy.get() + rng.random(), random.random(), np.random.random()

        actors, draws = hr.actors(actor, COUNT, policy=policy, lag=0, seed=seed), []
        with actors.batch(COUNT).take(3).prefetch(**options) as loader:
            for batch in loader:
                draws.append(np.array(batch))
                policy.set(batch[0].mean())
        return np.array(draws)

    before = random.getstate()
    inline = run(workers=0)
    assert random.getstate() == before and len(set(inline.ravel())) == inline.size
    assert inline[:, 2, 2].tolist() == np.random.RandomState(2).random(3).tolist()
    assert all(np.array_equal(run(workers=workers), inline) for workers in (1, 3))
    assert not np.array_equal(run(seed=1, workers=0), inline)


@pytest.mark.parametrize("slip", [lambda a: a.batch(COUNT + 1), lambda a: a.map(dict).batch(COUNT)])
def test_waiting_for_a_set_that_cannot_come_is_an_error(executor, impatient, slip):
    with pytest.raises(hr.PipelineError, match=r"lag=0.*4 actors wait.*batch\(4\).*lag=None"):
        load(slip(paced()[1]), **executor)


def test_a_slow_stage_is_not_taken_for_that(impatient):
    def slowly(batches):
        for batch in batches:
            time.sleep(0.7)
            yield batch

    policy, actors = paced()
    with actors.batch(COUNT).map(dict).transform(slowly).prefetch() as loader:
        assert len(train(loader, policy, 2)) == 2


def test_another_thread_may_set_the_policy(executor, impatient):
    policy, actors = paced()
    with actors.batch(COUNT).take(2).prefetch(**executor) as loader:
        batches = iter(loader)
        next(batches)
        threading.Timer(0.6, policy.set, [1]).start()
        assert set(next(batches)["seen"]) == {1}


def firsts(batches):
    return {first for batch in batches for first in batch["first"].tolist()}


@pytest.mark.parametrize("lag", [0, None])
def test_every_start_has_an_rng_of_its_own(executor, lag, monkeypatch):
    policy, actors = paced(lag)
    with actors.batch(COUNT).prefetch(**executor) as loader:
        starts = [train(loader, policy, 3), train(loader, policy, 3)]
        state = loader.state_dict()
    for _ in range(2):
        with actors.batch(COUNT).prefetch(**executor) as loader:
            loader.load_state_dict(state)
            starts.append(train(loader, policy, 3))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    policy, actors = paced(lag)
    starts.append(train(actors.batch(COUNT), policy, 3))
    assert all(start[0]["step"].min() == 0 for start in starts)
    assert sum(len(firsts(start)) for start in starts) == len(firsts(itertools.chain(*starts)))


def test_a_restore_goes_on_within_its_round(executor):
    policy, actors = paced()
    with actors.take(7).prefetch(**executor) as loader:
        assert [each["index"] for each in itertools.islice(loader, 3)] == [0, 1, 2]
        state = loader.state_dict()
    with actors.take(7).prefetch(**executor) as loader:
        loader.load_state_dict(state)
        elements = iter(loader)
        assert next(elements)["index"] == 3
        policy.set(1)
        assert [(each["index"], each["seen"]) for each in elements] == [(0, 1), (1, 1), (2, 1)]


AFTER = {
    "nothing": lambda actors: actors,
    "flat_map": lambda actors: actors.flat_map(lambda step: [step] * 3),
    "unbatch": lambda actors: actors.batch(3).unbatch(),
    "shuffle": lambda actors: hr.mix([actors, actors]).shuffle(buffer=9),
    "window": lambda actors: actors.window(3, 1).map(lambda w: {key: w[key][-1] for key in w}),
    "transform": lambda actors: actors.transform(lambda steps: (step for step in steps)),
}


@pytest.mark.parametrize("after", AFTER)
def test_nothing_is_replayed_for_later_stages(after):
    steps = AFTER[after](paced(None)[1]).take(505)
    with steps.prefetch(workers=0) as loader:
        before = list(itertools.islice(loader, 500))
        state = loader.state_dict()
    with steps.prefetch(mode="thread", workers=1) as loader:
        loader.load_state_dict(state)
        rest = list(loader)
    assert len(rest) == 5 and min(each["step"] for each in rest) < 15
    assert not {each["first"] for each in before} & {each["first"] for each in rest}


@pytest.mark.parametrize("lag", [0, 1, None])
def test_learning_goes_on_after_a_killed_worker(lag):
    policy, actors = paced(lag)
    with actors.batch(COUNT).prefetch(4, workers=2) as loader:
        batches = iter(loader)
        before = train(batches, policy, 3)
        os.kill(before[-1]["pid"][-1], signal.SIGKILL)
        with pytest.warns(RuntimeWarning, match="new workers") as caught:
            while not caught:
                train(batches, policy, 1)
        after = train(batches, policy, 5)
    assert not firsts(before) & firsts(after)
    assert lag is None or all(b["lag"].max() <= lag and b["index"][0] == 0 for b in after)


def test_free_actors_keep_to_the_buffers_size(mode, tmp_path):
    log = Log(tmp_path / "log")
    actors = hr.actors(lambda index, _: map(log.add, itertools.repeat(index)), 2)
    with actors.prefetch(6, mode=mode) as loader:
        loader.fill()
        assert 0 < len(log.lines()) <= 6


def test_no_free_actor_waits_for_a_slow_one():
    def actor(index, rng):
        while True:
            time.sleep(60 if index < 3 else 0.001)
            yield index

    counts = np.bincount(load(hr.actors(actor, 5).take(600), timeout=30))
    assert counts[:3].tolist() == [0, 0, 0] and counts[3:].all()


@pytest.mark.parametrize("lag", [3, None])
def test_actors_that_end_or_fail_leave_the_others(executor, lag):
    def actor(index, rng):
        yield from [index] * index
        if index == 1:
            raise KeyError("lost")

    actors = hr.actors(actor, COUNT, policy=hr.Shared(0), lag=lag)
    assert sorted(load(actors.skip_errors(1), **executor)) == [1, 2, 2, 3, 3, 3]
    with pytest.raises(KeyError) as caught:
        load(actors, **executor)
    assert "Raised in actor 1." in full_text(caught.value)


def test_a_reused_buffer_and_an_async_actor():
    async def actor(index, rng):
        buffer = np.zeros(2)
        for buffer[:] in range(3):
            yield buffer

    assert sorted(each[0] for each in load(hr.actors(actor, 2))) == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_vector_environments_work_in_an_actor_and_their_infos_batch(mode):
    import gymnasium as gym

    def actor(index, rng):
        envs = gym.wrappers.vector.RecordEpisodeStatistics(gym.make_vec("CartPole-v1", 2, mode))
        envs.reset(seed=int(rng.integers(2**31)))
        try:
            while True:
                obs, _, ended, _, info = envs.step(rng.integers(2, size=2))
                yield {"obs": obs, "ended": ended, "info": info}
        finally:
            envs.close()

    [batch] = load(hr.actors(actor, 2).batch(200).take(1))
    info = batch["info"]
    assert batch["obs"].shape == (200, 2, 4) and batch["ended"].any()
    assert np.array_equal(info["_episode"], batch["ended"])
    assert np.array_equal(info["episode"]["r"] > 0, batch["ended"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lag": 0}, "no policy"),
        ({"policy": np.zeros(2)}, r"hr.Shared\(weights\)"),
        ({"policy": hr.Shared(0), "lag": -1}, "0 or more"),
        ({"count": 0}, "1 or more"),
        ({"count": 10**6}, "at most 4096"),
    ],
)
def test_a_slip_in_the_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        hr.actors(reporting(None), **{"count": 2} | options)


def test_weights_are_never_seen_half_updated():
    policy = hr.Shared({"a": np.zeros(200_000), "b": np.zeros((3, 5)).T})

    def actor(index, rng):
        while True:
            weights = policy.get()
            yield len({*np.unique(weights["a"][::999]), *weights["b"].ravel()}), weights["a"][0]

    with hr.actors(actor, 2, policy=policy).prefetch(4) as loader:
        for version, (kinds, _) in zip(range(1, 300), loader, strict=False):
            policy.set(
                {"a": np.full(200_000 + version % 7, version), "b": np.full((3, 5), version).T}
            )
            assert kinds == 1
    assert policy.version == 299 and _ > 0


def test_a_writer_that_is_killed_leaves_the_last_value_whole(tmp_path):
    script = """
        from headrace.support.system.memory_file import MemoryFile
        value = hr.Shared([np.zeros(9), np.zeros(9)])
        reader = value.__reduce__()
        if not os.fork():
            write, calls = MemoryFile.write, iter(range(9))
            MemoryFile.write = lambda *given: os._exit(0) if next(calls) == 3 else write(*given)
            value.set([np.ones(9), np.ones(9)])
        os.wait()
        print(np.sum(reader[0](*reader[1]).get()), value.version)
    """
    assert run_script(tmp_path, script) == "0.0 0\n"


@pytest.mark.parametrize("fills", [False, True])
def test_a_loop_that_sets_first_is_on_policy(executor, fills):
    policy, actors = paced()
    with actors.batch(COUNT).prefetch(**executor) as loader:
        batches, lags = iter(loader), []
        loader.fill() if fills else time.sleep(0.2)
        for version in range(1, 6):
            policy.set(version)
            lags.append(version - next(batches)["seen"].min())
            time.sleep(0.02)
    assert lags[fills:] == [0] * (5 - fills)


@pytest.mark.parametrize("ends", [False, True])
def test_repeated_actors_stay_on_policy(executor, ends):
    policy = hr.Shared(0)

    def actor(index, rng):
        return itertools.islice(reporting(policy)(index, rng), 2 if ends else None)

    batches = hr.actors(actor, 2, policy=policy, lag=0).batch(2)
    with (batches if ends else batches.take(2)).repeat().prefetch(**executor) as loader:
        for version, batch in zip(range(7), loader, strict=False):
            assert batch["seen"].tolist() == [version] * 2 and set(batch["step"]) == {version % 2}
            time.sleep(0.02)
            policy.set(version + 1)


def test_fill_ends_where_the_lag_allows_no_more(mode):
    with paced(2)[1].batch(COUNT).prefetch(10, mode=mode, timeout=30) as loader:
        loader.fill()
        wait_until(lambda: loader.stats().buffered_elements == 3)
        assert "lag allows" in loader.stats().buffer_state


def test_an_actor_may_edit_its_weights_in_place(executor):
    policy = hr.Shared(np.zeros(1))

    def actor(index, rng):
        weights = policy.get()
        weights += 10**index
        yield weights.item()

    assert sorted(load(hr.actors(actor, 3), **executor)) == [1, 10, 100] and policy.get() == 0


def test_the_lag_shows_an_actor_that_reads_its_weights_only_once(executor):
    policy = hr.Shared(0)
    actors = hr.actors(lambda *_: itertools.repeat({"seen": policy.get()}), 1, policy=policy, lag=0)
    with actors.prefetch(**executor) as loader:
        train(loader, policy, 4)
        assert loader.stats().lag == 3


@pytest.mark.parametrize(("batch", "warnings"), [(2, 1), (4, 0)])
def test_a_set_within_a_round_is_reported_if_it_makes_data_stale(batch, warnings, caplog):
    policy = hr.Shared(0)
    actors = hr.actors(lambda *_: iter(policy.get, None), 4, policy=policy, lag=0)
    with actors.batch(batch).take(8).prefetch(workers=2) as loader:
        for _ in loader:
            policy.set(policy.get() + 1)
            policy.set(policy.get() + 1)
    assert caplog.text.count("as with batch(4)") == warnings
