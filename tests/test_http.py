"""Retries by a server's word, `retry_on`, `rate`, and the errors that `skip_errors` drops."""

import email.utils
import os
import signal
import socket
import threading
import time
import urllib.error
from typing import NamedTuple

import pytest
from http_calls import CLIENTS, serving, with_aiohttp, with_requests, with_urllib
from support import Log, full_text, load, wait_until

import headrace as hr
from headrace.graph.context import pacing


@pytest.fixture
def server():
    with serving() as running:
        yield running


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path / "log")


def times_in(log):
    return sorted(map(float, log.lines()))


class Busy(Exception):
    pass


@pytest.mark.parametrize("get", CLIENTS)
def test_each_clients_retry_after_is_kept_and_its_404_is_final(get, server):
    server.refusals += [(429, {"Retry-After": "0.3"}), (408, {})]
    assert list(hr.source([f"{server.url}/a"]).map(get, retries=2)) == [200]
    assert server.times[1] - server.times[0] >= 0.3
    with pytest.raises(Exception, match="404"):
        list(hr.source([f"{server.url}/404"]).map(get, retries=2))
    assert len(server.times) == 4


def test_a_retry_after_may_be_a_date_and_lie_behind_an_error_of_the_users(server):
    def get(url):
        try:
            return with_urllib(url) and time.time()
        except OSError as error:
            raise Busy from error

    date = int(time.time() + 1.4)
    server.refusals.append((503, {"Retry-After": email.utils.formatdate(date, usegmt=True)}))
    assert hr.source([f"{server.url}/a"]).map(get, retries=1)[0] >= date


def test_an_absurd_retry_after_fails_at_once_and_nonsense_is_ignored(server):
    server.refusals += [(429, {"Retry-After": "soon"}), (429, {"Retry-After": "86400"})]
    pages = hr.source([f"{server.url}/a"]).map(with_urllib, retries=5)
    with pytest.raises(urllib.error.HTTPError, match=r"pause of 86,400.0 s.*retry_on"):
        list(pages)
    assert (list(pages), len(server.times)) == ([200], 3)


def test_a_code_that_is_no_http_status_is_retried():
    failures = [Busy()]
    failures[0].code = 404

    def flaky(i):
        if failures:
            raise failures.pop()
        return i

    assert list(hr.range(1).map(flaky, retries=1)) == [0]


@pytest.mark.parametrize("concurrency", [1, 4])
def test_a_hold_stops_the_calls_of_all_workers(concurrency, mode, log, tmp_path):
    """Calls under way end only once their process has heard of the hold, so no race is left."""
    refused = tmp_path / "refused"

    def call(i):
        log.add(time.monotonic())
        if i == 0 and not refused.exists():
            refused.write_text(str(time.monotonic()))
            raise Busy
        wait_until(lambda: any(p.stage == "map(call)" for p in pacing.PACER.held_until))
        return i

    pacing.PACER.held_until = {}
    dataset = hr.range(12).map(call, concurrency=concurrency, retries=1, retry_on=lambda _: 0.4)
    assert load(dataset, mode=mode, workers=2) == list(range(12))
    over = float(refused.read_text()) + 0.4
    assert sum(at < over for at in times_in(log)) <= max(2, concurrency)


@pytest.mark.parametrize(("verdict", "tries"), [(False, 1), (None, 1), (True, 3), (0, 3)])
def test_retry_on_decides_in_place_of_the_status(verdict, tries, server):
    dataset = hr.source([f"{server.url}/404"])
    with pytest.raises(urllib.error.HTTPError):
        list(dataset.map(with_urllib, retries=2, retry_on=lambda _: verdict))
    assert len(server.times) == tries


@pytest.mark.parametrize(
    ("options", "kind", "says"),
    [
        ({"rate": 0}, ValueError, "positive number of calls"),
        ({"rate": float("nan")}, ValueError, "positive number of calls"),
        ({"rate": "5/s"}, TypeError, "but got str"),
        ({"retry_on": bool}, TypeError, "got a class"),
        ({"retry_on": lambda _: True}, ValueError, "no retries"),
        ({"retry_on": lambda _: "1", "retries": 1}, TypeError, "it returned str"),
        ({"retry_on": lambda _: float("inf"), "retries": 1}, TypeError, "it returned inf"),
        ({"retry_on": lambda e: e.status, "retries": 1}, AttributeError, "Raised by retry_on"),
    ],
)
def test_wrong_options_say_what_was_expected(options, kind, says):
    with pytest.raises(kind, match=says):
        list(hr.source(["x"]).map(int, **options))


def test_the_rate_holds_over_workers_retries_and_epochs_for_every_kind_of_map(executor, log):
    def plain(i):
        log.add(time.monotonic())
        if i == 3 and not failed.exists():
            failed.touch()
            raise Busy
        return i

    async def awaited(i):
        return plain(i)

    failed, numbers = log.path.with_name("failed"), hr.range(6)
    limits = {"rate": 60, "retries": 1, "retry_on": lambda _: 0}
    kinds = [
        numbers.map(plain, **limits),
        numbers.map(plain, concurrency=4, **limits),
        numbers.map(awaited, concurrency=4, **limits),
        numbers.flat_map(lambda i: hr.source([i]).map(plain, **limits)),
    ]
    if executor.get("mode") != "thread":
        kinds.append(numbers.map(plain, seed=0, **limits))
    for kind in kinds:
        failed.unlink(missing_ok=True)
        log.path.write_text("")
        with kind.prefetch(**executor) as loader:
            start = time.monotonic()
            assert list(loader) == list(loader) == list(range(6))
        times = times_in(log)
        assert len(times) == 13
        assert times[-1] - start >= 12 / 60


def test_no_second_has_more_than_the_rate_however_late_the_timer_rings():
    pacer, pace = pacing.Pacer(), pacing.Pace("", "map", 50)
    pacer._has_timer = True
    for _ in range(400):
        pacer.permit(pace)
    now, granted = time.monotonic(), []
    for late in [0.001, 0.019, 0.3, 0.002, 0.04] * 200:
        now += late
        granted += [now] * len(pacer._take_due(now)[0])
    assert len(granted) == 400
    assert min(b - a for a, b in zip(granted, granted[50:], strict=False)) >= 1 - 1e-6


def test_the_rate_holds_at_a_server(server):
    pages = hr.source([f"{server.url}/a"] * 8).map(with_urllib, concurrency=4, rate=10)
    with pages.prefetch(workers=2) as loader:
        start = time.monotonic()
        assert list(loader) == [200] * 8
    assert all(at - start >= i / 10 for i, at in enumerate(sorted(server.times)))


def test_stats_name_the_rate_or_the_server_and_blame_no_stage(executor):
    with hr.range(5).map(abs, rate=10, concurrency=2).prefetch(**executor) as loader:
        list(loader)
    stats = loader.stats()
    assert (stats.slow_side, stats.bottleneck, stats.advice) == ("producer", None, ())
    assert "rate that you chose: rate=10 in map(abs)" in stats.verdict


def test_stats_name_a_server_that_holds_the_calls():
    dataset = hr.source(["x", "1"]).map(int, retries=1, retry_on=lambda _: 0.2).skip_errors(1)
    with dataset.prefetch(workers=0) as loader:
        assert list(loader) == [1]
    assert "The server sets the pace: the calls of map(int)" in loader.stats().verdict


def test_a_wait_is_no_part_of_a_calls_timeout():
    async def quick(i):
        return i

    assert list(hr.range(3).map(quick, rate=20, timeout=0.001, concurrency=3)) == [0, 1, 2]


def test_a_killed_worker_holds_nothing(tmp_path):
    def call(i):
        if i == 3 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return i

    with pytest.warns(match="died|killed"):
        assert load(hr.range(12).map(call, rate=100, concurrency=4), workers=2) == list(range(12))


@pytest.mark.parametrize("concurrency", [1, 3])
def test_closing_ends_a_long_hold_and_makes_no_more_calls(concurrency, mode, log, caplog):
    class Session:
        def close(self):
            log.add("closed")

    def refused(_):
        session()
        log.add("called")
        raise Busy

    session, before = hr.per_worker(Session), set(threading.enumerate())
    dataset = hr.range(1).map(refused, concurrency=concurrency, retries=9, retry_on=lambda _: 9999)
    with dataset.prefetch(mode=mode, workers=1, timeout=0.1) as loader:
        elements = iter(loader)
        wait_until(log.lines)
        with pytest.raises(TimeoutError):
            next(elements)
    wait_until(lambda: set(threading.enumerate()) <= before and "closed" in log.lines())
    assert log.lines() == ["called", "closed"]
    if mode == "thread":
        assert "All calls of map(refused) wait for 9,999.0 s" in caplog.text


@pytest.mark.parametrize("concurrency", [1, 3])
def test_ctrl_c_ends_a_wait_and_leaves_no_call_in_line(concurrency):
    slow = hr.range(9).map(abs, rate=0.001, concurrency=concurrency)
    elements = iter(slow)
    next(elements)
    line = pacing.PACER._lines[slow._node.pace]

    def press():
        wait_until(lambda: line.waiting)
        time.sleep(0.05)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=press).start()
        next(elements)
    wait_until(lambda: all(future.done() for future, _ in list(line.waiting)))


@pytest.mark.parametrize("concurrency", [1, 3])
def test_a_new_epoch_calls_off_the_waits_of_the_last(concurrency, mode, log):
    def call(_):
        log.add("called")
        raise Busy

    def pause(_):
        return 0.2

    once = hr.range(1).map(call, concurrency=concurrency, retries=2, retry_on=pause)
    with once.skip_errors(1).prefetch(mode=mode, workers=1) as loader:
        iter(loader)
        wait_until(log.lines)
        loader.set_epoch(5)
        elements = iter(loader)
        loader.stats()  # Its answer comes after the old epoch has been given up.
        before = len(log.lines())
        assert list(elements) == []
    assert 4 <= len(log.lines()) <= before + 3


def test_a_rate_keeps_caches_and_states(tmp_path):
    found = []
    for options in [{}, {"rate": 900}, {"rate": 800}]:
        assert list(hr.range(3).map(abs, **options).cache(tmp_path)) == [0, 1, 2]
        found.append({path.name: path.stat().st_ino for path in tmp_path.iterdir()})
    assert found[0] == found[1] == found[2]
    with hr.range(3).map(abs).prefetch(workers=0) as loader:
        next(iter(loader))
        state = loader.state_dict()
    with hr.range(3).map(abs, rate=900, retries=1, retry_on=id).prefetch(workers=0) as loader:
        loader.load_state_dict(state)
        assert list(loader) == [1, 2]


@pytest.mark.parametrize("get", CLIENTS)
def test_each_clients_error_leaves_its_worker_as_it_was(get, server):
    dataset = hr.source([f"{server.url}/404"]).map(get)
    with pytest.raises(Exception, match="404") as here:
        list(dataset)
    with pytest.raises(here.type) as there:
        load(dataset, workers=1)
    reply = getattr(there.value, "response", there.value)
    assert (getattr(reply, "status_code", None) or reply.status) == 404
    assert reply.headers["x-reason"] == "none"
    assert str(there.value) == str(here.value)


def test_an_error_arrives_without_the_parts_that_cannot_be_pickled():
    class Peer(NamedTuple):
        host: str
        connection: object

    def fail(_):
        error = Busy("refused", threading.Lock())
        error.status, error.itself = 503, error
        error.details = {"peers": [Peer("a", threading.Lock())]}
        raise error

    with pytest.raises(Busy) as caught:
        load(hr.range(1).map(fail), workers=1)
    assert (caught.value.status, caught.value.args) == (503, ("refused", None))
    assert caught.value.details["peers"][0].host == "a"
    assert "_thread.lock" in full_text(caught.value)


def test_the_first_skipped_errors_of_each_type_are_logged_and_kept(executor, caplog):
    dataset = hr.source(["1", *"abcde", None]).map(int).skip_errors(9)
    with dataset.prefetch(**executor) as loader:
        assert list(loader) == [1]
    stats = loader.stats()
    kinds = [(error.type, error.stage, error.element) for error in stats.skipped_errors]
    assert kinds == [
        *(("ValueError", "map(int)", i) for i in (1, 2, 3)),
        ("TypeError", "map(int)", 6),
    ]
    assert (stats.skipped, len(caplog.records)) == (6, 4)
    for text in (caplog.text, str(stats), stats._repr_html_()):
        assert "element 6 of its source, which failed in map(int) with TypeError: int()" in text


@pytest.mark.parametrize("get", CLIENTS)
def test_a_skipped_error_shows_no_credentials(get, server, caplog):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        hosts = [server.url, f"http://127.0.0.1:{deaf.getsockname()[1]}"]
        if get in (with_requests, with_aiohttp):
            hosts.append(server.url.replace("//", "//ann:hunter2@"))
        urls = hr.source([f"{host}/404?token=hunter2" for host in hosts])
        with urls.map(get).skip_errors(3).prefetch(workers=0) as loader:
            assert list(loader) == []
    ours = "".join(each.getMessage() for each in caplog.records if each.name == "headrace")
    assert f"{server.url}/404" in ours
    assert "hunter2" not in ours + str(loader.stats())
