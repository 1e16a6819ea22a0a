"""Finds where the records of a text file start and stop, without decoding or parsing them."""

import codecs
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from headrace.data.keys import Positions
from headrace.support.tags import tagged

Units = np.ndarray[Any, Any]
"""Text as its code units: bytes, or the wider ones of UTF-16 and UTF-32."""

MAX_RECORD_BYTES = 128 << 20
WINDOW_BYTES = 1 << 18

# Parsing a window costs some microseconds for each column, which its rows should outweigh.
WINDOW_BYTES_PER_COLUMN = 2048
LARGEST_WINDOW_BYTES = 16 << 20

LF, CR, SPACE, QUOTE = b'\n\r "'

_UNITS = {"utf-16-le": "<u2", "utf-16-be": ">u2", "utf-32-le": "<u4", "utf-32-be": ">u4"}
_MARKS = (
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF32_LE, "utf-32-le"),  # before UTF-16's, which it starts with
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)


class Overlong(Exception):
    """Its argument is the offset of a record that is longer than `MAX_RECORD_BYTES`."""


class TextWindow(NamedTuple):
    """Some bytes of a file, from `offset` on, and where whole records lie in them."""

    data: bytes
    offset: int
    starts: Positions
    stops: Positions
    """The offset after each record's line end."""


@tagged("formats.lines.scanning.Layout")
class TextLayout(NamedTuple):
    """How one file is written."""

    encoding: str = "utf-8"
    start: int = 0
    """The offset of the first record."""
    lone_cr: bool = True
    """Whether a CR ends a line by itself."""
    blank: str = ""
    """A line of only these characters is no record."""
    delimiter: str = ""
    quoted: bool = False
    spaced: bool = False
    """Whether a space follows each delimiter."""
    names: tuple[str, ...] = ()

    @property
    def window_bytes(self) -> int:
        """How much is worth parsing at once."""
        wanted = WINDOW_BYTES_PER_COLUMN * len(self.names)
        return min(max(WINDOW_BYTES, wanted), LARGEST_WINDOW_BYTES)

    def units(self, data: bytes) -> Units:
        dtype = np.dtype(_UNITS.get(self.encoding, "u1"))
        return np.frombuffer(data, dtype, len(data) // dtype.itemsize)

    def line_ends(self, units: Units, *, final: bool = True) -> Positions:
        ends = np.flatnonzero(units == LF)
        if self.lone_cr and len(returns := np.flatnonzero(units == CR)):
            if not final and returns[-1] == len(units) - 1:  # an LF may follow
                returns = returns[:-1]
            lone = returns[units[np.minimum(returns + 1, len(units) - 1)] != LF]
            ends = np.sort(np.concatenate([ends, lone])) if len(lone) else ends
        return ends

    def quotes(self, units: Units) -> Positions:
        """The quotes that open and close fields, by turns. A doubled one closes and opens."""
        found = np.flatnonzero(units == QUOTE)
        before = np.where(found > 0, units[found - 1], LF)
        if self.spaced:
            before = np.where((before == SPACE) & (found > 1), units[found - 2], before)
        begins_field = (before == ord(self.delimiter)) | (before == LF) | (before == CR)
        if (begins_field | (np.diff(found, prepend=-2) == 1))[::2].all():
            return found
        kept: list[int] = []  # some are ordinary characters, as in: 5" disk
        for at, begins in zip(found.tolist(), begins_field.tolist(), strict=True):
            if len(kept) % 2 or begins or (kept and kept[-1] == at - 1):
                kept.append(at)
        return np.array(kept, np.int64)

    def window(self, data: bytes, offset: int, *, final: bool) -> tuple[TextWindow, int]:
        """The records in `data`, which begins a line, and how many of its bytes that settles."""
        units = self.units(data)
        if self.quoted and b'"' in data:
            quotes = self.quotes(units)
            closed = units[: quotes[-1] + 1] if len(quotes) % 2 else units
            ends = self.line_ends(closed, final=final)
            ends = ends[quotes.searchsorted(ends) % 2 == 0]
        else:
            ends = self.line_ends(units, final=final)
        bounds = np.concatenate([[0], (ends + 1) * units.itemsize])
        if final and bounds[-1] < len(data):
            bounds = np.append(bounds, len(data))
        starts, stops = bounds[:-1], bounds[1:]
        if self.blank and len(units):
            kept = self._not_blank(units, starts // units.itemsize)
            starts, stops = starts[kept], stops[kept]
        return TextWindow(data, offset, starts, stops), bounds.item(-1) if final or len(ends) else 0

    def _not_blank(self, units: Units, starts: Positions) -> Any:
        is_blank = np.zeros(256, bool)
        is_blank[list(self.blank.encode())] = True
        starts = np.minimum(starts, len(units) - 1)
        if not is_blank[np.minimum(units[starts], np.uint8(255))].any():
            return slice(None)
        filled = ~is_blank[np.minimum(units, np.uint8(255))]
        # The last line stops at its end, and not with the unfinished one that follows it.
        after = self.line_ends(units[starts[-1] :])
        if len(after):
            filled[starts[-1] + after[0] + 1 :] = False
        return np.logical_or.reduceat(filled, starts)

    def windows(
        self, read: Callable[[int], bytes], offset: int, size: int = WINDOW_BYTES
    ) -> Iterator[TextWindow]:
        """All of a file from `offset` on. `read(count)` gives its next bytes, if any."""
        held = b""
        while True:
            more = read(min(max(size, len(held)), MAX_RECORD_BYTES + 4 - len(held)))
            held += more
            window, settled = self.window(held, offset, final=not more)
            if settled:
                yield window
                held, offset = held[settled:], offset + settled
            if not more:
                return
            if len(held) > MAX_RECORD_BYTES:
                raise Overlong(offset)


def marked_layout(head: bytes, encoding: str) -> TextLayout:
    """A byte-order mark says more than `encoding` does."""
    for mark, name in _MARKS:
        if head.startswith(mark):
            return TextLayout(name, len(mark))
    return TextLayout(encoding)


def checked_encoding(name: str) -> str:
    """Its usual name, if lines and fields can be found in such text without decoding it."""
    name = codecs.lookup(name).name
    name = {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}.get(name, name)
    if name not in _UNITS and (
        '\n\r",;'.encode(name) != b'\n\r",;' or name.startswith(("iso2022", "utf-7", "hz"))
    ):
        raise ValueError(
            f"Expected UTF-16, UTF-32 or an encoding that extends ASCII, but got {name!r}. "
            "Convert the files to UTF-8."
        )
    return name
