import bz2
import gzip
import io
import random
import subprocess
import sys
import zlib
from itertools import accumulate

import numpy as np
import pytest
from tfrecord_checks import read_every_way, streamed
from tfrecord_writer import example, frame, header, write_tfrecord

import headrace as hr

PAYLOADS = [b"first", b"", b"the third record", frame(b"a record in a record"), b"last"]
FILE = b"".join(map(frame, PAYLOADS))
STARTS = list(accumulate((16 + len(payload) for payload in PAYLOADS), initial=0))
COMPRESSORS = pytest.mark.parametrize("compress", [gzip.compress, zlib.compress])


@pytest.fixture
def raw(tmp_path):
    def raw(data):
        (tmp_path / "data").write_bytes(data)
        return hr.tfrecord(tmp_path / "data", raw=True)

    return raw


def flipped(data, *offsets, bits=0x10):
    data = bytearray(data)
    for offset in offsets:
        data[offset] ^= bits
    return bytes(data)


def marked(found):
    return [None if isinstance(element, hr.DataError) else element for element in found]


def test_a_cut_at_any_byte_is_one_failure_after_the_whole_records(raw):
    for size in range(len(FILE) + 1):
        found = read_every_way(raw(FILE[:size]))
        whole = sum(end <= size for end in STARTS[1:])
        assert marked(found) == PAYLOADS[:whole] + [None] * (size not in STARTS)
        if size not in STARTS:
            assert f"record {whole} at byte offset {STARTS[whole]}: " in str(found[-1])
            assert "cut" in str(found[-1])


@pytest.mark.parametrize("bits", [0x01, 0xFF])
def test_a_flip_in_any_byte_costs_its_record_only(raw, tmp_path, bits):
    for offset in range(len(FILE)):
        found = read_every_way(raw(flipped(FILE, offset, bits=bits)))
        hit = sum(end <= offset for end in STARTS[1:])
        assert marked(found) == [*PAYLOADS[:hit], None, *PAYLOADS[hit + 1 :]]
        place = f"{tmp_path / 'data'}, record {hit} at byte offset {STARTS[hit]}: "
        assert str(found[hit]).startswith(place)
        assert "checksum" in str(found[hit])


def test_a_flip_among_records_of_one_length_costs_its_record_only(raw):
    payloads = [b"record number %d" % n for n in range(9)]
    data = b"".join(map(frame, payloads))
    for offset in range(len(data)):
        hit = offset // len(frame(payloads[0]))
        found = streamed(raw(flipped(data, offset)))
        assert marked(found) == [*payloads[:hit], None, *payloads[hit + 1 :]]


@pytest.mark.parametrize("compress", [bytes, gzip.compress, zlib.compress])
@pytest.mark.parametrize("within", [0, 9, 14, 20], ids=["length", "its sum", "payload", "its sum"])
@pytest.mark.parametrize("hit", [(0, 50, 99), (41, 42, 43)], ids=["apart", "adjacent"])
def test_three_corrupt_records_of_100(raw, compress, within, hit):
    payloads = [b"row %03d" % n for n in range(100)]
    data = flipped(b"".join(map(frame, payloads)), *(23 * n + within for n in hit))
    expected = [None if n in hit else payload for n, payload in enumerate(payloads)]
    assert marked(streamed(raw(compress(data)))) == expected


@pytest.mark.parametrize("size", [1, 12, 13, 256 * 1024 - 7, 300_000])
@pytest.mark.parametrize("filler", [bytes, random.Random(0).randbytes], ids=["zeros", "noise"])
def test_reading_resumes_after_foreign_bytes(raw, size, filler):
    data = FILE + filler(size) + FILE
    expected = [*PAYLOADS, None, *PAYLOADS]
    assert marked(read_every_way(raw(data))) == expected
    assert marked(streamed(raw(gzip.compress(data, 1)))) == expected


def test_plain_iteration_raises_after_the_good_records(raw):
    records = iter(raw(flipped(FILE, STARTS[2] + 14)))
    assert [next(records), next(records)] == PAYLOADS[:2]
    with pytest.raises(hr.DataError, match="skip_errors"):
        next(records)


def test_skip_errors_drops_bad_records(raw):
    assert list(raw(flipped(FILE, 3, STARTS[2] + 14)).skip_errors(2)) == [b"", *PAYLOADS[3:]]


@pytest.mark.parametrize("length", [2**31, 2**40, 2**63, 2**64 - 16, 2**64 - 1])
def test_an_absurd_length_is_refused(raw, length):
    data = frame(b"before") + header(length) + frame(b"after")
    for found in read_every_way(raw(data)), streamed(raw(gzip.compress(data))):
        assert marked(found) == [b"before", None, b"after"]
        assert f"claims {length:,} bytes" in str(found[1])


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and a limit on address space")
@pytest.mark.long
def test_lengths_and_bombs_cost_no_memory(tmp_path):
    zeros = gzip.compress(bytes(16 << 20)) * 12
    (tmp_path / "claim").write_bytes(header(2**31 - 1) + bytes(1000))
    (tmp_path / "claim.gz").write_bytes(gzip.compress(header(256 << 20) + bytes(1000)))
    (tmp_path / "claim-and-zeros.gz").write_bytes(gzip.compress(header(2**30)) + zeros)
    (tmp_path / "zeros.gz").write_bytes(zeros)
    script = """
import pathlib, resource, sys
import headrace as hr
datasets = [hr.tfrecord(path) for path in pathlib.Path(sys.argv[1]).iterdir()]
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + (64 << 20),) * 2)
print([list(dataset.skip_errors(1, hr.DataError)) for dataset in datasets])
"""
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    assert output == "[[], [], [], []]\n"


@COMPRESSORS
def test_a_compressed_stream_cut_at_any_byte(raw, compress):
    data = compress(FILE)
    for size in range(1, len(data)):
        inflated = len(zlib.decompressobj(32 + zlib.MAX_WBITS).decompress(data[:size]))
        whole = sum(end <= inflated for end in STARTS[1:])
        found = streamed(raw(data[:size]))
        assert marked(found) == [*PAYLOADS[:whole], None]
        assert "cut" in str(found[-1])


@COMPRESSORS
def test_a_compressed_stream_flipped_in_any_byte(raw, compress):
    data = compress(FILE)
    for offset in range(len(data)):
        damaged = flipped(data, offset)
        found = marked(streamed(raw(damaged)))
        try:
            zlib.decompress(damaged, 32 + zlib.MAX_WBITS)
        except zlib.error:
            assert found == [*PAYLOADS[: len(found) - 1], None], offset
        else:
            assert found == PAYLOADS


@COMPRESSORS
def test_records_before_a_fault_survive_it(raw, compress):
    payloads = [b"%d" % n * 20 for n in range(3000)]
    *good, last = streamed(raw(flipped(compress(b"".join(map(frame, payloads))), -1)))
    assert good == payloads
    assert "stream is damaged" in str(last)


def test_bytes_after_a_gzip_stream(raw):
    assert list(raw(gzip.compress(FILE) + bytes(100_000))) == PAYLOADS
    assert marked(streamed(raw(gzip.compress(FILE) + b"trailing"))) == [*PAYLOADS, None]


def npy():
    np.save(file := io.BytesIO(), np.arange(100))
    return file.getvalue()


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"x y z\n1 2 3\n4 5 6\n", "text, starting 'x y z"),
        (b"x^2,y\n1,1\n4,2\n9,3\n", "text"),
        (b"a,b\n", "text"),
        (b'\xef\xbb\xbf{"a": 1, "b": 2}\n', "JSON"),
        (b"<!DOCTYPE html><title>403</title>", "HTML"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"PAR1" + bytes(100), "Parquet"),
        (npy(), "NumPy"),
        (bytes(5000), "zeros"),
        (gzip.compress(bz2.compress(FILE)), "bzip2"),
        (gzip.compress(b"name,age\nada,36\n"), "text"),
        (gzip.compress(gzip.compress(FILE)), "GZIP"),
        (bytes(range(200, 256)), "got c8 c9"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_format_is_one_failure_that_says_so(raw, data, words):
    (error,) = streamed(raw(data))
    assert isinstance(error, hr.DataError)
    assert "not a TFRecord file" in str(error)
    assert words in str(error)


@pytest.mark.parametrize("features", [None, {"x": hr.Feature("int64")}])
def test_a_payload_that_is_no_example(tmp_path, features):
    path = write_tfrecord(tmp_path / "data", [example({"x": 1}), b"\xff", example({"x": 2})])
    first, error, last = read_every_way(hr.tfrecord(path, features))
    assert (first["x"], last["x"]) == (1, 2)
    assert "raw=True" in str(error)
