"""A failure reaches the consumer at its place, as itself, or is retried or skipped on request."""

import asyncio
import concurrent.futures
import http.server
import itertools
import sys
import threading
import time
import traceback
import urllib.error
import urllib.request

import numpy as np
import pytest
from support import Log, full_text, load, until_error
from tfrecord_writer import write_tfrecord

import headrace as hr


class Refused(Exception):
    def __init__(self, code, *, reason):
        super().__init__(f"refused with {code}: {reason}")
        self.code = code


def refuse_seven(x):
    if np.any(x == 7):
        raise Refused(403, reason="seven")
    return x


def refusing():
    return (refuse_seven(i) for i in range(20))


SEVENTH_FAILS = {
    "map(refuse_seven)": lambda: hr.range(20).map(int).map(refuse_seven).map(int),
    "map(refuse_seven) batched": lambda: hr.range(20).map(refuse_seven, batched=True),
    "map(refuse_seven) concurrent": lambda: hr.range(20).map(refuse_seven, concurrency=4),
    "map(refuse_seven) of a stream": lambda: hr.generate(itertools.count).map(refuse_seven),
    "map(refuse_seven) batched up": lambda: (
        hr.range(20).map(refuse_seven).filter(np.isfinite).batch(1).unbatch()
    ),
    "map(refuse_seven) transformed": lambda: hr.range(20).map(refuse_seven).transform(iter),
    "filter(<lambda>)": lambda: hr.range(20).filter(lambda x: refuse_seven(x) + 1),
    "generate(refusing)": lambda: hr.generate(refusing).map(int, concurrency=2),
    "flat_map(<lambda>)": lambda: hr.range(3).flat_map(lambda _: refusing()),
    "interleave(<lambda>)": lambda: hr.range(2).interleave(
        lambda i: map(refuse_seven, range(i, 20, 2))
    ),
}


@pytest.mark.parametrize("case", SEVENTH_FAILS)
def test_an_exception_arrives_as_itself_at_its_place(case, executor):
    with SEVENTH_FAILS[case]().prefetch(**executor) as loader:
        elements = iter(loader)
        before, error = until_error(elements)
        assert before == list(range(7))
        assert (type(error), error.code, str(error)) == (Refused, 403, "refused with 403: seven")
        assert f"stage {case.split()[0]}" in full_text(error)
        assert "element 7 of epoch 0" in full_text(error)
        assert "element 7 of its source" in full_text(error) or case.startswith(("flat", "inter"))
        assert 'raise Refused(403, reason="seven")' in "".join(traceback.format_exception(error))
        assert until_error(elements) == ([], error)


class Formatted(ValueError):
    def __init__(self, name):
        super().__init__(f"no {name}")


class Missing(FileNotFoundError):
    def __init__(self, path):
        super().__init__(2, "missing", path)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Formatted("file"),
        lambda: Missing("a.txt"),
        lambda: KeyError("k"),
        lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        lambda: ExceptionGroup("two", [ValueError(1), TypeError(2)]),
        lambda: SystemExit(3),
    ],
)
def test_exceptions_keep_their_type_and_message(make):
    def fail(_):
        raise make()

    with pytest.raises(type(make())) as caught:
        load(hr.range(1).map(fail))
    assert (type(caught.value), str(caught.value)) == (type(make()), str(make()))


def test_stop_iteration_does_not_pass_for_the_end(executor):
    with pytest.raises(RuntimeError, match="StopIteration"):
        load(hr.range(3).map(lambda _: next(iter(()))), **executor)


def test_a_failed_hidden_pass_leaves_no_partial_cache(executor):
    cached = hr.range(20).map(refuse_seven).cache()
    with cached.prefetch(**executor) as loader:
        for _ in range(2):
            with pytest.raises(Refused):
                iter(loader)


def test_an_element_that_cannot_be_pickled():
    def locked(i):
        return {"value": threading.Lock() if i == 30 else i}

    for dataset in (
        hr.range(99).map(locked),
        hr.range(99).map(locked).skip_errors(5).batch(1).unbatch(),
    ):
        with dataset.prefetch() as loader:
            before, error = until_error(loader)
        assert before == [{"value": i} for i in range(30)]
        assert isinstance(error, hr.PipelineError)
        assert "map(locked)" in str(error)
    assert len(load(hr.range(99).map(locked), mode="thread")) == 99


def test_an_element_that_cannot_be_unpickled():
    class OneWay:
        def __reduce__(self):
            return int, ("not a number",)

    with pytest.raises(hr.PipelineError, match="could not be unpickled"):
        load(hr.range(2).map(lambda _: OneWay()))


def test_an_exception_that_cannot_be_pickled():
    def fail(i):
        if i == 2:
            raise KeyError("held", threading.Lock())
        return i

    with hr.range(5).map(fail).prefetch() as loader:
        before, error = until_error(loader)
    assert (before, type(error)) == ([0, 1], KeyError)
    assert error.args == ("held", None)
    assert "map(fail)" in full_text(error)
    assert load(hr.range(5).map(fail).skip_errors(1, KeyError)) == [0, 1, 3, 4]


def test_a_captured_object_that_cannot_be_pickled():
    lock = threading.Lock()

    def guarded(x):
        return lock and x

    with pytest.raises(hr.PipelineError, match=r"map\(guarded\).*per_worker"):
        load(hr.range(5).map(int).map(guarded).batch(2))


def test_functions_that_cannot_be_loaded_in_another_process():
    class Fragile:
        def __reduce__(self):
            return int, ("not a number",)

        def __call__(self, x):
            return x

    for dataset in (hr.range(5).map(Fragile()), hr.range(5).transform(Fragile())):
        with pytest.raises(ValueError, match="loaded the pipeline's functions"):
            load(dataset)


def test_three_corrupt_records_of_a_hundred(executor, tmp_path):
    path = tmp_path / "data.tfrecord"
    write_tfrecord(path, [b"%04d" % i for i in range(100)])
    data = bytearray(path.read_bytes())
    for offset in (20 * 10 + 13, 20 * 50 + 1, 20 * 99 + 18):
        data[offset] ^= 0x40
    path.write_bytes(data)
    with hr.tfrecord(path, raw=True).map(int).skip_errors(3).prefetch(**executor) as loader:
        assert list(loader) == [i for i in range(100) if i not in (10, 50, 99)]
        assert loader.stats().skipped == 3
    assert loader.stats().skipped == 3
    with pytest.raises(hr.DataError, match="limit of 2"):
        load(hr.tfrecord(path, raw=True).skip_errors(2), **executor)


def test_skip_errors_keeps_to_its_types_and_reports(caplog):
    with pytest.raises(Refused):
        list(hr.range(9).map(refuse_seven).skip_errors(5, (KeyError, OSError)))
    assert len(list(hr.range(9).map(refuse_seven).skip_errors(5))) == 8
    assert "Skipped 1 " in caplog.text
    with pytest.raises(Refused):  # the rest of the generator would be lost
        list(hr.generate(refusing).skip_errors(5))


def test_skips_inside_nested_datasets_are_counted(executor):
    dataset = hr.range(4).flat_map(lambda _: hr.range(9).map(refuse_seven).skip_errors(1))
    with dataset.prefetch(**executor) as loader:
        assert (len(list(loader)), loader.stats().skipped) == (32, 4)


@pytest.mark.parametrize(
    "stage",
    [
        lambda data: data.batch(5, drop_remainder=True),
        lambda data: data.window(5, drop_remainder=True),
        lambda data: data.window(1, shift=4),
        lambda data: data.window(2, shift=5, stride=3),
        lambda data: data.skip(8),
    ],
)
def test_a_stream_reports_a_failure_that_it_would_have_dropped(stage):
    with pytest.raises(Refused):
        list(stage(hr.generate(lambda: range(9)).map(refuse_seven)))


@pytest.fixture
def server():
    """Fails each path twice, and notes the times of the requests."""
    times = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            times.setdefault(self.path, []).append(time.monotonic())
            self.send_response(200 if len(times[self.path]) > 2 else 503)
            self.end_headers()
            self.wfile.write(self.path.encode())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}", times
        running.shutdown()


def get(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
        return reply.read()


async def get_async(url):
    return await asyncio.to_thread(get, url)


@pytest.mark.parametrize("fn", [get, get_async])
def test_retries_back_off_and_succeed(fn, server, executor):
    base, times = server
    urls = hr.source([f"{base}/{i}" for i in range(4)])
    assert load(urls.map(fn, concurrency=4, retries=2), **executor) == [b"/0", b"/1", b"/2", b"/3"]
    for first, second, third in times.values():
        assert second - first >= 0.05
        assert third - second >= 0.1
    with pytest.raises(urllib.error.HTTPError, match="Tried 2 times") as caught:
        load(hr.source([f"{base}/other"]).map(fn, retries=1), **executor)
    assert caught.value.code == 503


def test_an_async_call_can_time_out(executor):
    async def slow(x):
        await asyncio.sleep(1000 * (x == 2))
        return x

    dataset = hr.range(4).map(slow, concurrency=4, timeout=0.3)
    assert load(dataset.skip_errors(1, TimeoutError), **executor) == [0, 1, 3]


def test_results_before_a_cancelled_call_still_come(executor):
    async def call(x):
        if x == 3:
            raise asyncio.CancelledError
        await asyncio.sleep(0.05)
        return x

    dataset = hr.range(4).map(call, concurrency=4)
    with dataset.prefetch(**executor) as loader:
        elements = iter(loader)
        assert list(itertools.islice(elements, 3)) == [0, 1, 2]
        with pytest.raises(concurrent.futures.CancelledError):
            next(elements)
    assert load(dataset.skip_errors(1), **executor) == [0, 1, 2]


def test_results_before_a_call_that_exits_still_come():
    def call(x):
        time.sleep(0.05 * (x == 0))
        return sys.exit() if x == 3 else x

    elements = iter(hr.range(4).map(call, concurrency=4))
    assert list(itertools.islice(elements, 3)) == [0, 1, 2]
    with pytest.raises(SystemExit):
        next(elements)


@pytest.mark.parametrize("concurrency", [2, 7])
@pytest.mark.parametrize("is_async", [False, True])
def test_concurrency_is_the_calls_in_flight_over_all_workers(
    concurrency, is_async, executor, tmp_path
):
    log = Log(tmp_path / "log")

    def call(x):
        log.add(1)
        time.sleep(0.03)
        log.add(-1)
        return x

    async def call_async(x):
        log.add(1)
        await asyncio.sleep(0.03)
        log.add(-1)
        return x

    dataset = hr.range(12 * concurrency).map(
        call_async if is_async else call, concurrency=concurrency
    )
    assert load(dataset, **executor) == list(range(12 * concurrency))
    assert max(itertools.accumulate(map(int, log.lines()))) == concurrency
