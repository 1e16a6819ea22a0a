"""`statistics`, against NumPy."""

import json
from pathlib import Path

import numpy as np
import pytest
from support import assert_same
from test_episodes import episode

import headrace as hr

FIXTURE = Path(__file__).parent / "fixtures" / "statistics-v1.json"


def episodes_of(values, pieces):
    return [hr.Episode({"robot": {"x": part}}) for part in np.array_split(values, pieces)]


@pytest.mark.parametrize("count", [1, 700, 5000])
@pytest.mark.parametrize("workers", [0, 2])
def test_small_data_is_exact(count, workers):
    values = 1e8 + np.random.default_rng(0).normal(size=(count, 2, 3))
    got = hr.statistics(episodes_of(values, 9), "robot", workers=workers)["robot/x"]
    assert (got.count, got.rank_error) == (count, 0)
    for name in ("mean", "std", "min", "max"):
        np.testing.assert_allclose(getattr(got, name), getattr(values, name)(0), rtol=0, atol=1e-5)
    q = [0, 0.01, 0.5, 0.999, 1] + [0.12345] * (count <= 1001)
    np.testing.assert_allclose(got.quantile(q), np.quantile(values, q, axis=0), rtol=0, atol=1e-6)


def test_large_data_keeps_its_stated_error():
    rng, count = np.random.default_rng(1), 1_500_001
    values = np.stack([np.arange(count), rng.lognormal(size=count), -(np.arange(count) ** 2.0)], 1)
    got = hr.statistics(episodes_of(values, 333), ["robot/x"])["robot/x"]
    np.testing.assert_allclose([got.mean, got.std], [values.mean(0), values.std(0)])
    assert 0 < got.rank_error < 1e-3
    q = np.linspace(0, 1, 101)
    for column, found in zip(np.sort(values, axis=0).T, got.quantile(q).T, strict=True):
        assert np.abs(column.searchsorted(found) / count - q).max() <= got.rank_error


def test_other_elements_count_once_and_media_is_left_alone():
    rows = hr.range(10).map(lambda i: {"a": {"b": i}, "flag": i < 3, "name": "x"})
    got = hr.statistics(rows, ["a/b", "flag"])
    assert (got["a/b"].mean, got["flag"].mean, got["flag"].count) == (4.5, 0.3, 10)
    assert hr.statistics([episode(3, broken=0)], "t", workers=0)["t"].max == 2


@pytest.mark.parametrize("method", ["standard", "range", "quantile"])
def test_normalize_and_back(method):
    values = np.random.default_rng(2).normal(5, [3, 0], (500, 2)).astype(np.float32)
    [ep] = episodes_of(values, 1)
    stats = hr.statistics(ep, "robot/x", workers=0)
    scaled = stats.normalize(ep, method=method)["robot/x"]
    ends = {
        "standard": [-scaled[:, 0].std(), scaled[:, 0].mean() + 1],
        "range": [scaled[:, 0].min(), scaled[:, 0].max()],
        "quantile": np.quantile(scaled[:, 0], [0.01, 0.99]),
    }
    np.testing.assert_allclose(ends[method], [-1, 1], atol=1e-5)
    assert (scaled.dtype, scaled[:, 1].any()) == (np.float32, False)
    back = stats.denormalize({"robot/x": scaled[None], "other": "kept"}, method=method)
    np.testing.assert_allclose(back["robot/x"][0], values, atol=1e-5)
    assert back["other"] == "kept"
    assert stats.normalize(ep[3], method=method)["robot"]["x"].tolist() == scaled[3].tolist()


def test_saving_and_the_first_format(tmp_path):
    stats = hr.statistics(episodes_of(np.array([[0, 1], [2, 1], [7, 1]]), 2), "robot", workers=0)
    stats.save(tmp_path / "saved.json")
    assert [path.name for path in tmp_path.iterdir()] == ["saved.json"]
    (tmp_path / "windows.json").write_text(FIXTURE.read_text(), encoding="utf-16", newline="\r\n")
    for path in (tmp_path / "saved.json", FIXTURE, tmp_path / "windows.json"):
        field = hr.Statistics.load(path)["robot/x"]
        assert (field.count, field.mean.tolist(), field.max.tolist()) == (3, [3, 1], [7, 1])
        assert (field.std.tolist(), field.quantile(0.75).tolist()) == (
            [(26 / 3) ** 0.5, 0],
            [4.5, 1],
        )


@pytest.mark.parametrize(
    ("damage", "says"),
    [
        (lambda text: text[:-9], "damaged"),
        (lambda text: "[]", "something else"),
        (lambda text: "[" * 10**5, "something else"),
        (lambda text: text.replace('"std"', '"sd"'), "has no 'std'"),
        (lambda text: text.replace("[3.0, 1.0]", "[3.0]"), "do not fit"),
        (lambda text: json.dumps(json.loads(text) | {"version": 2}), "Upgrade"),
    ],
)
def test_a_bad_file(damage, says, tmp_path):
    (tmp_path / "bad.json").write_text(damage(FIXTURE.read_text()))
    with pytest.raises(hr.DataError, match=says):
        hr.Statistics.load(tmp_path / "bad.json")


@pytest.mark.parametrize(
    ("data", "path", "says"),
    [
        ([episode(2)], "observation", "frames"),
        ([episode(2)], "text", "numbers in 'text'"),
        ([episode(2)], "txt", "Did you mean 'text'"),
        ([{"x": 1}], "y", "no 'y'"),
        ([hr.Episode({"x": [1, np.nan]})], "x", "step 1"),
        ([{"x": [1]}, {"x": [1, 2]}], "x", r"\(1,\) and, in element 1, \(2,\)"),
        ([episode(0)], "t", "none"),
    ],
)
def test_bad_data(data, path, says):
    with pytest.raises(hr.DataError, match=says):
        hr.statistics(data, path, workers=0)


@pytest.mark.parametrize("method", ["standard", "range", "quantile"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_dimension_that_varies_only_by_rounding_is_only_shifted(method, dtype, tmp_path):
    rng, step = np.random.default_rng(0), np.finfo(dtype).eps
    columns = rng.normal(size=99), 1.57 + step * rng.integers(3, size=99), step * rng.random(99)
    episode = hr.Episode({"x": np.stack(columns, 1).astype(dtype)})
    hr.statistics([episode], "x", workers=0).save(tmp_path / "saved")
    stats = hr.Statistics.load(tmp_path / "saved")["x"]
    normal = stats.normalize([0, 1.571, 0.001], method=method)
    assert normal[1:] == pytest.approx([0.001, 0.001], abs=1e-6)
    assert stats.denormalize(normal, method=method) == pytest.approx([0, 1.571, 0.001], abs=1e-6)


@pytest.mark.parametrize(
    "values", [1.7e9 + np.arange(9) / 10, np.float32(np.arange(9) * 1e-9)], ids=["times", "tiny"]
)
def test_a_small_true_spread_is_scaled(values):
    stats = hr.statistics([hr.Episode({"x": values})], "x", workers=0)["x"]
    assert stats.normalize(values).std() == pytest.approx(1, rel=1e-4)


@pytest.mark.parametrize("rows", [50, 5000, 140_000])
def test_a_table_gives_what_its_rows_give(rows):
    rng = np.random.default_rng(0)
    table = {"x": rng.standard_normal(rows), "g": {"n": rng.integers(9, size=(rows, 2))}}
    by_column = hr.statistics(hr.arrays(table), ["x", "g"], workers=2 * (rows > 50))
    parts = [hr.arrays(table)[start : start + 999] for start in range(0, rows, 999)]
    in_parts = hr.statistics(hr.concat(parts), ["x", "g"], workers=0)
    for path, values in ("x", table["x"]), ("g/n", table["g"]["n"]):
        assert_same(by_column[path], in_parts[path])
        np.testing.assert_allclose(by_column[path].std, values.std(0))
    assert by_column["x"].quantile(0.9) == pytest.approx(np.quantile(table["x"], 0.9), abs=1e-3)


@pytest.mark.parametrize("as_table", [True, False])
def test_skip_nan_leaves_it_out_of_its_dimension(as_table):
    values = np.random.default_rng(0).standard_normal((300, 2))
    values[::3, 0] = np.nan
    data = hr.arrays({"x": values}) if as_table else [hr.Episode({"x": values})]
    with pytest.raises(hr.DataError, match="skip_nan=True"):
        hr.statistics(data, "x", workers=0)
    found = hr.statistics(data, "x", skip_nan=True, workers=0)["x"]
    expected = [fn(values, axis=0) for fn in (np.nanmean, np.nanstd, np.nanmin, np.nanmax)]
    np.testing.assert_allclose([found.mean, found.std, found.min, found.max], expected)
    np.testing.assert_allclose(found.quantile(0.3), np.nanquantile(values, 0.3, axis=0))
    assert found.count == 200 and np.isnan(found.normalize(values)).sum() == 100
    for bad, message in (np.nan, "only NaN"), (np.inf, "finite"):
        with pytest.raises(hr.DataError, match=message):
            hr.statistics(hr.arrays({"x": [[1, bad]]}), "x", skip_nan=True, workers=0)


def of_an_arm():
    rows = hr.arrays({"action": [[0.0, 0.0], [4.0, 10.0]], "x": [0.0, 2.0]})
    return hr.statistics(rows, ["action", "x"], workers=0)


def test_clip_and_skip():
    stats, action = of_an_arm(), np.float32([[8, 7], [-2, 30]])
    assert_same(
        stats["action"].normalize(action, clip=2, skip=[-1]), np.float32([[2, 7], [-2, 30]])
    )
    assert stats["action"].normalize(action, clip=(0, 4)).tolist() == [[3, np.float32(0.4)], [0, 4]]
    valid = {"action": np.ones(2, bool)}
    values, same = stats.normalize(({"action": action}, valid), skip=1)
    assert values["action"].tolist() == [[3, 7], [-2, 30]] and same is valid
    assert_same(stats.denormalize((values, valid), skip={"action": 1})[0], {"action": action})
    for options, message in (
        ({"skip": [1]}, "skip by path"),
        ({"skip": {"action": [2]}}, "last axis"),
        ({"skip": {"actoin": [0]}}, "Did you mean"),
        ({"clip": -1}, "above 0"),
    ):
        with pytest.raises((ValueError, KeyError), match=message):
            stats.normalize({"action": action, "x": np.ones(2)}, **options)


@pytest.mark.framework
@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("bfloat16", [1000, 1008, 1016]),
        ("float16", [0, 6e4, 3e4]),
        ("int32", 1.7e9 + np.r_[0, 50, 199]),
    ],
)
def test_the_statistics_are_not_rounded_to_a_tensors_dtype(dtype, values):
    torch, jnp = pytest.importorskip("torch"), pytest.importorskip("jax.numpy")
    spread = np.ptp(values) * np.array([0.1, 2.3])
    stats = hr.statistics(hr.arrays({"x": min(values) + spread}), "x", workers=0)["x"]
    for make, library in (torch.tensor, torch), (jnp.array, jnp):
        found = stats.normalize(make(list(map(int, values)), dtype=getattr(library, dtype)))
        np.testing.assert_allclose(found.tolist(), stats.normalize(np.array(values, float)), 0.01)


@pytest.mark.framework
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32"])
def test_tensors_stay_tensors(dtype):
    torch, jnp = pytest.importorskip("torch"), pytest.importorskip("jax.numpy")
    stats, floats = of_an_arm(), dtype.replace("int", "float")
    for make, library in (torch.tensor, torch), (jnp.array, jnp):
        action = make([[8, 7], [-2, 30]], dtype=getattr(library, dtype))
        found = stats.normalize({"action": action}, clip=2, skip=[1])["action"]
        assert (type(found), found.dtype) == (type(action), getattr(library, floats))
        assert found.tolist() == [[2, 7], [-2, 30]]
        assert stats["action"].denormalize(found, skip=[1]).tolist() == [[6, 7], [-2, 30]]


def test_a_path_that_a_conversion_has_renamed_is_not_passed_over():
    rows = [{"action": float(n), "observation": {"state": float(n)}} for n in range(3)]
    stats = hr.statistics(rows, ["action", "observation/state"], workers=0)
    assert stats.normalize({"action": 1.0}) == {"action": 0}
    with pytest.raises(hr.DataError, match=r"'observation/state', but .* 'observation\.state'"):
        stats.normalize({"action": 1.0, "observation.state": 2.0})
