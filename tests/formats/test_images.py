import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import headrace as hr
from headrace.formats.images import decode_image

RNG = np.random.default_rng(0)
RGB = RNG.integers(0, 256, (6, 8, 3), np.uint8)


def encode(pixels, kind):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind, lossless=True)
    return file.getvalue()


def png16(pixels, size=None):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    height, width, channels = pixels.shape
    head = struct.pack(">IIBBxxx", *(size or (width, height)), 16, [0, 4, 2, 6][channels - 1])
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    chunks = [b"IHDR" + head, b"IDAT" + zlib.compress(rows), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))


@pytest.mark.parametrize("kind", ["PNG", "BMP", "WEBP", "TIFF"])
def test_lossless_formats_come_back_exactly(kind):
    image = decode_image(encode(RGB, kind))
    assert np.array_equal(image, RGB) and image.flags.writeable


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
@pytest.mark.parametrize("channels", [None, 1, 2, 3, 4])
def test_grey_converts_to_any_channels(kind, channels):
    image = decode_image(encode(np.full((6, 8), 90, np.uint8), kind), channels=channels)
    expected = {None: [90], 1: [90], 2: [90, 255], 3: [90] * 3, 4: [90] * 3 + [255]}[channels]
    assert image.shape[:2] == (6, 8) and (image == expected).all()


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_out_is_filled_or_refused(kind):
    data = encode(RGB, kind)
    for out in np.zeros((6, 8, 3), np.uint8), np.zeros((6, 16, 3), np.uint8)[:, ::2]:
        assert decode_image(data, out=out) is out
        assert np.array_equal(out, decode_image(data))
    with pytest.raises(hr.DataError, match=r"shape \(8, 6, 3\), but got one of \(6, 8, 3\)"):
        decode_image(data, out=np.zeros((8, 6, 3), np.uint8))


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_16_bits_are_kept_or_refused(channels):
    pixels = RNG.integers(0, 65536, (5, 7, channels), np.uint16)
    assert np.array_equal(decode_image(png16(pixels), dtype=np.uint16), pixels)
    as_rgb = decode_image(png16(pixels), dtype=np.uint16, channels=3)
    assert np.array_equal(as_rgb, pixels[..., [0, 1, 2] if channels > 2 else [0, 0, 0]])
    with pytest.raises(hr.DataError, match="16 bits"):
        decode_image(png16(pixels))


def test_floats_are_the_bytes_of_a_pixel():
    depth = RNG.normal(size=(5, 7, 1)).astype(np.float32)
    data = encode(depth.view(np.uint8), "PNG")
    assert np.array_equal(decode_image(data, dtype=np.float32), depth)
    with pytest.raises(hr.DataError, match="RGBA PNG"):
        decode_image(encode(RGB, "PNG"), dtype=np.float32)


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_every_cut_is_a_data_error(kind):
    data = encode(RGB, kind)
    for size in range(len(data) - 30):
        with pytest.raises(hr.DataError):
            decode_image(data[:size])


def test_a_huge_claimed_size_is_refused():
    jpeg = encode(RGB, "JPEG")
    at = jpeg.index(b"\xff\xc0") + 5
    huge_jpeg = jpeg[:at] + struct.pack(">HH", 60_000, 60_000) + jpeg[at + 4 :]
    for data in huge_jpeg, png16(np.zeros((1, 1, 1), np.uint16), (60_000, 60_000)):
        with pytest.raises(hr.DataError, match="the limit is 80,000,000"):
            decode_image(data)
