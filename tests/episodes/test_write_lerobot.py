"""`write_lerobot`, read back by Headrace. tests/interop has LeRobot itself read the same."""

import json
import os

import lerobot_files
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from lerobot_files import CAMERA, FPS, H264, PICTURE, frame, number_in
from support import assert_same
from tfds_files import SAMPLES, needs_samples
from written_cases import CAMERA as JPEGS
from written_cases import LOSSLESS, NUMBERS, bytes_in, everything_in, of_every_kind, plain

import headrace as hr
from headrace.episodes.writing.lerobot import meta_files, packing, writer

AV1 = "libsvtav1", {"g": "2", "preset": "12"}
SOURCES = {
    "av1": AV1,
    "av1, long groups": ("libsvtav1", {"g": "16", "preset": "12"}),
    "h264 with B-frames": H264,
    "h264, open groups": ("libx264", {"x264-params": "keyint=8:bframes=3:b-adapt=0:open-gop=1"}),
    "mpeg4": ("mpeg4", {"g": "4"}),
}


def written(episodes, folder, **options):
    return list(hr.lerobot(hr.write_lerobot(episodes, folder, **{"workers": 0} | options)))


def info_of(folder):
    return json.loads((folder / "meta/info.json").read_text())


def with_video(folder, codec, length=40):
    root = lerobot_files.write_dataset(folder, "v2.1", [length])
    lerobot_files.write_video(next(root.glob("videos/*/*/*.mp4")), range(length), codec)
    return hr.lerobot(root)[0]


def test_every_kind_of_column_comes_back(tmp_path):
    episodes = [of_every_kind(number, length) for number, length in enumerate([5, 1, 8])]
    back = written(episodes, tmp_path / "out")
    for number, (got, given) in enumerate(zip(back, episodes, strict=True)):
        for path in (*NUMBERS, *LOSSLESS, "language_instruction"):
            assert_same(got[path.replace("/", ".")][:], given[path][:], path)
        assert list(map(number_in, got["observation.image"])) == list(map(number_in, given[JPEGS]))
        assert list(got["task"]) == list(given["language_instruction"])
        assert got.meta["about"] == given.meta["about"] and got.meta["episode_index"] == number
        assert got.meta["names"] == {"action": ["x", "y", "grip"]} and got.meta["fps"] == FPS
    kinds = {name: each["dtype"] for name, each in info_of(tmp_path / "out")["features"].items()}
    assert [name for name in kinds if kinds[name] == "video"] == ["observation.image"]


def test_the_files_do_not_depend_on_how_the_episodes_come(tmp_path):
    def make(number):
        return of_every_kind(number, 3 + number)

    ways = {
        "inline": (hr.range(3).map(make), 0),
        "processes": (hr.range(4).filter(lambda n: n < 3).map(make), 2),
        "list": (list(map(make, range(3))), 2),
        "iterator": (map(make, range(3)), 2),
    }
    files = [
        bytes_in(hr.write_lerobot(episodes, tmp_path / name, workers=workers))
        for name, (episodes, workers) in ways.items()
    ]
    assert all(each == files[0] for each in files)
    assert {path.name for path in tmp_path.iterdir()} == ways.keys()


def test_the_bookkeeping_is_made_anew_across_files(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "MOST_EPISODES_PER_FILE", 2)
    monkeypatch.setattr(packing, "FILES_PER_CHUNK", 2)
    monkeypatch.setattr(meta_files, "_EPISODES_AT_ONCE", 2)
    monkeypatch.setattr(meta_files, "LIST_BYTES", 1)
    old = hr.lerobot(lerobot_files.write_dataset(tmp_path / "old", "v3.0", [9, 7, 8]))
    clips = [old[2][3:4], old[0][1:], old[1][:4], old[0][2:6], hr.stitch([old[1][5:], old[2]])]
    flags = {"is_first": False, "is_last": False}
    back = written([clip.replace(flags) for clip in clips], tmp_path / "out")
    assert len(list((tmp_path / "out").glob("*/*/chunk-001/*"))) == 2
    assert np.concatenate([each["index"] for each in back]).tolist() == list(range(27))
    for number, (got, clip) in enumerate(zip(back, clips, strict=True)):
        steps = np.arange(len(clip))
        assert_same(got["frame_index"], steps)
        assert_same(got["timestamp"], (steps / FPS).astype(np.float32))
        assert_same([got["is_first"], got["is_last"]], [steps == 0, steps == steps[-1]])
        assert set(got["episode_index"]) == {number} and list(got["task"]) == list(clip["task"])
        assert list(map(number_in, got[CAMERA])) == clip["observation.state"][:, 0].tolist()
        assert list(got[PICTURE].encoded) == list(clip[PICTURE].encoded)
        assert_same(got["segment_step"], clip["segment_step"] if number == 4 else steps)
    assert back[4]["segment"].tolist() == [0] * 2 + [1] * 8
    tasks = pd.read_parquet(tmp_path / "out/meta/tasks.parquet")
    assert tasks["task_index"].to_dict() == {"place ☕": 0, "pick": 1}


def test_the_statistics_are_those_of_what_was_written(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "MOST_EPISODES_PER_FILE", 2)
    episodes = [of_every_kind(number, 3 + number)[1:] for number in range(4)]
    stats = written(episodes, tmp_path)[0].meta["stats"]
    listed = pq.read_table(tmp_path / "meta/episodes/chunk-000/file-000.parquet").to_pylist()[3]
    for path in "action", "observation/pose", "observation/metres", JPEGS:
        values, name = np.concatenate([each[path][:] for each in episodes]), path.replace("/", ".")
        rows = values.reshape(-1, values.shape[-1]).astype(float) / (255 if path == JPEGS else 1)
        shape = (-1, 1, 1) if values.ndim == 4 else (-1,)
        for key, fn in {"min": np.min, "max": np.max, "mean": np.mean, "std": np.std}.items():
            margin = 0.05 if path == JPEGS else 1e-9  # Its pixels are sampled.
            np.testing.assert_allclose(stats[name][key], fn(rows, 0).reshape(shape), atol=margin)
        assert stats[name]["count"] == [14]
    actions = np.concatenate([each["action"] for each in episodes])
    np.testing.assert_allclose(stats["action"]["q90"], np.quantile(actions, 0.9, 0), 1e-6)
    np.testing.assert_allclose(listed["stats/action/q10"], np.quantile(actions[-5:], 0.1, 0), 1e-6)
    assert (stats["index"]["max"], listed["stats/index/min"]) == ([13], [9])


def test_nan_and_infinity_are_kept(tmp_path):
    values = np.array([[1, np.nan, np.inf], [3, 2, 0]])
    [got] = written([plain(0, 2, y=values)], tmp_path)
    assert_same(got["y"], values)
    assert_same(np.array(got.meta["stats"]["y"]["max"]), np.array([3, np.nan, np.inf]))


@pytest.mark.parametrize("source", SOURCES)
def test_cut_video_keeps_each_frame_at_its_step(tmp_path, source):
    if source == "av1, long groups" and lerobot_files.av.__version__.startswith("15."):
        pytest.skip("its SVT-AV1 blurs one stripe of a frame's number")
    episode, rng = with_video(tmp_path / "old", SOURCES[source]), np.random.default_rng(0)
    cuts = [slice(None), slice(3, 30), slice(None, 13), slice(17, 18), slice(None, None, -1)]
    clips = [episode[cut] for cut in (*cuts, rng.random(40) < 0.8, [5, 5, 0, 0, 1, 39])]
    clips += [hr.stitch([episode[11:27], episode[:7], episode[24:]])]
    back = written(clips, tmp_path / "out", fps=FPS)
    expected = [clip["frame_index"].tolist() for clip in clips]
    [video] = (tmp_path / "out").glob("videos/*/*/*.mp4")
    in_order = list(map(number_in, lerobot_files.decoded_in_order(video)))
    assert in_order == np.concatenate(expected).tolist()
    for got, numbers in zip(back, expected, strict=True):
        steps = rng.permutation(len(got)).tolist()
        assert [number_in(got[CAMERA][step]) for step in steps] == [numbers[s] for s in steps]
    if source not in ("mpeg4", "h264, open groups"):
        assert_same(back[0][CAMERA][:], episode[CAMERA][:])
        assert_same(back[1][CAMERA][13:-3], episode[CAMERA][16:27])


def test_a_cut_costs_one_frame_of_lerobots_video(tmp_path):
    episode = with_video(tmp_path / "old", AV1)
    cached = hr.source([episode]).cache(tmp_path / "cache")[0]
    clip = hr.stitch([episode[3:10], cached[21:30]])
    [got] = written([clip], tmp_path / "out")
    is_changed = (got[CAMERA][:] != clip[CAMERA][:]).any((1, 2, 3))
    assert np.flatnonzero(is_changed).tolist() == [0, 7]


@pytest.mark.parametrize(
    ("video", "codec"),
    [(True, "av1"), ({"codec": "h264", "crf": 18}, "h264"), ({"vcodec": "libx265"}, "hevc")],
)
def test_options_have_all_cameras_encoded(tmp_path, video, codec):
    episode = with_video(tmp_path / "old", H264, 7)
    episode = episode.replace({PICTURE: None, "board": episode[CAMERA][:]})
    back = written([episode, episode[2:]], tmp_path / "out", video=video)
    for name in CAMERA, "board":
        assert info_of(tmp_path / "out")["features"][name]["info"]["video.codec"] == codec
        assert list(map(number_in, back[1][name])) == [2, 3, 4, 5, 6]


def test_strong_colours_survive_encoding(tmp_path):
    colours = np.uint8([[250, 10, 10], [10, 250, 10], [10, 10, 250], [0, 0, 0], [255, 255, 255]])
    frames = np.tile(colours[:, None, None], (1, 64, 64, 1))
    [got] = written([plain(0, camera=frames)], tmp_path)
    assert np.abs(got["camera"][:] - frames.astype(int)).max() <= 3


def test_what_may_not_be_a_camera_loses_nothing(tmp_path):
    episode = of_every_kind(0, 3).replace({"board": np.stack([frame(t) for t in range(3)])})
    assert_same(written([episode], tmp_path / "a")[0]["board"][:], episode["board"])
    [got] = written([episode], tmp_path / "b", video=False)
    assert list(got["observation.image"].encoded) == list(episode[JPEGS].encoded)
    assert info_of(tmp_path / "b")["video_path"] is None


def test_data_of_its_own_is_not_taken_for_bookkeeping(tmp_path):
    clock = 1.7e9 + np.arange(5) / 9.9
    episode = plain(0, timestamp=clock, task=np.arange(5))
    metas = [{"length": 0.3, "return": 0}, {"return": 0.5, "parts": [{"a": 1}], "task": "lift"}]
    first, second = written([episode.replace({}, meta=meta) for meta in metas], tmp_path)
    assert_same([first["original_timestamp"], first["original_task"]], [clock, np.arange(5)])
    assert (first.meta["original_length"], first.meta["parts"]) == (0.3, None)
    assert (second.meta["return"], json.loads(second.meta["parts"])) == (0.5, [{"a": 1}])
    assert (first["task"][0], second["task"][0]) == ("", "lift")


def test_nor_is_a_clock_beside_a_counter_or_one_that_replaced_lerobots(tmp_path):
    own = {"timestamp": np.float32([0, 0.13, 0.21]), "frame_index": np.array([100, 103, 106])}
    [got] = written([plain(0, 3, **own)], tmp_path / "a")
    assert_same([got[f"original_{name}"] for name in own], list(own.values()))
    kept = hr.rlds(hr.write_rlds([plain(0, 3, **own)], tmp_path / "b"))[0]
    assert_same([kept[name] for name in own], list(own.values()))
    clip = got.keep(["x", "timestamp", "frame_index"]).replace({"timestamp": own["timestamp"]})
    [again] = written([clip], tmp_path / "c")
    assert_same(again["original_timestamp"], own["timestamp"])
    assert "original_frame_index" not in again


@pytest.mark.parametrize("replaced", ["task", "language_instruction"])
def test_the_instruction_that_was_replaced_becomes_the_task(tmp_path, replaced):
    [both] = written([plain(0, language_instruction=["old"] * 5)], tmp_path / "a")
    assert set(written([both[1:].replace({replaced: "new"})], tmp_path / "b")[0]["task"]) == {"new"}


def test_a_rate_that_is_no_whole_number(tmp_path):
    episode = with_video(tmp_path / "old", AV1)[::3]
    back = written([episode, episode], tmp_path / "out")
    assert back[1].meta["fps"] == FPS / 3
    assert list(map(number_in, back[1][CAMERA])) == list(range(0, 40, 3))


@pytest.mark.skipif(not hasattr(os, "sched_getscheduler"), reason="needs Linux")
def test_encoding_leaves_the_callers_priority_alone(tmp_path, capfd):
    before = os.sched_getscheduler(0)
    written([plain(0, camera=np.zeros((5, 64, 64, 3), np.uint8))], tmp_path)
    assert (os.sched_getscheduler(0), *capfd.readouterr()) == (before, "", "")


def camera(height, width):
    return {"camera": np.zeros((5, height, width, 3), np.uint8)}


def named(*names):
    return plain(0, y=np.zeros((5, 2))).replace({}, meta={"names": {"y": names}})


BAD = {
    "no steps": ([plain(0), plain(1)[:0]], {}, r"Episode 1 .*no steps.*filter"),
    "a dict": ([{"x": [1]}], {}, r"Episode 0 .*hr.Episode, but got dict"),
    "none": ([], {}, "at least one episode"),
    "one more column": ([plain(0), plain(1, y=[1] * 5)], {}, r"1 .*has the column 'y'.*keep"),
    "one column less": ([plain(0, y=[1] * 5), plain(1)], {}, r"1 .*lacks the column 'y'"),
    "another dtype": (
        [plain(0, y=[1] * 5), plain(1, y=[0.5] * 5)],
        {},
        r"1 .*'y' is float64 of shape \(1,\), but in episode 0 it is int64",
    ),
    "another size": (
        [plain(0, **camera(64, 64)), plain(1, **camera(64, 96))],
        {},
        r"1 .*\(64, 96, 3\), but in episode 0 .*\(64, 64, 3\).*resize",
    ),
    "an odd size": (
        [plain(0, **camera(65, 64))],
        {"video": {"codec": "h264"}},
        r"0 .*'camera' cannot be video.*height 65.*resize.*video=False",
    ),
    "sizes that vary": (
        [plain(0, 2, camera=hr.frames([lerobot_files.png(frame(0)[:n]) for n in (64, 48)]))],
        {},
        r"0 .*at step 1, \(48, 96, 3\)",
    ),
    "no rate": ([hr.Episode({"x": [1]})], {}, r"0 .*no 'fps'.*fps="),
    "another rate": ([plain(0), plain(1)[::2]], {}, r"1 .*fps is 5, but that of episode 0 is 10"),
    "other joints": ([named("a", "b"), named("b", "a")], {}, r"1 .*named \['b', 'a'\]"),
    "ragged": ([plain(0, 2, y=[np.ones(1), np.ones(2)])], {}, r"0 .*'y' .*shapes vary"),
    "bytes": ([plain(0, 1, y=[b"\xff"])], {}, r"0 .*'y' holds other bytes"),
    "complex": ([plain(0, 1, y=np.ones(1, complex))], {}, r"0 .*'y' is complex128"),
    "two of a name": ([plain(0, 1, **{"a/b": [1], "a.b": [2]})], {}, r"0 .*called 'a.b'"),
    "an object in meta": ([plain(0).replace({}, meta={"env": object()})], {}, r"'env' is object"),
    "unlike meta": (
        [plain(0).replace({}, meta={"id": each}) for each in (1, "one")],
        {},
        r"1 .*its meta does not fit.*id",
    ),
}


@pytest.mark.parametrize("case", BAD)
def test_what_cannot_be_written_is_named_and_leaves_nothing(tmp_path, case):
    episodes, options, message = BAD[case]
    with pytest.raises(hr.DataError, match=message):
        hr.write_lerobot(episodes, tmp_path / "out", **options)
    assert everything_in(tmp_path) == []


def test_videos_of_two_codecs_ask_for_one(tmp_path):
    episodes = [with_video(tmp_path / codec[0], codec, 4) for codec in (AV1, H264)]
    with pytest.raises(hr.DataError, match=r"Episode 1 .*is h264 video.*av1 video.*video=True"):
        written(episodes, tmp_path / "out")
    [both] = written([hr.stitch(episodes)], tmp_path / "out")
    assert list(map(number_in, both[CAMERA])) == [0, 1, 2, 3] * 2


def test_a_video_that_is_cut_short_is_not_copied_as_if_it_were_whole(tmp_path):
    root = lerobot_files.write_dataset(tmp_path / "old", "v2.1", [40])
    [path] = root.glob("videos/*/*/*.mp4")
    lerobot_files.write_video(path, range(40), AV1, muxing={"movflags": "faststart"})
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(hr.DataError, match=rf"Episode 0 cannot be written: .*{path.name}"):
        written(hr.lerobot(root), tmp_path / "out")


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"fps": 0}, ValueError, "positive number of steps a second"),
        ({"video": "h264"}, TypeError, "dict of options"),
        ({"video": {"codec": "gif"}}, ValueError, "av1, h264, hevc"),
        ({"video": {"cfr": 20}}, ValueError, "no option 'cfr'"),
        ({"video": {"crf": "high"}}, ValueError, "do not work"),
        ({"video": {"pix_fmt": "nonsense"}}, ValueError, "do not work"),
        ({"video": {"crf": 0}}, ValueError, "from 1 to 63"),
        ({"workers": -1}, ValueError, "0 or more"),
    ],
)
def test_a_slip_in_the_options_shows_before_any_work(tmp_path, options, kind, message):
    with pytest.raises(kind, match=message):
        hr.write_lerobot(hr.range(1).map(lambda _: 1 / 0), tmp_path / "a/b", **options)
    assert everything_in(tmp_path) == []


@needs_samples
def test_the_real_bridge_sample_goes_to_lerobot_and_back(tmp_path):
    bridge = hr.rlds(SAMPLES / "tfds/octo/bridge_dataset")
    there = hr.lerobot(hr.write_lerobot(bridge, tmp_path / "there", fps=5, video=False, workers=0))
    back = hr.rlds(hr.write_rlds(there, tmp_path / "back", workers=0))
    for got, given in zip(back, bridge, strict=True):
        for path in set(given.paths) - {"is_first", "is_last"}:
            assert_same(got[path][:], given[path][:], path)
        assert got.meta["episode_metadata"] == given.meta["episode_metadata"]
