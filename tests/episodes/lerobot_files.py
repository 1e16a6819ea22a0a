"""Writes small LeRobot datasets and videos, whose every value tells which step it is."""

import io
import json
import os
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

os.environ.setdefault("SVT_LOG", "1")

FPS = 10
HEIGHT, WIDTH = 64, 96
CAMERA, PICTURE = "observation.images.top", "observation.images.wrist"
TASKS = ["pick", "place ☕"]
H264 = "libx264", {"x264-params": "keyint=12:bframes=3:b-adapt=0:scenecut=0"}


def frame(number):
    """Eight stripes that spell `number` in binary, which lossy coding keeps, over moving noise."""
    noise = np.random.default_rng(0).integers(0, 40, (HEIGHT, WIDTH, 3), np.uint8)
    stripes = np.repeat([(number >> bit & 1) * 200 for bit in range(8)], WIDTH // 8)
    return np.roll(noise, number, 1) + stripes[None, :, None].astype(np.uint8)


def number_in(image):
    stripes = np.asarray(image).reshape(HEIGHT, 8, -1).mean(axis=(0, 2))
    return sum(int(stripe > 120) << bit for bit, stripe in enumerate(stripes))


def write_video(*arguments, **options):
    """On a thread of its own: under root, SVT-AV1 leaves its caller with real-time priority."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(_encode, *arguments, **options).result()


def _encode(path, numbers, codec=H264, *, fps=FPS, first_pts=0, muxing=None):
    if codec[0] not in av.codecs_available:
        pytest.skip(f"this PyAV cannot encode with {codec[0]}")
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", container_options=muxing) as container:
        stream = container.add_stream(codec[0], Fraction(fps), options=codec[1])
        encoder = stream.codec_context
        encoder.height, encoder.width, encoder.pix_fmt = HEIGHT, WIDTH, "yuv420p"
        encoder.thread_count = 1
        for pts, number in enumerate(numbers, first_pts):
            picture = av.VideoFrame.from_ndarray(frame(number), "rgb24")
            picture.pts = pts
            container.mux(stream.encode(picture))
        container.mux(stream.encode())


def write_depth(path, planes, pixel_format):
    """Lossless, with each of `planes` as a frame's first."""
    with av.open(str(path), "w") as container:
        options = {"x265-params": "lossless=1:log-level=none:pools=none"}
        stream = container.add_stream("libx265", FPS, options=options)
        stream.height, stream.width, stream.pix_fmt = HEIGHT, WIDTH, pixel_format
        for codes in planes:
            picture = av.VideoFrame(WIDTH, HEIGHT, pixel_format)
            for plane in picture.planes:
                rows = np.zeros((plane.height, plane.line_size // 2), np.uint16)
                rows[:, : plane.width] = codes[: plane.height, : plane.width]
                plane.update(rows)
            container.mux(stream.encode(picture))
        container.mux(stream.encode())


def decoded_in_order(path):
    with av.open(str(path)) as container:
        return np.stack([each.to_ndarray(format="rgb24") for each in container.decode(video=0)])


def png(pixels):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "PNG", compress_level=1)
    return stream.getvalue()


def state(indices):
    return (np.asarray(indices)[:, None] + [0, 0.25, 0.5]).astype(np.float32)


def _table(number, first, length):
    steps, indices = np.arange(length), np.arange(first, first + length)
    pictures = [{"bytes": png(frame(index)[:8]), "path": "x.png"} for index in indices]
    return pa.table(
        {
            "observation.state": pa.array(state(indices).tolist(), pa.list_(pa.float32(), 3)),
            "action": pa.array((-state(indices)[:, :2]).tolist(), pa.list_(pa.float32())),
            PICTURE: pa.array(pictures, pa.struct({"bytes": pa.binary(), "path": pa.string()})),
            "next.done": steps == length - 1,
            "timestamp": (steps / FPS).astype(np.float32),
            "frame_index": steps,
            "episode_index": np.full(length, number),
            "index": indices,
            "task_index": steps % 2,
        }
    )


def _info(version, count):
    features = {
        "observation.state": ("float32", [3]),
        "action": ("float32", [2]),
        CAMERA: ("video", [HEIGHT, WIDTH, 3]),
        PICTURE: ("image", [8, WIDTH, 3]),
        "next.done": ("bool", [1]),
        "timestamp": ("float32", [1]),
    } | dict.fromkeys(["frame_index", "episode_index", "index", "task_index"], ("int64", [1]))
    if version == "v3.0":
        data = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
        video = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
    else:
        data = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
        video = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    return {
        "codebase_version": version,
        "robot_type": "made up",
        "fps": FPS,
        "total_episodes": count,
        "chunks_size": 3,
        "data_path": data,
        "video_path": video,
        "features": {k: {"dtype": d, "shape": s, "names": None} for k, (d, s) in features.items()},
    }


def write_table(path, table, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, **options)


def write_dataset(root, version, lengths):
    (root / "meta").mkdir(parents=True)
    info = _info(version, len(lengths))
    (root / "meta/info.json").write_text(json.dumps(info, indent=1))
    firsts = np.cumsum([0, *lengths]).tolist()
    tables = [_table(n, firsts[n], length) for n, length in enumerate(lengths)]
    records = [
        {"episode_index": n, "tasks": TASKS[:length], "length": length}
        for n, length in enumerate(lengths)
    ]
    (_write_v3 if version == "v3.0" else _write_v2)(root, info, firsts, tables, records)
    return root


def _write_v2(root, info, firsts, tables, records):
    for n, table in enumerate(tables):
        names = {"episode_chunk": n // 3, "episode_index": n, "video_key": CAMERA}
        write_table(root / info["data_path"].format(**names), table)
        if len(table):
            write_video(root / info["video_path"].format(**names), range(*firsts[n : n + 2]))
    tasks = [{"task_index": n, "task": task} for n, task in enumerate(TASKS)]
    for name, lines in ("episodes", records), ("tasks", tasks):
        text = "".join(json.dumps(line) + "\n" for line in reversed(lines))
        (root / f"meta/{name}.jsonl").write_text(text)


def _write_v3(root, info, firsts, tables, records):
    """Three episodes to a data file, whose row groups cut across them, and four to a video."""
    for n, record in enumerate(records):
        video, origin = f"videos/{CAMERA}", firsts[n - n % 4]
        record |= {
            "data/chunk_index": 0,
            "data/file_index": n // 3,
            "dataset_from_index": firsts[n],
            "dataset_to_index": firsts[n + 1],
            f"{video}/chunk_index": 0,
            f"{video}/file_index": n // 4,
            f"{video}/from_timestamp": (firsts[n] - origin) / FPS,
            f"{video}/to_timestamp": (firsts[n + 1] - origin) / FPS,
            "stats/action/min": [0.0, 0.0],
        }
        if n % 3 == 0:
            path = root / info["data_path"].format(chunk_index=0, file_index=n // 3)
            write_table(path, pa.concat_tables(tables[n : n + 3]), row_group_size=7)
        if n % 4 == 0:
            path = info["video_path"].format(video_key=CAMERA, chunk_index=0, file_index=n // 4)
            write_video(root / path, range(origin, firsts[min(n + 4, len(records))]))
    for n in range(0, len(records), 4):
        path = root / f"meta/episodes/chunk-000/file-{n // 4:03d}.parquet"
        write_table(path, pa.Table.from_pylist(records[n : n + 4]))
    tasks = pa.table({"task_index": [0, 1], "__index_level_0__": TASKS})
    write_table(root / "meta/tasks.parquet", tasks)


def edit_info(root, *, features=(), **changes):
    """None removes a feature."""
    path = root / "meta/info.json"
    info = json.loads(path.read_text()) | changes
    merged = info["features"] | dict(features)
    info["features"] = {name: each for name, each in merged.items() if each is not None}
    path.write_text(json.dumps(info))


def edit_table(path, columns):
    """None removes a column."""
    table = pq.read_table(path)
    merged = dict(zip(table.column_names, table.columns, strict=True)) | columns
    pq.write_table(pa.table({k: v for k, v in merged.items() if v is not None}), path)
