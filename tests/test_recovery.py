"""Workers that really die, and memory that really runs out."""

import ctypes
import itertools
import os
import random
import signal
import subprocess
import time

import numpy as np
import psutil
import pytest
from support import (
    assert_same,
    descendants,
    full_text,
    is_running,
    run_script,
    start_script,
    until_error,
    wait_until,
)

import headrace as hr

DEATHS = {
    "SIGKILL": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "SIGSEGV": lambda: ctypes.string_at(0),
    "SIGABRT": os.abort,
    "status 3": lambda: os._exit(3),
}

pytestmark = [pytest.mark.cold_start, pytest.mark.filterwarnings("ignore:.*started new workers")]


def dying(folder, at, how="SIGKILL", times=1):
    """A function that passes elements on, but kills its process the first `times` it meets one."""

    def crash(x):
        if np.ravel(x)[0] == at and len(list(folder.iterdir())) < times:
            (folder / str(os.getpid())).touch()
            DEATHS[how]()
        return x

    return crash


PLACES = {
    "an indexed map": lambda f: hr.range(900).shuffle().map(f).batch(8),
    "a map after a generator": lambda f: hr.generate(lambda: range(900)).map(f),
    "a filter before a window": lambda f: hr.range(900).filter(f).window(9, 2).shuffle(buffer=30),
    "a generator": lambda f: hr.generate(lambda: map(f, range(900))).map(str),
    "one of several generators": lambda f: (
        hr.range(3).interleave(lambda n: map(f, range(n, 900, 3))).batch(4)
    ),
    "a flat_map": lambda f: hr.range(90).flat_map(lambda n: map(f, range(10 * n, 10 * n + 10))),
    "a concurrent map": lambda f: hr.range(900).map(f, concurrency=8),
    "a serial stage": lambda f: hr.range(900).filter(bool).transform(lambda rows: map(f, rows)),
    "a cache's pass": lambda f: hr.range(900).map(f).filter(bool).cache(),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_death_leaves_the_output_as_it_was(place, tmp_path):
    dataset = PLACES[place](dying(tmp_path, 500))
    with dataset.prefetch(workers=2) as loader:
        with pytest.warns(RuntimeWarning, match="SIGKILL") as caught:
            assert_same(list(iter(loader)), list(iter(PLACES[place](lambda x: x))))
        assert len(caught) == 1
        assert len(loader.stats().worker_pids) == 2


@pytest.mark.parametrize("how", DEATHS)
def test_an_element_that_kills_every_worker_is_named(how, tmp_path, capfd):
    dataset = hr.range(10**6).map(int).map(dying(tmp_path, 54_321, how, 99)).map(str)
    with dataset.prefetch(workers=2) as loader:
        elements = iter(loader)
        before, error = until_error(elements)
        assert before == list(map(str, range(54_321)))
        assert isinstance(error, hr.WorkerDied)
        assert all(part in str(error) for part in (how, "map(crash)", "element 54321"))
        assert until_error(elements) == ([], error)
        assert loader.state_dict()["taken"] == 54_321


def test_a_generator_that_always_dies_gives_all_that_came_before(tmp_path):
    crash = dying(tmp_path, 500, times=99)
    with hr.generate(lambda: map(crash, range(900))).prefetch() as loader:
        before, error = until_error(loader)
    assert before == list(range(500))
    assert "stage generate(<lambda>), after 500 of its elements" in full_text(error)


def test_a_serial_stage_that_always_dies_is_an_error():
    dataset = hr.range(9).transform(lambda rows: os._exit(3))
    with dataset.prefetch() as loader, pytest.raises(hr.WorkerDied, match="status 3"):
        list(loader)


def test_a_generator_that_gives_other_data_is_not_replayed_in_silence(tmp_path):
    crash = dying(tmp_path, 50)

    def live():
        for i in range(99):
            time.sleep(0.002)
            yield crash(i), random.SystemRandom().random()

    for dataset in (hr.generate(live), hr.range(1).flat_map(lambda _: live()).skip_errors(9)):
        for mark in tmp_path.iterdir():
            mark.unlink()
        with dataset.prefetch() as loader:
            before, error = until_error(loader)
        assert [i for i, _ in before] == list(range(len(before)))
        assert isinstance(error, hr.WorkerDied)
        assert all(part in str(error) for part in ("SIGKILL", "the same elements", "state_dict"))


@pytest.mark.parametrize("ordered", [True, False])
def test_kills_in_the_midst_of_large_batches_leave_nothing_behind(ordered):
    rng, me = random.Random(0), psutil.Process()
    dataset = hr.range(240).map(lambda i: np.full(500_000, i, np.uint8)).batch(8)
    kept, counts = [], []
    with dataset.prefetch(4, workers=2, ordered=ordered) as loader:
        for step, batch in enumerate(loader):
            kept.append(batch)
            if step % 6 == 1:
                counts.append((me.num_fds(), len(descendants())))
                time.sleep(rng.random() * 0.004)
                rng.choice(descendants()).kill()
    kept.sort(key=lambda batch: 0 if ordered else batch[0, 0])
    assert_same(kept, list(dataset))
    assert len({fds for fds, _ in counts}) == 1
    assert not descendants()


def test_the_buffer_fills_and_the_next_epoch_runs_after_an_idle_worker_died():
    with hr.range(500).shuffle().prefetch(100, workers=2) as loader:
        for epoch in range(2):
            if epoch == 0:
                loader.fill()
            pid = loader.stats().worker_pids[0]
            os.kill(pid, signal.SIGKILL)
            wait_until(lambda pid=pid: pid not in loader.stats().worker_pids)
            with pytest.warns(RuntimeWarning, match=f"Worker {pid}.*idle"):
                loader.fill()
            assert loader.stats().buffered_elements == 100
            assert list(loader) == list(hr.range(500).shuffle().epoch(epoch))


def test_new_workers_get_the_functions_as_they_were_at_the_start(tmp_path):
    settings = {"scale": 1}
    dataset = hr.range(50).map(dying(tmp_path, 40)).map(lambda i: i * settings["scale"])
    with dataset.prefetch(2) as loader:
        elements = iter(loader)
        settings["scale"] = 0
        assert list(elements) == list(range(50))


WITHOUT_MEMFD = """
from headrace.support import _native
vars(os).pop("memfd_create", None)
del _native.memfd_create
"""


def test_the_portable_path_leaves_no_file_and_no_process(tmp_path):
    code = """
import json, pathlib, psutil, warnings
warnings.simplefilter("ignore", RuntimeWarning)
scale = hr.Shared(2)
table = hr.arrays(np.arange(10**6).reshape(100, -1)).map(lambda row: row + 1).cache()
data = table.shuffle().map(lambda row: row * scale.get()).batch(10)
loader = data.prefetch(2, workers=2)
batches = iter(loader)
got = [next(batches)]
os.kill(loader.stats().worker_pids[0], signal.SIGKILL)
got += batches
assert all(np.array_equal(a, b) for a, b in zip(got, data, strict=True))
maps = pathlib.Path("/proc/self/maps").read_text()
assert "memfd" not in maps and os.environ["TMPDIR"] in maps
print(*[child.pid for child in psutil.Process().children(True)])
os.kill(os.getpid(), signal.SIGKILL)
"""
    (folder := tmp_path / "temporary").mkdir()
    environment = {**os.environ, "TMPDIR": str(folder)}
    with start_script(tmp_path, WITHOUT_MEMFD + code, env=environment) as trainer:
        out, err = trainer.communicate(timeout=60)
    assert (err, len(out.split())) == ("", 4)
    wait_until(lambda: not any(is_running(int(pid)) for pid in out.split()))
    assert not list(folder.iterdir())


def test_running_out_of_shared_memory_is_an_error_and_no_bus_error(tmp_path):
    (folder := tmp_path / "small").mkdir()
    mount = f'mount -t tmpfs -o size=24m tmpfs {folder} && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("mounting a small file system is not permitted here")
    code = """
data = hr.range(200).map(lambda i: np.full(10**6, i, np.uint8))
assert sum(int(x[-1]) for x in data.prefetch(memory="8MB", workers=2)) == 19_900
kept = []
try:
    kept.extend(data.prefetch(memory="8MB", workers=2))
except hr.PipelineError as error:
    print(error)
assert 5 < len(kept) < 26, len(kept)
assert all((x == i).all() for i, x in enumerate(kept))
"""
    environment = {**os.environ, "TMPDIR": str(folder)}
    out = run_script(tmp_path, WITHOUT_MEMFD + code, *prefix, env=environment)
    assert all(part in out for part in ("shared memory", "memory=", "TMPDIR"))


@pytest.mark.parametrize(
    "lack",
    [
        "del os.fork",
        "sys.executable = ''",
        "sys.executable = '/nowhere/python'",
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))",
    ],
)
def test_where_processes_cannot_run_the_error_names_threads(lack, tmp_path):
    code = f"""
        {lack}
        try:
            list(hr.range(3).prefetch())
        except hr.PipelineError as error:
            print(error, list(hr.range(3).prefetch(mode="thread")))
    """
    assert run_script(tmp_path, code).endswith('Use prefetch(mode="thread"). [0, 1, 2]\n')


ALWAYS_DYING = {
    "interleave(<lambda>)": (
        lambda f: hr.range(2).interleave(lambda _: map(f, range(99))),
        [i // 2 for i in range(74)],
    ),
    "batch(crash)": (
        lambda f: hr.range(900).filter(bool).batch(1, collate=f).map(sum),
        list(range(1, 37)),
    ),
    "transform(<lambda>)": (
        lambda f: hr.range(900).map(int).transform(lambda rows: map(f, rows)),
        list(range(37)),
    ),
}


@pytest.mark.parametrize("stage", ALWAYS_DYING)
def test_deaths_side_by_side_and_in_serial_stages_are_bounded(stage, tmp_path):
    build, expected = ALWAYS_DYING[stage]
    with build(dying(tmp_path, 37, times=99)).prefetch(workers=2) as loader:
        before, error = until_error(loader)
    assert before == expected[: len(before)]
    assert len(before) > len(expected) // 2
    assert isinstance(error, hr.WorkerDied)
    assert stage in str(error)
    assert len(list(tmp_path.iterdir())) < 25


def test_workers_that_hold_the_gil_end_after_their_launcher_is_killed(tmp_path):
    def stuck(i):
        if i:
            (tmp_path / "stuck").touch()
            sum(itertools.count())

    with hr.range(2).map(stuck).prefetch(workers=2) as loader:
        next(iter(loader))
        wait_until((tmp_path / "stuck").exists)
        launcher = psutil.Process(loader.stats().worker_pids[0]).parent()
        others = descendants(launcher.pid)
        launcher.kill()
    wait_until(lambda: not any(map(is_running, others)))
