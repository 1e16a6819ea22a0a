"""What is wrong with a LeRobot dataset is said, with its place."""

import numpy as np
import pytest
from lerobot_files import CAMERA, PICTURE, edit_info, edit_table, frame, png, write_dataset

import headrace as hr

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
SECOND = "data/chunk-000/episode_000001.parquet"
EPISODES = "meta/episodes/chunk-000/file-000.parquet"
HUGE = {"video.height": 10**6, "video.width": 10**6}
GOOD = {"bytes": png(frame(0)[:8]), "path": None}


@pytest.fixture
def v2(tmp_path):
    return write_dataset(tmp_path / "set", "v2.1", [2, 3])


@pytest.fixture
def v3(tmp_path):
    return write_dataset(tmp_path / "set", "v3.0", [2, 3])


def assert_fails(root, pattern):
    with pytest.raises(hr.DataError, match=pattern) as caught:
        [list(episode) for episode in hr.lerobot(root)]
    assert str(root) in str(caught.value)


def test_the_wrong_folder(v2):
    for near in v2.parent, v2 / "meta", v2 / "meta/info.json":
        with pytest.raises(FileNotFoundError, match=f"Did you mean {v2}"):
            hr.lerobot(near)
    with pytest.raises(FileNotFoundError, match="Download the dataset"):
        hr.lerobot("lerobot/pusht")
    with pytest.raises(TypeError, match="path of a folder, but got list"):
        hr.lerobot([v2])
    with pytest.raises(ValueError, match="tolerance"):
        hr.lerobot(v2, tolerance=-1)


def test_an_unknown_path_suggests_the_nearest(v2):
    with pytest.raises(hr.DataError, match=r"Did you mean 'observation\.state'"):
        hr.steps(hr.lerobot(v2), {"observation/state": 0})[0]


@pytest.mark.parametrize(
    ("changes", "says"),
    [
        ({"codebase_version": "v1.6"}, "one of v2.0, v2.1, v3.0, but got 'v1.6'"),
        ({"fps": 0}, "number above 0 as fps"),
        ({"total_episodes": 3}, "counts 3 episodes, but 2 are listed"),
        ({"data_path": "../{episode_index}.parquet"}, "outside its folder"),
        ({"video_path": "/videos/{episode_index}.mp4"}, "outside its folder"),
        ({"features": {"../../../x": {"dtype": "video", "shape": [8, 8, 3]}}}, "outside its"),
        ({"data_path": "{episode_index.__class__}"}, "fields that it may use"),
        ({"data_path": "{episode_index:0999999999d}"}, "fields that it may use"),
        ({"data_path": "x" * 300}, "too long"),
        ({"video_path": None}, "Expected video_path"),
        ({"features": {"action": {"dtype": "float32"}}}, "'action'.*a dtype and a shape"),
        ({"features": {"action": {"dtype": "float32", "shape": [5]}}}, r"\(5,\), but got \(2,\)"),
        ({"features": {"action": {"dtype": "int8", "shape": [2]}}}, "step 0.*cannot hold"),
        ({"features": {"action": {"dtype": "int8", "shape": [10**6] * 2}}}, "the limit is"),
        ({"features": {"force": {"dtype": "int8", "shape": [1]}}}, "'force'.*no such column"),
        ({"features": {CAMERA: {"dtype": "video", "shape": [8, 8, 3]}}}, r"\(64, 96\), but \(8, 8"),
        ({"features": {CAMERA: {"dtype": "video", "shape": [10**6] * 2}}}, "the limit is"),
        ({"features": {CAMERA: {"dtype": "video", "shape": [8, 8], "info": HUGE}}}, "the limit is"),
    ],
)
def test_wrong_info(v2, changes, says):
    edit_info(v2, **changes)
    assert_fails(v2, says)


@pytest.mark.parametrize(
    ("name", "content", "says"),
    [
        ("meta/info.json", LFS, "not JSON.*Git LFS pointer"),
        ("meta/info.json", b"[" * 100_000, "not JSON"),
        ("meta/info.json", "{}".encode("utf-16"), "UTF-16"),
        ("meta/episodes.jsonl", None, "episodes.jsonl is missing"),
        ("meta/episodes.jsonl", b'{"episode_index": 0, "length": 2}\n{"epi', "Line 2 of"),
        ("meta/episodes.jsonl", b'{"episode_index": 0, "length": 2}\n' * 2, "episode 0 twice"),
        ("meta/episodes.jsonl", b'{"episode_index": 0, "length": -2}', "as length, but has -2"),
        (
            "meta/episodes.jsonl",
            b'{"episode_index": 0, "length": 2}\n{"episode_index": 1, "length": 2}',
            "episode 1.*2 rows, but it has 3",
        ),
        ("meta/tasks.jsonl", b'{"task_index": 0, "task": "a"}', "step 1.*no task_index 1"),
        (SECOND, None, "episode 1.*000001.parquet is missing"),
        (SECOND, LFS, "episode 1.*Git LFS pointer"),
        (SECOND, b"", "episode 1.*It is empty"),
        (SECOND, b"PAR1 and no more", "episode 1.*cannot be read as Parquet"),
        (f"videos/chunk-000/{CAMERA}/episode_000001.mp4", LFS, "episode 1, step 0.*Git LFS"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_damaged_file(v2, name, content, says):
    (v2 / name).unlink()
    if content is not None:
        (v2 / name).write_bytes(content)
    assert_fails(v2, says)


@pytest.mark.parametrize(
    ("field", "values", "says"),
    [
        ("action", [[0.0, 0.0], [0.0, 0.0], None], "a null"),
        ("action", [[0.0, 0.0], [0.0, 0.0], [0.0]], "lists of one length"),
        ("action", [[0.0, 0.0], [0.0, 0.0], [0.0, 1e300]], "cannot hold"),
        (PICTURE, [GOOD, GOOD, {"bytes": GOOD["bytes"][:99]}], "cannot be decoded"),
        (PICTURE, [GOOD, GOOD, {"bytes": png(frame(0))}], "Expected an image of shape"),
        (PICTURE, [GOOD, GOOD, {"path": "../outside.png"}], "outside its folder"),
        (PICTURE, [GOOD, GOOD, {"path": "meta"}], "directory"),
        (PICTURE, [GOOD, GOOD, None], "a null"),
    ],
)
def test_a_bad_value(v2, field, values, says):
    edit_table(v2 / SECOND, {field: values})
    assert_fails(v2, f"episode 1, step 2, field '{field}'.*{says}")


@pytest.mark.parametrize(
    ("changes", "says"),
    [
        ({"length": [2, 4]}, "episode 1 a length of 4, but 3 rows"),
        ({"data/file_index": None}, "as data/file_index, but has none"),
        (
            {"dataset_from_index": [3, 0], "dataset_to_index": [5, 3]},
            "episode 0, step 0.*belongs to episode 1",
        ),
        (
            {
                f"videos/{CAMERA}/from_timestamp": [0, 0.1],
                f"videos/{CAMERA}/to_timestamp": [0.1, 0.4],
            },
            "episode 0.*1 frames for this episode's 2 rows",
        ),
    ],
)
def test_an_episode_never_gets_a_neighbours_steps(v3, changes, says):
    edit_table(v3 / EPISODES, changes)
    assert_fails(v3, says)


def test_a_file_that_changes_under_an_episode(v2):
    episode = hr.lerobot(v2)[1]
    episode["action"]
    edit_table(v2 / SECOND, {"more": np.arange(3)})
    with pytest.raises(hr.DataError, match="has changed since"):
        episode["index"]


def test_a_bad_frame_fails_at_its_place(v2, executor):
    edit_table(v2 / SECOND, {PICTURE: [GOOD, None, GOOD]})
    samples = hr.steps(hr.lerobot(v2), {PICTURE: 0, "index": 0})
    with samples.prefetch(**executor) as loader:
        elements = iter(loader)
        assert [next(elements)[0]["index"] for _ in range(3)] == [0, 1, 2]
        with pytest.raises(hr.DataError, match="episode 1, step 1"):
            next(elements)
