"""TFRecord framing and Example parsing. Reading, checking and parsing release the GIL.

A reader or decoder belongs to one thread at a time.
"""

import enum
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

_Source: TypeAlias = int | Callable[[int, int], bytes]
"""A file descriptor, or `read(offset, count)`, which gives no bytes only at the end."""

MAX_RECORD_BYTES: int

def crc32c(data: bytes, *, implementation: str | None = None) -> int: ...
def crc32c_implementations() -> list[str]:
    """Those that this processor can run. The first is the one in use."""

class Kind(enum.Enum):
    BYTES = ...
    FLOAT = ...
    INT64 = ...

class Refusal:
    @property
    def reason(self) -> str: ...
    @property
    def column(self) -> int: ...
    @property
    def step(self) -> int:
        """The step of a feature list, or -1."""
    @property
    def found(self) -> list[str]: ...

class Decoder:
    """Gathers payloads into the rows of a block. `take` empties it for the next."""

    @property
    def rows(self) -> int: ...
    @property
    def refusal(self) -> Refusal:
        """Why the last payload was refused, if it was."""
    def add(self, payload: bytes) -> bool: ...

class PayloadDecoder(Decoder):
    def __init__(self, *, examples: bool) -> None: ...
    def take(self) -> list[Any]:
        """The payloads, or with `examples` a dict of each."""

class ColumnSpec:
    def __init__(
        self,
        name: str,
        kind: Kind,
        shape: Sequence[int],
        *,
        has_default: bool,
        is_text: bool,
        is_half: bool,
        least: int,
        most: int,
    ) -> None:
        """-1 in `shape` varies. `least` and `most` bound integers."""

class ColumnDecoder(Decoder):
    def __init__(self, specs: Sequence[ColumnSpec]) -> None: ...
    def take(self) -> list[tuple[npt.NDArray[Any], list[int], list[int], list[int], list[int]]]:
        """For each column:

        - all values, flat, as float32, int64 or objects;
        - the rows that hold filler in place of the default;
        - if the shape varies, where each row's values end;
        - if a step's size varies, each row's number of steps (-1 if it is no feature list),
        - and each step's number of values.
        """

class Status(enum.Enum):
    GOOD = ...
    END = ...
    BAD_HEADER = ...
    NO_HEADER = ...
    CUT_HEADER = ...
    CUT_PAYLOAD = ...
    BAD_PAYLOAD = ...
    TOO_LONG = ...

class Frame:
    """A record, or a damaged stretch that counts as one."""

    @property
    def status(self) -> Status: ...
    @property
    def offset(self) -> int: ...
    @property
    def length(self) -> int: ...

class Reader:
    def __init__(
        self, source: _Source, *, size: int | None, start: int = 0, max_length: int = ...
    ) -> None:
        """A source of unknown `size` is read strictly in order, and cannot be scanned."""
    def read(self, decoder: Decoder, horizon: int, max_rows: int, max_bytes: int) -> Frame | None:
        """Feed `decoder` a block, reading ahead no further than the offset `horizon`.

        Returns the frame that ended the block early. If it is good, the decoder refused it.
        """
    def scan(self, count: int) -> npt.NDArray[np.int64]:
        """Hop over up to `count` frames. Gives the offset of each, and the end of the last."""

def has_header(data: bytes) -> bool:
    """Whether `data` starts with a length and its checksum."""

def read_spans(source: _Source, spans: npt.NDArray[np.int64], into: npt.NDArray[np.uint8]) -> bool:
    """Read each `(offset, size, place in the buffer)`. False if the source ends too soon."""

def decode_records(
    records: npt.NDArray[np.uint8], bounds: npt.NDArray[np.int64], decoder: Decoder, max_bytes: int
) -> None:
    """Feed `decoder` the records between `bounds`, until one is bad or it holds `max_bytes`."""

ABSENT: int
"""In a table, the kind of a key that the Example does not have."""

READ: int
CHANGED: int

class OpenFile:
    """Owns a descriptor, of a file that should keep this size and time. Threads may share it."""

    def __init__(self, descriptor: int, size: int, modified_ns: int) -> None: ...
    def read_payload(self, offset: int, size: int, /) -> bytes | None:
        """Of the record that fills this span. None if it is damaged or the file has changed."""

class Locator:
    """Finds where the values of some keys lie in Examples. Threads may share it."""

    def __init__(self, keys: Sequence[str], strides: Sequence[int]) -> None:
        """A key's integers can be read from each multiple of its stride on."""
    def table_of(self, payload: bytes, /) -> npt.NDArray[np.uint32] | None:
        """None if it is malformed. Words `4 * k` and the next are key k's kind and count."""

def read_rows(
    source: OpenFile | bytes | Callable[[int, int], bytes],
    base: int,
    table: npt.NDArray[np.uint32],
    key: int,
    rows: npt.NDArray[np.int64] | int,
    out: npt.NDArray[Any],
    /,
) -> int:
    """Fills `out` with equally wide rows of a key's numbers, from the payload at offset `base`.

    Gives `READ`, `CHANGED`, or else a row with a number that does not fit the dtype.
    """

def read_strings(
    source: OpenFile | bytes | Callable[[int, int], bytes],
    base: int,
    table: npt.NDArray[np.uint32],
    key: int,
    indices: npt.NDArray[np.int64] | int,
    /,
) -> list[bytes] | None:
    """Some of a key's bytes values, or None if the file has changed."""

_Place = tuple[OpenFile | bytes | Callable[[int, int], bytes], int, npt.NDArray[np.uint32]]

def read_rows_of_each(
    places: list[_Place], key: int, rows: npt.NDArray[np.int64], out: npt.NDArray[Any], /
) -> bool:
    """`read_rows` for each source, base and table, with a row of `rows`. False at any fault."""
