"""Damaged and mistaken TFDS directories: each error says what, where, and the fix."""

import gzip
import json
import random
import zlib

import numpy as np
import pytest
from support import full_text, load, until_error
from tfds_files import (
    FIXTURES,
    ROBOT,
    copied,
    edit_json,
    feature,
    group,
    image,
    picture,
    robot_record,
    sequence,
    shards_in,
    tensor,
    write_dataset,
    write_robot,
)
from tfrecord_writer import frame

import headrace as hr

READERS = pytest.mark.parametrize("read", [hr.tfds, hr.rlds])


def says(call, *parts, kind=hr.DataError):
    with pytest.raises(kind) as caught:
        call()
    for part in parts:
        assert part in full_text(caught.value)


def set_lengths(directory, lengths):
    edit_json(
        directory / "dataset_info.json", lambda d: d["splits"][0].update(shardLengths=lengths)
    )


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


@READERS
def test_mistaken_arguments(read, tmp_path):
    directory = write_robot(tmp_path / "toy", [1])
    says(lambda: read(directory, "val"), "toy has no split 'val'", "'train'", kind=ValueError)
    says(lambda: read(directory, "train[:2]"), "beyond", "1 records", kind=ValueError)
    says(lambda: read(directory, ["train"]), "train+test", "list", kind=TypeError)
    says(
        lambda: read(tmp_path / "no"), "no folder", "Nothing is downloaded", kind=FileNotFoundError
    )
    says(lambda: read(shards_in(directory)[0]), f"Give {directory}", kind=NotADirectoryError)
    says(lambda: read([directory]), "folder", "list", kind=TypeError)
    (tmp_path / "new" / "incomplete.ABC_1.0.0").mkdir(parents=True)
    says(lambda: read(tmp_path / "new"), "has not finished", kind=FileNotFoundError)


def test_episodes_of_what_is_not_rlds():
    says(lambda: hr.rlds(FIXTURES / "splits"), "not an RLDS dataset", "are id", "hr.tfds")


def test_an_unknown_path_suggests_the_nearest(tmp_path):
    episodes = hr.rlds(write_robot(tmp_path, [2]))
    says(lambda: episodes[0]["acton"], "Did you mean 'action'?")
    says(lambda: len(hr.steps(episodes, {"steps/action": 0})), "Did you mean 'action'?")


@READERS
def test_a_missing_shard(read, tmp_path):
    missing = shards_in(write_robot(tmp_path, [1], [1], [1]))[1]
    missing.unlink()
    says(lambda: read(tmp_path), "toy, split 'train'", str(missing), "train[:1shard]")


@READERS
@pytest.mark.parametrize("claimed", [1, 3])
def test_a_count_that_contradicts_the_metadata(read, claimed, tmp_path, executor):
    set_lengths(write_robot(tmp_path, [1], [1, 1], [1]), [1, claimed, 1])
    with read(tmp_path).prefetch(**executor) as loader:
        before, error = until_error(loader)
    assert (len(before), type(error)) == (1, hr.DataError)
    assert f"{shards_in(tmp_path)[1]} {claimed} records, but it has 2" in str(error)
    assert len(list(read(tmp_path).skip_errors(9))) == 2


@READERS
def test_records_in_a_shard_that_should_be_empty(read, tmp_path):
    set_lengths(write_robot(tmp_path, [1], [1]), [1, 0])
    says(lambda: read(tmp_path), "0 records, but it has 1")


@READERS
@pytest.mark.parametrize(
    ("spoil", "part"),
    [
        (lambda data: data[:-20], "cut short"),
        (lambda data: data[:100], "cut short"),
        (lambda data: b"", "but it has 0"),
        (gzip.compress, "Decompress it"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_spoilt_shard(read, spoil, part, tmp_path):
    [shard] = shards_in(write_robot(tmp_path, [2, 2]))
    shard.write_bytes(spoil(shard.read_bytes()))
    says(lambda: list(read(tmp_path)), "toy, split 'train'", str(shard), part)


@READERS
def test_a_damaged_record_fails_alone(read, tmp_path, executor):
    shard = shards_in(write_robot(tmp_path, [1], [2, 2, 2]))[1]
    flip(shard, shard.stat().st_size // 2)
    noun = "episode" if read is hr.rlds else "record"
    says(lambda: read(tmp_path)[2], f"{noun} 2:", "record 1 at byte offset", "checksum")
    kept = load(read(tmp_path).skip_errors(1), **executor)
    assert [getattr(each, "meta", each)["id"] for each in kept] == [0, 1, 3]


@READERS
def test_a_record_that_is_no_example(read, tmp_path):
    write_dataset(tmp_path, ROBOT, [b"plain text"])
    says(lambda: read(tmp_path)[0], "expected an Example", "record 0 at byte offset 0")


@pytest.mark.parametrize(
    ("change", "parts"),
    [
        ({"steps/t": [0, 1]}, ["field 't'", "expected 3 stored values", "got 2"]),
        ({"steps/image": [picture(0)]}, ["field 'image'", "expected 3 stored values"]),
        ({"steps/action": np.zeros(7)}, ["field 'action'", "expected 6 stored values"]),
        ({"steps/t": np.zeros(3)}, ["field 't'", "expected integers", "got floats"]),
        ({"steps/t": ...}, ["field 't'", "no such key"]),
        ({"id": [1, 2]}, ["field 'id'", "got 2"]),
    ],
)
def test_an_episode_that_does_not_fit_the_features(change, parts, tmp_path):
    record = {key: v for key, v in (robot_record(1, 3) | change).items() if v is not ...}
    episodes = hr.rlds(write_dataset(tmp_path, ROBOT, [robot_record(0, 3), record]))
    assert len(episodes[0]) == 3
    says(lambda: episodes[1], "toy, split 'train', episode 1", "features.json", *parts)


@pytest.mark.parametrize(
    ("frame", "part"),
    [
        (b"", "Expected an image"),
        (picture(1)[:-30], "cannot be decoded"),
        (picture(1, 4), "(4, 4, 3)"),
        (picture(1, 16), "(16, 16, 3)"),
        (picture(1, 4, "PNG"), "(4, 4, 3)"),
    ],
    ids=["empty", "cut", "small", "large", "small png"],
)
def test_a_bad_frame_names_its_place_and_fails_only_its_samples(frame, part, tmp_path, executor):
    record = robot_record(1, 4)
    record["steps/image"][2] = frame
    episodes = hr.rlds(write_dataset(tmp_path, ROBOT, [robot_record(0, 1)], [record]))
    place, episode = "toy, split 'train', episode 1, step 2, field 'image': ", episodes[1]
    for call in (lambda: episode[2], lambda: list(episode), lambda: episode[1:]["image"][:]):
        says(call, place, part, shards_in(tmp_path)[1].name)
    assert episode["image"].encoded[2] == frame
    says(lambda: hr.tfds(tmp_path)[1], "record 1, step 2, field 'steps/image'", part)
    samples = hr.steps(episodes, {"image": [0], "t": 0})
    says(lambda: load(samples.batch(5), **executor), place)
    assert [values["t"] for values, _ in samples.skip_errors(1)] == [0, 0, 1, 3]


RAGGED = sequence(sequence(tensor("int32")))
DYNAMIC = tensor("uint8", None, None, encoding="zlib")


def ragged(values, lengths):
    return {"x/ragged_flat_values": values, "x/ragged_row_lengths_0": lengths}


@pytest.mark.parametrize(
    ("kind", "stored", "part"),
    [
        (tensor("uint8"), {"x": 256}, "outside its range"),
        (tensor("bool"), {"x": 2}, "outside its range"),
        (tensor("int32", None, 2), {"x": [1, 2, 3]}, "3 values do not make"),
        (tensor("int32", 2, encoding="bytes"), {"x": b"1234"}, "got 4 bytes"),
        (tensor("int32", None, encoding="bytes"), {"x": b"12345"}, "got 5 bytes"),
        (tensor("int32", encoding="zlib"), {"x": b"1234"}, "does not decompress"),
        (tensor("int32", encoding="zlib"), {"x": zlib.compress(b"1234")[:-2]}, "cut short"),
        (tensor("int32", encoding="zlib"), {"x": zlib.compress(bytes(10**6))}, "at most 4 bytes"),
        (DYNAMIC, {"x/value": b"", "x/shape": [2**30, 2**30]}, "claims (1073741824, 1073741824)"),
        (DYNAMIC, {"x/value": b"", "x/shape": [-1, -1]}, "claims (-1, -1)"),
        (DYNAMIC, {"x/value": b"", "x/shape": [1]}, "a shape for each"),
        (RAGGED, ragged([1, 2], [3, -1]), "lengths of its rows"),
        (RAGGED, ragged([1, 2], [1, 2]), "expected 3 stored values"),
        (RAGGED, ragged([], [2**62, 2**62, 2**62, 2**62]), "it claims"),
        (sequence(sequence(tensor("int32"), 2)), ragged([1], [1]), "lengths of its rows"),
        (sequence(tensor("int32"), 2), {"x": [1, 2, 3]}, "expected 2 stored values"),
        (sequence(tensor("int32", None)), {"x": [1, 2]}, "no other field tells"),
        (image(None, 4, 3), {"x": picture(0)}, "(8, 8, 3)"),
        (feature("Audio", lazy_decode=True), {"x": b"hello"}, "Expected WAV"),
    ],
)
def test_a_value_that_does_not_fit_its_feature(kind, stored, part, tmp_path):
    records = hr.tfds(write_dataset(tmp_path, group(x=kind), [stored]))
    says(lambda: records[0], "toy, split 'train', record 0", "field 'x'", part)


def test_a_bad_record_after_a_good_one_is_still_found(tmp_path):
    for kind, good, bad in [
        (tensor("int32"), {"x": 1}, {"x": [1, 2]}),
        (RAGGED, ragged([1, 2], [1, 1]), ragged([1, 2], [1, 0])),
    ]:
        before, error = until_error(hr.tfds(write_dataset(tmp_path, group(x=kind), [good, bad])))
        assert (len(before), "record 1, field 'x'" in str(error)) == (1, True)


def test_samples_of_the_episodes_that_are_left(tmp_path, executor):
    [shard] = shards_in(write_robot(tmp_path, [2, 2, 2]))
    flip(shard, shard.stat().st_size // 2)
    says(lambda: load(hr.steps(hr.rlds(tmp_path)), **executor), "episode 1", "skip_errors")
    steps = load(hr.steps(hr.rlds(tmp_path).skip_errors(1)), **executor)
    assert [step["action"].tolist() for step in steps] == [[0, 0], [0, 1], [2, 0], [2, 1]]


def nested(depth):
    return group(x=nested(depth - 1)) if depth else tensor("int32")


@pytest.mark.parametrize(
    ("kind", "part"),
    [
        ({"type": "this.Tensor", "content": {}}, "'this.Tensor' is not one of TFDS's own"),
        ({"pythonClassName": "my.Pose", "jsonFeature": {"json": "{}"}}, "'my.Pose'"),
        (tensor("complex64"), "complex64"),
        (tensor("int32", "wide"), "'wide'"),
        (tensor("int32", None, None), "only as bytes or zlib"),
        (tensor("int32", encoding="lz4"), "'lz4'"),
        (tensor("int64", 2**20, 2**20), "over the limit"),
        (image(8, 8), "(height, width, channels)"),
        (sequence(None), "a feature"),
        (group(**{"\ud800": tensor("int32")}), "valid Unicode"),
        (nested(40), "nested deeper"),
    ],
)
def test_a_feature_that_cannot_be_read(kind, part, tmp_path, capsys):
    write_dataset(tmp_path, group(steps=sequence(group(pose=kind))), [])
    says(lambda: hr.rlds(tmp_path), str(tmp_path / "features.json"), "field 'steps/pose", part)
    assert not capsys.readouterr().out  # importing `this` prints


def test_two_features_with_one_key(tmp_path):
    write_dataset(tmp_path, group(a=group(b=tensor("int32")), **{"a/b": tensor("int32")}), [])
    says(lambda: hr.tfds(tmp_path), "one key, 'a/b'")


@pytest.mark.parametrize("name", ["dataset_info.json", "features.json"])
@pytest.mark.parametrize("text", ["", "[]", "{}", '{"name": ', "[" * 10**5, "<html>Sign in</html>"])
def test_metadata_that_is_something_else(name, text, tmp_path):
    (write_robot(tmp_path, [1]) / name).write_text(text)
    says(lambda: hr.tfds(tmp_path), f"{tmp_path / name}: expected")


@pytest.mark.parametrize(
    ("change", "part"),
    [
        ({"fileFormat": "riegeli"}, "'riegeli' files"),
        ({"splits": [{"name": "train", "numShards": "2"}]}, "no 'shardLengths'"),
        ({"splits": [{"name": "train", "shardLengths": ["-1"]}]}, "'-1'"),
        (
            {"splits": [{"name": "train", "shardLengths": [1], "filepathTemplate": "../x"}]},
            "inside",
        ),
    ],
)
def test_metadata_that_cannot_be_followed(change, part, tmp_path):
    edit_json(write_robot(tmp_path, [1]) / "dataset_info.json", lambda info: info.update(change))
    says(lambda: hr.tfds(tmp_path), "dataset_info.json", part)


def test_no_features_at_all(tmp_path):
    (write_robot(tmp_path, [1]) / "features.json").unlink()
    says(lambda: hr.tfds(tmp_path), "features.json is missing", "hr.tfrecord")


def read_all(directory):
    """Which may raise our own errors only."""
    try:
        list(hr.tfds(directory).skip_errors(9, hr.DataError))
        list(hr.rlds(directory).flat_map(lambda e: [e.meta, *e]).skip_errors(9, hr.DataError))
    except hr.DataError:
        return False
    return True


def test_random_changes_to_the_features(tmp_path):
    path, rng = copied("episodes", tmp_path) / "features.json", random.Random(0)
    original, outcomes = path.read_text(), set()
    odd = [
        None,
        0,
        -1,
        "0",
        "-1",
        "7",
        "",
        "zlib",
        "bytes",
        "string",
        "uint8",
        [],
        {},
        ["-1"],
        True,
    ]
    for _ in range(200):
        branch = document = json.loads(original)
        places = []
        while isinstance(branch, dict | list) and branch:
            keys = list(branch) if isinstance(branch, dict) else range(len(branch))
            key = rng.choice([k for k in keys if k != "pythonClassName"] or keys)
            places.append((branch, key))
            branch = branch[key]
        branch, key = rng.choice(places[-4:])
        branch[key] = rng.choice(odd)
        path.write_text(json.dumps(document))
        outcomes.add(read_all(path.parent))
    assert outcomes == {True, False}


@pytest.mark.long
def test_random_changes_to_a_record(tmp_path):
    directory, rng = copied("episodes", tmp_path), random.Random(0)
    shard = shards_in(directory)[0]
    second = hr.tfrecord(shard, raw=True)[1]
    outcomes = set()
    for _ in range(100):
        payload = bytearray(second)
        payload[rng.randrange(len(payload))] = rng.randrange(256)
        shard.write_bytes(frame(bytes(payload)) + frame(b""))
        outcomes.add(len(list(hr.tfds(directory).skip_errors(2, hr.DataError))))
        read_all(directory)
    assert outcomes == {2, 3}
