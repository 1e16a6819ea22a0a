"""A real LeRobot dataset gives what pyarrow and PyAV read from it."""

import json
import os
import runpy
from pathlib import Path

import av
import numpy as np
import pytest

import headrace as hr

if "HEADRACE_SAMPLES" not in os.environ:
    pytest.skip("HEADRACE_SAMPLES names no folder of sample files", allow_module_level=True)

SAMPLES = Path(os.environ["HEADRACE_SAMPLES"])
ROOT = SAMPLES / "lerobot/v21_g1"
EXPECTED = json.loads((SAMPLES / "expected.json").read_text())["lerobot/v21_g1"]
CAMERA = "observation.images.cam_high"
digest = runpy.run_path(str(SAMPLES / "digest.py"))["digest"]


def test_lengths_and_values(executor):
    with hr.lerobot(ROOT).prefetch(**executor) as loader:
        episodes = list(loader)
    assert list(map(len, episodes)) == EXPECTED["episode_lengths"]
    for path, expected in EXPECTED["leaves"].items():
        assert digest(episode[path] for episode in episodes) == expected
    assert all(set(episode["task"]) == set(episode.meta["tasks"]) for episode in episodes)


def test_random_frames_of_the_one_video():
    episodes = hr.lerobot(ROOT)
    frames = episodes[29][CAMERA]
    chosen = [len(frames) - 1, 0, *np.random.default_rng(0).permutation(len(frames))[:20].tolist()]
    with av.open(str(next(ROOT.rglob("*.mp4")))) as container:
        decoded = enumerate(container.decode(video=0))
        expected = {t: frame.to_ndarray(format="rgb24") for t, frame in decoded if t in chosen}
    assert all(np.array_equal(frames[t], expected[t]) for t in chosen)
    with pytest.raises(hr.DataError, match=r"episode 28, step 5.*mp4 is missing"):
        episodes[28][5]
