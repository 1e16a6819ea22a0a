"""Random pipelines give what their plain-Python model gives, however they are run."""

import random

import pytest
from pipeline_model import random_pipeline
from resuming import check_any_order, check_every_step, states_and_elements
from support import SLOW, assert_same

SCALE = 10 if SLOW else 1


def values(pipeline, epoch):
    return [value for _, value in pipeline.model(epoch)]


def check_loader(seed, **options):
    pipeline = random_pipeline(random.Random(seed))
    bounds = random.Random(repr((seed, options)))
    options["size"] = bounds.choice([None, None, 1, 3, 50])
    options["memory"] = bounds.choice([None, None, None, 1, 5000])
    with pipeline.dataset.prefetch(**options) as loader:
        for epoch in range(2):
            expected = values(pipeline, epoch)
            assert_same(list(loader), expected, f"{pipeline.text} with {options}")
            if not expected:
                return  # nothing was taken, so the epoch stays


@pytest.mark.parametrize("batch", range(3 * SCALE))
def test_plain_iteration_and_indexing(batch):
    for seed in range(100 * batch, 100 * batch + 100):
        pipeline = random_pipeline(random.Random(seed))
        expected = values(pipeline, 0)
        assert_same(list(iter(pipeline.dataset)), expected, pipeline.text)
        assert_same(list(pipeline.dataset.epoch(7)), values(pipeline, 7), pipeline.text)
        if pipeline.indexed:
            assert_same(list(pipeline.dataset[::-1]), expected[::-1], pipeline.text)


@pytest.mark.parametrize("workers", [0, 1, 2, 5, None])
@pytest.mark.parametrize("batch", range(SCALE))
def test_inline_and_threads(batch, workers):
    for seed in range(25 * batch, 25 * batch + 25):
        check_loader(seed, mode="thread", workers=workers)


@pytest.mark.parametrize("workers", [1, 2, 5, None])
@pytest.mark.parametrize("batch", range(SCALE))
@pytest.mark.long
def test_processes(batch, workers):
    for seed in range(1000 + 5 * batch, 1000 + 5 * batch + 5):
        check_loader(seed + 1000 * (workers or 0), workers=workers)


def check_restores(seed, saver, restorer):
    pipeline = random_pipeline(random.Random(seed))
    with pipeline.dataset.prefetch(**saver) as loader:
        states, _ = states_and_elements(loader, 60)
    with random_pipeline(random.Random(seed)).dataset.prefetch(**restorer) as loader:
        check_every_step(loader, states, values(pipeline, 0), pipeline.text)


@pytest.mark.parametrize(("before", "after"), [(0, 3), (1, 0), (4, 2)])
@pytest.mark.parametrize("batch", range(SCALE))
@pytest.mark.long
def test_states_restore_on_other_worker_counts(batch, before, after):
    for seed in range(12 * batch, 12 * batch + 12):
        kinds = ({"mode": "thread", "workers": workers} for workers in (before, after))
        check_restores(seed + 10_000 * before, *kinds)


@pytest.mark.parametrize("batch", range(SCALE))
@pytest.mark.long
def test_states_restore_on_processes(batch):
    for seed in range(5000 + 4 * batch, 5000 + 4 * batch + 4):
        check_restores(seed, {"workers": 2}, {"workers": 3})


@pytest.mark.parametrize("batch", range(SCALE))
def test_unordered_states(batch):
    for seed in range(15 * batch, 15 * batch + 15):
        pipeline = random_pipeline(random.Random(seed))
        check_any_order(pipeline.dataset, seed, pipeline.text)
