"""`hr.series`, against pandas and against plain lists."""

import datetime
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import MB, assert_same, load

import headrace as hr
from headrace.episodes.series import chunks


def shuffled_table(seed, rows=600):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "shop": rng.choice(["b", "a", "é", "a2"], rows),
            "item": rng.integers(-1, 2, rows),
            "day": rng.permutation(2 * rows)[:rows],
            "sales": rng.standard_normal(rows),
            "note": rng.choice(["", "sale ☕"], rows),
        }
    )
    return table.sort_values("day") if seed % 2 else table


def by_pandas(table, by, time, gap):
    for key, group in table.groupby(by) if by else [((), table)]:
        group = group.sort_values(time) if time else group
        parts = group.groupby((group[time].diff() > gap).cumsum()) if gap else [(0, group)]
        yield from ((dict(zip(by, key, strict=True)), part.to_dict("list")) for _, part in parts)


def as_lists(episodes):
    return [(each.meta, {path: each[path].tolist() for path in each.paths}) for each in episodes]


@pytest.mark.parametrize("memory", ["1GB", 8000])
@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize(
    ("by", "time", "gap"),
    [
        (["shop"], "day", None),
        (["item"], "day", 9),
        (["shop", "item"], "day", 40),
        (["item", "shop"], None, None),
        ([], "day", 4),
    ],
)
def test_it_groups_sorts_and_cuts_as_pandas_does(monkeypatch, memory, seed, by, time, gap):
    monkeypatch.setattr(chunks, "_LEAST_ROWS", 1)
    table = shuffled_table(seed)
    parts = [table[start : start + 37] for start in range(0, len(table), 37)]
    rows = hr.concat([hr.arrays({name: np.array(part[name]) for name in part}) for part in parts])
    episodes = hr.series(rows, by=by, time=time, gap=gap, memory=memory)
    assert as_lists(episodes) == list(by_pandas(table, by, time, gap))


@pytest.mark.parametrize("kind", ["parquet", "csv", "jsonl", "list", "generator"])
def test_any_source_of_rows(tmp_path, kind, executor):
    table, path = shuffled_table(0, 150), tmp_path / f"rows.{kind}"
    table["sales"] = (8 * table["sales"]).round() / 8
    table["note"] += "."
    records = table.to_dict("records")
    write = {"parquet": table.to_parquet, "csv": table.to_csv}
    if kind in write:
        write[kind](path, index=False)
    table.to_json(tmp_path / "rows.jsonl", orient="records", lines=True)
    sources = {"list": lambda _: records, "generator": lambda _: hr.generate(lambda: iter(records))}
    episodes = hr.series((sources.get(kind) or getattr(hr, kind))(path), by="shop", time="day")
    expected = list(by_pandas(table, ["shop"], "day", None))
    assert as_lists(load(episodes, **executor)) == expected


def test_no_window_spans_a_removed_row_or_two_series(tmp_path, executor):
    rng, rows = np.random.default_rng(0), np.arange(2000)
    table = {"id": rows % 20, "t": rows // 20, "ok": rng.random(2000) < 0.9}
    pq.write_table(pa.table(table), tmp_path / "rows.parquet", 300)
    kept = hr.parquet(tmp_path / "rows.parquet").filter(lambda row: row["ok"])
    episodes = hr.series(kept, by="id", time="t", gap=1).map(lambda episode: episode[1:])
    samples = hr.steps(episodes, {"t": range(-3, 3), "id": [-3, 2]}, complete=True)
    [(values, valid)] = load(samples.shuffle().batch(2000), **executor)
    is_ok = np.lib.stride_tricks.sliding_window_view(table["ok"].reshape(100, 20), 7, 0).all(2)
    times, ids = np.nonzero(is_ok)
    assert len(samples) == len(ids) and valid["t"].all()
    found = sorted(np.hstack([values["id"], values["t"]]).tolist())
    assert found == sorted([i, i, *range(t + 1, t + 7)] for i, t in zip(ids, times, strict=True))


def test_values_of_every_kind_keep_their_types():
    def row(n):
        nested = {"matrix": np.full((2, 2), n, np.float16), "list": [n, 1]}
        return {"t": -n, "x": nested, "when": np.datetime64(n, "ms"), "any": {n}, "text": None}

    [episode] = hr.series(list(map(row, range(3))), time="t")
    expected = row(1) | {"t": np.int64(-1)}
    expected["x"]["list"] = np.array([1, 1])
    assert_same(episode[1], expected)
    assert not episode["t"].flags.writeable


def test_whole_numbers_may_come_before_fractions(monkeypatch):
    monkeypatch.setattr(chunks, "_LEAST_ROWS", 1)
    rows = hr.concat([hr.source([{"t": t, "x": t}]) for t in (3, 1, 2.5, 0)])
    for memory in 1, "1GB":
        [episode] = hr.series(rows, time="t", memory=memory)
        assert_same([episode["t"], episode["x"]], [np.array([0, 1, 2.5, 3])] * 2)


@pytest.mark.parametrize(
    "times",
    [
        np.array(["2024-10-01", "2024-09-30T23:00", "2024-10-01T03:00"], "M8[ns]"),
        ["2024-10-01", "2024-09-30 23:00", "2024-10-01T03:00:00"],
        ["2024-10-01T02:00+02:00", "2024-09-30T23:00Z", "2024-09-30T22:00-05:00"],
        [datetime.datetime(2024, 10, 1) + datetime.timedelta(hours=n) for n in (0, -1, 3)],
    ],
)
@pytest.mark.parametrize("gap", [np.timedelta64(60, "m"), pd.Timedelta(hours=1)])
def test_times_and_durations(times, gap):
    episodes = hr.series([{"t": t, "n": n} for n, t in enumerate(times)], time="t", gap=gap)
    assert [episode["n"].tolist() for episode in episodes] == [[1, 0], [2]]
    assert episodes[1]["t"][0] == np.datetime64("2024-10-01T03:00")


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_rounding_is_no_gap(dtype):
    times = (np.delete(np.arange(1000), 500) / 10).astype(dtype)
    assert list(map(len, hr.series(hr.arrays({"t": times}), time="t", gap=0.1))) == [500, 499]


def test_a_hole_among_coarse_floats_is_a_gap():
    times = np.float32([0, 1, 2, 4, 5]) + np.float32(5e6)
    assert list(map(len, hr.series(hr.arrays({"t": times}), time="t", gap=1))) == [3, 2]


def test_windows_that_fit_no_series_are_not_passed_over(caplog):
    assert len(hr.steps(hr.series(two()), {"x": range(3)}, complete=True)) == 0
    assert "needs 3 steps in a row, and the longest of its 1 episodes has 2" in caplog.text


def test_no_rows_make_no_episodes():
    assert len(hr.steps(hr.series([], by="id"), {"x": 0})) == 0


def test_episodes_travel_as_references_but_pickle_whole():
    table = {"id": np.arange(400_000) % 4, "x": np.arange(400_000.0)}
    episodes = hr.series(hr.arrays(table), by="id")
    cut = episodes.map(lambda episode: episode[10:-10])
    ways = load(cut, workers=1), list(cut.cache()), load(hr.source(list(cut)), workers=1)
    for got in ways:
        assert got[3].nbytes < 1000 and got[3]["x"][0] == 43
    data = pickle.dumps(cut[3][:5])
    del episodes, cut, ways, got
    assert len(data) < 2000 and pickle.loads(data)["x"].tolist() == [43, 47, 51, 55, 59]


def test_a_series_that_a_worker_made_arrives_whole():
    def make(number):
        return hr.series([{"t": 1, "text": f"b{number}"}, {"t": 0, "text": "a"}], time="t")

    episodes = load(hr.range(2).flat_map(make), workers=1)
    assert [list(each["text"]) for each in episodes] == [["a", "b0"], ["a", "b1"]]


@pytest.mark.parametrize("series", [1, 1000])
def test_memory_stays_within_its_bound(series):
    count, rng = 1_500_000, np.random.default_rng(0)
    table = {"id": rng.integers(series, size=count), "t": rng.permutation(count)}
    rows = hr.arrays(table | {"x": table["t"] / 2})
    tracemalloc.start()
    try:
        episodes = hr.series(rows, by="id", time="t", memory="4MB")
        assert len(episodes) == series
        assert tracemalloc.get_traced_memory()[1] < 5 * MB
    finally:
        tracemalloc.stop()
    assert_same(episodes[0]["x"], np.sort(table["t"][table["id"] == 0]) / 2)


def two(**second):
    return [{"id": "a", "t": 1.0, "x": 1}, {"id": "a", "t": 2.0, "x": 2} | second]


BAD = {
    "a missing column": (two(), {"by": "ID"}, r"no 'ID'.*The paths are: id, t, x"),
    "a missing time": (two(), {"time": "time"}, "no 'time'"),
    "a repeated time": (two(t=1.0), {"by": "id", "time": "t"}, r"series 'a' has 1.0 twice.*by="),
    "NaN as a time": (two(t=np.nan), {"time": "t"}, r"in 't', but row 1 has nan"),
    "NaT": ([{"t": np.datetime64("NaT", "s")}], {"time": "t"}, "row 0 has NaT"),
    "a local date": ([{"t": "1/10/2024"}], {"time": "t"}, r"row 0 has '1/10/2024'.*map"),
    "no series": (two(id=None), {"by": "id"}, r"value in 'id' to group by.*None"),
    "NaN as a series": (two(t=np.nan), {"by": "t"}, r"value in 't' to group by.*nan"),
    "a null": (two(x=None), {}, "fill="),
    "shapes that vary": ([{"x": [1]}, {"x": [1, 2]}], {}, "equal shapes"),
    "no dicts": ([1, 2], {}, "each row to be a dict"),
    "a duration": (two(), {"time": "t", "gap": np.timedelta64(1, "s")}, "a number, as gap"),
    "months": ([{"t": "2024-01-01"}], {"time": "t", "gap": np.timedelta64(1, "M")}, "31"),
    "some zones": ([{"t": "2024-01-01"}, {"t": "2024-01-02T00:00Z"}], {"time": "t"}, "time zone"),
    "a number": ([{"t": "2024-01-01"}], {"time": "t", "gap": 60}, "a duration"),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_rows_are_named(case):
    rows, options, message = BAD[case]
    with pytest.raises(hr.DataError, match=message):
        len(hr.series(rows, **options))


def test_a_repeat_is_found_across_runs(monkeypatch):
    monkeypatch.setattr(chunks, "_LEAST_ROWS", 1)
    rows = hr.concat([hr.arrays({"t": np.arange(start, start + 50)}) for start in (0, 100, 49)])
    with pytest.raises(hr.DataError, match="the table has 49 twice"):
        len(hr.series(rows, time="t", memory=1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gap": 1}, "time="),
        ({"time": "t", "gap": 0}, "above 0"),
        ({"time": "t", "gap": "5min"}, "timedelta64"),
        ({"by": len}, "in a map"),
        ({"by": "t", "time": "t"}, "each column once"),
    ],
)
def test_a_slip_in_the_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        hr.series(two(), **options)
