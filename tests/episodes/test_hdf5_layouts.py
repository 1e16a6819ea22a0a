"""The files of each well-known writer, and others like them, divide into the right episodes."""

import h5py
import numpy as np
import pytest
from hdf5_files import edit, encode, frames, padded, write_aloha, write_minari, write_robomimic
from support import assert_same, load

import headrace as hr

STEPS = np.arange(10)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.hdf5"


def columns_of(episode):
    return {path: np.asarray(episode[path]) for path in sorted(episode.paths)}


def lengths(path, **options):
    return list(map(len, hr.hdf5_episodes(path, **options)))


def assert_fails(path, pattern, **options):
    with pytest.raises(hr.DataError, match=f"a.hdf5.*{pattern}"):
        len(hr.hdf5_episodes(path, **options))


def as_transitions(columns, length):
    result = {name: values[:length] for name, values in columns.items()}
    result |= {f"next_{name}": rows[1:] for name, rows in columns.items() if len(rows) > length}
    return dict(sorted(result.items()))


def test_minari_has_a_step_for_each_action_and_keeps_its_last_observation(path):
    counts = [3, 1, *[2] * 8, 5]
    written, episodes = write_minari(path, counts), hr.hdf5_episodes(path)
    assert_same(list(map(columns_of, episodes)), list(map(as_transitions, written, counts)))
    meta = {"file": str(path), "episode": "episode_10", "id": 10, "seed": 70, "total_steps": 5}
    assert episodes[10].meta == meta
    views = [episodes[0][f"{name}/view"].encoded for name in ("observations", "next_observations")]
    assert views[0][1:] == views[1][:-1]


def test_final_step_gives_the_steps_of_rlds(path):
    [written] = write_minari(path, [3])
    edit(path, {"episode_0/words": np.array([b"a", b"b", b"c"])})
    expected = {
        name: values if len(values) == 4 else np.concatenate([values, np.zeros_like(values[:1])])
        for name, values in written.items()
    }
    expected |= {"is_first": np.arange(4) == 0, "is_last": np.arange(4) == 3}
    expected |= {"words": np.array(["a", "b", "c", ""], object)}
    [episode] = hr.hdf5_episodes(path, final_step=True)
    assert_same(columns_of(episode), dict(sorted(expected.items())))
    write_robomimic(path, [2])
    assert_fails(path, "'demo_0'.*one observation more.*no array of 3 rows", final_step=True)


@pytest.mark.parametrize("final_step", [False, True])
def test_samples_of_either_kind_are_those_of_episodes_in_memory(path, final_step):
    write_minari(path, [4, 1, 6])
    episodes = hr.hdf5_episodes(path, final_step=final_step)
    in_memory = hr.source([hr.Episode(columns_of(each)) for each in episodes])
    offsets = dict.fromkeys(episodes[0].paths, (-1, 0, 2))
    got, expected = (hr.steps(each, offsets).shuffle().batch(4) for each in (episodes, in_memory))
    assert_same(load(got, workers=1), list(expected))


@pytest.mark.parametrize("has_observations", [True, False])
def test_maniskill(path, has_observations):
    """Its flags stay set, or come and go, while an episode goes on."""
    columns = {
        "actions": np.ones((4, 8), np.float32),
        "env_states/actors/cube": np.arange(65.0).reshape(5, 13),
        "terminated": np.array([0, 1, 0, 1], bool),
    }
    if has_observations:
        columns["obs/sensor_data/base_camera/rgb"] = frames(np.random.default_rng(0), 5)
    with h5py.File(path, "w") as file:
        file.create_group("traj_0/obs")
        for name, values in columns.items():
            file.create_dataset(f"traj_0/{name}", data=values, compression="gzip")
    [episode] = hr.hdf5_episodes(path)
    assert_same(columns_of(episode), as_transitions(columns, 4))


def test_droid(path):
    columns = {
        "action/cartesian_velocity": np.ones((3, 6)),
        "action/robot_state/joint_positions": np.ones((3, 7)),
        "observation/camera_extrinsics/123_left": np.ones((3, 6)),
        "observation/timestamp/skip_action": np.array([True, False, False]),
    }
    video = b"\0\0\0 ftypisom\xff"
    edit(path, columns | {"observation/videos/123": np.asarray(video)})
    with h5py.File(path, "a") as file:
        file.attrs.update({"current_task": "Wipe the table", "success": True})
    [episode] = hr.hdf5_episodes(path)
    assert_same(columns_of(episode), columns)
    meta = {"current_task": "Wipe the table", "success": True}
    assert episode.meta == {"file": str(path), **meta, "observation": {"videos": {"123": video}}}

    edit(path, {"observation/timestamp/cameras/123": [1, 2]})  # it missed a step
    with pytest.raises(hr.DataError, match=r"cameras/123'.*each of 3 steps, but it has 2"):
        hr.hdf5_episodes(path)[0][0]


@pytest.mark.parametrize(
    ("actions", "states"),
    [("actions", "states"), ("action", "observation"), ("data/demo_0/actions", "data/demo_0/obs")],
)
def test_one_observation_more_in_any_layout(path, actions, states):
    edit(path, {actions: STEPS[:-1], states: STEPS})
    [episode], name = hr.hdf5_episodes(path), states.rpartition("/")[2]
    assert_same([episode[name], episode[f"next_{name}"]], [STEPS[:-1], STEPS[1:]])


def test_a_reward_too_many_is_not_guessed_at(path):
    edit(path, {"actions": STEPS[:-1], "obs": STEPS, "rewards": STEPS})
    with pytest.raises(hr.DataError, match=r"'rewards'.*each of 9 steps, but it has 10"):
        hr.hdf5_episodes(path)[0]["rewards"]


def test_robomimic_keeps_other_lengths_in_meta(path):
    write_robomimic(path, [2])
    edit(path, {"data/demo_0/states": np.eye(3)})
    [episode] = hr.hdf5_episodes(path)
    assert episode.paths == ("actions", "dones", "obs/image", "obs/position")
    assert_same(episode.meta["states"], np.eye(3))


def test_an_array_that_fits_one_episode_by_chance_stays_in_meta(path):
    for number, length in enumerate([4, 3, 9]):
        edit(path, {f"ep{number}/actions": STEPS[:length], f"ep{number}/pose": np.eye(4)})
    edit(path, {"calibration/focal": 2.0, "mask/valid": np.array([b"ep1"])})
    for episode in hr.hdf5_episodes(path):
        assert episode.paths == ("actions",)
        assert (episode.meta["pose"].shape, episode.meta["calibration"]) == ((4, 4), {"focal": 2})
    assert lengths(path, split="valid") == [3]


def test_attributes_within_an_episode_are_kept(path):
    write_aloha(path, 2)
    with h5py.File(path, "a") as file:
        file["action"].attrs["unit"] = "rad"
        file["observations/images"].attrs["fps"] = 50
    inner = {"action": {"unit": "rad"}, "observations/images": {"fps": 50}}
    assert hr.hdf5_episodes(path)[0].meta["attributes"] == inner


@pytest.mark.parametrize(
    ("others", "camera", "is_swapped"),
    [
        ({"joint_action/vector": STEPS[:2]}, "observation/head_camera/rgb", True),  # RoboTwin
        ({"action": STEPS[:2], "compress_len": [[0, 0]]}, "observations/images/top", True),
        ({"action": STEPS[:2]}, "observations/images/top", False),
        ({"data/demo_0/actions": STEPS[:2]}, "data/demo_0/obs/rgb", False),
        ({"terminals": [0, 1]}, "observations", False),
    ],
)
def test_bgr_says_whether_opencv_wrote_the_frames(path, others, camera, is_swapped):
    pixels = frames(np.random.default_rng(0), 2)
    edit(path, others | {camera: padded([encode(each[..., ::-1], "PNG") for each in pixels])})
    for bgr, swaps in (None, is_swapped), (True, True), (False, False):
        got = hr.hdf5_episodes(path, bgr=bgr)[0][camera.removeprefix("data/demo_0/")][:]
        assert_same(got, pixels if swaps else pixels[..., ::-1])


def test_numbered_groups_are_episodes_only_by_their_names_or_on_request(path):
    edit(path, {"robot_0/action": STEPS, "robot_1/action": STEPS})
    assert_fails(path, r"holds 'robot_0', 'robot_1'.*groups='\*'.*ends=\[\]")
    assert hr.hdf5_episodes(path, ends=[])[0].paths == ("robot_0/action", "robot_1/action")
    assert lengths(path, groups="*") == [10, 10]
    edit(path, {"episode_0/action": STEPS})
    assert_fails(path, "'robot_0' has actions, but is not named as the episodes")
    assert_fails(path, "No group matches groups='run.*holds 'episode_0'", groups="run*")


def test_groups_may_be_nested(path):
    edit(path, {"pick/10/x": STEPS[:3], "pick/9/x": STEPS[:2], "push/0/x": STEPS[:4]})
    with h5py.File(path, "a") as file:
        file["push"].attrs["task"] = "Push it"
    episodes = hr.hdf5_episodes(path, groups="*/*")
    found = [(each.meta["episode"], each.meta.get("task"), len(each)) for each in episodes]
    assert found == [("pick/9", None, 2), ("pick/10", None, 3), ("push/0", "Push it", 4)]


def test_an_episode_that_was_never_written(path):
    write_minari(path, [2])
    edit(path, {"episode_1/seed": 3})
    assert_fails(path, "episode 'episode_1'.*to give its length")


@pytest.mark.parametrize(
    ("group", "ends"),
    [("data/", "meta/episode_ends"), ("", "episode_ends"), ("", "meta/episode_ends")],
)
def test_episode_ends_divide_the_rows(path, group, ends):
    columns = {f"{group}action": STEPS, f"{group}robot/pose": -STEPS}
    edit(path, columns | {ends: [3, 10], "meta/seeds": STEPS})
    episodes = hr.hdf5_episodes(path)
    expected = [{"action": part, "robot/pose": -part} for part in (STEPS[:3], STEPS[3:])]
    assert_same(list(map(columns_of, episodes)), expected)
    assert_same(episodes[1].meta["seeds"], STEPS)
    assert lengths(path, max_steps=4) == [3, 4, 3]
    edit(path, {f"{group}done": STEPS == 5})
    assert lengths(path, ends=[ends, "done"]) == [3, 3, 4]


@pytest.mark.parametrize(
    ("changes", "says"),
    [
        ({"meta/episode_ends": [7, 3, 10]}, "rise.*episode 1 starts at row 7 and ends at 3"),
        ({"meta/episode_ends": [3, 3, 10]}, "rise.*episode 1 starts at row 3 and ends at 3"),
        ({"meta/episode_ends": [-1, 10]}, "rise.*episode 0"),
        ({"meta/episode_ends": [3, 9]}, "Expected 9 rows.*'action' has 10.*add the missing end"),
        ({"meta/episode_ends": [3, 11]}, "Expected 11 rows.*'action' has 10"),
        ({"meta/episode_ends": np.zeros(0, int)}, "Expected 0 rows"),
        ({"meta/episode_ends": [3.5, 10]}, "whole numbers.*entry 0 is 3.5"),
        ({"meta/episode_ends": [np.nan, 10]}, "whole numbers.*entry 0 is nan"),
        ({"meta/episode_ends": np.array([b"10"])}, "whole numbers"),
        ({"meta/episode_ends": 10}, "one number for each episode"),
        ({"meta/episode_ends": None}, "or else an array 'meta/episode_ends'"),
        ({"data/state": STEPS[:8]}, "Expected 10 rows, as 'action' has.*'state' has 8"),
        ({"data/action": None}, "tells of 10 steps, but no array has any"),
    ],
)
def test_wrong_ends_fail_at_once(path, changes, says):
    edit(path, {"data/action": STEPS, "meta/episode_ends": [3, 10]})
    edit(path, changes)
    assert_fails(path, says)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("dones", np.isin(STEPS, [2, 9])),
        ("info/done", STEPS == 2),
        ("truncations", np.float32(STEPS == 2)),
        ("is_first", np.isin(STEPS, [0, 3])),
        ("episode_starts", [0, 3]),
        ("episode_index", 5 + (STEPS > 2)),
        ("episode_lengths", [3, 7]),
    ],
)
def test_a_file_that_may_hold_several_episodes_has_to_be_told(path, name, values):
    edit(path, {"actions": STEPS, name: values})
    assert_fails(path, rf"one episode or several.*after 3 of its 10.*ends=\['{name}'\].*ends=\[\]")
    assert lengths(path, ends=name) == [3, 7]
    assert lengths(path, ends=[]) == [10]
    edit(path, {"terminals": STEPS == 6})
    assert_fails(path, rf"other ends.*after 3 of its 10.*ends=\['terminals', '{name}'\]")
    assert lengths(path, ends=["terminals", name]) == [3, 4, 3]
    edit(path, {"timeouts": STEPS == 2})
    assert lengths(path) == [3, 4, 3]


@pytest.mark.parametrize(
    ("arrays", "says"),
    [
        ({"terminals": STEPS < 0, "episode_ends": [3, 10]}, "'episode_ends' ends one after 3"),
        ({"dones": np.eye(10, 3, -4, dtype=bool)}, "3 environments side by side"),
        ({"actions": None, "data/demo_0/actions": STEPS, "demo_1/actions": STEPS}, "beside 'data'"),
        ({"actions": None, "data/lift/demo_0/actions": STEPS}, r"groups='data/\*/\*'"),
    ],
)
def test_episodes_are_neither_merged_nor_left_out_in_silence(path, arrays, says):
    edit(path, {"actions": STEPS})
    edit(path, arrays)
    assert_fails(path, says)


def test_a_matrix_is_no_column_of_the_demo_that_has_as_many_steps(path):
    for steps in (3, 5):
        edit(path, {f"data/demo_{steps}/actions": STEPS[:steps], f"data/demo_{steps}/K": np.eye(3)})
    assert [("K" in each.meta, "K" in each) for each in hr.hdf5_episodes(path)] == [
        (True, False)
    ] * 2


def test_episodes_of_one_step_each_are_not_taken_for_a_flag_that_stays_set(path):
    edit(path, {"actions": STEPS, "episode_index": np.maximum(STEPS, 8)})
    assert_fails(path, "one episode or several")


def test_flags_that_stay_set_end_one_episode(path):
    edit(path, {"actions": STEPS, "dones": STEPS > 6, "episode_index": np.full(10, 4)})
    assert lengths(path) == [10]


def test_ends_chooses_among_the_flags_of_d4rl(path):
    edit(path, {"actions": STEPS, "terminals": STEPS > 7, "timeouts": STEPS == 4})
    assert (lengths(path), lengths(path, ends="timeouts")) == ([5, 4, 1], [5, 5])
    assert_fails(path, "no array 'dones' for `ends`.*holds 'actions'", ends="dones")


def test_d4rl_without_timeouts_does_not_join_episodes_in_silence(path):
    states = np.concatenate([100.0 * n + np.arange(count) for n, count in enumerate([3, 8, 8, 5])])
    flags = np.arange(24) == 2
    edit(path, {"observations": states, "next_observations": states + 1, "terminals": flags})
    assert_fails(path, "row 11 of 'observations' is not row 10.*max_steps=8.*ends='terminals'")
    assert lengths(path, max_steps=8) == [3, 8, 8, 5]
    assert lengths(path, ends="terminals") == [3, 21]
    edit(path, {"terminals": np.zeros(24)})
    assert_fails(path, "there is no 'timeouts'. Add them")


@pytest.mark.parametrize(
    "options", [{"groups": 1}, {"ends": [3, 10]}, {"final_step": "yes"}, {"bgr": 1}], ids=str
)
def test_options_of_a_wrong_type(path, options):
    with pytest.raises(TypeError, match=f"as {next(iter(options))}"):
        hr.hdf5_episodes(path, **options)
