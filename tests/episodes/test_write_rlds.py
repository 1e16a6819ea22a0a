"""`write_rlds`, read back by Headrace. tests/frameworks has TFDS itself read the same."""

import json
import shutil

import lerobot_files
import numpy as np
import pytest
from lerobot_files import CAMERA, FPS, PICTURE
from support import assert_same
from tfds_files import SAMPLES, needs_samples
from written_cases import CAMERA as JPEGS
from written_cases import bytes_in, everything_in, of_every_kind, plain, with_odd_columns

import headrace as hr
from headrace.formats.records import shard_writer


def written(episodes, folder, **options):
    hr.write_rlds(episodes, folder, **{"workers": 0} | options)
    return list(hr.rlds(folder, options.get("split", "train")))


def shard_lengths(folder):
    [split] = json.loads((folder / "dataset_info.json").read_text())["splits"]
    return list(map(int, split["shardLengths"]))


def test_every_kind_of_column_comes_back(tmp_path):
    episodes = [with_odd_columns(of_every_kind(n, length)) for n, length in enumerate([5, 2, 8])]
    for got, given in zip(written(episodes, tmp_path, workers=2), episodes, strict=True):
        assert set(got.paths) == {*given.paths, "is_first", "is_last"}
        for path in given.paths:
            assert_same(got[path][:], given[path][:], path)
        assert list(got[JPEGS].encoded) == list(given[JPEGS].encoded)
        assert (got.meta["about"], got.meta["fps"]) == (given.meta["about"], FPS)
        assert got.meta["lengths"].tolist() == given.meta["lengths"]


def test_lerobot_goes_to_rlds_and_back(tmp_path):
    old = hr.lerobot(lerobot_files.write_dataset(tmp_path / "old", "v3.0", [9, 7]))
    clips = [old[0][2:], hr.stitch([old[1][4:], old[0][:2]])]
    there = written(clips, tmp_path / "there")
    back = hr.lerobot(hr.write_lerobot(there, tmp_path / "back", video=False, workers=0))
    for clip, got, again in zip(clips, there, back, strict=True):
        steps = np.arange(len(clip))
        assert_same([got["is_first"], got["is_last"]], [steps == 0, steps == steps[-1]])
        assert_same([got["frame_index"], got["timestamp"]], [steps, (steps / FPS).astype("f4")])
        assert "index" not in got and got.meta == {"fps": FPS, "robot_type": "made up"}
        for path in CAMERA, PICTURE, "observation.state", "action", "next.done", "task":
            assert_same([got[path.replace(".", "/")][:], again[path][:]], [clip[path][:]] * 2)
    assert [each["segment"].tolist() for each in there] == [[0] * 7, [0, 0, 0, 1, 1]]


def test_a_dotted_name_stays_where_a_group_would_clash(tmp_path):
    [got] = written([plain(0, 1, **{"x.speed": [1], "y.speed": [2]})], tmp_path)
    assert {"x", "x.speed", "y/speed"} < set(got.paths)


def test_jpeg_is_only_for_cameras_that_have_no_files(tmp_path):
    episode = of_every_kind(0, 2)
    episode = episode.replace({"wrist": episode[JPEGS][:]})
    [got] = written([episode], tmp_path, jpeg_quality=95)
    assert got["wrist"].encoded[0].startswith(b"\xff\xd8")
    assert np.abs(got["wrist"][:] - episode["wrist"].astype(int)).mean() < 3
    for path in "observation/mask", "observation/depth", JPEGS:
        assert_same(got[path][:], episode[path][:])


@pytest.mark.parametrize("is_counted", [True, False])
@pytest.mark.parametrize(("shards", "lengths"), [(3, [2, 2, 3]), (9, [1] * 7), (None, [3, 3, 1])])
def test_shards(tmp_path, monkeypatch, is_counted, shards, lengths):
    monkeypatch.setattr(shard_writer, "SHARD_BYTES", 600)
    episodes = hr.range(7).map(plain)
    back = written(episodes if is_counted else episodes.filter(len), tmp_path, shards=shards)
    assert [each["x"][0] for each in back] == [100 * n for n in range(7)]
    assert shard_lengths(tmp_path) == lengths and len(everything_in(tmp_path)) == 2 + len(lengths)


def test_a_split_joins_a_folder_only_if_it_fits(tmp_path):
    folder = tmp_path / "My Robot/2.1.0"
    written([plain(0)], folder)
    before = bytes_in(folder)
    with pytest.raises(FileExistsError, match="already has the split 'train'"):
        written([plain(1)], folder)
    for unlike in plain(1, y=[1] * 5), hr.stitch([plain(1)]):
        with pytest.raises(hr.DataError, match=r"Episode 0 .*which the dataset in .* lacks"):
            written([unlike], folder, split="val")
    assert bytes_in(folder) == before
    assert written([plain(1)], folder, split="val")[0]["x"][0] == 100
    assert hr.rlds(folder.parent)[0]["x"][0] == 0
    assert "my_robot-val.tfrecord-00000-of-00001" in everything_in(folder)


def test_a_split_that_came_meanwhile_is_kept(tmp_path):
    def while_another_is_written():
        yield plain(0)
        written([plain(1)], tmp_path / "out", split="val")

    assert written(while_another_is_written(), tmp_path / "out")[0]["x"][0] == 0
    assert hr.rlds(tmp_path / "out", "val")[0]["x"][0] == 100


@needs_samples
def test_a_split_joins_a_folder_that_tfds_wrote(tmp_path):
    folder = shutil.copytree(SAMPLES / "tfds/octo/bridge_dataset/1.0.0", tmp_path / "bridge")
    for path in folder, *folder.iterdir():
        path.chmod(0o755)
    clip = hr.rlds(folder)[3][2:7]
    [got] = written([clip], folder, split="short")
    assert_same([got.meta, got["action"]], [clip.meta, clip["action"]])
    assert len(hr.rlds(folder, "train+val+short")) == 51


BAD = {
    "no steps": ([plain(0), plain(1)[:0]], r"Episode 1 .*no steps"),
    "none": (iter([]), "at least one episode"),
    "one more column": ([plain(0), plain(1, y=[1] * 5)], r"Episode 1 .*has the column 'y'"),
    "another shape": (
        [plain(n, y=np.ones((5, n), "f4")) for n in (2, 3)],
        r"Episode 1 .*'y' is float32 of shape \(3,\), but in episode 0 .*\(2,\)",
    ),
    "unlike meta": (
        [plain(0), plain(1).replace({}, meta={"won": True})],
        r"Episode 1 .*has the meta field 'won'.*replace",
    ),
    "objects": ([plain(0, 1, y=np.array([{}], object))], r"Episode 0 .*'y', but it holds dict"),
}


@pytest.mark.parametrize("case", BAD)
def test_what_cannot_be_written_is_named_and_leaves_nothing(tmp_path, case):
    episodes, message = BAD[case]
    with pytest.raises(hr.DataError, match=message):
        hr.write_rlds(episodes, tmp_path / "out")
    assert everything_in(tmp_path) == []


@pytest.mark.parametrize(
    "options", [{"split": "a/b"}, {"split": "all"}, {"shards": 0}, {"jpeg_quality": 101}]
)
def test_a_slip_in_the_options(tmp_path, options):
    with pytest.raises(ValueError, match=f"Expected .*{next(iter(options))}"):
        hr.write_rlds([plain(0)], tmp_path, **options)
