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


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_each_version_is_read(version, tmp_path):
    file = MappedFile.open(str(FIXTURES / f"cache-v{version}"))
    store = DiskStore(file, classes_of(json.loads(file.summary()), []))
    assert store.index_is_sound()
    blocks = store.read(np.arange(len(store.keys)), Run(Scope()))
    assert_same([row for block in blocks for row in block.rows()], list(dataset(tmp_path, version)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        len(dataset(Path(temporary, "robot"), VERSION).cache(temporary))
        shutil.copyfile(Path(temporary, "data.cache"), FIXTURES / f"cache-v{VERSION}")
