"""Resume and recovery are exact, or they refuse. They never lose or repeat in silence."""

import itertools
import pathlib
import random

import numpy as np
import psutil
import pytest
from pipelines import document, size_of
from resuming import check_every_step, saved, states_and_elements
from support import Folder, assert_same

import headrace as hr


def state_after(dataset, count, **options):
    with dataset.prefetch(**{"workers": 0} | options) as loader:
        return list(itertools.islice(loader, count)), saved(loader)


def rest_of(dataset, state, **options):
    with dataset.prefetch(**{"workers": 0} | options) as loader:
        loader.load_state_dict(state)
        return list(iter(loader))


def flaky(healed):
    def get(i):
        if i % 7 == 3 and not healed.exists():
            raise OSError("503")
        return i

    return hr.range(60).map(get)


HOLDERS = {
    "shuffle": lambda rows: rows.shuffle(buffer=10),
    "shuffle by bytes": lambda rows: rows.shuffle(buffer="1kB"),
    "shuffle after a map": lambda rows: rows.map(int).shuffle(buffer=10),
    "shuffle over epochs": lambda rows: rows.repeat(2).shuffle(buffer=10),
    "pack": lambda rows: rows.map(document).pack(11),
    "bucket": lambda rows: rows.map(document).bucket(size_of, [3, 8], [4, 2, 9]),
    "window": lambda rows: rows.window(5, shift=1),
    "interleave": lambda rows: rows.interleave(lambda i: [i] * (i % 5), cycle=4),
    "transform": lambda rows: rows.transform(itertools.accumulate),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_what_was_skipped_stays_skipped_where_it_is_read_again(holder, mode, tmp_path):
    dataset = HOLDERS[holder](flaky(tmp_path / "healed").skip_errors(99))
    with dataset.prefetch(workers=2, mode=mode) as loader:
        loader.fill()
        states, elements = states_and_elements(loader)
    (tmp_path / "healed").touch()
    # By its last quarter, the first run had met every failure, and so the order is all the same.
    for taken in range(len(elements) - 2, len(elements) + 1):
        assert_same(rest_of(dataset, states[taken]), elements[taken:])
    if holder.startswith("shuffle"):
        times = 1 + (holder == "shuffle over epochs")
        for taken, state in enumerate(states):
            got = sorted(i for i in elements[:taken] + rest_of(dataset, state) if i % 7 != 3)
            assert got == sorted([i for i in range(60) if i % 7 != 3] * times)


@pytest.mark.parametrize("holder", ["shuffle", "pack", "bucket"])
def test_what_was_skipped_stays_skipped_after_a_named_mix(holder, tmp_path):
    def fails_once(i):
        if i == 3 and not (tmp_path / "healed").exists():
            raise OSError("503")
        return i

    mixed = hr.mix({"a": hr.range(100), "b": hr.range(100, 200)})
    dataset = HOLDERS[holder](mixed.map(fails_once).skip_errors(1)).take(25)
    with dataset.prefetch(workers=0) as loader:
        states, elements = states_and_elements(loader)
    (tmp_path / "healed").touch()
    # The failure is among the first eight inputs, so from here on the first run has met it.
    for taken in range(8, len(elements)):
        assert_same(rest_of(dataset, states[taken]), elements[taken:])


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_skip_among_the_first_elements_of_a_named_mix_is_kept(holder, tmp_path):
    """The holder then resumes from its input's very start, which has no state."""
    mixed = hr.mix({"a": hr.range(100), "b": hr.range(100, 200)})
    [first], healed = mixed.take(1), tmp_path / "healed"
    flawed = mixed.map(lambda i: i // (i != first or healed.exists()))
    dataset = HOLDERS[holder](flawed.skip_errors(1)).take(12)
    with dataset.prefetch(workers=0) as loader:
        states, elements = states_and_elements(loader)
    healed.touch()
    for taken in range(1, len(elements)):
        assert_same(rest_of(dataset, states[taken]), elements[taken:])


@pytest.mark.parametrize("group", ["batch", "bucket"])
def test_a_batch_that_fails_only_when_unbatch_reads_it_again_is_refused(group, tmp_path):
    broken = tmp_path / "broken"
    rows = hr.range(12).map(lambda i: i // (i != 2 or not broken.exists()))
    batches = rows.batch(4) if group == "batch" else rows.bucket(lambda i: i % 2, [1], [3, 3])
    dataset = batches.unbatch().skip_errors(9)
    _, state = state_after(dataset, 2)
    broken.touch()
    with pytest.raises(hr.StateError, match="unbatch"):
        rest_of(dataset, state)


def test_errors_that_are_skipped_after_a_shuffle_may_heal_too(tmp_path):
    dataset = flaky(tmp_path / "healed").shuffle(buffer=10).skip_errors(99)
    before, state = state_after(dataset, 20)
    (tmp_path / "healed").touch()
    got = before + rest_of(dataset, state)
    assert len(set(got)) == len(got)
    assert set(got) >= {i for i in range(60) if i % 7 != 3}


def test_skips_are_known_after_a_workers_death(tmp_path):
    dataset = flaky(tmp_path / "healed").skip_errors(99).shuffle(buffer=10)
    with dataset.prefetch(2, workers=1) as loader:
        elements = iter(loader)
        got = list(itertools.islice(elements, 15))
        (tmp_path / "healed").touch()
        psutil.Process(loader.stats().worker_pids[0]).kill()
        with pytest.warns(RuntimeWarning, match="new workers"):
            got += elements
    assert sorted(i for i in got if i % 7 != 3) == [i for i in range(60) if i % 7 != 3]


def test_a_state_forgets_the_skips_that_it_has_passed():
    dataset = hr.range(3000).map(lambda i: 1 // (i % 2)).skip_errors(10**6).repeat()
    assert len(state_after(dataset.shuffle(buffer=4), 4000)[1]["skips"]) < 1000
    assert state_after(dataset.batch(4), 1000)[1]["skips"] == ""


@pytest.mark.parametrize("holder", ["shuffle", "shuffle by bytes", "pack", "bucket"])
def test_a_stage_that_finds_other_elements_than_it_held_refuses(holder):
    kept = set(range(0, 400, 2))
    dataset = HOLDERS[holder](hr.range(400).filter(kept.__contains__))
    with dataset.prefetch(workers=0) as loader:
        states, _ = states_and_elements(loader, 30)
    kept ^= set(range(400))
    refusals = 0
    for state in states:
        try:
            rest_of(dataset, state)
        except hr.StateError as error:
            refusals += "seed=" in str(error)
    assert refusals > (5 if holder == "pack" else 25)  # `pack` often holds nothing


def late_surprise(_=None):
    yield from range(100)
    yield from (np.full((50, 50), i) for i in random.sample(range(1000), 1000))


UNREPEATABLE = {
    "generate": lambda: hr.generate(late_surprise),
    "flat_map": lambda: hr.range(1).flat_map(late_surprise),
    "interleave": lambda: hr.range(2).interleave(late_surprise),
    "a list": lambda: hr.range(1).flat_map(lambda _: random.sample(range(999), 999)),
    "a dataset": lambda: hr.range(1).flat_map(lambda _: hr.generate(late_surprise)),
    "a filter within": lambda: hr.range(1).flat_map(
        lambda _: hr.range(999).filter(lambda _: random.random() < 0.5)
    ),
    "transform": lambda: hr.range(999).transform(lambda rows: iter(random.sample([*rows], 999))),
}


@pytest.mark.parametrize("case", UNREPEATABLE)
def test_a_replay_that_goes_another_way_refuses(case, executor):
    _, state = state_after(UNREPEATABLE[case](), 210, **executor)
    with pytest.raises(hr.StateError, match=r"same elements.*seed=.*state_dict.*set_epoch"):
        rest_of(UNREPEATABLE[case](), state, **executor)


def test_a_generator_of_paths_may_move():
    _, state = state_after(hr.generate(lambda: (f"/old/{i}.jpg" for i in range(3))), 2)
    moved = hr.generate(lambda: (f"/mnt/new/{i}.jpg" for i in range(3)))
    assert rest_of(moved, state) == ["/mnt/new/2.jpg"]


def paths(order, root):
    return [f"{root}/class_{i % 2}/{i // 2}.jpg" for i in order]


SOURCES = {
    "text": lambda order, root: hr.source(paths(order, root)),
    "pairs": lambda order, root: hr.source([(pathlib.Path(p), 1) for p in paths(order, root)]),
    "dicts": lambda order, root: hr.source([{"path": p} for p in paths(order, root)]).shuffle(),
    "a dataset": lambda order, root: hr.source(Folder(Folder(paths(order, root)))),
    "a cache": lambda order, root: hr.source(paths(order, root)).cache(),
    "arrays": lambda order, _: hr.arrays(np.arange(600.0).reshape(6, 10, 10)[order]),
    "episodes": lambda order, _: hr.steps([hr.Episode({"x": [i, i]}) for i in order]),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_the_same_elements_in_another_order_are_refused(kind):
    make, order = SOURCES[kind], [0, 1, 2, 3, 4, 5]
    _, state = state_after(make(order, "/data"), 3)
    for root in ("/data", "/mnt/moved"):
        assert rest_of(make(order, root), state)
        with pytest.raises(hr.StateError, match=r"order.*sorted"):
            rest_of(make([1, 0, 2, 3, 4, 5], root), state)
    assert rest_of(make([5, 5, 2, 3, 4, 1], "/data"), state)  # other contents


class Passes:
    """As torchdata's examples have it."""

    done = at = 0

    def __iter__(self):
        order = np.random.default_rng(self.done).permutation(10).tolist()
        while self.at < 10:
            self.at += 1
            yield order[self.at - 1]
        self.done, self.at = self.done + 1, 0

    def state_dict(self):
        return {"done": self.done, "at": self.at}

    def load_state_dict(self, state):
        self.done, self.at = state["done"], state["at"]


class OnlyTheEpoch(Passes):
    def __iter__(self):
        yield from np.random.default_rng(self.done).permutation(10).tolist()
        self.done += 1


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("kind", [Passes, OnlyTheEpoch])
def test_a_state_on_the_dataset(kind, seed):
    with hr.source(kind(), seed=seed).prefetch(workers=0) as loader:
        list(loader)
        states, second = states_and_elements(loader)
        third = list(loader)
    for taken, state in enumerate(states[1:], 1):
        with hr.source(kind(), seed=seed).prefetch(workers=int(taken == 4)) as loader:
            loader.load_state_dict(state)
            later, rest = states_and_elements(loader)
            assert (rest, list(loader)) == (second[taken:], third)
        assert (
            rest_of(hr.source(kind(), seed=seed), later[len(later) // 2]) == rest[len(later) // 2 :]
        )


def test_a_state_that_is_saved_before_an_epochs_first_element_has_the_datasets(executor):
    with hr.source(Passes()).prefetch(**executor) as loader:
        list(loader)
        loader.set_epoch(1)
        state, second = saved(loader), list(loader)
    assert rest_of(hr.source(Passes()), state, **executor) == second


@pytest.mark.framework
def test_a_hugging_face_stream_resumes_and_then_starts_from_its_beginning():
    import datasets

    def stream():
        rows = datasets.Dataset.from_dict({"x": range(12)}).to_iterable_dataset(num_shards=3)
        return hr.source(rows).map(lambda row: row["x"])

    with stream().prefetch(workers=0) as loader:
        states, elements = states_and_elements(loader)
    with stream().prefetch(workers=0) as loader:
        check_every_step(loader, states, elements)
        loader.load_state_dict(states[5])
        assert (list(loader), list(loader)) == (elements[5:], elements)


def test_a_dataset_with_an_index_and_a_state(executor):
    class Curriculum(Folder):
        level = 0

        def __getitem__(self, i):
            return self.level

        def state_dict(self):
            return {"level": self.level}

        def load_state_dict(self, state):
            self.level = state["level"]

    advanced = Curriculum([0] * 4)
    advanced.level = 3
    _, state = state_after(hr.source(advanced), 2)
    assert rest_of(hr.source(Curriculum([0] * 4)), state, **executor) == [3, 3]


@pytest.mark.framework
def test_a_state_may_hold_tensors():
    import torch

    class Draws(Passes):
        def __init__(self):
            self.rng, self.half = (
                torch.Generator().manual_seed(1),
                torch.ones(2, dtype=torch.bfloat16),
            )

        def __iter__(self):
            return (torch.rand((), generator=self.rng).item() for _ in itertools.count())

        def state_dict(self):
            return self.rng.get_state(), self.half

        def load_state_dict(self, state):
            assert state[1].dtype == torch.bfloat16
            self.rng.set_state(state[0])

    before, state = state_after(hr.source(Draws()).take(9), 4)
    assert before + rest_of(hr.source(Draws()).take(9), state) == list(hr.source(Draws()).take(9))
