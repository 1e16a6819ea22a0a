"""The fields of some elements: their dtypes, their shapes, and a glimpse of their values."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from headrace.cli.inspecting.summary import FieldSummary, Shape
from headrace.episodes.episode import Episode
from headrace.formats.media.image_headers import image_header
from headrace.formats.media.images import PNG
from headrace.support.arguments import type_name
from headrace.support.wording import format_bytes, printable

MOST_FIELDS = 2000

_GLIMPSE = 48
_ITEMS_SEEN = 16
_DEEPEST = 16


def leaves(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    children: Any
    if isinstance(value, dict):
        children = value.items()
    elif isinstance(value, tuple):
        children = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    elif dataclasses.is_dataclass(value):
        children = vars(value).items()
    else:
        children = None
    if not children or depth > _DEEPEST:
        yield path, value
        return
    for name, child in children:
        yield from leaves(child, f"{path}/{name}" if depth else str(name), depth + 1)


class FieldSurvey:
    """Merges what many elements say of their fields."""

    def __init__(self) -> None:
        self._seen: dict[str, _Seen] = {}
        self._count = 0
        self.overflowed = False

    def add(self, element: Any) -> None:
        self._count += 1
        for path, value in leaves(element):
            if path not in self._seen:
                if len(self._seen) >= MOST_FIELDS:
                    self.overflowed = True
                    continue
                self._seen[path] = _Seen()
            self._seen[path].add(value)

    def fields(self) -> list[FieldSummary]:
        """It leaves out the dicts that were None in some elements."""
        groups = {path[:at] for path in self._seen for at, char in enumerate(path) if char == "/"}
        return [
            seen.field(path, self._count)
            for path, seen in self._seen.items()
            if seen.present or path not in groups
        ]


class _Seen:
    def __init__(self) -> None:
        self._dtypes: dict[str, None] = {}
        self._shapes: set[Shape] = set()
        self._sample: str | None = None
        self.present = 0

    def add(self, value: Any) -> None:
        if value is None:
            return
        self.present += 1
        dtypes, shape = layout(value)
        self._dtypes.update(dtypes)
        self._shapes.add(shape)
        if self._sample in (None, "[]"):
            self._sample = glimpse(value)

    def field(self, path: str, count: int) -> FieldSummary:
        note = missing_note(count - self.present, count)
        dtype = " or ".join(self._dtypes) or ("list" if self.present else "None")
        return FieldSummary(path, dtype, common_shape(self._shapes), self._sample or "None", note)


def missing_note(missing: int, count: int) -> str:
    return f"missing in {missing:,} of {count:,}" if missing > 0 else ""


def layout(value: Any, depth: int = 0) -> tuple[dict[str, None], Shape]:
    """The dtypes in a value, and its shape. A list is one more axis."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OUS":
        return {_dtype_name(value.dtype): None}, value.shape
    if isinstance(value, list | np.ndarray) and depth < _DEEPEST and np.iterable(value):
        inner = [layout(each, depth + 1) for each in value[:_ITEMS_SEEN] if each is not None]
        dtypes = {name: None for names, _ in inner for name in names}
        return dtypes, (len(value), *common_shape({shape for _, shape in inner}))
    return {type_name(value): None}, ()


@functools.cache
def _dtype_name(dtype: np.dtype[Any]) -> str:
    """NumPy works a name out anew each time, which costs more than reading a value does."""
    return str(dtype)


def common_shape(shapes: set[Shape]) -> Shape:
    if len(shapes) == 1:
        return next(iter(shapes))
    rank = max(map(len, shapes), default=0)
    padded = [shape + (None,) * (rank - len(shape)) for shape in shapes]
    return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*padded, strict=True))


def glimpse(value: Any) -> str:
    return printable(_words(value, 0), _GLIMPSE)


def _words(value: Any, depth: int) -> str:
    if isinstance(value, bytes):
        return _of_bytes(value)
    if isinstance(value, str):
        return repr(str(value[:_GLIMPSE]))
    if isinstance(value, float | np.floating):
        return f"{value:.4g}"
    if isinstance(value, Episode):
        return f"an episode of {len(value):,} steps"
    if isinstance(value, np.ndarray) and not value.ndim:
        return _words(value[()], depth)
    is_numbers = isinstance(value, np.ndarray) and value.dtype.kind in "iuf"
    if is_numbers and value.ndim > 1 and value.size > 16:
        return f"from {_words(value.min(), 0)} to {_words(value.max(), 0)}"
    if isinstance(value, dict):
        return _listed((f"{key}: {_words(each, depth + 1)}" for key, each in value.items()), "{}")
    if isinstance(value, list | tuple | np.ndarray):
        return "[...]" if depth > 4 else _listed((_words(each, depth + 1) for each in value), "[]")
    return str(value)


def _listed(items: Iterator[str], ends: str) -> str:
    text = ""
    for item in items:
        if text and len(text) + len(item) > _GLIMPSE - 9:
            text += ", ..."
            break
        text += f", {item}" if text else item
    return f"{ends[0]}{text}{ends[1]}"


def _of_bytes(data: bytes) -> str:
    if header := image_header(data):
        kind = "PNG" if data.startswith(PNG) else "JPEG"
        return f"a {kind} of {header[1]}, {format_bytes(len(data))}"
    whole = repr(data[:_GLIMPSE])
    return whole if len(whole) <= _GLIMPSE else f"{format_bytes(len(data))}: {whole}"
