"""`window(contiguous=True)` against a model with lists of runs, and the warning of short runs."""

import gzip
import itertools
import random

import numpy as np
import pytest
import table_files
import tar_files
from pipelines import jitter, tfrecords
from resuming import check_every_step, states_and_elements
from support import EXECUTORS, load, run_script

import headrace as hr


def windows_of(runs, size, shift=1, stride=1, drop=False):
    span = (size - 1) * stride + 1
    cut = (run[i : i + span : stride] for run in runs for i in range(0, len(run), shift))
    return [window for window in cut if len(window) == size or not drop]


def kept(runs, keeps):
    return [list(part) for run in runs for on, part in itertools.groupby(run, keeps) if on]


def at_positions(runs, keeps):
    numbers = itertools.count()
    return kept(runs, lambda _: keeps(next(numbers)))


def random_source(rng, depth):
    values = rng.sample(range(1000), rng.randint(0, 25))
    kind = rng.randrange(7 if depth else 3)
    if kind < 3:
        make = hr.source, lambda v: hr.arrays(np.array(v, int)), lambda v: hr.generate(lambda: v)
        return make[kind](values), [values]
    if kind == 3:
        lists = [values[:4], [], values[4:]]
        if rng.random() < 0.3:
            return hr.source(lists).unbatch(), lists
        return hr.source(lists).flat_map(rng.choice([list, iter])), lists
    parts, runs = zip(*(random_pipeline(rng, depth - 1) for _ in range(2)), strict=True)
    data = hr.range(2).flat_map(parts.__getitem__) if kind == 4 else hr.concat(parts)
    return data, runs[0] + runs[1]


def random_stage(rng, data, runs):
    n, total = rng.randint(3, 9), sum(map(len, runs))
    kind = rng.randrange(9 if isinstance(data, hr.Indexed) else 6)
    if kind == 0:
        return data.filter(lambda x: x % n != 0, batched=n < 6), kept(runs, lambda x: x % n != 0)
    if kind == 1:
        failing = data.map(lambda x: x + 0 // int(x % n))
        return failing.skip_errors(999), kept(runs, lambda x: x % n != 0)
    if kind == 2:
        return data.repeat(2), runs + runs
    if kind == 3:
        return data.skip(n).take(30), at_positions(runs, lambda i: n <= i < n + 30)
    if kind == 4:
        other = hr.range(999).filter(lambda i: i % (n + 1) != n)
        numbers = itertools.count()
        groups = (itertools.groupby(run, lambda _: next(numbers) // n) for run in runs)
        cut = [list(part) for group in groups for _, part in group]
        return hr.zip([data, other], strict=False).map(lambda pair: pair[0]), cut
    if kind == 5:
        return data.enumerate().take_while(bool).map(lambda pair: pair[1]).epoch(1), runs
    if kind == 6:
        return data.filter(lambda x: x % n != 0, indexed=True), kept(runs, lambda x: x % n != 0)
    mask = np.arange(total) % n != 1
    return data[mask if kind == 7 else mask.nonzero()[0] - total], at_positions(runs, mask.item)


def random_pipeline(rng, depth):
    data, runs = random_source(rng, depth)
    for _ in range(rng.randint(0, 2)):
        data, runs = random_stage(rng, data, runs)
    return data, runs


def as_lists(windows):
    return [window.tolist() for window in windows]


def test_random_pipelines_give_the_windows_of_their_runs_and_resume():
    for seed in range(150):
        rng = random.Random(seed)
        data, runs = random_pipeline(rng, 2)
        shape = rng.randint(1, 4), rng.randint(1, 5), rng.randint(1, 2), rng.random() < 0.5
        key = rng.choice([None, lambda x: x > 200])
        if key:
            runs = [list(part) for run in runs for _, part in itertools.groupby(run, key)]
        windows, expected = data.window(*shape, key=key, contiguous=True), windows_of(runs, *shape)
        assert as_lists(windows) == expected, seed
        if seed % 5 == 0:
            with windows.prefetch(mode="thread", workers=2) as loader:
                states, elements = states_and_elements(loader)
            assert as_lists(elements) == expected, seed
            with windows.prefetch(workers=0) as loader:
                check_every_step(loader, states, elements, seed, stride=1 + len(states) // 10)


def gzipped_csvs(folder):
    for number, ids in enumerate(table_files.PARTS):
        text = "id\n" + "".join(f"{i}\n" for i in ids)
        (folder / f"{number}.csv.gz").write_bytes(gzip.compress(text.encode()))
    return hr.csv(folder / "*.gz")


TABLE = [13, 0, 17]
READERS = {
    "parquet": (table_files.parquets, TABLE),
    "parquet, large groups": (table_files.large_groups, TABLE),
    "array_record": (table_files.array_records, TABLE),
    "csv": (table_files.csvs, TABLE),
    "csv, compressed": (gzipped_csvs, TABLE),
    "jsonl": (table_files.jsonls, TABLE),
    "text": (table_files.texts, TABLE),
    "tfrecord": (tfrecords, [0, 40, 80]),
    "tfrecord, compressed": (lambda folder: tfrecords(folder, "gzip"), [0, 40, 80]),
    "webdataset": (tar_files.shards, [7, 0, 1, 12]),
    "webdataset, compressed": (
        lambda folder: tar_files.shards(folder, gzip.compress),
        [7, 0, 1, 12],
    ),
    "tfds": (lambda folder: hr.tfds(tar_files.robot(folder, [1, 2, 3], [1, 2, 3, 4])), [3, 4]),
}


def positions(data):
    return data.enumerate().map(lambda pair: pair[0])


def runs_of(lengths):
    bounds = itertools.pairwise([0, *itertools.accumulate(lengths)])
    return [list(range(*each)) for each in bounds]


@pytest.mark.parametrize("reader", READERS)
def test_no_window_spans_the_end_of_a_file_or_a_dropped_row(reader, tmp_path):
    make, lengths = READERS[reader]
    expected = windows_of(kept(runs_of(lengths), lambda i: i != 5), 3)
    for options in EXECUTORS["inline"], EXECUTORS["thread"]:
        windows = positions(make(tmp_path)).filter(lambda i: i != 5).window(3, 1, contiguous=True)
        assert as_lists(load(windows, **options)) == expected


@pytest.mark.filterwarnings("ignore:shard")
def test_files_end_runs_behind_a_cache_a_flat_map_and_a_shard_by_files(tmp_path):
    rows = table_files.parquets(tmp_path).map(lambda row: row["id"]).filter(lambda i: i != 5)
    expected = windows_of(kept(runs_of(TABLE), lambda i: i != 5), 3)
    for data in (
        rows.cache(),
        rows.cache(tmp_path / "cache"),
        hr.range(1).shuffle().flat_map(lambda _: rows),
        rows.shard(0, 2, by="files"),
    ):
        assert as_lists(load(data.window(3, 1, contiguous=True), workers=0)) == expected


def test_a_random_stage_after_a_reader_draws_what_it_did(tmp_path):
    drawn = tfrecords(tmp_path).random_map(jitter).map(lambda pair: pair[1])
    assert np.concatenate(list(drawn.window(7, contiguous=True))).tolist() == list(drawn)


UNKNOWN = {
    "shuffle": lambda data: data.shuffle().map(abs),
    "split": lambda data: data.split([0.5, 0.5])[0],
    "mix": lambda data: hr.mix([data, data]),
    "shard": lambda data: data.shard(0, 2),
    "slice": lambda data: data[::2],
    "interleave": lambda data: data.interleave(range),
    "transform": lambda data: data.transform(iter),
    "batch": lambda data: data.batch(2).unbatch(),
    "cache": lambda data: data.repeat(2).cache(),
    "epoch": lambda data: data.repeat(2).random_map(jitter).epoch(0),
}


@pytest.mark.parametrize("stage", UNKNOWN)
def test_it_raises_at_once_where_neighbours_are_unknown(stage):
    with pytest.raises(hr.PipelineError, match=f"neighbours in their source, but {stage}"):
        UNKNOWN[stage](hr.range(8)).window(2, contiguous=True)


def test_a_shuffle_within_a_flat_map_raises_when_it_is_opened():
    windows = hr.range(2).flat_map(lambda _: hr.range(9).shuffle()).window(2, contiguous=True)
    with pytest.raises(hr.PipelineError, match="but shuffle"):
        list(windows)


def test_a_state_knows_the_option():
    data = hr.range(9).filter(bool)
    state = data.window(2).prefetch(workers=0).state_dict()
    with pytest.raises(hr.StateError, match="contiguous"):
        data.window(2, contiguous=True).prefetch(workers=0).load_state_dict(state)


def by_series(data, drop_remainder=True):
    return data.window(4, drop_remainder=drop_remainder, key=lambda i: i % 5)


@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_window_that_drops_nearly_all_says_so_once(executor, caplog):
    assert load(by_series(hr.range(60)), **EXECUTORS[executor]) == []
    [message] = caplog.messages
    assert "dropped 60 of 60 elements" in message
    assert "hr.series" in message


def test_the_warning_shows_where_no_logging_is_set_up(tmp_path):
    code = """
        sys.stdout.flush()
        os.dup2(1, 2)
        with hr.range(60).window(4, 1, 1, True, key=lambda i: i % 5).prefetch(workers=1) as loader:
            list(loader)
    """
    assert run_script(tmp_path, code).count("hr.series(") == 1


def test_the_warning_does_not_wait_for_an_end(caplog):
    late = hr.concat([hr.range(10_050), hr.source([0]).repeat()])
    assert next(iter(by_series(late))).tolist() == [0] * 4
    assert len(caplog.messages) == 1


def test_there_is_no_warning_if_little_is_dropped(caplog):
    assert len(list(by_series(hr.range(60), drop_remainder=False))) == 60
    assert len(list(by_series(hr.source([1] * 8 + [2, 3, 4])))) == 2
    assert list(by_series(hr.source([1, 1]))) == []
    assert not caplog.messages
