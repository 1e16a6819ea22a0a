"""Video under `shuffle(buffer=...)` and after `cache(path)`, and what `stats()` says of it."""

import errno
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter

import av
import lerobot_files
import numpy as np
import pytest
import simplejpeg
from lerobot_files import CAMERA, H264, frame
from support import assert_same, load

import headrace as hr
from headrace.cache import disk_runs
from headrace.episodes.pixels import storing
from headrace.episodes.sampling import held
from headrace.formats.media import video
from headrace.formats.media.video_decoder import VideoDecoder

SIZE = 24, 32
FRAME_BYTES = 24 * 32 * 3
LENGTHS = [30, 1, 41, 17, 26]
OFFSETS = {CAMERA: [-1, 0], "index": 0}
CODECS = {"h264": H264, "av1": ("libsvtav1", {"g": "2", "preset": "12"})}


@pytest.fixture(scope="module", params=CODECS)
def root(request, tmp_path_factory):
    root = lerobot_files.write_dataset(tmp_path_factory.mktemp("video"), "v2.1", LENGTHS)
    firsts = np.cumsum([0, *LENGTHS])
    for n, path in enumerate(sorted(root.glob("videos/*/*/*.mp4"))):
        lerobot_files.write_video(path, range(*firsts[n : n + 2]), CODECS[request.param])
    return root


def small(root):
    return hr.lerobot(root).map(lambda episode: episode.keep(list(OFFSETS)).resize(SIZE))


@pytest.fixture
def decoded(monkeypatch):
    """How often each frame of each file has come out of a decoder."""
    video._pool.clear()  # whose decoders keep their last frames
    counts, advance = Counter(), VideoDecoder._advance

    def counting(decoder):
        if has_advanced := advance(decoder):
            counts[decoder.file[0].path, decoder._recent[-1][0]] += 1
        return has_advanced

    monkeypatch.setattr(VideoDecoder, "_advance", counting)
    return counts


def without_holding(dataset, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(held, "groups_of", lambda column: None)
        return list(dataset)


VIEWS = {
    "plain": lambda ep: ep,
    "stitched": lambda ep: hr.stitch([ep[len(ep) // 2 :], ep[: len(ep) // 2]]),
    "reversed": lambda ep: ep[::-1],
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("offsets", [OFFSETS, None], ids=["windows", "steps"])
def test_a_pool_decodes_each_frame_once_and_keeps_its_order(
    root, view, offsets, decoded, monkeypatch
):
    samples = hr.steps(small(root).map(VIEWS[view]), offsets).shuffle(buffer=9)
    given = list(samples)
    assert len(decoded) == sum(LENGTHS)
    # A decoder passes over a frame or two in place of a seek. And a cut within a group of frames
    # makes two stretches, which both start at its key frame.
    assert decoded.total() <= 1.25 * sum(LENGTHS) + (12 * len(LENGTHS) if view == "stitched" else 0)
    assert_same(given, without_holding(samples, monkeypatch))


def test_a_pool_of_full_size_frames_resumes_on_workers(root):
    samples = hr.steps(hr.lerobot(root), OFFSETS, where=lambda ep: ep["index"] % 3 > 0)
    batches = samples.shuffle(buffer=9).batch(8)
    with batches.prefetch(workers=2) as loader:
        reading = iter(loader)
        given, state = [next(reading) for _ in range(4)], loader.state_dict()
    with batches.prefetch(workers=1) as loader:
        loader.load_state_dict(state)
        given += loader
    assert_same(given, list(batches))
    for values, _ in given:
        assert list(map(lerobot_files.number_in, values[CAMERA][:, 1])) == values["index"].tolist()


@pytest.mark.parametrize(("share", "free"), [(0, 1), (5, 1), (1000, 1), (1000, 0.1)])
def test_held_frames_stay_within_their_bound_and_all_go(root, share, free, monkeypatch):
    most_frames = share if free > held.SPARED_SHARE else 0
    memory = share * FRAME_BYTES * held.POOLED_EPISODES / held.HELD_SHARE
    monkeypatch.setattr(held, "total_memory", lambda: memory)
    monkeypatch.setattr(held, "available_memory", lambda: free * memory)
    monkeypatch.setattr(held, "_is_memory_short", held._is_memory_short.__wrapped__)
    levels, take_into = {}, held.HeldFrames.take_into

    def watched(column, steps, out):
        take_into(column, steps, out)
        levels.setdefault(column, []).append(len(column._frames))

    monkeypatch.setattr(held.HeldFrames, "take_into", watched)
    samples = hr.steps(small(root), OFFSETS).shuffle(buffer=1)
    assert_same(list(samples), without_holding(samples, monkeypatch))
    assert min(most_frames, 5) <= max(map(max, levels.values())) <= most_frames
    assert {each[-1] for each in levels.values()} == {0}


@pytest.fixture
def damaged(tmp_path):
    root = lerobot_files.write_dataset(tmp_path / "robot", "v2.1", [36])
    [path] = root.glob("videos/*/*/*.mp4")
    lerobot_files.write_video(
        path, range(36), ("libx264", {"x264-params": "keyint=12:bframes=0:scenecut=0"})
    )
    with av.open(str(path)) as container:
        start, size = [(p.pos, p.size) for p in container.demux(video=0)][18]
    data = bytearray(path.read_bytes())
    data[start : start + size] = b"\xff" * size
    path.write_bytes(data)
    return root


def survivors(samples):
    return sorted(int(values["index"]) for values, _ in samples.skip_errors(99, hr.DataError))


def test_damage_costs_the_same_samples_in_a_pool_and_from_a_cache(damaged, tmp_path):
    expected = survivors(hr.steps(small(damaged), OFFSETS))
    assert {*range(18), *range(25, 36)} <= set(expected) and 18 not in expected
    assert survivors(hr.steps(small(damaged), OFFSETS).shuffle(buffer=1)) == expected
    with pytest.warns(UserWarning, match="frames for the cache .* could not be decoded"):
        assert survivors(hr.steps(small(damaged).cache(tmp_path), OFFSETS)) == expected
    with pytest.raises(hr.DataError, match=r"step 18.*episode_000000.mp4.*From the cache"):
        small(damaged).cache(tmp_path)[0][18]


def test_a_cache_decodes_once_says_its_size_and_then_needs_no_video(
    root, tmp_path, decoded, capsys
):
    expected = list(hr.steps(small(root), OFFSETS).shuffle().batch(16))
    cached = small(root).cache(tmp_path)
    decoded.clear()
    video._pool.clear()
    assert len(cached) == len(LENGTHS) and decoded.total() == len(decoded) == sum(LENGTHS)
    assert f"needs {sum(LENGTHS) * FRAME_BYTES / 1000:.3g} kB" in capsys.readouterr().err
    [file] = tmp_path.iterdir()
    assert 1 < file.stat().st_size / (sum(LENGTHS) * FRAME_BYTES) < 1.05
    decoded.clear()
    samples = hr.steps(small(root).cache(tmp_path), OFFSETS).shuffle().batch(16)
    assert_same(list(samples), expected)
    assert_same(load(samples, workers=2), expected)
    assert not decoded and not capsys.readouterr().err
    again = small(root).cache(tmp_path).map(lambda ep: ep[1:]).cache(tmp_path / "again")
    assert_same(list(again[2]), list(small(root)[2][1:]))


def test_another_size_or_fit_rebuilds_the_cache(root, tmp_path):
    for size, fit in (SIZE, "stretch"), (SIZE, "pad"), ((9, 7), "pad"):
        for episodes in (
            hr.source([hr.lerobot(root)[3].resize(size, fit=fit)]),
            hr.lerobot(root)[3:4].map(lambda ep, size=size, fit=fit: ep.resize(size, fit=fit)),
        ):
            assert_same(list(episodes.cache(tmp_path / episodes._node.name)[0]), list(episodes[0]))


def test_a_cache_that_cannot_fit_is_refused_before_any_decoding(
    root, tmp_path, decoded, monkeypatch
):
    usage = shutil.disk_usage(tmp_path)._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(OSError, match=r"needs 265 kB .* 100 kB is free") as raised:
        len(small(root).cache(tmp_path))
    assert raised.value.errno == errno.ENOSPC
    assert not decoded and not list(tmp_path.iterdir())


def jpegs(count, scale=1):
    return [
        simplejpeg.encode_jpeg(frame(n).repeat(scale, 0).repeat(scale, 1)) for n in range(count)
    ]


@pytest.mark.parametrize("workers", [0, 2])
def test_sources_in_memory_are_not_all_held_until_the_end(workers, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(disk_runs, "MOST_HELD_BYTES", 20_000)
    files = jpegs(5)

    def episode(number):
        time.sleep(0.01)  # so that each is a block of its own
        return {"robot": hr.Episode({"x": hr.frames(files[number % 3 :])}).resize((7, 5))}

    episodes = hr.range(9).map(episode)
    cached = episodes.cache(tmp_path)
    given = [list(each["robot"]) for each in load(cached, workers=workers)]
    assert_same(given, [list(each["robot"]) for each in episodes])
    assert capfd.readouterr().err.count("needs about") == 1


BUILDER = """
import sys, time
import headrace as hr
from headrace.episodes.pixels import storing

made = storing._made
def slowly(*arguments):
    print("making", flush=True)
    sys.stdin.read()
    return made(*arguments)
storing._made = slowly
episodes = hr.lerobot(sys.argv[1]).map(lambda ep: ep.resize((24, 32))).cache(sys.argv[2])
print("sum", sum(int(episode["observation.images.top"][:].sum()) for episode in episodes))
"""


@pytest.mark.long
@pytest.mark.parametrize("first_dies", [False, True])
def test_one_rank_makes_the_frames_while_the_others_wait(root, tmp_path, first_dies):
    def start():
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        return subprocess.Popen([sys.executable, "-c", BUILDER, root, tmp_path], text=True, **pipes)

    with start() as first:
        assert "making" in first.stdout.readline()
        with start() as second, start() as third:
            assert all("Waiting for another" in each.stderr.readline() for each in (second, third))
            if first_dies:
                first.send_signal(signal.SIGKILL)
            for each in first, second, third:
                each.stdin.close()
            outputs = [each.stdout.read() for each in (second, third)]
    total = sum(int(episode[CAMERA][:].sum()) for episode in small(root))
    assert all(output.endswith(f"sum {total}\n") for output in outputs)
    assert sum("making" in output for output in outputs) == first_dies
    assert "data.cache" in {path.name for path in tmp_path.iterdir()}
    assert not list(tmp_path.glob("*.lock"))


def stats_of(dataset, **options):
    with dataset.prefetch(**options) as loader:
        list(loader)
        stats = loader.stats()
    return stats.verdict, " ".join(stats.advice)


class WarmedUp:
    """An identity function that reads a step wherever it is made or unpickled.

    A process's first read imports PyAV, pyarrow and pandas, which can take longer than all the
    decoding of a short test. A worker unpickles its pipeline before it times any stage.
    """

    def __init__(self, root):
        self.root = root
        hr.steps(hr.lerobot(root), {CAMERA: 0})[0]

    def __reduce__(self):
        return WarmedUp, (self.root,)

    def __call__(self, element):
        return element


@pytest.mark.parametrize("workers", [0, 1])
def test_stats_name_what_would_spare_the_decoding_of_video(tmp_path, workers):
    root = lerobot_files.write_dataset(tmp_path, "v2.1", [120])
    lerobot_files.write_video(
        next(root.glob("videos/*/*/*.mp4")), range(120), ("libx264", {"crf": "0"})
    )
    samples = hr.steps(hr.lerobot(root), {CAMERA: [-9, 0]})
    verdict, advice = stats_of(samples.shuffle().batch(4).map(WarmedUp(root)), workers=workers)
    assert "Decoding is the bottleneck" in verdict and "decoding video takes" in verdict
    assert "shuffle(buffer=256)" in advice and "resize(size)).cache(path)" in advice
    assert "cache() " not in advice
    assert "buffer=" not in stats_of(samples.shuffle(buffer=9).batch(4), workers=workers)[1]


@pytest.mark.parametrize("buffer", [None, 9])
def test_opening_a_video_counts_as_decoding_it(tmp_path, buffer, monkeypatch):
    root = lerobot_files.write_dataset(tmp_path, "v2.1", [2])
    samples = hr.steps(hr.lerobot(root), {CAMERA: 0}).shuffle(buffer=buffer)
    list(samples)
    video._pool.clear()
    opened = VideoDecoder._open
    monkeypatch.setattr(VideoDecoder, "_open", lambda self: time.sleep(0.3) or opened(self))
    assert "decoding video takes" in stats_of(samples, workers=0)[0]


def test_the_time_that_a_caches_frames_took_is_not_held_against_the_pipeline(
    root, tmp_path, monkeypatch
):
    made = storing._made
    monkeypatch.setattr(storing, "_made", lambda *job: time.sleep(0.4) or made(*job))
    batches = hr.steps(small(root).cache(tmp_path), OFFSETS).shuffle().batch(12)
    with batches.prefetch(mode="thread", workers=1) as loader:
        loader.fill()
        for _ in loader:
            time.sleep(0.4)  # so long that a pause of a busy machine is under 3% of the loop
        assert loader.stats().slow_side == "consumer"


@pytest.mark.parametrize("concurrency", [1, 2])
def test_stats_tell_decoding_from_the_users_own_work(concurrency):
    files = hr.source(jpegs(2, scale=12)).repeat(20)

    def stats(fn):
        fn(files[0])  # A first call imports the decoder and the scaler.
        return stats_of(files.map(fn, concurrency=concurrency), workers=0)

    def mostly_other_work(data):
        start = time.perf_counter()
        hr.decode_image(data)
        time.sleep(5 * (time.perf_counter() - start))  # Load slows decoding, but no fixed sleep.

    verdict, advice = stats(lambda data: hr.decode_image(data).shape)
    assert "decoding images takes" in verdict and "pass box= and size=" in advice
    verdict, advice = stats(lambda data: hr.decode_image(data, box=(0, 0, 99, 99), size=(9, 9)))
    assert "decoding images takes" in verdict and "pass box=" not in advice
    verdict, advice = stats(mostly_other_work)
    assert "Decoding" not in verdict and "hr.resize" in advice
