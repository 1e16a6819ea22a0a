"""Rows of many fields are handled in bulk, and come out as those of few fields do."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import assert_same, load, until_error

import headrace as hr
from headrace.data.blocks import MANY_COLUMNS
from headrace.scheduler.planning.planner import make_plan

ROWS = 50
KINDS = {
    "float": lambda n: "" if n % 7 == 3 else f"{n}.5",
    "int": str,
    "gappy": lambda n: "NA" if n % 9 == 4 else str(n),
    "bool": lambda n: ["true", "false"][n % 2],
    "text": lambda n: f"word {n}",
}
NAMES = [f"{kind}_{i}" for i in range(MANY_COLUMNS // 4) for kind in KINDS]


def write_csv(path, edit=lambda cells: None):
    cells = [
        [KINDS[name.split("_")[0]](row + 100 * i) for i, name in enumerate(NAMES)]
        for row in range(ROWS)
    ]
    edit(cells)
    path.write_text("".join(",".join(line) + "\n" for line in [NAMES, *cells]))
    return path


def as_text(rows):
    """It tells types apart, and lets NaN equal NaN."""
    return [repr(row) for row in rows]


@pytest.mark.parametrize(
    "options",
    [{}, {"fill": -1.0}, {"fill": {"gappy_1": 7, "gappy_2": 8}}, {"types": {"int_2": "float32"}}],
    ids=str,
)
def test_a_wide_csv_gives_what_its_columns_give_alone(options, tmp_path):
    path = write_csv(tmp_path / "wide.csv")
    rows = list(hr.csv(path, **options))
    assert list(rows[0]) == NAMES
    for first in range(0, len(NAMES), 20):
        names = NAMES[first : first + 20]
        own = {
            option: {k: v for k, v in value.items() if k in names} if type(value) is dict else value
            for option, value in options.items()
        }
        narrow = hr.csv(path, columns=names, **own)
        assert as_text({name: row[name] for name in names} for row in rows) == as_text(narrow)


def test_a_bad_value_in_a_wide_csv_names_its_column_and_line(tmp_path):
    path = write_csv(tmp_path / "wide.csv", lambda cells: cells[30].__setitem__(11, "many"))
    before, error = until_error(hr.csv(path, types=dict.fromkeys(NAMES[1::5], "int64")))
    assert len(before) == 30
    assert "line 32: expected int64 in column 'int_2', but got 'many'" in str(error)


def plain_row(n):
    values = [n, n / 2, f"word {n}", n % 2 == 0, b"x" * n]
    return {f"f{i}": values[i % 5] for i in range(2 * MANY_COLUMNS)}


def mixed_row(n):
    return plain_row(n) | {
        "little-endian": np.array([n, 1], "<i8"),
        "big-endian": np.array([n, 2], ">i8"),
        "odd bytes": np.full(3, n, np.uint8),
        "more odd bytes": np.full(3, n + 1, np.uint8),
        "scalar": np.float32(n),
        "day": np.datetime64(n, "D"),
        "empty": np.zeros((0, 2)),
        "large": np.full(20_000, n),
        "nested": {"words": np.array(["a", f"{n}"], object), "list": [n]},
    }


def sources(folder):
    table = pa.Table.from_pylist(list(map(plain_row, range(ROWS))))
    pq.write_table(table, folder / "wide.parquet", row_group_size=20)
    lines = (json.dumps(plain_row(n), default=bytes.decode) + "\n" for n in range(ROWS))
    (folder / "wide.jsonl").write_text("".join(lines))
    arrays = {f"a{i}": np.arange(ROWS, dtype="fi"[i % 2]) + i for i in range(2 * MANY_COLUMNS)}
    return {
        "csv": hr.csv(write_csv(folder / "wide.csv"), fill=0),
        "parquet": hr.parquet(folder / "wide.parquet"),
        "jsonl": hr.jsonl(folder / "wide.jsonl"),
        "arrays": hr.arrays(arrays),
        "plain dicts": hr.range(ROWS).map(plain_row),
        "mixed dicts": hr.range(ROWS).map(mixed_row),
    }


@pytest.mark.parametrize(
    "name", ["csv", "parquet", "jsonl", "arrays", "plain dicts", "mixed dicts"]
)
def test_wide_rows_and_batches_cross_processes_unchanged(name, tmp_path):
    source = sources(tmp_path)[name]
    for dataset in (source, source.shuffle().batch(8), source.filter(bool).batch(8)):
        got = load(dataset, workers=2)
        assert as_text(got) == as_text(dataset)
    arrays = [leaf for batch in got for leaf in batch.values() if isinstance(leaf, np.ndarray)]
    assert all(array.flags.writeable and array.flags.aligned for array in arrays)


def test_wide_dicts_keep_their_own_keys_and_share_nothing():
    same, words = plain_row(1), np.array(["a"], object)
    rows = [same, same, dict(reversed(same.items())), same | {"w": words}, same | {"w": words}]
    for part in (rows[:2], rows[1:3], rows[3:], rows):
        first, *others = got = load(hr.range(1).flat_map(lambda _, part=part: part), workers=1)
        assert_same(got, part)
        first["f0"] = first.get("w", [0])[0] = "edited"
        assert_same(others, part[1:])


def test_units_of_wide_files_may_outgrow_their_time(tmp_path):
    wide = sources(tmp_path)["csv"]
    narrow = hr.csv(tmp_path / "wide.csv", columns=NAMES[:3])
    plans = [make_plan(dataset._node, 2, ordered=True) for dataset in (wide, narrow)]
    assert [plan.root.has_fixed_cost for plan in plans] == [True, False]
