"""An episode's piece: a line of JSON that describes it, and then the bytes of its columns.

A video is such a column too, with a packet for each step. What depends on the episode's
place in the dataset, such as its `index`, is added when the piece is packed.
"""

import json
from collections.abc import Iterator, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from headrace.data.keys import Array
from headrace.episodes import columns as lazy
from headrace.episodes.columns import Column, StepLayout
from headrace.episodes.fields import Names
from headrace.episodes.lerobot.columns import ParquetImages
from headrace.episodes.pixels.kinds import holds_images, holds_levels
from headrace.episodes.tasks import tasks_of
from headrace.episodes.writing.contents import (
    LEROBOT_COLUMNS,
    Contents,
    as_rate,
    is_text,
    meta_leaves,
    values_of,
)
from headrace.episodes.writing.images import image_files, image_layout, lossless
from headrace.episodes.writing.lerobot import statistics
from headrace.episodes.writing.lerobot.clips import clip_of, unequal_frames
from headrace.episodes.writing.lerobot.plain_columns import PlainColumn
from headrace.formats.media.images import size_of
from headrace.formats.media.video_encoding import delay_of
from headrace.formats.writing.driver import Unwritable
from headrace.support.arguments import type_name

TASK = "task"

_MOST_AXES = 5
_RATE_DENOMINATOR = 10_000

# The list of episodes has these of its own.
_RESERVED_META = (
    *("episode_index", "tasks", "length", "stats", "splits"),
    *("data", "videos", "meta", "dataset_from_index", "dataset_to_index"),
)


class Settings(NamedTuple):
    fps: int | float | None
    video: Mapping[str, Any] | bool | None
    """As `write_lerobot` takes it, but with `{}` for True."""


class Header(NamedTuple):
    fps: int | float
    features: dict[str, dict[str, Any]]
    """As in info.json, without the bookkeeping and the seams."""

    is_stitched: bool
    delays: dict[str, int]
    stats: dict[str, statistics.Stats]
    meta: dict[str, Any]
    columns: dict[str, tuple[str, list[int], list[int]]]
    """The kind and the shape of each, and the sizes of its parts."""


def rate_of(fps: float) -> Fraction:
    return Fraction(fps).limit_denominator(_RATE_DENOMINATOR)


def piece_of(settings: Settings, threads: int, episode: object) -> tuple[Header, bytes]:
    contents = Contents(episode)
    builder = _Builder(contents, settings, threads)
    columns = contents.columns | {
        names: flag for names, flag in contents.flags().items() if names in contents.columns
    }
    for names, column in columns.items():
        builder.add(names, column)
    return builder.finish()


def pieces_in(
    path: Path, *, with_columns: bool = True
) -> Iterator[tuple[Header, dict[str, PlainColumn]]]:
    with path.open("rb") as file:
        while line := file.readline():
            header, columns = Header(*json.loads(line)), {}
            for name, (kind, shape, sizes) in header.columns.items():
                if with_columns:
                    columns[name] = PlainColumn(kind, shape, list(map(file.read, sizes)))
                else:
                    file.seek(sum(sizes), 1)
            yield header, columns


class _Builder:
    def __init__(self, contents: Contents, settings: Settings, threads: int) -> None:
        self._contents, self._video, self._threads = contents, settings.video, threads
        self._meta = meta = dict(contents.meta)
        stated = meta.pop("fps", None)
        if not (fps := settings.fps or as_rate(stated)):
            has = "has no 'fps'" if stated is None else f"has {stated!r:.40} as its 'fps'"
            raise Unwritable(f"its meta {has}. Pass the steps a second as fps=.")
        self._fps = fps
        self._names, self._units = (self._by_feature(key) for key in ("names", "units"))
        self._features: dict[str, dict[str, Any]] = {}
        self._stats: dict[str, statistics.Stats] = {}
        self._delays: dict[str, int] = {}
        self._columns: dict[str, PlainColumn] = {}

    def _by_feature(self, key: str) -> dict[str, Array]:
        if not isinstance(self._meta.get(key), Mapping):
            return {}
        return {_dotted(names): each for names, each in meta_leaves(self._meta.pop(key))}

    def add(self, names: Names, column: Column) -> None:
        name, layout = _dotted(names), image_layout(column)
        values = None if layout else values_of(names, column)
        if name == TASK and values is not None and values.ndim == 1 and is_text(values):
            return
        stored = f"original_{name}" if name in (*LEROBOT_COLUMNS, TASK) else name
        if stored in self._features:
            raise Unwritable(f"two of its columns would be called {stored!r}. Rename one.")
        if layout:
            self._add_camera(stored, column, layout)
        elif values is not None:
            self._add_values(stored, values)

    def _add_values(self, name: str, values: Array) -> None:
        shape = list(values.shape[1:]) or [1]
        feature = {"dtype": values.dtype.name, "shape": shape, "names": None}
        if shape == [1] and is_text(values):
            self._columns[name] = _text_column(name, values.ravel().tolist())
            self._features[name] = feature | {"dtype": "string"}
            return
        if values.dtype.hasobject or not values.size or len(shape) > _MOST_AXES:
            held = type_name(values.flat[0]) if values.size else "nothing"
            raise Unwritable(
                f"LeRobot stores a text or an array of one shape and up to {_MOST_AXES} axes for "
                f"each step, but {name!r} holds {held} in the shape {values.shape[1:]}, or its "
                "shapes vary. Pad it, or leave it out with episode.keep or episode.replace."
            )
        labels = self._names.get(name)
        if labels is not None and list(labels.shape) == shape and is_text(labels):
            feature["names"] = _texts(name, labels.tolist())
        self._columns[name], self._features[name] = PlainColumn.of_numbers(values), feature
        self._stats[name] = statistics.of_numbers(values)

    def _add_camera(self, name: str, column: Column, layout: StepLayout) -> None:
        shape = lazy.one(column, 0).shape if None in layout.shape else layout.shape
        info: dict[str, Any] = {"is_depth_map": layout.dtype != np.uint8}
        if info["is_depth_map"] and name in self._units:
            info["depth_unit"] = str(self._units[name])
        if is_video := self._is_video(name, column, layout):
            info |= self._add_video(name, column, shape[:2])
        else:
            files = image_files(column, layout, lossless)
            for step, data in enumerate(files if None in layout.shape else ()):
                if size_of(data) != shape[:2]:
                    raise unequal_frames(name, shape, size_of(data), step)
            self._columns[name] = PlainColumn("image", [], list(map(bytes, files)))
        self._features[name] = {
            "dtype": "video" if is_video else "image",
            "shape": list(shape),
            "names": ["height", "width", "channels"],
            "info": info,
        }
        self._stats[name] = statistics.of_camera(column)

    def _is_video(self, name: str, column: Column, layout: StepLayout) -> bool:
        """Video loses detail, so it is only for what is known to be a colour camera."""
        is_colour = layout.dtype == np.uint8 and layout.shape[2] == 3
        if self._video is False or not is_colour or holds_levels(name, column):
            return False
        if self._video is not None:
            return True
        sources = (source for source, _ in lazy.stretches(column, np.arange(len(column))))
        was_images = any(isinstance(source, ParquetImages) for source in sources)
        return bool(holds_images(name, column)) and not was_images

    def _add_video(self, name: str, column: Column, size: Any) -> dict[str, Any]:
        if not name.strip(".") or not name.isprintable():
            raise Unwritable(f"the camera {name!r} needs a name that a folder can have. Rename it.")
        options = self._video if isinstance(self._video, Mapping) else None
        encoding, packets = clip_of(name, column, size, rate_of(self._fps), options, self._threads)
        self._columns[name], self._delays[name] = PlainColumn.of_packets(packets), delay_of(packets)
        return {
            "video.height": size[0],
            "video.width": size[1],
            "video.codec": encoding.codec,
            "video.pix_fmt": encoding.pixel_format,
            "video.fps": self._fps,
            "video.channels": 3,
            "has_audio": False,
        }

    def finish(self) -> tuple[Header, bytes]:
        contents = self._contents
        tasks = tasks_of(contents.episode) or [""] * contents.length
        seams = {name: PlainColumn.of_numbers(each) for name, each in contents.seams.items()}
        columns = self._columns | seams | {TASK: _text_column(TASK, tasks)}
        header = Header(
            self._fps,
            self._features,
            contents.is_stitched,
            self._delays,
            self._stats,
            _own_meta(self._meta),
            {name: (*each[:2], list(map(len, each.parts))) for name, each in columns.items()},
        )
        parts = (part for column in columns.values() for part in column.parts)
        piece = b"".join((json.dumps(header).encode(), b"\n", *parts))
        return header._replace(stats={}, columns={}), piece


def _dotted(names: Names) -> str:
    """LeRobot has no groups, and allows no slash in a name."""
    return ".".join(names).replace("/", ".")


def _text_column(name: str, texts: list[Any]) -> PlainColumn:
    return PlainColumn("string", [], [text.encode() for text in _texts(name, texts)])


def _texts(name: str, texts: list[Any]) -> list[str]:
    try:
        return [(text if isinstance(text, bytes) else text.encode()).decode() for text in texts]
    except UnicodeError:
        raise Unwritable(
            f"LeRobot stores text as UTF-8, but {name!r} holds other bytes. Leave it out, or for "
            "image files make a column with hr.frames."
        ) from None


def _own_meta(meta: dict[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for names, array in meta_leaves(meta):
        first, *inner = names
        is_reserved = first.partition("/")[0] in _RESERVED_META
        *groups, last = f"original_{first}" if is_reserved else first, *inner
        group = tree
        for key in groups:
            group = group.setdefault(key, {})
        if array.dtype.hasobject:
            texts = _texts("/".join(names), array.ravel().tolist())
            array = np.array(texts, object).reshape(array.shape)
        group[last] = array.tolist()
    return tree
