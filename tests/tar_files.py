"""Tar shards for tests, written by `tarfile`, and conformance cases for shards and URLs."""

import gzip
import io
import tarfile

from tfds_files import write_robot
from tfrecord_writer import example, write_tfrecord

import headrace as hr


def tar_bytes(members, dialect=tarfile.PAX_FORMAT):
    """Each member is a name and its contents, or a `TarInfo`."""
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w", format=dialect) as archive:
        for member in members:
            if isinstance(member, tarfile.TarInfo):
                archive.addfile(member)
                continue
            info = tarfile.TarInfo(member[0])
            info.size, info.mtime = len(member[1]), 1.5 if dialect == tarfile.PAX_FORMAT else 1
            archive.addfile(info, io.BytesIO(member[1]))
    return stream.getvalue()


def numbered(numbers, size=3):
    for n in numbers:
        yield f"{n:04}.bin", bytes([n % 256]) * size
        yield f"{n:04}.cls", b"%d" % n


def shards(folder, compress=bytes, scheme=""):
    for number, numbers in enumerate([range(7), (), range(7, 8), range(8, 20)]):
        if not (path := folder / f"{number}.tar").exists():
            path.write_bytes(compress(tar_bytes(numbered(numbers))))
    return hr.webdataset(f"{scheme}{folder}/*.tar")


def robot(folder, *shards):
    if not (folder / "robot").exists():
        write_robot(folder / "robot", *shards)
    return f"{folder}/robot"


def remote_records(folder):
    for number in range(2):
        if not (path := folder / f"{number}.tfrecord").exists():
            write_tfrecord(path, [example({"id": 8 * number + i}) for i in range(8)])
    return hr.tfrecord(f"local://{folder}/*.tfrecord")


# fsspec's local:// goes the way of any other URL, with no server.
SHARD_CASES = {
    "webdataset": lambda folder: shards(folder).map(lambda sample: sample["cls"]).batch(3),
    "webdataset, sharded": lambda folder: shards(folder).shuffle().shard(1, 2),
    "webdataset, compressed": lambda folder: shards(folder, gzip.compress).shuffle(buffer=3),
    "tfrecord, remote": lambda folder: remote_records(folder).map(lambda record: record["id"]),
    "tfds, remote": lambda folder: hr.tfds(
        f"local://{robot(folder, [1, 2, 1], [1], [2, 1])}"
    ).shuffle(buffer=2),
    "steps from a pool": lambda folder: hr.steps(
        hr.rlds(f"local://{robot(folder, [3, 0, 5], [1, 4])}"), {"action": [0, 1]}
    ).shuffle(buffer=3),
}
