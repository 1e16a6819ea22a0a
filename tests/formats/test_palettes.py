"""Masks and pictures that are stored with a palette."""

import io

import numpy as np
import pytest
import tar_files
import tfds_files
from PIL import Image
from support import assert_same

import headrace as hr

IDS = np.uint8([[0, 1, 2, 3], [3, 3, 0, 1]])[..., None]
COLOURS = np.uint8([[0, 0, 0], [128, 0, 0], [0, 128, 0], [128, 128, 0]])
BRIGHTNESS = np.uint8([0, 38, 75, 113])  # as TensorFlow gives it
CHOICES = 'palette="ids" for a mask, or palette="colours"'


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def mask(kind="PNG", colours=COLOURS, **options):
    image = Image.fromarray(IDS[..., 0])
    image.putpalette(colours.tobytes())
    return saved(image, kind, **options)


@pytest.mark.parametrize("kind", ["PNG", "GIF", "BMP", "TIFF"])
def test_ids_and_colours_are_given_and_grey_must_be_chosen(kind):
    data = mask(kind)
    assert_same(hr.decode_image(data, palette="ids"), IDS)
    assert_same(hr.decode_image(data, palette="ids", dtype=np.uint16), IDS.astype(np.uint16))
    assert_same(hr.decode_image(data, palette="colours", channels=1), BRIGHTNESS[IDS])
    for channels in None, 3:
        assert_same(hr.decode_image(data, channels=channels), COLOURS[IDS[..., 0]])
    for options in {"channels": 1}, {"channels": 2}, {"channels": 1, "size": (3, 3)}:
        with pytest.raises(hr.DataError, match=CHOICES):
            hr.decode_image(data, **options)


def test_a_grey_palette_is_clear_only_if_it_equals_the_ids():
    greys = np.arange(4, dtype=np.uint8).repeat(3)
    assert_same(hr.decode_image(mask(colours=greys), channels=1), IDS)
    with pytest.raises(hr.DataError, match=CHOICES):
        hr.decode_image(mask(colours=80 * greys), channels=1)


def test_ids_are_the_stored_numbers_of_any_file_that_has_one_a_pixel():
    deep = IDS.astype(np.uint16) * 1000
    for data, expected in [
        (mask(transparency=0), IDS),
        (saved(Image.fromarray(IDS[..., 0])), IDS),
        (saved(Image.fromarray(IDS[..., 0] > 1)), np.uint8(IDS > 1)),
        (saved(Image.fromarray(deep[..., 0])), deep),
    ]:
        assert_same(hr.decode_image(data, palette="ids", dtype=expected.dtype), expected)
    for kind in "PNG", "JPEG":
        with pytest.raises(hr.DataError, match="of mode RGB"):
            hr.decode_image(saved(Image.new("RGB", (8, 8)), kind), palette="ids", size=(4, 4))


def test_ids_are_never_blended():
    doubled = hr.decode_image(mask(), palette="ids", box=(0, 1, 2, 3), size=(4, 6))
    assert_same(doubled, IDS[:, 1:].repeat(2, 0).repeat(2, 1))
    with pytest.raises(ValueError, match="would blend ids"):
        hr.decode_image(mask(), palette="ids", size=(4, 6), method="bilinear")


@pytest.mark.parametrize("options", [{"palette": "id"}, {"palette": "ids", "channels": 3}])
def test_a_request_that_makes_no_sense_is_refused_at_once(options):
    for call, given in (hr.decode_image, mask()), (hr.frames, [mask()]):
        with pytest.raises(ValueError, match="palette"):
            call(given, **options)


@pytest.mark.parametrize(("palette", "expected"), [("ids", IDS), ("colours", BRIGHTNESS[IDS])])
def test_frames_keep_the_choice_in_workers_and_in_a_cache(palette, expected, tmp_path):
    unclear = hr.frames([mask()] * 2, channels=1)
    with pytest.raises(hr.DataError, match=CHOICES):
        unclear[0]
    chosen = hr.frames(unclear.encoded, channels=None if palette == "ids" else 1, palette=palette)
    episodes = hr.source([hr.Episode({"x": chosen})])
    for episode in *episodes.prefetch(workers=1), *episodes.cache(tmp_path):
        assert_same(episode["x"][:], np.stack([expected] * 2))


def test_a_tar_shard_gives_a_mask_to_decode(tmp_path):
    (path := tmp_path / "a.tar").write_bytes(tar_files.tar_bytes([("a.seg.png", mask())]))
    [sample] = hr.webdataset(path)
    assert_same(hr.decode_image(sample["seg.png"], palette="ids"), IDS)


@pytest.mark.parametrize("shape", [(2, 4, 1), (-1, -1, 1)])
def test_a_feature_declared_with_one_channel_names_the_choices(shape, tmp_path):
    features = tfds_files.group(x=tfds_files.image(*shape))
    tfds_files.write_dataset(tmp_path, features, [{"x": [mask()]}])
    with pytest.raises(hr.DataError, match=CHOICES):
        list(hr.tfds(tmp_path))
    [example] = hr.tfds(tmp_path, decode=False)
    assert_same(hr.decode_image(example["x"], palette="ids"), IDS)
