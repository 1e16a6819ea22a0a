"""What the columns that read from files have in common, whatever the format.

A column is a pair: `EpisodeRows`, which says where an episode lies in its files, and a
`ColumnField`, which says what is stored for each step. A format defines both, and subclasses the
columns here to read them. Disk caches know a column by its subclass's tag.
"""

import sys
from collections.abc import Iterator
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from headrace.data.keys import Array, Positions
from headrace.episodes.columns import LazyColumn, StepLayout, frozen
from headrace.formats.media.images import decode_image
from headrace.formats.media.opencv_images import decode_as_opencv
from headrace.storage import FileSpan
from headrace.support.bounded_cache import ENTRY_BYTES, BoundedCache
from headrace.support.errors import DataError

KEPT_BYTES = 256_000_000
_BYTES_PER_OBJECT = 100


def array_bytes(array: Array) -> int:
    """About how much memory a kept array takes, with the objects in it."""
    items = array.flat if array.dtype == object else ()
    sizes = (getattr(each, "nbytes", None) or sys.getsizeof(each) for each in items)
    return ENTRY_BYTES + array.nbytes + sum(_BYTES_PER_OBJECT + size for size in sizes)


_kept_columns: BoundedCache[Array] = BoundedCache(KEPT_BYTES, array_bytes)


class ColumnField(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def kind(self) -> str: ...
    @property
    def layout(self) -> StepLayout: ...


class EpisodeRows(Protocol):
    """Where an episode's rows are. It is small, hashable and picklable."""

    @property
    def length(self) -> int: ...

    def spans(self, field: Any) -> list[FileSpan]:
        """As `LazyColumn.spans`."""

    def error(self, problem: object, field: str, step: int | None) -> DataError: ...


R = TypeVar("R", bound=EpisodeRows)
F = TypeVar("F", bound=ColumnField)


class FilledColumn(LazyColumn):
    """Its layout has no unknown size, so it needs only `take_into`."""

    __slots__ = ()

    def take(self, steps: Positions) -> Array:
        layout: Any = self.layout
        out = np.empty((len(steps), *layout.shape), layout.dtype)
        self.take_into(steps, out)
        return out


class FileColumn(FilledColumn, Generic[R, F]):
    __slots__ = ("_field", "_rows")

    def __init__(self, rows: R, field: F) -> None:
        self._rows = rows
        self._field = field

    def __len__(self) -> int:
        return self._rows.length

    @property
    def layout(self) -> StepLayout:
        return self._field.layout

    def spans(self) -> list[FileSpan]:
        return self._rows.spans(self._field)

    def _error(self, problem: object, step: int | None = None) -> DataError:
        return self._rows.error(problem, self._field.name, step)


class KeptColumn(FileColumn[R, F]):
    """It is small enough to be read whole, and kept in a cache of the process."""

    __slots__ = ()

    def _key(self) -> tuple[Any, ...]:
        raise NotImplementedError

    def _load(self) -> Array:
        raise NotImplementedError

    def _is_kept(self) -> bool:
        return _kept_columns.find(self._key()) is not None

    def whole(self) -> Array:
        array = _kept_columns.find(key := self._key())
        return _kept_columns.put(key, frozen(self._load())) if array is None else array

    def spans(self) -> list[FileSpan]:
        return [] if self._is_kept() else super().spans()

    def take(self, steps: Positions) -> Array:
        return self.whole()[steps]

    def take_into(self, steps: Positions, out: Array) -> None:
        self.whole().take(steps, 0, out, "clip")  # the default mode would copy twice

    def one(self, step: int) -> Any:
        return self.whole()[step]


class ImageColumn(FileColumn[R, F]):
    """Each step is an image file, which a subclass gives as `encoded`."""

    __slots__ = ()
    is_media = True

    @property
    def encoding(self) -> str:
        return self._field.kind

    def take_into(self, steps: Positions, out: Array) -> None:
        for place, step in each_step_once(steps, out):
            data = self.encoded(step)
            try:
                if self._field.kind == "opencv image":
                    decode_as_opencv(data, out[place])
                else:
                    decode_image(data, dtype=out.dtype, out=out[place])
            except DataError as error:
                raise self._error(error, step) from error


def each_step_once(steps: Positions, out: Array) -> Iterator[tuple[int, int]]:
    """The places in `out` that the caller has to fill, with their steps. Repeats are copied."""
    first_places: dict[int, int] = {}
    for place, step in enumerate(steps.tolist()):
        if (first := first_places.setdefault(step, place)) == place:
            yield place, step
        else:
            out[place] = out[first]


def error_in(
    where: object,
    problem: object,
    episode: object = None,
    field: str | None = None,
    step: int | None = None,
) -> DataError:
    """A `problem` that is an exception may know its own step."""
    step = getattr(problem, "step", None) if step is None else step
    parts = ("episode", episode), ("step", step), ("field", field)
    place = "".join(f", {word} {value!r}" for word, value in parts if value is not None)
    return DataError(f"In {where}{place}: {problem}")
