"""`hr.tfds` against what TFDS reads, and on directories as people have them."""

import io
import json
import pickle
import wave
import zlib

import numpy as np
import pytest
from support import assert_same, load
from tfds_files import (
    FIXTURES,
    SAMPLES,
    assert_as_tfds_reads,
    by_path,
    copied,
    edit_json,
    expected,
    feature,
    group,
    image,
    needs_samples,
    picture,
    sequence,
    shards_in,
    tensor,
    write_dataset,
)

import headrace as hr
from headrace.formats.tfds.schema import leaves_of

IDS = group(id=tensor("int64"))


def ids(dataset):
    return [int(record["id"]) for record in dataset]


def one_record(folder, features, record, **options):
    return hr.tfds(write_dataset(folder, group(**features), [record]), **options)[0]


def test_every_kind_of_feature_reads_as_in_tfds():
    records = hr.tfds(FIXTURES / "kinds")
    for number, (record, noted) in enumerate(zip(records, expected("kinds")["train"], strict=True)):
        got = by_path(record)
        assert got.pop("dataset/x").tolist() == [s["x"]["values"][0] for s in noted.pop("dataset")]
        if number % 2 == 0:  # TFDS fills in a number that looks like data
            assert (got.pop("optional"), noted.pop("optional")["values"]) == (None, [-(2**31)])
        assert got.keys() == noted.keys()
        for path in noted:
            assert_as_tfds_reads(got[path], noted[path], path)


def test_the_types_of_a_record():
    record = hr.tfds(FIXTURES / "kinds")[2]
    assert (record["text"], record["binary"]) == ("grüß grüß ", b"\xff\x00\x01" * 3)
    assert (type(record["label"]), type(record["zlib_scalar"])) == (np.int64, np.int32)
    assert "a/b" in record
    assert record["video"].shape == (3, 3, 4, 3)
    assert [row.shape for row in record["nested"]] == [(0,), (1,)]
    assert all(v.flags.writeable for v in by_path(record).values() if isinstance(v, np.ndarray))


def test_the_same_records_in_every_mode(executor):
    records = hr.tfds(FIXTURES / "kinds").shuffle().repeat(2)
    assert_same(load(records, **executor), list(records))
    assert_same(list(pickle.loads(pickle.dumps(records))), list(records))


def test_files_can_stay_encoded(tmp_path):
    features = {"image": image(8, 8, 3), "video": feature("Video", shape=[None, 8, 8, 3])}
    stored = {"image": picture(1), "video": [picture(2), b"broken\0"]}
    record = one_record(tmp_path, features, stored, decode=False)
    assert (record["image"], record["video"].tolist()) == (stored["image"], stored["video"])


# TFDS reads the first two as nothing and as the rest of a shard, and refuses the last.
DIFFERENT = {"train[2shard]": "ValueError", "train[5:3]": "ValueError", "train[:]": [*range(25)]}


@pytest.mark.parametrize(("split", "answer"), (expected("splits") | DIFFERENT).items())
def test_split_strings_choose_what_tfds_does(split, answer):
    if isinstance(answer, str):
        with pytest.raises(ValueError, match=split.partition("[")[0]):
            hr.tfds(FIXTURES / "splits", split)
        return
    records = hr.tfds(FIXTURES / "splits", split)
    assert (len(records), ids(records)) == (len(answer), answer)
    assert ids(records[::-1]) == answer[::-1] == ids(load(records[::-1], workers=0))


def test_a_buffered_shuffle_permutes_the_shards_and_reads_each_in_order(tmp_path, executor):
    shards = [[{"id": 2 * i}, {"id": 2 * i + 1}] for i in range(12)]
    shuffled = hr.tfds(write_dataset(tmp_path, IDS, *shards)).shuffle(buffer=1)
    order = ids(shuffled)
    assert sorted(order) == list(range(24)) != order
    assert order[1::2] == [first + 1 for first in order[::2]]
    assert ids(load(shuffled, **executor)) == order


def test_the_latest_finished_version_of_the_default_configuration(tmp_path):
    for number, folder in enumerate(["a/1.9.0", "a/1.10.0", "a/incomplete.X_2.0.0", "b/3.0.0"]):
        write_dataset(tmp_path / folder, IDS, [{"id": number}])
    assert ids(hr.tfds(tmp_path / "a")) == [1]
    assert ids(hr.tfds(f"{tmp_path}/a/1.9.0/")) == [0]
    with pytest.raises(ValueError, match="several datasets or configurations: a, b"):
        hr.tfds(tmp_path)
    (tmp_path / ".config").mkdir()
    (tmp_path / ".config" / "metadata.json").write_text('{"default_config_name": "b"}')
    assert ids(hr.tfds(tmp_path)) == [3]


def test_metadata_as_other_tools_write_it(tmp_path):
    write_dataset(tmp_path, IDS, [{"id": 1, "unlisted": b"x"}], [], [{"id": 2}])
    for number, shard in enumerate(shards_in(tmp_path)):
        shard.rename(tmp_path / f"part{number:05}.00003")
    (tmp_path / "features.json").unlink()
    template = "part{SHARD_INDEX}.{NUM_SHARDS}"
    info = {"name": "other", "features": IDS, "file_format": "parquet"}
    info["alternative_file_formats"] = ["tfrecord"]
    info["splits"] = [{"name": "train", "shard_lengths": [1, 0, 1], "filepath_template": template}]
    (tmp_path / "dataset_info.json").write_text(json.dumps(info), encoding="utf-8-sig")
    assert ids(hr.tfds(tmp_path)) == [1, 2]


def test_shards_outside_the_split_string_need_not_be_there(tmp_path):
    directory = copied("splits", tmp_path)
    shards_in(directory)[-1].unlink()
    assert ids(hr.tfds(directory, "train[:1shard] + dev-2[:1]")) == [*range(12), 100]


def test_a_split_with_no_records(executor):
    assert load(hr.tfds(FIXTURES / "splits", "train[25:]"), **executor) == []
    assert load(hr.steps(hr.rlds(FIXTURES / "episodes", "train[:0]")), **executor) == []


def test_a_field_may_be_called_features_or_type(tmp_path):
    for name in ("features", "type", "content"):
        assert one_record(tmp_path / name, {name: tensor("int32")}, {name: 3}) == {name: 3}


def test_the_spelling_in_between(tmp_path):
    directory = copied("kinds", tmp_path)

    def wrap(document):
        inner = document.pop("featuresDict")
        dataset = inner["features"]["dataset"]
        content = {"feature": group(x=tensor("int32")), "length": None}
        dataset["jsonFeature"] = {"json": json.dumps(content)}
        del dataset["sequence"]
        document |= {"type": document.pop("pythonClassName"), "content": json.dumps(inner)}

    edit_json(directory / "features.json", wrap)
    assert_same(list(hr.tfds(directory)), list(hr.tfds(FIXTURES / "kinds")))


def test_missing_text_is_none_and_tokens_are_numbers(tmp_path):
    features = {"text": feature("Text"), "tokens": feature("Text", use_encoder=True)}
    record = one_record(tmp_path, features, {"tokens": [5, 6]})
    assert_same(record, {"text": None, "tokens": np.array([5, 6])})


def test_images_get_the_declared_channels_and_keep_their_own_sizes(tmp_path):
    features = {
        "grey": image(8, 8, 1),
        "rgb": image(8, 8, 3),
        "all": sequence(image(None, None, 3)),
    }
    stored = {"grey": picture(9), "rgb": picture(9, mode="L"), "all": [picture(9, 4), picture(9)]}
    record = one_record(tmp_path, features, stored)
    shapes = [each.shape for each in (record["grey"], record["rgb"], *record["all"])]
    assert shapes == [(8, 8, 1), (8, 8, 3), (4, 4, 3), (8, 8, 3)]
    assert (record["grey"] == 9).all()
    assert (record["rgb"] == 9).all()


def test_tensors_with_no_values(tmp_path):
    features = {
        "fixed": tensor("int32", 0, 3),
        "unknown": tensor("float32", None, 3),
        "zlib": tensor("int8", None, encoding="zlib"),
    }
    record = one_record(
        tmp_path, features, {"fixed": [], "unknown": None, "zlib": zlib.compress(b"")}
    )
    assert [each.shape for each in record.values()] == [(0, 3), (0, 3), (0,)]


def wav(samples, size):
    file = io.BytesIO()
    with wave.open(file, "wb") as out:
        out.setparams((1, size, 8000, 0, "NONE", ""))
        out.writeframes(b"".join(s.to_bytes(size, "little", signed=size > 1) for s in samples))
    return file.getvalue()


@pytest.mark.parametrize(
    ("size", "stored", "samples"), [(1, [0, 255], [-128, 127]), (3, [-2, 3], [-512, 768])]
)
def test_wav_files_of_other_widths(tmp_path, size, stored, samples):
    features = {"sound": feature("Audio", lazy_decode=True)}
    assert one_record(tmp_path, features, {"sound": wav(stored, size)})["sound"].tolist() == samples


def test_flac_files(tmp_path):
    av = pytest.importorskip("av")
    samples = np.random.default_rng(0).integers(-9000, 9000, (5000, 2), np.int16)
    file = io.BytesIO()
    with av.open(file, "w", format="flac") as container:
        stream = container.add_stream("flac", rate=8000, layout="stereo")
        frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), "s16", "stereo")
        frame.sample_rate = 8000
        container.mux(stream.encode(frame) + stream.encode(None))
    features = {"sound": feature("Audio", lazy_decode=True, shape=[None, 2], dtype="int16")}
    assert_same(one_record(tmp_path, features, {"sound": file.getvalue()})["sound"], samples)


@needs_samples
def test_every_real_schema_opens(tmp_path):
    schemas = sorted(SAMPLES.glob("features_json/**/features.json"))
    assert len(schemas) >= 12
    for number, path in enumerate(schemas):
        directory = write_dataset(tmp_path / str(number), json.loads(path.read_text()), [])
        assert len(hr.tfds(directory)) == 0
        if "steps" in path.read_text():
            assert len(hr.rlds(directory)) == 0


@needs_samples
@pytest.mark.parametrize(
    ("name", "path", "described"),
    [
        ("robomimic_ph", "steps/states", ((None,), "zlib", "float64", (32,))),
        ("youtube_vis", "tracks/segmentations", ((None, None), "image", "uint8", (None, None, 1))),
        ("abstract_reasoning", "context", ((8,), "image", "uint8", (160, 160, 1))),
        ("accentdb", "audio", ((), "none", "int64", (None,))),
    ],
)
def test_real_features_of_each_spelling(name, path, described):
    [file] = SAMPLES.glob(f"features_json/*/{name}/**/features.json")
    [leaf] = [x for x in leaves_of(json.loads(file.read_text())) if "/".join(x.names) == path]
    assert (leaf.levels, leaf.storage, leaf.dtype, leaf.shape) == described
