"""What LeRobot's own writers really produce is read right, or refused."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from lerobot_files import (
    CAMERA,
    FPS,
    HEIGHT,
    WIDTH,
    edit_info,
    edit_table,
    number_in,
    write_dataset,
    write_depth,
    write_video,
)
from PIL import Image
from support import load

import headrace as hr

DATA = "data/chunk-000/episode_000000.parquet"
VIDEO = f"videos/chunk-000/{CAMERA}/episode_000000.mp4"
SHARED_VIDEO = f"videos/{CAMERA}/chunk-000/file-000.mp4"
EPISODES = "meta/episodes/chunk-000/file-000.parquet"
FROM, TO = (f"videos/{CAMERA}/{end}_timestamp" for end in ("from", "to"))


@pytest.fixture
def one(tmp_path):
    return write_dataset(tmp_path / "set", "v2.1", [20])


def numbers(episode):
    return list(map(number_in, episode[CAMERA]))


@pytest.mark.parametrize(
    "timestamps",
    [
        np.arange(20) / 8.7,
        np.arange(20) / 13 + 0.04,
        1.7e9 + np.arange(20),
        np.zeros(20),
        np.full(20, np.nan),
    ],
    ids=["slow", "fast and late", "Unix times", "zeros", "absent"],
)
def test_a_frame_for_each_row_goes_by_order(one, timestamps):
    edit_table(one / DATA, {"timestamp": np.float32(timestamps)})
    assert numbers(hr.lerobot(one)[0]) == list(range(20))


def test_wall_clock_times_in_a_shared_file_whose_ends_are_a_frame_short(tmp_path, executor):
    root = write_dataset(tmp_path / "set", "v3.0", [5, 0, 6])
    edit_table(root / "data/chunk-000/file-000.parquet", {"timestamp": np.r_[0:5, 0:6] / 7})
    edit_table(root / EPISODES, {TO: [0.4, 0.5, 1.0]})
    for episodes in (hr.lerobot(root), hr.lerobot(root).cache(tmp_path / "cache")):
        samples = load(hr.steps(episodes, {CAMERA: 0, "index": 0}).shuffle(), **executor)
        assert sorted(v["index"] for v, _ in samples if number_in(v[CAMERA]) == v["index"]) == [
            *range(11)
        ]


@pytest.mark.parametrize(("count", "fps", "stride"), [(22, FPS, 1), (60, 3 * FPS, 3)])
def test_more_frames_than_rows_go_by_time(one, count, fps, stride):
    write_video(one / VIDEO, range(count), fps=fps)
    assert numbers(hr.lerobot(one)[0]) == list(range(0, 20 * stride, stride))
    assert numbers(hr.lerobot(one, frames="index")[0]) == list(range(20))


def test_dropped_frames_refuse_that_camera_for_the_whole_episode(one):
    write_video(one / VIDEO, [k for k in range(20) if k not in (4, 5)])
    episode = hr.lerobot(one)[0]
    with pytest.raises(hr.DataError, match="18 frames for this episode's 20 rows") as caught:
        episode[CAMERA][0]
    assert "tolerance" not in str(caught.value)
    assert "frames=" not in str(caught.value)
    assert len(episode["action"]) == 20
    for way in ("index", "time"):
        forced = hr.lerobot(one, frames=way)[0]
        assert numbers(forced[:5]) == [0, 1, 2, 3, 6]
        with pytest.raises(hr.DataError, match=r"step 18.*18 frames for 20 rows"):
            forced[CAMERA][17:]


def test_dropped_frames_spare_the_other_episodes_of_a_file(tmp_path):
    root = write_dataset(tmp_path, "v3.0", [4, 4, 4])
    write_video(root / SHARED_VIDEO, [k for k in range(12) if k != 5])
    edit_table(root / EPISODES, {FROM: [0, 0.4, 0.7], TO: [0.4, 0.7, 1.1]})
    first, second, third = hr.lerobot(root)
    assert numbers(first) + numbers(third) == [0, 1, 2, 3, 8, 9, 10, 11]
    with pytest.raises(hr.DataError, match=r"episode 1.*3 frames"):
        numbers(second)


def test_a_shared_file_that_is_shorter_than_its_metadata_puts_all_in_doubt(tmp_path):
    root = write_dataset(tmp_path, "v3.0", [4, 4, 4])
    write_video(root / SHARED_VIDEO, [k for k in range(12) if k != 1])
    for episode in hr.lerobot(root):
        with pytest.raises(hr.DataError, match=r"has 11 frames, but the metadata gives its .* 12"):
            numbers(episode)


def test_rows_that_are_stored_out_of_order_keep_their_frames(one):
    order = np.roll(np.arange(20), 7)
    pq.write_table(pq.read_table(one / DATA).take(order), one / DATA)
    assert numbers(hr.lerobot(one)[0]) == order.tolist()


def test_starts_that_drift_do_not_shift_the_last_episode(tmp_path):
    root = write_dataset(tmp_path, "v3.0", [4, 4, 4])
    edit_table(root / EPISODES, {FROM: [0, 0.3, 0.6], TO: [0.3, 0.6, 0.9]})
    with pytest.raises(hr.DataError, match="6 frames for this episode's 4 rows"):
        numbers(hr.lerobot(root)[2])


def test_times_may_be_forced_and_loose(one):
    edit_table(one / DATA, {"timestamp": np.float32(np.arange(20) // 2 * 0.2 + 0.04)})
    with pytest.raises(hr.DataError, match=r"step 0.*none within 0.025 s"):
        numbers(hr.lerobot(one, frames="time")[0])
    assert numbers(hr.lerobot(one, frames="time", tolerance=0.05)[0][:4]) == [0, 0, 2, 2]
    with pytest.raises(ValueError, match='"index" or "time"'):
        hr.lerobot(one, frames="order")


def stored_as(root, stored_in, said_in):
    """Moves each episode's rows to the file `stored_in`, and names `said_in` in the metadata."""
    folder = root / "data/chunk-000"
    paths = sorted(folder.iterdir())
    rows = pa.concat_tables(map(pq.read_table, paths))
    for path in paths:
        path.unlink()
    files = np.array(stored_in)[rows["episode_index"].to_numpy()]
    for file in set(stored_in):
        pq.write_table(rows.filter(files == file), folder / f"file-{file:03}.parquet")
    edit_table(root / EPISODES, {"data/file_index": said_in})


@pytest.mark.parametrize("lengths", [[3, 4, 5, 2], [3, 3, 3, 3]])
@pytest.mark.parametrize(
    ("stored_in", "said_in"),
    [
        ([0, 0, 1, 2], [0, 0, 0, 1]),
        ([0, 1, 2, 3], [0, 0, 1, 2]),
        ([1, 2, 3, 4], [0, 1, 2, 3]),
        ([0, 0, 0, 0], [0, 0, 1, 1]),
    ],
    ids=["converted", "a file each", "no first file", "merged"],
)
def test_rows_are_found_where_the_metadata_names_another_file(
    tmp_path, lengths, stored_in, said_in
):
    root = write_dataset(tmp_path, "v3.0", lengths)
    stored_as(root, stored_in, said_in)
    episodes = list(hr.lerobot(root))
    assert np.concatenate([e["index"] for e in episodes]).tolist() == list(range(sum(lengths)))
    assert all(numbers(e) == e["observation.state"][:, 0].tolist() for e in episodes)


def test_a_file_of_another_episode_is_refused(tmp_path):
    root = write_dataset(tmp_path, "v3.0", [3, 3])
    stored_as(root, [1, 0], [0, 1])
    with pytest.raises(hr.DataError, match=r"episode 0.*belongs to episode 1"):
        hr.lerobot(root)[0]["action"]


CODES = np.arange(HEIGHT * WIDTH, dtype=np.uint16).reshape(HEIGHT, WIDTH)
QUANTISER = {"video.depth_min": 0.1, "video.depth_max": 4.0, "video.shift": 3.5}


def with_depth(root, pixel_format, codes, channels, **feature):
    write_depth(root / VIDEO, [np.roll(codes, k) for k in range(3)], pixel_format)
    shape = [HEIGHT, WIDTH, channels]
    edit_info(root, features={CAMERA: {"dtype": "video", "shape": shape, **feature}})


@pytest.mark.parametrize(
    ("pixel_format", "bits", "channels", "feature"),
    [
        ("yuv420p10le", 10, 3, {"info": {"video.is_depth_map": True}}),
        ("yuv420p12le", 12, 3, {"video_info": {"video.is_depth_map": True}, "info": {"a": 1}}),
        ("gray12le", 12, 1, {}),
    ],
)
def test_deep_video_keeps_its_codes(tmp_path, pixel_format, bits, channels, feature):
    root, codes = write_dataset(tmp_path, "v2.1", [3]), CODES % 2**bits
    with_depth(root, pixel_format, codes, channels, **feature)
    frames = hr.lerobot(root)[0][CAMERA]
    assert (frames.dtype, frames.shape) == (np.uint16, (3, HEIGHT, WIDTH, 1))
    assert np.array_equal(frames[2][..., 0], np.roll(codes, 2))


@pytest.mark.parametrize(("unit", "is_logarithmic"), [("m", True), ("mm", False), (None, True)])
def test_quantised_depth_comes_in_its_unit(tmp_path, unit, is_logarithmic):
    root = write_dataset(tmp_path / "set", "v2.1", [3])
    metres = np.linspace(0.1, 4, CODES.size).reshape(CODES.shape)
    scaled = np.log(metres + 3.5) if is_logarithmic else metres
    codes = np.rint((scaled - scaled.min()) / np.ptp(scaled) * 4095).astype(np.uint16)
    info = QUANTISER | {"is_depth_map": True, "video.use_log": is_logarithmic, "depth_unit": unit}
    with_depth(root, "gray12le", codes, 1, info=info)
    for episodes in (hr.lerobot(root), hr.lerobot(root).cache(tmp_path / "cache")):
        depth = episodes[0][CAMERA][0][..., 0]
        assert (depth.dtype, episodes[0].meta["units"]) == (np.float32, {CAMERA: unit or "mm"})
        assert abs(depth / (1 if unit == "m" else 1000) - metres).max() < 0.0007
        assert len(np.unique(depth)) == len(np.unique(codes))


def test_depth_that_contradicts_its_metadata(tmp_path):
    root = write_dataset(tmp_path, "v2.1", [3])
    with_depth(root, "yuv420p10le", CODES % 1024, 1, info=QUANTISER)
    with pytest.raises(hr.DataError, match="yuv420p10le frames, but depth of 12 bits"):
        hr.lerobot(root)[0][0]
    with_depth(root, "gray12le", CODES % 1024, 1, info=QUANTISER | {"video.depth_max": 0})
    with pytest.raises(hr.DataError, match="depth_min below its depth_max"):
        hr.lerobot(root)


def test_depth_that_was_stored_as_a_picture_stays_one(one):
    feature = {"dtype": "video", "shape": [HEIGHT, WIDTH, 3], "info": {"is_depth_map": True}}
    edit_info(one, features={CAMERA: feature})
    assert numbers(hr.lerobot(one)[0][:2]) == [0, 1]


@pytest.mark.parametrize(("dtype", "unit"), [("uint16", "mm"), ("float32", "m")])
def test_depth_in_tiff_images(tmp_path, dtype, unit):
    root, depth = write_dataset(tmp_path / "set", "v2.1", [2]), (CODES * 7.5).astype(dtype)
    Image.fromarray(depth).save(file := io.BytesIO(), "TIFF")
    edit_table(root / DATA, {"far": [{"bytes": file.getvalue(), "path": "0.tiff"}] * 2})
    info = {"is_depth_map": True, "depth_unit": unit}
    edit_info(root, features={"far": {"dtype": "image", "shape": [1, *depth.shape], "info": info}})
    for episodes in (hr.lerobot(root), hr.lerobot(root).cache(tmp_path / "cache")):
        assert (episodes[0]["far"].dtype, episodes[0].meta["units"]) == (dtype, {"far": unit})
        assert np.array_equal(episodes[0]["far"][1][..., 0], depth)


@pytest.fixture
def with_gaps(tmp_path):
    """It has the episodes 0, 2, 3 and 5."""
    root = write_dataset(tmp_path, "v2.1", [1, 1, 2, 3, 1, 4])
    lines = (root / "meta/episodes.jsonl").read_text().splitlines()
    kept = [line for line in lines if json.loads(line)["episode_index"] not in (1, 4)]
    (root / "meta/episodes.jsonl").write_text("\n".join(kept))
    edit_info(root, total_episodes=4)
    return root


def indices(episodes):
    return [episode.meta["episode_index"] for episode in episodes]


def test_episodes_are_chosen_by_their_numbers(with_gaps):
    assert indices(hr.lerobot(with_gaps, episodes=np.array([3, 0]))) == [3, 0]
    with pytest.raises(hr.DataError, match=r"no episode 1\. It has 4, from 0 to 5"):
        hr.lerobot(with_gaps, episodes=[0, 1])
    with pytest.raises(TypeError, match="list of episode numbers"):
        hr.lerobot(with_gaps, episodes=3)
    with hr.lerobot(with_gaps, episodes=[0, 2]).prefetch(workers=0) as loader:
        state = loader.state_dict()
    with pytest.raises(hr.StateError):
        hr.lerobot(with_gaps, episodes=[0, 3]).prefetch(workers=0).load_state_dict(state)


def test_chosen_episodes_keep_their_places_in_shared_files(tmp_path):
    [episode] = hr.lerobot(write_dataset(tmp_path, "v3.0", [2, 3, 4]), episodes=[1])
    assert numbers(episode) == episode["index"].tolist() == [2, 3, 4]


@pytest.mark.parametrize("splits", [("0:4", "4:6"), ("0:3", "3:4")], ids=["numbers", "counts"])
def test_splits(with_gaps, splits):
    edit_info(with_gaps, splits=dict(zip(("train", "val"), splits, strict=True)))
    assert indices(hr.lerobot(with_gaps, split="train")) == [0, 2, 3]
    assert [each.meta["splits"] for each in hr.lerobot(with_gaps, split="val")] == [["val"]]
    with pytest.raises(hr.DataError, match=r"no split 'test'.*'val'"):
        hr.lerobot(with_gaps, split="test")
    with pytest.raises(hr.DataError, match=r"The split 'val'.*no episode 0"):
        hr.lerobot(with_gaps, split="val", episodes=[0])


@pytest.mark.parametrize("names", [["a", "b"], [["a", "b"]], {"motors": ["a", "b"]}])
def test_joint_names(one, names):
    edit_info(one, features={"action": {"dtype": "float32", "shape": [2], "names": names}})
    assert hr.lerobot(one)[0].meta["names"] == {"action": ["a", "b"]}


def test_stored_statistics(one):
    assert "stats" not in hr.lerobot(one)[0].meta
    parts = np.split(np.random.default_rng(0).normal(size=(30, 2)), [5])

    def of(values):
        found = {key: getattr(values, key)(0).tolist() for key in ("min", "max", "mean", "std")}
        return {"action": found | {"count": [len(values)]}}

    lines = [json.dumps({"episode_index": n, "stats": of(part)}) for n, part in enumerate(parts)]
    (one / "meta/episodes_stats.jsonl").write_text("\n".join(lines))
    stats = hr.lerobot(one)[0].meta["stats"]["action"]
    for key, expected in of(np.concatenate(parts))["action"].items():
        assert stats[key] == pytest.approx(expected)
    (one / "meta/stats.json").write_text(json.dumps(of(parts[0])))
    episodes = hr.lerobot(one)
    episodes[0].meta["stats"].clear()
    assert episodes[0].meta["stats"] == of(parts[0])
