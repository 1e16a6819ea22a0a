"""`Replay`: the signatures, the docstrings and the checks of arguments."""

from __future__ import annotations

import itertools
import math
import numbers
import os
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from headrace.api.dataset import Dataset, Indexed
from headrace.api.sources import source
from headrace.episodes import _replay
from headrace.episodes.episode import Episode, assembled, whole_numbers
from headrace.episodes.replay import saving
from headrace.episodes.replay.columns import RingColumns, arrays_of
from headrace.episodes.replay.drawing import Sample, Sampler, key_of
from headrace.episodes.replay.ring import Ring, RingOptions
from headrace.episodes.replay.source import NO_ID, ReplaySteps
from headrace.graph.context import origin
from headrace.graph.context.scope import active_scope
from headrace.support.arguments import type_name, whole_number
from headrace.support.errors import DataError
from headrace.support.system.machine import available_memory
from headrace.support.wording import format_bytes

_MOST_SAMPLERS = 64

_PROCESS = 1 << 31
"""It marks the number of a writer that is a process, and no actor."""


class Replay:
    """A ring of the latest `capacity` steps, in memory that the trainer and its workers share.

    Each step is stored once: offsets give frame stacks, next observations and n-step rewards. With
    `priority`, steps are drawn in proportion to their priorities to that power.

    >>> replay = hr.Replay(1000)
    >>> replay.add({"obs": [1.0, 2.0, 3.0], "action": [0, 1, 0]})
    >>> values, valid = replay.sample(32, {"obs": [0, 1], "action": 0})
    >>> len(replay), values["obs"].shape, valid["obs"].shape
    (3, (32, 2), (32, 2))
    """

    def __init__(self, capacity: int, *, priority: float | None = None, seed: int = 0) -> None:
        self._set(Ring(_options(capacity, priority, seed)))

    def _set(self, ring: Ring) -> None:
        self._ring = ring
        self._samplers: dict[Hashable, Sampler] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _over, (self._ring,)

    def __len__(self) -> int:
        return len(self._ring)

    def __repr__(self) -> str:
        return f"<Replay of {len(self):,} of {self._ring.options.capacity:,} steps>"

    def add(self, steps: Episode | Mapping[str, Any], *, stream: int = 0) -> None:
        """Copies an `Episode` or a dict of columns in, over the oldest steps.

        They continue the episode of `stream`, so give each environment its own number. An episode
        ends at a true `is_last`, or with no such column, with the call. A true `is_first` always
        starts a new one, and with no such column, so does a restart of `hr.actors`. So does an
        `Episode` whose `meta` differs from that of the one before.

        >>> replay = hr.Replay(1000)
        >>> replay.add({"obs": [1, 2], "is_last": [False, False]}, stream=0)
        >>> replay.add({"obs": [7], "is_last": [False]}, stream=1)
        >>> replay.add({"obs": [3], "is_last": [True]}, stream=0)
        >>> [episode["obs"].tolist() for episode in replay.episodes()]
        [[1, 2, 3]]
        """
        writer = self._writer(stream)
        too_long = self._ring.native.add(steps, stream, writer)
        if too_long is None:
            too_long = self._add_checked(steps, stream, writer)
        if too_long == _replay.CONTESTED:
            raise DataError(
                f"Expected one actor or process to add all of an episode, but another has added to "
                f"stream {stream} in the middle of one. Give each environment its own stream, as "
                "in add(steps, stream=index). Do not add from a map, whose calls have no order."
            )
        if too_long:
            raise DataError(
                f"Expected episodes that fit into the Replay's {self._ring.options.capacity:,} "
                f"steps, but one of stream {stream} would have {too_long:,}. Raise the capacity, "
                "or end episodes sooner with a true is_last."
            )

    def _writer(self, stream: int) -> int:
        """A number for the caller, whose upper half changes when that starts again."""
        if (actor := origin.ACTOR.get()) is not None:
            return actor.writer
        if (scope := active_scope()) and scope.epoch and self._ring.needs_watching():
            return scope.epoch % (1 << 32) << 32 | _PROCESS | os.getpid()
        if origin.latest:
            self._ring.follow_actors(_stream_number(stream))
        else:
            self._ring.restarts.own_streams.add(_stream_number(stream))
        return _PROCESS | os.getpid()

    def _add_checked(self, steps: object, stream: int, writer: int) -> int | None:
        ring, number = self._ring, _stream_number(stream)
        # A number of NumPy's as the stream is no reason to copy the columns.
        if (
            number is not stream
            and (too_long := ring.native.add(steps, number, writer)) is not None
        ):
            return too_long
        if (arrays := arrays_of(steps)) is None:
            return 0
        if isinstance(steps, Episode) and "is_last" in steps:
            ring.follow_meta(number, steps.meta)
        columns = ring.columns() or ring.define(RingColumns.of(arrays))
        too_long = ring.native.add(columns.checked(arrays), number, writer)
        assert too_long is not None
        return too_long

    def sample(self, n: int, offsets: Mapping[str, npt.ArrayLike]) -> Sample:
        """One batch of `(values, valid)` from `n` draws: two dicts by path, at `t + offset`.

        As in `hr.steps`, offsets beyond an episode's ends are clamped, and false in `valid`. A step
        is not drawn while its offsets reach one that is overwritten or has not been added yet.
        With `priority`, `values` also has each draw's `id` and `probability`.

        >>> replay = hr.Replay(1000)
        >>> replay.add({"obs": [5, 6], "is_last": [False, False]})
        >>> values, valid = replay.sample(1, {"obs": [-1, 0, 1]})
        >>> values["obs"].tolist(), valid["obs"].tolist()
        ([[5, 5, 6]], [[False, True, True]])
        """
        if type(n) is not int or n < 1:
            n = whole_number(n, "the number of samples", 1)
        key = key_of(offsets) if type(offsets) is dict else None
        if (sampler := self._samplers.get(key)) is None:
            sampler = Sampler(self._ring, offsets, "sample")
            if len(self._samplers) >= _MOST_SAMPLERS:
                self._samplers.clear()
            if key is not None:
                self._samplers[key] = sampler
        if (batch := sampler.draw(n)) is None:
            raise DataError(
                f"sample expected a step to draw, but {sampler.why_none()}. Add more steps first, "
                "or read steps(offsets), which waits for them."
            )
        return batch

    def steps(self, offsets: Mapping[str, npt.ArrayLike], *, minimum: int = 1) -> Dataset[Any]:
        """The draws of `sample` as an endless dataset, which waits until `minimum` steps are held.

        It is live: each read draws anew from what the ring holds then, also after a restore.

        >>> replay = hr.Replay(1000)
        >>> replay.add({"obs": [1.0, 2.0, 3.0]})
        >>> with replay.steps({"obs": [0, 1]}).batch(8).prefetch() as loader:
        ...     values, valid = next(iter(loader))
        >>> values["obs"].shape
        (8, 2)
        """
        least, capacity = whole_number(minimum, "the minimum of steps", 1), self._ring.options[0]
        if least > capacity:
            raise ValueError(
                f"steps expected a minimum of at most the capacity, {capacity:,}, but got "
                f"{least:,}, for which it would wait for ever."
            )
        return Dataset(ReplaySteps(Sampler(self._ring, offsets, "steps"), least))

    def update(self, ids: npt.ArrayLike, priorities: npt.ArrayLike) -> None:
        """Sets the priorities of the steps with these ids. A step of priority 0 is not drawn.

        It ignores steps that are overwritten, and the id -1 of samples that were mixed in.

        >>> replay = hr.Replay(1000, priority=1)
        >>> replay.add({"obs": [5, 6]})
        >>> replay.update([0, 1], [0, 2.5])
        >>> replay.sample(2, {"obs": 0})[0]
        {'obs': array([6, 6]), 'id': array([1, 1]), 'probability': array([1., 1.])}
        """
        if self._ring.options.priority is None:
            raise TypeError(
                "update expected a Replay with priorities, but this one has none. Make it with an "
                "exponent, such as priority=0.6."
            )
        ids, given = whole_numbers(ids, "the ids of update").ravel(), np.asarray(priorities)
        if given.dtype.kind not in "biuf":
            raise TypeError(f"Expected numbers as the priorities of update, but got {given.dtype}.")
        if given.ndim and given.size != len(ids):
            raise ValueError(
                f"update expected a priority for each of {len(ids):,} ids, but got {given.shape}."
            )
        given = given.ravel() if given.ndim else np.full(len(ids), given)
        if (at := self._ring.native.update(ids, given)) is None:
            return
        if not NO_ID <= ids[at] < self._ring.native.span()[1]:
            raise ValueError(
                f"update expected ids that this Replay has given, but got {ids[at]} at index {at}. "
                'Pass values["id"] of its own samples.'
            )
        fix = "Pass abs(error)." if given[at] < 0 else "Check whether training has diverged."
        raise ValueError(
            f"update expected finite priorities of 0 or more, but got {given[at]} at index {at}, "
            f"and has changed none. {fix}"
        )

    def episodes(self) -> Indexed[Episode]:
        """A copy of the finished episodes that are held whole, in the order of their starts.

        >>> replay = hr.Replay(4)
        >>> replay.add({"obs": [1, 2, 3]})
        >>> replay.add({"obs": [4, 5]})
        >>> [episode["obs"].tolist() for episode in replay.episodes()]
        [[4, 5]]
        """
        native = self._ring.native
        ids, lengths = native.finished()
        if (columns := self._ring.columns()) is None:
            return source([])
        if (nbytes := len(ids) * columns.row_bytes) > (room := available_memory()):
            raise MemoryError(
                f"episodes needs {format_bytes(nbytes)} for its copy, but {format_bytes(room)} is "
                "available. Keep the Replay with save, and load it where there is more memory."
            )
        arrays = [native.take(number, ids) for number in range(len(columns.layouts))]
        oldest, _ = native.span()  # Others may have added steps during the copy.
        return source(
            [
                assembled(columns.schema, [array[start:stop] for array in arrays], stop - start, {})
                for start, stop in itertools.pairwise([0, *lengths.cumsum().tolist()])
                if ids[start] >= oldest
            ]
        )

    def save(self, dir: str | os.PathLike[str]) -> None:
        """Writes it into a folder, where it replaces an earlier one at once or not at all.

        Other processes wait while its steps are copied out.

        >>> hr.Replay(1000).save("replay")
        """
        saving.save(self._ring, Path(dir))

    @staticmethod
    def load(dir: str | os.PathLike[str]) -> Replay:
        """The saved one, with its ids and priorities.

        Environments rarely outlive a restart, so unfinished episodes are cut off where they were.
        With a column `is_first`, they go on unless that says otherwise.

        >>> replay = hr.Replay(1000)
        >>> replay.add({"obs": [1, 2, 3]})
        >>> replay.save("replay")
        >>> hr.Replay.load("replay")
        <Replay of 3 of 1,000 steps>
        """
        return _over(saving.load(Path(dir), _options))


def _stream_number(stream: object) -> int:
    if type(stream) is int and 0 <= stream < _replay.MOST_STREAMS:
        return stream
    number = whole_number(stream, "the stream of add", 0)
    if number >= _replay.MOST_STREAMS:
        raise ValueError(
            f"Expected a stream below {_replay.MOST_STREAMS:,}, but add got {number:,}. Number "
            "the environments from 0."
        )
    return number


def _over(ring: Ring) -> Replay:
    replay = Replay.__new__(Replay)
    replay._set(ring)
    return replay


def _options(capacity: Any, priority: Any, seed: Any) -> RingOptions:
    steps = whole_number(capacity, "the capacity of a Replay", 1)
    if steps > _replay.MOST_STEPS:
        raise ValueError(
            f"Expected a capacity of at most {_replay.MOST_STEPS:,} steps, but got {steps:,}."
        )
    if priority is not None:
        if isinstance(priority, bool) or not isinstance(priority, numbers.Real):
            raise TypeError(
                f"Expected an exponent such as 0.6 as priority, but got {type_name(priority)}."
            )
        if not 0 <= (priority := float(priority)) < math.inf:
            raise ValueError(f"Expected an exponent of 0 or more as priority, but got {priority}.")
    return RingOptions(steps, priority, whole_number(seed, "the seed of a Replay"))
