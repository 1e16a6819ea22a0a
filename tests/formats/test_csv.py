"""hr.csv: dialects, headers and types."""

import gzip

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
from support import assert_same, load, until_error
from tfds_files import SAMPLES, needs_samples

import headrace as hr
from headrace.formats.lines import files

CLEAN = 'id,zip,price,ok,note\n1,01234,1234.5,true,"a, b"\n2,98765,-0.25,false,Zoë\n'
ROWS = [
    {
        "id": np.int64(1),
        "zip": "01234",
        "price": np.float64(1234.5),
        "ok": np.True_,
        "note": "a, b",
    },
    {"id": np.int64(2), "zip": "98765", "price": np.float64(-0.25), "ok": np.False_, "note": "Zoë"},
]


def separated(delimiter):
    return CLEAN.replace(",", delimiter).replace(f"a{delimiter} b", "a, b")


@pytest.fixture
def read(tmp_path):
    def read(data, *arguments, **options):
        (tmp_path / "data.csv").write_bytes(data.encode() if isinstance(data, str) else data)
        return hr.csv(tmp_path / "data.csv", *arguments, **options)

    return read


@needs_samples
@pytest.mark.long
def test_a_real_table_reads_as_pyarrow_reads_it(tmp_path):
    table = pyarrow.parquet.read_table(SAMPLES / "parquet/tfx/data.parquet")
    pyarrow.csv.write_csv(table, tmp_path / "taxi.csv")
    nulls = pyarrow.csv.ConvertOptions(strings_can_be_null=True)
    expected = pyarrow.csv.read_csv(tmp_path / "taxi.csv", convert_options=nulls).to_pylist()
    rows = [
        {k: None if v != v or v in ("", "nan") else v for k, v in row.items()}
        for row in hr.csv(tmp_path / "*")
    ]
    assert rows == expected


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (CLEAN.encode("utf-8-sig"), {}),
        (gzip.compress(separated("\t").replace("\n", "\r\n").encode("utf-16")), {}),
        (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
        (CLEAN.replace("\n", "\r").rstrip(), {}),
        ("\n" + CLEAN.replace("\n", "\n\n  \n,,,,\n"), {}),
        (CLEAN.replace("\n", ",\n"), {}),
        (CLEAN.replace("\n", ",\n", 1), {}),
        (CLEAN.replace("\n", ",\n").replace("note,", "note"), {}),
        (CLEAN.replace("true", " TRUE ").replace("id,", '" id",'), {}),
        (separated(", "), {}),
        (separated("|"), {}),
        ("sep=;\r\n" + separated(";"), {}),
        (separated(";").replace(".", ","), {}),
        (separated(";").replace(".", ",").replace(";1234,", ";1.234,"), {"thousands": "."}),
        (CLEAN.replace("1234.5", '"1,234.5"'), {"thousands": ","}),
        ('Sales, "2024\n\n' + CLEAN, {"skip": 2}),
        (CLEAN.partition("\n")[2], {"names": list(ROWS[0])}),
        (CLEAN.replace("zip", "id"), {"names": list(ROWS[0]), "skip": 1}),
    ],
    ids=range(18),
)
def test_files_as_people_save_them(data, options, read):
    assert_same(list(read(data, **options)), ROWS)


@pytest.mark.parametrize(
    ("data", "says"),
    [
        ("", "is empty"),
        ("Sales\n\n" + CLEAN, "line 1: .*on line 3, pass skip=2"),
        ("Sales,,,,\n,,,,\n" + CLEAN, "line 1: .*pass skip=2"),
        ("Sales, 2024\nBy:,me\n" + separated(";"), "line 1: .*pass skip=2"),
        ("5.1,3.5,setosa\n4.9,3.0,setosa\n", r"line 1: .*names=\["),
        ("a,b,a\n1,2,3\n", "2 columns are called 'a'"),
        ("a,b\nu,v\na,b\nw,z\n", "line 3: .*repeats the columns' names"),
        (CLEAN + "\ufeff" + CLEAN, "line 4: .*repeats the columns' names"),
        (',"x"\r\n0,5\r\n,"x"\r\n0,6', "line 3: .*repeats the columns' names"),
        ("a,b;c\n1,2;3\n", "delimiter="),
        ("x,y\nkg,m\n1,2\n3,4\n5,6\n", "line 2: column 'x' has 'kg' among numbers"),
        ("who,x\na,1\nb,2\nTotal,3\n", "line 4: .*totals"),
        ('x,y\n1,2\n"1,234",2\n', "line 3: .*'1,234'.*thousands="),
        ("x;y\n1,234;2\n5,678;2\n", "line 2: .*decimal="),
        ("x;y\n1.234;2,5\n12;2\n", "line 2: .*thousands="),
        ("a,b\n1,2\n3\n4,5\n", "line 3: expected 2 fields .* got 1"),
        ('a,b\n"x\ny",2\n3,4,5\n6,7\n', "line 4: expected 2 fields .* got 3"),
        ('a,b\n1,"x\n2,"y"\n3,z\n', "line 2: a field starts with a quote"),
        ('a,b\n1,x\n2,"y\n3,z\n', "line 3: a field starts with a quote"),
    ],
)
def test_doubts_and_faults_are_named(data, says, read):
    with pytest.raises(hr.DataError, match=says):
        list(read(data))


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "", "NA", "-9007199254740993"], [1, None, None, -9007199254740993]),
        (["1", "2.5e1", "inf"], [1.0, 25.0, np.inf]),
        (["18446744073709551615", "1"], [2**64 - 1, 1]),
        (["1" * 30, "1"], ["1" * 30, "1"]),
        (["+4915112", "+331234"], ["+4915112", "+331234"]),
        (["+1", "-1"], [1.0, -1.0]),
        (["007", "12"], ["007", "12"]),
        (["NA", "", " DE"], ["NA", "", " DE"]),
        (["01/02/2024", "2024-02-01"], ["01/02/2024", "2024-02-01"]),
        (
            ["113803", "A/5 21171", "PC 17599", "373450"],
            ["113803", "A/5 21171", "PC 17599", "373450"],
        ),
        (['5" disk', 'a "b" c'], ['5" disk', 'a "b" c']),
    ],
)
def test_what_a_column_becomes(cells, values, read):
    got = [row["x"] for row in read("x,y\n" + "".join(f"{cell},y\n" for cell in cells))]
    assert_same([each.item() if isinstance(each, np.generic) else each for each in got], values)


def test_ordinary_odd_headers(read):
    assert list(read(",0,1\n0,5,6\n")) == [{"column_1": 0, "0": 5, "1": 6}]
    assert list(read("land,1990,1991\nDE,5,6\n")) == [{"land": "DE", "1990": 5, "1991": 6}]
    assert list(read("text\na; b\nc, d\n", delimiter="\t")) == [{"text": "a; b"}, {"text": "c, d"}]
    assert list(read('a\tb\n"x" y\t"\n', quoted=False)) == [{"a": '"x" y', "b": '"'}]
    assert list(read("a,b\n")) == []
    assert list(read('a,b\na,bc\n"x\na,b\n",b\n'))[1] == {"a": "x\na,b\n", "b": "b"}
    assert list(read('\0a,"b\nc"\nx,"y" \n')) == [{"\0a": "x", "b\nc": "y "}]


@pytest.mark.parametrize("late", ["007", "1.5", "0x10", "x"])
def test_a_type_never_changes_partway(late, read, monkeypatch):
    monkeypatch.setattr(files, "SAMPLE_BYTES", 50)
    data = "x,y\n" + "1,a\n" * 100 + f"{late},b\n2,c\n"
    before, error = until_error(iter(read(data)))
    assert len(before) == 100
    assert f"line 102: expected int64 in column 'x', as in the first rows, but got '{late}'" in str(
        error
    )
    assert read(data, types={"x": str})[100]["x"] == late


def test_chosen_columns_and_types(read, executor):
    rows = read("a,b,c\n007,1,x\n8,,y\n", columns=["b", "a"], types={"a": "uint8", "b": np.float32})
    expected = {"b": np.array([1, np.nan], "f4"), "a": np.array([7, 8], "u1")}
    assert_same(load(rows.batch(2), **executor), [expected])


def test_missing_values_can_be_filled(read):
    data = "n,ok,x\n1,true,.5\nNA,,\n"
    expected = {"n": np.array([1, 0]), "ok": np.array([True, False]), "x": np.array([0.5, np.nan])}
    assert_same(read(data, fill=0).batch(2)[0], expected)
    assert_same(read(data, fill={"n": np.nan})[0]["n"], np.float64(1))


def test_each_file_has_its_own_dialect_and_order(tmp_path):
    for name, text in enumerate(["", "a,b\n1,2\n", "b;a\r\n4.5;3", "a,b,c\n5,6,7\n"]):
        (tmp_path / str(name)).write_text(text)
    rows = hr.csv(tmp_path / "*", columns=["a", "b"])
    assert [list(row.values()) for row in rows[::-1]] == [[5, 6], [3, 4.5], [1, 2]]
    with pytest.raises(hr.DataError, match=r"3, line 1: .*only one of the two files has \['c'\]"):
        list(hr.csv(tmp_path / "*"))


@pytest.mark.parametrize(
    "options",
    [
        {"delimiter": "::"},
        {"decimal": "x"},
        {"names": "abc"},
        {"types": {"id": "date"}},
        {"skip": -1},
    ],
)
def test_bad_arguments(options, read):
    with pytest.raises(ValueError, match=r"[Ee]xpected"):
        read(CLEAN, **options)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_totals_are_found_at_the_end_of_any_file(pack, tmp_path):
    def read(*texts, **options):
        for number, text in enumerate(texts):
            (tmp_path / f"{number}.csv").write_bytes(pack(f"shop,sales\n{text}".encode()))
        return hr.csv([tmp_path / f"{number}.csv" for number in range(len(texts))], **options)

    long, short = f"{'x' * 600},1\n" * 2000, 'a,1\nb,2\n"Total",3\n\n'
    for rows, line in (
        (lambda: read(long + "Total,2000"), 2002),
        (lambda: read(short, short), 4),
        (lambda: read(short, columns=["sales"]), 4),
        (lambda: read(short, short)[::-1] if pack is bytes else read(short, short), 4),
    ):
        with pytest.raises(hr.DataError, match=f"line {line}: .*'Total'.*types={{'shop'"):
            list(rows())
    assert [row["sales"] for row in read(short, short).skip_errors(2)] == [1, 2, 1, 2]
    assert len(list(read(short, short, types={"shop": "str"}))) == 6
    assert len(list(read(long + "total,5\nzebra,1"))) == 2002
    assert len(list(read("Total,1\n" + short))) == 4
