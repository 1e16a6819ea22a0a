"""`gym`: Python that makes data beside Python that trains, where sharing a GIL costs half."""

import copy
import itertools
import multiprocessing
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.process import BaseProcess
from statistics import fmean
from timeit import timeit

import numpy as np

from benchmarks.harness.checks import require_next
from benchmarks.harness.timing import steady_rate
from benchmarks.harness.workload import Target, Workload
from benchmarks.workloads import prefetchers
from benchmarks.workloads.prefetchers import Element, Generate, Prefetcher

ROLLOUT_STEPS = 512
TRAIN_SECONDS = 0.008
LAYER = {"kernel": [0.5, 0.25], "bias": (0.0,), "name": "dense"}

# No loader can keep up with a step that is shorter than a rollout, so a slow machine's is longer.
LEAST_ROLLOUTS_A_STEP = 1.08

# The two cores change speed apart, for seconds at a time, which only a longer trial evens out.
LONGER_TRIALS = 5


def rollouts(first_seed: int = 0) -> Iterator[Element]:
    """Rollouts of a random policy, each a function of its seed alone."""
    import gymnasium

    env = gymnasium.make("CartPole-v1")
    for seed in itertools.count(first_seed):
        actions = np.random.default_rng(seed).integers(2, size=ROLLOUT_STEPS)
        observations = np.empty((ROLLOUT_STEPS, 4), np.float32)
        rewards = np.empty(ROLLOUT_STEPS, np.float32)
        observation, _ = env.reset(seed=seed)
        for t, action in enumerate(actions.tolist()):
            observations[t] = observation
            observation, rewards[t], terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                observation, _ = env.reset()
        yield {"observation": observations, "action": actions, "reward": rewards}


def train_step(work: int) -> None:
    """A fixed amount of work: a wait on the clock would hide the time lost to the GIL.

    It is varied Python. A loop of a few bytecodes can run a tenth faster in a process that runs no
    other code, which would set the limit above what a free loader gives.
    """
    for _ in range(work):
        copy.deepcopy(LAYER)


@contextmanager
def calibrate() -> Iterator[int]:
    """Gives the work of a step, at the mean speed of this machine with two cores busy."""
    probe = 300
    turns = partial(train_step, probe), rollouts().__next__
    other = _start_unconnected(lambda: deque(rollouts(), maxlen=0))
    timings = [[timeit(turn, number=1) for turn in turns] for _ in range(1500)]
    other.kill()
    other.join()
    probe_seconds, rollout_seconds = map(fmean, zip(*timings, strict=True))
    seconds = max(TRAIN_SECONDS, LEAST_ROLLOUTS_A_STEP * rollout_seconds)
    print(f"gym: a step takes {seconds * 1000:.1f} ms", file=sys.stderr)
    yield round(probe * seconds / probe_seconds)


def no_prefetch(generate: Generate) -> Iterable[Element]:
    return generate()


def limit(generate: Generate) -> Iterable[Element]:
    """Data for free, beside an unconnected process that makes the same data."""
    _start_unconnected(lambda: deque(generate(), maxlen=0))
    return itertools.repeat({})


def generator(generate: Generate, work: int) -> Iterable[Element]:
    """The other side of the limit: the data, beside an unconnected process that trains."""
    _start_unconnected(lambda: deque(map(train_step, itertools.repeat(work)), maxlen=0))
    return generate()


def _start_unconnected(run: Callable[[], object]) -> BaseProcess:
    process = multiprocessing.get_context("fork").Process(target=run, daemon=True)
    process.start()
    return process


def measure(prefetcher: Prefetcher, work: int, seconds: float) -> float:
    seconds *= LONGER_TRIALS
    if prefetcher is generator:
        return steady_rate(iter(generator(rollouts, work)), seconds).rate
    elements = iter(prefetcher(rollouts))
    rate, taken = steady_rate(elements, seconds, lambda _: train_step(work))
    if prefetcher is not limit:
        require_next(elements, lambda seed: next(rollouts(seed)), start=taken, count=4)
    return rate


GYM: Workload[Prefetcher] = Workload(
    name="gym",
    summary=f"CartPole rollouts of {ROLLOUT_STEPS} steps, beside a training step of "
    f"{TRAIN_SECONDS * 1000:g} ms of pure Python, or {LEAST_ROLLOUTS_A_STEP} times a rollout if "
    "that is longer. The limit is that step beside an unconnected process that makes the same "
    "data.",
    unit="training steps/s",
    prepare=calibrate,
    contenders={
        "headrace": prefetchers.headrace,
        "limit": limit,
        # A deeper queue or a segment pool gains nothing for so few, small elements.
        "spdl": partial(prefetchers.spdl, depth=4),
        "tf.data": partial(prefetchers.tf_data, depth=8),
        "no-prefetch": no_prefetch,
        "generator": generator,
    },
    measure=measure,
    targets=[
        Target("headrace", ("limit",), must=0.95, aim=0.99),
        Target("headrace", ("generator",)),
        Target("headrace", ("tf.data",)),
        Target("limit", ("tf.data",)),
        Target("headrace", ("spdl", "tf.data"), charted="gym beside a training step"),
    ],
)
