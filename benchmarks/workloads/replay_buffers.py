"""The replay buffers that `replay` compares, each behind the same three calls.

A batch is an observation, the next one, an action, a reward and whether the episode has ended. An
observation of frames is a stack of them, oldest first.
"""

from typing import Any, NamedTuple

import numpy as np

BATCH, EXPONENT, BETA = 256, 0.6, 0.4


class Steps(NamedTuple):
    """Episodes end to end. A step's reward is its row, by which a batch is checked."""

    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    is_last: np.ndarray
    stack: int

    def windows(self) -> np.ndarray:
        """For each step, the rows of its stack and then of the next step, within its episode."""
        rows, ends = np.arange(len(self.obs)), np.flatnonzero(self.is_last)
        episodes = ends.searchsorted(rows)
        first, last = np.append(0, ends + 1)[episodes, None], ends[episodes, None]
        return (rows[:, None] + np.arange(1 - self.stack, 2)).clip(first, last)


class Buffer:
    """It starts full. `prepared` gives a step as an environment would, before the clock runs."""

    def prepared(self, steps: Steps, window: np.ndarray) -> tuple[Any, ...]:
        row = window[-2]
        return steps.obs[row], *(column[row].item() for column in steps[1:4])

    def add(self, *step: Any) -> None:
        raise NotImplementedError

    def sample(self) -> tuple[Any, ...]:
        raise NotImplementedError

    def update(self, priorities: np.ndarray) -> None:
        """For the last batch."""
        raise NotImplementedError


class Headrace(Buffer):
    def __init__(self, steps: Steps, prioritised: bool) -> None:
        import headrace as hr

        self._replay = hr.Replay(len(steps.obs), priority=EXPONENT if prioritised else None)
        self._replay.add({name: getattr(steps, name) for name in Steps._fields[:4]})
        self._offsets = {"obs": range(1 - steps.stack, 2), "action": 0, "reward": 0, "is_last": 0}

    def add(self, obs: np.ndarray, action: int, reward: float, is_last: bool) -> None:
        step = {"obs": obs[None], "action": [action], "reward": [reward], "is_last": [is_last]}
        self._replay.add(step)

    def sample(self) -> tuple[Any, ...]:
        self._values = values = self._replay.sample(BATCH, self._offsets)[0]
        obs = values["obs"]
        return obs[:, :-1], obs[:, 1:], values["action"], values["reward"], values["is_last"]

    def update(self, priorities: np.ndarray) -> None:
        self._replay.update(self._values["id"], priorities)


class ByHand(Buffer):
    """One stream, each frame stored once, and no care for what the ring has overwritten."""

    def __init__(self, steps: Steps, prioritised: bool) -> None:
        self._columns = [column.copy() for column in steps[:4]]
        self._size, self._at, self._step = len(steps.obs), 0, 0
        self._history = np.arange(1 - steps.stack, 1)
        self._steps = np.arange(self._size) - steps.windows()[:, 0]
        self._rng, self._depth = np.random.default_rng(0), (self._size - 1).bit_length()
        self._tree = np.zeros(2 << self._depth) if prioritised else None
        if prioritised:
            self._rows = np.arange(self._size)
            self.update(np.ones(self._size))

    def add(self, *step: Any) -> None:
        for column, value in zip(self._columns, step, strict=True):
            column[self._at] = value
        self._steps[self._at] = self._step
        self._at, self._step = (self._at + 1) % self._size, 0 if step[-1] else self._step + 1

    def _draw(self) -> np.ndarray:
        if self._tree is None:
            return self._rng.integers(0, self._size, BATCH)
        points, nodes = self._rng.random(BATCH) * self._tree[1], np.ones(BATCH, int)
        for _ in range(self._depth):
            left = self._tree.take(2 * nodes)
            goes_right = points >= left
            points -= left * goes_right
            nodes = 2 * nodes + goes_right
        return nodes - (1 << self._depth)

    def sample(self) -> tuple[Any, ...]:
        self._rows = rows = self._draw()
        action, reward, is_last = (column.take(rows) for column in self._columns[1:])
        window = np.empty((BATCH, len(self._history) + 1), int)
        window[:, -1] = rows + ~is_last
        if len(self._history) == 1:
            window[:, 0] = rows
        else:
            window[:, :-1] = rows[:, None] + np.maximum(self._history, -self._steps[rows, None])
        obs = self._columns[0].take(window, axis=0, mode="wrap")
        return obs[:, :-1], obs[:, 1:], action, reward, is_last

    def update(self, priorities: np.ndarray) -> None:
        assert self._tree is not None
        nodes = self._rows + (1 << self._depth)
        self._tree[nodes] = priorities**EXPONENT
        for _ in range(self._depth):
            self._tree[nodes >> 1] = self._tree.take(nodes) + self._tree.take(nodes ^ 1)
            nodes >>= 1


class OfTransitions(Buffer):
    """It is given both stacks whole, as the wrappers of an environment make them."""

    def __init__(self) -> None:
        """By default glibc returns two batches of frames to the system, and faults them in again
        for the next. Having freed a larger block, it keeps them, which doubles these peers' rate.
        """
        np.empty(30_000_000, np.uint8)

    def prepared(self, steps: Steps, window: np.ndarray) -> tuple[Any, ...]:
        return steps.obs[window[:-1]], steps.obs[window[1:]], *super().prepared(steps, window)[1:]


class Cpprb(OfTransitions):
    """`next_of` and `stack_compress` would save memory, but are slower."""

    def __init__(self, steps: Steps, prioritised: bool) -> None:
        import cpprb

        super().__init__()
        obs = {"shape": (steps.stack, *steps.obs.shape[1:]), "dtype": steps.obs.dtype}
        fields = {"obs": obs, "next_obs": obs, "act": {"dtype": np.int64}, "rew": {}, "done": {}}
        self._options = {"beta": BETA} if prioritised else {}
        if prioritised:
            self._buffer = cpprb.PrioritizedReplayBuffer(len(steps.obs), fields, alpha=EXPONENT)
        else:
            self._buffer = cpprb.ReplayBuffer(len(steps.obs), fields)
        for windows in np.array_split(steps.windows(), 100):
            rest = (column[windows[:, -2]] for column in steps[1:4])
            self.add(steps.obs[windows[:, :-1]], steps.obs[windows[:, 1:]], *rest)

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, is_last: Any) -> None:
        self._buffer.add(obs=obs, next_obs=next_obs, act=action, rew=reward, done=is_last)

    def sample(self) -> tuple[Any, ...]:
        self._batch = batch = self._buffer.sample(BATCH, **self._options)
        return batch["obs"], batch["next_obs"], batch["act"], batch["rew"], batch["done"]

    def update(self, priorities: np.ndarray) -> None:
        self._buffer.update_priorities(self._batch["indexes"], priorities)


class StableBaselines(OfTransitions):
    """It has no priorities. Its copy into tensors is left out, as the others give arrays."""

    def __init__(self, steps: Steps, prioritised: bool) -> None:
        from gymnasium import spaces
        from stable_baselines3.common.buffers import ReplayBuffer

        super().__init__()
        space = spaces.Box(0, 255, (steps.stack, *steps.obs.shape[1:]), steps.obs.dtype.type)
        self._buffer = ReplayBuffer(
            len(steps.obs), space, spaces.Discrete(2), "cpu", handle_timeout_termination=False
        )
        self._buffer.to_torch = np.asarray
        for window in steps.windows():
            self.add(*self.prepared(steps, window))

    def prepared(self, steps: Steps, window: np.ndarray) -> tuple[Any, ...]:
        return tuple(np.asarray(each)[None] for each in super().prepared(steps, window))

    def add(self, *step: Any) -> None:
        self._buffer.add(*step, [{}])

    def sample(self) -> tuple[Any, ...]:
        obs, action, next_obs, is_last, reward = self._buffer.sample(BATCH)[:5]
        return obs, next_obs, action, reward, is_last
