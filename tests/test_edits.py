"""A function may edit its element, and reuse what it returns."""

import asyncio
import collections
import contextlib
import dataclasses
import types

import numpy as np
import pytest
from PIL import Image
from pipelines import CASES, FILE_CASES, build
from support import Folder, assert_same, load

import headrace as hr


@dataclasses.dataclass(slots=True)
class Box:
    x: object


class Plain:
    def __init__(self, x):
        self.x = x


Named = collections.namedtuple("Named", "x")

# How to make a row of a value, and how to get at the list or array in it.
ROWS = {
    "list": (lambda x: x, lambda row: row),
    "dict": (lambda x: {"a": {"x": x}}, lambda row: row["a"]["x"]),
    "array": (lambda x: (np.array(x), 1), lambda row: row[0]),
    "dataclass": (Box, lambda row: row.x),
    "object": (Plain, lambda row: row.x),
    "namespace": (lambda x: types.SimpleNamespace(x=x), lambda row: row.x),
    "named tuple": (Named, lambda row: row.x),
    "mapping": (lambda x: collections.UserDict(x=x), lambda row: row["x"]),
    "ordered dict": (lambda x: collections.OrderedDict(x=x), lambda row: row["x"]),
}


class BulkFolder(Folder):
    def __getitems__(self, indices):
        return [self[i] for i in indices]


def ways_to_read(rows):
    return [
        hr.source(rows),
        hr.source(Folder(rows)),
        hr.source(BulkFolder(rows)),
        hr.range(len(rows)).map(rows.__getitem__),
        hr.range(len(rows)).map(rows.__getitem__, concurrency=2),
        hr.range(len(rows)).random_map(lambda i, _: rows[i]),
        hr.range(1).flat_map(lambda _: rows),
        hr.generate(lambda: iter(rows)),
        hr.source(rows).cache(),
    ]


def test_an_edit_does_not_compound(executor):
    datasets = []
    for make, inside in ROWS.values():

        def halve(row, inside=inside):
            with contextlib.suppress(ValueError):  # a cache's arrays refuse
                inside(row)[0] /= 2
                return float(inside(row)[0])
            return 4.0

        datasets += [each.map(halve) for each in ways_to_read([make([8.0]), make([8.0])])]
    with hr.concat(datasets).prefetch(**executor) as loader:
        assert [set(loader) for _ in range(3)] == [{4.0}] * 3


@pytest.mark.framework
def test_images_and_tensors_are_copied_too():
    import torch

    def dim(row):
        row[0].putpixel((0, 0), row[0].getpixel((0, 0)) // 2)
        return row[0].getpixel((0, 0)), row[1].div_(2).item()

    table = torch.full((2,), 8.0)
    rows = hr.source([Image.new("L", (1, 1), 8)]).map(lambda image: (image, table[0]))
    assert list(rows.map(dim).repeat(3)) == [(4, 4)] * 3
    buffer = np.zeros(1)
    views = hr.range(3).map(lambda i: buffer.fill(i) or torch.from_numpy(buffer))
    assert [view.item() for view in views] == [0, 1, 2]


def test_things_with_a_life_of_their_own_are_not_copied(tmp_path):
    class Simulator:
        def close(self):
            pass

    with (tmp_path / "file").open("w") as file:
        things = [Simulator(), Folder([1]), np.random.default_rng(), file, len, Box, iter([])]
        assert all(a is b for a, b in zip(hr.source(things).map(lambda x: x), things, strict=True))


def test_a_mapped_file_is_neither_copied_nor_changed(tmp_path):
    mapped = np.memmap(tmp_path / "file", np.uint8, "w+", shape=9)
    with pytest.raises(ValueError, match="read-only"):
        list(hr.source([mapped]).map(lambda array: array.fill(1)))


def vandalise(value):
    """Edits all that lets itself be edited."""
    if isinstance(value, np.ndarray):
        if value.dtype == object:
            vandalise(list(value.flat))
        elif value.flags.writeable and value.dtype.kind in "iuf":
            value += 1
    elif isinstance(value, dict | list | tuple):
        for part in list(value.values() if isinstance(value, dict) else value):
            vandalise(part)
        if not isinstance(value, tuple):
            value.clear()


@pytest.mark.parametrize("case", [*CASES, *FILE_CASES])
def test_no_edit_reaches_another_element_or_epoch(case, tmp_path):
    expected = list(map(repr, iter(build(case, tmp_path))))
    dataset = build(case, tmp_path).map(lambda element: (repr(element), vandalise(element))[0])
    assert list(iter(dataset)) == list(iter(dataset)) == expected


@pytest.mark.parametrize("width", [3, 10_000])
def test_a_reused_buffer_is_taken_as_it_is_at_the_return(width, executor):
    buffer, record, batch = np.zeros(width), {}, np.zeros((4096, 3))

    def render(i):
        buffer[:] = record["i"] = i
        return buffer, Plain(buffer[1:]), record

    async def render_later(i):
        await asyncio.sleep(0)
        return render(i)

    def render_many(numbers):
        batch[: len(numbers)] = numbers[:, None]
        return batch[: len(numbers)]

    numbers = hr.range(60)
    makers = [
        numbers.map(render),
        numbers.map(render_later),
        numbers.batch(1, collate=lambda rows: render(rows[0])),
    ]
    # Threads would write to one buffer at once, so each pipeline is run by itself.
    options = executor | {"workers": min(1, executor["workers"])}
    for dataset in makers:
        got = [(row[0][0], row[1].x[0], row[2]["i"]) for row in load(dataset, **options)]
        assert got == [(i, i, i) for i in range(60)]
    rows = hr.range(999).map(render_many, batched=True).batch(999)
    assert_same(load(rows, **options)[0][:, 0], np.arange(999.0))


def test_each_try_gets_the_element_as_it_was():
    failures = collections.Counter()

    def flaky(row):
        row["x"] *= 2
        failures[row["i"]] += 1
        if failures[row["i"]] % 2:
            raise OSError
        return float(row["x"][0])

    async def flaky_later(row):
        return flaky(row)

    rows = hr.range(2).map(lambda i: {"i": i, "x": np.ones(1)})
    for options in ({}, {"seed": 0}, {"concurrency": 2}):
        assert list(rows.map(flaky, retries=1, **options)) == [2, 2]
    assert list(rows.map(flaky_later, retries=1)) == [2, 2]


def test_a_batched_function_may_edit_its_input_and_then_fail():
    def double(rows):
        rows *= 2
        if (rows == 6).any():
            raise ValueError
        return rows

    columns = hr.range(8).map(lambda rows: rows + 0, batched=True)
    assert list(columns.map(double, batched=True).skip_errors(1)) == [0, 2, 4, 8, 10, 12, 14]


def test_filler_is_no_alias_of_a_real_element():
    def collate(rows):
        return ([row.pop("label") for row in rows],)

    rows = hr.range(3).map(lambda i: {"label": i})
    assert [batch[0] for batch in rows.batch(2, collate=collate, mask="m")] == [[0, 1], [2, 2]]


def test_only_a_plain_loop_with_no_function_gets_a_lists_own_rows(executor):
    rows = [{"x": np.zeros(2)} for _ in range(5)]
    chosen = hr.source(rows).shuffle().take(4)
    assert {id(row) for row in (*chosen, chosen[0])} <= set(map(id, rows))
    nested = hr.range(1).flat_map(lambda _: chosen)
    with chosen.prefetch(**executor) as loader:
        for row in (*loader, *chosen.filter(bool), *nested):
            row["x"] += 1
    assert not any(row["x"].any() for row in rows)
