"""`resize`, `random_box`, `image_size` and the crops of `decode_image`, judged by Pillow."""

import io
import random
import sys
import threading

import numpy as np
import pytest
from PIL import Image, ImageOps
from support import assert_same

import headrace as hr
from headrace.formats import _jpeg
from headrace.formats.media import image_files
from headrace.formats.media.scaling import resampling


def photo(height, width, channels=3, seed=0):
    rng = np.random.default_rng(seed)
    patches = rng.integers(0, 200, (height // 9 + 1, width // 7 + 1, channels), np.uint8)
    grain = rng.integers(0, 56, (height, width, 1), np.uint8)
    return patches.repeat(9, 0).repeat(7, 1)[:height, :width] + grain


def encoded(pixels, format="JPEG", **options):
    stream = io.BytesIO()
    picture = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    picture.save(stream, format, **options)
    return stream.getvalue()


def by_pillow(image, size, method=Image.Resampling.BILINEAR):
    planes = [Image.fromarray(plane.astype(np.float32)) for plane in np.moveaxis(image, 2, 0)]
    return np.dstack([plane.resize(size[::-1], method) for plane in planes])


def any_box(rng, height, width):
    top, left = rng.integers(height), rng.integers(width)
    return top, left, rng.integers(1, height - top + 1), rng.integers(1, width - left + 1)


def cut(image, box):
    top, left, height, width = box
    return image[top : top + height, left : left + width]


@pytest.fixture(params=["installed", "pillow"])
def each_filter(request, monkeypatch):
    if request.param == "pillow":
        monkeypatch.setattr(resampling, "_filter", resampling.PillowFilter())


@pytest.mark.usefixtures("each_filter")
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32", ">u2"])
def test_any_box_at_any_size_is_as_pillows_bilinear(dtype):
    rng = np.random.default_rng(1)
    for channels in [1, 2, 3, 4, 6, 13] * 6:
        image = photo(*rng.integers(14, 200, 2), channels).astype(dtype)
        box, size = any_box(rng, *image.shape[:2]), tuple(rng.integers(1, 120, 2).tolist())
        scaled = hr.resize(image, size, box=box)
        assert scaled.dtype == np.dtype(dtype).newbyteorder("=")
        assert scaled.flags.writeable and scaled.flags.c_contiguous
        errors = abs(scaled - by_pillow(cut(image, box), size))
        assert errors.max() <= 1.5 and (errors.mean() < 0.5 or errors.size < 50)


@pytest.mark.usefixtures("each_filter")
def test_shrinking_averages_a_fine_pattern_away():
    stripes = np.tile(np.uint8([0, 255]), (300, 210))[..., None]
    assert abs(hr.resize(stripes, (50, 47))[:, 1:-1].astype(int) - 128).max() <= 3


def test_one_box_crops_a_whole_history_and_leaves_it_alone():
    history = np.stack([photo(40, 50, seed=n) for n in range(6)]).reshape(2, 3, 40, 50, 3)
    history.flags.writeable = False
    scaled = hr.resize(history[..., ::-1, :], (8, 9), box=(3, 4, 20, 30))
    assert_same(scaled[1, 2], hr.resize(history[1, 2, :, ::-1][3:23, 4:34].copy(), (8, 9)))
    assert hr.resize(history[:0], (8, 9)).shape == (0, 3, 8, 9, 3)
    assert not np.shares_memory(hr.resize(history, (40, 50)), history)


@pytest.mark.parametrize("turned", [False, True])
def test_pad_and_crop_keep_the_proportions_about_the_centre(turned):
    def turn(image):
        return image.swapaxes(0, 1) if turned else image

    image = photo(60, 120)
    padded, cropped = (turn(hr.resize(turn(image), (40, 40), fit=fit)) for fit in ("pad", "crop"))
    assert not padded[:10].any() and not padded[30:].any()
    assert abs(padded[10:30] - by_pillow(image, (20, 40))).max() <= 1.5
    assert abs(cropped - by_pillow(image[:, 30:90], (40, 40))).max() <= 1.5
    assert hr.resize(turn(photo(5, 900)), (8, 8), fit="pad").any()


@pytest.mark.parametrize("dtype", [bool, np.int64, np.float16, np.uint16])
def test_nearest_takes_any_dtype_and_makes_no_new_value(dtype):
    labels = (photo(48, 63, 1) % 3).astype(dtype)
    for size in (16, 21), (96, 126):
        expected = by_pillow(labels, size, Image.Resampling.NEAREST).astype(dtype)
        assert_same(hr.resize(labels, size, method="nearest"), expected)


IMAGE = photo(20, 40)


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ({"size": (0, 5)}, ValueError, r"at least \(1, 1\), but got \(0, 5\)"),
        ({"size": 224}, TypeError, r"\(height, width\), but got 224"),
        ({"size": (2.5, 3)}, TypeError, "whole numbers"),
        ({"size": (2, 3, 3)}, TypeError, "3 numbers"),
        ({"size": (10**5, 10**5)}, ValueError, "at most 80,000,000"),
        ({"box": (5, 5, 16, 10)}, ValueError, "height 20 and width 40, but got top 5"),
        ({"box": (-1, 0, 5, 5)}, ValueError, "inside the image"),
        ({"box": (0, 0, 0, 5)}, ValueError, "at least one pixel"),
        ({"box": (0.1, 0.1, 0.5, 0.5)}, TypeError, "whole numbers of pixels"),
        ({"fit": "letterbox"}, ValueError, '"pad"'),
        ({"method": "cubic"}, ValueError, '"nearest"'),
    ],
)
def test_bad_arguments_are_named(arguments, kind, words):
    arguments = {"size": (4, 4)} | arguments
    with pytest.raises(kind, match=words):
        hr.resize(IMAGE, **arguments)
    for format in "JPEG", "PNG":
        with pytest.raises(kind, match=words):
            hr.decode_image(encoded(IMAGE, format), **arguments)


@pytest.mark.parametrize(
    ("images", "kind", "words"),
    [
        (IMAGE / 255, TypeError, "float32, but got float64"),
        (IMAGE.transpose(2, 0, 1), ValueError, "moveaxis"),
        (IMAGE[..., 0], ValueError, r"\[\.\.\., None\]"),
        (np.zeros((9, 20, 40), np.uint8), ValueError, r"\[\.\.\., None\]"),
        (np.zeros((8, 28, 28), np.uint8), ValueError, r"\[\.\.\., None\]"),
        (IMAGE[:0], ValueError, "no pixels"),
        (encoded(IMAGE), TypeError, "decode_image"),
    ],
    ids=range(7),
)
def test_what_is_no_array_of_images_is_refused(images, kind, words):
    with pytest.raises(kind, match=words):
        hr.resize(images, (4, 4))


def test_fit_needs_a_size():
    with pytest.raises(ValueError, match="no size"):
        hr.decode_image(encoded(IMAGE), fit="pad")


@pytest.fixture(params=[*_jpeg.KERNELS, None])
def each_kernel(request):
    _jpeg.use_kernels(request.param)
    yield request.param
    _jpeg.use_kernels(next(iter(_jpeg.KERNELS), None))


@pytest.mark.parametrize("subsampling", [0, 1, 2, "grey"])
def test_a_jpegs_box_has_exactly_the_pixels_of_the_whole(each_kernel, subsampling):
    rng = np.random.default_rng(2)
    for height, width in [(17, 33), (64, 128), (97, 211), (130, 66)]:
        if subsampling == "grey":
            data = encoded(photo(height, width, 1))
        else:
            data = encoded(photo(height, width), subsampling=subsampling)
        whole = hr.decode_image(data)
        edges = [(t, x, 16, 16) for t in (0, 1) for x in (0, 1, 15, 16, 17)]
        for box in edges + [any_box(rng, height, width) for _ in range(60)]:
            assert_same(hr.decode_image(data, box=box), cut(whole, box))
        assert _jpeg.decode_box(data, 1, 1, whole[1:, 1:].copy()) == bool(each_kernel)
        assert not _jpeg.decode_box(data, 2, 1, whole[1:, 1:].copy())


def test_a_box_raises_for_all_the_damage_that_the_whole_raises_for():
    data, rng, raised = encoded(photo(120, 160)), np.random.default_rng(3), 0
    for _ in range(150):
        damaged, at = bytearray(data), rng.integers(700, len(data) - 410)
        damaged[at : at + rng.integers(1, 400)] = rng.integers(0, 255, 3, np.uint8).tobytes()
        try:
            expected = hr.decode_image(damaged)[:40, :40]
        except hr.DataError:
            raised += 1
            with pytest.raises(hr.DataError):
                hr.decode_image(damaged, box=(0, 0, 40, 40))
        else:
            assert_same(hr.decode_image(damaged, box=(0, 0, 40, 40)), expected)
    assert raised > 20


FILES = {
    "jpeg": (encoded(photo(50, 70)), {}),
    "progressive": (encoded(photo(50, 70), progressive=True), {}),
    "grey as colour": (encoded(photo(50, 70, 1)), {"channels": 3}),
    "png": (encoded(photo(50, 70, 4), "PNG"), {}),
    "webp": (encoded(photo(50, 70), "WEBP"), {}),
    "deep": (encoded(photo(50, 70, 1) * np.uint16(200), "PNG"), {"dtype": np.uint16}),
    "floats": (encoded(photo(50, 70, 1) / np.float32(7), "TIFF"), {"dtype": np.float32}),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("fit", ["stretch", "pad", "crop"])
def test_scaling_while_decoding_equals_scaling_after(name, fit):
    data, options = FILES[name]
    assert hr.image_size(data) == (50, 70)
    whole = hr.decode_image(data, **options)
    for box, size in (None, (20, 20)), ((3, 5, 40, 21), (64, 48)), ((3, 5, 8, 9), (8, 9)):
        scaled = hr.decode_image(data, box=box, size=size, fit=fit, **options)
        assert_same(scaled, hr.resize(whole, size, box=box, fit=fit))
        assert scaled.flags.writeable and scaled.flags.c_contiguous


@pytest.mark.usefixtures("each_filter")
@pytest.mark.parametrize("code", [1, 6])
def test_a_large_photograph_is_reduced_as_it_is_decoded_and_stays_close(code, monkeypatch):
    exif = Image.Exif()
    exif[0x0112] = code
    data = encoded(photo(1603, 1805), exif=exif.tobytes())
    whole = hr.decode_image(data, upright=True)
    monkeypatch.setattr(image_files, "_LARGE_PIXELS", 2_000_000)
    with pytest.raises(hr.DataError):
        hr.decode_image(data[:-999], size=(50, 50))
    monkeypatch.setattr(_jpeg, "decode_box", None)
    for box in None, (3, 101, 1499, 1501):
        for side in 60, 150, 300:
            scaled = hr.decode_image(data, box=box, size=(side, side), fit="pad", upright=True)
            expected = hr.resize(whole, (side, side), box=box, fit="pad")
            assert abs(scaled.astype(int) - expected).mean() < 2


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("code", range(10))
def test_upright_turns_as_a_viewer_does(format, code):
    exif = Image.Exif()
    exif[0x0112] = code
    data = encoded(photo(30, 50), format, exif=exif.tobytes())
    # An older Pillow turns a TIFF twice here, so its pixels are judged as a PNG's.
    judged = encoded(photo(30, 50), "PNG", exif=exif.tobytes()) if format == "TIFF" else data
    shown = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(judged))))
    assert_same(hr.decode_image(data, upright=True), shown.copy())
    assert hr.image_size(data, upright=True) == shown.shape[:2]
    assert hr.image_size(data) == hr.decode_image(data).shape[:2]
    box = 2, 5, 20, 11
    assert_same(hr.decode_image(data, upright=True, box=box), cut(shown, box).copy())
    scaled = hr.decode_image(data, upright=True, box=box, size=(9, 14), fit="pad")
    assert abs(scaled.astype(int) - hr.resize(shown, (9, 14), box=box, fit="pad")).max() <= 1


def test_image_size_needs_only_the_header():
    assert hr.image_size(FILES["jpeg"][0][:700]) == hr.image_size(FILES["png"][0][:60]) == (50, 70)
    for data in b"", b"<html>", FILES["jpeg"][0][:30]:
        with pytest.raises(hr.DataError):
            hr.image_size(data)
    with pytest.raises(TypeError, match="read_bytes"):
        hr.image_size("cat.jpg")


def test_random_boxes_fit_and_cover_their_ranges():
    rng = np.random.default_rng(4)
    boxes = [hr.random_box((1000, 1000), rng, area=(0.1, 0.5)) for _ in range(4000)]
    top, left, height, width = np.transpose(boxes)
    assert min(top) == min(left) == 0 and max(top + height) == max(left + width) == 1000
    quartiles = [0, 0.25, 0.5, 0.75, 1]
    assert np.allclose(np.quantile(height * width / 1e6, quartiles), np.linspace(0.1, 0.5, 5), 0.05)
    assert np.allclose(np.quantile(width / height, quartiles), np.geomspace(3 / 4, 4 / 3, 5), 0.02)
    assert hr.random_box((10, 1000), rng) == (0, 493, 10, 13)
    assert hr.random_box((1, 1), random.Random(0)) == (0, 0, 1, 1)


@pytest.mark.parametrize(
    "options", [{"area": (0, 1)}, {"area": (8, 100)}, {"area": 0.5}, {"ratio": (2, 1)}]
)
def test_random_box_refuses_bad_ranges(options):
    with pytest.raises(ValueError, match=r"\(least, most\)"):
        hr.random_box((9, 9), np.random.default_rng(0), **options)


@pytest.mark.parametrize("work", ["resize", "box"])
def test_the_work_releases_the_gil(work):
    """With no forced switches, the other thread can run only while this one has let go."""
    image, has_run, may_run = np.zeros((1500, 1500, 3), np.uint8), [], threading.Lock()
    data, interval = encoded(image), sys.getswitchinterval()
    hr.decode_image(data, size=(9, 9))
    may_run.acquire()
    other = threading.Thread(target=lambda: has_run.append(may_run.acquire()))
    other.start()
    sys.setswitchinterval(100)
    try:
        may_run.release()
        for _ in range(200):
            if has_run:
                break
            if work == "box":
                hr.decode_image(data, box=(1, 1, 9, 9))
            else:
                resampling._filter.scaled(image, (9, 9), None)
        assert has_run
    finally:
        sys.setswitchinterval(interval)
        other.join()
