"""Finds a CSV file's delimiter and header. Where they are in doubt, it says so."""

from __future__ import annotations

import re
from collections import Counter
from itertools import islice
from typing import NamedTuple

from headrace.formats.lines.grammars import Misread, ReadWindows
from headrace.formats.lines.scanning import TextLayout
from headrace.support.tags import tagged

MAX_COLUMNS = 100_000

_DELIMITERS = "\t;,|"
_ROWS_SEEN = 200
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n|\Z)")
_EXCEL_LINE = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?")
_QUOTED = re.compile(r'"[^"]*"')


@tagged("formats.lines.csv_header.Dialect")
class Dialect(NamedTuple):
    """What the user has said of the files."""

    delimiter: str | None
    names: tuple[str, ...] | None
    skip: int | None
    quoted: bool


class _Row(NamedTuple):
    line: int
    stop: int
    text: str


def fields_of(text: str, layout: TextLayout) -> list[str]:
    """The fields of one record. Python's `csv` is not used, as it has a global size limit."""
    delimiter, text = re.escape(layout.delimiter), text.rstrip("\r\n")
    if not layout.quoted or '"' not in text:
        return text.split(layout.delimiter)
    field = rf'{delimiter}{" ?" * layout.spaced}(?:"((?:[^"]++|"")*+)")?([^{delimiter}]*)'
    found = re.findall(field, layout.delimiter + text)
    return [quoted.replace('""', '"') + bare for quoted, bare in found]


def find_layout(
    dialect: Dialect, marked: TextLayout, head: str, windows: ReadWindows
) -> TextLayout:
    line, delimiter = 1 + (dialect.skip or 0), dialect.delimiter
    start = _after_lines(marked, dialect.skip or 0, windows)
    first_line = next(_LINE.finditer(head))[0]
    if said := _EXCEL_LINE.fullmatch(first_line):
        delimiter = delimiter or (said[1] if said[1].isascii() else None)
        if not dialect.skip:
            line, start = 2, _after_lines(marked, 1, windows)
    rest = head[sum(len(found[0]) for found in islice(_LINE.finditer(head), line - 1)) :]
    if not rest and (window := next(windows(marked._replace(start=start)), None)):
        rest = window.data.decode(marked.encoding, "replace")
    delimiter = delimiter or _likely_delimiter(rest, dialect.quoted, line)
    top = _QUOTED.sub("x", next(_LINE.finditer(rest.lstrip()))[0]).strip().rstrip(delimiter)
    layout = marked._replace(
        start=start,
        blank=" \t\r\n" + delimiter,
        delimiter=delimiter,
        quoted=dialect.quoted,
        spaced=0 < top.count(delimiter) == top.count(delimiter + " "),
    )
    if dialect.names is not None:
        return layout._replace(names=dialect.names)
    rows = _first_rows(layout, line, windows)
    if not rows:
        return layout
    table = [[field.strip() for field in fields_of(row.text, layout)] for row in rows]
    if len(table[0]) > MAX_COLUMNS:
        raise Misread(f"expected at most {MAX_COLUMNS:,} columns, but got {len(table[0]):,}.", 1)
    table[0] = _padded_like(table[0], table[1:])
    if dialect.skip is None:
        _check_for_title(table, rows)
        _check_is_header(table, rows[0].line)
    return layout._replace(start=rows[0].stop, names=_names(table, rows[0].line))


def _after_lines(marked: TextLayout, count: int, windows: ReadWindows) -> int:
    offset = marked.start
    for window in windows(marked) if count else ():
        offset = window.offset + window.stops[:count].item(-1)
        if (count := count - len(window.stops)) <= 0:
            break
    return offset


def _likely_delimiter(text: str, quoted: bool, line: int) -> str:
    """The one that cuts the most lines into one number of fields."""
    bare = _QUOTED.sub("x", text) if quoted else text
    lines = [each for each in re.split(r"[\r\n]+", bare, maxsplit=_ROWS_SEEN) if each.strip()]
    del lines[_ROWS_SEEN - 1 :]  # the last is all the rest
    scores = {}
    for delimiter in _DELIMITERS:
        counts = [each.count(delimiter) for each in lines]
        for count, agreeing in Counter(filter(None, counts)).most_common(1):
            if 2 * agreeing >= len(lines) or counts[0]:
                scores[delimiter] = agreeing, counts[0] == count, count
    best = [each for each, score in scores.items() if score == max(scores.values())]
    if len(best) > 1 and best[0] != "\t":
        raise Misread(
            f"both {best[0]!r} and {best[1]!r} could be what separates the fields. "
            f"Say which, as in delimiter={best[0]!r}.",
            line,
        )
    return best[0] if best else ","


def _first_rows(layout: TextLayout, line: int, windows: ReadWindows) -> list[_Row]:
    rows: list[_Row] = []
    for data, offset, starts, stops in windows(layout):
        units = layout.units(data)
        ends = layout.line_ends(units) * units.itemsize
        for start, stop in islice(zip(starts.tolist(), stops.tolist(), strict=True), _ROWS_SEEN):
            text = data[start:stop].decode(layout.encoding, "replace" if rows else "strict")
            rows.append(_Row(line + int(ends.searchsorted(start)), offset + stop, text))
        if len(rows) > 1:
            break
        line += int(ends.searchsorted(stops[-1])) if len(stops) else len(ends)
    return rows


def _padded_like(header: list[str], rows: list[list[str]]) -> list[str]:
    """Some programs end only the header, or only the rows, with a delimiter."""
    widths = set(map(len, rows))
    if widths == {len(header) + 1} and not any(row[-1] for row in rows):
        return [*header, ""]
    return header[:-1] if widths == {len(header) - 1} and not header[-1] else header


def _check_for_title(table: list[list[str]], rows: list[_Row]) -> None:
    """A title has fewer fields than the table, or as many with a spreadsheet's padding."""
    width = Counter(map(len, reversed(table))).most_common(1)[0][0]
    used = [i for i in range(1, width) if any(len(row) == width and row[i] for row in table)]

    def could_be_header(row: list[str]) -> bool:
        return len(row) >= width and all(row[i] for i in used)

    if could_be_header(table[0]):
        return
    below = next((rows[i] for i, row in enumerate(table) if could_be_header(row)), rows[-1])
    raise Misread(
        f"expected a name for each of the {width} columns, but got {rows[0].text.strip()!r:.80}. "
        f"If that is a title, and the header is {below.text.strip()!r:.80} on line {below.line}, "
        f"pass skip={below.line - 1}. If it is the header, say so with skip={rows[0].line - 1}, "
        "and check delimiter=.",
        rows[0].line,
    )


def _check_is_header(table: list[list[str]], line: int) -> None:
    """Numbers can be names when they count, as years and the columns of a matrix do."""
    over_numbers = [
        name
        for name, *cells in zip(*table, strict=False)
        if name and any(cells) and all(_NUMBER.fullmatch(cell) for cell in cells if cell)
    ]
    if not over_numbers or not all(map(_NUMBER.fullmatch, over_numbers)):
        return
    if len(over_numbers) > 1 and all(name.isdecimal() and len(name) < 9 for name in over_numbers):
        first = int(over_numbers[0])
        counting = [str(first + i) for i in range(len(over_numbers))]
        if over_numbers == counting and (first == 0 or 1000 < first < 3000):
            return
    raise Misread(
        f"expected the columns' names, but {table[0]!r:.80} looks like data. If the file has no "
        f"header, pass names=[...]. If these are the names, pass skip={line - 1} to say so.",
        line,
    )


def _names(table: list[list[str]], line: int) -> tuple[str, ...]:
    """A column with no name and no values keeps the empty name, and is not read."""
    names = list(table[0])
    for i, name in enumerate(names):
        if not name and any(row[i : i + 1] not in ([], [""]) for row in table):
            names[i] = f"column_{i + 1}"  # such as the index that pandas writes
    for name, count in Counter(filter(None, names)).most_common(1):
        if count > 1:
            raise Misread(
                f"expected distinct names, but {count} columns are called {name!r}. Rename them, "
                f"or pass names=[...] and skip={line}.",
                line,
            )
    return tuple(names)
