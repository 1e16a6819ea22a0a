"""A loader's epochs and iterators, and that what it gives belongs to the consumer."""

import dataclasses
import itertools
import os
import pickle
import threading
import time

import numpy as np
import pytest
from support import Log, load

import headrace as hr


def shared_bytes(loader):
    return os.fstat(loader._driver.executor._file.descriptor).st_blocks * 512


def test_no_work_of_the_next_epoch_is_done_ahead(mode, tmp_path):
    log = Log(tmp_path / "log")
    with hr.range(20).map(log.add).prefetch(1000, mode=mode) as loader:
        list(loader)
        assert loader.stats().buffered_elements == 0
    assert len(log.lines()) == 20


@pytest.mark.long
def test_giving_up_epochs_leaks_no_shared_memory():
    dataset = hr.generate(lambda: (np.ones(10**5) for _ in range(99))).map(np.negative).batch(2)
    with dataset.prefetch(8, workers=2) as loader:
        for _ in range(150):
            assert next(iter(loader)).sum() == -2e5
        assert shared_bytes(loader) < 100e6


def test_len_where_it_is_known(executor):
    with hr.range(10).filter(bool).cache().batch(4).prefetch(**executor) as loader:
        assert len(loader) == len(list(loader)) == 3
    for dataset in (hr.range(3).repeat(), hr.range(3).filter(bool)):
        with pytest.raises(TypeError, match=r"end|stream"):
            len(dataset.prefetch(**executor))


def test_a_closed_loader_says_so(executor):
    with hr.range(10**6).prefetch(**executor) as loader:
        elements = iter(loader)
        next(elements)
    loader.close()
    for use in (lambda: next(elements), lambda: iter(loader), loader.fill):
        with pytest.raises(hr.PipelineError, match="closed"):
            use()
    assert loader.stats().buffered_elements == 0
    with pytest.raises(TypeError, match="dataset"):
        pickle.dumps(loader)


def test_closing_wakes_a_thread_that_waits(mode):
    loader = hr.range(3).map(lambda _: time.sleep(3)).prefetch(mode=mode)
    elements = iter(loader)
    closer = threading.Timer(0.3, loader.close)
    closer.start()
    with pytest.raises(hr.PipelineError, match="closed"):
        next(elements)
    closer.join()


def test_stats_is_a_frozen_record_that_prints():
    with hr.arrays(np.zeros((10, 1000))).prefetch(10**15, memory="1.5 GiB", workers=2) as loader:
        loader.fill()
        next(iter(loader))
        stats = loader.stats()
    assert (stats.buffered_elements, stats.taken_elements) == (9, 1)
    assert 72_000 <= stats.buffered_bytes < 75_000
    assert (stats.memory_limit, len(stats.worker_pids)) == (3 * 2**29, 2)
    assert "All the rest of this epoch" in str(stats)
    with pytest.raises(dataclasses.FrozenInstanceError):
        stats.skipped = 1


def test_each_epoch_sees_what_functions_hold_at_its_start():
    factor = [1]
    with hr.range(3).map(lambda x: x * factor[0]).prefetch() as loader:
        factor[0] = 2
        assert list(loader) == [0, 2, 4]
        factor[0] = 3
        assert list(loader) == [0, 3, 6]


def arrays_in(value):
    if isinstance(value, np.ndarray):
        return [value]
    parts = value.values() if isinstance(value, dict) else value
    return [array for part in parts for array in arrays_in(part)]


def aliasing(width):
    table = np.arange(12.0 * width).reshape(12, width)
    constant = np.broadcast_to(1.0, width)

    def reusing():
        buffer = np.empty(width)
        for row in table:
            buffer[:] = row
            yield {"a": buffer, "b": [buffer[:]]}

    return {
        "arrays": hr.arrays(table).repeat(2),
        "source": hr.source(list(table)).repeat(2),
        "twice in one": hr.range(9).map(lambda i: (row := table[i].copy(), row, row[:])),
        "constant": hr.range(9).map(lambda _: {"c": constant, "in a list": [constant]}),
        "batched": hr.arrays(table).map(lambda rows: (rows, rows), batched=True).batch(1),
        "windows": hr.arrays(table).window(3, shift=1, drop_remainder=True).batch(2),
        "cache": hr.arrays(table).cache().repeat(2).batch(3),
        "generator": hr.generate(reusing),
    }


@pytest.mark.parametrize("width", [4, 20_000])
def test_what_a_loader_gives_is_yours(width, executor):
    for name, dataset in aliasing(width).items():
        expected = [array.copy() for array in arrays_in(list(dataset))]
        with dataset.prefetch(2, **executor) as loader:
            kept = arrays_in(list(loader))
            for array in kept:
                array += 1
            again = arrays_in(list(loader))
        for array, fresh, wanted in zip(kept, again, expected, strict=True):
            assert np.array_equal(array, wanted + 1), name
            assert np.array_equal(fresh, wanted), name


def test_other_objects_are_yours_too(executor):
    lists = [[1], [2]]
    got = load(hr.source(lists).repeat(2), **executor)
    got[0].append(0)
    assert (got, lists) == ([[1, 0], [2], [1], [2]], [[1], [2]])


def test_an_array_that_a_worker_still_holds_is_not_given_away():
    def keeping():
        history = []
        for i in range(40):
            history.append(np.full(50_000, i))
            yield np.full(50_000, i), history[-1], int(sum(array[0] for array in history))

    for i, (fresh, held, total) in enumerate(hr.generate(keeping).prefetch(1)):
        assert (fresh[-1], held[-1], total) == (i, i, i * (i + 1) // 2)
        fresh[:] = held[:] = -1


def test_keeping_a_label_does_not_keep_its_image():
    dataset = hr.range(300).map(lambda i: (np.ones(10**6, np.uint8), np.array([i])))
    with dataset.prefetch(4) as loader:
        labels = [label for _, label in loader]
        assert shared_bytes(loader) < 50e6
    assert np.concatenate(labels).tolist() == list(range(300))


@pytest.mark.parametrize("width", [4, 20_000])
def test_functions_get_read_only_arrays_from_arrays_and_cache(width, executor):
    table = hr.arrays(np.zeros((8, width)))
    ragged = hr.range(8).map(lambda i: np.zeros(width + i))
    sources = [table, table.shuffle(), table.cache().shuffle(), ragged.cache()]
    sources += [table.filter(len).take(8), table.map(lambda x: x).filter(len).skip(0)]
    writable = hr.concat([source.map(lambda x: x.flags.writeable) for source in sources])
    assert load(writable, **executor) == [False] * 48


def test_functions_may_change_batches_and_windows(executor):
    def centre(x):
        x -= x.mean()
        return x

    table = hr.arrays(np.arange(20.0))
    for dataset in (table.batch(4), table.window(4, shift=1, drop_remainder=True)):
        got = load(dataset.map(centre), **executor)
        assert [x.tolist() for x in got] == [[-1.5, -0.5, 0.5, 1.5]] * len(dataset)


class Untouchable:
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return index

    def __repr__(self):
        raise AssertionError("repr")

    def __hash__(self):
        raise AssertionError("hash")

    def __eq__(self, other):
        raise AssertionError("==")


def test_user_data_is_never_printed_hashed_or_compared(executor):
    outer = hr.source([Untouchable(), Untouchable()]).shuffle().filter(bool).shuffle(buffer=2)
    nested = outer.flat_map(lambda inner: hr.source(inner).shuffle())
    assert "flat_map" in repr(nested)
    assert sorted(load(nested, **executor)) == sorted([*range(5)] * 2)
    assert len(load(outer.batch(2), **executor)[0]) == 2


def test_building_and_iterating_start_no_thread(tmp_path):
    log = Log(tmp_path / "log")
    before = threading.active_count()
    dataset = hr.range(99).map(log.add).cache().shuffle().interleave(lambda _: [1], 2).batch(2)
    dataset.prefetch()
    assert log.lines() == []
    assert all(threading.active_count() <= before for _ in itertools.islice(dataset, 5))
