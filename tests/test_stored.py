"""What users stored with a release opens in this one: loaders' states, and caches on disk.

A failure here means that users would lose their work, so never write a fixture again. If a cache is
rebuilt, keep the fingerprint as it was (`support/tags.py`), or add to a revision if the elements
have changed (`cache/revisions.py`).
"""

import importlib
import json
import sys
import tarfile
from unittest import mock

import pytest
from stored_cases import FIXTURES, MIX_CHANGES, PIPELINES, at_one_path, checksums, mixed, to_cache

from headrace.cache.fingerprints import fingerprint
from headrace.cache.revisions import REVISIONS

RELEASES = {name: json.loads((FIXTURES / f"{name}.json").read_text()) for name in ["0.1.0"]}
STORED = [
    (release, entry.removeprefix("case "))
    for release, entries in RELEASES.items()
    for entry in entries
    if entry.startswith("case ")
]
UNSTORABLE = "generate, reusing a buffer", "cache of odd values"


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    for release in RELEASES:
        with tarfile.open(FIXTURES / f"{release}.tar.xz") as archive:
            archive.extractall(folder / release, filter="data")
    return folder


@pytest.fixture
def folder(unpacked, release, case):
    if "source of odd values" in case:
        pytest.importorskip("numpy", "2", "one of the stored values is of a dtype of NumPy 2")
    with at_one_path(unpacked / release) as root:
        yield root / "cases" / case


def restored(dataset, state):
    with dataset.prefetch(workers=0) as loader:
        loader.load_state_dict(state)
        return checksums(loader)


@pytest.mark.parametrize(("release", "case"), STORED)
def test_a_stored_state_goes_on(release, case, folder):
    stored = RELEASES[release][f"case {case}"]
    assert restored(PIPELINES[case](folder / "inputs"), stored["state"]) == stored["next"]


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("after", MIX_CHANGES)
def test_a_stored_state_of_a_changed_mix_goes_on_and_can_change_again(release, after):
    stored = RELEASES[release][f"changed {after}"]
    assert stored["state"]["mixed"]
    assert restored(mixed(after, 1), stored["state"]) == stored["next"]
    assert restored(mixed(after, 2), stored["state"]) == stored["changed again"]


def has_been_revised(dataset):
    now = fingerprint(dataset._node)
    with mock.patch.dict(REVISIONS, clear=True):
        return fingerprint(dataset._node) != now


@pytest.mark.parametrize(("release", "case"), [s for s in STORED if s[1] not in UNSTORABLE])
def test_a_stored_cache_is_opened_unless_a_stage_was_revised(release, case, folder, monkeypatch):
    if RELEASES[release]["python"] != sys.implementation.cache_tag and case != "no Python function":
        pytest.skip("another Python has other bytecode, and rightly rebuilds this cache")
    for word, library in ("parquet", "pyarrow"), ("odd values", "numpy"):
        if word in case:
            oldest = RELEASES[release]["versions"][library]
            pytest.importorskip(library, oldest, f"an older {library} pickles its types otherwise")
    [file] = (folder / "cache").iterdir()
    before, dataset = file.read_bytes(), to_cache(PIPELINES[case](folder / "inputs"))
    for library, version in RELEASES[release]["versions"].items():
        monkeypatch.setattr(importlib.import_module(library), "__version__", version)
    revised, cached = has_been_revised(dataset), dataset.cache(file.parent)
    len(cached)
    monkeypatch.undo()
    assert (file.read_bytes() != before) == revised
    assert checksums(cached) == checksums(dataset)
