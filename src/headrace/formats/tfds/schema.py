"""features.json, in any of its three spellings, as a flat list of leaves."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from headrace.formats.tfds.documents import Malformed, expect, integer, lookup, member, parse

Shape = tuple[int | None, ...]

MAX_NESTING = 32
MAX_VALUE_BYTES = 1 << 30
"""Of one tensor or sound once decoded. A few compressed bytes can claim any size."""

_PACKAGE = "tensorflow_datasets.core.features."
_BODIES = (
    *("featuresDict", "tensor", "classLabel", "image", "video", "audio"),
    *("boundingBox", "text", "translation", "sequence"),
)
_SIZES = {"bool": 1, "string": 8, "bfloat16": 4, "float16": 2, "float32": 4, "float64": 8} | {
    f"{sign}int{bits}": bits // 8 for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_SYNONYMS = {"bool_": "bool", "str": "string", "str_": "string", "object": "string"}


class Leaf(NamedTuple):
    """A feature that holds no other. Its *items* are its values inside all sequences around it."""

    names: tuple[str, ...]
    levels: Shape
    """The length of each sequence around it, outermost first; None where that varies."""
    group: int
    """How many of `names` lead to the outermost sequence, whose leaves are all equally long."""
    storage: str
    """How an item is stored: as a tensor ("none", "bytes", "zlib") or a file ("image", "audio")."""
    dtype: str
    shape: Shape
    optional: bool = False


class _Nesting(NamedTuple):
    names: tuple[str, ...] = ()
    levels: Shape = ()
    group: int = 0

    def child(self, name: str) -> _Nesting:
        if name.encode(errors="replace").decode() != name:
            raise Malformed(f"expected a name that is valid Unicode, but got {name!a:.40}.")
        return self._replace(names=(*self.names, name))

    def repeated(self, length: int | None) -> _Nesting:
        group = self.group if self.levels else len(self.names)
        return _Nesting(self.names, (*self.levels, length), group)


class _Located(Malformed):
    pass


def leaves_of(document: dict[str, Any]) -> tuple[Leaf, ...]:
    if lookup(document, "pythonClassName") is None and "type" not in document:
        raise Malformed("expected a feature, with 'pythonClassName' or 'type', but it has neither.")
    leaves = tuple(_walk(document, _Nesting()))
    if not leaves or not leaves[0].names:
        raise Malformed("expected a dictionary of features with at least one in it.")
    return leaves


def _walk(feature: Any, place: _Nesting) -> Iterator[Leaf]:
    try:
        if len(place.names) + len(place.levels) > MAX_NESTING:
            raise Malformed(f"features are nested deeper than the limit of {MAX_NESTING}.")
        yield from _leaves(*_opened(expect(feature, dict, "a feature")), place)
    except _Located:
        raise
    except Malformed as error:
        field = f"field {'/'.join(place.names)!r}: " if place.names else ""
        raise _Located(f"{field}{error}") from None


def _opened(feature: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The name of a feature's class, and its settings."""
    name = member(feature, "pythonClassName", "") or member(feature, "type", "")
    if "content" in feature:
        body = feature["content"]
    elif wrapped := member(feature, "jsonFeature", dict[str, Any]()):
        body = member(wrapped, "json", "{}")
    else:
        body = next((found for key in _BODIES if (found := lookup(feature, key))), {})
    return name, parse(body) if isinstance(body, str) else expect(body, dict, "its content")


def _leaves(name: str, body: dict[str, Any], place: _Nesting) -> Iterator[Leaf]:
    match name.rpartition(".")[2] if name.startswith(_PACKAGE) else None:
        case "FeaturesDict":
            for key, child in _children(body).items():
                yield from _walk(child, place.child(key))
        case "Sequence" | "Dataset":
            yield from _walk(body.get("feature"), place.repeated(_size(body.get("length")) or None))
        case "Tensor" | "Scalar":
            yield _tensor(body, place, _dtype(body, ""))
        case "ClassLabel":
            yield Leaf(*place, "none", "int64", ())
        case "BBoxFeature":
            yield Leaf(*place, "none", "float32", (4,))
        case "Text" if member(body, "useEncoder", False):
            yield _tensor({"shape": [None]}, place, "int64")
        case "Text":
            yield Leaf(*place, "none", "string", (), optional=True)  # its flag is never saved
        case "Translation":
            for language in member(body, "languages", list[Any]()):
                yield Leaf(*place.child(expect(language, str, "a language")), "none", "string", ())
        case "TranslationVariableLanguages":
            for key in ("language", "translation"):
                yield Leaf(*place.repeated(None).child(key), "none", "string", ())
        case "Image" | "LabeledImage":
            yield _image(body, place, _shape(body) or (None, None, 3))
        case "Video":
            frames, *shape = _shape(body) or (None,)
            yield _image(body, place.repeated(frames), tuple(shape))
        case "Audio":
            yield _audio(body, place)
        case _:
            raise Malformed(
                f"the class {name!r:.200} is not one of TFDS's own, and only its code could decode "
                "it. Describe the field there as the Tensor that it is stored as, or remove it."
            )


def _children(body: dict[str, Any]) -> dict[str, Any]:
    """The old spelling has them directly, and one of them may be called "features"."""
    inner = body.get("features")
    if len(body) == 1 and isinstance(inner, dict) and not isinstance(inner.get("type"), str):
        return inner
    return body


def _tensor(body: dict[str, Any], place: _Nesting, dtype: str) -> Leaf:
    storage, shape = (member(body, "encoding", "") or "none").lower(), _shape(body)
    if storage not in ("none", "bytes", "zlib"):
        raise Malformed(f"expected the encoding none, bytes or zlib, but got {storage!r:.40}.")
    if storage == "none" and (shape.count(None) > 1 or dtype == "bfloat16"):
        raise Malformed(f"{dtype} of shape {shape} can be stored only as bytes or zlib.")
    if storage != "none" and dtype == "string":
        raise Malformed(f"text cannot have the encoding {storage}.")
    return _sized(Leaf(*place, storage, dtype, shape, member(body, "optional", False)))


def _image(body: dict[str, Any], place: _Nesting, shape: Shape) -> Leaf:
    dtype = _dtype(body, "uint8")
    channels = (None, 1) if dtype == "float32" else (None, 1, 2, 3, 4)
    if dtype not in ("uint8", "uint16", "float32") or len(shape) != 3 or shape[2] not in channels:
        raise Malformed(
            "expected pictures of shape (height, width, channels), with up to 4 channels of uint8 "
            f"or uint16, or 1 of float32, but got {dtype} of shape {shape}."
        )
    return _sized(Leaf(*place, "image", dtype, shape))


def _audio(body: dict[str, Any], place: _Nesting) -> Leaf:
    dtype, shape = _dtype(body, "int64"), _shape(body) or (None,)
    if len(shape) > 2 or dtype in ("string", "bfloat16"):
        raise Malformed(f"expected samples by channel, but got {dtype} of shape {shape}.")
    if member(body, "lazyDecode", False):
        return _sized(Leaf(*place, "audio", dtype, shape))
    return _tensor(body | {"shape": list(shape)}, place, dtype)


def _sized(leaf: Leaf) -> Leaf:
    if math.prod(filter(None, leaf.shape)) * _SIZES[leaf.dtype] > MAX_VALUE_BYTES:
        raise Malformed(
            f"{leaf.dtype} of shape {leaf.shape} is over the limit of {MAX_VALUE_BYTES:,} bytes."
        )
    return leaf


def _dtype(body: dict[str, Any], default: str) -> str:
    name = member(body, "dtype", "") or default
    name = _SYNONYMS.get(name, name)
    if name not in _SIZES:
        raise Malformed(f"expected one of the dtypes {', '.join(_SIZES)}, but got {name!r:.40}.")
    return name


def _shape(body: dict[str, Any]) -> Shape:
    shape = body.get("shape") or []
    sizes = member(shape, "dimensions", list[Any]()) if isinstance(shape, dict) else shape
    if len(expect(sizes, list, "a shape")) > MAX_NESTING:
        raise Malformed(f"the shape has more dimensions than the limit of {MAX_NESTING}.")
    return tuple(map(_size, sizes))


def _size(value: Any) -> int | None:
    size = -1 if value is None else integer(value, "a size", -1)
    return None if size == -1 else size
