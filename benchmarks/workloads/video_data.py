"""The LeRobot v3.0 dataset of the `video` workloads, what a sample of it is, and its check."""

import atexit
import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness.checks import require, require_equal
from benchmarks.workloads import footage
from benchmarks.workloads.footage import FPS, HEIGHT, KEY_INTERVAL, WIDTH

Batch = tuple[Mapping[str, Any], Mapping[str, Any]]
"""The values by path, and the masks of those inside their episode."""

EPISODES = 48
CAMERAS = "observation.images.top", "observation.images.wrist"
ACTION = "action"
OFFSETS = {**dict.fromkeys(CAMERAS, np.array([-1, 0])), ACTION: np.arange(16)}
SIZE = 224, 224
BATCH = 16

_STEPS = 40, 120
_JOINTS = 6
_TOLERANCE = 2  # grey levels, on average
_DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"


@dataclass(frozen=True)
class Recording:
    """Steps are numbered through all episodes. A camera's one file has a frame for each."""

    folder: Path
    firsts: np.ndarray
    """The first step of each episode, and then the number of steps."""
    actions: np.ndarray
    shown: dict[str, np.ndarray]
    """For each camera and step, the number of the frame in the footage."""

    @property
    def directory(self) -> Path:
        return self.folder / "dataset"

    @property
    def footage(self) -> Path:
        return self.folder / "footage.mp4"

    @property
    def steps(self) -> int:
        return len(self.actions)

    def video(self, camera: str) -> Path:
        return self.directory / _VIDEO_PATH.format(video_key=camera, chunk_index=0, file_index=0)

    def episode_of(self, step: Any) -> Any:
        return self.firsts.searchsorted(step, side="right") - 1

    def window(self, step: int, path: str) -> tuple[np.ndarray, np.ndarray]:
        """The steps of a sample, clamped to their episode, and which of them needed no clamping."""
        episode, wanted = self.episode_of(step), step + OFFSETS[path]
        clamped = wanted.clip(self.firsts[episode], self.firsts[episode + 1] - 1)
        return clamped, clamped == wanted


@contextmanager
def generate_recording() -> Iterator[Recording]:
    """The workloads of a run share one, which is removed when the run ends."""
    yield _recording()


@cache
def _recording() -> Recording:
    """Each camera of each episode shows the footage from a key frame that no other starts at."""
    folder = Path(tempfile.mkdtemp(prefix="headrace-video-"))
    atexit.register(shutil.rmtree, folder)
    rng = np.random.default_rng(0)
    lengths = rng.integers(*_STEPS, EPISODES, endpoint=True)
    key_frames = np.arange(0, footage.FRAMES - _STEPS[1], KEY_INTERVAL)
    starts = rng.choice(key_frames, (len(CAMERAS), EPISODES), replace=False)
    cuts = {
        camera: list(map(range, own, own + lengths))
        for camera, own in zip(CAMERAS, starts, strict=True)
    }
    actions = rng.standard_normal((lengths.sum(), _JOINTS), np.float32)
    actions[:, 0] = np.arange(len(actions))
    shown = {camera: np.concatenate(own) for camera, own in cuts.items()}
    recording = Recording(folder, np.cumsum([0, *lengths]), actions, shown)
    footage.write_footage(recording.footage)
    for camera, own in cuts.items():
        recording.video(camera).parent.mkdir(parents=True)
        footage.write_cuts(recording.footage, own, recording.video(camera))
    _write_tables(recording)
    _write_info(recording)
    return recording


def _write_tables(recording: Recording) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    index, firsts = np.arange(recording.steps), recording.firsts
    episode, zeros = recording.episode_of(index), np.zeros(EPISODES, np.int64)
    rows = {
        ACTION: pa.FixedSizeListArray.from_arrays(recording.actions.ravel(), _JOINTS),
        "timestamp": ((index - firsts[episode]) / FPS).astype(np.float32),
        "frame_index": index - firsts[episode],
        "episode_index": episode,
        "index": index,
        "task_index": np.zeros_like(index),
    }
    episodes = {
        "episode_index": np.arange(EPISODES),
        "tasks": [["sweep"]] * EPISODES,
        "length": np.diff(firsts),
        "data/chunk_index": zeros,
        "data/file_index": zeros,
        "dataset_from_index": firsts[:-1],
        "dataset_to_index": firsts[1:],
    }
    for camera in CAMERAS:
        episodes |= {
            f"videos/{camera}/chunk_index": zeros,
            f"videos/{camera}/file_index": zeros,
            f"videos/{camera}/from_timestamp": firsts[:-1] / FPS,
            f"videos/{camera}/to_timestamp": firsts[1:] / FPS,
        }
    tables = {
        _DATA_PATH.format(chunk_index=0, file_index=0): rows,
        "meta/episodes/chunk-000/file-000.parquet": episodes,
        "meta/tasks.parquet": {"task_index": [0], "__index_level_0__": ["sweep"]},
    }
    for name, columns in tables.items():
        (recording.directory / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), recording.directory / name)


def _write_info(recording: Recording) -> None:
    features = {
        **dict.fromkeys(CAMERAS, ("video", [HEIGHT, WIDTH, 3])),
        ACTION: ("float32", [_JOINTS]),
        "timestamp": ("float32", [1]),
        **dict.fromkeys(["frame_index", "episode_index", "index", "task_index"], ("int64", [1])),
    }
    info = {
        "codebase_version": "v3.0",
        "fps": FPS,
        "total_episodes": EPISODES,
        "total_frames": recording.steps,
        "chunks_size": 1000,
        "data_path": _DATA_PATH,
        "video_path": _VIDEO_PATH,
        "features": {
            name: {"dtype": dtype, "shape": shape, "names": None}
            for name, (dtype, shape) in features.items()
        },
    }
    (recording.directory / "meta/info.json").write_text(json.dumps(info))


def steps_in(batch: Batch) -> np.ndarray:
    """The first number of each action is its step."""
    return np.asarray(batch[0][ACTION])[:, 0, 0].astype(int)


def require_samples(batch: Batch, recording: Recording) -> None:
    """Checks the actions, masks and frames of each sample against the step that it names."""
    values, valid = batch
    for i, step in enumerate(steps_in(batch).tolist()):
        for path in OFFSETS:
            (steps, inside), where = recording.window(step, path), f"{path} of step {step}"
            require_equal(valid[path][i], inside, f"the mask of {where}")
            if path == ACTION:
                require_equal(values[path][i], recording.actions[steps], where)
                continue
            for frame, number in zip(values[path][i], recording.shown[path][steps], strict=True):
                _require_frame(np.asarray(frame), int(number), recording.footage, where)


def _require_frame(actual: np.ndarray, number: int, path: Path, where: str) -> None:
    """Frames next to each other can be within the tolerance, so it must also be the nearest."""
    from PIL import Image

    require(
        (actual.dtype, actual.shape) == (np.uint8, (*SIZE, 3)),
        f"a frame in {where} is {actual.dtype}{actual.shape}",
    )
    near = range(max(number - 1, 0), number + 2)
    errors = {}
    for candidate, picture in zip(near, footage.decode_footage(path, near), strict=True):
        scaled = Image.fromarray(picture).resize(SIZE[::-1], Image.Resampling.BILINEAR)
        errors[candidate] = np.abs(actual.astype(np.int16) - np.asarray(scaled)).mean()
    require(errors[number] <= _TOLERANCE, f"a frame in {where} is {errors[number]:.1f} levels off")
    require(errors[number] == min(errors.values()), f"a frame in {where} is of another step")
