"""Saved states: what they cost to restore, how they go with epochs, and those that do not fit."""

import itertools
import json
import os
import random
import signal
import time

import numpy as np
import pytest
from pipelines import Counter, RunningSum, tfrecords
from resuming import saved
from support import (
    Log,
    assert_same,
    descendants,
    run_script,
    shown_on_terminal,
    start_script,
    until_error,
)

import headrace as hr


def state_after(dataset, count, **options):
    with dataset.prefetch(**options) as loader:
        assert len(list(itertools.islice(loader, count))) == count
        return saved(loader)


def resumed(dataset, state, most=None, **options):
    with dataset.prefetch(**options) as loader:
        loader.load_state_dict(state)
        return list(itertools.islice(loader, most))


def test_a_restore_at_element_100_million_in_a_new_process(tmp_path):
    order = hr.range(10**9).shuffle(3)
    # A state far into the data comes quickest from a pipeline that deals it in large steps.
    state = state_after(order.shard(0, 10**6).batch(100), 1, workers=0)
    assert len(json.dumps(state)) < 4000
    code = f"""
        data = hr.range(10**9).shuffle(3).shard(0, 1).batch(2)
        with data.prefetch() as loader:
            loader.load_state_dict({state!r})
            print(next(iter(loader)).tolist(), loader.stats().taken_elements)
    """
    assert run_script(tmp_path, code) == f"{[order[10**8], order[10**8 + 1]]} {10**8 // 2 + 1}\n"


HOLDING = {
    # With the first input that is still needed after 300 elements.
    "map": (lambda data: data.map(int), 300),
    "filter": (lambda data: data.filter(lambda i: i % 4 == 0), 1197),
    "batch": (lambda data: data.filter(lambda i: i % 2).batch(3), 1800),
    "window": (lambda data: data.filter(lambda i: i % 2).window(50, shift=1), 600),
    "window with gaps": (lambda data: data.filter(bool).window(2, shift=5), 1498),
    "skip_errors": (lambda data: data.map(lambda i: 1 // (i % 4)).skip_errors(10**6), 400),
    "flat_map": (lambda data: data.flat_map(lambda i: [i] * 7), 42),
    "interleave": (lambda data: data.interleave(lambda i: [i] * 7, cycle=4), 40),
    "repeat": (lambda data: data.filter(lambda i: i % 2).repeat(), 600),
}


@pytest.mark.parametrize("case", HOLDING)
def test_only_what_was_held_is_read_again(case, executor, tmp_path):
    stages, oldest = HOLDING[case]
    state = state_after(stages(hr.range(3000).map(int)), 300, **executor)
    log = Log(tmp_path / "log")
    dataset = stages(hr.range(3000).map(lambda i: log.add(i) or i))
    resumed(dataset, state, 1, size=1, **executor)
    assert min(map(int, log.lines())) == oldest


@pytest.mark.parametrize("buffer", [20, "3kB"])
def test_a_buffered_shuffle_reads_again_from_its_oldest_element(buffer, executor, tmp_path):
    plain = hr.range(3000).map(int).shuffle(buffer=buffer)
    state, rest = state_after(plain, 2000, **executor), list(plain)[2000:]
    log = Log(tmp_path / "log")
    dataset = hr.range(3000).map(lambda i: log.add(i) or i).shuffle(buffer=buffer)
    assert resumed(dataset, state, **executor) == rest
    assert min(map(int, log.lines())) == min(rest)


@pytest.mark.parametrize("buffer", [30_000, "2MB"])
def test_the_state_of_a_large_buffer_is_small(buffer):
    dataset = hr.range(200_000).map(lambda i: "x" * (i * 7919 % 300)).shuffle(buffer=buffer)
    state = state_after(dataset, 150_000, workers=0)
    assert len(json.dumps(state)) < 1000
    assert resumed(dataset, state, 50, workers=0) == list(dataset.epoch(0).skip(150_000).take(50))


def test_a_scanned_file_resumes_at_its_offset(tmp_path):
    state = state_after(tfrecords(tmp_path), 100, mode="thread", workers=2)
    path = tmp_path / "2.tfrecord"
    path.write_bytes(bytes(40) + path.read_bytes()[40:])  # reading its start would now fail
    features = {"x": hr.Feature("float32", (2,)), "id": hr.Feature("int64")}
    rest = resumed(hr.tfrecord(tmp_path / "*.tfrecord", features), state, workers=0)
    assert [int(row["id"]) for row in rest] == list(range(260, 280))


class Noisy(Counter):
    """Its seed is in its state alone, so no replay would give the same."""

    def __init__(self, log):
        super().__init__(1000)
        self.log, self.python, self.numpy = log, random.Random(), np.random.MT19937()

    def __next__(self):
        self.log.add(self.i)
        return super().__next__(), self.python.random(), self.numpy.random_raw()

    def state_dict(self):
        return {"i": self.i, 7: (self.python.getstate(), self.numpy.state, b"\0", np.int8(1))}

    def load_state_dict(self, state):
        self.i, (python, self.numpy.state, *rest) = state["i"], state[7]
        self.python.setstate(python)
        assert_same(rest, [b"\0", np.int8(1)])


@pytest.mark.parametrize("how", ["generate", "interleave"])
def test_an_iterator_with_its_own_state_is_not_replayed_from_its_start(how, executor, tmp_path):
    log = Log(tmp_path / "log")

    class Slow(Noisy):
        def __next__(self):
            time.sleep(0.0005)
            return super().__next__()

    if how == "generate":
        dataset = hr.generate(lambda: Slow(log))
    else:
        dataset = hr.range(2).interleave(lambda _: Slow(log)).take(10**6)
    with dataset.prefetch(4, **executor) as loader:
        elements = iter(loader)
        list(itertools.islice(elements, 500))
        state, expected = saved(loader), list(itertools.islice(elements, 9))
    log.path.write_text("")
    assert resumed(dataset, state, 9, size=4, **executor) == expected
    assert min(map(int, log.lines())) > 0


def test_a_transform_with_its_own_state_reads_nothing_again(executor, tmp_path):
    log = Log(tmp_path / "log")
    state = state_after(hr.range(100).map(int).transform(RunningSum), 30, **executor)
    dataset = hr.range(100).map(lambda i: log.add(i) or i).transform(RunningSum)
    assert resumed(dataset, state, **executor) == [sum(range(2 * n)) for n in range(31, 51)]
    assert min(map(int, log.lines())) == 60


def test_an_own_state_that_is_no_plain_data_fails_only_when_saved(executor):
    class Odd(Counter):
        def state_dict(self):
            return {"lock": object()}

    with hr.generate(Odd).prefetch(**executor) as loader:
        assert list(loader) == list(range(1, 31))
        with pytest.raises(hr.StateError, match=r"Odd cannot be saved.*object"):
            loader.state_dict()


def test_a_long_replay_shows_progress(executor):
    state = state_after(hr.generate(itertools.count), 1500, workers=0)
    shown = shown_on_terminal(
        f"data = hr.generate(lambda: (time.sleep(0.001) for _ in range(9999)))\n"
        f"loader = data.prefetch(**{executor})\n"
        f"loader.load_state_dict({state})\n"
        "next(iter(loader))"
    )
    assert "Resuming" in shown
    assert "of 1,500 elements replayed" in shown


def test_epochs_go_on_after_a_restore(executor):
    dataset = hr.range(6).shuffle()
    epochs = [list(dataset.epoch(epoch)) for epoch in range(4)]
    with dataset.prefetch(**executor) as loader:
        list(loader)
        at_the_end, _, within = saved(loader), next(iter(loader)), saved(loader)
        loader.load_state_dict(within)
        loader.set_epoch(1)
        iter(loader)
        assert (loader.epoch, list(loader), list(loader)) == (1, epochs[1][1:], epochs[2])
        loader.load_state_dict(at_the_end)
        assert (loader.epoch, list(loader), list(loader), loader.epoch) == (0, [], epochs[1], 1)
        loader.load_state_dict(within)
        loader.set_epoch(3)
        assert (loader.epoch, saved(loader)["taken"], list(loader)) == (3, 0, epochs[3])
    assert saved(loader)["taken"] == 6


def test_set_epoch_leaves_a_running_iterator_alone_and_decides_the_next(executor):
    with hr.range(50).prefetch(**executor) as loader:
        elements = iter(loader)
        next(elements)
        loader.set_epoch(0)
        assert next(elements) == 1
        loader.set_epoch(np.int64(2))
        assert list(elements) == list(range(2, 50))
        assert (len(list(loader)), loader.epoch) == (50, 2)
        with pytest.raises(ValueError, match="epoch"):
            loader.set_epoch(-1)


def test_the_state_after_an_error_lies_before_it(executor):
    with hr.range(9).filter(bool).map(lambda i: 1 / (i - 4)).prefetch(**executor) as loader:
        until_error(loader)
        state = saved(loader)
    assert resumed(hr.range(9).filter(bool).map(int), state, **executor) == [4, 5, 6, 7, 8]


def test_unordered_states_get_past_an_element_that_is_late(mode, tmp_path):
    gate = tmp_path / "gate"

    def late(i):
        while i == 0 and not gate.exists():
            time.sleep(0.01)
        return i

    dataset = hr.range(500).map(late)
    with dataset.prefetch(workers=2, mode=mode, ordered=False) as loader:
        first, state = list(itertools.islice(loader, 200)), saved(loader)
        gate.touch()
    assert 0 not in first
    assert len(json.dumps(state)) < 500
    assert sorted(first + resumed(dataset, state, workers=3, mode=mode)) == list(range(500))


def test_a_trainer_that_is_preempted_saves_and_goes_on_later(tmp_path):
    code = """
        import json, pathlib
        file = pathlib.Path("state")
        stopping = []
        signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
        data = hr.range(400).map(lambda i: time.sleep(0.005) or i).shuffle(buffer=9).batch(4)
        with data.prefetch(2, workers=2) as loader:
            if file.exists():
                loader.load_state_dict(json.loads(file.read_text()))
            for batch in loader:
                print(*batch)
                stopping += stopping
                if len(stopping) > 8:
                    break
            file.write_text(json.dumps(loader.state_dict()))
    """
    with start_script(tmp_path, code) as trainer:
        first = trainer.stdout.readline()
        for process in descendants(trainer.pid):
            process.terminate()
        os.killpg(trainer.pid, signal.SIGTERM)
        first += trainer.stdout.read()
        assert (trainer.stderr.read(), trainer.wait()) == ("", 0)
    rest = run_script(tmp_path, code)
    assert rest
    assert list(map(int, (first + rest).split())) == list(hr.range(400).shuffle(buffer=9))


def base():
    return hr.range(100).shuffle(1).map(int).filter(bool).window(3).batch(4)


OTHERS = {
    "length=99": lambda: hr.range(99).shuffle(1).map(int).filter(bool).window(3).batch(4),
    "start=1": lambda: hr.range(1, 101).shuffle(1).map(int).filter(bool).window(3).batch(4),
    "seed=2": lambda: hr.range(100).shuffle(2).map(int).filter(bool).window(3).batch(4),
    "filter": lambda: hr.range(100).shuffle(1).filter(bool).window(3).batch(4),
    "shift=1": lambda: hr.range(100).shuffle(1).map(int).filter(bool).window(3, 1).batch(4),
    "n=5": lambda: hr.range(100).shuffle(1).map(int).filter(bool).window(3).batch(5),
    "nothing": lambda: hr.range(100).shuffle(1).map(int).filter(bool).window(3),
    "repeat": lambda: base().repeat(2),
}


@pytest.mark.parametrize("named", OTHERS)
def test_a_state_from_another_pipeline_names_the_difference(named):
    state = state_after(base(), 2, workers=0)
    with pytest.raises(hr.StateError, match=f"another pipeline.*{named}"):
        OTHERS[named]().prefetch(workers=0).load_state_dict(state)


def test_stages_before_a_cache_and_the_sizes_of_files_are_compared(tmp_path):
    state = state_after(hr.range(9).take(5).cache(), 2, workers=0)
    with pytest.raises(hr.StateError, match="skip"):
        resumed(hr.range(9).skip(4).cache(), state, workers=0)
    dataset = tfrecords(tmp_path, "gzip")
    state = state_after(dataset, 2, workers=0)
    (tmp_path / "0.tfrecord").write_bytes((tmp_path / "1.tfrecord").read_bytes())
    with pytest.raises(hr.StateError, match="bytes="):
        resumed(dataset, state, workers=0)


def test_functions_and_how_they_are_called_may_change():
    state = state_after(hr.range(5).map(int), 2, workers=0)
    assert resumed(hr.range(5).map(str, concurrency=2, retries=1), state) == ["2", "3", "4"]


def damaged(state):
    yield None, "got None"
    yield json.dumps(state), "json.loads"
    yield {}, "not a Headrace"
    yield {"loader": state}, "not a Headrace"
    yield state | {"version": 3}, "version 3, from a newer"
    yield state | {"note": 1}, "edited.*note"
    yield state | {"pipeline": state["pipeline"][1:]}, "edited or cut"
    yield state | {"pipeline": [1]}, "edited or cut"
    yield state | {"hint": state["hint"][:-1]}, "edited or cut"
    yield state | {"hint": "[" * 10**6}, "edited or cut"
    yield state | {"reordered": True}, "edited or cut"
    for name, value in state.items():
        yield {k: v for k, v in state.items() if k != name}, f"is cut: it lacks {name}"
        yield state | {name: 1.0}, f"edited: expected .* as its {name}"
        if type(value) is int and name != "version":
            yield state | {name: value - 1}, "edited or cut"


def test_a_damaged_state_is_refused_and_changes_nothing(executor):
    state = state_after(base(), 5, workers=0)
    with base().prefetch(**executor) as loader:
        elements = iter(loader)
        next(elements)
        for bad, message in damaged(state):
            with pytest.raises(hr.StateError, match=message):
                loader.load_state_dict(bad)
        assert_same(list(elements), list(base())[1:])


def test_changing_a_state_does_not_reach_the_loader():
    with base().prefetch(workers=0) as loader:
        before = saved(loader)
        loader.state_dict()["pipeline"].clear()
        assert saved(loader) == before


def test_a_generator_that_has_become_too_short_is_an_error(executor):
    state = state_after(hr.generate(lambda: range(99)).batch(2), 25, **executor)
    with pytest.raises(hr.StateError, match=r"50 elements.*ended after 10"):
        resumed(hr.generate(lambda: range(10)).batch(2), state, **executor)


def test_a_signal_handler_may_save_and_close_while_the_loader_waits(tmp_path):
    code = """
        import itertools
        def save_and_exit(*_):
            print(loader.state_dict()["taken"])
            loader.close()
            sys.exit()
        def stuck(rows):
            os.kill(trainer, signal.SIGTERM) or sum(itertools.count())
        trainer = os.getpid()
        signal.signal(signal.SIGTERM, save_and_exit)
        loader = hr.range(9).filter(bool).batch(2, collate=stuck).prefetch()
        loader.fill()
    """
    assert run_script(tmp_path, code) == "0\n"
