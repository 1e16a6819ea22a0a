"""`Episode.resize`, `frames` and constant columns."""

import io
import pickle

import av
import h5py
import lerobot_files
import numpy as np
import pytest
import simplejpeg
from lerobot_files import CAMERA, PICTURE, frame, png
from PIL import Image
from support import assert_same, load
from tfds_files import write_robot

import headrace as hr

SIZE = 24, 32


def jpeg(number):
    return simplejpeg.encode_jpeg(frame(number))


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("robots")
    with h5py.File(folder / "episode_0.hdf5", "w") as file:
        file["action"] = np.zeros((9, 2), np.float32)
        file["observations/images/top"] = np.stack(list(map(frame, range(9))))
    lerobot = hr.lerobot(lerobot_files.write_dataset(folder / "lerobot", "v3.0", [9, 14]))[1]
    rlds = hr.rlds(write_robot(folder / "rlds", [9]))[0]
    ragged = [png(frame(n)[: 20 + n]) for n in range(9)]
    return {
        "video": (lerobot, CAMERA),
        "png": (lerobot, PICTURE),
        "rlds": (rlds, "image"),
        "hdf5": (hr.hdf5_episodes(folder / "episode_0.hdf5")[0], "observations/images/top"),
        "jpeg": (hr.Episode({"camera": hr.frames(map(jpeg, range(9)))}), "camera"),
        "ragged": (hr.Episode({"camera": hr.frames(ragged)}), "camera"),
    }


@pytest.mark.parametrize("fit", ["stretch", "pad", "crop"])
@pytest.mark.parametrize("name", ["video", "png", "rlds", "hdf5", "jpeg", "ragged"])
def test_every_view_gives_the_scaled_frames(sources, name, fit, tmp_path):
    episode, path = sources[name]
    afterwards = np.stack([hr.resize(each, SIZE, fit=fit) for each in episode[path]])
    small = episode.resize(SIZE, fit=fit)
    expected = np.array(small[path])
    assert abs(expected.astype(int) - afterwards).mean() <= (1 if name == "video" else 0)
    assert small.paths == episode.paths and small[path].shape == expected.shape
    assert small.nbytes == episode.nbytes and small.meta.keys() == episode.meta.keys()
    steps = [2, 3, 4, 8, 0, 0]
    views = [
        hr.stitch([small[2:5], small[[8, 0, 0]]]),
        hr.stitch([episode[2:5], episode[[8, 0, 0]]]).resize(SIZE, fit=fit),
        episode[steps].resize(SIZE, fit=fit),
        hr.source([episode]).cache(tmp_path / "whole")[0].resize(SIZE, fit=fit)[steps],
    ]
    cached = hr.source(views).cache(tmp_path)
    for view in *views, *cached, *pickle.loads(pickle.dumps(views)):
        assert_same(np.array(view[path]), expected[steps])
        assert_same(view[path][3].copy(), expected[8])
        [(values, _)] = hr.steps([view], {path: [-1, 0]}).batch(6)
        assert_same(values[path], expected[steps][[[0, 0], *([t, t + 1] for t in range(5))]])
    assert small[:0][path][:].shape == (0, *expected.shape[1:])


@pytest.mark.parametrize(
    ("pixel_format", "tags"),
    [
        ("yuv420p", {}),
        ("yuv420p", {"colorspace": "bt709"}),
        ("yuv420p", {"colorspace": "bt709", "color_range": "pc"}),
        ("yuv444p", {}),
    ],
)
@pytest.mark.parametrize("codec", ["libx264", "libvpx-vp9"])
def test_strong_colours_in_video_shrink_as_pillow_shrinks_them(tmp_path, codec, pixel_format, tags):
    root = lerobot_files.write_dataset(tmp_path, "v2.1", [1])
    patches = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)
    picture = av.VideoFrame.from_ndarray(patches.repeat(20, 0).repeat(20, 1), "rgb24")
    with av.open(str(next(root.glob("videos/*/*/*.mp4"))), "w") as container:
        stream = container.add_stream(codec, lerobot_files.FPS, options=tags)
        stream.height, stream.width, stream.pix_fmt = 240, 320, pixel_format
        container.mux([*stream.encode(picture), *stream.encode()])
    lerobot_files.edit_info(root, features={CAMERA: {"dtype": "video", "shape": [240, 320, 3]}})
    episode = hr.lerobot(root)[0]
    for size in (112, 112), (119, 159), (120, 160), (31, 45), (16, 16), (3, 2), (300, 400):
        expected = Image.fromarray(episode[CAMERA][0]).resize(size[::-1], Image.Resampling.BILINEAR)
        assert abs(episode.resize(size)[CAMERA][0].astype(int) - expected).mean() < 2


@pytest.mark.parametrize("options", [{"workers": 2}, {"mode": "thread", "workers": 2}])
def test_workers_give_the_same_samples(sources, options):
    episodes = hr.source([sources["video"][0]] * 2).map(lambda ep: ep.resize(SIZE))
    samples = hr.steps(episodes, {CAMERA: [-1, 0], PICTURE: 0}).shuffle().batch(5)
    assert_same(load(samples, **options), list(samples))


def test_depth_and_masks_are_never_blended():
    edge = np.where(np.arange(96) < 41, 500, 4000).astype(np.uint16) * np.ones((64, 1), np.uint16)
    labels = (edge // 100).astype(np.uint8)
    columns = {
        "range": hr.frames([png(edge)]),
        "wristDepth": hr.frames([png(np.dstack([labels] * 3))]),
        "seg_mask": hr.frames([png(labels)]),
        "handMask": hr.frames([png(labels)]),
        "instance_id": hr.frames([png(labels)]),
        "masked_grey": hr.frames([png(labels)]),
        "metres": np.stack([edge / 1000] * 1),
        "ids": np.stack([labels[..., None].astype(np.int32)]),
    }
    episode = hr.Episode(columns)
    step = episode.resize(SIZE, paths=columns)[0]
    assert {path for path, image in step.items() if len(np.unique(image)) > 2} == {"masked_grey"}
    assert step["metres"].shape == SIZE and step["range"].dtype == np.uint16
    assert len(np.unique(episode.resize(SIZE, paths="range", method="bilinear")[0]["range"])) > 2


def test_depth_video_keeps_its_codes(tmp_path):
    root = lerobot_files.write_dataset(tmp_path, "v2.1", [3])
    codes = np.tile(np.where(np.arange(96) < 41, 300, 3000).astype(np.uint16), (64, 1))
    lerobot_files.write_depth(next(root.glob("videos/*/*/*.mp4")), [codes] * 3, "gray12le")
    info = {"dtype": "video", "shape": [64, 96, 1], "info": {"is_depth_map": True}}
    lerobot_files.edit_info(root, features={CAMERA: info})
    small = hr.lerobot(root)[0].resize(SIZE)[CAMERA][:]
    assert small.shape == (3, *SIZE, 1) and np.unique(small).tolist() == [300, 3000]


@pytest.mark.parametrize("held", ["in a file", "in memory", "constant and stitched"])
def test_only_what_looks_like_images_is_taken_unasked(tmp_path, held):
    images = {"rgb": ("f4", 64, 96, 3), "wrist": ("u1", 32, 32, 3), "grey": ("u1", 84, 84)}
    images["depth"] = "f4", 64, 96
    others = {"action": ("f8", 2), "points": ("f4", 4096, 3), "clouds": ("f4", 2, 1024, 3)}
    others |= {"intrinsics": ("f4", 4, 3, 3), "grid": ("u1", 7, 7, 3), "text": ("f4", 77, 512)}
    columns = {
        path: np.ones((2, *shape), kind) for path, (kind, *shape) in (images | others).items()
    }
    if held == "in a file":
        with h5py.File(tmp_path / "episode_0.hdf5", "w") as file:
            file.update(columns)
        episode = hr.hdf5_episodes(tmp_path / "episode_0.hdf5")[0]
    elif held == "in memory":
        episode = hr.Episode(columns)
    else:
        same = {path: np.broadcast_to(each[0], each.shape) for path, each in columns.items()}
        episode = hr.stitch([hr.Episode(same)] * 2)
    step = episode.resize(SIZE)[1]
    assert {path for path in columns if step[path].shape[:2] == SIZE} == set(images)


def test_a_column_that_could_be_either_is_asked_about():
    ids = np.tile(np.uint8([3, 9]).repeat(41)[:, None], (64, 1, 1))
    grid = hr.Episode({"board": np.stack([np.dstack([ids] * 3)])})
    with pytest.raises(ValueError, match=r"whether 'board'.*images or a grid.*paths="):
        grid.resize(SIZE)
    assert grid.resize(SIZE, paths="board")[0]["board"].shape == (*SIZE, 3)
    parts = hr.Episode({"observation.images.parts": hr.frames([png(ids[..., 0])])})
    for options in {}, {"paths": parts.paths}:
        with pytest.raises(ValueError, match=r"grey camera or labels.*bilinear.*nearest"):
            parts.resize(SIZE, **options)
    assert np.unique(parts.resize(SIZE, method="nearest")[parts.paths[0]]).tolist() == [3, 9]
    Image.fromarray(ids[..., 0]).convert("P").save(file := io.BytesIO(), "PNG")
    masks = hr.Episode({"camera": hr.frames([file.getvalue()] * 2, palette="ids")})[1:]
    assert np.unique(masks.resize(SIZE)["camera"]).tolist() == [3, 9]


def test_what_cannot_be_scaled_is_named():
    episode = hr.Episode({"x": [1.0, 2.0], "camera": np.zeros((2, 3, 64, 64), np.uint8)})
    with pytest.raises(ValueError, match=r"none among x\..*paths="):
        episode.keep("x").resize(SIZE)
    with pytest.raises(ValueError, match=r"'camera' to hold images.*moveaxis"):
        episode.resize(SIZE)
    with pytest.raises(ValueError, match="'x' to hold images"):
        episode.resize(SIZE, paths="x")
    with pytest.raises(KeyError, match="Did you mean 'camera'"):
        episode.resize(SIZE, paths="camrea")
    with pytest.raises(ValueError, match="at least"):
        episode.resize((0, 4))


def test_a_damaged_frame_costs_only_its_samples():
    files = [jpeg(0), b"", jpeg(2), jpeg(3)[:900], jpeg(4)]
    episode = hr.Episode({"camera": hr.frames(files), "t": range(5)}).resize(SIZE)
    samples = hr.steps([episode], {"camera": 0, "t": 0})
    assert [values["t"] for values, _ in samples.skip_errors(2, hr.DataError)] == [0, 2, 4]
    with pytest.raises(hr.DataError, match=r"file 3 of those given to hr\.frames"):
        samples[3]


def test_frames_take_the_least_layout_that_holds_all_files():
    grey, deep = frame(0)[..., 0], frame(0)[..., 0] * np.uint16(200)
    mixed = hr.frames([png(grey), jpeg(1)])
    assert (mixed.shape, mixed.dtype, mixed.encoded[1]) == ((2, 64, 96, 3), np.uint8, jpeg(1))
    assert_same(mixed[0].copy(), np.dstack([grey] * 3))
    assert_same(hr.frames([png(deep)])[0].copy(), deep[..., None])
    assert hr.frames([png(grey), png(grey[:9])]).shape == (2, None, 96, 1)
    assert hr.frames([jpeg(0)], channels=1)[0].shape == (64, 96, 1)
    assert len(hr.Episode({"camera": hr.frames([])}).resize(SIZE)) == 0
    with pytest.raises(TypeError, match="for each step, but got bytes"):
        hr.frames(jpeg(0))
    with pytest.raises(TypeError, match=r"step 0, but got str.*read_bytes"):
        hr.frames(["a.jpg"])
    with pytest.raises(hr.DataError, match="can read none"):
        hr.frames([b"<html>"])


@pytest.mark.parametrize("value", ["pick ☕", b"a\0", 7, 0.5, True, np.float32(2), np.str_("a")])
def test_a_scalar_is_the_column_that_a_list_of_it_would_be(value, tmp_path):
    episode = hr.Episode({"t": range(4)})
    constant, listed = (episode.replace({"x": each}) for each in (value, [value] * 4))

    def uses(episode, folder):
        stitched = hr.stitch([episode[1:], listed, episode[[0]]])
        episodes = hr.source([episode, episode[:0], stitched[::2].keep(["t", "x"])])
        return [
            [list(each) for each in episodes.cache(tmp_path / folder)],
            np.array(episode["x"]),
            list(hr.source(episode).batch(3)),
            load(hr.steps(episodes, {"x": [0, 1]}).batch(3), workers=1),
        ]

    assert_same(uses(constant, "constant"), uses(listed, "listed"))


def test_an_absent_camera_takes_no_memory_anywhere(sources, tmp_path):
    episode, path = sources["jpeg"]
    absent = episode.replace({path: np.broadcast_to(np.uint8(0), (9, 480, 640, 3))})
    small = absent.resize((224, 224), fit="pad")
    assert len(pickle.dumps([absent, absent[2:], absent[[1, 2]], small])) < 2000
    stitched = hr.stitch([small, episode[:1].resize((224, 224))])
    twice = hr.stitch([absent, absent])[3:]
    assert twice.resize(SIZE)[path].shape == (15, *SIZE, 3)
    cached = hr.source([absent, small, stitched, twice]).cache(tmp_path)
    assert_same(list(cached[3]), list(twice))
    assert cached[0].nbytes == cached[1].nbytes == 1
    assert (tmp_path / "data.cache").stat().st_size < 1.1 * 224 * 224 * 3
    [(values, _)] = hr.steps(cached[1:3], {path: [0]}).batch(19)
    assert values[path].any(axis=(1, 2, 3, 4)).tolist() == [False] * 18 + [True]
    assert values[path].flags.writeable


def test_a_broadcast_picture_is_copied_once_and_scaled():
    picture = frame(3)
    episode = hr.Episode({"goal_image": np.broadcast_to(picture, (500, *picture.shape))})
    expected, picture[...] = hr.resize(picture, SIZE, fit="pad"), 0
    small = episode.resize(SIZE, fit="pad")
    assert small.nbytes == expected.nbytes
    assert_same(small[499]["goal_image"].copy(), expected)
