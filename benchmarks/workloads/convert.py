"""`convert`: RLDS to LeRobot, and LeRobot to a trimmed LeRobot, beside the encoder alone."""

import contextlib
import itertools
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from benchmarks.harness.checks import require, require_equal
from benchmarks.harness.report import usable_cores
from benchmarks.harness.workload import Figures, Target, Workload
from benchmarks.peers import LEROBOT
from benchmarks.workloads import footage
from benchmarks.workloads.footage import FPS, HEIGHT, WIDTH
from benchmarks.workloads.memory import SCALE, most_megabytes

EPISODES, STEPS = 12, 100
CAMERAS = "top", "wrist"
FRAMES = EPISODES * STEPS * len(CAMERAS)
TRIM = slice(5, -4)  # It starts between two key frames.

_JOINTS = 14
_TOLERANCE = 4  # grey levels, on average


@contextlib.contextmanager
def generate() -> Iterator[Path]:
    """The folder has the frames as JPEG files, the RLDS dataset of those, and its LeRobot copy."""
    import simplejpeg

    import headrace as hr

    with tempfile.TemporaryDirectory(prefix="headrace-convert-") as name:
        folder = Path(name)
        for number, picture in enumerate(footage.pictures()):
            data = simplejpeg.encode_jpeg(picture, 90, colorsubsampling="420")
            (folder / f"{number}.jpg").write_bytes(data)
        episodes = hr.range(EPISODES).map(partial(_episode, folder))
        hr.write_lerobot(hr.rlds(hr.write_rlds(episodes, folder / "rlds")), folder / "lerobot")
        yield folder


def _files(folder: Path, episode: int, camera: int) -> list[Path]:
    first = episode * STEPS + camera * footage.FRAMES // 2
    return [folder / f"{(first + step) % footage.FRAMES}.jpg" for step in range(STEPS)]


def _episode(folder: Path, number: int) -> Any:
    import headrace as hr

    numbers = np.random.default_rng(number).standard_normal((2, STEPS, _JOINTS), np.float32)
    cameras = {
        name: hr.frames(map(Path.read_bytes, _files(folder, number, camera)))
        for camera, name in enumerate(CAMERAS)
    }
    columns = {"observation": {"state": numbers[0], **cameras}, "action": numbers[1]}
    return hr.Episode(columns, {"fps": FPS}).replace({"language_instruction": "sweep"})


def headrace(source: str, scale: int, folder: Path) -> Figures:
    """The whole call is timed, with the start of its workers. As for the peers, imports are not."""
    import headrace as hr

    with tempfile.TemporaryDirectory() as target:
        hr.write_lerobot([getattr(hr, source)(folder / source)[0][:2]], target, workers=0)
    cut = TRIM if source == "lerobot" else slice(None)
    with tempfile.TemporaryDirectory() as target, most_megabytes(every=0.5) as most:
        start = perf_counter()
        episodes = hr.concat([getattr(hr, source)(folder / source)] * scale).map(lambda e: e[cut])
        hr.write_lerobot(episodes, target)
        seconds, megabytes = perf_counter() - start, max(most)
        written = hr.lerobot(target)
        frames = sum(map(len, written)) * len(CAMERAS)
        require(len(written) == scale * EPISODES, "episodes are missing")
        for number in 0, len(written) - 1:
            _require_episode(written[number], _episode(folder, number % EPISODES)[cut])
    return Figures(frames / seconds, {"MB": megabytes})


def _require_episode(got: Any, given: Any) -> None:
    require_equal(got["action"], given["action"], "the actions")
    for camera, step in itertools.product(CAMERAS, (0, 1, len(given) - 2)):
        frame = got[f"observation.{camera}"][step].astype(np.int16)
        own, next_one = np.abs(given[f"observation/{camera}"][step : step + 2] - frame).mean(
            (1, 2, 3)
        )
        require(own <= _TOLERANCE and own < next_one, f"a frame is {own:.1f} levels off")


def encoder(streams: int, folder: Path) -> float:
    """The frames are in memory as YUV already, and the packets are dropped."""
    import av
    import simplejpeg

    os.environ["SVT_LOG"] = "1"
    pictures = (
        simplejpeg.decode_jpeg(p.read_bytes()) for p in _all_files(folder)[: footage.FRAMES]
    )
    planes = [av.VideoFrame.from_ndarray(p, "rgb24").to_ndarray(format="yuv420p") for p in pictures]
    options = footage.LEROBOT_DEFAULTS | ({"svtav1-params": "lp=1"} if streams > 1 else {})

    def encode(numbers: np.ndarray) -> int:
        context = av.CodecContext.create("libsvtav1", "w")
        context.height, context.width, context.pix_fmt = HEIGHT, WIDTH, "yuv420p"
        context.time_base, context.options, count = Fraction(1, FPS), dict(options), 0
        for time, number in enumerate(numbers.tolist()):
            frame = av.VideoFrame.from_numpy_buffer(planes[number % len(planes)], "yuv420p")
            frame.pts = time
            count += len(context.encode(frame))
        return count + len(context.encode(None))

    start = perf_counter()
    with ThreadPoolExecutor(streams) as threads:
        count = sum(threads.map(encode, np.array_split(np.arange(FRAMES), streams)))
    require(count == FRAMES, "packets are missing")
    return FRAMES / (perf_counter() - start)


def _all_files(folder: Path) -> list[Path]:
    return [path for episode in range(EPISODES) for path in _files(folder, episode, 0)]


def lerobot(folder: Path) -> float:
    script = Path(__file__).with_name("convert_by_lerobot.py")
    command = [LEROBOT.python, "-P", script, folder, *map(str, (EPISODES, STEPS, FPS, _JOINTS))]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return FRAMES / float(output.split()[-1])


Contender = Callable[[Path], float | Figures]


def measure(contender: Contender, folder: Path, seconds: float) -> float | Figures:
    return contender(folder)


_ENCODERS = "encoder-for-each-core", "one-encoder"

CONVERT: Workload[Contender] = Workload(
    name="convert",
    summary=f"{EPISODES} episodes of {STEPS} steps with two cameras of {WIDTH} by {HEIGHT} are "
    f"written as LeRobot, and {SCALE} times as many. from-rlds encodes JPEG frames as AV1, and "
    "trimmed cuts LeRobot's episodes at both ends. The encoders have the same settings, and start "
    "from YUV frames in memory. lerobot is its own writer, with streaming encoding. MB is the "
    "greatest PSS of all processes.",
    unit="frames/s",
    prepare=generate,
    contenders={
        "from-rlds": partial(headrace, "rlds", 1),
        "from-rlds-10x": partial(headrace, "rlds", SCALE),
        "trimmed": partial(headrace, "lerobot", 1),
        "trimmed-10x": partial(headrace, "lerobot", SCALE),
        _ENCODERS[0]: partial(encoder, usable_cores()),
        _ENCODERS[1]: partial(encoder, 1),
        "lerobot": lerobot,
    },
    needs={"lerobot": LEROBOT},
    measure=measure,
    targets=[
        *(
            Target(name + scale, _ENCODERS, must=0.8)
            for name in ("from-rlds", "trimmed")
            for scale in ("", "-10x")
        ),
        Target("from-rlds", ("lerobot",), aim=3, charted="convert"),
        # These are the other way up, since less is better: 0.8 allows a quarter more.
        Target("from-rlds (MB)", ("from-rlds-10x (MB)",), must=0.8),
        Target("trimmed (MB)", ("trimmed-10x (MB)",), must=0.8),
    ],
    in_turns=False,
    spare_seconds=300,
)
