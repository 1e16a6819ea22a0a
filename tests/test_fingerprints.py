"""Which changes to Headrace itself keep users' caches, and which rebuild them."""

import pytest
import stored_cases
import table_files
from pipelines import SEEDED_CASES
from stored_cases import PIPELINES, drawn

import headrace as hr
from headrace.cache import fingerprints
from headrace.cache.revisions import REVISIONS
from headrace.formats.tables import parquet
from headrace.graph.node import Node
from headrace.operators import mapping
from headrace.operators.calls import concurrent
from headrace.support.tags import tag_of, tagged

NOT_IN_THE_OUTPUT = {
    "traits",
    "output",
    "default_seed",
    "same_lengths",
    "pace",
    "_policy",
    "_plain_fn",
    "_has_retries",
    "_fixed_cost",
    "_passes_with_data",
    "_iterable",
    "_held_length",
    "_as_tuple",
    "_edges",
    "most_distinct",
}
"""The attributes that no tag lists, because the same elements come whatever they hold."""

KEPT_TO_DIVIDE = {
    "Hdf5Episodes._paths",
    "PieceByPiece._of_files",
    "Rlds._survey",
    "Tfds._survey",
    "ZarrEpisodes._fill_missing",
    "ZarrEpisodes._locations",
    "_ShardByShard._whole",
}
"""What readers keep only for `only_files`. It counts already, within a field that is listed."""

PARTS_OF_READERS = {"episodes", "pieces", "shards"}
"""Nodes that come only with a reader's or with `steps`, whose revision counts for them."""


def is_built(dataset, folder):
    file = folder / "cache/data.cache"
    before = file.read_bytes() if file.exists() else None
    len(dataset.cache(file.parent))
    return file.read_bytes() != before


def rows(folder):
    return table_files.parquets(folder).map(len, retries=1)


@pytest.fixture(scope="module")
def met(tmp_path_factory):
    """Every object of ours that enters the fingerprint of some pipeline."""
    values, parts = [], fingerprints._parts
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fingerprints, "_parts", lambda value: values.append(value) or parts(value))
        for make in PIPELINES.values():
            fingerprints.fingerprint(make(tmp_path_factory.mktemp("inputs"))._node)
        for make in SEEDED_CASES.values():
            fingerprints.fingerprint(make()._node)
    return [value for value in values if fingerprints._is_ours(type(value))]


def test_moving_and_renaming_every_class_keeps_a_cache(met, tmp_path):
    assert is_built(rows(tmp_path), tmp_path)
    names = {type(value): (type(value).__module__, type(value).__qualname__) for value in met}
    try:
        for cls in names:
            cls.__module__, cls.__qualname__ = "headrace.elsewhere", f"New{cls.__name__}"
        assert not is_built(rows(tmp_path), tmp_path)
    finally:
        for cls, name in names.items():
            cls.__module__, cls.__qualname__ = name


def test_new_and_renamed_attributes_keep_a_cache(tmp_path, monkeypatch):
    assert is_built(rows(tmp_path), tmp_path)
    dataset = rows(tmp_path)
    retrying = dataset._node._fn
    for each in (*dataset._node.walk(), retrying):
        each._unrelated = 7
    assert not is_built(dataset, tmp_path)
    retrying._tries = vars(retrying).pop("_retries")
    with pytest.raises(AttributeError, match="_retries"):
        is_built(dataset, tmp_path)
    monkeypatch.setattr(concurrent.Retrying, "_tag", tag_of(concurrent.Retrying))
    tagged("operators.concurrent.Retrying", "_fn _retries=_tries")(concurrent.Retrying)
    assert not is_built(dataset, tmp_path)
    retrying._retries, retrying._tries = 1, 2
    assert is_built(dataset, tmp_path)


def test_a_renamed_method_keeps_a_cache_by_its_tag(tmp_path, monkeypatch):
    assert is_built(rows(tmp_path), tmp_path)
    monkeypatch.setattr(parquet._ParquetFiles.cuts, "__name__", "bounds")
    monkeypatch.setattr(parquet._ParquetFiles.cuts, "_tag", None, raising=False)
    tagged("cuts")(parquet._ParquetFiles.cuts)
    assert not is_built(rows(tmp_path), tmp_path)


def test_a_new_option_counts_only_where_it_is_used(tmp_path, monkeypatch):
    assert is_built(rows(tmp_path), tmp_path)
    tag = tag_of(mapping.Map)
    monkeypatch.setattr(mapping.Map, "_tag", tag._replace(fields=tag.fields | {"new": "new"}))
    monkeypatch.setattr(mapping.Map, "new", False, raising=False)
    dataset = rows(tmp_path)
    assert not is_built(dataset, tmp_path)
    dataset._node.new = True
    assert is_built(dataset, tmp_path)


def paths(folder):
    table_files.parquets(folder)
    return hr.files(folder / "*.parquet")


USES = {
    "a source": ("parquet", rows),
    "permuted": ("parquet", lambda folder: table_files.parquets(folder).shuffle(buffer=3).epoch(0)),
    "behind a cache": ("parquet", lambda folder: rows(folder).cache()),
    "a function": ("parquet", lambda folder: paths(folder).flat_map(hr.parquet)),
    "in a function": ("parquet", lambda folder: paths(folder).flat_map(lambda p: hr.parquet(p))),
    "an operator": ("map", rows),
    "rlds in a list": ("rlds", stored_cases.MORE_CASES["rlds, in a list"]),
    "lerobot in a list": ("lerobot", stored_cases.MORE_CASES["lerobot, in a list"]),
    "hdf5 in a list": ("hdf5_episodes", stored_cases.MORE_CASES["hdf5, in a list"]),
    "zarr in a list": ("zarr_episodes", stored_cases.MORE_CASES["zarr, in a list"]),
}


@pytest.mark.parametrize("use", USES)
def test_a_new_revision_rebuilds_the_caches_of_that_stage_only(use, tmp_path, monkeypatch):
    name, make = USES[use]
    assert is_built(make(tmp_path), tmp_path)
    monkeypatch.setitem(REVISIONS, "csv", REVISIONS["csv"] + 1)
    assert not is_built(make(tmp_path), tmp_path)
    monkeypatch.setitem(REVISIONS, name, REVISIONS[name] + 1)
    assert is_built(make(tmp_path), tmp_path)
    assert not is_built(make(tmp_path), tmp_path)


def test_every_stage_and_reader_has_a_tag_of_its_own_and_a_revision(met):
    by_value = {hr.Shared, fingerprints._Unrelated}
    classes = {type(value) for value in met} - by_value
    assert not [cls for cls in classes if tag_of(cls) is None]
    assert len({tag_of(cls).name for cls in classes}) == len(classes)
    names = {value.name.partition("(")[0] for value in met if isinstance(value, Node)}
    assert names - PARTS_OF_READERS == REVISIONS.keys() - {"decode_image", "resize", "statistics"}


def test_no_attribute_is_left_out_of_a_tag_by_mistake(met):
    """One that shapes the output would let a cache serve stale data."""
    left_out = {
        f"{type(value).__name__}.{attribute}"
        for value in met
        if (tag := tag_of(type(value))) and tag.fields
        for attribute in getattr(value, "_fields" if isinstance(value, tuple) else "__dict__")
        if attribute not in {*tag.fields.values(), *NOT_IN_THE_OUTPUT}
    }
    unlisted = sorted(left_out - KEPT_TO_DIVIDE)
    assert not unlisted, f"List in their tags, or in NOT_IN_THE_OUTPUT: {unlisted}"


class Drawing:
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return drawn(index)


def test_the_seed_of_a_source_counts(tmp_path):
    for seed in (1, 2):
        dataset = hr.source(Drawing(), seed=seed).epoch(0)
        assert list(dataset.cache(tmp_path)) == list(dataset)
