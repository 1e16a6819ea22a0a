"""What each column holds, and how Arrow's values become arrays of that layout."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np

from headrace.data.keys import Array
from headrace.episodes.columns import StepLayout, frozen
from headrace.episodes.lerobot.files import arrow
from headrace.formats.media.depth import Quantiser
from headrace.formats.tables.arrow_values import is_number
from headrace.support.errors import DataError
from headrace.support.tags import tagged

OBJECTS = StepLayout(np.dtype(object), ())

_NUMBERS = {"bool", "float16", "float32", "float64"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_CHANNELS = 1, 3, 4
_MAX_AXES, _MAX_VALUES = 16, 1_000_000_000


@tagged("episodes.lerobot.features.Field")
class LeRobotField(NamedTuple):
    name: str
    kind: Literal["numbers", "text", "objects", "image", "video"]
    layout: StepLayout
    quantiser: Quantiser | None = None
    """It is set for a depth video whose codes stand for distances."""


class BadValue(DataError):
    def __init__(self, message: str, step: int | None = None) -> None:
        super().__init__(message)
        self.step = step


def declared(name: str, feature: Any, where: str) -> LeRobotField:
    """The field for an entry of `features` in info.json."""
    given = feature if isinstance(feature, dict) else {}
    dtype, shape = given.get("dtype"), given.get("shape")
    if not isinstance(dtype, str) or not isinstance(shape, list):
        raise DataError(
            f"Expected the feature {name!r} in {where} to have a dtype and a shape, but got "
            f"{feature!r:.200}. Correct it."
        )
    is_fixed = all(type(size) is int and size >= 0 for size in shape)
    if is_fixed and (len(shape) > _MAX_AXES or math.prod(shape) > _MAX_VALUES):
        raise DataError(
            f"The feature {name!r} in {where} has the shape {shape!r:.60}, but the limit is "
            f"{_MAX_VALUES:,} values a step on {_MAX_AXES} axes. Correct it."
        )
    if dtype in ("image", "video"):
        if not is_fixed or not (frame := _frame_shape(shape, given)):
            raise DataError(
                f"Expected the shape of {name!r} in {where} to be a height, a width and 1, 3 or 4 "
                f"channels, but got {shape}. Correct it."
            )
        if math.prod(frame) > _MAX_VALUES:
            raise DataError(
                f"The frames of {name!r} in {where} have the shape {frame}, but the limit is "
                f"{_MAX_VALUES:,} values a step. Correct video.height and video.width."
            )
        return LeRobotField(
            name, "image" if dtype == "image" else "video", StepLayout(np.dtype("u1"), frame)
        )
    if is_fixed and (dtype in _NUMBERS or dtype == "string"):
        sizes = () if shape == [1] else tuple(shape)
        if dtype == "string":
            return LeRobotField(name, "text", StepLayout(OBJECTS.dtype, sizes))
        return LeRobotField(name, "numbers", StepLayout(np.dtype(dtype), sizes))
    return LeRobotField(name, "objects", OBJECTS)


def _frame_shape(shape: list[int], feature: dict[str, Any]) -> tuple[int, ...] | None:
    """The sizes decide which axis is which, since real sets have names that contradict them."""
    if len(shape) == 2:
        shape = [*shape, 1]
    if len(shape) != 3:
        return None
    names_say_first = str(feature.get("names")).lower().startswith("['c")
    if shape[0] in _CHANNELS and (shape[2] not in _CHANNELS or names_say_first):
        shape = [*shape[1:], shape[0]]
    if shape[2] not in _CHANNELS:
        return None
    if feature["dtype"] == "video":
        video = info_of(feature)
        measured = video.get("video.height"), video.get("video.width")
        if all(type(size) is int and size > 0 for size in measured):
            return *measured, shape[2]  # type: ignore[return-value]
    return tuple(shape)


def info_of(feature: dict[str, Any]) -> dict[str, Any]:
    """The details of a camera, which versions keep under two names."""
    parts = [feature[key] for key in ("video_info", "info") if isinstance(feature.get(key), dict)]
    return {key: value for part in parts for key, value in part.items()}


def names_of(feature: dict[str, Any]) -> list[str] | None:
    """The names of a vector's dimensions, from a list, a nested list, or groups such as motors."""
    names = feature.get("names")
    if isinstance(names, dict) and all(type(place) is int for place in names.values()):
        names = sorted(names, key=names.__getitem__)
    groups = list(names.values()) if isinstance(names, dict) else names
    if not isinstance(groups, list):
        return None
    flat = [name for each in groups for name in (each if isinstance(each, list) else [each])]
    return flat if [len(flat)] == feature["shape"] and set(map(type, flat)) == {str} else None


def undeclared(name: str, stored: Any) -> LeRobotField:
    """The field for a column that info.json does not mention, from its Arrow type."""
    types, shape = arrow().types, []
    while types.is_fixed_size_list(stored):
        shape.append(stored.list_size)
        stored = stored.value_type
    if is_number(stored):
        dtype = arrow().array([], stored).to_numpy(zero_copy_only=False).dtype
        return LeRobotField(name, "numbers", StepLayout(dtype, tuple(shape)))
    return LeRobotField(name, "objects", OBJECTS)


def to_numpy(values: Any, field: LeRobotField) -> Array:
    """A read-only array that owns its data, so it keeps no row group alive."""
    count = len(values)
    if field.kind == "objects":
        return frozen(np.fromiter(values.to_pylist(), object, count))
    dtype, shape = field.layout
    values, stored_shape = _flattened(values)
    if [n for n in stored_shape if n != 1] != [n for n in shape if n != 1]:
        raise BadValue(
            f"Expected values of shape {shape}, but got {stored_shape}. Correct meta/info.json."
        )
    is_text = "string" in str(values.type) and not values.type.num_fields
    if not (is_text if field.kind == "text" else is_number(values.type)):
        expected = "text" if field.kind == "text" else dtype
        raise BadValue(f"Expected {expected}, but got {values.type}. Correct meta/info.json.")
    stored = values.to_numpy(zero_copy_only=False)
    with np.errstate(all="ignore"):
        array = stored.astype(dtype)
    if dtype != stored.dtype:
        lost = np.isinf(array) != np.isinf(stored) if dtype.kind == "f" else array != stored
        if lost.any():
            first = int(lost.argmax())
            raise BadValue(
                f"Expected {dtype}, but got the {stored.dtype} {stored[first]}, which that cannot "
                "hold. Correct the dtype in meta/info.json.",
                first // math.prod(stored_shape),
            )
    return frozen(array.reshape(count, *shape))  # type: ignore[no-any-return]


def _flattened(values: Any) -> tuple[Any, tuple[int, ...]]:
    """The innermost values of nested lists, and the shape of a row."""
    pa = arrow()
    shape: tuple[int, ...] = ()
    while True:
        if isinstance(values, pa.ExtensionArray):
            values = values.storage
        if isinstance(values, pa.DictionaryArray):
            values = values.dictionary_decode()
        if values.null_count:
            first = int(values.is_null().to_numpy(zero_copy_only=False).argmax())
            raise BadValue(
                "Expected a value, but got a null. Fill it in, or leave this field out with "
                "episode.keep(paths).",
                first // math.prod(shape),
            )
        if isinstance(values, pa.FixedSizeListArray):
            size = values.type.list_size
        elif isinstance(values, pa.ListArray | pa.LargeListArray):
            sizes = np.diff(values.offsets.to_numpy())
            size = int(sizes[0]) if len(sizes) else 0
            if (sizes != size).any():
                first = int((sizes != size).argmax())
                raise BadValue(
                    f"Expected lists of one length, but got {size} at first and {sizes[first]} "
                    "here. If they do vary, give the shape as [null] in meta/info.json.",
                    first // math.prod(shape),
                )
        else:
            return values, shape
        values, shape = values.flatten(), (*shape, size)
