"""No element moves between the parts of a dataset, from one epoch to the next or as data grows."""

import itertools

import numpy as np
import pytest
import table_files
from support import load

import headrace as hr


def data():
    return hr.range(100)


def shuffled():
    return data().shuffle()


CUTS = {
    "skip": lambda d: d.skip(8),
    "a slice with a start": lambda d: d[8:],
    "a slice within": lambda d: d[3:8],
    "a slice from the end": lambda d: d[-2:],
    "a slice backwards": lambda d: d[:7:-1],
    "the start of the reverse": lambda d: d[::-1].map(repr).take(2),
    "the start of rotated indices": lambda d: d[np.roll(np.arange(len(d)), 3)][:2],
    "every other": lambda d: d[1::2],
    "indices": lambda d: d[[5, 3]],
    "indices from the end": lambda d: d[[-1]],
    "a mask": lambda d: d[np.arange(len(d)) >= 8],
}
NEW_ORDERS = {
    "a shuffle": shuffled,
    "a seed written out": lambda: data().shuffle(7),
    "maps": lambda: shuffled().map(abs).random_map(lambda x, _: x).enumerate(),
    "batches": lambda: shuffled().batch(5),
    "windows": lambda: shuffled().window(5),
    "a subset": lambda: shuffled().take(50),
    "a shard": lambda: shuffled().shard(0, 2),
    "a shuffled part": lambda: data().split([0.5, 0.5])[0].shuffle(),
    "a second shuffle": lambda: shuffled().epoch(0).shuffle(),
    "one repetition": lambda: shuffled().repeat(1),
    "a zip": lambda: hr.zip([data(), shuffled()]),
    "a concat": lambda: hr.concat([hr.range(1), shuffled()]).map(abs)[:50],
}
NEW_STREAMS = {
    "a filter": lambda: shuffled().filter(bool),
    "a buffer": lambda: data().shuffle(buffer=10),
    "a buffer of bytes": lambda: hr.generate(lambda: range(99)).shuffle(buffer="2kB"),
    "an expansion": lambda: shuffled().flat_map(range),
    "a transform": lambda: shuffled().transform(iter),
}


@pytest.mark.parametrize(
    ("order", "cut"),
    [*itertools.product(NEW_ORDERS, CUTS), *itertools.product(NEW_STREAMS, ["skip"])],
)
def test_a_cut_of_a_shuffle_is_refused_until_it_is_pinned(order, cut):
    dataset = (NEW_ORDERS | NEW_STREAMS)[order]()
    with pytest.raises(hr.PipelineError, match=r"held-out.*\.split\(.*\.epoch\(0\)"):
        CUTS[cut](dataset)
    part = CUTS[cut](dataset.epoch(0))
    assert repr(list(part)) == repr(list(part.epoch(1))) != "[]"


def test_a_cut_is_refused_before_files_are_counted(tmp_path):
    rows = table_files.texts(tmp_path)
    for make in [lambda: rows.shuffle()[-5:], lambda: rows.shuffle(buffer=1).skip(5)]:
        with pytest.raises(hr.PipelineError, match="held-out"):
            make()
    assert rows._node.prepass.node is not None


@pytest.mark.parametrize(
    "choose",
    [
        lambda d: d.take(20),
        lambda d: d[:20],
        lambda d: d[0:-80],
        lambda d: d[::5],
        lambda d: d[19::-1],
        lambda d: d[list(range(20))],
        lambda d: d[np.arange(100) < 20],
        lambda d: d.skip(0).take(20),
        lambda d: d.shard(3, 5),
    ],
)
def test_a_choice_from_the_start_or_a_shard_is_a_new_subset_in_each_epoch(choose):
    first, second = (set(choose(shuffled()).epoch(epoch)) for epoch in range(2))
    assert len(first) == len(second) == 20
    assert first != second


@pytest.mark.parametrize(
    "make",
    [
        lambda: shuffled().repeat(),
        lambda: shuffled().repeat(3),
        lambda: shuffled().repeat().take(500).batch(2),
        lambda: data().repeat().shuffle(buffer=10),
        lambda: hr.mix([shuffled(), hr.range(3)]).take(500),
    ],
)
def test_data_that_repeats_can_be_resumed_by_hand(make):
    assert repr(list(make().skip(130).take(5))) == repr(list(make().take(135))[130:])


@pytest.mark.parametrize(
    "make",
    [
        lambda: data().skip(80).shuffle(),
        lambda: data().skip(80).shuffle(buffer=5),
        lambda: data().random_map(lambda x, _: x)[80:],
        lambda: shuffled().epoch(0).cache()[80:],
        lambda: shuffled().split([0.5, 0.5])[0][10:],
        lambda: shuffled().take(50).split([0.5, 0.5])[1],
        lambda: hr.concat([shuffled(), hr.range(100, 200).shuffle()]).map(abs)[100:],
        lambda: hr.concat([hr.range(100, 200), shuffled()]).skip(50),
        lambda: shuffled()[::-1],
        lambda: shuffled()[-100:],
        lambda: shuffled().skip(100),
    ],
)
def test_a_cut_that_nothing_crosses_is_allowed(make):
    assert set(make()) == set(make().epoch(1))


def test_repeated_data_is_not_split():
    joined = hr.concat([data(), shuffled().repeat(3).map(abs)])
    for repeated in (data().repeat(2), data().repeat(2).enumerate(), joined):
        with pytest.raises(hr.PipelineError, match="Split first, then repeat"):
            repeated.split([0.8, 0.2])


DIVISIONS = {
    "split": lambda d: d.split([0.8, 0.2])[1],
    "split of a subset": lambda d: d.shuffle().take(50).split([0.8, 0.2])[0],
    "split of a concat": lambda d: hr.concat([d.map(abs), hr.range(3)]).split([0.8, 0.2])[0],
    "skip": lambda d: d.shuffle().epoch(0).skip(80),
    "a slice": lambda d: d.shuffle().epoch(0)[80:90],
    "indices": lambda d: d.shuffle().epoch(0)[[3, 4]],
}


@pytest.mark.parametrize("division", DIVISIONS)
def test_a_list_that_grows_after_it_was_divided_is_refused(division, executor):
    items = list(range(100))
    part = DIVISIONS[division](hr.source(items))
    assert load(part, **executor) == list(part)
    items.append(100)
    for read in (list, len, lambda d: d[0], lambda d: load(d, **executor)):
        with pytest.raises(hr.PipelineError, match=r"keep the 100 elements.*has 101.*list\(items"):
            read(part)


def test_a_list_that_is_filled_after_a_cut_of_its_shuffle_is_refused():
    items = []
    rest = hr.source(items).shuffle().skip(8)
    items += range(10)
    with pytest.raises(hr.PipelineError, match="held-out"):
        list(rest)


def test_a_list_that_grows_under_a_divided_count_is_refused():
    episodes = [hr.Episode({"x": [1, 2, 3]}) for _ in range(9)]
    counted = hr.steps(episodes), hr.source(episodes).filter(len, indexed=True)
    parts = [each.split([2 / 3, 1 / 3])[0] for each in counted]
    assert list(map(len, parts)) == [18, 6]
    episodes.append(episodes[0][:2])
    for part in parts:
        with pytest.raises(hr.PipelineError, match=r"has changed.*held-out"):
            list(part)


def test_a_list_may_grow_where_nothing_changes_sides():
    items = list(range(100))
    source = hr.source(items)
    parts = [
        source.map(abs).take(100).split([0.8, 0.2])[0],
        source.cache().split([0.8, 0.2])[0],
    ]
    rest, subset, before = source.skip(80), source.shuffle()[:101], [list(p) for p in parts]
    items.append(100)
    assert [list(part) for part in parts] == before
    assert (len(rest), len(subset)) == (21, 101)


class Samples:
    def __init__(self):
        self.samples, self.negatives = list(range(40)), list(range(9))

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, i):
        return self.samples[i]


def test_a_source_that_is_shuffled_in_place_after_a_split_is_refused(executor):
    items, array, dataset = list(range(40)), np.arange(40), Samples()
    sources = hr.source(items), hr.arrays(array), hr.source(dataset)
    for source, order in zip(sources, (items, array, dataset.samples), strict=True):
        train, _ = source.split([0.8, 0.2])
        with train.prefetch(**executor) as loader:
            order[0] = 100
            dataset.negatives.reverse()
            assert len(list(loader)) == 32
            np.random.default_rng(0).shuffle(order)
            for data in (loader, train):
                with pytest.raises(hr.PipelineError, match="same elements in another"):
                    list(data)


def test_a_source_that_is_both_edited_and_shuffled_after_a_split_is_refused():
    rows, names, array = [{"x": i} for i in range(40)], list(map(str, range(40))), np.arange(40)
    parts = [
        each.split([0.8, 0.2])[0] for each in (*map(hr.source, (rows, names)), hr.arrays(array))
    ]
    for row in rows:
        row["weight"] = 0.5
    names[0], array[0] = "new", 100
    for part, order in zip(parts, (rows, names, array), strict=True):
        np.random.default_rng(0).shuffle(order)
        with pytest.raises(hr.PipelineError, match="same elements in another"):
            list(part)


def test_labels_may_be_corrected_after_a_split():
    labels = np.arange(40) % 2
    train, _ = hr.arrays(labels).split([0.8, 0.2])
    labels[:3] = 1, 0, 1
    assert len(list(train)) == 32


EPISODES = [hr.Episode({"x": np.arange(20) + 20 * n, "y": np.zeros(20)}) for n in range(3)]


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize(
    "overlapping",
    [
        lambda: data().window(4, shift=1),
        lambda: data().window(2, shift=2, stride=2).map(len).shuffle(),
        lambda: data().filter(bool).window(4, shift=3).cache(),
        lambda: hr.concat([data(), hr.steps(EPISODES, {"x": [-1, 0], "y": 0})]),
        lambda: hr.steps(EPISODES, {"x": range(4)}, complete=True).batch(2),
        lambda: hr.anchors(EPISODES),
    ],
)
def test_windows_that_share_rows_are_split_only_on_request(overlapping, shuffle):
    with pytest.raises(hr.PipelineError, match=r"overlap.*Split the episodes.*allow_overlap=True"):
        overlapping().split([0.8, 0.2], shuffle=shuffle)
    parts = overlapping().split([0.8, 0.2], shuffle=shuffle, allow_overlap=True)
    assert sum(map(len, parts)) == len(overlapping())


@pytest.mark.parametrize(
    ("windows", "key"),
    [
        (lambda: data().window(4), None),
        (lambda: data().window(2, shift=3, stride=2), None),
        (lambda: hr.steps(EPISODES).map(lambda step: step["x"]), None),
        (lambda: hr.steps(EPISODES, {"x": 0, "y": [1]}).map(lambda pair: pair[0]["x"]), None),
        (lambda: hr.steps(EPISODES, {"x": [0, 1]}).map(lambda p: p[0]["x"]), lambda x: x[0] // 20),
    ],
)
def test_windows_that_are_split_share_no_row(windows, key):
    parts = windows().split([0.5, 0.5], key=key)
    train, held_out = ({row for each in part for row in np.ravel(each)} for part in parts)
    assert train and held_out and not train & held_out


def test_data_that_repeats_behind_a_cache_is_not_split():
    with pytest.raises(hr.PipelineError, match="data that repeats"):
        data().repeat(2).cache().split([0.8, 0.2])
