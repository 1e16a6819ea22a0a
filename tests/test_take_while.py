"""`take_while`, against `itertools.takewhile`."""

import itertools
import random

import pytest
from pipelines import failing_after, table
from support import EXECUTORS, assert_same, full_text, load, until_error

import headrace as hr


def test_it_gives_what_itertools_gives():
    rng = random.Random(0)
    for _ in range(40):
        values = [rng.random() for _ in range(rng.choice([0, 1, 5, 300]))]
        holds = rng.choice([0.0, 0.5, 0.995, 1.0]).__gt__
        assert list(hr.source(values).take_while(holds)) == list(itertools.takewhile(holds, values))
    assert_same(list(table().take_while(lambda row: row["id"] != 40)), list(table().take(40)))


def test_endless_data_gets_an_end_and_the_function_sees_nothing_beyond_it():
    seen = []
    first = hr.range(9).repeat().take_while(lambda i: seen.append(i) or i < 4)
    assert list(hr.concat([first, hr.range(1)]).cache()) == [0, 1, 2, 3, 0]
    assert seen == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("executor", EXECUTORS)
def test_no_error_comes_from_beyond_the_end(executor):
    mapped = hr.range(500).map(lambda i: i if i < 6 else 1 // 0)
    generated = hr.generate(lambda: failing_after(6)).map(int)
    each = [data.take_while(lambda i: i < 5) for data in (mapped, generated)]
    assert load(hr.concat(each), **EXECUTORS[executor]) == 2 * [0, 1, 2, 3, 4]


def test_an_error_of_the_function_fails_only_its_element():
    data = hr.range(9).take_while(lambda i: 4 // (i - 2))
    before, error = until_error(data)
    assert before == [0, 1]
    assert "take_while(<lambda>), on element 2" in full_text(error)
    assert list(data.skip_errors(1)) == [0, 1, 3, 4, 5, 6]


def test_after_a_shard_it_warns_of_unequal_ranks():
    with pytest.warns(UserWarning, match="take_while.*comes after shard"):
        load(hr.range(8).shard(0, 2).take_while(bool), workers=0)
