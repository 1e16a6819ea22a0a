"""Tells depth from pictures. The metadata says what may be depth, and a first frame decides."""

import contextlib
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from headrace.episodes.columns import StepLayout
from headrace.episodes.lerobot.features import LeRobotField
from headrace.formats.media.depth import Quantiser
from headrace.formats.media.images import decode_image
from headrace.formats.media.video import bits_in
from headrace.storage import FileRef
from headrace.support.errors import DataError

# What LeRobot's reader takes where the metadata has only some of them.
_QUANTISER = {
    "video.depth_min": 0.01,
    "video.depth_max": 10.0,
    "video.shift": 3.5,
    "video.use_log": True,
}
_UNITS_PER_METRE = {"m": 1.0, "mm": 1000.0}
_DEEP_FORMATS = tuple(f"{bits}{order}" for bits in (10, 12, 14, 16) for order in ("le", "be"))


def may_be_depth(field: LeRobotField, info: dict[str, Any]) -> bool:
    is_flagged = info.get("is_depth_map") or info.get("video.is_depth_map")
    is_grey = field.layout.shape[-1:] == (1,) or str(info.get("video.pix_fmt")).startswith("gray")
    return field.kind in ("image", "video") and (is_flagged or is_grey or "depth" in field.name)


def of_image(field: LeRobotField, data: bytes) -> LeRobotField:
    """The field with the narrowest dtype that holds the image `data`."""
    for dtype in np.uint8, np.uint16, np.float32:
        with contextlib.suppress(DataError):
            channels = decode_image(data, dtype=dtype).shape[2]
            layout = StepLayout(np.dtype(dtype), (*field.layout.shape[:2], channels))
            return field if dtype is np.uint8 else field._replace(layout=layout)
    return field


def of_video(
    field: LeRobotField, info: dict[str, Any], paths: Iterable[FileRef], where: str
) -> LeRobotField:
    """The field as the first readable file of `paths` has it, or else as its format is declared."""
    is_deep = str(info.get("video.pix_fmt")).endswith(_DEEP_FORMATS)
    for path in paths:
        with contextlib.suppress(DataError):
            is_deep = bits_in(path) > 8
            break
    if not is_deep:
        return field
    quantiser = _quantiser(info, f"{field.name!r} in {where}")
    layout = StepLayout(np.dtype("f4" if quantiser else "u2"), (*field.layout.shape[:2], 1))
    return field._replace(layout=layout, quantiser=quantiser)


def unit_of(field: LeRobotField, info: dict[str, Any]) -> str | None:
    """None where the values are bare codes, or no depth."""
    if field.quantiser is not None:
        return str(info.get("depth_unit") or "mm")
    return info.get("depth_unit") if field.kind == "image" else None


def _quantiser(info: dict[str, Any], where: str) -> Quantiser | None:
    given = {key: info[key] for key in _QUANTISER if info.get(key) is not None}
    if not given:
        return None
    nearest, farthest, shift, is_logarithmic = (_QUANTISER | given).values()
    unit = str(info.get("depth_unit") or "mm")
    if not (
        all(
            type(each) in (int, float) and math.isfinite(each)
            for each in (nearest, farthest, shift)
        )
        and nearest < farthest
        and (nearest + shift > 0 or not is_logarithmic)
        and unit in _UNITS_PER_METRE
    ):
        raise DataError(
            f"Expected {where} to have a depth_min below its depth_max, a shift that makes both "
            f'positive, and "m" or "mm" as its depth_unit, but got {given} and {unit!r}. '
            "Correct it."
        )
    return Quantiser(nearest, farthest, shift, bool(is_logarithmic), _UNITS_PER_METRE[unit])
