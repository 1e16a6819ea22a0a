"""Serialises a dict as an Example."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from headrace.data.exact_arrays import has_mask, mask_of
from headrace.support.arguments import type_name
from headrace.support.errors import DataError

MAX_DEPTH = 32

_BYTES_LIST, _FLOAT_LIST, _INT64_LIST = 1, 2, 3
_SHIFTS = np.arange(0, 64, 7, dtype=np.uint64)
_LAST_EXACT_INTEGER = 2**24  # of float32
_FEW = 24  # integers, below which a loop is quicker than NumPy


def example_of(element: Mapping[Any, Any]) -> bytes:
    entries: dict[str, bytes] = {}
    for path, value in _by_path(element, "", MAX_DEPTH):
        if path in entries:
            raise DataError(f"two fields have the path {path!r}. Rename one.")
        try:
            entries[path] = _field(1, _field(1, path.encode()) + _field(2, _feature(value)))
        except ValueError as error:
            raise DataError(f"the field {path!r} cannot be stored: {error}") from None
    return _field(1, b"".join(entries.values()))


def _by_path(tree: Mapping[Any, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    if not depth:
        raise DataError(f"its dicts are nested deeper than the limit of {MAX_DEPTH}.")
    for name, value in tree.items():
        if not isinstance(name, str):
            raise DataError(f"expected text as the name of a field, but got {type_name(name)}.")
        if isinstance(value, Mapping):
            yield from _by_path(value, f"{prefix}{name}/", depth - 1)
        else:
            yield prefix + name, value


def _feature(value: Any) -> bytes:
    if isinstance(value, bytes | bytearray | str):
        return _strings([value])
    if has_mask(value) and mask_of(value).any():
        raise ValueError(
            "an Example has no masks. Store its .filled() and its .mask as two fields."
        )
    if isinstance(value, list | tuple):
        if not value:
            return b""  # of no kind, so that it reads as any
        items = np.array(value, object).ravel().tolist()
        if any(isinstance(item, bytes | bytearray | str) for item in items):
            return _strings(items)  # NumPy would strip their trailing zeros
        if items and all(isinstance(item, int | np.integer) for item in items):
            return _integers(list(map(int, items)))
    try:
        array = np.asarray(value).ravel()
    except ValueError:
        raise ValueError("its rows differ in length. Pad them, or store them flat.") from None
    if array.dtype.kind in "biu":
        return _field(_INT64_LIST, _field(1, _varints(array)))
    if array.dtype.kind == "f" or array.dtype.name == "bfloat16":
        with np.errstate(over="ignore"):
            floats = array.astype("<f4", copy=False)
        if array.itemsize > 4:
            _check_rounding(array, floats)
        return _field(_FLOAT_LIST, _field(1, floats.tobytes()))
    if array.dtype.kind in "OSUT":
        return _strings(array.tolist())
    raise ValueError(f"an Example cannot hold {array.dtype}. Convert it in a map.")


def _integers(items: list[int]) -> bytes:
    """NumPy would make floats of large ones beside small ones."""
    dtype = np.dtype(np.int64 if min(items) < 0 else np.uint64)
    if min(items) < np.iinfo(dtype).min or max(items) > np.iinfo(dtype).max:
        raise ValueError("expected integers of at most 64 bits. Store them as text.")
    return _field(_INT64_LIST, _field(1, _varints(np.array(items, dtype))))


def _check_rounding(exact: np.ndarray[Any, Any], rounded: np.ndarray[Any, Any]) -> None:
    """To lose a fraction is usual for a measurement. Times and identifiers lose whole units."""
    large = np.abs(exact) > _LAST_EXACT_INTEGER
    if not large.any():
        return
    large &= np.isfinite(exact)
    exact, rounded = exact[large], rounded[large]
    if np.isinf(rounded).any():
        raise ValueError("an Example's floats are float32, and a value is too large for that.")
    for at in np.flatnonzero(np.abs(exact - rounded) >= 1)[:1]:
        raise ValueError(
            f"an Example's floats are float32, which would round {float(exact[at])!r} to "
            f"{float(rounded[at])!r}. Store integers, such as a time's milliseconds. If the "
            "rounding does no harm, convert the field with np.float32 first."
        )


def _strings(items: list[Any]) -> bytes:
    for item in items:
        if not isinstance(item, bytes | bytearray | str):
            raise ValueError(
                "expected numbers of at most 64 bits, or else text and bytes, but got "
                f"{type_name(item)}. Convert it in a map, or leave it out."
            )
    encoded = (item.encode() if isinstance(item, str) else bytes(item) for item in items)
    return _field(_BYTES_LIST, b"".join(_field(1, each) for each in encoded))


def _varints(array: np.ndarray[Any, Any]) -> bytes:
    values = array.astype(np.uint64)  # a negative one becomes its two's complement
    if len(values) < _FEW:
        return b"".join(map(_varint, values.tolist()))
    width = max(1, -(-int(values.max()).bit_length() // 7))
    rests = values[:, None] >> _SHIFTS[:width]
    digits = rests.astype(np.uint8) & 0x7F | (rests > 0x7F).view(np.uint8) << 7
    used = rests > 0
    used[:, 0] = True
    return bytes(digits[used].tobytes())


def _varint(value: int) -> bytes:
    digits = bytearray()
    while value > 0x7F:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    digits.append(value)
    return bytes(digits)


def _field(number: int, body: bytes) -> bytes:
    size, tag = len(body), number << 3 | 2
    return (bytes((tag, size)) if size < 0x80 else bytes((tag,)) + _varint(size)) + body
