"""What an HDF5 dataset holds for each step, and where in the file that is."""

import contextlib
import functools
from typing import Any

import numpy as np

from headrace.data.keys import Array
from headrace.episodes.arrays.fields import (
    BYTE,
    MAX_BAND_BYTES,
    ArrayField,
    plain_field,
    with_images,
)
from headrace.episodes.fields import Names
from headrace.episodes.hdf5.files import library


def describe(names: Names, dataset: Any, *, from_opencv: bool = False) -> ArrayField:
    """`dataset` is a low-level one of h5py, with at least one axis."""
    h5py, dtype = library(), dataset.dtype
    rows, *rest = dataset.shape
    is_text, inner = bool(h5py.check_string_dtype(dtype)), h5py.check_vlen_dtype(dtype)
    plain = dtype.base.newbyteorder("=")
    plain = plain if plain.names else np.dtype(plain.str)  # without h5py's notes, as on an enum
    field = plain_field(names, plain, (rows, *rest, *dtype.shape))
    row_bytes = field.row_bytes
    if is_text or inner:
        field = field.of_objects("text" if is_text else "ragged")
    elif plain.hasobject:
        return field.of_objects("numbers")._replace(
            problem=f"Expected numbers, text or images, but got references or the like: {dtype}.",
        )

    settings = dataset.get_create_plist()
    filters = [settings.get_filter(number) for number in range(settings.get_nfilters())]
    if missing := [each for each in filters if not has_filter(each[0])]:
        return field._replace(
            problem=f"It is compressed with the filter {missing[0][0]}, which h5py lacks. "
            "Run: pip install hdf5plugin."
        )
    chunk = settings.get_chunk() if settings.get_layout() == h5py.h5d.CHUNKED else None
    has_whole_rows = not filters and (chunk is None or list(chunk[1:]) == rest)
    if chunk and not has_whole_rows and chunk[0] * row_bytes <= MAX_BAND_BYTES:
        field = field._replace(band=chunk[0])

    field = with_images(
        field,
        lambda row: h5py.Dataset(dataset, readonly=True)[row],
        has_byte_strings=bool(inner) and inner == BYTE,
        from_opencv=from_opencv,
    )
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
