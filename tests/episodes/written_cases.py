"""Episodes with every kind of column that the writers take, and ways to compare them."""

import io

import numpy as np
from lerobot_files import FPS, frame, png
from PIL import Image

import headrace as hr

NUMBERS = {
    "action": ("float32", 3),
    "observation/time": ("float64",),
    "observation/pose": ("float64", 2, 3),
    "observation/half": ("float16", 2),
    "observation/count": ("int64",),
    "observation/small": ("int8", 2),
    "observation/wide": ("uint32", 2),
    "observation/touch": ("uint8", 4, 4, 3),
    "done": ("bool",),
}
CAMERA = "observation/image"
LOSSLESS = "observation/depth", "observation/metres", "observation/mask", "observation/grey"


def jpeg(pixels):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "JPEG", quality=90)
    return stream.getvalue()


def _numbers(rng, length, dtype, *shape):
    """With all bits in use, so that any rounding shows."""
    if np.dtype(dtype).kind == "f":
        return rng.standard_normal((length, *shape)).astype(dtype)
    if dtype == "bool":
        return rng.random(length) < 0.5
    limits = np.iinfo(dtype)
    return rng.integers(limits.min, limits.max, (length, *shape), dtype, endpoint=True)


def of_every_kind(number, length):
    rng, first = np.random.default_rng(number), 20 * number
    columns = {path: _numbers(rng, length, *layout) for path, layout in NUMBERS.items()}
    columns |= {
        CAMERA: hr.frames([jpeg(frame(first + t)) for t in range(length)]),
        "observation/depth": _numbers(rng, length, "uint16", 32, 40, 1),
        "observation/metres": _numbers(rng, length, "float32", 32, 40, 1),
        "observation/mask": _numbers(rng, length, "uint8", 32, 40, 3),
        "observation/grey": hr.frames(map(png, _numbers(rng, length, "uint8", 32, 40))),
        "language_instruction": [f"task {number % 2} ☕", "<b>then</b>"][: 1 + (length > 1)]
        + ["<b>then</b>"] * (length - 2),
    }
    meta = {"fps": FPS, "about": {"id": number, "score": number / 3, "file": f"run/{number}"}}
    return hr.Episode(columns, meta | {"names": {"action": ["x", "y", "grip"]}})


def plain(number, length=5, **columns):
    return hr.Episode({"x": np.arange(length) + 100.0 * number, **columns}, {"fps": FPS})


def everything_in(folder):
    """Hidden files too."""
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def bytes_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def with_odd_columns(episode):
    """Those that RLDS can hold, and LeRobot cannot."""
    sizes = range(1, len(episode) + 1)
    columns = {
        "points": [np.full((size, 3), size / 7) for size in sizes],
        "tokens": [np.arange(size, dtype=np.int32) for size in sizes],
        "blob": [b"\xff\0" * size for size in sizes],
        "words": np.array([["a", "☕"]] * len(episode), object),
        "large": np.arange(len(episode) * 9000, dtype=np.int16).reshape(-1, 9000),
        "huge": np.full(len(episode), 2**64 - 1, np.uint64),
        "crops": hr.frames([png(frame(size)[: 8 + size]) for size in sizes]),
    }
    return episode.replace(columns, meta={"lengths": list(sizes)})
