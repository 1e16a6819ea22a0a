"""Makes up robot episodes and writes them as an RLDS directory, without TensorFlow.

An arm of seven joints waits a few steps, then moves to one of four coloured blocks on a table.
"""

import functools
import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg

JOINTS = 7
BLOCKS = {"red": (200, 40, 40), "green": (40, 170, 60), "blue": (50, 70, 210), "white": (240,) * 3}
_CELLS = 16  # The camera shows the hand on a grid, so that each picture is encoded only once.
_POSES = np.random.default_rng(0).uniform(0.1, 0.9, (len(BLOCKS), JOINTS))


def write_demo(
    folder: Path,
    *,
    name: str = "demo_robot",
    episodes: int = 12,
    steps: tuple[int, int] = (20, 40),
    image_size: int = 64,
    shards: int = 2,
    seed: int = 0,
) -> Path:
    """Writes the split "train" to `folder/name/1.0.0`, and returns that directory.

    `steps` is the least and the greatest length of an episode.
    """
    import headrace as hr  # not at the top, as benchmarks of other libraries import this module

    directory = folder / name / "1.0.0"
    directory.mkdir(parents=True)
    parts = np.array_split(np.arange(episodes), min(shards, episodes))
    for shard, numbers in enumerate(parts):
        records = (_record(n, steps, image_size, seed) for n in numbers.tolist())
        hr.write_tfrecord(
            records, directory / f"{name}-train.tfrecord-{shard:05}-of-{len(parts):05}"
        )
    split = {"name": "train", "shardLengths": [str(len(part)) for part in parts]}
    info = {"name": name, "version": "1.0.0", "fileFormat": "tfrecord", "splits": [split]}
    (directory / "dataset_info.json").write_text(json.dumps(info, indent=2))
    (directory / "features.json").write_text(json.dumps(_features(image_size), indent=2))
    return directory


@contextmanager
def given_or_demo() -> Iterator[Path]:
    """The directory named on the command line, or else a made-up one for the time being."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(sys.argv[1]) if len(sys.argv) > 1 else write_demo(Path(folder))


def make_episode(
    number: int, *, steps: tuple[int, int], image_size: int, seed: int = 0
) -> dict[str, Any]:
    """The columns of one episode, by path: arrays, and lists of bytes for pictures and text."""
    rng = np.random.default_rng([seed, number])
    task, length = number % len(BLOCKS), rng.integers(steps[0], steps[1] + 1)
    t = np.arange(length)
    start, wait = rng.random(JOINTS), rng.integers(1, 4)
    progress = np.clip((t - wait) / max(length - 1 - wait, 1), 0, 1)[:, None]
    tremor = rng.normal(0, 0.002, (length, JOINTS)) * (progress > 0)
    state = (start + progress * (_POSES[task] - start) + tremor).astype(np.float32)
    is_last = t == length - 1
    return {
        "observation/image": [_picture(image_size, *cell) for cell in _cells(state).tolist()],
        "observation/state": state,
        "action": np.diff(state, axis=0, append=state[-1:]),
        "language_instruction": [f"reach the {list(BLOCKS)[task]} block".encode()] * length,
        "reward": is_last.astype(np.float32),
        "is_first": t == 0,
        "is_last": is_last,
        "is_terminal": is_last,
    }


def _cells(poses: np.ndarray) -> np.ndarray:
    return np.clip(poses[:, :2] * _CELLS, 0, _CELLS - 1).astype(int)


@functools.cache
def _picture(size: int, hand_row: int, hand_column: int) -> bytes:
    """The grain makes it as large, and as slow to decode, as a frame of a real robot's camera."""
    rng = np.random.default_rng([hand_row, hand_column])
    y, x = np.mgrid[:size, :size] * _CELLS / size
    wood = 25 * np.sin(3 * y + 2 * np.sin(x)) + rng.normal(0, 3, (size, size))
    pixels = wood[..., None] + (150, 115, 80)
    places = [*_cells(_POSES), (hand_row, hand_column)]
    for (row, column), colour in zip(places, [*BLOCKS.values(), (20, 20, 20)], strict=True):
        pixels[np.maximum(abs(y - row - 0.5), abs(x - column - 0.5)) < 1] = colour
    pixels = pixels.clip(0, 255).astype(np.uint8)
    return simplejpeg.encode_jpeg(pixels, quality=95, colorsubsampling="420")


def _record(number: int, steps: tuple[int, int], image_size: int, seed: int) -> dict[str, Any]:
    columns = make_episode(number, steps=steps, image_size=image_size, seed=seed)
    return {"episode_metadata": {"episode_id": number}, "steps": columns}


def _features(image_size: int) -> dict[str, Any]:
    def feature(python_class: str, **body: Any) -> dict[str, Any]:
        return {"pythonClassName": f"tensorflow_datasets.core.features.{python_class}", **body}

    def group(**features: Any) -> dict[str, Any]:
        return feature("features_dict.FeaturesDict", featuresDict={"features": features})

    def layout(dtype: str, *shape: int) -> dict[str, Any]:
        return {"shape": {"dimensions": list(map(str, shape))} if shape else {}, "dtype": dtype}

    def tensor(dtype: str, *shape: int) -> dict[str, Any]:
        python_class = "tensor_feature.Tensor" if shape else "scalar.Scalar"
        return feature(python_class, tensor=layout(dtype, *shape) | {"encoding": "none"})

    jpeg = layout("uint8", image_size, image_size, 3) | {"encodingFormat": "jpeg"}
    step = group(
        observation=group(
            image=feature("image_feature.Image", image=jpeg), state=tensor("float32", JOINTS)
        ),
        action=tensor("float32", JOINTS),
        language_instruction=feature("text_feature.Text", text={}),
        reward=tensor("float32"),
        **dict.fromkeys(["is_first", "is_last", "is_terminal"], tensor("bool")),
    )
    return group(
        steps=feature("dataset_feature.Dataset", sequence={"feature": step, "length": "-1"}),
        episode_metadata=group(episode_id=tensor("int32")),
    )
