"""GZIP and ZLIB streams, recognised by content and inflated in bounded memory."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Callable

from headrace.formats.signatures import likely_format

_WINDOW_BITS = {"GZIP": 16 + zlib.MAX_WBITS, "ZLIB": zlib.MAX_WBITS}
_INPUT_BYTES = 1 << 16
_OUTPUT_BYTES = 1 << 18


def compression_of(head: bytes) -> str | None:
    """Either "GZIP" or "ZLIB", if a file that starts with `head` is such a stream."""
    if head.startswith(b"\x1f\x8b\x08"):
        return "GZIP"
    # ZLIB's signature is so weak that text, or the length in a damaged header, can have it.
    try:
        zlib.decompressobj().decompress(head, 1)
    except zlib.error:
        return None
    return "ZLIB" if len(head) > 2 and not likely_format(head) else None


class Inflater:
    """The contents of one or more streams that lie end to end, up to the first fault."""

    def __init__(self, read: Callable[[int, int], bytes], compression: str) -> None:
        self.compression = compression
        self.cut = False
        """Whether the input turned out to end inside a stream."""
        self.damage: str | None = None
        """What zlib found wrong, once it has."""
        self.offset = 0
        """How much of the input has been inflated."""
        self._read = read
        self._input = b""
        self._stream = zlib.decompressobj(_WINDOW_BITS[compression])
        self._step = _INPUT_BYTES

    def read(self, count: int) -> bytes:
        """The next bytes, at most `count`. There are none only at the end, or at a fault."""
        while not self.cut and self.damage is None:
            self._input = self._input or self._read(self.offset, _INPUT_BYTES)
            if self._stream.eof:
                if not self._input:
                    break
                self._start_next_stream()
                continue
            starved = not self._input
            if output := self._inflate(min(count, _OUTPUT_BYTES)):
                return output
            self.cut = starved and not self._stream.eof
        return b""

    def at_end(self) -> Inflater:
        """A copy that has been read to its end, to learn of any fault ahead."""
        ahead = copy.copy(self)
        ahead._stream = self._stream.copy()
        while ahead.read(_OUTPUT_BYTES):
            pass
        return ahead

    def _start_next_stream(self) -> None:
        self._consume(len(self._input) - len(self._input.lstrip(b"\0")))  # gzip allows padding
        if self._input:
            self._stream = zlib.decompressobj(_WINDOW_BITS[self.compression])

    def _inflate(self, count: int) -> bytes:
        given = self._input[: self._step]
        before = self._stream.copy()
        try:
            output = self._stream.decompress(given, count)
        except zlib.error as error:
            # A call that fails loses its good output too, so approach the fault in smaller steps.
            self._stream = before
            self._step = len(given) // 2
            if not self._step:
                self.damage = str(error).rpartition(": ")[2]
            return b""
        left = self._stream.unused_data if self._stream.eof else self._stream.unconsumed_tail
        self._consume(len(given) - len(left))
        return output

    def _consume(self, count: int) -> None:
        self._input = self._input[count:]
        self.offset += count
