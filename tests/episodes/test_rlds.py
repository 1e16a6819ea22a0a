"""`hr.rlds` against what TFDS reads, and what a sample costs."""

import importlib.util
import json
import pickle

import numpy as np
import psutil
import pytest
from support import Log, assert_same, load, run_script
from tfds_files import (
    FIXTURES,
    ROBOT,
    SAMPLES,
    assert_as_tfds_reads,
    by_path,
    expected,
    needs_samples,
    picture,
    robot_record,
    write_dataset,
    write_robot,
)

import headrace as hr
from headrace.formats import _jpeg
from headrace.formats.media import images
from headrace.formats.tfds import shards

WITH_THE_NEXT = {"image": [0, 1], "action": [0, 1]}


def test_every_kind_of_feature_reads_as_in_tfds():
    episodes = hr.rlds(FIXTURES / "episodes")
    assert [len(episode) for episode in episodes] == [3, 1, 0, 4]
    for episode, noted in zip(episodes, expected("episodes")["train"], strict=True):
        steps, meta = noted.pop("steps"), by_path(episode.meta)
        assert meta.keys() == noted.keys()
        for path in noted:
            assert_as_tfds_reads(meta[path], noted[path], path)
        backwards = list(range(len(episode)))[::-1]
        ways = [episode, map(episode.__getitem__, range(len(episode))), hr.source(episode)]
        for way in [*ways, list(episode[backwards])[::-1]]:
            for step, noted_step in zip(map(by_path, way), steps, strict=True):
                assert step.keys() == noted_step.keys()
                for path in step:
                    assert_as_tfds_reads(step[path], noted_step[path], path)


@pytest.mark.framework
def test_jpeg_frames_are_those_of_tensorflows_accurate_decoder():
    tf = pytest.importorskip("tensorflow")
    frames = hr.rlds(FIXTURES / "episodes")[3]["jpeg"]
    exact = [tf.io.decode_jpeg(each, dct_method="INTEGER_ACCURATE") for each in frames.encoded]
    assert_same(frames[:], np.stack(exact))
    assert_same(np.stack(list(frames)), np.stack(exact))


def test_what_tfds_writes_but_cannot_read():
    episodes = hr.rlds(FIXTURES / "unreadable")
    for episode, noted in zip(episodes, expected("unreadable")["train"], strict=True):
        for step, written in zip(episode, noted["steps"], strict=True):
            assert step.keys() == written.keys()
            for path in step:
                assert_as_tfds_reads(step[path], written[path], path)


@pytest.mark.parametrize("name", ["episodes", "unreadable"])
def test_windows_of_any_kind_are_its_steps(name):
    episodes = hr.rlds(FIXTURES / name)
    anchors = list(hr.anchors(episodes))
    for path in episodes[0].paths:
        for (episode, t), (values, _) in zip(
            anchors, hr.steps(episodes, {path: [1, -1]}), strict=True
        ):
            for value, step in zip(
                values[path], (min(t + 1, len(episode) - 1), max(t - 1, 0)), strict=True
            ):
                assert_same(value, by_path(episode[step])[path], path)


def random_view(episode, rng, turn):
    length, paths = len(episode), episode.paths
    low, high = sorted(rng.integers(length + 1, size=2).tolist())
    picks, stride = rng.integers(length or 1, size=length), int(rng.choice([1, 2, -1, -3]))
    path, kept = str(rng.choice(paths)), rng.permutation(paths)[:3].tolist()
    changes = [
        lambda e: e[low:high],
        lambda e: e[::stride],
        lambda e: e[picks],
        lambda e: e.keep(kept),
        lambda e: e.replace({path: None, f"moved/{turn}": e[path], "new": picks}),
        lambda e: pickle.loads(pickle.dumps(e)),
    ]
    return changes[rng.integers(len(changes))]


@pytest.mark.parametrize("seed", range(20))
def test_random_views_match_those_of_an_episode_in_memory(tmp_path, seed):
    stored, rng = hr.rlds(write_robot(tmp_path, [20]))[0], np.random.default_rng(seed)
    pair = [stored, hr.Episode(list(stored), stored.meta)]
    for turn in range(6):
        pair = list(map(random_view(pair[0], rng, turn), pair))
        assert_same(*pair)
        assert_same(*(list(hr.steps([e], dict.fromkeys(e.paths, (-1, 2)))) for e in pair))


def test_an_episode_of_no_steps_has_its_columns():
    empty = hr.rlds(FIXTURES / "episodes")[2]
    assert (list(empty), empty["plain/int8"].shape, len(empty["jpeg"])) == ([], (0, 2), 0)
    assert empty.meta == {"episode_metadata": {"id": 2, "file": "2.npz"}}


def test_the_same_in_every_mode(executor):
    episodes = hr.rlds(FIXTURES / "episodes")
    stitched = episodes.shuffle().batch(2, collate=hr.stitch)
    windows = hr.steps(episodes.map(lambda e: e[1:]), {"png": [-1, 0], "plain": 0, "text": [0]})
    for dataset in (episodes.shuffle(buffer=2), stitched, windows.shuffle().batch(2)):
        assert_same(load(dataset, **executor), list(dataset))


def test_all_that_an_episode_gives_is_read_only():
    episode = hr.rlds(FIXTURES / "episodes")[3]
    for step in (episode[3], list(episode)[3], hr.source(episode)[3]):
        arrays = [value for value in by_path(step).values() if isinstance(value, np.ndarray)]
        assert not any(array.flags.writeable for array in arrays + list(step["video"]))


@pytest.fixture
def decoded(monkeypatch):
    """The JPEG files that are decoded from now on, in this process."""
    library, files = images.simplejpeg, []
    real = library.decode_jpeg

    def decode_jpeg(data, *args, **options):
        files.append(data)
        return real(data, *args, **options)

    monkeypatch.setattr(library, "decode_jpeg", decode_jpeg)
    _jpeg.use_kernels(None)  # the short cut's calls cannot be watched
    yield files
    _jpeg.use_kernels(next(iter(_jpeg.KERNELS), None))


def test_100_actions_and_one_frame_decode_one_image(tmp_path, decoded):
    episodes = hr.rlds(write_robot(tmp_path, [150, 150]))
    samples = hr.steps(episodes, {"image": [0], "action": range(100)})
    hr.statistics(episodes, "action", workers=0)
    assert (len(samples), decoded) == (300, [])
    values, valid = samples[150 + 60]
    assert decoded == [picture(60)]
    assert values["action"].tolist() == [[1, min(t, 149)] for t in range(60, 160)]
    assert valid["action"].sum() == 90


def test_iterating_decodes_no_frame_ahead(tmp_path, decoded):
    next(iter(hr.rlds(write_robot(tmp_path, [9]))[0]))
    assert decoded == [picture(0)]


@pytest.mark.skipif(not hasattr(psutil.Process, "io_counters"), reason="reads are not counted")
def test_a_sample_reads_only_its_own_bytes(tmp_path):
    samples = hr.steps(hr.rlds(write_robot(tmp_path, [250])), {"image": [0], "action": range(4)})
    samples[0]
    before = psutil.Process().io_counters().read_chars
    samples[200]
    assert psutil.Process().io_counters().read_chars - before < 3 * len(picture(200))


def test_an_episode_travels_as_a_reference(tmp_path):
    episode = hr.rlds(write_robot(tmp_path, [250]))[0]
    list(episode)
    travelling = pickle.dumps(episode)
    assert len(travelling) < 250 * len(picture(0)) / 30
    assert_same(pickle.loads(travelling), episode)


def test_open_files_are_bounded(tmp_path):
    episodes = hr.rlds(write_robot(tmp_path, *[[1]] * (shards.OPEN_FILES + 50)))
    before, kept = psutil.Process().num_fds(), list(episodes)
    assert [episode["action"][0, 0] for episode in kept] == list(range(len(kept)))
    assert psutil.Process().num_fds() - before <= shards.OPEN_FILES


def test_a_batch_from_more_shards_than_stay_open(tmp_path):
    count = shards.OPEN_FILES + 50
    samples = hr.steps(hr.rlds(write_robot(tmp_path, *[[2]] * count)), WITH_THE_NEXT)
    [(values, _)] = samples.batch(2 * count)
    assert values["action"][::2].tolist() == [[[n, 0], [n, 1]] for n in range(count)]
    assert values["image"].max((2, 3, 4)).tolist() == [[0, 1], [1, 1]] * count


@pytest.mark.parametrize("odd", [b"", picture(7)[:200], picture(7, size=4), picture(7, kind="PNG")])
def test_an_odd_frame_in_a_batch_touches_only_its_own_samples(tmp_path, odd):
    records = [robot_record(number, 3) for number in range(3)]
    records[1]["steps/image"][0] = odd
    samples = hr.steps(hr.rlds(write_dataset(tmp_path, ROBOT, records)), WITH_THE_NEXT)
    found = [values["image"].max((1, 2, 3)).tolist() for values, _ in samples.skip_errors(1)]
    whole = [[0, 1], [1, 2], [2, 2]]
    assert found == whole + [[7, 1]] * odd.startswith(b"\x89PNG") + whole[1:] + whole


def test_a_map_runs_once_for_each_episode(tmp_path, executor):
    log = Log(tmp_path / "log")
    episodes = hr.rlds(write_robot(tmp_path / "toy", [5, 0], [1, 6]))
    samples = hr.steps(episodes.map(lambda e: log.add(e.meta["id"]) or e[1:]), {"image": 0})
    levels = [values["image"].max() for values, _ in load(samples.repeat(2), **executor)]
    assert levels == [1, 2, 3, 4, 1, 2, 3, 4, 5] * 2
    assert sorted(log.lines()) == list("0123")


def test_no_tensorflow_is_loaded(tmp_path):
    code = f"""
        list(hr.rlds({str(FIXTURES / "episodes")!r})[0])
        print([name for name in sys.modules if name.startswith(("tensorflow", "google.protobuf"))])
    """
    assert run_script(tmp_path, code) == "[]\n"


@needs_samples
@pytest.mark.parametrize("split", ["train", "val"])
def test_the_bridge_sample_of_octo(split):
    spec = importlib.util.spec_from_file_location("digest", SAMPLES / "digest.py")
    spec.loader.exec_module(fingerprints := importlib.util.module_from_spec(spec))
    name = "tfds/octo/bridge_dataset"
    answers = json.loads((SAMPLES / "expected.json").read_text())[f"{name}/1.0.0"]["splits"][split]
    episodes = list(hr.rlds(SAMPLES / name, split))
    assert [len(episode) for episode in episodes] == answers["episode_lengths"]
    lazy = [by_path(e.meta) | {f"steps/{path}": e[path] for path in e.paths} for e in episodes]
    records = [by_path(record) for record in hr.tfds(SAMPLES / name, split)]
    assert lazy[0].keys() == records[0].keys() == answers["leaves"].keys()
    for path, answer in answers["leaves"].items():
        if "encoded" in answer:
            assert fingerprints.digest(each[path].encoded for each in lazy) == answer["encoded"]
        for way in (lazy, records):
            if "encoded" in answer:
                frames = np.concatenate([each[path][:] for each in way])
                assert list(frames.shape[1:]) == answer["shape"]
                assert frames.mean() == pytest.approx(answer["mean"], abs=1)
            else:
                assert fingerprints.digest(each[path] for each in way) == answer, path
