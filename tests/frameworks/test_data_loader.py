"""`hr.DataLoader` beside torch's own: the same program gives the same on both."""

import copy
import functools
import gc
import inspect
import itertools
import os
import pickle
import random
import signal
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import SLOW, descendants, is_running, run_script, start_script, wait_until

import headrace as hr

torch = pytest.importorskip("torch")
import torch_datasets as made  # noqa: E402
from torch.utils import data  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:Sparse inv")

NUMBERS = made.Calling(int)


def seeded(seed=3):
    return torch.Generator().manual_seed(seed)


def plain(value):
    """With its types, dtypes and strides, so that `==` compares all."""
    if isinstance(value, torch.Tensor):
        dense = value.to_dense()
        strides = dense.stride() if dense.numel() else None
        return value.layout, value.dtype, dense.shape, strides, dense.double().numpy().tobytes()
    if isinstance(value, np.ndarray):
        return "array", value.dtype, value.shape, value.strides, value.tobytes()
    if isinstance(value, dict):
        return type(value), [(key, plain(each)) for key, each in value.items()]
    return type(value), list(map(plain, value)) if isinstance(value, list | tuple) else value


def as_it_is(batch):
    return batch


def odd_tensors(batch):
    images = torch.arange(len(batch) * 3 * 64 * 64.0).view(-1, 3, 64, 64) + batch[0]
    tall = np.ones((300, 100), order="F")
    last = images.contiguous(memory_format=torch.channels_last)
    sends_sparse = hasattr(torch.multiprocessing.reductions, "reduce_sparse_tensor")  # not in 2.1
    sparse = torch.eye(3).to_sparse() if sends_sparse else None
    return last, last, images[0, 0, :3, :3].T.clone(), sparse, images[:0, 0], tall


def shuffled_pipe():
    return data.datapipes.iter.IterableWrapper(range(23)).shuffle().sharding_filter()


PROGRAMS = {
    "defaults": lambda: dict(dataset=NUMBERS),
    "nested samples": lambda: dict(dataset=made.Calling(made.nested), batch_size=4),
    "no batching": lambda: dict(dataset=made.Calling(made.nested, 5), batch_size=None),
    "shuffled": lambda: dict(dataset=NUMBERS, batch_size=4, shuffle=True, drop_last=True),
    "a generator": lambda: dict(dataset=NUMBERS, batch_size=4, shuffle=True, generator=seeded()),
    "shuffled, no batching": lambda: dict(dataset=NUMBERS, batch_size=None, shuffle=True),
    "weights": lambda: dict(
        dataset=NUMBERS, batch_size=5, sampler=data.WeightedRandomSampler(range(23), 40)
    ),
    "replacement": lambda: dict(
        dataset=NUMBERS, batch_size=9, sampler=data.RandomSampler(NUMBERS, True, 100, seeded())
    ),
    "a rank": lambda: dict(dataset=NUMBERS, sampler=data.DistributedSampler(NUMBERS, 4, 3)),
    "keys": lambda: dict(dataset={"a": 1, (2, "b"): 2}, sampler=["a", (2, "b"), "a"]),
    "lazy batches": lambda: dict(dataset=NUMBERS, batch_sampler=made.LazyBatches()),
    "a sampler of batches": lambda: dict(
        dataset=torch.arange(23), batch_size=None, sampler=made.LazyBatches()
    ),
    "a sampler that counts": lambda: dict(
        dataset=NUMBERS, batch_size=None, sampler=made.CountsEpochs()
    ),
    "bulk reads": lambda: dict(dataset=made.Bulk(int), batch_size=5),
    "a collate function": lambda: dict(dataset=NUMBERS, batch_size=6, collate_fn=odd_tensors),
    "which worker": lambda: dict(dataset=made.Calling(lambda _: made.worker_id()), batch_size=2),
    "a subset": lambda: dict(dataset=data.Subset(NUMBERS, range(9)), collate_fn=as_it_is),
    "empty": lambda: dict(dataset=[], batch_size=2),
    "a stream": lambda: dict(dataset=made.Uneven(), batch_size=3),
    "a stream, whole batches": lambda: dict(dataset=made.Uneven(), batch_size=3, drop_last=True),
    "a stream, no batching": lambda: dict(dataset=made.Uneven(), batch_size=None),
    "a stream that draws": lambda: dict(dataset=made.CountsPasses(), batch_size=3),
    "a stream that starts over": lambda: dict(dataset=made.StartsOver(), batch_size=3),
    "a sampler that starts over": lambda: dict(
        dataset=NUMBERS, batch_size=None, sampler=made.StartsOver()
    ),
    "a chain": lambda: dict(dataset=made.Uneven() + made.Uneven((1, 2, 3)), batch_size=4),
    "a data pipe": lambda: dict(dataset=shuffled_pipe(), batch_size=4),
}
WORKERS = {
    "none": {},
    "three": {"num_workers": 3, "prefetch_factor": 1},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}


def seed_all(seed=0):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def two_epochs(kind, **arguments):
    """The trainer draws too, and must find the generators as torch would leave them."""
    seed_all()
    loader = kind(**arguments)
    return [[(plain(batch), made.draws()) for batch in loader] for _ in range(2)], made.draws()


def with_workers(programs):
    """Forks of pytest are slow, so by default the programs take the kinds of workers in turns."""
    return [
        (program, workers)
        for number, program in enumerate(programs)
        for workers in (WORKERS if SLOW else ["none", ["three", "persistent"][number % 2]])
    ]


@pytest.mark.parametrize(("program", "workers"), with_workers(PROGRAMS))
def test_it_gives_what_torch_gives(program, workers):
    ours, theirs = (
        two_epochs(kind, **PROGRAMS[program](), **WORKERS[workers])
        for kind in (hr.DataLoader, data.DataLoader)
    )
    assert ours == theirs


def test_it_has_torchs_signature_and_attributes():
    pytest.importorskip("torch", "2.6", "an older one has no in_order")
    ours, theirs = (inspect.signature(kind).parameters for kind in (hr.DataLoader, data.DataLoader))
    assert list(ours) == [*theirs, "snapshot_every_n_steps"]
    assert all((ours[n].default, ours[n].kind) == (p.default, p.kind) for n, p in theirs.items())
    arguments = {"dataset": NUMBERS, "batch_size": 4, "num_workers": 2, "timeout": 9}
    loader, other = hr.DataLoader[int](**arguments), data.DataLoader(**arguments)
    assert isinstance(loader, data.DataLoader)
    assert len(loader) == len(iter(loader)) == len(other)
    for name in vars(other).keys() - {"sampler", "batch_sampler", "_iterator"}:
        assert getattr(loader, name) == getattr(other, name)
    with pytest.raises(ValueError, match="should not be set after"):
        loader.batch_size = 3
    with pytest.raises(ValueError, match="mutually exclusive"):
        hr.DataLoader(NUMBERS, shuffle=True, sampler=[0])
    with pytest.raises(ValueError, match="prefetch_factor of 1 or more"):
        iter(hr.DataLoader(NUMBERS, num_workers=1, prefetch_factor=0))
    for copied in (copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
        assert plain(list(copied)) == plain(list(other))


def test_a_subclass_that_keeps_one_iterator_over_its_epochs():
    def endless(base):
        class Endless(base):
            def __init__(self, *arguments, **options):
                super().__init__(*arguments, **options)
                self.epoch = self._epoch = 0
                self.length = len(self.batch_sampler)
                repeated = itertools.chain.from_iterable(itertools.repeat(self.batch_sampler))
                object.__setattr__(self, "batch_sampler", repeated)
                self.iterator = self._get_iterator()

            def __iter__(self):
                return itertools.islice(self.iterator, self.length)

        return Endless

    arguments = {"dataset": NUMBERS, "batch_size": 4, "shuffle": True}
    arguments["num_workers"] = np.int64(2)
    ours, theirs = (two_epochs(endless(k), **arguments) for k in (hr.DataLoader, data.DataLoader))
    assert ours == theirs
    assert len(endless(hr.DataLoader)(**arguments).stats().worker_pids) == 2


def test_a_workers_own_generator_is_as_in_torch():
    arguments = {"num_workers": 2, "batch_size": 3, "worker_init_fn": made.seed_the_dataset}
    ours, theirs = (
        two_epochs(kind, dataset=made.OwnGenerator(), **arguments)
        for kind in (hr.DataLoader, data.DataLoader)
    )
    assert ours == theirs


def test_draws_follow_the_seed_and_not_the_workers():
    def run(seed, **options):
        seed_all(seed)
        loader = hr.DataLoader(made.Calling(made.noisy), 3, collate_fn=made.noisy, **options)
        return [[batch for batch in loader] for _ in range(2)]  # noqa: C416

    first = run(0, num_workers=1)
    assert first == run(0, num_workers=3) != run(1, num_workers=1)
    for epochs in (first, run(0, num_workers=2, persistent_workers=True)):
        numbers = [x for epoch in epochs for rows, *own in epoch for x in (*own, *rows[0][1:])]
        assert len(set(numbers)) == len(numbers)


def outcomes(loader):
    found, batches = [], iter(loader)
    for _ in range(30):
        try:
            found.append(next(batches).tolist())
        except StopIteration:
            break
        except Exception as error:
            found.append(type(error))
    return found


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "arguments",
    [
        {"dataset": made.Calling(lambda i: 6 // (i % 5))},
        {"dataset": made.Calling(lambda i: torch.ones(1 + (i == 7)))},
        {"dataset": made.Calling(lambda i: object() if i == 8 else i)},
        {"dataset": made.Uneven((9, 9), lambda i: 6 // (i - 4))},
        {"dataset": made.Uneven((9, 9), lambda i: torch.ones(1 + (i == 3)))},
    ],
    ids=["a sample", "a shape", "a type", "a stream", "a stream's batch"],
)
def test_errors_come_in_their_places_and_the_rest_after_them(arguments, workers):
    ours, theirs = (
        outcomes(kind(**arguments, batch_size=2, num_workers=workers))
        for kind in (hr.DataLoader, data.DataLoader)
    )
    assert ours == theirs
    assert any(isinstance(each, type) for each in ours)


def test_an_error_names_its_worker_and_keeps_its_traceback():
    with pytest.raises(ZeroDivisionError, match="DataLoader worker process 1") as caught:
        list(hr.DataLoader(made.Calling(lambda i: 1 / (i - 1)), num_workers=2))
    assert "1 / (i - 1)" in str(caught.value.__cause__)
    for dataset in (NUMBERS, made.Uneven()):
        with pytest.raises(KeyError):
            list(hr.DataLoader(dataset, num_workers=1, worker_init_fn={}.__getitem__))
    with pytest.raises(RuntimeError, match="SystemExit"):
        list(hr.DataLoader(made.Calling(exit), num_workers=1))
    with pytest.raises(Exception, match=r"(?i)pickle|local object"):
        list(hr.DataLoader(NUMBERS, num_workers=1, collate_fn=lambda _: lambda: 0))


def test_a_timeout_shows_where_the_worker_is():
    batches = iter(hr.DataLoader(made.Calling(made.slow_first), num_workers=1, timeout=0.1))
    with pytest.raises(RuntimeError, match=r"(?s)timed out after 0.1 seconds.*slow_first"):
        next(batches)


def test_out_of_order_batches_overtake_a_slow_one():
    for dataset in (made.Calling(made.slow_first, 12), made.Uneven((6, 6), made.slow_first)):
        got = [int(each) for each in hr.DataLoader(dataset, num_workers=2, in_order=False)]
        assert got[0] != 0
        assert sorted(got) == sorted(map(int, data.DataLoader(dataset, num_workers=2)))


def test_an_endless_sampler_is_read_only_as_far_as_torch_reads_it():
    drawn = itertools.count()
    batches = iter(hr.DataLoader(NUMBERS, sampler=drawn, num_workers=2, prefetch_factor=3))
    assert [int(next(batches)) for _ in range(4)] == [0, 1, 2, 3]
    assert next(drawn) == 10


@pytest.mark.parametrize("workers", WORKERS)
def test_iterators_are_independent(workers):
    for dataset in (NUMBERS, made.Uneven()):
        loader = hr.DataLoader(dataset, 2, **WORKERS[workers])
        expected = plain(list(loader))
        first = iter(loader)
        start = [next(first), next(first)]
        pairs = list(zip(loader, loader, strict=True))
        assert [plain(list(each)) for each in zip(*pairs, strict=True)] == [expected] * 2
        assert plain(start + list(first)) == expected


class Curriculum(data.Dataset):
    def __init__(self):
        self.levels, self.shared, self.calls = [0], torch.zeros(1).share_memory_(), 0

    def __len__(self):
        return len(self.levels)

    def __getitem__(self, index):
        self.calls += 1
        return self.levels[index], int(self.shared), self.calls, os.getpid()


def test_persistent_workers_last_until_the_dataset_changes():
    dataset = Curriculum()
    loader = hr.DataLoader(dataset, None, num_workers=1, persistent_workers=True)
    [[*_, pid]] = loader
    dataset.shared += 1
    assert list(loader) == [[0, 1, 2, pid]]
    dataset.levels.append(7)
    assert [each[:3] for each in loader] == [[0, 1, 1], [7, 1, 2]]
    assert not psutil.pid_exists(pid)


def test_batches_are_the_callers_own():
    buffer = torch.zeros(100_000)
    loader = hr.DataLoader(made.Calling(buffer.fill_), None, num_workers=2)
    batches = [batch.add_(1) for batch in loader]
    batches += hr.DataLoader(made.Calling(buffer.fill_), 1, num_workers=2)
    assert [int(each.mean()) for each in batches] == [*range(1, 24), *range(23)]


@pytest.mark.parametrize("mode", ["rb", "w+b"])
def test_workers_do_not_share_a_files_offset(mode):
    with tempfile.NamedTemporaryFile() as named, open(named.name, mode, buffering=0) as file:  # noqa: PTH123
        named.write(bytes(range(200)))
        named.flush()

        def read(file, index):
            file.seek(index)
            time.sleep(0.001)
            return file.read(1)[0]

        dataset = made.Calling(functools.partial(read, file), 200)
        assert list(hr.DataLoader(dataset, None, num_workers=3)) == list(range(200))
        assert file.tell() == 0


def test_the_objects_of_multiprocessing_reach_workers(tmp_path):
    """In a script, since spawning leaves multiprocessing's tracker running."""
    code = f"""
        import functools, multiprocessing
        sys.path.append({str(Path(__file__).parent)!r})
        import torch, torch_datasets as made
        for method in ("fork", "spawn") if __name__ == "__main__" else ():
            context = multiprocessing.get_context(method)
            value, queue = context.Value("i"), context.Queue()
            loader = hr.DataLoader(
                torch.utils.data.TensorDataset(torch.arange(8)),
                4,
                num_workers=2,
                worker_init_fn=functools.partial(made.count_in, value, queue),
                multiprocessing_context=method,
            )
            print([batch.tolist() for [batch] in loader], value.value, queue.get() + queue.get())
    """
    assert run_script(tmp_path, code) == 2 * "[[0, 1, 2, 3], [4, 5, 6, 7]] 2 1\n"


def test_workers_end_with_their_iterator_or_their_loader():
    gc.collect()
    before = set(descendants())
    loader = hr.DataLoader(made.Calling(lambda i: time.sleep(60 * (i > 1)) or i), num_workers=2)
    for _ in loader:
        assert len(loader.stats().worker_pids) == 2
        break
    assert set(descendants()) == before
    loader = hr.DataLoader(NUMBERS, num_workers=2, persistent_workers=True)
    assert len(list(loader)) == 23
    assert set(descendants()) > before
    del loader
    assert set(descendants()) == before


@pytest.mark.parametrize("end", ["exit", "kill"])
def test_nothing_is_left_when_the_trainer_ends(end, tmp_path):
    code = """
        loaders = [hr.DataLoader(range(99), num_workers=2, persistent_workers=True) for _ in "ab"]
        batches = [iter(each) for each in loaders]
        print([int(next(each)) for each in batches], flush=True)
        input()
    """
    with start_script(tmp_path, code, stdin=-1) as trainer:
        assert trainer.stdout.readline() == "[0, 0]\n"
        # The first batch may come before the second worker has been started.
        wait_until(lambda: len(descendants(trainer.pid)) == 8)
        children = descendants(trainer.pid)
        if end == "kill":
            trainer.kill()
        assert trainer.communicate("\n", timeout=60)[1] == ""
    wait_until(lambda: not any(map(is_running, children)))


@pytest.mark.parametrize("in_order", [True, False])
@pytest.mark.parametrize("kind", ["map", "stream"])
def test_a_dead_workers_batches_are_made_again(kind, in_order, tmp_path):
    def run(times):
        seed_all()
        function = made.Fatal(tmp_path, 9, times)
        dataset = made.Calling(function) if kind == "map" else made.Uneven((12, 9), function)
        got = list(hr.DataLoader(dataset, 2, num_workers=2, collate_fn=list, in_order=in_order))
        return got if in_order else sorted(got)

    with pytest.warns(RuntimeWarning, match="killed by SIGKILL"):
        assert run(1) == run(0)
    with pytest.warns(RuntimeWarning), pytest.raises(RuntimeError, match="num_workers=0"):
        run(99)


def test_a_worker_that_dies_after_its_streams_end_changes_nothing():
    def run(kills):
        seed_all()
        loader = hr.DataLoader(made.Uneven((3,), made.noisy), None, num_workers=1)
        for number, batch in enumerate(loader):
            if kills and number == 1:
                time.sleep(0.1)
                os.kill(loader.stats().worker_pids[0], signal.SIGKILL)
            yield batch

    with pytest.warns(RuntimeWarning, match="new workers"):
        assert list(run(True)) == list(run(False))


def test_a_worker_that_dies_between_epochs_is_replaced():
    loader = hr.DataLoader(NUMBERS, None, num_workers=2, persistent_workers=True)
    assert list(loader) == list(range(23))
    os.kill(loader.stats().worker_pids[1], signal.SIGKILL)
    with pytest.warns(RuntimeWarning, match="new workers"):
        assert list(loader) == list(range(23))


def test_a_stream_that_outruns_its_length_warns():
    class Unsplit(made.Uneven):
        def __len__(self):
            return 3

    loader = hr.DataLoader(Unsplit((3, 3)), num_workers=2)
    with pytest.warns(UserWarning, match="reported to be 3"):
        assert len(list(loader)) == 6


def test_statistics_cover_all_epochs_and_name_the_slow_part():
    loader = hr.DataLoader(NUMBERS, 4, num_workers=1, collate_fn=lambda _: time.sleep(0.02))
    assert loader.stats().slow_side == "unknown"
    for _ in range(2):
        list(iter(loader))
    stats = loader.stats()
    assert [stage.elements_out for stage in stats.stages] == [12, 12]
    assert (stats.slow_side, stats.bottleneck.name) == ("producer", "collate_fn")
    assert "prefetch(" not in str(stats)


def test_a_pipeline_whose_draws_would_repeat_in_each_epoch_is_refused():
    noisy = hr.range(4).random_map(lambda i, rng: rng.random())
    with pytest.raises(hr.PipelineError, match=r"random_map.*every epoch.*prefetch"):
        hr.DataLoader(noisy, batch_size=4)
    assert next(iter(hr.DataLoader(noisy.epoch(0), batch_size=4))).tolist() == list(noisy)
