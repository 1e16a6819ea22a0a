"""Makes up a labelled time series and writes it as TFRecord files, with NumPy alone.

Every record is an `Example` with "features" (132 floats) and "label" (one float). Short runs of
the labels 3 and 4, the rows worth training on, lie between long runs of 0, 1 and 2.
"""

from pathlib import Path

import numpy as np

WIDTH = 132


def make_series(rows: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Returns features of shape (rows, 132) and labels of shape (rows, 1)."""
    rng = np.random.default_rng(seed)
    labels: list[int] = []
    while len(labels) < rows:
        labels += rng.integers(0, 3, rng.integers(3000, 6001)).tolist()
        labels += rng.integers(3, 5, rng.integers(300, 701)).tolist()
    return rng.random((rows, WIDTH), np.float32), np.array(labels[:rows], np.float32)[:, None]


def write_series(folder: Path, features: np.ndarray, labels: np.ndarray, files: int) -> list[str]:
    """Writes the rows, in order, to `files` files in `folder`, and returns their paths."""
    paths = [str(folder / f"part-{i:03}.tfrecord") for i in range(files)]
    parts = zip(paths, np.array_split(features, files), np.array_split(labels, files), strict=True)
    for path, x, y in parts:
        example = _field(1, _join(_float_feature("features", x), _float_feature("label", y)))
        length = _as_bytes(np.array([[example.shape[1]]], "<u8"))
        _join(length, _checksum(length), example, _checksum(example)).tofile(path)
    return paths


# All records are equally long, so each helper below works on a matrix of bytes, a record a row.


def _as_bytes(matrix: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(matrix).view(np.uint8)


def _join(*parts: np.ndarray) -> np.ndarray:
    """Puts matrices side by side; a single row stands for all records."""
    rows = max(len(part) for part in parts)
    return np.hstack([np.broadcast_to(part, (rows, part.shape[1])) for part in parts])


def _field(number: int, body: np.ndarray) -> np.ndarray:
    """A length-delimited protobuf field: its tag, its length as a varint, its body."""
    head, size = [number << 3 | 2], body.shape[1]
    while size > 127:
        head.append(size & 127 | 128)
        size >>= 7
    return _join(np.array([[*head, size]], np.uint8), body)


def _float_feature(name: str, values: np.ndarray) -> np.ndarray:
    key = np.array([list(name.encode())], np.uint8)
    feature = _field(2, _field(1, _as_bytes(values.astype("<f4"))))
    return _field(1, _join(_field(1, key), _field(2, feature)))


def _checksum(data: np.ndarray) -> np.ndarray:
    """TFRecord's masked CRC-32C of each row."""
    table = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        table = table >> 1 ^ (table & 1) * 0x82F63B78
    crc = np.full(len(data), 0xFFFFFFFF, np.uint32)
    for column in data.T:
        crc = table.take(crc.astype(np.uint8) ^ column) ^ crc >> 8
    crc = ~crc
    masked = (crc >> 15 | crc << 17) + 0xA282EAD8
    return _as_bytes(masked.astype("<u4")[:, None])
