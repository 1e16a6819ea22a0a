"""`per_worker` and `Shared`."""

import asyncio
import os
import threading

import numpy as np
import pytest
from support import Log, load, run_script

import headrace as hr


def sessions(log):
    class Session:
        def __init__(self):
            self.name = os.urandom(8).hex()
            self.lock = threading.Lock()
            log.add(f"open {self.name}")

        def close(self):
            log.add(f"close {self.name}")

    return hr.per_worker(Session)


def test_per_worker_makes_one_object_a_worker_and_closes_it(executor, tmp_path):
    log = Log(tmp_path / "log")
    session = sessions(log)
    dataset = hr.range(200).map(lambda _: session().name, concurrency=8)
    with dataset.flat_map(lambda name: {name, session().name}).prefetch(**executor) as loader:
        names = {*loader, *loader}
        assert sorted(log.lines()) == sorted(f"open {name}" for name in names)
    assert len(names) <= max(1, executor["workers"])
    assert sorted(log.lines()[len(names) :]) == sorted(f"close {name}" for name in names)


def test_per_worker_in_a_plain_loop_ends_with_the_loop(tmp_path):
    log = Log(tmp_path / "log")
    session = sessions(log)
    nested = hr.range(3).map(lambda _: list(hr.range(2).map(lambda _: session().name)))
    [name] = {name for names in nested for name in names}
    assert log.lines() == [f"open {name}", f"close {name}"]


def test_an_async_object_is_closed_on_its_own_loop(executor, tmp_path):
    log = Log(tmp_path / "log")

    class Client:
        def __init__(self):
            self.loop = asyncio.get_running_loop()

        async def aclose(self):
            log.add(self.loop is asyncio.get_running_loop())

    client = hr.per_worker(Client)

    async def call(_):
        return client().loop is asyncio.get_running_loop()

    assert all(load(hr.range(20).map(call, concurrency=4), **executor))
    assert set(log.lines()) == {"True"}


def test_shared_reaches_running_workers(executor):
    weights = np.zeros(10)
    shared = hr.Shared(weights)
    with hr.range(4).map(lambda _: shared.get().sum()).prefetch(**executor) as loader:
        assert list(loader) == [0] * 4
        weights = np.ones(10**6)
        shared.set(weights)
        weights[:] = 5
        assert list(loader) == [10**6] * 4


def test_shared_is_never_seen_half_written():
    shared = hr.Shared(np.zeros(1))
    seen = hr.range(10**9).map(lambda _: (float((w := shared.get()).min()), float(w.max())))
    with seen.prefetch(64, workers=2) as loader:
        for step, (low, high) in zip(range(1, 600), loader, strict=False):
            assert low == high < step
            shared.set(np.full(step * 7919 % 200_000 + 1, step))


def test_shared_in_a_module_that_workers_import(tmp_path):
    (tmp_path / "curriculum.py").write_text(
        "import headrace as hr\nlevel, bonus = hr.Shared(1), hr.Shared(0)\n"
        "def task(_):\n    return level.get() + bonus.get()\n"
    )
    code = """
        import curriculum
        curriculum.bonus.set(10)
        with hr.range(2).map(curriculum.task).prefetch() as loader:
            print(list(loader))
            curriculum.level.set(5)
            print(list(loader))
    """
    assert run_script(tmp_path, code) == "[11, 11]\n[15, 15]\n"


def test_a_shared_value_must_be_picklable():
    shared = hr.Shared(threading.Lock())
    with pytest.raises(hr.PipelineError, match="Shared value cannot be pickled"):
        load(hr.range(1).map(lambda _: shared.get()))
