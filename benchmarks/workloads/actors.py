"""`actors`: on-policy rollouts, where all actors wait for new weights after each."""

import itertools
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness.checks import WrongOutput
from benchmarks.harness.timing import steady_rate
from benchmarks.harness.workload import Target, Workload

ACTORS, HIDDEN = 8, 64

# The defaults of PPO in Stable-Baselines3 and in CleanRL. A round's fixed cost shows in the second.
LONG_STEPS, SHORT_STEPS = 2048, 128

Weights = dict[str, Any]
Collector = Callable[[int], Iterator[object]]
"""Yields each time that `ACTORS` rollouts of so many steps are done."""


_rng = np.random.default_rng(0)
_FIRST_WEIGHTS = {
    "hidden": _rng.normal(size=(4, HIDDEN)).astype(np.float32),
    "output": _rng.normal(size=HIDDEN).astype(np.float32) / HIDDEN,
}


def weights_of(version: int) -> Weights:
    return _FIRST_WEIGHTS | {"version": version}


def act(weights: Weights, observation: Any, noise: Any) -> Any:
    """For one observation, or for a batch of them."""
    return (np.tanh(observation @ weights["hidden"]) @ weights["output"] > noise).astype(np.int64)


def play(
    steps: int, latest: Callable[[], Weights], index: int, rng: np.random.Generator
) -> Iterator[dict[str, Any]]:
    import gymnasium

    env = gymnasium.make("CartPole-v1")
    observation, _ = env.reset(seed=index)
    while True:
        weights, observations = latest(), np.empty((steps, 4), np.float32)
        actions, rewards = np.empty(steps, np.int64), np.empty(steps, np.float32)
        for t, noise in enumerate(rng.logistic(size=steps)):
            observations[t], actions[t] = observation, act(weights, observation, noise)
            observation, rewards[t], terminated, truncated, _ = env.step(actions[t])
            if terminated or truncated:
                observation, _ = env.reset()
        yield {"obs": observations, "action": actions, "reward": rewards, "of": weights["version"]}


def headrace(steps: int) -> Iterator[object]:
    import headrace as hr

    policy = hr.Shared(weights_of(0))
    actors = hr.actors(partial(play, steps, policy.get), ACTORS, policy=policy, lag=0)
    for version, batch in enumerate(actors.batch(ACTORS).prefetch()):
        if batch["of"].tolist() != [version] * ACTORS:
            raise WrongOutput(f"rollouts of the versions {batch['of']} came at {version}")
        policy.set(weights_of(version + 1))
        yield batch


def gymnasium_vector(mode: str, steps: int) -> Iterator[object]:
    """The policy runs once for all environments, and they write into shared memory."""
    import gymnasium

    envs = gymnasium.make_vec("CartPole-v1", ACTORS, mode, {"copy": False})
    (observation, _), rng = envs.reset(seed=0), np.random.default_rng(0)
    for version in itertools.count():
        weights, observations = weights_of(version), np.empty((steps, ACTORS, 4), np.float32)
        actions, rewards = np.empty((steps, ACTORS), np.int64), np.empty((steps, ACTORS))
        for t, noise in enumerate(rng.logistic(size=(steps, ACTORS))):
            observations[t], actions[t] = observation, act(weights, observation, noise)
            observation, rewards[t], *_ = envs.step(actions[t])
        yield observations, actions, rewards


def unconnected(steps: int) -> Iterator[object]:
    """A process for each core plays with fixed weights. It waits for nothing, and only counts."""
    context, cores = multiprocessing.get_context("fork"), len(os.sched_getaffinity(0))
    counts = context.RawArray("q", cores)

    def count(index: int) -> None:
        for _ in play(steps, partial(weights_of, 0), index, np.random.default_rng(index)):
            counts[index] += 1

    for index in range(cores):
        context.Process(target=count, args=(index,), daemon=True).start()
    for due in itertools.count(ACTORS, ACTORS):
        while sum(counts) < due:
            time.sleep(0.01)
        yield None


def measure(steps: int, collector: Collector, _: None, seconds: float) -> float:
    return steady_rate(collector(steps), 2 * seconds).rate * ACTORS * steps


def _workload(name: str, steps: int, *, must: float | None) -> Workload[Collector]:
    return Workload(
        name=name,
        summary=f"{ACTORS} actors with lag=0 play {steps} steps of CartPole for each version of a "
        f"policy of {HIDDEN} hidden units. The trainer sets the next version at once.",
        unit="environment steps/s",
        contenders={
            "headrace": headrace,
            "AsyncVectorEnv": partial(gymnasium_vector, "async"),
            "SyncVectorEnv": partial(gymnasium_vector, "sync"),
            "unconnected": unconnected,
        },
        measure=partial(measure, steps),
        targets=[
            Target("headrace", ("AsyncVectorEnv",), must=2),
            Target("headrace", ("SyncVectorEnv",)),
            Target("headrace", ("unconnected",), must=must, aim=0.95),
        ],
    )


ON_POLICY = _workload("actors", LONG_STEPS, must=0.85)
SHORT = _workload("actors-short", SHORT_STEPS, must=None)
