"""The video of a pooled episode, whose frames are each decoded once.

A frame can be decoded only after those before it, back to a key frame. So the first sample that
needs a frame decodes its whole group, in order, and the others are held until their samples come.
The pool knows all of an episode's samples beforehand, so a frame is dropped after its last use, and
one that no sample needs is never converted.

Decoding the whole episode when it opens would cost the same. But the first batch would then wait
for 32 episodes, and each later episode would stall all workers, as the streams take turns.
"""

import contextlib
import functools
import time
from typing import cast

import numpy as np

from headrace.data.keys import Array, Positions
from headrace.episodes.columns import LazyColumn, StepLayout, groups_of
from headrace.episodes.episode import Episode, assembled
from headrace.episodes.file_columns import FilledColumn
from headrace.episodes.sampling.pool import POOLED_EPISODES
from headrace.support.errors import DataError
from headrace.support.system.machine import available_memory, local_ranks, total_memory

_FRAMES_AT_ONCE = 16

HELD_SHARE = 1 / 4
"""Of the machine's memory, the most that all pooled episodes of all its ranks hold in frames."""

SPARED_SHARE = 1 / 8
"""With less of it free, nothing more is held. A mixture may have many pools, which do not know of
each other."""

_LOOKS_PER_SECOND = 10


def holding_video(episode: Episode, steps: Positions, offsets: dict[str, Positions]) -> Episode:
    """The episode, for samples at `steps` that read each column at its `offsets`."""
    columns, numbers = list(episode._columns), episode._schema.numbers
    found = {path: groups_of(columns[numbers[path]]) for path in offsets}
    videos = {path: groups for path, groups in found.items() if groups is not None}
    if not videos:
        return episode
    share = int(HELD_SHARE * total_memory() / local_ranks() / POOLED_EPISODES / len(videos))
    for path, groups in videos.items():
        video = cast(LazyColumn, columns[numbers[path]])
        if None not in video.layout.shape:
            read = np.add.outer(steps, offsets[path]).clip(0, len(episode) - 1)
            uses = np.bincount(read.ravel(), minlength=len(episode))
            columns[numbers[path]] = HeldFrames(video, groups, uses, share)
    return assembled(episode._schema, columns, len(episode), episode._latest_meta())


@functools.lru_cache(1)
def _is_memory_short(moment: int) -> bool:
    return available_memory() < SPARED_SHARE * total_memory()


class HeldFrames(FilledColumn):
    """It gives what `video` gives. Unlike other columns it changes, and serves one thread.

    `groups` are those of `video`, and `uses` says how often each step will be read.
    """

    __slots__ = ("_frames", "_groups", "_most_frames", "_uses", "_video")

    is_media = True

    def __init__(
        self, video: LazyColumn, groups: Positions, uses: Positions, most_bytes: int
    ) -> None:
        self._video = video
        self._groups = groups
        self._uses = uses
        self._most_frames = most_bytes // max(1, video.layout.nbytes)
        self._frames: dict[int, Array] = {}

    def __len__(self) -> int:
        return len(self._video)

    @property
    def layout(self) -> StepLayout:
        return self._video.layout

    def take_into(self, steps: Positions, out: Array) -> None:
        frames, asked = self._frames, steps.tolist()
        most = (
            0 if _is_memory_short(int(time.monotonic() * _LOOKS_PER_SECOND)) else self._most_frames
        )
        if missing := {step for step in asked if step not in frames}:
            self._decode(np.array(sorted(missing)), most)
        for place, step in enumerate(asked):
            out[place] = frames[step]
        np.subtract.at(self._uses, steps, 1)
        for step in set(asked):
            if self._uses[step] <= 0 or (step in missing and len(frames) > most):
                del frames[step]

    def _decode(self, steps: Positions, most: int) -> None:
        groups = np.unique(self._groups[steps])[:, None]
        is_wanted = (self._groups == groups).any(axis=0) & (self._uses > 0)
        is_wanted[[*self._frames, *steps]] = False
        room = max(0, most - len(self._frames) - len(steps))
        if len(others := np.flatnonzero(is_wanted)[:room]):
            # A damaged frame must fail only the samples that would fail without a pool.
            with contextlib.suppress(DataError):
                return self._hold(np.union1d(steps, others))
        return self._hold(steps)

    def _hold(self, steps: Positions) -> None:
        """Each is copied, or one frame would keep the memory of all that were decoded with it."""
        for start in range(0, len(steps), _FRAMES_AT_ONCE):
            some = steps[start : start + _FRAMES_AT_ONCE]
            copies = map(np.copy, self._video.take(some))
            self._frames.update(zip(some.tolist(), copies, strict=True))
