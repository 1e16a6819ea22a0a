"""The types of CSV columns: chosen once from the first rows, and then held to."""

import contextlib
from typing import Any, NamedTuple

import numpy as np

from headrace.formats.lines.grammars import Misread
from headrace.formats.tables.arrow_values import arrow
from headrace.support.tags import tagged

TEXT = "str"

_MISSING = ["", "na", "n/a", "#n/a", "#na", "<na>", "null", "none", "\\n"]
_INTEGER = r"^(0|-?[1-9]\d*)$"
_DIGITS = r"^[+-]?\d+$"
_FLOAT = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|nan|inf|infinity)$"
_CODE = r"^(\+\d+$|0\d+$|\d{16,}$)"  # as a number it would not be the same again
_UNSIGNED_CODE = r"^[+-]?(0\d+|\d{16,})$"
_DECIMAL_COMMA = r"(?i)^-?\d+,(\d{1,2}|\d{4,}|\d+e[+-]?\d+)$|^-?(0|\d{4,}),\d+$"
_GROUPED = r"^-?\d{1,3}([,. '\x{a0}\x{202f}]\d{3})+([.,]\d+)?$"
_RARE = 0.01


@tagged("formats.lines.csv_types.Numbers")
class NumberFormat(NamedTuple):
    decimal: str = "."
    thousands: str = ""


class Odd(Misread):
    """A value, by its `row` in the sample, that leaves its column's type in doubt."""

    def __init__(self, fault: str, row: int) -> None:
        super().__init__(fault)
        self.row = row


def checked_type(name: str, kind: Any) -> str:
    with contextlib.suppress(TypeError):
        dtype = np.dtype(kind)
        if kind is not None and dtype.kind == "U":
            return TEXT
        if kind is not None and (dtype.kind in "biu" or dtype.name in ("float32", "float64")):
            return str(dtype.name)
    raise ValueError(
        f'Expected "str", "bool", "float32", "float64" or an integer type for the column '
        f"{name!r}, but got {kind!r}. Read it as text, and convert it in a map."
    )


def _matches(cells: Any, pattern: str) -> Any:
    matched = arrow("pyarrow.compute").match_substring_regex(cells, pattern)
    return matched.fill_null(False).to_numpy(zero_copy_only=False)


def _trimmed(cells: Any) -> Any:
    """The cells without their padding, and with a null for each missing value."""
    pc = arrow("pyarrow.compute")
    cells = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.is_in(pc.utf8_lower(cells), arrow().array(_MISSING)), None, cells)


def _plain(cells: Any, numbers: NumberFormat) -> Any:
    """Numbers as Python writes them. What is no number as `numbers` has it stays none."""
    pc = arrow("pyarrow.compute")
    if numbers == NumberFormat():
        return cells
    if numbers.thousands:
        marks = r"[ \x{a0}\x{202f}]" if numbers.thousands == " " else f"[{numbers.thousands}]"
        fits = _matches(cells, rf"^[+-]?\d{{1,3}}({marks}\d{{3}})+([{numbers.decimal}]\d*)?$")
        cells = pc.if_else(fits, pc.replace_substring_regex(cells, marks, ""), cells)
    if numbers.decimal == ",":
        cells = pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".")
    return cells


def likely_decimal(columns: list[Any], delimiter: str) -> str:
    """A comma, if some column has numbers that can be read in no other way, and none a point."""
    if delimiter == ",":
        return "."
    comma = point = False
    for cells in map(_trimmed, columns):
        present = len(cells) - cells.null_count
        if _matches(cells, _DECIMAL_COMMA).any():
            comma |= _matches(cells, r"(?i)^-?[\d.]+(,\d+)?(e[+-]?\d+)?$").sum() == present
        elif _matches(cells, r"^-?\d+\.(\d{1,2}|\d{4,})$").any():
            point |= _matches(cells, _FLOAT).sum() == present
    return "," if comma and not point else "."


def likely_type(name: str, cells: Any, numbers: NumberFormat) -> str:
    written = _trimmed(cells)
    present = written.is_valid().to_numpy(zero_copy_only=False)
    count = present.sum()
    if not count:
        return TEXT
    if _matches(written, "(?i)^(true|false)$").sum() == count:
        return "bool"
    plain = _plain(written, numbers)
    if _matches(plain, _INTEGER).sum() == count:
        for kind in ("int64", "uint64"):
            with contextlib.suppress(ValueError):
                plain.cast(kind)
                return kind
        return TEXT
    numeric = _matches(plain, _FLOAT)
    has_signs = _matches(plain, r"^-\d").any() and not _matches(plain, _UNSIGNED_CODE).any()
    if (
        not has_signs
        and _matches(plain, _CODE).any()
        and _matches(plain, _DIGITS).sum() == numeric.sum()
    ):
        return TEXT
    if numeric.sum() == count:
        return TEXT if _matches(plain, r"^0\d").any() else "float64"
    odd = np.flatnonzero(present & ~numeric)
    row = odd.item(0)
    got = f"column {name!r} has {written[row].as_py()!r:.60}"
    as_text = f"pass types={{{name!r}: 'str'}} to keep it as text."
    grouped = _matches(written, _GROUPED)
    commas = _matches(written, r"^-?\d+,\d+$")
    if (grouped | commas | _matches(written, _FLOAT))[odd].all():
        raise Odd(
            f"{got}, which can be read in more than one way. Say how numbers are written, as in "
            f"decimal=',' or thousands=',', or {as_text}",
            row,
        )
    if count > 3 and len(odd) <= max(1, _RARE * count):
        raise Odd(
            f"{got} among numbers. If the row is one of units, totals or further names, remove "
            f"it. If it is the header, below a title, pass skip=. Else correct the value, or "
            f"{as_text}",
            row,
        )
    return TEXT


def converted(name: str, cells: Any, kind: str, numbers: NumberFormat, *, chosen: bool) -> Any:
    """`chosen` tells a type that the user gave from one that the first rows had."""
    if kind == TEXT:
        return cells
    if numbers == NumberFormat():
        with contextlib.suppress(ValueError):
            return _cast(cells, kind, chosen)
    try:
        return _cast(_plain(_trimmed(cells), numbers), kind, chosen)
    except ValueError:
        why = "" if chosen else ", as in the first rows"
        raise Misread(
            f"expected {kind} in column {name!r}{why}, but got {cells[0].as_py()!r:.60}. Correct "
            f"it, or give the column a type that holds all its values, as in "
            f"types={{{name!r}: 'str'}}{' or float64' * ('int' in kind)}."
        ) from None


def _cast(cells: Any, kind: str, chosen: bool) -> Any:
    values = cells.cast(kind)
    if "int" in kind and not chosen and not values.cast("string").equals(cells):
        raise ValueError("A number would lose its leading zeros.")
    return values
