"""What is wrong with a Zarr store is said, with its place."""

import json
import pickle
import shutil
import zipfile

import numcodecs
import numpy as np
import pytest
from support import assert_same, load
from zarr_files import IS_ZARR_2, LZ4, group, pack, put, write_buffer

import headrace as hr


@pytest.fixture
def path(tmp_path):
    write_buffer(tmp_path / "a.zarr", [3, 7])
    return tmp_path / "a.zarr"


def assert_fails(path, pattern, **options):
    with pytest.raises(hr.DataError, match=pattern) as caught:
        [(list(episode), episode.meta) for episode in hr.zarr_episodes(path, **options)]
    assert str(path) in str(caught.value)


def change(file, **entries):
    file.write_text(json.dumps(json.loads(file.read_text()) | entries))


@pytest.mark.parametrize(
    ("name", "values", "says"),
    [
        ("meta/episode_ends", [7, 3, 10], "rise.*episode 1 starts at row 7 and ends at 3"),
        ("meta/episode_ends", [3, 12], "Expected 12 rows.*'action' has 10"),
        ("data/img", np.zeros(9), "Expected 10 rows, as 'action' has.*'img' has 9"),
    ],
)
def test_ends_and_arrays_that_disagree_fail_at_once(path, name, values, says):
    put(group(path), name, values)
    with pytest.raises(hr.DataError, match=f"a.zarr: .*{says}"):
        len(hr.zarr_episodes(path))


def test_a_bad_store_fails_under_any_executor(path, executor):
    shutil.rmtree(path / "meta")
    with pytest.raises(hr.DataError, match=r"a\.zarr.*or else an array 'meta/episode_ends'"):
        load(hr.zarr_episodes(path), **executor)


def test_a_wrong_folder(path):
    assert_fails(path.parent, f"not a Zarr store.*Did you mean {path}")
    for part in ("data", "meta/episode_ends"):
        assert_fails(path / part, "only a part of a Zarr store")
    with pytest.raises(FileNotFoundError, match=r"b\.zarr.*holds a\.zarr"):
        hr.zarr_episodes(path.with_name("b.zarr"))
    with pytest.raises(FileNotFoundError, match="No file matches"):
        hr.zarr_episodes(path.with_name("b*"))
    shutil.copytree(path, path.with_name("b.zarr"), ignore=shutil.ignore_patterns(".*"))
    with pytest.raises(hr.DataError, match=r"b\.zarr is not a Zarr store.*hidden files"):
        hr.zarr_episodes(path.with_name("*.zarr"))
    (path / "data/img/.zarray").unlink()
    assert_fails(path, "'data/img' has chunks, but no .zarray")


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (b"", "It is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"\x89HDF\r\n\x1a\n" * 9, "an HDF5 file"),
        (slice(-100), "Download it again"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_is_no_zip(path, content, says):
    file = pack(path, path.with_name("a.zip"))
    file.write_bytes(file.read_bytes()[content] if isinstance(content, slice) else content)
    assert_fails(file, f"cannot be read as a zip.*{says}")


def test_a_wrong_zip(path):
    assert_fails(pack(path / "data/img", path.with_name("1.zip")), "has no .zgroup or zarr.json")
    assert_fails(pack(path, path.with_name("2.zip"), "", zipfile.ZIP_BZIP2), "Unpack the zip")
    for name in ("a", "b"):
        shutil.copytree(path, path.with_name("both") / name)
    assert_fails(pack(path.with_name("both"), path.with_name("3.zip")), "holds 'a/', 'b/'")
    file = pack(path, path.with_name("4.zip"))
    chunk = (path / "data/img/1.0.0.0").read_bytes()
    file.write_bytes(file.read_bytes().replace(chunk, chunk[:-1] + bytes([chunk[-1] ^ 1])))
    assert_fails(
        file, "episode 1, step 1, field 'img'.*'data/img/1.0.0.0' does not match its checksum"
    )


@pytest.mark.parametrize("compressor", [LZ4, None])
@pytest.mark.parametrize("chunks", [4, (4, 16, 48, 3)])
def test_a_missing_chunk_is_zeros_only_on_request(path, compressor, chunks):
    pixels = np.full((10, 32, 48, 3), 9, np.uint8)
    put(group(path), "data/img", pixels, chunks, compressor)
    for file in (path / "data/img").glob("[12].*"):
        file.unlink()
    assert_fails(path, "field 'img'.*lacks . of its . chunks.*img/1.0.0.0', at row 4.*fill_missing")
    assert len(hr.zarr_episodes(path)[1]["action"]) == 7
    pixels[4:] = 0
    assert_same(hr.zarr_episodes(path, fill_missing=True)[1]["img"][:], pixels[3:])
    (path / "meta/episode_ends/0").unlink()
    assert_fails(path, "'meta/episode_ends' cannot be read. It lacks 1 of its 1 chunks")


@pytest.mark.parametrize("compressor", [LZ4, numcodecs.Zstd(), None], ids=str)
@pytest.mark.parametrize("chunks", [1, 4, (4, 16, 48, 3)])
@pytest.mark.parametrize("damage", ["cut", "empty", "another array's"])
def test_a_damaged_chunk_spares_the_others(path, compressor, chunks, damage):
    pixels = np.random.default_rng(0).integers(0, 4, (10, 32, 48, 3), np.uint8)
    put(group(path), "data/img", pixels, chunks, compressor)
    file = path / "data/img/0.0.0.0"
    other = (compressor.encode if compressor else bytes)(np.zeros(100))
    file.write_bytes({"cut": file.read_bytes()[:-9], "empty": b""}.get(damage, other))
    assert_fails(path, "episode 0, step 0, field 'img': The chunk.*cannot be decoded.*Download it")
    assert_same(hr.zarr_episodes(path)[1]["img"][1:], pixels[4:])


@pytest.mark.parametrize(
    ("entries", "says"),
    [
        ({"chunks": [0, 2]}, "'data/action' does not describe an array"),
        ({"shape": "many"}, "'data/action' does not describe an array"),
        ({"shape": [10**14, 2]}, "claims 25,000,000,000,000 chunks"),
        ({"chunks": [10**12, 2]}, "field 'action'.*too large"),
        ({"dtype": "complicated"}, "field 'action'.*cannot be read by zarr"),
        (
            {"compressor": {"id": "plugin"}},
            "field 'action'.*codec 'plugin', which Headrace does not",
        ),
    ],
)
def test_wrong_metadata(path, entries, says):
    change(path / "data/action/.zarray", **entries)
    assert_fails(path, says)


def test_metadata_that_is_no_json(path):
    (path / "data/action/.zarray").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert_fails(path, "JSON object in 'data/action/.zarray'.*Git LFS pointer")


class Marking:
    """Unpickling it makes a folder."""

    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return type(self.folder).mkdir, (self.folder,)


PICKLE = {"name": "numcodecs.pickle", "configuration": {}}
FORMAT_3 = {
    "zarr_format": 3,
    "node_type": "array",
    "data_type": "uint8",
    "fill_value": 0,
    "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [10]}},
    "chunk_key_encoding": {"name": "v2"},
}


@pytest.mark.parametrize("folder", ["data/objects", "meta/objects", "meta/episode_ends"])
@pytest.mark.parametrize(
    "entries",
    [
        {"dtype": "|O", "filters": [{"id": "pickle"}]},
        {"compressor": {"id": "pickle"}},
        FORMAT_3 | {"codecs": [{"name": "bytes"}, PICKLE]},
        FORMAT_3
        | {"codecs": [{"name": "sharding_indexed", "configuration": {"codecs": [PICKLE]}}]},
        FORMAT_3 | {"codecs": [{"name": "numcodecs.zlib", "configuration": {"id": "pickle"}}]},
    ],
    ids=range(5),
)
def test_nothing_is_unpickled(path, folder, entries):
    put(group(path), folder, np.ones(10, np.uint8), compressor=None)
    change(path / folder / ".zarray", **entries)
    if "codecs" in entries:
        (path / folder / ".zarray").rename(path / folder / "zarr.json")
    (path / folder / "0").write_bytes(pickle.dumps(Marking(path / "unpickled")))
    assert_fails(path, "pickled objects, which are never loaded")
    assert not (path / "unpickled").exists()


@pytest.mark.skipif(not IS_ZARR_2, reason="needs zarr 2")
def test_format_3_needs_zarr_3(path):
    change(path / "data/action/.zarray", **FORMAT_3, shape=[10], codecs=[{"name": "bytes"}])
    assert_fails(path, "format 3.*pip install 'zarr>=3'", fill_missing=True)


def test_a_store_that_changes_or_goes(path):
    episode = hr.zarr_episodes(path)[1]
    expected = write_buffer(path, [3, 7], seed=1)
    with pytest.raises(hr.DataError, match=r"field 'action'.*0\.0 has changed since"):
        episode["action"]
    episode = hr.zarr_episodes(path)[1]
    assert_same(episode["action"], expected[1]["action"])
    shutil.rmtree(path)
    with pytest.raises(hr.DataError, match="was deleted after it was listed"):
        episode["img"][0]
