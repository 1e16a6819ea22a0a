"""The options of `bucket` that fix its shapes, and the padding of `pack`."""

import bisect
import random

import numpy as np
import pytest
from pipelines import documents, size_of

import headrace as hr


def model(sequences, boundaries, tokens, to_boundary, last):
    sizes = [tokens // max(1, boundary - 1) for boundary in boundaries]
    held, groups = [[] for _ in sizes], []
    for sequence in sequences:
        if (number := bisect.bisect_right(boundaries, len(sequence))) < len(sizes):
            held[number].append(sequence)
            if len(held[number]) == sizes[number]:
                groups.append((number, held[number]))
                held[number] = []
    groups += [each for each in enumerate(held) if each[1] and last != "drop"]
    for number, rows in groups:
        width = boundaries[number] - 1 if to_boundary else max(map(len, rows))
        filler = sizes[number] - len(rows) if last == "mask" else 0
        batch = {"x": [row + [-1] * (width - len(row)) for row in rows + rows[-1:] * filler]}
        yield batch | ({"valid": [True] * len(rows) + [False] * filler} if last == "mask" else {})


def test_bucket_gives_the_batches_of_the_model():
    rng = random.Random(0)
    for _ in range(80):
        sequences = [[i] * rng.randrange(14) for i in range(rng.randrange(40))]
        boundaries, tokens = (
            sorted(rng.sample(range(1, 15), rng.randint(1, 3))),
            rng.randint(13, 40),
        )
        pad_to, last = rng.choice(["longest", "boundary"]), rng.choice(["keep", "drop", "mask"])
        batches = hr.source([{"x": np.array(each, int)} for each in sequences]).bucket(
            lambda element: len(element["x"]),
            boundaries,
            tokens=tokens,
            pad=-1,
            pad_to=pad_to,
            drop_remainder=last == "drop",
            mask="valid" if last == "mask" else None,
        )
        got = list(batches.skip_errors(99, hr.DataError))
        expected = list(model(sequences, boundaries, tokens, pad_to == "boundary", last))
        assert [{name: each.tolist() for name, each in batch.items()} for batch in got] == expected
        assert all(batch["x"].size <= tokens for batch in got)


def test_a_dict_names_the_fields_that_are_padded_to_the_boundary():
    data = hr.source([{"tokens": [1, 2], "more": {"x": np.ones((1, 2))}, "place": [0] * 9, "n": 1}])
    [batch] = data.bucket(size_of, [5], [1], pad={"tokens": 7, "more/x": 0}, pad_to="boundary")
    assert batch["tokens"].tolist() == [[1, 2, 7, 7]]
    assert [batch[name].shape for name in ("place", "n")] == [(1, 9), (1,)]
    assert batch["more"]["x"].shape == (1, 4, 2)
    with pytest.raises(hr.DataError, match=r"at most 4 items in .*place.*name the fields"):
        list(data.bucket(size_of, [5], [1], pad_to="boundary"))


@pytest.mark.framework
def test_tensors_are_padded_to_the_boundary():
    torch = pytest.importorskip("torch")
    [batch] = hr.source([torch.ones(2, dtype=torch.bfloat16)]).bucket(
        len, [4], [1], pad_to="boundary"
    )
    assert (batch.dtype, batch.tolist()) == (torch.bfloat16, [[1, 1, 0]])


def test_the_filler_of_a_shard_has_its_buckets_shape_and_is_masked():
    rank = documents(5).shard(1, 2, remainder="pad")
    batches = list(rank.bucket(size_of, [9], [4, 4], pad_to="boundary", mask="valid"))
    assert [batch["tokens"].shape for batch in batches] == [(4, 8), (4, 8)]
    assert [batch["valid"].sum() for batch in batches] == [0, 2]


@pytest.mark.parametrize(
    ("boundaries", "options", "error", "text"),
    [
        ([9], {}, TypeError, "neither"),
        ([9], {"batch_sizes": [1, 1], "tokens": 9}, TypeError, "both"),
        ([9], {"tokens": 7}, ValueError, "up to 8"),
        ([], {"tokens": 7}, ValueError, "no boundaries"),
        ([9], {"tokens": 9, "pad_to": 9}, ValueError, '"longest" or "boundary"'),
        ([4, 9], {"batch_sizes": [1], "pad_to": "boundary"}, ValueError, "2 batch sizes"),
        ([4], {"tokens": 9}, hr.DataError, "below its last boundary, 4, but got 7"),
    ],
)
def test_bucket_says_what_it_expected(boundaries, options, error, text):
    with pytest.raises(error, match=text):
        list(documents().bucket(size_of, boundaries, **options))


@pytest.mark.parametrize("split", [False, True])
def test_pack_pads_with_a_value_for_all_fields_or_for_each(split):
    data = documents().map(lambda each: {"tokens": each["tokens"], "labels": each["tokens"] + 1})
    plain = list(data.pack(11, split=split))
    assert not all(row["segment_ids"].all() for row in plain)
    for pad, fills in (-1, {"tokens": -1, "labels": -1}), ({"labels": -100}, {"labels": -100}):
        for row, zeros in zip(data.pack(11, split=split, pad=pad), plain, strict=True):
            for name, each in zeros.items():
                expected = np.where(zeros["segment_ids"] > 0, each, fills.get(name, 0))
                assert (row[name].dtype, row[name].tolist()) == (each.dtype, expected.tolist())


def test_pack_refuses_a_pad_that_it_cannot_use():
    with pytest.raises(hr.DataError, match=r"fits bool in .*loss"):
        list(documents().pack(9, pad=-100))
    with pytest.raises(hr.DataError, match="names 'token'"):
        list(documents().pack(9, pad={"token": 1}))
    with pytest.raises(TypeError, match="a number as pack's pad"):
        documents().pack(9, pad="0")


def test_a_state_knows_the_new_options():
    for before, after in [
        (documents().pack(9), documents().pack(9, pad=1)),
        (
            documents().bucket(size_of, [9], tokens=9),
            documents().bucket(size_of, [9], tokens=9, pad_to="boundary"),
        ),
    ]:
        with pytest.raises(hr.StateError, match="pad"):
            after.prefetch(workers=0).load_state_dict(before.prefetch(workers=0).state_dict())
