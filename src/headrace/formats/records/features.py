"""What a feature of an Example is expected to hold."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from headrace.support.tags import tagged

_MAX_VALUES = 2**31 - 1  # no record has room for more


@tagged("formats.features.Feature")
@dataclass(frozen=True, init=False, repr=False)
class Feature:
    """The dtype and shape of one feature, or feature list, of a TFRecord's Examples.

    Args:
        dtype: A NumPy dtype, `"bytes"` or `"str"`. Float dtypes read a float list; integer dtypes
            and `bool` read an int64 list. A value that does not fit is an error, except that
            `uint64` takes the stored bits as they are, which is how it is written.
        shape: `None` stands for a size that varies. The first axis of a feature list is its steps,
            and only a feature list can vary in a second axis.
        default: The value for records that lack the feature, broadcast to `shape`. Without one,
            such a record is an error; but a feature whose shape varies is then empty.

    >>> paths = hr.write_tfrecord([{"box": [1, 2, 3, 4]}], "boxes.tfrecord")
    >>> features = {"box": hr.Feature("int64", (2, 2)), "name": hr.Feature("str", default="?")}
    >>> record = hr.tfrecord(paths, features)[0]
    >>> record["box"].tolist(), record["name"]
    ([[1, 2], [3, 4]], '?')
    """

    dtype: str
    shape: tuple[int | None, ...]
    default: Any

    def __init__(
        self, dtype: npt.DTypeLike, shape: int | Sequence[int | None] = (), default: Any = ...
    ) -> None:
        object.__setattr__(self, "dtype", _dtype_name(dtype))
        object.__setattr__(self, "shape", _checked_shape(shape))
        required = default is ... or default is None
        object.__setattr__(self, "default", ... if required else self._checked_default(default))

    def __repr__(self) -> str:
        default = "" if self.default is ... else f", default={self.default!r}"
        return f"Feature({self.dtype!r}, {self.shape}{default})"

    @property
    def _array_dtype(self) -> np.dtype[Any]:
        """The dtype of the arrays that this feature is read into."""
        return np.dtype(object if self.dtype in ("bytes", "str") else self.dtype)

    def _checked_default(self, default: Any) -> Any:
        """The default as plain Python values, which compare and print as expected."""
        if None in self.shape:
            raise ValueError(
                f"A feature of shape {self.shape} is empty where it is absent, so it takes no "
                "default. Leave the default out, or give a fixed shape."
            )
        given = np.array(default, object)
        try:
            np.broadcast_to(given, self.shape)  # type: ignore[arg-type]
        except ValueError:
            raise ValueError(
                f"The default has shape {given.shape}, but the feature has {self.shape}. "
                "Give one value, or an array of the feature's shape."
            ) from None
        values = [self._checked_value(value) for value in given.flat]
        return np.array(values, object).reshape(given.shape).tolist()

    def _checked_value(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if self.dtype == "bytes" and isinstance(value, str):
            return value.encode()
        if self._array_dtype.kind == "O":
            if isinstance(value, bytes if self.dtype == "bytes" else str):
                return value
        elif isinstance(value, int | float):
            try:
                with np.errstate(over="raise"):
                    converted = self._array_dtype.type(value).item()
            except (OverflowError, FloatingPointError, ValueError):
                pass
            else:
                if self._array_dtype.kind == "f" or converted == value:
                    return converted
        raise ValueError(f"The default {value!r} does not fit the dtype {self.dtype!r}.")


def _dtype_name(dtype: Any) -> str:
    try:
        known = None if dtype is None else np.dtype(dtype)
    except TypeError:
        known = None
    if known is not None and known.kind in "biuf":
        return str(known.name)
    if known is not None and known.kind in "SU" and not known.itemsize:
        return "bytes" if known.kind == "S" else "str"
    raise TypeError(
        f"A Feature's dtype is a NumPy float, integer or bool dtype such as 'float32', or 'bytes' "
        f"or 'str', but got {dtype!r}."
    )


def _checked_shape(shape: Any) -> tuple[int | None, ...]:
    try:
        given = shape if np.iterable(shape) else (operator.index(shape),)
        sizes = tuple(None if size is None else operator.index(size) for size in given)
    except TypeError:
        raise TypeError(
            f"A Feature's shape is a tuple such as (), (3, 4) or (None,), but got {shape!r}."
        ) from None
    fixed = [size for size in sizes if size is not None]
    if any(size < 0 for size in fixed):
        raise ValueError(f"The shape {sizes} has a negative size. Write None for one that varies.")
    if sizes[1:].count(None) > 1 or (None in sizes and 0 in fixed):
        raise ValueError(
            f"An Example stores no shapes, so the sizes in {sizes} cannot be worked out. "
            "Read the feature with shape (None,), and reshape it in a map."
        )
    if math.prod(size or 1 for size in fixed) > _MAX_VALUES:
        raise ValueError(f"The shape {sizes} has more values than a record can hold.")
    return sizes
