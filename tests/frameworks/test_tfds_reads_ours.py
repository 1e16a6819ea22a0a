"""TFDS itself reads what `write_rlds` writes."""

import numpy as np
import pytest
from tfds_files import SAMPLES, by_path, needs_samples
from written_cases import CAMERA, of_every_kind, with_odd_columns

import headrace as hr

tfds = pytest.importorskip("tensorflow_datasets")


@pytest.fixture(autouse=True)
def no_cloud(monkeypatch):
    from tensorflow_datasets.core.utils import gcs_utils

    monkeypatch.setattr(gcs_utils, "_is_gcs_disabled", True)


def assert_equal_steps(record, episode, jpegs):
    steps = [dict(by_path(step)) for step in tfds.as_numpy(record["steps"])]
    assert len(steps) == len(episode)
    assert [step.pop("is_first") for step in steps] == [True] + [False] * (len(steps) - 1)
    assert [step.pop("is_last") for step in steps] == [False] * (len(steps) - 1) + [True]
    for path in set(episode.paths) - {"is_first", "is_last"}:
        for step, expected in zip(steps, episode[path], strict=True):
            got, expected = np.asarray(step[path]), np.asarray(expected)
            assert got.shape == expected.shape, path
            if expected.dtype.kind in "OSU":
                assert list(map(as_bytes, got.flat)) == list(map(as_bytes, expected.flat))
            elif path in jpegs:  # TensorFlow decodes them with less accurate arithmetic.
                assert np.abs(got - expected.astype(int)).mean() < 2
            else:
                assert got.dtype == expected.dtype and np.array_equal(got, expected), path


def as_bytes(text):
    return text.encode() if isinstance(text, str) else bytes(text)


def test_every_kind_of_column(tmp_path):
    parts = [with_odd_columns(of_every_kind(number, 3 + number)) for number in range(3)]
    episodes = [parts[0], parts[1][1:], hr.stitch([parts[2], parts[0][:2]])]
    folder = hr.write_rlds(episodes, tmp_path / "my_robot/1.0.0", shards=2)
    hr.write_rlds(episodes[1:2], folder, split="val")
    in_order = tfds.ReadConfig(interleave_cycle_length=1)
    splits, info = tfds.load("my_robot", data_dir=tmp_path, read_config=in_order, with_info=True)
    assert {name: each.num_examples for name, each in info.splits.items()} == {"train": 3, "val": 1}
    records = [*splits["train"], *splits["val"]]
    for record, episode in zip(records, [*episodes, episodes[1]], strict=True):
        assert_equal_steps(record, episode, [CAMERA])
        assert record["about"]["score"].numpy() == episode.meta["about"]["score"]
        assert record["lengths"].numpy().tolist() == episode.meta["lengths"]


@needs_samples
def test_the_bridge_sample_after_lerobot(tmp_path):
    bridge = hr.rlds(SAMPLES / "tfds/octo/bridge_dataset")[:3]
    there = hr.lerobot(hr.write_lerobot(list(bridge), tmp_path / "there", fps=5))
    builder = tfds.builder_from_directory(hr.write_rlds(list(there), tmp_path / "back"))
    for record, given, between in zip(builder.as_dataset("train"), bridge, there, strict=True):
        cameras = [path for path in given.paths if "image" in path]
        video = {path: between[path.replace("/", ".")] for path in cameras}
        assert_equal_steps(record, given.replace(video), [])
