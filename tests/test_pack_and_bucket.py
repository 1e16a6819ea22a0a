"""`pack` and `bucket`: what they make of their input, and what a resume reads again."""

import collections
import itertools
import json
import random

import numpy as np
import pytest
from resuming import check_every_step, saved, states_and_elements
from support import assert_same, full_text, until_error

import headrace as hr
from headrace.graph.state.logs import Marks, StateLog


def documents(lengths):
    """Each is filled with its number, from 1."""
    return hr.source(list(enumerate(lengths, 1))).map(lambda d: {"tokens": np.full(d[1], d[0])})


def segments(row):
    """The tokens of each segment, once the row is found to be well formed."""
    ids, tokens = row["segment_ids"], row["tokens"]
    sizes = np.bincount(ids)[1:]
    used = sizes.sum()
    assert sizes.all()
    assert ids[:used].tolist() == np.repeat(np.arange(len(sizes)) + 1, sizes).tolist()
    assert row["positions"][:used].tolist() == [i for size in sizes for i in range(size)]
    assert not any(column[used:].any() for column in row.values())
    return np.split(tokens[:used], sizes.cumsum()[:-1])


LENGTHS = {
    "uniform": lambda rng: rng.integers(1, 257, 3000),
    "none is small": lambda rng: rng.integers(100, 200, 3000),
    "long-tailed": lambda rng: rng.lognormal(4, 1, 3000).clip(1, 512).astype(int),
    "tiny among large": lambda rng: np.where(rng.random(20_000) < 0.004, 400, 2),
}


@pytest.mark.parametrize("lengths", LENGTHS)
def test_rows_are_over_97_percent_full_and_sequences_whole(lengths):
    lengths = LENGTHS[lengths](np.random.default_rng(0)).tolist()
    rows = list(documents(lengths).pack(512))
    found = [segment.tolist() for row in rows for segment in segments(row)]
    assert sorted(found) == [[number] * size for number, size in enumerate(lengths, 1)]
    assert sum(lengths) / (512 * len(rows)) > 0.97
    firsts = [row["tokens"][0] for row in rows]
    assert firsts == sorted(firsts)


def test_split_joins_in_order_and_fills_all_rows_but_the_last():
    lengths = [3, 0, 25, 4, 8, 1, 16, 2]
    rows = list(documents(lengths).pack(8, split=True).random_map(lambda r, g: (r, g.random())))
    joined = np.concatenate([part for row, _ in rows for part in segments(row)])
    assert joined.tolist() == np.repeat(np.arange(1, 9), lengths).tolist()
    assert len(rows) == len({draw for _, draw in rows}) == 8


def test_fields_keep_their_dtypes_shapes_and_nesting():
    one = {"a": np.ones((1, 2), np.float16), "in": {"b": [True]}}
    other = {"in": {"b": [True, False]}, "a": np.ones((2, 2), np.float32)}
    expected = {
        "a": np.float32([[1, 1], [1, 1], [1, 1], [0, 0]]),
        "in": {"b": np.array([True, True, False, False])},
        "segment_ids": np.int32([1, 2, 2, 0]),
        "positions": np.int32([0, 0, 1, 0]),
    }
    rows = list(hr.source([one] * 5 + [other]).pack(4))
    assert rows[0]["a"].dtype == np.float16
    assert_same(rows[1], expected)


@pytest.mark.parametrize(
    ("element", "says"),
    [
        ({"x": [1] * 5}, "at most 4 items, but got one of 5. Pass split=True"),
        ([1, 2], "a dict of sequences, but got list"),
        ({}, "dict with none"),
        ({"x": [1], "y": [1, 2]}, "'x' has 1 items and 'y' has 2"),
        ({"x": [1], "id": 7}, "field 'id', but got int"),
        ({"x": "text"}, "field 'x', but got str"),
        ({"x": [[1], [1, 2]]}, "list of numbers"),
        ({"x": [1], "positions": [0]}, "already has one"),
    ],
)
def test_an_element_that_cannot_be_packed_fails_alone(element, says):
    good = {"x": [1, 1, 1, 1]}
    packed = hr.source([good, element, good]).pack(4)
    before, error = until_error(packed)
    assert len(before) == 1
    assert isinstance(error, hr.DataError)
    assert says in str(error)
    assert "stage pack, on element 1" in full_text(error)
    assert len(list(packed.skip_errors(1))) == 2


def test_any_mapping_will_do():
    [row] = hr.source([collections.UserDict(x=[5]), {"x": [6]}]).pack(3)
    assert row["x"].tolist() == [5, 6, 0]


def test_unlike_members_fail_their_row():
    with pytest.raises(hr.DataError, match="same fields"):
        list(hr.source([{"x": [1]}, {"y": [1]}]).pack(4))


GROUPERS = {
    "pack": lambda d: d.pack(20),
    "pack, split": lambda d: d.pack(7, split=True),
    "bucket": lambda d: d.bucket(lambda e: len(e["tokens"]), [4, 9], [5, 3, 2]),
}


def some_documents(count, seed=0):
    return documents(random.Random(seed).choices(range(1, 15), k=count))


@pytest.mark.parametrize("grouper", GROUPERS.values(), ids=GROUPERS)
def test_neither_blocks_nor_failures_show_in_the_output(grouper):
    def checked(document):
        return document if document["tokens"][0] % 11 else 1 / 0

    good = some_documents(400).filter(lambda d: d["tokens"][0] % 11)
    expected = list(grouper(good))
    assert_same(list(grouper(hr.generate(lambda: iter(good)))), expected)
    assert_same(list(grouper(some_documents(400).map(checked)).skip_errors(36)), expected)


@pytest.mark.parametrize("grouper", GROUPERS.values(), ids=GROUPERS)
def test_endless_failures_are_raised(grouper):
    with pytest.raises(ZeroDivisionError):
        next(iter(grouper(hr.range(1).map(lambda x: 1 / x).repeat())))


@pytest.mark.parametrize("grouper", GROUPERS.values(), ids=GROUPERS)
def test_filler_stays_apart(grouper):
    valid = 0
    for rank in range(4):
        grouped = grouper(some_documents(21).shard(rank, 4, remainder="pad"))
        for batch in grouped.batch(3, pad=0, mask="valid"):
            valid += np.count_nonzero(batch["tokens"][batch["valid"]])
    assert valid == sum(len(document["tokens"]) for document in some_documents(21))


@pytest.mark.parametrize("grouper", GROUPERS.values(), ids=GROUPERS)
def test_ranks_are_warned_of_unequal_lengths(grouper):
    with (
        grouper(some_documents(8).shard(0, 2)).prefetch(workers=0) as loader,
        pytest.warns(UserWarning, match="unequal numbers.*Shard after that stage"),
    ):
        iter(loader)


@pytest.mark.parametrize("grouper", GROUPERS.values(), ids=GROUPERS)
def test_a_resume_reads_again_from_the_oldest_held_element(grouper):
    read = []
    dataset = grouper(some_documents(300).map(lambda d: read.append(d["tokens"][0]) or d))
    with dataset.prefetch(workers=0) as loader:
        states, outputs = states_and_elements(loader)
        for step in range(0, len(outputs), 7):
            read.clear()
            loader.load_state_dict(states[step])
            next(iter(loader))
            assert read[0] == min(o["tokens"][o["tokens"] > 0].min() for o in outputs[step:])
    assert max(len(json.dumps(state)) for state in states) < 500


@pytest.mark.parametrize("grouper", GROUPERS.values(), ids=GROUPERS)
def test_logs_stay_bounded_while_a_bucket_waits(grouper, monkeypatch):
    def document(i):
        return {"tokens": np.ones(1 if i == 0 else 10, int)}

    dataset = grouper(
        hr.mix({"a": hr.range(10**9).filter(np.isreal)}).filter(np.isreal).map(document)
    )
    logs = []
    for kind in (StateLog, Marks):
        monkeypatch.setattr(kind, "__init__", noting(kind.__init__, logs))
    with dataset.prefetch(workers=0) as loader:
        for _ in itertools.islice(loader, 8000):
            pass
        entries = [len(log._pieces if isinstance(log, StateLog) else log._counts) for log in logs]
    assert 0 < max(entries) < 600
    assert sum(count > 6 for count in entries) <= 1  # only the stage's own, for one block


def noting(init, made):
    def noted(self, *arguments):
        made.append(self)
        init(self, *arguments)

    return noted


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (([3, 3], [1, 1, 1]), "rising"),
        (([3], [1]), "2 batch sizes"),
        (([3], 8), "a list of whole numbers"),
        (([3], [1, 0]), "1 or more"),
        (([2.5], [1, 1]), "whole number"),
    ],
)
def test_bad_buckets(arguments, says):
    with pytest.raises((TypeError, ValueError), match=says):
        hr.range(3).bucket(int, *arguments)


def test_a_length_must_be_a_whole_number():
    with pytest.raises(TypeError, match="the element's length, but got str"):
        list(hr.range(3).bucket(str, [1], [1, 1]))


@pytest.mark.parametrize("shuffle", [{}, {"buffer": 8}], ids=["full", "buffered"])
def test_a_save_at_every_step_of_three_shuffled_and_packed_epochs(shuffle, executor):
    dataset = some_documents(36).shuffle(**shuffle).pack(16).batch(2)
    epochs = [list(dataset.epoch(epoch)) for epoch in range(4)]
    assert len({str(epoch) for epoch in epochs}) == 4
    saving = "process" if executor.get("workers") == 0 else "thread"
    with (
        dataset.prefetch(workers=2, mode=saving) as saver,
        dataset.prefetch(**executor) as restorer,
    ):
        for epoch in range(3):
            saver.set_epoch(epoch)
            states, elements = states_and_elements(saver)
            assert_same(elements, epochs[epoch])
            for step, state in enumerate([*states, saved(saver)]):
                restorer.load_state_dict(state)
                assert saved(restorer) == state
                assert_same(list(iter(restorer)), epochs[epoch][step:])
                assert_same(next(iter(restorer)), epochs[epoch + 1][0])


@pytest.mark.long
def test_a_save_at_every_step_of_three_epochs_packed_end_to_end(executor):
    dataset = some_documents(30).shuffle(buffer=8).repeat(3).pack(16)
    with dataset.prefetch(mode="thread", workers=3) as loader:
        states, _ = states_and_elements(loader)
    with dataset.prefetch(**executor) as loader:
        check_every_step(loader, states, list(dataset))
