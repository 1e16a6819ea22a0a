"""Parquet, ArrayRecord and text formats from an HTTP server that counts, fails and cuts."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
from remote_servers import serving
from support import assert_same, load
from table_files import write_array_record

import headrace as hr
from headrace.storage import Unreachable
from headrace.storage.network import stores

FORMATS = ["parquet", "array_record", "csv", "jsonl", "text"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("served"), np.random.default_rng(0)
    texts = [rng.bytes(10_000).hex() for _ in range(600)]
    table = pa.table({"id": range(600), "text": texts})
    pyarrow.parquet.write_table(table, folder / "parquet", 150)
    pyarrow.csv.write_csv(table, folder / "csv")
    write_array_record(folder / "array_record", map(str.encode, texts))
    (folder / "jsonl").write_text("\n".join(map(json.dumps, texts)))
    (folder / "text").write_text("\n".join(texts))
    return folder


@pytest.fixture
def server(folder, monkeypatch):
    monkeypatch.setattr(stores, "FIRST_PAUSE_SECONDS", 0.001)
    with serving(folder) as server:
        yield server


@pytest.mark.parametrize("name", FORMATS)
def test_a_shuffled_epoch_fetches_the_data_about_once(name, folder, server):
    read, server.token = getattr(hr, name), "open-sesame"
    options = {"headers": {"Authorization": server.token}}
    remote = read(f"{server.url}/{name}", storage_options=options).shuffle(buffer=10)
    # The line formats share their reader, so only one of them pays for starting processes.
    got = load(remote, workers=2, mode="thread" if name in ("jsonl", "text") else "process")
    assert_same(got, list(read(folder / name).shuffle(buffer=10)))
    assert server.sent < 1.2 * (folder / name).stat().st_size


@pytest.mark.parametrize("name", FORMATS)
def test_a_cut_reply_is_retried_and_never_passes_for_the_end_or_for_damage(name, folder, server):
    read = getattr(hr, name)
    server.fault = lambda _, number: {2: "cut", 4: 503}.get(number % 5)
    assert_same(list(iter(read(f"{server.url}/{name}"))), list(read(folder / name)))
    remote = read(f"{server.url}/{name}").skip_errors(1000, hr.DataError)
    server.fault = lambda *_: "cut"
    with pytest.raises(Unreachable):
        list(remote)
