"""Compressed streams, recognised by content and inflated in bounded memory.

A stream is refused as a bomb once it has grown past `FREE_BYTES` plus `MAX_RATIO` times what was
read of it, which GZIP and ZLIB cannot reach, or if it needs a window of over `MAX_WINDOW_BYTES`.
Readers bound the lines and records that they gather from it.
"""

from __future__ import annotations

import io
import re
import sys
import zlib
from collections.abc import Callable
from typing import Any

from headrace.storage.network.stores import for_each
from headrace.storage.refs import FileHandle, FileRef
from headrace.storage.signatures import likely_format
from headrace.support.errors import DataError
from headrace.support.extras import require

FREE_BYTES = 256 << 20
MAX_RATIO = 1100
MAX_WINDOW_BYTES = 1 << 31

_SIGNATURES = {
    "GZIP": re.compile(rb"\x1f\x8b\x08"),
    "BZIP2": re.compile(rb"BZh[1-9](1AY&SY|\x17\x72\x45\x38\x50\x90)"),
    "XZ": re.compile(rb"\xfd7zXZ\x00"),
    "ZSTD": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),  # or a skippable frame
}
_WINDOW_BITS = {"GZIP": 16 + zlib.MAX_WBITS, "ZLIB": zlib.MAX_WBITS}
_INPUT_BYTES = 1 << 16
_OUTPUT_BYTES = 1 << 18


def compression_of(head: bytes) -> str | None:
    """One of "GZIP", "ZLIB", "BZIP2", "XZ" and "ZSTD", if a file that starts so is compressed."""
    for name, signature in _SIGNATURES.items():
        if signature.match(head):
            return name
    # ZLIB's signature is so weak that text, or the length in a damaged header, can have it.
    try:
        zlib.decompressobj().decompress(head, 1)
    except zlib.error:
        return None
    return "ZLIB" if len(head) > 2 and not likely_format(head) else None


def are_compressed(refs: list[FileRef], sniff: Callable[[FileHandle], object]) -> list[bool]:
    """Asks `sniff` of each file, since a format's own header may look like a signature."""

    def ask(ref: FileRef) -> bool:
        with ref.open() as file:
            return bool(sniff(file))

    return for_each(ask, refs)


def contents(file: FileHandle) -> io.BufferedReader:
    """All of a file in order, decompressed if need be. A fault is raised after what precedes it."""
    compression = compression_of(file.head())
    if compression is None:
        return file.stream()
    file.read_ahead()
    return io.BufferedReader(_Inflated(file, compression), _OUTPUT_BYTES)


class _Inflated(io.RawIOBase):
    def __init__(self, file: FileHandle, compression: str) -> None:
        self._file = file
        self._inflater = Inflater(file.read, compression)

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._inflater.given

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self._inflater.read(len(view)) if view else b""
        if not data:
            self._file.check_unchanged()
            if fault := self._inflater.fault:
                raise DataError(f"{self._file.path}: {fault}. {self._inflater.fix}.")
        view[: len(data)] = data
        return len(data)


class Inflater:
    """The contents of one or more streams that lie end to end, up to the first fault."""

    def __init__(self, read: Callable[[int, int], bytes], compression: str) -> None:
        self.compression = compression
        self.fault: str | None = None
        """What is wrong with the input, once that has turned out."""
        self.fix = "Restore the file"
        self.offset = 0
        """How much of the input has been inflated."""
        self.given = 0
        self._read = read
        self._input = b""
        self._stream = _decompressor(compression)
        self._step = _INPUT_BYTES

    def read(self, count: int) -> bytes:
        """The next bytes, at most `count`. There are none only at the end, or at a fault."""
        inflate = self._inflate if self.compression in _WINDOW_BITS else self._decompress
        while self.fault is None:
            self._input = self._input or self._read(self.offset, _INPUT_BYTES)
            if self._stream.eof:
                if not self._input:
                    break
                self._start_next_stream()
                continue
            starved = not self._input
            output = inflate(min(count, _OUTPUT_BYTES))
            self.given += len(output)
            if self.given > FREE_BYTES + MAX_RATIO * self.offset:
                self.fix = "If it is sound, decompress it first"
                self._fail(f"grows over the limit of {MAX_RATIO:,} times its size by")
            elif output:
                return output
            elif starved and not self._stream.eof and self.fault is None:
                self._fail("is cut short at")
        return b""

    def at_end(self) -> Inflater:
        """Another that has been read to its end, to learn of any fault ahead."""
        ahead = Inflater(self._read, self.compression)
        while ahead.read(_OUTPUT_BYTES):
            pass
        return ahead

    def _fail(self, how: str, why: str = "") -> None:
        self.fault = f"the {self.compression} stream {how} byte {self.offset} of the file{why}"

    def _damaged(self, error: Exception) -> None:
        self._fail("is damaged at or before", f" ({str(error).rpartition(': ')[2]})")

    def _start_next_stream(self) -> None:
        self._consume(len(self._input) - len(self._input.lstrip(b"\0")))  # gzip allows padding
        if self._input:
            self._stream = _decompressor(self.compression)

    def _decompress(self, count: int) -> bytes:
        """Unlike zlib's, these decompressors keep the input that they have not used yet."""
        given = self._input if self._stream.needs_input else b""
        self._consume(len(given))
        try:
            output: bytes = self._stream.decompress(given, count)
        except Exception as error:  # each library has a type of its own
            self._damaged(error)
            return b""
        if self._stream.eof:
            self._input = self._stream.unused_data + self._input
            self.offset -= len(self._stream.unused_data)
        return output

    def _inflate(self, count: int) -> bytes:
        given = self._input[: self._step]
        before = self._stream.copy()
        try:
            output: bytes = self._stream.decompress(given, count)
        except zlib.error as error:
            # A call that fails loses its good output too, so approach the fault in smaller steps.
            self._stream = before
            self._step = len(given) // 2
            if not self._step:
                self._damaged(error)
            return b""
        left = self._stream.unused_data if self._stream.eof else self._stream.unconsumed_tail
        self._consume(len(given) - len(left))
        return output

    def _consume(self, count: int) -> None:
        self._input = self._input[count:]
        self.offset += count


def _decompressor(compression: str) -> Any:
    if compression in _WINDOW_BITS:
        return zlib.decompressobj(_WINDOW_BITS[compression])
    # Python can be built without these two modules, and only their own files should then fail.
    if compression == "BZIP2":
        import bz2

        return bz2.BZ2Decompressor()
    if compression == "XZ":
        import lzma

        return lzma.LZMADecompressor(lzma.FORMAT_XZ, MAX_WINDOW_BYTES)
    module = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    zstd = require(module, extra="zstd", purpose="Reading Zstandard data")
    window = zstd.DecompressionParameter.window_log_max
    return zstd.ZstdDecompressor(options={window: MAX_WINDOW_BYTES.bit_length() - 1})
