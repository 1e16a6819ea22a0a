"""Tar shards, with `tarfile` and the webdataset package as oracles."""

import bz2
import gzip
import io
import lzma
import pickle
import random
import sys
import tarfile

import numpy as np
import pytest
from support import assert_same, until_error
from tar_files import numbered, tar_bytes
from tfds_files import SAMPLES, needs_samples, picture
from tfrecord_checks import comparable, new_run, outcomes, streamed

import headrace as hr
from headrace.formats.webdataset import fields, samples
from headrace.storage import compression

SOUND = tar_bytes(numbered(range(4), 700), tarfile.USTAR_FORMAT)
SAMPLE_BYTES = 5 * 512


@pytest.fixture
def shard(tmp_path):
    def write(data, **options):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.tar"
        path.write_bytes(data if isinstance(data, bytes) else tar_bytes(data))
        return hr.webdataset(path, **options)

    return write


def every_way(dataset):
    """The samples, with errors in place of bad ones, once reading by position agrees."""
    found = outcomes(dataset._node.stream(new_run()))
    if isinstance(dataset, hr.Indexed):
        assert len(dataset) == len(found)
        for order in (np.arange(len(found)), np.arange(len(found))[::-1]):
            by_position = outcomes(dataset._node.read(order, new_run()))
            assert comparable(by_position) == comparable([found[i] for i in order])
    return [each for _, each in found]


def without_url(sample):
    return {key: value for key, value in sample.items() if key not in ("__url__", "__local_path__")}


def saved(save, *arrays, **named):
    save(stream := io.BytesIO(), *arrays, **named)
    return stream.getvalue()


def zstd(data):
    module = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    return pytest.importorskip(module).compress(data)


def special(name, kind, **attributes):
    info = tarfile.TarInfo(name)
    info.type = kind
    for attribute in attributes.items():
        setattr(info, *attribute)
    return info


@needs_samples
@pytest.mark.parametrize("decode", [False, True])
@pytest.mark.parametrize(
    "name", ["compressed.tar", "mpdata.tar", "sample.tgz", "tendata.tar", "testgz.tar"]
)
@pytest.mark.framework
def test_real_shards_read_as_the_package_reads_them(name, decode):
    import webdataset

    path = str(SAMPLES / "webdataset" / "webdataset" / name)
    theirs = webdataset.WebDataset(path, shardshuffle=False)
    expected = list(map(without_url, theirs.decode() if decode else theirs))
    got = list(map(without_url, every_way(hr.webdataset(path, decode=decode))))
    assert_same(*([dict(sorted(each.items())) for each in side] for side in (got, expected)))


@pytest.mark.parametrize("dialect", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_names_and_what_is_no_sample(shard, dialect):
    deep = "/".join(["é" * 20] * 4) + "/x"
    members = [
        special("d.x", tarfile.DIRTYPE),
        ("d.x/._a.JPG", b"\0\5\26\7"),
        ("d.x/a.JPG", b"1"),
        ("d.x/._a.seg.png", b"\0\5\26\7"),
        ("d.x/.DS_Store", b"?"),
        ("d.x/a.seg.png", b""),
        ("README", b"?"),
        ("__meta__/about.txt", b"?"),
        special("latest", tarfile.SYMTYPE, linkname="README"),
        ("./B.bin", bytes(1024)),
        (f"{deep}.bin", b"3"),
        ("BZh91AY&SY.bin", b"4"),
    ]
    assert list(map(without_url, every_way(shard(tar_bytes(members, dialect))))) == [
        {"__key__": "d.x/a", "jpg": b"1", "seg.png": b""},
        {"__key__": "./B", "bin": bytes(1024)},
        {"__key__": deep, "bin": b"3"},
        {"__key__": "BZh91AY&SY", "bin": b"4"},
    ]
    assert len(shard(tar_bytes(members[-1:], dialect))) == 1


def test_fields_are_decoded_by_suffix_and_pickles_stay_bytes(shard):
    objects = np.array([{}], object)
    kept = {
        **dict.fromkeys(["pkl", "pickle", "pyd", "pth"], pickle.dumps(print)),
        "objects.npy": saved(np.save, objects),
        "objects.npz": saved(np.savez, a=objects),
        "jpg": picture(0),
    }
    decoded = {
        "txt": (b"\xef\xbb\xbfcaf\xc3\xa9\r\n", "café\r\n"),
        "wide.txt": ("café".encode("utf-16"), "café"),
        "cls": (b" -7\r\n", -7),
        "id": (b"007\n", "007"),
        "json": (b'\xef\xbb\xbf{"a": [1]}', {"a": [1]}),
        "json.gz": (gzip.compress(b"[]"), []),
        "pkl.gz": (gzip.compress(kept["pkl"]), kept["pkl"]),
        "npy": (saved(np.save, np.eye(2, dtype="f2").T), np.eye(2, dtype="f2")),
        "npz": (saved(np.savez_compressed, a=np.arange(3)), {"a": np.arange(3)}),
    }
    stored = kept | {field: data for field, (data, _) in decoded.items()}
    members = [(f"k.{field}", data) for field, data in stored.items()]
    expected = {"__key__": "k"} | kept | {field: value for field, (_, value) in decoded.items()}
    assert_same(without_url(shard(members)[0]), expected)
    assert without_url(shard(members, decode=False)[0]) == {"__key__": "k"} | stored


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ([("b.jpg", b""), ("b.JPG", b"")], "'b.JPG' repeats a field"),
        ([("b.cls", b"cat")], "field 'cls' cannot be decoded.*decode=False"),
        ([("b.txt", b"caf\xe9")], "field 'txt' cannot be decoded"),
        ([("b.json", b"[" * 100_000)], "field 'json' cannot be decoded"),
        ([("b.txt.gz", gzip.compress(b"abc")[:-3])], "cut short"),
        ([("b.bin.gz", gzip.compress(bytes(300_000)))], "limit of 200,000 bytes"),
        ([("b.npz", saved(np.savez_compressed, np.zeros(50_000)))], "limit of 200,000 bytes"),
        ([("b.npy", saved(np.save, np.zeros(9))[:-1])], "too short for an array"),
        ([("b.ten", b"~TenBin~" + b"\xff" * 8)], "no whole chunk"),
    ],
)
def test_a_bad_sample_fails_alone(shard, members, words, monkeypatch):
    monkeypatch.setattr(fields, "MAX_INFLATED_BYTES", 200_000)
    dataset = shard([("a.cls", b"1"), *members, ("c.cls", b"3")])
    with pytest.raises(hr.DataError, match=rf"0\.tar, sample 'b', byte offset 2048: .*{words}"):
        raise every_way(dataset)[1]
    assert [sample["cls"] for sample in dataset.skip_errors(1)] == [1, 3]


@pytest.mark.parametrize("compress", [bytes, gzip.compress, bz2.compress, lzma.compress, zstd])
def test_compression_is_told_by_content_and_no_cut_passes(shard, compress):
    data = compress(SOUND)
    whole = list(map(without_url, every_way(shard(data))))
    assert [sample["cls"] for sample in whole] == [0, 1, 2, 3]
    assert len(every_way(shard(data + data))) == 8
    assert isinstance(shard(data), hr.Indexed) == (compress is bytes)
    end = 4 * SAMPLE_BYTES + 1 if compress is bytes else len(data)
    for size in {*range(0, end, 512), *range(1, end, 1 + end // 30), end - 1}:
        *before, error = every_way(shard(data[:size]))
        assert isinstance(error, hr.DataError), size
        assert list(map(without_url, before)) == whole[: len(before)]


def test_damage_to_a_header_is_never_misread(shard):
    whole, rng = list(map(without_url, every_way(shard(SOUND)))), random.Random(0)
    for _ in range(60):
        data, header = bytearray(SOUND), SAMPLE_BYTES * rng.randrange(4) + rng.choice([0, 1536])
        data[header + rng.choice([*range(148), *range(156, 512)])] ^= 1 << rng.randrange(8)
        *before, error = every_way(shard(bytes(data)))
        assert f"byte offset {header}" in str(error)
        assert list(map(without_url, before)) == whole[: len(before)]


def with_size(size):
    info = special("a.bin", tarfile.REGTYPE, size=size)
    return info.tobuf(tarfile.GNU_FORMAT) + bytes(2048)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "cut short"),
        (b"<html>403</html>", "not a tar file. It looks like HTML"),
        (b"PK\x03\x04" + bytes(600), "ZIP archive"),
        (bytes(range(1, 256)) * 3, "not a tar file"),
        (SOUND[: 2 * SAMPLE_BYTES] + bytes(3 << 20), "a run of zeros"),
        (SOUND[:1536] + bytes(512) + SOUND[2560:], "checksum"),
        (with_size(2**40), "limit is 2,147,483,648"),
        (gzip.compress(with_size(2**30)), "limit is 268,435,456"),
        (tar_bytes([("images/cat", b"1")]), "KEY.FIELD, but all are like 'images/cat'"),
        (tar_bytes([special("a.bin", tarfile.GNUTYPE_SPARSE)]), "sparse"),
        (tar_bytes([("a.bin", b"")]).replace(b"13 mtime", b"00 mtime"), "does not parse"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_sound_shard_says_so(shard, data, words):
    error = every_way(shard(data))[-1]
    assert isinstance(error, hr.DataError)
    assert words in str(error)


def test_an_endless_sample_and_a_bomb_meet_their_limits(shard, monkeypatch):
    monkeypatch.setattr(samples, "MAX_INFLATED_BYTES", 9000)
    [error] = streamed(shard(gzip.compress(tar_bytes((f"a.{n}", b"") for n in range(30)))))
    assert "over the limit of 9,000" in str(error)
    monkeypatch.undo()
    monkeypatch.setattr(compression, "FREE_BYTES", 1 << 20)
    data = tar_bytes([("a.bin", bytes(4 << 20))])
    assert len(streamed(shard(gzip.compress(data)))[0]["bin"]) == 4 << 20
    for compress in (bz2.compress, zstd):
        assert "1,100 times its size" in str(streamed(shard(compress(data)))[0])


def test_members_that_lie_apart_are_refused(shard, tmp_path):
    apart = [("a.jpg", b""), ("b.jpg", b""), ("a.cls", b"1")]
    refused = pytest.raises(hr.DataError, match=r"'a'.*'jpg' and 'cls' lie apart.*--sort=name")
    with refused:
        shard(apart)
    whole = [(f"{key}.{field}", b"1") for key in "wxyzw" for field in ("jpg", "cls")]
    assert len(shard(whole)) == 5
    for read in len, lambda samples: list(iter(samples)), lambda s: list(s.shuffle(buffer=2)):
        samples = shard(whole + apart)
        with refused:
            read(samples)
    with refused:
        list(shard(gzip.compress(tar_bytes(apart))))


def test_a_shard_that_changes_is_an_error(shard, tmp_path):
    dataset = shard(SOUND)
    assert len(dataset) == 4
    (tmp_path / "0.tar").write_bytes(SOUND[SAMPLE_BYTES:])
    assert "has changed" in str(until_error(dataset.shuffle())[1])


def test_a_large_shard_resumes_in_its_middle(shard, monkeypatch):
    dataset = shard(numbered(range(700), 900))
    with dataset.prefetch(workers=0) as loader:
        for _ in zip(range(600), loader, strict=False):
            pass
        state = loader.state_dict()
    decoded = []
    monkeypatch.setattr(samples, "decoder_of", lambda field: decoded.append(field))
    with dataset.prefetch(workers=0) as loader:
        loader.load_state_dict(state)
        assert [int(sample["cls"]) for sample in loader] == list(range(600, 700))
    assert decoded.count("cls") < 200
    assert [int(sample["cls"]) for sample in dataset[1:]] == list(range(1, 700))


def test_decode_image():
    grey = picture(9, kind="PNG", mode="L")
    assert_same(hr.decode_image(memoryview(grey)), np.full((8, 8, 1), 9, np.uint8))
    assert_same(hr.decode_image(grey, channels=3), np.full((8, 8, 3), 9, np.uint8))
    for given, words in ({"jpg": grey}, "Pick its field"), ("a.jpg", "read_bytes"), ([], "batch"):
        with pytest.raises(TypeError, match=words):
            hr.decode_image(given)
    with pytest.raises(hr.DataError, match="cannot be decoded"):
        hr.decode_image(picture(9)[:-30])


@pytest.mark.parametrize("kind", [tarfile.LNKTYPE, tarfile.SYMTYPE])
def test_a_link_fails_its_sample(shard, kind):
    link = special("b.txt", kind, linkname="a.txt")
    samples = shard([("a.txt", b"a"), ("b.cls", b"1"), link, ("c.txt", b"c")])
    assert [each["__key__"] for each in samples.skip_errors(1)] == ["a", "c"]
    with pytest.raises(hr.DataError, match=r"'b.txt' is a link.*--dereference"):
        samples[1]
