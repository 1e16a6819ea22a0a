"""Which steps of the episodes are anchors, and the index that leads from a position to one."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from headrace.data.blocks import Block, raising
from headrace.data.keys import Array, Keys, Positions, extend, source_keys
from headrace.episodes.episode import SEGMENT, Episode
from headrace.episodes.media import steps_at
from headrace.support.arguments import refuse_numbers_as_mask, type_name
from headrace.support.errors import DataError
from headrace.support.tags import tagged

Where = Callable[[Episode], npt.ArrayLike]


@tagged("episodes.sampling.Reach")
class Reach(NamedTuple):
    """What a sample's offsets may not go beyond."""

    before: int = 0
    after: int = 0
    """So many steps on each side of an anchor have to be inside."""

    stops_at_seams: bool = False


class Choice(NamedTuple):
    length: int
    steps: Array | None
    """None if they are all that the reach allows."""

    seams: Array | None
    """The steps at which a new segment starts, if they matter."""


@tagged("_choose")
def choose(where: Where | None, paths: list[str], episode: Any) -> Choice:
    """Disk caches know it by its arguments, so it cannot take another."""
    return choose_within(Reach(), where, paths, episode)


def choose_within(reach: Reach, where: Where | None, paths: list[str], episode: Any) -> Choice:
    if not isinstance(episode, Episode):
        raise DataError(
            f"Expected an Episode, but got {type_name(episode)}. Group a table's rows with "
            "hr.series, or make one from each dict of columns with .map(hr.Episode)."
        )
    length, seams = len(episode), None
    if length:
        episode._schema.expand(paths)
    if reach.stops_at_seams and length and SEGMENT in episode._schema.numbers:
        seams = np.flatnonzero(episode[SEGMENT][1:] != episode[SEGMENT][:-1]) + 1
    is_trimmed = bool(reach.before or reach.after)
    if where is None and not (is_trimmed and reach.stops_at_seams):
        return Choice(length, None, seams)
    chosen = where(episode) if where and length else slice(None)
    if not isinstance(chosen, slice):
        if np.ndim(chosen) != 1:
            raise TypeError(
                "Expected where to return a mask of the episode's steps, their indices or a slice, "
                f"but got {type_name(chosen)} of shape {np.shape(chosen)}. To choose whole "
                "episodes, filter them first. For indices, use np.flatnonzero."
            )
        refuse_numbers_as_mask(np.asarray(chosen), length, may_repeat=False)
    steps = np.asarray(steps_at(chosen, length), np.int64)
    if is_trimmed:
        bounds = np.array([0, *(() if seams is None else seams), length])
        part = bounds.searchsorted(steps, "right")
        steps = steps[
            (steps - reach.before >= bounds[part - 1]) & (steps + reach.after < bounds[part])
        ]
    return Choice(length, steps.astype(np.uint32), seams)


class Located(NamedTuple):
    """Some anchors."""

    numbers: Positions
    """Of their episodes."""

    steps: Positions
    keys: Keys


class AnchorIndex(NamedTuple):
    keys: Keys
    firsts: Positions
    """The position of each episode's first sample, and then their number."""

    anchors: Positions
    """The same for anchors, of which a `limit` uses only some in each epoch."""

    steps: npt.NDArray[np.uint32] | int
    """Each anchor's step, or the step of each episode's first if the others follow it."""

    starts: Positions
    """With the steps numbered through all episodes: the first of each, and then their number."""

    cuts: Positions | None
    """`starts` with the seams among them, if offsets stop at any."""

    @classmethod
    def build(cls, reach: Reach, limit: int | None, blocks: Iterator[Block]) -> AnchorIndex:
        keys, chosen, seams = [np.empty(0, np.uint64)], [], {}
        lengths: list[int] = []
        for block in raising(blocks):
            keys.append(block.keys.copy())
            for length, own_steps, own_seams in block.rows():
                if own_steps is not None:
                    chosen.append(own_steps.copy())
                if own_seams is not None:
                    seams[len(lengths)] = own_seams.copy()
                lengths.append(length)
        starts = np.cumsum([0, *lengths])
        counts = np.maximum(np.diff(starts) - reach.before - reach.after, 0)
        if chosen:
            counts = np.array(list(map(len, chosen)))
        if starts[-1] and not counts.any() and reach.before + reach.after:
            logging.getLogger("headrace").warning(
                "steps has no sample: complete=True needs %d steps in a row, and the longest of "
                "its %d episodes has %d. Use fewer offsets, or a larger gap in hr.series.",
                *(reach.before + 1 + reach.after, len(lengths), max(lengths)),
            )
        anchors = np.cumsum([0, *counts.tolist()])
        firsts = anchors if limit is None else np.cumsum([0, *counts.clip(max=limit).tolist()])
        inner = [starts[number] + each for number, each in seams.items()]
        cuts = np.sort(np.concatenate([starts, *inner])) if inner else None
        steps = np.concatenate(chosen) if chosen else reach.before
        return cls(np.concatenate(keys), firsts, anchors, steps, starts, cuts)

    def locate(self, positions: Positions, draw: int | None) -> Located:
        """`draw` decides which anchors are used, if there is a limit."""
        numbers = self.firsts.searchsorted(positions, "right") - 1
        places, keys = positions - self.firsts[numbers], self.keys[numbers]
        if draw is not None:
            places = self._drawn(numbers, places, extend(draw, keys))
        if isinstance(self.steps, int):
            steps = places + self.steps
        else:
            steps = self.steps[self.anchors[numbers] + places].astype(np.int64)
        return Located(numbers, steps, extend(keys, source_keys(steps)))

    def _drawn(self, numbers: Positions, places: Positions, draws: Keys) -> Positions:
        """One anchor from each of so many stretches, so that they are distinct and well spread.

        The stretches cannot all be equally long. So they start at a random anchor and wrap around,
        which gives each anchor the same chance.
        """
        count, used = (each[numbers + 1] - each[numbers] for each in (self.anchors, self.firsts))
        low, high = places * count // used, (places + 1) * count // used
        within = _below(extend(draws, source_keys(places)), high - low)
        return np.where(used < count, (low + within + _below(draws, count)) % count, places)

    def bounds(self, located: Located) -> tuple[Positions | int, Positions]:
        """The first and the last step that each anchor's offsets may reach."""
        start = self.starts[located.numbers]
        if self.cuts is None:
            return 0, self.starts[located.numbers + 1] - start - 1
        part = self.cuts.searchsorted(start + located.steps, "right")
        return self.cuts[part - 1] - start, self.cuts[part] - start - 1


def _below(hashes: Keys, limits: Positions) -> Positions:
    return (hashes % limits.astype(np.uint64)).astype(np.int64)
