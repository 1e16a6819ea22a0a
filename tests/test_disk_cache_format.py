"""A cache's file of each format version stays readable. Running this module writes the latest."""

import datetime
import json
import shutil
import tempfile
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from pipelines import Pair, Step
from support import assert_same
from tfds_files import write_robot

import headrace as hr
from headrace.cache.disk_file import VERSION, MappedFile
from headrace.cache.disk_store import DiskStore, classes_of
from headrace.graph.context.run import Run
from headrace.graph.context.scope import Scope

FIXTURES = Path(__file__).parent / "fixtures"


def dataset(folder, version):
    """A table, then values of other kinds, then episodes with encoded frames."""
    alike = hr.source([Pair(np.float32([i, 0.5]), {"n": i}) for i in range(3)])
    others = [
        {"text": "é", "bytes": b"\0", 7: (None, [True, 1.5]), "scalar": np.int8(-1)},
        Step(np.array(["a", 1], object), 2j),
        np.zeros(1, [("a", "<i2"), ("b", ">f8", (2,))]),
    ]
    if version > 1:
        others.append(
            datetime.datetime(2020, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Oslo"))
        )
        others.append(np.arange(20_000).astype(np.uint8))  # for a second page
    return hr.concat([alike, hr.source(others), hr.rlds(write_robot(folder, [2]))])


def with_pixels():
    """Scaled frames, the second of them damaged, and constant columns."""
    files = [b"P5 4 1 255 " + bytes(range(n, n + 4)) for n in range(3)]
    files[1] = files[1][:-2]
    episode = hr.Episode({"camera": hr.frames(files)}).resize((3, 2), method="nearest")
    absent = episode.replace({"camera": np.broadcast_to(np.uint8(0), (3, 3, 2, 1))})
    return hr.source([episode.replace({"task": "é"}), hr.stitch([episode[[2, 0, 2]], absent])])


def elements_of(name):
    file = MappedFile.open(str(FIXTURES / name))
    store = DiskStore(file, classes_of(json.loads(file.summary()), []))
    assert store.index_is_sound()
    blocks = store.read(np.arange(len(store.keys)), Run(Scope()))
    return [row for block in blocks for row in block.rows()]


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_each_version_is_read(version, tmp_path):
    assert_same(elements_of(f"cache-v{version}"), list(dataset(tmp_path, version)))


@pytest.mark.parametrize("version", range(2, VERSION + 1))
def test_scaled_frames_of_each_version_are_read(version):
    (first, second), expected = elements_of(f"cache-v{version}-pixels"), with_pixels()
    assert_same([list(first[::2]), list(second)], [list(expected[0][::2]), list(expected[1])])
    with pytest.raises(hr.DataError, match="file 1 of those"):
        first[1]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        len(dataset(Path(temporary, "robot"), VERSION).cache(temporary))
        shutil.copyfile(Path(temporary, "data.cache"), FIXTURES / f"cache-v{VERSION}")
        len(with_pixels().cache(temporary))
        shutil.copyfile(Path(temporary, "data.cache"), FIXTURES / f"cache-v{VERSION}-pixels")
