"""Each likely slip gets an error that shows the fix."""

import functools

import numpy as np
import pytest
from support import full_text, load

import headrace as hr

DATA = hr.range(6)


def rollouts():
    yield 1


async def fetch(x):
    return x


def deep():
    return functools.reduce(lambda inner, _: {"a": inner}, range(101), 0)


SLIPS = [
    (lambda: hr.generate(rollouts()), TypeError, ["generator object", "hr.generate(rollouts)"]),
    (lambda: hr.generate(x for x in "a"), TypeError, ["generator expression", "lambda"]),
    (lambda: DATA.interleave(rollouts()), TypeError, ["interleave(rollouts)"]),
    (lambda: hr.generate(lambda: None), TypeError, ["returned None", "yield"]),
    (lambda: hr.source(rollouts()), TypeError, ["only once", "hr.generate"]),
    (lambda: hr.source(rollouts), TypeError, ["hr.generate(fn)"]),
    (lambda: hr.source("data/*.jpg"), TypeError, ["hr.files"]),
    (lambda: hr.source({"x": [1]}), TypeError, ["hr.arrays"]),
    (lambda: hr.source({"a", "b"}), TypeError, ["sorted"]),
    (lambda: hr.source(DATA.prefetch()), TypeError, ["prefetch last"]),
    (lambda: hr.arrays({"x": [1], "y": [1, 2]}), ValueError, ["1 in 'x'", "2 in 'y'"]),
    (lambda: hr.arrays({"x": 3}), TypeError, ["'x'", "first axis"]),
    (lambda: hr.arrays([[1], [1, 2]]), ValueError, ["hr.source"]),
    (lambda: hr.range(2.5), TypeError, ["whole number", "float"]),
    (lambda: hr.range(10**30), ValueError, ["repeat()"]),
    (lambda: hr.files("no/such/*.file"), Exception, ["no/such/*.file"]),
    (lambda: hr.concat(DATA), TypeError, ["[first, second]"]),
    (lambda: hr.concat([DATA, [1]]), TypeError, ["input 1 is list", "hr.source"]),
    (lambda: hr.concat([DATA.repeat(), DATA]), ValueError, ["endless"]),
    (lambda: hr.zip([DATA, DATA.take(2)]), hr.DataError, ["6, 2", "strict=False"]),
    (lambda: hr.zip({"a": DATA, "b": DATA.filter(bool)}), hr.DataError, ["input b", "after 5"]),
    (lambda: DATA.map(3), TypeError, ["function", "int"]),
    (lambda: DATA.map(str, timeout=1), ValueError, ["async"]),
    (lambda: DATA.map(str, concurrency=0), ValueError, ["1 or more"]),
    (lambda: DATA.map(lambda x: fetch(x)), hr.PipelineError, ["coroutine", "partial"]),
    (lambda: DATA.map(np.sum, batched=True), hr.PipelineError, ["6 rows", "int64"]),
    (
        lambda: DATA.map(lambda x: {"y": x[1:]}, batched=True),
        hr.PipelineError,
        ["'y'", "returned 5"],
    ),
    (lambda: DATA.filter(fetch), TypeError, ["async"]),
    (lambda: DATA.filter(lambda x: x % 2, batched=True), hr.PipelineError, ["bool mask", "int64"]),
    (lambda: DATA.flat_map(str), TypeError, ["returned str", "flat_map(str)"]),
    (lambda: hr.range(257).interleave(range), ValueError, ["257", "cycle="]),
    (lambda: DATA.filter(bool).interleave(range), ValueError, ["unknown", "cycle="]),
    (lambda: DATA.filter(bool).shuffle(1000), ValueError, ["buffer=", "cache()"]),
    (lambda: DATA.repeat().shuffle(), ValueError, [".shuffle().repeat()"]),
    (lambda: DATA.shuffle(buffer="lots"), ValueError, ["500MB", "'lots'"]),
    (lambda: DATA.split([80, 20]), ValueError, ["sum to 1"]),
    (lambda: DATA.repeat().cache(), ValueError, [".cache().repeat()"]),
    (lambda: len(DATA.repeat()), TypeError, ["take(n)"]),
    (lambda: DATA[6], IndexError, ["6"]),
    (lambda: DATA.repeat()[-1], IndexError, ["endless"]),
    (lambda: DATA[[0, -7]], IndexError, ["-7"]),
    (lambda: DATA[[True]], IndexError, ["mask"]),
    (lambda: DATA["label"], TypeError, ["use map"]),
    (lambda: DATA.take(-1), ValueError, ["0 or more"]),
    (lambda: DATA.batch(0), ValueError, ["batch size"]),
    (
        lambda: DATA.map(lambda n: {"a": {"b": np.zeros((n, 2))}}).batch(2),
        hr.DataError,
        ["'a/b'", "(0, 2)", "(1, 2)", "pad=0"],
    ),
    (lambda: hr.source([{"a": 1}, {"b": 1}]).batch(2), hr.DataError, ["with a", "with b"]),
    (lambda: hr.source([(1.5,), (None,)]).batch(2), hr.DataError, ["'0'", "float", "None"]),
    (lambda: hr.source([1, {"a": 1}]).batch(2), hr.DataError, ["int", "dict"]),
    (lambda: hr.source([[[1], [1, 2]]]).batch(1), hr.DataError, ["different lengths"]),
    (lambda: DATA.map(lambda n: np.ones(n, "u1")).batch(2, pad=-1), hr.DataError, ["uint8", "-1"]),
    (lambda: hr.source([deep()]).batch(1), hr.DataError, ["100 levels"]),
    (lambda: hr.source([{"x": [1], "y": 2}]).unbatch(), hr.DataError, ["int in field 'y'"]),
    (lambda: DATA.skip_errors(1, "ValueError"), TypeError, ["subclass of Exception"]),
    (lambda: functools.reduce(hr.Dataset.skip, [0] * 200, DATA), hr.PipelineError, ["100 stages"]),
    (lambda: DATA.prefetch().batch(2), AttributeError, ["dataset.batch(...).prefetch(...)"]),
    (lambda: DATA.prefetch().split([1]), AttributeError, ["prefetch comes last"]),
    (lambda: DATA.prefetch("4GB"), TypeError, ["memory='4GB'"]),
    (lambda: DATA.prefetch(0), ValueError, ["1 or more"]),
    (lambda: DATA.prefetch(memory=0.5), ValueError, ['"4GB"']),
    (lambda: DATA.prefetch(mode="fork"), ValueError, ['"process" or "thread"']),
    (lambda: DATA.prefetch(workers=10**4), ValueError, ["concurrency"]),
]


@pytest.mark.parametrize(("slip", "kind", "parts"), SLIPS, ids=[parts[0] for *_, parts in SLIPS])
def test_the_error_shows_the_fix(slip, kind, parts):
    with pytest.raises(kind) as caught:
        list(slip())
    for part in parts:
        assert part in full_text(caught.value)


def test_the_longest_pipeline_runs(executor):
    dataset = DATA.filter(bool)
    for _ in range(49):
        dataset = dataset.batch(1).unbatch()
    assert load(dataset, **executor) == [1, 2, 3, 4, 5]


EPISODES = [hr.Episode({"x": [1, 2, 3]})]


@pytest.mark.parametrize(
    ("slip", "says"),
    [
        (lambda: hr.range(3).batch(2).state_dict(), r"call prefetch\(\) first"),
        (lambda: hr.range(3).map(lambda x, rng: x), "use random_map"),
        (lambda: hr.source(hr.Shared), r"Pass an object of it: hr.source\(Shared\("),
        (lambda: hr.actors(2, range), "order of the arguments"),
        (lambda: hr.steps({"x": 0}, EPISODES), r"hr.steps\(episodes, offsets\)"),
        (lambda: len(hr.steps([{"x": 1}])), "hr.series"),
        (lambda: len(hr.steps(EPISODES, where=lambda e: len(e) > 1)), "filter them first"),
        (lambda: len(hr.steps(EPISODES, where=lambda e: np.where(e["x"]))), "np.flatnonzero"),
        (lambda: hr.Replay(9).add({"x": 1.0}), r"^Expected [^.]*'x'[^.]*\. add takes .*\[value\]"),
    ],
)
def test_a_newcomers_slip_is_shown_its_fix(slip, says):
    with pytest.raises((TypeError, AttributeError, hr.DataError), match=says):
        slip()
