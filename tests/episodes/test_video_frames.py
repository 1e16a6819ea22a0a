"""Frames fetched at random are those decoded in order, through a bounded pool of decoders."""

import os
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np
import psutil
import pytest
from lerobot_files import FPS, HEIGHT, WIDTH, decoded_in_order, number_in, write_video

from headrace.formats.media import video
from headrace.formats.media.video_decoder import VideoDecoder
from headrace.storage import locate

COUNT = 70
X264 = "b-adapt=0:scenecut=0:"
CODECS = {
    "av1 as LeRobot writes it": ("libsvtav1", {"g": "2", "crf": "30", "preset": "12"}),
    "av1 with long groups": ("libsvtav1", {"g": "33", "preset": "12"}),
    "h264 with B-frames": ("libx264", {"x264-params": X264 + "keyint=12:bframes=3"}),
    "h264 with open groups": ("libx264", {"x264-params": X264 + "keyint=10:bframes=3:open-gop=1"}),
    "h264 with one key frame": ("libx264", {"x264-params": X264 + "keyint=999:bframes=8"}),
    "h265 with open groups": (
        "libx265",
        {"x265-params": X264 + "keyint=10:bframes=3:log-level=none:pools=none"},
    ),
    "mpeg4 with B-frames": ("mpeg4", {"g": "12", "bf": "2"}),
    "vp9": ("libvpx-vp9", {"g": "20", "deadline": "realtime"}),
}


def read(path, steps, fps=FPS, **options):
    out = np.empty((len(steps), HEIGHT, WIDTH, 3), np.uint8)
    times = [float(np.float32(step / fps)) for step in steps]
    form = video.FrameForm(out.shape[1:3])
    video.read_frames(locate(path), times, out, form, **{"tolerance": 0.25 / fps} | options)
    return out


def assert_any_order_is_exact(path, fps=FPS):
    expected = decoded_in_order(path)
    assert list(map(number_in, expected)) == list(range(COUNT))
    with av.open(str(path)) as container:
        shown_at = [frame.time for frame in container.decode(video=0)]
    assert np.allclose(video.frame_times(locate(path)).between(-np.inf, np.inf), shown_at)
    rng = np.random.default_rng(0)
    singles = [*rng.permutation(COUNT), *range(COUNT), *reversed(range(COUNT))]
    for steps in [*([step] for step in singles), *rng.integers(0, COUNT, (10, 6))]:
        assert np.array_equal(read(path, steps, fps), expected[steps]), steps


@pytest.mark.parametrize("codec", CODECS)
def test_any_order_gives_the_frames_decoded_in_order(codec, tmp_path):
    write_video(tmp_path / "a.mp4", range(COUNT), CODECS[codec])
    assert_any_order_is_exact(tmp_path / "a.mp4")


@pytest.mark.parametrize(
    ("name", "fps", "first_pts"),
    [("a.mp4", Fraction(30000, 1001), 0), ("a.mkv", 30, 0), ("a.mp4", 10, 7), ("a.mp4", 500, 0)],
)
def test_other_clocks(name, fps, first_pts, tmp_path):
    write_video(tmp_path / name, range(COUNT), fps=fps, first_pts=first_pts)
    assert_any_order_is_exact(tmp_path / name, float(fps))


def test_avi_is_exact_or_refused(tmp_path):
    write_video(tmp_path / "a.avi", range(COUNT), ("mpeg4", {}))
    assert_any_order_is_exact(tmp_path / "a.avi")
    for codec in "mpeg4 with B-frames", "h264 with B-frames":
        write_video(tmp_path / f"{codec}.avi", range(COUNT), CODECS[codec])
        with pytest.raises(video.FrameError, match="Encode it as MP4"):
            read(tmp_path / f"{codec}.avi", [27])


@pytest.mark.parametrize("codec", ["h264 with B-frames", "mpeg4 with B-frames"])
@pytest.mark.parametrize(
    "muxing",
    [
        {"use_editlist": "0"},
        {"movflags": "faststart"},
        {"movflags": "frag_keyframe+empty_moov"},
        {"movflags": "negative_cts_offsets"},
    ],
    ids=str,
)
def test_other_kinds_of_mp4(codec, muxing, tmp_path):
    write_video(tmp_path / "a.mp4", range(COUNT), CODECS[codec], muxing=muxing)
    assert_any_order_is_exact(tmp_path / "a.mp4")


def test_deep_grey_is_not_cut_to_8_bits(tmp_path):
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        stream = container.add_stream("ffv1", FPS)
        stream.height, stream.width, stream.pix_fmt = HEIGHT, WIDTH, "gray16le"
        depth = av.VideoFrame.from_ndarray(np.ones((HEIGHT, WIDTH), np.uint16), "gray16le")
        container.mux(stream.encode(depth) + stream.encode())
    with pytest.raises(video.FrameError, match="gray16le depth"):
        read(tmp_path / "a.mkv", [0])


def test_times_on_the_clock_of_a_file_that_starts_late(tmp_path):
    write_video(tmp_path / "a.mp4", range(20), first_pts=7)
    assert list(map(number_in, read(tmp_path / "a.mp4", [7, 20], earliest=0.7))) == [0, 13]


def test_reading_in_order_decodes_each_frame_once(tmp_path, monkeypatch):
    write_video(tmp_path / "a.mp4", range(COUNT))
    calls, advance = [], VideoDecoder._advance
    monkeypatch.setattr(VideoDecoder, "_advance", lambda self: calls.append(1) or advance(self))
    for step in range(COUNT):
        read(tmp_path / "a.mp4", [max(0, step - 1), step])
    assert len(calls) == COUNT


def test_many_threads_share_a_bounded_pool(tmp_path):
    write_video(tmp_path / "0.mp4", range(30))
    paths = [tmp_path / f"{n}.mp4" for n in range(2 * video.OPEN_DECODERS)]
    for path in paths[1:]:
        path.write_bytes(paths[0].read_bytes())
    expected = decoded_in_order(paths[0])

    def fetch(n):
        step = n * 7 % 30
        return np.array_equal(
            read(paths[n * n % len(paths) if n % 2 else n // 8], [step])[0], expected[step]
        )

    with ThreadPoolExecutor(24) as threads:
        assert all(threads.map(fetch, range(8 * len(paths))))
    opened = [file for file in psutil.Process().open_files() if str(tmp_path) in file.path]
    assert 0 < len(opened) <= video.OPEN_DECODERS


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_does_not_move_its_parents_decoder(tmp_path):
    path = tmp_path / "a.mp4"
    write_video(path, range(250), CODECS["av1 as LeRobot writes it"])
    expected = decoded_in_order(path)
    read(path, [0])
    if not (child := os.fork()):
        try:
            os._exit(not np.array_equal(read(path, [1, 249]), expected[[1, 249]]))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert np.array_equal(read(path, range(250)), expected)


def test_a_replaced_file_is_opened_again(tmp_path):
    for first in 0, 100:
        write_video(tmp_path / "a.mp4", range(first, first + 5))
        assert number_in(read(tmp_path / "a.mp4", [2])[0]) == first + 2


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (b"", "It is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"ffconcat version 1.0\nfile real.mp4\n", "looks like text"),
        (slice(3000), "Download it again"),
    ],
)
def test_a_file_that_is_no_video(content, says, tmp_path):
    write_video(tmp_path / "real.mp4", range(20))
    real = (tmp_path / "real.mp4").read_bytes()
    (tmp_path / "a.mp4").write_bytes(real[content] if isinstance(content, slice) else content)
    with pytest.raises(video.FrameError, match=rf"a\.mp4 cannot be decoded.*{says}"):
        read(tmp_path / "a.mp4", [0])


def test_open_groups_are_not_decoded_from_the_start(tmp_path, monkeypatch):
    write_video(tmp_path / "a.mp4", range(COUNT), CODECS["h264 with open groups"])
    calls, advance = [], VideoDecoder._advance
    monkeypatch.setattr(VideoDecoder, "_advance", lambda self: calls.append(1) or advance(self))
    assert number_in(read(tmp_path / "a.mp4", [65])[0]) == 65
    assert len(calls) < 20


def test_damage_fails_its_frames_and_spares_later_groups(tmp_path):
    path = tmp_path / "a.mp4"
    write_video(path, range(COUNT))
    expected, data = decoded_in_order(path), bytearray(path.read_bytes())
    middle = len(data) // 2
    data[middle : middle + 600] = b"\xff" * 600
    path.write_bytes(data)
    with pytest.raises(video.FrameError, match="Download it again"):
        read(path, range(COUNT))
    assert np.array_equal(read(path, [COUNT - 1, 0]), expected[[COUNT - 1, 0]])


@pytest.mark.parametrize(
    ("step", "says"),
    [
        (20, r"no frame within 0.025 s of 2.0000 s: the nearest is at 1.9000 s"),
        (3.5, "no frame within"),
        (-1, "no frame within"),
        (1e30, "no frame within"),
        (np.nan, "got nan"),
    ],
)
def test_a_time_with_no_frame(step, says, tmp_path):
    write_video(tmp_path / "a.mp4", range(20))
    with pytest.raises(video.FrameError, match=says) as caught:
        read(tmp_path / "a.mp4", [5, step])
    assert caught.value.number == 1
