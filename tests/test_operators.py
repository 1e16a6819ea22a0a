"""What the operators give, in the cases that the model of random pipelines does not reach."""

import collections
import dataclasses
import pickle

import numpy as np
import pytest
from support import Log, assert_same, load

import headrace as hr

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(slots=True)
class Checked:
    value: int

    def __post_init__(self):
        assert isinstance(self.value, int)


def objects(*items):
    return np.fromiter(items, object)


def batch_of(rows, **options):
    [batch] = hr.source(rows).batch(len(rows), **options)
    return batch


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([1, 2], np.array([1, 2])),
        ([1, 2.5], np.array([1, 2.5])),
        ([True, False], np.array([True, False])),
        ([np.float16(1), np.float16(2)], np.array([1, 2], np.float16)),
        ([2**63 + 1, -1], objects(2**63 + 1, -1)),
        ([[1, 2], [3, 4]], np.array([[1, 2], [3, 4]])),
        ([np.ones(1, np.int8), np.ones(1, np.float32)], np.ones((2, 1), np.float32)),
        (["a", "bc"], objects("a", "bc")),
        ([b"a\0", b""], objects(b"a\0", b"")),
        ([None, "a"], objects(None, "a")),
        ([["a"], [], ["b", "c"]], objects(["a"], [], ["b", "c"])),
        ([{"a": 1, "b": 2}, {"b": 4, "a": 3}], {"a": np.array([1, 3]), "b": np.array([2, 4])}),
        ([Pair(1, ("x",)), Pair(2, ("y",))], Pair(np.array([1, 2]), (objects("x", "y"),))),
        ([collections.OrderedDict(a=1)], collections.OrderedDict(a=np.array([1]))),
    ],
)
def test_batch_stacks(rows, expected):
    assert_same(batch_of(rows), expected)


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "f8", "c16", "S3"])
def test_batch_copies_any_view_of_an_image(dtype):
    rng = np.random.default_rng(0)
    for _ in range(60):
        shape = [*rng.integers(1, 4, rng.integers(2)), 70, 60, *rng.integers(1, 6, rng.integers(2))]
        image = rng.integers(0, 200, shape).astype(dtype)
        view = image[tuple(slice(None, None, rng.choice([1, 1, -1, 2, -3])) for _ in shape)]
        if rng.random() < 0.3:
            view = view.transpose(rng.permutation(view.ndim))
        assert_same(batch_of([view, view]), np.array([view, view]))


@pytest.mark.parametrize("width", [1, 63, 523, 4096, 4097, 70_001])
def test_large_shuffled_batches_of_arrays_from_a_worker(width):
    size = 600_000 // width + 1
    table = np.random.default_rng(0).integers(0, 256, (5 * size, width + 1), np.uint8)[:, 1:]
    batches = hr.arrays((table, np.arange(len(table)))).shuffle().batch(size)
    for rows, chosen in batches.prefetch(workers=1):
        assert_same(rows, table[chosen])


def test_an_indexed_is_true_unless_it_is_empty():
    assert [bool(each) for each in (hr.range(0), hr.range(1), hr.range(1).repeat())] == [0, 1, 1]


def test_batch_rebuilds_a_dataclass_without_its_checks():
    assert batch_of([Checked(1), Checked(2)]).value.tolist() == [1, 2]


def test_batch_pads():
    rows = [
        {"ids": [], "grid": np.ones((1, 2), np.uint8), "words": objects("a")},
        {"ids": [5, 6], "grid": np.ones((2, 1), np.uint8), "words": objects("b", "c")},
    ]
    batch = batch_of(rows, pad={"ids": -1, "grid": 7, "words": 0})
    assert_same(batch["ids"], np.array([[-1, -1], [5, 6]]))
    assert_same(batch["grid"], np.array([[[1, 1], [7, 7]], [[1, 7], [1, 7]]], np.uint8))
    assert batch["words"].tolist() == [["a", ""], ["b", "c"]]


def test_a_batch_has_the_dtype_of_its_own_elements():
    batches = list(hr.source([1, 2, 3, 4.5]).batch(2))
    assert [batch.dtype.kind for batch in batches] == ["i", "f"]


def test_window_starts_afresh_at_each_key():
    data = hr.source([0, 1, 2, 10, 11, 20])

    def windows(*arguments):
        return [w.tolist() for w in data.window(*arguments, key=lambda x: x // 10)]

    assert windows(2, 1, 1, True) == [[0, 1], [1, 2], [10, 11]]
    assert windows(2) == [[0, 1], [2], [10, 11], [20]]


def test_overlapping_windows_make_each_element_once(executor, tmp_path):
    log = Log(tmp_path / "log")
    load(hr.range(40).map(lambda x: log.add(x) or x).window(8, shift=1).map(len), **executor)
    assert len(log.lines()) == 40


def test_indexed_stages_read_only_what_is_asked_for():
    read = []
    data = hr.range(10**12).map(lambda x: read.append(x) or x)
    assert list(data.skip(10**9).take(2)) == [10**9, 10**9 + 1] == read
    assert data.batch(2)[-1].tolist() == [10**12 - 2, 10**12 - 1] == read[2:]


def test_what_stays_indexed():
    data = hr.range(6)
    indexed = [data.map(str), data.shuffle(), data.repeat(), data.epoch(1), data.take(2)]
    indexed += [data.enumerate(), data.batch(2), data.window(2), data.filter(bool).cache()]
    streams = [data.filter(bool), data.flat_map(range), data.shuffle(buffer=2), data.unbatch()]
    streams += [data.window(2, key=bool), data.transform(iter), data.skip_errors(1)]
    assert all(isinstance(each, hr.Indexed) for each in [*indexed, hr.concat([data, data])])
    assert not any(isinstance(each, hr.Indexed) for each in [*streams, hr.zip([data, streams[0]])])


def test_indexing():
    data = hr.source(list("abcde"))
    assert (data[np.int64(-1)], list(data[np.arange(5) % 2 == 0]), list(data[[]])) == (
        "e",
        list("ace"),
        [],
    )
    assert list(data.repeat()[3::4].take(3)) == list("dcb")
    assert len(data.repeat().batch(2).take(7)) == 7


def test_generators_are_read_no_further_than_needed_and_closed():
    events = []

    def numbers():
        try:
            for i in range(100):
                events.append(i)
                yield i
        finally:
            events.append("closed")

    assert len(list(hr.generate(numbers).map(int).batch(2).take(2))) == 2
    assert events == [0, 1, 2, 3, "closed"]


@pytest.mark.parametrize("asynchronous", [False, True])
def test_what_a_generator_yields_is_taken_at_the_yield(asynchronous):
    def reusing():
        element = {"array": np.zeros(1), "list": [0], "pair": Pair(np.zeros(1), Checked(0))}
        for i in range(3):
            element["array"][0] = element["list"][0] = element["pair"].left[0] = i
            element["pair"].right.value = i
            yield element

    async def reusing_async():
        for element in reusing():
            yield element

    [batch] = hr.generate(reusing_async if asynchronous else reusing).batch(3)
    leaves = batch["array"], batch["list"], batch["pair"].left, batch["pair"].right.value
    assert [leaf.ravel().tolist() for leaf in leaves] == [[0, 1, 2]] * 4


def test_elements_that_contain_themselves_travel(executor):
    def cycles():
        node = {}
        node["left"] = node["right"] = node
        yield node

    [got] = load(hr.generate(cycles).cache(), **executor)
    assert got["left"]["right"] is got["left"]


@pytest.mark.framework
def test_source_uses_batched_reads_and_knows_torch_datasets():
    import torch

    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 20

        def __getitems__(self, indices):
            return [2 * i for i in indices]

    class Stream(torch.utils.data.IterableDataset):
        def __len__(self):
            return 2

        def __iter__(self):
            return iter("ab")

    assert list(hr.source(Rows())) == list(range(0, 40, 2))
    assert list(hr.source(Stream())) == ["a", "b"]


def test_a_cache_is_computed_once_for_all_readers(executor, tmp_path):
    log = Log(tmp_path / "log")
    cached = hr.range(30).map(lambda x: log.add(x) or {"x": [x]}).cache()
    expected = [{"x": [x]} for x in range(30)]
    assert load(cached.repeat(2), **executor) == 2 * expected
    cached[0]["x"].append("changed")
    assert (
        list(cached)
        == load(cached, workers=2)
        == list(pickle.loads(pickle.dumps(cached)))
        == expected
    )
    assert len(log.lines()) == 30


def test_transform_may_catch_an_error_and_go_on():
    def forgiving(rows):
        while True:
            try:
                yield from rows
            except ZeroDivisionError:
                yield None
            else:
                return

    assert list(hr.range(-1, 2).map(lambda x: 1 // x).transform(forgiving)) == [-1, None, 1]


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_batch_copies_mirrored_images_of_any_width(channels, dtype):
    for width in range(20, 36):
        images = np.random.default_rng(width).integers(0, 256, (2, 120, width, channels))
        for view in np.s_[:, ::-1], np.s_[::-1, -2::-1], np.s_[..., ::-1], np.s_[:, ::-2]:
            views = [image[view] for image in images.astype(dtype)]
            assert_same(list(hr.source(views).batch(2)), [np.stack(views)])
