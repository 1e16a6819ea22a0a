import io
import re
import struct
import zlib

import numpy as np
import pytest
import simplejpeg
from PIL import Image, features

import headrace as hr
from headrace.formats.media import images

RNG = np.random.default_rng(0)
RGB = RNG.integers(0, 256, (6, 8, 3), np.uint8)


def encode(pixels, kind, **options):
    if kind == "AVIF" and "avif" not in features.get_supported_modules():
        pytest.skip("this Pillow has no AVIF")
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind, lossless=True, **options)
    return file.getvalue()


def png16(pixels, size=None):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    height, width, channels = pixels.shape
    head = struct.pack(">IIBBxxx", *(size or (width, height)), 16, [0, 4, 2, 6][channels - 1])
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    chunks = [b"IHDR" + head, b"IDAT" + zlib.compress(rows), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))


@pytest.mark.parametrize("kind", ["PNG", "BMP", "WEBP", "TIFF", "PPM", "JPEG2000"])
def test_lossless_formats_come_back_exactly(kind):
    image = hr.decode_image(encode(RGB, kind))
    assert np.array_equal(image, RGB) and image.flags.writeable


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
@pytest.mark.parametrize("channels", [None, 1, 2, 3, 4])
def test_grey_converts_to_any_channels(kind, channels):
    image = hr.decode_image(encode(np.full((6, 8), 90, np.uint8), kind), channels=channels)
    expected = {None: [90], 1: [90], 2: [90, 255], 3: [90] * 3, 4: [90] * 3 + [255]}[channels]
    assert image.shape[:2] == (6, 8) and (image == expected).all()


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_out_is_filled_or_refused(kind):
    data = encode(RGB, kind)
    for out in np.zeros((6, 8, 3), np.uint8), np.zeros((6, 16, 3), np.uint8)[:, ::2]:
        assert images.decode_image(data, out=out) is out
        assert np.array_equal(out, hr.decode_image(data))
    with pytest.raises(hr.DataError, match=r"shape \(8, 6, 3\), but got one of \(6, 8, 3\)"):
        images.decode_image(data, out=np.zeros((8, 6, 3), np.uint8))


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_16_bits_are_kept_or_refused(channels):
    pixels = RNG.integers(0, 65536, (5, 7, channels), np.uint16)
    assert np.array_equal(hr.decode_image(png16(pixels), dtype=np.uint16), pixels)
    as_rgb = hr.decode_image(png16(pixels), dtype=np.uint16, channels=3)
    assert np.array_equal(as_rgb, pixels[..., [0, 1, 2] if channels > 2 else [0, 0, 0]])
    with pytest.raises(hr.DataError, match="16 bits"):
        hr.decode_image(png16(pixels))


def test_floats_are_the_bytes_of_a_pixel():
    depth = RNG.normal(size=(5, 7, 1)).astype(np.float32)
    data = encode(depth.view(np.uint8), "PNG")
    assert np.array_equal(hr.decode_image(data, dtype=np.float32), depth)
    with pytest.raises(hr.DataError, match="RGBA PNG"):
        hr.decode_image(encode(RGB, "PNG"), dtype=np.float32)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "JPEG2000", "AVIF"])
def test_every_cut_is_a_data_error(kind):
    data = encode(RGB, kind)
    for size in range(len(data) - 30):
        with pytest.raises(hr.DataError):
            hr.decode_image(data[:size])


def test_a_huge_claimed_size_is_refused():
    jpeg = encode(RGB, "JPEG")
    at = jpeg.index(b"\xff\xc0") + 5
    huge_jpeg = jpeg[:at] + struct.pack(">HH", 60_000, 60_000) + jpeg[at + 4 :]
    for data in huge_jpeg, png16(np.zeros((1, 1, 1), np.uint16), (60_000, 60_000)):
        with pytest.raises(hr.DataError, match="the limit is 80,000,000"):
            hr.decode_image(data)


def by_pillow(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


def test_avif_is_decoded():
    data = encode(RGB, "AVIF")
    assert np.array_equal(hr.decode_image(data), by_pillow(data))
    assert np.array_equal(hr.decode_image(data, dtype=np.uint16), by_pillow(data) * np.uint16(257))


PHOTO = RNG.integers(0, 256, (48, 64, 3), np.uint8)


def replaced(data, marker, offset, new):
    at = data.index(marker) + offset
    return data[:at] + new + data[at + len(new) :]


ODDITIES = {
    "an empty range of coefficients": lambda data: replaced(data, b"\xff\xda", 12, b"\0"),
    "a later JFIF version": lambda data: replaced(data, b"JFIF", 5, b"\2"),
    "an unknown colour transform": lambda data: (
        data[:2] + b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0\7" + data[20:]
    ),
    "a broken colour profile": lambda data: (
        data[:20] + b"\xff\xe2\0\x13ICC_PROFILE\0\2\1abc" + data[20:]
    ),
    "stray bytes in the header": lambda data: data[:20] + b"\0ab" + data[20:],
    "padding at the end": lambda data: data[:-2] + bytes(40) + data[-2:],
    "no end marker": lambda data: data[:-2],
}


@pytest.mark.parametrize("oddity", ODDITIES)
def test_a_harmless_oddity_changes_no_pixel_and_hides_no_damage(oddity):
    plain = encode(PHOTO, "JPEG")
    data = ODDITIES[oddity](plain)
    assert data != plain
    assert np.array_equal(hr.decode_image(data), by_pillow(plain))
    assert np.array_equal(images.decode_image(data, out=np.empty_like(PHOTO)), by_pillow(plain))
    assert np.array_equal(hr.decode_image(data, channels=1), hr.decode_image(plain, channels=1))
    cut = data[:-500]
    for damaged in cut, cut + b"\xff\xd9", cut + bytes(5000):
        for dtype in np.uint8, np.uint16:
            with pytest.raises(hr.DataError, match="JPEG image cannot be decoded"):
                hr.decode_image(damaged, dtype=dtype)


LAYOUTS = {
    "plain": {},
    "restarts": {"restart_marker_blocks": 5},
    "progressive": {"progressive": True},
}


def padded(data, padding):
    """Before each restart marker and the end marker."""
    scan = data.index(b"\xff\xda")
    return data[:scan] + re.sub(rb"(?=\xff[\xd0-\xd7\xd9])", padding, data[scan:])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("padding", [bytes(20), b"\xff\0" * 12, b"\xff\0", b"\x7f"])
def test_padding_is_forgiven_even_after_data_that_looks_like_it(layout, padding):
    for rows in range(0, 48, 4):  # Flat rows end their data in zeros.
        pixels = np.concatenate([PHOTO[: 48 - rows], np.full((rows, 64, 3), 128, np.uint8)])
        plain = encode(pixels, "JPEG", quality=100 - rows, **LAYOUTS[layout])
        assert np.array_equal(hr.decode_image(padded(plain, padding)), by_pillow(plain))


def test_restart_intervals_below_the_last_row_are_passed_over():
    plain = encode(PHOTO, "JPEG", restart_marker_rows=1, subsampling=0)
    if b"\xff\xdd" not in plain:
        pytest.skip("this Pillow cannot write restart markers")
    shorter = replaced(plain, b"\xff\xc0", 5, struct.pack(">H", 24))
    assert np.array_equal(hr.decode_image(shorter), by_pillow(plain)[:24])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_damage_that_libjpeg_notices_never_passes_for_padding(layout):
    plain, surpluses = encode(PHOTO, "JPEG", **LAYOUTS[layout]), 0
    for at in range(plain.rindex(b"\xff\xda") + 20, len(plain) - 40, 7):
        for data in (
            plain[:at] + plain[at + 3 :],
            plain[:at] + plain[at - 20 :],
            plain[:at] + bytes(len(plain) - at - 2) + plain[-2:],
        ):
            try:
                simplejpeg.decode_jpeg(data)
            except ValueError as error:
                surpluses += "extraneous" in str(error)
                with pytest.raises(hr.DataError, match="JPEG image cannot be decoded"):
                    hr.decode_image(data)
    assert surpluses >= 10


def test_a_progressive_jpeg_that_is_cut_between_scans_is_refused():
    data = ODDITIES["stray bytes in the header"](encode(PHOTO, "JPEG", progressive=True))
    assert np.array_equal(hr.decode_image(data), by_pillow(data))
    with pytest.raises(hr.DataError):
        hr.decode_image(data[: data.rindex(b"\xff\xc4")])


@pytest.mark.parametrize(("across", "down"), [(3, 1), (4, 2), (1, 4)])
def test_unusual_subsampling_is_decoded(across, down):
    """Mid-grey has no coefficients, so its scan is the same few bits for each block."""
    grey = np.full((96, 96, 3), 128, np.uint8)
    head = replaced(encode(grey, "JPEG"), b"\xff\xc0", 11, bytes([16 * across + down]))
    bits = ("001010" * across * down + "0000" * 2) * (144 // (across * down))
    bits += "1" * (-len(bits) % 8)
    data = head[: head.index(b"\xff\xda") + 14] + int(bits, 2).to_bytes(len(bits) // 8)
    assert np.array_equal(hr.decode_image(data + b"\xff\xd9"), grey)
    with pytest.raises(hr.DataError):
        hr.decode_image(data[:-9])


def tiff16(pixels, order, compress):
    height, width, channels = pixels.shape
    strip = pixels.astype(f"{order}u2").tobytes()
    strip = zlib.compress(strip) if compress else strip
    tags = {256: width, 257: height, 258: 16, 259: 8 if compress else 1, 262: 2, 273: 8}
    tags |= {277: channels, 278: height, 279: len(strip)}
    entries = b"".join(struct.pack(f"{order}HHIHxx", tag, 3, 1, n) for tag, n in tags.items())
    head = {"<": b"II", ">": b"MM"}[order] + struct.pack(f"{order}HI", 42, 8 + len(strip))
    return head + strip + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


def test_no_format_loses_its_low_bits_in_silence():
    deep = RNG.integers(0, 65536, (5, 7, 3), np.uint16)
    grey = np.ascontiguousarray(deep[..., 0])
    files = [(tiff16(deep, order, compress), deep) for order in "<>" for compress in (0, 1)]
    files += [(encode(grey, kind), grey[..., None]) for kind in ("TIFF", "JPEG2000")]
    files += [(b"P5 7 5 65535 " + grey.astype(">u2").tobytes(), grey[..., None])]
    for data, expected in files:
        assert np.array_equal(hr.decode_image(data, dtype=np.uint16), expected)
        with pytest.raises(hr.DataError, match="16 bits"):
            hr.decode_image(data)
    for dtype in np.uint8, np.uint16:
        with pytest.raises(hr.DataError, match="bits a value"):
            hr.decode_image(b"P6 7 5 65535 " + deep.astype(">u2").tobytes(), dtype=dtype)
