"""`replay`: batches from a replay buffer, alone, with priorities, and in a DQN's loop."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from benchmarks import peers
from benchmarks.harness.checks import require
from benchmarks.harness.timing import steady_rate
from benchmarks.harness.workload import Target, Workload
from benchmarks.workloads import replay_buffers as buffers
from benchmarks.workloads.replay_buffers import BATCH, Buffer, Steps

CARTPOLE_STEPS, FRAMES, STACK, ADDS = 200_000, 20_000, 4, 4
EPISODES_IN_THE_LOOP = 10


class Job(NamedTuple):
    buffer: type[Buffer]
    has_frames: bool
    kind: str


def generate(has_frames: bool) -> Steps:
    rng, count = np.random.default_rng(0), FRAMES if has_frames else CARTPOLE_STEPS
    if has_frames:
        obs = rng.integers(0, 256, (count, 84, 84), np.uint8)
    else:
        obs = rng.standard_normal((count, 4), np.float32)
    is_last = rng.random(count) < 1 / 200
    is_last[-1] = True
    rewards = np.arange(count, dtype=float)
    return Steps(obs, rng.integers(0, 2, count), rewards, is_last, STACK if has_frames else 1)


def batches(buffer: Buffer, kind: str, steps: Steps) -> Iterator[Any]:
    rows = np.flatnonzero(steps.is_last)[EPISODES_IN_THE_LOOP - 1] + 1
    coming = itertools.cycle([buffer.prepared(steps, each) for each in steps.windows()[:rows]])
    errors = itertools.cycle(np.random.default_rng(0).exponential(size=(100, BATCH)))
    while True:
        for _ in range(ADDS if kind == "loop" else 0):
            buffer.add(*next(coming))
        batch = buffer.sample()
        if kind == "prioritised":
            buffer.update(next(errors))
        yield batch


def measure(job: Job, _: None, seconds: float) -> float:
    steps = generate(job.has_frames)
    made = batches(job.buffer(steps, job.kind == "prioritised"), job.kind, steps)
    rate = steady_rate(made, seconds).rate * BATCH
    batch = next(made)
    rows = batch[3].ravel().astype(int)
    require(len(set(rows)) > BATCH / 2, "the samples are barely random")
    obs = steps.obs[steps.windows()[rows]]
    expected = obs[:, :-1], obs[:, 1:], *(column[rows] for column in steps[1:4])
    wrong = np.zeros(BATCH, bool)
    for got, wanted in zip(batch, expected, strict=True):
        wrong |= (got.reshape(BATCH, -1) != wanted.reshape(BATCH, -1)).any(axis=1)
    # The ring by hand may draw a step that is next to where it writes.
    require(wrong.sum() <= 2 * (job.buffer is buffers.ByHand), "a sample has wrong values")
    return rate


_BUFFERS = {
    "headrace": buffers.Headrace,
    "cpprb": buffers.Cpprb,
    "sb3": buffers.StableBaselines,
    "numpy": buffers.ByHand,
}
_JOBS = {
    f"{'frames-' * has_frames}{kind}": (has_frames, kind)
    for has_frames in (False, True)
    for kind in ("uniform", "prioritised", "loop")
}
_CONTENDERS = {
    f"{name}-{job}": Job(buffer, has_frames, kind)
    for job, (has_frames, kind) in _JOBS.items()
    for name, buffer in _BUFFERS.items()
    if name != "sb3" or kind == "loop"
}
_PEERS = {buffers.Cpprb: peers.CPPRB, buffers.StableBaselines: peers.STABLE_BASELINES}

REPLAY: Workload[Job] = Workload(
    name="replay",
    summary=f"Batches of {BATCH} from {CARTPOLE_STEPS:,} steps of CartPole's shape, and from "
    f"{FRAMES:,} frames of 84x84 in stacks of {STACK}: uniform; prioritised, with the update; and "
    f"in a loop with {ADDS} adds for each. Headrace and NumPy give the two stacks as views of "
    f"{STACK + 1} frames.",
    unit="samples/s",
    contenders=_CONTENDERS,
    measure=measure,
    targets=[
        Target(f"headrace-{job}", (f"cpprb-{job}", f"sb3-{job}"), must=1.5, aim=4)
        if kind == "loop"
        else Target(f"headrace-{job}", (f"cpprb-{job}",), must=1, aim=2)
        for job, (_, kind) in _JOBS.items()
    ],
    needs={name: _PEERS[job.buffer] for name, job in _CONTENDERS.items() if job.buffer in _PEERS},
    in_turns=False,  # The buffers of frames would take 7 GB together.
)
