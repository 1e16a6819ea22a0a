"""`http`: many blocking calls in flight, with the results in order."""

import threading
from collections.abc import AsyncIterator, Callable, Iterable
from functools import partial
from http.client import HTTPConnection

from benchmarks.harness.checks import require_next
from benchmarks.harness.timing import steady_rate
from benchmarks.harness.workload import Target, Workload
from benchmarks.workloads.page_server import DELAY_SECONDS, HOST, PAGE_BYTES, page, serve_pages

Get = Callable[[int], bytes]
Fetcher = Callable[[Get], Iterable[bytes]]

IN_FLIGHT = 64
PAGES = range(10**7)

_thread = threading.local()


def get_page(port: int, number: int) -> bytes:
    """A blocking GET on this thread's kept-alive connection."""
    if not hasattr(_thread, "connection"):
        _thread.connection = HTTPConnection(HOST, port)
    _thread.connection.request("GET", f"/{number}")
    return _thread.connection.getresponse().read()


def headrace(get: Get) -> Iterable[bytes]:
    import headrace as hr

    return hr.source(PAGES).map(get, concurrency=IN_FLIGHT).prefetch()


def grain(get: Get) -> Iterable[bytes]:
    import grain

    options = grain.ReadOptions(num_threads=IN_FLIGHT, prefetch_buffer_size=2 * IN_FLIGHT)
    return grain.MapDataset.source(PAGES).map(get).to_iter_dataset(options)


def spdl(get: Get) -> Iterable[bytes]:
    from spdl.pipeline import AsyncQueue, PipelineBuilder

    # A plain iterable would cost a trip to a thread for each number.
    async def numbers() -> AsyncIterator[int]:
        for number in PAGES:
            yield number

    # The threads bound the calls in flight; more tasks than threads keep them all busy.
    tasks = 4 * IN_FLIGHT
    pipeline = (
        PipelineBuilder()
        .add_source(numbers())
        .pipe(get, concurrency=tasks, output_order="input")
        .add_sink(tasks)
        # Plain queues and no hooks switch off its statistics.
        .build(num_threads=IN_FLIGHT, queue_class=AsyncQueue, task_hook_factory=lambda _: [])
    )
    with pipeline.auto_stop():
        yield from pipeline


def measure(fetcher: Fetcher, port: int, seconds: float) -> float:
    pages = iter(fetcher(partial(get_page, port)))
    # Contenders differ by less than one wave of answers in a trial, so it counts whole waves.
    rate, waves = steady_rate(zip(*[pages] * IN_FLIGHT, strict=True), 4 * seconds)
    require_next(pages, page, start=waves * IN_FLIGHT, count=2 * IN_FLIGHT)
    return rate * IN_FLIGHT


HTTP: Workload[Fetcher] = Workload(
    name="http",
    summary=f"Blocking GETs of {PAGE_BYTES // 1024} KB from a loopback server that waits "
    f"{DELAY_SECONDS * 1000:g} ms, {IN_FLIGHT} in flight, in order.",
    unit="pages/s",
    prepare=serve_pages,
    contenders={"headrace": headrace, "grain": grain, "spdl": spdl},
    constants={"limit": IN_FLIGHT / DELAY_SECONDS},
    measure=measure,
    in_turns=False,
    targets=[
        Target("headrace", ("grain", "spdl"), charted="GET requests"),
        Target("headrace", ("limit",), must=0.95, aim=0.97),
    ],
)
