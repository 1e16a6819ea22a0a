"""Torch tensors in pipelines, and `prefetch(to=...)` on torch's side."""

import collections
import dataclasses
import os
import queue
import signal
import sys
import threading
import time
import types
import warnings

import numpy as np
import pytest
from support import load, until_error

import headrace as hr
from headrace.api.loading.device_transfer import DeviceTransfer

torch = pytest.importorskip("torch")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def assert_equal(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def is_in_shared_memory(tensor):
    with open("/proc/self/maps") as maps:  # noqa: PTH123
        spans = [line.split()[0].split("-") for line in maps if "memfd:" in line]
    return any(int(start, 16) <= tensor.data_ptr() < int(end, 16) for start, end in spans)


def test_tensors_batch_and_travel_like_arrays(executor):
    def make(i):
        table = torch.arange(40_000, dtype=torch.float32).reshape(200, 200) + i
        return {
            "large": table,
            "half": table.to(torch.bfloat16),
            "transposed": table.T,
            "row": table[3].to(torch.bfloat16),
            "expanded": torch.tensor([i]).expand(3),
            "scalar": torch.tensor(i % 2 == 0),
            "empty": torch.zeros(0, 2),
            "conjugate": torch.tensor([1j * i]).conj(),
        }

    def nested(i):
        return [make(i)["half"], torch.ones(2, requires_grad=True), make(i)["row"]]

    rows = hr.range(9).map(make)
    batches = list(torch.utils.data.DataLoader(list(rows), batch_size=3))
    after_filter = rows.filter(lambda _: True).batch(3)
    # One loader for all, since each of its processes takes a second to import torch.
    parts = [rows, rows.batch(3), after_filter, after_filter.unbatch(), hr.range(2).map(nested)]
    executor = {"workers": 1} if executor == {"workers": 2} else executor
    got = load(hr.concat(parts), **executor)
    assert_equal(got, [*rows, *batches, *batches, *rows, nested(0), nested(1)])
    assert got[-1][1].requires_grad
    assert got[0]["row"].untyped_storage().nbytes() == 400
    if executor == {"workers": 1}:
        assert all(map(is_in_shared_memory, [got[0]["half"], got[9]["large"], got[-1][0]]))


def test_a_row_of_a_tensor_is_copied_without_the_other_rows():
    table = torch.zeros(1000, 4)
    for (row,) in load(hr.source(torch.utils.data.TensorDataset(table)).take(3), workers=0):
        assert row.untyped_storage().nbytes() == 16
        row += 1
    assert not table.any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.int32])
def test_tensors_are_padded(dtype):
    ragged = hr.source([torch.ones(1).to(dtype), torch.ones(2).to(dtype)])
    [padded] = ragged.batch(2, pad=-2)
    assert (padded.dtype, padded.float().tolist()) == (dtype, [[1, -2], [1, 1]])
    with pytest.raises(hr.DataError, match=r"equal shapes.*\(1,\) and \(2,\)"):
        list(ragged.batch(2))


def test_tensors_in_other_stages():
    class Image(torch.Tensor):
        pass

    rows = hr.range(4).map(lambda i: torch.full((2,), i, dtype=torch.bfloat16))
    whole = torch.stack(list(rows))
    assert_equal(list(rows.window(3, shift=1, drop_remainder=True)), [whole[:3], whole[1:]])
    assert_equal(list(rows.map(lambda x: x + x, batched=True)), list(2 * whole))
    assert_equal(list(rows.bucket(len, [5], [4, 4])), [whole])
    assert_equal(list(rows.map(lambda x: x.as_subclass(Image)).batch(4)), [whole])
    mixed = hr.source([torch.tensor(1), torch.tensor(0.5)])
    assert_equal(list(mixed.batch(2)), [torch.tensor([1, 0.5])])
    assert hr.Episode({"x": [torch.ones(2)] * 3})["x"].shape == (3, 2)


def test_to_torch_shares_the_batch_memory():
    images = hr.range(8).map(lambda i: {"x": np.full((128, 128), i, "f4"), "name": f"n{i}"})
    got = load(images.batch(2), workers=1, to="torch")
    for batch, expected in zip(got, images.batch(2), strict=True):
        assert_equal(batch["x"], torch.tensor(expected["x"]))
        assert is_in_shared_memory(batch["x"])
        assert batch["name"].tolist() == expected["name"].tolist()


def test_to_torch_reaches_every_array_and_leaves_the_rest():
    import ml_dtypes

    @dataclasses.dataclass
    class Step:
        x: object

    pair = collections.namedtuple("pair", "a b")
    element = {
        "containers": (Step(np.ones(1)), pair(np.ones(1), 3), [np.ones(1), "text"]),
        "mapping": collections.UserDict(x=np.ones(1)),
        "odd": [np.arange(2, dtype=">i4"), np.ones(2, ml_dtypes.bfloat16), np.float32(2)],
        "left": [np.array(["a"]), np.array([0], "M8[s]"), np.ma.array([1]), b"b", None],
    }
    [got] = load(hr.source([element]), workers=0, to=torch.device("cpu"))
    step, named, listed = got["containers"]
    assert_equal([step.x, named.a, listed[0], got["mapping"]["x"]], [torch.ones(1).double()] * 4)
    assert (named.b, listed[1]) == (3, "text")
    odd = [torch.arange(2).int(), torch.ones(2).bfloat16(), torch.tensor(2.0)]
    assert_equal(got["odd"], odd)
    assert list(map(type, got["left"])) == list(map(type, element["left"]))
    assert load(hr.arrays(np.ones((1, 2))), workers=0, to=torch.device("meta"))[0].is_meta


def test_bad_targets(monkeypatch):
    data = hr.range(1)
    with pytest.raises(ValueError, match=r"cuda:99.*sees \d+ cuda devices"):
        data.prefetch(to="cuda:99")
    with pytest.raises(ValueError, match="'cuda:first', which torch does not know"):
        data.prefetch(to="cuda:first")
    if not torch.cuda.is_available():
        with pytest.raises(ValueError, match="sees no CUDA device"):
            data.prefetch(to="pinned")
    with pytest.raises(TypeError, match='Expected "torch", "pinned", "jax"'):
        data.prefetch(to=0)
    with pytest.raises(ValueError, match=r"cuda:99.*sees \d+ cuda devices"):
        data.prefetch(to=torch.device("cuda:99"))
    with pytest.raises(ValueError, match=r"'xla'.*cannot make a tensor"):
        data.prefetch(to=torch.device("xla"))
    with pytest.raises(TypeError, match="takes the DataLoader's place"):
        list(torch.utils.data.DataLoader(data.prefetch()))
    with pytest.raises(hr.DataError, match="field 'x', but got float128"):
        load(hr.source([{"x": np.ones(1, np.longdouble)}]), workers=0, to="torch")
    for name, module in {"torch": "transfers.torch_tensors", "jax": "transfers.jax"}.items():
        monkeypatch.setitem(sys.modules, name, None)
        monkeypatch.delitem(sys.modules, f"headrace.integrations.{module}", raising=False)
        monkeypatch.delattr(f"headrace.integrations.{module}", raising=False)
        with pytest.raises(ModuleNotFoundError, match=rf"pip install .*\[{name}\]"):
            data.prefetch(to=name)


class Early(DeviceTransfer):
    """Like a device's, but it tells which copies have been started."""

    starts_early = True

    def __init__(self):
        self.started = []

    def start(self, element):
        self.started.append(int(element[0]))
        return int(element[0])


def with_early_copies(dataset, **options):
    loader = dataset.map(lambda i: np.full(600_000, i)).prefetch(**options)
    loader._transfer = Early()
    return loader


def test_the_next_copy_starts_early_and_states_do_not_count_it(mode):
    data = hr.range(12).filter(lambda i: i % 4)
    expected, states = list(data), []
    with with_early_copies(data, size=20, workers=2, mode=mode) as loader:
        loader.fill()
        for taken, _ in enumerate(loader, 1):
            states.append(loader.state_dict())
            assert loader.stats().taken_elements == taken
            assert loader._transfer.started == expected[: taken + 1]
        for taken, state in enumerate(states, 1):
            loader.load_state_dict(state)
            assert list(loader) == expected[taken:]


def test_a_failure_met_early_waits_for_its_turn(executor):
    with with_early_copies(hr.range(6).map(lambda i: 6 // (3 - i)), **executor) as loader:
        loader.fill()
        before, error = until_error(loader)
    assert (before, type(error)) == ([2, 3, 6], ZeroDivisionError)


def test_a_ctrl_c_in_the_next_copy_loses_no_element():
    class Interrupted(Early):
        def start(self, element):
            if super().start(element) == 1 and self.started.count(1) == 1:
                raise KeyboardInterrupt
            return self.started[-1]

    with with_early_copies(hr.range(3), size=3, mode="thread") as loader:
        loader._transfer = Interrupted()
        loader.fill()
        elements = iter(loader)
        with pytest.raises(KeyboardInterrupt):
            next(elements)
        assert list(elements) == [0, 1, 2]


def test_a_death_met_early_is_recovered_from():
    with with_early_copies(hr.range(12), size=2, workers=1) as loader:
        elements = iter(loader)
        first = next(elements)
        os.kill(loader.stats().worker_pids[0], signal.SIGKILL)
        with pytest.warns(RuntimeWarning, match="new workers"):
            assert [first, *elements] == list(range(12))


def test_a_device_may_be_named():
    [got] = load(hr.arrays(np.ones((1, 2))), workers=0, to="meta")
    assert got.is_meta


class OnAThread(Early):
    starts_early, starts_on_a_thread = False, True

    def __init__(self):
        super().__init__()
        self.on_the_thread = queue.SimpleQueue()

    def start(self, element):
        if threading.current_thread() is not threading.main_thread():
            self.on_the_thread.put(int(element[0]))
        return super().start(element)


def test_a_copy_starts_when_its_element_comes_during_the_step(mode, tmp_path):
    def when_allowed(i):
        while i and not (tmp_path / str(i)).exists():
            time.sleep(0.002)
        return i

    loader = with_early_copies(hr.range(4).map(when_allowed), size=1, workers=1, mode=mode)
    transfer = loader._transfer = OnAThread()
    for i in loader:
        if i < 3:
            (tmp_path / str(i + 1)).touch()
            assert transfer.on_the_thread.get(timeout=20) == i + 1
        assert loader.state_dict()["taken"] == i + 1
    assert transfer.started == [0, 1, 2, 3]
    next(iter(loader))
    threads = [each for each in threading.enumerate() if each.name == "headrace-copy"]
    del loader
    for thread in threads:
        thread.join(20)
        assert not thread.is_alive()


def test_a_copying_thread_keeps_epochs_states_and_recovery_exact():
    data = hr.range(40).shuffle()
    with with_early_copies(data, workers=2) as loader:
        loader._transfer = OnAThread()
        for epoch in range(6):
            loader.set_epoch(epoch)
            elements = iter(loader)
            first = [next(elements) for _ in range(2 + epoch)]
            loader.load_state_dict(loader.state_dict())
            assert first + list(loader) == list(data.epoch(epoch))
        elements = iter(loader)
        first = next(elements)
        os.kill(loader.stats().worker_pids[0], signal.SIGKILL)
        with warnings.catch_warnings(action="ignore"):
            assert [first, *elements] == list(data.epoch(6))


def cuda_batches():
    return hr.range(64).map(lambda i: {"x": np.full(1 << 20, i, "f4"), "name": str(i)}).batch(2)


@needs_cuda
def test_cuda_batches_stay_right_while_the_device_lags():
    sums = []
    with cuda_batches().prefetch(workers=2, to=torch.device("cuda")) as loader:
        for taken, batch in enumerate(loader, 1):
            assert batch["x"].is_cuda
            assert batch["name"].dtype == object
            assert loader.state_dict()["taken"] == taken
            torch.cuda._sleep(20_000_000)  # the batch is dropped long before the device reads it
            sums.append(batch["x"].double().mean(1))
    assert torch.cat(sums).tolist() == list(range(64))


@needs_cuda
def test_cuda_pinned_memory_is_reused():
    before = torch.cuda.host_memory_stats().get("num_host_alloc", 0)
    with cuda_batches().prefetch(workers=2, to=torch.device("cuda", 0)) as loader:
        for _ in loader:
            torch.cuda.synchronize()
    assert torch.cuda.host_memory_stats()["num_host_alloc"] - before <= 4


@needs_cuda
def test_pinned_memory_as_a_target():
    assert all(batch["x"].is_pinned() for batch in cuda_batches().prefetch(workers=2, to="pinned"))
    loader = hr.DataLoader(torch.ones(9, 4), 2, num_workers=2, pin_memory=True)
    assert [batch.is_pinned() for batch in loader] == [True] * 5


@needs_cuda
def test_copies_go_on_while_a_graph_is_captured():
    with cuda_batches().prefetch(workers=2, size=1, to="cuda") as loader:
        for batch in loader:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                doubled = 2 * batch["x"]
                time.sleep(0.02)
            graph.replay()
            assert torch.equal(doubled, 2 * batch["x"])


def test_the_order_of_cuda_calls_against_a_stand_in(monkeypatch):
    """This checks our side alone: it says nothing of a real device."""
    calls = []

    class Stream(types.SimpleNamespace):
        def record_event(self):
            calls.append("record")
            return "copied"

        def wait_event(self, event):
            calls.append(f"{self.name} waits until {event}")

        def __enter__(self):
            calls.append(f"on {self.name}")

        def __exit__(self, *_):
            pass

    for name, fake in {
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "Stream": lambda _: Stream(name="side", device="meta"),
        "stream": lambda stream: stream,
        "current_stream": lambda _: Stream(name="main"),
    }.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda t: calls.append("pin") or t)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda _, s: calls.append(f"{s.name} uses"))
    pair = np.ones(2), torch.ones(2, device="meta")  # the second cannot be pinned
    [got] = load(hr.source([pair]), workers=0, to=torch.device("cuda"))
    assert got[0].is_meta
    assert calls == ["on side", "pin", "record", "main waits until copied", "main uses"]
