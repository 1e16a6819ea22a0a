"""`Replay.save` and `Replay.load`."""

import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from support import assert_same

import headrace as hr
from headrace.storage.atomic import Draft

FIXTURE = Path(__file__).parent.parent / "fixtures/replay-v1"
OFFSETS = {"seen": [-1, 0, 1], "n": 0}


def example():
    """What the fixture was saved from. Two streams alternate, and the ring has gone round."""
    replay = hr.Replay(10, priority=0.5, seed=3)
    for n in range(14):
        steps = {"n": [n], "seen": {"x": np.full((1, 2), n, np.float32)}}
        replay.add(steps | {"is_first": [False], "is_last": [n in (4, 7, 10)]}, stream=n % 2)
    replay.update([5, 8], [16, 0])
    return replay


def test_the_stored_format_is_still_read():
    replay = hr.Replay.load(FIXTURE)
    assert [episode["n"].tolist() for episode in replay.episodes()] == [[6, 8, 10]]
    replay.add({"n": [14], "seen/x": np.ones((1, 2), "f4"), "is_first": [False], "is_last": [True]})
    values, _ = replay.sample(1000, {"n": [0, 1]})
    drawn = dict(zip(map(tuple, values["n"].tolist()), values["probability"] * 14, strict=True))
    plain = dict.fromkeys([(6, 8), (7, 7), (9, 11), (10, 10), (11, 13), (12, 14)], 1)
    assert drawn == pytest.approx(plain | {(5, 7): 4, (14, 14): 4})


def test_it_goes_on_with_the_same_draws(tmp_path):
    replay = example()
    replay.sample(5, OFFSETS)
    replay.save(tmp_path / "new" / "folder")
    loaded = hr.Replay.load(tmp_path / "new" / "folder")
    assert_same(loaded.sample(50, OFFSETS), replay.sample(50, OFFSETS))


def test_an_empty_one_is_saved(tmp_path):
    hr.Replay(5).save(tmp_path)
    replay = hr.Replay.load(tmp_path)
    replay.add({"n": [1]})
    assert repr(replay) == "<Replay of 1 of 5 steps>"


def test_a_save_that_fails_leaves_the_last_one(tmp_path, monkeypatch):
    def fail(self):
        raise OSError("The disk is full.")

    example().save(tmp_path)
    (tmp_path / ".replay.bin.0123.unfinished").write_text("of a killed process")
    monkeypatch.setattr(Draft, "sync", fail)
    with pytest.raises(OSError, match="full"):
        hr.Replay(5).save(tmp_path)
    assert len(hr.Replay.load(tmp_path)) == 10
    assert [path.name for path in tmp_path.iterdir()] == ["replay.bin"]


def loaded_from(data, folder):
    (folder / "replay.bin").write_bytes(data)
    return hr.Replay.load(folder)


def with_checksum(data):
    return data + struct.pack("<I", zlib.crc32(data))


def test_damage_is_found(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"Replay\.save has written"):
        hr.Replay.load(tmp_path)
    data = (FIXTURE / "replay.bin").read_bytes()
    for at in range(0, len(data), 7):
        for damaged in data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]:
            with pytest.raises(hr.DataError, match=r"replay\.bin: expected a"):
                loaded_from(damaged, tmp_path)
    with pytest.raises(hr.DataError, match="version 1, but got version 2"):
        loaded_from(data[:8] + b"\2" + data[9:], tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        {"capacity": 9},
        {"capacity": "ten"},
        {"priority": None},
        {"oldest": -1},
        {"added": 10**30},
        {"streams": 1},
        {"highest": 2.0},
        {"highest": None},
        {"columns": None},
        {"columns": [[["n"], "|O", []]]},
        {"columns": [[["n"], "<i8", [-1]]]},
    ],
)
def test_a_summary_that_makes_no_sense_is_refused(change, tmp_path):
    data = (FIXTURE / "replay.bin").read_bytes()
    start = len(data) - 12 - struct.unpack("<Q", data[-12:-4])[0]
    text = json.dumps(json.loads(data[start:-12]) | change).encode()
    with pytest.raises(hr.DataError, match="expected a saved Replay"):
        loaded_from(with_checksum(data[:start] + text + struct.pack("<Q", len(text))), tmp_path)


def test_links_that_make_no_sense_are_refused(tmp_path):
    data = (FIXTURE / "replay.bin").read_bytes()[:-4]
    streams_and_links = range(12, 12 + 2 * 16 + 10 * (8 + 2))
    for at in streams_and_links:
        with pytest.raises(hr.DataError, match="make no sense"):
            damaged = data[:at] + bytes([data[at] ^ 0x40]) + data[at + 1 :]
            loaded_from(with_checksum(damaged), tmp_path)
