"""`seed=`, which sets the global generators. The conformance tests have each operator."""

import json
import random
import sys
import time

import numpy as np
import pytest
from pipelines import draws, episodes, some_steps
from support import load

import headrace as hr


def draw(i):
    return i, random.random(), np.random.random()


class Augmented:
    def __len__(self):
        return 12

    def __getitem__(self, i):
        return draw(i)


class Batched(Augmented):
    def __getitems__(self, indices):
        return [draw(i) for i in indices]


class Stream:
    def __iter__(self):
        order = random.sample(range(12), 12)
        return map(draw, order)


class Resumable:
    def __iter__(self):
        self.count = 0
        return self

    def __next__(self):
        if self.count == 12:
            raise StopIteration
        self.count += 1
        return draw(self.count)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class OwnState:
    def __iter__(self):
        return iter(Resumable())


def seeded_kinds(seed):
    sources = [Augmented(), Batched(), Stream(), OwnState()]
    return [*(hr.source(each, seed=seed) for each in sources), hr.range(12).map(draw, seed=seed)]


def numbers(dataset):
    return [number for _, *drawn in dataset for number in drawn]


@pytest.mark.parametrize("kind", range(5))
def test_numbers_differ_by_element_generator_epoch_seed_and_rank(kind):
    data = seeded_kinds(1)[kind]
    assert list(data) == list(data)
    drawn = numbers(data) + numbers(data.epoch(1)) + numbers(seeded_kinds(2)[kind])
    assert len(set(drawn)) == len(drawn) == 72
    assert list(data.shard(1, 2)) == list(data)[1::2]


@pytest.mark.parametrize("workers", [0, 2])
def test_workers_give_the_same_numbers_and_resume_them(workers):
    data = hr.concat(seeded_kinds(3)).filter(lambda row: row[0] != 5)
    expected = list(data.epoch(0))
    with data.prefetch(workers=workers) as loader:
        taken = [(row, json.dumps(loader.state_dict())) for row in loader]
        assert [row for row, _ in taken] == expected
        for count in range(1, len(taken), 4):
            loader.load_state_dict(json.loads(taken[count - 1][1]))
            assert list(loader) == expected[count:]


def test_the_numbers_are_pinned():
    assert hr.range(1).map(draw, seed=0)[0] == (0, 0.3054797400362905, 0.20536916693998786)


def test_two_stages_with_one_seed_differ():
    twice = hr.source(Augmented(), seed=0).map(lambda row: (*row, *draw(0)[1:]), seed=0)
    assert len(set(numbers(twice))) == 48


def test_the_callers_generators_are_restored_even_after_an_error():
    torch = pytest.importorskip("torch")

    def own_numbers(datasets):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        rows = hr.concat(datasets).skip_errors(1).take(60)
        return [(*draw(0), torch.rand(()).item()) for _ in rows]

    failing = hr.range(3).map(lambda i: torch.rand(()).item() / i, seed=0)
    assert own_numbers([failing, *seeded_kinds(0)]) == own_numbers([hr.range(60)])


def test_torch_is_seeded_even_if_the_function_imports_it():
    pytest.importorskip("torch")

    def noise(_):
        fresh = "torch" not in sys.modules
        import torch

        return fresh, (torch.rand(()).item(), random.random())

    data = hr.range(4).map(noise, seed=0)
    fresh, drawn = zip(*load(data, workers=1), strict=True)
    assert fresh[0]
    assert list(drawn) == [pair for _, pair in data]
    assert len({number for number, _ in drawn}) == 4


def test_a_retry_draws_the_same_numbers():
    failed = set()

    def flaky(i):
        row = draw(i)
        if i not in failed:
            failed.add(i)
            raise OSError
        return row

    assert list(hr.range(1).map(flaky, seed=0, retries=1)) == list(hr.range(1).map(draw, seed=0))


def test_without_a_seed_workers_differ():
    data = hr.range(2).map(draw, seed=0).interleave(lambda _: [draw(0)])
    drawn = numbers(load(data, workers=2)) + numbers(load(data, workers=2))
    assert len(set(drawn)) == 8


def test_what_is_refused():
    async def fetch(i):
        return i

    data = hr.range(3)
    for make in [
        lambda: data.map(draw, seed=0).prefetch(mode="thread"),
        lambda: hr.source(Stream(), seed=0).batch(2).prefetch(mode="thread"),
        lambda: data.map(draw, seed=0, concurrency=2),
        lambda: data.map(fetch, seed=0),
    ]:
        with pytest.raises(ValueError, match=r"all threads share.*random_map"):
            make()
    with pytest.raises(hr.PipelineError, match="all threads share"):
        load(data.flat_map(lambda _: data.map(draw, seed=0)), mode="thread")
    with pytest.raises(ValueError, match="after batch"):
        data.map(draw, seed=0, batched=True)
    with pytest.raises(TypeError, match="map's seed"):
        data.map(draw, seed="0")
    with pytest.raises(TypeError, match="already a Dataset"):
        hr.source(data, seed=0)
    with pytest.raises(hr.PipelineError, match="epoch"):
        list(data.map(draw, seed=0).cache())
    state = data.map(draw, seed=0).prefetch().state_dict()
    with pytest.raises(hr.StateError, match=r"map\(seed=0\)"):
        data.map(draw, seed=1).prefetch().load_state_dict(state)


def test_other_stages_may_have_concurrency():
    def slow_draws(row):
        first = random.random()
        time.sleep(0.001)  # another thread could now seed
        return row, first, random.random()

    # The worker runs the two seeded stages on different threads.
    first = hr.range(100).map(slow_draws, seed=0).map(str, concurrency=4)
    data = first.transform(lambda rows: rows).map(slow_draws, seed=1)
    assert load(data, workers=1, size=16) == list(data)


def coins():
    return hr.range(200).map(lambda i: hr.Episode({"id": [i]}))


OPERATORS = {
    "batch": lambda seed: hr.range(9).batch(2, collate=draw, seed=seed),
    "filter": lambda seed: hr.range(99).filter(lambda _: random.random() < 0.5, seed=seed),
    "generate": lambda seed: hr.generate(draws, seed=seed),
    "flat_map": lambda seed: hr.range(4).flat_map(draws, seed=seed),
    "interleave": lambda seed: hr.range(4).interleave(draws, seed=seed),
    "transform": lambda seed: hr.range(9).transform(lambda rows: map(draw, rows), seed=seed),
    "bucket": lambda seed: hr.range(99).bucket(
        lambda _: random.randrange(2), [1], [2, 2], seed=seed
    ),
    "window": lambda seed: hr.range(99).window(3, key=lambda _: random.randrange(2), seed=seed),
}
EVALUATED_ONCE = {
    "filter, indexed": lambda seed: hr.range(99).filter(
        lambda _: random.random() < 0.5, indexed=True, seed=seed
    ),
    "steps": lambda seed: hr.steps(coins(), where=some_steps, seed=seed),
}


@pytest.mark.parametrize("name", [*OPERATORS, *EVALUATED_ONCE])
def test_every_operator_goes_by_its_seed_and_leaves_the_callers_generators(name, tmp_path):
    make = (OPERATORS | EVALUATED_ONCE)[name]
    before = random.getstate(), np.random.get_state()[1].tolist()
    texts = [repr(list(make(seed).epoch(0).cache(tmp_path))) for seed in (1, 2, 1)]
    assert texts[0] == texts[2] == repr(list(make(1))) != texts[1]
    assert before == (random.getstate(), np.random.get_state()[1].tolist())
    assert (repr(list(make(1).epoch(1))) == texts[0]) == (name in EVALUATED_ONCE)
    with pytest.raises(hr.StateError, match="seed=1"):
        make(2).prefetch(workers=0).load_state_dict(make(1).prefetch(workers=0).state_dict())
    with pytest.raises(TypeError, match="seed"):
        make("1")


@pytest.mark.parametrize("name", OPERATORS)
def test_every_seeded_operator_is_refused_by_threads_and_caches(name):
    with pytest.raises(ValueError, match="all threads share"):
        OPERATORS[name](0).prefetch(mode="thread")
    with pytest.raises(hr.PipelineError, match=r"epoch\(0\)"):
        OPERATORS[name](0).cache()
    assert load(OPERATORS[name](None), mode="thread")


def test_no_draw_repeats_between_inner_streams_or_their_steps():
    data = hr.range(5).interleave(lambda _: draws(6), seed=0).repeat(2)
    assert len(set(numbers(data))) == 120


def test_a_transform_draws_on_in_torch_after_it_has_read():
    torch = pytest.importorskip("torch")

    def around(rows):
        yield [torch.rand(()).item(), next(rows), torch.rand(()).item()][::2]

    def alone(_):
        yield [torch.rand(()).item(), torch.rand(()).item()]

    data = hr.range(3).map(lambda _: torch.rand(()))
    assert list(data.transform(around, seed=0)) == list(data.transform(alone, seed=0))


def test_a_seed_that_could_not_work_is_refused():
    async def stream(*_):
        yield 1

    data = hr.range(3)
    for make in [
        lambda: data.batch(2, seed=0),
        lambda: data.window(2, seed=0),
        lambda: hr.steps(episodes(), seed=0),
    ]:
        with pytest.raises(TypeError, match=r"got a seed, which is for its function, but no \w+="):
            make()
    for make in [
        lambda: hr.generate(stream, seed=0),
        lambda: data.flat_map(stream, seed=0),
        lambda: list(data.flat_map(lambda _: stream(), seed=0)),
    ]:
        with pytest.raises(ValueError, match="an async iterable needs a thread"):
            make()
    for indexed in (False, True):
        with pytest.raises(ValueError, match="Leave out batched=True"):
            data.filter(bool, batched=True, indexed=indexed, seed=0)
