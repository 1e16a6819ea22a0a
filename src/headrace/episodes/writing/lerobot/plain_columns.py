"""A column as plain bytes, on its way from a worker to its file.

Only the process that packs the files makes Arrow arrays. In a worker, pyarrow and the pandas that
it imports would take a third of a second and a quarter of its memory.
"""

import struct
from typing import Any, NamedTuple

import numpy as np

from headrace.data.keys import Array
from headrace.formats.media.video_encoding import Packet
from headrace.support.extras import require

_PACKET = struct.Struct("<q?")  # its frame, and whether that is a key frame


def arrow(module: str = "pyarrow") -> Any:
    return require(module, extra="lerobot", purpose="hr.write_lerobot")


class PlainColumn(NamedTuple):
    kind: str
    """It is "video", "image", "string", or the dtype of its numbers."""

    shape: list[int]
    """That of a step's numbers, and empty for a single one."""

    parts: list[bytes]
    """Numbers are all in one. The other kinds have one for each step."""

    @classmethod
    def of_numbers(cls, values: Array) -> "PlainColumn":
        shape = list(values.shape[1:])
        return cls(values.dtype.str, [] if shape == [1] else shape, [values.tobytes()])

    @classmethod
    def of_packets(cls, packets: list[Packet]) -> "PlainColumn":
        return cls("video", [], [_PACKET.pack(*packet[1:]) + packet.data for packet in packets])

    def packets(self) -> list[Packet]:
        return [Packet(part[_PACKET.size :], *_PACKET.unpack_from(part)) for part in self.parts]

    def to_arrow(self) -> Any:
        pa = arrow()
        if self.kind == "string":
            return pa.array(self.parts, pa.string())
        if self.kind == "image":
            kind = pa.struct({"bytes": pa.binary(), "path": pa.string()})
            return pa.array([(data, None) for data in self.parts], kind)
        array = pa.array(np.frombuffer(self.parts[0], self.kind))
        for size in reversed(self.shape):
            array = pa.FixedSizeListArray.from_arrays(array, size)
        return array
