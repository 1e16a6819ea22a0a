"""Prepared TFDS directories for tests: those that TFDS wrote, and ones made to order."""

import io
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tfrecord_writer import example, write_tfrecord

FIXTURES = Path(__file__).parent / "fixtures" / "tfds"
SAMPLES = Path(os.environ.get("HEADRACE_SAMPLES", "/nonexistent"))
PACKAGE = "tensorflow_datasets.core.features"

needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="HEADRACE_SAMPLES is not set")


def expected(name):
    return json.loads((FIXTURES / name / "expected.json").read_text())


def copied(name, folder):
    return Path(shutil.copytree(FIXTURES / name / "1.0.0", folder / name / "1.0.0"))


def shards_in(directory):
    return sorted(directory.glob("*.tfrecord-*"))


def edit_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def by_path(tree, prefix=""):
    if not isinstance(tree, dict):
        return {prefix[:-1]: tree}
    return {k: v for name in tree for k, v in by_path(tree[name], f"{prefix}{name}/").items()}


def assert_as_tfds_reads(got, noted, path):
    """`noted` is an array as write_fixtures.py notes it, or a list of such."""
    if isinstance(noted, list):
        assert len(got) == len(noted), path
        for pair in zip(got, noted, strict=True):
            assert_as_tfds_reads(*pair, path)
        return
    if isinstance(got, list):  # rows of which TFDS has made one array, as they are equally long
        got = np.array(got) if got else np.empty(noted["shape"], noted["dtype"])
    array = np.asarray(got, object if noted["dtype"] == "bytes" else None)
    assert list(array.shape) == noted["shape"], path
    values = array.ravel().tolist()
    if noted["dtype"] == "bytes":
        stored = [value.encode() if isinstance(value, str) else value for value in values]
        assert [value.decode("latin-1") for value in stored] == noted["values"], path
        return
    assert array.dtype.name == noted["dtype"].replace("bfloat16", "float32"), path
    if path.endswith(("jpeg", "either_codec")):  # TensorFlow's default DCT is an approximate one
        assert np.abs(np.subtract(values, noted["values"])).max() <= 8, path
    else:
        np.testing.assert_array_equal(array.ravel(), np.array(noted["values"], array.dtype), path)


def feature(name, **content):
    """In the old spelling, which is the shortest."""
    return {"type": f"{PACKAGE}.module.{name}", "content": content}


def tensor(dtype, *shape, **options):
    return feature("Tensor", dtype=dtype, shape=shape, **options)


def image(*shape, dtype="uint8"):
    return feature("Image", dtype=dtype, shape=shape)


def group(**features):
    return {"type": f"{PACKAGE}.module.FeaturesDict", "content": features}


def sequence(inner, length=None):
    return feature("Sequence", feature=inner, length=length)


def picture(level, size=8, kind="JPEG", mode="RGB"):
    file = io.BytesIO()
    Image.new("L", (size, size), level).convert(mode).save(file, kind)
    return file.getvalue()


def write_dataset(directory, features, *shards, name="toy"):
    """Each shard is a list of records: dicts by key, or payloads."""
    directory.mkdir(parents=True, exist_ok=True)
    for number, records in enumerate(shards):
        payloads = [each if isinstance(each, bytes) else example(each) for each in records]
        write_tfrecord(
            directory / f"{name}-train.tfrecord-{number:05}-of-{len(shards):05}", payloads
        )
    split = {"name": "train", "shardLengths": [str(len(records)) for records in shards]}
    (directory / "dataset_info.json").write_text(json.dumps({"name": name, "splits": [split]}))
    (directory / "features.json").write_text(json.dumps(features))
    return directory


ROBOT = group(
    steps=sequence(group(image=image(8, 8, 3), action=tensor("float32", 2), t=tensor("int64"))),
    id=tensor("int32"),
)


def robot_record(number, length):
    """Step `t` has a frame of grey level `t`, and the action `(number, t)`."""
    t = np.arange(length)
    return {
        "steps/image": [picture(level) for level in range(length)],
        "steps/action": np.stack([np.full(length, number), t], 1).astype("f4"),
        "steps/t": t,
        "id": number,
    }


def write_robot(directory, *shards):
    """Each shard is a list of the lengths of its episodes."""
    numbers = iter(range(10**6))
    records = [[robot_record(next(numbers), length) for length in each] for each in shards]
    return write_dataset(directory, ROBOT, *records)
