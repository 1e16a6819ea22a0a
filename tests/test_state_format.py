"""States that a release wrote go on as they did then. Never change a fixture or a pipeline."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from pipelines import Counter, RunningSum, tfrecords

import headrace as hr

FIXTURE = Path(__file__).parent / "fixtures" / "states-v1.json"


def odd():
    return hr.range(300).shuffle(1).filter(lambda i: i % 2)


def documents():
    return hr.range(200).map(lambda i: {"tokens": np.full(1 + i * 7 % 9, i)})


PIPELINES = {
    "indexed": lambda _: (
        hr.range(5000).shuffle(2).shard(1, 4).random_map(lambda i, rng: rng.integers(i + 1))
    ).batch(3),
    "filters and windows": lambda _: (
        odd().filter(lambda i: i % 3).window(3, 2, 1, True).batch(2).repeat()
    ),
    # It was saved without `epoch`, which a skip after a shuffle now needs.
    "buffer": lambda _: odd().shuffle(3, buffer=20).epoch(1).skip(2).enumerate(),
    "buffer of bytes": lambda _: odd().map(lambda i: "x" * i).shuffle(buffer="3kB").map(len),
    "interleave": lambda _: odd().interleave(lambda i: iter(range(i % 9)), cycle=3, run=2),
    "own states": lambda _: (
        hr.concat([hr.range(3), hr.generate(Counter)]).repeat().transform(RunningSum)
    ),
    "unbatch and errors": lambda _: (
        odd().batch(7).unbatch().map(lambda i: 99 // int(i % 5)).skip_errors(99)
    ),
    "zip of streams": lambda _: hr.zip([odd(), hr.range(50).flat_map(range)], strict=False),
    "files": lambda folder: tfrecords(folder).filter(len).map(lambda row: row["id"]),
    "files permuted": lambda folder: tfrecords(folder).shuffle(buffer=5).map(lambda row: row["id"]),
    "mix and pack": lambda _: hr.mix({"a": documents(), "b": documents().shuffle()}).pack(12),
    "bucket": lambda _: documents().bucket(lambda d: len(d["tokens"]), [4], [2, 3]),
}


def as_json(elements):
    return json.loads(json.dumps(list(elements), default=lambda array: array.tolist()))


@pytest.mark.parametrize("name", PIPELINES)
def test_a_state_of_version_1(name, tmp_path):
    saved = json.loads(FIXTURE.read_text())[name]
    with PIPELINES[name](tmp_path).prefetch(mode="thread") as loader:
        loader.load_state_dict(saved["state"])
        assert as_json(itertools.islice(loader, 8)) == saved["next"]


def test_an_unordered_state_of_version_1():
    saved = json.loads(FIXTURE.read_text())["unordered"]
    with hr.range(40).map(int).prefetch(workers=0) as loader:
        loader.load_state_dict(saved["state"])
        assert list(loader) == saved["next"]
