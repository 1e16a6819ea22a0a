"""Files that other programs wrote, against what TensorFlow and protobuf read from them."""

import json
import os
import runpy
from pathlib import Path

import pytest
from tfrecord_checks import read_every_way

import headrace as hr

if "HEADRACE_SAMPLES" not in os.environ:
    pytest.skip("HEADRACE_SAMPLES names no folder of sample files", allow_module_level=True)

SAMPLES = Path(os.environ["HEADRACE_SAMPLES"])
EXPECTED = json.loads((SAMPLES / "expected.json").read_text())
NAMES = sorted(
    str(path.relative_to(SAMPLES)) for path in (SAMPLES / "tfrecord").rglob("*") if path.is_file()
)
EXAMPLES = [name for name in NAMES if EXPECTED[name]["kind"] != "other"]
digest = runpy.run_path(str(SAMPLES / "digest.py"))["digest"]


@pytest.mark.parametrize("name", NAMES)
def test_payloads(name):
    dataset = hr.tfrecord(SAMPLES / name, raw=True)
    assert digest(list(dataset)) == EXPECTED[name]["payloads"]
    assert isinstance(dataset, hr.Indexed) == (EXPECTED[name]["compression"] == "none")
    if isinstance(dataset, hr.Indexed):
        assert (
            len(read_every_way(hr.tfrecord(SAMPLES / name, raw=True))) == EXPECTED[name]["records"]
        )


@pytest.mark.parametrize("name", EXAMPLES)
def test_features_with_and_without_a_spec(name):
    lists = EXPECTED[name].get("feature_lists", {})
    expected = {
        **EXPECTED[name]["features"],
        **{
            f"feature_lists/{key}" if key in EXPECTED[name]["features"] else key: answer
            for key, answer in lists.items()
        },
    }
    rows = list(hr.tfrecord(SAMPLES / name))
    keys = {key for row in rows for key in row}
    assert {key: digest(row.get(key, []) for row in rows) for key in keys} == expected

    features = {}
    for key in keys:
        arrays = [a for row in rows for a in (row.get(key, []) if key in lists else [row.get(key)])]
        dtype = next((a.dtype for a in arrays if a is not None and a.dtype != bool), "int64")
        shape = (None, None) if key in lists else (None,)
        features[key] = hr.Feature("bytes" if dtype == "object" else dtype, shape)
    rows = list(hr.tfrecord(SAMPLES / name, features))
    assert {key: digest(row[key] for row in rows) for key in keys} == expected


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        ("array_record/grain/*", "ArrayRecord"),
        ("parquet/tfx/*", "Parquet"),
        ("hdf5/guda/*", "HDF5"),
        ("jsonl/maxtext/*", "JSON"),
        ("webdataset/webdataset/*.tar", "tar archive"),
        ("webdataset/webdataset/*.tgz", "tar archive"),
        ("tfrecord/grain/*", "raw=True"),
        ("tfrecord/nucleus/*", "raw=True"),
    ],
)
def test_other_formats_are_named(pattern, words):
    with pytest.raises(hr.DataError, match=words):
        list(hr.tfrecord(SAMPLES / pattern))
