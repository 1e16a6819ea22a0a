"""Elements of any kind count for the memory that they keep, in a shuffle and in the buffer."""

import array
import collections
import dataclasses
import datetime
import io
import itertools
import json
import pickle
import sys
import types
import weakref
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image
from support import MB, NUMPY_2, load

import headrace as hr
from headrace.operators.shuffling.compacting import compacted
from headrace.operators.shuffling.weighing import weight
from headrace.support import _native


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


class Plain:
    def __init__(self, value):
        self.value = value


@dataclasses.dataclass
class Record:
    value: object


Pair = collections.namedtuple("Pair", "value label")


def torch():
    return pytest.importorskip("torch")


def kinds_of(table):
    return [pytest.param(k, marks=[pytest.mark.framework] * ("tensor" in k)) for k in table]


def ones(nbytes=MB):
    return np.ones(nbytes, np.uint8)


def texts():
    return [f"{i:>10000}" for i in range(100)]


def family():
    parent = Plain(None)
    parent.value = [Plain((parent, ones(MB // 200))) for _ in range(200)]
    return parent


MEGABYTES = {
    "grey image": lambda: Image.new("L", (1000, 1000)),
    "colour image": lambda: {"image": Image.new("RGB", (500, 500)), "label": 1},
    "chat": lambda: {"messages": [{"content": [{"images": [ones()]}]}]},
    "list that starts with a number": lambda: [7, ones(), 8],
    "nested objects": lambda: Plain(Plain(Plain(Plain(ones())))),
    "slots": lambda: Slotted(ones()),
    "many objects": lambda: [Slotted(ones(MB // 200)) for _ in range(200)],
    "objects that know their parent": family,
    "deque": lambda: collections.deque([ones()]),
    "set": lambda: set(texts()),
    "UserDict": lambda: collections.UserDict(rows=[[ones()]]),
    "array.array": lambda: array.array("b", bytes(MB)),
    "BytesIO": lambda: io.BytesIO(bytes(MB)),
    "StringDType": lambda: np.array(texts(), "T" if NUMPY_2 else object),
    "DataFrame": lambda: pd.DataFrame({"a": ones(MB // 9), "b": np.ones(MB // 9)}),
    "Series of objects": lambda: pd.Series(texts(), dtype=object),
    "Arrow table": lambda: pa.table({"a": ones()}),
    "tensor in objects": lambda: [[Slotted(torch().ones(MB // 4))]],
}


@pytest.mark.parametrize("kind", kinds_of(MEGABYTES))
def test_a_megabyte_weighs_one_wherever_it_has_travelled(kind):
    element = MEGABYTES[kind]()
    assert weight(element) == weight(pickle.loads(pickle.dumps(element)))
    assert weight(element) == pytest.approx(MB, rel=0.15)
    assert _native.size_of([MEGABYTES[kind]()]) == pytest.approx(MB, rel=0.15)


@pytest.mark.parametrize("kind", ["grey image", "chat", "many objects"])
def test_a_shuffle_and_a_buffer_of_threads_keep_to_their_bytes(kind):
    made = []
    dataset = hr.range(200).map(lambda i: made.append(i) or MEGABYTES[kind]())
    next(iter(dataset.shuffle(buffer="10MB")))
    assert len(made) <= 15
    with dataset.prefetch(memory="10MB", workers=1, mode="thread") as loader:
        loader.fill()
        assert 7 <= loader.stats().buffered_elements <= 15


def test_a_shuffle_by_bytes_has_one_order_on_every_executor(executor):
    def make(i):
        pixels = np.ones(1000 * (1 + i % 7), np.uint8)
        shared = types.SimpleNamespace(rows=[[pixels]])
        kinds = [[[[pixels]]], [1, pixels], (shared, shared), collections.deque([shared, shared])]
        return i, kinds[i % 4]

    dataset = hr.range(200).map(make).shuffle(buffer="50kB")
    order = [number for number, _ in dataset]
    assert [number for number, _ in load(dataset, **executor)] == order != sorted(order)


@pytest.mark.parametrize(
    ("element", "nbytes"),
    [
        ({"x": ones(), "y": 1}, MB + 256),
        ({"tokens": list(range(100)), "text": "abc"}, 3459),
        ([["a", "bc"], []], 644),
        (Plain(ones()), MB + 256),
        ((ones(), Path("a/b"), len, {1, 2}), MB + 512),
        ((Path("a/b/c.jpg"), 1), 256),
        (datetime.datetime(2020, 1, 1), 128),
    ],
)
def test_what_release_0_1_weighed_rightly_keeps_its_weight(element, nbytes):
    assert weight(element) == nbytes


def test_a_state_from_before_an_element_was_weighed_loses_and_repeats_nothing():
    saved = json.loads((Path(__file__).parent / "fixtures/shuffle-of-images-v1.json").read_text())
    dataset = hr.range(120).map(lambda i: (i, Image.new("L", (100, 100)))).shuffle(buffer="40kB")
    for case in saved:
        with dataset.prefetch(workers=0) as loader:
            loader.load_state_dict(case["state"])
            elements = iter(loader)
            middle = [number for number, _ in itertools.islice(elements, 20)]
            loader.load_state_dict(loader.state_dict())
            rest = [number for number, _ in loader]
        assert sorted(case["taken"] + middle + rest) == list(range(120))


def text_over(whole):
    offsets = pa.py_buffer(np.arange(0, len(whole) + 1, len(whole) // 1000))
    return pa.LargeStringArray.from_buffers(1000, offsets, pa.py_buffer(whole))


SMALL_VIEWS = {
    "array": lambda whole: whole[:10],
    "two of one array": lambda whole: {"x": whole[:10], "y": whole[10:20]},
    "in a dataclass": lambda whole: Record(whole[:10]),
    "in a named tuple": lambda whole: Pair([whole[:10]], 0),
    "in objects": lambda whole: Plain(Slotted(whole[:10])),
    "tensor": lambda whole: torch().from_numpy(whole)[:10],
    "Arrow": lambda whole: pa.table({"a": whole}).slice(0, 10),
    "text in a Series": lambda whole: pd.Series(text_over(whole), dtype="str").iloc[:10],
    "DataFrame": lambda whole: pd.DataFrame({"a": whole}, copy=False).iloc[:10],
}


@pytest.mark.parametrize("kind", kinds_of(SMALL_VIEWS))
def test_a_small_view_counts_for_all_that_it_keeps_alive(kind):
    assert _native.size_of([SMALL_VIEWS[kind](ones())]) == pytest.approx(MB, rel=0.1)


@pytest.mark.framework
def test_a_view_of_what_lives_on_counts_for_itself():
    numbers, tensor = ones(), torch().ones(MB)
    assert _native.size_of([numbers[:10], numbers[10:20], tensor[:10]]) < 1000


@pytest.mark.parametrize("kind", kinds_of(SMALL_VIEWS))
@pytest.mark.parametrize("buffer", [50, "1MB"])
def test_a_shuffle_does_not_hold_what_its_elements_are_views_of(kind, buffer):
    wholes = []

    def make(_):
        wholes.append(weakref.ref(whole := ones()))
        return SMALL_VIEWS[kind](whole)

    elements = iter(hr.range(40).map(make).shuffle(buffer=buffer))
    first = next(elements)
    assert len(wholes) == 40
    assert sum(whole() is not None for whole in wholes) <= 5
    expected = SMALL_VIEWS[kind](ones())
    assert type(first) is type(expected)
    assert kind == "in objects" or str(first) == str(expected)


def test_objects_with_no_small_view_are_left_as_they_are():
    circle = []
    circle.append(circle)
    objects = [Plain(ones(9)), Plain(circle), family(), sys.stdout, types.SimpleNamespace(a=sys)]
    assert all(compacted(each) is each for each in objects)
    assert all(weight(each) > 0 for each in objects)
