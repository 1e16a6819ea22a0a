"""`statistics`: what normalising needs, from one parallel pass."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import numpy.typing as npt

from headrace.api.dataset import Dataset
from headrace.api.passes import pass_over
from headrace.api.sources import source
from headrace.data import trees
from headrace.data.exact_arrays import has_mask
from headrace.data.keys import Array
from headrace.episodes.episode import Episode
from headrace.episodes.fields import unknown_path
from headrace.episodes.media import Media
from headrace.episodes.summaries import RunningSummary
from headrace.storage.atomic import write_atomically
from headrace.support.arguments import type_name
from headrace.support.errors import DataError
from headrace.support.tags import tagged

T = TypeVar("T")
Method = Literal["standard", "range", "quantile"]

FORMAT = "headrace statistics"
FORMAT_VERSION = 1

# So many steps between neighbouring floats count as no spread.
ROUNDING_STEPS = 4

# By their keys in the file.
_ARRAYS = {"mean": "mean", "std": "std", "min": "min", "max": "max", "quantiles": "_quantiles"}


@tagged("episodes.statistics.FieldStatistics", reader="statistics")
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class FieldStatistics:
    """The statistics of one path, for each of its dimensions.

    >>> stats = hr.statistics([{"x": 1.0}, {"x": 5.0}], "x", workers=0)
    >>> stats["x"].count, float(stats["x"].mean), float(stats["x"].std)
    (2, 3.0, 2.0)
    """

    count: int
    mean: Array
    std: Array
    min: Array
    max: Array
    _quantiles: Array = dataclasses.field(repr=False)
    """The values at evenly spaced quantiles, from 0 to 1."""

    rank_error: float
    """The most by which the true quantile of a kept value can differ from its stated one."""

    def quantile(self, q: npt.ArrayLike) -> Array:
        """As `np.quantile(values, q, axis=0)`, interpolated between values kept every 0.1%.

        >>> stats = hr.statistics([{"x": 1.0}, {"x": 5.0}], "x", workers=0)
        >>> stats["x"].quantile([0.25, 1])
        array([2., 5.])
        """
        share = np.asarray(q, np.float64)
        if not ((share >= 0) & (share <= 1)).all():
            raise ValueError(f"Expected a quantile from 0 to 1, such as 0.99, but got {share}.")
        place = share * (len(self._quantiles) - 1)
        below, above = (self._quantiles[side(place).astype(int)] for side in (np.floor, np.ceil))
        part = (place - np.floor(place)).reshape(place.shape + (1,) * self.mean.ndim)
        return np.asarray(below + (above - below) * part)

    def normalize(self, values: npt.ArrayLike, *, method: Method = "standard") -> Array:
        """`values`, with any leading axes, brought to a standard scale.

        "standard" gives mean 0 and deviation 1. "range" takes the minimum and the maximum to -1 and
        1, and "quantile" the 1% and 99% quantiles. Nothing is clipped. A dimension that has no
        spread, other than from rounding, is only shifted.

        >>> stats = hr.statistics([{"x": 1.0}, {"x": 5.0}], "x", workers=0)
        >>> stats["x"].normalize([3.0, 7.0])
        array([0., 2.])
        """
        array, centre, scale = self._operands(values, method)
        return np.asarray((array - centre) / scale, _float_dtype(array))

    def denormalize(self, values: npt.ArrayLike, *, method: Method = "standard") -> Array:
        """The inverse of `normalize`.

        >>> stats = hr.statistics([{"x": 1.0}, {"x": 5.0}], "x", workers=0)
        >>> stats["x"].denormalize([-1.0, 1.0], method="range")
        array([1., 5.])
        """
        array, centre, scale = self._operands(values, method)
        return np.asarray(array * scale + centre, _float_dtype(array))

    def _operands(self, values: npt.ArrayLike, method: str) -> tuple[Array, Array, Array]:
        array, shape = np.asarray(values), self.mean.shape
        if array.shape[array.ndim - len(shape) :] != shape:
            raise DataError(
                f"Expected values whose shape ends in {shape}, as those that the statistics are "
                f"of, but got {array.shape}."
            )
        if method == "standard":
            varies = (self.max - self.min > self._rounding) & (self.std > 0)
            return array, self.mean, np.where(varies, self.std, 1)
        if method not in ("range", "quantile"):
            raise ValueError(f'Expected "standard", "range" or "quantile", but got {method!r}.')
        low, high = (self.min, self.max) if method == "range" else self._central_range
        return array, (low + high) / 2, np.where(high - low > self._rounding, (high - low) / 2, 1)

    @functools.cached_property
    def _rounding(self) -> Array:
        """For each dimension, the most by which values can differ that are meant to be equal."""
        extremes = np.stack([self.min, self.max])
        with np.errstate(over="ignore"):
            is_single = (extremes.astype(np.float32) == extremes).all(0)
        precision = np.where(is_single, np.finfo(np.float32).eps, np.finfo(np.float64).eps)
        # A joint that rests at 0 has the errors of the larger numbers that it was computed from.
        size = abs(extremes).max(0)
        size = np.maximum(size, min(1.0, size.max(initial=0)))
        return np.asarray(ROUNDING_STEPS * precision * size)

    @functools.cached_property
    def _central_range(self) -> Array:
        return self.quantile([0.01, 0.99])


def _float_dtype(array: Array) -> np.dtype[Any]:
    return array.dtype if array.dtype.kind == "f" else np.dtype(np.float32)


@tagged("episodes.statistics.Statistics")
class Statistics(Mapping[str, FieldStatistics]):
    """What `statistics` gives: by path, `count`, `mean`, `std`, `min`, `max` and `quantile(q)`.

    >>> stats = hr.statistics([{"x": 1.0}, {"x": 5.0}], "x", workers=0)
    >>> list(stats), float(stats["x"].max)
    (['x'], 5.0)
    """

    def __init__(self, fields: Mapping[str, FieldStatistics]) -> None:
        self._fields = dict(fields)

    def __getitem__(self, path: str) -> FieldStatistics:
        if path not in self._fields:
            raise unknown_path(str(path), list(self._fields))
        return self._fields[path]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        return f"<Statistics of {', '.join(self._fields)}>"

    def normalize(self, element: T, *, method: Method = "standard") -> T:
        """An episode, or a dict that is nested or by path, with the paths known here normalised.

        `method` is as in `statistics[path].normalize`.

        >>> stats = hr.statistics([{"x": 1.0}, {"x": 5.0}], "x", workers=0)
        >>> stats.normalize({"x": np.array([3.0, 7.0]), "task": "lift"})
        {'x': array([0., 2.]), 'task': 'lift'}
        """
        return self._apply(FieldStatistics.normalize, element, method)

    def denormalize(self, element: T, *, method: Method = "standard") -> T:
        """The inverse of `normalize`.

        >>> stats = hr.statistics([{"x": 1.0}, {"x": 5.0}], "x", workers=0)
        >>> stats.denormalize({"x": np.array([0.0, 2.0])})
        {'x': array([3., 7.])}
        """
        return self._apply(FieldStatistics.denormalize, element, method)

    def _apply(self, convert: Any, element: T, method: str) -> T:
        leaves, structure = trees.flatten(element)
        paths = element.paths if isinstance(element, Episode) else tuple(trees.paths(structure))
        if self._fields.keys().isdisjoint(paths):
            raise DataError(
                f"Expected an episode or a dict with one of the paths {', '.join(self._fields)}, "
                f"but got {type_name(element)} with {', '.join(paths) or 'no paths'}. "
                "For one array, use statistics[path].normalize(array)."
            )
        result: T
        if isinstance(element, Episode):
            known = [(path, field) for path, field in self._fields.items() if path in paths]
            changed = {path: convert(field, element[path], method=method) for path, field in known}
            result = element.replace(changed if len(element) else {})  # type: ignore[assignment]
            return result
        for i, path in enumerate(paths):
            if path in self._fields:
                leaves[i] = convert(self._fields[path], leaves[i], method=method)
        result = trees.unflatten(structure, leaves)
        return result

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON, and replaces the file only once all is written.

        >>> stats = hr.statistics([{"x": 1.0}, {"x": 5.0}], "x", workers=0)
        >>> stats.save("statistics.json")
        """
        fields = {
            name: {"count": field.count, "rank_error": field.rank_error}
            | {key: getattr(field, held).tolist() for key, held in _ARRAYS.items()}
            for name, field in self._fields.items()
        }
        text = json.dumps({"format": FORMAT, "version": FORMAT_VERSION, "fields": fields})
        write_atomically(Path(path), text.encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Statistics:
        """What `save` wrote, in this release or an earlier one.

        >>> hr.statistics([{"x": 1.0}, {"x": 5.0}], "x", workers=0).save("statistics.json")
        >>> float(hr.Statistics.load("statistics.json")["x"].mean)
        3.0
        """
        try:
            saved = json.loads(Path(path).read_bytes())
            if saved["format"] != FORMAT:
                raise ValueError("it is of another format")
            if saved["version"] > FORMAT_VERSION:
                raise DataError(
                    f"{os.fspath(path)} has statistics of format version {saved['version']}, but "
                    f"this release reads up to {FORMAT_VERSION}. Upgrade Headrace."
                )
            return cls({name: _loaded(name, field) for name, field in saved["fields"].items()})
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            reason = f"it has no {error}" if isinstance(error, KeyError) else str(error)
            raise DataError(
                f"Expected what Statistics.save writes in {os.fspath(path)}, but it is damaged or "
                f"something else: {reason}. Compute the statistics again."
            ) from None


def _loaded(name: str, saved: dict[str, Any]) -> FieldStatistics:
    arrays = {key: np.array(saved[key], np.float64) for key in _ARRAYS}
    shapes = {array.shape[key == "quantiles" :] for key, array in arrays.items()}
    finite = all(np.isfinite(array).all() for array in arrays.values())
    if len(shapes) > 1 or not finite or not len(arrays["quantiles"]):
        raise ValueError(f"the numbers of {name!r} do not fit together")
    held = {_ARRAYS[key]: array for key, array in arrays.items()}
    return FieldStatistics(count=int(saved["count"]), rank_error=float(saved["rank_error"]), **held)


def statistics(
    dataset: Dataset[Any] | Iterable[Any], paths: str | Iterable[str], *, workers: int | None = None
) -> Statistics:
    """The statistics of these paths, or groups of them, for each of their dimensions.

    An `Episode` counts with each of its steps, and none of its media is decoded. Any other element
    counts once. The pass runs on `workers` processes, as in `prefetch`.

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
    summaries: dict[str, RunningSummary] = {}
    with pass_over(data.map(functools.partial(_observations, wanted)), workers=workers) as loader:
        for number, observations in enumerate(loader):
            if observations and summaries and observations.keys() != summaries.keys():
                raise DataError(
                    f"Expected the paths {', '.join(summaries)} in each element, but element "
                    f"{number} has {', '.join(observations)}. Name those that all have."
                )
            for path, rows in observations.items():
                summary = summaries.get(path) or summaries.setdefault(
                    path, RunningSummary(rows.shape[1:])
                )
                if rows.shape[1:] != summary.shape:
                    raise DataError(
                        f"Expected one shape in {path!r}, but got {summary.shape} and, in element "
                        f"{number}, {rows.shape[1:]}. Make them equal in a map first."
                    )
                summary.add(rows)
    if not summaries:
        raise DataError("statistics expected at least one path and one step, but there are none.")
    return Statistics({path: _finished(summary) for path, summary in summaries.items()})


def _observations(paths: list[str], element: Any) -> dict[str, Array]:
    """The numbers at `paths`, with a first axis that counts observations."""
    if isinstance(element, Episode):
        found = {p: element[p] for p in element._schema.expand(paths)} if len(element) else {}
    else:
        leaves, structure = trees.flatten(element)
        by_path = dict(zip(trees.paths(structure), leaves, strict=True))
        found = {}
        for path in paths:
            group = [known for known in by_path if f"{known}/".startswith(f"{path}/")]
            if not group:
                raise unknown_path(path, list(by_path))
            if masked := [known for known in group if has_mask(by_path[known])]:
                raise DataError(
                    f"Expected a plain array in {masked[0]!r}, but got a masked one. Filter out "
                    "the elements that have masked values, or fill those, in a map first."
                )
            found |= {known: np.asarray(by_path[known])[None] for known in group}
    for path, rows in found.items():
        if isinstance(rows, Media) or rows.dtype.kind not in "biuf":
            got = (
                "frames, which are not decoded for this" if isinstance(rows, Media) else rows.dtype
            )
            raise DataError(f"Expected numbers in {path!r}, but got {got}. Leave that path out.")
        if not np.isfinite(rows).all():
            step = int(np.argwhere(~np.isfinite(rows))[0, 0])
            where = f" at step {step}" if isinstance(element, Episode) else ""
            raise DataError(
                f"Expected finite numbers in {path!r}, but got NaN or infinity{where}. "
                "Filter or replace them first."
            )
    return found


def _finished(summary: RunningSummary) -> FieldStatistics:
    std, table, rank_error = summary.finish()
    return FieldStatistics(
        count=summary.count,
        mean=summary.mean.reshape(summary.shape),
        std=std.reshape(summary.shape),
        min=summary.least.reshape(summary.shape),
        max=summary.greatest.reshape(summary.shape),
        _quantiles=table.reshape(len(table), *summary.shape),
        rank_error=rank_error,
    )
