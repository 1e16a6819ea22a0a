"""Decodes a member by the last suffix of its name. Nothing here can run code that a file holds."""

import functools
import io
import json
import math
import struct
import zipfile
from collections.abc import Callable
from typing import Any

import numpy as np

from headrace.storage.compression import Inflater
from headrace.support.extras import require

MAX_INFLATED_BYTES = 256 << 20

Decode = Callable[[bytes], Any]

_TENSOR_MAGIC = b"~TenBin~"
_TENSOR_TYPES = {"f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"}


class _HoldsPickles(Exception):
    pass


@functools.lru_cache(maxsize=1024)
def decoder_of(field: str) -> Decode | None:
    stem, _, suffix = field.rpartition(".")
    if suffix != "gz":
        return _DECODERS.get(suffix)
    inner = _DECODERS.get(stem.rpartition(".")[2], bytes)
    return lambda data: inner(_inflated(data))


def _inflated(data: bytes) -> bytes:
    inflater = Inflater(lambda offset, count: data[offset : offset + count], "GZIP")
    parts = []
    while part := inflater.read(MAX_INFLATED_BYTES):
        parts.append(part)
        _check_size(inflater.given)
    if inflater.fault:
        raise ValueError(inflater.fault)
    return b"".join(parts)


def _check_size(size: int) -> None:
    if size > MAX_INFLATED_BYTES:
        raise ValueError(f"it inflates to more than the limit of {MAX_INFLATED_BYTES:,} bytes")


def _text(data: bytes) -> str:
    return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")


def _integer(data: bytes) -> int:
    return int(data if data.isdigit() else _text(data))


def _identifier(data: bytes) -> str:
    """As a number, it would lose its leading zeros."""
    return _text(data).strip()


def _array(data: bytes) -> Any:
    stream, npy = io.BytesIO(data), np.lib.format
    if npy.read_magic(stream) == (1, 0):
        shape, _, dtype = npy.read_array_header_1_0(stream)
    else:
        shape, _, dtype = npy.read_array_header_2_0(stream)
    if dtype.hasobject:
        raise _HoldsPickles
    if math.prod(shape) * dtype.itemsize > len(data) - stream.tell():
        raise ValueError(f"it is too short for an array of shape {shape}")
    return npy.read_array(io.BytesIO(data), allow_pickle=False)


def _arrays(data: bytes) -> Any:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        entries = archive.infolist()
        if any(entry.compress_type not in (0, zipfile.ZIP_DEFLATED) for entry in entries):
            raise ValueError("it is not compressed as NumPy does")
        _check_size(sum(entry.file_size for entry in entries) - len(data))
        return {
            entry.filename.removesuffix(".npy"): _array(archive.open(entry).read(entry.file_size))
            for entry in entries
        }


def _unless_pickled(decode: Decode, data: bytes) -> Any:
    try:
        return decode(data)
    except _HoldsPickles:
        return data


def _tensors(data: bytes) -> list[Any]:
    """Chunks, each a magic word, a length and padding to 64: a header, then values, and so on."""
    chunks, at = [], 0
    while at < len(data):
        magic, size = struct.unpack_from("<8sQ", data, at)
        if magic != _TENSOR_MAGIC or at + 16 + size > len(data):
            raise ValueError(f"there is no whole chunk at its byte {at}")
        chunks.append(data[at + 16 : at + 16 + size])
        at += 16 + size + -size % 64
    arrays = []
    for header, values in zip(chunks[::2], chunks[1::2], strict=True):
        kind, _, axes = struct.unpack_from("<8s8sQ", header)
        if (name := kind.rstrip(b"\0").decode()) not in _TENSOR_TYPES:
            raise ValueError(f"{name!r} is no type of number")
        shape = np.frombuffer(header, "<i8", axes, 24).tolist()
        arrays.append(np.frombuffer(values, f"<{name}").reshape(shape).copy())
    return arrays


def _message(data: bytes) -> Any:
    msgpack = require("msgpack", extra="msgpack", purpose="Decoding MessagePack members")
    return msgpack.unpackb(data, strict_map_key=False)


_DECODERS: dict[str, Decode] = {
    **dict.fromkeys(["txt", "text", "transcript"], _text),
    **dict.fromkeys(["cls", "cls2", "index", "inx"], _integer),
    **dict.fromkeys(["json", "jsn"], json.loads),
    **dict.fromkeys(["ten", "tb"], _tensors),
    **dict.fromkeys(["mp", "msg", "msgpack"], _message),
    "id": _identifier,
    "npy": functools.partial(_unless_pickled, _array),
    "npz": functools.partial(_unless_pickled, _arrays),
}
