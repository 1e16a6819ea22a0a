"""Real worker processes: how they start, fail and end."""

import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
from support import (
    MB,
    Log,
    descendants,
    is_running,
    load,
    run_script,
    start_script,
    wait_until,
)

import headrace as hr

pytestmark = pytest.mark.cold_start

LOCAL_CLASSES = """
import collections, dataclasses, enum, os
import headrace as hr
print("top level")
Pair = collections.namedtuple("Pair", "a b")
class Colour(enum.Enum):
    RED = 1
calls = []
@dataclasses.dataclass
class Point:
    x: int
    def note(self):
        calls.append(self.x)
class Box:
    def __init__(self, value):
        self.value = value
method = Point.note
def make(i):
    return Pair(Point(i), [Box(os.getpid()), Colour.RED])
pairs = list(hr.range(4).map(lambda i: make(i)).filter(bool).shuffle(buffer=1).prefetch(workers=2))
assert [(type(p), p.a, type(p.b[0])) for p in pairs] == [(Pair, Point(i), Box) for i in range(4)]
assert pairs[0].b[0].value != os.getpid() and pairs[0].b[1] is Colour.RED
pairs[3].a.note()
assert Point.note is method and calls == [3]
"""


def test_lambdas_and_local_classes_in_an_unguarded_script(tmp_path):
    assert run_script(tmp_path, LOCAL_CLASSES) == "top level\n"


@pytest.mark.parametrize("how", ["-c", "stdin"])
def test_lambdas_and_local_classes_without_a_script(how):
    arguments = ["-c", LOCAL_CLASSES] if how == "-c" else ["-"]
    done = subprocess.run(
        [sys.executable, *arguments], input=LOCAL_CLASSES, capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == ("top level\n", "")


SPAWNED_RANK = """
import dataclasses, multiprocessing
@dataclasses.dataclass
class Point:
    x: int
class Policy:
    def act(self, x):
        return 10 * x
policy = hr.Shared(None)
def make(i):
    open("calls", "a").close()
    return Point(i)
def act(point):
    return Point(policy.get().act(point.x))
def rank():
    with hr.range(3).map(make).cache("cache").map(act).prefetch(workers=2) as loader:
        policy.set(Policy())
        assert list(loader) == [Point(0), Point(10), Point(20)]
        policy.set(Policy())
        assert list(loader) == [Point(0), Point(10), Point(20)]
if __name__ == "__main__":
    for _ in range(2):
        process = multiprocessing.get_context(METHOD).Process(target=rank, daemon=True)
        process.start()
        process.join()
        print(process.exitcode, os.path.exists("calls") and not os.remove("calls"))
    rank()
    print(os.path.exists("calls"))
"""


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_scripts_functions_and_classes_in_a_spawned_rank(method, tmp_path):
    """The cache that the first rank fills serves the second, and the script itself."""
    printed = run_script(tmp_path, SPAWNED_RANK.replace("METHOD", repr(method)))
    assert printed == "0 True\n0 False\nFalse\n"


def by_path(name):
    return f"""
spec = importlib.util.spec_from_file_location({name!r}, "lib/mine/recipe.py")
recipe = sys.modules[{name!r}] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(recipe)"""


WAYS_TO_LOAD = {
    "by path": by_path("elsewhere"),
    "by path, with a namesake": by_path("recipe"),
    "by path, with a namesake in a package": by_path("package.recipe"),
    "by path, in a made-up package": "sys.modules['a'] = type(sys)('a')" + by_path("a.b.recipe"),
    "entry gone": "sys.path.insert(0, 'lib'); from mine import recipe; del sys.path[0]",
    "entry relative": "sys.path.insert(0, 'lib/mine'); import recipe; os.chdir('package')",
}


@pytest.mark.parametrize("way", WAYS_TO_LOAD)
def test_workers_import_the_file_that_the_trainer_has(way, tmp_path):
    (tmp_path / "lib/mine").mkdir(parents=True)
    (tmp_path / "package").mkdir()
    recipe = "import threading\nunpicklable = threading.Lock()\ndef scaled(x): return 2 * x"
    (tmp_path / "lib/mine/recipe.py").write_text(recipe)
    for namesake in ("recipe.py", "package/recipe.py", "package/__init__.py"):
        (tmp_path / namesake).write_text("def scaled(x): return -1")
    code = f"""import importlib.util
{WAYS_TO_LOAD[way]}
print(list(hr.range(3).map(lambda x: recipe.scaled(x)).map(recipe.scaled).prefetch()))"""
    assert run_script(tmp_path, code) == "[0, 4, 8]\n"


def test_a_class_that_comes_back_through_shared_stays_the_trainers(tmp_path):
    code = """
        scale = 1
        class Policy:
            updates = 0
            def act(self):
                return scale
        policy = hr.Shared(Policy())
        def echo(_):
            policy.set(policy.get())
            return policy.get()
        with hr.range(2).map(echo).prefetch(workers=1) as loader:
            loader.fill()
            Policy.updates = 7
            returned = [*loader, policy.get()]
        scale = 3
        print([(type(each) is Policy, each.updates, each.act()) for each in returned])
    """
    assert run_script(tmp_path, code) == f"{[(True, 7, 3)] * 3}\n"


@pytest.mark.framework
def test_lambdas_and_local_classes_in_a_notebook():
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel()
    try:
        asynchronous = "async def f(x): return x\nassert list(hr.range(2).map(f)) == [0, 1]"
        for cell in (LOCAL_CLASSES, LOCAL_CLASSES, asynchronous):
            reply = client.execute_interactive(cell, timeout=60, output_hook=id)["content"]
            assert reply["status"] == "ok", reply
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_no_stage_runs_in_the_trainer():
    def here(pids):
        return [*pids, os.getpid()]

    dataset = (
        hr.generate(lambda: ([os.getpid()] for _ in range(8)))
        .map(here)
        .transform(lambda rows: map(here, rows))
        .cache()
        .flat_map(lambda pids: [here(pids)])
        .batch(2, collate=lambda rows: here(rows[0]))
    )
    batches = load(dataset)
    assert [len(pids) for pids in batches] == [5] * 4
    assert all(os.getpid() not in pids for pids in batches)


@pytest.mark.long
def test_keeping_50_000_batches_with_few_descriptors(tmp_path):
    code = """
        import psutil, resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        me = psutil.Process()
        data = hr.range(50_000).map(lambda i: (np.full(8200, i, np.int32), np.full(3, i))).batch(1)
        before = len(me.memory_maps(grouped=False))
        with data.prefetch(workers=2, memory="50MB") as loader:
            kept = list(loader)
            assert me.num_fds() < 16 and all(p.num_fds() < 24 for p in me.children(True))
            assert len(me.memory_maps(grouped=False)) - before < 200
        assert all(a[0, 0] == a[0, -1] == b[0, 0] == i for i, (a, b) in enumerate(kept))
        print(len(kept))
    """
    assert run_script(tmp_path, code) == "50000\n"


def test_batches_larger_than_dev_shm(tmp_path):
    small_shm = 'mount -t tmpfs -o size=16m tmpfs /dev/shm && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", small_shm, "sh"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("mounting a small /dev/shm is not permitted here")
    code = """
        assert os.statvfs("/dev/shm").f_blocks * os.statvfs("/dev/shm").f_bsize == 16 << 20
        data = hr.range(40).map(lambda i: np.full(10_000_000, i, np.uint8)).batch(10)
        print([(b.nbytes, int(b[-1, -1])) for b in data.prefetch(2)])
    """
    assert run_script(tmp_path, code, *prefix) == f"{[(100 * MB, i) for i in (9, 19, 29, 39)]}\n"


@pytest.mark.framework
def test_starting_beside_a_held_lock_jax_and_openmp(tmp_path):
    (tmp_path / "guarded.py").write_text(
        "import threading\nlock = threading.Lock()\ndef double(x):\n"
        "    with lock:\n        return 2 * x\n"
    )
    code = """
        import threading, guarded, jax, torch
        jax.numpy.ones((64, 64)).sum().block_until_ready()
        torch.set_num_threads(2)
        torch.ones(512, 512) @ torch.ones(512, 512)
        threading.Thread(target=guarded.lock.acquire).start()
        while not guarded.lock.locked():
            time.sleep(0.01)
        print(list(hr.range(3).map(guarded.double).prefetch(workers=2)))
    """
    environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
    assert run_script(tmp_path, code, env=environment) == "[0, 2, 4]\n"


STUCK = {
    "sleeping": "time.sleep(1000)",
    "looping": "[0 for _ in itertools.count() if False]",
    "holding the GIL": "ctypes.PyDLL(None).sleep(1000)",
    "computing in C": "sum(itertools.count())",
}


def stuck_pipeline(stuck):
    return f"""
        import ctypes, itertools, psutil
        def work(i):
            if i:
                open("stuck", "w").close()
                {STUCK[stuck]}
            return i
        data = hr.range(3).map(work)
        def wait_until_stuck():
            while not os.path.exists("stuck"):
                time.sleep(0.01)
    """


@pytest.mark.parametrize("stuck", STUCK)
def test_break_ends_the_workers_quietly(stuck, tmp_path):
    code = """
        for x in data.prefetch(workers=2):
            wait_until_stuck()
            break
        print(psutil.Process().children(True))
    """
    assert run_script(tmp_path, stuck_pipeline(stuck) + code) == "[]\n"


@pytest.mark.parametrize("ending", ["del loader", "pass", "raise SystemExit(0)"])
def test_dropping_a_loader_or_exiting_is_quiet(mode, ending, tmp_path):
    code = f"""
        loader = data.batch(1).filter(len).batch(1).prefetch(mode={mode!r})
        print(next(iter(loader)))
        wait_until_stuck()
        {ending}
    """
    assert run_script(tmp_path, stuck_pipeline("sleeping") + code) == "[[0]]\n"


@pytest.mark.parametrize("stuck", ["sleeping", "computing in C"])
def test_killing_the_trainer_ends_everything(stuck, tmp_path):
    code = """
        loader = data.prefetch(workers=4)
        next(iter(loader))
        wait_until_stuck()
        if (child := os.fork()) == 0:
            time.sleep(1000)
        print(child)
        time.sleep(1000)
    """
    with start_script(tmp_path, stuck_pipeline(stuck) + code) as trainer:
        forked = int(trainer.stdout.readline())
        others = [process for process in descendants(trainer.pid) if process.pid != forked]
        trainer.kill()
        try:
            assert len(others) == 6
            wait_until(lambda: not any(map(is_running, others)))
        finally:
            os.kill(forked, signal.SIGKILL)


def test_a_loader_that_is_dropped_before_its_workers_are_up():
    iter(hr.range(9).prefetch())
    assert not descendants()


def test_ctrl_c_gives_one_traceback(tmp_path):
    code = """
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        for x in data.prefetch(workers=2):
            wait_until_stuck()
            print("waiting")
    """
    with start_script(tmp_path, stuck_pipeline("sleeping") + code) as trainer:
        trainer.stdout.readline()
        others = descendants(trainer.pid)
        os.killpg(trainer.pid, signal.SIGINT)
        _, err = trainer.communicate(timeout=30)
    assert err.count("Traceback") == 1
    assert err.endswith("KeyboardInterrupt\n")
    assert not any(map(is_running, others))


def test_workers_leave_signals_to_the_trainer():
    with hr.range(100).map(str).prefetch(2, workers=2) as loader:
        elements = iter(loader)
        first = next(elements)
        for process in descendants():
            process.send_signal(signal.SIGTERM)
            process.send_signal(signal.SIGINT)
        assert [first, *elements] == list(map(str, range(100)))


def test_filter_then_batch_on_ten_workers():
    dataset = hr.range(5000).filter(lambda x: x % 7 < 3).batch(32, drop_remainder=True)
    assert np.array_equal(load(dataset, workers=10), load(dataset, workers=0))


@pytest.mark.parametrize("holder", ["arrays", "closure", "cache", "memmap"])
def test_workers_share_one_copy_of_a_large_array(holder, tmp_path):
    code = f"""
        import psutil
        def pss():
            me = psutil.Process()
            return sum(p.memory_full_info().pss for p in [me, *me.children(True)])
        array = np.ones((200, 1_000_000), np.uint8)
        np.save("array.npy", array)
        data = {{
            "arrays": lambda: hr.arrays(array),
            "closure": lambda: hr.range(200).map(lambda i: array[i]),
            "cache": lambda: hr.range(200).map(lambda i: np.ones(10**6, np.uint8)).cache(),
            "memmap": lambda: hr.arrays(np.load("array.npy", mmap_mode="r")),
        }}[{holder!r}]()
        before = pss()
        with data.shuffle().repeat(8).map(np.max).prefetch(workers=4, memory="10MB") as loader:
            assert sum(map(int, loader)) == 1600
            print((pss() - before) / array.nbytes)
    """
    # The six processes themselves come to a third of the array.
    assert 0.9 < float(run_script(tmp_path, code)) < 1.7


def test_workers_import_side_by_side_and_once(tmp_path):
    # Each worker's import ends only when all three have begun it.
    (tmp_path / "slow.py").write_text(
        "import os, time\nopen(f'import-{os.getpid()}', 'x').close()\n"
        "count = lambda: sum(name.startswith('import-') for name in os.listdir())\n"
        "while 1 < count() < 4:\n    time.sleep(0.01)\ndef work(x):\n    return x\n"
    )
    code = """
        import slow
        with hr.range(50).map(slow.work).filter(bool).batch(7).prefetch(workers=3) as loader:
            pids = [(list(loader), loader.stats().worker_pids)[1] for epoch in range(3)]
        print(len(set(pids)), len(pids[0]), slow.count())
    """
    assert run_script(tmp_path, code) == "1 3 4\n"


def test_workers_get_one_blas_thread_and_no_gpu(monkeypatch):
    def look(_):
        import threadpoolctl

        counts = {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
        return counts, os.environ["CUDA_VISIBLE_DEVICES"]

    for name in [name for name in os.environ if name.endswith("_NUM_THREADS")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert load(hr.range(1).map(look)) == [({1}, "")]
    monkeypatch.setenv("HEADRACE_WORKER_GPUS", "1")
    assert load(hr.range(1).map(look)) == [({1}, "1")]


def test_a_generator_may_have_children_and_cleans_up(tmp_path):
    log = Log(tmp_path / "log")

    def rollouts():
        import gymnasium

        forgotten = subprocess.Popen(["sleep", "1000"])
        envs = gymnasium.make_vec("CartPole-v1", 2, vectorization_mode="async")
        try:
            yield envs.reset(seed=0)[0].shape, [forgotten.pid, *(p.pid for p in envs.processes)]
            time.sleep(1000)
        finally:
            envs.close()
            time.sleep(1.5)  # longer than a stuck worker would get
            log.add("closed")

    with hr.generate(rollouts).prefetch() as loader:
        shape, pids = next(iter(loader))
    assert (shape, log.lines()) == ((2, 4), ["closed"])
    wait_until(lambda: not any(map(is_running, pids)))


def test_a_forked_trainer_keeps_its_batch_and_disturbs_nothing(tmp_path):
    code = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        elements = iter(hr.range(300).map(lambda i: np.full(100_000, i)).prefetch(2))
        batch = next(elements)
        done_reading, done = os.pipe()
        if (child := os.fork()) == 0:
            os.read(done_reading, 1)
            assert not batch.any()
            try:
                list(elements)
            except hr.PipelineError as error:
                print("forked" in str(error))
            sys.exit()
        del batch
        rest = [int(b[0] + b[-1]) for b in elements]
        os.write(done, b"!")
        print(os.waitpid(child, 0)[1], rest == list(range(2, 600, 2)))
    """
    assert run_script(tmp_path, code) == "True\n0 True\n"


def test_two_loaders_at_once_and_one_from_a_thread_that_ends():
    started = []
    thread = threading.Thread(target=lambda: started.append(iter(hr.range(50).prefetch(2))))
    thread.start()
    thread.join()
    with hr.range(50).map(float).prefetch(2) as other:
        assert list(zip(started.pop(), other, strict=True)) == [(i, float(i)) for i in range(50)]


@pytest.mark.long
def test_nothing_is_left_behind():
    me = psutil.Process()
    load(hr.range(9))
    before = me.num_fds(), descendants(), set(os.listdir("/dev/shm"))  # noqa: PTH208
    for _ in range(3):
        with hr.range(99).map(lambda i: np.ones(50_000)).cache().prefetch(workers=2) as loader:
            kept = next(iter(loader))
    del loader
    assert (me.num_fds(), descendants(), set(os.listdir("/dev/shm"))) == before  # noqa: PTH208
    assert kept.sum() == 50_000


def test_a_full_buffer_takes_no_processor_time():
    def ticks():
        return sum(sum(process.cpu_times()[:2]) for process in descendants())

    with hr.generate(lambda: iter(int, 1)).map(str).batch(2).prefetch(8, workers=2) as loader:
        loader.fill()
        time.sleep(0.3)
        before = ticks()
        time.sleep(1)
        assert ticks() - before <= 0.02


STILL_BUSY = {
    "in a function": "next(iter(hr.range(9).map(nap).prefetch(mode='thread', workers=2)))",
    "in a generator": "aside(lambda: list(hr.generate(lambda: map(nap, range(9)))))",
    "decoding": "aside(lambda: hr.decode_image(jpeg))",
    "reading": "aside(lambda: list(hr.tfrecord('rows', raw=True)))",
    "copying": "aside(lambda: list(hr.arrays(pixels).shuffle().batch(500)))",
}


@pytest.mark.parametrize("work", STILL_BUSY.values(), ids=STILL_BUSY)
def test_exiting_while_a_thread_is_in_native_code_is_quiet(work, tmp_path):
    script = f"""
        import threading, simplejpeg

        pixels = np.zeros((500, 500, 3), np.uint8)
        jpeg = simplejpeg.encode_jpeg(pixels, colorsubsampling="420")
        hr.write_tfrecord([{{"x": bytes(100_000)}}] * 50, "rows")

        def nap(x):
            while x:
                time.sleep(0.0005)

        def aside(work):
            def loop():
                while True:
                    work()

            threading.Thread(target=loop, daemon=True).start()
            time.sleep(0.5)

        {work}
    """
    assert run_script(tmp_path, script) == ""


def test_a_clean_up_that_began_before_the_close_gets_its_time(tmp_path):
    log = Log(tmp_path / "log")

    def rollouts():
        try:
            yield from range(10**9)
        finally:
            log.add("closing")
            time.sleep(1.5)
            log.add("closed")

    with hr.generate(rollouts).prefetch(4, workers=1) as loader:
        next(iter(loader))
        loader.set_epoch(1)
        iter(loader)
        wait_until(log.lines)
    assert log.lines() == ["closing", "closed"]


def test_a_half_read_iterator_ends_quietly_where_modules_outlive_the_script(tmp_path):
    script = """
        import atexit, sys
        atexit.register(lambda: print(next(numbers)))
        import headrace as hr

        def count():
            try:
                yield from range(10**9)
            finally:
                print("closed")

        numbers = iter(hr.generate(count).map(abs))
        print(next(numbers))
        sys.kept = list(sys.modules.values())  # as TensorFlow does
    """
    assert run_script(tmp_path, script).split() == ["0", "1", "closed"]


@pytest.mark.parametrize("stride", [1, 2])
def test_large_batches_of_windows_are_copied_whole(stride):
    """They are large enough for the coordinator to share the copying among threads."""
    table = np.random.default_rng(0).random((1500, 131), np.float32)
    rows = hr.arrays(table).filter(lambda rows: rows[:, 0] >= 0, batched=True)
    batches = rows.window(64, shift=1, stride=stride, drop_remainder=True).batch(10)
    starts = np.arange(len(table) - 63 * stride)
    windows = table[starts[:, None] + stride * np.arange(64)]
    assert np.array_equal(np.concatenate(load(batches)), windows)
