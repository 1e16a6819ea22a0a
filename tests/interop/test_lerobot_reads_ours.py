"""LeRobot itself reads what `write_lerobot` writes. `make interop` installs it, and runs this."""

import os
import subprocess
import sys
from pathlib import Path

import lerobot_files
import numpy as np
import pytest
from tfds_files import SAMPLES, needs_samples
from written_cases import of_every_kind

import headrace as hr
from benchmarks.peers import link_ffmpeg
from headrace.episodes.writing.lerobot import writer

ENVIRONMENT = Path(__file__).parents[2] / ".venv-lerobot"

pytestmark = [
    pytest.mark.skipif(not (ENVIRONMENT / "installed").exists(), reason="run `make interop`"),
    pytest.mark.timeout(600),
]


def as_lerobot_reads(folder):
    [packages] = ENVIRONMENT.glob("lib/*/site-packages")
    if sys.platform == "linux" and not (packages / "ffmpeg").exists():  # for torchcodec
        (packages / "ffmpeg").mkdir()
        link_ffmpeg(packages, packages / "ffmpeg")
    own = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder.with_name("hub"))}
    done = subprocess.run(
        [ENVIRONMENT / "bin/python", Path(__file__).with_name("in_lerobot.py"), folder],
        env=os.environ | own | {"LD_LIBRARY_PATH": str(packages / "ffmpeg")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return np.load(folder.with_suffix(".npz"))


def check(episodes, folder, **options):
    """Headrace's own tests compare `ours` with the episodes. This compares LeRobot with it."""
    ours = list(hr.lerobot(hr.write_lerobot(episodes, folder, **options)))
    theirs = as_lerobot_reads(folder)
    for path in ours[0].paths:
        expected = np.concatenate([episode[path][:] for episode in ours])
        for backend in "pyav", "torchcodec":
            assert_equal(theirs[f"{backend}/{path}"], expected, f"{path} by {backend}")
    actions = np.concatenate([episode["action"] for episode in episodes]).astype(float)
    assert np.array_equal(theirs["stored"], actions)
    standard = (actions - actions.mean(0)) / (actions.std(0) + 1e-8)
    np.testing.assert_allclose(theirs["MEAN_STD"], standard, atol=2e-3)
    low, high = np.quantile(actions, [0.01, 0.99], 0)
    moves = high > low
    central = 2 * (actions - low)[:, moves] / (high - low)[moves] - 1
    np.testing.assert_allclose(theirs["QUANTILES"][:, moves], central, atol=2e-3, rtol=1e-3)
    assert theirs["window/action_is_pad"].tolist() == [True, False]
    assert_equal(theirs["window/action"], episodes[1]["action"][[0, 0]], "a window")
    assert_equal(theirs["edited"], episodes[-1]["action"][-1], "after LeRobot's own tools")


def assert_equal(got, expected, what):
    """LeRobot gives floats as float32, and images with their channels first."""
    if got.shape != expected.shape:
        got = np.moveaxis(got, 1, -1)
        if expected.dtype == np.uint8:
            got = (got * 255).round() if got.dtype.kind == "f" else got
            errors = np.abs(got - expected.astype(float)).mean((1, 2, 3))
            assert errors.max() < 1, what  # Each FFmpeg converts colours in its own way.
            return
    expected = expected.astype(got.dtype) if got.dtype.kind == "f" else expected
    assert got.tolist() == expected.tolist(), what


@pytest.mark.parametrize("without", [(), ("observation/pose", "observation/touch")])
def test_every_kind_of_column_over_several_files(tmp_path, monkeypatch, without):
    monkeypatch.setattr(writer, "MOST_EPISODES_PER_FILE", 2)
    episodes = [of_every_kind(number, length) for number, length in enumerate([5, 8, 1, 4])]
    episodes = [e.replace({"odd_camera": e["observation/image"][:][:, :63, :65]}) for e in episodes]
    episodes[3] = hr.stitch([episodes[3], episodes[0]]).replace({}, meta={"success": True})
    check([each.replace(dict.fromkeys(without)) for each in episodes], tmp_path / "out")


@pytest.mark.parametrize(("fps", "video"), [(10, None), (29.97, None), (30, {"codec": "hevc"})])
def test_cut_h264(tmp_path, fps, video):
    episode = hr.lerobot(lerobot_files.write_dataset(tmp_path / "old", "v2.1", [40]))[0]
    episode = episode.replace({lerobot_files.PICTURE: None})
    episodes = [episode[5:], episode, hr.stitch([episode[14:31], episode[:9]])]
    check(episodes, tmp_path / "out", fps=fps, video=video)


@needs_samples
def test_the_bridge_sample(tmp_path):
    check(list(hr.rlds(SAMPLES / "tfds/octo/bridge_dataset")), tmp_path / "out", fps=5)


@needs_samples
def test_a_trimmed_and_stitched_copy_of_the_lerobot_sample(tmp_path):
    [episode] = hr.lerobot(SAMPLES / "lerobot/v21_g1", episodes=[29])
    episodes = [episode[11:60], hr.stitch([episode[151:180], episode[40:71], episode[200:]])]
    check(episodes, tmp_path / "out")
