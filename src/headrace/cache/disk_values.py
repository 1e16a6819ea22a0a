"""An element in a cache's file: JSON, with its arrays and bytes beside it.

What JSON has stands for itself. Anything else is an object with one member, whose name is its tag.
Reading calls only the functions in this module's tables, and a class is its number among those that
the process already has, so a file can make nothing run.
"""

import datetime
import decimal
import enum
import functools
import importlib
import json
import math
import zoneinfo
from collections import OrderedDict
from collections.abc import Callable, Sequence
from pathlib import Path, PosixPath
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype

from headrace.cache import extensions
from headrace.cache.disk_file import CacheWriter, MappedFile
from headrace.cache.disk_runs import Runs, RunWriter
from headrace.data import trees
from headrace.data.exact_arrays import has_mask
from headrace.data.keys import Array
from headrace.support import _native
from headrace.support.arguments import type_name
from headrace.support.errors import DataError

_AS_THEY_ARE = frozenset({type(None), bool, int, float, str})
_to_json = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode


def is_storable_class(cls: Any) -> bool:
    return isinstance(cls, type) and (
        cls is OrderedDict
        or issubclass(cls, enum.Enum)
        or hasattr(cls, "__dataclass_fields__")
        or (issubclass(cls, tuple) and hasattr(cls, "_fields"))
    )


class ValueWriter:
    def __init__(self, draft: CacheWriter, runs: RunWriter) -> None:
        self.draft = draft
        self.runs = runs
        self.classes: dict[type, int] = {}
        self.shared: dict[Any, Any] = {}
        """Where each thing lies that several elements refer to, so that it is written once."""

        self._depth = 0

    def text(self, value: Any) -> bytes:
        return _to_json(self.plain(value)).encode(errors="surrogatepass")

    def plain(self, value: Any) -> Any:
        kind = type(value)
        if kind in _AS_THEY_ARE or (kind is list and set(map(type, value)) <= _AS_THEY_ARE):
            return value
        if self._depth == _native.MAX_NESTING:
            raise DataError(
                f"cache(path) expected an element with at most {_native.MAX_NESTING} levels, but "
                "got a deeper one, or one that contains itself. Keep only the fields that you need."
            )
        self._depth += 1
        try:
            if kind is list:
                return list(map(self.plain, value))
            if kind not in _TAKEN_APART:
                _load_extensions()
            if kind in _TAKEN_APART:
                tag, take_apart = _TAKEN_APART[kind]
                return {tag: take_apart(value, self)}
            return self._other(value)
        finally:
            self._depth -= 1

    def _other(self, value: Any) -> dict[str, Any]:
        if isinstance(value, np.generic):
            return {"scalar": _of_array(np.asarray(value), self)}
        if isinstance(value, enum.Enum):
            return {"member": [self.number_of(type(value)), self.plain(value.value)]}
        if opened := trees.open_plain_container(value):
            kind, children = opened
            return {"object": [self.number_of(kind.cls), *self.plain([kind.names, children])]}
        example = "its filled() values and its mask" if has_mask(value) else "np.asarray or dict"
        raise DataError(
            "cache(path) stores arrays, numbers, text, bytes and episodes, in lists, dicts, tuples "
            f"and dataclasses, but got {type_name(value)}, which would need pickle. Convert it in "
            f"a map first, as with {example}; or use cache() without a path."
        )

    def number_of(self, cls: type) -> int:
        return self.classes.setdefault(cls, len(self.classes))


class ValueReader:
    def __init__(self, file: MappedFile, classes: Sequence[type], runs: Runs) -> None:
        self.file = file
        self.runs = runs
        self.classes = classes
        self._from_json = json.JSONDecoder(object_pairs_hook=self._made).decode

    def value(self, text: bytes) -> Any:
        return self._from_json(text.decode(errors="surrogatepass"))

    def _made(self, members: list[tuple[str, Any]]) -> Any:
        [(tag, parts)] = members
        if tag not in _PUT_TOGETHER:
            _load_extensions()
        return _PUT_TOGETHER[tag](parts, self)


def _of_array(array: Array, writer: ValueWriter) -> list[Any]:
    dtype = array.dtype
    if dtype.kind in "OT":
        return [dtype.kind, array.shape, writer.plain(array.ravel().tolist())]
    if dtype.hasobject or descr_to_dtype(described(dtype)) != dtype:
        raise DataError(
            f"cache(path) cannot store an array of {dtype}. Convert it in a map first, or view it "
            "as integers."
        )
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8) if array.nbytes else b""
    offset, _ = writer.draft.append(data, aligned=True)
    return [writer.plain(described(dtype)), array.shape, offset]


def described(dtype: np.dtype[Any]) -> Any:
    return dtype.str if dtype.names is None else dtype.descr


def plain_dtype(description: Any) -> np.dtype[Any]:
    """Bytes taken for objects would be pointers to anywhere."""
    dtype: np.dtype[Any] = descr_to_dtype(description)
    if dtype.hasobject:
        raise ValueError(f"{dtype} is no plain dtype")
    return dtype


def _array(parts: list[Any], reader: ValueReader) -> Array:
    kind, shape, held = parts
    if kind == "O":
        array = np.fromiter(held, object, len(held)).reshape(shape)
    elif kind == "T":
        array = np.array(held, np.dtypes.StringDType()).reshape(shape)
    else:
        dtype = plain_dtype(kind)
        return np.ndarray(shape, dtype, reader.file.span(held, math.prod(shape) * dtype.itemsize))
    array.flags.writeable = False
    return array


def _object(parts: list[Any], reader: ValueReader) -> Any:
    number, names, children = parts
    return container(reader.classes[number], names)(children)


def container(cls: type, names: tuple[Any, ...]) -> trees.Container:
    if issubclass(cls, enum.Enum) or (
        cls is not OrderedDict and any(name.startswith("__") for name in names)
    ):
        raise ValueError(f"{cls.__name__} has no such fields")
    return trees.Container(cls, names)


class NoEnumeration(ValueError):
    def __init__(self, number: int, cls: type) -> None:
        super().__init__(f"{cls.__name__} is no enumeration")
        self.number = number


def _member(parts: list[Any], reader: ValueReader) -> Any:
    cls = reader.classes[parts[0]]
    if not issubclass(cls, enum.Enum):
        raise NoEnumeration(parts[0], cls)
    return cls(parts[1])


_TAKEN_APART: dict[type, tuple[str, Callable[[Any, ValueWriter], Any]]] = {}
_PUT_TOGETHER: dict[str, Callable[[Any, ValueReader], Any]] = {
    "scalar": lambda parts, reader: _array(parts, reader)[()],
    "member": _member,
    "object": _object,
}


def register(
    cls: type,
    tag: str,
    take_apart: Callable[[Any, ValueWriter], Any],
    put_together: Callable[[Any, ValueReader], Any],
) -> None:
    """`take_apart` gives what JSON can hold, with `writer.plain` of any other value in it."""
    _TAKEN_APART[cls] = tag, take_apart
    _PUT_TOGETHER[tag] = put_together


@functools.cache
def _load_extensions() -> None:
    for module in extensions:
        importlib.import_module(module)


def _register_as_text(cls: type, tag: str, parse: Callable[[str], Any]) -> None:
    register(cls, tag, lambda value, _: str(value), lambda text, _: parse(text))


def _items(value: Any, writer: ValueWriter) -> Any:
    return writer.plain(list(value))


def _of_dict(value: dict[Any, Any], writer: ValueWriter) -> Any:
    return [list(map(writer.plain, value)), list(map(writer.plain, value.values()))]


def _of_bytes(value: Any, writer: ValueWriter) -> Any:
    return writer.draft.append(value)


def _of_moment(value: datetime.time | datetime.datetime, _: ValueWriter) -> Any:
    """Its text, where that says it all. Else the local time, its `fold` and its time zone."""
    zone = value.tzinfo
    described: Any
    key = getattr(zone, "key", None) or getattr(zone, "zone", None)  # zoneinfo's, and pytz's
    if zone is None or zone is datetime.UTC:
        if not value.fold:
            return str(value)
        described = None if zone is None else [0, None]
    elif key and (isinstance(zone, zoneinfo.ZoneInfo) or zone.utcoffset(None) is None):
        described = key
        if isinstance(value, datetime.datetime):  # pytz has no `fold` for an hour that repeats
            value = value.astimezone(zoneinfo.ZoneInfo(key))
    elif (offset := zone.utcoffset(None)) is not None:
        described = [offset.total_seconds(), zone.tzname(None)]
    else:
        raise DataError(
            f"cache(path) stores a time zone by its name, but got {type_name(zone)}, which has "
            "none. Convert the time in a map first, as with astimezone(ZoneInfo('Europe/Paris'))."
        )
    return [str(value.replace(tzinfo=None)), value.fold, described]


def _moment(cls: type[datetime.time | datetime.datetime], parts: Any, _: ValueReader) -> Any:
    if isinstance(parts, str):
        return cls.fromisoformat(parts)
    text, fold, zone = parts
    if isinstance(zone, str):
        zone = zoneinfo.ZoneInfo(zone)
    elif zone is not None:
        offset, name = datetime.timedelta(seconds=zone[0]), zone[1]
        zone = datetime.timezone(offset)
        if name not in (None, zone.tzname(None)):
            zone = datetime.timezone(offset, name)
    return cls.fromisoformat(text).replace(tzinfo=zone, fold=fold)


register(np.ndarray, "array", _of_array, _array)
register(np.memmap, "array", _of_array, _array)
register(dict, "dict", _of_dict, lambda parts, _: dict(zip(*parts, strict=True)))
register(tuple, "tuple", _items, lambda items, _: tuple(items))
register(set, "set", _items, lambda items, _: set(items))
register(frozenset, "frozenset", _items, lambda items, _: frozenset(items))
register(bytes, "bytes", _of_bytes, lambda span, reader: reader.file.span(*span).tobytes())
register(bytearray, "bytearray", _of_bytes, lambda span, reader: bytearray(reader.file.span(*span)))
register(complex, "complex", lambda z, _: [z.real, z.imag], lambda parts, _: complex(*parts))
register(range, "range", lambda r, _: [r.start, r.stop, r.step], lambda parts, _: range(*parts))
register(
    datetime.timedelta,
    "timedelta",
    lambda span, _: [span.days, span.seconds, span.microseconds],
    lambda parts, _: datetime.timedelta(*parts),
)
_register_as_text(PosixPath, "path", Path)
_register_as_text(decimal.Decimal, "decimal", decimal.Decimal)
_register_as_text(datetime.date, "date", datetime.date.fromisoformat)
register(datetime.time, "time", _of_moment, functools.partial(_moment, datetime.time))
register(datetime.datetime, "datetime", _of_moment, functools.partial(_moment, datetime.datetime))
