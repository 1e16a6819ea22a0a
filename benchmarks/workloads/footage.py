"""AV1 video like a camera's. It is encoded once, and files are cut from it."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import numpy as np

HEIGHT, WIDTH = 480, 640
FPS = 30
KEY_INTERVAL = 2
FRAMES = 1200

LEROBOT_DEFAULTS = {"g": str(KEY_INTERVAL), "crf": "30", "preset": "12"}
_SCENE_FRAMES = 200
_SWAY = 80  # pixels, to each side
_ARM = 140, 260


def _scene(rng: np.random.Generator, height: int, width: int) -> np.ndarray:
    """Shapes in muted colours, with texture at every scale."""
    from PIL import Image, ImageDraw

    def enlarged(coarse: np.ndarray) -> Image.Image:
        return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)

    image = enlarged(rng.integers(60, 200, (4, 5, 3), np.uint8))
    draw = ImageDraw.Draw(image)
    for number in range(height * width // 8000):
        centre, reach = rng.integers(0, (width, height)), rng.integers(10, 120, 2)
        colour = tuple((rng.integers(70, 180) + rng.integers(-35, 35, 3)).tolist())
        shape = draw.ellipse if number % 2 else draw.rectangle
        shape([*(centre - reach).tolist(), *(centre + reach).tolist()], colour)
    texture = sum(
        np.asarray(enlarged(rng.standard_normal((height // grain, width // grain), np.float32)))
        for grain in (2, 4, 8, 16, 32)
    )
    return (np.asarray(image) + 1.8 * texture[..., None]).clip(8, 240).astype(np.uint8)


def pictures() -> Iterator[np.ndarray]:
    """The camera circles and never rests, an arm crosses the scene, and the sensor adds noise."""
    rng = np.random.default_rng(0)
    noise = rng.integers(0, 6, (2 * HEIGHT, WIDTH, 1), np.uint8).repeat(3, 2)
    for _ in range(FRAMES // _SCENE_FRAMES):
        scene, arm = _scene(rng, HEIGHT + 2 * _SWAY, WIDTH + 2 * _SWAY), _scene(rng, *_ARM)
        for angle in np.linspace(0, 2 * np.pi, _SCENE_FRAMES, endpoint=False):
            top, left = (round(_SWAY * (1 + wave(angle))) for wave in (np.sin, np.cos))
            picture = scene[top : top + HEIGHT, left : left + WIDTH].copy()
            top = round((HEIGHT - _ARM[0]) * (1 + np.sin(3 * angle)) / 2)
            left = round((WIDTH - _ARM[1]) * (1 + np.sin(2 * angle)) / 2)
            picture[top : top + _ARM[0], left : left + _ARM[1]] = arm
            yield picture + noise[rng.integers(HEIGHT) :][:HEIGHT]


def write_footage(path: Path) -> None:
    """On a thread of its own: under root, SVT-AV1 leaves its caller with real-time priority."""
    os.environ.setdefault("SVT_LOG", "1")
    with ThreadPoolExecutor(1) as thread:
        thread.submit(_encode, path).result()


def _encode(path: Path) -> None:
    import av

    with av.open(path, "w") as container:
        stream = container.add_stream("libsvtav1", FPS, options=LEROBOT_DEFAULTS)
        stream.height, stream.width, stream.pix_fmt = HEIGHT, WIDTH, "yuv420p"
        for picture in pictures():
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        container.mux(stream.encode())


def write_cuts(footage: Path, cuts: Iterable[range], path: Path) -> None:
    """Joins stretches that each start on a key frame, as LeRobot joins episodes into a file."""
    import av

    with av.open(footage) as source, av.open(path, "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0], opaque=True)
        packets = [(bytes(each), each.is_keyframe) for each in source.demux() if each.size]
        for time, number in enumerate(number for cut in cuts for number in cut):
            packet = av.Packet(packets[number][0])
            packet.stream, packet.is_keyframe = stream, packets[number][1]
            packet.time_base, packet.duration = Fraction(1, FPS), 1
            packet.pts = packet.dts = time
            target.mux(packet)


def decode_footage(footage: Path, numbers: range) -> list[np.ndarray]:
    """Whole RGB frames, as PyAV gives them with its defaults."""
    import av

    found = []
    with av.open(footage) as container:
        stream = container.streams.video[0]
        container.seek(int(Fraction(numbers.start, FPS) / stream.time_base), stream=stream)
        for frame in container.decode(stream):
            if round(frame.time * FPS) in numbers:
                found.append(frame.to_ndarray(format="rgb24"))
            if len(found) == len(numbers):
                break
    return found
