"""LeRobot datasets of each version, and the ways in which real ones differ."""

import json
import pickle

import numpy as np
import pyarrow as pa
import pytest
from lerobot_files import (
    CAMERA,
    HEIGHT,
    PICTURE,
    TASKS,
    WIDTH,
    decoded_in_order,
    edit_info,
    edit_table,
    frame,
    number_in,
    png,
    state,
    write_dataset,
)
from support import assert_same, load, run_script

import headrace as hr
from headrace.episodes.lerobot import columns

LENGTHS = [17, 1, 0, 26, 9, 5]
FIRSTS = np.cumsum([0, *LENGTHS])
OFFSETS = {CAMERA: [-1, 0], PICTURE: [0, 0], "action": range(4), "task": 0}


@pytest.fixture(scope="module", params=["v2.0", "v2.1", "v3.0"])
def root(request, tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("lerobot"), request.param, LENGTHS)


@pytest.fixture
def small(tmp_path):
    """A dataset of one episode, and its data file."""
    write_dataset(tmp_path, "v2.1", [4])
    return tmp_path, tmp_path / "data/chunk-000/episode_000000.parquet"


def test_each_episode_has_its_own_steps(root):
    episodes = hr.lerobot(root)
    assert isinstance(episodes, hr.Indexed)
    assert list(map(len, episodes)) == LENGTHS
    for number, episode in enumerate(episodes):
        indices, length = range(*FIRSTS[number : number + 2]), LENGTHS[number]
        meta = {"episode_index": number, "tasks": TASKS[:length], "fps": 10}
        assert episode.meta == meta | {"robot_type": "made up"}
        assert_same(episode["observation.state"], state(indices))
        assert_same(episode["action"], -state(indices)[:, :2])
        assert_same(episode["next.done"], np.arange(length) == length - 1)
        assert not episode["action"].flags.writeable
        assert episode["task"].tolist() == [TASKS[t % 2] for t in range(length)]
        assert episode[CAMERA].shape == (length, HEIGHT, WIDTH, 3)
        assert [number_in(step[CAMERA]) for step in episode] == list(indices)
        assert_same(list(episode[PICTURE]), [frame(index)[:8] for index in indices])
        assert list(episode[PICTURE].encoded) == [png(frame(index)[:8]) for index in indices]


def test_shuffled_frames_equal_those_decoded_in_order(root):
    expected = np.concatenate([decoded_in_order(path) for path in sorted(root.rglob("*.mp4"))])
    steps = list(hr.steps(hr.lerobot(root)).shuffle())
    assert sorted(step["index"] for step in steps) == list(range(len(expected)))
    assert all(np.array_equal(step[CAMERA], expected[step["index"]]) for step in steps)


def test_samples_are_those_of_episodes_in_memory(root, executor):
    def in_memory(episode):
        return hr.Episode({path: np.asarray(episode[path]) for path in episode.paths})

    def samples(episodes):
        windows = hr.steps(episodes, OFFSETS).shuffle().batch(8)
        stitched = hr.anchors(episodes.map(lambda each: hr.stitch([each[::-2], each[:2]])))
        ends = stitched.shuffle().map(lambda pair: pair[0].at([pair[1], 99], [CAMERA, "index"]))
        return hr.concat([windows, ends, hr.steps(episodes.cache()).shuffle().take(9)])

    expected = load(samples(hr.source(list(map(in_memory, hr.lerobot(root))))), workers=0)
    assert_same(load(samples(hr.lerobot(root)), **executor), expected)


def test_stitching_across_files(root, executor):
    episodes = hr.lerobot(root)
    spliced = hr.stitch([episodes[5][:2], episodes[2], episodes[0][15:], episodes[3][:1]])
    samples = load(hr.steps([spliced], {CAMERA: [0, 1]}), **executor)
    got = [list(map(number_in, values[CAMERA])) for values, _ in samples]
    assert got == [[53, 54], [54, 15], [15, 16], [16, 18], [18, 18]]


def test_episodes_travel_as_references(root):
    episodes = hr.lerobot(root)
    assert_same(load(episodes, workers=2), list(episodes))
    long, short = episodes[3], episodes[5]
    list(long)
    assert len(pickle.dumps(long)) < len(pickle.dumps(short)) + 100 < 3000


def test_only_frames_need_the_videos(tmp_path):
    write_dataset(tmp_path, "v3.0", LENGTHS)
    for path in tmp_path.rglob("*.mp4"):
        path.unlink()
    episodes = hr.lerobot(tmp_path)
    stats = hr.statistics(episodes, ["observation.state"], workers=2)["observation.state"]
    assert np.allclose(stats.mean, state(range(sum(LENGTHS))).mean(0))
    assert len(list(hr.steps(episodes.cache(), {"action": range(3), PICTURE: 0}))) == sum(LENGTHS)
    with pytest.raises(hr.DataError, match=rf"episode 3, step 2, field '{CAMERA}'.*mp4 is missing"):
        episodes[3][2]


def test_json_with_a_bom_crlf_and_blank_lines(small):
    root, _ = small
    expected = list(hr.lerobot(root)[0])
    for path in (root / "meta").iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert_same(list(hr.lerobot(root)[0]), expected)


def test_a_folder_of_links_as_in_the_hub_cache(small, tmp_path_factory):
    root, snapshot = small[0], tmp_path_factory.mktemp("snapshot")
    for path in root.rglob("*.*"):
        if path.is_file():
            (link := snapshot / path.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path)
    assert_same(hr.lerobot(snapshot)[0], hr.lerobot(root)[0])


def test_a_set_with_doubles_and_no_bookkeeping(small):
    root, data = small
    doubles = pa.array(state(range(4)).astype(float).tolist())
    absent = dict.fromkeys(["index", "task_index", "timestamp"])
    edit_table(data, {"observation.state": doubles, "extra": [5, 6, 7, 8], **absent})
    edit_info(root, data_path="data/chunk-{chunk_index:03d}/episode_{episode_index:06d}.parquet")
    record = {"episode_index": 0, "tasks": ["wave"], "length": 4.0, "success": True}
    (root / "meta/episodes.jsonl").write_text(json.dumps(record))
    episode = hr.lerobot(root)[0]
    assert_same(episode["observation.state"], state(range(4)))
    assert "index" not in episode
    assert episode.meta["success"] is True
    assert [(s["extra"], s["task"], number_in(s[CAMERA])) for s in episode[2:]] == [
        (7, "wave", 2),
        (8, "wave", 3),
    ]


def test_frames_declared_with_channels_first(small):
    feature = {"dtype": "video", "shape": [3, HEIGHT, WIDTH], "names": ["height", "width", "rgb"]}
    edit_info(small[0], features={CAMERA: feature})
    assert hr.lerobot(small[0])[0][1][CAMERA].shape == (HEIGHT, WIDTH, 3)


@pytest.mark.parametrize("large", [False, True])
def test_other_kinds_of_column(small, large, monkeypatch):
    if large:
        monkeypatch.setattr(columns, "_LARGE_COLUMN_BYTES", 0)
    root, data = small
    grid = np.arange(24, dtype=np.int16).reshape(4, 2, 3)
    depth = (np.arange(4 * 30).reshape(4, 5, 6) * 500).astype(np.uint16)
    given = {
        "grid": ("int16", [2, 3], grid.tolist()),
        "reward": ("float32", [1], [[0.5], [1.5], [2.5], [3.5]]),
        "note": ("string", [1], ["a", "", "ü", "d"]),
        "contacts": ("int64", [None], [[], [1], [1, 2], None]),
        "depth": ("image", [5, 6, 1], [{"bytes": png(each)} for each in depth]),
        "beside": ("image", [HEIGHT, WIDTH, 3], [{"bytes": None, "path": "meta/7.png"}] * 4),
    }
    (root / "meta/7.png").write_bytes(png(frame(7)))
    edit_table(data, {name: each[2] for name, each in given.items()})
    edit_info(root, features={k: {"dtype": d, "shape": s} for k, (d, s, _) in given.items()})
    episode = hr.lerobot(root)[0]
    assert_same(episode["grid"], grid)
    assert_same(episode["reward"], np.float32([0.5, 1.5, 2.5, 3.5]))
    assert episode["note"].tolist() == given["note"][2]
    assert episode["contacts"].tolist() == given["contacts"][2]
    assert_same(episode["depth"][:], depth[..., None])
    assert_same(episode[3]["beside"], frame(7))
    values, _ = hr.steps([episode], {"grid": [0, 1], "contacts": 0})[1]
    assert_same(values["grid"], grid[1:3])
    assert values["contacts"] == [1]


def test_tasks_under_a_named_index(tmp_path):
    write_dataset(tmp_path, "v3.0", [2])
    edit_table(tmp_path / "meta/tasks.parquet", {"__index_level_0__": None, "task": ["a", "b"]})
    assert hr.lerobot(tmp_path)[0]["task"].tolist() == ["a", "b"]


def test_the_extra_is_loaded_late_and_named_when_missing(small):
    output = run_script(
        small[0],
        f"""
        assert not {{"av", "pyarrow", "h5py"}} & set(sys.modules)
        sys.modules["av"] = sys.modules["pyarrow"] = None
        for attempt in lambda: hr.lerobot("."), lambda: hr.lerobot(".")[0][{CAMERA!r}][0]:
            try:
                attempt()
            except ModuleNotFoundError as error:
                print(error)
                del sys.modules[error.name]
        hr.lerobot(".")[0][0]  # and the process ends cleanly with a decoder open
        """,
    )
    for line, name in zip(output.splitlines(), ["pyarrow", "av"], strict=True):
        assert f"needs {name}" in line
        assert 'pip install ".[lerobot]"' in line
