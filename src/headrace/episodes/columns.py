"""The columns of an episode: arrays, or lazy ones that fetch only the steps asked for."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from headrace.data.keys import Array, Positions
from headrace.formats.media.scaling.geometry import Scaling
from headrace.storage import FileSpan
from headrace.support import _native
from headrace.support.errors import DataError
from headrace.support.tags import tagged

T = TypeVar("T")
REFERENCE_BYTES = 200
"""What a column that is still in its file counts for."""


@tagged("episodes.columns.Layout")
class StepLayout(NamedTuple):
    """The dtype and shape of one step's value. Text and ragged values have the object dtype."""

    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]

    def __str__(self) -> str:
        return f"{self.dtype} of shape {self.shape}"

    @property
    def nbytes(self) -> int:
        """It is 0 if a size is unknown."""
        return self.dtype.itemsize * math.prod(size or 0 for size in self.shape)


class LazyColumn:
    """A reference to data: small, immutable, picklable, and safe to use from several threads.

    It keeps nothing that it has read. What is worth keeping goes into a `BoundedCache`.
    """

    __slots__ = ()

    is_media = False
    """Whether a step is so slow to decode that `episode[path]` should stay lazy."""

    def __len__(self) -> int:
        raise NotImplementedError

    @property
    def layout(self) -> StepLayout:
        """Known without reading, or at least without decoding."""
        raise NotImplementedError

    def take(self, steps: Positions) -> Array:
        """The values at `steps`, stacked. There is at least one step, and all are in range.

        Values of unequal shapes come as an object array of arrays.
        """
        raise NotImplementedError

    def take_into(self, steps: Positions, out: Array) -> None:
        """As `take`, into a contiguous array. Called only if `layout` has no unknown size."""
        out[...] = self.take(steps)

    @classmethod
    def take_each_into(cls, columns: list[Any], steps: Positions, out: Array) -> None:
        """Row `i` of `steps` from column `i`, all of this class, into `out[i]`.

        Its errors need not name their place, as the samples are then read one by one.
        """
        for column, wanted, row in zip(columns, steps, out, strict=True):
            take_into(column, wanted, row)

    def one(self, step: int) -> Any:
        return self.take(np.array([step]))[0]

    def in_order(self) -> Any:
        """For a loop over media: something quicker than `one`, to index with rising steps."""
        return None

    def encoded(self, step: int) -> bytes:
        raise TypeError("The steps of this column are not stored as encoded files of their own.")

    @property
    def encoding(self) -> str | None:
        """What `encoded` gives, if anything: "image", "opencv image" or "sound"."""
        return None

    def groups(self) -> Positions | None:
        """For video, a number for each step. It is equal for steps that share a key frame."""
        return None

    def select(self, which: range | Positions) -> LazyColumn:
        return Selected(self, which)

    def spans(self) -> list[FileSpan]:
        """What is worth fetching ahead to read all steps, if the column is in a remote file."""
        return []

    @property
    def nbytes(self) -> int:
        return REFERENCE_BYTES


class ScalesItself(LazyColumn):
    """Its decoder scales the frames, which is quicker than to make them at full size first."""

    __slots__ = ()

    def take_into(self, steps: Positions, out: Array, scaling: Scaling | None = None) -> None:
        raise NotImplementedError


Column = Array | LazyColumn


def layout_of(column: Column) -> StepLayout:
    return (
        column.layout
        if isinstance(column, LazyColumn)
        else StepLayout(column.dtype, column.shape[1:])
    )


def is_media(column: Column) -> bool:
    return isinstance(column, LazyColumn) and column.is_media


def spans_of(column: Column) -> list[FileSpan]:
    try:
        return column.spans() if isinstance(column, LazyColumn) else []
    except DataError:  # reading raises it again, and knows the step
        return []


def groups_of(column: Column) -> Positions | None:
    try:
        return column.groups() if isinstance(column, LazyColumn) and len(column) else None
    except DataError:  # as in `spans_of`
        return None


def take(column: Column, steps: Positions) -> Array:
    """The values at a flat array of `steps`, read-only."""
    if not isinstance(column, LazyColumn):
        return frozen(_native.gather(column, steps))
    if len(steps):
        return frozen(column.take(steps))
    dtype, shape = column.layout
    return frozen(np.empty((0, *(size or 0 for size in shape)), dtype))


def one(column: Column, step: int) -> Any:
    return frozen(column.one(step)) if isinstance(column, LazyColumn) else column[step]


def whole(column: Column) -> Array:
    return take(column, np.arange(len(column))) if isinstance(column, LazyColumn) else column


def frozen(value: T) -> T:
    if isinstance(value, np.ndarray):
        value.flags.writeable = False
    return value


def stack_steps(values: list[Any]) -> Array:
    """Decoded steps as `take` returns them."""
    stacked = _native.stack_arrays(values)
    return np.fromiter(map(frozen, values), object, len(values)) if stacked is None else stacked


def select(column: Column, which: range | Positions) -> Column:
    """Some steps of a column, with no data copied or read."""
    if isinstance(column, LazyColumn):
        return column.select(which)
    return column[_as_slice(which)] if isinstance(which, range) else Selected(column, which)


def within(steps: range | Positions, which: Any) -> Any:
    """`steps[which]`, for a range or an array of each."""
    if isinstance(which, range):
        return steps[_as_slice(which)]
    if not isinstance(steps, range):
        return steps[which]
    scaled = which if steps.step == 1 else which * steps.step
    return scaled + steps.start if steps.start else scaled


def _as_slice(steps: range) -> slice:
    return (
        slice(steps.start, steps.stop if steps.stop >= 0 else None, steps.step)
        if steps
        else slice(0)
    )


def _encoded(column: Column, step: int) -> bytes:
    if isinstance(column, LazyColumn):
        return column.encoded(step)
    raise TypeError("This step is held as an array, and has no encoded form.")


@tagged("episodes.columns.Selected")
class Selected(LazyColumn):
    __slots__ = ("_steps", "base")

    def __init__(self, base: Column, steps: range | Positions) -> None:
        self.base: Column = frozen(base)
        self._steps = steps

    def __reduce__(self) -> tuple[Any, ...]:
        return Selected, (self.base, self._steps)

    def __len__(self) -> int:
        return len(self._steps)

    @property
    def is_media(self) -> bool:  # type: ignore[override]
        return is_media(self.base)

    @property
    def layout(self) -> StepLayout:
        return layout_of(self.base)

    @property
    def nbytes(self) -> int:
        return self.base.nbytes + getattr(self._steps, "nbytes", 0)

    def spans(self) -> list[FileSpan]:
        """A short clip of a long column is better read on its own."""
        return spans_of(self.base) if 2 * len(self) >= len(self.base) else []

    def groups(self) -> Positions | None:
        groups = groups_of(self.base)
        return None if groups is None else groups[np.asarray(self._steps)]

    def select(self, which: range | Positions) -> LazyColumn:
        return Selected(self.base, self.locate(which))

    def with_base(self, base: Column) -> Selected:
        return Selected(base, self._steps)

    def locate(self, which: Any) -> Any:
        return within(self._steps, which)

    def take(self, steps: Positions) -> Array:
        return take(self.base, self.locate(steps))

    def take_into(self, steps: Positions, out: Array) -> None:
        take_into(self.base, self.locate(steps), out)

    def one(self, step: int) -> Any:
        return one(self.base, int(self._steps[step]))

    def encoded(self, step: int) -> bytes:
        return _encoded(self.base, int(self._steps[step]))


def take_into(column: Column, steps: Positions, out: Array) -> None:
    if isinstance(column, LazyColumn):
        column.take_into(steps, out)
    else:
        out[...] = _native.gather(column, steps)


def take_each_into(columns: list[Column], steps: Positions, out: Array) -> None:
    kind, *others = set(map(type, columns))
    taker = kind if issubclass(kind, LazyColumn) and not others else LazyColumn
    taker.take_each_into(columns, steps, out)


@tagged("episodes.columns.Joined")
class Joined(LazyColumn):
    """Columns end to end."""

    __slots__ = ("_layout", "_parts", "_starts")

    def __init__(self, parts: Sequence[Column], layout: StepLayout) -> None:
        self._parts: list[Column] = list(map(frozen, parts))
        self._starts = np.array([0, *itertools.accumulate(map(len, parts))])
        self._layout = layout

    def __reduce__(self) -> tuple[Any, ...]:
        return Joined, (self._parts, self._layout)

    def __len__(self) -> int:
        return int(self._starts[-1])

    @property
    def is_media(self) -> bool:  # type: ignore[override]
        return any(map(is_media, self._parts))

    @property
    def layout(self) -> StepLayout:
        return self._layout

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._parts)

    def take(self, steps: Positions) -> Array:
        numbers = self._starts.searchsorted(steps, "right") - 1
        within = steps - self._starts[numbers]
        if (numbers == numbers[0]).all():
            return take(self._parts[numbers[0]], within)
        order = numbers.argsort(kind="stable")
        pieces = [take(self._parts[n], within[numbers == n]) for n in np.unique(numbers).tolist()]
        if len({(piece.dtype, piece.shape[1:]) for piece in pieces}) == 1:
            joined = np.concatenate(pieces)
        else:
            joined = stack_steps([value for piece in pieces for value in piece])
        return _native.gather(joined, order.argsort())

    def spans(self) -> list[FileSpan]:
        return [span for part in self._parts for span in spans_of(part)]

    def groups(self) -> Positions | None:
        found = list(map(groups_of, self._parts))
        if all(groups is None for groups in found):
            return None
        own = [
            np.arange(len(part)) if groups is None else groups
            for part, groups in zip(self._parts, found, strict=True)
        ]
        return np.concatenate([groups * len(own) + number for number, groups in enumerate(own)])

    @property
    def parts(self) -> list[Column]:
        return self._parts

    def find(self, step: int) -> tuple[Column, int]:
        number = int(self._starts.searchsorted(step, "right")) - 1
        return self._parts[number], step - int(self._starts[number])

    def one(self, step: int) -> Any:
        return one(*self.find(step))

    def encoded(self, step: int) -> bytes:
        return _encoded(*self.find(step))


def stretches(column: Column, steps: Positions) -> Iterator[tuple[Column, Positions]]:
    """`steps` in runs that each have one source, however the column was cut and stitched."""
    if isinstance(column, Selected):
        yield from stretches(column.base, column.locate(steps))
    elif isinstance(column, Joined):
        found = [column.find(step) for step in steps.tolist()]
        for _, alike in itertools.groupby(found, lambda each: id(each[0])):
            parts, within = zip(*alike, strict=True)
            yield from stretches(parts[0], np.array(within))
    elif len(steps):
        yield column, steps
