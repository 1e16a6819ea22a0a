"""`Replay` among threads and processes, some of which die."""

import itertools
import os
import signal
import threading
import time

import numpy as np
import pytest
from support import load, run_script, wait_until

import headrace as hr
from headrace.episodes.replay import source

WIDTH, LENGTH = 2000, 7
OFFSETS = {"n": [-2, 0, 2], "frame": [-2, 0, 2]}


def chunk(start, count=3):
    """A stream's steps count up, in episodes of `LENGTH`, and a frame is full of its number."""
    n = np.arange(start, start + count)
    flags = {"is_first": n % LENGTH == 0, "is_last": n % LENGTH == LENGTH - 1}
    return {"n": n, "frame": n[:, None].repeat(WIDTH, 1), **flags}


def check_whole(values, valid):
    assert (values["frame"] == values["n"][..., None]).all()
    own = values["n"][:, 1:2]
    wanted, first = own + OFFSETS["n"], own // LENGTH * LENGTH
    assert (values["n"] == wanted.clip(first, first + LENGTH - 1)).all()
    assert (valid["n"] == (values["n"] == wanted)).all()


def counting(length=1000, **options):
    replay = hr.Replay(length, **options)
    replay.add({"n": np.arange(length)})
    return replay


def take(loader, count):
    return [values["n"].tolist() for values, _ in itertools.islice(loader, count)]


@pytest.mark.parametrize("priority", [None, 0.6])
def test_workers_sample_while_the_trainer_adds(mode, priority):
    replay, done = hr.Replay(40, priority=priority), threading.Event()

    def add():
        for start in itertools.count(0, 3):
            for stream in range(2):
                replay.add(chunk(start + 7_000_000 * stream), stream=stream)
            if done.is_set():
                return

    with replay.steps(OFFSETS, minimum=30).batch(16).prefetch(mode=mode, workers=2) as loader:
        batches = iter(loader)  # The ring has no columns yet.
        adder = threading.Thread(target=add)
        adder.start()
        try:
            newest = set()
            for values, valid in itertools.islice(batches, 100):
                check_whole(values, valid)
                newest.add(values["n"].max())
        finally:
            done.set()
            adder.join()
    assert len(newest) > 10


def test_workers_add_to_a_ring_that_has_no_columns_yet():
    replay = hr.Replay(1000)

    def play(stream):
        for start in range(0, 3 * LENGTH, 3):
            replay.add(chunk(700 * stream + start), stream=stream)

    load(hr.range(8).map(play), workers=2)
    check_whole(*replay.sample(100, OFFSETS))
    starts = sorted(episode["n"][0] for episode in replay.episodes())
    assert starts == [700 * stream + LENGTH * k for stream in range(8) for k in range(3)]


def test_killed_processes_leave_no_lock_and_nothing_torn(tmp_path):
    code = f"""
        replay, rng = hr.Replay(64, priority=1), np.random.default_rng(0)
        offsets = {{"n": [0, 1], "frame": [0, 1]}}

        def work(stream):
            n, frames, last = np.arange(8), np.zeros((8, 5000), int), np.zeros(8, bool)
            for round in range(10**9):
                frames[:] = n[:, None]
                flags = {{"is_first": n % 32 == 0, "is_last": n % 32 == 31}}
                replay.add({{"n": n, "frame": frames, **flags}}, stream=stream)
                if round % 4 == 3:
                    replay.update(replay.sample(2, offsets)[0]["id"], 1.0)
                if not round:
                    os.write(started[1], b"!")
                n += 8

        started, undone = os.pipe(), 0
        for _ in range(40):
            children = [os.fork() or work(stream) for stream in range(2)]
            os.read(started[0], 1), os.read(started[0], 1)
            time.sleep(rng.random() / 300)
            for child in children:
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
            undone += len(replay) < 64
            values, valid = replay.sample(64, offsets)
            assert (values["frame"] == values["n"][..., None]).all()
            assert (np.diff(values["n"])[:, 0] == valid["n"][:, 1]).all()
            assert len(replay) - 2 <= round(1 / values["probability"][0]) <= len(replay)
            replay.save({str(tmp_path / "saved")!r})
            hr.Replay.load({str(tmp_path / "saved")!r})  # which checks all links
        print(undone)
    """
    assert int(run_script(tmp_path, code)) > 0


def test_it_is_saved_and_copied_whole_while_a_thread_adds(tmp_path):
    replay, done = hr.Replay(50), threading.Event()

    def add():
        for start in itertools.takewhile(lambda _: not done.is_set(), itertools.count(0, 10)):
            replay.add(chunk(start, 10))

    adder = threading.Thread(target=add)
    adder.start()
    try:
        wait_until(lambda: len(replay) == 50)
        for _ in range(10):
            replay.save(tmp_path)
            check_whole(*hr.Replay.load(tmp_path).sample(50, OFFSETS))
            for episode in replay.episodes():
                assert (episode["n"][0] + np.arange(LENGTH) == episode["frame"].T).all()
    finally:
        done.set()
        adder.join()


def test_no_draws_come_again_after_a_restore(executor):
    with counting().steps({"n": 0}).batch(8).prefetch(**executor) as loader:
        seen = take(loader, 20)
        state = loader.state_dict()
        for _ in range(2):
            loader.load_state_dict(state)
            seen += take(loader, 20)
    with counting().steps({"n": 0}).batch(8).prefetch(**executor) as loader:
        loader.load_state_dict(state)
        later = take(loader, 5)
    assert len(set(map(tuple, seen))) == 60
    assert not set(map(tuple, later)) & set(map(tuple, seen[:20]))


def test_a_dead_worker_is_replaced_and_later_steps_are_seen():
    replay = counting()
    with replay.steps({"n": 0}).batch(8).prefetch(workers=2) as loader:
        batches = iter(loader)
        seen = take(batches, 10)
        with pytest.warns(Warning, match="SIGKILL"):
            os.kill(loader.stats().worker_pids[0], signal.SIGKILL)
            replay.add({"n": np.arange(1000, 2000)})
            seen += take(batches, 300)
    assert len(set(map(tuple, seen))) == len(seen)
    assert min(seen[-1]) >= 1000


@pytest.mark.parametrize("by_row", [False, True])
def test_demonstrations_get_an_id_that_update_ignores(executor, by_row):
    replay, offsets = counting(100, priority=1), {"n": [0, 1]}
    demos = hr.steps([hr.Episode({"n": np.arange(500, 900)})], offsets).shuffle()
    mixed = hr.mix([replay.steps(offsets), demos.map(tuple) if by_row else demos]).batch(64)
    [(values, valid)] = load(mixed.take(1), **executor)
    is_shown = values["n"][:, 0] >= 500
    assert 28 <= is_shown.sum() <= 36
    assert valid.keys() == {"n"}
    assert (values["id"] == np.where(is_shown, -1, values["n"][:, 0])).all()
    assert (values["probability"] == 0.01).all()
    replay.update(values["id"], np.where(is_shown, 1e9, 1))
    assert (replay.sample(9, offsets)[0]["probability"] == 0.01).all()


def test_ids_that_could_be_mistaken_are_not_mixed():
    first, second = (counting(priority=1).steps({"n": 0}) for _ in range(2))
    with pytest.raises(hr.PipelineError, match="two Replays"):
        hr.mix([first, second])
    with pytest.raises(hr.PipelineError, match="their own 'id'"):
        list(hr.mix([first, hr.steps([hr.Episode({"id": [1]})], {"id": 0})]).take(4))
    values, _ = hr.mix([first, counting().steps({"n": 0})]).batch(8)[0]
    assert -1 in values["id"]


def test_a_wait_that_nobody_can_end_is_an_error(tmp_path):
    code = """
        replay = hr.Replay(10)
        replay.add({"n": [1, 2]})
        try:
            next(iter(replay.steps({"n": 0}, minimum=5)))
        except hr.PipelineError as error:
            print(error)
    """
    assert "for ever: the Replay holds 2 steps of minimum=5" in run_script(tmp_path, code)


def test_a_long_wait_is_reported_and_ends_with_its_loader(monkeypatch, caplog):
    monkeypatch.setattr(source, "PATIENCE_SECONDS", 0.02)
    replay, before = hr.Replay(10), set(threading.enumerate())
    replay.add({"n": [1], "is_last": [False]})
    with replay.steps({"n": [0, 1]}).prefetch(mode="thread", workers=1) as loader:
        iter(loader)
        wait_until(lambda: time.sleep(0.01) or "has not been added yet" in caplog.text)
    wait_until(lambda: set(threading.enumerate()) <= before, 5)


@pytest.mark.filterwarnings("ignore:.*new workers")
@pytest.mark.parametrize("adder", ["actor", "trainer"])
@pytest.mark.parametrize(("restart", "workers"), [("epoch", 0), ("epoch", 2), ("death", 2)])
def test_the_episodes_of_restarted_actors_do_not_join(adder, restart, workers):
    replay, policy = hr.Replay(10_000), hr.Shared(0)

    def actor(index, rng):
        for n in itertools.count():
            step = {"n": [n], "is_last": [False]}
            if adder == "actor":
                replay.add(step, stream=index)
            yield index, step, os.getpid()

    def train(elements):
        """Until each actor has taken five steps of its latest start."""
        for index, step, pid in elements:
            if adder == "trainer":
                replay.add(step, stream=index)
            policy.set(0) if index else None
            if index and step["n"] == [4]:
                return pid
        raise AssertionError("The actors have ended.")

    with hr.actors(actor, 2, policy=policy, lag=0).prefetch(workers=workers) as loader:
        pid = train(elements := iter(loader))
        os.kill(pid, signal.SIGKILL) if restart == "death" else None
        train(elements if restart == "death" else loader)
    values, valid = replay.sample(1000, {"n": [-1, 0]})
    assert (valid["n"][:, 0] == (values["n"][:, 1] > 0)).all()
    assert (np.diff(values["n"])[:, 0] == valid["n"][:, 0]).all()


def assert_no_joins(replay):
    values, valid = replay.sample(5000, {"n": [0, 1]})
    assert (np.diff(values["n"])[:, 0] == valid["n"][:, 1]).all()
    assert valid["n"][:, 1].any()


@pytest.mark.filterwarnings("ignore:.*new workers")
@pytest.mark.parametrize(("kept", "added_at_once"), [(1, 1), (3, 1), (0, 7), (0, 1000)])
def test_steps_that_are_added_late_do_not_join_after_a_death(kept, added_at_once, caplog):
    replay, policy, waiting = hr.Replay(10_000), hr.Shared(0), []

    def actor(index, rng):
        return (({"n": [n], "is_last": [False]}, os.getpid()) for n in itertools.count())

    with hr.actors(actor, 1, policy=policy, lag=0).take(40).prefetch(workers=1) as loader:
        for count, (step, pid) in enumerate(loader):
            waiting.append(step)
            if len(waiting) >= kept + added_at_once:
                for _ in range(added_at_once):
                    replay.add(waiting.pop(0))
            os.kill(pid, signal.SIGKILL) if count == 16 else None
            policy.set(0)
    for step in waiting:
        replay.add(step)
    assert len(replay) == 40 and caplog.text.count("in a column is_first") == 1
    values, valid = replay.sample(5000, {"n": [0, 1]})
    assert (np.diff(values["n"])[:, 0] == valid["n"][:, 1]).all()
    assert valid["n"][:, 1].mean() > 0.6 or added_at_once == 1000


@pytest.mark.parametrize("adder", ["after each epoch", "after each loader", "a map"])
def test_the_episodes_of_two_epochs_do_not_join(adder, executor):
    replay, steps = hr.Replay(1000), hr.actors(counting_steps, 1).take(4)
    if adder == "a map":
        steps, executor = steps.map(replay.add), executor | {"workers": min(1, executor["workers"])}
    with steps.prefetch(**executor) as loader:
        for _ in range(3):
            epoch = list(steps.prefetch(**executor) if adder == "after each loader" else loader)
            for step in filter(None, epoch):
                replay.add(step)
    assert_no_joins(replay)


def counting_steps(index=0, rng=None):
    return ({"n": [n], "is_last": [n % 10 == 9]} for n in itertools.count())


@pytest.mark.parametrize("from_actors", [False, True])
def test_an_evaluation_cuts_off_no_episode(executor, from_actors):
    replay = hr.Replay(100)
    steps = hr.actors(counting_steps, 1) if from_actors else hr.generate(counting_steps)
    with hr.actors(lambda *_: [0], 1).prefetch(**executor) as evaluation:
        for step in steps.take(20):
            assert step["n"][0] % 7 != 4 or list(evaluation) == [0]
            replay.add(step)
    assert [len(episode) for episode in replay.episodes()] == [10, 10]


def test_a_restart_is_noticed_beside_other_actors():
    replay, others = hr.Replay(100), iter(hr.actors(counting_steps, 1))
    with hr.actors(counting_steps, 1).take(4).prefetch(mode="thread") as loader:
        for _ in range(2):
            for step, _ in zip(loader, others, strict=False):
                replay.add(step)
    assert_no_joins(replay)


@pytest.mark.parametrize("workers", [0, 2])
def test_two_actors_on_one_stream_are_refused(workers):
    replay, policy = hr.Replay(100), hr.Shared(0)
    actors = hr.actors(lambda *_: map(replay.add, counting_steps()), 2, policy=policy, lag=0)
    with (
        actors.batch(2).take(5).prefetch(workers=workers) as loader,
        pytest.raises(hr.DataError, match="stream=index"),
    ):
        for _ in loader:
            policy.set(0)
