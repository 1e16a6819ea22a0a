"""What a record means in plain text and in JSON Lines."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

from headrace.data.blocks import Block, Rows
from headrace.data.keys import Keys
from headrace.formats.lines.json_numbers import JsonField
from headrace.formats.lines.scanning import TextLayout, TextWindow
from headrace.support.tags import tagged

ReadWindows = Callable[[TextLayout], Iterator[TextWindow]]
"""Reads a file from the start of a layout."""

_LINE_END = re.compile(r"\r\n?")
_ARRAY_OF_OBJECTS = re.compile(r"\s*\[\s*\{")


class Misread(ValueError):
    """A fault that whoever knows the file has yet to place, unless it has its `line`."""

    def __init__(self, fault: str, line: int = 0) -> None:
        super().__init__(fault)
        self.line = line


class Grammar:
    name: str

    has_quotes = False
    """Whether a line end can lie within a record."""

    @property
    def is_wide(self) -> bool:
        """Whether there are so many columns that parsing one record costs as much as many."""
        return False

    def arguments(self) -> dict[str, Any]:
        return {}

    def layout(self, marked: TextLayout, head: str, windows: ReadWindows) -> TextLayout:
        """How a file that begins with `head` is written."""
        raise NotImplementedError

    def as_footer(self, record: bytes, layout: TextLayout) -> Misread | None:
        """The fault, if it sums up the others where it is a file's last and only one like it."""
        return None

    def parse(self, data: bytes, layout: TextLayout, keys: Keys) -> Block:
        """`data` is a record for each key. This raises `ValueError` if any is bad, and also if
        two have run together, as a file's last line does when it has no line end."""
        raise NotImplementedError


def _lines(data: bytes, layout: TextLayout, count: int) -> list[str]:
    text = data.decode(layout.encoding)
    if "\r" in text:
        text = _LINE_END.sub("\n", text) if layout.lone_cr else text.replace("\r\n", "\n")
    lines = text.removesuffix("\n").split("\n")
    if len(lines) != count:
        raise Misread(f"expected {count} lines, but got {len(lines)}.")
    return lines


@tagged("formats.lines.grammars.Text")
class PlainText(Grammar):
    name = "text"

    def layout(self, marked: TextLayout, head: str, windows: ReadWindows) -> TextLayout:
        # A stray CR in a file of LFs must not shift the lines of a parallel corpus.
        return marked._replace(lone_cr="\r" in head and "\n" not in head)

    def parse(self, data: bytes, layout: TextLayout, keys: Keys) -> Block:
        return Rows(_lines(data, layout, len(keys)), keys)


@tagged("formats.lines.grammars.JsonLines")
class JsonLines(Grammar):
    name = "jsonl"

    def __init__(self, floats: Sequence[str] | bool) -> None:
        self._floats = floats
        self.fields = JsonField()

    def arguments(self) -> dict[str, Any]:
        return {} if self._floats == [] else {"floats": self._floats}

    def layout(self, marked: TextLayout, head: str, windows: ReadWindows) -> TextLayout:
        layout = marked._replace(blank=" \t\r\n")
        if _ARRAY_OF_OBJECTS.match(head):
            records = (start for window in windows(layout) for start in window.starts)
            if len(list(islice(records, 2))) == 1:
                raise Misread(f"expected one JSON value a line, but got one array. {_WHOLE}", 1)
        return layout

    def parse(self, data: bytes, layout: TextLayout, keys: Keys) -> Block:
        values = json_values(data, layout, len(keys))
        if self.fields.children:
            self.fields.conform_all([value for value in values if type(value) is dict])
        return Rows(values, keys)


def json_values(data: bytes, layout: TextLayout, count: int) -> list[Any]:
    return list(map(_value, _lines(data, layout, count)))


_WHOLE = "Read a plain JSON file with hr.source(json.load(file))."
_decode = json.JSONDecoder().raw_decode


def _value(line: str) -> Any:
    try:
        value, end = _decode(line)
        if end == len(line):
            return value
    except (ValueError, RecursionError):
        pass
    try:
        return json.loads(line.removeprefix("\ufeff"))  # files that were joined keep their marks
    except RecursionError:
        raise Misread("the value is nested deeper than Python's recursion limit.") from None
    except json.JSONDecodeError as error:
        near = line[max(0, error.pos - 30) : error.pos + 30]
        raise Misread(
            f"expected one JSON value, but at column {error.colno} of the line, near {near!r}: "
            f"{error.msg}. {_advice(line.strip())}"
        ) from None


def _advice(line: str) -> str:
    if line.startswith(("//", "#", "```")):
        return "JSON Lines has no comments or code fences. Remove the line."
    if line in ("[", "{", "[{") or line.endswith("},"):
        return f"It looks like part of a JSON document of many lines. {_WHOLE}"
    return "Correct the line, or add skip_errors(limit) to read past it."
