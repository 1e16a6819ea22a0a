"""`remote`: how many bytes a shuffled epoch fetches from a server, over the bytes of the data."""

import http.server
import os
import re
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from image_shards import write_shards
from robot_files import write_demo

from benchmarks.harness.checks import require
from benchmarks.harness.workload import Figures, Target, Workload
from benchmarks.workloads.robot_data import ACTION, EPISODES, IMAGE, IMAGE_SIZE, STATE, STEPS

SHARDS, SAMPLES = 8, 500
DELAY_SECONDS = 0.02
BUFFER = 1000


class Served(NamedTuple):
    url: str
    sizes: dict[str, int]
    """By folder."""


class _Handler(http.server.BaseHTTPRequestHandler):
    """Serves ranges of files, and at /sent the count of bytes so far."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Any

    def log_message(self, *_: object) -> None:
        pass

    def do_GET(self) -> None:
        path = self.server.folder / self.path.lstrip("/")
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if wanted and path.is_file():
            time.sleep(DELAY_SECONDS)
            start, size = int(wanted[1]), path.stat().st_size
            with path.open("rb") as file:
                body = os.pread(file.fileno(), int(wanted[2]) + 1 - start, start)
            self.server.sent.append(len(body))
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {start}-{start + len(body) - 1}/{size}")
            self.send_header("ETag", '"1"')
        else:
            body = b"%d" % sum(self.server.sent)
            self.send_response(200 if self.path == "/sent" else 404)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, folder: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = folder
        self.sent: list[int] = []


@contextmanager
def serve_data() -> Iterator[Served]:
    import headrace as hr

    with tempfile.TemporaryDirectory(prefix="headrace-remote-") as name:
        folder = Path(name)
        (folder / "tar").mkdir()
        pattern = write_shards(folder / "tar", shards=SHARDS, samples=SAMPLES, size=160)
        samples = hr.webdataset(folder / "tar" / pattern, decode=False)
        hr.write_tfrecord(samples, folder / "tfrecord" / "train", shards=SHARDS)
        robot = write_demo(folder, episodes=EPISODES, steps=STEPS, image_size=IMAGE_SIZE, shards=4)
        robot.rename(folder / "rlds")
        sizes = {part.name: _size_of(part) for part in folder.iterdir()}
        with _Server(folder) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            yield Served(f"http://127.0.0.1:{server.server_port}", sizes)
            server.shutdown()


def _size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


def tar(url: str) -> Any:
    import headrace as hr

    return hr.webdataset(f"{url}/tar/train-{{000..{SHARDS - 1:03}}}.tar")


def tfrecord(url: str) -> Any:
    import headrace as hr

    return hr.tfrecord(f"{url}/tfrecord/train-{{00000..{SHARDS - 1:05}}}-of-{SHARDS:05}")


def rlds(url: str) -> Any:
    import headrace as hr

    return hr.steps(hr.rlds(f"{url}/rlds"), {IMAGE: [-1, 0], STATE: [-1, 0], ACTION: range(16)})


def measure(source: Callable[[str], Any], served: Served, seconds: float) -> Figures:
    def fetched() -> float:
        with urllib.request.urlopen(f"{served.url}/sent") as reply:
            return int(reply.read()) / served.sizes[source.__name__]

    others, count = {}, SHARDS * SAMPLES
    with tempfile.TemporaryDirectory() as os.environ["HEADRACE_CACHE"]:
        if source is rlds:
            before = fetched()
            count = len(source(served.url))
            others["index"] = fetched() - before
        before = fetched()
        with source(served.url).shuffle(buffer=BUFFER).prefetch(workers=2) as loader:
            taken = sum(1 for _ in loader)
    require(taken == count, f"the epoch has {taken} of {count} elements")
    return Figures(fetched() - before, others)


REMOTE: Workload[Callable[[str], Any]] = Workload(
    name="remote",
    summary=f"One epoch through shuffle(buffer={BUFFER}) on two workers, from an HTTP server that "
    f"answers after {DELAY_SECONDS * 1000:.0f} ms: tar shards, TFRecord shards, and windows of "
    "steps of RLDS episodes. The last need an index, which is made once for each machine and is "
    "counted apart.",
    unit="bytes fetched for each byte of data",
    prepare=serve_data,
    contenders={source.__name__: source for source in (tar, tfrecord, rlds)},
    measure=measure,
    targets=[Target(name, must=1.2) for name in ("tar", "tfrecord", "rlds")],
    lower_is_better=True,
)
