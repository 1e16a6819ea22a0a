"""`statistics`: what normalising needs, from one parallel pass. A table is read by column."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from headrace.api.dataset import Dataset, wrap
from headrace.api.passes import blocks_of
from headrace.api.sources import source
from headrace.data import trees
from headrace.data.blocks import Block, Columns
from headrace.data.exact_arrays import has_mask
from headrace.data.keys import Array
from headrace.episodes.episode import Episode
from headrace.episodes.fields import unknown_path
from headrace.episodes.media import Media
from headrace.episodes.statistics import FieldStatistics, Statistics
from headrace.episodes.summaries import RunningSummary, SummaryWithGaps
from headrace.graph.access import ElementWise
from headrace.graph.context.run import Run
from headrace.graph.node import Node
from headrace.operators.calls.calling import call_rows
from headrace.support.errors import DataError

Observations = dict[str, Array]
"""The numbers at each path, with a first axis that counts observations."""


def statistics(
    dataset: Dataset[Any] | Iterable[Any],
    paths: str | Iterable[str],
    *,
    skip_nan: bool = False,
    workers: int | None = None,
) -> Statistics:
    """The statistics of these paths, or groups of them, for each of their dimensions.

    An `Episode` counts with each of its steps, and none of its media is decoded. Any other element
    counts once. NaN is an error, unless `skip_nan` leaves it out of its dimension. The pass runs on
    `workers` processes, as in `prefetch`.

    With `skip_nan`, `count` is the smallest count of any dimension. Infinity is always an error.

    >>> episodes = [hr.Episode({"action": [0.0, 2.0]}), hr.Episode({"action": [4.0]})]
    >>> stats = hr.statistics(episodes, ["action"])
    >>> float(stats["action"].mean), float(stats["action"].quantile(0.75))
    (2.0, 3.0)
    >>> stats.normalize(episodes[0], method="range")["action"]
    array([-1.,  0.])
    """
    wanted = [paths] if isinstance(paths, str) else list(paths)
    data = source([dataset] if isinstance(dataset, Episode) else dataset)
    if data._node.output.endless:
        raise ValueError("statistics expected data with an end. Compute them before repeat().")
    tally = _Tally(skip_nan)
    observed = wrap(_Observe(data._node, wanted, skip_nan))
    with contextlib.closing(blocks_of(observed, workers)) as blocks:
        for block in blocks:
            tally.add(block)
    if not tally.summaries:
        raise DataError("statistics expected at least one path and one step, but there are none.")
    return Statistics({path: _finished(path, each) for path, each in tally.summaries.items()})


class _Observe(ElementWise):
    """Gives each element's `Observations`."""

    def __init__(self, parent: Node, paths: list[str], skip_nan: bool) -> None:
        super().__init__("statistics", parent)
        self._paths = paths
        self._skip_nan = skip_nan

    def apply_block(self, block: Block, run: Run) -> Iterator[Block]:
        if isinstance(block, Columns) and (columns := self._of_table(block)):
            return iter([Columns.from_tree(columns, block.keys)])
        return call_rows(self.name, self._of_element, block, run)

    def _of_table(self, block: Columns) -> Observations | None:
        """None if anything is amiss, so that the rows at fault are found one by one."""
        by_path = dict(zip(trees.paths(block.structure), block.columns, strict=True))
        try:
            found: dict[str, Any] = {path: by_path[path] for path in self._among(by_path)}
        except DataError:
            return None
        for column in found.values():
            if (
                type(column) is not np.ndarray
                or not _are_numbers(column)
                or self._bad(column).any()
            ):
                return None
        return {path: column[:, None].copy() for path, column in found.items()}

    def _among(self, known: Iterable[str]) -> Iterator[str]:
        for path in self._paths:
            if not (group := [each for each in known if f"{each}/".startswith(f"{path}/")]):
                raise unknown_path(path, list(known))
            yield from group

    def _bad(self, rows: Array) -> Array:
        return np.asarray(np.isinf(rows) if self._skip_nan else ~np.isfinite(rows))

    def _of_element(self, element: Any) -> Observations:
        if isinstance(element, Episode):
            paths = element._schema.expand(self._paths) if len(element) else []
            found = {path: element[path] for path in paths}
        else:
            leaves, structure = trees.flatten(element)
            by_path = dict(zip(trees.paths(structure), leaves, strict=True))
            found = {path: _one_row(path, by_path[path]) for path in self._among(by_path)}
        for path, rows in found.items():
            if not _are_numbers(rows):
                is_media = isinstance(rows, Media)
                got = "frames, which are not decoded for this" if is_media else rows.dtype
                raise DataError(
                    f"Expected numbers in {path!r}, but got {got}. Leave that path out."
                )
            if (is_bad := self._bad(rows)).any():
                step = int(np.argwhere(is_bad)[0, 0])
                where = f" at step {step}" if isinstance(element, Episode) else ""
                raise DataError(
                    f"Expected finite numbers in {path!r}, but got NaN or infinity{where}. "
                    "Filter or replace them first, or for NaN pass skip_nan=True."
                )
        return found


def _are_numbers(rows: Array | Media) -> bool:
    return not isinstance(rows, Media) and rows.dtype.kind in "biuf"


def _one_row(path: str, value: Any) -> Array:
    if has_mask(value):
        raise DataError(
            f"Expected a plain array in {path!r}, but got a masked one. Filter out the elements "
            "that have masked values, or fill those, in a map first."
        )
    return np.asarray(value)[None]


class _Tally:
    def __init__(self, skip_nan: bool) -> None:
        self._kind = SummaryWithGaps if skip_nan else RunningSummary
        self._count = 0
        self.summaries: dict[str, RunningSummary | SummaryWithGaps] = {}

    def add(self, block: Block) -> None:
        if isinstance(block, Columns) and block.columns and all(map(_is_one_each, block.columns)):
            table: Any = trees.unflatten(block.structure, block.columns)
            self._add({path: rows[:, 0] for path, rows in table.items()}, elements=len(block))
        else:
            for observations in block.rows():
                self._add(observations, elements=1)

    def _add(self, observations: Observations, *, elements: int) -> None:
        summaries, number = self.summaries, self._count
        if observations and summaries and observations.keys() != summaries.keys():
            raise DataError(
                f"Expected the paths {', '.join(summaries)} in each element, but element "
                f"{number} has {', '.join(observations)}. Name those that all have."
            )
        for path, rows in observations.items():
            summary = summaries.get(path) or summaries.setdefault(path, self._kind(rows.shape[1:]))
            if rows.shape[1:] != summary.shape:
                raise DataError(
                    f"Expected one shape in {path!r}, but got {summary.shape} and, in element "
                    f"{number}, {rows.shape[1:]}. Make them equal in a map first."
                )
            (summary.add_each if elements > 1 else summary.add)(rows)
        self._count += elements


def _is_one_each(column: Any) -> bool:
    return isinstance(column, np.ndarray) and column.shape[1:2] == (1,)


def _finished(path: str, summary: RunningSummary | SummaryWithGaps) -> FieldStatistics:
    if not summary.count:
        raise DataError(
            f"Expected numbers in {path!r}, but a dimension of it has only NaN. Leave it out."
        )
    found, shape = summary.finish(), summary.shape
    return FieldStatistics(
        count=found.rows,
        mean=found.mean.reshape(shape),
        std=found.std.reshape(shape),
        min=found.least.reshape(shape),
        max=found.greatest.reshape(shape),
        _quantiles=found.quantiles.reshape(len(found.quantiles), *shape),
        rank_error=found.rank_error,
    )
