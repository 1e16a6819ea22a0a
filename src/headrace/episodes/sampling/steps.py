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
from headrace.data.blocks import Block, Columns, Rows
from headrace.data.keys import Array, Positions, hash_ints
from headrace.episodes import columns as lazy
from headrace.episodes.episode import Episode, whole_numbers
from headrace.episodes.fields import Schema
from headrace.episodes.sampling.choosing import (
    AnchorIndex,
    Located,
    Reach,
    Where,
    choose,
    choose_within,
)
from headrace.episodes.sampling.flat import FlatColumns, flatten
from headrace.episodes.sampling.held import holding_video
from headrace.episodes.sampling.pool import StepSource
from headrace.graph.context.run import PREPASS_EPOCH, Run
from headrace.graph.context.scope import Scope
from headrace.graph.node import ENDLESS, Node, draw_random_numbers, watch
from headrace.graph.prepass import PrePass, refuse_epoch_dependent
from headrace.graph.traits import Traits
from headrace.operators.calls.calling import ReadSizer, call_rows
from headrace.operators.calls.seeding import refuse_idle_seed, seed_argument
from headrace.operators.checks.recounting import Recount
from headrace.operators.mapping import Map
from headrace.operators.seeded_stages import SeededMap
from headrace.operators.sources import Items
from headrace.storage import Unreachable
from headrace.support.arguments import stage_name, type_name, whole_number
from headrace.support.bounded_cache import BoundedCache
from headrace.support.tags import NODE, tagged

_Episodes = Callable[[], list[Episode]]
"""Opens the episode of each of some anchors. Flat columns need none of them."""

_LIMIT_TAG = 4  # It keeps these draws apart from those of a shuffle with the same seed.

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
    complete: bool = False,
    seams: bool = True,
    limit: int | None = None,
    seed: int | None = None,
) -> Indexed[Any]:
    """Each step; or with `offsets`, each `(values, valid)`: two dicts by path, at `t + offset`.

    Steps beyond an episode's ends are clamped to them, and are false in `valid`. A sample reads and
    decodes only what it asks for. `where` and `seed` are as in `anchors`.

    `complete` keeps only the steps for which every offset is inside. With `seams=False`, offsets
    stop at the seams of a stitched episode as they do at its ends. `limit` takes at most so many
    steps of each episode, drawn anew in each epoch by `seed`.

    With `shuffle(buffer=...)`, which suits video and remote data, samples come from a pool of
    episodes. Each is fetched once, and each frame of its video is decoded once.

    >>> episodes = [hr.Episode({"action": [1, 2, 3]})]
    >>> values, valid = hr.steps(episodes, {"action": range(3)})[1]
    >>> values["action"].tolist(), valid["action"].tolist()
    ([2, 3, 3], [True, True, False])
    """
    if offsets is None:
        return Indexed(Steps("steps", episodes, where, seed, limit))
    return Indexed(Windows(episodes, offsets, where, seed, limit, complete=complete, seams=seams))


class _Prepared(NamedTuple):
    anchors: AnchorIndex
    flat: FlatColumns

    @classmethod
    def build(
        cls, reach: Reach, limit: int | None, paths: list[str], parent: Any, blocks: Iterator[Block]
    ) -> _Prepared:
        """`parent` has the episodes in memory. It is None if the samples read no columns."""
        index = AnchorIndex.build(reach, limit, blocks)
        if parent is None:
            return cls(index, FlatColumns(None, {}))
        with Scope() as scope:
            blocks = scope.entering(parent.read_range(0, ENDLESS, Run(scope, PREPASS_EPOCH)))
            episodes = (episode for block in blocks for episode in block.rows())
            return cls(index, flatten(episodes, paths, index.starts))

    @property
    def firsts(self) -> Positions:
        return self.anchors.firsts


_FIELDS = f"{NODE} hidden=prepass _open _chooses _seed _options"


@tagged("episodes.sampling.Anchors", _FIELDS)
class Anchors(StepSource):
    traits = Traits(samples="by position", overlaps=True)
    prepass: PrePass[_Prepared]
    _reads_columns = False
    _seed: int | None = None
    _options: Mapping[str, Any] = {}
    """Those of `complete`, `seams` and `limit` that are not at their defaults."""

    def __init__(
        self,
        name: str,
        episodes: Any,
        where: Where | None,
        seed: int | None = None,
        limit: int | None = None,
        paths: Iterable[str] = (),
        reach: Reach | None = None,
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
        if limit is None:
            refuse_idle_seed(seed, where, name, "where")
        else:
            self._options = {
                **self._options,
                "limit": whole_number(limit, f"the limit of {name}", 1),
            }
            self.traits = self.traits._replace(redraws=True)
            draw_random_numbers(self)
        if seed is not None:
            self._seed = whole_number(seed, f"the seed of {name}")
        fn = choose if reach is None else functools.partial(choose_within, reach)
        chosen = functools.partial(fn, where, list(paths))
        chooser = (
            SeededMap(parent, chosen, seed) if where and seed is not None else Map(parent, chosen)
        )
        chooser.rename(name if where is None else stage_name(name, where))
        read = parent if self._reads_columns else None
        build = functools.partial(_Prepared.build, reach or Reach(), limit, list(paths), read)
        self.prepass = PrePass("Counting steps", chooser, build)
        self._open: BoundedCache[Episode] = BoundedCache(OPEN_EPISODES)
        forget += self.prepass.forget, self._open.clear
        watch(self, Recount(name, counted, forget))
        self._chooses = where is not None

    def arguments(self) -> dict[str, Any]:
        chooses = {"where": True} if self._chooses else {}
        return {**chooses, **seed_argument(self._seed), **self._options}

    def length(self) -> int:
        return int(self.prepass.result().firsts[-1])

    def _locate(self, positions: Positions, run: Run) -> Located:
        draw = None
        if self.traits.redraws:
            stage = self.output.random_stages + self.output.rank_salt
            draw = hash_ints(self._seed or 0, run.epoch, stage, _LIMIT_TAG)
        return self.prepass.result().anchors.locate(positions, draw)

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        return self._read(positions, run, None)

    def _read(self, positions: Positions, run: Run, pooled: Episode | None) -> Iterator[Block]:
        """`pooled` stands in for the episode that all of `positions` lie in."""
        sizer = ReadSizer(run)
        for part in sizer.parts(positions):
            located = self._locate(part, run)
            episodes = functools.cache(
                functools.partial(self._episodes, located.numbers, run, pooled)
            )
            blocks = list(self._samples(located, episodes, run))
            sizer.measure(blocks)
            while blocks:
                yield blocks.pop(0)

    def _episodes(self, wanted: Any, run: Run, pooled: Episode | None = None) -> list[Episode]:
        if pooled is not None:
            return [pooled] * len(wanted)
        numbers = np.asarray(wanted).tolist()
        found: dict[int, Any] = {number: self._open.find(number) for number in numbers}
        if missing := [number for number, episode in found.items() if episode is None]:
            blocks = self.parent.read(np.array(missing), run.wanting(1))
            read = [episode for block in blocks for episode in block.rows()]
            found |= {n: self._open.put(n, each) for n, each in zip(missing, read, strict=True)}
        return [found[number] for number in numbers]

    def _samples(self, located: Located, episodes: _Episodes, run: Run) -> Iterable[Block]:
        return [Rows(list(zip(episodes(), located.steps.tolist(), strict=True)), located.keys)]


@tagged("episodes.sampling.Steps", _FIELDS)
class Steps(Anchors):
    traits = Traits(samples="by position")
    _reads_columns = True

    def columns_read(self, number: int, run: Run) -> Iterable[lazy.Column]:
        [episode] = self._episodes([number], run)
        return episode.keep(list(self._by_column(episode._schema)))._columns

    def _by_column(self, schema: Schema) -> dict[str, Positions]:
        """The offsets at which a sample reads each column."""
        return dict.fromkeys(schema.numbers, np.zeros(1, np.int64))

    def read_pooled(self, number: int, positions: Positions, run: Run) -> Iterator[Block]:
        [episode] = self._episodes([number], run)
        steps, offsets = self._locate(positions, run).steps, self._by_column(episode._schema)
        return self._read(positions, run, holding_video(episode, steps, offsets))

    def _samples(self, located: Located, episodes: _Episodes, run: Run) -> Iterable[Block]:
        if block := self._all_at_once(located, episodes):
            return [block]
        [pairs] = super()._samples(located, episodes, run)
        return call_rows(self.name, self._sample, pairs, run)

    def _all_at_once(self, located: Located, episodes: _Episodes) -> Block | None:
        schema, flat = self.prepass.result().flat
        if schema is None or len(flat) < len(schema.numbers):
            return None
        steps = located.steps[:, None]
        columns = [lazy.frozen(each.gather(located.numbers, steps))[:, 0] for each in flat.values()]
        return Columns(schema.structure, list(columns), located.keys)

    def _sample(self, anchor: tuple[Episode, int]) -> Any:
        return anchor[0][anchor[1]]


@tagged("episodes.sampling.Windows", f"_offsets {_FIELDS}")
class Windows(Steps):
    def __init__(
        self,
        episodes: Any,
        offsets: Mapping[str, Any],
        where: Where | None,
        seed: int | None,
        limit: int | None,
        *,
        complete: bool,
        seams: bool,
    ) -> None:
        if not isinstance(offsets, Mapping) or not offsets:
            raise TypeError(
                'steps expected offsets by path, such as {"action": range(16)}, but got '
                f"{'none' if isinstance(offsets, Mapping) else type_name(offsets)}. The call is "
                "hr.steps(episodes, offsets)."
            )
        self._offsets = {
            path: whole_numbers(each, f"the offsets of {path!r}").copy()
            for path, each in offsets.items()
        }
        reach = None
        if complete or not seams:
            self._options = {"complete": bool(complete), "seams": bool(seams)}
            used = np.concatenate([[0], *(each.ravel() for each in self._offsets.values())])
            sides = (-int(used.min()), int(used.max())) if complete else (0, 0)
            reach = Reach(*sides, stops_at_seams=not seams)
        super().__init__("steps", episodes, where, seed, limit, offsets, reach)
        overlaps = any(each.size and np.ptp(each) for each in self._offsets.values())
        self.traits = self.traits._replace(overlaps=overlaps)

    def arguments(self) -> dict[str, Any]:
        offsets = {path: each.tolist() for path, each in self._offsets.items()}
        return {"offsets": offsets, **super().arguments()}

    def _by_column(self, schema: Schema) -> dict[str, Positions]:
        """A column's own offsets count for more than those of its group."""
        groups_first = sorted(self._offsets, key=len)
        chosen = {p: self._offsets[g] for g in groups_first for p in schema.expand(g)}
        return {path: chosen[path] for path in schema.expand(self._offsets)}

    def _sample(self, anchor: tuple[Episode, int]) -> Any:
        episode, step = anchor
        within = None if self._options.get("seams", True) else step
        values: dict[str, Array] = {}
        valid = {}
        for path, offsets in self._by_column(episode._schema).items():
            found, valid[path] = episode.at(step + offsets, path, within=within)
            values |= found
        return values, valid

    def _all_at_once(self, located: Located, episodes: _Episodes) -> Block | None:
        try:
            return self._by_columns(located, episodes)
        except Unreachable:
            raise  # it has been tried often enough
        except Exception:
            return None  # one by one, the samples at fault are found

    def _by_columns(self, located: Located, episodes: _Episodes) -> Block | None:
        """Each sample is read straight into its place. It is None if they are not alike."""
        index, (schema, flat) = self.prepass.result()
        if schema is None:
            schema = episodes()[0]._schema
            if any(episode._schema is not schema for episode in episodes()):
                return None
        offsets = self._by_column(schema)
        columns = {
            path: [each._columns[schema.numbers[path]] for each in episodes()]
            for path in offsets
            if path not in flat
        }
        for sources in columns.values():
            layouts = set(map(lazy.layout_of, sources))
            if len(layouts) > 1 or None in layouts.pop().shape:
                return None
        first, last = (np.reshape(side, (-1, 1)) for side in index.bounds(located))
        values, valid = {}, {}
        for path, own in offsets.items():
            shape = len(located.steps), *own.shape
            wanted = clamped = located.steps[:, None] + own.ravel()
            if self._options.get("complete"):
                valid[path] = np.ones(shape, bool)
            else:
                clamped = np.minimum(np.maximum(wanted, first), last)
                valid[path] = (clamped == wanted).reshape(shape)
            if path in flat:
                found = lazy.frozen(flat[path].gather(located.numbers, clamped))
                values[path] = found.reshape(shape + found.shape[2:])
            else:
                values[path] = _gathered(columns[path], clamped, shape)
        return Columns.from_tree((values, valid), located.keys)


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
