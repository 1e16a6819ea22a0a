"""`fill=`: values in place of the nulls of a table's columns."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from headrace.formats.tables.arrow_values import arrow, chosen_columns
from headrace.support.tags import tagged


@tagged("formats.arrow_nulls.Fill")
class Fill:
    """A lone value is for the integer and bool columns, which have no NaN to stand for a null."""

    def __init__(self, fill: Any, kinds: Mapping[str, Any], file: str) -> None:
        if isinstance(fill, Mapping):
            names = chosen_columns(list(fill), list(kinds), file) if fill else []
            values = {name: fill[name] for name in names}
        else:
            values = {name: fill for name, kind in kinds.items() if _lacks_nan(kind)}
        self._scalars = {
            name: _scalar(name, value, kinds[name])
            for name, value in values.items()
            if value is not None
        }

    def arguments(self) -> dict[str, Any]:
        values = {name: str(scalar) for name, scalar in self._scalars.items()}
        return {"fill": values} if values else {}

    def value_of(self, name: str) -> str:
        """Equal for columns of one type that are filled alike."""
        return repr(self._scalars.get(name))

    def applied(self, arrays: dict[str, Any]) -> dict[str, Any]:
        return arrays | {name: self.filled(name, arrays[name]) for name in self._scalars}

    def filled(self, name: str, array: Any) -> Any:
        """Raises `ValueError` if an integer would be rounded."""
        scalar = self._scalars.get(name)
        if scalar is None or (not array.null_count and not _lacks_nan(array.type)):
            return array
        try:
            return array.cast(scalar.type).fill_null(scalar)
        except arrow().ArrowInvalid as error:
            raise ValueError(
                f"fill makes floats of column {name!r}, which would round it: {error}. Fill it "
                f"with an integer, as in fill={{{name!r}: 0}}."
            ) from None


def _lacks_nan(kind: Any) -> bool:
    return bool(arrow().types.is_integer(kind) or arrow().types.is_boolean(kind))


def _scalar(name: str, value: Any, kind: Any) -> Any:
    pa = arrow()
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    if pa.types.is_dictionary(kind):
        kind = kind.value_type
    if _lacks_nan(kind) and isinstance(value, float):
        kind = pa.float64()
    elif _lacks_nan(kind) and isinstance(value, int) and value in (0, 1):
        value = bool(value) if pa.types.is_boolean(kind) else int(value)
    try:
        return pa.scalar(value, kind)
    except (pa.ArrowException, TypeError, OverflowError):
        raise ValueError(
            f"Expected a fill value that fits {kind} for the column {name!r}, but got "
            f"{value!r:.60}. Give each column its own: fill={{{name!r}: ..., ...}}."
        ) from None
