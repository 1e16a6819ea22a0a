"""`hf://`, through huggingface_hub's own file system and a mock of the Hub on loopback."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from remote_servers import HubHandler, serving
from support import run_script
from tar_files import numbered, tar_bytes

import headrace as hr
from headrace.storage import locate
from headrace.storage.network import stores

ROOT = "hf://datasets/me/data"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (folder := tmp_path / "served/train").mkdir(parents=True)
    with serving(folder.parent, HubHandler) as server:
        server.token, server.asked = "hf_made_up_for_this_test", []
        server.fault = lambda name, number: server.asked.append(name)
        server.options = {"storage_options": {"endpoint": server.url, "token": server.token}}
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)  # Tests of trainers set it.
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        constants = pytest.importorskip("huggingface_hub.constants")
        # It reads the environment only when it is first imported.
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(stores, "FIRST_PAUSE_SECONDS", 0.001)
        yield server


def api_calls(hub):
    return sum(name.startswith("api/") for name in hub.asked)


def test_samples_cost_their_own_bytes_and_no_calls_of_the_api(hub):
    (hub.folder / "train/0.tar").write_bytes(tar_bytes(numbered(range(120), 50_000)))
    samples = hr.webdataset(f"{ROOT}/train/*.tar", **hub.options)
    local = hr.webdataset(hub.folder / "train/0.tar")
    assert len(samples) == 120
    hub.sent = 0
    hub.asked.clear()
    for position in range(0, 120, 6):
        assert samples[position] | {"__url__": ""} == local[position] | {"__url__": ""}
    assert 20 * 50_000 < hub.sent < 20 * 60_000 and api_calls(hub) == 0


@pytest.mark.parametrize("pattern", ["train/*.parquet", "train/{00..29}.parquet", "train", ""])
def test_many_files_share_a_few_listings(pattern, hub):
    for n in range(30):
        pq.write_table(pa.table({"n": [n]}), hub.folder / f"train/{n:02}.parquet")
    assert [row["n"] for row in hr.parquet(f"{ROOT}/{pattern}", **hub.options)] == [*range(30)]
    assert api_calls(hub) < 25


def test_workers_read_it(hub, tmp_path):
    """In a script of its own, whose every process has the mock as its `HF_ENDPOINT`."""
    (hub.folder / "a.txt").write_text("a\nb\n")
    code = f"""
        with hr.text("{ROOT}/a.txt").prefetch(workers=1, memory="50MB") as loader:
            print(*loader)
    """
    assert run_script(tmp_path, code, env=os.environ | {"HF_TOKEN": hub.token}).split() == [
        "a",
        "b",
    ]


def test_a_commit_matters_only_if_it_changes_the_file(hub):
    data = np.random.default_rng(0).bytes(100)
    (path := hub.folder / "train/a").write_bytes(data)
    ref = locate(f"{ROOT}/train/a", **hub.options)
    assert ref.open().read(10, 5) == data[10:15]
    (hub.folder / "README.md").touch()
    assert ref.open().read(0, 100) == data
    path.write_bytes(data[::-1])
    os.utime(path, (1, 1))
    with pytest.raises(hr.DataError, match="has changed"):
        ref.open().read(0, 100)
    path.unlink()
    with pytest.raises(hr.DataError, match="was deleted"):
        ref.open().read(0, 100)


def test_faults(hub, monkeypatch):
    (hub.folder / "a.txt").write_text("a\n")
    with pytest.raises(FileNotFoundError, match="No file matches"):
        hr.text(f"{ROOT}/b.txt", **hub.options)
    ref = locate(f"{ROOT}/a.txt", **hub.options)
    faults = ["cut", 503, (429, {"Retry-After": "0.05"})]
    hub.fault = lambda name, number: faults.pop() if name == "files/a.txt" and faults else None
    monkeypatch.setattr(stores, "_closed_until", {})
    assert ref.open().read(0, 2) == b"a\n"
    assert not faults and list(stores._closed_until) == [("hf:", "datasets")]
    hub.fault = lambda name, number: 403
    with pytest.raises(PermissionError) as error:
        ref.open().read(0, 2)
    assert hub.token not in str(error.value)
