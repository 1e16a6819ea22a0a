"""The native short cut for JPEG gives the library's pixels exactly, or declines."""

import io
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import simplejpeg
from PIL import Image

import headrace as hr
from headrace.formats import _jpeg
from headrace.formats.media import images

KINDS = ["4:4:4", "4:2:2", "4:2:0", "grey"]


@pytest.fixture(autouse=True)
def restored():
    yield
    _jpeg.use_kernels(next(iter(_jpeg.KERNELS), None))


@pytest.fixture(params=_jpeg.KERNELS)
def kernels(request):
    _jpeg.use_kernels(request.param)
    return request.param


def picture(height, width, seed=0):
    """It has smooth parts, noise, and edges between extreme colours."""
    rng = np.random.default_rng([seed, height, width])
    y, x = np.mgrid[:height, :width]
    smooth = 128 + 120 * np.sin(x[..., None] / rng.uniform(2, 30, 3) + y[..., None] / 9)
    kinds = [smooth, rng.integers(0, 256, smooth.shape), 255 * rng.integers(0, 2, smooth.shape)]
    return np.choose((x // 19 + y // 13 + seed)[..., None] % 3, kinds).astype(np.uint8)


def encoded(pixels, kind="4:2:0", **options):
    file = io.BytesIO()
    if kind == "grey":
        Image.fromarray(pixels[..., 0]).save(file, "JPEG", **options)
    else:
        Image.fromarray(pixels).save(file, "JPEG", subsampling=kind, **options)
    return file.getvalue()


def by_short_cut(data, blue_first=False):
    shape = _jpeg.shape_of(data)
    out = shape and np.empty(shape, np.uint8)
    return out if shape and _jpeg.decode_into(data, out, blue_first) else None


def outcome(data):
    try:
        image = hr.decode_image(data)
    except hr.DataError as error:
        return str(error)
    return image.shape, image.tobytes()


def assert_exact(data, kind):
    expected = simplejpeg.decode_jpeg(data, "GRAY" if kind == "grey" else "RGB")
    assert np.array_equal(by_short_cut(data), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_every_size(kernels, kind):
    sizes = [(1 + width * 7 % 37, width) for width in range(5, 135)]
    for height, width in [*sizes, *((height, 21) for height in range(1, 51)), (375, 500)]:
        assert_exact(encoded(picture(height, width), kind, quality=90), kind)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("optimize", [False, True], ids=["usual codes", "own codes"])
def test_every_quality(kernels, kind, optimize):
    for quality in range(1, 101):
        pixels = picture(48, 56, quality)
        assert_exact(encoded(pixels, kind, quality=quality, optimize=optimize), kind)


def test_every_pair_of_chroma(kernels):
    blue, red = np.mgrid[:256, :256].repeat(8, 1).repeat(8, 2)
    planes = np.stack([(blue * 3 + red * 5) % 256, blue, red], -1).astype(np.uint8)
    file = io.BytesIO()
    image = Image.frombytes("YCbCr", blue.shape, planes.tobytes())
    image.save(file, "JPEG", quality=100, subsampling="4:4:4")
    assert_exact(file.getvalue(), "4:4:4")


@pytest.mark.parametrize("kind", KINDS)
def test_flat_blocks_of_every_level_among_others(kernels, kind):
    levels = np.random.default_rng(0).permuted(
        np.tile(np.arange(256, dtype=np.uint8), (3, 1)), axis=1
    )
    pixels = levels.T.reshape(16, 16, 3).repeat(16, 0).repeat(16, 1)
    pixels[100:130, 70:150] = picture(30, 80)
    for quality in (1, 5, 33, 50, 77, 95, 100):
        assert_exact(encoded(pixels, kind, quality=quality, optimize=quality % 2), kind)


@pytest.mark.parametrize("kind", KINDS[:3])
def test_blue_first(kernels, kind):
    data = encoded(picture(40, 77), kind)
    assert np.array_equal(by_short_cut(data, True), simplejpeg.decode_jpeg(data, "BGR"))


def test_metadata_and_bytes_after_the_end_are_passed_over(kernels):
    exif = Image.Exif()
    exif[0x010E] = "a picture"
    data = encoded(picture(20, 20), exif=exif, icc_profile=bytes(200), comment=b"\xff\xd9")
    assert_exact(data + b"\0more", "4:2:0")


@pytest.mark.parametrize(
    "options",
    [{"progressive": True}, {"restart_marker_rows": 1}, {"kind": "4:4:4", "keep_rgb": True}],
    ids=str,
)
def test_other_kinds_are_left_to_the_library(options):
    pytest.importorskip("PIL", "10.2", "an older Pillow cannot write all of them")
    data = encoded(picture(40, 40), **options)
    assert by_short_cut(data) is None
    assert np.array_equal(hr.decode_image(data), simplejpeg.decode_jpeg(data))


@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_file_has_the_same_outcome_as_with_the_library(kernels, kind):
    rng, taken = random.Random(kind), 0
    for number in range(1500):
        data = bytearray(encoded(picture(19, 27), kind, quality=70, optimize=number % 2))
        at = rng.randrange(len(data))
        if number % 5:
            data[at] ^= 1 << rng.randrange(8)
        else:
            data[at : at + rng.randrange(4)] = rng.randbytes(rng.randrange(4))
        _jpeg.use_kernels(kernels)
        if by_short_cut(bytes(data)) is not None:
            taken += 1
            found = outcome(data)
            _jpeg.use_kernels(None)
            assert found == outcome(data), (number, at)
    assert 100 < taken < 1400


@pytest.mark.parametrize("numbers", [b"\1\1", b"\1\2", b"\0\0", b"\2\1"])
@pytest.mark.parametrize("copies", [1, 2])
def test_so_has_a_damaged_colour_profile(kernels, numbers, copies):
    data = encoded(picture(16, 16))
    data = data[:20] + copies * (b"\xff\xe2\0\x13ICC_PROFILE\0" + numbers + b"abc") + data[20:]
    found = outcome(data)
    _jpeg.use_kernels(None)
    assert found == outcome(data)


def test_every_cut_is_declined(kernels):
    data = encoded(picture(20, 20))
    for size, ending in itertools.product(range(len(data) - 3), [b"", b"\xff\xd9"]):
        assert by_short_cut(data[:size] + ending) is None


def test_an_array_that_does_not_fit_is_left_untouched(kernels):
    data = encoded(picture(16, 16))
    wide, frozen = np.zeros((16, 32, 3), np.uint8), np.zeros((16, 16, 3), np.uint8)
    frozen.flags.writeable = False
    others = [np.zeros((16, 16, 3), np.int8), np.zeros((16, 16, 1), np.uint8)]
    for out in [wide, wide[:, ::2], wide[:, :16], frozen, *others]:
        assert not _jpeg.decode_into(data, out)
        assert not out.any()


@pytest.mark.parametrize("name", [*_jpeg.KERNELS, None])
def test_frames_of_mixed_kinds_come_in_their_order(name):
    _jpeg.use_kernels(name)
    files = [encoded(picture(24, 24, n), progressive=n % 3 == 1) for n in range(6)]
    out = np.empty((8, 24, 24, 3), np.uint8)
    images.decode_each([*files[:2], None, *files[2:], None], out)
    assert np.array_equal(out, [simplejpeg.decode_jpeg(files[n]) for n in (0, 1, 1, 2, 3, 4, 5, 5)])


def test_threads_keep_their_own_codes(kernels):
    files = [encoded(picture(64, 64, n), quality=30 + n, optimize=True) for n in range(40)] * 10
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(by_short_cut, files))
    assert np.array_equal(found, list(map(simplejpeg.decode_jpeg, files)))


@pytest.mark.parametrize(
    ("value", "is_off"), [("1", True), ("yes", True), ("0", False), ("", False)]
)
def test_the_switch_has_every_way_in_decline(kernels, value, is_off, monkeypatch):
    data, out = encoded(picture(16, 16)), np.zeros((1, 16, 16, 3), np.uint8)
    monkeypatch.setenv("HEADRACE_USE_LIBJPEG", value)
    assert (_jpeg.shape_of(data) is None) == is_off
    assert _jpeg.decode_into(data, out[0]) != is_off
    assert _jpeg.decode_each([data], out) == [0] * is_off
    assert np.array_equal(hr.decode_image(data), simplejpeg.decode_jpeg(data))


@pytest.mark.skipif(not _jpeg.KERNELS, reason="this processor has no short cut")
def test_the_switch_reaches_workers_that_are_running(monkeypatch):
    files = hr.source([encoded(picture(16, 16))] * 4)
    with files.map(lambda data: _jpeg.shape_of(data) is None).prefetch(workers=2) as declined:
        assert list(declined) == [False] * 4
        monkeypatch.setenv("HEADRACE_USE_LIBJPEG", "1")
        assert list(declined) == [True] * 4
        monkeypatch.delenv("HEADRACE_USE_LIBJPEG")
        assert list(declined) == [False] * 4
