"""`rlds`: the episodes of an RLDS dataset, as references into its shards."""

from __future__ import annotations

import functools
import os
from typing import Any

import numpy as np

from headrace.api.dataset import Indexed
from headrace.data.keys import Array, Positions
from headrace.episodes.columns import Column, LazyColumn, StepLayout, stack_steps
from headrace.episodes.deferred import Deferred
from headrace.episodes.episode import Episode, assembled
from headrace.episodes.fields import schema_of
from headrace.episodes.meta import LazyMeta
from headrace.formats import _jpeg
from headrace.formats.tfds.directory import Directory
from headrace.formats.tfds.fields import DictDecoder, Features, TfdsField, common_length
from headrace.formats.tfds.index import FAULTY, ShardIndex
from headrace.formats.tfds.schema import Leaf
from headrace.formats.tfds.shards import TfdsRecord, TfdsShard
from headrace.formats.tfds.source import SplitNode, checked_features
from headrace.formats.tfds.values import ImageValues
from headrace.graph.traits import Traits
from headrace.storage import CacheFolder, FileSpan, StorageOptions, remote_options
from headrace.support._native import DECODING_IMAGES
from headrace.support.errors import DataError
from headrace.support.tags import SOURCE, tagged

STEPS = "steps"

# Each read costs as much as a small frame, so a loop that goes on gets more of them at once.
_FIRST_FRAMES, _MOST_FRAMES = 8, 64


def rlds(
    dir: str | os.PathLike[str],
    split: str = "train",
    *,
    storage_options: StorageOptions = None,
    local_cache: CacheFolder = None,
    local_cache_size: int | str = "100GB",
) -> Indexed[Episode]:
    """The episodes of an RLDS dataset, such as one of Open X-Embodiment, in file order.

    The arguments are as in `tfds`. A record is an episode, whatever its flags say. The fields
    of its `steps` are the columns, and all others are its `meta`. Values are read, and frames
    decoded, only when they are asked for.

    That takes an index, which is made in one pass over each shard and kept in the cache folder.

    >>> episode = hr.rlds("demo_robot/1.0.0", split="train")[0]
    >>> episode["action"].shape[1:], episode[0]["observation"]["image"].shape
    ((7,), (64, 64, 3))
    """
    options = remote_options(storage_options, local_cache, local_cache_size)
    directory = Directory(dir, options)
    steps = step_leaves(directory)
    if not steps:
        names = ", ".join(dict.fromkeys(leaf.names[0] for leaf in directory.leaves))
        raise DataError(
            f"{directory.name} in {directory.folder} is not an RLDS dataset: expected {STEPS!r} to "
            f"be a sequence of dicts among its features, which are {names}. Read it with hr.tfds."
        )
    return Indexed(Rlds(directory, split, _form_of(checked_features(directory))))


def step_leaves(directory: Directory) -> list[Leaf]:
    """The fields of a step, or none if the dataset is not RLDS."""
    steps = [leaf for leaf in directory.leaves if leaf.names[0] == STEPS]
    return steps if all(leaf.levels and leaf.names[1:] for leaf in steps) else []


@tagged("episodes.rlds._Form", reader="rlds")
class _Form:
    """What the episodes of a dataset have in common."""

    def __init__(self, features: Features) -> None:
        self.features = features
        self._fields = [field for field in features.fields if field.leaf.names[0] == STEPS]
        self.meta = DictDecoder(
            [field for field in features.fields if field.leaf.names[0] != STEPS]
        )
        self.schema = schema_of(tuple(field.leaf.names[1:] for field in self._fields))
        self.columns = [_Described(self, n, field) for n, field in enumerate(self._fields)]
        self.numbers = tuple(range(len(self.columns)))

    def __reduce__(self) -> tuple[Any, ...]:
        return _form_of, (self.features,)

    def length(self, record: TfdsRecord) -> int:
        self.meta.lengths(record)
        return common_length(self._fields, record, _path_in_step)


@functools.lru_cache(maxsize=256)
def _form_of(features: Features) -> _Form:
    return _Form(features)


def _path_in_step(field: TfdsField) -> str:
    return field.path.removeprefix(f"{STEPS}/")


class _Described:
    """What a column is in every episode."""

    def __init__(self, form: _Form, number: int, field: TfdsField) -> None:
        self.form, self.number, self.field, self.values = form, number, field, field.values
        self.is_flat = not field.inner_levels
        """Whether a step has one item, and not a sequence of them."""
        self.layout = StepLayout(self.values.dtype, field.inner_levels + self.values.shape)
        if field.inner_levels[1:] and None in (*field.inner_levels[1:], *self.values.shape):
            self.layout = StepLayout(np.dtype(object), ())  # a step's value is a list


@tagged(
    "episodes.rlds.Rlds", f"{SOURCE} _shards _firsts _pieces _indexes hidden=prepass _split _form"
)
class Rlds(SplitNode):
    traits = Traits(in_memory=True)

    def __init__(self, directory: Directory, split: str, form: _Form) -> None:
        super().__init__("rlds", "episode", directory, split, form)
        self._form = form

    def element(self, shard: TfdsShard, index: ShardIndex, number: int) -> Episode:
        form, length, offset = self._form, index.lengths.item(number), index.offsets.item(number)
        if length == FAULTY:
            whole = form.features.record(shard, number, offset, index.offsets.item(number + 1))
            length, table = form.length(whole), whole.table
        else:
            table = index.tables[index.bounds.item(number) : index.bounds.item(number + 1)]
        stored = _StoredEpisode(form, TfdsRecord(shard, number, offset, table), length)
        return assembled(form.schema, Deferred(stored, form.numbers), length, stored)


@tagged("episodes.rlds._StoredEpisode")
class _StoredEpisode(LazyMeta):
    __slots__ = ("_form", "_length", "_record")

    def __init__(self, form: _Form, record: TfdsRecord, length: int) -> None:
        self._form = form
        self._record = record
        self._length = length

    def __reduce__(self) -> tuple[Any, ...]:
        return _StoredEpisode, (self._form, self._record, self._length)

    def load(self) -> dict[str, Any]:
        return self._form.meta.decode(self._record)

    def column(self, number: int) -> Column:
        return _RldsColumn(self._form.columns[number], self._record, self._length)


@tagged("episodes.rlds._Stored")
class _RldsColumn(LazyColumn):
    __slots__ = ("_described", "_length", "_record")

    def __init__(self, described: _Described, record: TfdsRecord, length: int) -> None:
        self._described = described
        self._record = record
        self._length = length

    def __reduce__(self) -> tuple[Any, ...]:
        return _stored, (self._described.form, self._described.number, self._record, self._length)

    def __len__(self) -> int:
        return self._length

    @property
    def is_media(self) -> bool:  # type: ignore[override]
        return self._described.values.is_media

    @property
    def layout(self) -> StepLayout:
        return self._described.layout

    def take(self, steps: Positions) -> Array:
        try:
            found = self._described.field.take(self._record, steps, self._length)
        except DataError as error:
            raise self.blamed(error, steps.tolist()) from None
        return stack_steps(found) if isinstance(found, list) else found

    def take_into(self, steps: Positions, out: Array) -> None:
        if not self._described.is_flat or not out.size:
            return super().take_into(steps, out)
        try:
            return self._described.values.fill(self._record, steps, out)
        except DataError as error:
            raise self.blamed(error, steps.tolist()) from None

    @classmethod
    def take_each_into(cls, columns: list[_RldsColumn], steps: Positions, out: Array) -> None:
        first = columns[0]._described
        if first.is_flat and out.size and all(each._described is first for each in columns):
            return first.values.fill_each([each._record for each in columns], steps, out)
        return super().take_each_into(columns, steps, out)

    def one(self, step: int) -> Any:
        if not self._described.is_flat:
            return super().one(step)
        try:
            return self._described.values.one(self._record, step, self._length)
        except DataError as error:
            raise self.blamed(error, [step]) from None

    def in_order(self) -> _FramesInOrder | None:
        values = self._described.values
        if self._described.is_flat and isinstance(values, ImageValues):
            return _FramesInOrder(self, values, self._record)
        return None

    @property
    def encoding(self) -> str | None:
        if not (self._described.is_flat and self.is_media):
            return None
        return "image" if isinstance(self._described.values, ImageValues) else "sound"

    def encoded(self, step: int) -> bytes:
        if not (self._described.is_flat and self.is_media):
            return super().encoded(step)
        try:
            return self._record.strings(self._described.values.key, step)[0]
        except DataError as error:
            raise self.blamed(error, [step]) from None

    def spans(self) -> list[FileSpan]:
        field, record = self._described.field, self._record
        keys = range(field.values.key, field.values.key + len(field.keys))
        return (
            list(map(record.span, keys)) if record.shard.remote and record.shard.is_framed else []
        )

    def blamed(self, error: DataError, steps: list[int]) -> DataError:
        field = self._described.field
        return field.blame(self._record, error, _path_in_step(field), steps, self._length)


def _stored(form: _Form, number: int, record: TfdsRecord, length: int) -> _RldsColumn:
    return _RldsColumn(form.columns[number], record, length)


class _FramesInOrder:
    """Reads several frames at once, and decodes each when its step comes."""

    def __init__(self, column: _RldsColumn, images: ImageValues, record: TfdsRecord) -> None:
        self._column, self._images, self._record = column, images, record
        self._shape = images.shape if images.is_plain else (0, 0, 0)  # which no JPEG file fits
        self._first, self._files = 0, list[bytes]()

    def __getitem__(self, step: int) -> Array:
        """A loop calls this for every step, so a common JPEG file goes straight to native code."""
        try:
            if not 0 <= step - self._first < len(self._files):
                count = min(_MOST_FRAMES, 4 * len(self._files) or _FIRST_FRAMES)
                steps = np.arange(step, min(step + count, len(self._column)))
                self._first, self._files = step, self._record.strings(self._images.key, steps)
            data, frame = self._files[step - self._first], np.empty(self._shape, np.uint8)
            with DECODING_IMAGES:
                if not _jpeg.decode_into(data, frame):
                    frame = self._images.decoded(data)
        except DataError as error:
            raise self._column.blamed(error, [step]) from None
        frame.setflags(write=False)
        return frame
