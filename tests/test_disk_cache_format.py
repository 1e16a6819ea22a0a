"""A cache's file of format version 1 stays readable. Running this module writes the fixture."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
from pipelines import Pair, Step
from support import assert_same
from tfds_files import write_robot

import headrace as hr
from headrace.core.run import Run
from headrace.core.scope import Scope
from headrace.operators.disk_cache.files import MappedFile
from headrace.operators.disk_cache.store import Store, classes_of

FIXTURE = Path(__file__).parent / "fixtures" / "cache-v1"


def dataset(folder):
    """A table, then values of other kinds, then episodes with encoded frames."""
    alike = hr.source([Pair(np.float32([i, 0.5]), {"n": i}) for i in range(3)])
    others = [
        {"text": "é", "bytes": b"\0", 7: (None, [True, 1.5]), "scalar": np.int8(-1)},
        Step(np.array(["a", 1], object), 2j),
        np.zeros(1, [("a", "<i2"), ("b", ">f8", (2,))]),
    ]
    return hr.concat([alike, hr.source(others), hr.rlds(write_robot(folder, [2]))])


def test_version_1_is_read(tmp_path):
    file = MappedFile.open(str(FIXTURE))
    store = Store(file, classes_of(json.loads(file.summary()), []))
    assert store.index_is_sound()
    blocks = store.read(np.arange(len(store.keys)), Run(Scope()))
    assert_same([row for block in blocks for row in block.rows()], list(dataset(tmp_path)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        len(dataset(Path(temporary, "robot")).cache(temporary))
        shutil.copyfile(Path(temporary, "data.cache"), FIXTURE)
