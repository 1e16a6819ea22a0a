"""`headrace convert`."""

import json

import command
import hdf5_files
import lerobot_files
import pytest
import tfds_files
import zarr_files
from lerobot_files import CAMERA
from support import assert_same

import headrace as hr

SOURCES = {
    "lerobot": (lambda path: lerobot_files.write_dataset(path, "v2.1", [4, 6]), hr.lerobot),
    "rlds": (lambda path: tfds_files.write_robot(path, [4], [6]), hr.rlds),
    "robomimic.hdf5": (lambda path: hdf5_files.write_robomimic(path, [4, 6]), hr.hdf5_episodes),
    "aloha.hdf5": (lambda path: hdf5_files.write_aloha(path, 5), hr.hdf5_episodes),
    "minari.hdf5": (lambda path: hdf5_files.write_minari(path, [4, 6]), hr.hdf5_episodes),
    "buffer.zarr": (lambda path: zarr_files.write_buffer(path, [4, 6]), hr.zarr_episodes),
}


def convert(*arguments):
    return command.run(*arguments, "--workers", 0, command="convert")


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    return lerobot_files.write_dataset(tmp_path_factory.mktemp("old"), "v3.0", [4, 6, 5, 3])


@pytest.mark.parametrize("to", ["lerobot", "rlds"])
@pytest.mark.parametrize("source", SOURCES)
def test_every_format_converts_with_its_numbers_exact(tmp_path, source, to):
    write, read = SOURCES[source]
    write(tmp_path / source)
    episodes = read(tmp_path / source)
    lossless = ["--video", "none"] * (to == "lerobot")
    fps = episodes[0].meta.get("fps", 20)
    done = convert(tmp_path / source, tmp_path / "out", "--to", to, "--fps", fps, *lossless)
    assert (done.code, done.err) == (0, "")
    back = eval(done.out.partition("Load them with ")[2])
    for got, given in zip(back, episodes, strict=True):
        by_dots = {path.replace("/", "."): got[path][:] for path in got.paths}
        for path in set(given.paths) - {"index", "episode_index", "task_index", "is_last"}:
            assert_same(by_dots[path.replace("/", ".")].ravel(), given[path][:].ravel(), path)


def test_choosing_episodes_columns_and_a_size(recorded, tmp_path):
    choices = "--episodes", "3,0:2", "--columns", "action,observation.images", "--resize", "32x48"
    done = convert(recorded, tmp_path, "--to", "lerobot", *choices, "--json")
    assert json.loads(done.out)["episodes"] == 3
    back = hr.lerobot(tmp_path)
    assert [len(each) for each in back] == [3, 4, 6] and "observation.state" not in back[0]
    assert back[0][CAMERA].shape == (3, 32, 48, 3)
    assert list(back[0]["task"]) == list(hr.lerobot(recorded)[3]["task"])


def test_other_splits_are_mentioned_and_can_join(tmp_path):
    for split in "train", "val":
        hr.write_rlds([hr.Episode({"x": [len(split)]})], tmp_path / "old", split=split)
    arguments = tmp_path / "old", tmp_path / "new", "--to", "rlds"
    assert "For val, run it again with --split." in convert(*arguments).out
    assert convert(*arguments, "--split", "val").code == 0
    assert [each["x"][0] for each in hr.rlds(tmp_path / "new", "train+val")] == [5, 3]
    refused = convert(tmp_path / "old", tmp_path / "other", "--to", "lerobot")
    assert refused.code == 2 and "Give them with --fps" in refused.err


@pytest.mark.parametrize(
    ("options", "says"),
    [
        (["--fps", "5"], "has 10 steps a second, but --fps is 5"),
        (["--fps", "-1"], "positive number"),
        (["--episodes", "2:9"], "within 0:4, but got 2:9"),
        (["--episodes", "first"], "such as 0:10,15"),
        (["--columns", "actoin"], "Did you mean 'action'?"),
        (["--resize", "big"], "such as 240x320"),
        (["--resize", "0x5"], "at least"),
        (["--jpeg-quality", "90"], "only for --to rlds"),
    ],
)
def test_a_slip_is_one_line_and_writes_nothing(recorded, tmp_path, options, says):
    done = convert(recorded, tmp_path / "out", "--to", "lerobot", *options)
    assert (done.code, done.err.count("\n")) == (2, 1) and says in done.err
    assert not list(tmp_path.iterdir())


def test_the_source_is_not_overwritten(recorded):
    done = convert(recorded, recorded, "--to", "lerobot")
    assert done.code == 2 and "nothing is overwritten" in done.err
