"""Decodes sound files: PCM WAV with the standard library, and the rest with PyAV."""

import io
import wave
from typing import Any

import numpy as np

from headrace.data.keys import Array
from headrace.support.errors import DataError
from headrace.support.extras import require

# FFmpeg is told the format, as some of those that it would detect name other files or addresses.
_FORMATS = {b"RIFF": "wav", b"fLaC": "flac", b"OggS": "ogg", b"ID3": "mp3", b"\xff": "mp3"}


def decode_audio(data: bytes, dtype: np.dtype[Any], channels: int | None, most_bytes: int) -> Array:
    """A file's samples, of shape (samples, channels), or a `DataError`.

    Stored integers keep their values. A codec that works in floats gives -1 to 1 for a float
    `dtype`, and 16-bit integers for any other. If `channels` is 1 they are averaged, and a single
    one is repeated to make more.
    """
    samples = _wav(data, dtype)
    if samples is None:
        samples = _other(data, dtype, most_bytes)
    if channels == 1 and samples.shape[1] > 1:
        mean = samples.mean(axis=1, keepdims=True)
        samples = (mean if samples.dtype.kind == "f" else np.floor(mean)).astype(samples.dtype)
    elif channels and samples.shape[1] == 1 and samples.size * channels <= most_bytes:
        samples = samples.repeat(channels, axis=1)
    converted = samples.astype(dtype)
    if dtype.kind != "f" and not np.array_equal(converted, samples):
        raise DataError(f"The sound has samples of {samples.dtype}, which {dtype} would cut.")
    return converted


def _wav(data: bytes, dtype: np.dtype[Any]) -> Array | None:
    try:
        with wave.open(io.BytesIO(data)) as file:
            channels, size, _, frames, *_ = file.getparams()
            raw = file.readframes(frames)
    except (wave.Error, EOFError, RuntimeError):
        return None
    if size > 4 or len(raw) != frames * channels * size:  # a streamed file does not know its length
        return None
    flat: Array = np.frombuffer(raw, np.uint8)
    if size == 1:
        flat = flat if dtype == np.uint8 else flat.astype(np.int16) - 128
    else:
        flat = np.pad(flat.reshape(-1, 3), [(0, 0), (1, 0)]) if size == 3 else flat
        flat = flat.view("<i2" if size == 2 else "<i4")
    return flat.reshape(-1, channels)


def _other(data: bytes, dtype: np.dtype[Any], most_bytes: int) -> Array:
    name = next((name for start, name in _FORMATS.items() if data.startswith(start)), None)
    if name is None:
        raise DataError(f"Expected WAV, FLAC, Ogg or MP3, but these {len(data):,} bytes are none.")
    av = require("av", extra="audio", purpose=f"Decoding this {name} sound")
    parts, room = [], most_bytes
    try:
        with av.open(io.BytesIO(data), format=name) as container:
            for frame in container.decode(audio=0):
                part = frame.to_ndarray()
                parts.append(part.T if frame.format.is_planar else part.reshape(frame.samples, -1))
                room -= part.size * dtype.itemsize
                if room < 0:
                    raise DataError(f"The sound is over the limit of {most_bytes:,} bytes.")
        samples = np.concatenate(parts)
    except (av.FFmpegError, ValueError, IndexError) as error:
        raise DataError(f"The sound cannot be decoded: {error}.") from None
    if samples.dtype.kind == "f" and dtype.kind != "f":
        samples = (samples * 32768).round().clip(-32768, 32767).astype(np.int16)
    return samples
