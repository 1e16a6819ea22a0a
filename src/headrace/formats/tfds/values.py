"""The ways that a leaf's items are stored, and how to read some of them from a record."""

from __future__ import annotations

import math
import zlib
from typing import Any

import numpy as np

from headrace.data.keys import Array, Positions
from headrace.formats.media import images
from headrace.formats.media.audio import decode_audio
from headrace.formats.tfds.schema import MAX_VALUE_BYTES, Leaf, Shape
from headrace.formats.tfds.shards import Misfit, TfdsRecord, numbers_of_each

BYTES, FLOATS, INTEGERS = 1, 2, 3
"""A key's kind in a table: the number of its list in the Feature message."""

_DTYPES = {"string": "object", "bfloat16": "float32"}


class LeafValues:
    """All of a leaf's items, end to end under one key."""

    kind = BYTES
    is_media = False

    width: int | None = 1
    """How many stored values make an item; None if only the record can tell."""

    def __init__(self, leaf: Leaf, key: int) -> None:
        self.key = key
        self.dtype = np.dtype(_DTYPES.get(leaf.dtype, leaf.dtype))
        self.shape: Any = leaf.shape
        self.is_fixed = None not in leaf.shape

    def each(self, record: TfdsRecord, items: Positions | int, total: int) -> list[Any]:
        """These of the record's `total` items."""
        raise NotImplementedError

    def one(self, record: TfdsRecord, item: int, total: int) -> Any:
        return self.each(record, item, total)[0]

    def fill(self, record: TfdsRecord, items: Positions, out: Array) -> None:
        """Reads these items into `out`. It may be called only if the shape `is_fixed`."""
        for i, value in enumerate(self.each(record, items, 0)):
            out[i] = value

    def fill_each(self, records: list[TfdsRecord], items: Positions, out: Array) -> None:
        """`fill`, with a row of `items` and of `out` for each record."""
        for record, wanted, row in zip(records, items, out, strict=True):
            self.fill(record, wanted, row)

    def take(self, record: TfdsRecord, items: Positions, total: int) -> Array | list[Any]:
        """Stacked, unless their shapes may differ."""
        if not self.is_fixed:
            return self.each(record, items, total) if len(items) else []
        out = np.empty((len(items), *self.shape), self.dtype)
        if out.size:
            self.fill(record, items, out)
        return out


class ListedValues(LeafValues):
    """A tensor with one stored value for each of its own."""

    def __init__(self, leaf: Leaf, key: int) -> None:
        super().__init__(leaf, key)
        self.width = math.prod(self.shape) if self.is_fixed else None

    def each(self, record: TfdsRecord, items: Positions | int, total: int) -> list[Any]:
        """Items with an unknown dimension all have the same in one record, as TFDS stacks them."""
        items = np.atleast_1d(items)
        shape = self.shape if self.is_fixed else resolved(self.shape, record.count(self.key), total)
        out = np.empty((len(items), *shape), self.dtype)
        if out.size:
            self.fill(record, items, out)
        return list(out)


class NumberValues(ListedValues):
    def __init__(self, leaf: Leaf, key: int) -> None:
        super().__init__(leaf, key)
        self.kind = FLOATS if self.dtype.kind == "f" else INTEGERS
        self._is_converted = self.kind == FLOATS and self.dtype != np.float32

    def one(self, record: TfdsRecord, item: int, total: int) -> Any:
        if self._is_converted or not self.is_fixed:
            return super().one(record, item, total)
        out = np.empty(self.shape, self.dtype)
        record.numbers(self.key, item, out)
        return out if self.shape else out[()]

    def fill(self, record: TfdsRecord, items: Positions, out: Array) -> None:
        if self._is_converted:
            stored = np.empty(out.shape, np.float32)
            record.numbers(self.key, items, stored)
            with np.errstate(over="ignore"):
                out[...] = stored
        else:
            record.numbers(self.key, items, out)

    def fill_each(self, records: list[TfdsRecord], items: Positions, out: Array) -> None:
        if self._is_converted:
            return super().fill_each(records, items, out)
        return numbers_of_each(records, self.key, items, out)


class TextValues(ListedValues):
    def one(self, record: TfdsRecord, item: int, total: int) -> Any:
        if self.shape:
            return super().one(record, item, total)
        return _text(record.strings(self.key, item)[0])

    def fill(self, record: TfdsRecord, items: Positions, out: Array) -> None:
        width = out.size // len(items)
        indices = items if width == 1 else (items[:, None] * width + np.arange(width)).ravel()
        stored = record.strings(self.key, indices)
        texts = {data: _text(data) for data in set(stored)}  # an instruction is in every step
        out.reshape(-1)[:] = list(map(texts.__getitem__, stored))


def _text(data: bytes) -> str | bytes:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data  # TFDS has no other type for binary data


class FileValues(LeafValues):
    """Images or sounds, left as they are."""

    def __init__(self, leaf: Leaf, key: int) -> None:
        super().__init__(leaf._replace(dtype="string", shape=()), key)

    def each(self, record: TfdsRecord, items: Positions | int, total: int) -> list[Any]:
        return record.strings(self.key, items)


class BufferValues(LeafValues):
    """A tensor's memory as one value, maybe compressed. The next key may have the shapes."""

    def __init__(self, leaf: Leaf, key: int) -> None:
        super().__init__(leaf, key)
        self._is_compressed = leaf.storage == "zlib"
        self._is_bfloat = leaf.dtype == "bfloat16"
        self._stored = np.dtype("<u2") if self._is_bfloat else self.dtype.newbyteorder("<")

    def each(self, record: TfdsRecord, items: Positions | int, total: int) -> list[Any]:
        stored = record.strings(self.key, items)
        if self.shape.count(None) < 2:
            return [self._array(data, self.shape) for data in stored]
        shapes = np.empty((len(stored), len(self.shape)), np.int64)
        record.numbers(self.key + 1, items, shapes)
        return list(map(self._array, stored, map(self._checked, shapes.tolist())))

    def _checked(self, shape: list[int]) -> Shape:
        nbytes = math.prod(filter(None, shape)) * self._stored.itemsize
        if min(shape) < 0 or nbytes > MAX_VALUE_BYTES or not _fits(shape, self.shape):
            raise Misfit(
                f"expected the shape {self.shape} and at most {MAX_VALUE_BYTES:,} bytes, but it "
                f"claims {tuple(shape)}."
            )
        return tuple(shape)

    def _array(self, data: bytes, shape: Any) -> Any:
        size = self._stored.itemsize
        expected = None if None in shape else math.prod(shape) * size
        if self._is_compressed:
            data = _inflated(data, MAX_VALUE_BYTES if expected is None else expected)
        if len(data) % size or expected not in (None, len(data)):
            raise Misfit(f"expected {self.dtype} of shape {shape}, but got {len(data):,} bytes.")
        flat = np.frombuffer(data, np.uint8 if self.dtype == bool else self._stored)
        if self._is_bfloat:
            flat = (flat.astype(np.uint32) << 16).view(np.float32)
        return flat.astype(self.dtype).reshape(resolved(shape, len(flat), 1))[()]


def _inflated(data: bytes, most: int) -> bytes:
    inflater = zlib.decompressobj()
    try:
        result = inflater.decompress(data, most + 1)
    except zlib.error as error:
        raise Misfit(f"expected zlib data, but it does not decompress ({error}).") from None
    if len(result) > most:
        raise Misfit(f"expected at most {most:,} bytes, but it decompresses to more.")
    if not inflater.eof:
        raise Misfit("the zlib data is cut short.")
    return result


class ImageValues(LeafValues):
    is_media = True

    def __init__(self, leaf: Leaf, key: int) -> None:
        super().__init__(leaf, key)
        self.is_plain = self.is_fixed and self.dtype == np.uint8

    def each(self, record: TfdsRecord, items: Positions | int, total: int) -> list[Any]:
        return list(map(self.decoded, record.strings(self.key, items)))

    def decoded(self, data: bytes) -> Array:
        if self.is_fixed:
            images.decode_into(data, image := np.empty(self.shape, self.dtype))
            return image
        image = images.decode_image(data, channels=self.shape[2], dtype=self.dtype)
        if not _fits(image.shape, self.shape):
            raise Misfit(f"expected an image of shape {self.shape}, but got one of {image.shape}.")
        return image

    def fill(self, record: TfdsRecord, items: Positions, out: Array) -> None:
        self.fill_each([record], items[None], out[None])

    def fill_each(self, records: list[TfdsRecord], items: Positions, out: Array) -> None:
        """All are read first: in turns, reading and decoding evict each other from the cache."""
        files: list[Any] = []
        for record, wanted in zip(records, items, strict=True):
            files += record.strings(self.key, wanted)
        repeats = np.zeros(items.shape, bool)  # as where steps are clamped to an episode's end
        repeats[:, 1:] = items[:, 1:] == items[:, :-1]
        for number in np.flatnonzero(repeats).tolist():
            files[number] = None
        images.decode_each(files, out.reshape(-1, *self.shape))


class SoundValues(LeafValues):
    is_media = True

    def each(self, record: TfdsRecord, items: Positions | int, total: int) -> list[Any]:
        return list(map(self._decoded, record.strings(self.key, items)))

    def _decoded(self, data: bytes) -> Array:
        channels = self.shape[1] if self.shape[1:] else 1
        samples = decode_audio(data, self.dtype, channels, MAX_VALUE_BYTES)
        if len(self.shape) == samples.shape[1] == 1:
            samples = samples[:, 0]
        if not _fits(samples.shape, self.shape):
            raise Misfit(f"expected a sound of shape {self.shape}, but got one of {samples.shape}.")
        return samples


def values_of(leaf: Leaf, key: int, *, decode: bool) -> LeafValues:
    if leaf.storage == "none":
        return (TextValues if leaf.dtype == "string" else NumberValues)(leaf, key)
    if leaf.storage in ("bytes", "zlib"):
        return BufferValues(leaf, key)
    return (FileValues if not decode else ImageValues if leaf.storage == "image" else SoundValues)(
        leaf, key
    )


def resolved(shape: Shape, values: int, items: int) -> tuple[int, ...]:
    """`shape` with its one unknown dimension, if any, made to fit `values` in `items` tensors."""
    known = items * math.prod(size for size in shape if size is not None)
    if values % known if known else values:
        raise Misfit(f"{values:,} values do not make {items:,} of shape {shape}.")
    return tuple(values // max(known, 1) if size is None else size for size in shape)


def _fits(shape: Any, declared: Shape) -> bool:
    pairs = zip(shape, declared, strict=False)
    return len(shape) == len(declared) and all(want in (None, got) for got, want in pairs)
