"""`headrace check`: each fault is planted in real files, and found at its place."""

import contextlib
import io
import json
import os
import shutil
import sys
import warnings
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pytest
import tfds_files
from tfds_files import SAMPLES, needs_samples

import headrace as hr
from headrace.cli.checking import running, tally
from headrace.cli.main import main

sys.path.append(str(Path(__file__).parent / "episodes"))
import lerobot_files
import zarr_files
from lerobot_files import CAMERA, PICTURE


def run(*arguments, workers=0):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = main(["check", *map(str, arguments), "--workers", str(workers)])
    assert (out.getvalue() + err.getvalue()).replace("\n", "").isprintable()
    return code, out.getvalue(), err.getvalue()


def check(*arguments, code, **options):
    got, out, err = run("--json", *arguments, **options)
    assert (got, err) == (code, ""), out
    return json.loads(out)


def places(report, *keys):
    return [(each["kind"], *(each[key] for key in keys)) for each in report["findings"]]


def flip(path, offset):
    """Its size and time stay as they were, as with a failing disk."""
    before, data = path.stat(), bytearray(path.read_bytes())
    data[offset] ^= 0xFF
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def sweep(seed, length=120):
    """Four joints that never rest."""
    phases = np.random.default_rng(seed).uniform(0, 6, 4)
    return np.sin(np.arange(length)[:, None] / 15 + phases)


def write_demos(path, demos):
    with h5py.File(path, "w") as file:
        for number, columns in enumerate(demos):
            for name, values in columns.items():
                file[f"data/demo_{number}/{name}"] = values
    return path


def demo(seed, length=120):
    return {"actions": sweep(seed, length), "obs/joint_pos": sweep(seed + 100, length)}


def data_file(root, number):
    return root / f"data/chunk-{number // 3:03}/episode_{number:06}.parquet"


def video_file(root, number):
    return root / f"videos/chunk-{number // 3:03}/{CAMERA}/episode_{number:06}.mp4"


@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
def test_clean_lerobot_data_passes(tmp_path, version):
    root = lerobot_files.write_dataset(tmp_path / "set", version, [14, 12])
    assert run(root) == (0, f"{root}: 2 episodes, 26 steps\n\nNo damage, and 0 warnings.\n", "")


def test_each_fault_of_lerobot_is_found_at_its_place(tmp_path):
    root = lerobot_files.write_dataset(tmp_path / "my set", "v2.1", [6] * 10 + [0])
    joints = {"dtype": "float32", "shape": [3], "names": ["hip", "knee\x1b[2J", "toe"]}
    lerobot_files.edit_info(root, features={"observation.state": joints})
    data_file(root, 0).unlink()
    data_file(root, 1).write_bytes(data_file(root, 1).read_bytes()[:-20])
    video_file(root, 2).unlink()
    for number, frames in (3, 4), (4, 9), (5, 7):
        lerobot_files.write_video(video_file(root, number), range(frames))
    state = lerobot_files.state(range(6))
    state[[2, 3, 5], 1] = np.nan, np.inf, np.nan
    lerobot_files.edit_table(data_file(root, 6), {"observation.state": state.tolist()})
    good = {"bytes": lerobot_files.png(lerobot_files.frame(0)[:8])}
    pictures = pa.array([good, {"bytes": b"junk"}, good, good, {"bytes": b"junk"}, good])
    lerobot_files.edit_table(data_file(root, 7), {PICTURE: pictures})
    times = np.float32([0, 0.1, 0.2, 0.5, 0.6, 0.6])
    lerobot_files.edit_table(data_file(root, 8), {"timestamp": times})
    lerobot_files.edit_table(data_file(root, 9), {"timestamp": np.arange(6, dtype="f4") / 5})

    report = check(root, code=1, workers=2)
    assert places(report, "episode", "column", "steps", "file") == [
        ("missing", 0, None, [], str(data_file(root, 0))),
        ("missing", 2, CAMERA, [[0, 6]], str(video_file(root, 2))),
        ("unreadable", 1, None, [], str(data_file(root, 1))),
        ("unreadable", 7, PICTURE, [[1, 2], [4, 5]], str(data_file(root, 7))),
        ("frame_count", 3, CAMERA, [], str(video_file(root, 3))),
        ("frame_count", 4, CAMERA, [], str(video_file(root, 4))),
        ("not_finite", 6, "observation.state", [[2, 4], [5, 6]], None),
        ("spare_frame", 5, CAMERA, [], str(video_file(root, 5))),
        ("time_jump", 8, "timestamp", [[3, 4], [5, 6]], None),
        ("wrong_rate", 9, "timestamp", [], None),
        ("empty", 10, None, [], None),
    ]
    assert report["splits"]["all"]["keep"] == [5, 8, 9]
    assert "episode 6, steps 2:4, 5, observation.state [knee\\x1b[2J]: " in run(root)[1]
    assert check(root, "--episodes", "5,8:", code=0)["warnings"] == 4


def test_a_damaged_shared_video_is_found_in_its_episodes(tmp_path):
    root = lerobot_files.write_dataset(tmp_path / "set", "v3.0", [5] * 5)
    video = root / f"videos/{CAMERA}/chunk-000/file-000.mp4"
    video.write_bytes(video.read_bytes()[:1000])
    found = places(check(root, code=1), "episode", "steps", "file")
    assert found == [("unreadable", number, [[0, 5]], str(video)) for number in range(4)]


def test_metadata_that_cannot_be_read_is_damage_and_a_wrong_argument_is_not(tmp_path):
    root = lerobot_files.write_dataset(tmp_path / "set", "v2.1", [3])
    for arguments in ("--split", "nope"), ("--episodes", "1"):
        code, out, err = run(root, *arguments)
        assert (code, out, err.count("\n")) == (2, "", 1)
    assert run(tmp_path / "nowhere")[0] == 2
    assert run(root / "meta/tasks.jsonl")[0] == 3
    assert run(tfds_files.FIXTURES / "kinds")[0] == 3
    (root / "meta/info.json").write_text("{")
    assert places(check(root, code=1), "file") == [("unreadable", str(root / "meta/info.json"))]


def test_rlds_is_checked_in_all_splits_and_past_a_missing_shard(tmp_path):
    root = tfds_files.write_robot(tmp_path / "toy", [3, 4], [5], [6, 7])
    shards = tfds_files.shards_in(root)
    shutil.copy(shards[0], root / "toy-val.tfrecord-00000-of-00001")
    split = {"name": "val", "shardLengths": ["2"]}
    tfds_files.edit_json(root / "dataset_info.json", lambda info: info["splits"].insert(0, split))
    assert check(root, "--split", "train", code=0)["findings"] == []
    shards[1].unlink()
    report = check(root, code=1)
    assert places(report, "split", "episode", "file") == [
        ("missing", "train", None, str(shards[1])),
        ("duplicate", "val", 0, None),
        ("duplicate", "val", 1, None),
    ]
    assert report["splits"]["train"]["keep"] == [0, 1, 3, 4]


def test_a_checksum_that_fails_is_found_behind_an_older_index(tmp_path):
    root = tfds_files.write_robot(tmp_path / "toy", [40, 40, 40])
    [shard] = tfds_files.shards_in(root)
    assert len(hr.rlds(root)[1]) == 40
    flip(shard, shard.read_bytes().index(np.float32([1, 20]).tobytes()) + 4)
    assert hr.rlds(root)[1]["action"][20, 1] != 20
    report = check(root, code=1)
    assert places(report, "episode", "file") == [("unreadable", 1, str(shard))]
    assert "checksum" in report["findings"][0]["problem"]


def test_a_file_that_cannot_be_opened_does_not_hide_the_others(tmp_path):
    paths = [write_demos(tmp_path / f"part {n}.hdf5", [demo(n)]) for n in range(2)]
    paths[0].write_bytes(paths[0].read_bytes()[:900])
    with h5py.File(paths[1], "a") as file:
        file["data/demo_0/actions"][7, 2] = np.nan
    assert places(check(tmp_path, code=1), "name", "steps", "dimensions", "file") == [
        ("unreadable", None, [], [], str(paths[0])),
        ("not_finite", "demo_0", [[7, 8]], [2], str(paths[1])),
    ]
    assert places(check(paths[0], code=1), "file") == [("unreadable", str(paths[0]))]


def test_a_damaged_chunk_of_zarr_fails_only_its_steps(tmp_path):
    store = tmp_path / "push.zarr"
    zarr_files.write_buffer(store, [8, 12])
    assert check(store, code=0)["findings"] == []
    (store / "data/img/3.0.0.0").write_bytes(b"junk")
    found = places(check(store, code=1), "episode", "column", "steps", "file")
    assert found == [("unreadable", 1, "img", [[4, 8]], str(store))]
    zipped = zarr_files.pack(store, tmp_path / "push.zarr.zip")
    zipped.write_bytes(zipped.read_bytes()[:5000])
    assert places(check(zipped, code=1), "file") == [("unreadable", str(zipped))]


def test_unlike_columns_are_held_against_the_majority(tmp_path):
    demos = [demo(seed) for seed in range(4)]
    demos[0]["actions"] = demos[0]["actions"][:, :3]
    del demos[2]["obs/joint_pos"]
    report = check(write_demos(tmp_path / "a.hdf5", demos), code=1)
    assert places(report, "episode", "column") == [
        ("unlike_columns", 0, "actions"),
        ("unlike_columns", 2, "obs/joint_pos"),
    ]
    assert report["splits"]["all"]["keep"] == [1, 3]


def test_only_dimensions_that_should_change_are_called_constant(tmp_path):
    usual = {"rewards": 0.0, "discount": 1.0, "obs/language_embedding": [1.0, 2.0], "mass": 2.0}
    demos = [demo(n) | {k: np.array([v] * 120) for k, v in usual.items()} for n in range(3)]
    for number, columns in enumerate(demos):
        columns["actions"][:, 1], columns["actions"][:, 3] = number, 0.5
    report = check(write_demos(tmp_path / "a.hdf5", demos), code=0)
    assert places(report, "column", "dimensions") == [("constant", "actions", [3])]


def test_a_copy_may_have_other_numbers_but_not_other_contents(tmp_path):
    def write(*sources):
        demos = [each | {"episode_id": np.full(120, n)} for n, each in enumerate(sources)]
        return write_demos(tmp_path / f"{len(sources)}.hdf5", demos)

    almost = demo(0)
    almost["actions"][60, 0] += 1e-9
    report = check(write(demo(0), demo(1), almost, demo(1)), code=0)
    assert places(report, "episode") == [("duplicate", 3)]
    assert "episode 1 (named demo_1)" in report["findings"][0]["problem"]
    films = [
        {"actions": np.zeros(120, int), "obs/image": np.full((120, 64, 64), level, np.uint8)}
        for level in (1, 2, 1)
    ]
    assert places(check(write(*films), code=0), "episode")[:-1] == [("duplicate", 2)]


@pytest.mark.parametrize("has_state", [True, False])
@pytest.mark.parametrize("actions", ["absolute", "delta"])
def test_idle_steps_are_found_through_noise_and_steady_motion_is_not_idle(
    tmp_path, actions, has_state
):
    rng, demos = np.random.default_rng(0), []
    for number in range(6):
        deltas = np.diff(sweep(number, 201), axis=0)
        deltas[:, 3] = 0  # a joint that is not used, and so is nothing but noise
        if number == 1:
            deltas[:30] = deltas[100:140] = deltas[170:180] = 0  # The last is only a pause.
        deltas[50:150, :3] = 0.04 if number == 2 else deltas[50:150, :3]
        deltas *= number != 3
        joints = 5 + deltas.cumsum(axis=0)
        columns = {"actions": joints if actions == "absolute" else deltas}
        columns |= (
            {"obs/joint_pos": joints + rng.normal(0, 0.003, joints.shape)} if has_state else {}
        )
        demos.append(columns)
    report = check(write_demos(tmp_path / "a.hdf5", demos), code=0)
    idle = {each["episode"]: each["steps"] for each in report["findings"] if each["kind"] == "idle"}
    assert list(idle) == [1, 3]
    np.testing.assert_allclose(idle[1], [[0, 30], [100, 140]], atol=3)
    assert idle[3] == [[0, 200]]
    clips = [clip for clip in report["splits"]["all"]["clips"] if clip[0] in (1, 3)]
    assert clips == [[1, idle[1][0][1], idle[1][1][0]], [1, idle[1][1][1], 200]]


def test_many_like_findings_fit_a_screen_and_json_says_what_it_leaves_out(tmp_path, monkeypatch):
    actions = np.random.default_rng(0).random((600, 2))
    actions[::3, 0] = np.nan
    with h5py.File(path := tmp_path / "a.hdf5", "w") as file:
        file["actions"], file["episode_ends"] = actions, np.arange(3, 601, 3)
    lines = run(path)[1].splitlines()
    assert len(lines) < 12
    assert "DAMAGE  NaN or infinity, in 200 episodes: 0:200" in lines
    monkeypatch.setattr(tally, "MOST_OF_A_KIND", 150)
    report = check(path, code=1)
    assert (len(report["findings"]), report["findings_left_out"]) == (150, 50)
    assert (report["damage"], report["splits"]["all"]["keep"]) == (200, [])


def test_an_episode_that_kills_its_worker_does_not_stop_the_rest():
    def crash(number):
        return os._exit(1) if number == 3 else number

    with warnings.catch_warnings(action="ignore"):
        assert list(running.in_parallel("", crash, range(6), 2)) == [0, 1, 2, None, 4, 5]


@needs_samples
def test_real_data_gives_no_false_alarms():
    report = check(SAMPLES / "lerobot/v21_g1", "--episodes", "28:30", code=1)
    assert places(report, "episode") == [("missing", 28)]
    # Octo's sample has the same 25 episodes in both splits.
    report = check(SAMPLES / "tfds/octo/bridge_dataset", code=0)
    assert places(report, "split") == [("duplicate", "val")] * 25
