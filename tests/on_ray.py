"""Ray mode on a real cluster. test_ray.py runs this file where there is only loopback.

An actor takes a second to start, so most loaders here take turns on one set of them.
"""

import itertools
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import programs
import psutil
import pytest
from pipelines import CASES, FILE_CASES, build
from resuming import states_and_elements
from support import (
    MB,
    Log,
    assert_same,
    full_text,
    is_running,
    start_script,
    until_error,
    wait_until,
)

import headrace as hr
from benchmarks.harness.ray_cluster import add_node, loopback_cluster, stop_node, unroutable_packets
from headrace.protocol.messages import Settings

STORE_BYTES = 300 * MB
BUFFER_BYTES = 40 * MB


@pytest.fixture(scope="module", autouse=True)
def cluster():
    quick = {"health_check_period_ms": 300, "health_check_initial_delay_ms": 0}
    # Ray's workers are nice by default, and would get almost no time beside other tests.
    quick |= {"health_check_failure_threshold": 3, "worker_niceness": 0}
    with loopback_cluster(2, STORE_BYTES, **quick) as started:
        yield started
    assert unroutable_packets() == 0


@pytest.fixture(scope="class")
def on_ray(cluster):
    """`prefetch`, on actors that stay from one loader to the next."""
    from headrace.executors.ray.executor import RayExecutor

    executor, jobs = RayExecutor(Settings(None, BUFFER_BYTES, False, 2, 2)), itertools.count()

    def prefetch(dataset, **options):
        loader = dataset.prefetch(mode="ray", workers=2, memory=BUFFER_BYTES, **options)
        loader._driver.executor, loader._driver.jobs = executor, jobs
        return loader

    yield prefetch
    executor.close()


def actors():
    names = ("ray::WorkerActor", "ray::CoordinatorActor")
    family = psutil.Process().children(recursive=True)
    return [each for each in family if is_running(each) and each.name().startswith(names)]


def image(i):
    return np.full((200, 200), i, np.float32)


class TestOnSharedActors:
    def test_the_buffer_fills_to_its_memory_and_is_counted(self, on_ray):
        """It comes first, since the actors' counts run on from loader to loader."""
        loader = on_ray(hr.range(10_000).map(image).batch(4))
        loader.fill()
        stats = loader.stats()
        assert 0.7 * BUFFER_BYTES < stats.buffered_bytes < 1.3 * BUFFER_BYTES
        assert stats.buffered_bytes // stats.buffered_elements == pytest.approx(640_000, 0.01)
        assert [stage.name for stage in stats.stages] == ["range", "map(image)", "batch"]
        firsts = [batch[0, 0, 0] for batch in itertools.islice(loader, 100)]
        assert firsts == list(range(0, 400, 4))
        assert loader.stats().stages[1].elements_out >= 400

    @pytest.mark.parametrize("case", [*CASES, *FILE_CASES])
    def test_the_same_output_and_a_restore(self, case, on_ray, tmp_path):
        expected = list(iter(build(case, tmp_path).epoch(1)))
        loader = on_ray(build(case, tmp_path))
        loader.set_epoch(1)
        states, elements = states_and_elements(loader)
        assert_same(elements, expected)
        step = len(expected) * 2 // 3
        loader.load_state_dict(states[step])
        assert_same(list(iter(loader)), expected[step:])

    def test_large_arrays_of_any_layout_are_the_consumers_own(self, on_ray):
        table = np.arange(6 * 20_000).reshape(6, -1)

        def element(row):
            strided, dates = image(row[0]).T[::2], row.astype("datetime64[s]")
            return {"row": row, "again": row, "strided": strided, "dates": dates, "few": row[:3]}

        dataset = hr.arrays(table).map(element).filter(bool).enumerate()
        got = list(on_ray(dataset))
        assert_same(got, list(dataset))
        arrays = [array for _, each in got for array in each.values()]
        assert all(array.flags.writeable for array in arrays)
        assert not any(np.shares_memory(*pair) for pair in itertools.combinations(arrays, 2))

    def test_to_applies(self, on_ray):
        torch = pytest.importorskip("torch")
        batches = list(on_ray(hr.range(6).map(image).batch(2), to="torch"))
        assert torch.equal(torch.cat(batches), torch.from_numpy(np.stack([*map(image, range(6))])))

    @pytest.mark.parametrize("lag", [0, 1, None])
    def test_actors_follow_their_policy(self, on_ray, lag):
        policy = hr.Shared(image(0))

        def actor(index, rng):
            while True:
                yield index, int(policy.get()[-1, -1])

        batches = iter(on_ray(hr.actors(actor, 5, policy=policy, lag=lag).batch(5)))
        for version, (indices, seen) in zip(range(20), batches, strict=False):
            if lag is not None:
                assert indices.tolist() == [0, 1, 2, 3, 4]
                assert version - lag <= seen.min() <= seen.max() <= version
            policy.set(image(version + 1))
        assert lag is not None or any(seen.min() == 20 for _, seen in batches)

    def test_a_replay_is_refused_at_once(self, on_ray):
        replay = hr.Replay(10)
        replay.add({"n": [1, 2]})
        with pytest.raises(hr.PipelineError, match="cannot reach it"):
            next(iter(on_ray(replay.steps({"n": 0}))))

    def test_a_generator_may_reuse_its_buffer(self, on_ray):
        def refilling():
            buffer = image(0)
            for i in range(20):
                buffer[:] = i
                yield buffer

        assert_same(list(on_ray(hr.generate(refilling))), [image(i) for i in range(20)])

    def test_a_large_cache_is_made_once_and_on_the_workers(self, on_ray, tmp_path):
        log = Log(tmp_path / "log")
        cached = hr.range(120).map(lambda i: log.add(os.getpid()) or image(i)).cache()
        loader = on_ray(cached.shuffle().map(lambda array: int(array[-1, -1])))
        assert sorted(loader) == sorted(loader) == list(range(120))
        assert len(log.lines()) == 120
        assert set(map(int, log.lines())) <= {actor.pid for actor in actors()}

    def test_units_of_work_are_longer_than_between_processes(self, on_ray):
        def nap(_):
            time.sleep(0.002)

        loader = on_ray(hr.range(1000).map(nap))
        assert len(list(loader)) == 1000
        steps = loader._driver.executor.report(history=True).history.steps
        naps = [seconds for _, seconds, _, name in steps if name == "map(nap)"]
        assert sum(seconds for seconds in naps if seconds > 0.06) > sum(naps) / 2

    @pytest.mark.parametrize("waiting", ["next", "fill"])
    @pytest.mark.parametrize("error", [KeyboardInterrupt(), SystemExit(3), LookupError("own")])
    def test_a_signal_in_a_wait_raises_its_own_error_and_loses_nothing(
        self, waiting, error, on_ray, tmp_path
    ):
        def held_up(i):
            while i == 0 and not (tmp_path / "go").exists():
                (tmp_path / "stuck").touch()
                time.sleep(0.01)
            return image(i)

        def press():
            wait_until((tmp_path / "stuck").exists)
            time.sleep(0.05)
            os.kill(os.getpid(), signal.SIGINT)

        def handler(*_):
            signal.signal(signal.SIGINT, before)
            raise error

        before = signal.signal(signal.SIGINT, handler)
        loader = on_ray(hr.range(9).map(held_up))
        elements = iter(loader)
        with pytest.raises(type(error)) as raised:
            threading.Thread(target=press).start()
            next(elements) if waiting == "next" else loader.fill()
        (tmp_path / "go").touch()
        assert raised.value is error
        assert_same(list(elements), [image(i) for i in range(9)])

    def test_no_stage_runs_in_the_trainer(self, on_ray):
        def serial(pids):
            return ((pid, os.getpid()) for pid in pids)

        pids = on_ray(hr.range(8).map(lambda _: os.getpid()).transform(serial))
        assert os.getpid() not in {pid for pair in pids for pid in pair}

    def test_shared_values_reach_workers_and_serial_stages(self, on_ray):
        weights, offset = hr.Shared(image(0)), hr.Shared(0)
        dataset = hr.range(4).map(lambda i: i + int(weights.get()[0, 0]))
        loader = on_ray(dataset.transform(lambda xs: (x + offset.get() for x in xs)))
        for i in range(3):
            weights.set(image(10 * i))
            offset.set(100 * i)
            assert list(loader) == [110 * i + j for j in range(4)]
        with pytest.raises(hr.PipelineError, match="only the trainer can set"):
            list(on_ray(hr.range(1).map(offset.set)))

    def test_an_error_comes_at_its_place_with_its_own_class(self, on_ray):
        class Odd(Exception):
            pass

        def fussy(i):
            if i == 7:
                raise Odd("seven")
            return i

        before, error = until_error(on_ray(hr.range(20).map(fussy)))
        assert (before, type(error)) == (list(range(7)), Odd)
        assert "map(fussy)" in full_text(error)
        assert "in fussy" in str(error.__cause__)

    def test_what_cannot_be_pickled_names_its_stage(self, on_ray):
        lock = threading.Lock()
        with pytest.raises(hr.PipelineError, match=r"stage map.* cannot be pickled"):
            list(on_ray(hr.range(2).map(lambda _: lock.locked())))
        with pytest.raises(hr.PipelineError, match=r"Stage map.* cannot be pickled"):
            list(on_ray(hr.range(2).map(lambda _: threading.Lock())))

    def test_unordered_gives_up_order_only(self, on_ray):
        dataset = hr.range(4).interleave(lambda i: range(100 * i, 100 * i + 20))
        assert sorted(on_ray(dataset, ordered=False)) == sorted(dataset)

    def test_a_timeout_shows_the_stuck_call(self, on_ray, tmp_path):
        def stuck_here(i):
            while not (tmp_path / "go").exists():
                (tmp_path / "stuck").touch()
                time.sleep(0.01)
            return i

        elements = iter(on_ray(hr.range(1).map(stuck_here), timeout=0.2))
        wait_until((tmp_path / "stuck").exists)
        with pytest.raises(TimeoutError, match=r"(?s)Worker \d+ on 127.0.0.1 \(.*in stuck_here"):
            next(elements)
        (tmp_path / "go").touch()


def test_size_holds_and_closing_cleans_up_and_ends_every_actor(tmp_path):
    log = Log(tmp_path / "log")

    class Session:
        def close(self):
            log.add("session closed")

    session = hr.per_worker(Session)

    def endless():
        try:
            session()
            yield from itertools.count()
        finally:
            log.add("generator closed")

    with hr.generate(endless).prefetch(5, mode="ray", workers=1) as loader:
        loader.fill()
        stats = loader.stats()
        assert (stats.buffered_elements, stats.stages[0].elements_out) == (5, 5)
        assert set(stats.worker_pids) < {actor.pid for actor in actors()}
    assert log.lines() == ["generator closed", "session closed"]
    wait_until(lambda: not actors())


@pytest.mark.parametrize("name", ["the user's modules", "libraries", "logging"])
def test_actors_see_the_program_as_the_trainer_has_it(name, cluster, tmp_path):
    connect = f"import ray\nray.init({cluster.address!r}, log_to_driver=False, logging_level=50)\n"
    script = programs.write(programs.PROGRAMS[name], tmp_path, '{"mode": "ray"}')
    with start_script(tmp_path, connect + script) as trainer:
        _, complaints = trainer.communicate(timeout=100)
    assert trainer.returncode == 0, complaints


def test_the_example_in_the_docs(monkeypatch):
    monkeypatch.setattr("ray.init", lambda address: None)
    [code] = re.findall(r"```py\n(.*?)```", Path("docs/scaling.md").read_text(), re.S)
    exec(code, {})


def test_a_full_cluster_is_no_hang_and_a_killed_trainer_leaves_no_actor(cluster):
    code = f"""if True:
        import ray, time, headrace as hr
        from ray.util import placement_group
        ray.init(address={cluster.address!r}, logging_level="error", log_to_driver=False)
        placement_group([{{"CPU": 2}}]).wait(60)
        loader = hr.range(10**9).prefetch(4, mode="ray")
        print(next(iter(loader)), flush=True)
        time.sleep(100)
    """
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as trainer:
        try:
            assert trainer.stdout.readline() == b"0\n"
            assert len(actors()) == 2
        finally:
            trainer.kill()
    wait_until(lambda: not actors())


@pytest.mark.timeout(300)
def test_the_work_of_a_stopped_node_and_of_dead_actors_is_redone(cluster, tmp_path):
    node, scale = add_node(cluster, 1, STORE_BYTES), hr.Shared(2)
    trainer, far = os.getpid(), node.node_id

    def work(i):
        if os.getpid() != trainer:
            (tmp_path / sys.modules["ray"].get_runtime_context().get_node_id()).touch()
        return image(i * scale.get())

    dataset = hr.range(400).shuffle().map(work).filter(lambda a: a[0, 0] % 3).batch(4).repeat()
    with (
        dataset.prefetch(workers=0) as inline,
        dataset.prefetch(8, mode="ray", workers=2) as loader,
    ):
        pairs = zip(loader, inline, strict=True)

        def compare(count):
            for pair in itertools.islice(pairs, count):
                assert_same(*pair)

        wait_until(lambda: compare(4) or (tmp_path / far).exists(), 60)
        compare(8)
        stop_node(cluster, node)
        with pytest.warns(RuntimeWarning, match="redo what was lost"):
            compare(40)
        os.kill(loader.stats().worker_pids[0], signal.SIGKILL)
        # It may die between announcing a block and storing it.
        with pytest.warns(RuntimeWarning, match="on 127.0.0.1 died|block was lost") as warned:
            wait_until(lambda: compare(4) or warned.list, 60)
        compare(8)
        [coordinator] = [actor for actor in actors() if "Coordinator" in actor.name()]
        coordinator.kill()
        with pytest.warns(RuntimeWarning, match="The actor that coordinates") as warned:
            wait_until(lambda: compare(4) or warned.list, 60)
        compare(8)
    wait_until(lambda: not actors())


def test_a_loader_does_not_outlive_its_connection(cluster):
    """It comes last, since it ends the connection of this module."""
    ray = sys.modules["ray"]
    with hr.range(9).prefetch(mode="ray", workers=1) as loader:
        elements = iter(loader)
        ray.shutdown()
        ray.init(address=cluster.address, _node_ip_address="127.0.0.1", logging_level="error")
        with pytest.raises(hr.PipelineError, match="connection to Ray has ended"):
            next(elements)
