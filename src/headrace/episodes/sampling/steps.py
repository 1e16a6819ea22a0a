"""`anchors` and `steps`: every step of every episode, by position, so that they shuffle freely.

An anchor is a step from which a sample is made. A pre-pass counts the anchors of each episode, so
that a position leads to an episode and a step. A read opens those episodes, which are references
to their files, and fetches only the values that its samples need.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from headrace.api.dataset import Dataset, Indexed
from headrace.cache.memory import Cache
from headrace.data.blocks import Block, Columns, Rows, raising
from headrace.data.keys import Array, Keys, Positions, extend, source_keys
from headrace.episodes import columns as lazy
from headrace.episodes.episode import Episode, whole_numbers
from headrace.episodes.media import steps_at
from headrace.episodes.sampling.held import holding_video
from headrace.episodes.sampling.pool import StepSource
from headrace.graph.context.run import Run
from headrace.graph.node import Node, watch
from headrace.graph.prepass import PrePass, refuse_epoch_dependent
from headrace.graph.traits import Traits
from headrace.operators.calls.calling import ReadSizer, call_rows
from headrace.operators.calls.seeding import refuse_idle_seed, seed_argument
from headrace.operators.checks.recounting import Recount
from headrace.operators.mapping import Map
from headrace.operators.seeded_stages import SeededMap
from headrace.operators.sources import Items
from headrace.storage import Unreachable
from headrace.support.arguments import refuse_numbers_as_mask, stage_name, type_name, whole_number
from headrace.support.bounded_cache import BoundedCache
from headrace.support.errors import DataError
from headrace.support.tags import NODE, tagged

Where = Callable[[Episode], npt.ArrayLike]

# For each process. An open episode holds references and views, and none of what it has read.
OPEN_EPISODES = 4096


def anchors(
    episodes: Dataset[Episode] | Iterable[Episode],
    *,
    where: Where | None = None,
    seed: int | None = None,
) -> Indexed[tuple[Episode, int]]:
    """Each `(episode, t)`, to make any sample of your own from.

    `where(episode)` gives the mask or the indices of the steps to use. The stages of `episodes` run
    once for each episode, at first need, and never for each sample. So does `where`, for which
    `seed` sets the global generators: its choice is then the same in every run and on every rank.

    >>> episodes = [hr.Episode({"reward": [0, 1, 1]}), hr.Episode({"reward": [1]})]
    >>> [t for _, t in hr.anchors(episodes, where=lambda episode: episode["reward"] > 0)]
    [1, 2, 0]
    """
    return Indexed(Anchors("anchors", episodes, where, seed))


def steps(
    episodes: Dataset[Episode] | Iterable[Episode],
    offsets: Mapping[str, npt.ArrayLike] | None = None,
    *,
    where: Where | None = None,
    seed: int | None = None,
) -> Indexed[Any]:
    """Each step; or with `offsets`, each `(values, valid)`: two dicts by path, at `t + offset`.

    Steps beyond an episode's ends are clamped to them, and are false in `valid`. A sample reads and
    decodes only what it asks for. `where` and `seed` are as in `anchors`.

    With `shuffle(buffer=...)`, which suits video and remote data, samples come from a pool of
    episodes. Each is fetched once, and each frame of its video is decoded once.

    >>> episodes = [hr.Episode({"action": [1, 2, 3]})]
    >>> values, valid = hr.steps(episodes, {"action": range(3)})[1]
    >>> values["action"].tolist(), valid["action"].tolist()
    ([2, 3, 3], [True, True, False])
    """
    if offsets is None:
        return Indexed(Steps("steps", episodes, where, seed))
    return Indexed(Windows(episodes, offsets, where, seed))


class _AnchorIndex(NamedTuple):
    keys: Keys
    firsts: Positions
    """The position of each episode's first anchor, and then their number."""

    steps: npt.NDArray[np.uint32] | None
    """Each anchor's step, unless all steps are anchors."""

    @classmethod
    def build(cls, blocks: Iterator[Block]) -> _AnchorIndex:
        keys, chosen = [np.empty(0, np.uint64)], []
        for block in raising(blocks):
            keys.append(block.keys.copy())
            chosen += [each if isinstance(each, int) else each.copy() for each in block.rows()]
        counts = [each if isinstance(each, int) else len(each) for each in chosen]
        steps = np.concatenate(chosen) if chosen and not isinstance(chosen[0], int) else None
        return cls(np.concatenate(keys), np.cumsum([0, *counts]), steps)

    def locate(self, positions: Positions) -> tuple[Positions, Positions]:
        """The number of each one's episode, and its step there."""
        numbers = self.firsts.searchsorted(positions, "right") - 1
        if self.steps is None:
            return numbers, positions - self.firsts[numbers]
        return numbers, self.steps[positions].astype(np.int64)


def _choose(where: Where | None, paths: list[str], episode: Any) -> int | Array:
    if not isinstance(episode, Episode):
        raise DataError(
            f"Expected an Episode, but got {type_name(episode)}. "
            "Make one from a dict of columns with .map(hr.Episode)."
        )
    if len(episode):
        episode._schema.expand(paths)
    if where is None:
        return len(episode)
    if not len(episode):
        return np.zeros(0, np.uint32)
    chosen = where(episode)
    if not isinstance(chosen, slice):
        refuse_numbers_as_mask(np.asarray(chosen), len(episode), may_repeat=False)
    return np.asarray(steps_at(chosen, len(episode)), np.uint32)


@tagged("episodes.sampling.Anchors", f"{NODE} hidden=prepass _open _chooses _seed")
class Anchors(StepSource):
    traits = Traits(samples="by position")
    prepass: PrePass[_AnchorIndex]
    _seed: int | None = None

    def __init__(
        self,
        name: str,
        episodes: Any,
        where: Where | None,
        seed: int | None = None,
        paths: Iterable[str] = (),
    ) -> None:
        parent = _node_of(name, episodes)
        if parent.output.endless:
            raise ValueError(f"{name} expected episodes with an end. Repeat after {name}.")
        refuse_epoch_dependent(parent, name)
        counted, forget = parent, []
        if not parent.output.in_memory:
            parent = Cache(parent)
            forget.append(parent.prepass.forget)
        super().__init__(name, parent)
        refuse_idle_seed(seed, where, name, "where")
        if seed is not None:
            self._seed = whole_number(seed, f"the seed of {name}")
        choose = functools.partial(_choose, where, list(paths))
        chooser = Map(parent, choose) if seed is None else SeededMap(parent, choose, seed)
        chooser.rename(name if where is None else stage_name(name, where))
        self.prepass = PrePass("Counting steps", chooser, _AnchorIndex.build)
        self._open: BoundedCache[Episode] = BoundedCache(OPEN_EPISODES)
        forget += self.prepass.forget, self._open.clear
        watch(self, Recount(name, counted, forget))
        self._chooses = where is not None

    def arguments(self) -> dict[str, Any]:
        return {"where": True, **seed_argument(self._seed)} if self._chooses else {}

    def length(self) -> int:
        return int(self.prepass.result().firsts[-1])

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        return self._read(positions, run, None)

    def _read(self, positions: Positions, run: Run, pooled: Episode | None) -> Iterator[Block]:
        """`pooled` stands in for the episode that all of `positions` lie in."""
        index, sizer = self.prepass.result(), ReadSizer(run)
        for part in sizer.parts(positions):
            numbers, steps = index.locate(part)
            keys = extend(index.keys[numbers], source_keys(steps))
            episodes = (
                [pooled] * len(part)
                if pooled is not None
                else self._episodes(numbers.tolist(), run)
            )
            blocks = list(self._samples(episodes, steps, keys, run))
            sizer.measure(blocks)
            while blocks:
                yield blocks.pop(0)

    def _episodes(self, numbers: list[int], run: Run) -> list[Episode]:
        found: dict[int, Any] = {number: self._open.find(number) for number in numbers}
        if missing := [number for number, episode in found.items() if episode is None]:
            blocks = self.parent.read(np.array(missing), run.wanting(1))
            read = [episode for block in blocks for episode in block.rows()]
            found |= {n: self._open.put(n, each) for n, each in zip(missing, read, strict=True)}
        return [found[number] for number in numbers]

    def _samples(
        self, episodes: list[Episode], steps: Positions, keys: Keys, run: Run
    ) -> Iterable[Block]:
        return [Rows(list(zip(episodes, steps.tolist(), strict=True)), keys)]


@tagged("episodes.sampling.Steps", f"{NODE} hidden=prepass _open _chooses _seed")
class Steps(Anchors):
    def columns_read(self, number: int, run: Run) -> Iterable[lazy.Column]:
        [episode] = self._episodes([number], run)
        return episode.keep(list(self._by_column(episode)))._columns

    def _by_column(self, episode: Episode) -> dict[str, Positions]:
        """The offsets at which a sample reads each column."""
        return dict.fromkeys(episode.paths, np.zeros(1, np.int64))

    def read_pooled(self, number: int, positions: Positions, run: Run) -> Iterator[Block]:
        [episode] = self._episodes([number], run)
        _, steps = self.prepass.result().locate(positions)
        return self._read(positions, run, holding_video(episode, steps, self._by_column(episode)))

    def _samples(
        self, episodes: list[Episode], steps: Positions, keys: Keys, run: Run
    ) -> Iterable[Block]:
        [pairs] = super()._samples(episodes, steps, keys, run)
        return call_rows(self.name, self._sample, pairs, run)

    def _sample(self, anchor: tuple[Episode, int]) -> Any:
        return anchor[0][anchor[1]]


@tagged("episodes.sampling.Windows", f"_offsets {NODE} hidden=prepass _open _chooses _seed")
class Windows(Steps):
    def __init__(
        self,
        episodes: Any,
        offsets: Mapping[str, Any],
        where: Where | None,
        seed: int | None = None,
    ) -> None:
        if not isinstance(offsets, Mapping) or not offsets:
            raise TypeError(
                'steps expected offsets by path, such as {"action": range(16)}, but got '
                f"{'none' if isinstance(offsets, Mapping) else type_name(offsets)}."
            )
        self._offsets = {
            path: whole_numbers(each, f"the offsets of {path!r}").copy()
            for path, each in offsets.items()
        }
        super().__init__("steps", episodes, where, seed, offsets)

    def arguments(self) -> dict[str, Any]:
        offsets = {path: each.tolist() for path, each in self._offsets.items()}
        return {"offsets": offsets, **super().arguments()}

    def _by_column(self, episode: Episode) -> dict[str, Positions]:
        """A column's own offsets count for more than those of its group."""
        groups_first = sorted(self._offsets, key=len)
        chosen = {p: self._offsets[g] for g in groups_first for p in episode._schema.expand(g)}
        return {path: chosen[path] for path in episode._schema.expand(self._offsets)}

    def _sample(self, anchor: tuple[Episode, int]) -> Any:
        episode, step = anchor
        values: dict[str, Array] = {}
        valid = {}
        for path, offsets in self._by_column(episode).items():
            found, valid[path] = episode.at(step + offsets, path)
            values |= found
        return values, valid

    def _samples(
        self, episodes: list[Episode], steps: Positions, keys: Keys, run: Run
    ) -> Iterable[Block]:
        try:
            if block := self._by_columns(episodes, steps, keys):
                return [block]
        except Unreachable:
            raise  # it has been tried often enough
        except Exception:
            pass  # one by one, the samples at fault are found
        return super()._samples(episodes, steps, keys, run)

    def _by_columns(self, episodes: list[Episode], steps: Positions, keys: Keys) -> Block | None:
        """All samples at once, each read straight into its place; None if they are not alike."""
        schema = episodes[0]._schema
        if any(episode._schema is not schema for episode in episodes):
            return None
        offsets = self._by_column(episodes[0])
        columns = {p: [each._columns[schema.numbers[p]] for each in episodes] for p in offsets}
        for sources in columns.values():
            layouts = set(map(lazy.layout_of, sources))
            if len(layouts) > 1 or None in layouts.pop().shape:
                return None
        last = np.array([episode._length - 1 for episode in episodes])[:, None]
        values, valid = {}, {}
        for path, sources in columns.items():
            shape = len(steps), *offsets[path].shape
            wanted = steps[:, None] + offsets[path].ravel()
            clamped = np.minimum(np.maximum(wanted, 0), last)
            values[path] = _gathered(sources, clamped, shape)
            valid[path] = (clamped == wanted).reshape(shape)
        return Columns.from_tree((values, valid), keys)


def _gathered(sources: list[lazy.Column], steps: Positions, shape: tuple[int, ...]) -> Array:
    layout: Any = lazy.layout_of(sources[0])
    result = np.empty(shape + layout.shape, layout.dtype)
    if steps.size:
        lazy.take_each_into(sources, steps, result.reshape(steps.shape + layout.shape))
    result.flags.writeable = False
    return result


def _node_of(name: str, episodes: Any) -> Node:
    if isinstance(episodes, Dataset):
        return episodes._node
    if isinstance(episodes, Episode):
        return Items("source", [episodes])
    if isinstance(episodes, list | tuple):
        return Items("source", episodes).hashed_as_a_tuple()
    raise TypeError(
        f"{name} expected a dataset or a list of episodes, but got {type_name(episodes)}."
    )
