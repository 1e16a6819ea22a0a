"""The pipelines whose states and caches a release has stored in `fixtures/stored/`.

This module and all that it imports must run on that release too, which writes the fixtures.
"""

import contextlib
import dataclasses
import functools
import itertools
import os
import random
import sys
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import table_files
import tar_files
from pipelines import CASES, FILE_CASES, documents, double, episodes, record, tfrecords

import headrace as hr

sys.path.append(str(Path(__file__).parent / "episodes"))
import hdf5_files
import lerobot_files
import zarr_files

FIXTURES = Path(__file__).parent / "fixtures" / "stored"

INPUT_TIME = 1_700_000_000
"""When every input file was last modified."""


@contextlib.contextmanager
def at_one_path(folder):
    """Gives a name for `folder` that is the same everywhere, as a cache knows files by path."""
    with (
        contextlib.chdir(folder),
        mock.patch("os.path.realpath", lambda path, **_: os.path.abspath(path)),  # noqa: PTH100
    ):
        yield Path("/proc/self/cwd")


def once(folder, write, *arguments):
    if not (path := folder / "data").exists():
        write(path, *arguments)
    return path


def rlds(folder):
    return hr.rlds(tar_files.robot(folder, [3, 2], [4]))


def lerobot(folder, version="v3.0"):
    return hr.lerobot(once(folder, lerobot_files.write_dataset, version, [5, 0, 4]))


def robomimic(folder):
    return hr.hdf5_episodes(once(folder, hdf5_files.write_robomimic, [3, 2, 4]))


def aloha(folder):
    return hr.hdf5_episodes(once(folder, hdf5_files.write_aloha, 3))


def replay_buffer(folder):
    return hr.zarr_episodes(once(folder, zarr_files.write_buffer, [3, 2, 4]))


def normalised(dataset, path):
    return dataset.map(hr.statistics(dataset, path, workers=0).normalize)


def looked_up(table):
    return hr.range(9).map(lambda i: table[i])


def drawn(x):
    return x, random.random()


class Draws:
    def __iter__(self):
        return map(drawn, range(9))


def sliced(dataset):
    return hr.source([hr.stitch([each[::-1], each[:1]]) for each in dataset if len(each)])


MORE_CASES = {
    "rlds": rlds,
    "rlds, steps": lambda folder: hr.steps(rlds(folder), {"action": [0, 1]}).shuffle(),
    "rlds, in a list": lambda folder: sliced(rlds(folder)),
    "tfds": lambda folder: hr.tfds(tar_files.robot(folder, [3, 2], [4]), "train[1:]"),
    "lerobot 2": lambda folder: lerobot(folder, "v2.1"),
    "lerobot 3": lerobot,
    "lerobot, steps": lambda folder: hr.steps(lerobot(folder), {"action": [-1, 0]}).shuffle(),
    "lerobot, pooled": lambda folder: hr.steps(lerobot(folder), {"action": 0}).shuffle(buffer=3),
    "lerobot, in a list": lambda folder: sliced(lerobot(folder)),
    "hdf5": robomimic,
    "hdf5, aloha": aloha,
    "hdf5, steps": lambda folder: hr.steps(robomimic(folder)).shuffle().batch(2),
    "hdf5, in a list": lambda folder: sliced(robomimic(folder)),
    "zarr": replay_buffer,
    "zarr, in a list": lambda folder: sliced(replay_buffer(folder)),
    "plain parquet": table_files.parquets,
    "plain text": table_files.texts,
    "plain csv": table_files.csvs,
    "tfrecord, raw": lambda folder: hr.tfrecord(
        tfrecords(folder) and folder / "*.tfrecord", raw=True
    ),
    "files, remote": lambda folder: hr.files(tfrecords(folder) and f"local://{folder}/*.tfrecord"),
    "statistics": lambda _: normalised(episodes().filter(len), "x"),
    "a captured dataset": lambda _: looked_up(hr.range(9).map(record)),
    "shared": lambda _: hr.range(9).map(functools.partial(lambda s, i: s.get() + i, hr.Shared(3))),
    "per_worker": lambda _: hr.range(9).map(
        functools.partial(lambda get, i: get() + i, hr.per_worker(int))
    ),
    "map with retries": lambda _: hr.range(9).map(abs, retries=2),
    "map with a timeout": lambda _: hr.range(9).map(double, timeout=30),
    "map with a seed": lambda _: hr.range(9).shuffle().map(drawn, seed=3, retries=1),
    "iterable with a seed": lambda _: hr.source(Draws(), seed=3),
    "no Python function": lambda _: hr.range(40).shuffle(1).split([0.5, 0.5])[0].batch(3),
}

PIPELINES = {
    **{name: lambda _, make=make: make() for name, make in CASES.items()},
    **FILE_CASES,
    **MORE_CASES,
}

MIX_CHANGES = {
    "mix": lambda mix: mix.batch(3, pad=0),
    "pack": lambda mix: mix.pack(12),
    "buffer": lambda mix: mix.shuffle(buffer=5),
}


def mixed(after, phase):
    """A named mix in each of three runs, of which each restores the state of the one before."""
    inputs = {"a": documents().shuffle(), "b": documents(20).filter(len), "c": documents(7)}
    weights = [{"a": 1, "b": 1}, {"a": 1, "b": 2, "c": 3}, {"a": 5, "b": 1, "c": 0}][phase]
    return MIX_CHANGES[after](hr.mix({name: inputs[name] for name in weights}, weights))


def to_cache(dataset):
    """Two elements show a cache's contents, and all stages count in its fingerprint anyway."""
    return dataset.epoch(1).take(2)


def checksums(elements, most=12):
    return [f"{zlib.crc32(ascii(plain(e)).encode()):08x}" for e in itertools.islice(elements, most)]


def plain(value):
    """The value in a form whose text depends on no library's way to print it."""
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind, value.shape, plain(np.asarray(value).tolist())
    if isinstance(value, hr.Episode):
        return [plain(step) for step in value]
    if isinstance(value, dict):
        return plain(list(value.items()))
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return plain(vars(value)) if dataclasses.is_dataclass(value) else value
