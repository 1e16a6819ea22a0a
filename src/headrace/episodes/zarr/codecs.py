"""The codecs that a store may name.

numcodecs would unpickle a chunk, or import a plugin, if an array's metadata told it to. So zarr
sees an array only after each of its codecs has been found in a fixed list.
"""

import functools
from collections.abc import Iterator
from typing import Any

from headrace.support.errors import DataError
from headrace.support.extras import require

_OF_NUMCODECS = {
    *("blosc", "bz2", "gzip", "lz4", "lzma", "zlib", "zstd", "zfpy", "pcodec"),
    *("astype", "bitround", "delta", "fixedscaleoffset", "packbits", "quantize", "shuffle"),
    *("adler32", "crc32", "crc32c", "fletcher32", "jenkins_lookup3"),
    *("base64", "categorize", "json2", "vlen-array", "vlen-bytes", "vlen-utf8"),
}
_OF_IMAGECODECS = {
    f"imagecodecs_{name}"
    for name in (
        *("avif", "jpeg", "jpeg2k", "jpegls", "jpegxl", "jpegxr", "png", "qoi", "spng", "webp"),
        *("blosc", "blosc2", "brotli", "bz2", "deflate", "lz4", "lzma", "zlib", "zstd"),
    )
}
_OF_FORMAT_3 = {
    *("bytes", "transpose", "sharding_indexed", "vlen-bytes", "vlen-utf8"),
    *("blosc", "crc32c", "gzip", "zstd"),
    *(f"numcodecs.{name}" for name in _OF_NUMCODECS),
}


@functools.cache
def library() -> Any:
    return require("zarr", extra="zarr", purpose="hr.zarr_episodes")


def prepare(document: dict[str, Any]) -> None:
    """Readies the codecs of an array's metadata, or raises a `DataError`."""
    if document["zarr_format"] == 2:
        codecs = [*(document.get("filters") or ()), document.get("compressor")]
        names = [codec["id"] for codec in codecs if codec is not None]
        known = _OF_NUMCODECS | _OF_IMAGECODECS
    else:
        names, known = list(_names(document["codecs"])), _OF_FORMAT_3
    for name in names:
        if name in ("pickle", "numcodecs.pickle"):
            raise DataError(
                "It holds pickled objects, which are never loaded, as that could run any code. "
                "Write it again as numbers or text."
            )
        if name not in known:
            raise DataError(
                f"It has the codec {name!r}, which Headrace does not load. Write it again with "
                "Blosc or Zstandard."
            )
        if name in _OF_IMAGECODECS:
            _register(name)


def _names(codecs: list[Any]) -> Iterator[str]:
    for codec in codecs:
        yield codec if isinstance(codec, str) else codec["name"]
        settings = {} if isinstance(codec, str) else codec.get("configuration") or {}
        if "id" in settings:
            yield f"numcodecs.{settings['id']}"
        yield from _names([*settings.get("codecs", ()), *settings.get("index_codecs", ())])


def _register(name: str) -> None:
    """Diffusion Policy and UMI register their own copies of these codecs, and those may stay."""
    import numcodecs

    if name not in numcodecs.registry.codec_registry:
        try:
            from imagecodecs.numcodecs import register_codecs
        except ImportError:
            raise DataError(
                f"It is compressed with {name}, which needs imagecodecs. "
                "Run: pip install imagecodecs."
            ) from None
        register_codecs([name], verbose=False)


def sole_compressor(document: dict[str, Any]) -> Any:
    """The codec that alone turns a chunk into its values in C order, if it is that simple."""
    import numcodecs

    if document["zarr_format"] == 2:
        if document.get("filters") or document.get("order", "C") != "C":
            return None
        settings = document.get("compressor")
    else:
        match document["codecs"]:
            case [first, *_] if first not in _LITTLE_ENDIAN:
                return None
            case [_]:
                settings = None
            case [_, {"name": "blosc" | "gzip" | "zstd" as name}]:
                settings = {"id": name}
            case _:
                return None
    return _Uncompressed() if settings is None else numcodecs.get_codec(dict(settings))


_LITTLE_ENDIAN = {"name": "bytes"}, {"name": "bytes", "configuration": {"endian": "little"}}


class _Uncompressed:
    def decode(self, data: bytes) -> bytes:
        return data


def ends_with_blosc(document: dict[str, Any]) -> bool:
    match document:
        case {"compressor": {"id": "blosc"}} | {"codecs": [*_, {"name": "blosc"}]}:
            return True
    return False
