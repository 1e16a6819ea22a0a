"""What an HDF5 dataset holds for each step, and where in the file that is."""

from __future__ import annotations

import contextlib
import functools
import math
from typing import Any, Literal, NamedTuple

import numpy as np

from headrace.core.errors import DataError
from headrace.core.tags import tagged
from headrace.episodes.columns import Array, Layout
from headrace.episodes.fields import Names
from headrace.episodes.hdf5.files import library
from headrace.formats.image_headers import image_header

MAX_STEP_BYTES = 1_000_000_000
FRAME_VALUES = 4096
"""From this many values on two or more axes, a step is a frame, and `episode[path]` stays lazy."""

_SMALLEST_IMAGE_BYTES = 64
_MAX_BAND_BYTES = 128_000_000
_OBJECT, _BYTE = np.dtype(object), np.dtype(np.uint8)

Kind = Literal["numbers", "frames", "text", "ragged", "image", "opencv image"]


@tagged("episodes.hdf5.fields.Field")
class Field(NamedTuple):
    names: Names
    kind: Kind
    layout: Layout
    stored: Layout
    """Of a row of the dataset."""

    rows: int

    offsets: int | Array | None = None
    """In the file, of the first row or of each, if rows are stored just as NumPy holds them."""

    band: int = 1
    """How many rows HDF5 has to read to give one."""

    problem: str | None = None
    """Why it cannot be read, which is an error only if it is asked for."""


_layout = functools.lru_cache(maxsize=1024)(Layout)  # shared, so that an index stays small


def describe(names: Names, dataset: Any, *, from_opencv: bool = False) -> Field:
    """For a low-level dataset of at least one axis."""
    h5py, dtype = library(), dataset.dtype
    rows, *rest = dataset.shape
    is_text, inner = bool(h5py.check_string_dtype(dtype)), h5py.check_vlen_dtype(dtype)
    shape = (*rest, *dtype.shape)
    plain = dtype.base.newbyteorder("=")
    plain = plain if plain.names else np.dtype(plain.str)  # without h5py's notes, as on an enum
    stored = _layout(plain, shape)
    field = Field(names, "numbers", stored, stored, rows)
    row_bytes = math.prod(shape) * plain.itemsize
    if row_bytes > MAX_STEP_BYTES:
        raise DataError(
            f"{'/'.join(names)!r} has {row_bytes:,} bytes a step, but the limit is "
            f"{MAX_STEP_BYTES:,}. Remove it from the file."
        )
    if is_text or inner:
        field = field._replace(kind="text" if is_text else "ragged", layout=_layout(_OBJECT, shape))
    elif plain.hasobject:
        return field._replace(
            layout=_layout(_OBJECT, shape),
            problem=f"Expected numbers, text or images, but got references or the like: {dtype}.",
        )
    elif len(shape) >= 2 and math.prod(shape) >= FRAME_VALUES:
        field = field._replace(kind="frames")

    settings = dataset.get_create_plist()
    filters = [settings.get_filter(number) for number in range(settings.get_nfilters())]
    if missing := [each for each in filters if not has_filter(each[0])]:
        return field._replace(
            problem=f"It is compressed with the filter {missing[0][0]}, which h5py lacks. "
            "Run: pip install hdf5plugin."
        )
    chunk = settings.get_chunk() if settings.get_layout() == h5py.h5d.CHUNKED else None
    has_whole_rows = not filters and (chunk is None or list(chunk[1:]) == rest)
    if chunk and not has_whole_rows and chunk[0] * row_bytes <= _MAX_BAND_BYTES:
        field = field._replace(band=chunk[0])

    is_padded = plain == _BYTE and len(shape) == 1 and row_bytes >= _SMALLEST_IMAGE_BYTES
    is_blob = not shape and (inner == _BYTE if inner else plain.kind in "SV" and not plain.names)
    if is_padded or is_blob:
        field = _as_image(field, dataset, from_opencv)
    if has_whole_rows and plain.kind in "biuf" and _is_as_in_memory(dataset, dtype):
        if chunk is None and dataset.get_storage_size() == rows * row_bytes:
            field = field._replace(offsets=dataset.get_offset())
        elif chunk and chunk[0] == 1 and field.kind != "numbers":
            field = field._replace(offsets=_chunk_offsets(dataset, rows, row_bytes))
    return field


@functools.cache
def has_filter(number: int) -> bool:
    """Workers do not run the user's script, so its import of the plugins would not reach them."""
    if not library().h5z.filter_avail(number):
        with contextlib.suppress(ImportError):
            import hdf5plugin  # type: ignore[import-not-found,unused-ignore]  # noqa: F401
    return bool(library().h5z.filter_avail(number))


def _is_as_in_memory(dataset: Any, dtype: np.dtype[Any]) -> bool:
    return dtype.isnative and dataset.get_type() == _type_of(dtype)


@functools.lru_cache(maxsize=64)
def _type_of(dtype: np.dtype[Any]) -> Any:
    return library().h5t.py_create(dtype, logical=True)


def _chunk_offsets(dataset: Any, rows: int, row_bytes: int) -> Array | None:
    # Versions of HDF5 disagree on whether these offsets count a user block.
    has_user_block = library().h5i.get_file_id(dataset).get_create_plist().get_userblock()
    if has_user_block or not hasattr(dataset, "chunk_iter") or dataset.get_num_chunks() != rows:
        return None
    chunks: list[Any] = []
    dataset.chunk_iter(chunks.append)
    found = [(chunk.chunk_offset[0], chunk.size) for chunk in chunks]
    if found != [(row, row_bytes) for row in range(rows)]:
        return None
    return np.array([chunk.byte_offset for chunk in chunks], np.int64)


def _as_image(field: Field, dataset: Any, from_opencv: bool) -> Field:
    """The field as encoded images, if it is that. One damaged frame must not decide it."""
    kind: Kind = "opencv image" if from_opencv else "image"
    reader, headers = library().Dataset(dataset, readonly=True), []
    for row in sorted({0, field.rows // 2, field.rows - 1}) if field.rows else ():
        with contextlib.suppress(OSError):
            if header := image_header(bytes(reader[row])):
                headers.append(header)
    if headers:
        return field._replace(kind=kind, layout=_layout(*max(headers, key=headers.count)))
    if from_opencv and "images" in field.names:  # a camera all the same, whose frames will fail
        return field._replace(kind=kind, layout=_layout(_BYTE, (0, 0, 3)))
    return field
