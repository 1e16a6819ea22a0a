"""Depth in video: the codes in a frame's first plane, and the distances that they stand for."""

import functools
from typing import Any, NamedTuple

import numpy as np

from headrace.data.keys import Array
from headrace.support.errors import DataError
from headrace.support.tags import tagged

QUANTISED_BITS = 12


@tagged("formats.depth.Quantiser")
class Quantiser(NamedTuple):
    """LeRobot's: codes are evenly spaced between two distances, or between their logarithms."""

    nearest: float
    farthest: float
    shift: float
    """What is added before the logarithm is taken. These three are in metres."""

    is_logarithmic: bool
    units_per_metre: float


@functools.lru_cache(16)
def _distances(quantiser: Quantiser) -> Array:
    nearest, farthest, shift, is_logarithmic, units_per_metre = quantiser
    if is_logarithmic:
        metres = np.geomspace(nearest + shift, farthest + shift, 2**QUANTISED_BITS) - shift
    else:
        metres = np.linspace(nearest, farthest, 2**QUANTISED_BITS)
    return np.asarray(metres.clip(nearest, farthest) * units_per_metre, np.float32)


def bits_of(pixel_format: Any) -> int:
    """How many bits each value has in one of PyAV's formats."""
    return int(pixel_format.components[0].bits)


def depth_in(frame: Any, quantiser: Quantiser | None) -> Array:
    """The plane is read as it is, since a conversion would stretch the range and lose levels."""
    form, plane = frame.format, frame.planes[0]
    is_alone = form.is_planar or len(form.components) == 1
    wanted = f"{QUANTISED_BITS}" if quantiser else "9 to 16"
    if not is_alone or bits_of(form) not in ((QUANTISED_BITS,) if quantiser else range(9, 17)):
        raise DataError(
            f"holds {form.name} frames, but depth of {wanted} bits in a plane of its own was "
            "expected. Encode it as the dataset's other videos are, or correct its metadata."
        )
    rows = np.frombuffer(plane, ">u2" if form.is_big_endian else "<u2")
    codes = rows.reshape(plane.height, -1)[:, : plane.width, None]
    return codes if quantiser is None else _distances(quantiser).take(codes, mode="clip")
