"""An episode as one Example, stored as TFDS stores it, and the fields that describe it."""

import functools
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from headrace.data.keys import Array
from headrace.episodes.columns import Column, layout_of
from headrace.episodes.fields import Names
from headrace.episodes.pixels.kinds import holds_levels
from headrace.episodes.rlds import STEPS
from headrace.episodes.writing.contents import (
    Contents,
    as_rate,
    is_number,
    is_text,
    meta_leaves,
    values_of,
)
from headrace.episodes.writing.images import image_files, image_layout, jpeg, lossless
from headrace.formats.records.example_writer import example_of
from headrace.formats.records.shard_writer import framed
from headrace.formats.tfds.schema import Leaf, Shape
from headrace.formats.writing.driver import Unwritable
from headrace.support.arguments import type_name
from headrace.support.errors import DataError

# From so many bytes a step, an array is stored as compressed memory and not number by number.
_LARGE_STEP_BYTES = 16_384
_ZLIB_LEVEL = 1


class Settings(NamedTuple):
    jpeg_quality: int | None
    old_storage: Mapping[Names, str]
    """How the splits that are there already store each field."""


class Record(NamedTuple):
    leaves: list[Leaf]
    """The fields, without the seams."""

    is_stitched: bool
    nbytes: int


def step_leaf(names: Names, storage: str, dtype: str, shape: Shape) -> Leaf:
    return Leaf((STEPS, *names), (None,), 1, storage, dtype, shape)


def record_of(settings: Settings, episode: object) -> tuple[Record, bytes]:
    contents = Contents(episode)
    builder = _Builder(settings)
    renamed = _nested(list(contents.columns))
    for names, column in _columns(contents, renamed).items():
        builder.add_column(names, column)
    for names, array in meta_leaves(contents.meta):
        if names[0] in ("names", "units") and names[1:] in renamed:  # They go by columns' paths.
            names = names[0], "/".join(renamed[names[1:]])
        names = (f"original_{STEPS}", *names[1:]) if names[0] == STEPS else names
        builder.add_values(Leaf(names, (), 0, "", "", array.shape), array[None])
    # Readers ignore these keys unless features.json lists them, as it does once any is stitched.
    seams = {f"{STEPS}/{name}": values for name, values in contents.seams.items()}
    try:
        payload = example_of(builder.values | seams)
    except DataError as error:
        raise Unwritable(str(error)) from None
    return Record(builder.leaves, contents.is_stitched, len(payload)), framed(payload)


def _columns(contents: Contents, renamed: dict[Names, Names]) -> dict[Names, Column]:
    """LeRobot's other bookkeeping points into tables that RLDS does not have."""
    columns = {renamed[names]: column for names, column in contents.columns.items()}
    frames = np.arange(contents.length)
    fps = as_rate(contents.meta.get("fps"))
    if "timestamp" in contents.old_bookkeeping and fps:
        columns["timestamp",] = (frames / fps).astype(np.float32)
    if "frame_index" in contents.old_bookkeeping:
        columns["frame_index",] = frames
    return columns | contents.flags()


def _nested(columns: list[Names]) -> dict[Names, Names]:
    """LeRobot's `observation.state` goes into the group `observation`, unless that would clash."""
    split: dict[Names, Names] = {
        names: tuple(names[0].split("."))
        for names in columns
        if len(names) == 1 and all(names[0].split("."))
    }

    def clashes(names: Names) -> bool:
        own, others = split[names], (split.get(each, each) for each in columns if each != names)
        return any(own[: len(other)] == other[: len(own)] for other in others)

    return {
        names: split[names] if names in split and not clashes(names) else names for names in columns
    }


class _Builder:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.leaves: list[Leaf] = []
        self.values: dict[str, Any] = {}

    def _add(self, leaf: Leaf, values: Any, suffix: str = "") -> None:
        if (key := "/".join(leaf.names) + suffix) in self.values:
            raise Unwritable(f"two of its fields would be stored as {key!r}. Rename one.")
        self.leaves.append(leaf)
        self.values[key] = values

    def add_column(self, names: Names, column: Column) -> None:
        layout = image_layout(column)
        if layout is None or self._settings.old_storage.get((STEPS, *names), "image") != "image":
            leaf = step_leaf(names, "", "", layout_of(column).shape)
            self.add_values(leaf, values_of(names, column))
            return
        quality, encode = self._settings.jpeg_quality, _png
        is_picture = layout.shape[2] != 4 and holds_levels("/".join(names), column) is False
        if quality and is_picture:
            encode = functools.partial(jpeg, quality=quality)
        leaf = step_leaf(names, "image", layout.dtype.name, layout.shape)
        self._add(leaf, image_files(column, layout, encode))

    def add_values(self, leaf: Leaf, values: Array) -> None:
        """It fills in the leaf's storage and dtype. For the meta, `values` has one row."""
        if is_text(values) and values.size:
            self._add(leaf._replace(storage="none", dtype="string"), values)
        elif values.dtype.hasobject or None in leaf.shape:
            self._add_ragged(leaf, list(values))
        else:
            leaf = leaf._replace(dtype=values.dtype.name)
            leaf = leaf._replace(storage=self._storage(leaf, values))
            self._add(leaf, values if leaf.storage == "none" else _buffers(values, leaf.storage))

    def _storage(self, leaf: Leaf, values: Array) -> str:
        """An Example's own floats have 32 bits, so float64 is stored as its memory."""
        exact = ("bytes", "zlib") if values.dtype == np.float64 else ("none", "bytes", "zlib")
        if (old := self._settings.old_storage.get(leaf.names)) in exact:
            return str(old)
        return "zlib" if leaf.levels and values[0].nbytes >= _LARGE_STEP_BYTES else exact[0]

    def _add_ragged(self, leaf: Leaf, steps: list[Any]) -> None:
        path = "/".join(leaf.names[1:])
        try:
            arrays = list(map(np.asarray, steps))
        except ValueError:
            arrays = [np.array(None)]
        kinds = {(each.dtype, each.ndim) for each in arrays}
        if len(kinds) > 1 or not is_number(arrays[0].dtype):
            raise Unwritable(
                f"expected text, or arrays of one dtype and rank in {path!r}, but it holds "
                f"{type_name(steps[0])} of other kinds. Convert it, or leave it out with "
                "episode.keep or episode.replace."
            )
        dtype, rank = kinds.pop()
        shape = leaf.shape if len(leaf.shape) == rank else (None,) * rank
        leaf = leaf._replace(storage="bytes", dtype=dtype.name, shape=shape)
        if shape.count(None) < 2:
            self._add(leaf, _buffers(arrays, "bytes"))
            return
        self._add(leaf, _buffers(arrays, "bytes"), "/value")
        self.values["/".join(leaf.names) + "/shape"] = np.array([each.shape for each in arrays])


def _png(frame: Array) -> bytes:
    """TFDS stores the four bytes of a float as the four channels of a pixel."""
    is_float = frame.dtype.kind == "f"
    return lossless(np.ascontiguousarray(frame, "<f4").view(np.uint8) if is_float else frame)


def _buffers(steps: Any, storage: str) -> list[bytes]:
    buffers = [np.asarray(each, each.dtype.newbyteorder("<")).tobytes() for each in steps]
    return buffers if storage == "bytes" else [zlib.compress(b, _ZLIB_LEVEL) for b in buffers]
