"""`Statistics`: how to normalise with them, and their file. `summarising.py` computes them."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

import numpy as np
import numpy.typing as npt

from headrace.data import tensors, trees
from headrace.data.keys import Array
from headrace.episodes.episode import Episode
from headrace.episodes.fields import unknown_path
from headrace.episodes.summaries import at_quantiles
from headrace.storage.atomic import write_atomically
from headrace.support.arguments import type_name
from headrace.support.errors import DataError
from headrace.support.tags import tagged

T = TypeVar("T")
Method = Literal["standard", "range", "quantile"]
Clip = float | tuple[float, float] | None
Skip = int | Sequence[int] | None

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
        return at_quantiles(self._quantiles, share)

    def normalize(
        self, values: Any, *, method: Method = "standard", clip: Clip = None, skip: Skip = None
    ) -> Any:
        """`values`, with any leading axes, brought to a standard scale. A tensor stays one.

        "standard" gives mean 0 and deviation 1. "range" takes the minimum and the maximum to -1 and
        1, and "quantile" the 1% and 99% quantiles. A dimension that has no spread, other than from
        rounding, is only shifted. `clip` bounds the result, as `(low, high)` or to plus and minus
        that number. `skip` lists places on the last axis to leave as they are, such as a gripper's.

        >>> stats = hr.statistics([{"x": 1.0}, {"x": 5.0}], "x", workers=0)
        >>> stats["x"].normalize([3.0, 7.0]), stats["x"].normalize([3.0, 7.0], clip=1)
        (array([0., 2.]), array([0., 1.]))
        """
        values, centre, scale = self._operands(values, method, skip)
        result = _less(values, centre) / _like(values, scale)
        if clip is not None:
            is_skipped = self._skipped(skip)
            low, high = (
                _like(values, np.where(is_skipped, unbounded, bound))
                for bound, unbounded in zip(_bounds(clip), (-np.inf, np.inf), strict=True)
            )
            result = result.clip(low, high)
        return _as_floats_like(values, result)

    def denormalize(self, values: Any, *, method: Method = "standard", skip: Skip = None) -> Any:
        """The inverse of `normalize`.

        >>> stats = hr.statistics([{"x": 1.0}, {"x": 5.0}], "x", workers=0)
        >>> stats["x"].denormalize([-1.0, 1.0], method="range")
        array([1., 5.])
        """
        values, centre, scale = self._operands(values, method, skip)
        return _as_floats_like(
            values, _widened(values) * _like(values, scale) + _like(values, centre)
        )

    def _operands(self, values: Any, method: str, skip: Skip) -> tuple[Any, Array, Array]:
        values, shape = values if _is_a_frameworks(values) else np.asarray(values), self.mean.shape
        if tuple(values.shape[values.ndim - len(shape) :]) != shape:
            raise DataError(
                f"Expected values whose shape ends in {shape}, as those that the statistics are "
                f"of, but got {tuple(values.shape)}."
            )
        centre, scale = self._centre_and_scale(method)
        if skip is not None:
            is_skipped = self._skipped(skip)
            centre, scale = np.where(is_skipped, 0, centre), np.where(is_skipped, 1, scale)
        return values, centre, scale

    def _centre_and_scale(self, method: str) -> tuple[Array, Array]:
        if method == "standard":
            varies = (self.max - self.min > self._rounding) & (self.std > 0)
            return self.mean, np.where(varies, self.std, 1)
        if method not in ("range", "quantile"):
            raise ValueError(f'Expected "standard", "range" or "quantile", but got {method!r}.')
        low, high = (self.min, self.max) if method == "range" else self._central_range
        return (low + high) / 2, np.where(high - low > self._rounding, (high - low) / 2, 1)

    def _skipped(self, skip: Skip) -> Array:
        is_skipped = np.zeros(self.mean.shape, bool)
        if skip is not None and np.size(skip):
            try:
                is_skipped[..., np.asarray(skip)] = True
            except IndexError:
                raise ValueError(
                    f"Expected places on the last axis of the shape {self.mean.shape} as skip, "
                    f"such as [-1], but got {skip!r:.60}."
                ) from None
        return is_skipped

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


def _bounds(clip: Any) -> tuple[float, float]:
    bounds = np.asarray(clip)
    if bounds.dtype.kind in "iuf" and bounds.shape in ((), (2,)):
        low, high = bounds.tolist() if bounds.ndim else (-bounds.item(), bounds.item())
        if low < high:
            return low, high
    raise ValueError(f"Expected a number above 0, or (low, high), as clip, but got {clip!r:.60}.")


def _is_a_frameworks(values: Any) -> bool:
    return tensors.is_tensor(values) or isinstance(
        values, getattr(sys.modules.get("jax"), "Array", ())
    )


def _like(values: Any, operand: Array) -> Any:
    """A tensor takes only tensors on its own device, and one of Apple's takes no float64."""
    if not tensors.is_tensor(values):
        return operand
    return sys.modules["torch"].tensor(operand, dtype=_widest(values), device=values.device)


def _widest(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    return torch.float32 if tensor.device.type == "mps" else torch.float64


def _widened(values: Any) -> Any:
    """torch would round an operand that has no axes to the tensor's own dtype."""
    return values.to(_widest(values)) if tensors.is_tensor(values) else values


def _less(values: Any, centre: Array) -> Any:
    """JAX has no float64 by default, so it would round large integers before it subtracts."""
    if _is_a_frameworks(values) and not tensors.is_tensor(values) and values.dtype == np.int32:
        whole = centre.clip(-(2**31), 2**31 - 1).astype(np.int32)
        if (abs(centre) > 2**24).any():
            return (values - whole) - (centre - whole)
    return _widened(values) - _like(values, centre)


def _as_floats_like(values: Any, result: Any) -> Any:
    if tensors.is_tensor(values):
        return result.to(values.dtype) if values.is_floating_point() else result.float()
    dtype = np.float32 if values.dtype.kind in "biu" else values.dtype
    return np.asarray(result, dtype) if isinstance(values, np.ndarray) else result.astype(dtype)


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

    def normalize(
        self,
        element: T,
        *,
        method: Method = "standard",
        clip: Clip = None,
        skip: Skip | Mapping[str, Skip] = None,
    ) -> T:
        """An episode, a dict or a sample's `(values, valid)`, with the paths known here normalised.

        The options are as in `statistics[path].normalize`. For several paths, `skip` is by path.

        >>> stats = hr.statistics([{"x": 1.0}, {"x": 5.0}], "x", workers=0)
        >>> stats.normalize({"x": np.array([3.0, 7.0]), "task": "lift"})
        {'x': array([0., 2.]), 'task': 'lift'}
        """
        convert = functools.partial(FieldStatistics.normalize, method=method, clip=clip)
        return self._apply(convert, element, skip)

    def denormalize(
        self, element: T, *, method: Method = "standard", skip: Skip | Mapping[str, Skip] = None
    ) -> T:
        """The inverse of `normalize`.

        >>> stats = hr.statistics([{"x": 1.0}, {"x": 5.0}], "x", workers=0)
        >>> stats.denormalize({"x": np.array([0.0, 2.0])})
        {'x': array([3., 7.])}
        """
        return self._apply(
            functools.partial(FieldStatistics.denormalize, method=method), element, skip
        )

    def _apply(self, convert: Any, element: T, skip: Any) -> T:
        return cast(T, self._converted(convert, element, skip))

    def _converted(self, convert: Any, element: Any, skip: Any) -> Any:
        leaves, structure = trees.flatten(element)
        paths = element.paths if isinstance(element, Episode) else tuple(trees.paths(structure))
        known = [path for path in self._fields if path in paths]
        if len(known) < len(self._fields):
            self._refuse_other_spellings(paths)
        if not known and type(element) is tuple and element and isinstance(element[0], Mapping):
            return self._converted(convert, element[0], skip), *element[1:]
        if not known:
            raise DataError(
                f"Expected an episode or a dict with one of the paths {', '.join(self._fields)}, "
                f"but got {type_name(element)} with {', '.join(paths) or 'no paths'}. "
                "For one array, use statistics[path].normalize(array)."
            )
        skips = self._by_path(skip, known)
        if isinstance(element, Episode):
            changed = {p: convert(self[p], element[p], skip=skips.get(p)) for p in known}
            return element.replace(changed if len(element) else {})
        for i, path in enumerate(paths):
            if path in self._fields:
                leaves[i] = convert(self[path], leaves[i], skip=skips.get(path))
        return trees.unflatten(structure, leaves)

    def _refuse_other_spellings(self, paths: tuple[str, ...]) -> None:
        """A conversion turns `observation/state` into `observation.state`, and back."""
        absent = {path.replace(".", "/"): path for path in self._fields if path not in paths}
        for path in paths:
            if path not in self._fields and (ours := absent.get(path.replace(".", "/"))):
                raise DataError(
                    f"The statistics are of {ours!r}, but the element has {path!r}, which would "
                    f"stay as it is. Compute them from this data, or use "
                    f"statistics[{ours!r}].normalize(array)."
                )

    def _by_path(self, skip: Any, paths: list[str]) -> Mapping[str, Skip]:
        if isinstance(skip, Mapping):
            for path in skip.keys() - self._fields.keys():
                raise unknown_path(str(path), list(self._fields))
            return skip
        if skip is not None and len(paths) > 1:
            raise ValueError(
                f"Expected skip by path, such as {{{paths[0]!r}: [-1]}}, as it could be meant for "
                f"any of {', '.join(paths)}."
            )
        return {paths[0]: skip}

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
