"""Reads the records of text files into blocks, with a `Failure` in place of each bad one."""

from __future__ import annotations

import contextlib
import copy
import functools
import io
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from headrace.data.blocks import Block, Failure
from headrace.data.keys import Keys, Positions, counted_keys
from headrace.formats.lines.grammars import Grammar, Misread
from headrace.formats.lines.scanning import (
    MAX_RECORD_BYTES,
    WINDOW_BYTES,
    Overlong,
    TextLayout,
    TextWindow,
    checked_encoding,
    marked_layout,
)
from headrace.storage import FileHandle, FileRef, are_compressed, compression_of, contents
from headrace.storage.signatures import HEAD_BYTES, likely_format
from headrace.support.errors import DataError
from headrace.support.tags import tagged

T = TypeVar("T")

SAMPLE_BYTES = 1 << 20
"""Types depend on this and the next, so they are fixed."""
SAMPLE_FILES = 32

_HEAD_BYTES = 1 << 16
_BYTES_PER_LANDMARK = 1 << 20


class Records(NamedTuple):
    """Records end to end, and where each lies in its file."""

    data: bytes
    bounds: Positions
    offsets: Positions

    @classmethod
    def of(cls, window: TextWindow) -> Records:
        data, offset, starts, stops = window
        bounds = np.concatenate([[0], np.cumsum(stops - starts)])
        if not len(starts):
            data = b""
        elif bounds[-1] == stops[-1] - starts[0]:
            data = data[starts[0] : stops[-1]]
        else:
            data = b"".join(map(data.__getitem__, map(slice, starts.tolist(), stops.tolist())))
        return cls(data, bounds, starts + offset)

    def record(self, index: int) -> bytes:
        return self.data[self.bounds[index] : self.bounds[index + 1]]

    def parsed(
        self, parse: Callable[[bytes, slice], T], first: int = 0, stop: int | None = None
    ) -> Iterator[tuple[slice, T | ValueError]]:
        """Runs of good records with their result, and each bad one with its fault."""
        stop = len(self.offsets) if stop is None else stop
        if first == stop:
            return
        span = slice(first, stop)
        result: T | ValueError
        try:
            result = parse(self.data[self.bounds[first] : self.bounds[stop]], span)
        except ValueError as error:
            result = error.with_traceback(None)
        if isinstance(result, ValueError) and stop - first > 1:
            yield from self.parsed(parse, first, (first + stop) // 2)
            yield from self.parsed(parse, (first + stop) // 2, stop)
        else:
            yield span, result


@tagged("formats.lines.files.LineFiles")
class LineFiles:
    """Holds no state of any read, so threads can share it."""

    def __init__(self, refs: list[FileRef], grammar: Grammar, encoding: str) -> None:
        self.refs = refs
        self.grammar = grammar
        self.encoding = checked_encoding(encoding)
        self.stamps = [ref.stamp() for ref in refs]
        self.compressed = are_compressed(refs, lambda file: compression_of(file.head()))
        self._layouts: dict[int, TextLayout] = {}
        self._landmarks: dict[int, list[int]] = {}

    def only(self, chosen: slice) -> LineFiles:
        """Some of the files, with the grammar that was settled from all."""
        part = copy.copy(self)
        part.refs, part.stamps = self.refs[chosen], self.stamps[chosen]
        part.compressed = self.compressed[chosen]
        part._layouts, part._landmarks = {}, {}
        return part

    def open(self, number: int) -> FileHandle:
        return self.refs[number].open(self.stamps[number])

    def layout(self, number: int) -> TextLayout:
        if number not in self._layouts:
            with self.open(number) as file:
                head = self._reader(number, file, 0, _HEAD_BYTES, ahead=False)(_HEAD_BYTES)
            marked = marked_layout(head, self.encoding)
            text = head[marked.start :].decode(marked.encoding, "replace")
            try:
                _check_is_text(head, text)
                windows = functools.partial(self._first_windows, number)
                self._layouts[number] = self.grammar.layout(marked, text, windows)
            except (Misread, UnicodeDecodeError) as error:
                raise self.error(number, getattr(error, "line", 1), error) from None
        return self._layouts[number]

    def _first_windows(self, number: int, layout: TextLayout) -> Iterator[TextWindow]:
        return self.windows(number, layout, size=_HEAD_BYTES, ahead=False)

    def windows(
        self,
        number: int,
        layout: TextLayout,
        start: int = 0,
        stop: int | None = None,
        *,
        size: int = WINDOW_BYTES,
        ahead: bool = True,
    ) -> Iterator[TextWindow]:
        """The records between two offsets at which lines begin."""
        start = max(start, layout.start)
        with self.open(number) as file:
            read = self._reader(number, file, start, stop, ahead=ahead)
            try:
                for window in layout.windows(read, start, size):
                    file.check_unchanged()
                    yield window
            except Overlong as error:
                quote = " A quote may never be closed." * layout.quoted
                raise DataError(
                    f"{self.refs[number]}, line {self.line_at(number, layout, error.args[0])}: "
                    f"expected a record of at most {MAX_RECORD_BYTES:,} bytes, but this goes on."
                    f"{quote} Check that the file has one record a line."
                ) from None
            file.check_unchanged()

    def sample(
        self, parse: Callable[[bytes, TextLayout, int], T], first: int = 0
    ) -> Iterator[tuple[int, Positions, T]]:
        """Runs of the first good records, with their file and offsets. Faults wait their turn."""
        left = SAMPLE_BYTES
        for number in range(first, min(len(self.refs), first + SAMPLE_FILES)):
            with contextlib.suppress(DataError):
                layout = self.layout(number)
                for window in self.windows(number, layout, ahead=False):
                    within = window.starts.searchsorted(left)
                    records = Records.of(
                        window._replace(starts=window.starts[:within], stops=window.stops[:within])
                    )
                    for span, result in records.parsed(
                        lambda data, at, layout=layout: parse(data, layout, at.stop - at.start)  # type: ignore[misc]
                    ):
                        if not isinstance(result, ValueError):
                            yield number, records.offsets[span], result
                    if (left := left - len(window.data)) <= 0:
                        return

    def _reader(
        self, number: int, file: FileHandle, start: int, stop: int | None, *, ahead: bool
    ) -> Callable[[int], bytes]:
        if self.compressed[number]:
            read = functools.partial(_read_up_to_fault, contents(file))
            while start and (passed := read(min(start, WINDOW_BYTES))):
                start -= len(passed)
            return read
        end = file.stamp.size if stop is None else min(stop, file.stamp.size)
        if ahead:
            file.read_ahead(start, end)

        def read_on(count: int) -> bytes:
            nonlocal start
            data = file.read(start, min(count, end - start)) if start < end else b""
            start += len(data)
            return data

        return read_on

    def stream(
        self, number: int, key: int, start: int = 0, stop: int | None = None
    ) -> Iterator[Block]:
        layout = self.layout(number)
        line, last = 0, None
        for window in self.windows(number, layout, start, stop, size=layout.window_bytes):
            line_at: Callable[[int], int] | None = None
            if self.compressed[number]:  # there is no going back to count
                line = (
                    _line_in(last, layout, line, window.offset)
                    if last
                    else self.line_at(number, layout, window.offset)
                )
                line_at, last = functools.partial(_line_in, window, layout, line), window
            count = len(window.starts)
            yield from self.blocks(number, Records.of(window), counted_keys(key, count), line_at)
            key += count

    def blocks(
        self, number: int, records: Records, keys: Keys, line_at: Callable[[int], int] | None = None
    ) -> Iterator[Block]:
        layout, grammar = self.layout(number), self.grammar
        line_at = line_at or functools.partial(self.line_at, number, layout)
        footer, fault = self._footer(number, records)

        def parse(data: bytes, at: slice) -> Block:
            if fault and at.start <= footer < at.stop:
                raise fault
            return grammar.parse(data, layout, keys[at])

        for span, result in records.parsed(parse):
            if isinstance(result, ValueError):
                error = self.error(number, line_at(records.offsets.item(span.start)), result)
                yield Failure.at(grammar.name, keys.item(span.start), error)
            else:
                yield result

    def _footer(self, number: int, records: Records) -> tuple[int, Misread | None]:
        """Which of `records` ends its file and is no data, and why. Few get past the first test."""
        if not len(records.offsets):
            return 0, None
        layout, last = self.layout(number), int(records.offsets.argmax())
        fault = self.grammar.as_footer(records.record(last), layout)
        if fault is None:
            return 0, None
        offset = records.offsets.item(last)
        first = Records.of(next(self.windows(number, layout, size=SAMPLE_BYTES, ahead=False)))
        earlier = map(first.record, range(first.offsets.searchsorted(offset)))
        if any(self.grammar.as_footer(record, layout) for record in earlier):
            return 0, None
        rest = self.windows(number, layout, offset, size=_HEAD_BYTES, ahead=False)
        return last, None if any((w.offset + w.starts > offset).any() for w in rest) else fault

    def error(self, number: int, line: int, fault: ValueError) -> DataError:
        if isinstance(fault, UnicodeDecodeError):
            fault = Misread(
                f"expected {fault.encoding} text, but got the bytes "
                f"{fault.object[fault.start : fault.end].hex(' ')}. Say how the file is encoded, "
                "as in encoding='cp1252' for Western European Windows."
            )
        return DataError(f"{self.refs[number]}, line {line}: {fault}")

    def line_at(self, number: int, layout: TextLayout, offset: int) -> int:
        """Only errors need a line's number, so it is counted only for them."""
        step = _BYTES_PER_LANDMARK
        lines = [1] if self.compressed[number] else list(self._landmarks.get(number, [1]))
        start = min(len(lines) - 1, offset // step) * step
        line, data = lines[start // step], b""
        with self.open(number) as file:
            read = self._reader(number, file, start, offset + 4, ahead=True)
            while start < offset:
                count = min(step, offset - start)
                data += read(count + 4 - len(data))  # to see whether an LF follows a CR
                units = layout.units(data)
                line += int((layout.line_ends(units) * units.itemsize < count).sum())
                start, data = start + count, data[count:]
                if start == len(lines) * step:
                    lines.append(line)
        self._landmarks[number] = lines
        return line


def _line_in(window: TextWindow, layout: TextLayout, first_line: int, offset: int) -> int:
    return first_line + len(layout.line_ends(layout.units(window.data[: offset - window.offset])))


def _read_up_to_fault(stream: io.BufferedReader, count: int) -> bytes:
    """A damaged stream raises again at the next read, so what precedes the fault is not lost."""
    parts = [stream.read1(count)]
    with contextlib.suppress(DataError):
        while parts[-1] and (count := count - len(parts[-1])):
            parts.append(stream.read1(count))
    return b"".join(parts)


def _check_is_text(head: bytes, text: str) -> None:
    found = likely_format(head[:HEAD_BYTES]) or ""
    is_binary = "\ufffd" in text or "\0" in text
    if "LFS" in found or (is_binary and found and "text" not in found and "starting" not in found):
        export = " Save a spreadsheet as CSV." * ("ZIP" in found)
        raise Misread(f"expected text, but the file looks like {found}.{export}", 1)
    if len(text) > 1 and 4 * text[:HEAD_BYTES].count("\0") > len(text[:HEAD_BYTES]):
        order = "be" if text[0] == "\0" else "le"
        raise Misread(
            "expected text, but many of the bytes are zeros. If it is UTF-16 with no byte-order "
            f"mark, pass encoding='utf-16-{order}'.",
            1,
        )
