"""The index in the cache folder: reused, replaced, rebuilt, and never needed."""

import os
import shutil
import tempfile
import time
from pathlib import Path

import pytest
from support import load, start_script
from tfds_files import FIXTURES, copied, edit_json, shards_in, write_robot

import headrace as hr
from headrace.formats.tfds import index
from headrace.storage.cache_folder import cache_folder


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HEADRACE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def built(monkeypatch):
    """The shards that this process goes through from now on."""
    paths, real = [], index._built
    monkeypatch.setattr(index, "_built", lambda *args: paths.append(args[0].path) or real(*args))
    return paths


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def lengths(directory):
    return [len(episode["t"]) for episode in hr.rlds(directory)]


def test_it_is_made_at_first_need_and_once(tmp_path, cache, built):
    directory = write_robot(tmp_path / "toy", [1, 2], [3], [4])
    before, episodes = files_in(directory), hr.rlds(directory)
    assert (len(episodes), built) == (4, [])
    assert (len(episodes[2]), built) == (3, [str(shards_in(directory)[1])])
    assert lengths(directory) == lengths(directory) == [1, 2, 3, 4]
    assert len(hr.rlds(directory, "train[1:]")[0]) == 2
    assert len(built) == len(files_in(cache)) == 3
    assert files_in(directory) == before


def test_a_loader_has_its_workers_make_it(tmp_path, cache, built):
    episodes = hr.rlds(write_robot(tmp_path / "toy", [1, 2], [3], [4]))
    assert len(load(hr.steps(episodes).shuffle(), workers=2)) == 10
    assert len(files_in(cache)) == 3
    shutil.rmtree(cache)
    assert [len(e) for e in episodes] == [len(e) for e in load(episodes, workers=2)] == [1, 2, 3, 4]
    assert (built, cache.exists()) == ([], False)


@pytest.mark.parametrize("keeps_time", [False, True])
def test_a_changed_shard_replaces_its_index(tmp_path, cache, keeps_time):
    [shard] = shards_in(write_robot(tmp_path / "toy", [1, 5]))
    assert lengths(shard.parent) == [1, 5]
    old = shard.stat()
    first, second = (shard.read_bytes()[part] for part in split_in_two(shard))
    shard.write_bytes(second + first)
    os.utime(shard, ns=(0, old.st_mtime_ns + (not keeps_time)))
    assert lengths(shard.parent) == [5, 1]
    assert len(files_in(cache)) == 1


def split_in_two(shard):
    middle = len(hr.tfrecord(shard, raw=True)[0]) + 16
    return slice(middle), slice(middle, None)


def test_changed_features_get_another_index(tmp_path):
    directory = write_robot(tmp_path / "toy", [2])
    assert hr.rlds(directory)[0].paths == ("image", "action", "t")
    step = lambda features: features["content"]["steps"]["content"]["feature"]["content"]  # noqa: E731
    edit_json(directory / "features.json", lambda features: step(features).pop("image"))
    assert hr.rlds(directory)[0]["t"].tolist() == [0, 1]


@pytest.mark.parametrize("read_before", [False, True])
def test_a_shard_that_changes_under_an_episode_is_an_error(tmp_path, read_before):
    directory = write_robot(tmp_path / "toy", [3])
    episodes = hr.rlds(directory)
    episode = episodes[0] if read_before else None
    write_robot(directory, [4])
    with pytest.raises(hr.DataError, match=r"episode 0.*has changed since"):
        (episode or episodes[0])["action"]
    assert lengths(directory) == [4]


def test_a_damaged_index_is_rebuilt(tmp_path, cache):
    directory = write_robot(tmp_path / "toy", [1, 2])
    lengths(directory)
    [file] = files_in(cache)
    sound = file.read_bytes()
    flipped = [sound[:i] + bytes([sound[i] ^ 4]) + sound[i + 1 :] for i in range(0, len(sound), 5)]
    for damaged in [b"", sound[:40], sound[:-1], sound + b"\0", bytes(len(sound)), *flipped]:
        file.write_bytes(damaged)
        assert (lengths(directory), file.read_bytes()) == ([1, 2], sound)


def test_the_index_of_a_damaged_shard_is_not_kept(tmp_path, cache):
    [shard] = shards_in(write_robot(tmp_path / "toy", [1, 2]))
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    assert len(list(hr.rlds(shard.parent).skip_errors(1))) == 1
    assert files_in(cache) == []


def test_nothing_needs_to_be_writable(tmp_path, cache, built, executor):
    directory = write_robot(tmp_path / "toy", [1, 2], [3])
    cache.write_text("A file in the folder's place stops even root.")
    for path in [*directory.iterdir(), directory]:
        path.chmod(0o555)
    samples = hr.steps(hr.rlds(directory)).shuffle().repeat(3)
    assert len(list(samples)) == len(load(samples, **executor)) == 18
    assert len(built) == 2


def test_racing_builders_all_succeed(tmp_path, cache):
    write_robot(tmp_path / "toy", *[[2]] * 60)
    code = f"""
        episodes = hr.rlds("../toy")
        time.sleep(max(0, {time.time() + 1} - time.time()))
        print(len(hr.steps(episodes)))
    """
    # A folder each, or one would read its script while that is being written anew for the next.
    racers = [start_script(Path(tempfile.mkdtemp(dir=tmp_path)), code) for _ in range(3)]
    assert [racer.communicate() for racer in racers] == [("120\n", "")] * 3
    assert len(files_in(cache)) == 60


def test_what_a_killed_builder_left_is_removed(tmp_path, cache):
    (cache / "drafts").mkdir(parents=True)
    old, recent = (cache / "drafts" / (digit * 24) for digit in "01")
    old.touch(), recent.touch(), os.utime(old, (0, 0))
    lengths(write_robot(tmp_path / "toy", [1]))
    assert files_in(cache / "drafts") == [recent]


def test_where_the_cache_folder_is(monkeypatch, tmp_path):
    monkeypatch.delenv("HEADRACE_CACHE")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert cache_folder() == tmp_path / ".cache" / "headrace"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache_folder() == tmp_path / "xdg" / "headrace"


def test_an_index_of_format_version_1_is_still_good(tmp_path, cache, built):
    """If this fails, raise `index.VERSION`: users have such files, which would be misread."""
    directory = copied("unreadable", tmp_path)
    os.utime(shards_in(directory)[0], ns=(0, 10**18))
    steps = hr.rlds(directory)[0]["count"].tolist()
    [file], kept = files_in(cache), FIXTURES / "index-v1"
    assert (file.parent.name, file.read_bytes()) == ("tfds-index-1", kept.read_bytes())
    assert (hr.rlds(directory)[0]["count"].tolist(), len(built)) == (steps, 1)
