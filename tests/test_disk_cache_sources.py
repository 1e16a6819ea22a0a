"""`cache(path)` after each file source: it notices changed files, and keeps media encoded."""

import os
import pickle
import shutil
import sys
import wave
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
import table_files
import tar_files
import tfds_files
from pipelines import tfrecords
from support import assert_same, load
from tfds_files import feature, group, image, picture, sequence

import headrace as hr

sys.path.append(str(Path(__file__).parent / "episodes"))
import hdf5_files
import lerobot_files
import zarr_files

TOP = "observations/images/top"


def once(write):
    """The files are written at the first call, and a new dataset is made at each."""

    def made(folder):
        path = folder / "data"
        if not path.exists():
            write(path)
        return path

    return made


def sound(length):
    file = BytesIO()
    with wave.open(file, "wb") as out:
        out.setparams((1, 2, 8000, length, "NONE", ""))
        out.writeframes(np.arange(length, dtype="<i2").tobytes())
    return file.getvalue()


def write_uneven_media(path):
    voice = feature("Audio", dtype="int64", shape=[None], lazyDecode=True)
    steps = group(view=image(None, None, 3), voice=voice, burst=sequence(image(8, 8, 3), 2))
    record = {
        "steps/view": [picture(9, 8, "PNG"), picture(70, 16), picture(200, 16)],
        "steps/voice": [sound(3), sound(5), sound(5)],
        "steps/burst/ragged_flat_values": [picture(10 * i) for i in range(6)],
        "steps/burst/ragged_row_lengths_0": [2, 2, 2],
    }
    tfds_files.write_dataset(path, group(steps=sequence(steps)), [record, record])


def write_compressed_aloha(path):
    stored = list(map(hdf5_files.encode, hdf5_files.write_aloha(path, 3)[TOP]))
    hdf5_files.edit(path, {TOP: hdf5_files.padded(stored), "compress_len": np.ones((3, 3))})


robot = once(lambda path: tfds_files.write_robot(path, [3, 2], [4]))
records = once(lambda path: (path.mkdir(), tfrecords(path)))
zipped = once(lambda path: (path.mkdir(), tfrecords(path, "gzip")))


def lerobot(version):
    write = once(lambda path: lerobot_files.write_dataset(path, version, [5, 0, 4]))
    return lambda folder: hr.lerobot(write(folder))


def hdf5(write):
    return lambda folder: hr.hdf5_episodes(once(write)(folder))


def zarr(write):
    return lambda folder: hr.zarr_episodes(once(lambda path: write(path, [3, 2]))(folder))


EPISODES = {
    "rlds": lambda folder: hr.rlds(robot(folder)),
    "rlds, uneven": lambda folder: hr.rlds(once(write_uneven_media)(folder)),
    "lerobot 2": lerobot("v2.1"),
    "lerobot 3": lerobot("v3.0"),
    "hdf5": hdf5(lambda path: hdf5_files.write_robomimic(path, [3, 2])),
    "hdf5, compressed": hdf5(write_compressed_aloha),
    "hdf5, one observation more": hdf5(lambda path: hdf5_files.write_minari(path, [3, 2])),
    "zarr": zarr(zarr_files.write_buffer),
    "zarr, zipped": zarr(zarr_files.write_zipped_buffer),
}
SOURCES = {
    **EPISODES,
    "tfds": lambda folder: hr.tfds(robot(folder)),
    "tfrecord": lambda folder: hr.tfrecord(records(folder) / "*"),
    "tfrecord, compressed": lambda folder: hr.tfrecord(zipped(folder) / "*"),
    "tfrecord, remote": tar_files.remote_records,
    "files, remote": lambda folder: hr.files(f"local://{records(folder)}/*"),
    "webdataset": tar_files.shards,
    "parquet": table_files.parquets,
    "array_record": table_files.array_records,
    "csv": table_files.csvs,
    "jsonl": table_files.jsonls,
    "text": table_files.texts,
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_cache_follows_the_files_of_its_source(source, tmp_path):
    inputs, path = tmp_path / "inputs", tmp_path / "cache/data.cache"
    inputs.mkdir()

    def version(dataset):
        len(dataset.cache(path.parent))
        return path.read_bytes()[:64]

    first, used = version(SOURCES[source](inputs)), SOURCES[source](inputs)
    assert_same(list(used.cache(path.parent)), list(used))
    if isinstance(used, hr.Indexed):
        load(used[::-1], workers=0)
    assert version(used) == first
    versions = {first}
    for file in sorted(inputs.rglob("*")):
        if file.is_file() and file.suffix != ".json" and "meta" not in file.parts:
            os.utime(file, (1, 1))
            new = version(SOURCES[source](inputs))
            assert new not in versions or not file.stat().st_size, file
            versions.add(new)
    assert len(versions) > 1


def test_a_sources_options_count(tmp_path):
    features = [{"id": hr.Feature(dtype)} for dtype in ("int64", "int32")]
    for dataset in (
        *(hr.tfrecord(records(tmp_path) / "*", each) for each in features),
        *(hr.tfds(tfds_files.FIXTURES / "splits", split) for split in ("train[:2]", "train[1:3]")),
    ):
        assert_same(list(dataset.cache(tmp_path / "cache")), list(dataset))


def rearranged(episode):
    return hr.stitch([episode[::-1], episode[:1], episode[[0, 0]]]) if len(episode) else episode


@pytest.mark.parametrize("source", EPISODES)
def test_episodes_need_their_files_no_more_and_stay_encoded(source, tmp_path, monkeypatch):
    episodes = EPISODES[source](tmp_path)
    episodes = hr.concat([episodes, episodes.map(rearranged)])
    expected = [(episode.meta, list(episode)) for episode in episodes]
    kinds = [[type(episode[path]) for path in episode.paths] for episode in episodes]
    encoded = {}
    for path in episodes[0].paths:
        column = getattr(episodes[0][path], "_column", None)
        if getattr(getattr(column, "base", column), "encoding", None):
            encoded[path] = list(episodes[-1][path].encoded)
    assert encoded or source in ("hdf5", "zarr", "zarr, zipped")
    with monkeypatch.context() as patch:
        patch.setattr("headrace.episodes.lerobot.video.read_frames", None)
        cached = episodes.cache(tmp_path / "cache").map(lambda e: e[:]).cache(tmp_path / "again")
        len(cached)
    (shutil.rmtree if (tmp_path / "data").is_dir() else os.unlink)(tmp_path / "data")
    for got in (list(cached), load(cached, workers=1)):
        assert_same([(episode.meta, list(episode)) for episode in got], expected)
        assert [[type(episode[path]) for path in episode.paths] for episode in got] == kinds
        assert {path: list(got[-1][path].encoded) for path in encoded} == encoded


def test_cached_frames_travel_as_references_and_feed_steps(tmp_path):
    episodes = hr.rlds(tfds_files.write_robot(tmp_path / "robot", [40, 9]))
    cached = episodes.cache(tmp_path / "cache")
    assert len(pickle.dumps(cached[0].keep("image"))) < 2000
    offsets = {"image": [-1, 0], "action": range(3)}
    samples = (hr.steps(each, offsets).shuffle().batch(8) for each in (cached, episodes))
    assert_same(load(next(samples), workers=2), list(next(samples)))
