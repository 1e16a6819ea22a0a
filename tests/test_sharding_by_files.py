"""`shard(by="files")`: each element once, no look at other ranks' files, and draws that differ."""

import gzip
import json
import pickle
import random
import sys
import warnings
from pathlib import Path

import cloudpickle
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from remote_servers import serving
from resuming import check_every_step, saved, states_and_elements
from support import load
from table_files import write_array_record
from tar_files import numbered, tar_bytes
from tfds_files import write_robot

import headrace as hr
from headrace.formats.tables import parquet

sys.path.append(str(Path(__file__).parent / "episodes"))
import hdf5_files
import lerobot_files
import zarr_files

PARTS = [range(4), range(4, 10), range(10, 11), range(11, 16), range(16, 19)]


def in_large_groups(paths):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parquet, "LARGE_GROUP_BYTES", 1)
        return hr.parquet(paths)


READERS = {
    "tfrecord": (hr.tfrecord, "part-{0..4}.tfrecord"),
    "tfrecord, compressed": (hr.tfrecord, "part-{0..4}.tfrecord.gz"),
    "parquet": (hr.parquet, "k=*/part-*.parquet"),
    "parquet, large groups": (in_large_groups, "k=*/part-*.parquet"),
    "csv": (hr.csv, "part-{0..4}.csv"),
    "jsonl": (hr.jsonl, "part-{0..4}.jsonl"),
    "text, compressed": (hr.text, "part-{0..4}.txt.gz"),
    "array_record": (hr.array_record, "part-{0..4}.array_record"),
    "webdataset": (hr.webdataset, "part-{0..4}.tar"),
    "webdataset, compressed": (hr.webdataset, "part-{0..4}.tar.gz"),
    "files": (lambda paths: hr.files(paths).flat_map(hr.csv), "part-{0..4}.csv"),
    "tfds": (hr.tfds, "robot"),
    "rlds": (hr.rlds, "robot"),
    "lerobot": (hr.lerobot, "v2"),
    "hdf5": (hr.hdf5_episodes, "part-{0..4}.hdf5"),
    "zarr": (hr.zarr_episodes, "part-{0..4}.zarr.zip"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Five files in each format. An episode is known by its length."""
    folder = tmp_path_factory.mktemp("parts")
    for n, ids in enumerate(PARTS):
        stem, rows = f"{folder}/part-{n}", [{"id": i} for i in ids]
        hr.write_tfrecord(rows, f"{stem}.tfrecord")
        hr.write_tfrecord(rows, f"{stem}.tfrecord.gz")
        (folder / f"k={n}").mkdir()
        pq.write_table(pa.Table.from_pylist(rows), folder / f"k={n}/part-{n}.parquet", 2)
        Path(f"{stem}.csv").write_text("id,x\n" + "".join(f"{i},{i or 0.5}\n" for i in ids))
        Path(f"{stem}.jsonl").write_text(lines := "\n".join(map(json.dumps, rows)))
        Path(f"{stem}.txt.gz").write_bytes(gzip.compress(lines.encode()))
        write_array_record(f"{stem}.array_record", [b"%d" % i for i in ids])
        Path(f"{stem}.tar").write_bytes(tar := tar_bytes(numbered(ids)))
        Path(f"{stem}.tar.gz").write_bytes(gzip.compress(tar))
        hdf5_files.write_robomimic(Path(f"{stem}.hdf5"), [n + 1, n + 6])
        zarr_files.write_zipped_buffer(Path(f"{stem}.zarr.zip"), [n + 1, n + 6])
        hr.write_tfrecord([{"id": i} for i in range(8 * n, 8 * n + 8)], folder / f"even-{n}")
    write_robot(folder / "robot", *[[n + 1, n + 6] for n in range(5)])
    lerobot_files.write_dataset(folder / "v2", "v2.1", [1, 2, 3, 4, 5])
    return folder


def told(dataset):
    def text(element):
        if isinstance(element, hr.Episode):
            return f"{len(element)} steps, from {element[0]}"
        return repr(element)

    return [text(element) for element in dataset]


def ids(dataset):
    return [row["id"].item() for row in dataset]


def ranks_of(dataset, count=2):
    return [dataset.shard(index, count, by="files", remainder="keep") for index in range(count)]


@pytest.fixture
def records(folder):
    return hr.tfrecord(folder / "part-*.tfrecord")


@pytest.mark.parametrize("name", READERS)
def test_the_ranks_give_each_element_once(name, folder):
    reader, pattern = READERS[name]
    whole = reader(folder / pattern)
    everything, ranks = told(whole), ranks_of(whole, 3)
    parts = list(map(told, ranks))
    assert sorted(each for part in parts for each in part) == sorted(everything)
    assert all(0 < len(part) < len(everything) for part in parts)
    assert [type(rank) for rank in ranks] == [type(whole)] * 3
    if isinstance(whole, hr.Indexed):
        assert told(ranks[1][::-1]) == parts[1][::-1]
    shuffled = told(ranks[0].shuffle(buffer=3))
    assert sorted(shuffled) == sorted(parts[0])
    sent_to_a_rank = pickle.loads(cloudpickle.dumps(whole.shuffle(buffer=3)))
    assert told(ranks_of(sent_to_a_rank, 3)[0]) == shuffled


@pytest.mark.parametrize("name", READERS)
def test_a_rank_asks_for_no_file_of_another(name, folder):
    reader, pattern = READERS[name]
    with serving(folder) as server:
        whole, asked = reader(f"{server.url}/{pattern}"), set()
        server.fault = lambda name, _: asked.add(name)
        rank = whole.shard(1, 3, by="files")
        assert sorted(told(rank.shuffle(buffer=2))) == sorted(told(rank))
        if isinstance(rank, hr.Indexed):
            assert sorted(told(rank.shuffle())) == sorted(told(rank))
    marks = "part-{}.", "-{:05}-of-", "episode_{:06}"
    assert {n for n in range(5) for m in marks for each in asked if m.format(n) in each} == {1, 4}


def test_a_rank_has_every_nth_file_with_the_types_of_all(records, folder):
    assert list(map(ids, ranks_of(records))) == [
        [*PARTS[0], *PARTS[2], *PARTS[4]],
        [*PARTS[1], *PARTS[3]],
    ]
    assert ids(ranks_of(ranks_of(records)[0])[1]) == [*PARTS[2]]
    assert ranks_of(hr.csv(folder / "part-*.csv"))[1][0]["x"].dtype == "float64"
    split = hr.rlds(folder / "robot", split="train[1:7]+train[:1]")
    assert [[len(each) for each in rank] for rank in ranks_of(split)] == [[6, 3, 8, 1], [2, 7, 4]]


def test_episodes_that_share_a_file_stay_together(tmp_path):
    episodes = hr.lerobot(lerobot_files.write_dataset(tmp_path / "v3", "v3.0", [1, 2, 3, 4, 5, 6]))
    runs = episodes._node.file_count()
    parts = [rank._node.parent._entries for rank in ranks_of(episodes, runs)]
    files = [{p.path for entry in part for p in (entry.data, *entry.videos)} for part in parts]
    assert sum(map(len, files)) == len(set().union(*files))
    assert [entry.length for part in parts for entry in part] == [1, 2, 3, 4, 5, 6]
    with pytest.raises(ValueError, match=rf"6 runs of episodes with no file in .* has {runs}\."):
        ranks_of(episodes, 6)


def test_a_buffered_shuffle_permutes_the_files_of_a_rank(records):
    shuffled = ranks_of(records)[0].shuffle(buffer=1)
    assert {ids(shuffled.epoch(k))[0] for k in range(20)} == {0, 10, 16}


def test_no_contiguous_window_spans_two_files_of_a_rank(records):
    rank = ranks_of(records)[1].map(lambda row: row["id"].item())
    assert [each.tolist() for each in rank.window(9, contiguous=True)] == [[*PARTS[1]], [*PARTS[3]]]


def drawn(row, rng):
    return rng.random()


def place(row):
    """The same for the elements that stand at one place on two ranks."""
    return row["id"].item() // 16, row["id"].item() % 8


DRAWS = {
    "random_map": lambda rows: rows.random_map(drawn),
    "random_map of a pinned epoch": lambda rows: rows.random_map(drawn).epoch(0),
    "seed": lambda rows: rows.map(lambda _: random.random(), seed=0),
    "inner dataset": lambda rows: rows.flat_map(lambda _: hr.range(4).shuffle()),
    "shuffle": lambda rows: rows.shuffle().map(place),
    "buffer": lambda rows: rows.map(place).epoch(0).shuffle(buffer=8),
    "files": lambda rows: hr.concat([rows.shuffle(s, buffer=1) for s in range(8)]).map(place),
    "shuffle after a mix": lambda rows: hr.mix([rows.map(place).epoch(0)]).shuffle(buffer=8),
}


@pytest.mark.parametrize("name", DRAWS)
def test_the_ranks_draw_differently_wherever_the_call_stands(name, folder):
    rows, stages = hr.tfrecord(folder / "even-{0..3}"), DRAWS[name]
    first, second = (list(stages(rank).take(128)) for rank in ranks_of(rows))
    assert len(first) == len(second)
    assert first != second
    assert [list(rank.take(128)) for rank in ranks_of(stages(rows))] == [first, second]
    assert list(stages(rows.shard(0, 1, by="files")).take(128)) == list(stages(rows).take(128))


def test_no_two_elements_of_any_ranks_have_the_same_draw(folder):
    rows = hr.tfrecord(folder / "part-*.tfrecord.gz").repeat(2).random_map(drawn)
    assert len({draw for rank in ranks_of(rows, 3) for draw in rank}) == 2 * 19


def test_it_passes_through_the_stages_between(records, folder):
    others = hr.files(folder / "part-*.jsonl").shuffle().interleave(hr.jsonl)
    rows = hr.concat([records.map(lambda row: row["id"].item()), others.map(lambda row: row["id"])])
    rows = rows.filter(lambda i: i % 3).skip_errors(1).shuffle(1, buffer=4).repeat(2)
    assert sorted(i for rank in ranks_of(rows) for i in rank) == sorted(rows)
    mixed = hr.mix({"a": records, "b": hr.tfrecord(folder / "even-{3..4}")})
    assert set(ids(ranks_of(mixed)[1].take(60))) == {*PARTS[1], *PARTS[3], *range(32, 40)}


@pytest.mark.parametrize(
    ("stage", "says"),
    [
        (lambda rows: rows.batch(2), "after batch, which depends on where each element stands"),
        (lambda rows: rows.take(9).map(len), "after take, .* Put it before take"),
        (lambda rows: rows.enumerate(), "after enumerate"),
        (lambda rows: rows.split([0.5, 0.5])[0], "after split"),
        (lambda rows: hr.zip([rows, rows]), "after zip"),
        (lambda rows: rows.shard(0, 2, remainder="drop"), "after shard"),
        (lambda rows: rows.cache(), "after cache, which is worked out from all of its input"),
        (lambda rows: rows.filter(len, indexed=True), r"after filter\(len\), which is worked out"),
        (lambda rows: hr.steps(rows.map(hr.Episode)).shuffle(buffer=2), "after steps"),
        (lambda rows: hr.mix([rows, hr.range(3)]), "a reader of files, .* comes from range"),
    ],
)
def test_where_it_has_no_clear_meaning_it_raises_at_once(records, stage, says):
    rows = stage(records)
    with pytest.raises(hr.PipelineError, match=says):
        rows.shard(0, 2, by="files")


def test_bad_arguments(records):
    with pytest.raises(
        ValueError, match=r"at least 6 files, one for each rank, but tfrecord has 5"
    ):
        records.shard(0, 6, by="files")
    with pytest.raises(ValueError, match=r"""or "files" as shard's by, but got 'file'"""):
        records.shard(0, 2, by="file")
    with pytest.raises(ValueError, match=r"below its count"):
        records.shard(2, 2, by="files")
    for remainder in "drop", "pad":
        with pytest.raises(ValueError, match=r"lengths of the other ranks' files.*repeat\(\)"):
            records.shard(0, 2, by="files", remainder=remainder)


def test_ranks_that_may_end_apart_are_warned(records):
    rank = records.shard(0, 2, by="files")
    for risky in rank.batch(2), rank.cache():
        with pytest.warns(UserWarning, match=r'unequal.*repeat\(\).*remainder="keep"'):
            load(risky, workers=0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for safe in rank.repeat().take(3), ranks_of(records)[0], records.shard(0, 1, by="files"):
            load(safe, workers=0)


def test_a_state_is_for_one_rank_of_one_count(folder):
    rows = hr.tfrecord(folder / "even-{0..3}")
    ranks = [rank.batch(2) for rank in (*ranks_of(rows), ranks_of(rows, 3)[0])]
    with ranks[0].prefetch(workers=0) as loader:
        states, batches = states_and_elements(loader)
        check_every_step(loader, states, batches)
    for other in *ranks[1:], rows.shard(0, 2).batch(2):
        loader = other.prefetch(workers=0)
        before = saved(loader)
        with pytest.raises(hr.StateError, match="saved itself, and the number of ranks cannot"):
            loader.load_state_dict(states[2])
        assert saved(loader) == before


def test_ranks_share_the_folder_of_a_disk_cache(records, tmp_path):
    ranks = ranks_of(records)
    assert [ids(rank.cache(tmp_path)) for rank in ranks] == list(map(ids, ranks))
    assert len(list(tmp_path.glob("shard-*-of-2.cache"))) == 2
