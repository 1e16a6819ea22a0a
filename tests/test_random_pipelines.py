"""Random pipelines give what their plain-Python model gives, however they are run."""

import os
import random

import pytest
from pipeline_model import random_pipeline
from support import assert_same

# More, for a long run by hand.
SCALE = int(os.environ.get("HEADRACE_TEST_SCALE", "1"))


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


@pytest.mark.parametrize("batch", range(5 * SCALE))
def test_plain_iteration_and_indexing(batch):
    for seed in range(100 * batch, 100 * batch + 100):
        pipeline = random_pipeline(random.Random(seed))
        expected = values(pipeline, 0)
        assert_same(list(iter(pipeline.dataset)), expected, pipeline.text)
        assert_same(list(pipeline.dataset.epoch(7)), values(pipeline, 7), pipeline.text)
        if pipeline.indexed:
            assert_same(list(pipeline.dataset[::-1]), expected[::-1], pipeline.text)


@pytest.mark.parametrize("workers", [0, 1, 2, 5, None])
@pytest.mark.parametrize("batch", range(3 * SCALE))
def test_inline_and_threads(batch, workers):
    for seed in range(25 * batch, 25 * batch + 25):
        check_loader(seed, mode="thread", workers=workers)


@pytest.mark.parametrize("workers", [1, 2, 5, None])
@pytest.mark.parametrize("batch", range(3 * SCALE))
def test_processes(batch, workers):
    for seed in range(1000 + 8 * batch, 1000 + 8 * batch + 8):
        check_loader(seed + 1000 * (workers or 0), workers=workers)
