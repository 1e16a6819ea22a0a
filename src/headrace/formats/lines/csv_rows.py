"""What a record means in CSV."""

import contextlib
import functools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from headrace.data.blocks import MANY_COLUMNS, Block
from headrace.data.keys import Keys
from headrace.formats.lines import csv_types
from headrace.formats.lines.csv_header import Dialect, fields_of, find_layout
from headrace.formats.lines.csv_types import NumberFormat, Odd
from headrace.formats.lines.files import LineFiles
from headrace.formats.lines.grammars import Grammar, Misread, ReadWindows
from headrace.formats.lines.scanning import CR, LF, QUOTE, SPACE, TextLayout
from headrace.formats.tables.arrow_nulls import Fill
from headrace.formats.tables.arrow_values import ArrowTable, arrow, chosen_columns, cut_evenly
from headrace.support.errors import DataError
from headrace.support.tags import tagged

_TOTAL = re.compile(r"(?i)\s*(grand )?(totals?|sum):?\s*")
_LABEL_BYTES = 128


@tagged("formats.lines.csv_rows.Csv")
class Csv(Grammar):
    name = "csv"

    def __init__(self, dialect: Dialect, columns: Sequence[str] | None) -> None:
        self.has_quotes = dialect.quoted
        self._dialect = dialect
        self._columns = columns
        self._types: dict[str, str] = {}
        self._chosen: dict[str, str] = {}
        self._numbers = NumberFormat()
        self._first = ""
        self._fill = Fill(None, {}, "")

    @property
    def is_wide(self) -> bool:
        return len(self._types) >= MANY_COLUMNS

    def arguments(self) -> dict[str, Any]:
        options = self._dialect._asdict() | self._numbers._asdict() | self._fill.arguments()
        return {"types": self._types, **options}

    def layout(self, marked: TextLayout, head: str, windows: ReadWindows) -> TextLayout:
        layout = find_layout(self._dialect, marked, head, windows)
        if layout.names and self._types:
            differing = self._types.keys() - layout.names
            if self._columns is None:
                differing |= set(layout.names) - self._types.keys() - {""}
            if differing:
                raise Misread(
                    f"expected the columns of {self._first}, but only one of the two files has "
                    f"{sorted(differing)!r:.200}. Choose those that all have with columns=[...].",
                    1,
                )
        return layout

    def choose_types(
        self, files: LineFiles, chosen: Mapping[str, Any], decimal: str | None, thousands: str
    ) -> None:
        count = len(files.refs)
        first = next((number for number in range(count) if files.layout(number).names), None)
        if first is None:
            raise DataError(f"{files.refs[0]} is empty. Expected a header. Export it again.")
        self._first, layout = str(files.refs[first]), files.layout(first)
        present = list(filter(None, layout.names))
        names = chosen_columns(self._columns, present, self._first)
        if chosen:
            chosen_columns(list(chosen), present, self._first)
        self._chosen = {name: csv_types.checked_type(name, kind) for name, kind in chosen.items()}
        self._types = dict.fromkeys(names, csv_types.TEXT)

        parts = list(files.sample(self._cells, first))
        pa = arrow()
        sample = {
            name: pa.concat_arrays([pa.array([], "string"), *(part[2][name] for part in parts)])
            for name in names
        }
        places = [(number, offset) for number, offsets, _ in parts for offset in offsets.tolist()]
        if decimal is None and thousands in (".", ","):
            decimal = "," if thousands == "." else "."
        unsettled = [cells for name, cells in sample.items() if self._chosen.get(name) != "str"]
        decimal = decimal or csv_types.likely_decimal(unsettled, layout.delimiter)
        self._numbers = NumberFormat(decimal, thousands)
        try:
            if len(places) > 1 and len(names) > 1 and names[0] not in chosen:
                _check_for_totals(names[0], sample[names[0]])
            self._types = {
                name: self._chosen.get(name) or csv_types.likely_type(name, cells, self._numbers)
                for name, cells in sample.items()
            }
        except Odd as odd:
            number, offset = places[odd.row]
            line = files.line_at(number, files.layout(number), offset)
            raise files.error(number, line, odd) from None

    def choose_fill(self, fill: Any) -> None:
        kinds = {name: arrow().type_for_alias(kind) for name, kind in self._types.items()}
        self._fill = Fill(fill, kinds, self._first)

    def parse(self, data: bytes, layout: TextLayout, keys: Keys) -> Block:
        cells = self._cells(data, layout, len(keys))
        if self.is_wide:
            with contextlib.suppress(ValueError):  # one by one, the error names the right column
                return ArrowTable(self._converted_together(cells)).block(slice(None), keys)
        arrays = {name: self._converted(name, column) for name, column in cells.items()}
        return ArrowTable(self._fill.applied(arrays)).block(slice(None), keys)

    def as_footer(self, record: bytes, layout: TextLayout) -> Misread | None:
        start = record[:_LABEL_BYTES].decode(layout.encoding, "replace")
        label, name = start.partition(layout.delimiter)[0].strip(' "'), layout.names[0]
        is_total = len(layout.names) > 1 and _TOTAL.fullmatch(label) and name not in self._chosen
        return Misread(_looks_like_totals(label, name)) if is_total else None

    def _converted(self, name: str, cells: Any) -> Any:
        kind = self._types[name]
        return csv_types.converted(name, cells, kind, self._numbers, chosen=name in self._chosen)

    def _converted_together(self, cells: dict[str, Any]) -> dict[str, Any]:
        """A call to Arrow costs as much as hundreds of values, so like columns share one."""
        alike = defaultdict[object, list[str]](list)
        for name, kind in self._types.items():
            alike[kind, name in self._chosen, self._fill.value_of(name)].append(name)
        arrays = dict(cells)
        for names in alike.values():
            joined = arrow().concat_arrays([cells[name] for name in names])
            values = self._fill.filled(names[0], self._converted(names[0], joined))
            arrays.update(zip(names, cut_evenly(values, len(names)), strict=True))
        return arrays

    def _cells(self, data: bytes, layout: TextLayout, count: int) -> dict[str, Any]:
        """The text of each column."""
        pa, csv = arrow(), arrow("pyarrow.csv")
        if layout.encoding != "utf-8" or not data.isascii():  # which also checks UTF-8
            data, layout = data.decode(layout.encoding).encode(), layout._replace(encoding="utf-8")
        if layout.quoted and b'"' in data:
            _check_quotes(data, layout)
        if layout.spaced:
            data = _without_spaces(data, layout)
        # Arrow would take a first field's U+FEFF for a byte-order mark, and so gets an empty line.
        data = b"\n" + data
        _check_for_header(data, layout, count)
        numbers = list(map(str, range(len(layout.names))))
        named = dict(zip(layout.names, numbers, strict=True))
        nameless = [number for number, name in zip(numbers, layout.names, strict=True) if not name]
        wanted = [*map(named.__getitem__, self._types), *nameless]
        try:
            table = csv.read_csv(
                pa.BufferReader(data),
                csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=numbers),
                csv.ParseOptions(
                    delimiter=layout.delimiter,
                    quote_char=layout.quoted and '"',
                    newlines_in_values=True,
                ),
                csv.ConvertOptions(
                    check_utf8=False,
                    column_types=dict.fromkeys(wanted, pa.string()),
                    include_columns=wanted,
                ),
            )
        except pa.ArrowInvalid:
            table = None
        if table is None or table.num_rows != count:
            raise _misshapen(data[1:].decode() if count == 1 else "", layout)
        for number in nameless:
            if any(map(str.strip, table.column(number).unique().to_pylist())):
                raise Misread(f"column {int(number) + 1} has a value, but no name. Give it one.")
        [batch] = table.combine_chunks().to_batches()
        return dict(zip(self._types, batch.columns, strict=False))


def _misshapen(record: str, layout: TextLayout) -> Misread:
    return Misread(
        f"expected {len(layout.names)} fields with {layout.delimiter!r} between them, but got "
        f"{len(fields_of(record, layout))} in {record.strip()!r:.80}. Correct the row, putting "
        "quotes around any value that holds the delimiter, or add skip_errors(limit)."
    )


def _check_for_header(data: bytes, layout: TextLayout, count: int) -> None:
    """Files that were joined keep their headers. In a lone column, the name may well be a value."""
    if (header := _header_pattern(layout.names, layout.delimiter)) and header[0] in data:
        found = header[1].search(data)
        if found and (count > 1 or not found.start()):
            raise Misread(
                "expected values, but the row repeats the columns' names. Remove it, or read the "
                "files that were joined apart. If you passed names=, pass skip=1 too."
            )


@functools.lru_cache(maxsize=64)
def _header_pattern(
    names: tuple[str, ...], delimiter: str
) -> tuple[bytes, re.Pattern[bytes]] | None:
    """The longest name, which is quick to look for, and a pattern for the first few."""
    if len(list(filter(None, names))) < 2:
        return None
    fields = ["" if re.fullmatch(r"column_\d+", name) else name for name in names[:32]]
    row = re.escape(delimiter).join(f' *+"?+ *+{re.escape(field)} *+"?+ *+' for field in fields)
    pattern = f"[\r\n](?:\ufeff)?{row}(?![^\r\n{re.escape(delimiter)}])"
    longest = max(fields, key=len)
    return (longest.encode(), re.compile(pattern.encode())) if longest else None


def _check_quotes(data: bytes, layout: TextLayout) -> None:
    """Arrow forgives these faults, and would then take the lines that follow for one value."""
    units = layout.units(data + b"\n")
    quotes = layout.quotes(units)
    after = units[quotes[1::2] + 1]
    padding = re.compile(rb" +([\r\n%b]|\Z)" % re.escape(layout.delimiter.encode()))
    for i in np.flatnonzero(after == SPACE).tolist():
        after[i] = LF if padding.match(data, quotes.item(2 * i + 1) + 1) else SPACE
    if len(quotes) % 2 or not np.isin(after, [LF, CR, QUOTE, ord(layout.delimiter)]).all():
        raise Misread(
            f"a field starts with a quote, but does not end with one, in "
            f"{data[:200].decode(errors='replace')!r:.80}. Close it and double the quotes within. "
            "If quotes are ordinary characters in this file, pass quoted=False."
        )


def _without_spaces(data: bytes, layout: TextLayout) -> bytes:
    units = layout.units(data)
    spaces = np.flatnonzero((units[1:] == SPACE) & (units[:-1] == ord(layout.delimiter))) + 1
    if layout.quoted:
        spaces = spaces[layout.quotes(units).searchsorted(spaces) % 2 == 0]
    return np.delete(units, spaces).tobytes()


def _check_for_totals(name: str, cells: Any) -> None:
    last = cells[-1].as_py()
    if _TOTAL.fullmatch(last) and cells.index(last).as_py() == len(cells) - 1:
        raise Odd(_looks_like_totals(last, name), len(cells) - 1)


def _looks_like_totals(label: str, name: str) -> str:
    return (
        f"the row starts with {label!r}, and looks like a row of totals. Remove it, or pass "
        f"types={{{name!r}: 'str'}} to read it as data."
    )
