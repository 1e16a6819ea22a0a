"""A row's dict and views serve the next row too, which no function may be able to tell."""

import weakref

import numpy as np
import pytest
from support import assert_same

import headrace as hr

TABLE = {"x": np.arange(120.0).reshape(20, 2, 3), "y": np.arange(40).reshape(20, 2)}
SHAPES = {
    "dict": lambda x, y: {"x": x, "y": y},
    "tuple": lambda x, y: (x, y),
    "nested": lambda x, y: {"in": {"x": x}, "y": (y,)},
    "array": lambda x, y: x,
}


def writable_rows(shape=SHAPES["dict"]):
    return hr.arrays(TABLE).map(lambda r: shape(r["x"].copy(), r["y"].copy()), batched=True)


def expected_rows(shape=SHAPES["dict"]):
    return list(map(shape, *TABLE.values()))


def first_array(row):
    while not isinstance(row, np.ndarray):
        row = next(iter(row.values())) if isinstance(row, dict) else row[0]
    return row


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize(
    "part",
    [lambda row: row, first_array, lambda row: first_array(row)[1]],
    ids=["row", "array", "slice"],
)
def test_what_a_function_keeps_stays_as_it_was(shape, part):
    kept = []

    def keep_some(row):
        if first_array(row)[0, 0] % 18 == 0:
            kept.append(part(row))
        return first_array(row).sum()

    assert list(writable_rows(shape).map(keep_some)) == TABLE["x"].sum((1, 2)).tolist()
    assert_same(kept, list(map(part, expected_rows(shape)[::3])))


CHANGES = {
    "resized": lambda row: row["x"].resize((3, 2), refcheck=False),
    "flattened": lambda row: row["x"].resize(6, refcheck=False),
    "frozen": lambda row: row["x"].setflags(write=False),
    "restored": lambda row: row["x"].__setstate__(np.ones((2, 3)).__reduce__()[2]),
    "replaced": lambda row: row.update(x=None),
    "exchanged": lambda row: row.update(x=row["y"], y=row["x"]),
    "added": lambda row: row.update(z=1),
    "cleared": dict.clear,
    "reordered": lambda row: row.update(x=row.pop("x")),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_to_one_row_does_not_reach_the_next(change):
    def look_and_change(row):
        seen = [(key, value.copy(), value.flags.writeable) for key, value in row.items()]
        change(row)
        return seen

    expected = [[(key, value, True) for key, value in row.items()] for row in expected_rows()]
    assert_same(list(writable_rows().map(look_and_change)), expected)


def test_a_weak_reference_never_leads_to_another_row():
    references = []

    def check_and_refer(row):
        for reference, first in references:
            assert reference() is None or reference()[0, 0] == first
        references.append((weakref.ref(row["x"]), row["x"][0, 0]))

    assert list(writable_rows().map(check_and_refer)) == [None] * 20
